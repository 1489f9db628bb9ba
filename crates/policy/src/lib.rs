//! The [`Policy`] says what a box may do. This crate holds it and the decisions that follow from it, and does no I/O.
//!
//! `path_rules` decides on paths, `host_check` on connections, `request_check` on HTTP requests, `push_check` on
//! pushes, `guards` on guarded files, and `git_keys` on changes to git's configuration.
//!
//! This crate is a part of the `ralph-box` program and not an API. Anything in it may change in any release.

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod address_class;
mod credential;
mod folding;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod git_keys;
mod guards;
mod host_check;
mod host_pattern;
mod limits;
mod meter;
mod overmount_protocol;
mod path_rules;
mod push_check;
mod request_check;
mod secret_names;
mod socket_request;
mod wildcard;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use credential::{Credential, Secret};
pub use folding::fold;
pub use git_keys::{KeyRules, Keys, NO_VALUE};
pub use guards::{Guarded, Guards, LEVELS, RelativeHooks};
pub use host_check::{HostCeiling, Network, Refusal, Upstream};
pub use host_pattern::{Host, HostPattern, Target, WEB_PORTS};
pub use limits::{Cpus, Limits, Size, Span, count};
pub use meter::Meter;
pub use overmount_protocol::{CallResult, FileCall, Mounter, Operand, Overmount};
pub use path_rules::{Files, Origin, Rule, StandIn, Tier, Tracked, renamed};
pub use push_check::PushGuard;
pub use request_check::{RequestRule, UrlPath};
pub use secret_names::{CopyName, SecretNames};
pub use socket_request::{PREAMBLE, SocketRequest};
pub use wildcard::{Wildcard, split_glob};

/// The name of a project's own configuration file.
pub const PROJECT_FILE: &str = ".ralph-box.toml";

/// All the rules of a run. Each backend enforces them in its own way. A policy never changes once it is made.
#[derive(Default)]
pub struct Policy {
    pub command: Vec<OsString>,
    /// The command's working directory.
    pub folder: PathBuf,
    pub files: Arc<Files>,
    pub guards: Arc<Guards>,
    pub network: Network,
    pub tools: Option<Box<dyn ToolSetup>>,
    /// The text that the box sees in place of some of the system's files, if the backend has mounts.
    pub system_files: Vec<(PathBuf, Vec<Part>)>,
    /// The environment variables that are the same on every backend.
    pub env: BTreeMap<OsString, OsString>,
    pub private: Vec<Private>,
    /// A private copy to mount over the project. The rules for the project's paths then apply to the copy.
    pub copy: Option<CopyMounts>,
    pub logins: Vec<Login>,
    pub macos: MacosRules,
    pub limits: Limits,
    /// Whether to record the paths that the command tries to use (`--trace`).
    pub trace: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    /// The strongest that this machine supports
    #[default]
    Auto,
    /// Namespaces, Landlock and seccomp
    Full,
    /// No namespaces
    Landlock,
}

/// The rules that only Seatbelt needs. A box there shares the Mac's loopback, and nothing can tell whose a port is.
#[derive(Default)]
pub struct MacosRules {
    pub services: Vec<Service>,
    /// The ports on which the box may listen, and to which it may connect unless they are closed.
    pub own_ports: BTreeSet<u16>,
    /// The ports that are blocked, or on which the host listened at launch.
    pub closed_ports: BTreeSet<u16>,
}

/// A part of macOS that the box can't use unless the user lists it.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Service {
    /// Every item in the user's keychains that can be read without a prompt
    Keychain,
    /// Certificate checks by the system, which older Go programs need and which can carry data out
    Trustd,
    /// Servers on any port, and connections to each port of the Mac that was free at launch
    Localhost,
    /// The shared memory and semaphores of the user's programs, as PostgreSQL and LMDB need
    SharedMemory,
    /// The daemon for preferences, without which Codex does not start
    Preferences,
    /// The names in the folders above the project, which older versions of Bun list
    ParentFolders,
}

/// Fits the user's tools to a box, by pointing them at its proxy, for example. Nothing here confines the box.
pub trait ToolSetup: Send + Sync {
    fn add_variables(&self, env: &mut BTreeMap<OsString, OsString>, places: &BackendPaths<'_>);
    fn files(&self, folder: &Path) -> Vec<(PathBuf, Vec<Part>)>;
}

/// A part of a generated file.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Part {
    Bytes(Vec<u8>),
    /// A range of a host's file that the box may read. The kernel copies it, which is quicker than passing it to init.
    Copied(OsString, std::ops::Range<u64>),
}

/// A private folder that lasts between runs, such as the box's home or an agent's state.
pub struct Private {
    /// Where it is stored on the host.
    pub stored: PathBuf,
    /// The path at which the box sees it. This is `None` if that path would have to be created in a granted folder.
    pub replaces: Option<PathBuf>,
    /// The environment variable that tells programs where it is.
    pub variable: Option<String>,
    /// Files to copy into it, with their contents. A file is skipped if the same content was copied before.
    pub seeds: Vec<(PathBuf, Vec<u8>)>,
}

/// The paths are `OsString`s because they are sent to init, and need not be UTF-8.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct CopyMounts {
    pub project: OsString,
    pub stored: OsString,
    pub overlays: Vec<Overlay>,
}

/// Shows each of the `folders` of `lower` in `target`, where it is an empty folder. The box's changes go to `upper`.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Overlay {
    pub lower: OsString,
    pub upper: OsString,
    pub target: OsString,
    pub folders: Vec<String>,
}

/// An agent's login file on the host, and the box's copy of it.
pub struct Login {
    pub agent: String,
    pub host: PathBuf,
    pub copy: PathBuf,
}

/// The locations that the backend chooses, and that the command's environment refers to.
pub struct BackendPaths<'a> {
    pub temp: &'a Path,
    /// The folder that holds the files from [`Policy::generated`].
    pub generated: &'a Path,
    /// The proxy's URL.
    pub proxy: &'a str,
}

impl Policy {
    /// If the box has a seed of a private folder at `path`, returns where the host keeps that file.
    pub fn stored_seed(&self, path: &Path) -> Option<PathBuf> {
        let private = self.private.iter().find(|private| private.replaces.as_deref() == path.parent())?;
        private.seeds.iter().find(|(name, _)| path.ends_with(name)).map(|(name, _)| private.stored.join(name))
    }

    /// Returns the command's whole environment, except for the variables that point at the private folders.
    pub fn environment(&self, places: &BackendPaths<'_>) -> BTreeMap<OsString, OsString> {
        let mut env = self.env.clone();
        self.tools.iter().for_each(|tools| tools.add_variables(&mut env, places));
        env.entry("TMPDIR".into()).or_insert(places.temp.into());
        env
    }

    /// Returns the path and content of each file that the backend must create in `folder`.
    pub fn generated(&self, folder: &Path) -> Vec<(PathBuf, Vec<Part>)> {
        self.tools.iter().flat_map(|tools| tools.files(folder)).collect()
    }
}
