//! `ralph-box --services COMMAND`: inside a box, starts the services and becomes the command.
//!
//! Each service has a keeper, which holds its output and learns how it ends. The keepers are orphans in sessions of
//! their own, so the command has no child that it did not start, and the terminal's signals pass them by.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, IsTerminal, PipeReader, PipeWriter, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use rustix::process::{Pid, WaitOptions};

use super::Error;
use crate::config::work::Order;
use crate::report;

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
const INTERVAL: Duration = Duration::from_millis(20);
/// How long a service's last output may take to reach its log.
const SETTLING: Duration = Duration::from_millis(200);
/// A log starts again at this size, since the temp folder may be in memory.
const MOST_LOG: u64 = 1 << 20;
const LAST_LINES: usize = 10;

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("can't run on macOS, where a box can't reach its own ports; start it outside, and use --host-port {0}")]
    NoLoopback(u16),
    #[error("can't have port {0}, which another service or --host-port has; give one of the two another number")]
    Taken(u16),
    #[error(
        "can't have port {0}, which is in use, and only full isolation has a private loopback; free it, or choose another"
    )]
    TakenOnHost(u16),
    #[error("could not be started: {0}; check its folder, and the limits on processes")]
    Start(#[from] io::Error),
    #[error("ended ({0}) before it was ready; check its `run`")]
    Ended(String),
    #[error("did not answer on port {0} within {1}; check its `run` and `port`, or raise its `timeout`")]
    Silent(u16, humantime::Duration),
    #[error("did not pass its `ready` within {0}; check that, or raise its `timeout`")]
    Unready(humantime::Duration),
}

pub fn run(words: &[OsString]) -> Result<u8, Error> {
    let config = std::env::var(Order::VARIABLE).ok().and_then(|text| serde_json::from_str::<Vec<Order>>(&text).ok());
    let (Some(config), Some((program, arguments))) = (config, words.split_first()) else {
        return Err(Error::Flags("--services is the launcher's own; list services in .ralph-box.toml".into()));
    };
    if let Err((order, fault)) = start_all(&config) {
        explain(order, &fault);
        return Ok(125);
    }
    let cause = Command::new(program).args(arguments).env_remove(Order::VARIABLE).exec();
    let error = sandbox::Error::from_exec(program, cause);
    report::print(&error);
    Ok(error.status())
}

fn start_all(config: &[Order]) -> Result<(), (&Order, Fault)> {
    for (place, order) in config.iter().enumerate() {
        check_port(order.port, &config[..place]).map_err(|fault| (order, fault))?;
    }
    let starting = config.iter().map(|order| Starting::new(order).map_err(|cause| (order, cause.into())));
    let mut all = starting.collect::<Result<Vec<_>, _>>()?;
    loop {
        all.iter_mut().try_for_each(|service| service.look().map_err(|fault| (service.order, fault)))?;
        if all.iter().all(|service| service.is_ready) {
            return Ok(());
        }
        sleep(INTERVAL);
    }
}

/// Another listener would answer in the service's place.
fn check_port(port: u16, earlier: &[Order]) -> Result<(), Fault> {
    let is_taken = |&address| TcpListener::bind((address, port)).is_err_and(|why| why.kind() == ErrorKind::AddrInUse);
    if cfg!(target_os = "macos") {
        Err(Fault::NoLoopback(port))
    } else if earlier.iter().any(|order| order.port == port) {
        Err(Fault::Taken(port))
    } else if LOOPBACK.iter().any(is_taken) {
        Err(if has_namespaces() { Fault::Taken(port) } else { Fault::TakenOnHost(port) })
    } else {
        Ok(())
    }
}

/// Only there is the box's init pid 1.
fn has_namespaces() -> bool {
    rustix::process::getppid().is_some_and(Pid::is_init)
}

fn explain(order: &Order, fault: &Fault) {
    let name = &order.name;
    report::print(format_args!("the service {name} {fault}"));
    if let Fault::Ended(_) | Fault::Silent(..) | Fault::Unready(_) = fault {
        print_last_lines(order);
        if !has_namespaces() {
            report::print(format_args!(
                "the landlock backend has no System V IPC, which PostgreSQL needs, and no /dev/shm or UDP; \
                if {name} needs one: --isolation full"
            ));
        }
    }
}

fn print_last_lines(order: &Order) {
    let log = fs::read(log_of(order)).unwrap_or_default();
    let log = String::from_utf8_lossy(&log);
    let lines: Vec<&str> = log.lines().filter(|line| !line.trim().is_empty()).collect();
    for line in &lines[lines.len().saturating_sub(LAST_LINES)..] {
        report::print(format_args!("{}: {}", order.name, line.chars().take(500).collect::<String>()));
    }
}

