//! What a launch does for an agent, besides applying the policy.

use std::path::PathBuf;
use std::time::SystemTime;

use crate::config::agent::Conversations;
use crate::resolve::Named;
use crate::state::{Project, seeds};
use crate::supervisor::MenuSettings;
use crate::supervisor::agent_files::AgentFiles;
use crate::{conversations, report};

/// Resolving fills this in, and changes no file.
#[derive(Default)]
pub struct AgentSetup {
    /// What each agent's settings name.
    pub named: Vec<(String, Named)>,
    /// The notices that a project gets only once.
    pub one_time_notices: Vec<String>,
    /// Whether the user has given the box a login, or a way to get an API key.
    pub has_real_credential: bool,
    /// Where the host stores the private folder that gets the [`AgentFiles`].
    pub folder: Option<PathBuf>,
    /// How the conversations in that folder are stored, and when the launch began.
    pub conversations: Option<(Conversations, SystemTime)>,
    /// The host's conversation that the user wants to resume, and its place in the box's folder.
    pub resumed: Option<(PathBuf, PathBuf)>,
    /// The settings that a rule denies, each as its private folder and its name. An earlier box may have got a copy.
    pub withdrawn: Vec<(PathBuf, PathBuf)>,
    pub menu: Option<MenuSettings>,
}

impl AgentSetup {
    /// Call it once the private folders exist.
    pub fn prepare(&self, project: &Project, warnings: &mut Vec<String>) -> Option<AgentFiles> {
        warnings.extend(self.one_time_notices.iter().filter(|notice| project.is_new_notice(notice)).cloned());
        self.withdrawn.iter().for_each(|(folder, name)| seeds::withdraw(folder, name));
        if let Some(Err(cause)) = self.resumed.as_ref().map(|(from, to)| conversations::copy(from, to)) {
            warnings.push(format!("cannot bring your conversation into the box: {cause}"));
        }
        let made = AgentFiles::make(self.folder.as_ref()?);
        made.map_err(|cause| warnings.push(format!("cannot make the agent's file of notices: {cause}"))).ok()
    }

    /// Says how to go on with the run's conversation outside.
    pub fn name_conversation(&self) {
        let known = self.folder.as_ref().zip(self.conversations.as_ref());
        if let Some(id) = known.and_then(|(folder, (files, start))| conversations::newest_since(folder, files, *start))
        {
            report::print(format_args!(
                "to resume this conversation outside the box, first run: ralph-box trust --conversation {id}"
            ));
        }
    }
}
