//! `ralph-box --services COMMAND`: runs inside a box, starts the services, and then executes the command.
//!
//! Each service has a monitor process, which copies its output to a log and waits for it to end. The monitors are
//! started with a double fork and have their own sessions. As a result the command has no child that it did not start,
//! and signals from the terminal do not reach the services.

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
use crate::config::work::ServiceSpec;
use crate::report;

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a service's last output may take to reach its log.
const SETTLE_TIME: Duration = Duration::from_millis(200);
/// A log is emptied when it reaches this size, since the temp folder may be in memory.
const MAX_LOG_SIZE: u64 = 1 << 20;
const LAST_LINES: usize = 10;

#[derive(Debug, thiserror::Error)]
enum ServiceError {
    #[error("can't have port {0}, which another service or --host-port has; give one of the two another number")]
    PortTaken(u16),
    #[error(
        "can't have port {0}, which is in use, and only full isolation has a private loopback; free it, or choose another"
    )]
    PortTakenOnHost(u16),
    #[error("could not be started: {0}; check its folder, and the limits on processes")]
    Start(#[from] io::Error),
    #[error("ended ({0}) before it was ready; check its `run`")]
    Ended(String),
    #[error("did not answer on port {0} within {1}; check its `run` and `port`, or raise its `timeout`")]
    NoAnswer(u16, humantime::Duration),
    #[error("did not pass its `ready` within {0}; check that, or raise its `timeout`")]
    NotReady(humantime::Duration),
}

pub fn run(words: &[OsString]) -> Result<u8, Error> {
    let specs =
        std::env::var(ServiceSpec::VARIABLE).ok().and_then(|text| serde_json::from_str::<Vec<ServiceSpec>>(&text).ok());
    let (Some(specs), Some((program, arguments))) = (specs, words.split_first()) else {
        return Err(Error::Flags("--services is for ralph-box's own use; list services in .ralph-box.toml".into()));
    };
    if let Err((spec, error)) = start_all(&specs) {
        report_failure(spec, &error);
        return Ok(125);
    }
    let cause = Command::new(program).args(arguments).env_remove(ServiceSpec::VARIABLE).exec();
    let error = sandbox::Error::from_exec(program, cause);
    report::print(&error);
    Ok(error.status())
}

fn start_all(specs: &[ServiceSpec]) -> Result<(), (&ServiceSpec, ServiceError)> {
    for (index, spec) in specs.iter().enumerate() {
        check_port(spec.port, &specs[..index]).map_err(|error| (spec, error))?;
    }
    let starting = specs.iter().map(|spec| StartingService::new(spec).map_err(|cause| (spec, cause.into())));
    let mut all = starting.collect::<Result<Vec<_>, _>>()?;
    loop {
        all.iter_mut().try_for_each(|service| service.poll().map_err(|error| (service.spec, error)))?;
        if all.iter().all(|service| service.is_ready) {
            return Ok(());
        }
        sleep(POLL_INTERVAL);
    }
}

/// Fails if the port is in use, since another listener would make the service look ready.
fn check_port(port: u16, earlier: &[ServiceSpec]) -> Result<(), ServiceError> {
    let is_taken = |&address| TcpListener::bind((address, port)).is_err_and(|why| why.kind() == ErrorKind::AddrInUse);
    if earlier.iter().any(|spec| spec.port == port) {
        Err(ServiceError::PortTaken(port))
    } else if LOOPBACK.iter().any(is_taken) {
        Err(if has_namespaces() { ServiceError::PortTaken(port) } else { ServiceError::PortTakenOnHost(port) })
    } else {
        Ok(())
    }
}

/// Whether this is full isolation, the only backend in which our parent, the box's init, is pid 1.
fn has_namespaces() -> bool {
    rustix::process::getppid().is_some_and(Pid::is_init)
}

fn report_failure(spec: &ServiceSpec, error: &ServiceError) {
    let name = &spec.name;
    report::print(format_args!("the service {name} {error}"));
    if let ServiceError::Ended(_) | ServiceError::NoAnswer(..) | ServiceError::NotReady(_) = error {
        print_last_lines(spec);
        if cfg!(target_os = "macos") {
            report::print(
                "a box has no /tmp, and no shared memory, which PostgreSQL needs; to allow that: --macos-allow shared-memory",
            );
        } else if !has_namespaces() {
            report::print(
                "the landlock backend has no /tmp, no UDP and no System V IPC, which PostgreSQL needs; \
                 for full isolation, see: ralph-box doctor",
            );
        }
    }
    let (typed, port) = (report::typed(name.as_ref(), "/".as_ref()), spec.port);
    report::print(format_args!(
        "to run without it: --no-service {typed}; to use one that runs outside, add: --host-port {port}"
    ));
}

fn print_last_lines(spec: &ServiceSpec) {
    let log = fs::read(log_path(spec)).unwrap_or_default();
    let log = String::from_utf8_lossy(&log);
    let lines: Vec<&str> = log.lines().filter(|line| !line.trim().is_empty()).collect();
    for line in &lines[lines.len().saturating_sub(LAST_LINES)..] {
        report::print(format_args!("{}: {}", spec.name, line.chars().take(500).collect::<String>()));
    }
}

