//! Symbolic links at guarded paths. A link can't be changed in place, so it has no private copy: an unknown one is
//! quarantined, and the host's is put back. What a link leads to is guarded in its turn.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use policy::{Guarded, Guards, Overmount};
use sys::disk;

use super::access::Access;
use super::entry::{Entry, SAVE_TIME, nested_repository};
use super::judge::{Side, Verdict};
use super::notices::Deed;
use super::tree::{self, Change, Node};
use super::{Error, Scan, Sweeper, hooks, quarantine};
use crate::records::held::Place;

/// A link that the host had at the launch.
pub struct Symlink {
    pub node: Node,
    pub what: Guarded,
    /// Whether the box has removed it, or could have. Until then, every change to it is the host's.
    pub is_exposed: bool,
    changed_since: Option<Instant>,
    /// The `.git` of the nested repository that it goes with.
    pub repository: Option<PathBuf>,
}

impl Symlink {
    pub fn read(path: &Path, what: Guarded, is_exposed: bool, guards: &Guards) -> Option<Self> {
        let node = tree::read_node(path).ok()?.filter(|node| matches!(node, Node::Link(_)))?;
        Some(Self { node, what, is_exposed, changed_since: None, repository: nested_repository(path, guards) })
    }
}

/// The mount of the link at `path` over itself, which keeps the box from replacing it unseen.
pub fn overmount(path: &Path) -> Overmount {
    Overmount { at: path.into(), copy: None, shared: Vec::new() }
}

impl Sweeper {
    /// The box is about to remove or rename what is at `path`. Returns whether that is, or holds, one of the links.
    pub(super) fn expose_links(&mut self, path: &Path) -> bool {
        let links = self.links.range_mut(path.to_owned()..).take_while(|(at, _)| at.starts_with(path));
        links.map(|(_, link)| link.is_exposed = true).count() > 0
    }

    /// Returns whether one of them has to be looked at again in a moment.
    pub(super) fn check_links(&mut self, access: &mut Access<'_>) -> bool {
        for (path, mut link) in std::mem::take(&mut self.links) {
            access.open_up(path.parent().unwrap_or(&path));
            // A folder that the box has made in its place is an entry.
            match self.owner(&path).map_or_else(|| self.check_link(&path, &mut link), |_| Ok(false)) {
                Ok(false) => {}
                Ok(true) => drop(self.links.insert(path, link)),
                Err(cause) => self.fail(Error::PutBack { path, cause }),
            }
        }
        self.links.values().any(|link| link.changed_since.is_some_and(|since| since.elapsed() < SAVE_TIME))
    }

    /// Returns whether it is still one of the host's links. Whatever else is at `path` is then new.
    fn check_link(&mut self, path: &Path, link: &mut Symlink) -> io::Result<bool> {
        let (now, judge) = (tree::read_node(path).unwrap_or(Some(Node::Other)), &mut self.context.judge);
        let is_link = matches!(now, Some(Node::Link(_)));
        if is_link && !link.is_exposed {
            self.context.overmounts.iter().try_for_each(|mounts| mounts.mount(overmount(path)).map(drop))?;
            if now.as_ref() != Some(&link.node) {
                self.context.notices.saved.insert(path.to_owned());
            }
        }
        if let Some(now) = now.clone().filter(|now| *now == link.node || is_link && !link.is_exposed) {
            (link.node, link.changed_since) = (now, None);
            return Ok(true);
        }
        let may_wait = link.changed_since.get_or_insert_with(Instant::now).elapsed() < SAVE_TIME && !judge.is_last;
        let is_gone = |git_dir: &PathBuf| disk::kind(git_dir).is_none();
        if !link.is_exposed || link.repository.as_ref().is_some_and(is_gone) {
            return Ok(now.is_none() && may_wait);
        }
        let place = Place { path: path.to_owned(), what: link.what, is_folder: false };
        let change = Change { inner: PathBuf::new(), old: Some(link.node.clone()), new: now.clone() };
        let notes = judge.records.slot(path, false).load().unwrap_or_default().notes;
        match judge.verdict(&place, &change, if now.is_some() { Side::Host } else { Side::Copy }, &notes) {
            // After a removal, the link still returns if unknown content follows.
            Verdict::Pass => return Ok(now.is_none()),
            Verdict::Wait if may_wait => return Ok(true),
            Verdict::WaitForGit if !judge.is_last => return Ok(true),
            // With mounts, a removal lasts until the end, as that of a file does.
            _ if now.is_none() && !judge.puts_back && !judge.is_last => return Ok(true),
            _ => {}
        }
        quarantine::exclude(&judge.files, path);
        let copy = quarantine::obstacle(path).map(|obstacle| quarantine::rename(obstacle, obstacle)).transpose()?;
        tree::write(path, Some(&link.node))?;
        self.context.notices.add(path.to_owned(), copy.map_or(Deed::Restored, |copy| Deed::PutBack(Some(copy))));
        Ok(true)
    }

    /// Guards, from now on, what the links that have passed lead to.
    pub(super) fn guard_targets(&mut self, scan: &mut Scan<'_>) {
        for (link, target) in std::mem::take(&mut self.context.judge.new_links) {
            let target = hooks::join(link.parent().unwrap_or(&link), &target);
            let ways = scan.links.get(&link).cloned().unwrap_or(vec![(PathBuf::new(), Guarded::File)]);
            for (path, what) in ways.into_iter().map(|(rest, what)| (tree::join(&target, &rest), what)) {
                let judge = &self.context.judge;
                if judge.files.writable(&path) && !judge.guards.paths.contains_key(&path) {
                    self.guard_path(path, what, &mut scan.access);
                }
            }
        }
    }

    /// The next scan finds `path`, unless an entry holds it. In a folder of settings it has not mattered so far, so
    /// what the box has written there has reached the host, and is judged now.
    fn guard_path(&mut self, path: PathBuf, what: Guarded, access: &mut Access<'_>) {
        let owner = self.owner(&path).map(Path::to_owned);
        let entry = owner.as_ref().and_then(|owner| self.entries.get_mut(owner));
        let private = entry.filter(|entry| entry.accepted.is_none() && entry.place().what == Guarded::Settings);
        let was_private = private.is_some();
        if let Some(entry) = private {
            // If they can't be read, all of them are judged.
            entry.expose(entry.read_guarded(&self.context).unwrap_or_default(), &mut self.context);
        }
        let judge = &mut self.context.judge;
        let is_judged = |file: &Path| owner.as_ref().is_some_and(|owner| judge.guards.guards_in(owner, file));
        judge.seen.retain(|(file, _)| !file.starts_with(&path) || is_judged(file));
        self.names.add(&path);
        Arc::make_mut(&mut judge.guards).paths.insert(path, what);
        (self.changes.needs_scan, self.next_scan) = (true, Instant::now());
        let Some(owner) = owner else { return };
        self.check(&owner, access);
        // One that still waits for a verdict stays exposed.
        let is_settled = |entry: &&mut Entry| was_private && !entry.is_due && !entry.waits_for_git;
        if let Some(entry) = self.entries.get_mut(&owner).filter(is_settled) {
            (entry.accepted, entry.claim) = (None, None);
            self.context.judge.out_of_reach.insert(owner);
        }
    }
}
