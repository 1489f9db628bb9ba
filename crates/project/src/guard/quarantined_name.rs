//! x

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use sys::disk;

const SUFFIX: &str = ".quarantined";

pub fn is_quarantined(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    name.rsplit_once(SUFFIX).is_some_and(|(_, rest)| rest.bytes().all(|byte| b".-0123456789".contains(&byte)))
}

/// The names that `path` may get, in order.
pub fn candidates(path: &Path) -> impl Iterator<Item = PathBuf> {
    let suffix = |number: u64| if number == 0 { SUFFIX.to_owned() } else { format!("{SUFFIX}.{number}") };
    (0..).map(move |number| disk::with_suffix(path.as_os_str(), &suffix(number)).into())
}
