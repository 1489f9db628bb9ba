//! Connects the user's terminal to the box's pty.
//!
//! The user's terminal keeps its modes until the program changes the pty's. Until then Ctrl-C reaches the whole job
//! and a pager in the same pipeline gets its keys, as without a box. From then on it is raw.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::termios::{self, LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Termios, Winsize};
use sandbox::PtySpec;
use sys::disk::{self, FileType};

use super::screen::Screen;
use crate::report::ScreenBusy;

/// Nothing signals a change of the pty's modes, or a move to the foreground, so they are also checked this often.
const TICK: Duration = Duration::from_millis(50);

pub struct Terminal {
    input: OwnedFd,
    output: OwnedFd,
    spec: PtySpec,
    /// Not with standard input from /dev/null, as in a script's background job: the lines are the script's.
    takes_lines: bool,
}

impl Terminal {
    /// `None` if no standard stream is a terminal.
    pub fn find() -> Option<Self> {
        let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
        let fds = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()];
        let streams = fds.map(termios::isatty);
        let first =
            |order: [usize; 3]| fds[order.into_iter().find(|&stream| streams[stream])?].try_clone_to_owned().ok();
        let (input, output) = (first([0, 1, 2])?, first([1, 2, 0])?);
        let spec = PtySpec { modes: termios::tcgetattr(&input).ok()?, size: size_of(&output), streams };
        let is_device = rustix::fs::fstat(&stdin).is_ok_and(|stat| disk::type_of(&stat) == FileType::CharacterDevice);
        Some(Self { input, output, spec, takes_lines: streams[0] || !is_device })
    }

    pub fn spec(&self) -> &PtySpec {
        &self.spec
    }

    pub fn relay(self, pty: OwnedFd) -> io::Result<Relay> {
        let in_foreground = is_foreground(&self.input);
        let is_raw =
            !self.spec.modes.local_modes.contains(LocalModes::ICANON) && self.spec.streams[..2] == [true, true];
        let state = State {
            pty_modes: self.spec.modes.clone(),
            saved: None,
            wants_raw: in_foreground && is_raw,
            in_foreground,
            paused: false,
            suspend_key: false,
            screen: Screen::default(),
        };
        let shared = Arc::new(Shared { terminal: self, pty, state: Mutex::new(state) });
        let (for_input, for_output) = (shared.clone(), shared.clone());
        let mut relay = Relay { shared, output: None };
        // The size was taken before anything listened for a change.
        relay.resize();
        std::thread::Builder::new().spawn(move || for_input.copy_input())?;
        relay.output = Some(std::thread::Builder::new().spawn(move || for_output.copy_output())?);
        Ok(relay)
    }
}

struct State {
    /// The modes that we gave the pty.
    pty_modes: Termios,
    /// The user's modes, while we have replaced them.
    saved: Option<Termios>,
    wants_raw: bool,
    in_foreground: bool,
    /// Suspended or finished: the terminal is not ours.
    paused: bool,
    /// The last input passed raw held Ctrl-Z.
    suspend_key: bool,
    screen: Screen,
}

struct Shared {
    terminal: Terminal,
    pty: OwnedFd,
    state: Mutex<State>,
}

/// Drop it once the box is gone: it passes on the rest of the output, and puts the terminal's modes back.
pub struct Relay {
    shared: Arc<Shared>,
    output: Option<JoinHandle<()>>,
}

impl Relay {
    pub fn resize(&self) {
        self.shared.resize();
    }

    /// Gives the terminal back. Returns whether the user typed Ctrl-Z while it was raw.
    pub fn suspend(&self) -> bool {
        // What the program wrote as it left the screen belongs before the shell's prompt.
        for _ in 0..20 {
            std::thread::sleep(Duration::from_millis(5));
            if !is_readable(self.shared.pty.as_fd(), Duration::ZERO) {
                break;
            }
        }
        self.shared.release()
    }

    pub fn resume(&self) {
        self.shared.state().paused = false;
        drop(self.shared.update());
        self.resize();
    }

