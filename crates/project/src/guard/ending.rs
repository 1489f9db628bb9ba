//! The end of a run: the last sweep, what is tidied up after it, and what the user is told.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use policy::Origin;
use sys::disk;
use sys::report::{self, Level};

use super::entry::{Context, Entry};
use super::judge::{Side, Verdict};
use super::mirror::{Mirror, digest};
use super::notices::Deed;
use super::passing::held_versions;
use super::tree::{self, Change, Node};
use super::{Error, Sweeper, originals};
use crate::git::{self, Indexes, NewCommit};
use crate::records::Records;
use crate::records::held::Place;

impl Sweeper {
    /// Call it once the box is gone, or has failed to start. Returns whether the host is left with nothing unknown.
    pub fn finish(mut self) -> bool {
        self.context.judge.is_last = true;
        self.context.overmounts = None;
        self.has_failed = false;
        self.follow_renames();
        self.changes.needs_scan |= self.changes.has_any || !self.context.judge.guards.reported_names.is_empty();
        // A link that passes adds guarded paths, among which there may be another link.
        for _ in 0..=disk::MOST_LINKS {
            let count = self.context.judge.guards.paths.len();
            self.sweep();
            if self.context.judge.guards.paths.len() == count {
                break;
            }
        }
        let Context { judge, notices, .. } = &mut self.context;
        notices.do_not_recall(|path| judge.guards.owner(&self.entries, path).is_none());
        for (path, mut entry) in std::mem::take(&mut self.entries) {
            entry.finish(&mut self.context).unwrap_or_else(|cause| self.fail(Error::PutBack { path, cause }));
            if self.changes.has_any && entry.may_have_been_written(&self.context) {
                self.context.notices.saved.insert(entry.path().to_owned());
            }
        }
        self.context.notices.finish();
        self.name_what_stays();
        self.name_lost_worktrees();
        self.name_unfinished_checkout();
        self.name_new_commits();
        !self.has_failed
    }

    /// With `--guards git`.
    pub(super) fn name_reported(&mut self, now: &BTreeSet<PathBuf>) {
        let all: BTreeSet<&PathBuf> = now.iter().chain(self.reported.keys()).collect();
        let changed =
            all.into_iter().filter(|path| self.reported.get(*path).cloned().flatten() != originals::digest(path));
        let changed = self.context.notices.list(changed);
        if !changed.is_empty() {
            let line = format!(
                "{changed} changed during the run, unguarded because of --guards git; the host may run such files, so review them"
            );
            self.context.notices.say(Level::Warning, line);
        }
    }

    fn name_what_stays(&mut self) {
        let Context { judge, notices, .. } = &mut self.context;
        let foreign = notices.list(judge.foreign.iter().filter(|path| disk::kind(path).is_some()));
        if !foreign.is_empty() {
            let line = format!(
                "left {foreign} in place, since another repository tracks them; the host may run such files, so review them before you open that folder"
            );
            notices.say(Level::Warning, line);
        }
        for (config, key) in &judge.new_urls {
            let Some(url) = git::Config::read(config).last(key).cloned() else { continue };
            let (config, url) = (notices.typed(config), without_password(&url.to_string_lossy()));
            notices.say(
                Level::Warning,
                format_args!("{key} = {url} appeared in {config} during the run, and stays; check that it is yours"),
            );
        }
    }

    /// A folder beside the project is in the box's own home or temp folder, so the host has no such worktree.
    fn name_lost_worktrees(&mut self) {
        let Context { judge, notices, .. } = &mut self.context;
        let pointers =
            self.back_pointers.iter().filter_map(|it| Some(disk::resolve(&it.parent()?.join(git::named_in(it)?))));
        for pointer in pointers.filter(|it| it.kind.is_none() && !judge.files.writable(&it.real)) {
            let Some((worktree, above)) = pointer.real.parent().and_then(|it| Some((it, it.parent()?))) else {
                continue;
            };
            let (worktree, above) = (notices.typed(worktree), notices.typed(above));
            notices.say(Level::Warning, format_args!(
                "the worktree {worktree} is outside the grants, so it was made in the box's own folders and the host lacks it; make it inside the project, or grant its folder: --rw {above}"
            ));
        }
    }

    /// Git moves `HEAD` even when it can't write some of the files.
    fn name_unfinished_checkout(&mut self) {
        let Context { judge, notices, .. } = &mut self.context;
        let Some((repository, history)) = judge.repository.as_ref().zip(judge.history.as_mut()) else { return };
        if judge.files.writable(&repository.root) && !judge.guards.are_read_only {
            return;
        }
        let mut indexes = Indexes::default();
        let mut is_behind = |path: &PathBuf| match tree::read_node(path) {
            Ok(Some(node)) => node.content().is_some_and(|content| !indexes.holds(path, content)),
            Ok(None) => indexes.blob_id(path).is_some(),
            Err(_) => false,
        };
        let changed = history.changed_since_launch().into_iter().map(|inner| repository.root.join(inner));
        let behind: Vec<PathBuf> =
            changed.filter(|it| judge.files.readable(it) && !judge.files.writable(it) && is_behind(it)).collect();
        let Some((_, rule)) = behind.first().and_then(|first| judge.files.rule_for(first)) else { return };
        let (behind, root) = (notices.list(&behind), notices.typed(&repository.root));
        let advice = match rule.origin {
            Origin::Guard => "which are guarded and read-only here; to guard only git's own files: --guards git".into(),
            Origin::Project => {
                format!("since the rest of the repository is read-only to a box in a subfolder; to let it: --rw {root}")
            }
            _ => return,
        };
        notices.say(Level::Warning, format_args!("git could not update {behind}, {advice}"));
    }

