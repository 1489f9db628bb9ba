//! Which files the host runs unasked, and where to look for them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Files, KeyRules, SecretNames, Tier, Wildcard, renamed};

/// Folders listed from a root down: `a/b/.env` is found.
pub const LEVELS: usize = 3;

/// What a guarded path is to the host. It decides which contents are harmless.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Guarded {
    /// A file, or a folder of them, in which any content may run.
    File,
    /// A folder such as `.vscode`, in which only some names are guarded.
    Settings,
    GitConfig,
    /// A folder of git hooks.
    Hooks,
    /// A `.git` file.
    Pointer,
    /// A linked worktree's `commondir`.
    CommonDir,
    /// A linked worktree's `gitdir`, which points back at its `.git` file.
    BackPointer,
}

impl Guarded {
    pub fn is_pointer(self) -> bool {
        matches!(self, Self::Pointer | Self::CommonDir | Self::BackPointer)
    }
}

/// The relative values of `core.hooksPath`, which name a folder in each worktree. Each comes with the git directory
/// whose configuration has it, or with none if it is the user's.
pub type RelativeHooks = BTreeSet<(Option<PathBuf>, PathBuf)>;

#[derive(Clone, Default)]
pub struct Guards {
    /// Where the walk starts.
    pub roots: BTreeSet<PathBuf>,
    /// Folders that it does not enter.
    pub skip: Vec<Wildcard>,
    pub secrets: SecretNames,
    /// Relative paths that are guarded in every folder of the walk.
    pub names: Vec<PathBuf>,
    /// With `--guards git`, the names that are only reported when they change.
    pub reported_names: Vec<PathBuf>,
    /// The paths with such a name that were there before the box started.
    pub reported: BTreeSet<PathBuf>,
    /// The folders of settings that are entries as a whole, and the folders in them that the box shares all the same.
    pub folders: Vec<PathBuf>,
    pub shared_folders: Vec<PathBuf>,
    /// The files that an agent rewrites all the time, and that are held with one notice only.
    pub private_settings: Vec<PathBuf>,
    /// Paths that are guarded wherever they are, whether or not they exist.
    pub paths: BTreeMap<PathBuf, Guarded>,
    /// The project's git directory, which the walk may not come by.
    pub git_dirs: BTreeSet<PathBuf>,
    pub relative_hooks: RelativeHooks,
    pub keys: KeyRules,
    /// Whether guarded files can't be changed at all. Then there are no `entries`.
    pub are_read_only: bool,
    /// The guarded files and folders that the box may change, though the host gets only some of its changes. One lies
    /// in another only by way of a shared folder. Other guarded paths that exist, but for the `links`, have
    /// read-only rules.
    pub entries: BTreeMap<PathBuf, Guarded>,
    /// The links at guarded paths that the box may remove, as git does to change one.
    pub links: BTreeMap<PathBuf, Guarded>,
    /// The guarded and hidden paths that were there before the box started.
    pub existing: BTreeSet<PathBuf>,
    /// The worktrees that were there, but for one that holds the home, which no run takes for its project.
    pub existing_worktrees: BTreeSet<PathBuf>,
    /// The folders of the walk that held anything.
    pub existing_folders: BTreeSet<PathBuf>,
    /// The files with a secret's name that were there.
    pub existing_secrets: BTreeSet<PathBuf>,
    /// When the search for them began.
    pub searched: Option<SystemTime>,
}

impl Guards {
    /// Whether the search for guarded files comes to this folder.
    pub fn is_walked(&self, folder: &Path, files: &Files) -> bool {
        let is_entered = |folder: &Path| {
            let is_skipped = folder.file_name().is_none_or(|name| name == ".git" || Wildcard::any(&self.skip, name));
            !is_skipped && files.readable(folder)
        };
        let last = folder.ancestors().take(LEVELS).find(|above| self.roots.contains(*above) || !is_entered(above));
        last.is_some_and(|root| self.roots.contains(root))
    }

    /// What `path` is by its name, whether or not it exists. Git's own files are told by their place instead.
    pub fn named(&self, path: &Path, files: &Files) -> Option<Guarded> {
        let is_named = |name: &PathBuf| {
            path.ends_with(name)
                && path.ancestors().nth(name.iter().count()).is_some_and(|it| self.is_walked(it, files))
        };
        let listed = self.paths.get(path).copied().or_else(|| self.names.iter().any(is_named).then_some(Guarded::File));
        listed.or_else(|| self.folders.iter().any(is_named).then_some(Guarded::Settings))
    }

