//! The launcher's side of the proxy. It starts that process at the box's first connection, so a box that makes none
//! does not wait for it. It then looks up names and renews secrets for it, and takes its reports. If the proxy ends, so
//! does the box.

use std::collections::BTreeSet;
use std::io;
use std::net::{Ipv4Addr, TcpListener, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use policy::{Host, HostPattern, Network, Refusal, Target};
use proxy::ModelHosts;
use proxy::messages::{self, Command, Config, HostRules, MAX_LOOKUPS, RenewalError, Report, Sockets};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sandbox::{InitRequest, Running};
use sys::{Channel, disk};

use super::traffic::TrafficLog;
use crate::config;
use crate::config::ports::Published;
use crate::launch::secrets::Renewable;
use crate::resolve::Interception;

/// How long the proxy has to confirm a new rule, or to exit once its last bytes are out.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// More would not fit in a message, and nobody would wait for them to be tried.
const MAX_ADDRESSES: usize = 256;

/// What the proxy needs besides the rules and the sockets.
#[derive(Default)]
pub struct ProxySettings {
    pub interception: Option<Interception>,
    pub renewables: Vec<Renewable>,
    pub model_hosts: ModelHosts,
    pub asks: bool,
    pub answers_as_srt: bool,
    /// The host's listeners, each with the port of the box to which it leads.
    pub published: Vec<(TcpListener, u16)>,
}

pub struct ProxyProcess {
    /// With the rules and the ports that `allow` has added.
    network: Network,
    /// They go to the proxy when it starts.
    settings: ProxySettings,
    password: Option<String>,
    /// They stay open here, so that no other program gets the box's connections should the proxy end.
    sockets: Sockets,
    traffic: Arc<TrafficLog>,
    running: Arc<Running>,
    started: Option<Started>,
}

struct Started {
    child: Child,
    shared: Arc<Shared>,
    confirmations: mpsc::Receiver<Result<(), String>>,
    /// Once the proxy's reports have ended: what went wrong, if it was not asked to finish.
    failure: mpsc::Receiver<Option<String>>,
}

struct Shared {
    commands: Channel,
    lookups: AtomicUsize,
    is_finishing: AtomicBool,
    renewables: Vec<Renewable>,
    /// The rules and the certificate authorities for the request of a refresh.
    network: Network,
    roots: Vec<PathBuf>,
}

impl ProxyProcess {
    pub fn new(
        network: Network,
        settings: ProxySettings,
        sockets: sandbox::Sockets,
        traffic: Arc<TrafficLog>,
        running: Arc<Running>,
    ) -> Self {
        let sandbox::Sockets { proxy, credentials: password, direct, inside } = sockets;
        let sockets = Sockets { proxy, direct, published: Vec::new(), inside };
        Self { network, settings, password, sockets, traffic, running, started: None }
    }

    /// The ports in the box that the host can reach already, or that are the proxy's. It is `None` if the box shares the
    /// host's network.
    pub fn known_ports(&self) -> Option<BTreeSet<u16>> {
        let own = self.sockets.proxy.local_addr().into_iter().chain(self.network.loopback()).map(|it| it.port());
        self.sockets.inside.as_ref().map(|_| own.chain(self.network.publish.iter().copied()).collect())
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    /// When one of these is readable, [`Self::start`] is due. After that there are none.
    pub fn listeners(&self) -> Vec<PollFd<'_>> {
        let (Sockets { proxy, direct, inside, .. }, published) =
            (&self.sockets, self.settings.published.iter().map(|it| &it.0));
        let listeners = [proxy].into_iter().chain(direct).chain(published).map(AsFd::as_fd);
        let all = listeners.chain(inside.iter().map(|(dns, _)| dns.as_fd())).filter(|_| self.started.is_none());
        all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect()
    }

    pub fn start(&mut self) -> io::Result<()> {
        let ((commands, input), (reports, output)) = (Channel::pair()?, Channel::pair()?);
        // In a process group of its own, the terminal's Ctrl-C and Ctrl-Z do not reach it.
        let child = std::process::Command::new(sys::own_binary()?)
            .arg0("ralph-box")
            .arg(proxy::FLAG)
            .env_clear()
            .current_dir("/")
            .process_group(0)
            .stdin(OwnedFd::from(input))
            .stdout(OwnedFd::from(output))
            .stderr(Stdio::null())
            .spawn()?;
        tracing::debug!(pid = child.id(), "started the proxy");
        let ProxySettings { interception, renewables, model_hosts, asks, answers_as_srt, published } =
            std::mem::take(&mut self.settings);
        let (ca, roots) = interception.map_or((None, Vec::new()), |it| (Some(it.ca), it.roots));
        let (network, password) = (self.network.clone(), self.password.take());
        let (listeners, published) = published.into_iter().unzip();
        self.sockets.published = listeners;
        let expiries = renewables.iter().map(|secret| (secret.name.clone(), secret.expires)).collect();
        let config = Config {
            network,
            expiries,
            model_hosts,
            asks,
            answers_as_srt,
            published,
            ca,
            roots: read_roots(&roots),
            password,
        };
        // If this fails, the proxy has ended or does so now, and the thread below says why.
        if messages::send_setup(&commands, &config, &self.sockets).is_err() {
            let _ = rustix::net::shutdown(&commands, rustix::net::Shutdown::Write);
        }

        // A proxy that has stopped reading must not hold up the supervisor.
        commands.set_timeout(ANSWER_TIMEOUT)?;
        let shared = Arc::new(Shared {
            commands,
            lookups: AtomicUsize::new(0),
            is_finishing: AtomicBool::new(false),
            renewables,
            network: config.network,
            roots,
        });
        let ((confirm, confirmations), (fail, failure)) = (mpsc::sync_channel(1), mpsc::channel());
        self.started = Some(Started { child, shared: shared.clone(), confirmations, failure });
        let (traffic, running) = (self.traffic.clone(), self.running.clone());
        let take_reports = move || {
            let cause = shared.take_reports(&reports, &traffic, &confirm);
            let has_failed = !shared.is_finishing.load(Ordering::Relaxed);
            let _ = fail.send(has_failed.then_some(cause));
            if has_failed {
                running.request(InitRequest::End);
            }
        };
        std::thread::Builder::new().name("proxy reports".into()).spawn(take_reports).map(drop)
    }

    /// Returns once the proxy has the rule.
    pub fn allow(&mut self, rule: HostPattern) {
        self.network.allow.push(rule.clone());
        self.settings.model_hosts.hosts.retain(|host| !rule.covers(host));
        if self.started.is_some() {
            let _ = self.command(&Command::Allow(rule), None);
        }
    }

    /// Returns once the proxy has the rules.
    pub fn replace_hosts(&mut self, hosts: HostRules) -> io::Result<()> {
        let reachable = self.network.loopback();
        hosts.clone().put_in(&mut self.network);
        if self.sockets.inside.is_none() && !reachable.is_subset(&self.network.loopback()) {
            return Err(io::Error::other("without full isolation, a port of this machine can't be closed again"));
        }
        if self.started.is_some() {
            self.command(&Command::Replace(hosts), None).map_err(io::Error::other)
        } else {
            Ok(())
        }
    }

    /// Answers no to the connections that wait for `target`.
    pub fn refuse(&self, target: Target) {
        self.started.iter().for_each(|started| started.shared.commands.send_or_drop(&Command::Refuse(target.clone())));
    }

    pub fn publish(&mut self, port: Published) -> Result<(), String> {
        self.require_own_network()?;
        if self.network.loopback().iter().any(|address| [port.on_host, port.in_box].contains(&address.port())) {
            return Err("--host-port has that port already".into());
        }
        let listener = sandbox::listen((Ipv4Addr::LOCALHOST, port.on_host).into()).map_err(|cause| {
            format!(
                "cannot listen on port {}: {cause}; choose a free one: --publish PORT:{}",
                port.on_host, port.in_box
            )
        })?;
        self.command(&Command::Publish(port.in_box), Some(listener.as_fd()))?;
        self.network.publish.insert(port.in_box);
        self.sockets.published.push(listener);
        Ok(())
    }

    pub fn open_host_port(&mut self, port: u16) -> Result<(), String> {
        self.require_own_network()?;
        let target = Target { host: Host::Address(Ipv4Addr::LOCALHOST.into()), port };
        match self.network.check(&target) {
            Ok(_) => return Ok(()),
            Err(Refusal::Unlisted(_)) => {}
            Err(refusal) => return Err(format!("refused {target}{refusal}")),
        }
        let opened = self.command(&Command::HostPort(port), None);
        opened.map_err(|cause| format!("cannot open port {port} in the box: {cause}"))?;
        config::loopback_rules(port).into_iter().for_each(|rule| self.allow(rule));
        Ok(())
    }

    fn require_own_network(&self) -> Result<(), String> {
        let why = "without full isolation, a box takes ports only when it starts; add the flag there";
        self.sockets.inside.as_ref().map(drop).ok_or_else(|| why.into())
    }

    /// Starts the proxy if necessary, and returns its answer.
    fn command(&mut self, command: &Command, socket: Option<BorrowedFd<'_>>) -> Result<(), String> {
        if self.started.is_none() {
            self.start().map_err(|cause| cause.to_string())?;
        }
        let Started { shared, confirmations, .. } = self.started.as_ref().ok_or("the proxy has not started")?;
        let _ = confirmations.try_recv();
        shared.commands.send(command, socket).map_err(|cause| cause.to_string())?;
        confirmations.recv_timeout(ANSWER_TIMEOUT).map_err(|cause| cause.to_string())?
    }

    /// Call it once the box is gone. The error says why the proxy had ended before that.
    pub fn finish(mut self) -> Result<(), String> {
        // A program may connect, send and exit at once.
        if self.started.is_none() && poll(&mut self.listeners(), Some(&Timespec::default())) != Ok(0) {
            let _ = self.start();
        }
        let Some(Started { mut child, shared, failure, .. }) = self.started else { return Ok(()) };
        shared.is_finishing.store(true, Ordering::Relaxed);
        shared.commands.send_or_drop(&Command::Finish);
        let failure = failure.recv_timeout(proxy::LAST_BYTES + ANSWER_TIMEOUT).ok().flatten();
        let _ = child.kill().and_then(|()| child.wait());
        failure.map_or(Ok(()), Err)
    }
}

impl Shared {
    /// Returns why there are no more.
    fn take_reports(
        self: &Arc<Self>,
        reports: &Channel,
        traffic: &Arc<TrafficLog>,
        confirm: &mpsc::SyncSender<Result<(), String>>,
    ) -> String {
        loop {
            match reports.receive() {
                Ok(Some((Report::LookUp(number, name), _))) => self.look_up(number, name),
                Ok(Some((Report::Renew { name, stale }, _))) => self.renew(name, stale, traffic.clone()),
                Ok(Some((Report::Done(result), _))) => drop(confirm.try_send(result)),
                Ok(Some((Report::Ask(target), _))) if traffic.offers.is_quiet(&target) => {
                    self.commands.send_or_drop(&Command::Refuse(target));
                }
                Ok(Some((Report::Failed(cause), _))) => return cause,
                Ok(Some((report, _))) => traffic.note(report),
                Ok(None) | Err(_) => return "its process has ended".into(),
            }
        }
    }

    /// The proxy asks for each secret only once at a time.
    fn renew(self: &Arc<Self>, name: String, stale: String, traffic: Arc<TrafficLog>) {
        let (shared, asked) = (self.clone(), name.clone());
        let renew = move || {
            let Some(secret) = shared.renewables.iter().find(|secret| secret.name == name) else { return };
            let answer = secret.renew(stale, &shared.network, || read_roots(&shared.roots));
            traffic.note_renewal(&name, answer.as_ref().err());
            let _ = shared.commands.send(&Command::Renewed(name, answer), None);
        };
        if let Err(cause) = std::thread::Builder::new().spawn(renew) {
            let _ =
                self.commands.send(&Command::Renewed(asked, Err(RenewalError::Unavailable(cause.to_string()))), None);
        }
    }

    /// Each lookup has a thread, since the system's resolver blocks.
    fn look_up(self: &Arc<Self>, number: u64, name: String) {
        let shared = self.clone();
        let look_up = move || {
            let found = (name, 0).to_socket_addrs();
            shared.answer(number, found.map(|found| found.take(MAX_ADDRESSES).map(|address| address.ip()).collect()));
        };
        let has_room = self.lookups.fetch_add(1, Ordering::Relaxed) < MAX_LOOKUPS;
        let started =
            if has_room { std::thread::Builder::new().spawn(look_up) } else { Err(io::ErrorKind::WouldBlock.into()) };
        if let Err(cause) = started {
            self.answer(number, Err(cause));
        }
    }

    fn answer(&self, number: u64, addresses: io::Result<Vec<std::net::IpAddr>>) {
        self.lookups.fetch_sub(1, Ordering::Relaxed);
        let _ = self.commands.send(&Command::Addresses(number, addresses.map_err(|cause| cause.to_string())), None);
    }
}

/// The text of each of these files, and of the files in each of these folders.
fn read_roots(roots: &[PathBuf]) -> Vec<String> {
    let in_folder = |folder: &PathBuf| {
        disk::list(folder).unwrap_or_default().into_iter().map(|(name, _)| folder.join(name)).collect::<Vec<_>>()
    };
    let files = roots.iter().cloned().chain(roots.iter().flat_map(in_folder)).filter(|file| file.is_file());
    let texts =
        files.filter_map(|file| std::fs::read(file).ok()).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    // Such a folder may hold private keys too, which the proxy has no use for.
    texts.filter(|text| text.contains("CERTIFICATE-----")).collect()
}
