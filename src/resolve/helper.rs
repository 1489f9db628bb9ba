//! The policy for the checkpoint helper's box.
//!
//! The helper can write the checkpoint store, so an earlier box must have no way to run code in it. It gets the
//! project's file rules, but no private home, none of the user's variables, and no program that a box can write.

use std::path::{Path, PathBuf};
use std::time::Duration;

use policy::{Guards, Limits, Origin, Policy, Rule, Size, Span, Tier};
use project::checkpoint::{HelperArgs, copy};
use project::git::{Indexes, Repository};
use project::guard::Watcher;
use sys::disk;

use super::builder::PolicyBuilder;
use super::git::UserGit;
use super::guards::GuardedFiles;
use super::{Error, Resolution, RunRequest, binary, ceiling, git, guards, project_secrets, rules, toolchains};
use crate::config::Config;
use crate::state::{PathHistory, Project};

const ORIGIN: Origin = Origin::BuiltIn("checkpoints");
/// The longest that one task may take. `RunRequest::timeout` can shorten it.
const MAX_TIME: Duration = Duration::from_secs(3600);
/// Git may need this much memory, even if the user gives the agent's box less.
const MIN_MEMORY: Size = Size(1 << 30);

/// What the helper's box needs access to.
#[derive(Clone)]
pub struct HelperJob {
    /// The state that the store is part of.
    pub project: Project,
    pub store: PathBuf,
    /// The store is read-only while git writes to the project's repository, because a box may have left a symbolic
    /// link to the store there.
    pub store_tier: Tier,
    /// The project's root, as recorded for its checkpoints. It is not detected again, because a box may since have
    /// created or removed a `.git`.
    pub root: PathBuf,
    pub repository: Option<Repository>,
    pub access: ProjectAccess,
    /// The folder of the private copy that is made or applied.
    pub copy: Option<PathBuf>,
    /// Rules that apply besides the configuration's. Their paths are relative to `root`.
    pub rules: Vec<(PathBuf, Tier)>,
}

/// What the helper does with the project.
#[derive(Clone, Copy, PartialEq)]
pub enum ProjectAccess {
    /// It has the same rules as the agent's box.
    Save,
    /// It must be able to write the whole project, even if it is started in a subfolder.
    Undo,
    /// Like an undo, but the commits that it adds count as a box's.
    Apply,
    /// It only reads, and must leave out the secrets at any depth.
    Copy,
    /// The root is in the state folder, as a copy's is. It gets this tier, and the box has none of the user's grants.
    InState(Tier),
}

/// Builds the helper's policy. The request's command holds only the arguments; the path of this binary is put before
/// them.
pub(super) fn resolve(
    mut builder: PolicyBuilder<'_>,
    helper: &HelperJob,
    request: &RunRequest,
    limits: Limits,
    watcher: &Watcher,
) -> Result<Resolution, Error> {
    let (host_env, mut command) = (builder.host_env, request.command.clone());
    (builder.root, builder.repository) = (helper.root.clone(), helper.repository.clone());
    builder.project = helper.project.clone();
    let folder = match helper.access {
        ProjectAccess::InState(tier) => {
            rules::add_system(&mut builder);
            builder.files.add(helper.root.clone(), tier, ORIGIN);
            helper.root.clone()
        }
        _ => rules::add(&mut builder).map(|()| host_env.folder.clone())?,
    };
    builder.private.clear();
    if matches!(helper.access, ProjectAccess::Undo | ProjectAccess::Apply) && builder.files.writable(&folder) {
        make_root_writable(&mut builder);
    }
    // A path that the user makes writable now is not held to what an earlier run said of it.
    let is_lifted =
        |path: &Path| builder.files.rule_on(path).is_some_and(|it| it.tier == Tier::ReadWrite && it.origin.is_user());
    // Nor does what was trusted earlier open a path that the user closes now.
    let is_closed = |path: &Path, tier| tier == Tier::ReadWrite && !builder.files.writable(path);
    let rules = helper.rules.iter().map(|(path, tier)| (helper.root.join(path), *tier));
    let rules = rules.filter(|(path, tier)| !is_lifted(path) && !is_closed(path, *tier));
    rules.collect::<Vec<_>>().into_iter().for_each(|(path, tier)| builder.files.add(path, tier, Origin::FLAG));
    let user_git = git::grant_user_config(&mut builder);
    command.insert(0, binary::own_binary(&mut builder, ORIGIN, |builder, own| builder.is_exposed(own))?.into());
    toolchains::add(&mut builder, &command);
    let git = trusted_git(&builder).ok_or(Error::NoGit)?;
    ceiling::apply(&mut builder, &Default::default(), &[])?;

    // The hidden paths are not added to the path history. If a box has deleted git's index, tracked files look like
    // untracked secrets, and they must not stay hidden once the index is restored.
    let (mut indexes, mut survey) = (Indexes::default(), GuardedFiles::default());
    match helper.access {
        ProjectAccess::InState(_) => {}
        ProjectAccess::Copy => {
            let (names, named) =
                (project_secrets::names(builder.config), project_secrets::search(builder.config, &helper.root));
            project_secrets::hide_among(&mut builder, &names, &named, &mut indexes)?;
        }
        _ => {
            survey =
                guards::add(&mut builder, &user_git, watcher, &mut indexes, host_env.state().records().crashes()?)?;
            project_secrets::hide(&mut builder, &survey.guards, &mut indexes)?;
        }
    }
    let state = (helper.access == ProjectAccess::Copy).then(|| helper.project.folder().to_owned());
    let args = HelperArgs {
        git,
        store: helper.store.clone(),
        copy: helper.copy.clone(),
        state,
        ..helper_args(&builder, &user_git, &survey.guards)
    };
    command.extend(args.to_args());
    if helper.access != ProjectAccess::Save && helper.access != ProjectAccess::Undo {
        simplify_rules(&mut builder, helper.access, request.lacks_mounts);
    }
    survey.guards.existing.extend(builder.existing_restrictions());

    // These are added last, so that they are neither searched for guarded files nor recorded as writable by a box.
    let host_files = builder.files.clone();
    for part in
        args.state.iter().flat_map(|state| copy::SETTINGS.iter().chain([&copy::HOME]).map(|name| state.join(name)))
    {
        if disk::kind(&part).is_some() {
            builder.files.add(part, Tier::ReadOnly, ORIGIN);
        }
    }
    let copy_tier = if helper.access == ProjectAccess::Copy { Tier::ReadWrite } else { Tier::ReadOnly };
    if let Some(copy) = &helper.copy {
        let outside = Some(copy::files_folder(copy)).filter(|files| !files.starts_with(copy));
        outside.into_iter().chain([copy.clone()]).for_each(|folder| builder.files.add(folder, copy_tier, ORIGIN));
    }
    builder.files.remove(&helper.store);
    builder.files.add(helper.store.clone(), helper.store_tier, ORIGIN);
    let policy = Policy {
        command,
        folder,
        files: builder.files.into(),
        guards: survey.guards.into(),
        limits,
        ..Policy::default()
    };
    Ok(Resolution {
        policy,
        project: builder.project,
        repository: builder
            .repository
            .filter(|_| helper.access == ProjectAccess::Apply && helper.store_tier == Tier::ReadOnly),
        warnings: Vec::new(),
        new_in_path_history: PathHistory::default(),
        index_cache: None,
        folder_cache: None,
        unwatched: Default::default(),
        crashes: survey.crashes,
        unswept: survey.unswept,
        unfetched: Vec::new(),
        agent: Default::default(),
        root: PathBuf::new(),
        stand_in_files: Vec::new(),
        proxy: Default::default(),
        binary_copy: builder.binary_copy,
        host_files: host_files.into(),
        copy_update: None,
        nss_modules: None,
    })
}

