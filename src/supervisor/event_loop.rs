//! The supervisor's main loop. It waits for the box, signals, the parent process, file changes, requests and timers.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Pid;
use sandbox::{Event, ExitStatus, InitRequest, LimitExceeded, PathAccess, Running};
use serde::Serialize;
use serde_json::json;
use sys::{Caught, Signals};

use super::host_updates::HostUpdates;
use super::listening;
use super::monitor::FileMonitor;
use super::offers::Offer;
use super::parent::Parent;
use super::proxy_process::ProxyProcess;
use super::terminal::Relay;
use super::traffic::TrafficLog;
use super::{Error, RunLog, failed};
use crate::report::{Level, Reporter};
use crate::state::live::{ControlRequest, Reply, Status};

/// How long a command has to exit after SIGTERM, before the box is killed.
const GRACE: Duration = Duration::from_secs(5);
/// How often the token budget is checked.
const BUDGET_INTERVAL: Duration = Duration::from_millis(200);
/// How often to look for new servers and links.
pub const OFFER_INTERVAL: Duration = Duration::from_secs(2);
/// How long an agent has to print its last output once the token budget is spent.
const BUDGET_GRACE: Duration = Duration::from_secs(2);

pub struct Supervisor<'a> {
    pub running: &'a Running,
    pub signals: &'a Signals,
    pub parent: Option<Parent>,
    pub relay: Option<&'a Relay>,
    pub reporter: &'a Reporter,
    /// When to take the next step in ending the box, if there is a time limit or it has been asked to end.
    pub deadline: Option<Instant>,
    /// Whether this box is a step of a loop. The loop gets the terminal's signals itself, and sends SIGTERM to end the
    /// box.
    pub is_step: bool,
    pub record: &'a RunLog,
    pub traffic: &'a TrafficLog,
    pub proxy: &'a mut ProxyProcess,
    pub updates: Option<&'a HostUpdates<'a>>,
    pub seen: &'a mut RunState,
    pub init: Pid,
    /// When to look for new servers and links, if a user is there to hear of them.
    pub next_offer_scan: Option<Instant>,
}

/// What the supervisor has learnt about the run so far.
#[derive(Default)]
pub struct RunState {
    /// The limit that the box has exceeded, if any.
    pub excess: Option<LimitExceeded>,
    /// The paths that the command has tried to use, for `--trace`.
    pub looks: Vec<PathAccess>,
    /// Why the launcher ended the box, if it was not for exceeding a limit.
    pub reason: Option<&'static str>,
    /// Whether the launcher has forwarded a SIGTSTP, and so expects the command to stop.
    asked_to_stop: bool,
    /// Whether the command has been sent SIGTERM to end the box.
    asked_to_end: bool,
    is_out_of_tokens: bool,
}

