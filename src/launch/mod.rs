//! From a configuration to a finished run: this picks the backend, and `sequence` runs the box with it.

pub mod agent;
mod child;
mod copy_update;
mod head_start;
mod notices;
pub mod registries;
mod registry_tool;
pub mod secrets;
mod sequence;

use std::cell::Cell;

use policy::{Isolation, Origin};
use sandbox::{ExitStatus, Kind, LimitExceeded, PathAccess};
use serde::{Deserialize, Serialize};
use sys::Channel;

pub use self::child::{Child, Streams, output, spawn};
pub use self::head_start::HeadStart;
use crate::config::{self, Config};
use crate::report::Level;
use crate::resolve::{self, HostEnv, RunRequest};
use crate::state;
use crate::supervisor::{self, HostUpdates, Role, Traffic};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] config::Error),
    #[error(transparent)]
    Resolve(#[from] resolve::Error),
    #[error(transparent)]
    State(#[from] state::Error),
    #[error(transparent)]
    Backend(#[from] sandbox::Error),
    #[error(transparent)]
    Supervisor(#[from] supervisor::Error),
    #[error("{without}; and {forbidden}")]
    NoBackend { forbidden: sandbox::Error, without: sandbox::Error },
    #[error("{origin} asks for full isolation, {}", if let sandbox::Error::Unavailable = cause { "which only Linux has".into() } else { format!("but {cause}") })]
    NotFull { origin: Origin, cause: sandbox::Error },
    #[error("cannot start a box: {0}; check the limits on processes and open files")]
    Spawn(std::io::Error),
    #[error("cannot publish port {on_host}: {cause}; choose one that is free, and above 1023: --publish PORT:{in_box}")]
    Publish { on_host: u16, in_box: u16, cause: std::io::Error },
    #[error("--publish {0} needs full isolation; without it, a port has the same number inside and outside")]
    PublishedElsewhere(config::ports::Published),
    #[error("ended the box, because a guarded file could not be set aside; review it before you use the project")]
    Unguarded,
    #[error("ended the box, because the proxy failed ({0}); run the command again")]
    Proxy(String),
    #[error(
        "the secret {name}: its command {problem}; make it print the value when you run it in /, and write its files like ./NAME"
    )]
    Fetch { name: String, problem: String },
    /// One of the above, as a child reported it.
    #[error("{message}")]
    Reported { status: u8, message: String },
}

impl Error {
    pub fn status(&self) -> u8 {
        match self {
            Self::Backend(error) | Self::Supervisor(supervisor::Error::Backend(error)) => error.status(),
            Self::Reported { status, .. } => *status,
            _ => 125,
        }
    }
}

/// One box to run.
pub struct Job<'a> {
    pub config: &'a Config,
    pub host_env: &'a HostEnv,
    pub request: RunRequest,
    pub level: Level,
    pub keep_running: bool,
    pub role: Role<'a>,
    /// Gets the box's use of models while it runs.
    pub usage: Option<&'a Channel>,
    pub updates: Option<&'a HostUpdates<'a>>,
    /// The first backend that is tried takes it.
    pub head_start: Cell<Option<HeadStart>>,
}

impl<'a> Job<'a> {
    pub fn new(config: &'a Config, host_env: &'a HostEnv, request: RunRequest) -> Self {
        Self {
            config,
            host_env,
            request,
            level: Level::Notice,
            keep_running: false,
            role: Role::Run,
            usage: None,
            updates: None,
            head_start: Cell::new(None),
        }
    }
}

/// How a run went.
#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub ending: ExitStatus,
    pub excess: Option<LimitExceeded>,
    pub traffic: Traffic,
    pub looks: Vec<PathAccess>,
    /// The text with which macOS has marked the run's denials in the system log.
    pub log_tag: Option<String>,
}

/// Runs the box from this process, which gives up its standard input and output and can run no second one.
pub fn run(job: &Job<'_>) -> Result<Summary, Error> {
    let (isolation, origin) = job.config.isolation();
    match isolation {
        Isolation::Full => sequence::run(job, Kind::Full, None).map_err(|error| match (error, origin) {
            (
                Error::Backend(cause @ (sandbox::Error::Forbidden { .. } | sandbox::Error::Unavailable)),
                Some(origin),
            ) if origin != Origin::FLAG => Error::NotFull { origin, cause },
            (error, _) => error,
        }),
        Isolation::Landlock => sequence::run(job, Kind::Landlock, None),
        Isolation::Auto if cfg!(target_os = "macos") => sequence::run(job, Kind::Seatbelt, None),
        // Trying is the only probe that finds every way in which namespaces are forbidden, and it costs a launch that
        // works nothing.
        Isolation::Auto => match sequence::run(job, Kind::Full, None) {
            Err(Error::Backend(forbidden @ sandbox::Error::Forbidden { .. })) => {
                match sequence::run(job, Kind::Landlock, Some(&forbidden)) {
                    Err(Error::Backend(without)) => Err(Error::NoBackend { forbidden, without }),
                    outcome => outcome,
                }
            }
            outcome => outcome,
        },
    }
}
