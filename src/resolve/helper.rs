//! The policy for the checkpoint helper's box.
//!
//! The helper can write the checkpoint store, so an earlier box must have no way to run code in it. It gets the
//! project's file rules, but no private home, none of the user's variables, and no program that a box can write.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use policy::{Limits, Origin, Policy, Size, Span, Tier};
use project::checkpoint::HelperArgs;
use project::git::{Indexes, Repository};
use project::guard::Watcher;
use sys::disk;

use super::builder::PolicyBuilder;
use super::git::UserGit;
use super::{Error, Resolution, binary, ceiling, git, guards, project_secrets, rules, toolchains};
use crate::config::Config;
use crate::state::PathHistory;

/// The longest that one task may take. `RunRequest::timeout` can shorten it.
const MAX_TIME: Duration = Duration::from_secs(3600);
/// Git may need this much memory, even if the user gives the agent's box less.
const MIN_MEMORY: Size = Size(1 << 30);

/// What the helper's box needs access to.
#[derive(Clone)]
pub struct HelperJob {
    pub store: PathBuf,
    /// The project's root, as recorded for its checkpoints. It is not detected again, because a box may since have
    /// created or removed a `.git`.
    pub root: PathBuf,
    pub repository: Option<Repository>,
    /// Whether this is an undo, which must be able to write the whole project even if it is started in a subfolder.
    pub is_undo: bool,
    /// The store is read-only while git writes to the project's repository, because a box may have left a symbolic
    /// link to the store there.
    pub store_tier: Tier,
}

/// Builds the helper's policy. `command` holds only the arguments; the path of this binary is put before them.
pub(super) fn resolve(
    mut builder: PolicyBuilder<'_>,
    helper: &HelperJob,
    mut command: Vec<OsString>,
    limits: Limits,
    watcher: &Watcher,
) -> Result<Resolution, Error> {
    let host_env = builder.host_env;
    (builder.root, builder.repository) = (helper.root.clone(), helper.repository.clone());
    builder.project = host_env.state().project(&helper.root);
    rules::add(&mut builder)?;
    builder.private.clear();
    if helper.is_undo && builder.files.writable(&host_env.folder) {
        make_root_writable(&mut builder);
    }
    let user_git = git::grant_user_config(&mut builder);
    command.insert(
        0,
        binary::own_binary(&mut builder, Origin::BuiltIn("checkpoints"), |builder, own| builder.is_exposed(own))?
            .into(),
    );
    toolchains::add(&mut builder, &command);
    let git = trusted_git(&builder).ok_or(Error::NoGit)?;
    ceiling::apply(&mut builder, &Default::default(), &[])?;

    let mut indexes = Indexes::default();
    let mut survey =
        guards::add(&mut builder, &user_git, watcher, &mut indexes, host_env.state().records().crashes()?)?;
    // The hidden paths are not added to the path history. If a box has deleted git's index, tracked files look like
    // untracked secrets, and they must not stay hidden once the index is restored.
    project_secrets::hide(&mut builder, &survey.guards, &mut indexes)?;
    survey.guards.existing.extend(builder.existing_restrictions());
    let args = helper_args(&builder, &user_git);
    command.extend(
        HelperArgs { git, store: helper.store.clone(), guarded_names: survey.guards.names.clone(), ..args }.to_args(),
    );

    // The store is added last, so that it is neither searched for guarded files nor recorded as writable by a box.
    builder.files.add(helper.store.clone(), helper.store_tier, Origin::BuiltIn("checkpoints"));
    let policy = Policy {
        command,
        folder: host_env.folder.clone(),
        files: builder.files.into(),
        guards: survey.guards.into(),
        limits,
        ..Policy::default()
    };
    Ok(Resolution {
        policy,
        project: builder.project,
        repository: None,
        warnings: Vec::new(),
        new_in_path_history: PathHistory::default(),
        index_cache: None,
        crashes: survey.crashes,
        unswept: survey.unswept,
        unfetched: Vec::new(),
        interception: None,
        binary_copy: builder.binary_copy,
    })
}

