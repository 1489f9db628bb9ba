//! `ralph-box init --learn`: runs the install commands with all public hosts allowed, and records which ones they
//! reach.

use std::fs::File;

use policy::{Isolation, Origin};
use project::guard::Watcher;
use sandbox::ExitStatus;

use super::Error;
use crate::cli::{self, say};
use crate::config::embedded::{POLICIES, STACKS};
use crate::config::{self, Config, Document, Layer};
use crate::launch::{self, Job, Streams};
use crate::resolve::{self, HostEnv, RunRequest};

/// Returns each command with the rules for the hosts that it reached. `denials` holds the restrictions of the file that
/// `init` is about to write.
pub fn hosts<'a>(
    host_env: &HostEnv,
    usual: &Config,
    denials: Layer,
    commands: &'a [String],
) -> Result<Vec<(&'a str, Vec<String>)>, cli::Error> {
    if commands.is_empty() {
        return Err(Error::NothingToLearn.into());
    }
    // Use an empty private home. The usual one may hold a token that a box left there, and a package cache would keep
    // the tools from contacting their hosts.
    let host_env = &HostEnv { is_throwaway: true, ..host_env.clone() };
    host_env.project().remove()?;
    let mut config = without_grants(usual, denials, &host_env.project_root())?;
    let secret = first_project_secret(&config, host_env)?;
    let mut open = Layer::default();
    open.network.allow.extend("*".parse());
    // On Linux only full isolation can hide a project secret. With every host allowed, the usual warning is not enough.
    open.isolation = (secret.is_some() && cfg!(target_os = "linux")).then_some(Isolation::Full);
    let name = secret.map_or("--learn".into(), |secret| format!("--learn, to hide {secret},"));
    let index = config.layers.iter().take_while(|(_, layer)| !layer.ceiling.is_managed).count();
    config.layers.insert(index, (Origin::BuiltIn(name.leak()), open));
    // `*` does not cover private addresses, so a registry at one still needs its own rule.
    launch::registries::add(&mut config, host_env)?;

    let mut learnt = Vec::new();
    for text in commands {
        say(format_args!("Running `{text}` in a box with public hosts open"));
        let command = resolve::shell(text);
        let job = Job::new(&config, host_env, RunRequest { command, ..RunRequest::default() });
        let input = File::open("/dev/null").map_err(launch::Error::Spawn)?;
        let summary = launch::spawn(&job, Streams { input: Some(input.into()), ..Streams::default() })?.wait()?;
        if !matches!(summary.ending, ExitStatus::Exited(0)) {
            return Err(Error::Install(text.clone()).into());
        }
        learnt.push((text.as_str(), summary.traffic.reached.into_iter().collect()));
    }
    host_env.project().remove()?;
    Ok(learnt)
}

/// Returns a configuration with the built-in policies and stacks, but without the user's grants. Of the user's files it
/// keeps only the restrictions and the `[stack]` tables.
fn without_grants(usual: &Config, denials: Layer, root: &std::path::Path) -> Result<Config, config::Error> {
    let mut layers = Vec::new();
    for (origin, layer) in usual.layers.iter().filter(|(_, layer)| !layer.ceiling.is_managed) {
        match *origin {
            Origin::BuiltIn(name) if POLICIES.iter().chain(STACKS).any(|known| known.name == name) => {
                layers.extend(config::built_in(name)?);
            }
            Origin::User(path) if *origin != Origin::FLAG => {
                let document = Document::read(path.as_ref())?;
                let stack = if layer.only_tightens { None } else { document.layer()?.stack };
                let mut kept = Layer { base: layer.base.clone(), stack, ..document.tightening_layer()? };
                kept.filesystem.read_only = layer.read_only_in(root);
                layers.push((*origin, kept));
            }
            _ => {}
        }
    }
    layers.push((Origin::User("the imported settings"), denials));
    Config::from_layers(layers, usual.files.clone())
}

fn first_project_secret(config: &Config, host_env: &HostEnv) -> Result<Option<String>, resolve::Error> {
    let policy = resolve::resolve(config, &RunRequest::default(), host_env, &host_env.state(), &Watcher::new())?.policy;
    let mut secrets = policy.files.rules().filter(|(_, rule)| rule.origin == Origin::ProjectSecret);
    Ok(secrets.find(|(path, _)| path.exists()).map(|(path, _)| host_env.typed(path)))
}
