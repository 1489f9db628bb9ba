//! Enforces a policy. Each backend makes a pure plan from it, and then starts an init process that carries the plan out,
//! runs the command and answers the supervisor.
//!
//! This crate is a part of the `ralph-box` program and not an API. Anything in it may change in any release.

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

#[cfg(target_os = "linux")]
mod full;
mod furnish;
mod init;
#[cfg(target_os = "linux")]
mod landlock;
mod limits;
#[cfg(target_os = "linux")]
mod linux;
mod messages;
mod overmounts;
mod processes;
mod pty;
pub mod seatbelt;
mod unmounted;
mod userns_error;

use std::ffi::OsStr;
use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use policy::{Isolation, Policy};
use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions};
use sys::Channel;
use sys::disk::{self, FileType};

pub use self::limits::{ResourceLimits, memory_beneath, prepare_limits};
pub use self::messages::{AccessKind, Event, ExitStatus, InitRequest, LimitExceeded, PathAccess};
pub use self::overmounts::Overmounts;
pub use self::pty::PtySpec;
pub use self::unmounted::remove_dead_folders;
pub use self::userns_error::UsernsError;

/// The devices that every box has.
pub const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Full,
    Landlock,
    Seatbelt,
}

#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {step}: {cause}; run `ralph-box doctor` to see what this machine gives")]
    Setup { step: &'static str, cause: io::Error },
    #[error("cannot set up {} in the box: {cause}; check that you can reach it and that user namespaces may mount", path.display())]
    Mount { path: PathBuf, cause: io::Error },
    #[error("cannot apply {layer}: {cause}; check that nothing around ralph-box forbids it")]
    Confine { layer: &'static str, cause: Box<dyn std::error::Error + Send + Sync> },
    #[error("cannot start in {}: {cause}; start in a folder that is your own", path.display())]
    Folder { path: PathBuf, cause: io::Error },
    #[error("namespaces are forbidden here ({cause}); {userns_error}")]
    Forbidden { userns_error: UsernsError, cause: String },
    #[error("the landlock backend can't keep the promise of {promise}: {cause}")]
    Promise { promise: &'static str, cause: &'static str },
    #[error("the landlock backend can't enforce {flag} {} inside a writable folder; leave it out, or use --isolation full", path.display())]
    Unenforceable { flag: &'static str, path: PathBuf },
    #[error("that isolation is not available on this system; leave out --isolation")]
    Unavailable,
    #[error("{0} needs {1}; leave it out")]
    Lacks(&'static str, &'static str),
    #[error(transparent)]
    Seatbelt(#[from] seatbelt::ProfileError),
    #[error("a folder as standard input or output would lead out of the box; redirect a file or a pipe")]
    FolderAsStream,
    #[error(
        "{0}: command not found in the box; check its name and `#!` line, grant it with --ro, or use -c for shell text"
    )]
    NotFound(String),
    #[error("cannot run {program}: {cause}; check that it is an executable file")]
    NotExecutable { program: String, cause: io::Error },
    #[error("the box's first process ended unexpectedly; run the command again")]
    Lost,
    /// One of the above, as init reported it.
    #[error("{message}")]
    Reported { status: u8, message: String },
}

impl Error {
    pub fn from_exec(program: &OsStr, cause: io::Error) -> Self {
        let program = program.to_string_lossy().into_owned();
        match cause.kind() {
            io::ErrorKind::NotFound => Self::NotFound(program),
            _ => Self::NotExecutable { program, cause },
        }
    }

    pub fn status(&self) -> u8 {
        match self {
            Self::NotExecutable { .. } => 126,
            Self::NotFound(_) => 127,
            Self::Reported { status, .. } => *status,
            _ => 125,
        }
    }
}

fn failed<E: Into<io::Error>>(step: &'static str) -> impl FnOnce(E) -> Error {
    move |cause| Error::Setup { step, cause: cause.into() }
}

fn channel_pair() -> Result<(Channel, Channel), Error> {
    Channel::pair().map_err(failed("talk to the box"))
}

/// For what a process of the box waits for. If it has ended, its own word or status is the better error.
fn unless_gone(sent: io::Result<()>) -> Result<(), Error> {
    let is_gone = |cause: &io::Error| matches!(cause.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET));
    sent.or_else(|cause| if is_gone(&cause) { Ok(()) } else { Err(failed("talk to the box")(cause)) })
}

