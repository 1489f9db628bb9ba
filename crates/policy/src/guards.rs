//! Decides which files are guarded. These are files that the user's tools run automatically, such as git hooks.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Files, KeyRules, SecretNames, Tier, Wildcard, fold, renamed};

/// How many levels of folders the scan lists, counting the root. With 3, it finds `a/b/.env`.
pub const LEVELS: usize = 3;

/// The kind of a guarded path, which decides what contents are harmless.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Guarded {
    /// A file, or a folder of files, in which any content might be run.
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

/// The relative values of `core.hooksPath`, which name a folder in each worktree. Each is paired with the git directory
/// whose configuration sets it, or with `None` if the user's global configuration does.
pub type RelativeHooks = BTreeSet<(Option<PathBuf>, PathBuf)>;

#[derive(Clone, Default)]
pub struct Guards {
    /// The folders in which the scan for guarded files and secrets starts.
    pub roots: BTreeSet<PathBuf>,
    /// How many levels it lists beyond [`LEVELS`].
    pub extra_levels: usize,
    /// The names of folders that the scan does not enter.
    pub skip: Vec<Wildcard>,
    pub secrets: SecretNames,
    /// Relative paths that are guarded in every folder that is scanned.
    pub names: Vec<PathBuf>,
    /// The names that `--guards git` leaves unguarded. A change to one is only reported.
    pub reported_names: Vec<PathBuf>,
    /// The paths that match `reported_names` and existed before the box started.
    pub reported: BTreeSet<PathBuf>,
    /// The names of settings folders, such as `.vscode`. Each is one of the `entries` as a whole.
    pub folders: Vec<PathBuf>,
    /// The subfolders of settings folders that the box still shares with the host, such as `.claude/worktrees`.
    pub shared_folders: Vec<PathBuf>,
    /// The files that an agent rewrites often. Changes to them are held, and only the first causes a notice.
    pub private_settings: Vec<PathBuf>,
    /// Absolute paths that are guarded whether or not they exist.
    pub paths: BTreeMap<PathBuf, Guarded>,
    /// The project's git directories, which the scan might not reach from the `roots`.
    pub git_dirs: BTreeSet<PathBuf>,
    pub relative_hooks: RelativeHooks,
    pub keys: KeyRules,
    /// Whether the box can't change guarded files at all. In that case `entries` is empty.
    pub are_read_only: bool,
    /// The guarded files and folders that the box may change, although only some changes reach the host. One entry lies
    /// inside another only if a shared folder is between them. Every other guarded path that exists has a read-only
    /// rule, except for the `links`.
    pub entries: BTreeMap<PathBuf, Guarded>,
    /// The symlinks at guarded paths that the box may remove. Git removes a symlink in order to change it.
    pub links: BTreeMap<PathBuf, Guarded>,
    /// The guarded and hidden paths that existed before the box started.
    pub existing: BTreeSet<PathBuf>,
    /// The worktrees that existed then. One that contains the home is left out, since it is never a run's project.
    pub existing_worktrees: BTreeSet<PathBuf>,
    /// The scanned folders that were not empty then.
    pub existing_folders: BTreeSet<PathBuf>,
    /// The files named like a secret that existed then.
    pub existing_secrets: BTreeSet<PathBuf>,
    /// When the scan that found these paths began.
    pub searched: Option<SystemTime>,
}

impl Guards {
    /// Whether the scan for guarded files lists this folder.
    pub fn is_walked(&self, folder: &Path, files: &Files) -> bool {
        let is_entered = |folder: &Path| {
            let is_skipped = folder.file_name().is_none_or(|name| name == ".git" || Wildcard::any(&self.skip, name));
            !is_skipped && files.readable(folder)
        };
        let last = folder
            .ancestors()
            .take(LEVELS + self.extra_levels)
            .find(|above| self.roots.contains(*above) || !is_entered(above));
        last.is_some_and(|root| self.roots.contains(root))
    }

    /// Returns the kind of `path` if its name makes it guarded. Git's own files are recognized elsewhere, by location.
    pub fn named(&self, path: &Path, files: &Files) -> Option<Guarded> {
        let is_named = |name: &PathBuf| {
            path.ends_with(name)
                && path.ancestors().nth(name.iter().count()).is_some_and(|it| self.is_walked(it, files))
        };
        let listed = self.paths.get(path).copied().or_else(|| self.names.iter().any(is_named).then_some(Guarded::File));
        listed.or_else(|| self.folders.iter().any(is_named).then_some(Guarded::Settings))
    }

    /// Whether a file at `path`, inside the settings folder `folder`, could make the host run something.
    pub fn guards_in(&self, folder: &Path, path: &Path) -> bool {
        let inner = path.strip_prefix(folder.parent().unwrap_or(folder)).unwrap_or(path);
        let inner = fold(inner);
        let is_in = |name: &Path| inner.ancestors().any(|above| above.ends_with(name));
        // A parent of a guarded name counts too, since a symlink there would lead the host to files that the box chose.
        let leads_to = |name: &Path| name.ancestors().any(|start| start != Path::new("") && inner.ends_with(start));
        let is_listed = path.ancestors().any(|above| self.paths.contains_key(above))
            || self.paths.range(path.to_owned()..).next().is_some_and(|(listed, _)| listed.starts_with(path));
        is_listed
            || self.names.iter().map(fold).any(|name| is_in(&name) || leads_to(&name))
            || is_in(".git".as_ref())
            || ["head", "commondir"].iter().any(|name| inner.ends_with(name))
    }

    /// Returns the names of the subfolders of the settings folder `folder` that the box shares with the host.
    pub fn shared_in(&self, folder: &Path) -> Vec<PathBuf> {
        let inside = self.shared_folders.iter().filter(|shared| shared.parent().is_some_and(|it| folder.ends_with(it)));
        inside.filter_map(|shared| shared.file_name().map(PathBuf::from)).collect()
    }

    /// Whether `path` is inside a shared subfolder of `folder`. A guarded file there is an entry of its own.
    pub fn is_shared_beneath(&self, folder: &Path, path: &Path) -> bool {
        let rest = path.strip_prefix(folder).unwrap_or("".as_ref());
        rest.iter().count() > 1 && self.shared_in(folder).iter().any(|shared| rest.starts_with(shared))
    }

    /// Returns the entry that is `path` or contains it.
    pub fn owner<'a, T>(&self, entries: &BTreeMap<PathBuf, T>, path: &'a Path) -> Option<&'a Path> {
        path.ancestors().find(|above| entries.contains_key(*above)).filter(|it| !self.is_shared_beneath(it, path))
    }

    /// Updates the paths after the folder `from` has been renamed.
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
    /// Whether the box may write `path` and everything in it, and no rule there lifts a guard or hides a file. A grant
    /// of a settings folder itself is ignored, since it lifts no guard inside that folder.
    pub fn is_plainly_writable(&self, path: &Path, what: Guarded) -> bool {
        let is_redundant = |(at, tier)| at == path && tier == Tier::ReadWrite && what == Guarded::Settings;
        path.parent().is_some_and(|folder| self.writable(folder))
            && self.rules_from(path).all(|(at, rule)| is_redundant((at, rule.tier)))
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
