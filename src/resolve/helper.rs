//! The box in which ralph-box works on a project's checkpoints. It has the project's file rules, but nothing through
//! which an earlier box could run code in it: no home, no variable of the user's, no program that a box can write.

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
use super::{Error, Resolution, binary, ceiling, git, guards, rules, secrets, toolchains};
use crate::config::Config;
use crate::state::PathHistory;

/// The longest that an errand may take. A layer of the origin `HASTE` can make it less.
const PATIENCE: Duration = Duration::from_secs(3600);
const HASTE: Origin = Origin::BuiltIn("checkpoint");
/// What git may need, however little the user gives a box.
const LEAST_MEMORY: Size = Size(1 << 30);

#[derive(Clone)]
pub struct HelperJob {
    pub store: PathBuf,
    /// The project as its checkpoints know it. A box may since have removed a `.git`, or made one.
    pub root: PathBuf,
    pub repository: Option<Repository>,
    /// Whether all of the project is to be writable, also from a subfolder.
    pub restores: bool,
    /// Read-only while git writes in the repository, where a box may have left a link to the store.
    pub store_tier: Tier,
}

/// `command` holds the arguments for this binary.
pub(super) fn resolve(
    mut builder: PolicyBuilder<'_>,
    helper: &HelperJob,
    mut command: Vec<OsString>,
    watcher: &Watcher,
) -> Result<Resolution, Error> {
    let (config, host_env) = (builder.config, builder.host_env);
    (builder.root, builder.repository) = (helper.root.clone(), helper.repository.clone());
    builder.project = host_env.state().project(&helper.root);
    rules::add(&mut builder)?;
    builder.private.clear();
    if helper.restores && builder.files.writable(&host_env.folder) {
        open_root(&mut builder);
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
    // Not remembered: while a box has left no index, tracked files look like secrets.
    secrets::hide(&mut builder, &survey.guards, &mut indexes)?;
    survey.guards.existing.extend(builder.existing_restrictions());
    let args = describe(&builder, &user_git);
    command.extend(
        HelperArgs { git, store: helper.store.clone(), guarded_names: survey.guards.names.clone(), ..args }.words(),
    );

    // Last, since it is neither to be searched for guarded files nor to be remembered as a box's.
    builder.files.add(helper.store.clone(), helper.store_tier, Origin::BuiltIn("checkpoints"));
    let policy = Policy {
        command,
        folder: host_env.folder.clone(),
        files: builder.files.into(),
        guards: survey.guards.into(),
        limits: limits(config),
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

pub fn limits(config: &Config) -> Limits {
    let managed = config.layers.iter().filter(|(_, layer)| layer.ceiling.is_managed);
    let hasty = config.layers.iter().filter(|(origin, _)| *origin == HASTE);
    let own = Limits {
        timeout: hasty.filter_map(|(_, layer)| layer.limits.timeout).chain([Span(PATIENCE)]).min(),
        memory: config.limits().memory.map(|memory| memory.max(LEAST_MEMORY)),
        ..Limits::default()
    };
    managed.fold(own, |limits, (_, layer)| layer.limits.within(limits))
}

/// From a subfolder the root is read-only by default. A rule of the user's on it stays.
fn open_root(builder: &mut PolicyBuilder<'_>) {
    if builder.files.rule_on(&builder.root).is_some_and(|rule| rule.origin == Origin::Project) {
        builder.files.remove(&builder.root);
        builder.files.add(builder.root.clone(), Tier::ReadWrite, Origin::Project);
    }
}

/// The first on PATH in which no box has had a hand.
fn trusted_git(builder: &PolicyBuilder<'_>) -> Option<PathBuf> {
    let folders = std::env::split_paths(builder.host_env.variable("PATH").unwrap_or("/usr/bin:/bin".as_ref()));
    let mut found = folders.filter(|folder| folder.is_absolute()).map(|folder| disk::resolve(&folder.join("git")));
    let trusted = found.find(|git| {
        super::outside::is_program(&git.real)
            && !builder.is_exposed(git)
            && builder.files.tier(&git.real) == Tier::ReadOnly
    });
    trusted.map(|git| git.real)
}

fn describe(builder: &PolicyBuilder<'_>, user_git: &UserGit) -> HelperArgs {
    let with = |tiers: &[Tier]| -> Vec<PathBuf> {
        let rules = builder.files.rules_from(&builder.root).filter(|(_, rule)| tiers.contains(&rule.tier));
        rules.flat_map(|(path, _)| inside(builder, path)).collect()
    };
    HelperArgs {
        root: builder.root.clone(),
        repository: builder.repository.clone(),
        excludes: git::excludes_file(builder, user_git),
        hidden: with(&[Tier::Denied, Tier::Auth]),
        fixed: with(&[Tier::ReadOnly]),
        lifted: with(&[Tier::ReadWrite]),
        unwalked: builder.config.list(|layer| &layer.project.skip).map(|name| name.to_string().into()).collect(),
        ..HelperArgs::default()
    }
}

fn inside(builder: &PolicyBuilder<'_>, path: &Path) -> Option<PathBuf> {
    path.strip_prefix(&builder.root).ok().filter(|rest| !rest.as_os_str().is_empty()).map(Path::to_owned)
}
