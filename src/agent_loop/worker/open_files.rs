//! Finds out whether changed files are being written by programs on the host, such as `tee` with the loop's own output.
//! The agent's box has ended by then, so such a change is not the agent's work.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::checkpoint::Store;
use crate::resolve::HostEnv;

/// More changed files than this are work, whoever has them open.
const MAX_FILES: usize = 8;

/// `names` are relative to the project's root.
pub fn are_all_being_written(host_env: &HostEnv, names: &[String]) -> bool {
    if names.is_empty() || names.len() > MAX_FILES {
        return names.is_empty();
    }
    let root = Store::find(host_env).root;
    let paths: BTreeSet<PathBuf> = names.iter().map(|name| root.join(name)).collect();
    paths.is_subset(&being_written(&paths))
}

#[cfg(target_os = "linux")]
fn being_written(paths: &BTreeSet<PathBuf>) -> BTreeSet<PathBuf> {
    use std::os::unix::fs::MetadataExt;
    let list = |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let descriptors = list("/proc".into()).flat_map(|process| list(process.join("fd")));
    // The mode of a descriptor's link shows how the file was opened.
    let is_for_writing = |link: &PathBuf| link.symlink_metadata().is_ok_and(|link| link.mode() & 0o200 != 0);
    descriptors
        .filter_map(|link| link.read_link().ok().filter(|path| paths.contains(path) && is_for_writing(&link)))
        .collect()
}

#[cfg(not(target_os = "linux"))]
fn being_written(paths: &BTreeSet<PathBuf>) -> BTreeSet<PathBuf> {
    let mut lsof = std::process::Command::new("/usr/sbin/lsof");
    let output = lsof.env_clear().args(["-F", "an", "--"]).args(paths).output().map(|it| it.stdout).unwrap_or_default();
    // For each descriptor, lsof prints a line with its access mode and then one with the file's name.
    let output = String::from_utf8_lossy(&output);
    let pairs = output.lines().zip(output.lines().skip(1)).filter(|(access, _)| ["aw", "au"].contains(access));
    pairs.filter_map(|(_, name)| Some(name.strip_prefix('n')?.into())).collect()
}
