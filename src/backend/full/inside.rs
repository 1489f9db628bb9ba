//! What init and the command's process do in the new namespaces.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Pid, Signal, Uid};
use rustix::thread::CapabilitySet;

use super::intercept::{self, Interceptor};
use super::orders::{Mount, Orders, Source};
use super::view::{self, View};
use super::{network, plan, processors};
use crate::backend::channel::Channel;
use crate::backend::init::{Init, Isolation};
use crate::backend::linux::handover::Handover;
use crate::backend::linux::trace::{self, Tracer};
use crate::backend::linux::{privileges, ruleset, seccomp};
use crate::backend::obstacle::{Stage, forbidden};
use crate::backend::{Ending, Error, Event, Request, failed, unless_gone};
use crate::sys::{self, Listener};

/// The user's, as they are outside.
#[derive(Clone, Copy)]
pub struct Ids(Uid, Gid);

impl Ids {
    pub fn own() -> Self {
        Self(rustix::process::geteuid(), rustix::process::getegid())
    }

    fn map(self) -> Result<(), Error> {
        let map = || -> io::Result<()> {
            std::fs::write("/proc/self/setgroups", "deny")?;
            std::fs::write("/proc/self/uid_map", format!("{0} {0} 1", self.0.as_raw()))?;
            std::fs::write("/proc/self/gid_map", format!("{0} {0} 1", self.1.as_raw()))
        };
        map().map_err(forbidden(Stage::Use, "map the user"))
    }
}

/// The steps of [`run`] that a machine may forbid.
pub fn rehearse(ids: Ids) -> Result<(), Error> {
    let base = plan::base();
    ids.map()?;
    network::create()?;
    View::build(&base, view::ptys()?)?.complete(&base, &base, &[])?.enter()
}

pub fn run(mut init: Init<'_>, ids: Ids, channel: &Channel, overmounts: &Channel) -> Result<Option<Ending>, Error> {
    // If the launcher has died already, its closed channel stops us before the command starts.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
        .map_err(failed("tie the box to the launcher"))?;
    ids.map()?;
    sys::erase_arguments().map_err(failed("hide the launcher's arguments"))?;
    // After the maps: it hands our own /proc files to root.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).map_err(failed("protect init"))?;
    network::create()?;
    let (ptys, base) = (view::ptys()?, plan::base());
    init.open_terminal(Some(&ptys))?;
    network::open_proxy(channel)?;
    let view = View::build(&base, ptys)?;

    let orders: Orders = channel.receive_packed().map_err(failed("hear from the launcher"))?;
    orders.direct.iter().try_for_each(|&address| network::open(address, channel))?;
    let copy = |channel: &Channel| channel.try_clone().map_err(failed("talk to the launcher"));
    let tracer = orders.is_traced.then(|| copy(channel)).transpose()?.map(Tracer::new);
    let new_interceptor = || Ok::<_, Error>(Interceptor::new(copy(overmounts)?, copy(channel)?));
    let mut interceptor = orders.has_overmounts.then(new_interceptor).transpose()?;
    let ((to_command, to_init), handover) = (Channel::pair()?, Handover::new()?);
    // The tracer's filter has all the interceptor's calls, and a process can have only one listener.
    let intercepting = (orders.has_overmounts && !orders.is_traced).then_some(&handover);
    let no_listener = std::cell::Cell::new(None);
    let begin = || await_view(&{ to_init }, intercepting).map(|failure| no_listener.set(failure));
    let child = init.start(&orders.command, begin, || confine(&orders, &handover, no_listener.take(), channel))?;

    init.wait_for(Request::Furnish)?;
    // Not earlier, or it would hold up the launcher, for which we were waiting.
    processors::send_away(child.pid)?;
    let mut view = view.complete(&base, &orders.mounts, &orders.pins)?;
    interceptor.iter_mut().try_for_each(|interceptor| interceptor.begin(&mut view))?;
    view.enter()?;
    init.announce()?;
    unless_gone(to_command.send(&view::root_id()?, None))?;
    drop(to_command);
    let view = Arc::new(Mutex::new(view));
    let mut full = Full { mounts: &orders.mounts, view, handover, listener: None, tracer, interceptor };
    let ending = init.attend(child, &mut full);
    // Init lingers, and the launcher's guards must not wait for it to mount anything.
    if rustix::net::shutdown(overmounts, rustix::net::Shutdown::Both).is_err() {
        full.wake()?;
    }
    ending
}

