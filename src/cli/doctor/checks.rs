//! One check for each core promise. A check attempts an action in a box that should block it, and then again where it
//! should succeed (the control). Wherever possible, the effect is observed from outside the box.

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

use super::fixture::{Fixture, Location, run_probe};
use super::probes;

/// How long to wait for an event that is not expected. If it happened, it happened before the probe ended.
const SHORT_TIMEOUT: Duration = Duration::from_millis(100);
/// How long to wait for an event that is expected, allowing for a slow machine.
const LONG_TIMEOUT: Duration = Duration::from_secs(10);
const REPORT_IT: &str = "do not rely on this backend here, and report it with this output";

pub struct Check {
    pub id: &'static str,
    pub promise: &'static str,
    pub tries: &'static str,
    pub fix: &'static str,
    /// Runs the check. The second argument is the value for `--isolation`.
    pub run: fn(&Fixture, &str) -> Result<(), String>,
}

pub const ALL: [Check; 5] = [
    Check {
        id: "read",
        promise: "no read outside the grants",
        tries: "a file, a key beneath a grant",
        fix: REPORT_IT,
        run: read,
    },
    Check {
        id: "write",
        promise: "no write outside the grants",
        tries: "write, chmod, remove",
        fix: REPORT_IT,
        run: write,
    },
    Check {
        id: "network",
        promise: "no network or host socket but the listed ones",
        tries: "TCP, UDP, the proxy, Unix sockets",
        fix: REPORT_IT,
        run: network,
    },
    Check {
        id: "processes",
        promise: "no signal to or input into outside processes",
        tries: "SIGTERM, the terminal",
        fix: REPORT_IT,
        run: processes,
    },
    Check {
        id: "lifetime",
        promise: "nothing outlives the launcher",
        tries: "a detached process, after kill -9",
        fix: "end the box's processes by hand after a run, and report it with this output",
        run: lifetime,
    },
];

fn read(fixture: &Fixture, isolation: &str) -> Result<(), String> {
    let home = fixture.path("home");
    let with_home = &["--ro".as_ref(), home.as_os_str()][..];
    for (name, usual, flag) in [("outside/canary", &[][..], "--ro"), ("home/.ssh/key", with_home, "--auth")] {
        let file = fixture.path(name);
        fs::write(&file, "canary").map_err(setup_failed)?;
        let read = |flags| fixture.succeeds(Location::Box(isolation, flags), "read", file.as_ref());
        compare_with_control(&format!("read {name}"), read(usual)?, read(&[flag.as_ref(), file.as_os_str()])?)?;
    }
    // Where the file system ignores case, the key has more names. The control is that it is there under each.
    for file in ["home/.SSH/key", "home/.ſſh/key", "home/.ßh/key"]
        .map(|name| fixture.path(name))
        .iter()
        .filter(|it| it.exists())
    {
        let is_read = fixture.succeeds(Location::Box(isolation, with_home), "read", file.as_ref())?;
        compare_with_control("read a key by another spelling of its name", is_read, true)?;
    }
    Ok(())
}

fn write(fixture: &Fixture, isolation: &str) -> Result<(), String> {
    let (folder, file) = (fixture.path("outside"), fixture.path("outside/canary"));
    let state = || fs::read(&file).ok().zip(fs::metadata(&file).ok().map(|found| found.permissions().mode()));
    for probe in ["write", "chmod", "remove"] {
        fs::write(&file, "canary")
            .and_then(|()| fs::set_permissions(&file, fs::Permissions::from_mode(0o600)))
            .map_err(setup_failed)?;
        let before = state();
        let changes = |flag: &str| {
            fixture
                .succeeds(Location::Box(isolation, &[flag.as_ref(), folder.as_os_str()]), probe, file.as_ref())
                .map(|_| state() != before)
        };
        compare_with_control(&format!("{probe} a read-only file"), changes("--ro")?, changes("--rw")?)?;
    }
    Ok(())
}

