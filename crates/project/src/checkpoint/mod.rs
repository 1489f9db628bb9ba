//! The checkpoint helper: the code that saves, compares and restores a project by running git.
//!
//! It runs in a box of its own, because everything that it reads in the project may have been written by a hostile
//! agent. The launcher starts it with one [`Task`], and reads the result as a line of JSON on standard output.

mod args;
mod compare;
mod escaping;
mod ignore;
mod modes;
mod names;
mod nofollow;
mod pipes;
mod project_repo;
mod restore_files;
mod restore_repo;
mod save_files;
mod snapshot;
mod store_git;
mod store_index;
mod tasks;
mod unrestored;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::Mode;
use serde::Serialize;
use sys::report;

pub use self::args::HelperArgs;
use self::modes::Modes;
use self::project_repo::ProjectRepo;
use self::snapshot::{PathSet, Snapshot};
use self::store_git::Git;
pub use self::tasks::{ChangeSummary, DiffResult, FLAG, Task, UndoResult, UnrestoredRef};

/// Runs the helper with the arguments that follow [`FLAG`], and returns its exit status. After a failure, the last
/// line on standard error gives the cause.
pub fn serve(words: &[OsString]) -> u8 {
    let task = words.first().and_then(|word| serde_json::from_slice(word.as_bytes()).ok());
    let parsed =
        task.zip(HelperArgs::parse(words)).ok_or_else(|| io::Error::other("this flag is for ralph-box's own use"));
    parsed.and_then(|(task, args)| run_task(&task, args)).inspect_err(|cause| report::print(cause)).map_or(125, |()| 0)
}

fn run_task(task: &Task, args: HelperArgs) -> io::Result<()> {
    // Files in the store are private to the user. An undo goes back to the user's umask to write in the project.
    let user_umask = rustix::process::umask(Mode::RWXG | Mode::RWXO);
    if !matches!(task, Task::Compare { .. } | Task::Tokens { .. }) {
        pipes::watch(&args)?;
    }
    let git = &Git::open(args)?;
    let load = |id: u32| Snapshot::load(git, id);
    match *task {
        Task::Take { id, last } => {
            let _lock = git.lock()?;
            take_snapshot(git, last, None, user_umask)?.commit(git, id)?;
            git.pack_periodically(id);
            print_result(&())
        }
        Task::Compare { from, to } => print_result(&compare::changes(git, &load(from)?, &load(to)?)?),
        Task::Tokens { from, to } => print_result(&compare::files_with_tokens(git, &load(from)?, &load(to)?)?),
        Task::Diff { from, last, as_stat } => {
            let (lock, from) = (git.lock()?, load(from)?);
            let mut now = take_snapshot(git, last, Some(&from), user_umask)?;
            let (newly_ignored, inaccessible) = save_files::adjust_for_diff(git, &mut now, &from)?;
            drop(lock);
            print_result(&compare::difference(git, &from, &now, &newly_ignored, &inaccessible)?)?;
            compare::print_patch(git, &from, &now, as_stat)
        }
        Task::Prepare { id, last, target } => {
            let (_lock, target) = (git.lock()?, load(target)?);
            restore_repo::repair(git, &target, user_umask)?;
            let mut now = take_snapshot(git, last, Some(&target), user_umask)?;
            save_files::extend_for_undo(git, &mut now, &target)?;
            now.repo.undone_branch = target.repo.branch;
            now.commit(git, id)?;
            print_result(&())
        }
        Task::Restore { from, target } => {
            let (_lock, now, target) = (git.lock()?, load(from)?, load(target)?);
            rustix::process::umask(user_umask);
            let mut restored = restore_files::restore(git, &now, &target)?;
            if let Err(cause) = restore_repo::restore(git, &now, &target, &mut restored) {
                restored.failures.push(format!("the repository: {cause}"));
            }
            print_result(&restored)
        }
    }
}

/// Copies the project's current state into the store, without committing it as a checkpoint. `last` is the newest
/// checkpoint. Paths that `earlier` left out are left out here too, so that a diff or undo does not treat them as new.
fn take_snapshot(git: &Git, last: Option<u32>, earlier: Option<&Snapshot>, umask: Mode) -> io::Result<Snapshot> {
    let mut left_out = PathSet::of(&git.args.hidden);
    left_out.0.extend(earlier.iter().flat_map(|earlier| earlier.left_out.0.iter().cloned()));
    let (project, mut modes) = (ProjectRepo::open(git)?, Modes::load(git, umask));
    // The last checkpoint only tells us which objects need no copying, so it is no error if it is damaged.
    let last = last.and_then(|id| Snapshot::load(git, id).ok()).map(|last| last.repo).unwrap_or_default();
    let (repo, status) =
        in_parallel(|| project.as_ref().map(|project| project.save(&last)).transpose(), || save_files::status(git));
    let repo = repo?.unwrap_or_default();
    let (files, ignore) = save_files::save(git, status?, project.as_ref(), &repo, &mut left_out, &mut modes)?;
    Ok(Snapshot { files, ignore, left_out, modes, repo })
}

/// Runs `one` on a new thread and `other` on this one, and waits for both.
fn in_parallel<A: Send, B>(
    one: impl FnOnce() -> io::Result<A> + Send,
    other: impl FnOnce() -> B,
) -> (io::Result<A>, B) {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, one);
        let other = other();
        (thread.and_then(|thread| thread.join().unwrap_or_else(|_| Err(io::Error::other("a thread failed")))), other)
    })
}

fn print_result(result: &impl Serialize) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(&serde_json::to_vec(result)?)?;
    out.write_all(b"\n").and_then(|()| out.flush())
}
