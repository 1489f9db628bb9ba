//! Removes and renames for the box, where the mount of a private copy is in the way.
//!
//! The launcher can do that because the mounts are not in its own namespace. It acts only on paths that the box may
//! write and that hold no rule, and follows no link.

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
use crate::git::Repository;
use crate::records::copies::GuardedPath;

/// `None` leaves the call to the kernel.
type CallOutcome = Option<io::Result<()>>;

/// A path of the box's, and where that is to us: in the same place, or in a copy.
struct Located {
    path: PathBuf,
    real: PathBuf,
}

impl Located {
    fn is_in_copy(&self) -> bool {
        self.path != self.real
    }
}

impl Sweeper {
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

    /// Also settles the entries there, so that what the box asks is done to what it has seen.
    fn locate(&mut self, operand: &Operand) -> Option<Located> {
        let (path, files) = (PathBuf::from(&operand.path), self.context.judge.files.clone());
        let folder = path.parent().filter(|_| files.is_plainly_writable(&path, Guarded::Settings))?;
        let in_copy = self.owner(folder).and_then(|owner| {
            Some(tree::join(&self.entries.get(owner)?.slot.copy(), folder.strip_prefix(owner).ok()?))
        });
        #[allow(clippy::unnecessary_cast, reason = "macOS has another type for a device")]
        let is_same_folder =
            |folder: &PathBuf| disk::stat(folder).is_ok_and(|it| (it.st_dev as u64, it.st_ino) == operand.folder);
        // As root, we could change folders that the box can't.
        let may_change = |folder: &PathBuf| disk::stat(folder).is_ok_and(|it| it.st_mode & 0o300 == 0o300);
        let real = in_copy.into_iter().chain([folder.to_owned()]).find(is_same_folder);
        let real =
            real.filter(|real| !rustix::process::geteuid().is_root() || disk::is_own_folder(real) && may_change(real))?;
        self.check(&path, &mut Unlocker::new(&files));
        let name = path.file_name()?;
        if let Ok(file) = disk::stat(&real.join(name)) {
            // Where the file system ignores case, another spelling would get past a rule.
            let has_exact_name = disk::list(&real).ok()?.iter().any(|(listed, _)| listed == name);
            (has_exact_name && (file.st_uid == 0 || !rustix::process::geteuid().is_root())).then_some(())?;
        }
        Some(Located { real: real.join(name), path })
    }

    /// Whether `path` is a folder that the host shares through an entry's copy.
    fn is_shared(&self, path: &Path) -> bool {
        let owner = path.parent().and_then(|folder| self.entries.get(folder));
        owner.is_some_and(|entry| entry.reader.shared.iter().any(|name| path.ends_with(name)))
    }

    /// The entry at `path`, if the box sees its copy there or has removed it.
    fn mounted(&mut self, path: &Path) -> Option<(&mut Entry, &mut Context)> {
        self.entries.get_mut(path).filter(|entry| entry.is_mirrored).map(|entry| (entry, &mut self.context))
    }

    /// Without its config, git on the host would not know the project's repository.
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

    /// Takes the entry at `path` out of the box's sight. If the host has its own there, that is parked.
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
        if self.owner(&folder.path).is_some_and(|owner| owner != folder.path) {
            let is_shared = self.is_shared(&folder.path);
            let remove = || disk::remove(&folder.path).and_then(|()| disk::remove(&folder.real));
            return (is_shared && folder.is_in_copy() && disk::is_folder(&folder.path)).then(|| Ok(remove()?));
        }
        if self.mounted(&folder.path).is_some_and(|(entry, _)| entry.guarded().is_folder && !entry.slot.is_parked()) {
            return Some(self.remove_folder(&folder.path));
        }
        // It may be pinned. What the box has removed from it must not keep it from being removed in turn: a folder
        // that the host keeps, or a file that was quarantined after the box had listed what to remove.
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

    fn remove_folder(&mut self, path: &Path) -> io::Result<()> {
        let Some((entry, _)) = self.mounted(path) else { return Ok(()) };
        if !disk::list(&entry.slot.copy())?.is_empty() {
            return Err(Errno::NOTEMPTY.into());
        }
        entry.is_removed = true;
        if disk::list(path)?.is_empty() { self.remove_from_box(path) } else { Ok(()) }
    }

