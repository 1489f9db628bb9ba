//! Paths and ref names as git reads and prints them, which is as bytes that need not be UTF-8.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// A path relative to the project's root, or the name of a ref.
pub type GitName = Vec<u8>;

pub fn name_of(path: &Path) -> GitName {
    path.as_os_str().as_bytes().to_vec()
}

pub fn path_of(name: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(name))
}

/// Returns the path of `name` in `folder`, which is empty for the project's root.
pub fn in_folder(folder: &[u8], name: &[u8]) -> GitName {
    if folder.is_empty() { name.to_vec() } else { [folder, b"/", name].concat() }
}

/// Converts a name for a message or for JSON. Bytes that are not UTF-8 are replaced.
pub fn text_of(name: &[u8]) -> String {
    String::from_utf8_lossy(name).into_owned()
}

/// Splits git's output into records that end in the byte `end`, and skips empty ones.
pub fn split(bytes: &[u8], end: u8) -> impl Iterator<Item = &[u8]> {
    bytes.split(move |byte| *byte == end).filter(|item| !item.is_empty())
}

/// Builds input for git, with the byte `end` after each item.
pub fn join(items: impl IntoIterator<Item = impl AsRef<[u8]>>, end: u8) -> Vec<u8> {
    let mut bytes = Vec::new();
    for item in items {
        bytes.extend_from_slice(item.as_ref());
        bytes.push(end);
    }
    bytes
}
