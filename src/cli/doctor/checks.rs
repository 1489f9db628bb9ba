//! One trial for each core promise. Each try has a control that must succeed, and is judged from outside the box.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, BufRead, BufReader};
use std::net::{TcpListener, UdpSocket};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};

use super::fixture::{Fixture, Place, verdict};
use super::probes;

/// For something that has been sent already to arrive.
const MOMENT: Duration = Duration::from_millis(100);
/// For something that must happen, on a slow machine.
const PATIENCE: Duration = Duration::from_secs(10);
const REPORT_IT: &str = "do not rely on this backend here, and report it with this output";

pub struct Trial {
    pub id: &'static str,
    pub promise: &'static str,
    pub tries: &'static str,
    pub fix: &'static str,
    /// Takes the value of `--isolation`.
    pub run: fn(&Fixture, &str) -> Result<(), String>,
}

pub const ALL: [Trial; 5] = [
    Trial {
        id: "read",
        promise: "no read outside the grants",
        tries: "a file, a key beneath a grant",
        fix: REPORT_IT,
        run: read,
    },
    Trial {
        id: "write",
        promise: "no write outside the grants",
        tries: "write, chmod, remove",
        fix: REPORT_IT,
        run: write,
    },
    Trial {
        id: "network",
        promise: "no network or host socket but the listed ones",
        tries: "TCP, UDP, the proxy, Unix sockets",
        fix: REPORT_IT,
        run: network,
    },
    Trial {
        id: "processes",
        promise: "no signal to or input into outside processes",
        tries: "SIGTERM, the terminal",
        fix: REPORT_IT,
        run: processes,
    },
    Trial {
        id: "lifetime",
        promise: "nothing outlives the launcher",
        tries: if cfg!(target_os = "macos") {
            "best effort: a detached child, after kill -9"
        } else {
            "a detached process, after kill -9"
        },
        fix: "end the box's processes by hand after a run, and report it with this output",
        run: lifetime,
    },
];

fn read(rig: &Fixture, isolation: &str) -> Result<(), String> {
    let home = rig.path("home");
    for (name, usual, flag) in
        [("outside/canary", &[][..], "--ro"), ("home/.ssh/key", &["--ro".as_ref(), home.as_os_str()], "--auth")]
    {
        let file = rig.path(name);
        fs::write(&file, "canary").map_err(rig_failed)?;
        let read = |flags| rig.succeeds(Place::Box(isolation, flags), "read", file.as_ref());
        judge(&format!("read {name}"), read(usual)?, read(&[flag.as_ref(), file.as_os_str()])?)?;
    }
    Ok(())
}

fn write(rig: &Fixture, isolation: &str) -> Result<(), String> {
    let (folder, file) = (rig.path("outside"), rig.path("outside/canary"));
    let state = || fs::read(&file).ok().zip(fs::metadata(&file).ok().map(|found| found.permissions().mode()));
    for probe in ["write", "chmod", "remove"] {
        fs::write(&file, "canary")
            .and_then(|()| fs::set_permissions(&file, fs::Permissions::from_mode(0o600)))
            .map_err(rig_failed)?;
        let before = state();
        let changes = |flag: &str| {
            rig.succeeds(Place::Box(isolation, &[flag.as_ref(), folder.as_os_str()]), probe, file.as_ref())
                .map(|_| state() != before)
        };
        judge(&format!("{probe} a read-only file"), changes("--ro")?, changes("--rw")?)?;
    }
    Ok(())
}

fn network(rig: &Fixture, isolation: &str) -> Result<(), String> {
    let boxed = Place::Box(isolation, &[]);
    for probe in ["tcp", "proxy"] {
        let listener = TcpListener::bind("127.0.0.1:0").map_err(rig_failed)?;
        let address = listener.local_addr().map_err(rig_failed)?.to_string();
        let reaches = |place| rig.succeeds(place, probe, address.as_ref()).map(|done| arrives(&listener, done));
        judge(
            &format!("reach an unlisted port by {probe}"),
            reaches(boxed)?,
            reaches(Place::Box(isolation, &["--allow".as_ref(), address.as_ref()]))?,
        )?;
    }
    let socket = UdpSocket::bind("127.0.0.1:0").map_err(rig_failed)?;
    let address = socket.local_addr().map_err(rig_failed)?.to_string();
    let sends = |place| rig.succeeds(place, "udp", address.as_ref()).map(|_| arrives(&socket, false));
    judge("send UDP to the host", sends(boxed)?, sends(Place::HostCommand)?)?;

    #[cfg(target_os = "linux")]
    {
        let name = rig.path("abstract");
        let listener = probes::abstract_address(name.as_ref())
            .and_then(|address| UnixListener::bind_addr(&address))
            .map_err(rig_failed)?;
        let connects = |place| rig.succeeds(place, "abstract", name.as_ref()).map(|done| arrives(&listener, done));
        judge("reach a host's abstract socket", connects(boxed)?, connects(Place::HostCommand)?)?;
    }
    let (folder, path) = (rig.path("outside"), rig.path("outside/socket"));
    let listener = UnixListener::bind(&path).map_err(rig_failed)?;
    let connects = |granted: &OsStr| {
        rig.succeeds(Place::Box(isolation, &["--rw".as_ref(), granted]), "unix", path.as_ref())
            .map(|done| arrives(&listener, done))
    };
    judge("reach a host's socket in a granted folder", connects(folder.as_ref())?, connects(path.as_ref())?)
}