/// `scratch` is where a backend without mounts may make the run's folders. Nothing is made yet.
pub fn plan(kind: Kind, policy: &Policy, scratch: &Path) -> Result<Box<dyn Plan>, Error> {
    let is_folder = |stream| rustix::fs::fstat(stream).is_ok_and(|stat| disk::type_of(&stat) == FileType::Directory);
    if [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()].into_iter().any(is_folder) {
        return Err(Error::FolderAsStream);
    }
    match kind {
        #[cfg(target_os = "linux")]
        Kind::Full => Ok(Box::new(full::plan(policy))),
        #[cfg(target_os = "linux")]
        Kind::Landlock => Ok(Box::new(landlock::plan(policy, scratch)?)),
        Kind::Seatbelt if cfg!(target_os = "macos") => Ok(Box::new(seatbelt::plan(policy, scratch)?)),
        _ => Err(Error::Unavailable),
    }
}

/// The backend that a run would come to, for an explanation. The caller must have started no thread.
pub fn choose(isolation: Isolation) -> Kind {
    match isolation {
        Isolation::Full => Kind::Full,
        #[cfg(target_os = "macos")]
        Isolation::Auto => Kind::Seatbelt,
        #[cfg(target_os = "linux")]
        Isolation::Auto if full::is_possible() => Kind::Full,
        _ => Kind::Landlock,
    }
}

pub trait Plan {
    fn summary(&self) -> &PlanSummary;
    /// The caller must have started no thread.
    fn launch(&self, policy: &Policy, launch: Launch<'_>) -> Result<Starting, Error>;
}

/// What the supervisor must know of a plan.
#[derive(Default)]
pub struct PlanSummary {
    /// The host's paths at which mount points and links will be made in the private folders.
    pub mount_points: Vec<PathBuf>,
    /// The host's files that mounts lie over. Init must be told when they are replaced.
    pub covered: Vec<PathBuf>,
    /// The read-only paths that the box can change all the same, for the supervisor to put back.
    pub undone: Vec<PathBuf>,
    /// The project secrets that the box can read all the same.
    pub exposed: Vec<PathBuf>,
    /// What else is not enforced.
    pub warnings: Vec<String>,
}

/// Why init has to see some of the box's system calls. The seccomp filter for that is made before there is a plan.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub struct Notifications {
    /// The box gets private copies of guarded files, whose mounts are in the way of some calls.
    pub for_guards: bool,
    pub for_trace: bool,
}

/// What a launch needs besides the plan.
pub struct Launch<'a> {
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    notifications: Notifications,
    pty: Option<&'a PtySpec>,
    /// A descriptor that is slow to close. Init closes it last, and nobody waits for init.
    slow_to_close: Option<BorrowedFd<'a>>,
    resource_limits: &'a ResourceLimits,
    /// An init that was started ahead of the plan.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    early: Option<(Running, Channel, Overmounts)>,
}

impl<'a> Launch<'a> {
    /// Starts on what needs no policy, for the caller to make one meanwhile. It must have started no thread.
    pub fn begin(
        kind: Kind,
        notifications: Notifications,
        pty: Option<&'a PtySpec>,
        slow_to_close: Option<BorrowedFd<'a>>,
        resource_limits: &'a ResourceLimits,
    ) -> Result<Self, Error> {
        let launch = Self { notifications, pty, slow_to_close, resource_limits, early: None };
        match kind {
            #[cfg(target_os = "linux")]
            Kind::Full => Ok(Self { early: Some(full::start_init(&launch)?), ..launch }),
            _ => Ok(launch),
        }
    }
}

/// With room for a burst of connections, which may come before the proxy has started.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    rustix::net::listen(&listener, i32::MAX)?;
    Ok(listener)
}

