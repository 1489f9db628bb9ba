//! What the launcher and init say to each other.

use std::io;

use policy::FileCall;
use serde::{Deserialize, Serialize};
use sys::Channel;

use crate::{Error, UsernsError, failed};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum InitRequest {
    /// The private folders are there, and the files to be covered are watched.
    Mount,
    /// The run is on record.
    Start,
    /// To the command, or with `group` to whatever has the terminal.
    Signal {
        number: i32,
        group: bool,
    },
    /// Stop every process.
    Pause,
    Resume,
    /// Kill every process.
    End,
    /// The host may have replaced a hidden or guarded file.
    Protect,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// It comes with a descriptor for the supervisor.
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
    /// Init refused the box something; this says what and how to allow it.
    Refused(String),
    Looked(PathAccess),
    /// The caller waits until the launcher answers under this number.
    Call(u64, FileCall),
    /// The kernel would not hand init the box's calls, for this reason.
    NoListener(String),
    /// Init is ending the box for this.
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

/// A traced command's use of a path.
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

/// For what a process of the box waits for. If it has ended, its own word or status is the better error.
pub fn unless_gone(sent: io::Result<()>) -> Result<(), Error> {
    let is_gone = |cause: &io::Error| matches!(cause.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET));
    sent.or_else(|cause| if is_gone(&cause) { Ok(()) } else { Err(failed("talk to the box")(cause)) })
}
