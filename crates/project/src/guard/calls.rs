//! Removes, creates and renames files for the box where the mount of a private copy is in the way.
//!
//! The kernel refuses to remove or rename a mount point, and git removes a file before it writes it. So init passes
//! such calls on to the launcher, which can make them because the mounts are not in its namespace. The launcher acts
//! only on paths that the box may write and that contain no policy rule, and it follows no link.

use std::io;
use std::path::{Path, PathBuf};

use policy::{CallResult, FileCall, Guarded, Operand};
use rustix::fs::RenameFlags;
use rustix::io::Errno;
use sys::disk::{self, FileType};

use super::entry::{Context, Entry};
use super::mirror::{self, Mirror};
use super::tree::{self, Tree};
use super::unlock::Unlocker;
use super::{Sweeper, originals};
use crate::records::copies::GuardedPath;

/// The result to give the box. `None` lets the kernel make the box's own call as usual.
type CallOutcome = Option<io::Result<()>>;

/// A path from one of the box's calls.
struct Located {
    /// The path as the box sees it.
    path: PathBuf,
    /// Where the launcher finds that file: at the same path, or in a private copy.
    real: PathBuf,
    is_from_git: bool,
}

impl Located {
    fn is_in_copy(&self) -> bool {
        self.path != self.real
    }
}

impl Sweeper {
    /// Handles one of the box's calls, and sends the result to init under the call's `number`.
    pub fn answer(&mut self, number: u64, call: &FileCall) {
        self.context.judge.begin_round();
        let outcome = match call {
            _ if self.must_end() => None,
            FileCall::Unlink(operand) => self.locate(operand).and_then(|it| self.unlink(&it)),
            FileCall::Rmdir(operand) => self.locate(operand).and_then(|it| self.rmdir(&it)),
            FileCall::Mkdir(operand) => self.locate(operand).and_then(|it| self.mkdir(&it)),
            FileCall::Rename { from, to, may_replace } => {
                self.locate(from).zip(self.locate(to)).and_then(|(from, to)| self.rename(&from, &to, *may_replace))
            }
        };
        let failed = |cause: io::Error| CallResult::Failed(cause.raw_os_error().unwrap_or(libc::EIO));
        let result = outcome.map_or(CallResult::Proceed, |outcome| outcome.map_or_else(failed, |()| CallResult::Done));
        self.context.overmounts.iter().for_each(|overmounts| overmounts.answer(number, result));
    }

    /// Finds the file that `operand` names. Returns `None` if the launcher must not act on it.
    ///
    /// It also checks the entry at that path, so that earlier changes have been dealt with before the call is made.
    fn locate(&mut self, operand: &Operand) -> Option<Located> {
        let (path, files) = (PathBuf::from(&operand.path), self.context.judge.files.clone());
        let folder = path.parent().filter(|_| files.is_plainly_writable(&path, Guarded::Settings))?;
        let in_copy = self.owner(folder).and_then(|owner| {
            Some(tree::join(&self.entries.get(owner)?.slot.copy(), folder.strip_prefix(owner).ok()?))
        });
        #[allow(clippy::unnecessary_cast, reason = "macOS has another type for a device")]
        let is_same_folder =
            |folder: &PathBuf| disk::stat(folder).is_ok_and(|it| (it.st_dev as u64, it.st_ino) == operand.folder);
        // Root could change folders that the box can't, so as root we require the permissions that the box would need.
        let may_change = |folder: &PathBuf| disk::stat(folder).is_ok_and(|it| it.st_mode & 0o300 == 0o300);
        // Init has told us the inode of the parent folder, which shows whether the box sees the copy or the host's own.
        let real = in_copy.into_iter().chain([folder.to_owned()]).find(is_same_folder);
        let real =
            real.filter(|real| !rustix::process::geteuid().is_root() || disk::is_own_folder(real) && may_change(real))?;
        self.check(&path, &mut Unlocker::new(&files));
        let name = path.file_name()?;
        if let Ok(file) = disk::stat(&real.join(name)) {
            // Require the exact name. Where the file system ignores case, another spelling would get past a rule.
            let has_exact_name = disk::list(&real).ok()?.iter().any(|(listed, _)| listed == name);
            (has_exact_name && (file.st_uid == 0 || !rustix::process::geteuid().is_root())).then_some(())?;
        }
        Some(Located { real: real.join(name), path, is_from_git: operand.is_from_git })
    }

