//! The warnings at the end of a run, about things that the guards let through or could not prevent.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use policy::Origin;
use sys::disk;
use text::report::{self, Level};

use super::entry::Context;
use super::{Sweeper, hints, originals, tree};
use crate::git::{self, Indexes, NewCommit};

impl Sweeper {
    /// Names the files that changed while `--guards git` left them unguarded. `now` lists those that exist now.
    pub(super) fn warn_of_unguarded_changes(&mut self, now: &BTreeSet<PathBuf>) {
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

    /// Names the changes that passed but deserve a look: another repository's guarded files, and new remotes.
    pub(super) fn warn_of_passed_changes(&mut self) {
        let Context { judge, notices, .. } = &mut self.context;
        let foreign = notices.list(judge.foreign_files.iter().filter(|path| disk::kind(path).is_some()));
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

    /// Names the worktrees that the box made outside the grants. Such a path lies in the box's private home or temp
    /// folder, so the worktree does not exist on the host.
    pub(super) fn warn_of_lost_worktrees(&mut self) {
        let Context { judge, notices, .. } = &mut self.context;
        let pointers = self
            .back_pointers
            .iter()
            .filter_map(|it| Some(disk::resolve(&it.parent()?.join(git::read_path_file(it)?))));
        for pointer in pointers.filter(|it| it.kind.is_none() && !judge.files.writable(&it.real)) {
            let Some((worktree, above)) = pointer.real.parent().and_then(|it| Some((it, it.parent()?))) else {
                continue;
            };
            let advice = match hints::contains_home(above) {
                true => "or in a folder of its own that you grant".to_owned(),
                false => format!("or grant its folder: --rw {}", notices.typed(above)),
            };
            let worktree = notices.typed(worktree);
            notices.say(Level::Warning, format_args!(
                "the worktree {worktree} is outside the grants, so it was made in the box's own folders and the host lacks it; make it inside the project, {advice}"
            ));
        }
    }

    /// Names the read-only files that a checkout could not update. Git moves `HEAD` even then, so the user could miss
    /// it.
    pub(super) fn warn_of_unfinished_checkout(&mut self) {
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
        let changed = history.changed_since_launch().into_iter().map(|relative| repository.root.join(relative));
        let behind: Vec<PathBuf> =
            changed.filter(|it| judge.files.readable(it) && !judge.files.writable(it) && is_behind(it)).collect();
        let Some((_, rule)) = behind.first().and_then(|first| judge.files.rule_for(first)) else { return };
        let (behind, root) = (notices.list(&behind), notices.typed(&repository.root));
        let advice = match rule.origin {
            Origin::Guard => "which are guarded and read-only here; to avoid that: --copy, or --guards git to guard only git's own files".into(),
            Origin::Project => {
                format!("since the rest of the repository is read-only to a box in a subfolder; to let it: --rw {root}")
            }
            _ => return,
        };
        notices.say(Level::Warning, format_args!("git could not update {behind}, {advice}"));
    }

    /// Names the new commits that change guarded files, since the guards cover files and not commits.
    pub(super) fn warn_of_new_commits(&mut self) {
        let Context { judge, notices, .. } = &mut self.context;
        let names = || judge.guards.names.iter().chain(&judge.guards.reported_names);
        let is_guarded = |relative: &Path| relative.ancestors().any(|above| names().any(|name| above.ends_with(name)));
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

/// Removes the user name and password from `url`. They may be a token, which must not reach the terminal or a log.
fn without_password(url: &str) -> String {
    let parts = url.split_once("://").and_then(|(scheme, rest)| {
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        Some(format!("{scheme}://{}{path}", authority.rsplit_once('@')?.1))
    });
    parts.unwrap_or_else(|| url.to_owned())
}
