//! Restores a checkpoint's files, without following any symbolic link.
//!
//! It replaces or removes only files that are saved in the checkpoint that the undo has just taken. So nothing is lost
//! if it is killed at any point.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::Path;

use policy::LEVELS;
use rustix::fs::Mode;
use sys::disk::{self, FileType};

use super::escaping;
use super::modes::Modes;
use super::names::{GitName, name_of, path_of, text_of};
use super::nofollow::{self, make_folders, remove_file, remove_folder};
use super::save_files::grant_owner_access;
use super::snapshot::{PathSet, Snapshot};
use super::store_git::{Git, TreeChange};
use super::store_index::{MODE_EXECUTABLE, MODE_SYMLINK, ignored_files};
use super::tasks::UndoResult;

/// Changes the project's files from the state `now` to `target`. A failure on one file does not stop the others.
pub fn restore(git: &Git, now: &Snapshot, target: &Snapshot) -> io::Result<UndoResult> {
    let mut restored = UndoResult::default();
    let (to_remove, to_write) = plan(git, now, target, &mut restored)?;
    let mut fail = |name: &[u8], cause: io::Error| restored.failures.push(format!("{}: {cause}", text_of(name)));
    let (mut removed, mut written) = (Vec::new(), 0);
    for name in &to_remove {
        match with_access(git, name, || remove_file(&git.full_path(name))) {
            Ok(()) => removed.push(path_of(name)),
            Err(cause) => fail(name, cause),
        }
    }
    git.read_each(to_write.iter().flat_map(|change| &change.entry).map(|(_, blob)| blob), |position, content| {
        let change = to_write.get(position).ok_or(io::ErrorKind::InvalidData)?;
        let content = content.ok_or_else(|| io::Error::other("the store lacks its content"));
        match content.and_then(|(_, content)| write(git, change, &target.modes, content)) {
            Ok(()) => written += 1,
            Err(cause) => fail(&change.name, cause),
        }
        Ok(())
    })?;
    // Empty folders are removed last. If one were removed and then recreated, a shell that is in it would be left in a
    // deleted folder.
    let emptied: BTreeSet<&Path> = to_remove.iter().flat_map(|name| path_of(name).ancestors().skip(1)).collect();
    let current_folder = std::env::current_dir()?;
    for folder in
        emptied.iter().rev().map(|folder| git.args.root.join(folder)).filter(|it| !current_folder.starts_with(it))
    {
        let _ = remove_folder(&folder);
    }
    let shown = |file: &&Path| {
        let gone = file.ancestors().skip(1).take_while(|folder| nofollow::kind(&git.args.root.join(folder)).is_none());
        gone.last().map_or_else(|| file.display().to_string(), |folder| format!("{}/", folder.display()))
    };
    let removed_paths = Vec::from_iter(removed.iter().map(shown).collect::<BTreeSet<_>>());
    Ok(UndoResult { removed: removed.len() as u64, removed_paths, written, ..restored })
}

/// Returns the files to remove and the files to write. It records in `restored` the paths that it leaves alone.
fn plan(
    git: &Git,
    now: &Snapshot,
    target: &Snapshot,
    restored: &mut UndoResult,
) -> io::Result<(Vec<GitName>, Vec<TreeChange>)> {
    let changes = git.diff_trees(&now.files, &target.files)?;
    let extra: Vec<GitName> = changes.iter().filter(|it| it.entry.is_none()).map(|it| it.name.clone()).collect();
    let ignored = ignored_files(git, &extra, &git.scratch_file("earlier-ignore", &target.ignore)?)?;
    let [hidden, read_only, writable] =
        [&git.args.hidden, &git.args.read_only, &git.args.writable].map(|it| PathSet::of(it));
    let (mut to_remove, mut to_write, mut guarded) = (Vec::new(), Vec::new(), BTreeSet::new());
    let nested = nested(git, now, target, extra.iter().filter(|name| !ignored.contains(*name)));
    let mut inaccessible = BTreeSet::new();
    for change in changes {
        let name = &change.name;
        if ignored.contains(name) || target.left_out.covers(name) {
            continue;
        }
        if let Some(above) = hidden.covering(name).or(nested.covering(name)) {
            inaccessible.extend(change.entry.is_some().then(|| above.to_vec()));
            continue;
        }
        let guard =
            read_only.covering(name).map(<[u8]>::to_vec).or_else(|| guarded_path(git, name).filter(|_| change.is_new));
        match guard.filter(|guard| !writable.0.contains(guard) && !writable.0.contains(name)) {
            Some(guard) => drop(guarded.insert(guard)),
            None if change.entry.is_some() => to_write.push(change),
            None => to_remove.push(change.name),
        }
    }
    restored.read_only = guarded.iter().map(|name| text_of(name)).collect();
    restored.inaccessible = inaccessible.iter().map(|name| text_of(name)).collect();
    restored.nested = nested.0.difference(&inaccessible).map(|name| text_of(name)).collect();
    let newly_hidden = hidden.0.difference(&inaccessible).filter(|name| !target.left_out.covers(name));
    restored.hidden =
        newly_hidden.filter(|name| nofollow::kind(&git.full_path(name)).is_some()).map(|it| text_of(it)).collect();
    Ok((to_remove, to_write))
}

