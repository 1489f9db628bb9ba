//! The process that reads objects. A box controls those bytes, so a crash, a hang or a flood of memory must end only
//! this process. Each request and each answer is a line of JSON on a socket.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use gix_object::tree::EntryKind;
use rustix::process::{Resource, Rlimit, setrlimit};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::objects::Objects;
use super::refs::Tips;
use super::walk::{UserCommits, parse};
use crate::records::Appeared;

/// The hidden first argument that makes this binary a reader.
pub const FLAG: &str = "--read-history";
/// How long past its budget a reader may be silent before it counts as hung.
const GRACE: Duration = Duration::from_secs(3);
const MOST_MEMORY: u64 = 1 << 30;
const LONGEST_ANSWER: u64 = 64 << 20;

/// Ids are in hex, and paths are bytes.
#[derive(Serialize, Deserialize)]
pub enum Query {
    /// Always the first. Answers `true`.
    Open { objects: Vec<u8>, is_sha256: bool, tips: Tips, appeared: Appeared },
    /// Answers `Option<bool>`.
    Knows { place: Vec<u8>, blob: String, is_link: bool, is_executable: bool, head: Option<String> },
    /// Answers `bool`.
    Lacks { commit: String, place: Vec<u8> },
    /// Answers with the paths that differ from every one of `bases`, which default to the parents.
    Changes { commit: String, bases: Option<Vec<String>> },
    /// Answers [`Appeared`].
    NewBetween { before: Tips, now: Tips },
}

pub struct Reader {
    socket: BufReader<UnixStream>,
    child: Option<Child>,
}

impl Reader {
    pub fn start() -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_write_timeout(Some(GRACE))?;
        let mut reader = Self { socket: BufReader::new(socket), child: None };
        if cfg!(test) {
            // The binary of the unit tests has no such flag.
            std::thread::spawn(move || answer_all(BufReader::new(&theirs).lines().map_while(Result::ok), &theirs));
            return Ok(reader);
        }
        let mut command = Command::new(sys::own_binary()?);
        command.arg(FLAG).env_clear().current_dir("/").stderr(Stdio::null());
        command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs));
        // In a group of its own, so that Ctrl-C and Ctrl-Z for the box pass it by.
        reader.child = Some(command.process_group(0).spawn()?);
        Ok(reader)
    }

    /// After an error the reader is of no more use.
    pub fn ask<T: DeserializeOwned>(&mut self, request: &Query, budget: Duration) -> io::Result<T> {
        send(self.socket.get_ref(), &(request, budget))?;
        self.socket.get_ref().set_read_timeout(Some(budget.saturating_add(GRACE)))?;
        let mut line = Vec::new();
        (&mut self.socket).take(LONGEST_ANSWER).read_until(b'\n', &mut line)?;
        Ok(serde_json::from_slice(&line)?)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let _ = self.socket.get_ref().shutdown(Shutdown::Both);
        // If another part of the launcher has reaped it, its id may be another process's by now.
        if let Some(child) = &mut self.child
            && matches!(child.try_wait(), Ok(None))
        {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line).and_then(|()| to.flush())
}

/// The reader's `main`. Returns its exit status.
pub fn serve() -> u8 {
    // The limit on data leaves out mapped packs, which may be larger. Either fails only if it is lower already.
    for (resource, limit) in [(Resource::Data, MOST_MEMORY), (Resource::Core, 0)] {
        let _ = setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) });
    }
    let (sender, requests) = std::sync::mpsc::channel();
    // The work has its own thread, so that this one sees the launcher go even if that one is stuck on a FIFO.
    let worker = std::thread::Builder::new().spawn(|| {
        let _ =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| answer_all(requests.into_iter(), io::stdout())));
        std::process::exit(1)
    });
    u8::from(worker.is_err() || io::stdin().lines().map_while(Result::ok).any(|line| sender.send(line).is_err()))
}

fn answer_all(lines: impl Iterator<Item = String>, mut out: impl Write) -> Option<()> {
    let mut commits = None;
    for line in lines {
        let (request, budget): (Query, Duration) = serde_json::from_str(&line).ok()?;
        send(&mut out, &answer(&mut commits, request, Instant::now().checked_add(budget)?)?).ok()?;
    }
    Some(())
}

fn answer(commits: &mut Option<UserCommits>, request: Query, deadline: Instant) -> Option<Value> {
    Some(match (request, commits.as_mut()) {
        (Query::Open { objects, is_sha256, tips, appeared }, _) => {
            let hash = if is_sha256 { gix_hash::Kind::Sha256 } else { gix_hash::Kind::Sha1 };
            let objects = Objects::open(Path::new(OsStr::from_bytes(&objects)), hash)?;
            *commits = Some(UserCommits::new(objects, &tips, appeared));
            json!(true)
        }
        (_, None) => return None,
        (Query::Knows { place, blob, is_link, is_executable, head }, Some(commits)) => {
            let file = if is_executable { EntryKind::BlobExecutable } else { EntryKind::Blob };
            let entry = (if is_link { EntryKind::Link } else { file }, parse(&blob)?);
            json!(commits.knows(&place, entry, head.as_deref().and_then(parse), deadline))
        }
        (Query::Lacks { commit, place }, Some(commits)) => {
            let id = parse(&commit)?;
            json!(commits.objects.entry(id, &place) == Some(None) && commits.contains(id, deadline) == Some(true))
        }
        (Query::Changes { commit, bases }, Some(commits)) => {
            let id = parse(&commit)?;
            let bases = match bases {
                Some(bases) => bases.iter().filter_map(|hex| parse(hex)).collect(),
                None => commits.objects.node(id).map(|node| node.parents.clone()).unwrap_or_default(),
            };
            json!(commits.objects.changes(id, &bases, deadline))
        }
        (Query::NewBetween { before, now }, Some(commits)) => json!(commits.new_between(&before, &now, deadline)),
    })
}
