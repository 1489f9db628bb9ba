//! The end of a run: the last sweep, and the cleaning up of placeholders and parked files.

use std::io;
use std::path::{Path, PathBuf};

use sys::disk;

use super::entry::{Context, Entry};
use super::judge::{Side, Verdict};
use super::mirror::digest;
use super::notices::Outcome;
use super::tree::{self, Change, Node};
use super::{Error, Sweeper};

impl Sweeper {
    /// Makes the last sweep and cleans up. Call it once the box is gone, or has failed to start. Returns whether every
    /// guard was enforced, so that the host has no unreviewed file that it would run.
    pub fn finish(mut self) -> bool {
        self.context.judge.is_last_sweep = true;
        self.context.overmounts = None;
        self.has_failed = false;
        self.follow_renames();
        self.changes.has_events |= std::mem::take(&mut self.unwatched).has_changed();
        self.changes.needs_scan |= self.changes.has_events || !self.context.judge.guards.reported_names.is_empty();
        // Sweep until no more guarded paths are added. A link that passes adds its target, which may be another link.
        for _ in 0..=disk::MAX_SYMLINKS {
            let count = self.context.judge.guards.paths.len();
            self.sweep();
            if self.context.judge.guards.paths.len() == count {
                break;
            }
        }
        let Context { judge, notices, .. } = &mut self.context;
        notices.omit_from_reminder(|path| judge.guards.owner(&self.entries, path).is_none());
        for (path, mut entry) in std::mem::take(&mut self.entries) {
            entry.finish(&mut self.context).unwrap_or_else(|cause| self.fail(Error::PutBack { path, cause }));
            if self.changes.has_events && entry.may_have_been_written(&self.context) {
                self.context.notices.changed_in_window.insert(entry.path().to_owned());
            }
        }
        self.context.notices.finish();
        self.warn_of_passed_changes();
        self.warn_of_lost_worktrees();
        self.warn_of_unfinished_checkout();
        self.warn_of_new_commits();
        !self.has_failed
    }
}

impl Entry {
    /// Restores the host's parked version unless its removal passes, and removes the placeholder.
    fn finish(&mut self, context: &mut Context) -> io::Result<()> {
        // There is nothing to clean up unless this run was using the slot, or the box has removed this folder.
        if self.in_use_lock.take().is_none() && !self.is_removed || !self.is_mirrored {
            return Ok(());
        }
        let mut mirror = self.open()?;
        let is_parked = mirror.slot.is_parked();
        if is_parked && self.guarded().is_folder {
            self.sync(&mut mirror, false, context)?;
        }
        let host_files = mirror.read(&mirror.host())?;
        let removal = Change { relative: PathBuf::new(), old: host_files.get(Path::new("")).cloned(), new: None };
        let removal_passes = match self.guarded().is_folder {
            _ if is_parked && self.has_gone_with_its_repository() => true,
            true => {
                (is_parked || self.is_removed)
                    && [mirror.host(), mirror.slot.copy()].iter().all(|it| disk::is_empty_folder(it))
            }
            false => {
                is_parked
                    && matches!(
                        context.judge.verdict(self.guarded(), &removal, Side::Copy, &mirror.record.notes),
                        Verdict::Pass
                    )
            }
        };
        if removal_passes {
            context.notices.forget_under(self.path());
            (self.is_removed && !is_parked).then(|| tree::write(self.path(), None)).transpose()?;
            return mirror.forget();
        }
        if is_parked {
            self.unpark(&mut mirror, context)?;
            self.in_use_lock = None;
            if let Some(host_files) = &removal.old {
                mirror.write_copy(&removal.relative, Some(host_files))?;
                context.notices.add(self.path().to_owned(), Outcome::Restored);
                self.held.clear();
            }
        }
        // A folder that the box has made stays on the host as an ordinary one, if nothing in it is held.
        if self.guarded().is_folder && self.held.is_empty() {
            mirror.record.notes.is_placeholder = false;
        } else if !mirror.slot.is_in_use() {
            mirror.remove_placeholder();
        }
        mirror.save(!self.held.is_empty())?;
        drop(mirror);
        // Check an exposed entry once more, since the box may have kept the file open and written it while it was
        // parked.
        (is_parked && self.accepted.is_some()).then(|| self.check(context)).transpose().map(drop)
    }

    /// Returns whether the host has files here that changed while a box could reach them, and that have been neither
    /// judged nor trusted.
    fn may_have_been_written(&self, context: &Context) -> bool {
        let Some(before) = self.before_window.as_ref().filter(|_| self.accepted.is_none()) else { return false };
        let Ok(now) = self.read_guarded(context) else { return true };
        let judge = &context.judge;
        tree::changes(before, &now).iter().any(|change| {
            let is_trusted =
                || self.slot.load().is_ok_and(|record| judge.is_newly_trusted(&record.notes, &digest(change)));
            let needs_review = |new: &Node| *new != Node::Folder && !judge.is_trusted_policy(self.path(), new);
            change.new.as_ref().is_some_and(needs_review) && !is_trusted()
        })
    }
}