/// Finds the folders that an undo must leave alone: linked worktrees, and repositories in new folders. `extra` lists
/// the files that `target` lacks. A `.git` in a folder that `target` has is ignored, because otherwise a box could
/// keep its changes from an undo by creating one.
fn nested<'a>(git: &Git, now: &Snapshot, target: &Snapshot, extra: impl Iterator<Item = &'a GitName>) -> PathSet {
    let folders: BTreeSet<&Path> = extra.flat_map(|name| path_of(name).ancestors().skip(1)).collect();
    let is_new_repository = |folder: &GitName| {
        let saved = [target.files.as_bytes(), b":", &escaping::escape(folder, false)].concat();
        nofollow::kind(&git.full_path(folder).join(".git")).is_some()
            && git.store("rev-parse -q --verify").arg(path_of(&saved)).bytes().is_err()
    };
    let linked = now.left_out.0.iter().filter(|name| nofollow::is_linked_worktree(&git.full_path(name))).cloned();
    folders.into_iter().map(name_of).filter(|name| !name.is_empty()).filter(is_new_repository).chain(linked).collect()
}

/// Returns the guarded path that creating `name` would create: either `name` itself, or a folder above it.
fn guarded_path(git: &Git, name: &[u8]) -> Option<GitName> {
    let path = path_of(name);
    let folders = path.ancestors().skip(1).filter(|folder| folder.iter().count() < LEVELS);
    let is_walked =
        |folder: &&Path| folder.iter().all(|name| git.args.skipped_folders.iter().all(|skipped| skipped != name));
    let mut guarded =
        folders.filter(is_walked).flat_map(|folder| git.args.guarded_names.iter().map(|name| folder.join(name)));
    guarded.find(|guarded| path.starts_with(guarded)).map(|guarded| name_of(&guarded))
}

fn write(git: &Git, change: &TreeChange, modes: &Modes, content: &mut dyn Read) -> io::Result<()> {
    let path = git.full_path(&change.name);
    let mode = change.entry.as_ref().map_or(0, |(mode, _)| *mode);
    let before = nofollow::stat(&path).ok().filter(|stat| disk::type_of(stat) == FileType::RegularFile);
    with_access(git, &change.name, || {
        let above = path_of(&change.name).ancestors().skip(1).map(name_of);
        let missing: Vec<GitName> =
            above.take_while(|folder| nofollow::kind(&git.full_path(folder)).is_none()).collect();
        for folder in missing.iter().rev() {
            let path = git.full_path(folder);
            rustix::fs::mkdir(nofollow::checked(&path)?, modes.of(folder) | Mode::RWXU)?;
        }
        make_folders(path.parent().unwrap_or(&path))?;
        // Unlink the file instead of overwriting it, because it may have a hard link that must not change.
        if !change.is_new {
            return remove_file(&path);
        }
        match nofollow::kind(&path) {
            Some(FileType::Directory) => remove_empty_folders(&path),
            Some(FileType::Fifo | FileType::Socket) => remove_file(&path),
            // Fail now if the folder is not writable, so that `with_access` can fix its permissions.
            _ => Ok(rustix::fs::access(path.parent().unwrap_or(&path), rustix::fs::Access::WRITE_OK)?),
        }
    })?;

    if mode == MODE_SYMLINK {
        let mut target = Vec::new();
        content.read_to_end(&mut target)?;
        return std::os::unix::fs::symlink(path_of(&target), nofollow::checked(&path)?);
    }
    // The file gets only the permissions that it both had at the checkpoint and has now. The exception is the
    // execute bit, which may come back for the owner and for whoever can read the file.
    let kept = before.map(|stat| Mode::from_raw_mode(stat.st_mode & 0o666 | (stat.st_mode & 0o444) >> 2 | 0o100));
    let allowed = Mode::from_raw_mode(if mode == MODE_EXECUTABLE { 0o777 } else { 0o666 }) & modes.of(&change.name);
    io::copy(content, &mut nofollow::create(&path, kept.map_or(allowed, |kept| kept & allowed))?).map(drop)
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
