//! Makes ralph-box's own binary available in a box that has to run it.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use policy::{Origin, Tier};
use sys::disk::{self, Resolved};

use super::builder::PolicyBuilder;
use super::{Error, HostEnv};
use crate::config::Config;
use crate::state::{IN_SIGHT, RUNNING_BINARY};

/// On macOS the launcher runs its helper processes by the binary's path, so the box must not be able to replace it.
pub(super) fn protect(builder: &mut PolicyBuilder<'_>) {
    let own = cfg!(target_os = "macos").then(|| disk::resolve(&std::env::current_exe().unwrap_or_default()).real);
    if let Some(own) = own.filter(|own| builder.files.writable(own)) {
        builder.files.add(own, Tier::ReadOnly, Origin::Guard);
    }
}

/// Whether an earlier box could have replaced the program at `path`, or one that starts in the current folder could.
pub fn can_box_write(path: &Path, host_env: &HostEnv) -> Result<bool, Error> {
    let (state, program, root) = (host_env.state(), disk::resolve(path), host_env.project_root());
    let (config, history) =
        (Config { layers: Vec::new(), files: Vec::new(), fetched: BTreeMap::new() }, state.path_history()?);
    let mut builder = PolicyBuilder::new(&config, host_env, &history, &state);
    // A box is not given a system folder just because it starts there, unless the user can write it.
    let is_project = !host_env.real_home.starts_with(&root) && disk::is_own_folder(&root);
    let of_boxes = [state.folder().to_owned(), host_env.real_home.join(IN_SIGHT)];
    for folder in of_boxes.into_iter().chain(is_project.then_some(root)) {
        builder.files.add(folder, Tier::ReadWrite, Origin::Project);
    }
    Ok(builder.is_exposed(&program))
}

/// Grants this binary to the box, and returns its path. A copy in the state folder is used instead if the path now
/// names another file, as after an upgrade, or if `is_exposed` says that a box could replace it.
pub(super) fn own_binary(
    builder: &mut PolicyBuilder<'_>,
    origin: Origin,
    is_exposed: impl Fn(&PolicyBuilder<'_>, &Resolved) -> bool,
) -> Result<PathBuf, Error> {
    let named = disk::resolve(&std::env::current_exe().unwrap_or_default());
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let is_there =
        identity(&named.real).is_some_and(|file| identity(RUNNING_BINARY.as_ref()).is_none_or(|own| own == file));
    if is_there && !is_exposed(builder, &named) {
        builder.grant_read(&named.real, origin);
        return Ok(named.real);
    }
    let copy = builder.host_env.state().binary_copy()?;
    builder.binary_copy = Some(copy.clone());
    builder.files.add(copy.clone(), Tier::ReadOnly, origin);
    Ok(copy)
}
