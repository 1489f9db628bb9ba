//! Caches what the last launch read from a large git index and from large folders. They only save time, so all failures
//! are ignored.

use project::git::IndexCache;
use project::guard::FolderCache;
use serde::Serialize;

use super::{Project, make_folder, stored};

const INDEX: &str = "index.json";
const FOLDERS: &str = "folders.json";

impl Project {
    pub fn index_cache(&self) -> IndexCache {
        stored::load(&self.folder.join(INDEX)).unwrap_or_default()
    }

    pub fn keep_index_cache(&self, cache: &IndexCache) {
        self.keep(INDEX, cache);
    }

    pub fn folder_cache(&self) -> FolderCache {
        stored::load(&self.folder.join(FOLDERS)).unwrap_or_default()
    }

    pub fn keep_folder_cache(&self, cache: &FolderCache) {
        self.keep(FOLDERS, cache);
    }

    fn keep(&self, name: &str, cache: &impl Serialize) {
        let _ = make_folder(&self.folder).and_then(|()| stored::save(&self.folder.join(name), cache));
    }
}
