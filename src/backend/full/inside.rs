//! What init and the command's process do in the new namespaces.

use std::io;

use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Pid, Signal, Uid};
use rustix::thread::CapabilitySet;

use super::orders::{Mount, Orders, Source};
use super::view::{self, View};
use super::{network, plan, processors};
use crate::backend::channel::Channel;
use crate::backend::init::{Init, Isolation};
use crate::backend::linux::handover::Handover;
use crate::backend::linux::trace::{self, Tracer};
use crate::backend::linux::{privileges, ruleset, seccomp};
use crate::backend::obstacle::{Stage, forbidden};
use crate::backend::{Ending, Error, Request, failed, unless_gone};
use crate::sys;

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
    View::build(&base, view::ptys()?)?.complete(&base, &base)?.enter()
}

pub fn run(mut init: Init<'_>, ids: Ids, channel: &Channel) -> Result<Option<Ending>, Error> {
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

    let orders = Orders::receive(channel).map_err(failed("hear from the launcher"))?;
    orders.direct.iter().try_for_each(|&address| network::open(address, channel))?;
    let tracing = || Ok::<_, Error>((Handover::new()?, channel.try_clone().map_err(failed("talk to the launcher"))?));
    let tracing = orders.is_traced.then(tracing).transpose()?;
    let (to_command, to_init) = Channel::pair()?;
    let handover = tracing.as_ref().map(|(handover, _)| handover);
    let child = init.start(&orders.command, move || await_view(&to_init), || confine(&orders, handover))?;

    init.wait_for(Request::Furnish)?;
    // Not earlier, or it would hold up the launcher, for which we were waiting.
    processors::send_away(child.pid)?;
    let mut view = view.complete(&base, &orders.mounts)?;
    view.enter()?;
    init.announce()?;
    unless_gone(to_command.send(&view::root_id()?, None))?;
    drop(to_command);
    init.attend(child, &mut Full { mounts: &orders.mounts, view, tracing })
}

/// In the command's process, which confines itself as far as it can while init mounts.
fn await_view(init: &Channel) -> Result<(), Error> {
    privileges::drop_all()?;
    seccomp::Refusals::common().and_then(seccomp::Refusals::apply).map_err(seccomp::failure)?;
    let (root, _) = init.receive::<u64>().ok().flatten().ok_or(Error::Lost)?;
    // The kernel switches our root with init's. If it ever did not, we would have the host's.
    if root == view::root_id()? { Ok(()) } else { Err(failed("switch the root")(Errno::XDEV)) }
}

/// In the command's process, in the view.
fn confine(orders: &Orders, tracing: Option<&Handover>) -> Result<(), Error> {
    if orders.has_landlock {
        ruleset::restrict(&orders.access(), ruleset::Tcp::Free)?;
    }
    tracing.map_or(Ok(()), |handover| handover.give(trace::calls()))
}

struct Full<'a> {
    mounts: &'a [Mount],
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
        let scratch = self.mounts.iter().filter(|mount| mount.source == Source::Scratch);
        let usage = scratch.filter_map(|mount| rustix::fs::statvfs(&mount.at).ok());
        usage.map(|usage| usage.f_blocks.saturating_sub(usage.f_bfree) * usage.f_frsize).sum()
    }

    fn protect(&mut self) -> Result<(), Error> {
        self.view.restore(self.mounts)
    }

    fn signal_all(&self, signal: Signal) {
        // Group 1 is sent as -1: everything in this pid namespace but ourselves.
        let _ = rustix::process::kill_process_group(Pid::INIT, signal);
    }
}
