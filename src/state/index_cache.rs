//! Caches what the last launch read from a large git index. It only saves time, so all failures are ignored.

use project::git::IndexCache;

use super::{Project, make_folder, stored};

impl Project {
    pub fn index_cache(&self) -> IndexCache {
        stored::load(&self.folder.join("index.json")).unwrap_or_default()
    }

    pub fn keep_index_cache(&self, index_cache: &IndexCache) {
        let _ = make_folder(&self.folder).and_then(|()| stored::save(&self.folder.join("index.json"), index_cache));
    }
}
