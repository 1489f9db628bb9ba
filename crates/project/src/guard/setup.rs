//! Makes a run's sweeper before its box starts. Every launch waits for this code, so it has to be quick.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use policy::{Files, Guarded, Mounter, Policy};
use sys::disk::{self, FileType};
use text::report::Level;

use super::entry::{Context, Entry};
use super::judge::{Judge, TrustCheck};
use super::notices::Notices;
use super::scan::GitlinkCache;
use super::symlink::{self, Symlink};
use super::{Changes, Error, Sweeper, Unwatched, WatchedNames, Watcher, originals};
use crate::git::{History, Indexes, Repository};
use crate::records::Records;
use crate::records::copies::GuardedPath;

/// With more mounts than this, the launcher waits for init to make them during setup, when Ctrl-C can still end it.
const MANY_MOUNTS: usize = 200;

/// Everything that [`Sweeper::begin`] needs.
pub struct Setup<'a> {
    pub policy: &'a Policy,
    /// The rules for the host's files. They are the policy's, except that a project is denied if the box has a copy.
    pub files: Arc<Files>,
    /// The paths that should be read-only, but that the backend can't protect. The guards undo changes to them instead.
    pub undone: &'a [PathBuf],
    /// How many of the host's other files have a mount over them.
    pub covered: usize,
    pub repository: Option<Repository>,
    pub records: &'a Records,
    pub is_trusted_since: TrustCheck,
    pub watcher: Arc<Watcher>,
    pub unwatched: Unwatched,
    /// Asks init to make mounts in the box. It is `None` if the backend has no mounts.
    pub overmounts: Option<Box<dyn Mounter>>,
}

impl Sweeper {
    /// Sets up the guards before the box starts. With mounts, it brings the copies up to date and has init mount them.
    /// Without mounts, it reads the host's files so that it can put them back.
    pub fn begin(setup: Setup<'_>) -> Result<Self, Error> {
        let Setup {
            policy,
            mut files,
            undone,
            covered,
            repository,
            records,
            is_trusted_since,
            watcher,
            unwatched,
            overmounts,
        } = setup;
        // These are shared with the policy. `Arc::make_mut` copies them before any change, so the policy stays as it
        // is.
        let guards = policy.guards.clone();
        let mut guarded_paths = guards.entries.clone();
        let read_link =
            |path: &PathBuf, what| Some((path.clone(), Symlink::read(path, what, overmounts.is_none(), &guards)?));
        let mut links: BTreeMap<_, _> = guards.links.iter().filter_map(|(path, what)| read_link(path, *what)).collect();
        for path in undone {
            Arc::make_mut(&mut files).remove(path);
            links.extend(read_link(path, Guarded::File));
            if !matches!(disk::kind(path), Some(FileType::RegularFile | FileType::Directory)) {
                continue;
            }
            let is_hooks = guards.paths.get(path) == Some(&Guarded::Hooks) || path.ends_with(".git/hooks");
            guarded_paths.entry(path.clone()).or_insert(if is_hooks { Guarded::Hooks } else { Guarded::File });
        }
        let has_entry_or_link = |path: &Path| guards.owner(&guarded_paths, path).is_some() || links.contains_key(path);
        let rule_protected =
            guards.existing.iter().filter(|path| !has_entry_or_link(path)).map(|path| (path.clone(), None)).collect();
        let reported = guards.reported.iter().map(|path| (path.clone(), originals::digest(path))).collect();
        let granted = guards.roots.iter().chain(&guards.git_dirs).filter(|root| files.writable(root));
        // Follow a granted folder's renames only if the box can't be the one to rename it. That holds if the box can't
        // write the parent, or if init has pinned the folder with a mount because an entry lies beneath it.
        let is_pinned = |root: &Path| overmounts.is_some() && guarded_paths.keys().any(|path| path.starts_with(root));
        let granted =
            granted.filter(|root| root.parent().is_none_or(|above| !files.writable(above)) || is_pinned(root));
        let grants: Vec<_> = granted.filter_map(|it| Some((it.clone(), disk::open(it, disk::HANDLE).ok()?))).collect();
        let above: BTreeSet<&Path> = grants.iter().flat_map(|(path, _)| path.ancestors()).collect();
        above.into_iter().filter(|it| it.parent().is_some()).for_each(|folder| watcher.add_for_rename(folder));
        let names = WatchedNames::new(guards.clone(), guarded_paths.keys().chain(links.keys()).cloned().collect());
        let judge = Judge {
            history: None,
            repository,
            box_writes_host: overmounts.is_none() && (!guards.are_read_only || !undone.is_empty()),
            files,
            is_trusted_since,
            guards,
            records: records.clone(),
            host_versions: HashSet::new(),
            host_only: BTreeSet::new(),
            removed_git_dirs: BTreeSet::new(),
            never_known: undone.iter().cloned().collect(),
            indexes: Indexes::default(),
            is_last_sweep: false,
            history_timed_out: false,
            search_until: Instant::now(),
            foreign_files: BTreeSet::new(),
            new_urls: BTreeSet::new(),
            new_links: Vec::new(),
        };
        let notices = Notices::new(&policy.folder, overmounts.is_some());
        let mut sweeper = Self {
            context: Context { judge, notices, watcher, overmounts },
            entries: BTreeMap::new(),
            rule_protected,
            links,
            names,
            removed_by_host: BTreeSet::new(),
            grants,
            reported,
            changes: Changes::default(),
            next_scan: Instant::now(),
            gitlinks: GitlinkCache::new(),
            unwatched,
            already_noted: BTreeSet::new(),
            back_pointers: BTreeSet::new(),
            has_failed: false,
            has_moved: false,
        };
        let guarded_paths =
            guarded_paths.into_iter().map(|(path, what)| GuardedPath { is_folder: disk::is_folder(&path), path, what });
        match sweeper.context.overmounts {
            Some(_) => sweeper.mount_copies(guarded_paths.collect(), covered)?,
            None => guarded_paths.into_iter().try_for_each(|guarded| sweeper.add_unmounted_entry(guarded))?,
        }
        let above = sweeper.links.keys().filter_map(|link| link.parent());
        above.for_each(|folder| _ = sweeper.context.watcher.add(folder));
        // This comes last, so that init can make the mounts in the meantime.
        let judge = &mut sweeper.context.judge;
        judge.history = judge.repository.as_ref().map(|repository| History::begin(records, repository));
        Ok(sweeper)
    }

