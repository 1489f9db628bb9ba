//! Reads and writes the state folder's JSON files. Each has a `version` field, and a newer version is refused.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sys::disk;

use super::{Error, failed};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

pub fn encode(content: &impl Serialize) -> io::Result<Vec<u8>> {
    Ok(serde_json::to_vec_pretty(&Envelope { version: VERSION, content })?)
}

pub fn save(path: &Path, content: &impl Serialize) -> Result<(), Error> {
    encode(content).and_then(|bytes| disk::replace(path, &bytes)).map_err(failed(path))
}

/// Loads a file, or returns the default value if the file is missing.
pub fn load<T: DeserializeOwned + Default>(path: &Path) -> Result<T, Error> {
    match std::fs::read(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        read => decode(path, &read.map_err(failed(path))?),
    }
}

pub fn decode<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T, Error> {
    #[derive(Deserialize)]
    struct Head {
        version: u32,
    }
    let damaged = |cause| Error::Damaged { path: path.to_owned(), cause };
    match serde_json::from_slice::<Head>(bytes).map_err(damaged)?.version {
        ..=VERSION => serde_json::from_slice(bytes).map_err(damaged),
        version => Err(Error::Newer { path: path.to_owned(), version }),
    }
}

/// A path in JSON. It is a string or, if it is not UTF-8, a list of bytes.
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum StoredPath {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<&Path> for StoredPath {
    fn from(path: &Path) -> Self {
        path.to_str()
            .map_or_else(|| Self::Bytes(path.as_os_str().as_encoded_bytes().into()), |it| Self::Text(it.into()))
    }
}

impl From<StoredPath> for PathBuf {
    fn from(stored: StoredPath) -> Self {
        match stored {
            StoredPath::Text(text) => text.into(),
            StoredPath::Bytes(bytes) => OsString::from_vec(bytes).into(),
        }
    }
}

/// Stores a set of paths as a list of [`StoredPath`]s. Use it with `#[serde(with = "stored::paths")]`.
pub mod paths {
    use super::*;

    pub fn serialize<S: serde::Serializer>(paths: &BTreeSet<PathBuf>, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(paths.iter().map(|path| StoredPath::from(path.as_path())))
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(input: D) -> Result<BTreeSet<PathBuf>, D::Error> {
        Ok(Vec::<StoredPath>::deserialize(input)?.into_iter().map(PathBuf::from).collect())
    }
}
