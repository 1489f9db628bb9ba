//! srt's four lists of paths, as rules of which the deepest wins.

use std::path::{Path, PathBuf};

use policy::Tier;
use sys::disk::{self, Resolved};

use crate::config::Layer;

/// An absolute path as it was written, and where it leads.
pub struct Place(PathBuf, Resolved);

impl From<PathBuf> for Place {
    fn from(path: PathBuf) -> Self {
        let resolved = disk::resolve(&path);
        Self(path, resolved)
    }
}

impl Place {
    pub fn real(&self) -> &Path {
        &self.1.real
    }

    /// The box has its own of these, which take no rule.
    pub fn is_kernels(&self) -> bool {
        let real = self.real();
        real.starts_with("/proc") || real.starts_with("/dev/pts") || real == Path::new("/dev")
    }
}

#[derive(Default)]
pub struct Paths {
    pub deny_read: Vec<Place>,
    pub allow_read: Vec<Place>,
    pub allow_write: Vec<Place>,
    pub deny_write: Vec<Place>,
}

/// The length of the deepest of `places` that holds `path`.
fn depth(places: &[Place], path: &Path) -> Option<usize> {
    places.iter().filter(|place| path.starts_with(place.real())).map(|place| place.real().as_os_str().len()).max()
}

impl Paths {
    pub fn tier(&self, path: &Path) -> Tier {
        let [hidden, shown, opened] =
            [&self.deny_read, &self.allow_read, &self.allow_write].map(|places| depth(places, path));
        let is_reopened = hidden.is_some() && shown == hidden && opened == hidden;
        if (opened > hidden || is_reopened) && depth(&self.deny_write, path).is_none() {
            Tier::ReadWrite
        } else if shown >= hidden || opened > hidden {
            Tier::ReadOnly
        } else {
            Tier::Denied
        }
    }

    /// Adds a default, unless a denial of reads covers it.
    pub fn offer(&mut self, tier: Tier, place: Place) {
        if self.tier(place.real()) != Tier::Denied {
            if tier == Tier::ReadWrite { &mut self.allow_write } else { &mut self.allow_read }.push(place);
        }
    }

    fn is_in_writable(&self, found: &Resolved) -> bool {
        found.real.parent().is_some_and(|folder| self.tier(folder) == Tier::ReadWrite)
    }

    pub fn add_to(&self, layer: &mut Layer) {
        let files = &mut layer.filesystem;
        let grants = self.allow_read.iter().chain(&self.allow_write);
        for Place(path, found) in grants.filter(|place| place.1.kind.is_some() && !place.is_kernels()) {
            match self.tier(&found.real) {
                // A needless grant would lift the guard of a file that it names. One with links is still to be checked.
                Tier::ReadWrite if self.is_in_writable(found) && found.links.is_empty() => {}
                Tier::ReadWrite => files.read_write.push(path.clone()),
                Tier::ReadOnly => files.read_only.push(path.clone()),
                Tier::Auth | Tier::Denied => {}
            }
        }
        for Place(path, found) in self.deny_read.iter().filter(|place| self.tier(place.real()) == Tier::Denied) {
            // As a secret, a missing path is hidden once it appears, and draws no warning.
            if found.kind.is_some() { &mut files.deny } else { &mut files.secrets }.push(path.clone());
        }
        for Place(path, found) in &self.deny_write {
            if self.is_in_writable(found) && found.kind.is_some() && self.tier(&found.real) == Tier::ReadOnly {
                files.read_only.push(found.real.clone());
            }
            // A guard holds the links on the way in place, and sets aside what appears later.
            if found.kind.is_none() || !found.links.is_empty() {
                layer.project.guarded.push(path.clone());
            }
        }
    }
}
