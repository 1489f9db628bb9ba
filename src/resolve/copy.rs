//! Turns the rules for the project into rules for a private copy of it.
//!
//! The project's rules are first taken out, and the project is denied. The guards are then found as for any run, so they
//! cover the other granted folders and never touch the project. Last, the rules come back for the copy.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use policy::{CopyMounts, Origin, Overlay, Policy, Rule, Tier, renamed};
use project::checkpoint::copy::{self, FILES, HOME};
use project::git::Indexes;
use sys::disk::{self, FileType};

use super::builder::PolicyBuilder;
use super::tools::GitSetup;
use super::{Error, project_secrets};
use crate::state::{CopyRecord, PrivateCopy};

/// The project's rules while they are taken out.
pub struct CopyRules<'a> {
    copy: &'a PrivateCopy,
    record: CopyRecord,
    root: PathBuf,
    /// The paths are relative to `root`.
    rules: Vec<(PathBuf, Rule)>,
    has_mounts: bool,
}

/// What a launch has to do to the copy before its box starts.
pub struct CopyUpdate {
    pub copy: PrivateCopy,
    pub root: PathBuf,
    /// The record from before this run.
    pub record: CopyRecord,
    /// The paths of this run's rules in the project, by tier. They are relative to `root`.
    pub restricted: BTreeMap<Tier, BTreeSet<PathBuf>>,
}

impl<'a> CopyRules<'a> {
    pub fn take_out(builder: &mut PolicyBuilder<'_>, copy: &'a PrivateCopy, has_mounts: bool) -> Result<Self, Error> {
        let (record, root) = (copy.record()?, builder.root.clone());
        let has_overlays = !record.overlays.files.is_empty() || !record.overlays.home.is_empty();
        if has_overlays && !has_mounts {
            return Err(Error::CopyNeedsMounts(copy.name.clone()));
        }
        // An overlay shows what the user has added to its folder since the copy was made.
        let searched = record.overlays.files.iter().map(Path::new).filter(|folder| {
            !folder.iter().any(|name| name == ".git" || project_secrets::is_skipped(builder.config, name))
        });
        let named: BTreeSet<PathBuf> =
            searched.flat_map(|folder| project_secrets::search(builder.config, &root.join(folder))).collect();
        if !named.is_empty() {
            project_secrets::hide_among(
                builder,
                &project_secrets::names(builder.config),
                &named,
                &mut Indexes::default(),
            )?;
        }

        let inside = builder.files.rules_from(&root).filter(|(_, rule)| rule.origin != Origin::Git);
        let rules = inside.filter_map(|(path, rule)| Some((path.strip_prefix(&root).ok()?.to_owned(), rule))).collect();
        for top in [root.clone()]
            .into_iter()
            .chain(builder.repository.take().map(|it| it.common_dir).filter(|it| !it.starts_with(&root)))
        {
            let paths: Vec<PathBuf> = builder.files.rules_from(&top).map(|(path, _)| path.to_owned()).collect();
            paths.iter().for_each(|path| builder.files.remove(path));
            builder.files.links.retain(|link, _| !link.starts_with(&top));
            builder.files.add(top, Tier::Denied, Origin::Copied);
        }
        Ok(Self { copy, record, root, rules, has_mounts })
    }

