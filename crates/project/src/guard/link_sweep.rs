//! The sweeper's work on symbolic links: it checks the links at guarded paths, and guards what new links lead to.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use policy::Guarded;

use super::entry::Entry;
use super::symlink::Symlink;
use super::unlock::Unlocker;
use super::{Error, Scan, Sweeper, hooks, tree};

impl Sweeper {
    /// Marks the links at and beneath `path` as exposed, because the box is about to remove or rename it. Returns
    /// whether there are any.
    pub(super) fn expose_links(&mut self, path: &Path) -> bool {
        let links = self.links.range_mut(path.to_owned()..).take_while(|(at, _)| at.starts_with(path));
        links.map(|(_, link)| link.is_exposed = true).count() > 0
    }

    /// Checks every link. Returns whether one of them needs another check soon.
    pub(super) fn check_links(&mut self, unlocker: &mut Unlocker<'_>) -> bool {
        for (path, mut link) in std::mem::take(&mut self.links) {
            unlocker.ensure_access(path.parent().unwrap_or(&path));
            // Stop tracking a link if an entry now covers its path, as when the box has made a folder in its place.
            match self.owner(&path).map_or_else(|| link.check(&path, &mut self.context), |_| Ok(false)) {
                Ok(false) => {}
                Ok(true) => drop(self.links.insert(path, link)),
                Err(cause) => self.fail(Error::PutBack { path, cause }),
            }
        }
        self.links.values().any(Symlink::is_waiting)
    }

    /// Starts to guard the targets of the links that have just passed.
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

    /// Adds `path` to the guarded paths. The next scan finds it, unless it lies in an entry.
    ///
    /// In a settings folder, the path has been unguarded so far, so whatever the box wrote there has already reached
    /// the host. The entry is therefore exposed for one check, which judges those files.
    fn guard_path(&mut self, path: PathBuf, what: Guarded, unlocker: &mut Unlocker<'_>) {
        let owner = self.owner(&path).map(Path::to_owned);
        let entry = owner.as_ref().and_then(|owner| self.entries.get_mut(owner));
        let private = entry.filter(|entry| entry.accepted.is_none() && entry.guarded().what == Guarded::Settings);
        let was_private = private.is_some();
        if let Some(entry) = private {
            // Accept the files that were guarded already. If they can't be read, accept none, so all are judged.
            entry.expose(entry.read_guarded(&self.context).unwrap_or_default(), &mut self.context);
        }
        let judge = &mut self.context.judge;
        // A version that reached the host without being judged must not count as known.
        let is_judged = |file: &Path| owner.as_ref().is_some_and(|owner| judge.guards.guards_in(owner, file));
        judge.host_versions.retain(|(file, _)| !file.starts_with(&path) || is_judged(file));
        self.names.add(&path);
        Arc::make_mut(&mut judge.guards).paths.insert(path, what);
        (self.changes.needs_scan, self.next_scan) = (true, Instant::now());
        let Some(owner) = owner else { return };
        self.check(&owner, unlocker);
        // End the exposure, unless the entry is still waiting for a verdict.
        let is_settled = |entry: &&mut Entry| was_private && !entry.is_due && !entry.waits_for_git;
        if let Some(entry) = self.entries.get_mut(&owner).filter(is_settled) {
            (entry.accepted, entry.in_use_lock) = (None, None);
            self.context.judge.host_only.insert(owner);
        }
    }
}
