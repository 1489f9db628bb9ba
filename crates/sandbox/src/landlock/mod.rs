//! Isolation on Linux without namespaces. Landlock restricts access to files, and seccomp sends init the calls that
//! Landlock does not control. If the box could change an argument after init has checked it, init makes the call itself
//! with its own copy.

mod file_calls;
mod filter;
mod plan;
mod process_calls;
mod pty_calls;
mod socket_calls;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use policy::Policy;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;
use sys::{Listener, Response};

use self::plan::EnforcedRules;
use self::socket_calls::SocketBroker;
use super::init::{Init, InitHooks};
use super::linux::caller::Caller;
use super::linux::listener_passing::ListenerPassing;
use super::linux::ruleset::{self, Access, Tcp};
use super::linux::trace::{self, Tracer};
use super::linux::{drop_capabilities, seccomp};
use super::no_namespaces::RunSetup;
use super::{Error, Launch, Plan, PlanSummary, Starting, failed, processes};

/// How soon init closes its copy of a socket that the box has closed without using it.
const PRUNE_AFTER: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

struct LandlockPlan {
    abi: i32,
    setup: RunSetup,
    enforced: Arc<EnforcedRules>,
    summary: PlanSummary,
}

pub fn plan(policy: &Policy, scratch: &Path) -> Result<impl Plan + use<>, Error> {
    let abi = sys::landlock_abi();
    check_machine(abi)?;
    let setup = RunSetup::new(policy, scratch)?;
    let (enforced, summary) = EnforcedRules::new(policy, &setup.temp, &setup.generated)?;
    let summary = PlanSummary { mount_points: setup.mount_points(), ..summary };
    Ok(LandlockPlan { abi, setup, enforced: Arc::new(enforced), summary })
}

fn check_machine(abi: i32) -> Result<(), Error> {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let (promise, cause) = if abi < ruleset::ABI_MINIMUM {
        (
            "no read or write outside the grants",
            "this kernel has no usable Landlock; use Linux 5.19 or later with it enabled",
        )
    } else if !std::fs::read_link("/proc/self").is_ok_and(|pid| pid == Path::new(&std::process::id().to_string())) {
        ("nothing outliving the launcher", "/proc does not list our own processes; mount it")
    } else if scope.trim().parse().is_ok_and(|scope: u8| scope > 1) {
        ("no network but the listed hosts", "Yama hides the box's calls from us; set kernel.yama.ptrace_scope=1")
    } else {
        return Ok(());
    };
    Err(Error::LandlockUnusable { promise, cause })
}

impl Plan for LandlockPlan {
    fn summary(&self) -> &PlanSummary {
        &self.summary
    }

    fn launch(&self, policy: &Policy, launch: Launch<'_>) -> Result<Starting, Error> {
        self.setup.launch(policy, &launch, |init: Init<'_>, channel, terminal| {
            let mut rules = self.enforced.rules();
            rules.extend(terminal.map(|pty| (pty, Access::Write)));
            let reports = || channel.try_clone().map_err(failed("talk to the launcher"));
            let sockets = Arc::new(SocketBroker::new(&policy.network, &self.setup, self.enforced.clone(), reports()?));
            let tracer = policy.trace.then(reports).transpose()?.map(Tracer::new);
            let mut hooks =
                LandlockHooks { plan: self, rules, sockets, tracer, listener_passing: ListenerPassing::new()? };
            init.report_ready()?;
            let child = init.start(|| Ok((self.setup.command.clone(), || hooks.confine())))?;
            init.run_until_exit(child, &mut hooks)
        })
    }
}

struct LandlockHooks<'a> {
    plan: &'a LandlockPlan,
    rules: Vec<(PathBuf, Access)>,
    sockets: Arc<SocketBroker>,
    tracer: Option<Tracer>,
    listener_passing: ListenerPassing,
}

impl LandlockHooks<'_> {
    /// Restricts the calling process, which is about to become the command.
    fn confine(&self) -> Result<(), Error> {
        // This ends the command even if init and the launcher are both killed.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
            .map_err(failed("tie the command to init"))?;
        drop_capabilities()?;
        ruleset::restrict(&self.rules, Tcp::NoConnecting)?;
        let mut calls = filter::notified_calls(self.plan.abi).map_err(seccomp::failure)?;
        calls.extend(self.tracer.iter().flat_map(|_| trace::calls()));
        self.listener_passing.install_for(calls)?;
        self.listener_passing.await_init()?;
        // This filter must come second, because it forbids installing a listener.
        filter::denylist(self.plan.abi).and_then(seccomp::Denylist::apply).map_err(seccomp::failure)
    }
}

impl InitHooks for LandlockHooks<'_> {
    fn after_fork(&mut self) -> Result<(), Error> {
        // Init makes calls on the box's behalf, so it must have no more privileges than the box.
        sys::capabilities::keep_only(&[]).map_err(failed("drop init's capabilities"))?;
        let (enforced, sockets, tracer) = (self.plan.enforced.clone(), self.sockets.clone(), self.tracer.take());
        let Some(listener) = self.listener_passing.take()? else { return Ok(()) };
        self.listener_passing.serve(move || serve(&listener, &enforced, &sockets, tracer))
    }

    fn signal_all(&self, signal: Signal) {
        processes::signal_box(signal);
    }
}

fn serve(listener: &Arc<Listener>, enforced: &EnforcedRules, sockets: &Arc<SocketBroker>, mut tracer: Option<Tracer>) {
    loop {
        let mut fds = [PollFd::new(listener, PollFlags::IN)];
        match poll(&mut fds, sockets.holds_any().then_some(&PRUNE_AFTER)) {
            Ok(0) => sockets.prune_closed(),
            Ok(_) if !fds[0].revents().contains(PollFlags::IN) => return,
            Ok(_) => {
                // The caller may have been interrupted or killed meanwhile.
                if let Ok(caller) = listener.receive().map(|call| Caller { listener: listener.clone(), call })
                    && !tracer.as_mut().is_some_and(|tracer| tracer.handle(&caller))
                {
                    dispatch(caller, enforced, sockets);
                }
            }
            Err(_) => {}
        }
    }
}

fn dispatch(caller: Caller, enforced: &EnforcedRules, sockets: &Arc<SocketBroker>) {
    let answer = match caller.call.number {
        libc::SYS_socket => sockets.create(&caller),
        libc::SYS_bind => sockets.bind(),
        libc::SYS_listen => sockets.listen(&caller),
        libc::SYS_connect => {
            // This gets a thread, because it may block on a server in the box whose own call is waiting for init.
            let (waiting, sockets) = (caller.clone(), sockets.clone());
            match std::thread::Builder::new().spawn(move || waiting.answer(sockets.connect(&waiting))) {
                Ok(_) => return,
                Err(_) => Err(rustix::io::Errno::AGAIN),
            }
        }
        libc::SYS_getxattr | libc::SYS_lgetxattr => file_calls::read_xattr(&caller, enforced),
        // A process that is not dumpable would hide its memory from init, so this only pretends to succeed.
        libc::SYS_prctl => Ok(Response::Done),
        libc::SYS_ioctl => pty_calls::open_peer(&caller),
        _ => file_calls::change(&caller, enforced).unwrap_or_else(|| process_calls::check(&caller)),
    };
    caller.answer(answer);
}
