//! Symbolic links at guarded paths. A link can't be changed in place, so it has no private copy: an unknown one is
//! quarantined, and the host's is put back. What a link leads to is guarded in its turn.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use policy::Guarded;

use super::entry::Entry;
use super::symlink::Symlink;
use super::unlock::Unlocker;
use super::{Error, Scan, Sweeper, hooks, tree};

impl Sweeper {
    /// The box is about to remove or rename what is at `path`. Returns whether that is, or holds, one of the links.
    pub(super) fn expose_links(&mut self, path: &Path) -> bool {
        let links = self.links.range_mut(path.to_owned()..).take_while(|(at, _)| at.starts_with(path));
        links.map(|(_, link)| link.is_exposed = true).count() > 0
    }

    /// Returns whether one of them has to be looked at again in a moment.
    pub(super) fn check_links(&mut self, unlocker: &mut Unlocker<'_>) -> bool {
        for (path, mut link) in std::mem::take(&mut self.links) {
            unlocker.ensure_access(path.parent().unwrap_or(&path));
            // A folder that the box has made in its place is an entry.
            match self.owner(&path).map_or_else(|| link.check(&path, &mut self.context), |_| Ok(false)) {
                Ok(false) => {}
                Ok(true) => drop(self.links.insert(path, link)),
                Err(cause) => self.fail(Error::PutBack { path, cause }),
            }
        }
        self.links.values().any(Symlink::is_waiting)
    }

    /// Guards, from now on, what the links that have passed lead to.
    pub(super) fn guard_targets(&mut self, scan: &mut Scan<'_>) {
        for (link, target) in std::mem::take(&mut self.context.judge.new_links) {
            let target = hooks::join(link.parent().unwrap_or(&link), &target);
            let ways = scan.links.get(&link).cloned().unwrap_or(vec![(PathBuf::new(), Guarded::File)]);
            for (path, what) in ways.into_iter().map(|(rest, what)| (tree::join(&target, &rest), what)) {
                let judge = &self.context.judge;
                if judge.files.writable(&path) && !judge.guards.paths.contains_key(&path) {
                    self.guard_path(path, what, &mut scan.unlocker);
                }
            }
        }
    }

    /// The next scan finds `path`, unless an entry holds it. In a folder of settings it has not mattered so far, so
    /// what the box has written there has reached the host, and is judged now.
    fn guard_path(&mut self, path: PathBuf, what: Guarded, unlocker: &mut Unlocker<'_>) {
        let owner = self.owner(&path).map(Path::to_owned);
        let entry = owner.as_ref().and_then(|owner| self.entries.get_mut(owner));
        let private = entry.filter(|entry| entry.accepted.is_none() && entry.guarded().what == Guarded::Settings);
        let was_private = private.is_some();
        if let Some(entry) = private {
            // If they can't be read, all of them are judged.
            entry.expose(entry.read_guarded(&self.context).unwrap_or_default(), &mut self.context);
        }
        let judge = &mut self.context.judge;
        let is_judged = |file: &Path| owner.as_ref().is_some_and(|owner| judge.guards.guards_in(owner, file));
        judge.host_versions.retain(|(file, _)| !file.starts_with(&path) || is_judged(file));
        self.names.add(&path);
        Arc::make_mut(&mut judge.guards).paths.insert(path, what);
        (self.changes.needs_scan, self.next_scan) = (true, Instant::now());
        let Some(owner) = owner else { return };
        self.check(&owner, unlocker);
        // One that still waits for a verdict stays exposed.
        let is_settled = |entry: &&mut Entry| was_private && !entry.is_due && !entry.waits_for_git;
        if let Some(entry) = self.entries.get_mut(&owner).filter(is_settled) {
            (entry.accepted, entry.in_use_lock) = (None, None);
            self.context.judge.host_only.insert(owner);
        }
    }
}
