//! What init is told of the plan. It was started before there was one, so it has no copy of the launcher's.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use policy::StandIn;
use serde::{Deserialize, Serialize};

use crate::init::Command;
use crate::linux::ruleset::Access;

#[derive(Serialize, Deserialize)]
pub struct InitConfig {
    /// Each before those beneath it.
    pub mounts: Vec<Mount>,
    pub has_landlock: bool,
    /// The paths that the user granted by name. The box may connect to those that are sockets.
    pub named: Vec<OsString>,
    pub command: Command,
    /// The loopback addresses that lead to the host's.
    pub direct: Vec<SocketAddr>,
    /// If they are many: the paths that mounts will lie over in writable folders.
    pub pins: Vec<OsString>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    /// What the host has at this path.
    Host {
        writable: bool,
    },
    /// Its content can be written, but not its mode or owner.
    Device,
    /// A folder of the box's own, kept at this path of the host.
    Stored(#[serde(with = "raw_path")] PathBuf),
    Scratch,
    /// An empty, read-only folder that holds other mounts.
    Frame,
    Proc,
    Ptys,
    Link(#[serde(with = "raw_path")] PathBuf),
    Text(#[serde(with = "raw")] Vec<u8>),
    /// Something that can't be opened. A folder may be `passable` to what lies beneath it.
    Mask {
        passable: bool,
    },
    StandIn(StandIn),
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    #[serde(with = "raw_path")]
    pub at: PathBuf,
    pub source: Source,
    /// It lies over a file of the host's, so it is lost if the host replaces that file.
    pub over_host: bool,
    /// It lies in a folder of the host's that the box can write.
    pub in_writable: bool,
    /// It must not be skipped for lack of a file to lie over.
    pub required: bool,
    /// How many of the folders above it the box could otherwise rename.
    pub pins: usize,
}

impl InitConfig {
    /// The view decides what can be read. Landlock, if the kernel has it, repeats where the box may write.
    pub fn access(&self) -> Option<Vec<(OsString, Access)>> {
        let writable = self.mounts.iter().filter(|mount| {
            matches!(
                mount.source,
                Source::Host { writable: true }
                    | Source::Device
                    | Source::Stored(_)
                    | Source::Scratch
                    | Source::Proc
                    | Source::Ptys
            )
        });
        let mut rules = vec![("/".into(), Access::Read)];
        rules.extend(writable.map(|mount| (mount.at.clone().into(), Access::Write)));
        rules.extend(self.named.iter().map(|path| (path.clone(), Access::Connect)));
        self.has_landlock.then_some(rules)
    }
}

impl Mount {
    pub fn pinned(&self) -> impl Iterator<Item = &Path> {
        self.at.ancestors().skip(1).take(self.pins)
    }

    /// Whether it takes access away from a file of the host's.
    pub fn is_cover(&self) -> bool {
        self.over_host
            && matches!(
                self.source,
                Source::Host { writable: false } | Source::Text(_) | Source::Mask { .. } | Source::StandIn(_)
            )
    }
}

/// Bytes as one piece. serde would take them one at a time.
mod raw {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(bytes)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<u8>, D::Error> {
        <&[u8]>::deserialize(input).map(Vec::from)
    }
}

/// serde would refuse a path that is not UTF-8.
mod raw_path {
    use std::os::unix::ffi::OsStringExt;

    use super::*;

    pub fn serialize<S: serde::Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
        raw::serialize(path.as_os_str().as_encoded_bytes(), out)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
        raw::deserialize(input).map(|bytes| OsString::from_vec(bytes).into())
    }
}