/// The helper's limits before the request's timeout is applied; only `resolve::limits` should call this. Of the user's
/// limits, which are meant for the agent, it takes only memory. An administrator's limits all apply.
pub(super) fn base_limits(config: &Config) -> Limits {
    let managed = config.layers.iter().filter(|(_, layer)| layer.ceiling.is_managed);
    let own = Limits {
        timeout: Some(Span(MAX_TIME)),
        memory: config.limits().memory.map(|memory| memory.max(MIN_MEMORY)),
        ..Limits::default()
    };
    managed.fold(own, |limits, (_, layer)| layer.limits.within(limits))
}

/// Makes the project's root writable, which by default it is not from a subfolder. A user's own rule for it is kept.
fn make_root_writable(builder: &mut PolicyBuilder<'_>) {
    if builder.files.rule_on(&builder.root).is_some_and(|rule| rule.origin == Origin::Project) {
        builder.files.remove(&builder.root);
        builder.files.add(builder.root.clone(), Tier::ReadWrite, Origin::Project);
    }
}

/// Finds the first git on PATH that no box could have written or redirected with a link.
fn trusted_git(builder: &PolicyBuilder<'_>) -> Option<PathBuf> {
    let folders = std::env::split_paths(builder.host_env.variable("PATH").unwrap_or("/usr/bin:/bin".as_ref()));
    let mut found = folders.filter(|folder| folder.is_absolute()).map(|folder| disk::resolve(&folder.join("git")));
    let trusted = found.find(|git| {
        super::host_command::is_program(&git.real)
            && !builder.is_exposed(git)
            && builder.files.tier(&git.real) == Tier::ReadOnly
    });
    trusted.map(|git| git.real)
}

/// Describes the project and its file rules to the helper.
fn helper_args(builder: &PolicyBuilder<'_>, user_git: &UserGit) -> HelperArgs {
    let paths_with = |tiers: &[Tier]| -> Vec<PathBuf> {
        let rules = builder.files.rules_from(&builder.root).filter(|(_, rule)| tiers.contains(&rule.tier));
        rules.flat_map(|(path, _)| relative_to_root(builder, path)).collect()
    };
    HelperArgs {
        root: builder.root.clone(),
        repository: builder.repository.clone(),
        excludes: git::excludes_file(builder, user_git),
        hidden: paths_with(&[Tier::Denied, Tier::Auth]),
        read_only: paths_with(&[Tier::ReadOnly]),
        writable: paths_with(&[Tier::ReadWrite]),
        skipped_folders: builder.config.list(|layer| &layer.project.skip).map(|name| name.to_string().into()).collect(),
        ..HelperArgs::default()
    }
}

/// Returns `path` relative to the project's root, or `None` if it is not beneath the root.
fn relative_to_root(builder: &PolicyBuilder<'_>, path: &Path) -> Option<PathBuf> {
    path.strip_prefix(&builder.root).ok().filter(|rest| !rest.as_os_str().is_empty()).map(Path::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Layer;
    use crate::resolve::{RunRequest, limits};

    #[test]
    fn a_request_can_shorten_the_helpers_time_but_not_extend_it() {
        let seconds = |count| Some(Span(Duration::from_secs(count)));
        let for_the_agent = Layer { limits: Limits { timeout: seconds(1), ..Limits::default() }, ..Layer::default() };
        let config =
            Config { layers: vec![(Origin::FLAG, for_the_agent)], files: Vec::new(), fetched: Default::default() };
        let job = HelperJob {
            store: PathBuf::new(),
            root: PathBuf::new(),
            repository: None,
            is_undo: false,
            store_tier: Tier::ReadWrite,
        };
        for (timeout, expected) in [(None, 3600), (seconds(120), 120), (seconds(7200), 3600)] {
            let request = RunRequest { helper: Some(job.clone()), timeout, ..RunRequest::default() };
            assert_eq!(limits(&config, &request).timeout, seconds(expected));
        }
    }
}
