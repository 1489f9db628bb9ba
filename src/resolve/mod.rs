//! Turns the configuration into a [`Policy`] by looking at this machine. It changes nothing there.

mod agents;
mod ceiling;
mod draft;
mod environment;
mod git;
mod globs;
mod guards;
mod machine;
mod registry_settings;
mod rules;
mod secrets;
mod toolchains;

use std::ffi::OsString;
use std::path::PathBuf;

pub use environment::{Variable, variables};
pub use machine::Machine;

use self::draft::Draft;
use crate::config::{Config, PROJECT_FILE};
use crate::git::Indexes;
use crate::guard::{self, Watcher};
use crate::policy::{Origin, Policy, Service, Tier};
use crate::state::{self, Crash, Ledger, Project, State};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot find the current folder ({0}); change to one that exists")]
    NoFolder(std::io::Error),
    #[error("HOME must be the absolute path of a folder other than /; set it")]
    NoHome,
    #[error("{0} is your home or holds it, so the box would get all of it; start in a project, or add --rw {0}")]
    StartsAtHome(String),
    #[error("the current folder is denied ({0}); start in another")]
    StartsInDenied(crate::policy::Origin),
    #[error("{rule}: no such file or folder; create it, or leave the rule out")]
    Missing { rule: String },
    #[error("{rule}: {secret} is a secret, which only the auth tier opens; to read it: --auth {path}")]
    Secret { rule: String, path: String, secret: String },
    #[error("{rule}: a box could have made the link {link}; if you mean its target, name that: {instead}")]
    Link { rule: String, link: String, instead: String },
    #[error("{rule}: {ceiling} {says}; leave the rule out")]
    Ceiling { rule: String, ceiling: Origin, says: String },
    #[error("{ceiling} forbids running an agent without its questions; leave out {flag}")]
    NoYolo { ceiling: Origin, flag: String },
    #[error("{0} can't be granted, since the box has its own; name a single device, or leave it out")]
    KernelFolder(String),
    #[error("{rule}: {cause}; correct the pattern")]
    Glob { rule: String, cause: globset::ErrorKind },
    #[error("cannot search {0} for what a glob denies; give yourself access with chmod, or --deny that folder")]
    Unlistable(String),
    #[error("--yolo adds an agent's own flags, and {0} is not an agent with a profile; leave it out")]
    NoAgent(String),
    #[error(
        "an earlier run ended before its last sweep, and the host would run these: {0}; review or remove them, then run: ralph-box trust"
    )]
    Unswept(String),
    #[error(transparent)]
    Guard(#[from] guard::Error),
    #[error(transparent)]
    State(#[from] state::Error),
}

/// What is asked to run.
#[derive(Clone, Default)]
pub struct Request {
    pub command: Vec<OsString>,
    pub yolo: bool,
    pub trace: bool,
}

pub struct Resolution {
    pub policy: Policy,
    pub project: Project,
    /// What will not be as the user may expect.
    pub warnings: Vec<String>,
    /// To be stored before the box starts.
    pub new_in_ledger: Ledger,
    /// The crashed runs that this one has looked into.
    pub crashes: Vec<Crash>,
    /// The dangerous guarded files that those may have left.
    pub unswept: Vec<PathBuf>,
}

/// Each step takes the rules before it into account, so the user's come first.
pub fn resolve(
    config: &Config,
    request: &Request,
    machine: &Machine,
    state: &State,
    watcher: &Watcher,
) -> Result<Resolution, Error> {
    let ledger = state.ledger()?;
    let mut draft = Draft::new(config, machine, &ledger, state);
    rules::add(&mut draft)?;
    let services: Vec<Service> = config.list(|layer| &layer.macos_allow).copied().collect();
    if services.contains(&Service::Keychain) && machine.real_home.join("Library/Keychains").is_dir() {
        draft.files.add(machine.real_home.join("Library/Keychains"), Tier::Auth, Origin::FLAG);
    }
    let command = agents::add(&mut draft, request)?;
    let user_git = git::grant_user_config(&mut draft);
    toolchains::add(&mut draft, &command);
    registry_settings::add(&mut draft)?;
    ceiling::apply(&mut draft, request, &command)?;

    let mut indexes = Indexes::default();
    let mut survey = guards::add(&mut draft, &user_git, watcher, &mut indexes, state.crashes()?)?;
    let hidden = secrets::hide(&mut draft, &survey.secrets, &mut indexes)?;
    let git = git::setup(&draft, &user_git, &mut indexes);
    survey.guards.existing.extend(draft.existing_restrictions());

    let network = config.network();
    let policies = config.files.iter().filter(|file| !file.ends_with(PROJECT_FILE) && draft.is_box_made(file));
    let new_in_ledger =
        Ledger { hidden, writable: draft.writable_projects(), policies: policies.cloned().collect() }.without(&ledger);
    let mut warnings = draft.take_warnings();
    let by_name = network.allow.iter().filter(|rule| rule.exact().is_some_and(|host| host.to_string() == "localhost"));
    warnings.extend(by_name.filter(|_| network.loopback().is_empty()).map(|rule| {
        let by_address = rule.to_string().replace("localhost", "127.0.0.1");
        format!(
            "--allow {rule} opens nothing, since no name may lead to this machine; to reach it: --allow {by_address}"
        )
    }));
    let Draft { files, private, logins, project, mut env, .. } = draft;
    for (name, Variable { value, origin, .. }) in variables(config, machine) {
        if origin.is_user() || !env.contains_key(&name) {
            env.insert(name, value);
        }
    }
    let policy = Policy {
        command,
        folder: machine.folder.clone(),
        files,
        guards: survey.guards,
        network,
        git,
        env,
        private,
        logins,
        services,
        limits: config.limits(),
        trace: request.trace,
    };
    Ok(Resolution { policy, project, warnings, new_in_ledger, crashes: survey.crashes, unswept: survey.unswept })
}
