//! The checkpoint helper: the code that saves, compares and restores a project by running git. Private copies are made,
//! compared and applied with the same snapshots, in [`copy`].
//!
//! It runs in a box of its own, because everything that it reads in the project may have been written by a hostile
//! agent. The launcher starts it with one [`Task`], and reads the result as a line of JSON on standard output.

mod args;
mod compare;
pub mod copy;
mod escaping;
mod ignore;
mod modes;
mod names;
mod nested;
mod nofollow;
mod pipes;
mod project_repo;
mod restore_files;
mod restore_repo;
mod save_files;
mod siblings;
mod snapshot;
mod snapshot_format;
mod store_git;
mod store_index;
mod store_objects;
mod store_packing;
mod tasks;
mod transfer;
mod unrestorable;
mod unrestored;
mod write_files;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::Mode;
use serde::Serialize;
use text::report;

pub use self::args::HelperArgs;
use self::project_repo::Depth;
use self::save_files::{Uncompared, take_snapshot};
use self::snapshot::Snapshot;
use self::snapshot::SnapshotName::Checkpoint;
use self::store_git::Git;
pub use self::store_objects::remove_temporary_objects;
pub use self::tasks::{ChangeSummary, DiffResult, FLAG, Progress, Taken, Task, UndoResult, UnrestoredRef};

/// Runs the helper with the arguments that follow [`FLAG`], and returns its exit status. After a failure, the last
/// line on standard error gives the cause.
pub fn serve(words: &[OsString]) -> u8 {
    let task = words.first().and_then(|word| serde_json::from_slice(word.as_bytes()).ok());
    let parsed =
        task.zip(HelperArgs::parse(words)).ok_or_else(|| io::Error::other("this flag is for ralph-box's own use"));
    parsed.and_then(|(task, args)| run_task(&task, args)).inspect_err(|cause| report::print(cause)).map_or(125, |()| 0)
}

fn run_task(task: &Task, mut args: HelperArgs) -> io::Result<()> {
    // Files in the store are private to the user. An undo goes back to the user's umask to write in the project.
    let user_umask = rustix::process::umask(Mode::RWXG | Mode::RWXO);
    if !matches!(task, Task::Compare { .. } | Task::Pack { .. }) {
        pipes::watch(&args)?;
    }
    // Work on a loop's branch leaves the checkpoints alone, and gets an empty store.
    let temporary = matches!(task, Task::Branch(..)).then(tempfile::tempdir).transpose()?;
    if let Some(store) = &temporary {
        args.store = store.path().canonicalize()?;
    }
    let git = &Git::open(args, user_umask)?;
    let load = |id: u32| Snapshot::load(git, Checkpoint(id));
    match *task {
        Task::Take { id, last, since } => print_result(&store_objects::write(git, || take(git, id, last, since))?),
        Task::Compare { from, to } => {
            let (from, to) = (load(from)?, load(to)?);
            print_result(&(
                compare::changes(git, &from, &to)?,
                compare::files_with_tokens(git, &from.files, &to.files)?,
            ))
        }
        Task::Diff { from, last, as_stat } => {
            let from = load(from)?;
            let (Uncompared { newly_ignored, inaccessible, .. }, now) = store_objects::write(git, || {
                let mut now = take_snapshot(git, Depth::History, last, Some(&from))?;
                Ok((save_files::adjust_for_diff(git, &mut now, &from)?, now))
            })?;
            print_result(&compare::difference(git, &from, &now, &newly_ignored, &inaccessible)?)?;
            compare::print_patch(git, &from, &now, as_stat)
        }
        Task::DiffBetween { from, to, as_stat } => {
            let (from, to) = (load(from)?, load(to)?);
            // The commands that restore a ref are about the project as it is now, so none is suggested here.
            print_result(&DiffResult { unrestored: Vec::new(), ..compare::difference(git, &from, &to, &[], &[])? })?;
            compare::print_patch(git, &from, &to, as_stat)
        }
        Task::Prepare { id, last, target } => print_result(&prepare_undo(git, id, last, &load(target)?)?),
        Task::Restore { from, target } => print_result(&finish_undo(git, &load(from)?, &load(target)?)?),
        Task::Pack { ref keep } => {
            // A failure is a result here, because the new pack must stay if some of the old files are gone.
            let packed = store_objects::write(git, || Ok(store_packing::pack(git, keep)))?;
            print_result(&packed?)
        }
        Task::MakeCopy(ref options) => print_result(&copy::make(git, options)?),
        Task::SaveCopy { as_stat } => copy::save(git, as_stat),
        Task::AdvanceCopy => print_result(&copy::advance(git)?),
        Task::Merge { id, last, ref options } => copy::merge(git, id, last, options),
        Task::Apply { from } => print_result(&copy::apply(git, &load(from)?)?),
        Task::Branch(ref branch, ref action) => copy::loop_branch::run(git, branch, action),
    }
}

fn take(git: &Git, id: u32, last: Option<u32>, since: Option<u32>) -> io::Result<Taken> {
    let (earlier, now) = in_parallel(
        || since.map(|since| Snapshot::load(git, Checkpoint(since))).transpose(),
        || take_snapshot(git, Depth::History, last, None),
    );
    let now = now?;
    let (committed, taken) = in_parallel(
        || commit_checkpoint(git, &now, id),
        || {
            let changes = earlier.and_then(|it| it.map(|earlier| compare::changes(git, &earlier, &now)).transpose());
            let changes = changes.inspect_err(|cause| report::print(cause)).ok().flatten();
            Taken { has_grown: store_packing::is_due(git), changes }
        },
    );
    committed.map(|()| taken)
}

fn commit_checkpoint(git: &Git, snapshot: &Snapshot, id: u32) -> io::Result<()> {
    snapshot.commit(git, Checkpoint(id)).map(|()| store_objects::note_saved_again(git))
}

fn prepare_undo(git: &Git, id: u32, last: Option<u32>, target: &Snapshot) -> io::Result<Vec<String>> {
    store_objects::write(git, || {
        let lost_configs = restore_repo::repair(git, target)?;
        let mut now = take_snapshot(git, Depth::History, last, Some(target))?;
        save_files::extend_for_undo(git, &mut now, target)?;
        now.repo.undone_branch.clone_from(&target.repo.branch);
        for (path, repo) in &mut now.nested {
            repo.undone_branch = target.nested.get(path).map(|then| then.branch.clone()).unwrap_or_default();
        }
        commit_checkpoint(git, &now, id).map(|()| lost_configs)
    })
}

fn finish_undo(git: &Git, now: &Snapshot, target: &Snapshot) -> io::Result<UndoResult> {
    let _lock = git.lock()?;
    rustix::process::umask(git.user_umask);
    let mut restored = restore_files::restore(git, now, target)?;
    // A file may have been in the way of a nested repository until now.
    restore_repo::repair(git, target)?;
    restore_repo::restore_all(git, now, target, &mut restored);
    restored.lost = unrestorable::gone(git, target.unrestorable.iter());
    restored.lost_ignored = unrestorable::gone_ignored(git, target);
    Ok(restored)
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
