//! x

use std::ffi::OsStr;
use std::path::Path;

#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub enum Event<'a> {
    InFolder {
        folder: &'a Path,
        name: &'a OsStr,
        is_folder: bool,
    },
    /// In the guarded place at this path, or in its copy.
    InGuarded(&'a Path),
    /// The queue overflowed, or the project has moved.
    Anything,
}
