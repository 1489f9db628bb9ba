//! Builds the command line that makes an agent answer one prompt and exit, with no terminal.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use super::Error;
use crate::config::Config;
use crate::config::agent::{Output, Prompt, Word, end_of_options, is_given, options};

/// Linux limits one argument to 128 KiB. This leaves room to append the output of a failed check.
const MAX_ARGUMENT_BYTES: usize = 100 << 10;

/// The user's command, combined with the `[agent.headless]` table of its profile if it has one.
pub struct HeadlessAgent {
    command: Vec<OsString>,
    prompt: Prompt,
    prompt_flag: Option<String>,
    /// The flag that tells the agent how much it may spend, unless the user has given that flag already.
    cost_flag: Option<String>,
    pub output: Output,
    pub reports_cost: bool,
    /// Whether the command has a profile, which is needed to turn off its permission prompts.
    pub has_profile: bool,
}

impl HeadlessAgent {
    pub fn new(config: &Config, mut command: Vec<OsString>) -> Self {
        let profile = config.agent_of(&command);
        let headless = profile.and_then(|agent| agent.headless.as_ref());
        let mut user_args = command.split_off(command.len().min(1));
        for option in headless.iter().flat_map(|it| options(&it.arguments)) {
            // Don't repeat a subcommand or a flag that the user has typed too.
            let is_flag = option[0].starts_with('-');
            if !is_flag && user_args.first().is_some_and(|word| *word == *option[0]) {
                user_args.remove(0);
            }
            if !is_flag || !is_given(&user_args, &option[0]) {
                command.extend(option.iter().map(OsString::from));
            }
        }
        let text = |word: &Word| word.as_str().to_owned();
        let output = headless.map_or(Output::Text, |it| it.output);
        let usually_reports = matches!(output, Output::Claude | Output::Opencode | Output::Aider);
        Self {
            prompt: headless.map_or(Prompt::Stdin, |it| it.prompt),
            prompt_flag: headless.and_then(|it| it.prompt_flag.as_ref()).map(text),
            cost_flag: headless
                .and_then(|it| it.cost_flag.as_ref())
                .map(text)
                .filter(|flag| !is_given(&user_args, flag)),
            output,
            reports_cost: headless.and_then(|it| it.reports_cost).unwrap_or(usually_reports),
            has_profile: profile.is_some(),
            command: [command, user_args].concat(),
        }
    }

    /// Fails if the agent takes its prompt as an argument, and this prompt can't be one.
    pub fn check_prompt(&self, prompt: &[u8]) -> Result<(), Error> {
        let fits = self.prompt == Prompt::Stdin || (prompt.len() <= MAX_ARGUMENT_BYTES && !prompt.contains(&0));
        fits.then_some(()).ok_or(Error::PromptUnfitForArgument)
    }

    /// Returns the command line and the standard input that give the agent `prompt`.
    pub fn command_for(&self, prompt: &[u8], dollars_left: Option<f64>) -> (Vec<OsString>, Vec<u8>) {
        let mut command = self.command.clone();
        if let Some((flag, left)) = self.cost_flag.as_ref().zip(dollars_left) {
            command.insert(1, format!("{flag}={:.4}", left.max(0.0001)).into());
        }
        let argument = |start: &str| OsString::from_vec([start.as_bytes(), prompt].concat());
        let end = end_of_options(&command);
        match (self.prompt, &self.prompt_flag) {
            (Prompt::Stdin, _) => return (command, prompt.to_vec()),
            // Use `--flag=PROMPT`, so that a prompt that starts with a dash is not taken for another flag.
            (Prompt::Argument, Some(flag)) if flag.starts_with("--") => {
                command.insert(end, argument(&format!("{flag}=")))
            }
            (Prompt::Argument, Some(flag)) => drop(command.splice(end..end, [flag.into(), argument("")])),
            (Prompt::Argument, None) => command.push(argument("")),
        }
        (command, Vec::new())
    }
}