    fn name_new_commits(&mut self) {
        let Context { judge, notices, .. } = &mut self.context;
        let names = || judge.guards.names.iter().chain(&judge.guards.reported_names);
        let is_guarded = |inner: &Path| inner.ancestors().any(|above| names().any(|name| above.ends_with(name)));
        let commits = judge.history.take().map(|history| history.finish(&is_guarded)).unwrap_or_default();
        let describe = |NewCommit { id, paths }: &NewCommit| {
            let paths: Vec<String> = paths.iter().map(|path| report::typed(path, "".as_ref())).collect();
            format!("{id} ({})", report::some_of(&paths, 3))
        };
        if !commits.is_empty() {
            let commits = report::some_of(&commits.iter().map(describe).collect::<Vec<_>>(), 3);
            notices.say(Level::Warning, format_args!(
                "new commits change guarded files: {commits}; a `git checkout` on the host installs them, so review them first"
            ));
        }
    }
}

impl Entry {
    /// Gives the host back what the box has only borrowed, and takes away what was only there for the box.
    fn finish(&mut self, context: &mut Context) -> io::Result<()> {
        // Each of these takes a claim, but for a folder that has been removed.
        if self.claim.take().is_none() && !self.is_removed || !self.is_mirrored {
            return Ok(());
        }
        let mut mirror = self.open()?;
        let is_parked = mirror.slot.is_parked();
        if is_parked && self.place().is_folder {
            self.sync(&mut mirror, false, context)?;
        }
        let own = mirror.read(&mirror.host())?;
        let removal = Change { inner: PathBuf::new(), old: own.get(Path::new("")).cloned(), new: None };
        let goes = match self.place().is_folder {
            _ if is_parked && self.has_gone_with_its_repository() => true,
            true => {
                (is_parked || self.is_removed)
                    && [mirror.host(), mirror.slot.copy()].iter().all(|it| disk::is_empty_folder(it))
            }
            false => {
                is_parked
                    && matches!(
                        context.judge.verdict(self.place(), &removal, Side::Copy, &mirror.record.notes),
                        Verdict::Pass
                    )
            }
        };
        if goes {
            context.notices.settled_from(self.path());
            (self.is_removed && !is_parked).then(|| tree::write(self.path(), None)).transpose()?;
            return mirror.forget();
        }
        if is_parked {
            self.unpark(&mut mirror, context)?;
            self.claim = None;
            if let Some(own) = &removal.old {
                mirror.write_copy(&removal.inner, Some(own))?;
                context.notices.add(self.path().to_owned(), Deed::Restored);
                self.held.clear();
            }
        }
        // A folder that the box has made, and that holds nothing back, is an ordinary one.
        if self.place().is_folder && self.held.is_empty() {
            mirror.record.notes.is_placeholder = false;
        } else if !mirror.slot.is_claimed() {
            mirror.remove_placeholder();
        }
        mirror.save(!self.held.is_empty())?;
        drop(mirror);
        // The box may have kept it open while it was parked.
        (is_parked && self.accepted.is_some()).then(|| self.check(context)).transpose().map(drop)
    }

    /// Whether the host has files here that changed while a box could reach them, and that nobody has judged.
    fn may_have_been_written(&self, context: &Context) -> bool {
        let Some(before) = self.before_window.as_ref().filter(|_| self.accepted.is_none()) else { return false };
        let Ok(now) = self.read_guarded(context) else { return true };
        let judge = &context.judge;
        tree::changes(before, &now).iter().any(|change| {
            let is_trusted =
                || self.slot.load().is_ok_and(|record| judge.is_newly_trusted(&record.notes, &digest(change)));
            let is_unseen = |new: &Node| *new != Node::Folder && !judge.is_trusted_policy(self.path(), new);
            change.new.as_ref().is_some_and(is_unseen) && !is_trusted()
        })
    }
}

/// After a launcher was killed: gives the host back what its box had removed, and takes away its placeholders.
pub fn recover(records: &Records) {
    let crashes = records.crashes().unwrap_or_default();
    if crashes.is_empty() {
        return;
    }
    // Each failure is for its own project's next run to report, which finds the file still missing.
    crashes.iter().for_each(|crash| drop(originals::restore_missing(crash)));
    let granted = crashes.iter().flat_map(|crash| &crash.baseline).flat_map(|baseline| &baseline.writable);
    let granted: Vec<&PathBuf> = granted.filter(|folder| disk::is_folder(folder)).collect();
    let is_there =
        |path: &Path| path.parent().is_some_and(disk::is_folder) || granted.iter().any(|it| path.starts_with(it));
    for place in records.marked_places(is_there) {
        let _ = recover_place(records, place);
    }
}

fn recover_place(records: &Records, place: Place) -> io::Result<()> {
    let mut mirror = Mirror::open_alone(records, place)?;
    let is_parked = mirror.slot.is_parked();
    if mirror.slot.is_claimed() || !is_parked && !mirror.record.notes.is_placeholder {
        return Ok(());
    }
    if let Some(copy) = is_parked.then(|| mirror.unpark()).transpose()?.and_then(|it| it.quarantined) {
        let path = mirror.place.path.display();
        report::print(format_args!(
            "put back {path}, which a killed run's box had removed; what was in its place is now {}",
            copy.display()
        ));
    }
    let changes = mirror.pull()?.changes;
    mirror.remove_placeholder();
    mirror.save(!held_versions(&mirror, &changes).is_empty())
}

/// A URL may hold a token, which must not reach a terminal's history or a log.
fn without_password(url: &str) -> String {
    let parts = url.split_once("://").and_then(|(scheme, rest)| {
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        Some(format!("{scheme}://{}{path}", authority.rsplit_once('@')?.1))
    });
    parts.unwrap_or_else(|| url.to_owned())
}
