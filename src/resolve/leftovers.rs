//! Lists the guarded files that one crashed run may have left, for `ralph-box trust` and the clean-up after a crash.

use std::path::PathBuf;

use policy::{Origin, Tier};
use project::git::Indexes;
use project::guard::Watcher;

use super::builder::PolicyBuilder;
use super::{Error, HostEnv, git, guards};
use crate::config::Config;
use crate::state::Crash;

/// Searches everything that the crashed run could write, whatever is granted now. If the run's record is damaged, it
/// searches the current project.
pub fn leftovers(config: &Config, host_env: &HostEnv, crash: &Crash) -> Result<Vec<PathBuf>, Error> {
    let state = host_env.state();
    let path_history = state.path_history()?;
    let mut builder = PolicyBuilder::new(config, host_env, &path_history, &state);
    let project =
        builder.repository.iter().map(|repository| repository.common_dir.clone()).chain([builder.root.clone()]);
    let writable = crash.baseline.as_ref().map_or_else(|| project.collect(), |baseline| baseline.writable.clone());
    // A checkpoint's box writes to the state folder, from which the host runs nothing, so that is not searched.
    writable
        .into_iter()
        .filter(|path| !state.holds(path))
        .for_each(|path| builder.files.add(path, Tier::ReadWrite, Origin::Project));
    let user_git = git::grant_user_config(&mut builder);
    Ok(guards::add(&mut builder, &user_git, &Watcher::new(), &mut Indexes::default(), vec![crash.clone()])?.unswept)
}
