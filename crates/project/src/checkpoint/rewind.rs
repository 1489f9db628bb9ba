//! Brings back a checkpoint's objects, refs and index.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use rustix::fs::Mode;

use super::git::{self, Git};
use super::history::{self, LOOK_UP, MAIN_HEAD, OWN_FOLDERS, PACK, Project, WALK, lacking, transfer};
use super::place::{self, FileType, discard, make_folders, put};
use super::saved::{History, STASH, Saved};
use super::{Name, Restored, join, name_of, path_of, strays, text_of};
use crate::git::Repository;

const REASON: &str = "ralph-box undo";

/// Adds what git needs to open the repository, so that what is left of it can be saved. It removes nothing.
pub fn repair(git: &Git, target: &Saved, umask: Mode) -> io::Result<()> {
    let Some(repository) = git.args.repository.as_ref().filter(|_| target.history.is_repository()) else {
        return Ok(());
    };
    let private = rustix::process::umask(umask);
    // If it fails, the files can still come back, and the rest is reported then.
    let _ = add_skeleton(git, repository, &target.history);
    rustix::process::umask(private);
    if Project::open(git)?.is_some_and(|project| project.refs().is_err()) {
        set_aside(&repository.common_dir.join("packed-refs"));
    }
    Ok(())
}

fn add_skeleton(git: &Git, repository: &Repository, history: &History) -> io::Result<()> {
    let Repository { root, git_dir, common_dir } = repository;
    let tables = history::uses_tables(repository);
    let folders = [common_dir.join("objects"), common_dir.join("refs"), git_dir.clone()];
    folders.iter().filter(|folder| !folder.is_dir()).try_for_each(|folder| make_folders(folder))?;
    [common_dir, git_dir].iter().filter(|_| tables).try_for_each(|folder| make_folders(&folder.join("reftable")))?;
    let head = git_dir.join("HEAD");
    if !history::has_head(git_dir) {
        set_aside(&head);
        let branch = if tables || history.branch.is_empty() { b"refs/heads/.invalid" } else { &history.branch[..] };
        put(&head, &mut [b"ref: ", branch, b"\n"].concat().as_slice())?;
    }
    if let Some(blob) = history.state.get(MAIN_HEAD).filter(|_| !history::has_head(common_dir)) {
        git.store("cat-file blob").arg(blob).stream(|content| put(&common_dir.join("HEAD"), content))?;
    }
    // Some tools can't open a repository that names its hash.
    let config = if git.format == "sha1" {
        "[core]\n\trepositoryformatversion = 0\n".into()
    } else {
        git::format_config(&git.format)
    };
    let mut missing = vec![(common_dir.join("config"), config.into_bytes())];
    if git_dir != common_dir {
        missing.push((git_dir.join("commondir"), b"../..\n".to_vec()));
        missing.push((git_dir.join("gitdir"), join([name_of(&root.join(".git"))], b'\n')));
    }
    missing.push((root.join(".git"), [b"gitdir: ", &name_of(git_dir)[..], b"\n"].concat()));
    missing.retain(|(path, _)| place::kind(path).is_none());
    missing.iter().try_for_each(|(path, content)| put(path, &mut content.as_slice()))
}

pub fn repository(git: &Git, now: &Saved, target: &Saved, restored: &mut Restored) -> io::Result<()> {
    let (now, target) = (&now.history, &target.history);
    if !target.is_repository() {
        return Ok(());
    }
    let project = &Project::open(git)?.ok_or_else(|| io::Error::other("git cannot open it"))?;
    let tips = join(target.refs.values(), b'\n');
    let lost = lacking(project.call(LOOK_UP), &tips)?;
    let walk = git.store(WALK).arg("--missing=allow-any");
    let objects =
        walk.env("GIT_SHALLOW_FILE", git.scratch_file("shallow", &target.shallow(git)?)?).input(&tips)?.bytes()?;
    give_back(project, &objects)?;
    restore_state(project, now, target)?;
    // An index that could not be read then can't be now.
    if !target.staged.is_empty() {
        give_back(project, &project.staged()?.1)?;
    }
    let outcome = restore_refs(project, now, target, &lost, restored);
    restored.strays = strays::find(target, &present_refs(project, now)?);
    outcome
}

