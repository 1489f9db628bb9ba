//! Decides which changes to guarded files the host may have: those that are known, harmless or trusted.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use policy::{Files, Guarded, Guards, KeyRules, Keys, PROJECT_FILE, Tier};
use sys::disk;
use tracing::debug;

use super::harmless::{destination, has_dotdot_after_name, is_inactive_hook, names_own_worktree};
use super::mirror::{config_changes, digest, digest_of};
use super::tree::{self, Change, Node};
use crate::git::{Blob, Config, History, Indexes, Repository};
use crate::records::Records;
use crate::records::copies::{GuardedPath, Notes};

/// How long a sweep during the run may search git's history. It is short, because unknown files may be on the host
/// meanwhile.
const SHORT_SEARCH: Duration = Duration::from_millis(100);
/// How long the last sweep may search git's history.
const LAST_SEARCH: Duration = Duration::from_secs(3);

/// Answers whether the user has trusted a project's configuration file, at this path and with this text, since the
/// given time.
pub type TrustCheck = Box<dyn Fn(SystemTime, &Path, &str) -> bool + Send>;

pub enum Verdict {
    /// The host may have the change.
    Pass,
    /// Only some keys of a git config pass. The host may have this version, which has just those keys changed.
    PassOnly(Node),
    /// The host may not have the change until the user trusts it.
    Hold,
    /// A save may be under way. The change is held if it still looks like this after a short wait.
    Wait,
    /// Git is still running, so judge the change again when it has finished. Until then the path has nothing that git
    /// could not also leave there for good.
    WaitForGit,
}

impl Verdict {
    /// Returns a name for the debug log. `Debug` is not derived, because it would print a config's content.
    fn name(&self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::PassOnly(_) => "pass some keys",
            Self::Hold => "hold",
            Self::Wait => "wait for a save",
            Self::WaitForGit => "wait for git",
        }
    }
}

/// Where a change was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The change is in the private copy, so a box made it.
    Copy,
    /// The change is in the host's own files, so either the user or a box made it.
    Host,
}

pub struct Judge {
    pub files: Arc<Files>,
    pub guards: Arc<Guards>,
    pub records: Records,
    pub is_trusted_since: TrustCheck,
    /// The project's own repository.
    pub repository: Option<Repository>,
    pub history: Option<History>,
    /// Every version that the host has been allowed to have at each path during this run. These count as known.
    pub host_versions: HashSet<(PathBuf, String)>,
    /// The guarded paths whose host version no box can write, because a copy is mounted over it.
    pub host_only: BTreeSet<PathBuf>,
    /// The guarded paths that would be read-only if the backend had mounts. No change to them counts as known.
    pub never_known: BTreeSet<PathBuf>,
    /// The git directories that have been removed during this run.
    pub removed_git_dirs: BTreeSet<PathBuf>,
    /// Whether the box can change the host's existing guarded files, because the backend has no mounts.
    pub box_writes_host: bool,
    /// A cache of git's indexes, which is emptied for each sweep.
    pub indexes: Indexes,
    pub is_last_sweep: bool,
    /// Whether a search of the history has run out of time, so that the held changes should be judged again.
    pub history_timed_out: bool,
    /// When this sweep's time for searching the history runs out.
    pub search_until: Instant,
    /// The guarded files that have passed because another repository tracks them. They are named at the end of the run.
    pub foreign_files: BTreeSet<PathBuf>,
    /// The URL keys of new remotes that have passed, each with its config file. They too are named at the end.
    pub new_urls: BTreeSet<(PathBuf, String)>,
    /// The links that have passed, each with its target. The next scan starts to guard those targets.
    pub new_links: Vec<(PathBuf, PathBuf)>,
}

/// Returns whether the file at `relative`, within `guarded`, could make the host run something.
pub fn is_guarded(guards: &Guards, guarded: &GuardedPath, relative: &Path) -> bool {
    let path = tree::join(&guarded.path, relative);
    match guarded.what {
        Guarded::Settings => guards.guards_in(&guarded.path, &path),
        Guarded::Hooks => !is_inactive_hook(&path) || guards.paths.contains_key(&path),
        _ => true,
    }
}

