//! What the guards, outside, and a box with mounts say to each other about private copies of guarded files.

use std::ffi::OsString;
use std::io;
use std::path::Path;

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

/// How the guards reach the init of a box that has mounts.
pub trait Mounter: Send {
    /// Called once, before the command starts. The copies are in `store`. The box's calls on `names`, which slashes
    /// separate, are to be passed on. With `waits`, it returns only when init has made all the mounts or has failed.
    fn begin(&self, store: Option<&Path>, names: OsString, mounts: Vec<Overmount>, waits: bool) -> io::Result<()>;
    /// Returns whether the path was without its mount until now. Once the box has ended, it needs none.
    fn mount(&self, mount: Overmount) -> io::Result<bool>;
    /// Answers the box's call that was passed on under this number.
    fn answer(&self, number: u64, result: CallResult);
}
