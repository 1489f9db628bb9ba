//! Finds the existing guarded files and the files that they refer to, and makes them read-only. `writable_guards` later
//! makes most of them writable again, with each change checked.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use policy::{Guarded, Guards, KeyRules, Origin, RelativeHooks, Tier};
use project::git::{self, Config, Indexes, Repository};
use project::guard::{self, FolderCache, Found, PlainFolders, Scan, Unwatched, Watcher};
use sys::disk;

use super::builder::PolicyBuilder;
use super::git::UserGit;
use super::{Error, crashes, project_secrets};
use crate::config::PROJECT_FILE;
use crate::config::schema::GuardScope;
use crate::state::Crash;

const HOOKS_KEY: &str = "core.hookspath";

#[derive(Default)]
pub struct GuardedFiles {
    pub guards: Guards,
    pub found: BTreeMap<PathBuf, Found>,
    /// The guarded files that stay read-only, because no git command has to change them: the user's own configuration,
    /// and the files that tell git where this worktree is.
    pub read_only: BTreeSet<PathBuf>,
    /// Every guarded path, including the files inside guarded folders.
    pub files: BTreeSet<PathBuf>,
    /// The crashed runs that this search was enough to decide on.
    pub crashes: Vec<Crash>,
    /// The dangerous files that those runs may have left.
    pub unswept: Vec<PathBuf>,
    pub folder_cache: Option<FolderCache>,
    pub unwatched: Unwatched,
}

