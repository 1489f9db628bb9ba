//! The process between the launcher and the command. It leads the terminal's session, so that job control works,
//! passes on signals, reaps orphans, and ends them all with the command.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use nix::sys::signal::{SigSet, Signal::SIGCHLD, Signal::SIGTTOU};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions};

use super::channel::Channel;
use super::{Ending, Error, Event, Request, failed};
use crate::sys::{self, Signals};

pub struct Command {
    pub arguments: Vec<OsString>,
    pub env: BTreeMap<OsString, OsString>,
    pub folder: PathBuf,
}

/// What differs between backends once the box is set up.
pub trait Isolation {
    /// Restricts the calling process, which is about to become the command.
    fn confine(&self) -> Result<(), Error>;
    /// Called in init once the command has been started.
    fn settle(&self) -> Result<(), Error>;
    /// Hides or guards again what the host has replaced.
    fn protect(&mut self) -> Result<(), Error>;
    /// Signals every process of the box but init.
    fn signal_all(&self, signal: Signal);
}

pub struct Init<'a> {
    pub channel: &'a Channel,
    pub doors: &'a Channel,
    pub terminal: Option<OwnedFd>,
    pub open_files: Rlimit,
}

/// Tells the supervisor why a process of the box gives up, and returns that process's exit status.
pub fn give_up(channel: &Channel, error: &Error) -> i32 {
    let message = error.to_string().chars().take(2000).collect();
    let _ = channel.send(&Event::Failed { status: error.status(), message }, None);
    error.status().into()
}

impl Init<'_> {
    pub fn run(mut self, command: &Command, isolation: &mut impl Isolation) -> Result<(), Error> {
        let children = Signals::catch([SIGCHLD]).map_err(failed("watch the box's processes"))?;
        let become_command = || match self.prepare(command).and_then(|()| isolation.confine()) {
            Ok(()) => give_up(self.channel, &exec(command)),
            Err(error) => give_up(self.channel, &error),
        };
        let pid = sys::fork(become_command).map_err(failed("start the command"))?;
        // The child does the same. Whichever comes first, a signal finds the group.
        let _ = rustix::process::setpgid(Some(pid), Some(pid));
        release_streams().map_err(failed("close init's streams"))?;
        isolation.settle()?;

        let Some(ending) = self.serve(pid, &children, isolation)? else { return Ok(()) };
        isolation.signal_all(Signal::KILL);
        while !matches!(rustix::process::wait(WaitOptions::empty()), Err(Errno::CHILD)) {}
        // With the pty's last holder gone, the supervisor reads to the end of the output.
        self.terminal = None;
        let _ = self.channel.send(&Event::Ended(ending), None);
        while let Ok(Some(_)) = self.channel.receive::<Request>() {}
        Ok(())
    }

    fn prepare(&self, command: &Command) -> Result<(), Error> {
        rustix::process::setpgid(None, None).map_err(failed("make a process group"))?;
        if let Some(terminal) = &self.terminal {
            let blocked = SigSet::from(SIGTTOU);
            blocked.thread_block().map_err(failed("take the terminal"))?;
            rustix::termios::tcsetpgrp(terminal, rustix::process::getpid()).map_err(failed("take the terminal"))?;
            blocked.thread_unblock().map_err(failed("take the terminal"))?;
        }
        rustix::process::setrlimit(Resource::Nofile, self.open_files).map_err(failed("restore the limit on files"))?;
        std::env::set_current_dir(&command.folder)
            .map_err(|cause| Error::Folder { path: command.folder.clone(), cause })
    }

    /// Returns how the command ended, or `None` if the supervisor went first.
    fn serve(&self, command: Pid, children: &Signals, isolation: &mut impl Isolation) -> Result<Option<Ending>, Error> {
        let mut doors_open = true;
        loop {
            let mut fds = [self.channel.as_fd(), children.as_fd(), self.doors.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            match poll(&mut fds[..2 + usize::from(doors_open)], None) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(cause) => return Err(failed("wait for the command")(cause)),
            }
            let [asked, signalled, knocked] = fds.map(|fd| !fd.revents().is_empty());
            if asked {
                let Ok(Some((request, _))) = self.channel.receive() else { return Ok(None) };
                self.answer(request, command, isolation)?;
            }
            if knocked {
                doors_open = self.open_door().is_some();
            }
            if signalled
                && children.next().is_some()
                && let Some(ending) = self.reap(command)
            {
                return Ok(Some(ending));
            }
        }
    }

    fn answer(&self, request: Request, command: Pid, isolation: &mut impl Isolation) -> Result<(), Error> {
        match request {
            Request::Signal { number, group } => {
                let Some(signal) = Signal::from_named_raw(number) else { return Ok(()) };
                let foreground = self.terminal.as_ref().and_then(|terminal| rustix::termios::tcgetpgrp(terminal).ok());
                let foreground = foreground.filter(|&group| group != rustix::process::getpid()).unwrap_or(command);
                if !group || rustix::process::kill_process_group(foreground, signal).is_err() {
                    let _ = rustix::process::kill_process(command, signal);
                }
            }
            Request::Pause => isolation.signal_all(Signal::STOP),
            Request::End => isolation.signal_all(Signal::KILL),
            Request::Resume => {
                isolation.protect()?;
                isolation.signal_all(Signal::CONT);
            }
            Request::Protect => isolation.protect()?,
        }
        Ok(())
    }

    fn open_door(&self) -> Option<()> {
        let (address, _) = self.doors.receive::<SocketAddr>().ok()??;
        match TcpListener::bind(address) {
            Ok(listener) => self.doors.send(&0, Some(listener.as_fd())).ok(),
            Err(cause) => self.doors.send(&cause.raw_os_error().unwrap_or(libc::EINVAL), None).ok(),
        }
    }

    fn reap(&self, command: Pid) -> Option<Ending> {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            if pid != command {
                continue;
            }
            if let Some(signal) = status.stopping_signal() {
                let _ = self.channel.send(&Event::Stopped(signal), None);
                continue;
            }
            let exited = status.exit_status().and_then(|code| u8::try_from(code).ok()).map(Ending::Exited);
            return exited.or(status.terminating_signal().map(Ending::Signalled));
        }
        None
    }
}

/// Returns only if it fails.
fn exec(command: &Command) -> Error {
    let (program, arguments) =
        command.arguments.split_first().map_or((OsString::new(), &[][..]), |(first, rest)| (first.clone(), rest));
    let cause = std::process::Command::new(&program).args(arguments).env_clear().envs(&command.env).exec();
    let program = program.to_string_lossy().into_owned();
    match cause.kind() {
        ErrorKind::NotFound => Error::NotFound(program),
        _ => Error::NotExecutable { program, cause },
    }
}

/// So that the other end of a pipe sees the command close it.
fn release_streams() -> Result<(), Errno> {
    let null = rustix::fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
    [rustix::stdio::dup2_stdin, rustix::stdio::dup2_stdout, rustix::stdio::dup2_stderr]
        .iter()
        .try_for_each(|redirect| redirect(&null))
}
