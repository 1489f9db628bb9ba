//! Full isolation on Linux: namespaces, Landlock, seccomp and no capabilities.

mod etc;
mod network;
mod plan;
mod view;

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Pid, Signal, Uid};
use rustix::thread::CapabilitySet;

use self::plan::{Facts, FullPlan, Source};
use self::view::View;
use super::channel::Channel;
use super::init::{Init, Isolation};
use super::linux::handover::Handover;
use super::linux::trace::{self, Tracer};
use super::linux::{privileges, ruleset, seccomp};
use super::obstacle::{Stage, forbidden};
use super::{Doors, Ending, Error, Launch, Outline, Plan, Running, Sockets, Starting, failed};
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
    let enter = || view::ptys().and_then(|ptys| View::enter(&empty.mounts, ptys));
    let set_up = || map_user(ids).is_ok() && network::create().is_ok() && enter().is_ok();
    let ended = sys::fork_into_namespaces(|| i32::from(!set_up()))
        .and_then(|child| Ok(rustix::process::waitpid(Some(child), rustix::process::WaitOptions::empty())?));
    ended.is_ok_and(|ended| ended.is_some_and(|(_, status)| status.exit_status() == Some(0)))
}

impl Plan for FullPlan {
    fn outline(&self) -> &Outline {
        &self.outline
    }

    fn launch(&self, policy: &Policy, launch: &Launch<'_>) -> Result<Starting, Error> {
        let ((channel, init_channel), (doors, init_doors)) = (Channel::pair()?, Channel::pair()?);
        let ids = (rustix::process::geteuid(), rustix::process::getegid());
        let be_init = || {
            Init::main(&init_channel, Some(&init_doors), launch, |init| {
                self.set_up(init, ids, &init_channel, policy.trace)
            })
        };
        let init = sys::fork_into_namespaces(be_init).map_err(forbidden(Stage::Create, "create namespaces"))?;
        drop((init_channel, init_doors));

        let direct = self.direct.len();
        let sockets = Box::new(move |running: &Running| {
            let next = || running.take_descriptor();
            let direct = (0..direct).map(|_| next().map(TcpListener::from)).collect::<Result<_, _>>()?;
            let (proxy, resolver) = (next()?.into(), next()?.into());
            Ok(Sockets { proxy, credentials: None, direct, inside: Some((resolver, Doors(doors))) })
        });
        Ok(Starting { running: Running { init, unmounted: None, channel }, has_pty: launch.pty.is_some(), sockets })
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

        // Before the fork, as a terminal can only be inherited.
        let ptys = view::ptys()?;
        init.open_terminal(Some(&ptys))?;
        let proc = disk::open("/proc".as_ref(), disk::HANDLE).map_err(failed("open /proc"))?;
        let tracing =
            || Ok::<_, Error>((Handover::new()?, channel.try_clone().map_err(failed("talk to the launcher"))?));
        let tracing = traced.then(tracing).transpose()?;
        let (to_command, to_init) = Channel::pair()?;

        // The two work side by side.
        let begin = move || self.begin(proc, channel, &to_init);
        let child =
            init.start(&self.command, begin, || self.confine(tracing.as_ref().map(|(handover, _)| handover)))?;
        init.await_start()?;
        let view = View::enter(&self.mounts, ptys)?;
        // With no network, the command's process has failed and has said why.
        let Some(((), Some(network))) = to_command.receive().map_err(failed("reach the command"))? else {
            return Err(Error::Lost);
        };
        network::join(&network)?;
        init.announce()?;
        to_command.send(&view::root_id()?, None).map_err(failed("reach the command"))?;
        drop(to_command);
        init.attend(child, &mut Full { plan: self, view, tracing })
    }

    /// In the command's process: all that can be done before there is a view. Returns once there is one.
    fn begin(&self, proc: OwnedFd, supervisor: &Channel, init: &Channel) -> Result<(), Error> {
        network::create()?;
        let network = network::furnish(&proc, &self.direct, supervisor)?;
        privileges::drop_all()?;
        seccomp::Refusals::common().and_then(seccomp::Refusals::apply).map_err(seccomp::failure)?;
        init.send(&(), Some(network.as_fd())).map_err(failed("reach init"))?;
        let (root, _) = init.receive::<u64>().ok().flatten().ok_or(Error::Lost)?;
        // The kernel switches our root with init's. If it ever did not, we would have the host's.
        if root == view::root_id()? { Ok(()) } else { Err(failed("switch the root")(Errno::XDEV)) }
    }

    /// In the command's process, in the view.
    fn confine(&self, tracing: Option<&Handover>) -> Result<(), Error> {
        if let Some(rules) = &self.landlock {
            ruleset::restrict(rules, ruleset::Tcp::Free)?;
        }
        tracing.map_or(Ok(()), |handover| handover.give(trace::calls()))
    }
}

struct Full<'a> {
    plan: &'a FullPlan,
    view: View,
    tracing: Option<(Handover, Channel)>,
}

impl Isolation for Full<'_> {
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