impl Judge {
    /// Empties the cache and resets the time limit. Call it before each sweep, and before each of the box's calls.
    pub fn begin_round(&mut self) {
        self.indexes = Indexes::default();
        self.search_until = Instant::now() + if self.is_last_sweep { LAST_SEARCH } else { SHORT_SEARCH };
    }

    /// Judges one change to a file within `guarded`. `notes` says what the user has trusted there.
    pub fn verdict(&mut self, guarded: &GuardedPath, change: &Change, side: Side, notes: &Notes) -> Verdict {
        let path = tree::join(&guarded.path, &change.relative);
        let verdict = self.decide(guarded, &path, change, side, notes);
        debug!(?path, kind = ?guarded.what, ?side, is_removal = change.new.is_none(), verdict = verdict.name(), "judged a change");
        verdict
    }

    fn decide(&mut self, guarded: &GuardedPath, path: &Path, change: &Change, side: Side, notes: &Notes) -> Verdict {
        if !is_guarded(&self.guards, guarded, &change.relative) {
            return if change.new == Some(Node::Other) { Verdict::Hold } else { Verdict::Pass };
        }
        // A new folder in the copy stays there until a file in it passes.
        if change.is_only_a_folder() {
            return if side == Side::Host || change.new.is_none() { Verdict::Pass } else { Verdict::Hold };
        }
        let Some(new) = change.new.as_ref().filter(|new| **new != Node::Folder) else {
            return self.removal(guarded, path, change, side, notes);
        };
        // Hold a file with a second hard link, through which a box could later change it where nothing is watched.
        if side == Side::Host && disk::stat(path).is_ok_and(|stat| stat.st_nlink > 1) {
            debug!(?path, "the file has another hard link");
            return Verdict::Hold;
        }
        if self.is_newly_trusted(notes, &digest(change)) || self.is_trusted_policy(path, new) {
            debug!(?path, "the user has trusted this version during the run");
            return Verdict::Pass;
        }
        // A file that has just become empty is probably about to be written, so wait for its content.
        if side == Side::Host && new.is_empty_file() && !self.host_versions.contains(&(path.to_owned(), new.version()))
        {
            let is_known = self.is_last_sweep && matches!(self.content(guarded, path, change, notes), Verdict::Pass);
            return if is_known || guarded.what == Guarded::GitConfig && change.old.is_none() {
                Verdict::Pass
            } else {
                Verdict::Wait
            };
        }
        match guarded.what {
            Guarded::GitConfig => self.config(path, change, side, notes),
            Guarded::BackPointer => Verdict::Pass,
            Guarded::Pointer | Guarded::CommonDir => self.pointer(path, change),
            Guarded::File | Guarded::Settings | Guarded::Hooks => self.content(guarded, path, change, notes),
        }
    }

    /// Returns whether the link or pointer that is now at `guarded` is known or has been trusted.
    pub fn is_known_link(&mut self, guarded: &GuardedPath) -> bool {
        let new = tree::read_node(&guarded.path).ok().flatten().filter(|node| *node != Node::Folder);
        let change = Change { relative: PathBuf::new(), old: None, new };
        let notes = self.records.slot(&guarded.path, false).load().unwrap_or_default().notes;
        let guarded = GuardedPath {
            what: if guarded.what == Guarded::Settings { Guarded::File } else { guarded.what },
            ..guarded.clone()
        };
        change.new.is_some() && matches!(self.verdict(&guarded, &change, Side::Host, &notes), Verdict::Pass)
    }

    /// Returns whether the user has trusted the change with this digest during this run. An older record does not
    /// count: `trust` applied that change at the time, and the user may have removed it on purpose since.
    pub fn is_newly_trusted(&self, notes: &Notes, digest: &str) -> bool {
        notes.trusted.get(digest).zip(self.guards.searched).is_some_and(|(trusted, start)| *trusted >= start)
    }

