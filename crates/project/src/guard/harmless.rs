//! Recognises the new git files that are harmless by their content alone. These are the ones that `git init`, `git
//! clone`, `git worktree add` and `git submodule` write.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use policy::{Files, Guarded};
use sys::disk::{self, FileType};

use super::quarantined_name::is_quarantined;
use super::{Found, Scan};
use crate::git::{self, Config, Repository};

impl Scan<'_> {
    /// Returns the paths at `path` that could make the host run something: `path` itself, some hooks in it, or none.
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

    /// Returns `Some(true)` for a harmless file. `None` means that the file could not be verified, so it is not
    /// harmless.
    fn is_harmless(&self, path: &Path, what: Guarded) -> Option<bool> {
        let (folder, stat) = (path.parent()?, disk::stat(path).ok()?);
        // Refuse a file with a second hard link, through which a later box could change it in spite of the guard.
        if disk::type_of(&stat) != FileType::RegularFile || stat.st_nlink > 1 {
            return None;
        }
        Some(match what {
            Guarded::File | Guarded::Settings | Guarded::Hooks => false,
            Guarded::BackPointer => true,
            // An empty file is harmless, and git creates these a moment before it fills them.
            _ if stat.st_size == 0 => true,
            Guarded::GitConfig => {
                let is_inert = |(key, values): (&String, &Vec<OsString>)| {
                    self.guards.keys.is_inert(key, values) || names_own_worktree(self.files, folder, key, values)
                };
                Config::keys(&disk::read(path, disk::SMALL_FILE).ok()?)?.iter().all(is_inert)
            }
            Guarded::Pointer => {
                let target = destination(self.files, folder, &git::pointer_target(path)?)?;
                // The target should point back at this worktree. But git writes that last for a submodule, and when it
                // moves a worktree, so any target in a `modules` or `worktrees` folder is considered too.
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
                let common = destination(self.files, folder, &git::read_path_file(path)?)?;
                worktrees.parent()? == common && self.git_dirs.contains(&common)
            }
        })
    }

    /// Returns whether `worktree` may point at `git_dir`. That the two point at each other proves little, since a box
    /// can write both. So the git directory must have been scanned. It must also be the project's or lie in the same
    /// grant, because a later run in `worktree` is given access to it automatically.
    fn is_plausible_git_dir(&self, git_dir: &Path, worktree: &Path) -> bool {
        let is_projects = self.guards.git_dirs.iter().any(|own| git_dir.starts_with(own));
        let root = worktree.ancestors().find(|above| self.guards.roots.contains(*above));
        self.git_dirs.contains(git_dir) && (is_projects || root.is_some_and(|root| git_dir.starts_with(root)))
    }
}

/// Returns whether `key` is a `core.worktree` whose worktree has a `.git` that leads back to `git_dir`, as in a
/// submodule.
pub(super) fn names_own_worktree(files: &Files, git_dir: &Path, key: &str, values: &[OsString]) -> bool {
    let leads_back = |root: PathBuf| destination(files, &root, &git::pointer_target(&root.join(".git"))?);
    let is_own = |value: &OsString| {
        destination(files, git_dir, value.as_ref()).and_then(leads_back).is_some_and(|back| back == git_dir)
    };
    key == "core.worktree" && values.iter().all(is_own)
}

/// Resolves `path` from `folder`. Returns `None` if a box could make it lead elsewhere later, by changing a link.
pub(super) fn destination(files: &Files, folder: &Path, path: &Path) -> Option<PathBuf> {
    let resolved = disk::resolve(&folder.join(path));
    let movable = resolved.links.iter().any(|(link, _)| files.writable(link));
    (!movable && !has_dotdot_after_name(path)).then_some(resolved.real)
}

/// Returns whether `path` has a `..` after a name. If that name is or becomes a link, the path does not lead where it
/// seems to.
pub(super) fn has_dotdot_after_name(path: &Path) -> bool {
    let mut descent = path.components().skip_while(|part| matches!(part, Component::ParentDir | Component::CurDir));
    descent.any(|part| part == Component::ParentDir)
}

/// Returns whether git ignores this file in a hooks folder, because it is a sample or has been quarantined.
pub(super) fn is_inactive_hook(hook: &Path) -> bool {
    hook.extension() == Some("sample".as_ref()) || hook.file_name().is_some_and(is_quarantined)
}