fn log_path(spec: &ServiceSpec) -> PathBuf {
    std::env::temp_dir().join(format!("service-{}.log", spec.port))
}

fn shell(spec: &ServiceSpec, text: &str) -> Command {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", text]).current_dir(&spec.folder).env_remove(ServiceSpec::VARIABLE).stdin(Stdio::null());
    shell
}

struct StartingService<'a> {
    spec: &'a ServiceSpec,
    deadline: Instant,
    /// The pipe on which the monitor reports how the service failed.
    failure: PipeReader,
    /// The service's `ready` command, while it is running.
    probe: Option<Child>,
    has_answered: bool,
    is_ready: bool,
}

impl<'a> StartingService<'a> {
    fn new(spec: &'a ServiceSpec) -> io::Result<Self> {
        let (failure, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&failure, true)?;
        let monitor = || {
            let how = match monitor_service(spec, &writer) {
                // Success is not reported, since the service may have put itself in the background.
                Ok(status) if status.success() => return 0,
                Ok(status) => status.to_string(),
                Err(cause) => cause.to_string(),
            };
            // The write fails once the command has started, because exec closes the pipe. Print the failure then, but
            // not on a terminal, where the command may be drawing.
            if (&writer).write_all(how.as_bytes()).is_err() && !io::stderr().is_terminal() {
                report::print(format_args!("the service {} ended ({how}); the command goes on without it", spec.name));
                print_last_lines(spec);
            }
            0
        };
        let orphan = || sys::fork(monitor).err().map_or(0, |cause| cause.raw_os_error().unwrap_or(libc::EAGAIN));
        let parent = rustix::process::waitpid(Some(sys::fork(orphan)?), WaitOptions::empty())?;
        if let Some(errno @ 1..) = parent.and_then(|(_, status)| status.exit_status()) {
            return Err(io::Error::from_raw_os_error(errno));
        }
        let deadline = Instant::now() + spec.timeout;
        Ok(Self { spec, deadline, failure, probe: None, has_answered: false, is_ready: false })
    }

    fn poll(&mut self) -> Result<(), ServiceError> {
        let ServiceSpec { port, timeout, .. } = *self.spec;
        let mut how = [0; 256];
        if let Ok(length @ 1..) = self.failure.read(&mut how) {
            return Err(ServiceError::Ended(String::from_utf8_lossy(&how[..length]).into()));
        }
        let answers = |&address| TcpStream::connect_timeout(&(address, port).into(), SETTLE_TIME).is_ok();
        self.has_answered = self.has_answered || LOOPBACK.iter().any(answers);
        self.is_ready = self.is_ready || self.has_answered && self.passes_probe()?;
        if self.is_ready || Instant::now() < self.deadline {
            return Ok(());
        }
        Err(if self.has_answered {
            ServiceError::NotReady(timeout.into())
        } else {
            ServiceError::NoAnswer(port, timeout.into())
        })
    }

    fn passes_probe(&mut self) -> io::Result<bool> {
        let Some(text) = &self.spec.ready else { return Ok(true) };
        let mut probe = match self.probe.take() {
            Some(running) => running,
            None => {
                let log = open_log(self.spec)?;
                shell(self.spec, text).stdout(log.try_clone()?).stderr(log).spawn()?
            }
        };
        let status = probe.try_wait()?;
        self.probe = status.is_none().then_some(probe);
        Ok(status.is_some_and(|status| status.success()))
    }
}

fn open_log(spec: &ServiceSpec) -> io::Result<File> {
    File::options().append(true).create(true).open(log_path(spec))
}

/// Runs the service, in the monitor process. Returns when the service has failed, or when it has succeeded and every
/// process has closed its output.
fn monitor_service(spec: &ServiceSpec, failure: &PipeWriter) -> io::Result<ExitStatus> {
    rustix::process::setsid()?;
    sys::close_all_but(&[failure.as_fd()])?;
    // Let go of standard input and output, so that the other end of a pipe sees it when the command closes them.
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null).and(rustix::stdio::dup2_stdout(&null))?;
    let (log, (output, writer)) = (open_log(spec)?, io::pipe()?);
    let copier = thread::Builder::new().spawn(move || copy(output, log))?;
    // The service gets its own process group, so that a `kill 0` in it does not kill the monitor.
    let mut service = shell(spec, &spec.run).stdout(writer.try_clone()?).stderr(writer).process_group(0).spawn()?;
    let status = service.wait()?;
    if status.success() {
        let _ = copier.join();
    } else {
        // Wait for the last output. If the service was killed because the box is ending, we are killed during this wait
        // too, and so report no failure.
        sleep(SETTLE_TIME);
    }
    Ok(status)
}

/// Copies a service's output to its log. Write errors are ignored, so that a full disk does not block the service.
fn copy(mut output: PipeReader, mut log: File) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = output.read(&mut buffer) {
        if log.metadata().is_ok_and(|file| file.len() >= MAX_LOG_SIZE) {
            let _ = log.set_len(0);
        }
        let _ = log.write_all(&buffer[..length]);
    }
}
