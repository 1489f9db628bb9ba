//! How the command is made to take one turn with nobody at the terminal.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use super::Error;
use crate::config::Config;
use crate::config::agent::{Output, Prompt, Word, end_of_options, is_given, options};

/// Linux takes 128 KiB as one argument, and a failed check's output may be added.
const LONGEST_ARGUMENT: usize = 100 << 10;

pub struct Agent {
    command: Vec<OsString>,
    prompt: Prompt,
    prompt_flag: Option<String>,
    cost_flag: Option<String>,
    pub output: Output,
    pub reports_cost: bool,
    /// Whether a profile has flags that spare its questions.
    pub has_profile: bool,
}

impl Agent {
    pub fn new(config: &Config, mut command: Vec<OsString>) -> Self {
        let profile = config.agent_of(&command);
        let headless = profile.and_then(|agent| agent.headless.as_ref());
        let mut given = command.split_off(command.len().min(1));
        for option in headless.iter().flat_map(|it| options(&it.arguments)) {
            // The user may have typed the subcommand, or some of the flags, too.
            let is_flag = option[0].starts_with('-');
            if !is_flag && given.first().is_some_and(|word| *word == *option[0]) {
                given.remove(0);
            }
            if !is_flag || !is_given(&given, &option[0]) {
                command.extend(option.iter().map(OsString::from));
            }
        }
        let text = |word: &Word| word.as_str().to_owned();
        let output = headless.map_or(Output::Text, |it| it.output);
        let usually_reports = matches!(output, Output::Claude | Output::Opencode | Output::Aider);
        Self {
            prompt: headless.map_or(Prompt::Stdin, |it| it.prompt),
            prompt_flag: headless.and_then(|it| it.prompt_flag.as_ref()).map(text),
            cost_flag: headless.and_then(|it| it.cost_flag.as_ref()).map(text).filter(|flag| !is_given(&given, flag)),
            output,
            reports_cost: headless.and_then(|it| it.reports_cost).unwrap_or(usually_reports),
            has_profile: profile.is_some(),
            command: [command, given].concat(),
        }
    }

    pub fn accepts(&self, prompt: &[u8]) -> Result<(), Error> {
        let fits = self.prompt == Prompt::Stdin || (prompt.len() <= LONGEST_ARGUMENT && !prompt.contains(&0));
        fits.then_some(()).ok_or(Error::NoArgument)
    }

    /// The command and its standard input.
    pub fn turn(&self, prompt: &[u8], dollars_left: Option<f64>) -> (Vec<OsString>, Vec<u8>) {
        let mut command = self.command.clone();
        if let Some((flag, left)) = self.cost_flag.as_ref().zip(dollars_left) {
            command.insert(1, format!("{flag}={:.4}", left.max(0.0001)).into());
        }
        let argument = |start: &str| OsString::from_vec([start.as_bytes(), prompt].concat());
        let end = end_of_options(&command);
        match (self.prompt, &self.prompt_flag) {
            (Prompt::Stdin, _) => return (command, prompt.to_vec()),
            // Joined, since a prompt may start with a dash.
            (Prompt::Argument, Some(flag)) if flag.starts_with("--") => {
                command.insert(end, argument(&format!("{flag}=")))
            }
            (Prompt::Argument, Some(flag)) => drop(command.splice(end..end, [flag.into(), argument("")])),
            (Prompt::Argument, None) => command.push(argument("")),
        }
        (command, Vec::new())
    }
}
