//! Reads the project's repository, and copies its refs, index and objects into the store.
//!
//! A box may have written the repository's config, so git is given ours in its place. Git therefore runs no hook,
//! filter or file monitor, and knows no remote.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use text::report;

use super::names::{GitName, join, name_of, split, text_of};
use super::snapshot::{ALL_REFS, NO_OBJECT, OLDER_STASH, RepoState, STASH, parse_refs};
use super::store_git::{self, Git, GitCommand};
use super::transfer::{Check, HistoryBounds, LOOK_UP, PACK, WALK, missing_objects, transfer};
use super::{nested, nofollow};
use crate::git::Repository;

/// The saved files that are in the common git directory, which all worktrees share.
pub const COMMON_FILES: [&str; 3] = ["shallow", "info/exclude", CONFIG];
/// Git's config is guarded, so it is restored only if it is missing.
pub const CONFIG: &str = "config";
/// The name under which a checkpoint of a linked worktree saves the main worktree's HEAD. Git needs that file to open
/// the repository, so it is restored if it is missing or damaged, and otherwise left alone.
pub const MAIN_HEAD: &str = "main-HEAD";
/// The saved files that each worktree has for itself: the index, and the state of a merge or rebase in progress.
const WORKTREE_FILES: [&str; 9] = [
    "index",
    "MERGE_HEAD",
    "MERGE_MSG",
    "MERGE_MODE",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "REBASE_HEAD",
    "AUTO_MERGE",
    "MERGE_AUTOSTASH",
];
/// The folders in which git keeps the state of a rebase, cherry-pick or revert in progress.
pub const WORKTREE_FOLDERS: [&str; 3] = ["rebase-merge", "rebase-apply", "sequencer"];
const REF_FORMAT: &str = "--format=%(objectname) %(refname) %(symref)";

/// One of the project's git repositories, as opposed to the store.
pub struct ProjectRepo<'a> {
    pub git: &'a Git,
    pub repository: Repository,
    /// The name of the scratch folder that git takes for the repository's common directory.
    substitute: String,
}

/// How much of a repository a snapshot holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// The refs with their history, and the staged files.
    History,
    /// Only where each ref points. That is enough to tell what has changed in a copy, and much quicker.
    Refs,
}

impl<'a> ProjectRepo<'a> {
    /// Opens the project's own repository. Returns `None` if there is none that git can open.
    pub fn open(git: &'a Git) -> io::Result<Option<Self>> {
        git.args.repository.clone().map_or(Ok(None), |repository| Self::open_at(git, repository))
    }

    /// Opens the repository that a snapshot has at `path`.
    pub fn open_saved(git: &'a Git, path: &[u8], repo: &RepoState) -> io::Result<Self> {
        let opened = nested::location(git, path, repo).map_or(Ok(None), |repository| Self::open_at(git, repository))?;
        opened.ok_or_else(|| io::Error::other("git cannot open it"))
    }

    pub fn open_at(git: &'a Git, repository: Repository) -> io::Result<Option<Self>> {
        let common = &repository.common_dir;
        if !has_head(&repository.git_dir) || !["objects", "refs"].iter().all(|name| common.join(name).is_dir()) {
            return Ok(None);
        }
        if store_git::object_format(common) != git.format {
            if repository.root == git.args.root {
                report::print(
                    "the repository and its checkpoints use different hash algorithms, so only files are saved; to remove all checkpoints: ralph-box clean --all",
                );
            }
            return Ok(None);
        }
        // Git reads the config from the common directory. So it gets a substitute directory, which has our config and
        // links to everything else.
        let substitute = format!("common-{}", hex::encode(&Sha256::digest(name_of(common))[..12]));
        let folder = git.scratch(&substitute);
        if !folder.exists() {
            fs::create_dir(&folder)?;
            let reftable = if uses_reftable(&repository) { "\trefStorage = reftable\n" } else { "" };
            fs::write(folder.join("config"), store_git::format_config(&git.format) + reftable)?;
            for name in ["objects", "refs", "packed-refs", "reftable", "logs", "worktrees"] {
                std::os::unix::fs::symlink(common.join(name), folder.join(name))?;
            }
        }
        Ok(Some(Self { git, repository, substitute }))
    }

