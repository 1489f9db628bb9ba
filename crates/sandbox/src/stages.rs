//! The stages of a box, as the launcher sees them: [`Launch`], [`Starting`], [`Started`] and [`Running`].

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use rustix::process::{Pid, Signal, WaitOptions};
use sys::{Channel, disk};

use crate::{
    Error, Event, InitRequest, OvermountClient, PtySpec, ResourceLimits, Sockets, ignore_disconnect, processes,
};

/// The reasons for init to receive some of the box's system calls. The filter is installed before there is a plan.
#[derive(Clone, Copy)]
pub struct Notifications {
    /// The box gets private copies of guarded files, whose mounts would make some calls fail.
    pub for_guards: bool,
    pub for_trace: bool,
}

/// What a launch needs besides the plan.
pub struct Launch<'a> {
    pub notifications: Notifications,
    pub pty: Option<&'a PtySpec>,
    /// The inotify descriptor, which is slow to close. Init closes it last, so that the launcher need not wait.
    pub slow_to_close: Option<BorrowedFd<'a>>,
    pub resource_limits: &'a ResourceLimits,
    /// Full isolation needs this. It comes from [`Self::start_init`] of a launch with the same other fields.
    pub early_init: Option<EarlyInit>,
}

/// An init that is making the namespaces, and will then wait for the plan.
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub struct EarlyInit {
    pub(crate) running: Running,
    pub(crate) socket_requests: Channel,
    pub(crate) overmounts: OvermountClient,
}

impl EarlyInit {
    pub fn kill(self) {
        self.running.kill();
    }
}

/// A box whose init has started, but has not touched the box's folders yet. Dropping this ends the box.
pub struct Starting {
    pub(crate) running: Running,
    pub(crate) has_pty: bool,
    pub(crate) sockets: TakeSockets,
    /// This is set if the box can have private copies of guarded files. Init then waits for [`policy::Mounter::begin`].
    pub overmounts: Option<OvermountClient>,
}

/// Receives the sockets that init sends after the pty's descriptor.
type TakeSockets = Box<dyn FnOnce(&Running) -> Result<Sockets, Error>>;

impl Starting {
    pub fn init_pid(&self) -> Pid {
        self.running.init
    }

    /// Lets init create mount points in the box's folders, and mount.
    pub fn allow_mounts(&self) -> Result<(), Error> {
        ignore_disconnect(self.running.channel.send(&InitRequest::Mount, None))
    }

    /// Lets the command start, and waits until the box is ready.
    pub fn finish(self) -> Result<Started, Error> {
        let Self { running, has_pty, sockets, .. } = self;
        let receive = || {
            ignore_disconnect(running.channel.send(&InitRequest::Start, None))?;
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

/// The launcher's handle to a box. The box ends when this is dropped, or when the launcher dies.
pub struct Running {
    pub(crate) init: Pid,
    /// The run's temporary folder. It is set on backends without namespaces, where the kernel does not clean up.
    pub(crate) run_folder: Option<PathBuf>,
    pub(crate) channel: Channel,
}

impl Running {
    /// Sends a request to init. A failure is ignored, because [`Self::next_event`] will report that init is gone.
    pub fn request(&self, request: InitRequest) {
        let _ = self.channel.send(&request, None);
    }

    pub fn next_event(&self) -> Result<Event, Error> {
        self.receive().map(|(event, _)| event)
    }

    /// Kills the box, and returns once all its processes are gone.
    pub fn kill(&self) {
        if let Some(folder) = &self.run_folder {
            self.request(InitRequest::End);
            let mut events = std::iter::repeat_with(|| self.next_event());
            if let Some(Err(_)) = events.find(|event| matches!(event, Ok(Event::Ended(_)) | Err(Error::Disconnected))) {
                processes::end_orphans(self.init);
                #[cfg(target_os = "macos")]
                crate::seatbelt::backend::end_orphans(folder);
                return disk::remove_tree(folder);
            }
        }
        let _ = rustix::process::kill_process(self.init, Signal::KILL);
        let _ = rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(self.init), WaitOptions::empty()));
    }

    pub(crate) fn take_descriptor(&self) -> Result<OwnedFd, Error> {
        self.receive()?.1.ok_or(Error::Disconnected)
    }

    fn receive(&self) -> Result<(Event, Option<OwnedFd>), Error> {
        match self.channel.receive() {
            Ok(Some((Event::Failed { status, message }, _))) => Err(Error::Reported { status, message }),
            Ok(Some((Event::Forbidden { userns_error, cause }, _))) => Err(Error::Forbidden { userns_error, cause }),
            Ok(Some(received)) => Ok(received),
            Ok(None) => Err(Error::Disconnected),
            // The stream may be in the middle of a message. Shutting it down makes init end the box.
            Err(_) => {
                let _ = rustix::net::shutdown(&self.channel, rustix::net::Shutdown::Both);
                Err(Error::Disconnected)
            }
        }
    }
}

impl AsFd for Running {
    /// The descriptor is readable when an event is waiting.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}
