//! Turns the configuration into a [`Policy`] by looking at this machine. It changes no file: whatever has to be stored
//! is returned in the [`Resolution`], for the launch to save.

mod agents;
mod binary;
mod builder;
mod ca_bundles;
mod ceiling;
mod copy;
mod crashes;
mod credentials;
mod environment;
mod git;
mod git_conditions;
mod globs;
mod guards;
mod helper;
mod home_settings;
mod host_command;
mod host_env;
mod leftovers;
pub mod loop_inputs;
mod macos;
mod network;
mod project_secrets;
mod registry_settings;
mod rules;
mod services;
mod toolchains;
mod tools;
mod upstream;
mod user_rule;
mod writable_guards;
mod wsl;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

pub use agents::location as agent_folder;
pub use agents::named_files::Named;
pub use binary::can_box_write;
pub use ca_bundles::Interception;
pub use copy::CopyUpdate;
#[cfg(target_os = "linux")]
pub use copy::overlay;
pub use credentials::Unfetched;
pub use environment::variables;
pub use helper::{HelperJob, ProjectAccess};
pub use host_command::{HostCommand, is_program, system_program};
pub use host_env::{HostEnv, IgnoredRepository};
pub use leftovers::leftovers;
pub use macos::flag_for as macos_flag;
use policy::{Files, Limits, Origin, Policy, Refusal, Target};
use project::git::{IndexCache, Indexes, Repository};
use project::guard::{self, Watcher};
pub use project_secrets::first_hidden;

