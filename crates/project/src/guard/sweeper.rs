//! The guards of one run. The sweeper keeps an entry for each guarded path, checks those that change, and finds new
//! ones.
//!
//! Its other methods are in `setup`, `calls`, `link_sweep`, `renames`, `originals`, `finish` and `summary`.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use policy::{Files, Guarded, Guards, Overmount, Tier};
use rustix::io::Errno;
use sys::disk::{self, FileType};
use text::report::Level;
use tracing::debug;

use super::entry::{Context, Entry, SAVE_TIME};
use super::judge::Judge;
use super::notices::{Outcome, Output};
use super::plain_folders::Unwatched;
use super::scan::GitlinkCache;
use super::symlink::Symlink;
use super::tree::Tree;
use super::unlock::Unlocker;
use super::{Changes, Error, Found, Scan, WatchedNames, quarantine};
use crate::git::{self, Repository};
use crate::records::copies::GuardedPath;

pub struct Sweeper {
    pub(super) context: Context,
    pub(super) entries: BTreeMap<PathBuf, Entry>,
    /// The existing paths that a policy rule protects instead of an entry. If one is missing, its value says since
    /// when.
    pub(super) rule_protected: BTreeMap<PathBuf, Option<Instant>>,
    /// The symbolic links that were at guarded paths at launch.
    pub(super) links: BTreeMap<PathBuf, Symlink>,
    pub(super) names: WatchedNames,
    /// The guarded folders that the host has removed from under their mounts, and that the box has not made again.
    pub(super) removed_by_host: BTreeSet<PathBuf>,
    /// The granted folders, each with an open handle by which to find it after a rename.
    pub(super) grants: Vec<(PathBuf, OwnedFd)>,
    /// The digest at launch of each path that `--guards git` leaves unguarded, to report those that change.
    pub(super) reported: BTreeMap<PathBuf, Option<String>>,
    /// The changes that no sweep has dealt with yet.
    pub(super) changes: Changes,
    /// The earliest time for the next scan.
    pub(super) next_scan: Instant,
    pub(super) gitlinks: GitlinkCache,
    pub(super) unwatched: Unwatched,
    /// The new repositories and secrets that have already been recorded or reported.
    pub(super) already_noted: BTreeSet<PathBuf>,
    /// The `gitdir` files of the worktrees that have been added during the run.
    pub(super) back_pointers: BTreeSet<PathBuf>,
    /// Whether a guard could not be enforced.
    pub(super) has_failed: bool,
    /// Whether the host has renamed a granted folder.
    pub(super) has_moved: bool,
}

