//! Reads the lines of srt's `--control-fd`, each of which replaces the rules for hosts.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use proxy::messages::HostRules;
use sys::disk;

use crate::config::import::srt::{self, PathExpander};

pub struct HostUpdates<'a> {
    source: File,
    expander: &'a dyn PathExpander,
    /// The line so far. It stops growing once it is too long to be valid.
    line: RefCell<Vec<u8>>,
    has_ended: Cell<bool>,
}

impl<'a> HostUpdates<'a> {
    pub fn new(source: OwnedFd, expander: &'a dyn PathExpander) -> Self {
        Self { source: source.into(), expander, line: RefCell::default(), has_ended: Cell::new(false) }
    }

    /// When this is readable, [`Self::read`] is due.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        (!self.has_ended.get()).then(|| self.source.as_fd())
    }

    /// Returns the rules of each line that is now complete, or what is wrong with it.
    pub fn read(&self) -> Vec<Result<HostRules, String>> {
        let mut buffer = vec![0; 64 << 10];
        let bytes = match (&self.source).read(&mut buffer) {
            Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => return Vec::new(),
            Ok(length @ 1..) => &buffer[..length],
            // The last line needs no line break.
            Ok(0) | Err(_) => {
                self.has_ended.set(true);
                b"\n"
            }
        };
        let (mut line, mut updates) = (self.line.borrow_mut(), Vec::new());
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            if line.len() as u64 <= disk::SMALL_FILE {
                line.extend_from_slice(piece);
            }
            if piece.ends_with(b"\n") {
                updates.extend((!line.trim_ascii().is_empty()).then(|| self.parse(&line)));
                line.clear();
            }
        }
        updates
    }

    fn parse(&self, line: &[u8]) -> Result<HostRules, String> {
        if line.len() as u64 > disk::SMALL_FILE {
            return Err("--control-fd: a line is over 1 MiB".into());
        }
        let network = srt::load_update(String::from_utf8_lossy(line).into_owned(), self.expander);
        network.map(|network| HostRules(network.into())).map_err(|error| error.to_string())
    }
}
