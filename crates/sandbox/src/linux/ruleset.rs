//! Applies Landlock rules. Under full isolation they back up the mounts, and they alone block the host's sockets.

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
pub const ABI_MINIMUM: i32 = 2;
pub const ABI_TRUNCATE: i32 = 3;
pub const ABI_SIGNALS: i32 = 6;
/// From this version on, Landlock controls connections to a socket file.
pub const ABI_UNIX_SOCKETS: i32 = 9;
/// The newest version whose access rights this code knows.
const ABI_NEWEST: ABI = ABI::V9;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tcp {
    /// The box has its own network namespace, so Landlock need not restrict TCP.
    Unrestricted,
    /// The box may not connect. Init checks each address and connects on its behalf.
    NoConnecting,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Access {
    /// The box may list this folder and those beneath it.
    List,
    Read,
    Write,
    /// The box may connect to the path, if it is a socket. The box's own sockets need no rule.
    Connect,
}

pub fn restrict(rules: &[(PathBuf, Access)], tcp: Tcp) -> Result<(), Error> {
    try_restrict(rules, tcp).map_err(|cause| Error::Confine { layer: "Landlock", cause })
}

fn try_restrict(rules: &[(PathBuf, Access)], tcp: Tcp) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let files = Ruleset::default().handle_access(AccessFs::from_all(ABI_NEWEST))?;
    let files = if sys::landlock_abi() < ABI_SIGNALS { files } else { files.scope(Scope::from_all(ABI_NEWEST))? };
    let mut ruleset =
        if tcp == Tcp::Unrestricted { files } else { files.handle_access(AccessNet::ConnectTcp)? }.create()?;
    for (path, access) in rules {
        // A path that has vanished since the plan was made needs no rule.
        let Ok(handle) = disk::open(path, OFlags::PATH) else { continue };
        let rights = rights(*access, disk::type_of(&rustix::fs::fstat(&handle)?));
        if !rights.is_empty() {
            ruleset = ruleset.add_rule(PathBeneath::new(handle, rights))?;
        }
    }
    // These rules make /dev/stdin and /dev/stdout work when the stream is a file outside the granted paths.
    for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
        let rights = match rustix::fs::fcntl_getfl(stream)? & (OFlags::ACCMODE | OFlags::PATH) {
            OFlags::RDONLY => AccessFs::ReadFile.into(),
            OFlags::WRONLY => AccessFs::WriteFile | AccessFs::Truncate,
            OFlags::RDWR => AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::Truncate,
            _ => continue,
        };
        // This fails for pipes and sockets, which need no rule.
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
        Access::Read => AccessFs::from_read(ABI_NEWEST),
        Access::Write => {
            AccessFs::from_all(ABI_NEWEST) & !(AccessFs::ResolveUnix | AccessFs::MakeChar | AccessFs::MakeBlock)
        }
        Access::Connect if kind == FileType::Socket => AccessFs::ResolveUnix.into(),
        Access::Connect => BitFlags::EMPTY,
    };
    if kind == FileType::Directory { rights } else { rights & AccessFs::from_file(ABI_NEWEST) }
}