    /// Returns whether `path` is a shared folder, where the box sees the host's own files inside an entry's copy.
    fn is_shared(&self, path: &Path) -> bool {
        let owner = path.parent().and_then(|folder| self.entries.get(folder));
        owner.is_some_and(|entry| entry.reader.shared.iter().any(|name| path.ends_with(name)))
    }

    /// Returns the entry at `path`, if it has a private copy. The box sees that copy, unless it has removed the path.
    fn mounted(&mut self, path: &Path) -> Option<(&mut Entry, &mut Context)> {
        self.entries.get_mut(path).filter(|entry| entry.is_mirrored).map(|entry| (entry, &mut self.context))
    }

    /// Returns whether `path` is or contains the project's git config. The box may not remove that, because git on the
    /// host would no longer recognise the repository.
    fn holds_own_config(&self, path: &Path) -> bool {
        self.context.judge.guards.git_dirs.iter().any(|git_dir| git_dir.join("config").starts_with(path))
    }

    fn unlink(&mut self, file: &Located) -> CallOutcome {
        if disk::kind(&file.path) == Some(FileType::Symlink) && self.expose_links(&file.path) {
            return Some(disk::remove(&file.path).map_err(Into::into));
        }
        let entry = self.entries.get(&file.path).filter(|entry| !entry.guarded().is_folder && !entry.is_read_only)?;
        if self.holds_own_config(&file.path) || entry.slot.is_parked() {
            return None;
        }
        Some(if entry.is_mirrored {
            self.remove_from_box(&file.path)
        } else {
            disk::remove(&file.path).map_err(Into::into)
        })
    }

    /// Makes the entry at `path` disappear from the box. The host's version is parked, and a placeholder is just
    /// removed.
    fn remove_from_box(&mut self, path: &Path) -> io::Result<()> {
        let Some((entry, _)) = self.mounted(path) else { return Ok(()) };
        let mut mirror = entry.open()?;
        if mirror.slot.is_parked() {
            return Ok(());
        }
        if !mirror.record.notes.is_placeholder {
            entry.keep_in_use();
            (entry.is_absent, entry.is_due) = (true, true);
            return mirror.park();
        }
        mirror.forget()?;
        self.context.notices.forget_under(path);
        self.drop_entry(path);
        tree::write(path, None)
    }

    fn rmdir(&mut self, folder: &Located) -> CallOutcome {
        // Inside an entry, only a shared folder needs our help, since it is a mount point.
        if self.owner(&folder.path).is_some_and(|owner| owner != folder.path) {
            let is_shared = self.is_shared(&folder.path);
            let remove = || disk::remove(&folder.path).and_then(|()| disk::remove(&folder.real));
            return (is_shared && folder.is_in_copy() && disk::is_folder(&folder.path)).then(|| Ok(remove()?));
        }
        if self.mounted(&folder.path).is_some_and(|(entry, _)| entry.guarded().is_folder && !entry.slot.is_parked()) {
            return Some(self.remove_folder(&folder.path));
        }
        // This is an ordinary folder, but init may have pinned it with a mount because a guarded path lies beneath. It
        // counts as empty if all that is left is what the box could not remove: guarded folders that it has emptied,
        // and files that we quarantined after it had listed the folder.
        let inside = disk::list(&folder.path).ok()?.into_iter().map(|(name, kind)| (folder.path.join(name), kind));
        let is_quarantined = |(path, kind): &(PathBuf, FileType)| {
            *kind == FileType::RegularFile && self.context.notices.is_just_quarantined(path)
        };
        let (copies, inside): (Vec<_>, Vec<_>) = inside.partition(is_quarantined);
        let is_removed = |entry: &Entry| entry.is_removed && disk::is_empty_folder(&entry.slot.copy());
        if !inside.iter().all(|(path, _)| self.entries.get(path).is_some_and(is_removed)) {
            return Some(Err(Errno::NOTEMPTY.into()));
        }
        let mut remove = || {
            inside.iter().try_for_each(|(path, _)| self.remove_from_box(path))?;
            Ok(copies.iter().map(|(path, _)| path).chain([&folder.path]).try_for_each(|path| disk::remove(path))?)
        };
        let removed = remove();
        self.forget_repository(&folder.path);
        Some(removed)
    }

