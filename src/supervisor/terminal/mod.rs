//! Connects the user's terminal to the box's pty.
//!
//! The user's terminal keeps its modes until the program in the box changes the pty's. Until then, Ctrl-C reaches the
//! whole job and a pager in the same pipeline gets its keys, just as without a box. After that, the terminal is put in
//! raw mode.

mod overlay;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::termios::{self, LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Termios, Winsize};
use sandbox::PtySpec;
use sys::disk::{self, FileType};

use super::menu::{Key, KeyReader, Menu};
use super::screen::Screen;
use crate::report::ScreenBusy;

/// How often to check the pty's modes and whether we are in the foreground, since no signal reports a change to either.
const TICK: Duration = Duration::from_millis(50);

pub struct Terminal {
    input: OwnedFd,
    output: OwnedFd,
    spec: PtySpec,
    /// Whether to read typed lines from the terminal. It is false if standard input is a device such as /dev/null, as
    /// in a script's background job, because the lines are then meant for the script.
    takes_lines: bool,
}

impl Terminal {
    /// Returns `None` if no standard stream is a terminal.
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

    /// Starts the threads that copy input to `pty` and output from it.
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
            is_menu_open: false,
            has_box_ended: false,
            screen: Screen::default(),
        };
        let shared = Arc::new(Shared {
            terminal: self,
            pty,
            state: Mutex::new(state),
            last_output: Instant::now().into(),
            menu: OnceLock::new(),
        });
        let (for_input, for_output) = (shared.clone(), shared.clone());
        let mut relay = Relay { shared, output: None };
        // Set the size again, since the window may have been resized before we began to catch SIGWINCH.
        relay.resize();
        std::thread::Builder::new().spawn(move || for_input.copy_input())?;
        relay.output = Some(std::thread::Builder::new().spawn(move || for_output.copy_output())?);
        Ok(relay)
    }
}

struct State {
    /// The modes that we gave the pty.
    pty_modes: Termios,
    /// The terminal's original modes. It is `Some` while we have the terminal in raw mode.
    saved: Option<Termios>,
    /// Whether the terminal should be raw whenever we are in the foreground.
    wants_raw: bool,
    in_foreground: bool,
    /// Whether the run is suspended or has finished, so that we must leave the terminal alone.
    paused: bool,
    /// Whether the last input that was passed on in raw mode contained Ctrl-Z.
    suspend_key: bool,
    is_menu_open: bool,
    has_box_ended: bool,
    screen: Screen,
}

struct Shared {
    terminal: Terminal,
    pty: OwnedFd,
    state: Mutex<State>,
    /// When the box's output was last written. Whoever writes to the terminal holds this lock.
    last_output: Mutex<Instant>,
    menu: OnceLock<Menu>,
}

/// The running connection between the terminal and the pty. Drop it once the box is gone. That passes on the rest of
/// the output, and restores the terminal's modes.
pub struct Relay {
    shared: Arc<Shared>,
    output: Option<JoinHandle<()>>,
}

impl Relay {
    pub fn set_menu(&self, menu: Menu) {
        let _ = self.shared.menu.set(menu);
    }

    pub fn resize(&self) {
        self.shared.resize();
    }

    /// Restores the terminal for the shell. Returns whether the user typed Ctrl-Z while it was raw.
    pub fn suspend(&self) -> bool {
        // Wait briefly for the program's last output to be copied, so that it comes before the shell's prompt.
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

    /// Returns a function that says whether a full-screen or interactive program is using the terminal.
    pub fn screen_busy(&self) -> ScreenBusy {
        let shared = self.shared.clone();
        Arc::new(move || {
            let reads_keys =
                termios::tcgetattr(&shared.pty).is_ok_and(|modes| !modes.local_modes.contains(LocalModes::ICANON));
            let state = shared.update();
            shared.terminal.spec.streams[2]
                && (state.screen.is_alternate || state.is_menu_open || (reads_keys && state.wants_raw))
        })
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.state().has_box_ended = true;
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

    /// Updates the terminal's modes to suit the pty's, if we are in the foreground. Returns the locked state.
    fn update(&self) -> MutexGuard<'_, State> {
        let mut state = self.state();
        let was_in_foreground = state.in_foreground;
        state.in_foreground = !state.paused && is_foreground(&self.terminal.input);
        if !state.in_foreground {
            // In the background, the shell has set its own modes, so there are none for us to restore.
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
            // If we started in the background, the pty may have got the modes of the shell's line editor. Copy the
            // terminal's modes again now that they are the usual ones.
            if !state.wants_raw && termios::tcsetattr(&self.pty, OptionalActions::Now, &users).is_ok() {
                state.pty_modes = users.clone();
            }
        }
        if state.wants_raw && state.saved.is_none() {
            let mut raw = users.clone();
            raw.make_raw();
            if !self.terminal.spec.streams[1] {
                // Keep output processing on, because the rest of the pipeline writes to the terminal directly.
                raw.output_modes = users.output_modes;
            }
            state.saved = termios::tcsetattr(&self.terminal.input, OptionalActions::Now, &raw).ok().map(|()| users);
        }
        state
    }

    /// Restores the terminal's modes, and returns whether the last raw input contained Ctrl-Z.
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
        // If the terminal is neither in our raw mode nor in line mode, a pager is using it, so leave its keys alone.
        let is_line_mode = || {
            termios::tcgetattr(&self.terminal.input).is_ok_and(|modes| modes.local_modes.contains(LocalModes::ICANON))
        };
        state.in_foreground && (state.saved.is_some() || (self.terminal.takes_lines && is_line_mode()))
    }