    /// Returns whether `file` is a project configuration that the user has trusted during this run, as `allow --save`
    /// does.
    pub fn is_trusted_policy(&self, path: &Path, file: &Node) -> bool {
        let text = file.content().filter(|_| path.ends_with(PROJECT_FILE)).and_then(|bytes| str::from_utf8(bytes).ok());
        text.zip(self.guards.searched).is_some_and(|(text, start)| (self.is_trusted_since)(start, path, text))
    }

    /// Judges the removal of a guarded file. In the project, it is known if `HEAD` is one of the user's commits and
    /// lacks the file. In another repository, it is known if the index no longer lists the file.
    fn removal(&mut self, guarded: &GuardedPath, path: &Path, change: &Change, side: Side, notes: &Notes) -> Verdict {
        let is_users_removal = side == Side::Host && !self.box_writes_host;
        if is_users_removal || self.is_newly_trusted(notes, &digest(change)) {
            return Verdict::Pass;
        }
        let worktree = Repository::around(path).filter(|_| self.can_be_known(guarded, path));
        let is_known = worktree.as_ref().is_some_and(|worktree| {
            let relative = path.strip_prefix(&worktree.root).unwrap_or(path);
            match self.is_foreign(guarded, worktree) {
                true => !worktree.is_busy() && self.indexes.blob_id(path).is_none(),
                false => {
                    self.is_own(worktree) && self.history.as_mut().is_some_and(|it| it.head_lacks(worktree, relative))
                }
            }
        });
        match worktree {
            _ if is_known => Verdict::Pass,
            Some(worktree) if worktree.is_busy() => Verdict::WaitForGit,
            _ => Verdict::Wait,
        }
    }

    /// Judges the new content of a guarded file or link, other than a git config or a pointer.
    fn content(&mut self, guarded: &GuardedPath, path: &Path, change: &Change, notes: &Notes) -> Verdict {
        let Some(new) = &change.new else { return Verdict::Hold };
        let (content, is_link) = match new {
            Node::File { content, .. } => (content.as_slice(), false),
            Node::Link(target) => (target.as_os_str().as_bytes(), true),
            Node::Folder | Node::Other => return Verdict::Hold,
        };
        let worktree = Repository::around(path);
        if let Some(worktree) = worktree.as_ref().filter(|worktree| self.is_foreign(guarded, worktree)) {
            if self.indexes.holds(path, content) {
                debug!(?path, "another repository tracks this version");
                self.foreign_files.insert(path.to_owned());
                return Verdict::Pass;
            }
            // Git may have finished since the cached index was read, so look at a fresh one before holding.
            let is_finished = !worktree.is_busy() && Indexes::default().holds(path, content);
            return if is_finished || worktree.is_busy() { Verdict::WaitForGit } else { Verdict::Hold };
        }
        if matches!(new, Node::Link(target) if has_dotdot_after_name(target)) {
            return Verdict::Hold;
        }
        let own = worktree.filter(|worktree| self.is_own(worktree));
        let relative = own.as_ref().and_then(|worktree| path.strip_prefix(&worktree.root).ok());
        let is_known = self.can_be_known(guarded, path)
            && (self.host_versions.contains(&(path.to_owned(), new.version()))
                // The user has trusted this version before, and git has now checked it out again.
                || notes.trusted.contains_key(&digest(change)) && self.indexes.holds(path, content));
        let blob = Blob { content, is_link, is_executable: new.is_executable() };
        let passes = is_known
            || relative.is_some_and(|relative| {
                self.matches_project_file(path, relative, new)
                    || self.can_be_known(guarded, path) && self.is_committed(relative, blob)
            });
        debug!(?path, can_be_known = self.can_be_known(guarded, path), is_known = passes, "looked for known content");
        if let (true, Node::Link(target)) = (passes, new) {
            self.new_links.push((path.to_owned(), target.clone()));
        }
        if passes { Verdict::Pass } else { Verdict::Hold }
    }

