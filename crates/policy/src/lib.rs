//! The [`Policy`] says what a box may do. This crate holds it and the decisions that follow from it, and does no I/O.
//!
//! `path_rules` decides on paths, `host_check` on connections, `request_check` on HTTP requests, `push_check` on
//! pushes, `guards` on guarded files, and `git_keys` on changes to git's configuration.
//!
//! This crate is a part of the `ralph-box` program and not an API. Anything in it may change in any release.

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod address_class;
mod credential;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod git_keys;
mod git_setup;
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
pub mod tokens;
mod wildcard;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use credential::{Credential, Secret};
pub use git_keys::{KeyRules, Keys, NO_VALUE};
pub use git_setup::{GitMasks, GitSetup};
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
pub use socket_request::SocketRequest;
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
    pub git: GitSetup,
    /// The CA bundles for the box. There are none unless the proxy intercepts TLS.
    pub bundles: Vec<Bundle>,
    /// The environment variables that are the same on every backend.
    pub env: BTreeMap<OsString, OsString>,
    pub private: Vec<Private>,
    /// A private copy to mount over the project. The rules for the project's paths then apply to the copy.
    pub copy: Option<CopyMounts>,
    pub logins: Vec<Login>,
    pub services: Vec<Service>,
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

/// A macOS service that the box can't use unless the user lists it.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Service {
    /// Every item in the user's keychains that can be read without a prompt
    Keychain,
    /// Certificate checks by the system, which older Go programs need and which can carry data out
    Trustd,
}

/// A file of certificate authorities for the box to trust. The run's own CA is added last.
pub struct Bundle {
    /// The environment variables that are set to the file's path.
    pub variables: Vec<String>,
    pub pem: Vec<u8>,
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
        let mut env = BTreeMap::from([("TMPDIR".into(), places.temp.into())]);
        for (name, value) in [
            ("HTTP_PROXY", places.proxy),
            ("HTTPS_PROXY", places.proxy),
            ("ALL_PROXY", places.proxy),
            ("NO_PROXY", "localhost,127.0.0.1,::1,0.0.0.0"),
        ] {
            env.insert(name.into(), value.into());
            env.insert(name.to_lowercase().into(), value.into());
        }
        env.extend(GitSetup::variables(places.generated));
        env.extend(self.env.clone());
        for (file, bundle) in self.bundle_files(places.generated) {
            env.extend(bundle.variables.iter().map(|name| (name.into(), file.clone().into())));
        }
        env
    }

    /// Returns the path and content of each file that the backend must create in `folder`.
    pub fn generated(&self, folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
        let bundles = self.bundle_files(folder).map(|(file, bundle)| (file, bundle.pem.clone()));
        self.git.files(folder).into_iter().chain(bundles).collect()
    }

    fn bundle_files(&self, folder: &Path) -> impl Iterator<Item = (PathBuf, &Bundle)> {
        self.bundles.iter().enumerate().map(move |(number, bundle)| (folder.join(format!("ca-{number}.pem")), bundle))
    }
}
