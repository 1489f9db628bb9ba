//! Inserts a profile's arguments into the user's command line.

use std::ffi::OsString;

use crate::config::agent::{Agent, end_of_options, is_given, options};
use crate::resolve::RunRequest;

/// Returns the command with the profile's arguments. An option that the user gave is not added again, since some agents
/// refuse a repeated option.
pub fn complete(
    agent: &Agent,
    request: &RunRequest,
    briefing: Vec<OsString>,
    warnings: &mut Vec<String>,
) -> Vec<OsString> {
    let given = request.command.get(1..).unwrap_or_default();
    let is_given = |flag: &str| flag.starts_with('-') && is_given(given, flag);
    let mut added = briefing;
    for option in options(&agent.arguments).chain(options(&agent.yolo).filter(|_| request.yolo)) {
        match option {
            [flag] if is_given(flag) => {}
            [flag, ..] if is_given(flag) => {
                let own = option.join(" ");
                warnings.push(format!("your {flag} replaces the profile's; put the same in yours: {own}"));
            }
            _ => added.extend(option.iter().map(OsString::from)),
        }
    }
    let subcommand = given[..end_of_options(given)]
        .iter()
        .position(|word| agent.subcommands.iter().any(|name| word == name.as_str()));
    let index = subcommand.map_or(1, |index| index + 2);
    let words = request.command.iter().cloned();
    words.clone().take(index).chain(added).chain(words.skip(index)).collect()
}