    /// Returns whether one of the user's commits has `blob` at this path. If time runs out, the answer is no for now.
    fn is_committed(&mut self, relative: &Path, blob: Blob<'_>) -> bool {
        let budget = self.search_until.checked_duration_since(Instant::now());
        let answer = self.history.as_mut().map_or(Some(false), |history| history.knows(relative, blob, budget?));
        debug!(?relative, found = ?answer, "searched the user's commits");
        self.history_timed_out |= answer.is_none();
        answer.unwrap_or(false)
    }

    /// Returns whether `new`, in another worktree of the project, matches the project's own file at the same relative
    /// path. That file counts only if no box can have written it.
    fn matches_project_file(&self, path: &Path, relative: &Path, new: &Node) -> bool {
        let Some(original) = self.repository.as_ref().map(|it| it.root.join(relative)).filter(|it| it != path) else {
            return false;
        };
        let is_fixed = self.files.tier(&original) == Tier::ReadOnly
            || original.ancestors().any(|above| self.host_only.contains(above));
        let read = |own: &Path| tree::read_node(own).ok().flatten();
        self.host_versions.contains(&(original.clone(), new.version()))
            || is_fixed && self.records.try_with_host_file(&original, read).as_ref() == Some(new)
    }

    /// Returns whether an earlier version may come back at `path` without review. That is never so for git's own files
    /// or ralph-box's configuration, because even an old version of those can run or grant too much.
    fn can_be_known(&self, guarded: &GuardedPath, path: &Path) -> bool {
        matches!(guarded.what, Guarded::File | Guarded::Settings)
            && !path.ends_with(PROJECT_FILE)
            && !self.never_known.contains(&guarded.path)
    }

    /// Returns whether `worktree` belongs to the project's repository.
    fn is_own(&self, worktree: &Repository) -> bool {
        self.repository.as_ref().is_some_and(|own| own.common_dir == worktree.common_dir)
    }

    /// Returns whether `worktree` is a checkout of another repository, whose tracked files may stay even if they are
    /// guarded.
    ///
    /// A box can make such a checkout, and must not use that to slip files into a folder that the host already uses. So
    /// the folder must be new or have been a checkout at launch, and must not lie under a guarded name.
    fn is_foreign(&self, guarded: &GuardedPath, worktree: &Repository) -> bool {
        let (guards, root) = (&self.guards, &worktree.root);
        let starts_a_name = |folder: &Path| {
            let mut firsts = guards.names.iter().chain(&guards.folders).filter_map(|name| name.iter().next());
            folder.file_name().is_some_and(|name| firsts.any(|first| policy::fold(first) == policy::fold(name)))
        };
        matches!(guarded.what, Guarded::File | Guarded::Settings)
            && !self.is_own(worktree)
            && !guards.roots.contains(root)
            && guarded.path.parent().is_some_and(|folder| folder.starts_with(root))
            && (guards.existing_worktrees.contains(root) || !guards.existing_folders.contains(root))
            && !root.ancestors().take_while(|above| !guards.roots.contains(*above)).any(starts_a_name)
            && !guarded.path.ancestors().any(|above| guards.paths.contains_key(above))
    }

    /// Judges a change to a pointer. It passes if the pointer still leads to the same place, because git rewrites a
    /// submodule's `.git` file at each update.
    fn pointer(&self, path: &Path, change: &Change) -> Verdict {
        let leads_to = |node: &Option<Node>| {
            let line = node.as_ref()?.content().filter(|bytes| !bytes.contains(&0))?;
            let line = line.strip_suffix(b"\n").unwrap_or(line);
            let target = if path.ends_with(".git") { line.strip_prefix(b"gitdir: ")? } else { line };
            destination(&self.files, path.parent()?, std::ffi::OsStr::from_bytes(target).as_ref())
        };
        let is_same = leads_to(&change.new).is_some_and(|new| Some(new) == leads_to(&change.old));
        if is_same { Verdict::Pass } else { Verdict::Hold }
    }

