//! Puts a profile's arguments among the user's.

use std::ffi::OsString;

use crate::config::Agent;
use crate::resolve::Request;

/// An option that the user gave is not added, since some agents refuse to see one twice.
pub fn complete(agent: &Agent, request: &Request, warnings: &mut Vec<String>) -> Vec<OsString> {
    let given = || request.command.iter().skip(1).take_while(|word| *word != "--");
    let is_given = |flag: &str| {
        flag.starts_with('-')
            && given().any(|word| word.as_encoded_bytes().split(|&byte| byte == b'=').next() == Some(flag.as_bytes()))
    };
    let mut added = Vec::new();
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
    let subcommand = given().position(|word| agent.subcommands.iter().any(|name| word == name.as_str()));
    let place = subcommand.map_or(1, |place| place + 2);
    let words = request.command.iter().cloned();
    words.clone().take(place).chain(added).chain(words.skip(place)).collect()
}

/// Each flag with its values.
fn options(words: &[String]) -> impl Iterator<Item = &[String]> {
    words.chunk_by(|_, next| !next.starts_with('-'))
}
