//! The box in which ralph-box works on a project's checkpoints. It has the project's file rules, but nothing through
//! which an earlier box could run code in it: no home, no variable of the user's, no program that a box can write.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::draft::Draft;
use super::git::UserGit;
use super::{Brief, Error, Resolution, binary, ceiling, git, guards, rules, secrets, toolchains};
use crate::config::Config;
use crate::disk;
use crate::git::{Indexes, Repository};
use crate::guard::Watcher;
use crate::policy::{Limits, Origin, Policy, Size, Span, Tier};
use crate::state::Ledger;

/// The longest that an errand may take. A layer of the origin `HASTE` can make it less.
const PATIENCE: Duration = Duration::from_secs(3600);
const HASTE: Origin = Origin::BuiltIn("checkpoint");
/// What git may need, however little the user gives a box.
const LEAST_MEMORY: Size = Size(1 << 30);

#[derive(Clone)]
pub struct Errand {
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
    mut draft: Draft<'_>,
    errand: &Errand,
    mut command: Vec<OsString>,
    watcher: &Watcher,
) -> Result<Resolution, Error> {
    let (config, machine) = (draft.config, draft.machine);
    (draft.root, draft.repository) = (errand.root.clone(), errand.repository.clone());
    draft.project = machine.state().project(&errand.root);
    rules::add(&mut draft)?;
    draft.private.clear();
    if errand.restores && draft.files.writable(&machine.folder) {
        open_root(&mut draft);
    }
    let user_git = git::grant_user_config(&mut draft);
    command.insert(
        0,
        binary::own_binary(&mut draft, Origin::BuiltIn("checkpoints"), |draft, own| draft.is_exposed(own))?.into(),
    );
    toolchains::add(&mut draft, &command);
    let git = trusted_git(&draft).ok_or(Error::NoGit)?;
    ceiling::apply(&mut draft, &Default::default(), &[])?;

    let mut indexes = Indexes::default();
    let mut survey = guards::add(&mut draft, &user_git, watcher, &mut indexes, machine.state().crashes()?)?;
    // Not remembered: while a box has left no index, tracked files look like secrets.
    secrets::hide(&mut draft, &survey.guards, &mut indexes)?;
    survey.guards.existing.extend(draft.existing_restrictions());
    let brief = describe(&draft, &user_git);
    command.extend(
        Brief { git, store: errand.store.clone(), guarded_names: survey.guards.names.clone(), ..brief }.words(),
    );

    // Last, since it is neither to be searched for guarded files nor to be remembered as a box's.
    draft.files.add(errand.store.clone(), errand.store_tier, Origin::BuiltIn("checkpoints"));
    let policy = Policy {
        command,
        folder: machine.folder.clone(),
        files: draft.files,
        guards: survey.guards,
        limits: limits(config),
        ..Policy::default()
    };
    Ok(Resolution {
        policy,
        project: draft.project,
        repository: None,
        warnings: Vec::new(),
        new_in_ledger: Ledger::default(),
        excerpt: None,
        crashes: survey.crashes,
        unswept: survey.unswept,
        unfetched: Vec::new(),
        authorities: Vec::new(),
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
fn open_root(draft: &mut Draft<'_>) {
    if draft.files.rule_on(&draft.root).is_some_and(|rule| rule.origin == Origin::Project) {
        draft.files.remove(&draft.root);
        draft.files.add(draft.root.clone(), Tier::ReadWrite, Origin::Project);
    }
}

/// The first on PATH in which no box has had a hand.
fn trusted_git(draft: &Draft<'_>) -> Option<PathBuf> {
    let folders = std::env::split_paths(draft.machine.variable("PATH").unwrap_or("/usr/bin:/bin".as_ref()));
    let mut found = folders.filter(|folder| folder.is_absolute()).map(|folder| disk::resolve(&folder.join("git")));
    let trusted = found.find(|git| {
        super::outside::is_program(&git.real) && !draft.is_exposed(git) && draft.files.tier(&git.real) == Tier::ReadOnly
    });
    trusted.map(|git| git.real)
}

fn describe(draft: &Draft<'_>, user_git: &UserGit) -> Brief {
    let with = |tiers: &[Tier]| -> Vec<PathBuf> {
        let rules = draft.files.rules_from(&draft.root).filter(|(_, rule)| tiers.contains(&rule.tier));
        rules.flat_map(|(path, _)| inside(draft, path)).collect()
    };
    Brief {
        root: draft.root.clone(),
        repository: draft.repository.clone(),
        excludes: git::excludes_file(draft, user_git),
        hidden: with(&[Tier::Denied, Tier::Auth]),
        fixed: with(&[Tier::ReadOnly]),
        lifted: with(&[Tier::ReadWrite]),
        unwalked: draft.config.list(|layer| &layer.project.skip).map(|name| name.to_string().into()).collect(),
        ..Brief::default()
    }
}

fn inside(draft: &Draft<'_>, path: &Path) -> Option<PathBuf> {
    path.strip_prefix(&draft.root).ok().filter(|rest| !rest.as_os_str().is_empty()).map(Path::to_owned)
}
