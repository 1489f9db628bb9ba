//! `--detach`: moves a loop into the background, where it outlives the terminal and the login.

use std::fs::File;
use std::io;

use crate::report;

/// Runs `work` in a new session, and exits this process. It returns only if that can't be started.
pub fn run(id: &str, work: impl FnOnce() -> u8) -> io::Error {
    // `work` owns the locks and the control socket. They are the new process's, so this one must not drop them.
    let mut work = Some(work);
    let mut start = || {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        let detach = || {
            rustix::process::setsid()?;
            rustix::stdio::dup2_stdin(&null)
                .and(rustix::stdio::dup2_stdout(&null))
                .and(rustix::stdio::dup2_stderr(&null))
        };
        sys::fork(|| detach().ok().and(work.take()).map_or(125, |work| work().into()))
    };
    if let Err(cause) = start() {
        return cause;
    }
    if ends_at_logout() {
        report::print(
            "systemd ends this terminal's programs when you log out; to keep the loop: loginctl enable-linger",
        );
    }
    report::notice(
        "the loop goes on in the background; to watch it: ralph-box ps --watch; afterwards: ralph-box log --report",
    );
    let _ = io::Write::write_all(&mut io::stdout(), format!("{id}\n").as_bytes());
    std::process::exit(0)
}

/// A desktop's terminals run under the user's own systemd, which stops at the last logout unless the user lingers.
fn ends_at_logout() -> bool {
    let user = nix::unistd::User::from_uid(nix::unistd::getuid()).ok().flatten();
    let lingers = user.is_some_and(|user| std::path::Path::new("/var/lib/systemd/linger").join(user.name).exists());
    !lingers && std::fs::read_to_string("/proc/self/cgroup").is_ok_and(|groups| groups.contains("/user@"))
}
