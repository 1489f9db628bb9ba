//! Gives a copy git directories of its own, with all their objects. The copy borrows nothing from the project, so no
//! `git gc` there can harm it, and the project needs no ref to keep objects alive.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::plan::{Choice, Plan};
use crate::checkpoint::names::{join, path_of};
use crate::checkpoint::nofollow;
use crate::checkpoint::project_repo::{self, ProjectRepo};
use crate::checkpoint::store_git::Git;
use crate::checkpoint::transfer::MIN_PACK_OBJECTS;
use crate::git::Repository;

/// The names in a repository's main git directory that all its worktrees share, from gitrepository-layout(5).
const SHARED: [&str; 14] = [
    "objects",
    "refs",
    "packed-refs",
    "reftable",
    "shallow",
    "config",
    "hooks",
    "info",
    "logs",
    "lfs",
    "remotes",
    "branches",
    "rr-cache",
    "svn",
];
/// The paths beneath those that each worktree has for itself.
const UNSHARED: [&str; 5] = ["logs/HEAD", "info/sparse-checkout", "refs/bisect", "refs/worktree", "refs/rewritten"];
/// The names in a linked worktree's git directory that mean nothing once it is a repository of its own.
const OF_LINKED: [&str; 5] = ["commondir", "gitdir", "locked", "reftable", "modules"];

/// A git directory's `objects` folder, and its place in the copy.
pub struct Objects {
    from: PathBuf,
    pub to: PathBuf,
    /// The files that have been dealt with.
    done: BTreeSet<PathBuf>,
}

/// Decides on a path in a git directory that is copied to `to`. It leaves out the `objects` folder, and adds it to
/// `objects`.
pub fn choose(path: &Path, to: &Path, objects: &mut Vec<Objects>) -> Choice {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    let is_at_top = || path.with_file_name("HEAD").is_file() && path.with_file_name("refs").is_dir();
    match name {
        // The copy has no other worktrees, and none of the host's git commands runs in it.
        b"worktrees" | b"gc.pid" if is_at_top() => Choice::Skip,
        _ if name.ends_with(b".lock") => Choice::Skip,
        b"objects" if is_at_top() => {
            objects.push(Objects {
                from: path.canonicalize().unwrap_or(path.into()),
                to: to.into(),
                done: BTreeSet::new(),
            });
            Choice::Skip
        }
        _ => Choice::Copy,
    }
}

/// Whether `repository`'s files keep working when they are copied as they are.
pub fn is_self_contained(git: &Git, repository: &Repository) -> bool {
    let Repository { root, git_dir, common_dir } = repository;
    let has_relative_pointer = || nofollow::gitfile_target(root).is_some_and(|target| target.is_relative());
    *git_dir == root.join(".git")
        || (git_dir == common_dir
            && *root != git.args.root
            && git_dir.starts_with(&git.args.root)
            && has_relative_pointer())
}

/// Plans a `.git` folder at `to` for a worktree whose git directory is elsewhere, as a linked worktree's is.
pub fn absorb(plan: &mut Plan, repository: &Repository, to: &Path, objects: &mut Vec<Objects>) -> io::Result<()> {
    let Repository { git_dir, common_dir, .. } = repository;
    let is_linked = git_dir != common_dir;
    let mut add = |top: &Path, is_wanted: &dyn Fn(&Path) -> bool| {
        plan.add(top, to, |path, _| {
            let name = path.strip_prefix(top).unwrap_or(path);
            Ok(if path == top || is_wanted(name) { choose(path, &to.join(name), objects) } else { Choice::Skip })
        })
    };
    let is_in = |names: &[&str], path: &Path| names.iter().any(|name| path.starts_with(name));
    // Each submodule that is checked out is absorbed in its turn.
    add(common_dir, &|name| {
        if is_linked { is_in(&SHARED, name) && !is_in(&UNSHARED, name) } else { name != "modules" }
    })?;
    if is_linked { add(git_dir, &|name| !is_in(&OF_LINKED, name)) } else { Ok(()) }
}

/// Makes the `.git` folder that [`absorb`] planned a repository of its own.
pub fn finish_absorbing(git: &Git, repository: &Repository, copied: Repository) -> io::Result<()> {
    for file in ["config", "config.worktree"].map(|name| copied.git_dir.join(name)).iter().filter(|file| file.is_file())
    {
        for key in ["core.worktree", "core.bare"] {
            // This fails if the key is not set.
            let _ = git.store("config --file").arg(file).arg("--unset-all").arg(key).bytes();
        }
    }
    if repository.git_dir == repository.common_dir || !project_repo::uses_reftable(repository) {
        return Ok(());
    }
    // The shared tables have the main worktree's HEAD.
    let Some((source, copied)) = ProjectRepo::open_at(git, repository.clone())?.zip(ProjectRepo::open_at(git, copied)?)
    else {
        return Ok(());
    };
    match source.command("symbolic-ref -q HEAD").bytes() {
        Ok(branch) => copied.command("symbolic-ref HEAD").arg(path_of(branch.trim_ascii_end())),
        Err(_) => copied.command("update-ref --no-deref HEAD").arg(source.command("rev-parse HEAD").line()?),
    }
    .bytes()
    .map(drop)
}

impl Objects {
    /// Adds the files that have not been dealt with yet.
    pub fn add_to(&mut self, plan: &mut Plan) -> io::Result<()> {
        plan.add(&self.from, &self.to, |path, kind| {
            let is_temporary = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"tmp"));
            let is_wanted = !is_temporary && (kind.is_dir() || self.done.insert(path.to_owned()));
            Ok(if is_wanted { Choice::Copy } else { Choice::Skip })
        })
    }

    /// If there are many loose objects, writes them to the copy as one pack, which takes far less room. If that fails,
    /// they are copied like any other file.
    pub fn pack_loose(&mut self, git: &Git) {
        let mut loose = Vec::new();
        for prefix in nofollow::list_folder(&self.from).into_iter().filter(|name| name.len() == 2) {
            let names = fs::read_dir(self.from.join(&prefix)).into_iter().flatten().flatten();
            let ids = names
                .map(|rest| ([prefix.as_encoded_bytes(), rest.file_name().as_encoded_bytes()].concat(), rest.path()));
            loose.extend(ids.filter(|(id, _)| id.len() == git.hash_kind().len_in_hex()));
        }
        let pack = || {
            fs::create_dir_all(self.to.join("pack"))?;
            let mut command = git.store("-c core.fsync=none pack-objects -q --window=0 --compression=1");
            // The source is given as ".", because git would split its real path at any colon in it.
            command.inner.current_dir(&self.from).env("GIT_ALTERNATE_OBJECT_DIRECTORIES", ".");
            let command = command.env("GIT_OBJECT_DIRECTORY", &self.to).arg(self.to.join("pack/pack"));
            command.input(&join(loose.iter().map(|(id, _)| id), b'\n'))?.bytes()
        };
        if loose.len() >= MIN_PACK_OBJECTS && pack().is_ok() {
            self.done.extend(loose.into_iter().map(|(_, path)| path));
        }
    }
}
