//! The process between the launcher and the command. It leads the terminal's session, so that job control works,
//! passes on signals, reaps orphans, and ends them all with the command.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::Signal::SIGCHLD;
use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions};
use serde::{Deserialize, Serialize};
use sys::{Channel, Signals};

use super::pty::Pty;
use super::sockets::open_door;
use super::{Error, Event, ExitStatus, InitRequest, Launch, failed, raise_open_files};

/// How often init looks for ended processes unasked, should word of one have been lost.
const REAP_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Serialize, Deserialize)]
pub struct Command {
    pub arguments: Vec<OsString>,
    pub env: BTreeMap<OsString, OsString>,
    pub folder: OsString,
}

/// What differs between backends once the command has been started.
pub trait Isolation {
    /// Called first.
    fn settle(&mut self) -> Result<(), Error>;
    /// Hides or guards again what the host has replaced.
    fn protect(&mut self) -> Result<(), Error> {
        Ok(())
    }
    /// Descriptors for which [`Self::wake`] is to be called once one can be read.
    fn sleeping_on(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }
    fn wake(&mut self) -> Result<(), Error> {
        Ok(())
    }
    /// The memory that the box's temp folders take.
    fn scratch_bytes(&self) -> u64 {
        0
    }
    /// Signals every process of the box but init.
    fn signal_all(&self, signal: Signal);
}

pub struct Init<'a> {
    channel: &'a Channel,
    launch: &'a Launch<'a>,
    /// Where the proxy asks for listeners, if the box has a network of its own.
    doors: Option<&'a Channel>,
    terminal: Option<Pty>,
    /// The limit before init raised its own.
    open_files: Rlimit,
}

/// The process that becomes the command.
pub struct Child {
    pub pid: Pid,
    /// Word of it and of the orphans.
    signals: Signals,
}

/// Tells the supervisor why a process of the box gives up, and returns that process's exit status.
fn give_up(channel: &Channel, error: Error) -> i32 {
    let status = error.status();
    let event = match error {
        Error::Forbidden { userns_error, cause } => Event::Forbidden { userns_error, cause },
        error => Event::Failed { status, message: error.to_string().chars().take(1000).collect() },
    };
    let _ = channel.send(&event, None);
    status.into()
}