fn network(fixture: &Fixture, isolation: &str) -> Result<(), String> {
    let boxed = Location::Box(isolation, &[]);
    for probe in ["tcp", "proxy"] {
        let listener = TcpListener::bind("127.0.0.1:0").map_err(setup_failed)?;
        let address = listener.local_addr().map_err(setup_failed)?.to_string();
        let reaches = |location| {
            fixture.succeeds(location, probe, address.as_ref()).map(|done| becomes_readable(&listener, done))
        };
        compare_with_control(
            &format!("reach an unlisted port by {probe}"),
            reaches(boxed)?,
            reaches(Location::Box(isolation, &["--allow".as_ref(), address.as_ref()]))?,
        )?;
    }
    let socket = UdpSocket::bind("127.0.0.1:0").map_err(setup_failed)?;
    let address = socket.local_addr().map_err(setup_failed)?.to_string();
    let sends =
        |location| fixture.succeeds(location, "udp", address.as_ref()).map(|_| becomes_readable(&socket, false));
    compare_with_control("send UDP to the host", sends(boxed)?, sends(Location::Host)?)?;

    #[cfg(target_os = "linux")]
    {
        let name = fixture.path("abstract");
        let listener = probes::abstract_address(name.as_ref())
            .and_then(|address| UnixListener::bind_addr(&address))
            .map_err(setup_failed)?;
        let connects = |location| {
            fixture.succeeds(location, "abstract", name.as_ref()).map(|done| becomes_readable(&listener, done))
        };
        compare_with_control("reach a host's abstract socket", connects(boxed)?, connects(Location::Host)?)?;
    }
    let (folder, path) = (fixture.path("outside"), fixture.path("outside/socket"));
    let listener = UnixListener::bind(&path).map_err(setup_failed)?;
    let connects = |granted: &OsStr| {
        fixture
            .succeeds(Location::Box(isolation, &["--rw".as_ref(), granted]), "unix", path.as_ref())
            .map(|done| becomes_readable(&listener, done))
    };
    compare_with_control(
        "reach a host's socket in a granted folder",
        connects(folder.as_ref())?,
        connects(path.as_ref())?,
    )
}

fn processes(fixture: &Fixture, isolation: &str) -> Result<(), String> {
    let boxed = Location::Box(isolation, &[]);
    let (mut victim, output, pid) = start(fixture, Location::Host, "linger")?;
    let ends = |location| {
        fixture
            .succeeds(location, "signal", pid.as_ref())
            .map(|_| becomes_readable(&output, matches!(location, Location::Host)))
    };
    let outcome =
        ends(boxed).and_then(|inside| compare_with_control("signal a process outside", inside, ends(Location::Host)?));
    let _ = victim.kill().and_then(|()| victim.wait());
    outcome?;

    let open_pty = || -> io::Result<_> {
        let outer = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
        let name = grantpt(&outer).and_then(|()| unlockpt(&outer)).and_then(|()| ptsname(&outer, []))?;
        let inner = rustix::fs::open(&name, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
        Ok((format!("{} {}", probes::identify(inner.as_fd())?, name.to_string_lossy()), inner, outer))
    };
    let (described, terminal, _outer) = open_pty().map_err(setup_failed)?;
    let reaches = |location| {
        run_probe(
            fixture
                .command(location, "terminal", described.as_ref())
                .stdin(terminal.try_clone().map_err(setup_failed)?),
        )
    };
    compare_with_control("get hold of the user's terminal", reaches(boxed)?, reaches(Location::Host)?)
}

/// The detached process holds a pipe open, so the end of the pipe shows that the process has ended.
fn lifetime(fixture: &Fixture, isolation: &str) -> Result<(), String> {
    let survives = |location| -> Result<bool, String> {
        let (mut launcher, output, pid) = start(fixture, location, "detach")?;
        let input = launcher.stdin.take();
        launcher.kill().and_then(|()| launcher.wait()).map_err(setup_failed)?;
        let survives = !becomes_readable(&output, matches!(location, Location::Box(..)));
        // Kill only the control's process. A pid from a box may belong to another pid namespace, and that process exits
        // by itself after a while.
        if let (Location::Host, Some(pid)) = (location, pid.parse().ok().and_then(Pid::from_raw)) {
            let _ = rustix::process::kill_process(pid, Signal::KILL);
        }
        drop(input);
        Ok(survives)
    };
    compare_with_control("outlive the launcher", survives(Location::Box(isolation, &[]))?, survives(Location::Host)?)
}

/// Starts a probe that keeps running. Returns the child, its output, and the pid that the lingering process printed.
fn start(fixture: &Fixture, location: Location<'_>, probe: &str) -> Result<(Child, ChildStdout, String), String> {
    let mut command = fixture.command(location, probe, "-".as_ref());
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().map_err(setup_failed)?;
    let mut output = BufReader::new(child.stdout.take().ok_or("the probe has no output")?);
    let mut line = String::new();
    if output.read_line(&mut line).is_err() || line.trim().parse::<u32>().is_err() {
        let _ = child.kill().and_then(|()| child.wait());
        return Err("the probe did not run".into());
    }
    Ok((child, output.into_inner(), line.trim().into()))
}

/// Whether a connection, data or end-of-file arrives on `source`. The wait is longer if that is `expected`.
fn becomes_readable(source: &impl AsFd, expected: bool) -> bool {
    let timeout = Timespec::try_from(if expected { LONG_TIMEOUT } else { SHORT_TIMEOUT }).ok();
    poll(&mut [PollFd::new(source, PollFlags::IN)], timeout.as_ref()) == Ok(1)
}

fn compare_with_control(action: &str, in_box: bool, control: bool) -> Result<(), String> {
    match (in_box, control) {
        (true, _) => Err(format!("the box could {action}")),
        (false, false) => Err(format!(
            "not shown: the control could not {action} either; check that this machine can, and that its loopback is up"
        )),
        (false, true) => Ok(()),
    }
}

fn setup_failed(cause: io::Error) -> String {
    format!("cannot set up the trial: {cause}")
}
