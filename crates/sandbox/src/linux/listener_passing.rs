//! The way by which the command gives init the listener of its seccomp filter.

use std::os::fd::AsFd;
use std::sync::Arc;

use sys::{Channel, Listener};

use super::seccomp::{self, Rules};
use crate::{Error, failed, unless_gone};

pub struct ListenerPassing {
    to_init: Option<Channel>,
    from_command: Channel,
}

impl ListenerPassing {
    pub fn new() -> Result<Self, Error> {
        crate::channel_pair().map(|(to_init, from_command)| Self { to_init: Some(to_init), from_command })
    }

    /// In the command: hands init the `calls`. Each then waits until init answers it.
    pub fn give(&self, calls: Rules) -> Result<(), Error> {
        // seccompiler has no action for this, so another stands in for it.
        let mut program = seccomp::compile(calls, seccompiler::SeccompAction::Trace(0)).map_err(seccomp::failure)?;
        let stand_in = (libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_TRACE);
        for step in program.iter_mut().filter(|step| (u32::from(step.code), step.k) == stand_in) {
            step.k = libc::SECCOMP_RET_USER_NOTIF;
        }
        self.install(&program)
    }

    /// The same for a whole filter.
    pub fn install(&self, program: &[seccompiler::sock_filter]) -> Result<(), Error> {
        let listener = Listener::install(program).map_err(seccomp::failure)?;
        self.to_init.as_ref().ok_or(Error::Lost)?.send(&(), Some(listener.as_fd())).map_err(failed("reach init"))
    }

    /// In the command: returns once init is ready to answer.
    pub fn await_init(&self) -> Result<(), Error> {
        self.to_init.as_ref().and_then(|init| init.receive::<()>().ok().flatten()).map(drop).ok_or(Error::Lost)
    }

    /// In init. `None` if the command has failed, or has no listener to give.
    pub fn take(&mut self) -> Result<Option<Arc<Listener>>, Error> {
        self.to_init = None;
        let given = self.from_command.receive::<()>().map_err(failed("reach the command"))?;
        Ok(given.and_then(|((), fd)| fd).map(|fd| Arc::new(Listener(fd))))
    }

    /// In init: starts a thread that runs `serve`. If that ends, every call that would have come to it fails.
    pub fn serve(&self, serve: impl FnOnce() + Send + 'static) -> Result<(), Error> {
        std::thread::Builder::new().spawn(serve).map_err(failed("answer the box's calls"))?;
        unless_gone(self.from_command.send(&(), None))
    }
}