pub fn add(
    builder: &mut PolicyBuilder<'_>,
    user_git: &UserGit,
    watcher: &Watcher,
    indexes: &mut Indexes,
    crashes: Vec<Crash>,
) -> Result<GuardedFiles, Error> {
    let (config, host_env) = (builder.config, builder.host_env);
    let is_anchored = |path: &&PathBuf| matches!(path.as_os_str().as_encoded_bytes(), [b'~' | b'$' | b'/', ..]);
    let (anchored, names): (Vec<_>, Vec<_>) = config.list(|layer| &layer.project.guarded).partition(is_anchored);
    let guards_all = config.guards() == GuardScope::All;
    let is_enforced = |name: &&PathBuf| guards_all || name.ends_with(PROJECT_FILE);
    let (names, reported_names): (Vec<_>, Vec<_>) = names.into_iter().partition(is_enforced);
    let granted = builder
        .files
        .rules()
        .filter(|(path, rule)| rule.tier == Tier::ReadWrite && rule.origin != Origin::Git && disk::is_folder(path));
    let project = [&*builder.root, &*host_env.folder].into_iter().filter(|_| host_env.copy.is_none());
    let mut guards = Guards {
        roots: granted.map(|(path, _)| path).chain(project).map(Path::to_owned).collect(),
        extra_levels: config.layers.iter().map(|(_, layer)| layer.project.extra_levels).max().unwrap_or(0),
        skip: config.list(|layer| &layer.project.skip).cloned().collect(),
        secrets: project_secrets::names(config),
        names: names.into_iter().cloned().collect(),
        reported_names: reported_names.into_iter().cloned().collect(),
        folders: config.list(|layer| &layer.project.guarded_folders).filter(is_enforced).cloned().collect(),
        shared_folders: config.list(|layer| &layer.project.shared_folders).cloned().collect(),
        private_settings: config.list(|layer| &layer.project.private_settings).cloned().collect(),
        git_dirs: builder.repository.iter().map(|repository| repository.common_dir.clone()).collect(),
        keys: KeyRules {
            harmless: config.list(|layer| &layer.repository.harmless).cloned().collect(),
            inert: config.list(|layer| &layer.repository.inert).cloned().collect(),
        },
        are_read_only: true,
        searched: Some(SystemTime::now()),
        ..Guards::default()
    };

    let plain_folders = PlainFolders::new(builder.project.folder_cache(), &guards);
    let mut scan = Scan::run_skipping(&builder.files, &guards, watcher, Some(plain_folders));
    let relative_hooks = user_git.config.relative_paths(HOOKS_KEY).map(|value| (None, value)).collect();
    let mut walker = ReferenceWalker {
        builder,
        user_git,
        indexes,
        relative_hooks,
        paths: BTreeMap::new(),
        links: Vec::new(),
        seen: BTreeSet::new(),
        files: BTreeSet::new(),
        too_large: Vec::new(),
    };
    // A guarded folder in the home may be out of the box's reach, and still contain links into the project.
    let anchored = anchored.into_iter().filter_map(|path| host_env.expand(path));
    let listed = anchored
        .flat_map(|path| {
            let found = disk::resolve(&path);
            let links = found.kind.map(|_| disk::links_in(&found.real));
            let is_in_writable = found.real.parent().is_some_and(|folder| builder.files.writable(folder));
            links.into_iter().flatten().chain((is_in_writable || !found.links.is_empty()).then_some(path))
        })
        .chain(config.files.iter().chain(&builder.path_history.policies).cloned())
        .map(|path| (path, Guarded::File));
    let listed: Vec<_> = listed.chain(user_git.sources.iter().map(|path| (path.clone(), Guarded::GitConfig))).collect();
    walker.follow(&mut scan, listed.clone());
    let users = listed.iter().map(|(path, _)| path).filter(|path| !path.ends_with(PROJECT_FILE));
    let may_be_found =
        |path: &&PathBuf| builder.files.writable(path) || walker.links.iter().any(|(it, _)| path.starts_with(it));
    let mut read_only: BTreeSet<PathBuf> = users.filter(may_be_found).map(|path| disk::resolve(path).real).collect();
    if let Some(Repository { root, git_dir, .. }) = &builder.repository {
        read_only.extend([root.join(".git"), git_dir.join("commondir"), git_dir.join("gitdir")]);
    }
    // Include every hooks folder that a later check will visit, or that check would take an existing hook for a new
    // one.
    let hooks = scan.hook_folders(&walker.relative_hooks);
    if !hooks.is_empty() {
        walker.follow(&mut scan, hooks.into_iter().map(|folder| (folder, Guarded::Hooks)).collect());
    }
    let (crashes, unswept) = crashes::examine(crashes, &mut scan, &builder.files, &guards);
    scan.check()?;
    let (found, secrets) = (std::mem::take(&mut scan.found), std::mem::take(&mut scan.secrets));
    let worktrees = std::mem::take(&mut scan.worktrees);
    let (folders, reported) = (std::mem::take(&mut scan.folders), std::mem::take(&mut scan.reported));
    let (folder_cache, unwatched) = scan.plain_folders.take().map(PlainFolders::finish).unwrap_or_default();
    drop(scan);
    (guards.existing_secrets, guards.existing_folders, guards.reported) = (secrets, folders, reported);
    guards.existing_worktrees = worktrees.into_iter().filter(|root| !host_env.real_home.starts_with(root)).collect();

    let ReferenceWalker { paths, links, relative_hooks, mut files, too_large, .. } = walker;
    builder.warnings.extend(too_large.iter().map(|folder| {
        let folder = host_env.typed(folder);
        format!("{folder} holds too many folders to search, so what its deepest links lead to is not guarded; guard that with --ro")
    }));
    (guards.paths, guards.relative_hooks) = (paths, relative_hooks);
    builder.protect_links(links);
    for (path, found) in &found {
        if found.what != Guarded::Settings && builder.files.writable(path) {
            builder.files.add(path.clone(), Tier::ReadOnly, Origin::Guard);
        }
    }
    found
        .iter()
        .filter(|(_, found)| found.what == Guarded::BackPointer)
        .for_each(|(path, _)| protect_worktree(builder, path));
    files.extend(found.keys().cloned());
    guards.existing.extend(found.keys().cloned());
    Ok(GuardedFiles { guards, found, read_only, files, crashes, unswept, folder_cache, unwatched })
}

/// Refuses the run if the box could write a guarded file through a hard link, since a guard protects only one name of a
/// file. A link that the box can't write, as in a backup or a package store, does no harm.
pub fn refuse_hard_links(builder: &PolicyBuilder<'_>, guarded: &GuardedFiles) -> Result<(), Error> {
    let private: Vec<PathBuf> = builder.private.iter().map(|private| private.stored.clone()).collect();
    guard::writable_alias(&guarded.files, &builder.files, &private)?.map_or(Ok(()), |(path, alias)| {
        Err(Error::HardLink { path: builder.host_env.typed(&path), alias: builder.host_env.typed(&alias) })
    })
}

/// Makes the git directory of a worktree that the box can't see read-only. Otherwise `git worktree prune` would take
/// the worktree for deleted, and remove its index.
fn protect_worktree(builder: &mut PolicyBuilder<'_>, back_pointer: &Path) {
    let Some(git_dir) = git::unseen_worktree(back_pointer, &builder.files) else { return };
    let is_own = builder.repository.as_ref().is_some_and(|repository| repository.git_dir == git_dir);
    if !is_own && builder.files.rule_on(git_dir).is_none() {
        builder.files.add(git_dir.to_owned(), Tier::ReadOnly, Origin::Git);
    }
}

