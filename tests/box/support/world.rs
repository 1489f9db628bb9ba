//! The made-up machine that one test runs on. It has the real system folders, and everything else is in memory. The
//! real homes, accounts, sockets and network are out of reach. Nothing needs cleaning up, because it all goes away when
//! pid 1 exits.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::chown;
use std::path::Path;
use std::process::{self, Command, ExitCode};
use std::{env, thread};

use rustix::mount::{MountFlags, mount, mount_bind_recursive};
use rustix::process::{Pid, WaitOptions, setsid, wait};

use super::needs::{Need, SYSTEM_PATH};
use super::{CANARY, SEEDS, SWEEP, host, mocks, time_limit, write};

pub const HOME: &str = "/home/tester";
pub const PROJECT: &str = "/home/tester/project";
/// A folder that the test can write and that no box is granted by default.
pub const OUTSIDE: &str = "/home/outside";
/// `/dev/zero` under a name that no box has by default.
pub const DEVICE: &str = "/home/kit/zero";
/// A device that no box has by default, even under Landlock. Landlock identifies a file by its inode, so its rule for
/// /dev/zero covers `DEVICE` too.
pub const OTHER_DEVICE: &str = "/home/kit/pts/ptmx";
pub const BINARY: &str = "/home/kit/ralph-box";
/// A folder that the test can write, inside a system folder that boxes get read-only.
pub const IN_SYSTEM: &str = "/usr/src";
const SUITE: &str = "/home/kit/suite";
const USER_ID: u32 = 4001;

/// Runs as pid 1, with every capability in the test's namespaces.
pub fn init(test: &str, needs: &[Need], backend: &str, role: &str, binary: &str) -> ExitCode {
    assert_eq!(process::id(), 1, "--init is for the runner's use only");
    // Detach from the terminal that the suite was started from.
    setsid().unwrap();
    // Gradle is started several times, and takes many seconds each time on a busy machine.
    let seconds = if needs.iter().any(|need| matches!(need, Need::Tool("gradle", ..))) { 300 } else { 90 };
    thread::spawn(move || {
        let is_long_search = [SEEDS, SWEEP].iter().any(|name| env::var_os(name).is_some());
        let limit = time_limit(if is_long_search { 3600 } else { seconds });
        thread::sleep(limit);
        eprintln!("timed out after {limit:?}");
        process::exit(1);
    });
    let path = build_folders(needs, binary);
    make_up_accounts();
    host("ip link set lo up");
    let mut body = in_role(role);
    if needs.contains(&Need::Hosts) {
        mocks::start();
        body.envs(mocks::CA_VARIABLES.map(|name| (name, mocks::CA)));
    }
    let user = if role == "root" { "root" } else { "tester" };
    body.args([SUITE, "--body", test, backend]).current_dir(PROJECT);
    body.envs([("PATH", &*path), ("HOME", HOME), ("USER", user)]);
    body.envs([("SHELL", "/bin/sh"), ("LANG", "C.UTF-8")]);
    reap_until(body.spawn().map(|child| Pid::from_child(&child)).unwrap())
}

/// Runs in the test's role, before its body.
pub fn move_in() {
    write("~/.gitconfig", "[user]\nname = Tester\nemail = tester@example.com\n[init]\ndefaultBranch = main\n");
}

/// Mounts the test's folders and tools, and returns its `PATH`.
fn build_folders(needs: &[Need], binary: &str) -> String {
    let mut path = SYSTEM_PATH.to_owned();
    let mut binds = vec![
        (env::current_exe().unwrap(), SUITE.to_owned()),
        (binary.into(), BINARY.to_owned()),
        ("/dev/zero".into(), DEVICE.to_owned()),
    ];
    for tool in needs.iter().filter_map(|need| need.installation()) {
        let place = format!("/home/kit/{}", tool.program);
        path = format!("{place}/{}:{path}", tool.bin);
        binds.push((tool.folder, place));
    }
    // Open these first, because the mounts below may hide the folder that the checkout is in.
    let sources: Vec<_> = binds.iter().map(|b| File::open(&b.0).unwrap()).collect();
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    for (folder, options) in [
        ("/home", c"mode=755"),
        ("/root", c"mode=700"),
        ("/run", c"mode=755"),
        ("/tmp", c"mode=1777"),
        ("/var/tmp", c"mode=1777"),
        ("/dev/shm", c"mode=1777"),
        (IN_SYSTEM, c"mode=1777"),
        // No test may make a cgroup on the real machine. scripts/test-kernels tests those.
        ("/sys/fs/cgroup", c"mode=755"),
    ] {
        if Path::new(folder).exists() {
            mount("tmpfs", folder, "tmpfs", MountFlags::empty(), options).unwrap();
        }
    }
    for (source, (_, place)) in sources.iter().zip(&binds) {
        if source.metadata().unwrap().is_dir() {
            fs::create_dir_all(place).unwrap();
        } else {
            write(place, "");
        }
        mount_bind_recursive(format!("/proc/self/fd/{}", source.as_raw_fd()), place).unwrap();
    }
    let ptys = OTHER_DEVICE.strip_suffix("/ptmx").unwrap();
    for folder in [PROJECT, OUTSIDE, ptys] {
        fs::create_dir_all(folder).unwrap();
    }
    mount("devpts", ptys, "devpts", MountFlags::empty(), c"newinstance,ptmxmode=666").unwrap();
    path
}

fn make_up_accounts() {
    let accounts = [("root", 0), ("tester", USER_ID)];
    let passwd = accounts.map(|(name, id)| format!("{name}:x:{id}:{id}::{HOME}:/bin/sh\n"));
    let group = accounts.map(|(name, id)| format!("{name}:x:{id}:\n"));
    replace_in_etc("passwd", &passwd.concat());
    replace_in_etc("group", &group.concat());
    for name in ["shadow", "shadow-", "gshadow", "gshadow-"] {
        replace_in_etc(name, CANARY);
    }
    replace_in_etc("gitconfig", "");
    replace_in_etc("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n");
}

/// Mounts `content` over a file in `/etc`, if the machine has that file. Only this mount namespace sees the change.
pub fn replace_in_etc(name: &str, content: &str) {
    let real = Path::new("/etc").join(name);
    if real.exists() {
        let made_up = format!("/home/kit/etc/{name}");
        write(&made_up, content);
        mount_bind_recursive(made_up, real).unwrap();
    } else if let Ok(target) = fs::read_link(real) {
        // systemd-resolved makes resolv.conf a link into /run, which by now is the test's own tmpfs.
        if let Some((_, rest)) = target.to_str().unwrap().split_once("/run/") {
            write(&format!("/run/{rest}"), content);
        }
    }
}

fn in_role(role: &str) -> Command {
    let prefix = match role {
        "root" => "env".to_owned(),
        "mapped-user" => format!("unshare --map-user={USER_ID} --map-group={USER_ID}"),
        _ => {
            for folder in [HOME, PROJECT, OUTSIDE] {
                chown(folder, Some(USER_ID), Some(USER_ID)).unwrap();
            }
            format!("setpriv --reuid={USER_ID} --regid={USER_ID} --clear-groups")
        }
    };
    let mut words = prefix.split(' ');
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

fn reap_until(body: Pid) -> ExitCode {
    loop {
        match wait(WaitOptions::empty()).unwrap() {
            Some((pid, status)) if pid == body => {
                return ExitCode::from(u8::from(status.exit_status() != Some(0)));
            }
            _ => {}
        }
    }
}
