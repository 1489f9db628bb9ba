//! Lists the files and links in a guarded folder.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use policy::{Guarded, Wildcard};
use sys::disk::FileType;

use super::Scan;
use super::harmless::is_inactive_hook;

/// The limit on the folders that are listed within one guarded folder.
const MAX_FOLDERS: usize = 2000;

/// What a guarded folder holds, at any depth.
#[derive(Default)]
pub struct Contents {
    pub links: Vec<PathBuf>,
    pub files: Vec<PathBuf>,
    /// False if the listing stopped at the limit on folders.
    pub is_whole: bool,
}

impl Scan<'_> {
    /// Lists the folder `top`, shallowest paths first. Like the main walk, it skips dependency and build folders.
    pub fn contents(&mut self, top: &Path, what: Guarded) -> Contents {
        let (mut contents, mut waiting) = (Contents::default(), VecDeque::from([top.to_owned()]));
        for _ in 0..MAX_FOLDERS {
            let Some(folder) = waiting.pop_front() else { break };
            for (name, kind) in self.list(&folder) {
                let path = folder.join(&name);
                match kind {
                    FileType::Symlink => contents.links.push(path),
                    FileType::RegularFile if what != Guarded::Hooks || !is_inactive_hook(&path) => {
                        contents.files.push(path)
                    }
                    FileType::Directory if self.files.readable(&path) && !Wildcard::any(&self.guards.skip, &name) => {
                        waiting.push_back(path);
                    }
                    _ => {}
                }
            }
        }
        Contents { is_whole: waiting.is_empty(), ..contents }
    }
}