use self::builder::PolicyBuilder;
use self::copy::CopyRules;
pub use self::tools::NSS_MODULES;
use self::tools::Tools;
use self::tools::own_hosts::OwnHosts;
use self::tools::without_mounts::{self, WithoutMounts};
use crate::config::{Config, PROJECT_FILE};
use crate::launch::agent::AgentSetup;
use crate::login::StandInFile;
use crate::state::{self, Crash, PathHistory, Project, State};
use crate::supervisor::ProxySettings;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot find the current folder ({0}); change to one that exists")]
    NoFolder(std::io::Error),
    #[error("HOME must be the absolute path of a folder other than /; set it")]
    NoHome,
    #[error(
        "{0} is your home folder or contains it, so the box could change all your files; start in a project, or add --rw {0}"
    )]
    StartsAtHome(String),
    #[error("the current folder is denied ({0}); start in another")]
    StartsInDenied(policy::Origin),
    #[error("{rule}: no such file or folder; create it, or leave the rule out")]
    Missing { rule: String },
    #[error("{rule}: {secret} is a secret, so --ro and --rw do not open it; to read it: --auth {path}")]
    Secret { rule: String, path: String, secret: String },
    #[error("{rule}: a box could have made the link {link}; if you mean its target, name that: {instead}")]
    Link { rule: String, link: String, instead: String },
    #[error("{rule}: a path can't start with a variable; start it with ~/ or /")]
    Variable { rule: String },
    #[error("{rule}: {ceiling} {says}; leave the rule out")]
    Ceiling { rule: String, ceiling: Origin, says: String },
    #[error("{ceiling} forbids skipping an agent's permission prompts; leave out {flag}")]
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
        "an earlier run ended before it could check the guarded files, and your tools would run these: {0}; review or remove them, then run: ralph-box trust"
    )]
    Unswept(String),
    #[error(
        "{path} is guarded, but a box can change it through the hard link {alias}; review it, then remove that link or separate the two: cp -p {path} {path}.new && mv {path}.new {path}"
    )]
    HardLink { path: String, alias: String },
    #[error("{}the secret {name}: {problem}", crate::config::origin_prefix(*origin))]
    Credential { name: String, origin: Origin, problem: String },
    #[error("{name} is not a URL that ralph-box can use; write it like {like}, or unset it")]
    Url { name: String, like: &'static str },
    #[error("port {0} is given to both --host-port and --publish; give one of the two another number")]
    PortConflict(u16),
    #[error("`{0}` is to run outside the box, but there is no such program; install it, or correct its name")]
    NoProgram(String),
    #[error("`{command}` is to run outside the box, but a box can write {path}; move that out of the project")]
    WritableProgram { command: String, path: String },
    #[error("--no-service {0}: the configuration has no service of that name; check it, or leave the flag out")]
    NoService(String),
    #[error("netstat does not list this Mac's servers, so the box could reach them; leave out its ports and services")]
    NoListeners,
    #[error("checkpoints need git, and PATH has none in a place that no box can write; install it")]
    NoGit,
    #[error(
        "the copy {0} was made under full isolation, and has overlays that need it; apply or drop it, or use another name"
    )]
    CopyNeedsMounts(String),
    #[error("cannot make the run's certificate authority: {0}; run the command again")]
    Authority(std::io::Error),
    #[error(transparent)]
    Guard(#[from] guard::Error),
    #[error(transparent)]
    State(#[from] state::Error),
}

/// What to run in a box, and how.
#[derive(Clone, Default)]
pub struct RunRequest {
    pub command: Vec<OsString>,
    pub yolo: bool,
    pub trace: bool,
    /// Whether to start the configuration's services first.
    pub with_services: bool,
    /// Whether the box stands in for srt's. Guarded files are then read-only, and refusals have srt's text.
    pub is_srt: bool,
    /// Whether the backend can't mount. The launch sets this, once it has chosen one.
    pub lacks_mounts: bool,
    /// Set for the checkpoint helper's box, which ignores the other fields except `command`, `timeout` and `lacks_mounts`.
    pub helper: Option<HelperJob>,
    /// A time limit for this box alone. It applies only if it is shorter than the one that the box has anyway.
    pub timeout: Option<policy::Span>,
}

/// Returns the command that runs `text` with the box's shell.
pub fn shell(text: impl Into<OsString>) -> Vec<OsString> {
    vec!["/bin/sh".into(), "-c".into(), text.into()]
}

pub struct Resolution {
    pub policy: Policy,
    pub project: Project,
    /// The repository whose history shows which versions of a guarded file the user already had.
    pub repository: Option<Repository>,
    /// Warnings about rules that will not work as the user may expect.
    pub warnings: Vec<String>,
    /// The new entries of the path history, which must be stored before the box starts.
    pub new_in_path_history: PathHistory,
    pub index_cache: Option<IndexCache>,
    pub folder_cache: Option<guard::FolderCache>,
    pub unwatched: guard::Unwatched,
    /// The crashed runs whose folders have been checked.
    pub crashes: Vec<Crash>,
    /// The dangerous guarded files that those runs may have left.
    pub unswept: Vec<PathBuf>,
    pub unfetched: Vec<Unfetched>,
    pub agent: AgentSetup,
    /// The project's root on the host.
    pub root: PathBuf,
    /// The logins that stay outside the box.
    pub stand_in_files: Vec<StandInFile>,
    pub proxy: ProxySettings,
    /// The path of a copy of this binary that the policy grants. The launch has to create the copy.
    pub binary_copy: Option<PathBuf>,
    /// The rules for the host's own files, which the guards go by. With a private copy they differ from the policy's.
    pub host_files: Arc<Files>,
    pub copy_update: Option<CopyUpdate>,
    /// The text for [`NSS_MODULES`] in the private home, by which Chromium trusts the run's CA.
    pub nss_modules: Option<String>,
}

impl Resolution {
    /// Refuses the run if a crashed one may have left files that the host would run.
    pub fn refuse_crash_leftovers(&self, host_env: &HostEnv) -> Result<(), Error> {
        if self.unswept.is_empty() {
            return Ok(());
        }
        let originals = self.crashes.iter().filter_map(Crash::originals);
        let originals = originals.map(|folder| format!("(the originals are in {})", folder.display()));
        let listed: Vec<String> = self.unswept.iter().map(|path| host_env.typed(path)).chain(originals).collect();
        Err(Error::Unswept(listed.join(" ")))
    }
}

/// Returns the resource limits. They are needed before the rest of the policy, to create the cgroup before init starts.
pub fn limits(config: &Config, request: &RunRequest) -> Limits {
    let limits = if request.helper.is_some() { helper::base_limits(config) } else { config.limits() };
    limits.within(Limits { timeout: request.timeout, ..Limits::default() })
}

/// Builds the policy. Each step takes the earlier rules into account, so the user's rules come first.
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
        return helper::resolve(builder, helper, request, limits(config, request), watcher);
    }
    rules::add(&mut builder)?;
    macos::grant_keychains(&mut builder);
    let command = agents::add(&mut builder, request)?;
    let user_git = git::grant_user_config(&mut builder);
    if request.lacks_mounts {
        git_conditions::rewrite(&mut builder);
    }
    toolchains::add(&mut builder, &command);
    home_settings::add(&mut builder);
    registry_settings::add(&mut builder);
    if request.lacks_mounts {
        without_mounts::grant_searched(&mut builder);
    }
    ceiling::apply(&mut builder, request, &command)?;

    let services = services::find(&builder)?;
    let command = if request.with_services { services::wrap(&mut builder, &services, command)? } else { command };
    // An apply can bring a box's links into the project, so even with a copy it counts as a place that boxes write.
    let mut writable = builder.writable_projects();
    let copy = host_env
        .copy
        .as_ref()
        .map(|copy| CopyRules::take_out(&mut builder, copy, !request.lacks_mounts))
        .transpose()?;

    // Don't use the cached index after a crash, since that box may have changed git's index unnoticed.
    let crashes = state.records().crashes()?;
    let mut indexes =
        if crashes.is_empty() { Indexes::with(builder.project.index_cache()) } else { Indexes::default() };
    let mut guarded = guards::add(&mut builder, &user_git, watcher, &mut indexes, crashes)?;
    let hidden = project_secrets::hide(&mut builder, &guarded.guards, &mut indexes)?;
    binary::protect(&mut builder);
    guards::refuse_hard_links(&builder, &guarded)?;
    // Seatbelt can neither give the box a private copy of a file nor report a change at once, so guarded files stay
    // read-only there.
    guarded.guards.are_read_only = request.is_srt || config.is_for_macos();
    if !guarded.guards.are_read_only {
        writable_guards::choose(&mut builder, &mut guarded);
    }
    writable_guards::warn_of_ineffective_grants(&mut builder, &guarded);
    guarded.guards.existing.extend(builder.existing_restrictions());
    writable.extend(builder.writable_projects());
    let host_files = copy.as_ref().map(|_| Arc::new(builder.files.clone()));
    let project_home = state.project(&builder.root).home();
    copy.iter().for_each(|copy| copy.put_back(&mut builder, &mut indexes));
    writable.extend(copy.as_ref().map(|_| builder.root.clone()));

    let mut env = environment::for_box(&mut builder);
    let (mut network, unfetched) = network::add(&mut builder, &mut env)?;
    let stand_in_files = agents::logins::keep_outside(&mut builder, &mut network);
    let model_hosts = agents::model_hosts::choose(&builder, &mut network, &env);
    agents::named_files::name_missing(&mut builder, &network);
    builder.agent.menu = agents::menu(&builder);
    let (bundles, interception) =
        if network.inspects_any() { ca_bundles::find(&builder, &env)? } else { Default::default() };
    let mut git = git::setup(&mut builder, &user_git, &mut indexes, !guarded.guards.are_read_only || copy.is_some());
    git.settings.extend(git::ssh_through_proxy(&mut builder, &user_git, &network, &mut env));
    let mut java_stores = tools::java_trust::find(&builder, &env, &bundles);
    let (own_hosts, has_pyenv) = (OwnHosts::find(&network), tools::has_pyenv(&env));
    let mut tools = Tools { git, bundles, own_hosts, java_store: None, without_mounts: None, has_pyenv };
    let (mut system_files, mut nss_modules) = (Vec::new(), None);
    if request.lacks_mounts {
        tools.java_store = java_stores.pop().map(|(_, content)| content);
        tools.without_mounts = Some(WithoutMounts::new(&builder));
    } else {
        system_files = [tools::system_files::find(&builder, &network, &env, &tools.own_hosts), java_stores].concat();
        nss_modules = tools.nss_modules(config);
    }
    let macos = macos::add(&mut builder, &network, &services)?;

    let policies = config.files.iter().filter(|file| !file.ends_with(PROJECT_FILE) && builder.is_box_made(file));
    let new_in_path_history =
        PathHistory { writable, policies: policies.cloned().collect(), ..hidden }.without(&path_history);
    let flags = config.sourced(|layer| &layer.network.allow).filter(|(_, origin)| *origin == Origin::FLAG);
    for (rule, target) in flags
        .filter_map(|(rule, _)| Some((rule, Target { host: rule.exact()?.clone(), port: rule.port.unwrap_or(443) })))
    {
        if let Err(refusal @ Refusal::BlockedIn { .. }) = network.check(&target) {
            builder.warnings.push(format!("--allow {rule} opens nothing{refusal}"));
        }
    }
    let (warnings, index_cache) = (builder.take_warnings(), indexes.index_cache(&builder.root));
    let PolicyBuilder { files, private, logins, renewables, agent, root, project, repository, binary_copy, .. } =
        builder;
    let asks = config.value(|layer| layer.network.ask).is_some_and(|(asks, _)| asks);
    let mut policy = Policy {
        command,
        folder: host_env.folder.clone(),
        files: files.into(),
        guards: guarded.guards.into(),
        network,
        tools: None,
        system_files,
        env,
        private,
        copy: None,
        logins,
        macos,
        limits: limits(config, request),
        trace: request.trace,
    };
    let copy_update = copy.map(|copy| copy.place(&mut policy, &mut tools.git, project_home));
    policy.tools = Some(Box::new(tools));
    Ok(Resolution {
        host_files: host_files.unwrap_or_else(|| policy.files.clone()),
        policy,
        project,
        repository: repository.filter(|_| !request.is_srt && copy_update.is_none()),
        copy_update,
        nss_modules,
        warnings,
        new_in_path_history,
        index_cache,
        folder_cache: guarded.folder_cache,
        unwatched: guarded.unwatched,
        crashes: guarded.crashes,
        unswept: guarded.unswept,
        unfetched,
        agent,
        root,
        stand_in_files,
        proxy: ProxySettings {
            interception,
            renewables,
            model_hosts,
            asks,
            answers_as_srt: request.is_srt,
            published: Vec::new(),
        },
        binary_copy,
    })
}
