//! What happens if the launcher itself crashes while a box runs, as a fault in a scan of the project could make it do.
//! The process executes this program again. That closes the box's channel, which ends the box, and the new image then
//! makes the last sweep: see `cli::after_crash`.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, WaitOptions};
use rustix::termios::{InputModes, LocalModes, OptionalActions, OutputModes, Termios, tcgetattr, tcsetattr};
use sys::ExecOnAbort;

pub const FLAG: &str = "--after-crash";

/// What the new image has to know, from its arguments.
pub struct Crashed {
    /// The file with the run's record.
    pub run: PathBuf,
    init: Pid,
    /// The terminal's input, output and local modes from before the run.
    modes: Option<[libc::tcflag_t; 3]>,
}

/// It holds until the result is dropped. A child that is forked meanwhile would inherit it.
pub fn catch(run: &Path, init: Pid, terminal: Option<&Termios>) -> io::Result<ExecOnAbort> {
    let modes =
        terminal.into_iter().flat_map(|it| [it.input_modes.bits(), it.output_modes.bits(), it.local_modes.bits()]);
    let mut arguments: Vec<OsString> =
        vec!["ralph-box".into(), FLAG.into(), run.into(), init.as_raw_pid().to_string().into()];
    arguments.extend(modes.map(|bits| bits.to_string().into()));
    // A release build aborts by itself. In any other, a thread's panic would leave the box running without it.
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        std::process::abort()
    }));
    ExecOnAbort::install(sys::own_binary()?, arguments)
}

impl Crashed {
    /// `words` are the arguments after [`FLAG`].
    pub fn parse(words: &[OsString]) -> Option<Self> {
        let ([run, init], modes) = words.split_first_chunk()?;
        let init = Pid::from_raw(init.to_str()?.parse().ok().filter(|&pid| pid > 0)?)?;
        let modes: Vec<_> = modes.iter().filter_map(|word| word.to_str()?.parse().ok()).collect();
        Some(Self { run: run.into(), init, modes: modes.try_into().ok() })
    }

    /// Waits until the box has ended, and takes the terminal out of raw mode.
    pub fn wait_for_the_box(&self) {
        let _ = rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(self.init), WaitOptions::empty()));
        let Some(([input, output, local], terminal)) = self.modes.zip(std::fs::File::open("/dev/tty").ok()) else {
            return;
        };
        let is_in_front = rustix::termios::tcgetpgrp(&terminal) == Ok(rustix::process::getpgrp());
        if let Some(mut modes) = tcgetattr(&terminal).ok().filter(|_| is_in_front) {
            modes.input_modes = InputModes::from_bits_retain(input);
            modes.output_modes = OutputModes::from_bits_retain(output);
            modes.local_modes = LocalModes::from_bits_retain(local);
            let _ = tcsetattr(&terminal, OptionalActions::Now, &modes);
        }
    }
}
