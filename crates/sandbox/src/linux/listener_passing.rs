//! Passes the listener of the command's seccomp filter from the command's process to init.

use std::os::fd::AsFd;
use std::sync::Arc;

use sys::{Channel, Listener};

use super::seccomp::{self, Rules};
use crate::{Error, failed, ignore_disconnect};

pub struct ListenerPassing {
    to_init: Option<Channel>,
    from_command: Channel,
}

impl ListenerPassing {
    pub fn new() -> Result<Self, Error> {
        crate::channel_pair().map(|(to_init, from_command)| Self { to_init: Some(to_init), from_command })
    }

    /// In the command's process, installs a filter that suspends `calls` until init answers, and sends the listener.
    pub fn install_for(&self, calls: Rules) -> Result<(), Error> {
        // seccompiler has no action for user notification, so we compile with `Trace` and then replace that.
        let mut program = seccomp::compile(calls, seccompiler::SeccompAction::Trace(0)).map_err(seccomp::failure)?;
        let stand_in = (libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_TRACE);
        for step in program.iter_mut().filter(|step| (u32::from(step.code), step.k) == stand_in) {
            step.k = libc::SECCOMP_RET_USER_NOTIF;
        }
        self.install(&program)
    }

    /// Like [`Self::install_for`], but takes a filter that is already compiled.
    pub fn install(&self, program: &[seccompiler::sock_filter]) -> Result<(), Error> {
        let listener = Listener::install(program).map_err(|cause| match cause.raw_os_error() {
            Some(libc::EBUSY) => Error::ListenerTaken,
            _ => seccomp::failure(cause),
        })?;
        self.to_init
            .as_ref()
            .ok_or(Error::Disconnected)?
            .send(&(), Some(listener.as_fd()))
            .map_err(failed("reach init"))
    }

    /// In the command's process, waits until init is ready to answer calls.
    pub fn await_init(&self) -> Result<(), Error> {
        self.to_init.as_ref().and_then(|init| init.receive::<()>().ok().flatten()).map(drop).ok_or(Error::Disconnected)
    }

    /// In init, receives the listener. Returns `None` if the command's process has failed or has no listener.
    pub fn take(&mut self) -> Result<Option<Arc<Listener>>, Error> {
        self.to_init = None;
        let given = self.from_command.receive::<()>().map_err(failed("reach the command"))?;
        Ok(given.and_then(|((), fd)| fd).map(|fd| Arc::new(Listener(fd))))
    }

    /// In init, starts a thread that runs `serve`. If that thread ends, every call that it would have answered fails.
    pub fn serve(&self, serve: impl FnOnce() + Send + 'static) -> Result<(), Error> {
        std::thread::Builder::new().spawn(serve).map_err(failed("answer the box's calls"))?;
        ignore_disconnect(self.from_command.send(&(), None))
    }
}
