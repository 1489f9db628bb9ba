//! The messages between the launcher's guards and init, under full isolation. The box sees a private copy of each
//! guarded file, which init mounts over the host's file. The mounts themselves are made in the sandbox crate.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// A mount over one of the host's guarded files or folders.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Overmount {
    pub at: OsString,
    /// The copy's path, relative to the folder of all copies. With `None`, the host's file is mounted read-only.
    pub copy: Option<OsString>,
    /// The names of the subfolders in which the box sees the host's content instead of the copy's.
    pub shared: Vec<OsString>,
}

/// A system call by the box that could fail because of an overmount. The launcher can make it on the box's behalf.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FileCall {
    Unlink(Operand),
    Rmdir(Operand),
    Mkdir(Operand),
    Rename { from: Operand, to: Operand, may_replace: bool },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Operand {
    /// The absolute path, with the symlinks in its parent resolved.
    pub path: OsString,
    /// The device and inode of its parent folder as the box sees it, which may be a private copy.
    pub folder: (u64, u64),
    /// Whether the calling process has the name `git`.
    pub is_from_git: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallResult {
    /// The kernel makes the call. The mounts still apply, so the box gains nothing by changing the path meanwhile.
    Proceed,
    Done,
    Failed(i32),
}

/// The guards' connection to init, which makes the overmounts.
pub trait Mounter: Send {
    /// Sends the first mounts, before the command starts. The copies are in the folder `store`. Init is to forward
    /// calls on the file names in `names`, which slashes separate. With `waits`, this blocks until init is done.
    fn begin(&self, store: Option<&Path>, names: OsString, mounts: Vec<Overmount>, waits: bool) -> io::Result<()>;
    /// Mounts over one path, and returns whether the mount was missing. Once the box has ended, it returns false.
    fn mount(&self, mount: Overmount) -> io::Result<bool>;
    /// Answers the call that init forwarded with this number.
    fn answer(&self, number: u64, result: CallResult);
}
