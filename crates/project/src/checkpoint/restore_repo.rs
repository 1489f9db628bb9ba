//! Restores a checkpoint's objects, refs and index to the project's repositories.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use super::names::{GitName, join, name_of, path_of, text_of};
use super::nofollow::{self, FileType, make_folders, replace, try_remove};
use super::project_repo::{self, CONFIG, MAIN_HEAD, ProjectRepo, WORKTREE_FOLDERS};
use super::snapshot::{PathSet, RepoState, STASH, Snapshot};
use super::store_git::{self, Git};
use super::tasks::UndoResult;
use super::transfer::{LOOK_UP, PACK, WALK, missing_objects, transfer};
use super::{nested, unrestored};
use crate::git::Repository;

const REFLOG_MESSAGE: &str = "ralph-box undo";

/// Recreates the files that git needs to open each damaged repository, so that the rest of it can be saved before an
/// undo. It deletes nothing: a corrupt file is renamed to `NAME.damaged`. Returns the config files that were missing, and
/// that a checkpoint of the first release does not have.
pub fn repair(git: &Git, target: &Snapshot) -> io::Result<Vec<String>> {
    let mut lost = Vec::new();
    let hidden = PathSet::of(&git.args.hidden);
    for (path, repo) in target.repos().filter(|(path, _)| !hidden.covers(path)) {
        let Some(repository) = nested::location(git, path, repo) else { continue };
        let config = repository.common_dir.join("config");
        let is_lost = nofollow::kind(&config).is_none() && !repo.git_files.contains_key(CONFIG);
        lost.extend(is_lost.then(|| text_of(&nested::relative_to_root(git, &config))));
        let umask = rustix::process::umask(git.user_umask);
        // If this fails, the undo can still restore the files. It reports the repository as a failure later.
        let _ = create_missing_files(git, &repository, repo);
        rustix::process::umask(umask);
        let packed_refs = repository.common_dir.join("packed-refs");
        if ProjectRepo::open_at(git, repository)?.is_some_and(|project| project.refs().is_err()) {
            rename_damaged(&packed_refs);
        }
    }
    Ok(lost)
}

fn create_missing_files(git: &Git, repository: &Repository, repo: &RepoState) -> io::Result<()> {
    let Repository { root, git_dir, common_dir } = repository;
    let reftable = project_repo::uses_reftable(repository);
    let folders = [common_dir.join("objects"), common_dir.join("refs"), git_dir.clone()];
    folders.iter().filter(|folder| !folder.is_dir()).try_for_each(|folder| make_folders(folder))?;
    [common_dir, git_dir].iter().filter(|_| reftable).try_for_each(|folder| make_folders(&folder.join("reftable")))?;
    let head = git_dir.join("HEAD");
    if !project_repo::has_head(git_dir) {
        rename_damaged(&head);
        let branch = if reftable || repo.branch.is_empty() { b"refs/heads/.invalid" } else { &repo.branch[..] };
        replace(&head, &mut [b"ref: ", branch, b"\n"].concat().as_slice())?;
    }
    if let Some(blob) = repo.git_files.get(MAIN_HEAD).filter(|_| !project_repo::has_head(common_dir)) {
        git.store("cat-file blob").arg(blob).stream(|content| replace(&common_dir.join("HEAD"), content))?;
    }
    let is_submodule = git_dir == common_dir && *git_dir != root.join(".git");
    let mut missing = Vec::new();
    if git_dir != common_dir {
        missing.push((git_dir.join("commondir"), b"../..\n".to_vec()));
        missing.push((git_dir.join("gitdir"), join([name_of(&root.join(".git"))], b'\n')));
    }
    let pointer = if is_submodule { nested::relative_path(root, git_dir) } else { git_dir.clone() };
    missing.push((root.join(".git"), [b"gitdir: ", &name_of(&pointer)[..], b"\n"].concat()));
    // The config comes last, because the guards accept a submodule's only once its worktree points back.
    let config = match repo.git_files.get(CONFIG) {
        Some(blob) => git.store("cat-file blob").arg(blob).bytes()?,
        // SHA-1 gets the old format, because some tools can't open a repository that sets `extensions.objectFormat`.
        None if git.format == "sha1" => "[core]\n\trepositoryformatversion = 0\n".into(),
        None => store_git::format_config(&git.format).into(),
    };
    missing.push((common_dir.join(CONFIG), config));
    missing.retain(|(path, _)| nofollow::kind(path).is_none());
    missing.iter().try_for_each(|(path, content)| replace(path, &mut content.as_slice()))
}

