//! Turns the configuration into a [`Policy`] by looking at this machine. It changes nothing there, but may
//! put a copy of this binary in the state folder.

mod agents;
mod authorities;
mod binary;
mod brief;
mod ceiling;
mod crashes;
mod credentials;
mod draft;
mod entries;
mod environment;
mod errand;
mod git;
mod globs;
mod guards;
pub mod keeper;
mod machine;
mod network;
mod outside;
mod registry_settings;
mod rules;
mod secrets;
mod services;
mod toolchains;
mod upstream;

use std::ffi::OsString;
use std::path::PathBuf;

pub use brief::Brief;
pub use crashes::leftovers;
pub use credentials::Unfetched;
pub use environment::variables;
pub use errand::Errand;
pub use machine::{Ignored, Machine};
pub use secrets::first_hidden;

use self::draft::Draft;
use crate::config::{Config, PROJECT_FILE};
use crate::git::{Excerpt, Indexes, Repository};
use crate::guard::{self, Watcher};
use crate::policy::{Limits, Origin, Policy, Refusal, Service, Target, Tier};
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
    #[error("{rule}: a path takes no variable; start it with ~/ or /")]
    Variable { rule: String },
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
    #[error(
        "{path} is guarded, but a box can change it through the hard link {alias}; review it, then remove that link or part the two: cp -p {path} {path}.new && mv {path}.new {path}"
    )]
    HardLink { path: String, alias: String },
    #[error("{}the secret {name}: {problem}", crate::config::place(*origin))]
    Credential { name: String, origin: Origin, problem: String },
    #[error("{name} is not a URL that ralph-box can use; write it like {like}, or unset it")]
    Url { name: String, like: &'static str },
    #[error("port {0} is both the host's and published; give one of the two another number")]
    BothWays(u16),
    #[error("`{0}` is to run outside the box, but there is no such program; install it, or correct its name")]
    NoProgram(String),
    #[error("`{command}` is to run outside the box, but a box can write {path}; move that out of the project")]
    BoxsProgram { command: String, path: String },
    #[error("checkpoints need git, and PATH has none that is out of every box's reach; install it")]
    NoGit,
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
    /// Whether to start the configuration's services first.
    pub with_services: bool,
    /// Whether guarded files can't be changed at all, and nothing counts as known, as srt has it.
    pub has_read_only_guards: bool,
    /// For ralph-box's own work on checkpoints, in place of the rest but for the command.
    pub errand: Option<Errand>,
}

/// The command that runs `text` in a box's shell.
pub fn shell(text: impl Into<OsString>) -> Vec<OsString> {
    vec!["/bin/sh".into(), "-c".into(), text.into()]
}

pub struct Resolution {
    pub policy: Policy,
    pub project: Project,
    /// The repository whose history says what is known.
    pub repository: Option<Repository>,
    /// What will not be as the user may expect.
    pub warnings: Vec<String>,
    /// To be stored before the box starts.
    pub new_in_ledger: Ledger,
    pub excerpt: Option<Excerpt>,
    /// The crashed runs that this one has looked into.
    pub crashes: Vec<Crash>,
    /// The dangerous guarded files that those may have left.
    pub unswept: Vec<PathBuf>,
    pub unfetched: Vec<Unfetched>,
    /// The files and folders of the certificate authorities that the proxy trusts.
    pub authorities: Vec<PathBuf>,
}

/// Those of the policy that [`resolve`] will make.
pub fn limits(config: &Config, request: &Request) -> Limits {
    if request.errand.is_some() { errand::limits(config) } else { config.limits() }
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
    if let Some(errand) = &request.errand {
        return errand::resolve(draft, errand, request.command.clone(), watcher);
    }
    rules::add(&mut draft)?;
    let services: Vec<Service> = config.list(|layer| &layer.macos_allow).copied().collect();
    if services.contains(&Service::Keychain) && machine.real_home.join("Library/Keychains").is_dir() {
        draft.files.add(machine.real_home.join("Library/Keychains"), Tier::Auth, Origin::FLAG);
    }
    let command = agents::add(&mut draft, request)?;
    let user_git = git::grant_user_config(&mut draft);
    toolchains::add(&mut draft, &command);
    registry_settings::add(&mut draft);
    ceiling::apply(&mut draft, request, &command)?;

    let command = if request.with_services { services::wrap(&mut draft, command)? } else { command };

    // A box that was never swept may have changed the index unseen.
    let crashes = state.crashes()?;
    let mut indexes = if crashes.is_empty() { Indexes::with(draft.project.excerpt()) } else { Indexes::default() };
    let mut survey = guards::add(&mut draft, &user_git, watcher, &mut indexes, crashes)?;
    let hidden = secrets::hide(&mut draft, &survey.guards, &mut indexes)?;
    guards::refuse_hard_links(&draft, &survey)?;
    // Seatbelt can neither give the box a copy of a file nor tell us at once when one changes.
    survey.guards.are_read_only = request.has_read_only_guards || cfg!(target_os = "macos");
    if !survey.guards.are_read_only {
        entries::choose(&mut draft, &mut survey);
    }
    entries::warn_of_idle_grants(&mut draft, &survey);
    let mut env = environment::of_box(&mut draft);
    let (network, unfetched) = network::add(&mut draft, &mut env)?;
    let (bundles, authorities) = if network.reads_any() { authorities::find(&draft, &env) } else { Default::default() };
    let mut git = git::setup(&draft, &user_git, &mut indexes, !survey.guards.are_read_only);
    git.settings.extend(git::ssh_through_proxy(&mut draft, &user_git, &network, &mut env));
    survey.guards.existing.extend(draft.existing_restrictions());

    let policies = config.files.iter().filter(|file| !file.ends_with(PROJECT_FILE) && draft.is_box_made(file));
    let new_in_ledger = Ledger { writable: draft.writable_projects(), policies: policies.cloned().collect(), ..hidden }
        .without(&ledger);
    let flags = config.sourced(|layer| &layer.network.allow).filter(|(_, origin)| *origin == Origin::FLAG);
    for (rule, target) in flags
        .filter_map(|(rule, _)| Some((rule, Target { host: rule.exact()?.clone(), port: rule.port.unwrap_or(443) })))
    {
        if let Err(refusal @ Refusal::BlockedIn { .. }) = network.check(&target) {
            draft.warnings.push(format!("--allow {rule} opens nothing{refusal}"));
        }
    }
    let (warnings, excerpt) = (draft.take_warnings(), indexes.excerpt(&draft.root));
    let Draft { files, private, logins, project, repository, .. } = draft;
    let policy = Policy {
        command,
        folder: machine.folder.clone(),
        files,
        guards: survey.guards,
        network,
        git,
        bundles,
        env,
        private,
        logins,
        services,
        limits: config.limits(),
        trace: request.trace,
    };
    Ok(Resolution {
        policy,
        project,
        repository: repository.filter(|_| !request.has_read_only_guards),
        warnings,
        new_in_ledger,
        excerpt,
        crashes: survey.crashes,
        unswept: survey.unswept,
        unfetched,
        authorities,
    })
}
