//! Applies agents' profiles: their state folders, the user's instruction files, the login and the extra arguments.

mod arguments;
mod folders;

use std::ffi::OsString;

use super::builder::PolicyBuilder;
use super::{Error, RunRequest};

/// Returns the command with the agent's arguments.
pub fn add(builder: &mut PolicyBuilder<'_>, request: &RunRequest) -> Result<Vec<OsString>, Error> {
    builder.config.agents().for_each(|agent| folders::add(builder, agent));
    let program = request.command.first().cloned().unwrap_or_default();
    match builder.config.agent_of(&request.command) {
        Some(agent) => {
            let variables = agent.yolo_env.iter().filter(|_| request.yolo);
            builder.env.extend(variables.map(|(name, value)| (name.as_str().into(), value.as_str().into())));
            Ok(arguments::complete(agent, request, &mut builder.warnings))
        }
        None if request.yolo => Err(Error::NoAgent(program.to_string_lossy().into_owned())),
        None => Ok(request.command.clone()),
    }
}
