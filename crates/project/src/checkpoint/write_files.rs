//! Changes the project's files from one snapshot to another, for `undo` and `copy apply`. It follows no symbolic link.
//!
//! A file is replaced or removed only while it still has the content that the first snapshot holds. So nothing is lost
//! if this is killed at any point, or if the user saves a file meanwhile. Each file is written under another name and
//! then renamed, so none is ever half written.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::Path;
use std::sync::LazyLock;

use rustix::fs::{CWD, Mode, RenameFlags, Stat};
use rustix::io::Errno;
use sys::disk::{self, FileType};

use super::modes::Modes;
use super::names::{GitName, name_of, path_of, text_of};
use super::nofollow::{self, make_folders, remove_file, remove_folder};
use super::save_files::grant_owner_access;
use super::store_git::{Git, TreeChange};
use super::store_index::{MODE_EXECUTABLE, MODE_SYMLINK};

/// How the name of a file starts while it is being written. One that a killed task left is saved by the next checkpoint,
/// and then removed like any other new file.
pub const DRAFT_PREFIX: &str = ".ralph-box-draft";
static DRAFT: LazyLock<String> = LazyLock::new(|| format!("{DRAFT_PREFIX}{}", disk::unique_suffix()));

#[derive(Default)]
pub struct Written {
    pub written: u64,
    pub removed: Vec<GitName>,
    /// Each path that is not as it should be, followed by the cause.
    pub failures: Vec<String>,
}

/// Makes the changes. A failure on one file does not stop the others.
pub fn change(git: &Git, changes: &[TreeChange], modes: &Modes) -> io::Result<Written> {
    let mut done = Written::default();
    let mut fail = |name: &[u8], cause: io::Error| done.failures.push(format!("{}: {cause}", text_of(name)));
    let (to_write, to_remove): (Vec<&TreeChange>, Vec<_>) = changes.iter().partition(|change| change.entry.is_some());
    for change in &to_remove {
        match with_access(git, &change.name, || remove(git, change)) {
            Ok(()) => done.removed.push(change.name.clone()),
            Err(cause) => fail(&change.name, cause),
        }
    }
    git.read_each(to_write.iter().flat_map(|change| &change.entry).map(|(_, blob)| blob), |position, content| {
        let change = to_write.get(position).ok_or(io::ErrorKind::InvalidData)?;
        let content = content.ok_or_else(|| io::Error::other("the store lacks its content"));
        match content.and_then(|(_, content)| write(git, change, modes, content)) {
            Ok(()) => done.written += 1,
            Err(cause) => fail(&change.name, cause),
        }
        Ok(())
    })?;
    // Empty folders are removed last. If one were removed and then recreated, a shell that is in it would be left in a
    // deleted folder.
    let emptied: BTreeSet<&Path> = to_remove.iter().flat_map(|it| path_of(&it.name).ancestors().skip(1)).collect();
    let current_folder = std::env::current_dir()?;
    for folder in
        emptied.iter().rev().map(|folder| git.args.root.join(folder)).filter(|it| !current_folder.starts_with(it))
    {
        let _ = remove_folder(&folder);
    }
    Ok(done)
}

/// Makes the `changes` that reverse those of an earlier call. A file that the earlier call did not write is left alone,
/// so this fails only if one that it did write can't be changed back.
pub fn take_back(git: &Git, changes: &[TreeChange], modes: &Modes) -> io::Result<()> {
    let was_written = |change: &&TreeChange| match blob_at(git, &git.full_path(&change.name)) {
        Ok(Some((id, _))) => id == change.old_object,
        found => found.is_ok() && change.is_new,
    };
    let written: Vec<TreeChange> = changes.iter().filter(was_written).cloned().collect();
    match change(git, &written, modes)?.failures.first() {
        Some(failure) => Err(io::Error::other(format!("it was left half done, since {failure}"))),
        None => Ok(()),
    }
}

fn changed_meanwhile() -> io::Error {
    io::Error::other("it was changed at the same time, and that change was kept")
}

/// Returns the id that git would give the file or link at `path`, and its status from before it was read.
fn blob_at(git: &Git, path: &Path) -> io::Result<Option<(String, Stat)>> {
    let stat = match nofollow::stat(path) {
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
        stat => stat?,
    };
    let header = format!("blob {}\0", stat.st_size);
    let id = match disk::type_of(&stat) {
        FileType::RegularFile => git.hash(header.as_bytes(), &mut nofollow::open(path)?)?,
        FileType::Symlink => git.hash(header.as_bytes(), &mut name_of(&path.read_link()?).as_slice())?,
        _ => return Ok(None),
    };
    Ok(Some((id, stat)))
}

/// Whether `path` is the file that `stat` describes, and has not been written since.
fn is_still(path: &Path, stat: &Stat) -> bool {
    let stamp = |stat: &Stat| (stat.st_ino, stat.st_size, stat.st_mtime, stat.st_mtime_nsec);
    rustix::fs::lstat(path).is_ok_and(|now| stamp(&now) == stamp(stat))
}

/// Renames `from` to `to`, unless `to` exists.
fn rename_to_new(from: &Path, to: &Path) -> io::Result<()> {
    match rustix::fs::renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        Ok(()) => Ok(()),
        Err(cause) if cause == Errno::EXIST || to.symlink_metadata().is_ok() => Err(changed_meanwhile()),
        // Some file systems, such as NFS, take no flags.
        Err(_) => std::fs::rename(from, to),
    }
}

