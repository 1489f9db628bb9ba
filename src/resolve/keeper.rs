//! What a loop itself runs or reads, outside any box. No box may choose it.

use std::path::{Path, PathBuf};

use super::draft::Draft;
use super::outside::Outside;
use super::{Error, Machine, rules};
use crate::config::Config;
use crate::disk;
use crate::policy::Policy;

fn with_draft<T>(
    config: &Config,
    machine: &Machine,
    act: impl FnOnce(&Draft<'_>) -> Result<T, Error>,
) -> Result<T, Error> {
    let state = machine.state();
    let ledger = state.ledger()?;
    let mut draft = Draft::new(config, machine, &ledger, &state);
    rules::add(&mut draft)?;
    act(&draft)
}

/// Plain words are run as they are, so that a relative path in them can be made whole. Anything else takes a shell.
pub fn command(config: &Config, machine: &Machine, text: &str, base: Option<&Path>) -> Result<Outside, Error> {
    let is_plain = text.chars().all(|letter| letter.is_alphanumeric() || " /._-+@:,~".contains(letter));
    let words = if is_plain { text.split_whitespace().collect() } else { vec!["/bin/sh", "-c", text] };
    let words: Vec<String> = words.into_iter().map(String::from).collect();
    with_draft(config, machine, |draft| Outside::new(draft, &words, base))
}

/// The path with its links followed. One that a box could have made may lead only to what the box can read anyway.
pub fn file(config: &Config, machine: &Machine, policy: &Policy, flag: &str, path: &Path) -> Result<PathBuf, Error> {
    let found = disk::resolve(path);
    with_draft(config, machine, |draft| match draft.planted_link(&found) {
        Some(link) if !policy.files.readable(&found.real) => Err(Error::Link {
            rule: format!("{flag} {}", machine.typed(path)),
            link: machine.typed(link),
            instead: format!("{flag} {}", machine.typed(&found.real)),
        }),
        _ => Ok(found.real.clone()),
    })
}
