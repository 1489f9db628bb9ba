//! Passes changes between the host and an entry's private copy, and keeps track of those that are held.

use std::io;
use std::path::{Path, PathBuf};

use sys::disk;

use super::entry::{Context, Entry};
use super::judge::{Side, Verdict, is_guarded};
use super::mirror::{Mirror, Pulled};
use super::notices::Outcome;
use super::quarantine;
use super::tree::{self, Change, Node};

impl Entry {
    /// Pulls the host's changes into the copy, then judges each of the box's changes and pushes those that pass.
    /// Returns whether one of them looks like an unfinished save, and so needs another check soon.
    pub fn sync(&mut self, mirror: &mut Mirror, may_wait: bool, context: &mut Context) -> io::Result<bool> {
        self.follow_writers(mirror)?;
        let pulled = self.pull(mirror, false, context)?;
        let is_parked_file = mirror.is_parked_file();
        let (mut held, mut waiting, mut is_waiting) = (Vec::new(), Vec::new(), false);
        for mut change in pulled.changes {
            let verdict = context.judge.verdict(self.guarded(), &change, Side::Copy, &mirror.record.notes);
            let passing = match verdict {
                // The box may be about to write the file again, so the host's version stays parked until the run ends.
                Verdict::Pass if is_parked_file => continue,
                Verdict::Pass => Some(change.clone()),
                Verdict::PassOnly(part) => Some(Change { new: Some(part), ..change.clone() }),
                Verdict::Wait | Verdict::WaitForGit
                    if may_wait || !context.judge.is_last_sweep && matches!(verdict, Verdict::WaitForGit) =>
                {
                    is_waiting |= matches!(verdict, Verdict::Wait);
                    self.waits_for_git = true;
                    let was_held = self.held.get(&change.relative) == Some(&change.new.as_ref().map(Node::version));
                    if was_held { &mut held } else { &mut waiting }.push(change);
                    continue;
                }
                // The change is held. If the box had removed this file first, the host gets its version back.
                _ if change.old.is_none() && !change.is_only_a_folder() => self
                    .passed_removals
                    .remove(&change.relative)
                    .map(|host_version| Change { new: Some(host_version), ..change.clone() }),
                _ => None,
            };
            if let Some(passing) = passing {
                let passed = self.pass(mirror, &passing, context);
                change.old = self.ok_or_retry_later(passed, context).map_or(change.old, |()| passing.new);
            }
            if change.old != change.new {
                held.push(change);
            }
        }
        self.report(&held, mirror, context);
        mirror.save(!self.held.is_empty() || !waiting.is_empty())?;
        Ok(is_waiting)
    }

    /// Pulls the host's changes into the copy. In an exposed entry, the host's files may have changes that have not
    /// been accepted. Those are pulled only if `includes_unjudged` is set.
    pub fn pull(&mut self, mirror: &mut Mirror, includes_unjudged: bool, context: &mut Context) -> io::Result<Pulled> {
        let is_unjudged = |relative: &Path, node: Option<&Node>| {
            let differs = self.accepted.as_ref().is_some_and(|accepted| accepted.get(relative) != node);
            differs && is_guarded(&context.judge.guards, self.guarded(), relative)
        };
        let pulled = mirror.pull_with(is_unjudged, includes_unjudged)?;
        self.note_pull(&pulled, context);
        Ok(pulled)
    }

    /// Gives the host a change that has passed.
    fn pass(&mut self, mirror: &mut Mirror, change: &Change, context: &mut Context) -> io::Result<()> {
        mirror.push(change)?;
        self.accept(change, context);
        // The same content may have been quarantined before it turned out to be known. Remove that duplicate.
        for followed in self.followed.iter_mut().filter(|it| it.relative == change.relative) {
            let is_same = |copy: &mut PathBuf| tree::read_node(copy).is_ok_and(|it| it.is_some() && it == change.new);
            let _ = followed.copy.take_if(is_same).map(|copy| disk::remove(&copy));
        }
        Ok(())
    }

    /// Records that the host now has the result of `change`, and is allowed to have it.
    pub fn accept(&mut self, change: &Change, context: &mut Context) {
        if !is_guarded(&context.judge.guards, self.guarded(), &change.relative) {
            return;
        }
        let path = tree::join(self.path(), &change.relative);
        for tree in self.accepted.iter_mut().chain(&mut self.before_window) {
            match &change.new {
                Some(new) => tree.insert(change.relative.clone(), new.clone()),
                None => tree.remove(&change.relative),
            };
        }
        match (&change.new, &change.old) {
            (Some(new), _) => {
                context.judge.host_versions.insert((path, new.version()));
                self.passed_removals.remove(&change.relative);
            }
            (None, old) => {
                self.passed_removals
                    .extend(old.clone().filter(|old| *old != Node::Folder).map(|old| (change.relative.clone(), old)));
            }
        }
    }

    /// Reports the box's versions that a pull has set aside, and records the host's versions as known.
    pub fn note_pull(&mut self, pulled: &Pulled, context: &mut Context) {
        for (path, kept) in &pulled.set_aside {
            quarantine::exclude(&context.judge.files, path);
            context.notices.set_aside(path, kept);
        }
        // The host's files count as known only if no box can have written them. While the slot is in use, one may have.
        if self.accepted.is_none() && !self.slot.is_in_use() {
            let versions =
                pulled.host.iter().map(|(relative, node)| (tree::join(self.path(), relative), node.version()));
            context.judge.host_versions.extend(versions);
        }
    }

    /// Replaces the set of held changes, and tells the user about those that are new.
    fn report(&mut self, held: &[Change], mirror: &mut Mirror, context: &mut Context) {
        let before = std::mem::replace(&mut self.held, mirror.held_versions(held));
        for relative in before.keys().filter(|relative| !self.held.contains_key(*relative)) {
            context.notices.forget(&tree::join(self.path(), relative));
        }
        for change in held
            .iter()
            .filter(|it| self.held.get(&it.relative).is_some_and(|now| before.get(&it.relative) != Some(now)))
        {
            let path = mirror.path_of(change);
            // An agent rewrites its private settings all the time, so they are announced only once.
            let is_private = context.judge.guards.private_settings.iter().any(|name| path.ends_with(name));
            if !(is_private && std::mem::replace(&mut mirror.record.notes.is_announced, true)) {
                let keys = mirror.changed_keys(change).unwrap_or_default().into_keys().collect();
                context.notices.set_keys(&path, keys);
                context.notices.add(path, Outcome::Held);
            }
        }
    }
}
