//! Init, the process between the launcher and the command. It leads the terminal's session so that job control works.
//! It also forwards signals, reaps orphans, and kills the remaining processes when the command exits.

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
use super::sockets::answer_socket_request;
use super::{Error, Event, ExitStatus, InitRequest, Launch, failed, raise_open_files};

/// How often init reaps without a SIGCHLD, in case a notification was lost.
const REAP_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Serialize, Deserialize)]
pub struct Command {
    pub arguments: Vec<OsString>,
    pub env: BTreeMap<OsString, OsString>,
    pub folder: OsString,
}

/// The parts of init's work that depend on the backend, once the command's process has been forked.
pub trait InitHooks {
    /// Runs once, before init enters its event loop.
    fn after_fork(&mut self) -> Result<(), Error> {
        Ok(())
    }
    /// Mounts again over the hidden and guarded files that the host has replaced.
    fn restore_mounts(&mut self) -> Result<(), Error> {
        Ok(())
    }
    /// Returns more descriptors to poll. [`Self::on_readable`] is called when one of them is readable.
    fn poll_fds(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }
    fn on_readable(&mut self) -> Result<(), Error> {
        Ok(())
    }
    /// Returns the memory that the box's temp folders use, in bytes.
    fn temp_bytes(&self) -> u64 {
        0
    }
    /// Returns every process of the box except init.
    fn pids(&self) -> Vec<i32> {
        crate::processes::in_box().iter().map(|process| process.pid).collect()
    }
    /// Signals every process of the box except init.
    fn signal_all(&self, signal: Signal);
}

pub struct Init<'a> {
    channel: &'a Channel,
    launch: &'a Launch<'a>,
    /// The channel on which the proxy asks for sockets, if the box has a network namespace.
    socket_requests: Option<&'a Channel>,
    terminal: Option<Pty>,
    /// The limit on open files before init raised it. The command gets this one.
    open_files: Rlimit,
}

/// The process that becomes the command.
pub struct Child {
    pub pid: Pid,
    /// SIGCHLD notifications, for this process and for adopted orphans.
    signals: Signals,
}

/// Sends the launcher the error that ends this process, and returns the exit status for it.
fn report_failure(channel: &Channel, error: Error) -> i32 {
    let status = error.status();
    let event = match error {
        Error::Forbidden { userns_error, cause } => Event::Forbidden { userns_error, cause },
        error => Event::Failed { status, message: error.to_string().chars().take(1000).collect() },
    };
    let _ = channel.send(&event, None);
    status.into()
}