    /// Builds a git command that works on this repository.
    pub fn command(&self, words: &str) -> GitCommand {
        let mut command = self.git.worktree(words).env("GIT_DIR", &self.repository.git_dir);
        // A nested repository's worktree may be gone. The commands that then run don't look at any.
        if self.repository.root.is_dir() {
            command.inner.env("GIT_WORK_TREE", &self.repository.root).current_dir(&self.repository.root);
        }
        command.env("GIT_COMMON_DIR", self.git.scratch(&self.substitute))
    }

    /// The ref that is checked out. It is empty if HEAD is detached.
    pub fn branch(&self) -> GitName {
        self.command("symbolic-ref -q HEAD").bytes().unwrap_or_default().trim_ascii_end().to_vec()
    }

    /// Maps each ref to its object. It includes `HEAD` and the older stashes, but no other symbolic ref.
    pub fn refs(&self) -> io::Result<BTreeMap<GitName, String>> {
        let mut refs = parse_refs(&self.command("for-each-ref").arg(REF_FORMAT).bytes()?);
        if refs.contains_key(STASH) {
            let stashes = self.command("rev-list --walk-reflogs refs/stash --").line().unwrap_or_default();
            let older = stashes.lines().enumerate().skip(1);
            refs.extend(older.map(|(number, commit)| (format!("{OLDER_STASH}{number:06}").into(), commit.into())));
        }
        refs.extend(
            self.command("rev-parse -q --verify HEAD^{commit}").line().ok().map(|head| (b"HEAD".to_vec(), head)),
        );
        Ok(refs)
    }

    /// Lists the refs that are not among the `valid` ones, because their file is corrupt or their object is missing.
    fn broken_refs(&self, valid: &BTreeMap<GitName, String>) -> io::Result<BTreeMap<GitName, String>> {
        let mut lines = Vec::new();
        let list = self.command("for-each-ref").arg(REF_FORMAT).env("GIT_REF_PARANOIA", "1");
        let (_, stderr) = list.run(|output| output.read_to_end(&mut lines))?;
        let mut refs = parse_refs(&lines);
        if !valid.contains_key(b"HEAD".as_slice()) {
            refs.extend(self.command("rev-parse -q --verify HEAD").line().ok().map(|head| (b"HEAD".to_vec(), head)));
        }
        refs.retain(|name, _| !valid.contains_key(name));
        // With alternates, the object may still exist in a repository that this box can't see, so its id is kept.
        if nofollow::kind(&self.repository.common_dir.join("objects/info/alternates")).is_none() {
            refs.values_mut().for_each(|object| *object = NO_OBJECT.into());
        }
        let corrupt = split(&stderr, b'\n').filter_map(|line| line.strip_prefix(b"warning: ignoring broken ref "));
        refs.extend(corrupt.map(|name| (name.to_vec(), NO_OBJECT.into())));
        Ok(refs)
    }

    /// Copies the repository into the store. `last` is its state at the previous checkpoint.
    ///
    /// Damaged parts are reported and left out, so that a box can't prevent a checkpoint by damaging one of them.
    pub fn save(&self, last: &RepoState, depth: Depth) -> io::Result<RepoState> {
        let branch = self.branch();
        let (refs, unsaved) =
            self.refs().and_then(|refs| self.broken_refs(&refs).map(|broken| (refs, broken))).unwrap_or_else(|cause| {
                warn("the refs", &cause);
                (BTreeMap::new(), [(ALL_REFS.to_vec(), NO_OBJECT.into())].into())
            });
        if let Some((name, _)) =
            unsaved.iter().rfind(|(name, object)| name.starts_with(b"refs/heads/") && *object != NO_OBJECT)
        {
            warn(&text_of(name), &io::Error::other("its objects are in another repository; grant that one with --ro"));
        }
        let mut repo = RepoState { branch, refs, unsaved, git_files: self.save_git_files()?, ..RepoState::default() };
        if depth == Depth::History {
            self.save_commits(&mut repo, last)?;
        }
        repo.staged = match repo.git_files.get("index") {
            None => String::new(),
            index if index == last.git_files.get("index") && !last.staged.is_empty() => last.staged.clone(),
            Some(_) => self.save_staged(depth).inspect_err(|cause| warn("what is staged", cause)).unwrap_or_default(),
        };
        Ok(repo)
    }

    /// Lists the tracked files. A damaged index gives an empty list.
    pub fn tracked_files(&self) -> Vec<GitName> {
        self.command("ls-files -z").names().unwrap_or_default()
    }

