//! Stores a snapshot as a commit in the store, and loads it again. docs/checkpoints.md describes the format.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::modes::Modes;
use super::names::{GitName, join, split, text_of};
use super::nofollow;
use super::snapshot::{PathSet, RepoState, Snapshot, SnapshotName, parse_refs};
use super::store_git::Git;

/// The blobs that every snapshot has.
const REQUIRED: [&str; 8] = ["ignore", "left-out", "modes", "branch", "refs", "staged", "undone", "unsaved"];
/// The other entries, apart from the tree `files`.
const OPTIONAL: [&str; 4] = ["git", "nested", "unrestorable", "ignored"];

/// The entries of a snapshot's commit, apart from the project's files.
#[derive(Default)]
struct Entries {
    /// The id of each saved file of a git directory.
    git_files: BTreeMap<String, String>,
    /// The content of every other blob.
    parts: BTreeMap<String, Vec<u8>>,
}

impl Entries {
    fn take(&mut self, name: &str) -> Vec<u8> {
        self.parts.remove(name).unwrap_or_default()
    }

    fn take_paths(&mut self, name: &str) -> BTreeSet<GitName> {
        split(&self.take(name), 0).map(<[u8]>::to_vec).collect()
    }

    /// `folder` is empty or ends in a slash.
    fn take_repo(&mut self, folder: &str) -> RepoState {
        let [git_dir, branch, refs, unsaved, staged, undone_branch] =
            ["git-dir", "branch", "refs", "unsaved", "staged", "undone"]
                .map(|name| self.take(&format!("{folder}{name}")));
        let prefix = format!("{folder}git/");
        let own =
            self.git_files.iter().filter_map(|(name, blob)| Some((name.strip_prefix(&prefix)?.into(), blob.clone())));
        RepoState {
            git_dir,
            branch,
            refs: parse_refs(&refs),
            unsaved: parse_refs(&unsaved),
            staged: text_of(&staged),
            git_files: own.collect(),
            undone_branch,
        }
    }

    fn add(&mut self, name: &str, content: Vec<u8>) {
        self.parts.insert(name.into(), content);
    }

    fn add_repo(&mut self, folder: &str, repo: &RepoState) {
        let lines = |refs: &BTreeMap<GitName, String>| {
            join(refs.iter().map(|(name, object)| [object.as_bytes(), b" ", name].concat()), b'\n')
        };
        for (name, content) in [
            ("branch", repo.branch.clone()),
            ("refs", lines(&repo.refs)),
            ("unsaved", lines(&repo.unsaved)),
            ("staged", repo.staged.clone().into()),
            ("undone", repo.undone_branch.clone()),
        ] {
            self.add(&format!("{folder}{name}"), content);
        }
        self.git_files.extend(repo.git_files.iter().map(|(name, blob)| (format!("{folder}git/{name}"), blob.clone())));
    }
}

impl Snapshot {
    pub fn load(git: &Git, name: SnapshotName) -> io::Result<Self> {
        let damaged = || {
            io::Error::other(match name {
                SnapshotName::Checkpoint(id) => format!("checkpoint {id} is damaged"),
                _ => format!("{name} in {} is damaged", git.args.store.display()),
            })
        };
        let mut list = git.store("ls-tree -r -z").arg(name.to_string());
        list.inner.args(REQUIRED).args(OPTIONAL);
        let lines = list.names().map_err(|_| damaged())?;
        let blobs = lines.iter().filter_map(|line| {
            let (metadata, path) = str::from_utf8(line).ok()?.split_once('\t')?;
            Some((path.to_owned(), metadata.rsplit(' ').next()?.to_owned()))
        });
        let (git_files, parts): (BTreeMap<_, _>, BTreeMap<_, _>) =
            blobs.partition(|(path, _)| path.starts_with("git/") || path.contains("/git/"));
        let (mut entries, mut files) = (Entries { git_files, ..Entries::default() }, None);
        let (paths, wanted): (Vec<String>, Vec<String>) = parts.into_iter().unzip();
        git.read_each(wanted.into_iter().chain([format!("{name}:files")]), |position, found| {
            match (paths.get(position), found) {
                (Some(path), Some((_, content))) => {
                    _ = content.read_to_end(entries.parts.entry(path.clone()).or_default())?
                }
                (Some(_), None) => return Err(damaged()),
                // A project with no files has no `files` entry, because git does not store empty folders.
                (None, found) => files = found.map(|(tree, _)| tree.to_owned()),
            }
            Ok(())
        })?;
        if !REQUIRED.iter().all(|part| entries.parts.contains_key(*part)) {
            return Err(damaged());
        }
        let mut nested = BTreeMap::new();
        while let Some(path) = entries.parts.remove(&format!("nested/{}/path", nested.len())) {
            let repo = entries.take_repo(&format!("nested/{}/", nested.len()));
            nested.insert(path, repo);
        }
        Ok(Self {
            files: files.map_or_else(|| git.empty_tree(), Ok)?,
            ignore: entries.take("ignore"),
            left_out: PathSet(entries.take_paths("left-out")),
            modes: Modes::parse(&entries.take("modes")),
            repo: entries.take_repo(""),
            nested,
            unrestorable: entries.take_paths("unrestorable"),
            ignored: entries.take_paths("ignored"),
        })
    }

    /// Writes the snapshot's commit, and flushes its ref to disk.
    pub fn commit(&self, git: &Git, name: SnapshotName) -> io::Result<()> {
        let mut entries = Entries::default();
        entries.add("ignore", self.ignore.clone());
        entries.add("left-out", join(&self.left_out.0, 0));
        entries.add("modes", self.modes.bytes());
        entries.add("unrestorable", join(&self.unrestorable, 0));
        entries.add("ignored", join(&self.ignored, 0));
        entries.add_repo("", &self.repo);
        for (number, (path, repo)) in self.nested.iter().enumerate() {
            entries.add(&format!("nested/{number}/path"), path.clone());
            entries.add(&format!("nested/{number}/git-dir"), repo.git_dir.clone());
            entries.add_repo(&format!("nested/{number}/"), repo);
        }

        let mut script =
            format!("commit {name}\ncommitter ralph-box <> now\ndata 0\nM 040000 {} files\n", self.files).into_bytes();
        for (path, blob) in &entries.git_files {
            script.extend(format!("M 100644 {blob} {path}\n").bytes());
        }
        for (path, content) in &entries.parts {
            script.extend(format!("M 100644 inline {path}\ndata {}\n", content.len()).bytes());
            script.extend(content.iter().chain(b"\n"));
        }
        // A helper that was killed while it wrote this ref may have left it locked.
        nofollow::try_remove(&git.args.store.join(format!("{name}.lock")));
        git.store("fast-import --quiet --force --date-format=now").input(&script)?.bytes()?;
        std::fs::File::open(git.args.store.join(name.to_string()))?.sync_all()
    }
}
