//! From a configuration to a finished run: it resolves the policy, picks the backend and hands over to the supervisor.

mod child;
mod notices;
pub mod registries;
pub mod secrets;

pub use self::child::{Streams, output, spawn};
use crate::backend::{self, Kind, Launch, Notifications, Restraint};
use crate::config::{self, Config};
use crate::guard::{self, Watcher};
use crate::policy::{Isolation, Origin};
use crate::proxy::Authority;
use crate::report::Level;
use crate::resolve::{self, Machine, Request, Resolution};
use crate::state::{self, Crash};
use crate::supervisor::{self, Role, Run, Summary, Terminal};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] config::Error),
    #[error(transparent)]
    Resolve(#[from] resolve::Error),
    #[error(transparent)]
    State(#[from] state::Error),
    #[error(transparent)]
    Backend(#[from] backend::Error),
    #[error(transparent)]
    Supervisor(#[from] supervisor::Error),
    #[error("{without}; and {forbidden}")]
    NoBackend { forbidden: backend::Error, without: backend::Error },
    #[error("{origin} asks for full isolation, {}", if let backend::Error::Unavailable = cause { "which only Linux has".into() } else { format!("but {cause}") })]
    NotFull { origin: Origin, cause: backend::Error },
    #[error("cannot start a box: {0}; check the limits on processes and open files")]
    Spawn(std::io::Error),
    #[error("cannot make the run's certificate authority: {0}; run the command again")]
    Authority(std::io::Error),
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
            Self::Supervisor(supervisor::Error::Backend(error)) => error.status(),
            Self::Reported { status, .. } => *status,
            _ => 125,
        }
    }
}

/// One box to run.
pub struct Job<'a> {
    pub config: &'a Config,
    pub machine: &'a Machine,
    pub request: Request,
    pub level: Level,
    pub keep_running: bool,
    pub role: Role<'a>,
}

impl<'a> Job<'a> {
    pub fn new(config: &'a Config, machine: &'a Machine, request: Request) -> Self {
        Self { config, machine, request, level: Level::Notice, keep_running: false, role: Role::Whole }
    }
}

/// Runs the box from this process, which gives up its standard input and output and can run no second one.
pub fn run(job: &Job<'_>) -> Result<Summary, Error> {
    let (isolation, origin) = job.config.isolation();
    match isolation {
        Isolation::Full => attempt(job, Kind::Full, None).map_err(|error| match (error, origin) {
            (
                Error::Backend(cause @ (backend::Error::Forbidden { .. } | backend::Error::Unavailable)),
                Some(origin),
            ) if origin != Origin::FLAG => Error::NotFull { origin, cause },
            (error, _) => error,
        }),
        Isolation::Landlock => attempt(job, Kind::Landlock, None),
        Isolation::Auto if cfg!(target_os = "macos") => attempt(job, Kind::Seatbelt, None),
        // Trying is the only probe that finds every way in which namespaces are forbidden, and it costs a launch that
        // works nothing.
        Isolation::Auto => match attempt(job, Kind::Full, None) {
            Err(Error::Backend(forbidden @ backend::Error::Forbidden { .. })) => {
                match attempt(job, Kind::Landlock, Some(&forbidden)) {
                    Err(Error::Backend(without)) => Err(Error::NoBackend { forbidden, without }),
                    outcome => outcome,
                }
            }
            outcome => outcome,
        },
    }
}

fn attempt(job: &Job<'_>, kind: Kind, forbidden: Option<&backend::Error>) -> Result<Summary, Error> {
    let Job { config, machine, ref request, level, keep_running, role } = *job;
    let (state, watcher, terminal) = (machine.state(), Watcher::new(), Terminal::find());
    let restraint = Restraint::new(resolve::limits(config, request), kind)?;
    let notifications = Notifications { for_guards: !request.has_read_only_guards, for_trace: request.trace };
    let launch = Launch::begin(kind, notifications, terminal.as_ref().map(Terminal::spec), watcher.fd(), &restraint)?;
    guard::recover(&state);
    let Resolution {
        mut policy,
        project,
        repository,
        mut warnings,
        new_in_ledger,
        excerpt,
        crashes,
        unswept,
        authorities,
        ..
    } = resolve::resolve(config, request, machine, &state, &watcher)?;
    if !unswept.is_empty() {
        let originals = crashes
            .iter()
            .filter_map(Crash::originals)
            .map(|folder| format!("(the originals are in {})", folder.display()));
        let listed: Vec<String> = unswept.iter().map(|path| machine.typed(path)).chain(originals).collect();
        return Err(resolve::Error::Unswept(listed.join(" ")).into());
    }
    let authority =
        policy.network.reads_any().then(|| Authority::new(authorities)).transpose().map_err(Error::Authority)?;
    for (bundle, authority) in policy.bundles.iter_mut().zip(authority.iter().cycle()) {
        bundle.pem.extend(authority.pem.bytes());
    }
    let plan = backend::plan(kind, &policy, &state.scratch())?;
    warnings.extend(notices::lacks(plan.outline(), forbidden, machine));
    warnings.extend(plan.outline().warnings.clone());
    if level >= Level::Notice && kind != Kind::Landlock {
        warnings.extend(resolve::first_hidden(&new_in_ledger, &policy.files, machine));
    }

    // All input is good. No file has been changed until here.
    crashes.into_iter().try_for_each(|crash| crash.dismiss())?;
    state.add_to_ledger(new_in_ledger)?;
    excerpt.iter().for_each(|excerpt| project.keep_excerpt(excerpt));
    if level == Level::Detail {
        warnings.extend(notices::describe(&policy));
    }
    warnings.extend(restraint.notice.clone());
    let starting = plan.launch(&policy, launch)?;
    let ran = supervisor::run(Run {
        policy,
        outline: plan.outline(),
        starting,
        terminal,
        kind,
        restraint,
        authority,
        role,
        warnings,
        watcher,
        state: &state,
        project: &project,
        repository,
        level,
        keep_running,
    });
    // It holds only memory, which the end of this process frees sooner.
    std::mem::forget(plan);
    ran.map_err(|error| match error {
        supervisor::Error::Backend(forbidden @ backend::Error::Forbidden { .. }) => forbidden.into(),
        error => error.into(),
    })
}
