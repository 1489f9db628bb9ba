//! Catches the launcher's signals and raises its limit on open files, for as long as it supervises a box.

use std::io;

use nix::sys::signal::Signal::{
    self, SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGWINCH,
};
use rustix::process::{Resource, Rlimit, setrlimit};
use sys::Signals;

const FORWARDED: [Signal; 8] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGTSTP];

/// Dropping this restores the signals and the limit, so that another backend can be tried. [`Self::keep`] prevents
/// that.
pub struct SignalGuard {
    pub signals: Signals,
    /// The limit on open files before it was raised.
    open_files: Rlimit,
    is_kept: bool,
}

impl SignalGuard {
    pub fn begin() -> io::Result<Self> {
        // A signal that was ignored at launch is not caught, so it stays ignored here and in the command.
        let caught = FORWARDED.into_iter().filter(|&signal| !sys::is_ignored(signal)).chain([SIGWINCH, SIGCONT]);
        let signals = Signals::catch(caught)?;
        Ok(Self { signals, open_files: sandbox::raise_open_files(), is_kept: false })
    }

    pub fn keep(&mut self) {
        self.is_kept = true;
    }
}

impl Drop for SignalGuard {
    fn drop(&mut self) {
        if !self.is_kept {
            let _ = (Signals::release(), setrlimit(Resource::Nofile, self.open_files));
            std::iter::from_fn(|| self.signals.next()).for_each(|it| sys::take_default_action(it.signal as i32));
        }
    }
}