/// The helper has been told which paths to leave alone, and the work on a copy needs no second line of defence for them.
/// Landlock could not give one, since it can't deny a path in a writable folder.
fn simplify_rules(builder: &mut PolicyBuilder<'_>, access: ProjectAccess, lacks_mounts: bool) {
    let is_dropped = |(path, rule): &(&Path, Rule)| match access {
        ProjectAccess::Apply => {
            lacks_mounts && rule.origin.is_user() && rule.tier != Tier::ReadWrite && *path != builder.root
        }
        _ => *path != builder.root,
    };
    let dropped: Vec<PathBuf> =
        builder.files.rules_from(&builder.root).filter(is_dropped).map(|(path, _)| path.to_owned()).collect();
    dropped.iter().for_each(|path| _ = (builder.files.remove(path), builder.files.stand_ins.remove(path)));
    if access == ProjectAccess::Copy {
        builder.files.stand_ins.clear();
        let writable = builder.files.rules().filter(|(_, rule)| rule.tier == Tier::ReadWrite);
        let writable: Vec<(PathBuf, Origin)> = writable.map(|(path, rule)| (path.to_owned(), rule.origin)).collect();
        writable.into_iter().for_each(|(path, origin)| builder.files.add(path, Tier::ReadOnly, origin));
    }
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
fn helper_args(builder: &PolicyBuilder<'_>, user_git: &UserGit, guards: &Guards) -> HelperArgs {
    let paths_with = |tiers: &[Tier]| -> Vec<PathBuf> {
        let rules = builder.files.rules_from(&builder.root).filter(|(_, rule)| tiers.contains(&rule.tier));
        rules.flat_map(|(path, _)| relative_to_root(builder, path)).collect()
    };
    let by_rule = builder.files.rules_from(&builder.root).filter(|(_, rule)| rule.origin == Origin::Guard);
    let guarded = by_rule.map(|(path, _)| path).chain(guards.paths.keys().map(PathBuf::as_path));
    HelperArgs {
        guarded: guarded.filter_map(|path| relative_to_root(builder, path)).collect(),
        guarded_names: guards.names.clone(),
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
    use crate::resolve::limits;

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
            access: ProjectAccess::Save,
            project: crate::state::State::at(PathBuf::new()).project("".as_ref()),
            copy: None,
            rules: Vec::new(),
            store_tier: Tier::ReadWrite,
        };
        for (timeout, expected) in [(None, 3600), (seconds(120), 120), (seconds(7200), 3600)] {
            let request = RunRequest { helper: Some(job.clone()), timeout, ..RunRequest::default() };
            assert_eq!(limits(&config, &request).timeout, seconds(expected));
        }
    }
}
