//! Checks the command and the files that the loop uses outside any box: `--notify`, `--prompt` and `--plan`. The loop
//! has all of the user's access, so a box must not be able to choose what it runs or reads.

use std::path::{Path, PathBuf};

use policy::Policy;
use sys::disk;

use super::builder::PolicyBuilder;
use super::host_command::HostCommand;
use super::{Error, HostEnv, rules};
use crate::config::Config;

/// Calls `act` with a builder that has the configuration's file rules, and so knows what a box can write.
fn with_builder<T>(
    config: &Config,
    host_env: &HostEnv,
    act: impl FnOnce(&PolicyBuilder<'_>) -> Result<T, Error>,
) -> Result<T, Error> {
    let state = host_env.state();
    let path_history = state.path_history()?;
    let mut builder = PolicyBuilder::new(config, host_env, &path_history, &state);
    rules::add(&mut builder)?;
    act(&builder)
}

/// Prepares the command line `text`, and refuses it if a box could control what it runs. A line with no shell syntax
/// is run directly, so that relative paths in it can be resolved against `base`. Any other is run by `/bin/sh`.
pub fn command(config: &Config, host_env: &HostEnv, text: &str, base: Option<&Path>) -> Result<HostCommand, Error> {
    let needs_no_shell = text.chars().all(|letter| letter.is_alphanumeric() || " /._-+@:,~".contains(letter));
    let words = if needs_no_shell { text.split_whitespace().collect() } else { vec!["/bin/sh", "-c", text] };
    let words: Vec<String> = words.into_iter().map(String::from).collect();
    with_builder(config, host_env, |builder| HostCommand::new(builder, &words, base))
}

/// Resolves the symbolic links in `path`, which was given with `flag`. A link that a box could have made is accepted
/// only if the box can read its target anyway. Otherwise a box could link the prompt to a secret, and be given that.
pub fn file(config: &Config, host_env: &HostEnv, policy: &Policy, flag: &str, path: &Path) -> Result<PathBuf, Error> {
    let found = disk::resolve(path);
    with_builder(config, host_env, |builder| match builder.planted_link(&found) {
        // A secret that a private copy lacks needs no rule there.
        Some(link)
            if !policy.files.readable(&found.real)
                || disk::kind(&host_env.stored_path(&found.real)).is_none() && found.kind.is_some() =>
        {
            Err(Error::Link {
                rule: format!("{flag} {}", host_env.typed(path)),
                link: host_env.typed(link),
                instead: format!("{flag} {}", host_env.typed(&found.real)),
            })
        }
        _ => Ok(found.real.clone()),
    })
}
