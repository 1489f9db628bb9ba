//! Applies agents' profiles: their state folders, the user's set-up, the login and the extra arguments.

mod arguments;
mod folders;
pub mod logins;
pub mod model_hosts;
pub mod named_files;
pub mod settings;
pub mod settings_tokens;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::time::SystemTime;

pub use self::folders::location;
use super::builder::PolicyBuilder;
use super::{Error, HostCommand, RunRequest};
use crate::supervisor::{MenuSettings, agent_files};

const BRIEFING: &str = "You are running in ralph-box, a sandbox. You can change the project, but most other files are \
    hidden, and only listed hosts can be reached. Changes to hooks and other files that run automatically are held for \
    the user's review. The file $RALPH_BOX_NOTICES lists what was refused and why, so read it when a connection fails. \
    You can't lift a refusal yourself. Tell the user the `ralph-box allow` command from that file, which they run \
    outside the sandbox with no restart.";

/// Returns the command with the agent's arguments.
pub fn add(builder: &mut PolicyBuilder<'_>, request: &RunRequest) -> Result<Vec<OsString>, Error> {
    let (config, mut briefing) = (builder.config, Vec::new());
    let started = config.agent_of(&request.command);
    for agent in config.agents() {
        let (is_started, first) = (started.is_some_and(|it| it.command == agent.command), builder.private.len());
        let entries = folders::add(builder, agent, if is_started { &request.command } else { &[] });
        if (is_started || started.is_none()) && add_agent_files(builder, first, request) {
            builder.agent.conversations = agent.conversations.clone().map(|files| (files, SystemTime::now()));
            let has_own = |text: &String| {
                entries.iter().any(|entry| entry.keys.contains(text))
                    || request
                        .command
                        .iter()
                        .any(|word| word.to_string_lossy().trim_start_matches("--config=").starts_with(text))
            };
            let words = agent.briefing.iter().filter(|it| !has_own(&it.unless)).flat_map(|it| &it.arguments);
            briefing = words.map(|word| word.replace("$TEXT", BRIEFING).into()).collect();
        }
    }
    let program = request.command.first().cloned().unwrap_or_default();
    match started {
        Some(agent) => {
            let variables = agent.yolo_env.iter().filter(|_| request.yolo);
            builder.env.extend(variables.map(|(name, value)| (name.as_str().into(), value.as_str().into())));
            Ok(arguments::complete(agent, request, briefing, &mut builder.warnings))
        }
        None if request.yolo => Err(Error::NoAgent(program.to_string_lossy().into_owned())),
        None => Ok(request.command.clone()),
    }
}

/// Puts the notices and the box's `BROWSER` into the private folder with this index. Returns whether there is one.
fn add_agent_files(builder: &mut PolicyBuilder<'_>, index: usize, request: &RunRequest) -> bool {
    let Some(private) = builder.private.get(index) else { return false };
    let Some(seen) = (if request.lacks_mounts { Some(&private.stored) } else { private.replaces.as_ref() }) else {
        return false;
    };
    let notices = seen.join(format!("{}{}", agent_files::NOTICES_PREFIX, std::process::id()));
    builder.env.extend([
        ("RALPH_BOX_NOTICES".into(), notices.into()),
        ("BROWSER".into(), seen.join(agent_files::OPENER).into()),
    ]);
    builder.agent.folder = Some(private.stored.clone());
    true
}

/// Returns the menu's settings, if the box has an agent's profile and a user at the keyboard. The rules must be complete.
pub fn menu(builder: &PolicyBuilder<'_>) -> Option<MenuSettings> {
    let (config, host_env) = (builder.config, builder.host_env);
    config.agents().next().filter(|_| std::io::stdin().is_terminal())?;
    let usual = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
    let browsers = host_env.variable("BROWSER").and_then(|it| it.to_str()).into_iter().chain([usual]);
    let git_dir = builder.repository.as_ref().map(|repository| repository.common_dir.clone());
    Some(MenuSettings {
        key: config.value(|layer| layer.menu_key).map_or(Some(b']'), |(key, _)| key.0)?,
        browser: browsers.filter_map(|name| HostCommand::new(builder, &[name.into()], None).ok()).next(),
        records: host_env.state().records(),
        places: [builder.root.clone()].into_iter().chain(git_dir).collect(),
        private_settings: config.list(|layer| &layer.project.private_settings).cloned().collect(),
    })
}