/// Follows what guarded files refer to, since that must be guarded too: the targets of links, included configuration,
/// hooks folders and submodules.
struct ReferenceWalker<'d, 'a> {
    builder: &'d PolicyBuilder<'a>,
    user_git: &'d UserGit,
    indexes: &'d mut Indexes,
    relative_hooks: RelativeHooks,
    paths: BTreeMap<PathBuf, Guarded>,
    links: Vec<(PathBuf, PathBuf)>,
    seen: BTreeSet<PathBuf>,
    /// The files in guarded folders.
    files: BTreeSet<PathBuf>,
    /// The guarded folders that were too large to search completely.
    too_large: Vec<PathBuf>,
}

impl ReferenceWalker<'_, '_> {
    /// Adds `next` to the scan, and then whatever the files found refer to, until nothing new turns up.
    fn follow(&mut self, scan: &mut Scan<'_>, mut next: Vec<(PathBuf, Guarded)>) {
        loop {
            for (path, what) in next.drain(..) {
                let resolved = disk::resolve(&path);
                self.links.extend(resolved.links);
                if resolved.real.parent().is_some_and(|folder| self.builder.files.writable(folder)) {
                    scan.look_for(&resolved.real, what);
                    self.paths.entry(resolved.real).or_insert(what);
                }
            }
            for (path, found) in scan.found.clone() {
                if self.seen.insert(path.clone()) {
                    next.extend(self.references_of(scan, &path, &found));
                }
            }
            for root in &scan.worktrees.clone() {
                if self.seen.insert(root.clone()) {
                    let submodules = scan.look_into_submodules(root, self.indexes);
                    next.extend(submodules.into_iter().map(|pointer| (pointer, Guarded::Pointer)));
                    next.extend(self.hooks_of(root).into_iter().map(|folder| (folder, Guarded::Hooks)));
                }
            }
            if next.is_empty() {
                return;
            }
        }
    }

    fn references_of(&mut self, scan: &mut Scan<'_>, path: &Path, found: &Found) -> Vec<(PathBuf, Guarded)> {
        let (home, folder) = (&self.builder.host_env.home, path.parent().unwrap_or(path));
        let each = |paths: Vec<PathBuf>, what| paths.into_iter().map(move |path| (path, what));
        match (scan.links.get(path), found.what) {
            (Some(ways), _) => ways.iter().map(|(rest, what)| (path.join(rest), *what)).collect(),
            (None, Guarded::GitConfig) => {
                let mut config = Config::default();
                let included = config.add_with_includes(path, home);
                self.note_relative_hooks(folder, &config);
                let pointers =
                    config.paths("core.worktree", folder, home).iter().map(|root| root.join(".git")).collect();
                each(included, Guarded::GitConfig).chain(each(pointers, Guarded::Pointer)).collect()
            }
            (None, Guarded::BackPointer) => {
                git::read_path_file(path).map(|back| (folder.join(back), Guarded::Pointer)).into_iter().collect()
            }
            (None, Guarded::Pointer) => {
                scan.worktrees.insert(folder.to_owned());
                Vec::new()
            }
            (None, Guarded::Hooks | Guarded::File) => {
                let contents = scan.contents(path, found.what);
                self.files.extend(contents.files);
                self.too_large.extend((!contents.is_whole).then(|| path.to_owned()));
                each(contents.links, Guarded::File).collect()
            }
            (None, Guarded::CommonDir | Guarded::Settings) => Vec::new(),
        }
    }

    /// Returns every folder that `core.hooksPath` may name for the worktree at `root`.
    fn hooks_of(&mut self, root: &Path) -> Vec<PathBuf> {
        let home = &self.builder.host_env.home;
        let mut config = Config::default();
        if let Some(repository) = Repository::at(root) {
            config.add_with_includes(&repository.common_dir.join("config"), home);
            config.add_with_includes(&repository.git_dir.join("config.worktree"), home);
            self.note_relative_hooks(&repository.common_dir, &config);
        }
        [&self.user_git.config, &config].map(|config| config.paths(HOOKS_KEY, root, home)).concat()
    }

    fn note_relative_hooks(&mut self, git_dir: &Path, config: &Config) {
        self.relative_hooks.extend(config.relative_paths(HOOKS_KEY).map(|value| (Some(git_dir.to_owned()), value)));
    }
}