    /// Removes a guarded folder for the box. If the host still has files there, the box keeps seeing an empty folder.
    fn remove_folder(&mut self, path: &Path) -> io::Result<()> {
        let Some((entry, _)) = self.mounted(path) else { return Ok(()) };
        if !disk::list(&entry.slot.copy())?.is_empty() {
            return Err(Errno::NOTEMPTY.into());
        }
        entry.is_removed = true;
        if disk::list(path)?.is_empty() { self.remove_from_box(path) } else { Ok(()) }
    }

    /// Drops the parked files beneath `folder` whose nested repository has been removed. The host does not get them
    /// back.
    fn forget_repository(&mut self, folder: &Path) {
        for path in self.entries_from(folder) {
            let is_gone = |entry: &&Entry| entry.slot.is_parked() && entry.has_gone_with_its_repository();
            if self
                .entries
                .get(&path)
                .filter(is_gone)
                .is_some_and(|it| it.open().and_then(|mut it| it.forget()).is_ok())
            {
                self.context.notices.forget_under(&path);
                self.drop_entry(&path);
            }
        }
    }

    /// Called before the box creates something at `path`. It exposes the entries there that the host has removed, so
    /// that what appears next is judged and is not taken for the user's work.
    fn expect_box_writes(&mut self, path: &Path) {
        self.expose_links(path);
        self.removed_by_host.retain(|removed_by_host| !removed_by_host.starts_with(path));
        for path in self.entries_from(path).into_iter().filter(|path| disk::kind(path).is_none()) {
            let is_unexposed = |entry: &&mut Entry| entry.accepted.is_none() && !entry.slot.is_parked();
            if let Some(entry) = self.entries.get_mut(&path).filter(is_unexposed) {
                entry.expose(Tree::new(), &mut self.context);
            }
        }
    }

    fn mkdir(&mut self, folder: &Located) -> CallOutcome {
        let path = &folder.path;
        self.expect_box_writes(path);
        // Inside an entry, only a new shared folder needs our help. It is made on the host and then mounted.
        if let Some(owner) = self.owner(path).filter(|owner| owner != path) {
            let is_new = self.is_shared(path) && folder.is_in_copy() && disk::kind(&folder.real).is_none();
            let (entry, context) = self.mounted(owner).filter(|_| is_new)?;
            return Some(disk::make_folder(path).map_err(Into::into).and_then(|()| entry.mount(context).map(drop)));
        }
        // The box may be making a guarded folder again after removing it.
        if let Some((entry, context)) = self.mounted(path).filter(|(entry, _)| entry.guarded().is_folder) {
            if entry.slot.is_parked() {
                return Some(entry.open().and_then(|mut mirror| bring_back(entry, &mut mirror, context)));
            }
            return std::mem::take(&mut entry.is_removed).then_some(Ok(()));
        }
        // A new folder with a guarded name gets a private copy at once, so that the box never writes the host's.
        let judge = &self.context.judge;
        let what =
            judge.guards.named(path, &judge.files).filter(|what| !what.is_pointer() && *what != Guarded::GitConfig)?;
        if disk::kind(path).is_some()
            || !self.entries_from(path).is_empty()
            || !judge.files.is_plainly_writable(path, what)
        {
            return None;
        }
        self.add_exposed_entry(GuardedPath { path: path.clone(), what, is_folder: true });
        let entry = self.entries.get_mut(path)?;
        // If one of these steps fails, the box makes the folder itself, and what it puts there is quarantined.
        let mut mirror = entry.open().ok()?;
        mirror.pull().ok()?;
        tree::empty(&mirror.slot.copy());
        entry.keep_in_use();
        mirror.add_placeholder().ok()?;
        entry.is_mirrored = true;
        Some(entry.mount(&self.context).map(drop))
    }

