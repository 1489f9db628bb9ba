//! The part of the plan that is sent to init. Init is forked before the plan exists, so it does not inherit it.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use policy::StandIn;
use serde::{Deserialize, Serialize};

use crate::init::Command;
use crate::linux::ruleset::Access;

#[derive(Serialize, Deserialize)]
pub struct InitConfig {
    /// The mounts, parents before their children.
    pub mounts: Vec<Mount>,
    pub copy: Option<policy::CopyMounts>,
    pub has_landlock: bool,
    /// The paths that the user granted by name. The box may connect to those that are sockets.
    pub named: Vec<OsString>,
    pub command: Command,
    /// The loopback addresses in the box that the proxy forwards to the host's loopback.
    pub direct: Vec<SocketAddr>,
    /// The paths whose parents init should pin early, for speed. This is empty unless there are many.
    pub pins: Vec<OsString>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    /// A bind mount of the host's file or folder at the same path.
    Host {
        writable: bool,
    },
    /// The host's device. The box can write to it, but can't change its mode or owner.
    Device,
    /// A private folder, which is stored at this path on the host.
    PrivateFolder(#[serde(with = "raw_path")] PathBuf),
    TempFolder,
    /// An empty, read-only folder that only holds other mounts.
    EmptyFolder,
    Proc,
    Devpts,
    Link(#[serde(with = "raw_path")] PathBuf),
    GeneratedFile(Vec<policy::Part>),
    /// A file or folder that can't be opened. A `passable` folder can be traversed, to reach the mounts beneath it.
    Mask {
        passable: bool,
    },
    StandIn(StandIn),
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    #[serde(with = "raw_path")]
    pub at: PathBuf,
    pub source: Source,
    /// Whether it is mounted over one of the host's files. Such a mount is lost if the host replaces that file.
    pub over_host: bool,
    /// Whether it is inside one of the host's folders that the box can write.
    pub in_writable: bool,
    /// Whether the launch must fail if there is no file to mount over.
    pub required: bool,
    /// How many of its parent folders must be pinned, so that the box can't rename them and move the mount away.
    pub pins: usize,
}

impl InitConfig {
    /// Returns the Landlock rules, if the kernel has Landlock. They repeat where the box may write. They allow reading
    /// everywhere, because the mounts already decide what is visible.
    pub fn access(&self) -> Option<Vec<(OsString, Access)>> {
        let writable = self.mounts.iter().filter(|mount| {
            matches!(
                mount.source,
                Source::Host { writable: true }
                    | Source::Device
                    | Source::PrivateFolder(_)
                    | Source::TempFolder
                    | Source::Proc
                    | Source::Devpts
            )
        });
        let mut rules = vec![("/".into(), Access::Read)];
        rules.extend(writable.map(|mount| (mount.at.clone().into(), Access::Write)));
        rules.extend(self.named.iter().map(|path| (path.clone(), Access::Connect)));
        self.has_landlock.then_some(rules)
    }
}

impl Mount {
    pub fn pinned(&self) -> impl Iterator<Item = &Path> {
        self.at.ancestors().skip(1).take(self.pins)
    }

    /// Whether it hides one of the host's files or makes it read-only.
    pub fn is_restriction(&self) -> bool {
        self.over_host
            && matches!(
                self.source,
                Source::Host { writable: false } | Source::GeneratedFile(_) | Source::Mask { .. } | Source::StandIn(_)
            )
    }
}

/// Serializes a path as bytes. By default, serde would refuse a path that is not UTF-8.
mod raw_path {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    pub fn serialize<S: serde::Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(path.as_os_str().as_bytes())
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
        <&[u8]>::deserialize(input).map(|bytes| std::ffi::OsStr::from_bytes(bytes).into())
    }
}
