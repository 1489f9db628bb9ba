//! Turns the configuration into a [`Policy`] by looking at this machine. It changes no file. What has to be stored
//! is in the [`Resolution`], for a launch to save.

mod agents;
mod authorities;
mod binary;
mod builder;
mod ceiling;
mod crashes;
mod credentials;
mod entries;
mod environment;
mod git;
mod globs;
mod guards;
mod helper;
mod host_env;
pub mod keeper;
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

pub use authorities::Interception;
pub use crashes::leftovers;
pub use credentials::Unfetched;
pub use environment::variables;
pub use helper::HelperJob;
pub use host_env::{HostEnv, Ignored};
use policy::{Limits, Origin, Policy, Refusal, Service, Target, Tier};
use project::git::{IndexCache, Indexes, Repository};
use project::guard::{self, Watcher};
pub use secrets::first_hidden;

use self::builder::PolicyBuilder;
use crate::config::{Config, PROJECT_FILE};
use crate::state::{self, Crash, PathHistory, Project, State};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot find the current folder ({0}); change to one that exists")]
    NoFolder(std::io::Error),
    #[error("HOME must be the absolute path of a folder other than /; set it")]
    NoHome,
    #[error("{0} is your home or holds it, so the box would get all of it; start in a project, or add --rw {0}")]
    StartsAtHome(String),
    #[error("the current folder is denied ({0}); start in another")]
    StartsInDenied(policy::Origin),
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
    #[error("cannot make the run's certificate authority: {0}; run the command again")]
    Authority(std::io::Error),
    #[error(transparent)]
    Guard(#[from] guard::Error),
    #[error(transparent)]
    State(#[from] state::Error),
}

/// What is asked to run.
#[derive(Clone, Default)]
pub struct RunRequest {
    pub command: Vec<OsString>,
    pub yolo: bool,
    pub trace: bool,
    /// Whether to start the configuration's services first.
    pub with_services: bool,
    /// Whether guarded files can't be changed at all, and nothing counts as known, as srt has it.
    pub has_read_only_guards: bool,
    /// For ralph-box's own work on checkpoints, in place of the rest but for the command.
    pub helper: Option<HelperJob>,
    /// A time limit for this box alone. It applies only if it is shorter than the one that the box has anyway.
    pub timeout: Option<policy::Span>,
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
    pub new_in_path_history: PathHistory,
    pub index_cache: Option<IndexCache>,
    /// The crashed runs that this one has looked into.
    pub crashes: Vec<Crash>,
    /// The dangerous guarded files that those may have left.
    pub unswept: Vec<PathBuf>,
    pub unfetched: Vec<Unfetched>,
    pub interception: Option<Interception>,
    /// A copy of this binary that the policy grants, and that has to be made.
    pub binary_copy: Option<PathBuf>,
}

impl Resolution {
    /// Refuses a run where one that crashed may have left files that the host would run.
    pub fn refuse_unswept(&self, host_env: &HostEnv) -> Result<(), Error> {
        if self.unswept.is_empty() {
            return Ok(());
        }
        let originals = self.crashes.iter().filter_map(Crash::originals);
        let originals = originals.map(|folder| format!("(the originals are in {})", folder.display()));
        let listed: Vec<String> = self.unswept.iter().map(|path| host_env.typed(path)).chain(originals).collect();
        Err(Error::Unswept(listed.join(" ")))
    }
}

/// Those of the policy that [`resolve`] will make.
pub fn limits(config: &Config, request: &RunRequest) -> Limits {
    let limits = if request.helper.is_some() { helper::base_limits(config) } else { config.limits() };
    limits.within(Limits { timeout: request.timeout, ..Limits::default() })
}

/// Each step takes the rules before it into account, so the user's come first.
pub fn resolve(
    config: &Config,
    request: &RunRequest,
    host_env: &HostEnv,
    state: &State,
    watcher: &Watcher,
) -> Result<Resolution, Error> {
    let path_history = state.path_history()?;
    let mut builder = PolicyBuilder::new(config, host_env, &path_history, state);
    if let Some(helper) = &request.helper {
        return helper::resolve(builder, helper, request.command.clone(), watcher);
    }
    rules::add(&mut builder)?;
    let services: Vec<Service> = config.list(|layer| &layer.macos_allow).copied().collect();
    if services.contains(&Service::Keychain) && host_env.real_home.join("Library/Keychains").is_dir() {
        builder.files.add(host_env.real_home.join("Library/Keychains"), Tier::Auth, Origin::FLAG);
    }
    let command = agents::add(&mut builder, request)?;
    let user_git = git::grant_user_config(&mut builder);
    toolchains::add(&mut builder, &command);
    registry_settings::add(&mut builder);
    ceiling::apply(&mut builder, request, &command)?;

    let command = if request.with_services { services::wrap(&mut builder, command)? } else { command };

    // A box that was never swept may have changed the index unseen.
    let crashes = state.records().crashes()?;
    let mut indexes =
        if crashes.is_empty() { Indexes::with(builder.project.index_cache()) } else { Indexes::default() };
    let mut survey = guards::add(&mut builder, &user_git, watcher, &mut indexes, crashes)?;
    let hidden = secrets::hide(&mut builder, &survey.guards, &mut indexes)?;
    guards::refuse_hard_links(&builder, &survey)?;
    // Seatbelt can neither give the box a copy of a file nor tell us at once when one changes.
    survey.guards.are_read_only = request.has_read_only_guards || cfg!(target_os = "macos");
    if !survey.guards.are_read_only {
        entries::choose(&mut builder, &mut survey);
    }
    entries::warn_of_idle_grants(&mut builder, &survey);
    let mut env = environment::of_box(&mut builder);
    let (network, unfetched) = network::add(&mut builder, &mut env)?;
    let (bundles, interception) =
        if network.reads_any() { authorities::find(&builder, &env)? } else { Default::default() };
    let mut git = git::setup(&builder, &user_git, &mut indexes, !survey.guards.are_read_only);
    git.settings.extend(git::ssh_through_proxy(&mut builder, &user_git, &network, &mut env));
    survey.guards.existing.extend(builder.existing_restrictions());

    let policies = config.files.iter().filter(|file| !file.ends_with(PROJECT_FILE) && builder.is_box_made(file));
    let new_in_path_history =
        PathHistory { writable: builder.writable_projects(), policies: policies.cloned().collect(), ..hidden }
            .without(&path_history);
    let flags = config.sourced(|layer| &layer.network.allow).filter(|(_, origin)| *origin == Origin::FLAG);
    for (rule, target) in flags
        .filter_map(|(rule, _)| Some((rule, Target { host: rule.exact()?.clone(), port: rule.port.unwrap_or(443) })))
    {
        if let Err(refusal @ Refusal::BlockedIn { .. }) = network.check(&target) {
            builder.warnings.push(format!("--allow {rule} opens nothing{refusal}"));
        }
    }
    let (warnings, index_cache) = (builder.take_warnings(), indexes.index_cache(&builder.root));
    let PolicyBuilder { files, private, logins, project, repository, binary_copy, .. } = builder;
    let policy = Policy {
        command,
        folder: host_env.folder.clone(),
        files: files.into(),
        guards: survey.guards.into(),
        network,
        git,
        bundles,
        env,
        private,
        logins,
        services,
        limits: limits(config, request),
        trace: request.trace,
    };
    Ok(Resolution {
        policy,
        project,
        repository: repository.filter(|_| !request.has_read_only_guards),
        warnings,
        new_in_path_history,
        index_cache,
        crashes: survey.crashes,
        unswept: survey.unswept,
        unfetched,
        interception,
        binary_copy,
    })
}
