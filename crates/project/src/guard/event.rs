//! The events that a watcher reports.

use std::ffi::OsStr;
use std::path::Path;

pub enum Event<'a> {
    /// The file or folder `name` has been created, changed, renamed or removed in a watched folder.
    InFolder { folder: &'a Path, name: &'a OsStr, is_folder: bool },
    /// Something has changed in the guarded file or folder at this path, or in its private copy.
    InGuarded(&'a Path),
    /// Anything may have changed, for example because the kernel's queue overflowed or the project was renamed.
    Anything,
}
