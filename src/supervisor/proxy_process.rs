//! The launcher's side of the proxy. It starts that process at the box's first connection, so a box that makes none
//! does not wait for it. It then looks up names for it and takes its reports. If the proxy ends, so does the box.

use std::io;
use std::net::ToSocketAddrs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use policy::{HostPattern, Network};
use proxy::messages::{self, Command, Config, MAX_LOOKUPS, Report, Sockets};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sandbox::{InitRequest, Running};
use sys::{Channel, disk};

use super::traffic::TrafficLog;
use crate::resolve::Interception;

/// How long the proxy has to confirm a new rule, or to exit once its last bytes are out.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// More would not fit in a message, and nobody would wait for them to be tried.
const MAX_ADDRESSES: usize = 256;

pub struct ProxyProcess {
    /// With the rules that `allow` has added.
    network: Network,
    interception: Option<Interception>,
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
    confirmations: mpsc::Receiver<()>,
    /// Once the proxy's reports have ended: what went wrong, if it was not asked to finish.
    failure: mpsc::Receiver<Option<String>>,
}

struct Shared {
    commands: Channel,
    lookups: AtomicUsize,
    is_finishing: AtomicBool,
}

impl ProxyProcess {
    /// `published` are the host's listeners that lead into the box.
    pub fn new(
        network: Network,
        interception: Option<Interception>,
        (sockets, published): (sandbox::Sockets, Vec<std::net::TcpListener>),
        traffic: Arc<TrafficLog>,
        running: Arc<Running>,
    ) -> Self {
        let sandbox::Sockets { proxy, credentials: password, direct, inside } = sockets;
        let sockets = Sockets { proxy, direct, published, inside };
        Self { network, interception, password, sockets, traffic, running, started: None }
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    /// When one of these is readable, [`Self::start`] is due. After that there are none.
    pub fn listeners(&self) -> Vec<PollFd<'_>> {
        let Sockets { proxy, direct, published, inside } = &self.sockets;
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
        let (ca, roots) = self.interception.take().map(|it| (it.ca, read_roots(&it.roots))).unzip();
        let (network, password) = (self.network.clone(), self.password.take());
        // If this fails, the proxy has ended or does so now, and the thread below says why.
        let config = Config { network, ca, roots: roots.unwrap_or_default(), password };
        if messages::send_setup(&commands, &config, &self.sockets).is_err() {
            let _ = rustix::net::shutdown(&commands, rustix::net::Shutdown::Write);
        }

        // A proxy that has stopped reading must not hold up the supervisor.
        commands.set_timeout(ANSWER_TIMEOUT)?;
        let shared = Arc::new(Shared { commands, lookups: AtomicUsize::new(0), is_finishing: AtomicBool::new(false) });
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
        if let Some(Started { shared, confirmations, .. }) = &self.started {
            let _ = confirmations.try_recv();
            let _ =
                shared.commands.send(&Command::Allow(rule), None).map(|()| confirmations.recv_timeout(ANSWER_TIMEOUT));
        }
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
        traffic: &TrafficLog,
        confirm: &mpsc::SyncSender<()>,
    ) -> String {
        loop {
            match reports.receive() {
                Ok(Some((Report::LookUp(number, name), _))) => self.look_up(number, name),
                Ok(Some((Report::Allowed, _))) => drop(confirm.try_send(())),
                Ok(Some((Report::Failed(cause), _))) => return cause,
                Ok(Some((report, _))) => traffic.note(report),
                Ok(None) | Err(_) => return "its process has ended".into(),
            }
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
