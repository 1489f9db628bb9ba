//! What the guards, outside, and a box with mounts say to each other about private copies of guarded files.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// A mount over a guarded file or folder of the host's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Overmount {
    pub at: OsString,
    /// The private copy, relative to the store. With none, the host's own is made read-only.
    pub copy: Option<OsString>,
    /// The folders in it through which the host's own show.
    pub shared: Vec<OsString>,
}

/// A system call of the box's that a mount might make fail, and that the launcher can make in its place.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FileCall {
    Unlink(Operand),
    Rmdir(Operand),
    Mkdir(Operand),
    Rename { from: Operand, to: Operand, may_replace: bool },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Operand {
    /// Absolute, and through no link.
    pub path: OsString,
    /// The device and inode of the folder that holds it in the box, which may be a private copy.
    pub folder: (u64, u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallResult {
    /// The kernel makes the call. The mounts still hold, so a path that the box has changed meanwhile gains it nothing.
    Proceed,
    Done,
    Failed(i32),
}
