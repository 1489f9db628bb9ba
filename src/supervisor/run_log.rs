//! Writes a run's start and end to its log, and answers `ps` and `allow` for it.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use policy::{Files, HostPattern, Network, Policy, Tier};
use sandbox::{ExitStatus, Kind, LimitExceeded};
use serde_json::{Value, json};
use text::tokens;

use crate::state::live::{ControlSocket, Reply, Status};
use crate::state::log::{Log, LogLocation};
use crate::state::{self, Project, State};

/// The part that a box plays, which decides where it logs and whether it prints warnings.
#[derive(Clone, Copy)]
pub enum Role<'a> {
    /// The box is a whole run, and gets a new log.
    Run,
    /// The box is a whole run, and its log has been chosen already.
    RunWithLog(&'a LogLocation),
    /// No box, but a loop whose workers each have a private copy. So it does not change the project's files.
    ParallelLoop(&'a LogLocation),
    /// The box is a step of the loop that has this log. Only the first step warns about what is not enforced. No two
    /// workers that run at one time have the same number.
    Step { log: &'a LogLocation, worker: u32, is_first: bool },
    /// The box does a job for ralph-box itself. It has no log and prints no warnings.
    HelperJob,
}

pub struct RunLog {
    pub log: Arc<Log>,
    /// This field comes after `log` so that it is dropped later. A reader who finds the socket gone has the whole log.
    pub control_socket: ControlSocket,
    folder: String,
    /// The name of the private copy that the run works in.
    copy: Option<String>,
    command: String,
    started: Instant,
    is_helper: bool,
    /// The rules that `allow` has added.
    allowed: Mutex<Vec<String>>,
}

impl RunLog {
    pub fn open(policy: &Policy, state: &State, project: &Project, role: Role<'_>) -> Result<Self, state::Error> {
        let place = if let Role::Step { log, .. } | Role::RunWithLog(log) | Role::ParallelLoop(log) = role {
            log.clone()
        } else {
            LogLocation::new(project.logs())
        };
        let secrets: Vec<_> =
            policy.network.credentials.iter().filter_map(|credential| credential.value.clone()).collect();
        // With services, the command starts with `ralph-box --services`. Show only the user's part.
        let wrapper_words = if policy.command.get(1).is_some_and(|word| word == "--services") { 2 } else { 0 };
        let words: Vec<_> = policy.command.iter().skip(wrapper_words).map(|word| word.to_string_lossy()).collect();
        let command = secrets.iter().fold(words.join(" "), |text, secret| text.replace(secret.reveal(), "***"));
        let step = match role {
            Role::Step { worker, .. } => Some(worker),
            Role::HelperJob => Some(0),
            Role::Run | Role::RunWithLog(_) | Role::ParallelLoop(_) => None,
        };
        let is_in_copy = project.is_copy() || matches!(role, Role::ParallelLoop(_));
        Ok(Self {
            control_socket: state.open_control_socket(project, &place.run, step, is_in_copy)?,
            log: Arc::new(if let Role::HelperJob = role { Log::unwritten(place) } else { Log::open(place, secrets)? }),
            folder: policy.folder.display().to_string(),
            copy: project.folder().file_name().filter(|_| project.is_copy()).map(|name| name.display().to_string()),
            command: tokens::mask(&command.chars().take(1000).collect::<String>()),
            started: Instant::now(),
            is_helper: matches!(role, Role::HelperJob),
            allowed: Mutex::default(),
        })
    }

    /// Logs the start of the run, with a summary of its policy. The summary leaves out the values of environment
    /// variables, and the built-in secret paths, which are the same in every run.
    pub fn start(&self, policy: &Policy, files: &Files, backend: Kind, warnings: &[String]) {
        let paths = |tier| -> Value { rules_of(files, tier).collect() };
        let network = &policy.network;
        let secrets =
            network.credentials.iter().map(|secret| json!({"name": secret.name, "hosts": texts(&secret.hosts)}));
        let summary = json!({
            "deny": paths(Tier::Denied),
            "read_only": paths(Tier::ReadOnly),
            "read_write": paths(Tier::ReadWrite),
            "allow": texts(&network.allow),
            "block": texts(network.block.iter().map(|(rule, _)| rule)),
            "rules": texts(&network.rules),
            "git": network.push.as_ref().map(|guard| json!({"push": texts(&guard.push), "branches": texts(&guard.branches)})),
            "secrets": secrets.collect::<Value>(),
            "publish": network.publish,
            "env": texts(policy.env.keys().map(|name| name.display())),
            "limits": policy.limits,
        });
        let command = texts(policy.command.iter().map(|word| word.display()));
        let run = &self.log.place.run;
        self.log.record(
            "start",
            json!({"run": run, "folder": self.folder, "copy": self.copy, "command": command, "backend": backend, "policy": summary}),
        );
        let logins =
            policy.logins.iter().filter(|login| login.host.exists()).map(|login| login.host.display().to_string());
        rules_of(files, Tier::Auth).chain(logins).for_each(|path| self.log.record("auth", json!({"path": path})));
        warnings.iter().for_each(|text| self.log.record("warning", json!({"text": text})));
    }

    /// Logs the end of the run. `reason` says why the launcher ended the box, if it did.
    pub fn exit(&self, ending: Option<ExitStatus>, excess: Option<LimitExceeded>, reason: Option<&str>) {
        let (status, signal) = match ending {
            Some(ExitStatus::Exited(status)) => (Some(status), None),
            Some(ExitStatus::Signalled(signal)) => (None, Some(signal)),
            None => (None, None),
        };
        let reason = excess.map(|excess| json!(excess)).or(reason.map(Value::from));
        self.log.record(
            "exit",
            json!({"status": status, "signal": signal, "reason": reason, "seconds": self.started.elapsed().as_secs()}),
        );
    }

    pub fn status(&self, refusals: u64) -> Status {
        let project = self.copy.as_ref().map_or(self.folder.clone(), |name| format!("{} (copy {name})", self.folder));
        let (command, seconds) = (self.command.clone(), self.started.elapsed().as_secs());
        let allowed = self.allowed.lock().map(|rules| rules.clone()).unwrap_or_default();
        Status {
            project,
            command,
            seconds,
            memory: sandbox::memory_beneath(),
            refusals,
            looping: None,
            allowed,
            offers: Vec::new(),
        }
    }

    /// Answers `ralph-box allow`. It parses the rule in `text` and passes it to `add`, unless `network` does not admit
    /// it. A helper job ignores the request, so that its network stays as it is.
    pub fn allow(&self, text: &str, network: &Network, add: impl FnOnce(HostPattern)) -> Reply {
        if self.is_helper {
            return Reply::Done;
        }
        let rule = match network.admit(text) {
            Ok(rule) => rule,
            Err(why) => return Reply::Refused(why.to_string()),
        };
        self.log.record("allow", json!({"rule": rule.to_string()}));
        self.allowed.lock().into_iter().for_each(|mut rules| rules.push(rule.to_string()));
        add(rule);
        Reply::Done
    }
}

fn rules_of(files: &Files, tier: Tier) -> impl Iterator<Item = String> {
    let rules = files.rules().filter(move |(_, rule)| rule.tier == tier && !rule.is_always_closed());
    rules.map(|(path, _)| path.display().to_string())
}

fn texts(items: impl IntoIterator<Item = impl ToString>) -> Value {
    items.into_iter().map(|item| item.to_string()).collect()
}