impl Supervisor<'_> {
    /// Serves the box until it ends. Returns the command's status, or `None` if the box has to end because the
    /// launcher's parent has.
    pub fn serve(mut self, monitor: &mut FileMonitor) -> Result<Option<ExitStatus>, Error> {
        loop {
            let left = self.check_token_budget().into_iter().chain(self.check_deadline()).chain(self.check_offers());
            let timeout =
                monitor.interval().into_iter().chain(left).min().and_then(|interval| Timespec::try_from(interval).ok());
            let watched = [
                Some(self.running.as_fd()),
                Some(self.signals.as_fd()),
                self.parent.as_ref().map(Parent::as_fd),
                monitor.fd(),
                Some(self.record.control_socket.as_fd()),
                self.updates.and_then(HostUpdates::fd),
            ];
            let mut fds: Vec<PollFd<'_>> =
                watched.iter().flatten().map(|&fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            fds.extend(self.proxy.listeners());
            match poll(&mut fds, timeout.as_ref()) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(cause) => return Err(failed("wait for the box")(cause)),
            }
            let mut ready = fds.iter().map(|fd| !fd.revents().is_empty());
            let [has_event, _, orphaned, _, asked, has_update] =
                watched.map(|fd| fd.is_some() && ready.next() == Some(true));
            // The remaining descriptors are the proxy's listeners. The proxy starts with the first connection.
            if ready.any(|is_ready| is_ready) {
                self.proxy.start().map_err(failed("start the proxy"))?;
            }
            for update in self.updates.filter(|_| has_update).map(HostUpdates::read).unwrap_or_default() {
                match update {
                    // The box must not go on with hosts that the new rules take away.
                    Ok(hosts) => {
                        self.proxy.replace_hosts(hosts).map_err(failed("apply the rules from --control-fd"))?
                    }
                    Err(problem) => {
                        self.reporter.say(Level::Warning, format_args!("{problem}; the rules are unchanged"))
                    }
                }
            }

            monitor.read_events().map_err(failed("start the guards"))?;
            while let Some(caught) = self.signals.next() {
                self.forward_signal(&caught);
            }
            if asked {
                self.record.control_socket.serve(|ask| self.answer(ask));
            }
            if has_event {
                match self.running.next_event()? {
                    Event::Ended(status) => return Ok(Some(status)),
                    Event::Stopped(signal) => self.stop(signal),
                    Event::Refused(what) => self.traffic.note_refusal(&what),
                    Event::PathAccessed(look) => self.seen.looks.push(look),
                    Event::Call(number, call) => {
                        monitor.forward_call(number, call).map_err(failed("start the guards"))?
                    }
                    Event::NoListener(cause) => self.reporter.say(Level::Warning, no_listener(&cause)),
                    Event::Exceeded(excess) => self.seen.excess = Some(excess),
                    Event::Descriptor | Event::Ready | Event::Failed { .. } | Event::Forbidden { .. } => {}
                }
            }
            if orphaned {
                self.reporter.say(
                    Level::Warning,
                    "ended the box, because the parent process has ended; to outlive it: --keep-running",
                );
                self.seen.reason = Some("parent");
                return Ok(None);
            }
        }
    }

    /// Sets a deadline once the token budget is spent. By then the proxy is already refusing requests to the models.
    /// Returns the time until the next check, or `None` if there is no budget.
    fn check_token_budget(&mut self) -> Option<Duration> {
        let tokens = self.traffic.traffic().usage.tokens.total;
        // A loop's check may start with no tokens left, and need none.
        if self.proxy.network().meter?.is_spent(tokens)?
            && tokens > 0
            && !std::mem::replace(&mut self.seen.is_out_of_tokens, true)
        {
            self.seen.reason = Some("tokens");
            self.deadline = self.deadline.into_iter().chain([Instant::now() + BUDGET_GRACE]).min();
        }
        Some(BUDGET_INTERVAL)
    }

    /// Calls [`Self::end`] if the deadline has passed. Returns the time until the next deadline, if there is one.
    fn check_deadline(&mut self) -> Option<Duration> {
        let now = Instant::now();
        if self.deadline.take_if(|deadline| *deadline <= now).is_some() {
            self.seen.excess = self
                .seen
                .excess
                .or((!self.seen.asked_to_end && !self.seen.is_out_of_tokens).then_some(LimitExceeded::Timeout));
            self.end();
        }
        self.deadline.map(|deadline| deadline.saturating_duration_since(now))
    }

    /// Returns the time until the next look, if there is one.
    fn check_offers(&mut self) -> Option<Duration> {
        let now = Instant::now();
        if self.next_offer_scan? <= now {
            self.look_for_offers();
            self.next_offer_scan = Some(now + OFFER_INTERVAL);
        }
        Some(self.next_offer_scan?.saturating_duration_since(now))
    }

    fn look_for_offers(&self) {
        let links = self.traffic.agent_files.iter().flat_map(|files| files.new_links()).map(Offer::Link);
        let ports = self.proxy.known_ports().map(|known| &listening::ports(self.init) - &known).unwrap_or_default();
        self.traffic.offers.remove(|offer| matches!(offer, Offer::Port(port) if !ports.contains(port)));
        links.chain(ports.into_iter().take(10).map(Offer::Port)).for_each(|offer| self.traffic.offer(offer));
    }

    /// Sends the command SIGTERM and gives it time to exit. If it is called a second time, it kills the box.
    fn end(&mut self) {
        if std::mem::replace(&mut self.seen.asked_to_end, true) {
            return self.running.request(InitRequest::End);
        }
        self.running.request(InitRequest::Signal { number: SIGTERM as i32, group: true });
        self.deadline = Some(Instant::now() + GRACE);
    }

    fn answer(&mut self, ask: ControlRequest) -> Reply {
        match ask {
            ControlRequest::Status => {
                self.look_for_offers();
                let offers = self.traffic.offers.all().iter().map(Offer::advice).collect();
                Reply::Status(Status { offers, ..self.record.status(self.traffic.traffic().refusals) }.into())
            }
            ControlRequest::Publish(port) => {
                let opened = self.proxy.publish(port);
                self.note_port("publish", &port, opened)
            }
            ControlRequest::HostPort(port) => {
                let opened = self.proxy.open_host_port(port);
                self.note_port("host_port", &port, opened)
            }
            ControlRequest::Refuse(target) => {
                self.proxy.refuse(target);
                Reply::Done
            }
            ControlRequest::StopAfterIteration => Reply::Refused("it is not a loop".into()),
            ControlRequest::Allow(text) => self.record.allow(&text, &self.proxy.network().clone(), |rule| {
                self.traffic.offers.remove(|it| matches!(it, Offer::Host { target, .. } if rule.opens(target)));
                self.traffic.tell_agent(&format!("the user has allowed {rule}"));
                self.proxy.allow(rule);
            }),
            ControlRequest::Stop => {
                self.reporter.say(Level::Warning, "ending the box, as `ralph-box stop` asks");
                self.seen.reason = Some("stop");
                self.end();
                Reply::Done
            }
        }
    }

    fn note_port(&self, key: &str, port: &impl Serialize, opened: Result<(), String>) -> Reply {
        opened.map_or_else(Reply::Refused, |()| {
            self.record.log.record("port", json!({key: port}));
            Reply::Done
        })
    }

    fn forward_signal(&mut self, caught: &Caught) {
        match (caught.signal, self.relay) {
            (SIGWINCH, Some(relay)) => relay.resize(),
            (SIGCONT, Some(relay)) => relay.resume(),
            (SIGTERM, _) if self.is_step => self.end(),
            (SIGINT | SIGHUP | SIGQUIT, _) if self.is_step => {}
            (signal, _) => {
                self.seen.asked_to_stop |= signal == SIGTSTP;
                self.running.request(InitRequest::Signal { number: signal as i32, group: caught.from_terminal });
            }
        }
    }

    /// Stops the launcher because the command has stopped, so that the shell sees a stopped job.
    ///
    /// Without a terminal, this happens only after a SIGTSTP from outside. Otherwise an unattended box could stop
    /// itself in order to stop its guards.
    fn stop(&mut self, signal: i32) {
        if !std::mem::take(&mut self.seen.asked_to_stop) && self.relay.is_none() {
            return;
        }
        self.running.request(InitRequest::Pause);
        if self.relay.is_some_and(Relay::suspend) {
            // The terminal was raw, so Ctrl-Z sent no signal to the script or pipeline around us. Send it now, and
            // discard our own copy of it.
            let _ = rustix::process::kill_current_process_group(rustix::process::Signal::TSTP);
            while self.signals.next().is_some() {}
        }
        sys::take_default_action(signal);
        if let Some(relay) = self.relay {
            relay.resume();
        }
        self.running.request(InitRequest::Resume);
    }
}

/// Returns the warning for a box without a seccomp listener. A process can have only one listener, and WSL2's mirrored
/// networking already uses it.
fn no_listener(cause: &str) -> String {
    format!(
        "cannot get a seccomp listener ({cause}), so the box can't remove or replace a guarded file, and git fails when \
         it has to; to avoid that: --copy, or --guards git with --rw .git/config"
    )
}
