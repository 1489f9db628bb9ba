//! Changes the project to the snapshot that `merge` has made. If any step fails, or the user changes one of the same
//! things meanwhile, the earlier steps are taken back.

use std::io;
use std::path::Path;

use super::trees::History;
use super::{FILES, folder, open_copy, upper_folder};
use crate::checkpoint::names::{GitName, join, path_of, text_of};
use crate::checkpoint::project_repo::ProjectRepo;
use crate::checkpoint::restore_repo::{restore_git_files, restore_objects};
use crate::checkpoint::snapshot::{RepoState, Snapshot, SnapshotName};
use crate::checkpoint::store_git::{Git, hash};
use crate::checkpoint::transfer::WALK;
use crate::checkpoint::{nested, nofollow, write_files};

const REFLOG_MESSAGE: &str = "ralph-box copy apply";

/// One repository that changes.
struct Change<'a> {
    project: ProjectRepo<'a>,
    from: &'a RepoState,
    to: &'a RepoState,
}

/// Returns the failures. If there are any, the project is as it was.
pub fn apply(git: &Git, before: &Snapshot) -> io::Result<Vec<String>> {
    let (_lock, merged) = (git.lock()?, Snapshot::load(git, SnapshotName::Merged)?);
    rustix::process::umask(git.user_umask);
    let mut changes = Vec::new();
    for (path, to) in merged.repos() {
        let Some(from) = before.repo_at(path) else { continue };
        if (&from.refs, &from.git_files) != (&to.refs, &to.git_files) {
            changes.push(Change { project: ProjectRepo::open_saved(git, path, to)?, from, to });
        }
    }
    // New objects harm nothing, so they come first and are not taken back.
    if let Err(cause) = changes.iter().try_for_each(|change| change.check().and_then(|()| change.add_objects())) {
        return Ok(vec![cause.to_string()]);
    }

    let written = write_files::change(git, &git.diff_trees(&before.files, &merged.files)?, &merged.modes);
    let mut failures = written.map_or_else(|cause| vec![cause.to_string()], |written| written.failures);
    let mut done = Vec::new();
    for change in &changes {
        if failures.is_empty() {
            match change.check().and_then(|()| switch(&change.project, change.from, change.to)) {
                Ok(()) => done.push(change),
                Err(cause) => failures.push(cause.to_string()),
            }
        }
    }
    if !failures.is_empty() {
        done.iter().try_for_each(|it| switch(&it.project, it.to, it.from))?;
        write_files::take_back(git, &git.diff_trees(&merged.files, &before.files)?, &before.modes)?;
    }
    Ok(failures)
}

impl Change<'_> {
    /// Fails if the user has committed, staged or switched since the merge was made, or is doing so now.
    fn check(&self) -> io::Result<()> {
        let Self { project, from, to } = self;
        if from.git_files == to.git_files && from.head() == to.head() {
            return Ok(());
        }
        let lock = project.git_file_path("index.lock");
        if nofollow::kind(&lock).is_some() {
            return Err(io::Error::other(format!("git is at work in the project, or has left {}", lock.display())));
        }
        let is_same = project.branch() == from.branch
            && project.refs()?.get(b"HEAD".as_slice()) == from.head()
            && (from.staged.is_empty() || project.staged_digest()? == from.staged);
        if is_same {
            Ok(())
        } else {
            Err(io::Error::other("the project's branch or index was changed at the same time"))
        }
    }

    fn add_objects(&self) -> io::Result<()> {
        let git = self.project.git;
        let tips = self.to.refs.values().cloned().chain(self.from.refs.values().map(|known| format!("^{known}")));
        let walk = History::of(git, self.from)?.command(WALK).arg("--missing=allow-any");
        restore_objects(&self.project, &walk.input(&join(tips, b'\n'))?.bytes()?)?;
        add_lfs_objects(&self.project)
    }
}

/// Gives the project the copy's Git LFS objects. They are in its files, or in the upper folder of an overlay.
pub fn add_lfs_objects(project: &ProjectRepo<'_>) -> io::Result<()> {
    let git = project.git;
    let (copy_store, path) = (open_copy(git)?, nested::relative_to_root(git, &project.repository.root));
    let Some(git_dir) = nested::at(&copy_store, &path).map(|it| nested::relative_to_root(&copy_store, &it.git_dir))
    else {
        return Ok(());
    };
    let tops = [copy_store.args.root.clone(), upper_folder(folder(git)?, FILES)];
    let target = project.repository.common_dir.join("lfs/objects");
    tops.iter().try_for_each(|top| copy_lfs_objects(&top.join(path_of(&git_dir)).join("lfs/objects"), &target))
}

/// Changes a repository's index and refs. The index goes first, so that running a killed apply again finishes it.
fn switch(project: &ProjectRepo<'_>, from: &RepoState, to: &RepoState) -> io::Result<()> {
    restore_git_files(project, from, to)?;
    move_refs(project, from, to).inspect_err(|_| _ = restore_git_files(project, to, from))
}

/// Moves the refs in one transaction, which fails if any of them is not where `from` has it.
fn move_refs(project: &ProjectRepo<'_>, from: &RepoState, to: &RepoState) -> io::Result<()> {
    let is_own = |name: &GitName| name.starts_with(b"refs/") || (name == b"HEAD" && to.branch.is_empty());
    let none = "0".repeat(project.git.hash_kind().len_in_hex());
    let names = to.refs.keys().chain(from.refs.keys().filter(|name| !to.refs.contains_key(*name)));
    let moved = names.filter(|name| is_own(name) && from.refs.get(*name) != to.refs.get(*name)).map(|name| {
        let [new, old] = [to, from].map(|repo| repo.refs.get(name).unwrap_or(&none));
        [b"update ", name.as_slice(), format!(" {new} {old}").as_bytes()].concat()
    });
    project.command("update-ref --no-deref --stdin -m").arg(REFLOG_MESSAGE).input(&join(moved, b'\n'))?.bytes()?;
    if to.branch != from.branch && !to.branch.is_empty() {
        project.command("symbolic-ref -m").arg(REFLOG_MESSAGE).arg("HEAD").arg(path_of(&to.branch)).bytes()?;
    }
    Ok(())
}

/// Copies the Git LFS objects that `target` lacks. One whose content does not have the hash in its name is left out.
fn copy_lfs_objects(source: &Path, target: &Path) -> io::Result<()> {
    let list =
        |folder: &Path| nofollow::list_folder(folder).into_iter().map(|name| folder.join(name)).collect::<Vec<_>>();
    for file in list(source).iter().flat_map(|it| list(it)).flat_map(|it| list(&it)) {
        let id = text_of(file.file_name().unwrap_or_default().as_encoded_bytes());
        let Some(place) = id.get(..2).zip(id.get(2..4)).map(|(one, two)| target.join(one).join(two).join(&id)) else {
            continue;
        };
        let Some(mut content) =
            nofollow::open(&file).ok().filter(|_| id.len() == 64 && nofollow::kind(&place).is_none())
        else {
            continue;
        };
        if hash(gix_hash::Kind::Sha256, &mut content)? == id {
            nofollow::replace(&place, &mut nofollow::open(&file)?)?;
        }
    }
    Ok(())
}