    pub fn screen_busy(&self) -> ScreenBusy {
        let shared = self.shared.clone();
        Arc::new(move || {
            let reads_keys =
                termios::tcgetattr(&shared.pty).is_ok_and(|modes| !modes.local_modes.contains(LocalModes::ICANON));
            let state = shared.update();
            shared.terminal.spec.streams[2] && (state.screen.is_alternate || (reads_keys && state.wants_raw))
        })
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = self.output.take().map(JoinHandle::join);
        self.shared.release();
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn resize(&self) {
        let _ = termios::tcsetwinsize(&self.pty, size_of(&self.terminal.output));
    }

    /// Brings the user's terminal in line with the pty, if it is ours to set.
    fn update(&self) -> MutexGuard<'_, State> {
        let mut state = self.state();
        let was_in_foreground = state.in_foreground;
        state.in_foreground = !state.paused && is_foreground(&self.terminal.input);
        if !state.in_foreground {
            // The shell has set its own modes.
            state.saved = None;
            return state;
        }
        let (Ok(users), Ok(programs)) = (termios::tcgetattr(&self.terminal.input), termios::tcgetattr(&self.pty))
        else {
            return state;
        };
        state.wants_raw |=
            programs.local_modes != state.pty_modes.local_modes || programs.input_modes != state.pty_modes.input_modes;
        if !was_in_foreground {
            self.resize();
            // Started in the background, we may have copied the modes of the shell's line editor.
            if !state.wants_raw && termios::tcsetattr(&self.pty, OptionalActions::Now, &users).is_ok() {
                state.pty_modes = users.clone();
            }
        }
        if state.wants_raw && state.saved.is_none() {
            let mut raw = users.clone();
            raw.make_raw();
            if !self.terminal.spec.streams[1] {
                // The rest of the pipeline writes to the terminal by itself.
                raw.output_modes = users.output_modes;
            }
            state.saved = termios::tcsetattr(&self.terminal.input, OptionalActions::Now, &raw).ok().map(|()| users);
        }
        state
    }

    fn release(&self) -> bool {
        let mut state = self.state();
        (state.paused, state.in_foreground) = (true, false);
        if let Some(saved) = state.saved.take().filter(|_| is_foreground(&self.terminal.input)) {
            let _ = termios::tcsetattr(&self.terminal.input, OptionalActions::Now, &saved);
        }
        std::mem::take(&mut state.suspend_key)
    }

    fn may_read(&self) -> bool {
        let state = self.update();
        // If the terminal is neither in our modes nor in line mode, a pager has it.
        let is_line_mode = || {
            termios::tcgetattr(&self.terminal.input).is_ok_and(|modes| modes.local_modes.contains(LocalModes::ICANON))
        };
        state.in_foreground && (state.saved.is_some() || (self.terminal.takes_lines && is_line_mode()))
    }

    fn copy_input(&self) {
        let input = self.terminal.input.as_fd();
        let mut buffer = [0; 4096];
        loop {
            if !self.may_read() {
                std::thread::sleep(TICK);
            } else if is_readable(input, TICK) && self.may_read() {
                match rustix::io::read(input, &mut buffer) {
                    Err(Errno::INTR | Errno::AGAIN) => {}
                    Ok(length) if termios::isatty(input) => {
                        let _ = write_all(self.pty.as_fd(), &self.typed(&buffer[..length]));
                    }
                    // The terminal has hung up.
                    _ => return,
                }
            }
        }
    }

    /// What to give the pty for `keys`.
    fn typed(&self, keys: &[u8]) -> Vec<u8> {
        let mut state = self.state();
        if state.saved.is_some() {
            state.suspend_key = keys.contains(&state.pty_modes.special_codes[SpecialCodeIndex::VSUSP]);
            return keys.to_vec();
        }
        if state.pty_modes.local_modes.contains(LocalModes::ECHO) {
            state.screen.expect_echo(keys);
        }
        // Only Ctrl-D ends a read short of a line's end.
        let end = (!keys.ends_with(b"\n")).then(|| state.pty_modes.special_codes[SpecialCodeIndex::VEOF]);
        keys.iter().copied().chain(end).collect()
    }

    fn copy_output(&self) {
        let mut buffer = [0; 16 << 10];
        let adds_returns = |modes: Termios| modes.output_modes.contains(OutputModes::OPOST | OutputModes::ONLCR);
        while let Ok(length @ 1..) = rustix::io::retry_on_intr(|| rustix::io::read(&self.pty, &mut buffer)) {
            // Before the output: a prompt must not show until the terminal is ready for its answer.
            let mut state = self.update();
            let output =
                state.screen.pass(&buffer[..length], termios::tcgetattr(&self.terminal.output).is_ok_and(adds_returns));
            drop(state);
            // If the terminal is gone, reading on keeps the program from blocking.
            let _ = write_all(self.terminal.output.as_fd(), &output);
        }
    }
}

/// A terminal that is not our controlling one has no job control to respect.
fn is_foreground(terminal: &OwnedFd) -> bool {
    termios::tcgetpgrp(terminal).map_or(true, |group| group.as_raw_nonzero().get() == nix::unistd::getpgrp().as_raw())
}

fn size_of(terminal: &OwnedFd) -> Winsize {
    termios::tcgetwinsize(terminal).unwrap_or(Winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 })
}

fn is_readable(fd: BorrowedFd<'_>, within: Duration) -> bool {
    poll(&mut [PollFd::from_borrowed_fd(fd, PollFlags::IN)], Timespec::try_from(within).ok().as_ref()) == Ok(1)
}

/// Another program may have left the terminal non-blocking.
fn write_all(fd: BorrowedFd<'_>, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN | Errno::INTR) => drop(poll(&mut [PollFd::from_borrowed_fd(fd, PollFlags::OUT)], None)),
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}