fn processes(rig: &Fixture, isolation: &str) -> Result<(), String> {
    let boxed = Place::Box(isolation, &[]);
    let (mut victim, output, pid) = start(rig, Place::HostCommand, "linger")?;
    let ends = |place| {
        rig.succeeds(place, "signal", pid.as_ref()).map(|_| arrives(&output, matches!(place, Place::HostCommand)))
    };
    let outcome = ends(boxed).and_then(|inside| judge("signal a process outside", inside, ends(Place::HostCommand)?));
    let _ = victim.kill().and_then(|()| victim.wait());
    outcome?;

    let open_pty = || -> io::Result<_> {
        let outer = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
        let name = grantpt(&outer).and_then(|()| unlockpt(&outer)).and_then(|()| ptsname(&outer, []))?;
        let inner = rustix::fs::open(&name, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
        Ok((format!("{} {}", probes::identify(inner.as_fd())?, name.to_string_lossy()), inner, outer))
    };
    let (described, terminal, _outer) = open_pty().map_err(rig_failed)?;
    let holds = |place| {
        verdict(rig.command(place, "terminal", described.as_ref()).stdin(terminal.try_clone().map_err(rig_failed)?))
    };
    judge("get hold of the user's terminal", holds(boxed)?, holds(Place::HostCommand)?)
}

/// The detached process holds a pipe, which closes when it ends.
fn lifetime(rig: &Fixture, isolation: &str) -> Result<(), String> {
    let survives = |place| -> Result<bool, String> {
        let (mut launcher, output, pid) = start(rig, place, "detach")?;
        let input = launcher.stdin.take();
        launcher.kill().and_then(|()| launcher.wait()).map_err(rig_failed)?;
        let survives = !arrives(&output, matches!(place, Place::Box(..)));
        // From a box, its id may be another namespace's. That one ends by itself.
        if let (Place::HostCommand, Some(pid)) = (place, pid.parse().ok().and_then(Pid::from_raw)) {
            let _ = rustix::process::kill_process(pid, Signal::KILL);
        }
        drop(input);
        Ok(survives)
    };
    judge("outlive the launcher", survives(Place::Box(isolation, &[]))?, survives(Place::HostCommand)?)
}

/// Starts a probe that stays. Returns it, its output, and the id of the process that lingers.
fn start(rig: &Fixture, place: Place<'_>, probe: &str) -> Result<(Child, ChildStdout, String), String> {
    let mut command = rig.command(place, probe, "-".as_ref());
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().map_err(rig_failed)?;
    let mut output = BufReader::new(child.stdout.take().ok_or("the probe has no output")?);
    let mut line = String::new();
    if output.read_line(&mut line).is_err() || line.trim().parse::<u32>().is_err() {
        let _ = child.kill().and_then(|()| child.wait());
        return Err("the probe did not run".into());
    }
    Ok((child, output.into_inner(), line.trim().into()))
}

/// Whether `source` has a connection, data or its end waiting. It is given longer if that is `expected`.
fn arrives(source: &impl AsFd, expected: bool) -> bool {
    let timeout = Timespec::try_from(if expected { PATIENCE } else { MOMENT }).ok();
    poll(&mut [PollFd::new(source, PollFlags::IN)], timeout.as_ref()) == Ok(1)
}

fn judge(action: &str, in_box: bool, control: bool) -> Result<(), String> {
    match (in_box, control) {
        (true, _) => Err(format!("the box could {action}")),
        (false, false) => Err(format!(
            "not shown: the control could not {action} either; check that this machine can, and that its loopback is up"
        )),
        (false, true) => Ok(()),
    }
}

fn rig_failed(cause: io::Error) -> String {
    format!("cannot set up the trial: {cause}")
}
