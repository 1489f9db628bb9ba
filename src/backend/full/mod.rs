//! Full isolation on Linux: namespaces, Landlock, seccomp and no capabilities.

mod etc;
mod plan;
mod view;

use std::io;
use std::net::{TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::process::{DumpableBehavior, Gid, Pid, Signal, Uid};
use rustix::thread::CapabilitySet;

use self::plan::{Facts, FullPlan, PROXY, RESOLVER, Source};
use self::view::View;
use super::channel::Channel;
use super::init::{Init, Isolation};
use super::linux::handover::Handover;
use super::linux::trace::{self, Tracer};
use super::linux::{privileges, ruleset, seccomp};
use super::obstacle::{Stage, forbidden};
use super::{Doors, Ending, Error, Event, Launch, Outline, Plan, Running, Sockets, Started, failed};
use crate::disk::{self, FileType};
use crate::policy::Policy;
use crate::sys;

pub fn plan(policy: &Policy) -> impl Plan + use<> {
    let abi = sys::landlock_abi();
    let sockets = if abi < ruleset::GOVERNS_SOCKETS { bound_sockets(policy) } else { Vec::new() };
    FullPlan::new(policy, Facts { has_landlock: abi >= ruleset::FIRST_USABLE, sockets, etc: etc::files(policy) })
}

/// Tries the steps that a machine may forbid.
pub fn is_possible() -> bool {
    let ids = (rustix::process::geteuid(), rustix::process::getegid());
    let empty = FullPlan::new(&Policy::default(), Facts::default());
    let set_up = || map_user(ids).is_ok() && sys::bring_up_loopback().is_ok() && View::enter(&empty.mounts).is_ok();
    let ended = sys::fork_into_namespaces(|| i32::from(!set_up()))
        .and_then(|child| Ok(rustix::process::waitpid(Some(child), rustix::process::WaitOptions::empty())?));
    ended.is_ok_and(|ended| ended.is_some_and(|(_, status)| status.exit_status() == Some(0)))
}

impl Plan for FullPlan {
    fn outline(&self) -> &Outline {
        &self.outline
    }

    fn launch(&self, policy: &Policy, launch: &Launch<'_>) -> Result<Started, Error> {
        let ((channel, init_channel), (doors, init_doors)) = (Channel::pair()?, Channel::pair()?);
        let ids = (rustix::process::geteuid(), rustix::process::getegid());
        let be_init = || {
            Init::main(&init_channel, Some(&init_doors), launch, |init| {
                self.set_up(init, ids, &init_channel, policy.trace)
            })
        };
        let init = sys::fork_into_namespaces(be_init).map_err(forbidden(Stage::Create, "create namespaces"))?;
        drop((init_channel, init_doors));

        let running = Running { init, unmounted: None, channel };
        let (mut fds, pty) = running.await_ready(self.direct.len() + 2, launch)?;
        let (resolver, proxy) = fds.pop().zip(fds.pop()).ok_or(Error::Lost)?;
        let direct = fds.into_iter().map(TcpListener::from).collect();
        let sockets =
            Sockets { proxy: proxy.into(), credentials: None, direct, inside: Some((resolver.into(), Doors(doors))) };
        Ok(Started { running, pty, sockets })
    }
}

impl FullPlan {
    fn set_up(
        &self,
        mut init: Init<'_>,
        ids: (Uid, Gid),
        channel: &Channel,
        traced: bool,
    ) -> Result<Option<Ending>, Error> {
        // If the launcher has died already, its closed channel stops us before the command starts.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
            .map_err(failed("tie the box to the launcher"))?;
        map_user(ids).map_err(forbidden(Stage::Use, "map the user"))?;
        sys::erase_arguments().map_err(failed("hide the launcher's arguments"))?;
        // After the maps: it hands our own /proc files to root.
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).map_err(failed("protect init"))?;

        sys::bring_up_loopback().map_err(forbidden(Stage::Use, "bring up a loopback"))?;
        // The box's own setting: with no capability, a server could not otherwise have port 80.
        let _ = std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
        let hand_out =
            |fd: OwnedFd| channel.send(&Event::Descriptor, Some(fd.as_fd())).map_err(failed("reach the launcher"));
        for address in self.direct.iter().chain([&PROXY]) {
            hand_out(TcpListener::bind(address).map_err(forbidden(Stage::Use, "listen on the loopback"))?.into())?;
        }
        hand_out(UdpSocket::bind(RESOLVER).map_err(forbidden(Stage::Use, "listen on the loopback"))?.into())?;
        let view = View::enter(&self.mounts)?;
        // After the view: the pty is then one of the box's own, and has a name there.
        init.open_terminal()?;
        let tracing =
            || Ok::<_, Error>((Handover::new()?, channel.try_clone().map_err(failed("talk to the launcher"))?));
        init.run(&self.command, &mut Full { plan: self, view, tracing: traced.then(tracing).transpose()? })
    }
}

struct Full<'a> {
    plan: &'a FullPlan,
    view: View,
    tracing: Option<(Handover, Channel)>,
}

impl Isolation for Full<'_> {
    fn confine(&self) -> Result<(), Error> {
        privileges::drop_all()?;
        if let Some(rules) = &self.plan.landlock {
            ruleset::restrict(rules, ruleset::Tcp::Free)?;
        }
        self.tracing.iter().try_for_each(|(handover, _)| handover.give(trace::calls()))?;
        seccomp::Refusals::common().and_then(seccomp::Refusals::apply).map_err(seccomp::failure)
    }

    /// Init keeps what it needs to mount again and to open ports. Holding more than the box does also keeps the box
    /// from tracing it or lowering its priority.
    fn settle(&mut self) -> Result<(), Error> {
        let kept = CapabilitySet::SYS_ADMIN | CapabilitySet::DAC_OVERRIDE | CapabilitySet::NET_BIND_SERVICE;
        privileges::keep_only(kept).map_err(failed("drop init's capabilities"))?;
        let Some((mut handover, reports)) = self.tracing.take() else { return Ok(()) };
        handover.take(move |listener| Tracer::new(reports).serve(&listener))
    }

    fn scratch_bytes(&self) -> u64 {
        let scratch = self.plan.mounts.iter().filter(|mount| mount.source == Source::Scratch);
        let usage = scratch.filter_map(|mount| rustix::fs::statvfs(&mount.at).ok());
        usage.map(|usage| usage.f_blocks.saturating_sub(usage.f_bfree) * usage.f_frsize).sum()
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

/// The socket files that the host's processes have bound. The kernel does not say where a relative path started, so
/// each writable folder is tried.
fn bound_sockets(policy: &Policy) -> Vec<PathBuf> {
    let table = std::fs::read("/proc/net/unix").unwrap_or_default();
    let names = table.split(|&byte| byte == b'\n').skip(1).filter_map(|line| {
        let skip_field = |rest: &'_ [u8], _| rest.iter().position(|&byte| byte == b' ');
        let name = (0..7).try_fold(line, |rest, field| Some(rest[skip_field(rest, field)?..].trim_ascii_start()))?;
        (!name.starts_with(b"@")).then(|| Path::new(std::ffi::OsStr::from_bytes(name)))
    });
    let paths: std::collections::BTreeSet<PathBuf> =
        names.flat_map(|name| policy.guards.roots.iter().map(move |root| root.join(name))).collect();
    let found = paths.iter().map(|path| disk::resolve(path)).filter(|found| found.kind == Some(FileType::Socket));
    found.map(|found| found.real).collect()
}
