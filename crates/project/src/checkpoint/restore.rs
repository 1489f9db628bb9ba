//! Brings a checkpoint's files back. It follows no link, and replaces only what the newer checkpoint holds, so a kill
//! at any point loses nothing.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::Path;

use policy::LEVELS;
use rustix::fs::Mode;
use sys::disk::{self, FileType};

use super::files::reopen;
use super::git::{Change, Git};
use super::listing::{LINK, PROGRAM, covered};
use super::modes::Modes;
use super::place::{self, make_folders, remove_file, remove_folder};
use super::saved::{Paths, Saved};
use super::{Name, Restored, name_of, path_of, place_of, spelling, text_of};

pub fn files(git: &Git, now: &Saved, target: &Saved) -> io::Result<Restored> {
    let mut restored = Restored::default();
    let (unwanted, wanted) = plan(git, now, target, &mut restored)?;
    let mut fail = |name: &[u8], cause: io::Error| restored.failures.push(format!("{}: {cause}", text_of(name)));
    let (mut removed, mut written) = (Vec::new(), 0);
    for name in &unwanted {
        match with_access(git, name, || remove_file(&place_of(git, name))) {
            Ok(()) => removed.push(path_of(name)),
            Err(cause) => fail(name, cause),
        }
    }
    git.read_each(wanted.iter().flat_map(|change| &change.entry).map(|(_, blob)| blob), |place, content| {
        let change = wanted.get(place).ok_or(io::ErrorKind::InvalidData)?;
        let content = content.ok_or_else(|| io::Error::other("the store lacks its content"));
        match content.and_then(|(_, content)| write(git, change, &target.modes, content)) {
            Ok(()) => written += 1,
            Err(cause) => fail(&change.name, cause),
        }
        Ok(())
    })?;
    // Last, so that a folder which is filled again stays the one that the user's shell is in.
    let emptied: BTreeSet<&Path> = unwanted.iter().flat_map(|name| path_of(name).ancestors().skip(1)).collect();
    let here = std::env::current_dir()?;
    for folder in emptied.iter().rev().map(|folder| git.args.root.join(folder)).filter(|it| !here.starts_with(it)) {
        let _ = remove_folder(&folder);
    }
    let shown = |file: &&Path| {
        let gone = file.ancestors().skip(1).take_while(|folder| place::kind(&git.args.root.join(folder)).is_none());
        gone.last().map_or_else(|| file.display().to_string(), |folder| format!("{}/", folder.display()))
    };
    let removed_paths = Vec::from_iter(removed.iter().map(shown).collect::<BTreeSet<_>>());
    Ok(Restored { removed: removed.len() as u64, removed_paths, written, ..restored })
}

/// What to remove, and what to write.
fn plan(git: &Git, now: &Saved, target: &Saved, restored: &mut Restored) -> io::Result<(Vec<Name>, Vec<Change>)> {
    let changes = git.changes(&now.files, &target.files)?;
    let extra: Vec<Name> = changes.iter().filter(|it| it.entry.is_none()).map(|it| it.name.clone()).collect();
    let ignored = covered(git, &extra, &git.scratch_file("earlier-ignore", &target.ignore)?)?;
    let [hidden, fixed, lifted] = [&git.args.hidden, &git.args.fixed, &git.args.lifted].map(|it| Paths::of(it));
    let (mut unwanted, mut wanted, mut held) = (Vec::new(), Vec::new(), BTreeSet::new());
    let nested = nested(git, now, target, extra.iter().filter(|name| !ignored.contains(*name)));
    let mut unseen = BTreeSet::new();
    for change in changes {
        let name = &change.name;
        if ignored.contains(name) || target.left_out.cover(name) {
            continue;
        }
        if let Some(closed) = hidden.covering(name).or(nested.covering(name)) {
            unseen.extend(change.entry.is_some().then(|| closed.to_vec()));
            continue;
        }
        let guard = fixed.covering(name).map(<[u8]>::to_vec).or_else(|| guard_of(git, name).filter(|_| change.is_new));
        match guard.filter(|guard| !lifted.0.contains(guard) && !lifted.0.contains(name)) {
            Some(guard) => drop(held.insert(guard)),
            None if change.entry.is_some() => wanted.push(change),
            None => unwanted.push(change.name),
        }
    }
    restored.fixed = held.iter().map(|name| text_of(name)).collect();
    restored.unseen = unseen.iter().map(|name| text_of(name)).collect();
    restored.nested = nested.0.difference(&unseen).map(|name| text_of(name)).collect();
    let newly_hidden = hidden.0.difference(&unseen).filter(|name| !target.left_out.cover(name));
    restored.hidden =
        newly_hidden.filter(|name| place::kind(&place_of(git, name)).is_some()).map(|it| text_of(it)).collect();
    Ok((unwanted, wanted))
}