    fn rename(&mut self, from: &Located, to: &Located, may_replace: bool) -> CallOutcome {
        let is_mounted =
            |path: &PathBuf| self.entries.get(path).is_some_and(|it| it.is_mirrored && !it.slot.is_parked());
        let moving: Vec<PathBuf> = self.entries_from(&from.path).into_iter().filter(is_mounted).collect();
        let is_onto_mount = is_mounted(&to.path);
        let files = self.context.judge.files.clone();
        let grant = |it: &Located| files.rule_for(it.path.parent()?).map(|(top, _)| top.to_owned());
        let is_read_only = |it: &Located| {
            let around = self.owner(&it.path).map(Path::to_owned).into_iter().chain(self.entries_from(&it.path));
            around.filter_map(|path| self.entries.get(&path)).any(|entry| entry.is_read_only)
        };
        // These cases are left to the kernel, where the box's mounts and rules apply.
        let is_refused = [from, to].into_iter().any(|it| is_read_only(it) || self.is_shared(&it.path));
        if is_refused
            || self.holds_own_config(&from.path)
            || to.path.starts_with(&from.path)
            || grant(from) != grant(to)
        {
            return None;
        }
        self.expect_box_writes(&to.path);
        self.expose_links(&from.path);
        let is_folder = disk::kind(&from.real)? == FileType::Directory;
        let is_removed = self.entries.get(&to.path).is_some_and(|entry| entry.is_removed);
        let holds_shared = |path: &PathBuf| {
            self.context.judge.guards.shared_in(path).iter().any(|name| disk::kind(&path.join(name)).is_some())
        };
        let renamed = match disk::kind(&to.real).filter(|_| !is_removed) {
            Some(_) if !may_replace => Err(Errno::EXIST.into()),
            Some(FileType::Directory) if !is_folder => Err(Errno::ISDIR.into()),
            Some(kind) if is_folder && kind != FileType::Directory => Err(Errno::NOTDIR.into()),
            // A shared folder is not part of the copy, so it can't move with it. `EXDEV` makes `mv` copy and remove.
            _ if moving.iter().any(holds_shared) => Err(Errno::XDEV.into()),
            _ if is_onto_mount || moving.contains(&from.path) => self.rename_by_copy(from, to, is_onto_mount),
            _ => self.rename_with_entries(from, to, &moving, may_replace),
        };
        self.changes.needs_scan = true;
        self.check(&to.path, &mut Unlocker::new(&files));
        Some(renamed)
    }

