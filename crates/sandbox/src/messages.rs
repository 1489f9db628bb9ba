//! The messages between the launcher and init.

use std::io;

use policy::FileCall;
use serde::{Deserialize, Serialize};
use sys::Channel;

use crate::{Error, UsernsError, failed};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum InitRequest {
    /// Init may mount, because the private folders exist and the launcher watches the files to be mounted over.
    Mount,
    /// The command may start, because the launcher has recorded the run.
    Start,
    /// Send a signal to the command, or with `group` to the terminal's foreground process group.
    Signal {
        number: i32,
        group: bool,
    },
    /// Stop every process.
    Pause,
    Resume,
    /// Kill every process.
    End,
    /// Restore missing mounts, because the host may have replaced a hidden or guarded file.
    RestoreMounts,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// This message carries a descriptor for the launcher.
    Descriptor,
    Ready,
    Failed {
        status: u8,
        message: String,
    },
    /// Namespaces can't be used here.
    Forbidden {
        userns_error: UsernsError,
        cause: String,
    },
    /// Init refused the box something. The text says what it was and how to allow it.
    Refused(String),
    PathAccessed(PathAccess),
    /// A system call of the box is suspended until the launcher sends an answer with this number.
    Call(u64, FileCall),
    /// The kernel refused to install a seccomp listener, for this reason.
    NoListener(String),
    /// Init is ending the box because it exceeded this limit.
    Exceeded(LimitExceeded),
    /// The command was stopped by this signal.
    Stopped(i32),
    /// The command has ended, and every other process has been ended.
    Ended(ExitStatus),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ExitStatus {
    Exited(u8),
    Signalled(i32),
}

/// One use of a path by a command that runs with `--trace`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PathAccess {
    pub path: String,
    pub purpose: AccessKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum AccessKind {
    Find,
    Read,
    Write,
}

/// The limit that ended a box.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LimitExceeded {
    Memory,
    Pids,
    Timeout,
}

pub fn channel_pair() -> Result<(Channel, Channel), Error> {
    Channel::pair().map_err(failed("talk to the box"))
}

/// Ignores a send that failed because the receiver has exited. Its own report or exit status explains that better.
pub fn ignore_disconnect(sent: io::Result<()>) -> Result<(), Error> {
    let is_gone = |cause: &io::Error| matches!(cause.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET));
    sent.or_else(|cause| if is_gone(&cause) { Ok(()) } else { Err(failed("talk to the box")(cause)) })
}