/// With those whose objects this box can't see.
fn present_refs(project: &Project<'_>, now: &History) -> io::Result<BTreeMap<Name, String>> {
    let mut refs = now.unsaved.clone();
    refs.retain(|name, _| now.at_risk(name).is_some());
    refs.extend(project.refs()?);
    Ok(refs)
}

/// Copies those of the objects that the repository lacks and the store has.
fn give_back(project: &Project<'_>, objects: &[u8]) -> io::Result<()> {
    let git = project.git;
    // Unlike a plain look-up, asking for the type finds an object that was emptied or overwritten.
    let mut wanted = lacking(project.call("cat-file --buffer --batch-check"), objects)?;
    let absent = lacking(git.store(LOOK_UP), &join(&wanted, b'\n'))?;
    wanted.retain(|object| !absent.contains(object));
    let folder = project.repository.common_dir.join("objects");
    for (start, rest) in wanted.iter().filter_map(|object| object.split_at_checked(2)) {
        discard(&folder.join(path_of(start)).join(path_of(rest)));
    }
    // Only such a pack may name objects that a partial clone has yet to fetch.
    let is_partial =
        place::config(&project.repository.common_dir).entries.iter().any(|(key, _)| key.ends_with(".promisor"));
    let words = if is_partial { "index-pack --stdin --promisor" } else { "index-pack --stdin" };
    transfer(&folder, &wanted, git.store(PACK), |_| project.call(words))
}

fn restore_state(project: &Project<'_>, now: &History, target: &History) -> io::Result<()> {
    let stays = |name: &str| name == MAIN_HEAD || name.starts_with("sharedindex.");
    for name in now.state.keys().filter(|name| !target.state.contains_key(*name) && !stays(name)) {
        discard(&project.place_of(name));
    }
    OWN_FOLDERS.iter().map(|name| project.place_of(name)).filter(|it| place::is_folder(it)).for_each(|it| discard(&it));
    discard(&project.place_of("index.lock"));
    let changed: Vec<_> =
        target.state.iter().filter(|(name, blob)| *name != MAIN_HEAD && now.state.get(*name) != Some(blob)).collect();
    project.git.read_each(changed.iter().map(|(_, blob)| blob), |place, content| {
        let ((name, _), (_, content)) = changed.get(place).zip(content).ok_or(io::ErrorKind::InvalidData)?;
        put(&project.place_of(name), content)
    })
}