    /// Whether a file at `path`, in a folder of settings, could make the host run something.
    pub fn guards_in(&self, folder: &Path, path: &Path) -> bool {
        let inner = path.strip_prefix(folder.parent().unwrap_or(folder)).unwrap_or(path);
        // The host's file system may ignore case.
        let fold = |path: &Path| PathBuf::from(path.to_string_lossy().to_uppercase().to_lowercase());
        let inner = fold(inner);
        let is_in = |name: &Path| inner.ancestors().any(|above| above.ends_with(name));
        // A link there would lead the host on to files of the box's choice.
        let leads_to = |name: &Path| name.ancestors().any(|start| start != Path::new("") && inner.ends_with(start));
        let is_listed = path.ancestors().any(|above| self.paths.contains_key(above))
            || self.paths.range(path.to_owned()..).next().is_some_and(|(listed, _)| listed.starts_with(path));
        is_listed
            || self.names.iter().map(|name| fold(name)).any(|name| is_in(&name) || leads_to(&name))
            || is_in(".git".as_ref())
            || ["head", "commondir"].iter().any(|name| inner.ends_with(name))
    }

    /// The folders in a folder of settings that the box shares with the host.
    pub fn shared_in(&self, folder: &Path) -> Vec<PathBuf> {
        let inside = self.shared_folders.iter().filter(|shared| shared.parent().is_some_and(|it| folder.ends_with(it)));
        inside.filter_map(|shared| shared.file_name().map(PathBuf::from)).collect()
    }

    /// Whether `path` lies beneath one of those in `folder`. What is guarded there makes an entry of its own.
    pub fn is_shared_beneath(&self, folder: &Path, path: &Path) -> bool {
        let rest = path.strip_prefix(folder).unwrap_or("".as_ref());
        rest.iter().count() > 1 && self.shared_in(folder).iter().any(|shared| rest.starts_with(shared))
    }

    /// Which of the `entries` is `path`, or holds it.
    pub fn owner<'a, T>(&self, entries: &BTreeMap<PathBuf, T>, path: &'a Path) -> Option<&'a Path> {
        path.ancestors().find(|above| entries.contains_key(*above)).filter(|it| !self.is_shared_beneath(it, path))
    }

    /// The same guards, after the folder `from` has been renamed.
    pub fn rename(&mut self, from: &Path, to: &Path) {
        let rename = |path: &PathBuf| renamed(path, from, to);
        let (existing, folders) = (&mut self.existing, &mut self.existing_folders);
        let (worktrees, secrets) = (&mut self.existing_worktrees, &mut self.existing_secrets);
        for paths in [&mut self.roots, &mut self.git_dirs, existing, folders, worktrees, secrets] {
            *paths = paths.iter().map(rename).collect();
        }
        self.paths = self.paths.iter().map(|(path, what)| (rename(path), *what)).collect();
        let hooks = self.relative_hooks.iter().map(|(owner, value)| (owner.as_ref().map(rename), value.clone()));
        self.relative_hooks = hooks.collect();
    }
}

impl Files {
    /// Whether the box may write `path` and all in it, with no rule there that could lift a guard or hide a file.
    /// A grant of a folder of settings lifts no guard in it.
    pub fn is_plainly_writable(&self, path: &Path, what: Guarded) -> bool {
        let is_idle = |(at, tier)| at == path && tier == Tier::ReadWrite && what == Guarded::Settings;
        path.parent().is_some_and(|folder| self.writable(folder))
            && self.rules_from(path).all(|(at, rule)| is_idle((at, rule.tier)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_a_folder_of_settings_the_guarded_names_and_the_ways_to_them_are_guarded() {
        let guards = Guards {
            names: [".claude/skills", ".claude/a/b.json", ".envrc"].map(PathBuf::from).into(),
            paths: [("/p/.claude/scripts/hook".into(), Guarded::File)].into(),
            ..Guards::default()
        };
        let guards_in = |inner: &str| guards.guards_in("/p/.claude".as_ref(), &Path::new("/p/.claude").join(inner));
        for inner in ["skills/x/y.md", "SKILLS/x", "ſkills", "a", "x/.envrc", "x/.git/config", "x/HEAD", "scripts"] {
            assert!(guards_in(inner), "{inner}");
        }
        for inner in ["notes.md", "a/c.json", "scripts/other", "skills2"] {
            assert!(!guards_in(inner), "{inner}");
        }
    }
}
