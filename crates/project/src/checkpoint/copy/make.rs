//! Fills a new copy's folder from the project and from the project's private home.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use policy::Wildcard;
use rustix::fs::Mode;
use text::report;

use super::files::Relocation;
use super::git_dir::{self, Objects};
use super::plan::{Choice, OverlayChooser, Plan};
use super::{
    CopyOptions, FILES, HOME, MadeCopy, Overlays, SETTINGS, changes, files_folder, folder, open_copy, upper_folder,
};
use crate::checkpoint::names::{GitName, in_folder, join, path_of};
use crate::checkpoint::project_repo::{Depth, ProjectRepo};
use crate::checkpoint::save_files::{LIST_IGNORED, take_snapshot, use_global_ignore_rules};
use crate::checkpoint::snapshot::{PathSet, Snapshot, SnapshotName};
use crate::checkpoint::store_git::{Git, GitCommand};
use crate::checkpoint::store_index::StoreIndex;
use crate::checkpoint::{ignore, in_parallel, nested, nofollow, store_objects};
use crate::git::Repository;

/// How often the objects are listed again, in case the host's git is moving them.
const MAX_PASSES: usize = 10;

pub fn make(git: &Git, options: &CopyOptions) -> io::Result<MadeCopy> {
    let (copy, root) = (folder(git)?, &git.args.root);
    let files = files_folder(copy);
    let upper = |part: &str| options.can_overlay.iter().any(|it| it == part).then(|| upper_folder(copy, part));
    let relocation = Relocation(root, &files);
    use_global_ignore_rules(git)?;
    // The copies get the modes of their originals. Nobody else can reach them, since the copy's folder is private.
    let umask = rustix::process::umask(Mode::empty());

    let mut walk = Walk {
        git,
        options,
        hidden: PathSet::of(&git.args.hidden),
        ignored: PathSet::default(),
        overlays: OverlayChooser::new(root, upper(FILES)),
        repositories: Vec::new(),
        left_out: BTreeSet::new(),
    };
    let (mut plan, mut git_plan, mut objects) = (Plan::default(), Plan::default(), Vec::new());
    plan.add(root, &files, |path, kind| walk.choose(path, kind))?;
    let mut home_overlays = Vec::new();
    if let Some(state) = &git.args.state {
        home_overlays = add_state(&mut plan, state, copy, upper(HOME))?;
    }
    let copied = |repository: &Repository| {
        let root = policy::renamed(&repository.root, root, &files);
        Repository { git_dir: root.join(".git"), common_dir: root.join(".git"), root }
    };
    let (contained, absorbed): (Vec<_>, Vec<_>) =
        std::mem::take(&mut walk.repositories).into_iter().partition(|it| git_dir::is_self_contained(git, it));
    for repository in &contained {
        git_plan.add(
            &repository.root.join(".git"),
            &copied(repository).git_dir,
            |path, kind| match git_dir::choose(path, &policy::renamed(path, root, &files), &mut objects) {
                Choice::Copy => walk.choose_in_git_dir(path, kind),
                choice => Ok(choice),
            },
        )?;
    }
    absorbed.iter().try_for_each(|it| git_dir::absorb(&mut git_plan, it, &copied(it).git_dir, &mut objects))?;

    // The refs and the index are copied before the objects, so that whatever they name exists by then.
    contained.iter().chain(&absorbed).try_for_each(|repository| fs::create_dir_all(copied(repository).root))?;
    git_plan.copy(&relocation)?;
    let borrowed = objects.iter().map(|objects| objects.to.clone()).collect();
    let (objects_copied, files_copied) =
        in_parallel(|| copy_objects(git, &mut git_plan, objects, &relocation), || plan.copy(&relocation));
    objects_copied.and(files_copied)?;
    absorbed.iter().try_for_each(|repository| git_dir::finish_absorbing(git, repository, copied(repository)))?;
    git_plan.finish().and_then(|()| plan.finish())?;
    report_unreadable(root, &[plan.unreadable, git_plan.unreadable].concat());

    rustix::process::umask(umask);
    let mut copy_store = open_copy(git)?;
    for repository in contained.iter().chain(&absorbed) {
        skip_hidden_files(&copy_store, &nested::relative_to_root(git, &repository.root), &walk.hidden)?;
    }
    copy_store.borrowed = Some(borrowed);
    let start = store_objects::write(&copy_store, || save_start(&copy_store))?;
    let overlays = Overlays { files: walk.overlays.chosen, home: home_overlays };
    Ok(MadeCopy { overlays, hidden: walk.left_out, changes: changes::none(&copy_store, &start)? })
}

