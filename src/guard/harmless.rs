//! Which new guarded files may stay: those that `git init`, `clone`, `worktree add` and `submodule` write.

use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};

use super::{Found, Scan};
use crate::disk::{self, FileType};
use crate::git::{self, Config, Repository};
use crate::policy::{Guarded, Tier, Wildcard};

impl Scan<'_> {
    /// What at `path` could make the host run something: the path, some hooks in it, or nothing.
    pub fn dangers(&mut self, path: &Path, found: &Found) -> Vec<PathBuf> {
        match found {
            Found { what: Guarded::Hooks, beyond_link: None } => {
                let hooks = self.list(path).into_iter().map(|(name, _)| path.join(name));
                hooks.filter(|hook| !is_idle_hook(hook) && !self.is_checked_out_copy(hook)).collect()
            }
            Found { what, beyond_link: None } if self.is_harmless(path, *what) == Some(true) => Vec::new(),
            Found { what: Guarded::File, beyond_link: None } if self.is_checked_out_copy(path) => Vec::new(),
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
            Guarded::File | Guarded::Hooks => false,
            Guarded::BackPointer => true,
            // Git creates these a moment before it fills them.
            _ if stat.st_size == 0 => true,
            Guarded::GitConfig => {
                let inert = |(key, value): &(String, OsString)| match key.as_str() {
                    "core.worktree" => self.is_own_worktree(folder, Path::new(value)),
                    _ => is_inert(&self.guards.inert, key, value),
                };
                parse_strictly(&disk::read(path, disk::SMALL_FILE).ok()?)?.entries.iter().all(inert)
            }
            Guarded::Pointer => {
                let target = self.destination(folder, &git::pointer_target(path)?)?;
                // Git writes the way back last for a submodule, and when it moves a worktree.
                let kept_by_git = target
                    .ancestors()
                    .skip(1)
                    .filter(|above| above.ends_with("modules") || above.ends_with("worktrees"));
                let pointing_back = Repository::at(folder).map(|repository| repository.common_dir);
                kept_by_git
                    .filter_map(Path::parent)
                    .chain(pointing_back.as_deref())
                    .any(|owner| self.may_own(owner, folder))
            }
            Guarded::CommonDir => {
                let worktrees = folder.parent().filter(|parent| parent.ends_with("worktrees"))?;
                let common = self.destination(folder, &git::named_in(path)?)?;
                worktrees.parent()? == common && self.git_dirs.contains(&common)
            }
        })
    }

    /// Pointing back proves little when a box wrote both ends. The git directory must have been inspected, and must
    /// not lie in another grant, which a later run in `worktree` would then get unasked.
    fn may_own(&self, git_dir: &Path, worktree: &Path) -> bool {
        let is_projects = self.guards.git_dirs.iter().any(|own| git_dir.starts_with(own));
        let root = worktree.ancestors().find(|above| self.guards.roots.contains(*above));
        self.git_dirs.contains(git_dir) && (is_projects || root.is_some_and(|root| git_dir.starts_with(root)))
    }

    /// Whether `path` is in a linked worktree of the project, and holds only what the project has in that place.
    fn is_checked_out_copy(&self, path: &Path) -> bool {
        let Some(worktree) = Repository::around(path).filter(|found| self.guards.git_dirs.contains(&found.common_dir))
        else {
            return false;
        };
        let Ok(place) = path.strip_prefix(&worktree.root) else { return false };
        let mut originals = self.guards.roots.iter().map(|root| root.join(place));
        let is_fixed =
            |original: &Path| self.guards.existing.contains(original) || self.files.tier(original) == Tier::ReadOnly;
        originals.any(|original| original != path && is_fixed(&original) && is_copy(path, &original))
    }

    fn is_own_worktree(&self, git_dir: &Path, worktree: &Path) -> bool {
        let leads_back = |root: PathBuf| self.destination(&root, &git::pointer_target(&root.join(".git"))?);
        self.destination(git_dir, worktree).and_then(leads_back).is_some_and(|back| back == git_dir)
    }

    /// Where `path` leads from `folder`, unless a box could send it elsewhere later.
    fn destination(&self, folder: &Path, path: &Path) -> Option<PathBuf> {
        let mut descent = path.components().skip_while(|part| *part == Component::ParentDir);
        let resolved = disk::resolve(&folder.join(path));
        let movable = resolved.links.iter().any(|(link, _)| self.files.writable(link));
        (!movable && descent.all(|part| part != Component::ParentDir)).then_some(resolved.real)
    }
}

/// Git may still be writing it, so an empty file and a folder that lacks some entries count.
fn is_copy(copy: &Path, original: &Path) -> bool {
    let read = |path| disk::read(path, disk::SMALL_FILE).ok();
    match disk::stat(copy).map(|stat| (disk::type_of(&stat), stat.st_nlink)) {
        Ok((FileType::RegularFile, 1)) => {
            read(copy).zip(read(original)).is_some_and(|(copy, original)| copy.is_empty() || copy == original)
        }
        Ok((FileType::Directory, _)) if disk::is_folder(original) => disk::list(copy)
            .is_ok_and(|entries| entries.iter().all(|(name, _)| is_copy(&copy.join(name), &original.join(name)))),
        _ => false,
    }
}

pub(super) fn is_idle_hook(hook: &Path) -> bool {
    hook.extension() == Some("sample".as_ref())
        || hook.to_string_lossy().rsplit('/').next().is_some_and(|name| name.contains(".quarantined"))
}

/// Escapes and control characters are where two parsers might see different keys.
fn parse_strictly(bytes: &[u8]) -> Option<Config> {
    let plain = |byte: &u8| *byte != b'\\' && (!byte.is_ascii_control() || matches!(byte, b'\n' | b'\t'));
    bytes.iter().all(plain).then(|| Config::parse(bytes))?
}

/// `NAME::` in a URL runs a helper, and a leading dash makes an option of it.
fn is_inert(keys: &[Wildcard], key: &str, value: &OsStr) -> bool {
    let value = value.to_string_lossy();
    Wildcard::any(keys, key) && !value.contains("::") && !value.starts_with('-')
}
