//! Isolation on Linux with no namespace. Landlock confines the files. Seccomp hands init the calls that Landlock
//! does not govern, and init decides them and makes them on its own copy of their arguments.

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
use sys::{Answer, Listener};

use self::plan::Grants;
use self::socket_calls::Sockets;
use super::init::{Init, Isolation};
use super::linux::caller::Caller;
use super::linux::listener_passing::ListenerPassing;
use super::linux::ruleset::{self, Access, Tcp};
use super::linux::trace::{self, Tracer};
use super::linux::{drop_capabilities, seccomp};
use super::no_namespaces::Layout;
use super::{Error, Launch, Plan, PlanSummary, Starting, failed, processes};

/// How soon init lets go of a socket that the box has closed without using it.
const TIDY_AFTER: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

struct LandlockPlan {
    abi: i32,
    layout: Layout,
    grants: Arc<Grants>,
    summary: PlanSummary,
}

pub fn plan(policy: &Policy, scratch: &Path) -> Result<impl Plan + use<>, Error> {
    let abi = sys::landlock_abi();
    check_machine(abi)?;
    let layout = Layout::new(policy, scratch)?;
    let (grants, summary) = Grants::new(policy, &layout.temp, &layout.generated)?;
    let summary = PlanSummary { mount_points: layout.mount_points(), ..summary };
    Ok(LandlockPlan { abi, layout, grants: Arc::new(grants), summary })
}

fn check_machine(abi: i32) -> Result<(), Error> {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let (promise, cause) = if abi < ruleset::FIRST_USABLE {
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
    Err(Error::Promise { promise, cause })
}

impl Plan for LandlockPlan {
    fn summary(&self) -> &PlanSummary {
        &self.summary
    }

    fn launch(&self, policy: &Policy, launch: Launch<'_>) -> Result<Starting, Error> {
        self.layout.launch(policy, &launch, |init: Init<'_>, channel, terminal| {
            let mut rules = self.grants.rules();
            rules.extend(terminal.map(|pty| (pty, Access::Write)));
            let reports = || channel.try_clone().map_err(failed("talk to the launcher"));
            let sockets =
                Arc::new(Sockets::new(&policy.network, self.layout.proxy_port, self.grants.clone(), reports()?));
            let tracer = policy.trace.then(reports).transpose()?.map(Tracer::new);
            let mut isolation =
                Supervised { plan: self, rules, sockets, tracer, listener_passing: ListenerPassing::new()? };
            init.announce()?;
            let child = init.start(|| Ok((self.layout.command.clone(), || isolation.confine())))?;
            init.attend(child, &mut isolation)
        })
    }
}

struct Supervised<'a> {
    plan: &'a LandlockPlan,
    rules: Vec<(PathBuf, Access)>,
    sockets: Arc<Sockets>,
    tracer: Option<Tracer>,
    listener_passing: ListenerPassing,
}

impl Supervised<'_> {
    /// Restricts the calling process, which is about to become the command.
    fn confine(&self) -> Result<(), Error> {
        // For the case that init and the launcher are both killed.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
            .map_err(failed("tie the command to init"))?;
        drop_capabilities()?;
        ruleset::restrict(&self.rules, Tcp::NoConnecting)?;
        let mut calls = filter::handed_to_init(self.plan.abi).map_err(seccomp::failure)?;
        calls.extend(self.tracer.iter().flat_map(|_| trace::calls()));
        self.listener_passing.give(calls)?;
        self.listener_passing.await_init()?;
        // Second, because it refuses a listener.
        filter::refusals(self.plan.abi).and_then(seccomp::Refusals::apply).map_err(seccomp::failure)
    }
}

impl Isolation for Supervised<'_> {
    fn settle(&mut self) -> Result<(), Error> {
        // What init does for the box, it does with no more rights than the box's user has.
        sys::capabilities::keep_only(&[]).map_err(failed("drop init's capabilities"))?;
        let (grants, sockets, tracer) = (self.plan.grants.clone(), self.sockets.clone(), self.tracer.take());
        let Some(listener) = self.listener_passing.take()? else { return Ok(()) };
        self.listener_passing.serve(move || serve(&listener, &grants, &sockets, tracer))
    }

    fn signal_all(&self, signal: Signal) {
        processes::signal_box(signal);
    }
}

fn serve(listener: &Arc<Listener>, grants: &Grants, sockets: &Arc<Sockets>, mut tracer: Option<Tracer>) {
    loop {
        let mut fds = [PollFd::new(listener, PollFlags::IN)];
        match poll(&mut fds, sockets.holds_any().then_some(&TIDY_AFTER)) {
            Ok(0) => sockets.tidy(),
            Ok(_) if !fds[0].revents().contains(PollFlags::IN) => return,
            Ok(_) => {
                // The caller may have been interrupted or killed meanwhile.
                if let Ok(caller) = listener.receive().map(|call| Caller { listener: listener.clone(), call })
                    && !tracer.as_mut().is_some_and(|tracer| tracer.answers(&caller))
                {
                    dispatch(caller, grants, sockets);
                }
            }
            Err(_) => {}
        }
    }
}

fn dispatch(caller: Caller, grants: &Grants, sockets: &Arc<Sockets>) {
    let answer = match caller.call.number {
        libc::SYS_socket => sockets.create(&caller),
        libc::SYS_bind => sockets.bind(),
        libc::SYS_listen => sockets.listen(&caller),
        libc::SYS_connect => {
            // It may wait for a server that is itself waiting for an answer.
            let (waiting, sockets) = (caller.clone(), sockets.clone());
            match std::thread::Builder::new().spawn(move || waiting.answer(sockets.connect(&waiting))) {
                Ok(_) => return,
                Err(_) => Err(rustix::io::Errno::AGAIN),
            }
        }
        libc::SYS_getxattr | libc::SYS_lgetxattr => file_calls::read_xattr(&caller, grants),
        // A process that forbids tracing would hide its calls from init too, so it is told that it has.
        libc::SYS_prctl => Ok(Answer::Done),
        libc::SYS_ioctl => pty_calls::open_peer(&caller),
        _ => file_calls::change(&caller, grants).unwrap_or_else(|| process_calls::check(&caller)),
    };
    caller.answer(answer);
}