/// Saves the copy's start. That is read from the copy and not from the project, which the user may be editing.
fn save_start(copy_store: &Git) -> io::Result<Snapshot> {
    let start = take_snapshot(copy_store, Depth::Refs, None, None)?;
    start.commit(copy_store, SnapshotName::CopyStart)?;
    // A box can destroy the borrowed objects, so the store takes its own. They are compressed already, so this is quick.
    if copy_store.borrowed.as_ref().is_some_and(|folders| !folders.is_empty()) {
        let pack =
            copy_store.store("pack-objects -q --revs --window=0 --compression=1 --delta-base-offset objects/pack/pack");
        pack.input(format!("{}\n", SnapshotName::CopyStart).as_bytes())?.bytes()?;
        copy_store.store("prune-packed -q").bytes()?;
    }
    Ok(start)
}

/// Decides on each of the project's files and folders.
struct Walk<'a> {
    git: &'a Git,
    options: &'a CopyOptions,
    hidden: PathSet,
    /// The folders that git ignores whole, in the repositories that have been met so far.
    ignored: PathSet,
    overlays: OverlayChooser<'a>,
    /// The repositories that have been met. Their `.git` is left for later.
    repositories: Vec<Repository>,
    /// The hidden paths that have been met.
    left_out: BTreeSet<PathBuf>,
}

impl Walk<'_> {
    fn choose(&mut self, path: &Path, kind: fs::FileType) -> io::Result<Choice> {
        let name = nested::relative_to_root(self.git, path);
        if self.is_hidden(&name)
            || (path.ends_with(".git") && self.repositories.iter().any(|it| Some(&*it.root) == path.parent()))
        {
            return Ok(Choice::Skip);
        }
        let is_ignored = self.ignored.covers(&name);
        if !kind.is_dir() {
            return Ok(self.copy_or_relocate(&name, kind, is_ignored));
        }
        if name.is_empty() {
            self.enter(&name, self.git.args.repository.clone())?;
        } else if path.join(".git").symlink_metadata().is_ok() {
            if nofollow::is_linked_worktree(path) {
                return Ok(Choice::Skip);
            }
            if let Some(repository) = nested::at(self.git, &name).filter(|_| !is_ignored) {
                self.enter(&name, Some(repository))?;
            }
        }
        // An overlay would show a hidden file, so a folder with one is copied, apart from the large folders in it.
        if is_ignored && !self.hidden.has_beneath(&name) { self.overlays.choose(path) } else { Ok(Choice::Copy) }
    }

    fn choose_in_git_dir(&mut self, path: &Path, kind: fs::FileType) -> io::Result<Choice> {
        let name = nested::relative_to_root(self.git, path);
        match kind.is_dir() {
            _ if self.is_hidden(&name) => Ok(Choice::Skip),
            // Git LFS renames files from its other folders into `objects`, so they must all be in one mount.
            true if path.ends_with("lfs") && path.join("objects").is_dir() && !self.hidden.has_beneath(&name) => {
                self.overlays.choose(path)
            }
            true => Ok(Choice::Copy),
            false => Ok(self.copy_or_relocate(&name, kind, true)),
        }
    }

    fn is_hidden(&mut self, name: &[u8]) -> bool {
        let is_hidden = self.hidden.0.contains(name);
        self.left_out.extend(is_hidden.then(|| path_of(name).to_owned()));
        is_hidden
    }

    /// Only a file that never comes back may differ from the project's.
    fn copy_or_relocate(&self, name: &[u8], kind: fs::FileType, stays_in_copy: bool) -> Choice {
        let is_listed =
            |patterns: &Vec<Wildcard>| kind.is_symlink() || Wildcard::any(patterns, path_of(&[b"/", name].concat()));
        if stays_in_copy && self.options.relocated.as_ref().is_some_and(is_listed) {
            Choice::Relocate
        } else {
            Choice::Copy
        }
    }

    /// Notes the repository at `name`, and the folders that it ignores. A project with no git can have ignore files too.
    fn enter(&mut self, name: &[u8], repository: Option<Repository>) -> io::Result<()> {
        let project = repository.clone().map_or(Ok(None), |it| ProjectRepo::open_at(self.git, it))?;
        self.repositories.extend(repository);
        let index = StoreIndex::empty(self.git);
        let command = |words: &str| -> GitCommand {
            project.as_ref().map_or_else(|| index.command(words), |it| it.command(words))
        };
        if project.is_none() && !name.is_empty() {
            return Ok(());
        }
        // With an index that git can't read, everything is copied.
        let listed = command(LIST_IGNORED).names().unwrap_or_default();
        let excluded = ignore::excluded_folders(&self.git.full_path(name), listed.iter(), command)?;
        self.ignored.0.extend(excluded.iter().map(|folder| in_folder(name, folder)));
        Ok(())
    }
}