fn log_of(order: &Order) -> PathBuf {
    std::env::temp_dir().join(format!("service-{}.log", order.port))
}

fn shell(order: &Order, text: &str) -> Command {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", text]).current_dir(&order.folder).env_remove(Order::VARIABLE).stdin(Stdio::null());
    shell
}

struct Starting<'a> {
    order: &'a Order,
    deadline: Instant,
    /// Where the keeper says how the service failed.
    failure: PipeReader,
    /// Its `ready`, while that runs.
    probe: Option<Child>,
    has_answered: bool,
    is_ready: bool,
}

impl<'a> Starting<'a> {
    fn new(order: &'a Order) -> io::Result<Self> {
        let (failure, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&failure, true)?;
        let keeper = || {
            let how = match keep(order, &writer) {
                // It may have gone into the background.
                Ok(status) if status.success() => return 0,
                Ok(status) => status.to_string(),
                Err(cause) => cause.to_string(),
            };
            // With no reader, the command has started. It may be drawing on the terminal.
            if (&writer).write_all(how.as_bytes()).is_err() && !io::stderr().is_terminal() {
                report::print(format_args!("the service {} ended ({how}); the command goes on without it", order.name));
                print_last_lines(order);
            }
            0
        };
        let orphan = || sys::fork(keeper).err().map_or(0, |cause| cause.raw_os_error().unwrap_or(libc::EAGAIN));
        let parent = rustix::process::waitpid(Some(sys::fork(orphan)?), WaitOptions::empty())?;
        if let Some(errno @ 1..) = parent.and_then(|(_, status)| status.exit_status()) {
            return Err(io::Error::from_raw_os_error(errno));
        }
        let deadline = Instant::now() + order.timeout;
        Ok(Self { order, deadline, failure, probe: None, has_answered: false, is_ready: false })
    }

    fn look(&mut self) -> Result<(), Fault> {
        let Order { port, timeout, .. } = *self.order;
        let mut how = [0; 256];
        if let Ok(length @ 1..) = self.failure.read(&mut how) {
            return Err(Fault::Ended(String::from_utf8_lossy(&how[..length]).into()));
        }
        let answers = |&address| TcpStream::connect_timeout(&(address, port).into(), SETTLING).is_ok();
        self.has_answered = self.has_answered || LOOPBACK.iter().any(answers);
        self.is_ready = self.is_ready || self.has_answered && self.passes_probe()?;
        if self.is_ready || Instant::now() < self.deadline {
            return Ok(());
        }
        Err(if self.has_answered { Fault::Unready(timeout.into()) } else { Fault::Silent(port, timeout.into()) })
    }

    fn passes_probe(&mut self) -> io::Result<bool> {
        let Some(text) = &self.order.ready else { return Ok(true) };
        let mut probe = match self.probe.take() {
            Some(running) => running,
            None => {
                let log = open_log(self.order)?;
                shell(self.order, text).stdout(log.try_clone()?).stderr(log).spawn()?
            }
        };
        let status = probe.try_wait()?;
        self.probe = status.is_none().then_some(probe);
        Ok(status.is_some_and(|status| status.success()))
    }
}

fn open_log(order: &Order) -> io::Result<File> {
    File::options().append(true).create(true).open(log_of(order))
}

/// The keeper's work. Returns once the service has failed, or has succeeded and nothing holds its output.
fn keep(order: &Order, failure: &PipeWriter) -> io::Result<ExitStatus> {
    rustix::process::setsid()?;
    sys::close_all_but(&[failure.as_fd()])?;
    // So that the other end of a pipe sees the command close it.
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null).and(rustix::stdio::dup2_stdout(&null))?;
    let (log, (output, writer)) = (open_log(order)?, io::pipe()?);
    let copier = thread::Builder::new().spawn(move || copy(output, log))?;
    // In a group of its own, so that its `kill 0` spares the keeper.
    let mut service = shell(order, &order.run).stdout(writer.try_clone()?).stderr(writer).process_group(0).spawn()?;
    let status = service.wait()?;
    if status.success() {
        let _ = copier.join();
    } else {
        // Also lets the end of the box, which kills us both, pass for no failure.
        sleep(SETTLING);
    }
    Ok(status)
}

/// A log that can't be written must not stall the service.
fn copy(mut output: PipeReader, mut log: File) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = output.read(&mut buffer) {
        if log.metadata().is_ok_and(|file| file.len() >= MOST_LOG) {
            let _ = log.set_len(0);
        }
        let _ = log.write_all(&buffer[..length]);
    }
}
