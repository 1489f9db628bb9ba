//! The control sockets through which `ps`, `allow` and `stop` reach running launchers.
//!
//! Each launcher listens on a socket in the state folder, and keeps a file beside it locked to show that it is alive.
//! Testing that by connecting would fill the queue of a suspended launcher.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use sys::disk;

use super::{Error, Project, State, failed, open_folder};
use crate::config::ports::Published;

/// How long to wait for a message. A suspended launcher never answers.
const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_MESSAGE_BYTES: u64 = 32 << 20;
const LOCK: &str = ".lock";

/// A request to a launcher.
#[derive(Serialize, Deserialize)]
pub enum ControlRequest {
    Status,
    Allow(String),
    Publish(Published),
    HostPort(u16),
    /// Answers no to the connections that wait for this host and port.
    Refuse(policy::Target),
    Stop,
    StopAfterIteration,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Status(Box<Status>),
    Done,
    Refused(String),
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub project: String,
    pub command: String,
    pub seconds: u64,
    pub memory: u64,
    pub refusals: u64,
    #[serde(rename = "loop", default)]
    pub looping: Option<LoopStatus>,
    /// The rules that `allow` has added.
    #[serde(default)]
    pub allowed: Vec<String>,
    /// What waits for the user or was refused, each with the command that grants it.
    #[serde(default)]
    pub offers: Vec<String>,
}

/// The field names are those of `ps --json`, which docs/record.md documents.
#[derive(Serialize, Deserialize)]
pub struct LoopStatus {
    pub iterations: u32,
    /// The plan's ticked checkboxes and all of them. In a parallel loop, the merged tasks and all of them.
    pub ticked: Option<usize>,
    pub total: Option<usize>,
    pub tokens: u64,
    pub cost: Option<f64>,
    pub branch: Option<String>,
    pub state: String,
    pub workers: Vec<WorkerStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct WorkerStatus {
    /// The id of its task, in a parallel loop.
    pub task: Option<String>,
    /// The title of its task, or else of the plan's first open one.
    pub title: Option<String>,
    pub iteration: u32,
    pub tokens: u64,
    pub cost: Option<f64>,
    /// What it does, or waits for.
    pub state: String,
    /// Its latest lines.
    pub output: Vec<String>,
}

/// The launcher's end of a control socket. The socket is removed when this is dropped.
pub struct ControlSocket {
    listener: UnixListener,
    path: PathBuf,
    _lock: File,
}

impl ControlSocket {
    /// Returns a client for the launcher's other threads.
    pub fn client(&self) -> Live {
        Live { run: String::new(), project: String::new(), is_step: false, is_in_copy: false, path: self.path.clone() }
    }

    /// Answers each client that is waiting, and returns when there are no more.
    pub fn serve(&self, mut answer: impl FnMut(ControlRequest) -> Reply) {
        while let Ok((mut stream, _)) = self.listener.accept() {
            let _ = stream
                .set_nonblocking(false)
                .and_then(|()| read(&stream))
                .inspect(|_| _ = stream.set_write_timeout(Some(TIMEOUT)))
                .and_then(|ask| send(&mut stream, &answer(ask)));
        }
    }
}

impl AsFd for ControlSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

/// A running launcher, as a client sees it.
pub struct Live {
    pub run: String,
    /// The name of its project's folder within the state folder.
    pub project: String,
    /// Whether this is a loop's current box or a helper job. The run that it is part of has a socket of its own.
    pub is_step: bool,
    /// Whether it works in a private copy, and so can't change the project.
    pub is_in_copy: bool,
    path: PathBuf,
}

impl Live {
    pub fn ask(&self, ask: &ControlRequest) -> io::Result<Reply> {
        let mut stream = with_short_path(&self.path, |path| UnixStream::connect(path))?;
        send(&mut stream, ask)?;
        read(&stream)
    }

    pub fn is_running(&self) -> bool {
        File::open(lock_of(&self.path)).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }
}

impl State {
    /// `step` tells apart the boxes that one run has at a time.
    pub fn open_control_socket(
        &self,
        project: &Project,
        run: &str,
        step: Option<u32>,
        is_in_copy: bool,
    ) -> Result<ControlSocket, Error> {
        let folder = self.root.join("live");
        open_folder(&folder)?;
        let marks =
            format!(".{}.{}", step.map(|step| step.to_string()).unwrap_or_default(), if is_in_copy { "c" } else { "" });
        let path = folder.join(format!("{run}.{}{}", project.name(), marks.trim_end_matches('.')));
        remove(&path);
        let listener = with_short_path(&path, |path| UnixListener::bind(path)).map_err(failed(&folder))?;
        listener.set_nonblocking(true).map_err(failed(&folder))?;
        let lock = disk::open_file(&lock_of(&path), OFlags::WRONLY | OFlags::CREATE).map_err(failed(&folder))?;
        lock.lock().map_err(failed(&folder))?;
        Ok(ControlSocket { listener, path, _lock: lock })
    }

    /// Returns the running launchers, oldest first. It also removes the sockets of launchers that were killed.
    pub fn live(&self) -> Vec<Live> {
        let folder = self.root.join("live");
        let mut all = Vec::new();
        let names = disk::list(&folder).unwrap_or_default().into_iter().filter_map(|(name, _)| name.into_string().ok());
        for name in names.filter(|name| !name.ends_with(LOCK)) {
            let [run, project, step, copy] =
                [0, 1, 2, 3].map(|index| name.split('.').nth(index).unwrap_or_default().to_owned());
            let live =
                Live { run, project, is_step: !step.is_empty(), is_in_copy: !copy.is_empty(), path: folder.join(name) };
            // A new socket exists for a moment before its lock does, so only an old one is removed.
            let age = || live.path.symlink_metadata().ok()?.modified().ok()?.elapsed().ok();
            if live.is_running() {
                all.push(live);
            } else if age().is_some_and(|age| age > TIMEOUT) {
                remove(&live.path);
            }
        }
        all.sort_by(|one, other| one.path.cmp(&other.path));
        all
    }
}

fn lock_of(socket: &Path) -> PathBuf {
    disk::with_suffix(socket.as_os_str(), LOCK).into()
}

fn remove(socket: &Path) {
    let _ = (disk::remove(&lock_of(socket)), disk::remove(socket));
}

/// Calls `act` with a shorter path to the same socket, because a socket address has room for only about 100 bytes.
fn with_short_path<T>(path: &Path, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    if cfg!(target_os = "linux") {
        let folder = File::open(folder)?;
        return act(&Path::new(&format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&folder))).join(name));
    }
    // Changing the current folder is safe here. The menu is the only caller with other threads, and those use no relative
    // path.
    let before = std::env::current_dir()?;
    std::env::set_current_dir(folder)?;
    let done = act(name.as_ref());
    std::env::set_current_dir(before).and(done)
}

fn send(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&serde_json::to_vec(message)?)?;
    stream.shutdown(Shutdown::Write)
}

fn read<T: serde::de::DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    // This fails on macOS if the other end has closed already, but then the read does not block anyway.
    let _ = stream.set_read_timeout(Some(TIMEOUT));
    let mut bytes = Vec::new();
    stream.take(MAX_MESSAGE_BYTES).read_to_end(&mut bytes)?;
    Ok(serde_json::from_slice(&bytes)?)
}