/// The linked worktrees, and the repositories around `extra` files in whose place `target` has nothing. A `.git` in a
/// folder that was saved does not keep an undo out.
fn nested<'a>(git: &Git, now: &Saved, target: &Saved, extra: impl Iterator<Item = &'a Name>) -> Paths {
    let folders: BTreeSet<&Path> = extra.flat_map(|name| path_of(name).ancestors().skip(1)).collect();
    let is_new_repository = |folder: &Name| {
        let saved = [target.files.as_bytes(), b":", &spelling::stored(folder, false)].concat();
        place::kind(&place_of(git, folder).join(".git")).is_some()
            && git.store("rev-parse -q --verify").arg(path_of(&saved)).bytes().is_err()
    };
    let linked = now.left_out.0.iter().filter(|name| place::is_linked_worktree(&place_of(git, name))).cloned();
    folders.into_iter().map(name_of).filter(|name| !name.is_empty()).filter(is_new_repository).chain(linked).collect()
}

/// The path, at `name` or above it, that would be quarantined as soon as it was made.
fn guard_of(git: &Git, name: &[u8]) -> Option<Name> {
    let path = path_of(name);
    let folders = path.ancestors().skip(1).filter(|folder| folder.iter().count() < LEVELS);
    let is_walked = |folder: &&Path| folder.iter().all(|name| git.args.unwalked.iter().all(|skipped| skipped != name));
    let mut guarded =
        folders.filter(is_walked).flat_map(|folder| git.args.guarded_names.iter().map(|name| folder.join(name)));
    guarded.find(|guarded| path.starts_with(guarded)).map(|guarded| name_of(&guarded))
}

fn write(git: &Git, change: &Change, modes: &Modes, content: &mut dyn Read) -> io::Result<()> {
    let place = place_of(git, &change.name);
    let mode = change.entry.as_ref().map_or(0, |(mode, _)| *mode);
    let before = place::stat(&place).ok().filter(|stat| disk::type_of(stat) == FileType::RegularFile);
    with_access(git, &change.name, || {
        let above = path_of(&change.name).ancestors().skip(1).map(name_of);
        let missing: Vec<Name> = above.take_while(|folder| place::kind(&place_of(git, folder)).is_none()).collect();
        for folder in missing.iter().rev() {
            let place = place_of(git, folder);
            rustix::fs::mkdir(place::direct(&place)?, modes.of(folder) | Mode::RWXU)?;
        }
        make_folders(place.parent().unwrap_or(&place))?;
        // Not in place, since the file may have a second name that is not to change.
        if !change.is_new {
            return remove_file(&place);
        }
        match place::kind(&place) {
            Some(FileType::Directory) => remove_empty_folders(&place),
            Some(FileType::Fifo | FileType::Socket) => remove_file(&place),
            _ => Ok(rustix::fs::access(place.parent().unwrap_or(&place), rustix::fs::Access::WRITE_OK)?),
        }
    })?;

    if mode == LINK {
        let mut target = Vec::new();
        content.read_to_end(&mut target)?;
        return std::os::unix::fs::symlink(path_of(&target), place::direct(&place)?);
    }
    // It gets no permission that it lacked then, or lacks now.
    let kept = before.map(|stat| Mode::from_raw_mode(stat.st_mode & 0o666 | (stat.st_mode & 0o444) >> 2 | 0o100));
    let most = Mode::from_raw_mode(if mode == PROGRAM { 0o777 } else { 0o666 }) & modes.of(&change.name);
    io::copy(content, &mut place::create(&place, kept.map_or(most, |kept| kept & most))?).map(drop)
}

/// Tries again once the folders on the way are open.
fn with_access(git: &Git, name: &[u8], act: impl Fn() -> io::Result<()>) -> io::Result<()> {
    act().or_else(|cause| match cause.kind() {
        io::ErrorKind::PermissionDenied => {
            reopen(git, name);
            act()
        }
        _ => Err(cause),
    })
}

/// Fails if there is any file in it.
fn remove_empty_folders(path: &Path) -> io::Result<()> {
    let below = place::names_in(path).into_iter().map(|name| path.join(name));
    below.filter(|path| place::is_folder(path)).try_for_each(|folder| remove_empty_folders(&folder))?;
    remove_folder(path)
}
