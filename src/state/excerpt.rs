//! What the last launch learnt from a large git index. It only saves time, so no failure here counts.

use super::{Project, make_folder, stored};
use crate::git::Excerpt;

impl Project {
    pub fn excerpt(&self) -> Excerpt {
        stored::load(&self.folder.join("index.json")).unwrap_or_default()
    }

    pub fn keep_excerpt(&self, excerpt: &Excerpt) {
        let _ = make_folder(&self.folder).and_then(|()| stored::save(&self.folder.join("index.json"), excerpt));
    }
}