    fn copy_input(&self) {
        let input = self.terminal.input.as_fd();
        let (mut buffer, mut keys) = ([0; 4096], KeyReader::default());
        loop {
            self.notify();
            if !self.may_read() {
                std::thread::sleep(TICK);
            } else if is_readable(input, TICK) && self.may_read() {
                match rustix::io::read(input, &mut buffer) {
                    Err(Errno::INTR | Errno::AGAIN) => {}
                    Ok(length) if termios::isatty(input) => {
                        let is_for_box = match self.menu.get().map(|menu| (menu, keys.key(&buffer[..length]))) {
                            Some((menu, key))
                                if key == Some(Key::Control(menu.settings.key)) && self.state().saved.is_some() =>
                            {
                                self.show_menu(menu, &mut keys)
                            }
                            _ => true,
                        };
                        if is_for_box {
                            let _ = write_all(self.pty.as_fd(), &self.typed(&buffer[..length]));
                        }
                    }
                    // The terminal has hung up.
                    _ => return,
                }
            }
        }
    }

    /// Returns the bytes to write to the pty for the typed `keys`.
    fn typed(&self, keys: &[u8]) -> Vec<u8> {
        let mut state = self.state();
        if state.saved.is_some() {
            state.suspend_key = keys.contains(&state.pty_modes.special_codes[SpecialCodeIndex::VSUSP]);
            return keys.to_vec();
        }
        if state.pty_modes.local_modes.contains(LocalModes::ECHO) {
            state.screen.expect_echo(keys);
        }
        // In line mode, only Ctrl-D ends a read before a newline, so pass one on.
        let end = (!keys.ends_with(b"\n")).then(|| state.pty_modes.special_codes[SpecialCodeIndex::VEOF]);
        keys.iter().copied().chain(end).collect()
    }

    fn copy_output(&self) {
        let mut buffer = [0; 16 << 10];
        let adds_returns = |modes: Termios| modes.output_modes.contains(OutputModes::OPOST | OutputModes::ONLCR);
        while let Ok(length @ 1..) = rustix::io::retry_on_intr(|| rustix::io::read(&self.pty, &mut buffer)) {
            let mut last_output = self.last_output.lock().unwrap_or_else(PoisonError::into_inner);
            // Update the modes before writing, so that a prompt never shows until the terminal is ready for its answer.
            let mut state = self.update();
            let output =
                state.screen.pass(&buffer[..length], termios::tcgetattr(&self.terminal.output).is_ok_and(adds_returns));
            drop(state);
            // Keep reading even if the terminal is gone, or the program would block on its output.
            let _ = write_all(self.terminal.output.as_fd(), &output);
            *last_output = Instant::now();
        }
    }
}

/// Returns whether we are the terminal's foreground job. A terminal that is not our controlling one has no job control
/// for us, so that counts as the foreground.
fn is_foreground(terminal: &OwnedFd) -> bool {
    termios::tcgetpgrp(terminal).map_or(true, |group| group.as_raw_nonzero().get() == nix::unistd::getpgrp().as_raw())
}

fn size_of(terminal: &OwnedFd) -> Winsize {
    termios::tcgetwinsize(terminal).unwrap_or(Winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 })
}

fn is_readable(fd: BorrowedFd<'_>, within: Duration) -> bool {
    poll(&mut [PollFd::from_borrowed_fd(fd, PollFlags::IN)], Timespec::try_from(within).ok().as_ref()) == Ok(1)
}

/// Writes all of `bytes`, and waits if necessary, since another program may have left the terminal non-blocking.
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
