//! What a box may do: the [`Policy`], and its verdicts on paths, hosts and git's keys. Nothing here does any I/O.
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
pub use limits::{Limits, Size, Span, count};
pub use meter::{ApiError, Meter, Usage};
pub use overmount_protocol::{CallResult, FileCall, Mounter, Operand, Overmount};
pub use path_rules::{Files, Origin, Rule, StandIn, Tier, Tracked, renamed};
pub use push_check::PushGuard;
pub use request_check::{RequestRule, UrlPath};
pub use secret_names::{CopyName, SecretNames};
pub use socket_request::SocketRequest;
pub use wildcard::{Wildcard, split_glob};

/// The name of a project's own configuration file.
pub const PROJECT_FILE: &str = ".ralph-box.toml";

/// The one source of truth about a run, which every backend enforces in its own way. Nothing changes it once it is made.
#[derive(Default)]
pub struct Policy {
    pub command: Vec<OsString>,
    /// Where the command starts.
    pub folder: PathBuf,
    pub files: Arc<Files>,
    pub guards: Arc<Guards>,
    pub network: Network,
    pub git: GitSetup,
    /// Empty unless the proxy opens TLS.
    pub bundles: Vec<Bundle>,
    /// The variables that do not depend on the backend.
    pub env: BTreeMap<OsString, OsString>,
    pub private: Vec<Private>,
    pub logins: Vec<Login>,
    pub services: Vec<Service>,
    pub limits: Limits,
    /// Whether to note the paths that the command looks for.
    pub trace: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    /// The best that the machine gives
    #[default]
    Auto,
    /// Namespaces, Landlock and seccomp
    Full,
    /// No namespaces
    Landlock,
}

/// A service of macOS that stays shut unless it is named.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Service {
    /// Every item of the user's keychains that asks no question
    Keychain,
    /// Certificate checks by the system, which older Go programs need and which can carry data out
    Trustd,
}

/// Certificate authorities for the box to trust. The run's own is added last.
pub struct Bundle {
    /// The variables that are to name the file.
    pub variables: Vec<String>,
    pub pem: Vec<u8>,
}

/// A folder of the box's own that lasts between runs: its home, or an agent's state.
pub struct Private {
    /// Where it is kept.
    pub stored: PathBuf,
    /// The host's folder that it stands in for, unless that would have to be created in a granted folder.
    pub replaces: Option<PathBuf>,
    /// The variable that tells programs where it is.
    pub variable: Option<String>,
    /// Files to put in it, unless the same content was put there before.
    pub seeds: Vec<(PathBuf, Vec<u8>)>,
}

/// An agent's login: the host's file, and the box's copy of it.
pub struct Login {
    pub agent: String,
    pub host: PathBuf,
    pub copy: PathBuf,
}

/// Where a backend puts what it provides.
pub struct Places<'a> {
    pub temp: &'a Path,
    /// The folder with [`Policy::generated`].
    pub generated: &'a Path,
    /// A URL.
    pub proxy: &'a str,
}

impl Policy {
    /// The command's whole environment, but for the variables of the private folders.
    pub fn environment(&self, places: &Places<'_>) -> BTreeMap<OsString, OsString> {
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

    /// The files that a backend is to put in `folder`.
    pub fn generated(&self, folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
        let bundles = self.bundle_files(folder).map(|(file, bundle)| (file, bundle.pem.clone()));
        self.git.files(folder).into_iter().chain(bundles).collect()
    }

    fn bundle_files(&self, folder: &Path) -> impl Iterator<Item = (PathBuf, &Bundle)> {
        self.bundles.iter().enumerate().map(move |(number, bundle)| (folder.join(format!("ca-{number}.pem")), bundle))
    }
}
