//! Full isolation on Linux: namespaces, Landlock, seccomp and no capabilities.

mod etc;
mod plan;
mod view;

use std::io;
use std::net::{TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::process::{DumpableBehavior, Gid, Pid, Signal, Uid};
use rustix::thread::{CapabilitySet, CapabilitySets};

pub use self::plan::Plan;
use self::plan::{Facts, PROXY, RESOLVER};
use self::view::View;
use super::channel::Channel;
use super::init::{self, Init, Isolation};
use super::{Doors, Error, Event, Launch, Running, Sockets, Started, failed, landlock, seccomp};
use crate::disk::{self, FileType};
use crate::policy::Policy;
use crate::sys;

impl Plan {
    pub fn for_this_machine(policy: &Policy) -> Result<Self, Error> {
        let is_folder = |stream: BorrowedFd<'_>| {
            rustix::fs::fstat(stream).is_ok_and(|stat| disk::type_of(&stat) == FileType::Directory)
        };
        if [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()].into_iter().any(is_folder) {
            return Err(Error::FolderAsStream);
        }
        let abi = sys::landlock_abi();
        let sockets = if abi < landlock::GOVERNS_SOCKETS { bound_sockets() } else { Vec::new() };
        Ok(Self::new(policy, Facts { has_landlock: abi >= landlock::FIRST_USABLE, sockets, etc: etc::files(policy) }))
    }

    /// The caller must have started no thread.
    pub fn launch(&self, launch: &Launch<'_>) -> Result<Started, Error> {
        let (channel, init_channel) = Channel::pair().map_err(failed("talk to the box"))?;
        let (doors, init_doors) = Channel::pair().map_err(failed("talk to the box"))?;
        let ids = (rustix::process::geteuid(), rustix::process::getegid());
        let be_init = || match self.be_init(launch, ids, &init_channel, &init_doors) {
            Ok(()) => 0,
            Err(error) => init::give_up(&init_channel, &error),
        };
        let init = sys::fork_into_namespaces(be_init).map_err(failed("create the box's namespaces"))?;
        drop((init_channel, init_doors));

        let running = Running { init, channel };
        let next = || running.receive().and_then(|(_, fd)| fd.ok_or(Error::Lost));
        let receive = || -> Result<_, Error> {
            let (proxy, resolver) = (next()?.into(), next()?.into());
            let direct = self.direct.iter().map(|_| next().map(TcpListener::from)).collect::<Result<_, _>>()?;
            let sockets = Sockets { proxy, direct, inside: Some((resolver, Doors(doors))) };
            let pty = launch.pty.map(|_| next()).transpose()?;
            running.receive().map(|_ready| (sockets, pty))
        };
        let (sockets, pty) = receive().inspect_err(|_| running.kill())?;
        Ok(Started { running, pty, sockets })
    }

    fn be_init(&self, launch: &Launch<'_>, ids: (Uid, Gid), channel: &Channel, doors: &Channel) -> Result<(), Error> {
        // If the launcher has died already, its closed channel stops us before the command starts.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
            .map_err(failed("tie the box to the launcher"))?;
        launch.signals.release().map_err(failed("reset signals"))?;
        let kept: Vec<BorrowedFd<'_>> =
            [channel.as_fd(), doors.as_fd()].into_iter().chain(launch.slow_to_close).collect();
        sys::close_all_but(&kept).map_err(failed("close inherited descriptors"))?;
        rustix::process::setsid().map_err(failed("start a session"))?;
        map_user(ids).map_err(failed("map the user into the box"))?;
        sys::erase_arguments().map_err(failed("hide the launcher's arguments"))?;
        // After the maps: it hands our own /proc files to root.
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).map_err(failed("protect init"))?;

        sys::bring_up_loopback().map_err(failed("bring up the box's loopback"))?;
        // The box's own setting: with no capability, a server could not otherwise have port 80.
        let _ = std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
        let hand_out =
            |fd: OwnedFd| channel.send(&Event::Descriptor, Some(fd.as_fd())).map_err(failed("reach the launcher"));
        hand_out(TcpListener::bind(PROXY).map_err(failed("listen for the proxy"))?.into())?;
        hand_out(UdpSocket::bind(RESOLVER).map_err(failed("listen for the resolver"))?.into())?;
        for address in &self.direct {
            hand_out(TcpListener::bind(address).map_err(failed("listen at an allowed loopback address"))?.into())?;
        }
        let view = View::enter(&self.mounts)?;
        // After the view: the pty is then one of the box's own, and has a name there.
        let pty = launch.pty.map(|spec| spec.open()).transpose().map_err(failed("open a terminal"))?;
        let terminal = pty.map(|pty| hand_out(pty.outer).map(|()| pty.inner)).transpose()?;

        channel.send(&Event::Ready, None).map_err(failed("reach the launcher"))?;
        let init = Init { channel, doors, terminal, open_files: launch.open_files };
        init.run(&self.command, &mut Full { plan: self, view })
    }
}

struct Full<'a> {
    plan: &'a Plan,
    view: View,
}

impl Isolation for Full<'_> {
    fn confine(&self) -> Result<(), Error> {
        drop_capabilities()
            .map_err(|cause| Error::Confine { layer: "the drop of capabilities", cause: cause.into() })?;
        if let Some(rules) = &self.plan.landlock {
            landlock::restrict(rules)?;
        }
        seccomp::restrict()
    }

    /// Init keeps what it needs to mount again and to open ports. Holding more than the box does also keeps the box
    /// from tracing it or lowering its priority.
    fn settle(&self) -> Result<(), Error> {
        let kept = CapabilitySet::SYS_ADMIN | CapabilitySet::DAC_OVERRIDE | CapabilitySet::NET_BIND_SERVICE;
        keep_capabilities(kept).map_err(failed("drop init's capabilities"))
    }

    fn protect(&mut self) -> Result<(), Error> {
        self.view.restore(&self.plan.mounts)
    }

    fn signal_all(&self, signal: Signal) {
        // Group 1 is sent as -1: everything in this pid namespace but ourselves.
        let _ = rustix::process::kill_process_group(Pid::INIT, signal);
    }
}

fn map_user((uid, gid): (Uid, Gid)) -> io::Result<()> {
    std::fs::write("/proc/self/setgroups", "deny")?;
    std::fs::write("/proc/self/uid_map", format!("{0} {0} 1", uid.as_raw()))?;
    std::fs::write("/proc/self/gid_map", format!("{0} {0} 1", gid.as_raw()))
}

fn drop_capabilities() -> rustix::io::Result<()> {
    for bit in 0..u64::BITS {
        match rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            // Past the last one that this kernel knows.
            Err(rustix::io::Errno::INVAL) => break,
            result => result?,
        }
    }
    rustix::thread::set_no_new_privs(true)?;
    keep_capabilities(CapabilitySet::empty())
}

fn keep_capabilities(kept: CapabilitySet) -> rustix::io::Result<()> {
    rustix::thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )
}

/// The socket files that the host's processes have bound by an absolute path.
fn bound_sockets() -> Vec<PathBuf> {
    let table = std::fs::read("/proc/net/unix").unwrap_or_default();
    let paths = table.split(|&byte| byte == b'\n').filter_map(|line| {
        let start = line.windows(2).position(|pair| pair == b" /")?;
        Some(Path::new(std::ffi::OsStr::from_bytes(&line[start + 1..])))
    });
    let paths: std::collections::BTreeSet<&Path> = paths.collect();
    let found = paths.into_iter().map(disk::resolve).filter(|found| found.kind == Some(FileType::Socket));
    found.map(|found| found.real).collect()
}
