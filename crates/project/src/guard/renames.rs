//! Follows a granted folder that the host renames during a run, so that the last sweep is made where the files now are.

use std::path::Path;
use std::sync::Arc;

use policy::renamed;
use sys::disk;
use text::report::Level;

use super::Sweeper;
use crate::git::Repository;

impl Sweeper {
    /// Returns whether the host has just renamed a granted folder. The box then has to end, because its rules name the
    /// old path. All our paths are updated, so that the last sweep is made at the new one.
    pub(super) fn follow_renames(&mut self) -> bool {
        let mut has_moved = false;
        for number in 0..self.grants.len() {
            let (from, folder) = &self.grants[number];
            let identity = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
            if disk::stat(from).map(identity).is_ok_and(|it| Ok(it) == rustix::fs::fstat(folder).map(identity)) {
                continue;
            }
            // Skip a folder that has been deleted, since it has no new path to follow.
            let Some(to) = disk::real_path(folder).ok().filter(|to| to != from && disk::is_folder(to)) else {
                continue;
            };
            let from = from.clone();
            let line = format!(
                "ended the box, because {} has been renamed to {}; start it again there",
                from.display(),
                to.display()
            );
            self.context.notices.say(Level::Warning, line);
            self.rename_all(&from, &to);
            has_moved = true;
        }
        self.has_moved |= has_moved;
        has_moved
    }

    /// Replaces the prefix `from` with `to` in every path that the sweeper keeps.
    fn rename_all(&mut self, from: &Path, to: &Path) {
        let (judge, rename) = (&mut self.context.judge, |path: &Path| renamed(path, from, to));
        Arc::make_mut(&mut judge.files).rename(from, to);
        Arc::make_mut(&mut judge.guards).rename(from, to);
        judge.host_versions = judge.host_versions.drain().map(|(path, version)| (rename(&path), version)).collect();
        judge.new_urls = judge.new_urls.iter().map(|(config, key)| (rename(config), key.clone())).collect();
        let of_judge =
            [&mut judge.host_only, &mut judge.never_known, &mut judge.removed_git_dirs, &mut judge.foreign_files];
        for paths in
            of_judge.into_iter().chain([&mut self.removed_by_host, &mut self.already_noted, &mut self.back_pointers])
        {
            *paths = paths.iter().map(|path| rename(path)).collect();
        }
        if let Some(repository) = &mut judge.repository {
            let Repository { root, git_dir, common_dir } = repository;
            [root, git_dir, common_dir].into_iter().for_each(|path| *path = rename(path));
            judge.history.iter_mut().for_each(|history| history.follow(&judge.records, repository));
        }
        self.grants.iter_mut().for_each(|(path, _)| *path = rename(path));
        self.rule_protected = self.rule_protected.keys().map(|path| (rename(path), None)).collect();
        self.links = std::mem::take(&mut self.links).into_iter().map(|(path, link)| (rename(&path), link)).collect();
        self.links.values_mut().for_each(|link| link.repository = link.repository.as_deref().map(rename));
        self.reported = self.reported.iter().map(|(path, digest)| (rename(path), digest.clone())).collect();
        for (path, mut entry) in std::mem::take(&mut self.entries) {
            entry.reader.guarded.path = rename(&path);
            entry.repository = entry.repository.as_deref().map(rename);
            let slot = judge.records.slot(entry.path(), entry.guarded().is_folder);
            if entry.path() != path && (!entry.is_mirrored || entry.slot.move_to(&slot, entry.guarded()).is_ok()) {
                entry.slot = slot;
            }
            self.entries.insert(entry.path().to_owned(), entry);
        }
        (self.changes.affects_all, self.changes.has_events) = (true, true);
    }
}
