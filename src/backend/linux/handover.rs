//! The way by which the command gives init the listener of its seccomp filter.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::seccomp::{self, Rules};
use crate::backend::channel::Channel;
use crate::backend::{Error, failed};
use crate::sys::Listener;

pub struct Handover {
    to_init: Option<Channel>,
    from_command: Channel,
}

impl Handover {
    pub fn new() -> Result<Self, Error> {
        Channel::pair().map(|(to_init, from_command)| Self { to_init: Some(to_init), from_command })
    }

    /// In the command: hands init the `calls`, and returns once it is ready to answer them.
    pub fn give(&self, calls: Rules) -> Result<(), Error> {
        // seccompiler has no action for this, so another stands in for it.
        let mut program = seccomp::compile(calls, seccompiler::SeccompAction::Trace(0)).map_err(seccomp::failure)?;
        let stand_in = (libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_TRACE);
        for step in program.iter_mut().filter(|step| (u32::from(step.code), step.k) == stand_in) {
            step.k = libc::SECCOMP_RET_USER_NOTIF;
        }
        let listener = Listener::install(&program).map_err(seccomp::failure)?;
        let to_init = self.to_init.as_ref().ok_or(Error::Lost)?;
        to_init.send(&(), Some(listener.as_fd())).map_err(failed("reach init"))?;
        to_init.receive::<()>().ok().flatten().map(drop).ok_or(Error::Lost)
    }

    /// In init: starts a thread that runs `serve`. If that ends, every call that would have come to it fails.
    pub fn take(&mut self, serve: impl FnOnce(Arc<Listener>) + Send + 'static) -> Result<(), Error> {
        self.to_init = None;
        // With none, the command has failed and says why by itself.
        let Some(((), Some(listener))) = self.from_command.receive().map_err(failed("reach the command"))? else {
            return Ok(());
        };
        let serve = move || serve(Arc::new(Listener(listener)));
        std::thread::Builder::new().spawn(serve).map_err(failed("answer the box's calls"))?;
        self.from_command.send(&(), None).map_err(failed("reach the command"))
    }
}
