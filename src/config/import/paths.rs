//! Converts srt's four lists of paths into our rules, of which the deepest wins.

use std::path::{Path, PathBuf};

use policy::Tier;
use sys::disk::{self, Resolved};

use crate::config::Layer;

/// An absolute path as it was written, and the same path with its links followed.
pub struct ListedPath(PathBuf, Resolved);

impl From<PathBuf> for ListedPath {
    fn from(path: PathBuf) -> Self {
        let resolved = disk::resolve(&path);
        Self(path, resolved)
    }
}

impl ListedPath {
    pub fn real(&self) -> &Path {
        &self.1.real
    }

    /// Whether a link leads the path elsewhere. Those with which macOS leads `/tmp` and `/var` to `/private` don't count.
    pub fn is_redirected(&self) -> bool {
        let is_systems = |link: &Path| cfg!(target_os = "macos") && link.parent() == Some("/".as_ref());
        self.1.kind.is_some() && self.1.links.iter().any(|(link, _)| !is_systems(link))
    }

    /// Whether this is in a kernel file system that the box mounts for itself, and that therefore can't be granted.
    pub fn is_kernel_path(&self) -> bool {
        let real = self.real();
        real.starts_with("/proc") || real.starts_with("/dev/pts") || real == Path::new("/dev")
    }
}

#[derive(Default)]
pub struct Paths {
    pub deny_read: Vec<ListedPath>,
    pub allow_read: Vec<ListedPath>,
    pub allow_write: Vec<ListedPath>,
    pub deny_write: Vec<ListedPath>,
}

/// Returns the length of the deepest path in `list` that contains `path`.
fn depth(list: &[ListedPath], path: &Path) -> Option<usize> {
    list.iter().filter(|listed| path.starts_with(listed.real())).map(|listed| listed.real().as_os_str().len()).max()
}

impl Paths {
    /// Returns the access that srt would give to `path`.
    pub fn tier(&self, path: &Path) -> Tier {
        let [hidden, shown, opened] =
            [&self.deny_read, &self.allow_read, &self.allow_write].map(|list| depth(list, path));
        let is_reopened = hidden.is_some() && shown == hidden && opened == hidden;
        if (opened > hidden || is_reopened) && depth(&self.deny_write, path).is_none() {
            Tier::ReadWrite
        } else if shown >= hidden || opened > hidden {
            Tier::ReadOnly
        } else {
            Tier::Denied
        }
    }

    /// Adds one of the default grants, unless `denyRead` covers it.
    pub fn add_default(&mut self, tier: Tier, listed: ListedPath) {
        if self.tier(listed.real()) != Tier::Denied {
            if tier == Tier::ReadWrite { &mut self.allow_write } else { &mut self.allow_read }.push(listed);
        }
    }

    fn is_in_writable(&self, found: &Resolved) -> bool {
        found.real.parent().is_some_and(|folder| self.tier(folder) == Tier::ReadWrite)
    }

    pub fn add_to(&self, layer: &mut Layer) {
        let files = &mut layer.filesystem;
        let grants = self.allow_read.iter().chain(&self.allow_write);
        for ListedPath(path, found) in grants.filter(|listed| listed.1.kind.is_some() && !listed.is_kernel_path()) {
            match self.tier(&found.real) {
                // Skip a redundant grant, because it would lift the guard of the file that it names. A grant that goes
                // through links is kept, so that `resolve` checks those links.
                Tier::ReadWrite if self.is_in_writable(found) && found.links.is_empty() => {}
                Tier::ReadWrite => files.read_write.push(path.clone()),
                Tier::ReadOnly => files.read_only.push(path.clone()),
                Tier::Auth | Tier::Denied => {}
            }
        }
        for ListedPath(path, found) in self.deny_read.iter().filter(|listed| self.tier(listed.real()) == Tier::Denied) {
            // A missing path is listed as a secret. It is then hidden once it appears, without the warning that `deny`
            // would give.
            if found.kind.is_some() { &mut files.deny } else { &mut files.secrets }.push(path.clone());
        }
        for ListedPath(path, found) in &self.deny_write {
            if self.is_in_writable(found) && found.kind.is_some() && self.tier(&found.real) == Tier::ReadOnly {
                files.read_only.push(found.real.clone());
            }
            // Guard a path that is missing or goes through links. The guard keeps the links in place, and quarantines a
            // file that appears later.
            if found.kind.is_none() || !found.links.is_empty() {
                layer.project.guarded.push(path.clone());
            }
        }
    }
}
