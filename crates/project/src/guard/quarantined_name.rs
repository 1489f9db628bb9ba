//! The names of quarantined files: `NAME.quarantined`, then `NAME.quarantined.1` and so on.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use sys::disk;

const SUFFIX: &str = ".quarantined";

/// Returns whether `name` is that of a quarantined file, or of a temporary file that `tree::write` is filling.
pub fn is_quarantined(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    name.rsplit_once(SUFFIX).is_some_and(|(_, rest)| rest.bytes().all(|byte| b".-0123456789".contains(&byte)))
}

/// Returns the names that `path` can be quarantined under, in the order in which to try them.
pub fn candidates(path: &Path) -> impl Iterator<Item = PathBuf> {
    let suffix = |number: u64| if number == 0 { SUFFIX.to_owned() } else { format!("{SUFFIX}.{number}") };
    (0..).map(move |number| disk::with_suffix(path.as_os_str(), &suffix(number)).into())
}