    /// A digest of the index's entries, which does not change when git only refreshes them.
    pub fn staged_digest(&self) -> io::Result<String> {
        self.save_staged(Depth::Refs)
    }

    /// Whether this is a partial clone, in which some objects have never been fetched.
    pub fn is_partial(&self) -> bool {
        let packs = nofollow::list_folder(&self.repository.common_dir.join("objects/pack"));
        packs.iter().any(|name| name.as_encoded_bytes().ends_with(b".promisor"))
    }

    /// Lists the tracked files that `rules` ignore, each ending in a zero byte. A damaged index gives an empty list.
    pub fn tracked_ignored_files(&self, rules: &Path) -> Vec<u8> {
        self.command("ls-files -z --cached --ignored --exclude-from").arg(rules).bytes().unwrap_or_default()
    }

    /// Returns the index's entries as git lists them, and the ids of their blobs, one per line. Submodules (mode
    /// 160000) have no blob.
    pub fn staged(&self) -> io::Result<(Vec<u8>, Vec<u8>)> {
        let entries = self.command("ls-files -z --stage -v").bytes()?;
        let blobs = split(&entries, 0).filter_map(|entry| {
            let mut words = entry.splitn(4, |byte| *byte == b' ').skip(1);
            words.next().filter(|mode| *mode != b"160000").and(words.next())
        });
        let blobs = join(blobs, b'\n');
        Ok((entries, blobs))
    }

    /// The path of one of the files in [`RepoState::git_files`].
    pub fn git_file_path(&self, name: &str) -> PathBuf {
        match name {
            MAIN_HEAD => self.repository.common_dir.join("HEAD"),
            _ if COMMON_FILES.contains(&name) => self.repository.common_dir.join(name),
            _ => self.repository.git_dir.join(name),
        }
    }

    /// Stores the index and the other saved files of the git directory as blobs. Returns the blob for each name.
    fn save_git_files(&self) -> io::Result<BTreeMap<String, String>> {
        let list_folder = |folder: &str| {
            let entries = nofollow::list_folder(&self.repository.git_dir.join(folder));
            // A box chooses these names, and they go unquoted into a `git fast-import` script.
            let is_safe =
                |name: &String| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
            let names = entries.into_iter().filter_map(|name| name.into_string().ok()).filter(is_safe);
            names.filter(|name| !name.starts_with('.')).collect::<Vec<_>>()
        };
        let mut names: Vec<String> = COMMON_FILES.into_iter().chain(WORKTREE_FILES).map(String::from).collect();
        names.extend((self.repository.git_dir != self.repository.common_dir).then(|| MAIN_HEAD.into()));
        names.extend(list_folder("").into_iter().filter(|name| name.starts_with("sharedindex.")));
        names.extend(
            WORKTREE_FOLDERS.iter().flat_map(|it| list_folder(it).into_iter().map(move |name| format!("{it}/{name}"))),
        );
        names.retain(|name| nofollow::open(&self.git_file_path(name)).is_ok());
        let mut hash = self.git.store("hash-object -w --no-filters --");
        hash.inner.args(names.iter().map(|name| self.git_file_path(name)));
        Ok(names.into_iter().zip(split(&hash.bytes()?, b'\n').map(text_of)).collect())
    }

    /// Copies the history of each ref. A ref whose history can't be copied is moved to `unsaved`.
    fn save_commits(&self, repo: &mut RepoState, last: &RepoState) -> io::Result<()> {
        // If a shallow clone was deepened, even the refs that are already saved may have more history now.
        let is_same_depth = repo.git_files.get("shallow") == last.git_files.get("shallow");
        let known: BTreeSet<&String> = last.refs.values().filter(|_| is_same_depth).collect();
        let wanted: BTreeSet<String> = repo.refs.values().filter(|it| !known.contains(it)).cloned().collect();
        if wanted.is_empty() {
            return Ok(());
        }
        let bounds = HistoryBounds { known, shallow: repo.shallow(self.git)?, is_partial: self.is_partial() };
        let copy = |tips: &[&String]| self.copy_history(tips, &bounds, Check::Hashes);
        if let Err(cause) = copy(&wanted.iter().collect::<Vec<_>>()) {
            // Try the refs one at a time, to find the damaged ones and save the others.
            let broken: BTreeSet<&String> = wanted.iter().filter(|tip| copy(&[tip]).is_err()).collect();
            let names: Vec<_> = repo.refs.extract_if(.., |_, tip| broken.contains(tip)).collect();
            let named = names.iter().min_by_key(|(name, _)| (*name != repo.branch, !name.starts_with(b"refs/")));
            named.iter().for_each(|(name, _)| warn(&text_of(name), &cause));
            repo.unsaved.extend(names);
        }
        Ok(())
    }