/// Changes each repository from its state in `now` to that in `target`. A failure in one does not stop the others.
pub fn restore_all(git: &Git, now: &Snapshot, target: &Snapshot, restored: &mut UndoResult) {
    let hidden = PathSet::of(&git.args.hidden);
    for (path, repo) in target.repos().filter(|(path, _)| !hidden.covers(path)) {
        let (now, mut own) = (now.repo_at(path).cloned().unwrap_or_default(), UndoResult::default());
        let outcome = ProjectRepo::open_saved(git, path, repo).and_then(|project| {
            restore(&project, &now, repo, &mut own)?;
            match nested::at(git, path).as_ref() == Some(&project.repository) {
                true => Ok(()),
                false => Err(io::Error::other("its .git is now another one, which must be moved away")),
            }
        });
        own.failures.extend(outcome.err().map(|cause| format!("the repository: {cause}")));
        restored.add_repository(&text_of(path), own);
    }
}

/// Changes a repository from the state `now` to `target`. Objects come first, since the index and refs need them.
fn restore(
    project: &ProjectRepo<'_>,
    now: &RepoState,
    target: &RepoState,
    restored: &mut UndoResult,
) -> io::Result<()> {
    let git = project.git;
    let tips = join(target.refs.values(), b'\n');
    let lost = missing_objects(project.command(LOOK_UP), &tips)?;
    let walk = git.store(WALK).arg("--missing=allow-any");
    let objects =
        walk.env("GIT_SHALLOW_FILE", git.scratch_file("shallow", &target.shallow(git)?)?).input(&tips)?.bytes()?;
    restore_objects(project, &objects)?;
    // No box is running, so a lock file was left by a git that was killed.
    try_remove(&project.git_file_path("index.lock"));
    restore_git_files(project, now, target)?;
    // An empty digest means that the saved index is missing or damaged, so its blobs can't be listed.
    if !target.staged.is_empty() {
        restore_objects(project, &project.staged()?.1)?;
    }
    if !lost.is_empty() {
        // The index may have cached trees that no commit has. This writes them again, and fails during a merge.
        let _ = project.command("write-tree").bytes();
    }
    let outcome = restore_refs(project, now, target, &lost, restored);
    restored.unrestored = unrestored::find(git, target, &current_refs(project, now)?);
    outcome
}

/// Lists the current refs, including those whose objects this box can't see.
fn current_refs(project: &ProjectRepo<'_>, now: &RepoState) -> io::Result<BTreeMap<GitName, String>> {
    let mut refs = now.unsaved.clone();
    refs.retain(|name, _| now.unsaved_object(name).is_some());
    refs.extend(project.refs()?);
    Ok(refs)
}

/// Copies objects from the store to the repository, where they are missing or corrupt. `objects` has one id per line.
pub fn restore_objects(project: &ProjectRepo<'_>, objects: &[u8]) -> io::Result<()> {
    let git = project.git;
    // Unlike a plain look-up, asking for the type finds an object that was emptied or overwritten.
    let mut wanted = missing_objects(project.command("cat-file --buffer --batch-check"), objects)?;
    let absent = missing_objects(git.store(LOOK_UP), &join(&wanted, b'\n'))?;
    wanted.retain(|object| !absent.contains(object));
    let folder = project.repository.common_dir.join("objects");
    for (prefix, rest) in wanted.iter().filter_map(|object| object.split_at_checked(2)) {
        try_remove(&folder.join(path_of(prefix)).join(path_of(rest)));
    }
    // In a partial clone, only a promisor pack may refer to objects that have not been fetched.
    let is_partial =
        nofollow::git_config(&project.repository.common_dir).entries.iter().any(|(key, _)| key.ends_with(".promisor"));
    let words = if is_partial { "index-pack --stdin --promisor" } else { "index-pack --stdin" };
    transfer(&folder, &wanted, git.store(PACK), |_| project.command(words))
}

