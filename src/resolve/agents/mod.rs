//! What an agent's profile adds: state folders, the user's instructions, the login and arguments.

mod arguments;
mod folders;

use std::ffi::OsString;

use super::draft::Draft;
use super::{Error, Request};

/// Returns the command with the agent's arguments.
pub fn add(draft: &mut Draft<'_>, request: &Request) -> Result<Vec<OsString>, Error> {
    draft.config.agents().for_each(|agent| folders::add(draft, agent));
    let program = request.command.first().cloned().unwrap_or_default();
    match draft.config.agent_of(&request.command) {
        Some(agent) => {
            let variables = agent.yolo_env.iter().filter(|_| request.yolo);
            draft.env.extend(variables.map(|(name, value)| (name.as_str().into(), value.as_str().into())));
            Ok(arguments::complete(agent, request, &mut draft.warnings))
        }
        None if request.yolo => Err(Error::NoAgent(program.to_string_lossy().into_owned())),
        None => Ok(request.command.clone()),
    }
}
