//! `ralph-box trust --conversation`: copies one of a box's conversations to the host's agent.

use sys::disk;

use crate::cli::{Error, say};
use crate::config::{Config, Layer};
use crate::conversations;
use crate::resolve::{HostEnv, agent_folder};

pub fn run(id: &str, host_env: &HostEnv) -> Result<u8, Error> {
    let project = host_env.project();
    let copies = project.copy_folders().into_iter().map(|copy| copy.state);
    let places: Vec<_> = [project.clone()].into_iter().chain(copies).collect();
    let names = places.iter().flat_map(|place| disk::list(&place.folder().join("agents")).unwrap_or_default());
    for (name, _) in names.collect::<Vec<_>>() {
        let config = Config::load(&host_env.config_paths(), &name, Layer::default())?;
        let Some(agent) = config.agent_of(&[name]) else { continue };
        let Some((files, folder)) = agent.conversations.as_ref().zip(agent.folders.first()) else { continue };
        let stored = places.iter().flat_map(|place| [false, true].map(|key| place.agent(&agent.command, key, 0)));
        for stored in stored {
            let Some((_, path)) = conversations::list(&stored, files).into_iter().find(|(own, _)| own == id) else {
                continue;
            };
            // The box must not choose which project's history it joins.
            let own = host_env.folder.to_string_lossy().replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
            let parts = path.parent().zip(path.file_name()).filter(|_| files.is_by_folder);
            let place = parts.map_or(path.clone(), |(folder, name)| folder.with_file_name(own).join(name));
            let target = disk::resolve(&agent_folder(host_env, folder).join(place)).real;
            let (step, fix) = (format!("copy the conversation {id}"), "to keep both, move that file away first");
            conversations::copy(&stored.join(path), &target).map_err(|cause| Error::Io { step, cause, fix })?;
            say(format_args!(
                "Copied it to {}. A box wrote it, and {} will take it as its own past.",
                host_env.typed(&target),
                agent.command
            ));
            return Ok(0);
        }
    }
    say(format_args!("No box of this project has the conversation {id}"));
    Ok(1)
}