/// Restores the index and the other saved files of the git directory, and removes those that `target` did not have.
pub fn restore_git_files(project: &ProjectRepo<'_>, now: &RepoState, target: &RepoState) -> io::Result<()> {
    let stays = |name: &str| name == MAIN_HEAD || name == CONFIG || name.starts_with("sharedindex.");
    for name in now.git_files.keys().filter(|name| !target.git_files.contains_key(*name) && !stays(name)) {
        try_remove(&project.git_file_path(name));
    }
    WORKTREE_FOLDERS
        .iter()
        .map(|name| project.git_file_path(name))
        .filter(|it| nofollow::is_folder(it))
        .for_each(|it| try_remove(&it));
    let changed: Vec<_> = target
        .git_files
        .iter()
        .filter(|(name, blob)| *name != MAIN_HEAD && *name != CONFIG && now.git_files.get(*name) != Some(blob))
        .collect();
    project.git.read_each(changed.iter().map(|(_, blob)| blob), |position, content| {
        let ((name, _), (_, content)) = changed.get(position).zip(content).ok_or(io::ErrorKind::InvalidData)?;
        replace(&project.git_file_path(name), content)
    })
}

/// Restores HEAD, its branch and deleted branches. `lost` holds the objects that `target`'s refs point to and that were
/// missing from the repository before this undo.
fn restore_refs(
    project: &ProjectRepo<'_>,
    now: &RepoState,
    target: &RepoState,
    lost: &BTreeSet<Vec<u8>>,
    restored: &mut UndoResult,
) -> io::Result<()> {
    let current = current_refs(project, now)?;
    // A ref is moved only if both its old and its current history are saved. Otherwise the move could lose commits,
    // or delete a ref that the checkpoint merely failed to save.
    let mut must_stay = |name: &[u8]| {
        let then = target.refs.get(name).or(target.unsaved_object(name));
        let stays = target.failed_to_save(name) || now.unsaved_object(name).is_some();
        if stays && then != current.get(name) {
            restored.unmoved.push(unrestored::new(name, then.map_or("", String::as_str), !current.contains_key(name)));
        }
        stays
    };
    // These branches are reset even if they still exist.
    let to_reset: BTreeSet<&GitName> =
        [&target.branch, &target.undone_branch].into_iter().filter(|it| it.starts_with(b"refs/")).collect();
    let deleted = target.unsaved.keys().filter(|name| name.starts_with(b"refs/heads/") && !current.contains_key(*name));
    let unmovable: BTreeSet<&GitName> = to_reset.iter().copied().chain(deleted).collect();
    let unmovable: BTreeSet<&GitName> = unmovable.into_iter().filter(|name| must_stay(name)).collect();
    // Moving HEAD can lose commits only if it is detached. Otherwise the branch keeps them.
    let involves_detached_head = (target.branch.is_empty() && target.head().is_none())
        || (now.branch.is_empty() && now.unsaved_object(b"HEAD").is_some());
    let head_stays = involves_detached_head && must_stay(b"HEAD") && target.head() != current.get(b"HEAD".as_slice());
    let mut moves: BTreeMap<&GitName, Option<&String>> = BTreeMap::new();
    for (name, object) in
        target.refs.iter().filter(|(name, _)| name.starts_with(b"refs/") && !current.contains_key(*name))
    {
        // A deleted branch is always restored. A tag, stash or other ref is restored only if its history was lost too.
        if name.starts_with(b"refs/heads/") || current.is_empty() || lost.contains(object.as_bytes()) {
            moves.insert(name, Some(object));
        }
    }
    let mut is_detached = target.branch.is_empty();
    for &branch in to_reset.difference(&unmovable) {
        let object = target.refs.get(branch);
        if object == current.get(branch) && *branch != target.branch {
            continue;
        }
        if now.refs.get(branch).zip(current.get(branch)).is_some_and(|(saved, current)| saved != current) {
            restored.failures.push(format!("{}: it was moved at the same time, and was left there", text_of(branch)));
        } else if is_checked_out_elsewhere(project, branch) {
            restored.failures.push(format!("{}: another worktree has checked it out", text_of(branch)));
            is_detached |= *branch == target.branch;
        } else if object != current.get(branch) {
            moves.insert(branch, object);
        }
    }

    let Repository { git_dir, common_dir, .. } = &project.repository;
    let locks = moves.keys().map(|name| common_dir.join(path_of(&[name, b".lock".as_slice()].concat())));
    let shared = ["packed-refs.lock", "reftable/tables.list.lock"].map(|name| common_dir.join(name));
    // No box is running, so any lock file was left by a git that was killed.
    locks.chain(shared).chain([git_dir.join("HEAD.lock")]).for_each(|lock| try_remove(&lock));
    let update = |moves: &[(&GitName, Option<&String>)]| {
        let line = |(name, object): &(&GitName, Option<&String>)| match object {
            Some(object) => [b"update ", &name[..], b" ", object.as_bytes()].concat(),
            None => [b"delete ", &name[..]].concat(),
        };
        let command = project.command("update-ref --no-deref --stdin -m").arg(REFLOG_MESSAGE);
        command.input(&join(moves.iter().map(line), b'\n'))?.bytes()
    };
    let has_lost_stashes = moves.remove(&STASH.to_vec()).is_some();
    let moves: Vec<_> = moves.into_iter().collect();
    // Try one transaction first. If it fails, move the refs one at a time, so that a bad ref does not block the rest.
    let moved_all = update(&moves).is_ok();
    for one @ (name, _) in &moves {
        if !moved_all
            && !current.contains_key(*name)
            && nofollow::kind(&common_dir.join(path_of(name))) == Some(FileType::RegularFile)
        {
            // Git won't replace a ref that it can't read.
            try_remove(&common_dir.join(path_of(name)));
        }
        match if moved_all { Ok(()) } else { update(&[*one]).map(drop) } {
            Ok(()) => restored.refs.push(text_of(name)),
            Err(cause) => restored.failures.push(format!("{}: {cause}", text_of(name))),
        }
    }
    if has_lost_stashes {
        match unrestored::stashes(&target.refs).into_iter().try_for_each(|commit| store_stash(project, commit)) {
            Ok(()) => restored.refs.push(text_of(STASH)),
            Err(cause) => restored.failures.push(format!("{}: {cause}", text_of(STASH))),
        }
    }
    match target.head().filter(|_| is_detached) {
        _ if head_stays => Ok(()),
        Some(commit) => update(&[(&b"HEAD".to_vec(), Some(commit))]).map(drop),
        None if is_detached => Ok(()),
        None => project
            .command("symbolic-ref -m")
            .arg(REFLOG_MESSAGE)
            .arg("HEAD")
            .arg(path_of(&target.branch))
            .bytes()
            .map(drop),
    }
}