/// `lost` holds the refs' objects that the repository no longer had.
fn restore_refs(
    project: &Project<'_>,
    now: &History,
    target: &History,
    lost: &BTreeSet<Vec<u8>>,
    restored: &mut Restored,
) -> io::Result<()> {
    let present = present_refs(project, now)?;
    // A ref moves only if both of its states are saved. To the checkpoint, one that it lacks looks like none at all.
    let mut must_stay = |name: &[u8]| {
        let then = target.refs.get(name).or(target.at_risk(name));
        let stays = target.lacks(name) || now.at_risk(name).is_some();
        if stays && then != present.get(name) {
            restored.unmoved.push(strays::stray(name, then.map_or("", String::as_str), !present.contains_key(name)));
        }
        stays
    };
    let own: BTreeSet<&Name> =
        [&target.branch, &target.undone].into_iter().filter(|it| it.starts_with(b"refs/")).collect();
    let deleted = target.unsaved.keys().filter(|name| name.starts_with(b"refs/heads/") && !present.contains_key(*name));
    let fixed: BTreeSet<&Name> = own.iter().copied().chain(deleted).collect();
    let fixed: BTreeSet<&Name> = fixed.into_iter().filter(|name| must_stay(name)).collect();
    // A branch keeps its commits when HEAD leaves it.
    let is_head_alone = (target.branch.is_empty() && target.head().is_none())
        || (now.branch.is_empty() && now.at_risk(b"HEAD").is_some());
    let head_stays = is_head_alone && must_stay(b"HEAD") && target.head() != present.get(b"HEAD".as_slice());
    let mut moves: BTreeMap<&Name, Option<&String>> = BTreeMap::new();
    for (name, object) in
        target.refs.iter().filter(|(name, _)| name.starts_with(b"refs/") && !present.contains_key(*name))
    {
        // A tag or a stash that was deleted by itself stays so. One that went with the history comes back with it.
        if name.starts_with(b"refs/heads/") || present.is_empty() || lost.contains(object.as_bytes()) {
            moves.insert(name, Some(object));
        }
    }
    let mut is_detached = target.branch.is_empty();
    for &branch in own.difference(&fixed) {
        let object = target.refs.get(branch);
        if object == present.get(branch) && *branch != target.branch {
            continue;
        }
        if is_checked_out_elsewhere(project, branch) {
            restored.failures.push(format!("{}: another worktree has checked it out", text_of(branch)));
            is_detached |= *branch == target.branch;
        } else if object != present.get(branch) {
            moves.insert(branch, object);
        }
    }

    let Repository { git_dir, common_dir, .. } = project.repository;
    let locks = moves.keys().map(|name| common_dir.join(path_of(&[name, b".lock".as_slice()].concat())));
    let shared = ["packed-refs.lock", "reftable/tables.list.lock"].map(|name| common_dir.join(name));
    // No box is running, so these are a killed git's.
    locks.chain(shared).chain([git_dir.join("HEAD.lock")]).for_each(|lock| discard(&lock));
    let update = |moves: &[(&Name, Option<&String>)]| {
        let line = |(name, object): &(&Name, Option<&String>)| match object {
            Some(object) => [b"update ", &name[..], b" ", object.as_bytes()].concat(),
            None => [b"delete ", &name[..]].concat(),
        };
        let call = project.call("update-ref --no-deref --stdin -m").arg(REASON);
        call.input(&join(moves.iter().map(line), b'\n'))?.bytes()
    };
    let has_lost_stashes = moves.remove(&STASH.to_vec()).is_some();
    let moves: Vec<_> = moves.into_iter().collect();
    let is_done = update(&moves).is_ok();
    for one @ (name, _) in &moves {
        if !is_done
            && !present.contains_key(*name)
            && place::kind(&common_dir.join(path_of(name))) == Some(FileType::RegularFile)
        {
            // Git won't replace a ref that it can't read.
            discard(&common_dir.join(path_of(name)));
        }
        match if is_done { Ok(()) } else { update(&[*one]).map(drop) } {
            Ok(()) => restored.refs.push(text_of(name)),
            Err(cause) => restored.failures.push(format!("{}: {cause}", text_of(name))),
        }
    }
    if has_lost_stashes {
        match strays::stashes(&target.refs).into_iter().try_for_each(|commit| store_stash(project, commit)) {
            Ok(()) => restored.refs.push(text_of(STASH)),
            Err(cause) => restored.failures.push(format!("{}: {cause}", text_of(STASH))),
        }
    }
    match target.head().filter(|_| is_detached) {
        _ if head_stays => Ok(()),
        Some(commit) => update(&[(&b"HEAD".to_vec(), Some(commit))]).map(drop),
        None if is_detached => Ok(()),
        None => project.call("symbolic-ref -m").arg(REASON).arg("HEAD").arg(path_of(&target.branch)).bytes().map(drop),
    }
}

/// Git lists a stash by its line in the reflog.
fn store_stash(project: &Project<'_>, commit: &str) -> io::Result<()> {
    let subject = project.git.store("cat-file commit").arg(commit).line()?;
    let subject =
        subject.split_once("\n\n").and_then(|(_, message)| message.lines().next()).filter(|it| !it.is_empty());
    let call = project.call("update-ref --create-reflog -m").arg(subject.unwrap_or(REASON));
    call.arg(path_of(STASH)).arg(commit).bytes().map(drop)
}

fn is_checked_out_elsewhere(project: &Project<'_>, branch: &[u8]) -> bool {
    let Repository { git_dir, common_dir, .. } = project.repository;
    let is_bare = place::is_set(common_dir, "core.bare", "true");
    let worktrees = common_dir.join("worktrees");
    let linked = place::names_in(&worktrees).into_iter().map(|name| worktrees.join(name));
    let has_it = |folder: &Path| {
        let head = project.call("symbolic-ref -q HEAD").env("GIT_DIR", folder).bytes();
        head.is_ok_and(|head| head.trim_ascii_end() == branch)
    };
    !has_it(git_dir) && linked.chain((!is_bare).then(|| common_dir.clone())).any(|other| has_it(&other))
}

fn set_aside(path: &Path) {
    let _ = place::direct(path).map(|path| std::fs::rename(path, path.with_added_extension("damaged")));
}
