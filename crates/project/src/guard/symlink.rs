//! One symbolic link at a guarded path.
//!
//! A link can't be changed in place, so it has no private copy. If an unknown link replaces it, that is quarantined and
//! the host's link is put back.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Instant;

use policy::{Guarded, Guards, Overmount};
use sys::disk;

use super::entry::{Context, SAVE_TIME, nested_repository};
use super::judge::{Side, Verdict};
use super::notices::Outcome;
use super::quarantine;
use super::tree::{self, Change, Node};
use crate::records::copies::GuardedPath;

/// A link that the host had at launch.
pub struct Symlink {
    /// The link that the host is allowed to have.
    pub node: Node,
    pub what: Guarded,
    /// Whether the box has removed the link, or could have. Until then, every change to it is the host's.
    pub is_exposed: bool,
    /// When a check first found the link changed.
    changed_since: Option<Instant>,
    /// The `.git` of the nested repository that the link belongs to. If that is removed, the link may go too.
    pub repository: Option<PathBuf>,
}

impl Symlink {
    /// Returns `None` if `path` is not a link.
    pub fn read(path: &Path, what: Guarded, is_exposed: bool, guards: &Guards) -> Option<Self> {
        let node = tree::read_node(path).ok()?.filter(|node| matches!(node, Node::Link(_)))?;
        Some(Self { node, what, is_exposed, changed_since: None, repository: nested_repository(path, guards) })
    }

    /// Returns whether the link has changed so recently that it needs another check.
    pub fn is_waiting(&self) -> bool {
        self.changed_since.is_some_and(|since| since.elapsed() < SAVE_TIME)
    }

    /// Judges any change to the link, and reverts one that may not stay. Returns whether to keep tracking the link. If
    /// not, the scan treats whatever is at `path` as new.
    pub fn check(&mut self, path: &Path, context: &mut Context) -> io::Result<bool> {
        let (now, judge) = (tree::read_node(path).unwrap_or(Some(Node::Other)), &mut context.judge);
        let is_link = matches!(now, Some(Node::Link(_)));
        // The host may have replaced the link, which removes its mount and opens a window.
        if is_link && !self.is_exposed {
            context.overmounts.iter().try_for_each(|mounts| mounts.mount(overmount(path)).map(drop))?;
            if now.as_ref() != Some(&self.node) {
                context.notices.changed_in_window.insert(path.to_owned());
            }
        }
        if let Some(now) = now.clone().filter(|now| *now == self.node || is_link && !self.is_exposed) {
            (self.node, self.changed_since) = (now, None);
            return Ok(true);
        }
        let may_wait =
            self.changed_since.get_or_insert_with(Instant::now).elapsed() < SAVE_TIME && !judge.is_last_sweep;
        let is_gone = |git_dir: &PathBuf| disk::kind(git_dir).is_none();
        if !self.is_exposed || self.repository.as_ref().is_some_and(is_gone) {
            return Ok(now.is_none() && may_wait);
        }
        let guarded = GuardedPath { path: path.to_owned(), what: self.what, is_folder: false };
        let change = Change { relative: PathBuf::new(), old: Some(self.node.clone()), new: now.clone() };
        let notes = judge.records.slot(path, false).load().unwrap_or_default().notes;
        match judge.verdict(&guarded, &change, if now.is_some() { Side::Host } else { Side::Copy }, &notes) {
            // Keep tracking a removed link, so that it can be restored if unknown content follows.
            Verdict::Pass => return Ok(now.is_none()),
            Verdict::Wait if may_wait => return Ok(true),
            Verdict::WaitForGit if !judge.is_last_sweep => return Ok(true),
            // With mounts, a held removal lasts until the end of the run, as it does for a file.
            _ if now.is_none() && !judge.box_writes_host && !judge.is_last_sweep => return Ok(true),
            _ => {}
        }
        quarantine::exclude(&judge.files, path);
        let copy = quarantine::obstacle(path).map(|obstacle| quarantine::rename(obstacle, obstacle)).transpose()?;
        tree::write(path, Some(&self.node))?;
        context.notify(path.to_owned(), copy.map_or(Outcome::Restored, |copy| Outcome::PutBack(Some(copy))));
        Ok(true)
    }
}

/// Describes a mount of the link at `path` over itself. The box then can't replace the link without going through
/// `calls`.
pub fn overmount(path: &Path) -> Overmount {
    Overmount { at: path.into(), copy: None, shared: Vec::new() }
}
