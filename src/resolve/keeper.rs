//! What a loop itself runs or reads, outside any box. No box may choose it.

use std::path::{Path, PathBuf};

use policy::Policy;
use sys::disk;

use super::builder::PolicyBuilder;
use super::outside::HostCommand;
use super::{Error, HostEnv, rules};
use crate::config::Config;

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

/// Plain words are run as they are, so that a relative path in them can be made whole. Anything else takes a shell.
pub fn command(config: &Config, host_env: &HostEnv, text: &str, base: Option<&Path>) -> Result<HostCommand, Error> {
    let is_plain = text.chars().all(|letter| letter.is_alphanumeric() || " /._-+@:,~".contains(letter));
    let words = if is_plain { text.split_whitespace().collect() } else { vec!["/bin/sh", "-c", text] };
    let words: Vec<String> = words.into_iter().map(String::from).collect();
    with_builder(config, host_env, |builder| HostCommand::new(builder, &words, base))
}

/// The path with its links followed. One that a box could have made may lead only to what the box can read anyway.
pub fn file(config: &Config, host_env: &HostEnv, policy: &Policy, flag: &str, path: &Path) -> Result<PathBuf, Error> {
    let found = disk::resolve(path);
    with_builder(config, host_env, |builder| match builder.planted_link(&found) {
        Some(link) if !policy.files.readable(&found.real) => Err(Error::Link {
            rule: format!("{flag} {}", host_env.typed(path)),
            link: host_env.typed(link),
            instead: format!("{flag} {}", host_env.typed(&found.real)),
        }),
        _ => Ok(found.real.clone()),
    })
}