    /// Copies the commits from `tips` down to `bounds` into the store, with their trees and blobs.
    pub fn copy_history(&self, tips: &[&String], bounds: &HistoryBounds<'_>, check: Check) -> io::Result<()> {
        let walk = format!("{WALK} --missing={}", if bounds.is_partial { "allow-any" } else { "error" });
        let lines = tips.iter().map(|tip| (*tip).clone()).chain(bounds.known.iter().map(|tip| format!("^{tip}")));
        let objects = self
            .with_project_objects(self.git.store(&walk))
            .env("GIT_SHALLOW_FILE", self.git.scratch_file(&format!("{}-shallow", self.substitute), &bounds.shallow)?)
            .input(&join(lines, b'\n'))?
            .bytes()?;
        match check {
            Check::Hashes => self.copy(&objects)?,
            // An object that the store has already may have come there unchecked, as a part of a snapshot's files.
            Check::Fsck => {
                let (all, pack) = (split(&objects, b'\n').map(<[u8]>::to_vec).collect(), self.git.store(PACK));
                let receiver = |_: &str| self.git.store("index-pack --stdin --fsck-objects");
                transfer(&self.git.args.store, &all, self.with_project_objects(pack), receiver)?;
            }
        }
        // The store hashes each object that it receives, so a forged object is still missing under its claimed id.
        match missing_objects(self.git.store(LOOK_UP), &objects)?.is_empty() {
            true => Ok(()),
            false => Err(io::Error::other("an object does not match its name")),
        }
    }

    /// Copies the staged blobs, and returns a digest of the index's entries.
    fn save_staged(&self, depth: Depth) -> io::Result<String> {
        let (entries, blobs) = self.staged()?;
        if depth == Depth::History {
            self.copy(&blobs)?;
        }
        Ok(hex::encode(Sha256::digest(entries)))
    }

    /// Copies objects from the repository to the store, unless they are there already. `objects` has one id per line.
    fn copy(&self, objects: &[u8]) -> io::Result<()> {
        let mut wanted = missing_objects(self.git.store(LOOK_UP), objects)?;
        if !wanted.is_empty() {
            // In a partial clone, some of the objects have never been fetched.
            let absent = missing_objects(self.command(LOOK_UP), &join(&wanted, b'\n'))?;
            wanted.retain(|object| !absent.contains(object));
        }
        transfer(&self.git.args.store, &wanted, self.command(PACK), |words| self.git.store(words))
    }

    /// Lets a command on the store read the repository's objects as well.
    fn with_project_objects(&self, command: GitCommand) -> GitCommand {
        // The path is relative and goes through our link, because git would split the real path at any colon in it.
        let mut command = command.env("GIT_ALTERNATE_OBJECT_DIRECTORIES", format!("{}/objects", self.substitute));
        command.inner.current_dir(self.git.scratch(""));
        command
    }
}

/// Whether this saved file is one that git keeps for a merge, a rebase or the like.
pub fn is_of_operation(name: &str) -> bool {
    (name != "index" && WORKTREE_FILES.contains(&name))
        || WORKTREE_FOLDERS.iter().any(|folder| name.starts_with(folder))
}

/// Whether the `HEAD` file starts with a ref or an object id, as git requires of a repository.
pub fn has_head(git_dir: &Path) -> bool {
    let head = nofollow::read(&git_dir.join("HEAD"), 40);
    head.starts_with(b"ref: refs/") || (head.len() == 40 && head.iter().all(u8::is_ascii_hexdigit))
}

pub fn uses_reftable(repository: &Repository) -> bool {
    nofollow::git_config_is(&repository.common_dir, "extensions.refstorage", "reftable")
}

fn warn(what: &str, cause: &io::Error) {
    report::print(format_args!("cannot save {what} ({cause}), so the checkpoint lacks it; see git fsck"));
}