impl Sweeper {
    /// Returns the warnings from setting up the guards.
    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.context.notices.early_lines)
    }

    /// Returns what the box can really read and write, which on Landlock is more than the policy grants.
    pub fn files(&self) -> &Files {
        &self.context.judge.files
    }

    /// Sends all further notices to `output`.
    pub fn report_to(&mut self, output: Box<dyn Output>) {
        self.context.notices.connect(output);
    }

    pub fn watched_names(&self) -> WatchedNames {
        self.names.clone()
    }

    /// Returns whether the box has to be ended, because its guards can no longer be enforced.
    pub fn must_end(&self) -> bool {
        self.has_failed || self.has_moved
    }

    /// Returns whether a sweep is due even if nothing changes.
    pub fn has_unwatched_folders(&self) -> bool {
        !self.unwatched.is_empty()
    }

    /// Adds `changes` to the work for the next [`Self::sweep`].
    pub fn note(&mut self, changes: Changes) {
        let pending = &mut self.changes;
        pending.paths.extend(changes.paths);
        pending.affects_all |= changes.affects_all;
        pending.needs_scan |= changes.needs_scan;
        pending.has_git_changed |= changes.has_git_changed;
        pending.has_events |= changes.has_events;
    }

    /// Checks the entries that may have changed, and scans for new guarded paths if necessary.
    ///
    /// Returns how soon to sweep again even if nothing changes, and whether it has scanned.
    pub fn sweep(&mut self) -> (Option<Duration>, bool) {
        let Judge { files, guards, .. } = &self.context.judge;
        let (files, guards) = (files.clone(), guards.clone());
        self.context.judge.begin_round();
        if self.follow_renames() {
            return (None, false);
        }
        self.changes.needs_scan |= self.unwatched.watch_some(&self.context.watcher);
        let mut unlocker = Unlocker::new(&files);
        self.due_entries().iter().for_each(|path| self.check(path, &mut unlocker));
        self.changes.needs_scan |= !self.context.judge.new_links.is_empty();
        let scans = self.changes.needs_scan && (self.context.judge.is_last_sweep || self.next_scan <= Instant::now());
        if scans {
            self.changes.needs_scan = false;
            self.scan(&files, &guards);
        }
        self.changes.has_git_changed |= self.context.judge.history_timed_out;
        let is_waiting =
            std::mem::take(&mut self.context.judge.history_timed_out) || self.entries.values().any(|it| it.is_due);
        let rest = self.changes.needs_scan.then(|| self.next_scan.saturating_duration_since(Instant::now()));
        let again = [
            self.has_unwatched_folders().then_some(Duration::ZERO),
            is_waiting.then_some(SAVE_TIME / 4),
            rest,
            self.context.notices.tick(),
        ];
        (again.into_iter().flatten().min(), scans)
    }

    /// Returns the entries that have to be checked, and clears the changes that led to them.
    fn due_entries(&mut self) -> BTreeSet<PathBuf> {
        let (paths, is_last_sweep) = (std::mem::take(&mut self.changes.paths), self.context.judge.is_last_sweep);
        let affects_all = std::mem::take(&mut self.changes.affects_all);
        let has_git_changed = std::mem::take(&mut self.changes.has_git_changed);
        let is_due = |entry: &Entry| {
            // A write through a memory mapping causes no event until the file is closed, so the last sweep checks
            // exposed entries even without an event for them.
            let may_hide_a_change =
                is_last_sweep && entry.accepted.is_some() && (self.changes.has_events || !entry.is_mirrored);
            affects_all
                || entry.is_due
                || is_last_sweep && entry.is_absent
                || may_hide_a_change
                || (has_git_changed || is_last_sweep) && entry.waits_for_git
                || has_git_changed && !entry.held.is_empty()
        };
        let mut due: BTreeSet<PathBuf> =
            self.entries.values().filter(|it| is_due(it)).map(|it| it.path().into()).collect();
        for path in &paths {
            due.extend(self.owner(path).map(Path::to_owned).into_iter().chain(self.entries_from(path)));
        }
        due
    }

    /// Returns the path of the entry that is at `path` or contains it.
    pub(super) fn owner<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        self.context.judge.guards.owner(&self.entries, path)
    }

    /// Returns the paths of the entries at `path` and beneath it.
    pub(super) fn entries_from(&self, path: &Path) -> Vec<PathBuf> {
        self.entries.range(path.to_owned()..).map(|(at, _)| at).take_while(|at| at.starts_with(path)).cloned().collect()
    }

    /// Checks the entry at `path`, if there is one, and drops it if it is no longer needed.
    pub(super) fn check(&mut self, path: &Path, unlocker: &mut Unlocker<'_>) {
        let Some(entry) = self.entries.get_mut(path) else { return };
        unlocker.ensure_access(path.parent().unwrap_or(path));
        let was_mounted_folder = entry.guarded().is_folder && entry.accepted.is_none();
        match entry.check(&mut self.context) {
            Ok(true) => {}
            Ok(false) => {
                self.drop_entry(path);
                self.removed_by_host.extend(was_mounted_folder.then(|| path.to_owned()));
            }
            Err(cause) => self.fail(Error::PutBack { path: path.to_owned(), cause }),
        }
    }

    /// Forgets the entry at `path`. Anything that appears there later is treated as new.
    pub(super) fn drop_entry(&mut self, path: &Path) {
        let judge = &mut self.context.judge;
        let git_dir = self.entries.remove(path).filter(|entry| entry.has_gone_with_its_repository());
        judge.removed_git_dirs.extend(git_dir.and_then(|entry| entry.repository));
        judge.host_only.remove(path);
        self.changes.needs_scan = true;
    }

    /// Reports a guard that could not be enforced, which ends the box.
    pub(super) fn fail(&mut self, error: Error) {
        self.has_failed = true;
        self.context.notices.say(Level::Warning, error);
    }

    /// Walks the project again, and deals with each guarded path that has no entry yet.
    fn scan(&mut self, files: &Files, guards: &Guards) {
        let (watcher, start) = (self.context.watcher.clone(), Instant::now());
        let mut scan = Scan::run(files, guards, &watcher);
        // The last sweep does not rely on the cache. A box can change an index through a memory mapping without
        // changing its times.
        if self.context.judge.is_last_sweep {
            self.gitlinks.clear();
        }
        scan.look_into_all_submodules(&mut self.gitlinks);
        let waits_for_a_link = self.check_links(&mut scan.unlocker);
        self.forget_deleted();
        for (path, found) in scan.found.clone() {
            // Leave a path alone if a rule protects something in it. Quarantine would rename a hidden file out from
            // under its rule.
            let holds_a_rule =
                self.rule_protected.range(path.clone()..).next().is_some_and(|(it, _)| it.starts_with(&path));
            match self.owner(&path) {
                // A missing path has come back. There may have been no event for it, if its folder is new too and was
                // not watched yet.
                Some(owner) if self.entries.get(owner).is_some_and(|it| it.is_absent) => {
                    self.check(owner, &mut scan.unlocker)
                }
                None if !holds_a_rule && !self.links.contains_key(&path) => {
                    self.handle_new_path(path, &found, &mut scan)
                }
                _ => {}
            }
        }
        // A busy box triggers scans all the time. Pausing for twice the scan's length limits them to a third of one
        // core.
        self.next_scan = Instant::now() + 2 * start.elapsed();
        if waits_for_a_link || self.rule_protected.values().any(Option::is_some) {
            (self.changes.needs_scan, self.next_scan) = (true, self.next_scan.max(Instant::now() + SAVE_TIME / 16));
        }
        self.guard_targets(&mut scan);
        self.note_repositories(&scan);
        self.note_secrets(&scan);
        if self.context.judge.is_last_sweep {
            self.warn_of_unguarded_changes(&scan.reported);
        }
        scan.check().unwrap_or_else(|error| self.fail(error));
    }

    /// Deals with a guarded path that was not there at launch. A file or folder gets an exposed entry. A link or a
    /// pointer can't have a private copy, so it is quarantined unless it is harmless or known.
    fn handle_new_path(&mut self, path: PathBuf, found: &Found, scan: &mut Scan<'_>) {
        scan.unlocker.ensure_access(path.parent().unwrap_or(&path));
        let kind = disk::kind(&path);
        let guarded =
            GuardedPath { path: path.clone(), what: found.what, is_folder: kind == Some(FileType::Directory) };
        let in_git_dir = || path.ancestors().skip(1).any(|above| scan.git_dirs.contains(above));
        let can_be_held = matches!(kind, Some(FileType::Directory | FileType::RegularFile))
            && !found.what.is_pointer()
            && !(found.what == Guarded::File && path.iter().any(|part| part == "modules") && in_git_dir());
        if found.what == Guarded::Settings
            && !(self.entries_from(&path).is_empty() && scan.files.is_plainly_writable(&path, found.what))
        {
            return;
        }
        debug!(?path, kind = ?found.what, can_be_held, "found a guarded path that has no entry");
        if can_be_held {
            // The new entry replaces any beneath it. What those have accepted stays known through `host_versions`.
            self.entries_from(&path).iter().for_each(|relative| drop(self.entries.remove(relative)));
            self.add_exposed_entry(guarded);
            self.check(&path, &mut scan.unlocker);
            return self.remount_returned_folder(&path);
        }
        if found.what == Guarded::BackPointer {
            self.back_pointers.insert(path.clone());
            self.protect_worktree(&path);
        }
        if scan.dangers(&path, found).is_empty() || self.context.judge.is_known_link(&guarded) {
            return;
        }
        debug!(?path, "quarantining a new link or git pointer that is neither known nor harmless");
        quarantine::exclude(scan.files, &path);
        let destination = quarantine::destination(&path, |folder| scan.git_dirs.contains(folder));
        match quarantine::rename(&path, &destination) {
            Ok(copy) => self.context.notify(path, Outcome::Quarantined(copy)),
            // The file is gone already, because the box has moved it or another launcher has quarantined it.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
            Err(cause) => self.fail(Error::Quarantine { path, cause: cause.into() }),
        }
    }

    /// Makes the git directory of a new worktree read-only, if the box can't see the worktree itself. Otherwise `git
    /// worktree prune` in the box would take the worktree for deleted, and remove its git directory.
    fn protect_worktree(&mut self, back_pointer: &Path) {
        let Context { judge, overmounts: Some(mounter), .. } = &self.context else { return };
        let Some(git_dir) = git::unseen_worktree(back_pointer, &judge.files) else { return };
        // Require that the worktree's `.git` file points back. A box can forge a `gitdir` file, but not a `.git` file
        // in a folder that it can't see.
        let root = git::read_path_file(back_pointer).map(|pointer| disk::resolve(&git_dir.join(pointer)).real);
        let worktree = root.as_deref().and_then(Path::parent).and_then(Repository::at);
        if worktree.is_some_and(|it| it.git_dir == git_dir) {
            let _ = mounter.mount(Overmount { at: git_dir.into(), copy: None, shared: Vec::new() });
        }
    }

    /// Adds an entry for a new guarded path, where the host is not yet allowed to have anything.
    pub(super) fn add_exposed_entry(&mut self, guarded: GuardedPath) -> &mut Entry {
        let mut entry = Entry::new(guarded, &self.context);
        entry.expose(Tree::new(), &mut self.context);
        entry.is_mirrored = self.context.overmounts.is_some() && entry.slot.is_marked();
        self.entries.entry(entry.path().to_owned()).insert_entry(entry).into_mut()
    }

    /// Mounts a copy over a guarded folder that the host has removed and made again, as a branch switch does. The box's
    /// own `mkdir` would have come through `calls`. So if nothing in the folder was refused, it is the user's, and the
    /// entry stops being exposed.
    fn remount_returned_folder(&mut self, path: &Path) {
        let was_lost = self.removed_by_host.remove(path);
        let is_clean = |entry: &&mut Entry| was_lost && entry.guarded().is_folder && !entry.has_refused;
        let Some(entry) = self.entries.get_mut(path).filter(is_clean) else { return };
        let mut remount = || -> io::Result<()> {
            let mut mirror = entry.open()?;
            mirror.pull()?;
            mirror.save(!entry.held.is_empty())?;
            entry.mount(&self.context)?;
            entry.inode = disk::stat(path).ok().map(|stat| stat.st_ino);
            entry.before_window = entry.accepted.take();
            (entry.in_use_lock, entry.is_mirrored, entry.is_due) = (None, true, true);
            Ok(())
        };
        if remount().is_ok() {
            self.context.judge.host_only.insert(path.to_owned());
        }
    }

    /// Forgets the rule-protected paths that the host has deleted. If one appears again, it is then judged as new.
    fn forget_deleted(&mut self) {
        self.rule_protected.retain(|path, gone_since| {
            // Keep a path that can't be examined. Otherwise a temporary error would get the user's own file
            // quarantined.
            let is_gone = disk::stat(path).is_err_and(disk::means_absent);
            *gone_since = is_gone.then(|| gone_since.unwrap_or_else(Instant::now));
            gone_since.is_none_or(|since| since.elapsed() < SAVE_TIME)
        });
    }

    /// Marks each new repository as untrusted. A later box that started in one of its subfolders would otherwise be
    /// given the whole repository. One inside an older repository needs no mark, since such a box could see all of it
    /// anyway.
    fn note_repositories(&mut self, scan: &Scan<'_>) {
        let (records, old) = (&self.context.judge.records, &scan.guards.existing_worktrees);
        let is_users_repository =
            |root: &Path| old.contains(root) && Repository::at(root).is_some() && !records.is_marked_repository(root);
        for root in scan.worktrees.difference(old) {
            if !root.ancestors().any(is_users_repository) && self.already_noted.insert(root.clone()) {
                records
                    .mark_repository(root)
                    .unwrap_or_else(|failure| self.context.notices.say(Level::Warning, failure));
            }
        }
    }

    /// Tells the user about secret files that have appeared during the run, because those are not hidden until the
    /// next.
    fn note_secrets(&mut self, scan: &Scan<'_>) {
        let Context { judge, notices, .. } = &mut self.context;
        let is_visible = |path: &&PathBuf| {
            !scan.guards.secrets.is_example(path.file_name().unwrap_or_default())
                && matches!(scan.files.tier(path), Tier::ReadWrite | Tier::ReadOnly)
                && judge.indexes.tracked(path).is_none()
                && !Repository::around(path).is_some_and(|worktree| worktree.is_busy())
                && self.already_noted.insert((*path).clone())
        };
        let new: Vec<&PathBuf> = scan.secrets.difference(&scan.guards.existing_secrets).filter(is_visible).collect();
        if !new.is_empty() && !judge.box_writes_host {
            let new = notices.list(new);
            notices.say(
                Level::Notice,
                format_args!(
                    "{new} appeared during the run, so the box can read it; a secret is hidden from the next run on"
                ),
            );
        }
    }
}