impl<'a> Init<'a> {
    /// The whole life of a new process. `body` sets the box up, calls [`Self::attend`] and returns its result.
    /// A box with namespaces has `more` channels: for the proxy's listeners, and for overmounts.
    pub fn main(
        channel: &'a Channel,
        more: Option<[&'a Channel; 2]>,
        launch: &'a Launch<'a>,
        body: impl FnOnce(Self) -> Result<Option<ExitStatus>, Error>,
    ) -> i32 {
        let begin = || {
            Signals::release().map_err(failed("reset signals"))?;
            let channels = more.into_iter().flatten().chain([channel]).map(AsFd::as_fd);
            let kept: Vec<_> = channels.chain(launch.slow_to_close).chain(launch.resource_limits.fd()).collect();
            sys::close_all_but(&kept).map_err(failed("close inherited descriptors"))?;
            rustix::process::setsid().map_err(failed("start a session"))
        };
        let doors = more.map(|[doors, _]| doors);
        // With `body` goes the pty's last holder, so the supervisor can read to the end of the output.
        match begin()
            .and_then(|_| body(Self { channel, launch, doors, terminal: None, open_files: raise_open_files() }))
        {
            Ok(ending) => {
                let is_told = ending.is_some_and(|ending| channel.send(&Event::Ended(ending), None).is_ok());
                while is_told
                    && launch.slow_to_close.is_some()
                    && matches!(channel.receive::<InitRequest>(), Ok(Some(_)))
                {}
                0
            }
            Err(error) => give_up(channel, error),
        }
    }

    /// Returns the pty's path, if the box has one. It is one of `ptys`, or else of the system's.
    pub fn open_terminal(&mut self, ptys: Option<&OwnedFd>) -> Result<Option<PathBuf>, Error> {
        let opened = self.launch.pty.map(|spec| spec.open(ptys, self.channel));
        self.terminal = opened.transpose().map_err(failed("open a terminal"))?;
        Ok(self.terminal.as_ref().map(|pty| pty.path.clone()))
    }

    /// Waits for the supervisor's next word, which must be `request`.
    pub fn wait_for(&self, request: InitRequest) -> Result<(), Error> {
        self.channel.receive().ok().flatten().filter(|(heard, _)| request == *heard).map(drop).ok_or(Error::Lost)
    }

    /// Tells the supervisor that the box is set up. The command must not start before this has succeeded.
    pub fn announce(&self) -> Result<(), Error> {
        self.wait_for(InitRequest::Start)?;
        self.channel.send(&Event::Ready, None).map_err(failed("reach the launcher"))
    }

    /// Forks the command's process. That calls `begin` to learn what it is to run, enters the command's folder, calls
    /// the function that `begin` has returned to confine itself, and executes the command.
    pub fn start<Confine: FnOnce() -> Result<(), Error>>(
        &self,
        begin: impl FnOnce() -> Result<(Command, Confine), Error>,
    ) -> Result<Child, Error> {
        // Only the supervisor's word, or its end, may end init: nobody else would end the box.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK).map_err(failed("block signals"))?;
        let signals = Signals::catch([SIGCHLD]).map_err(failed("watch the box's processes"))?;
        let become_command = || {
            let get_ready = || {
                let (command, confine) = begin()?;
                self.prepare(&command)?;
                confine()?;
                self.launch.resource_limits.apply()?;
                mask.thread_set_mask().map(|()| command).map_err(failed("unblock signals"))
            };
            give_up(self.channel, get_ready().map_or_else(|error| error, |command| exec(&command)))
        };
        let pid = sys::fork(become_command).map_err(failed("start the command"))?;
        // The child does the same. Whichever comes first, a signal finds the group.
        let _ = rustix::process::setpgid(Some(pid), Some(pid));
        Ok(Child { pid, signals })
    }

    /// Returns once no process of the box is left: with the command's ending, or `None` if the supervisor went first.
    pub fn attend(self, child: Child, isolation: &mut impl Isolation) -> Result<Option<ExitStatus>, Error> {
        let settled = release_streams().map_err(failed("close init's streams")).and_then(|()| isolation.settle());
        let ending = settled.and_then(|()| self.serve(child.pid, &child.signals, isolation));
        // On macOS, orphans do not come to init, so having no child proves nothing.
        if cfg!(target_os = "macos") {
            isolation.signal_all(Signal::KILL);
        }
        while has_children() {
            isolation.signal_all(Signal::KILL);
            std::thread::sleep(Duration::from_micros(100));
        }
        ending
    }

    fn prepare(&self, command: &Command) -> Result<(), Error> {
        rustix::process::setpgid(None, None).map_err(failed("make a process group"))?;
        if let Some(terminal) = &self.terminal {
            rustix::termios::tcsetpgrp(&terminal.inner, rustix::process::getpid())
                .map_err(failed("take the terminal"))?;
        }
        rustix::process::setrlimit(Resource::Nofile, self.open_files).map_err(failed("restore the limit on files"))?;
        std::env::set_current_dir(&command.folder)
            .map_err(|cause| Error::Folder { path: command.folder.clone().into(), cause })
    }

    /// Returns how the command ended, or `None` if the supervisor went first.
    fn serve(
        &self,
        command: Pid,
        children: &Signals,
        isolation: &mut impl Isolation,
    ) -> Result<Option<ExitStatus>, Error> {
        let (mut doors, mut poller) = (self.doors, self.launch.resource_limits.poller());
        loop {
            if let Some(excess) = poller.as_mut().and_then(|poller| poller.check(|| isolation.scratch_bytes())) {
                isolation.signal_all(Signal::KILL);
                let _ = self.channel.send(&Event::Exceeded(excess), None);
                poller = None;
            }
            let timeout = Timespec::try_from(poller.as_ref().map_or(REAP_TIME, |poller| poller.due_in())).ok();
            let own = [self.channel.as_fd(), children.as_fd(), doors.unwrap_or(self.channel).as_fd()];
            let watched = own.into_iter().chain(isolation.sleeping_on());
            let mut fds: Vec<_> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            match poll(&mut fds, timeout.as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(cause) => return Err(failed("wait for the command")(cause)),
            }
            let [asked, signalled, knocked] = [0, 1, 2].map(|which| !fds[which].revents().is_empty());
            let knocked = knocked && doors.is_some();
            // A listener also hangs up when the command has ended, and then there is nothing to wake for.
            if fds[3..].iter().any(|fd| fd.revents().contains(PollFlags::IN)) {
                isolation.wake()?;
            }
            if asked {
                let Ok(Some((request, _))) = self.channel.receive() else { return Ok(None) };
                self.answer(request, command, isolation)?;
            }
            if knocked {
                doors = doors.filter(|doors| open_door(doors).is_some());
            }
            let is_due = if signalled { children.next().is_some() } else { !asked && !knocked };
            if let Some(ending) = is_due.then(|| self.reap(command)).flatten() {
                return Ok(Some(ending));
            }
        }
    }

    fn answer(&self, request: InitRequest, command: Pid, isolation: &mut impl Isolation) -> Result<(), Error> {
        match request {
            InitRequest::Signal { number, group } => {
                let Some(signal) = Signal::from_named_raw(number) else { return Ok(()) };
                let foreground =
                    self.terminal.as_ref().and_then(|terminal| rustix::termios::tcgetpgrp(&terminal.inner).ok());
                let foreground = foreground.filter(|&group| group != rustix::process::getpid()).unwrap_or(command);
                if !group || rustix::process::kill_process_group(foreground, signal).is_err() {
                    let _ = rustix::process::kill_process(command, signal);
                }
            }
            InitRequest::Mount | InitRequest::Start => {}
            InitRequest::Pause => isolation.signal_all(Signal::STOP),
            InitRequest::End => isolation.signal_all(Signal::KILL),
            InitRequest::Resume => {
                isolation.protect()?;
                isolation.signal_all(Signal::CONT);
            }
            InitRequest::Protect => isolation.protect()?,
        }
        Ok(())
    }

    fn reap(&self, command: Pid) -> Option<ExitStatus> {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            if pid != command {
                continue;
            }
            if let Some(signal) = status.stopping_signal() {
                self.channel.send_or_drop(&Event::Stopped(signal));
                continue;
            }
            let exited = status.exit_status().and_then(|code| u8::try_from(code).ok()).map(ExitStatus::Exited);
            return exited.or(status.terminating_signal().map(ExitStatus::Signalled));
        }
        None
    }
}

/// Reaps those that have ended.
fn has_children() -> bool {
    loop {
        match rustix::process::wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            outcome => return !matches!(outcome, Err(Errno::CHILD)),
        }
    }
}

/// Returns only if it fails.
fn exec(command: &Command) -> Error {
    let (program, arguments) =
        command.arguments.split_first().map_or((OsString::new(), &[][..]), |(first, rest)| (first.clone(), rest));
    let cause = std::process::Command::new(&program).args(arguments).env_clear().envs(&command.env).exec();
    Error::from_exec(&program, cause)
}

/// So that the other end of a pipe sees the command close it.
fn release_streams() -> Result<(), Errno> {
    let null = rustix::fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
    [rustix::stdio::dup2_stdin, rustix::stdio::dup2_stdout, rustix::stdio::dup2_stderr]
        .iter()
        .try_for_each(|redirect| redirect(&null))
}