    /// Judges a git config key by key.
    fn config(&mut self, path: &Path, change: &Change, side: Side, notes: &Notes) -> Verdict {
        let old = change.old.as_ref().and_then(Node::content).unwrap_or_default();
        let (Some(before), Some(new)) = (Config::keys(old), &change.new) else { return Verdict::Hold };
        let whole = config_changes(change);
        let is_readable = whole.is_some();
        let Some(changed) = whole.or_else(|| keys_in_readable_prefix(&before, new)) else { return Verdict::Hold };
        let (rules, git_dir) = (&self.guards.keys, path.parent().unwrap_or(path));
        let is_new = self.is_new_repository(path);
        // A new remote's URL passes in the host's file. We can't tell who added it, and the user must be able to add a
        // remote while a box runs. It is named at the end of the run.
        let is_new_url = |key: &str, values: &[OsString]| side == Side::Host && rules.is_new_url(key, values, &before);
        let mut host = before.clone();
        for (key, values) in changed.iter().filter(|(key, values)| is_new_url(key, values)) {
            host.insert(key.clone(), values.clone());
            self.new_urls.extend((!is_new).then(|| (path.to_owned(), key.clone())));
        }
        let passes = |(key, values): &(&String, &Vec<OsString>)| {
            rules.is_harmless(key, values, &host)
                || is_new_url(key, values)
                || is_new && (values.is_empty() || rules.is_inert(key, values))
                || side == Side::Host && !self.box_writes_host && values.is_empty()
                || git_dir.iter().any(|part| part == "modules") && names_own_worktree(&self.files, git_dir, key, values)
                || is_new && names_own_worktree(&self.files, git_dir, key, values)
                || self.is_newly_trusted(notes, &digest_of(&(key, values)))
        };
        let mut passing: Keys =
            changed.iter().filter(passes).map(|(key, values)| (key.clone(), values.clone())).collect();
        // If the removal of a remote's URL is held, hold that remote's other keys too, or the host would be left with
        // half a remote.
        let held_removals = changed.iter().filter(|(key, values)| values.is_empty() && !passing.contains_key(*key));
        let held_removals: BTreeSet<&String> = held_removals.map(|(key, _)| key).collect();
        passing.retain(|key, _| KeyRules::remote_url_of(key, &before).is_none_or(|url| !held_removals.contains(&url)));
        // The keys are not logged, since one may contain a URL with a token.
        debug!(?path, changed = changed.len(), passing = passing.len(), is_readable, "judged a git config key by key");
        match passing.len() {
            count if count == changed.len() && is_readable => Verdict::Pass,
            0 if change.old.is_some() => Verdict::Hold,
            _ => {
                Config::with_keys(old, &passing).map_or(Verdict::Hold, |text| Verdict::PassOnly(new.with_content(text)))
            }
        }
    }

    /// Returns whether `config` belongs to a repository that was not there at launch.
    fn is_new_repository(&self, config: &Path) -> bool {
        let (git_dir, guards) = (config.parent().unwrap_or(config), &self.guards);
        let is_linked_worktree = git_dir.parent().is_some_and(|above| above.ends_with("worktrees"));
        !is_linked_worktree
            && !guards.git_dirs.contains(git_dir)
            && !guards.paths.contains_key(config)
            && (self.removed_git_dirs.contains(git_dir) || !guards.existing.contains(&git_dir.join("config")))
    }
}

/// Returns the changed keys in the first 64 KiB of a config that can't be parsed as a whole. A box can make a config
/// unreadable by appending to it, and that must not cost the user a key that they have just set.
fn keys_in_readable_prefix(before: &Keys, config: &Node) -> Option<Keys> {
    let start = config.content()?.chunks(64 << 10).next()?;
    let mut keys = Config::keys(&start[..start.iter().rposition(|&byte| byte == b'\n')?])?;
    keys.retain(|key, values| before.get(key) != Some(values));
    Some(keys)
}
