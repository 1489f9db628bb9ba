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
use super::overmount_server::OvermountServer;
use super::{command_setup, mount_copy, netns, plan};
use crate::init::{Init, InitHooks};
use crate::linux::listener_passing::ListenerPassing;
use crate::linux::trace::Tracer;
use crate::{Error, ExitStatus, InitRequest, Notifications, failed, ignore_disconnect};

/// The user's ids outside the namespace. They are mapped to the same ids inside it.
#[derive(Clone, Copy)]
pub struct UserIds(Uid, Gid);

impl UserIds {
    pub fn own() -> Self {
        Self(rustix::process::geteuid(), rustix::process::getegid())
    }

    pub fn map(self) -> Result<(), Error> {
        let map = || -> io::Result<()> {
            std::fs::write("/proc/self/setgroups", "deny")?;
            std::fs::write("/proc/self/uid_map", format!("{0} {0} 1", self.0.as_raw()))?;
            std::fs::write("/proc/self/gid_map", format!("{0} {0} 1", self.1.as_raw()))
        };
        map().map_err(forbidden(Stage::Use, "map the user"))
    }
}

/// Runs only those steps of [`run`] that a machine might forbid.
pub fn probe() -> Result<(), Error> {
    let base = plan::base();
    netns::create()?;
    Rootfs::build(&base, mount_rootfs::ptys()?)?.complete(&base, &base, &[])?.enter()
}

pub fn run(
    mut init: Init<'_>,
    ids: UserIds,
    notifications: Notifications,
    channel: &Channel,
    overmounts: &Channel,
) -> Result<Option<ExitStatus>, Error> {
    // If the launcher died before this call, init notices the closed channel before the command starts.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
        .map_err(failed("tie the box to the launcher"))?;
    ids.map()?;
    sys::erase_arguments().map_err(failed("hide the launcher's arguments"))?;
    // This must follow the id maps, because it makes root the owner of our files in /proc.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).map_err(failed("protect init"))?;
    netns::create()?;
    let (ptys, base) = (mount_rootfs::ptys()?, plan::base());
    init.open_terminal(Some(&ptys))?;
    netns::open_proxy(channel)?;
    let rootfs = Rootfs::build(&base, ptys)?;

    let ((to_command, to_init), listener_passing) = (crate::channel_pair()?, ListenerPassing::new()?);
    // The command's process is forked early, to install its seccomp filter while the launcher is still planning.
    let child = init.start(|| command_setup::prepare_exec(to_init, notifications, &listener_passing, channel))?;

    let config: InitConfig = channel.receive_packed().map_err(failed("receive the plan from the launcher"))?;
    ignore_disconnect(to_command.send_packed(&(&config.command, config.access())))?;
    config.direct.iter().try_for_each(|&address| netns::open(address, channel))?;
    let copy = |channel: &Channel| channel.try_clone().map_err(failed("talk to the launcher"));
    let tracer = notifications.for_trace.then(|| copy(channel)).transpose()?.map(Tracer::new);
    init.wait_for(InitRequest::Mount)?;
    let overlays = config.copy.as_ref().map(mount_copy::mount).transpose()?.unwrap_or_default();
    let new_server = || Ok::<_, Error>(OvermountServer::new(copy(overmounts)?, copy(channel)?, &config, overlays));
    let mut server = notifications.for_guards.then(new_server).transpose()?;
    let mut rootfs = rootfs.complete(&base, &config.mounts, &config.pins)?;
    server.iter_mut().try_for_each(|server| server.begin(&mut rootfs))?;
    rootfs.enter()?;
    init.report_ready()?;
    ignore_disconnect(to_command.send(&mount_rootfs::root_id()?, None))?;
    drop(to_command);
    let rootfs = Arc::new(Mutex::new(rootfs));
    let mut full = FullHooks { mounts: &config.mounts, rootfs, listener_passing, listener: None, tracer, server };
    let exit_status = init.run_until_exit(child, &mut full);
    // Init outlives the command for a moment. The shutdown keeps the launcher from waiting for another mount.
    if rustix::net::shutdown(overmounts, rustix::net::Shutdown::Both).is_err() {
        full.on_readable()?;
    }
    // The launcher is waiting for the status, and these descriptors close anyway when init exits.
    std::mem::forget(full);
    exit_status
}

struct FullHooks<'a> {
    mounts: &'a [Mount],
    rootfs: Arc<Mutex<Rootfs>>,
    listener_passing: ListenerPassing,
    listener: Option<Arc<Listener>>,
    tracer: Option<Tracer>,
    server: Option<OvermountServer>,
}

impl InitHooks for FullHooks<'_> {
    /// Init keeps the capabilities that it needs to mount again and to open ports. Because it holds more than the box
    /// does, the box also can't trace it or lower its priority.
    fn after_fork(&mut self) -> Result<(), Error> {
        let kept = [Capability::CAP_SYS_ADMIN, Capability::CAP_DAC_OVERRIDE, Capability::CAP_NET_BIND_SERVICE];
        capabilities::keep_only(&kept).map_err(failed("drop init's capabilities"))?;
        if self.server.is_some() || self.tracer.is_some() {
            self.listener = self.listener_passing.take()?;
        }
        // Without a tracer, the thread is started only on demand, since a short command may never need it.
        if self.tracer.is_some() { self.on_readable() } else { Ok(()) }
    }

    fn poll_fds(&self) -> Vec<BorrowedFd<'_>> {
        let server = self.server.iter().map(AsFd::as_fd);
        server.chain(self.listener.iter().map(|listener| listener.as_fd())).collect()
    }

    fn on_readable(&mut self) -> Result<(), Error> {
        let rootfs = self.rootfs.clone();
        match (self.server.take(), self.tracer.take(), self.listener.take()) {
            (Some(server), tracer, listener) => {
                self.listener_passing.serve(move || server.serve(listener, tracer, &rootfs))
            }
            (None, Some(tracer), Some(listener)) => self.listener_passing.serve(move || tracer.serve(&listener)),
            _ => Ok(()),
        }
    }

    fn temp_bytes(&self) -> u64 {
        let scratch = self.mounts.iter().filter(|mount| mount.source == Source::TempFolder);
        let usage = scratch.filter_map(|mount| rustix::fs::statvfs(&mount.at).ok());
        usage.map(|usage| usage.f_blocks.saturating_sub(usage.f_bfree) * usage.f_frsize).sum()
    }

    fn restore_mounts(&mut self) -> Result<(), Error> {
        self.rootfs.lock().unwrap_or_else(PoisonError::into_inner).restore(self.mounts)
    }

    fn signal_all(&self, signal: Signal) {
        // Group 1 is passed to `kill` as -1, which means every process in this pid namespace except init.
        let _ = rustix::process::kill_process_group(Pid::INIT, signal);
    }
}
