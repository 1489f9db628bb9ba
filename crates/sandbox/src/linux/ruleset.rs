//! Landlock. Under full isolation it is a second lock on the files, and the only one on the host's sockets.

use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;

use landlock::{
    ABI, Access as _, AccessFs, AccessNet, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetStatus, Scope,
};
use rustix::fs::OFlags;
use sys::disk::{self, FileType};

use crate::Error;

/// Before this version, Landlock refuses every rename between folders.
pub const FIRST_USABLE: i32 = 2;
pub const GOVERNS_TRUNCATE: i32 = 3;
pub const GOVERNS_SIGNALS: i32 = 6;
/// From this version, Landlock governs connecting to a socket file.
pub const GOVERNS_SOCKETS: i32 = 9;
/// The newest version whose rights are assigned here.
const KNOWN: ABI = ABI::V9;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tcp {
    /// The box has a network of its own.
    Free,
    /// Init connects for the box.
    NoConnecting,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Access {
    /// The names in a folder and in those beneath it.
    List,
    Read,
    Write,
    /// Only if the path is a socket. The box's own sockets need no rule.
    Connect,
}

pub fn restrict(rules: &[(PathBuf, Access)], tcp: Tcp) -> Result<(), Error> {
    try_restrict(rules, tcp).map_err(|cause| Error::Confine { layer: "Landlock", cause })
}

fn try_restrict(rules: &[(PathBuf, Access)], tcp: Tcp) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let files = Ruleset::default().handle_access(AccessFs::from_all(KNOWN))?.scope(Scope::from_all(KNOWN))?;
    let mut ruleset = if tcp == Tcp::Free { files } else { files.handle_access(AccessNet::ConnectTcp)? }.create()?;
    for (path, access) in rules {
        // What has vanished since the launch needs no right.
        let Ok(handle) = disk::open(path, OFlags::PATH) else { continue };
        let rights = rights(*access, disk::type_of(&rustix::fs::fstat(&handle)?));
        if !rights.is_empty() {
            ruleset = ruleset.add_rule(PathBeneath::new(handle, rights))?;
        }
    }
    // For /dev/stdin and /dev/stdout, when the stream is a file that the box can't otherwise see.
    for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
        let rights = match rustix::fs::fcntl_getfl(stream)? & (OFlags::ACCMODE | OFlags::PATH) {
            OFlags::RDONLY => AccessFs::ReadFile.into(),
            OFlags::WRONLY => AccessFs::WriteFile | AccessFs::Truncate,
            OFlags::RDWR => AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::Truncate,
            _ => continue,
        };
        // Pipes and sockets take no rule, and need none.
        let _ = (&mut ruleset).add_rule(PathBeneath::new(stream, rights));
    }
    match ruleset.restrict_self()?.ruleset {
        RulesetStatus::NotEnforced => Err(io::Error::from(io::ErrorKind::Unsupported).into()),
        _ => Ok(()),
    }
}

fn rights(access: Access, kind: FileType) -> BitFlags<AccessFs> {
    let rights = match access {
        Access::List => AccessFs::ReadDir.into(),
        Access::Read => AccessFs::from_read(KNOWN),
        Access::Write => {
            AccessFs::from_all(KNOWN) & !(AccessFs::ResolveUnix | AccessFs::MakeChar | AccessFs::MakeBlock)
        }
        Access::Connect if kind == FileType::Socket => AccessFs::ResolveUnix.into(),
        Access::Connect => BitFlags::EMPTY,
    };
    if kind == FileType::Directory { rights } else { rights & AccessFs::from_file(KNOWN) }
}
