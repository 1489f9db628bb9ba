//! Which new files of git's may stay on their looks alone: those that `git init`, `clone`, `worktree add` and
//! `submodule` write.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use policy::{Files, Guarded};
use sys::disk::{self, FileType};

use super::quarantined_name::is_quarantined;
use super::{Found, Scan};
use crate::git::{self, Config, Repository};

impl Scan<'_> {
    /// What at `path` could make the host run something: the path, some hooks in it, or nothing.
    pub fn dangers(&mut self, path: &Path, found: &Found) -> Vec<PathBuf> {
        match found {
            Found { what: Guarded::Hooks, is_link: false } => {
                let hooks = self.list(path).into_iter().map(|(name, _)| path.join(name));
                hooks.filter(|hook| !is_inactive_hook(hook)).collect()
            }
            Found { what: Guarded::Settings, .. } => Vec::new(),
            Found { what, is_link: false } if self.is_harmless(path, *what) == Some(true) => Vec::new(),
            _ => vec![path.to_owned()],
        }
    }

    fn is_harmless(&self, path: &Path, what: Guarded) -> Option<bool> {
        let (folder, stat) = (path.parent()?, disk::stat(path).ok()?);
        // Through a second name, a later box could change it in spite of the guard.
        if disk::type_of(&stat) != FileType::RegularFile || stat.st_nlink > 1 {
            return None;
        }
        Some(match what {
            Guarded::File | Guarded::Settings | Guarded::Hooks => false,
            Guarded::BackPointer => true,
            // Git creates these a moment before it fills them.
            _ if stat.st_size == 0 => true,
            Guarded::GitConfig => {
                let is_inert = |(key, values): (&String, &Vec<OsString>)| {
                    self.guards.keys.is_inert(key, values) || names_own_worktree(self.files, folder, key, values)
                };
                Config::keys(&disk::read(path, disk::SMALL_FILE).ok()?)?.iter().all(is_inert)
            }
            Guarded::Pointer => {
                let target = destination(self.files, folder, &git::pointer_target(path)?)?;
                // Git writes the way back last for a submodule, and when it moves a worktree.
                let kept_by_git = target
                    .ancestors()
                    .skip(1)
                    .filter(|above| above.ends_with("modules") || above.ends_with("worktrees"));
                let pointing_back = Repository::at(folder).map(|repository| repository.common_dir);
                kept_by_git
                    .filter_map(Path::parent)
                    .chain(pointing_back.as_deref())
                    .any(|owner| self.is_plausible_git_dir(owner, folder))
            }
            Guarded::CommonDir => {
                let worktrees = folder.parent().filter(|parent| parent.ends_with("worktrees"))?;
                let common = destination(self.files, folder, &git::named_in(path)?)?;
                worktrees.parent()? == common && self.git_dirs.contains(&common)
            }
        })
    }

    /// Pointing back proves little when a box wrote both ends. The git directory must have been inspected, and must
    /// not lie in another grant, which a later run in `worktree` would then get unasked.
    fn is_plausible_git_dir(&self, git_dir: &Path, worktree: &Path) -> bool {
        let is_projects = self.guards.git_dirs.iter().any(|own| git_dir.starts_with(own));
        let root = worktree.ancestors().find(|above| self.guards.roots.contains(*above));
        self.git_dirs.contains(git_dir) && (is_projects || root.is_some_and(|root| git_dir.starts_with(root)))
    }
}

/// Whether this is a `core.worktree` that names a worktree whose `.git` leads back to `git_dir`, as in a submodule.
pub(super) fn names_own_worktree(files: &Files, git_dir: &Path, key: &str, values: &[OsString]) -> bool {
    let leads_back = |root: PathBuf| destination(files, &root, &git::pointer_target(&root.join(".git"))?);
    let is_own = |value: &OsString| {
        destination(files, git_dir, value.as_ref()).and_then(leads_back).is_some_and(|back| back == git_dir)
    };
    key == "core.worktree" && values.iter().all(is_own)
}

/// Where `path` leads from `folder`, unless a box could send it elsewhere later.
pub(super) fn destination(files: &Files, folder: &Path, path: &Path) -> Option<PathBuf> {
    let resolved = disk::resolve(&folder.join(path));
    let movable = resolved.links.iter().any(|(link, _)| files.writable(link));
    (!movable && !has_dotdot_after_name(path)).then_some(resolved.real)
}

/// Whether `path` has a `..` after a name. If that name is a link, it leads somewhere else than it seems to.
pub(super) fn has_dotdot_after_name(path: &Path) -> bool {
    let mut descent = path.components().skip_while(|part| matches!(part, Component::ParentDir | Component::CurDir));
    descent.any(|part| part == Component::ParentDir)
}

pub(super) fn is_inactive_hook(hook: &Path) -> bool {
    hook.extension() == Some("sample".as_ref()) || hook.file_name().is_some_and(is_quarantined)
}