/// In the command's process, which confines itself as far as it can while init mounts. Returns why it could not hand
/// init its calls: the mounts hold without that, but git then fails on them.
fn await_view(init: &Channel, intercepting: Option<&Handover>) -> Result<Option<Error>, Error> {
    privileges::drop_all()?;
    let refusals = || seccomp::Refusals::common().map_err(seccomp::failure);
    let intercept = |it: &Handover| it.install(&refusals()?.compile(intercept::CALLS).map_err(seccomp::failure)?);
    let no_listener = match intercepting.map(intercept) {
        Some(Ok(())) => None,
        other => refusals()?.apply().map(|()| other.and_then(Result::err)).map_err(seccomp::failure)?,
    };
    let (root, _) = init.receive::<u64>().ok().flatten().ok_or(Error::Lost)?;
    // The kernel switches our root with init's. If it ever did not, we would have the host's.
    if root == view::root_id()? { Ok(no_listener) } else { Err(failed("switch the root")(Errno::XDEV)) }
}

/// In the command's process, in the view.
fn confine(orders: &Orders, handover: &Handover, no_listener: Option<Error>, launcher: &Channel) -> Result<(), Error> {
    if orders.has_landlock {
        ruleset::restrict(&orders.access(), ruleset::Tcp::Free)?;
    }
    if let Some(Error::Confine { cause, .. }) = no_listener {
        unless_gone(launcher.send(&Event::NoListener(cause.to_string()), None))?;
    }
    if orders.is_traced { handover.give(trace::calls()).and_then(|()| handover.await_init()) } else { Ok(()) }
}

struct Full<'a> {
    mounts: &'a [Mount],
    view: Arc<Mutex<View>>,
    handover: Handover,
    listener: Option<Arc<Listener>>,
    tracer: Option<Tracer>,
    interceptor: Option<Interceptor>,
}

impl Isolation for Full<'_> {
    /// Init keeps what it needs to mount again and to open ports. Holding more than the box does also keeps the box
    /// from tracing it or lowering its priority.
    fn settle(&mut self) -> Result<(), Error> {
        let kept = CapabilitySet::SYS_ADMIN | CapabilitySet::DAC_OVERRIDE | CapabilitySet::NET_BIND_SERVICE;
        privileges::keep_only(kept).map_err(failed("drop init's capabilities"))?;
        if self.interceptor.is_some() || self.tracer.is_some() {
            self.listener = self.handover.take()?;
        }
        // Without a tracer, a short command may never need the thread.
        if self.tracer.is_some() { self.wake() } else { Ok(()) }
    }

    fn sleeping_on(&self) -> Vec<BorrowedFd<'_>> {
        let interceptor = self.interceptor.iter().map(AsFd::as_fd);
        interceptor.chain(self.listener.iter().map(|listener| listener.as_fd())).collect()
    }

    fn wake(&mut self) -> Result<(), Error> {
        let view = self.view.clone();
        match (self.interceptor.take(), self.tracer.take(), self.listener.take()) {
            (Some(interceptor), tracer, listener) => {
                self.handover.serve(move || interceptor.serve(listener, tracer, &view))
            }
            (None, Some(tracer), Some(listener)) => self.handover.serve(move || tracer.serve(&listener)),
            _ => Ok(()),
        }
    }

    fn scratch_bytes(&self) -> u64 {
        let scratch = self.mounts.iter().filter(|mount| mount.source == Source::Scratch);
        let usage = scratch.filter_map(|mount| rustix::fs::statvfs(&mount.at).ok());
        usage.map(|usage| usage.f_blocks.saturating_sub(usage.f_bfree) * usage.f_frsize).sum()
    }

    fn protect(&mut self) -> Result<(), Error> {
        self.view.lock().unwrap_or_else(PoisonError::into_inner).restore(self.mounts)
    }

    fn signal_all(&self, signal: Signal) {
        // Group 1 is sent as -1: everything in this pid namespace but ourselves.
        let _ = rustix::process::kill_process_group(Pid::INIT, signal);
    }
}
