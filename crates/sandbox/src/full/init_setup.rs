//! What init does in the new namespaces.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::process::{DumpableBehavior, Gid, Pid, Signal, Uid};
use sys::capabilities::{self, Capability};
use sys::{Channel, Listener};

use super::forbidden::{Stage, forbidden};
use super::init_config::{InitConfig, Mount, Source};
use super::mount_rootfs::{self, Rootfs};
use super::overmount_server::Interceptor;
use super::{command_setup, netns, plan};
use crate::init::{Init, Isolation};
use crate::linux::listener_passing::ListenerPassing;
use crate::linux::trace::Tracer;
use crate::{Error, ExitStatus, InitRequest, Notifications, failed, unless_gone};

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
    netns::create()?;
    Rootfs::build(&base, mount_rootfs::ptys()?)?.complete(&base, &base, &[])?.enter()
}

pub fn run(
    mut init: Init<'_>,
    ids: Ids,
    notifications: Notifications,
    channel: &Channel,
    overmounts: &Channel,
) -> Result<Option<ExitStatus>, Error> {
    // If the launcher has died already, its closed channel stops us before the command starts.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
        .map_err(failed("tie the box to the launcher"))?;
    ids.map()?;
    sys::erase_arguments().map_err(failed("hide the launcher's arguments"))?;
    // After the maps: it hands our own /proc files to root.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).map_err(failed("protect init"))?;
    netns::create()?;
    let (ptys, base) = (mount_rootfs::ptys()?, plan::base());
    init.open_terminal(Some(&ptys))?;
    netns::open_proxy(channel)?;
    let rootfs = Rootfs::build(&base, ptys)?;

    let ((to_command, to_init), listener_passing) = (crate::channel_pair()?, ListenerPassing::new()?);
    // The command's process starts on its seccomp filter now, while the launcher is still making the plan.
    let child = init.start(|| command_setup::get_ready(to_init, notifications, &listener_passing, channel))?;

    let config: InitConfig = channel.receive_packed().map_err(failed("hear from the launcher"))?;
    unless_gone(to_command.send_packed(&(&config.command, config.access())))?;
    config.direct.iter().try_for_each(|&address| netns::open(address, channel))?;
    let copy = |channel: &Channel| channel.try_clone().map_err(failed("talk to the launcher"));
    let tracer = notifications.for_trace.then(|| copy(channel)).transpose()?.map(Tracer::new);
    let new_interceptor = || Ok::<_, Error>(Interceptor::new(copy(overmounts)?, copy(channel)?));
    let mut interceptor = notifications.for_guards.then(new_interceptor).transpose()?;
    init.wait_for(InitRequest::Mount)?;
    let mut rootfs = rootfs.complete(&base, &config.mounts, &config.pins)?;
    interceptor.iter_mut().try_for_each(|interceptor| interceptor.begin(&mut rootfs))?;
    rootfs.enter()?;
    init.announce()?;
    unless_gone(to_command.send(&mount_rootfs::root_id()?, None))?;
    drop(to_command);
    let rootfs = Arc::new(Mutex::new(rootfs));
    let mut full = Full { mounts: &config.mounts, rootfs, listener_passing, listener: None, tracer, interceptor };
    let ending = init.attend(child, &mut full);
    // Init lingers, and the launcher's guards must not wait for it to mount anything.
    if rustix::net::shutdown(overmounts, rustix::net::Shutdown::Both).is_err() {
        full.wake()?;
    }
    ending
}

struct Full<'a> {
    mounts: &'a [Mount],
    rootfs: Arc<Mutex<Rootfs>>,
    listener_passing: ListenerPassing,
    listener: Option<Arc<Listener>>,
    tracer: Option<Tracer>,
    interceptor: Option<Interceptor>,
}

impl Isolation for Full<'_> {
    /// Init keeps what it needs to mount again and to open ports. Holding more than the box does also keeps the box
    /// from tracing it or lowering its priority.
    fn settle(&mut self) -> Result<(), Error> {
        let kept = [Capability::CAP_SYS_ADMIN, Capability::CAP_DAC_OVERRIDE, Capability::CAP_NET_BIND_SERVICE];
        capabilities::keep_only(&kept).map_err(failed("drop init's capabilities"))?;
        if self.interceptor.is_some() || self.tracer.is_some() {
            self.listener = self.listener_passing.take()?;
        }
        // Without a tracer, a short command may never need the thread.
        if self.tracer.is_some() { self.wake() } else { Ok(()) }
    }

    fn sleeping_on(&self) -> Vec<BorrowedFd<'_>> {
        let interceptor = self.interceptor.iter().map(AsFd::as_fd);
        interceptor.chain(self.listener.iter().map(|listener| listener.as_fd())).collect()
    }

    fn wake(&mut self) -> Result<(), Error> {
        let rootfs = self.rootfs.clone();
        match (self.interceptor.take(), self.tracer.take(), self.listener.take()) {
            (Some(interceptor), tracer, listener) => {
                self.listener_passing.serve(move || interceptor.serve(listener, tracer, &rootfs))
            }
            (None, Some(tracer), Some(listener)) => self.listener_passing.serve(move || tracer.serve(&listener)),
            _ => Ok(()),
        }
    }

    fn scratch_bytes(&self) -> u64 {
        let scratch = self.mounts.iter().filter(|mount| mount.source == Source::Scratch);
        let usage = scratch.filter_map(|mount| rustix::fs::statvfs(&mount.at).ok());
        usage.map(|usage| usage.f_blocks.saturating_sub(usage.f_bfree) * usage.f_frsize).sum()
    }

    fn protect(&mut self) -> Result<(), Error> {
        self.rootfs.lock().unwrap_or_else(PoisonError::into_inner).restore(self.mounts)
    }

    fn signal_all(&self, signal: Signal) {
        // Group 1 is sent as -1: everything in this pid namespace but ourselves.
        let _ = rustix::process::kill_process_group(Pid::INIT, signal);
    }
}
