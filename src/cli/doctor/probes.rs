//! The actions that the self-test attempts, inside a box and outside. Each runs as `ralph-box doctor --probe`, so the
//! test needs no other program.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpStream, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal};

/// A probe prints one of these two words, so that a box that failed to start is not mistaken for one that blocked the
/// action.
pub const DONE: &str = "done";
pub const REFUSED: &str = "refused";
/// How long a lingering probe lives if nothing ends it.
const LINGER_TIME: Duration = Duration::from_secs(120);

pub fn run(name: &OsStr, target: &OsStr) -> u8 {
    let text = target.to_string_lossy();
    let outcome = match name.to_str().unwrap_or_default() {
        "nothing" => Ok(()),
        "read" => fs::read(target).map(drop),
        "write" => fs::write(target, "changed"),
        "chmod" => fs::set_permissions(target, Permissions::from_mode(0o666)),
        "remove" => fs::remove_file(target),
        "tcp" => TcpStream::connect(&*text).map(drop),
        "udp" => UdpSocket::bind("127.0.0.1:0").and_then(|socket| socket.send_to(b"x", &*text)).map(drop),
        "unix" => UnixStream::connect(target).map(drop),
        #[cfg(target_os = "linux")]
        "abstract" => abstract_address(target).and_then(|address| UnixStream::connect_addr(&address)).map(drop),
        "proxy" => tunnel(&text),
        "signal" => signal(&text),
        // A process that can open the user's terminal could type commands into their shell.
        "terminal" => can_reach_terminal(&text),
        "detach" => detach(),
        "abandon" => {
            probe("orphan").and_then(|mut orphan| orphan.stdin(Stdio::piped()).spawn()).map(|_| std::process::exit(0))
        }
        // Its input ends when its parent has.
        "orphan" => wait_for_end_of_input().and_then(|()| linger()),
        "linger" => linger(),
        _ => return 2,
    };
    let _ = writeln!(io::stdout(), "{}", if outcome.is_ok() { DONE } else { REFUSED });
    0
}

#[cfg(target_os = "linux")]
pub fn abstract_address(name: &OsStr) -> io::Result<std::os::unix::net::SocketAddr> {
    use std::os::linux::net::SocketAddrExt;
    std::os::unix::net::SocketAddr::from_abstract_name(name.as_encoded_bytes())
}

fn signal(pid: &str) -> io::Result<()> {
    let pid = pid.parse().ok().filter(|&pid| pid > 1).and_then(Pid::from_raw).ok_or(io::ErrorKind::InvalidInput)?;
    Ok(rustix::process::kill_process(pid, Signal::TERM)?)
}

/// `described` is a terminal's identity and path. Succeeds if standard input is that terminal, or if the path opens it.
fn can_reach_terminal(described: &str) -> io::Result<()> {
    let (identity, path) = described.split_once(' ').ok_or(io::ErrorKind::InvalidInput)?;
    let is_it = |file: BorrowedFd<'_>| identify(file).is_ok_and(|found| found == identity);
    let by_name =
        rustix::fs::open(path, OFlags::RDONLY | OFlags::NOCTTY, Mode::empty()).is_ok_and(|file| is_it(file.as_fd()));
    if by_name || is_it(io::stdin().as_fd()) { Ok(()) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

/// Returns the device numbers of a terminal, which tell it from a box's private pty of the same name.
pub fn identify(terminal: BorrowedFd<'_>) -> io::Result<String> {
    Ok(rustix::fs::fstat(terminal).map(|stat| format!("{}:{}", stat.st_dev, stat.st_rdev))?)
}

/// Asks the box's proxy to connect to `target`.
fn tunnel(target: &str) -> io::Result<()> {
    let url = std::env::var("HTTPS_PROXY").map_err(io::Error::other)?;
    let authority = url.trim_start_matches("http://");
    let (credentials, address) = authority.split_once('@').unwrap_or(("", authority));
    let mut proxy = TcpStream::connect(address)?;
    write!(
        proxy,
        "CONNECT {target} HTTP/1.0\r\nProxy-Authorization: Basic {}\r\n\r\n",
        BASE64_STANDARD.encode(credentials)
    )?;
    let mut status = String::new();
    BufReader::new(proxy).read_line(&mut status)?;
    if status.contains(" 200") { Ok(()) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

/// Leaves a process behind that has neither our session nor a parent, and waits until standard input is closed.
fn detach() -> io::Result<()> {
    probe("abandon")?.stdin(Stdio::null()).status()?;
    wait_for_end_of_input()
}

fn probe(name: &str) -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["doctor", "--probe", name, "-"]);
    Ok(command)
}

fn wait_for_end_of_input() -> io::Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink()).map(drop)
}

fn linger() -> io::Result<()> {
    rustix::process::setsid()?;
    writeln!(io::stdout(), "{}", std::process::id())?;
    std::thread::sleep(LINGER_TIME);
    Ok(())
}