    /// Renames from or onto a mount point. The mount itself can't move, so its content is moved instead.
    fn rename_by_copy(&mut self, from: &Located, to: &Located, is_onto_mount: bool) -> io::Result<()> {
        let source = self.mounted(&from.path).map(|(entry, _)| entry.slot.copy());
        let (is_from_mount, source) = (source.is_some(), source.unwrap_or(from.real.clone()));
        let target = self.mounted(&to.path).filter(|_| is_onto_mount).map(|(entry, _)| {
            entry.is_removed = false;
            entry.slot.copy()
        });
        let target = target.unwrap_or(to.real.clone());
        if disk::is_folder(&source) {
            disk::make_folder(&target)?;
            if !disk::list(&target)?.is_empty() {
                return Err(Errno::NOTEMPTY.into());
            }
            // The entries beneath the source can't be moved this way. `EXDEV` makes `mv` copy and remove instead.
            if !is_from_mount && !self.entries_from(&from.path).is_empty() {
                return Err(Errno::XDEV.into());
            }
            for (name, _) in disk::list(&source)? {
                move_across(&source.join(&name), &target.join(&name), RenameFlags::empty())?;
            }
            // For git, the old folder has to disappear completely, from the host too. `git mv` would otherwise take it
            // for a folder to move things into.
            return match is_from_mount {
                true if from.is_from_git => self.remove_from_box(&from.path),
                true => self.remove_folder(&from.path),
                false => Ok(disk::remove(&source)?),
            };
        }
        let file = tree::read_node(&source)?.filter(|node| node.content().is_some()).ok_or(Errno::BUSY)?;
        if is_onto_mount { tree::overwrite(&target, &file) } else { tree::write(&target, Some(&file)) }?;
        if is_from_mount { self.remove_from_box(&from.path) } else { Ok(disk::remove(&source)?) }
    }

    /// Renames a path that may have mounted entries, `moving`, beneath it. The host's versions of those are parked
    /// under their old paths. The box's versions are written at the new paths, where they are judged as new files.
    fn rename_with_entries(
        &mut self,
        from: &Located,
        to: &Located,
        moving: &[PathBuf],
        may_replace: bool,
    ) -> io::Result<()> {
        let mut copies = Vec::new();
        for path in moving {
            let Some((entry, _)) = self.mounted(path) else { continue };
            let copy = entry.reader.read(&entry.slot.copy())?;
            let relative = path.strip_prefix(&from.path).unwrap_or(path).to_owned();
            copies.push((relative, copy, entry.guarded().is_folder && !entry.is_removed, entry.slot.copy()));
        }
        let taken = copies.iter().zip(moving).try_for_each(|((.., copy), path)| {
            tree::empty(copy);
            self.remove_from_box(path)
        });
        let flags = if may_replace { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
        let renamed = taken.and_then(|()| match from.is_in_copy() || to.is_in_copy() {
            true if moving.is_empty() => move_across(&from.real, &to.real, flags),
            _ => Ok(disk::rename(&from.real, &to.real, flags)?),
        });
        // If the rename failed, write the box's versions at their old paths. The next check then unparks the host's.
        let root = if renamed.is_ok() { &to.real } else { &from.real };
        let written = copies.iter().try_for_each(|(relative, copy, is_folder, _)| {
            is_folder.then(|| disk::make_folder(&root.join(relative))).transpose()?;
            tree::write_all(&root.join(relative), copy)
        });
        // If the box's versions could not be written, only the parked ones are left. Detach them from their repository,
        // so that they are restored even though it has moved.
        for path in moving.iter().filter(|_| written.is_err()) {
            self.entries.get_mut(path).into_iter().for_each(|entry| entry.repository = None);
        }
        self.forget_repository(&from.path);
        self.changes.paths.insert(from.path.clone());
        written.and(renamed)
    }
}

/// Renames a file into or out of a copy. The store may be on another file system, and then this copies and removes.
fn move_across(from: &Path, to: &Path, flags: RenameFlags) -> io::Result<()> {
    match disk::rename(from, to, flags) {
        // Root does not copy a folder, because it could read files in there that the box can't.
        Err(Errno::XDEV) if !disk::is_folder(from) || !rustix::process::geteuid().is_root() => {
            tree::write_all(to, &originals::read_whole(from)?).map(|()| mirror::remove(from))
        }
        renamed => Ok(renamed?),
    }
}

/// Unparks a folder that the box is making again, and mounts its copy.
fn bring_back(entry: &mut Entry, mirror: &mut Mirror, context: &mut Context) -> io::Result<()> {
    entry.unpark(mirror, context)?;
    mirror.save(!entry.held.is_empty())?;
    // The mount comes back with the folder, but the folders above it may be new, and init has to pin them again.
    entry.mount(context).map(drop)
}
