//! The child process that reads git's objects. A box controls those bytes, so if they cause a crash or a hang, or use
//! up memory, only this process must end. Each query and each answer is a line of JSON on a socket.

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
use super::walk::{UserCommits, parse_id};
use crate::records::Appeared;

/// The hidden first argument that makes this binary a reader.
pub const FLAG: &str = "--read-history";
/// How long past its budget a reader may be silent before it counts as hung.
const GRACE_PERIOD: Duration = Duration::from_secs(3);
const MAX_MEMORY: u64 = 1 << 30;
const MAX_ANSWER_SIZE: u64 = 64 << 20;

/// A query to the reader. Ids are in hex, and paths are bytes.
#[derive(Serialize, Deserialize)]
pub enum Query {
    /// Opens the object database, and must come first. The answer is `true`.
    Open { objects: Vec<u8>, is_sha256: bool, tips: Tips, appeared: Appeared },
    /// Asks whether one of the user's commits has this blob at `path`. The answer is an `Option<bool>`.
    HasBlob { path: Vec<u8>, blob: String, is_link: bool, is_executable: bool, head: Option<String> },
    /// Asks whether `commit` is the user's and has nothing at `path`. The answer is a `bool`.
    LacksPath { commit: String, path: Vec<u8> },
    /// Asks for the paths in which `commit` differs from every one of `bases`, which default to its parents.
    Changes { commit: String, bases: Option<Vec<String>> },
    /// Asks for the commits that `now` reaches and `before` does not. The answer is an [`Appeared`].
    NewBetween { before: Tips, now: Tips },
}

pub struct ReaderProcess {
    socket: BufReader<UnixStream>,
    child: Option<Child>,
}

impl ReaderProcess {
    pub fn start() -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_write_timeout(Some(GRACE_PERIOD))?;
        let mut reader = Self { socket: BufReader::new(socket), child: None };
        if cfg!(test) {
            // The unit tests' binary does not understand `FLAG`, so a thread stands in for the process.
            std::thread::spawn(move || answer_all(BufReader::new(&theirs).lines().map_while(Result::ok), &theirs));
            return Ok(reader);
        }
        let mut command = Command::new(sys::own_binary()?);
        command.arg(FLAG).env_clear().current_dir("/").stderr(Stdio::null());
        command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs));
        // It gets its own process group, so that a Ctrl-C or Ctrl-Z meant for the box does not reach it.
        reader.child = Some(command.process_group(0).spawn()?);
        Ok(reader)
    }

    /// Sends a query and waits for the answer. After an error, the reader must not be used again.
    pub fn ask<T: DeserializeOwned>(&mut self, query: &Query, budget: Duration) -> io::Result<T> {
        send(self.socket.get_ref(), &(query, budget))?;
        self.socket.get_ref().set_read_timeout(Some(budget.saturating_add(GRACE_PERIOD)))?;
        let mut line = Vec::new();
        (&mut self.socket).take(MAX_ANSWER_SIZE).read_until(b'\n', &mut line)?;
        Ok(serde_json::from_slice(&line)?)
    }
}

impl Drop for ReaderProcess {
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
    // RLIMIT_DATA does not count mapped packs, which may be larger. A call fails only if the limit is already lower.
    for (resource, limit) in [(Resource::Data, MAX_MEMORY), (Resource::Core, 0)] {
        let _ = setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) });
    }
    let (sender, queries) = std::sync::mpsc::channel();
    // A second thread does the work, so that this one notices the launcher's exit even if the work blocks on a FIFO.
    let worker = std::thread::Builder::new().spawn(|| {
        let _ =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| answer_all(queries.into_iter(), io::stdout())));
        std::process::exit(1)
    });
    u8::from(worker.is_err() || io::stdin().lines().map_while(Result::ok).any(|line| sender.send(line).is_err()))
}

fn answer_all(lines: impl Iterator<Item = String>, mut out: impl Write) -> Option<()> {
    let mut commits = None;
    for line in lines {
        let (query, budget): (Query, Duration) = serde_json::from_str(&line).ok()?;
        send(&mut out, &answer(&mut commits, query, Instant::now().checked_add(budget)?)?).ok()?;
    }
    Some(())
}

fn answer(commits: &mut Option<UserCommits>, query: Query, deadline: Instant) -> Option<Value> {
    Some(match (query, commits.as_mut()) {
        (Query::Open { objects, is_sha256, tips, appeared }, _) => {
            let hash = if is_sha256 { gix_hash::Kind::Sha256 } else { gix_hash::Kind::Sha1 };
            let objects = Objects::open(Path::new(OsStr::from_bytes(&objects)), hash)?;
            *commits = Some(UserCommits::new(objects, &tips, appeared));
            json!(true)
        }
        (_, None) => return None,
        (Query::HasBlob { path, blob, is_link, is_executable, head }, Some(commits)) => {
            let file = if is_executable { EntryKind::BlobExecutable } else { EntryKind::Blob };
            let entry = (if is_link { EntryKind::Link } else { file }, parse_id(&blob)?);
            json!(commits.knows(&path, entry, head.as_deref().and_then(parse_id), deadline))
        }
        (Query::LacksPath { commit, path }, Some(commits)) => {
            let id = parse_id(&commit)?;
            json!(commits.objects.entry(id, &path) == Some(None) && commits.contains(id, deadline) == Some(true))
        }
        (Query::Changes { commit, bases }, Some(commits)) => {
            let id = parse_id(&commit)?;
            let bases = match bases {
                Some(bases) => bases.iter().filter_map(|hex| parse_id(hex)).collect(),
                None => commits.objects.node(id).map(|node| node.parents.clone()).unwrap_or_default(),
            };
            json!(commits.objects.changes(id, &bases, deadline))
        }
        (Query::NewBetween { before, now }, Some(commits)) => json!(commits.new_between(&before, &now, deadline)),
    })
}