impl<'a> Init<'a> {
    /// Init's main function. `body` sets up the box and returns the result of [`Self::run_until_exit`]. A box with
    /// namespaces has two `extra_channels`, one for the proxy's socket requests and one for overmounts.
    pub fn main(
        channel: &'a Channel,
        extra_channels: Option<[&'a Channel; 2]>,
        launch: &'a Launch<'a>,
        body: impl FnOnce(Self) -> Result<Option<ExitStatus>, Error>,
    ) -> i32 {
        let begin = || {
            Signals::release().map_err(failed("reset signals"))?;
            let channels = extra_channels.into_iter().flatten().chain([channel]).map(AsFd::as_fd);
            let kept: Vec<_> = channels.chain(launch.slow_to_close).chain(launch.resource_limits.fd()).collect();
            sys::close_all_but(&kept).map_err(failed("close inherited descriptors"))?;
            rustix::process::setsid().map_err(failed("start a session"))
        };
        let socket_requests = extra_channels.map(|[socket_requests, _]| socket_requests);
        // When `body` returns, the box's end of the pty closes, and the launcher sees the end of the output.
        match begin().and_then(|_| {
            body(Self { channel, launch, socket_requests, terminal: None, open_files: raise_open_files() })
        }) {
            Ok(exit_status) => {
                let is_reported =
                    exit_status.is_some_and(|exit_status| channel.send(&Event::Ended(exit_status), None).is_ok());
                // Waits for the launcher to hang up, so that init is the last to close `slow_to_close`.
                while is_reported
                    && launch.slow_to_close.is_some()
                    && matches!(channel.receive::<InitRequest>(), Ok(Some(_)))
                {}
                0
            }
            Err(error) => report_failure(channel, error),
        }
    }

    /// Opens the box's pty, if it is to have one, and returns its path. Without `ptys`, it uses the system's devpts.
    pub fn open_terminal(&mut self, ptys: Option<&OwnedFd>) -> Result<Option<PathBuf>, Error> {
        let opened = self.launch.pty.map(|spec| spec.open(ptys, self.channel));
        self.terminal = opened.transpose().map_err(failed("open a terminal"))?;
        Ok(self.terminal.as_ref().map(|pty| pty.path.clone()))
    }

    /// Waits for the launcher's next message, which must be `request`.
    pub fn wait_for(&self, request: InitRequest) -> Result<(), Error> {
        let received = self.channel.receive().ok().flatten();
        received.filter(|(received, _)| request == *received).map(drop).ok_or(Error::Disconnected)
    }

    /// Waits for the launcher's permission to start, and confirms it. The command must not run before this succeeds.
    pub fn report_ready(&self) -> Result<(), Error> {
        self.wait_for(InitRequest::Start)?;
        self.channel.send(&Event::Ready, None).map_err(failed("reach the launcher"))
    }

    /// Forks the command's process. The child calls `begin`, which returns the command and a function that confines the
    /// process. It then enters the working directory, calls that function, and executes the command.
    pub fn start<Confine: FnOnce() -> Result<(), Error>>(
        &self,
        begin: impl FnOnce() -> Result<(Command, Confine), Error>,
    ) -> Result<Child, Error> {
        // Init blocks signals, because it must outlive the box in order to end it. Only the launcher may stop init.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK).map_err(failed("block signals"))?;
        let signals = Signals::catch([SIGCHLD]).map_err(failed("watch the box's processes"))?;
        let become_command = || {
            let prepare_exec = || {
                let (command, confine) = begin()?;
                self.prepare(&command)?;
                confine()?;
                self.launch.resource_limits.apply()?;
                mask.thread_set_mask().map(|()| command).map_err(failed("unblock signals"))
            };
            report_failure(self.channel, prepare_exec().map_or_else(|error| error, |command| exec(&command)))
        };
        let pid = sys::fork(become_command).map_err(failed("start the command"))?;
        // The child makes the same call, so the group exists whichever process runs first.
        let _ = rustix::process::setpgid(Some(pid), Some(pid));
        Ok(Child { pid, signals })
    }

    /// Serves the box until the command exits or the launcher is gone, and then kills every process that is left.
    /// Returns the command's exit status, or `None` if the launcher was gone first.
    pub fn run_until_exit(self, child: Child, hooks: &mut impl InitHooks) -> Result<Option<ExitStatus>, Error> {
        let prepared = release_streams().map_err(failed("close init's streams")).and_then(|()| hooks.after_fork());
        let exit_status = prepared.and_then(|()| self.serve(child.pid, &child.signals, hooks));
        // On macOS init does not adopt orphans, so processes may remain even if it has no children.
        if cfg!(target_os = "macos") {
            hooks.signal_all(Signal::KILL);
        }
        while has_children() {
            hooks.signal_all(Signal::KILL);
            std::thread::sleep(Duration::from_micros(100));
        }
        exit_status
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

    /// Init's event loop. Returns the command's exit status, or `None` if the launcher is gone.
    fn serve(&self, command: Pid, children: &Signals, hooks: &mut impl InitHooks) -> Result<Option<ExitStatus>, Error> {
        let (mut socket_requests, mut poller) = (self.socket_requests, self.launch.resource_limits.poller());
        let mut is_exiting = false;
        loop {
            if let Some(exceeded_limit) = poller.as_mut().and_then(|poller| poller.check(hooks)) {
                hooks.signal_all(Signal::KILL);
                let _ = self.channel.send(&Event::Exceeded(exceeded_limit), None);
                poller = None;
            }
            let timeout = Timespec::try_from(poller.as_ref().map_or(REAP_INTERVAL, |poller| poller.due_in())).ok();
            let own = [self.channel.as_fd(), children.as_fd(), socket_requests.unwrap_or(self.channel).as_fd()];
            let watched = own.into_iter().chain(if is_exiting { Vec::new() } else { hooks.poll_fds() });
            let mut fds: Vec<_> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            match poll(&mut fds, timeout.as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(cause) => return Err(failed("wait for the command")(cause)),
            }
            let [has_request, has_sigchld, has_socket_request] =
                [0, 1, 2].map(|which| !fds[which].revents().is_empty());
            let has_socket_request = has_socket_request && socket_requests.is_some();
            // A seccomp listener hangs up once the command begins to exit. Polling it again would return at once, and
            // init would spin on the CPU that the command needs to finish exiting.
            is_exiting |= fds[3..].iter().any(|fd| fd.revents() == PollFlags::HUP);
            if fds[3..].iter().any(|fd| fd.revents().contains(PollFlags::IN)) {
                hooks.on_readable()?;
            }
            if has_request {
                let Ok(Some((request, _))) = self.channel.receive() else { return Ok(None) };
                self.answer(request, command, hooks)?;
            }
            if has_socket_request {
                socket_requests = socket_requests.filter(|proxy| answer_socket_request(proxy).is_some());
            }
            let should_reap = if has_sigchld { children.next().is_some() } else { !has_request && !has_socket_request };
            if let Some(exit_status) = should_reap.then(|| self.reap(command)).flatten() {
                return Ok(Some(exit_status));
            }
        }
    }

    fn answer(&self, request: InitRequest, command: Pid, hooks: &mut impl InitHooks) -> Result<(), Error> {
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
            InitRequest::Pause => hooks.signal_all(Signal::STOP),
            InitRequest::End => hooks.signal_all(Signal::KILL),
            InitRequest::Resume => {
                hooks.restore_mounts()?;
                hooks.signal_all(Signal::CONT);
            }
            InitRequest::RestoreMounts => hooks.restore_mounts()?,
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

/// Reaps the children that have exited, and returns whether any are left.
fn has_children() -> bool {
    loop {
        match rustix::process::wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            outcome => return !matches!(outcome, Err(Errno::CHILD)),
        }
    }
}

/// Executes the command, and returns only if that fails.
fn exec(command: &Command) -> Error {
    let (program, arguments) =
        command.arguments.split_first().map_or((OsString::new(), &[][..]), |(first, rest)| (first.clone(), rest));
    let cause = std::process::Command::new(&program).args(arguments).env_clear().envs(&command.env).exec();
    Error::from_exec(&program, cause)
}

/// Redirects init's standard streams to /dev/null, so that a pipe's other end notices when the command closes it.
fn release_streams() -> Result<(), Errno> {
    let null = rustix::fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
    [rustix::stdio::dup2_stdin, rustix::stdio::dup2_stdout, rustix::stdio::dup2_stderr]
        .iter()
        .try_for_each(|redirect| redirect(&null))
}
