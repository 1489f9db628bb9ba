//! Finding and removing what the projects have in the state.

use std::path::PathBuf;

use sys::disk;

use super::{Error, Project, State, open_folder};

impl State {
    pub fn projects(&self) -> Vec<Project> {
        let folder = self.root.join("projects");
        let names = disk::list(&folder).unwrap_or_default();
        names.into_iter().map(|(name, _)| Project { state: self.clone(), folder: folder.join(name) }).collect()
    }
}

impl Project {
    /// Its folder's name, which has no dot.
    pub fn name(&self) -> String {
        self.folder.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn logs(&self) -> PathBuf {
        self.folder.join("logs")
    }

    pub fn is_empty(&self) -> bool {
        disk::is_empty_folder(&self.folder)
    }

    /// Removes its home, agents' folders, logs and checkpoints. `None` if a box is using them.
    pub fn remove(&self) -> Result<Option<PathBuf>, Error> {
        let claim = open_folder(&self.folder)?;
        if claim.try_lock().is_err() {
            return Ok(None);
        }
        // The folder itself stays, since a launcher may be waiting for its lock.
        for (name, _) in disk::list(&self.folder).unwrap_or_default() {
            disk::remove_tree(&self.folder.join(&name));
            let _ = disk::remove(&self.folder.join(name));
        }
        Ok(Some(self.folder.clone()))
    }
}