/// Adds the project's private home and its agents' folders. Returns the folders of the home that get an overlay.
fn add_state(plan: &mut Plan, state: &Path, copy: &Path, upper: Option<PathBuf>) -> io::Result<Vec<String>> {
    SETTINGS.iter().try_for_each(|name| plan.add(&state.join(name), &copy.join(name), |_, _| Ok(Choice::Copy)))?;
    let home = state.join(HOME);
    let mut overlays = OverlayChooser::new(&home, upper);
    // The launcher writes settings into folders such as `~/.cargo`, which must therefore be real ones.
    let is_deep = |path: &Path| path.ancestors().nth(2).is_some_and(|above| above.starts_with(&home));
    plan.add(&home, &copy.join(HOME), |path, kind| {
        if kind.is_dir() && is_deep(path) { overlays.choose(path) } else { Ok(Choice::Copy) }
    })?;
    Ok(overlays.chosen)
}

fn copy_objects(git: &Git, plan: &mut Plan, mut objects: Vec<Objects>, relocation: &Relocation<'_>) -> io::Result<()> {
    objects.iter_mut().for_each(|objects| objects.pack_loose(git));
    for _ in 0..MAX_PASSES {
        objects.iter_mut().try_for_each(|objects| objects.add_to(plan))?;
        if plan.copy(relocation)? == 0 {
            break;
        }
    }
    Ok(())
}

/// Tells git in the copy's repository at `path` not to miss the tracked files that were left out. Otherwise the next
/// `git commit -a` would delete them.
fn skip_hidden_files(copy_store: &Git, path: &[u8], hidden: &PathSet) -> io::Result<()> {
    let repository = nested::at(copy_store, path).filter(|_| hidden.has_beneath(path));
    let Some(project) = repository.map_or(Ok(None), |it| ProjectRepo::open_at(copy_store, it))? else { return Ok(()) };
    let missing: BTreeSet<GitName> =
        project.tracked_files().into_iter().filter(|it| hidden.covers(&in_folder(path, it))).collect();
    if missing.is_empty() {
        return Ok(());
    }
    project.command("update-index -z --skip-worktree --stdin").input(&join(missing, 0))?.bytes().map(drop)
}

fn report_unreadable(root: &Path, paths: &[PathBuf]) {
    let names: Vec<String> = paths.iter().map(|path| report::typed(path, root)).collect();
    if !names.is_empty() {
        report::print(format_args!("cannot read {}, so the copy lacks that", report::some_of(&names, 3)));
    }
}