    /// Adds the rules at the copy's own path, and makes the copy the project for the steps that follow.
    pub fn put_back(&self, builder: &mut PolicyBuilder<'_>, indexes: &mut Indexes) {
        let files = self.copy.files();
        // All of the copy is the box's, even if the run starts in a subfolder.
        let top = self.rules.iter().find(|(path, rule)| path == Path::new("") && rule.origin.is_user());
        builder.files.add(files.clone(), top.map_or(Tier::ReadWrite, |(_, rule)| rule.tier), Origin::Project);
        for (path, rule) in self.rules.iter().filter(|(path, _)| path != Path::new("")) {
            // What the copy lacks needs no rule, and the box may make a file of that name.
            let is_there = disk::kind(&files.join(path)).is_some_and(|kind| kind != FileType::Symlink);
            if rule.tier == Tier::Auth
                || (is_there && !self.record.lent.contains(path))
                || self.record.overlays.covers(path)
            {
                builder.files.add(files.join(path), rule.tier, rule.origin);
            }
        }
        (builder.repository, builder.root) = (copy::repository(&files), files);
        let inside = project_secrets::stand_ins(builder, indexes)
            .into_iter()
            .filter(|(path, _)| path.starts_with(&builder.root));
        builder.files.stand_ins.retain(|path, _| !path.starts_with(&self.root));
        builder.files.stand_ins.extend(inside.filter(|(path, _)| disk::kind(path).is_some()).collect::<Vec<_>>());
    }

    /// Gives the finished policy the paths that the box will see.
    pub fn place(self, policy: &mut Policy, git: &mut GitSetup, home: PathBuf) -> CopyUpdate {
        if self.has_mounts {
            git.rename(&self.copy.files(), &self.root);
            self.mount_at_project(policy, home)
        } else {
            self.use_own_path(policy)
        }
        let mut restricted: BTreeMap<Tier, BTreeSet<PathBuf>> = BTreeMap::new();
        for (path, rule) in self.rules.into_iter().filter(|(_, rule)| rule.origin != Origin::Project) {
            restricted.entry(rule.tier).or_default().insert(path);
        }
        CopyUpdate { copy: self.copy.clone(), root: self.root, record: self.record, restricted }
    }

    fn mount_at_project(&self, policy: &mut Policy, home: PathBuf) {
        let (stored, files) = (self.copy.files(), std::sync::Arc::make_mut(&mut policy.files));
        let seen = |path: &Path| renamed(path, &stored, &self.root);
        files.remove(&self.root);
        files.rename(&stored, &self.root);
        files.stand_ins =
            std::mem::take(&mut files.stand_ins).into_iter().map(|(path, file)| (seen(&path), file)).collect();
        files.links.extend(self.record.is_relocated.then(|| (stored.clone(), self.root.clone())));
        let parts = [(FILES, self.root.clone(), &self.record.overlays.files), (HOME, home, &self.record.overlays.home)];
        // `clean --all` may have removed the project's home.
        let parts = parts.into_iter().filter(|(_, lower, folders)| !folders.is_empty() && disk::is_folder(lower));
        let overlays = parts.map(|(part, lower, folders)| overlay(self.copy, part, &lower, folders.clone())).collect();
        policy.copy = Some(CopyMounts { project: self.root.clone().into(), stored: stored.into(), overlays });
    }

    /// Without mounts, whatever names a path in the project must name the copy's instead.
    fn use_own_path(&self, policy: &mut Policy) {
        let stored = self.copy.files();
        let moved = |word: &OsString| OsString::from(renamed(word.as_ref(), &self.root, &stored));
        policy.folder = renamed(&policy.folder, &self.root, &stored);
        policy.command = policy.command.iter().map(moved).collect();
        for value in policy.env.values_mut() {
            let parts = std::env::split_paths(value).map(|part| moved(&part.into()));
            *value = std::env::join_paths(parts).unwrap_or_else(|_| value.clone());
        }
        // A lent secret is the copy's own file, and never comes back. So it needs no rule, which Landlock could not keep.
        let files = std::sync::Arc::make_mut(&mut policy.files);
        self.rules
            .iter()
            .filter(|(_, rule)| rule.tier == Tier::Auth)
            .for_each(|(path, _)| files.remove(&stored.join(path)));
    }
}

/// Describes the overlay that shows `folders` of `lower` in the `part` of a copy.
pub fn overlay(copy: &PrivateCopy, part: &str, lower: &Path, folders: Vec<String>) -> Overlay {
    let upper = copy::upper_folder(copy.folder(), part).into();
    Overlay { lower: lower.into(), upper, target: copy.folder().join(part).into(), folders }
}
