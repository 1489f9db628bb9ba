//! The stages of a box, as the launcher sees them: [`Launch`], [`Starting`], [`Started`] and [`Running`].

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use rustix::process::{Pid, Signal, WaitOptions};
use sys::{Channel, disk};

use crate::{Error, Event, InitRequest, Overmounts, PtySpec, ResourceLimits, Sockets, processes, unless_gone};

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
    pub(crate) notifications: Notifications,
    pub(crate) pty: Option<&'a PtySpec>,
    /// A descriptor that is slow to close. Init closes it last, and nobody waits for init.
    pub(crate) slow_to_close: Option<BorrowedFd<'a>>,
    pub(crate) resource_limits: &'a ResourceLimits,
    /// An init that was started ahead of the plan.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    pub(crate) early: Option<(Running, Channel, Overmounts)>,
}

/// A box whose init is doing what needs none of the box's folders. It ends if this is dropped.
pub struct Starting {
    pub(crate) running: Running,
    pub(crate) has_pty: bool,
    pub(crate) sockets: TakeSockets,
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

/// The supervisor's hold on a box. The box ends when it is dropped, or when the launcher dies.
pub struct Running {
    pub(crate) init: Pid,
    /// The run's own folder, on a backend where the kernel does not tidy up when init ends.
    pub(crate) unmounted: Option<PathBuf>,
    pub(crate) channel: Channel,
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

    pub(crate) fn take_descriptor(&self) -> Result<OwnedFd, Error> {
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