/// Each connection of a box takes descriptors outside it. Returns the limit as it was.
pub fn raise_open_files() -> Rlimit {
    let before = rustix::process::getrlimit(Resource::Nofile);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: before.maximum.or(Some(10240)), ..before });
    before
}

/// A box whose init is doing what needs none of the box's folders. It ends if this is dropped.
pub struct Starting {
    running: Running,
    has_pty: bool,
    sockets: TakeSockets,
    /// If the box can have private copies of guarded files. Init then waits for [`Overmounts::begin`].
    pub overmounts: Option<Overmounts>,
}

/// Takes the descriptors that init hands out after the pty's.
type TakeSockets = Box<dyn FnOnce(&Running) -> Result<Sockets, Error>>;

impl Starting {
    /// Lets init work on the box's folders.
    pub fn allow_mounts(&self) -> Result<(), Error> {
        unless_gone(self.running.channel.send(&InitRequest::Mount, None))
    }

    /// Lets the command start, and waits until the box is ready.
    pub fn finish(self) -> Result<Started, Error> {
        let Self { running, has_pty, sockets, .. } = self;
        let receive = || {
            unless_gone(running.channel.send(&InitRequest::Start, None))?;
            let handed = (has_pty.then(|| running.take_descriptor()).transpose()?, sockets(&running)?);
            running.receive().map(|_ready| handed)
        };
        let (pty, sockets) = receive().inspect_err(|_| running.kill())?;
        Ok(Started { running, pty, sockets })
    }
}

/// A box whose set-up is done.
pub struct Started {
    pub running: Running,
    pub pty: Option<OwnedFd>,
    pub sockets: Sockets,
}

/// Where the box's connections arrive.
pub struct Sockets {
    pub proxy: TcpListener,
    /// Where the host's programs can reach the proxy too: the `user:password` that the box has.
    pub credentials: Option<String>,
    /// The listed loopback addresses, which programs dial without a proxy.
    pub direct: Vec<TcpListener>,
    /// With a network of the box's own: its resolver, and the channel on which init answers a [`policy::SocketRequest`].
    pub inside: Option<(UdpSocket, Channel)>,
}

/// The supervisor's hold on a box. The box ends when it is dropped, or when the launcher dies.
pub struct Running {
    init: Pid,
    /// The run's own folder, on a backend where the kernel does not tidy up when init ends.
    unmounted: Option<PathBuf>,
    channel: Channel,
}

impl Running {
    /// A lost request needs no handling: [`Self::next_event`] reports that init is gone.
    pub fn request(&self, request: InitRequest) {
        let _ = self.channel.send(&request, None);
    }

    pub fn next_event(&self) -> Result<Event, Error> {
        self.receive().map(|(event, _)| event)
    }

    /// Returns once every process of the box is gone.
    pub fn kill(&self) {
        if let Some(folder) = &self.unmounted {
            self.request(InitRequest::End);
            let mut events = std::iter::repeat_with(|| self.next_event());
            if let Some(Err(_)) = events.find(|event| matches!(event, Ok(Event::Ended(_)) | Err(Error::Lost))) {
                processes::end_orphans(self.init);
                return disk::remove_tree(folder);
            }
        }
        let _ = rustix::process::kill_process(self.init, Signal::KILL);
        let _ = rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(self.init), WaitOptions::empty()));
    }

    fn take_descriptor(&self) -> Result<OwnedFd, Error> {
        self.receive()?.1.ok_or(Error::Lost)
    }

    fn receive(&self) -> Result<(Event, Option<OwnedFd>), Error> {
        match self.channel.receive() {
            Ok(Some((Event::Failed { status, message }, _))) => Err(Error::Reported { status, message }),
            Ok(Some((Event::Forbidden { userns_error, cause }, _))) => Err(Error::Forbidden { userns_error, cause }),
            Ok(Some(received)) => Ok(received),
            Ok(None) => Err(Error::Lost),
            // A message may be half read. Init takes the channel's end as ours.
            Err(_) => {
                let _ = rustix::net::shutdown(&self.channel, rustix::net::Shutdown::Both);
                Err(Error::Lost)
            }
        }
    }
}

impl AsFd for Running {
    /// Readable when an event waits.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}