fn remove(git: &Git, change: &TreeChange) -> io::Result<()> {
    let path = git.full_path(&change.name);
    let Some((id, stat)) = blob_at(git, &path)? else { return Ok(()) };
    if id != change.old_object {
        return Err(changed_meanwhile());
    }
    // Take the file away first and look at it afterwards, so that no save can come in between.
    let aside = path.with_file_name(&*DRAFT);
    std::fs::rename(&path, &aside)?;
    if is_still(&aside, &stat) {
        return remove_file(&aside);
    }
    // This fails only if an even later save is there.
    rename_to_new(&aside, &path).or_else(|_| remove_file(&aside))?;
    Err(changed_meanwhile())
}

fn write(git: &Git, change: &TreeChange, modes: &Modes, content: &mut dyn Read) -> io::Result<()> {
    let (path, Some((mode, object))) = (git.full_path(&change.name), &change.entry) else { return Ok(()) };
    with_access(git, &change.name, || make_room(git, &change.name, modes))?;
    let before = match blob_at(git, &path)? {
        Some((id, stat)) if id == change.old_object => Some(stat),
        Some((id, _)) if id == *object => return Ok(()),
        None if change.is_new => None,
        _ => return Err(changed_meanwhile()),
    };

    let draft = path.with_file_name(&*DRAFT);
    let written = if *mode == MODE_SYMLINK {
        let mut target = Vec::new();
        content.read_to_end(&mut target).and_then(|_| std::os::unix::fs::symlink(path_of(&target), &draft))
    } else {
        // The file gets only the permissions that it both has in the snapshot and has now. The exception is the execute
        // bit, which may come back for the owner and for whoever can read the file.
        let regular = before.filter(|stat| disk::type_of(stat) == FileType::RegularFile);
        let kept = regular.map(|stat| Mode::from_raw_mode(stat.st_mode & 0o666 | (stat.st_mode & 0o444) >> 2 | 0o100));
        let allowed =
            Mode::from_raw_mode(if *mode == MODE_EXECUTABLE { 0o777 } else { 0o666 }) & modes.of(&change.name);
        let file = nofollow::create(&draft, kept.map_or(allowed, |kept| kept & allowed));
        file.and_then(|mut file| io::copy(content, &mut file)).map(drop)
    };
    let placed = written.and_then(|()| match &before {
        Some(before) => replace(&draft, &path, before),
        None => rename_to_new(&draft, &path),
    });
    let _ = std::fs::remove_file(&draft);
    placed
}

/// Puts `draft` at `path`, if that is still the file that `before` describes. The file that is not wanted is left at
/// `draft`. The old file is never overwritten, because it may have a hard link that must not change.
fn replace(draft: &Path, path: &Path, before: &Stat) -> io::Result<()> {
    let ours = rustix::fs::lstat(draft)?;
    let exchange = || rustix::fs::renameat_with(CWD, draft, CWD, path, RenameFlags::EXCHANGE);
    if !is_still(path, before) {
        return Err(changed_meanwhile());
    }
    if exchange().is_err() {
        // Some file systems, such as NFS, can't exchange two files.
        return std::fs::rename(draft, path);
    }
    if is_still(draft, before) {
        return Ok(());
    }
    exchange()?;
    if !is_still(draft, &ours) {
        // An even later save came between the two exchanges.
        std::fs::rename(draft, path)?;
    }
    Err(changed_meanwhile())
}

/// Makes the folders above a file, and removes what is at its place and holds nothing.
fn make_room(git: &Git, name: &[u8], modes: &Modes) -> io::Result<()> {
    let path = git.full_path(name);
    let above = path_of(name).ancestors().skip(1).map(name_of);
    let missing: Vec<GitName> = above.take_while(|folder| nofollow::kind(&git.full_path(folder)).is_none()).collect();
    for folder in missing.iter().rev() {
        rustix::fs::mkdir(nofollow::checked(&git.full_path(folder))?, modes.of(folder) | Mode::RWXU)?;
    }
    let folder = path.parent().unwrap_or(&path);
    make_folders(folder)?;
    match nofollow::kind(&path) {
        Some(FileType::Directory) => remove_empty_folders(&path),
        Some(FileType::Fifo | FileType::Socket) => remove_file(&path),
        // Fail now if the folder is not writable, so that `with_access` can fix its permissions.
        _ => Ok(rustix::fs::access(folder, rustix::fs::Access::WRITE_OK)?),
    }
}

/// Runs `act`. If permission is denied, gives the owner access to the path and runs it once more.
fn with_access(git: &Git, name: &[u8], act: impl Fn() -> io::Result<()>) -> io::Result<()> {
    act().or_else(|cause| match cause.kind() {
        io::ErrorKind::PermissionDenied => {
            grant_owner_access(git, name);
            act()
        }
        _ => Err(cause),
    })
}

/// Removes a tree of empty folders. It fails if the tree contains any file.
fn remove_empty_folders(path: &Path) -> io::Result<()> {
    let below = nofollow::list_folder(path).into_iter().map(|name| path.join(name));
    below.filter(|path| nofollow::is_folder(path)).try_for_each(|folder| remove_empty_folders(&folder))?;
    remove_folder(path)
}
