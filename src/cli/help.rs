//! `ralph-box help`, and the suggestion for a mistyped subcommand.
//!
//! Neither takes a word away from a real program. `help` is a subcommand only if PATH has no program of that name, and
//! a suggestion is made only after the box has failed to find the command.

use std::ffi::{OsStr, OsString};

use super::{Error, SUBCOMMANDS};
use crate::{config, report};

/// Words that other tools use for one of our subcommands.
const SYNONYMS: [(&str, &str); 5] =
    [("status", "ps"), ("list", "ps"), ("explain", "why"), ("revert", "undo"), ("rollback", "undo")];
/// Words that other tools put before the command to run. ralph-box takes `--` in their place.
const RUN_WORDS: [&str; 2] = ["run", "exec"];

/// Prints the help for ralph-box, or for one subcommand.
#[derive(clap::Parser)]
#[command(name = "ralph-box help")]
pub struct Arguments {
    /// The subcommand to describe
    subcommand: Option<String>,
}

impl Arguments {
    /// Returns the command line that prints the requested help: `ralph-box [SUBCOMMAND] --help`.
    pub fn command_line(&self) -> Result<Vec<OsString>, Error> {
        let subcommand = self.subcommand.as_deref();
        match subcommand {
            // Any other word would be taken for a program, and run.
            Some(word) if !subcommand_names().any(|name| name == word) => {
                let hint = nearest_subcommand(word).map(|name| format!(" (did you mean `{name}`?)"));
                Err(Error::Flags(format!("there is no subcommand `{word}`{}", hint.unwrap_or_default())))
            }
            _ => Ok(["ralph-box"].into_iter().chain(subcommand).chain(["--help"]).map(OsString::from).collect()),
        }
    }
}

pub fn subcommand_names() -> impl Iterator<Item = &'static str> {
    SUBCOMMANDS.split(' ').chain(["copy", "help"])
}

pub fn is_on_path(program: impl AsRef<OsStr>) -> bool {
    which::which(program).is_ok()
}

/// Guesses which command line the user meant, after the box did not find the program that `command` names.
pub fn suggest(command: &[OsString]) -> Option<String> {
    let (word, arguments) = command.split_first()?;
    // If the host has the program, the name is right, and the box lacks the program's folder or its interpreter.
    let word = word.to_str().filter(|word| !word.contains('/') && !is_on_path(word))?;
    if !RUN_WORDS.contains(&word) {
        return nearest_subcommand(word).map(|name| format!("ralph-box {name}"));
    }
    let arguments = arguments.strip_prefix(&["--".into()]).unwrap_or(arguments);
    Some(match arguments.split_first() {
        Some((program, rest)) if !program.is_empty() && !program.as_encoded_bytes().starts_with(b"-") => {
            let more = if rest.is_empty() { "" } else { " ..." };
            format!("ralph-box -- {}{more}", report::typed(program.as_ref(), "".as_ref()))
        }
        _ => "ralph-box [OPTIONS] -- COMMAND".into(),
    })
}

/// Returns the subcommand that `word` is a synonym or a likely misspelling of.
fn nearest_subcommand(word: &str) -> Option<&'static str> {
    let word = word.to_lowercase();
    if let Some((_, name)) = SYNONYMS.iter().find(|(synonym, _)| *synonym == word) {
        return Some(name);
    }
    // The shorter the word, the more unrelated programs are within one or two typos of it.
    let max_typos = match word.len() {
        0..=2 => 0,
        3..=6 => 1,
        7..=20 => 2,
        _ => return None,
    };
    config::nearest(&word, subcommand_names().filter(|name| strsim::damerau_levenshtein(&word, name) <= max_typos))
}
