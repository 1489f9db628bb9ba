//! Recognises the Windows drives under WSL. Their programs can't run in a box, and listing their folders is slow.

use std::path::PathBuf;

use procfs_core::FromRead;
use procfs_core::process::MountInfos;

use super::HostEnv;

/// Returns the mount points of the drives, or none if this is not WSL.
pub fn windows_drives(host_env: &HostEnv) -> Vec<PathBuf> {
    let mounts = host_env.variable("WSL_DISTRO_NAME").and_then(|_| MountInfos::from_file("/proc/self/mountinfo").ok());
    let is_drive = |source: &str| source.starts_with("drvfs") || source.as_bytes().get(1) == Some(&b':');
    let drives = mounts.into_iter().flatten().filter(|mount| mount.mount_source.as_deref().is_some_and(is_drive));
    drives.map(|mount| mount.mount_point).collect()
}
