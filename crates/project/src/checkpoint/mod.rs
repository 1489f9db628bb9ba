//! What this binary does in a checkpoint's box. All that it reads of the project is a hostile box's work.

mod args;
mod compare;
mod files;
mod git;
mod history;
mod ignore;
mod listing;
mod modes;
mod pipes;
mod place;
mod restore;
mod rewind;
mod saved;
mod spelling;
mod strays;
mod tasks;

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use serde::Serialize;
use sys::report;

pub use self::args::HelperArgs;
use self::git::Git;
use self::history::Project;
use self::modes::Modes;
use self::saved::Saved;
pub use self::tasks::{Changes, Difference, FLAG, Restored, Task, UnrestoredRef};

/// A path from the project's root, or a ref, as git spells it.
type Name = Vec<u8>;

/// Returns the exit status. The last line on standard error is the cause of a failure.
pub fn serve(words: &[OsString]) -> u8 {
    let task = words.first().and_then(|word| serde_json::from_slice(word.as_bytes()).ok());
    let given =
        task.zip(HelperArgs::parse(words)).ok_or_else(|| io::Error::other("this flag is for ralph-box's own use"));
    given.and_then(|(task, args)| perform(&task, args)).inspect_err(|cause| report::print(cause)).map_or(125, |()| 0)
}

fn perform(task: &Task, args: HelperArgs) -> io::Result<()> {
    // The store is private. What an undo writes in the project is not.
    let usual = rustix::process::umask(Mode::RWXG | Mode::RWXO);
    if !matches!(task, Task::Compare { .. } | Task::Tokens { .. }) {
        pipes::watch(&args)?;
    }
    let git = &Git::open(args)?;
    let load = |id: u32| Saved::load(git, id);
    match *task {
        Task::Take { id, last } => {
            let _turn = git.take_turn()?;
            present(git, last, None, usual)?.store(git, id)?;
            git.pack_now_and_then(id);
            answer(&())
        }
        Task::Compare { from, to } => answer(&compare::changes(git, &load(from)?, &load(to)?)?),
        Task::Tokens { from, to } => answer(&compare::files_with_tokens(git, &load(from)?, &load(to)?)?),
        Task::Diff { from, last, as_stat } => {
            let (turn, from) = (git.take_turn()?, load(from)?);
            let mut now = present(git, last, Some(&from), usual)?;
            let (newly_ignored, unseen) = files::align(git, &mut now, &from)?;
            drop(turn);
            answer(&compare::difference(git, &from, &now, &newly_ignored, &unseen)?)?;
            compare::print_patch(git, &from, &now, as_stat)
        }
        Task::Prepare { id, last, target } => {
            let (_turn, target) = (git.take_turn()?, load(target)?);
            rewind::repair(git, &target, usual)?;
            let mut now = present(git, last, Some(&target), usual)?;
            files::widen(git, &mut now, &target)?;
            now.history.undone = target.history.branch;
            now.store(git, id)?;
            answer(&())
        }
        Task::Restore { from, target } => {
            let (_turn, now, target) = (git.take_turn()?, load(from)?, load(target)?);
            rustix::process::umask(usual);
            let mut restored = restore::files(git, &now, &target)?;
            if let Err(cause) = rewind::repository(git, &now, &target, &mut restored) {
                restored.failures.push(format!("the repository: {cause}"));
            }
            answer(&restored)
        }
    }
}

/// Saves the project as it is, but for the commit. What was hidden from `earlier` is left out as well.
fn present(git: &Git, last: Option<u32>, earlier: Option<&Saved>, umask: Mode) -> io::Result<Saved> {
    let mut left_out = saved::Paths::of(&git.args.hidden);
    left_out.0.extend(earlier.iter().flat_map(|earlier| earlier.left_out.0.iter().cloned()));
    let (project, mut modes) = (Project::open(git)?, Modes::lasting(git, umask));
    // It only spares copying, so a damaged one must not stop the next.
    let last = last.and_then(|id| Saved::load(git, id).ok()).map(|last| last.history).unwrap_or_default();
    let (history, survey) =
        both(|| project.as_ref().map(|project| project.save(&last)).transpose(), || files::survey(git));
    let history = history?.unwrap_or_default();
    let (files, ignore) = files::save(git, survey?, project.as_ref(), &history, &mut left_out, &mut modes)?;
    Ok(Saved { files, ignore, left_out, modes, history })
}

/// Runs two things side by side.
fn both<A: Send, B>(one: impl FnOnce() -> io::Result<A> + Send, other: impl FnOnce() -> B) -> (io::Result<A>, B) {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, one);
        let other = other();
        (thread.and_then(|thread| thread.join().unwrap_or_else(|_| Err(io::Error::other("a thread failed")))), other)
    })
}

fn answer(answer: &impl Serialize) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(&serde_json::to_vec(answer)?)?;
    out.write_all(b"\n").and_then(|()| out.flush())
}

fn name_of(path: &Path) -> Name {
    path.as_os_str().as_bytes().to_vec()
}

fn path_of(name: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(name))
}

fn text_of(name: &[u8]) -> String {
    String::from_utf8_lossy(name).into_owned()
}

fn place_of(git: &Git, name: &[u8]) -> PathBuf {
    git.args.root.join(path_of(name))
}

fn split(bytes: &[u8], end: u8) -> impl Iterator<Item = &[u8]> {
    bytes.split(move |byte| *byte == end).filter(|item| !item.is_empty())
}

fn join(items: impl IntoIterator<Item = impl AsRef<[u8]>>, end: u8) -> Vec<u8> {
    let mut bytes = Vec::new();
    for item in items {
        bytes.extend_from_slice(item.as_ref());
        bytes.push(end);
    }
    bytes
}