/// Pushes a commit onto the stash. `git stash list` reads the reflog, so this adds an entry with the commit's subject.
fn store_stash(project: &ProjectRepo<'_>, commit: &str) -> io::Result<()> {
    let subject = project.git.store("cat-file commit").arg(commit).line()?;
    let subject =
        subject.split_once("\n\n").and_then(|(_, message)| message.lines().next()).filter(|it| !it.is_empty());
    let command = project.command("update-ref --create-reflog -m").arg(subject.unwrap_or(REFLOG_MESSAGE));
    command.arg(path_of(STASH)).arg(commit).bytes().map(drop)
}

fn is_checked_out_elsewhere(project: &ProjectRepo<'_>, branch: &[u8]) -> bool {
    let Repository { git_dir, common_dir, .. } = &project.repository;
    let is_bare = nofollow::git_config_is(common_dir, "core.bare", "true");
    let worktrees = common_dir.join("worktrees");
    let linked = nofollow::list_folder(&worktrees).into_iter().map(|name| worktrees.join(name));
    let has_checked_out = |folder: &Path| {
        let head = project.command("symbolic-ref -q HEAD").env("GIT_DIR", folder).bytes();
        head.is_ok_and(|head| head.trim_ascii_end() == branch)
    };
    !has_checked_out(git_dir)
        && linked.chain((!is_bare).then(|| common_dir.clone())).any(|other| has_checked_out(&other))
}

/// Renames a corrupt file to `NAME.damaged`, and ignores any error.
fn rename_damaged(path: &Path) {
    let _ = nofollow::checked(path).map(|path| std::fs::rename(path, path.with_added_extension("damaged")));
}