    /// Adds an exposed entry that accepts the host's present files, for a backend without mounts.
    fn add_unmounted_entry(&mut self, guarded: GuardedPath) -> Result<(), Error> {
        if self.owner(&guarded.path).is_some() {
            return Ok(());
        }
        let mut entry = Entry::new(guarded, &self.context);
        let above = entry.path().ancestors().skip(1).take_while(|above| self.context.judge.files.readable(above));
        above.for_each(|folder| _ = self.context.watcher.add(folder));
        let host_files =
            entry.read_guarded(&self.context).map_err(|cause| Error::Copy { path: entry.path().into(), cause })?;
        entry.expose(host_files, &mut self.context);
        self.entries.insert(entry.path().to_owned(), entry);
        Ok(())
    }

    /// Adds an entry with an up-to-date copy for each guarded path, and asks init to mount the copies.
    fn mount_copies(&mut self, mut guarded_paths: Vec<GuardedPath>, covered: usize) -> Result<(), Error> {
        let Judge { files, guards, records, .. } = &self.context.judge;
        let store = Some(records.store()).filter(|store| disk::private_folders().create(store).is_ok());
        // Add the held files that an earlier box created and the host lacks, so that this box sees them too.
        let marked = records.marked_paths(|path| files.writable(path) && disk::kind(path).is_none());
        let is_guarded = |GuardedPath { path, what, .. }: &GuardedPath| {
            let is_git_file = !matches!(what, Guarded::File | Guarded::Settings);
            let overlaps = |other: &GuardedPath| other.path.starts_with(path) || path.starts_with(&other.path);
            (is_git_file || guards.named(path, files) == Some(*what))
                && files.is_plainly_writable(path, *what)
                && path.parent().is_some_and(disk::is_folder)
                && !guarded_paths.iter().any(overlaps)
        };
        guarded_paths.extend(marked.into_iter().filter(is_guarded).collect::<Vec<_>>());
        // List the file names for which init has to pass the box's calls on to us, separated by slashes.
        let paths = guards.names.iter().chain(&guards.folders).chain(&guards.shared_folders).chain(guards.paths.keys());
        let mut names = b"config/config.worktree".to_vec();
        for name in
            paths.filter_map(|path| path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').find(|it| !it.is_empty()))
        {
            names.extend([b"/", name].into_iter().flatten());
        }
        let names = OsString::from_vec(names);

        let mut mounts = Vec::new();
        for guarded in guarded_paths {
            if self.owner(&guarded.path).is_some() {
                continue;
            }
            let (mut entry, path) = (Entry::new(guarded.clone(), &self.context), guarded.path);
            self.context.judge.host_only.insert(path.clone());
            match entry.prepare(&mut self.context) {
                // A git config is always exposed. Git on the host saves it by renaming `config.lock` onto it, and the
                // box can write that lock file.
                Ok(()) if guarded.what == Guarded::GitConfig && entry.accepted.is_none() => {
                    let host_files =
                        entry.read_guarded(&self.context).map_err(|cause| Error::Copy { path: path.clone(), cause });
                    entry.expose(host_files?, &mut self.context);
                }
                Ok(()) => {}
                Err(_) if disk::kind(&path).is_none() => continue,
                Err(cause) => {
                    let _ = entry.slot.mark(Some(&path));
                    let name = self.context.notices.typed(&path);
                    self.context.notices.say(Level::Warning, format_args!(
                        "cannot give the box a copy of {name} ({cause}), so it is read-only there; to let the box change it: --rw {name}"
                    ));
                    (entry.is_mirrored, entry.is_read_only) = (false, true);
                }
            }
            mounts.push(entry.overmount(&path));
            self.entries.insert(path, entry);
        }
        mounts.extend(self.links.keys().map(|link| symlink::overmount(link)));
        let waits = mounts.len() + covered > MANY_MOUNTS;
        self.context
            .overmounts
            .as_ref()
            .map_or(Ok(()), |it| it.begin(store.as_deref(), names, mounts, waits))
            .map_err(Error::Mount)
    }
}