    /// If `folder` was a nested repository, what belonged to it is not kept for the host.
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

    /// Whatever the host has removed at `path` or beneath it, what comes there now is the box's.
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
        if let Some(owner) = self.owner(path).filter(|owner| owner != path) {
            let is_new = self.is_shared(path) && folder.is_in_copy() && disk::kind(&folder.real).is_none();
            let (entry, context) = self.mounted(owner).filter(|_| is_new)?;
            return Some(disk::make_folder(path).map_err(Into::into).and_then(|()| entry.mount(context).map(drop)));
        }
        if let Some((entry, context)) = self.mounted(path).filter(|(entry, _)| entry.guarded().is_folder) {
            if entry.slot.is_parked() {
                return Some(entry.open().and_then(|mut mirror| bring_back(entry, &mut mirror, context)));
            }
            return std::mem::take(&mut entry.is_removed).then_some(Ok(()));
        }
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
        // If this fails, the box makes the folder itself, and what it puts there is quarantined.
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
            // A shared folder is not in the copy, and can't move with it. With this error, `mv` copies and removes.
            _ if moving.iter().any(holds_shared) => Err(Errno::XDEV.into()),
            _ if is_onto_mount || moving.contains(&from.path) => self.rename_by_copy(from, to, is_onto_mount),
            _ => self.rename_with_entries(from, to, &moving, may_replace),
        };
        self.changes.needs_scan = true;
        self.check(&to.path, &mut Unlocker::new(&files));
        Some(renamed)
    }

    /// A mount stays where it is, so a rename from one or onto one moves the content instead.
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
            // With that error, `mv` copies and removes by itself.
            if !is_from_mount && !self.entries_from(&from.path).is_empty() {
                return Err(Errno::XDEV.into());
            }
            for (name, _) in disk::list(&source)? {
                move_across(&source.join(&name), &target.join(&name), RenameFlags::empty())?;
            }
            // `git mv` would take a folder that is still there for one to move into.
            let is_git_running = Repository::around(&from.path).is_some_and(|worktree| worktree.is_busy());
            return match is_from_mount {
                true if is_git_running => self.remove_from_box(&from.path),
                true => self.remove_folder(&from.path),
                false => Ok(disk::remove(&source)?),
            };
        }
        let file = tree::read_node(&source)?.filter(|node| node.content().is_some()).ok_or(Errno::BUSY)?;
        if is_onto_mount { tree::overwrite(&target, &file) } else { tree::write(&target, Some(&file)) }?;
        if is_from_mount { self.remove_from_box(&from.path) } else { Ok(disk::remove(&source)?) }
    }

    /// The host's own files in the `moving` entries stay at their paths. The box's versions are new at theirs.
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
        // After a failure they are the box's new files at their old paths, which brings the host's own back.
        let root = if renamed.is_ok() { &to.real } else { &from.real };
        let written = copies.iter().try_for_each(|(relative, copy, is_folder, _)| {
            is_folder.then(|| disk::make_folder(&root.join(relative))).transpose()?;
            tree::write_all(&root.join(relative), copy)
        });
        // The parked files are then the only ones, so they must come back even if their repository has moved.
        for path in moving.iter().filter(|_| written.is_err()) {
            self.entries.get_mut(path).into_iter().for_each(|entry| entry.repository = None);
        }
        self.forget_repository(&from.path);
        self.changes.paths.insert(from.path.clone());
        written.and(renamed)
    }
}

/// To the box both paths are on one file system, though the store may be on another.
fn move_across(from: &Path, to: &Path, flags: RenameFlags) -> io::Result<()> {
    match disk::rename(from, to, flags) {
        // As root, we could read files in a folder that the box can't.
        Err(Errno::XDEV) if !disk::is_folder(from) || !rustix::process::geteuid().is_root() => {
            tree::write_all(to, &originals::read_whole(from)?).map(|()| mirror::remove(from))
        }
        renamed => Ok(renamed?),
    }
}

fn bring_back(entry: &mut Entry, mirror: &mut Mirror, context: &mut Context) -> io::Result<()> {
    entry.unpark(mirror, context)?;
    mirror.save(!entry.held.is_empty())?;
    // The folders above it may be new, and need their pins.
    entry.mount(context).map(drop)
}
