//! The policy while it is being made, and the rule for granting what the user did not name.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use policy::{Files, Login, Origin, Private, Tier};
use project::git::Repository;
use sys::disk::{self, FileType, Resolved};
use tracing::debug;

use super::{HostEnv, Ignored};
use crate::config::Config;
use crate::state::{PathHistory, Project, State};

pub struct PolicyBuilder<'a> {
    pub config: &'a Config,
    pub host_env: &'a HostEnv,
    pub path_history: &'a PathHistory,
    pub repository: Option<Repository>,
    /// The git worktree's root, else the current folder.
    pub root: PathBuf,
    pub project: Project,
    pub files: Files,
    pub private: Vec<Private>,
    pub logins: Vec<Login>,
    pub warnings: Vec<String>,
    /// Variables that are worked out here. They replace a built-in layer's, but not the user's.
    pub env: BTreeMap<OsString, OsString>,
    /// The denied paths that no deeper rule opens.
    pub sealed: Vec<(PathBuf, Origin)>,
    /// A copy of this binary that a rule grants, and that a launch has to make.
    pub binary_copy: Option<PathBuf>,
    /// Links that a box could have made, each with the grant that was withheld because of it.
    unfollowed: Vec<(PathBuf, PathBuf)>,
}

impl<'a> PolicyBuilder<'a> {
    pub fn new(config: &'a Config, host_env: &'a HostEnv, path_history: &'a PathHistory, state: &State) -> Self {
        let mut warnings = Vec::new();
        let repository = host_env.repository().unwrap_or_else(|ignored| {
            let (root, why) = match ignored {
                Ignored::UnrestoredRef(root) => {
                    (root, "whose target does not point back; grant its git directory with --rw")
                }
                Ignored::BoxMade(root) => (
                    root,
                    "which a box may have made; to use git here and read the rest of that repository: ralph-box trust",
                ),
            };
            warnings.push(format!("ignored {}, {why}", host_env.typed(&root.join(".git"))));
            None
        });
        let root = repository.as_ref().map_or(&host_env.folder, |repository| &repository.root).clone();
        debug!(?root, is_repository = repository.is_some(), "found the project");
        Self {
            config,
            host_env,
            path_history,
            repository,
            project: host_env.project_at(state, &root),
            root,
            files: Files::default(),
            private: Vec::new(),
            logins: Vec::new(),
            warnings,
            env: BTreeMap::new(),
            sealed: Vec::new(),
            binary_copy: None,
            unfollowed: Vec::new(),
        }
    }

    /// Whether this box, or an earlier one, could have made what is at `path`.
    pub fn is_box_made(&self, path: &Path) -> bool {
        path.ancestors().skip(1).any(|above| self.path_history.writable.contains(above))
            || path.parent().is_some_and(|folder| self.files.writable(folder))
    }

    /// Whether this box, or an earlier one, could choose what runs under this path.
    pub fn is_exposed(&self, program: &Resolved) -> bool {
        self.planted_link(program).is_some()
            || self.is_box_made(&program.real)
            || self.path_history.writable.contains(&program.real)
            || self.files.writable(&program.real)
    }

    /// The first link on the way that a box could have made.
    pub fn planted_link<'r>(&self, resolved: &'r Resolved) -> Option<&'r Path> {
        resolved.links.iter().map(|(link, _)| link.as_path()).find(|link| self.is_box_made(link))
    }

    /// Follows `path` for a grant that the user did not write. `None` if it is missing or can't be trusted.
    pub fn follow(&mut self, path: &Path) -> Option<Resolved> {
        let resolved = disk::resolve(path);
        if resolved.kind.is_none() {
            debug!(?path, "not granting a path, because it does not exist");
            return None;
        }
        if let Some(link) = self.planted_link(&resolved) {
            debug!(?path, ?link, "not granting a path, because a box could have made a link on the way to it");
            self.unfollowed.push((link.to_owned(), resolved.real));
            return None;
        }
        self.files.links.extend(resolved.links.iter().cloned());
        Some(resolved)
    }

    /// Makes `path` readable, unless it is missing or some rule already speaks of it.
    pub fn show(&mut self, path: &Path, origin: Origin) {
        let Some(Resolved { real, .. }) = self.follow(path) else { return };
        if !self.files.unlisted(&real) || self.files.rule_on(&real).is_some() {
            debug!(?path, rule = ?self.files.rule_for(&real), "not granting a path, because a rule covers it already");
        } else if real.starts_with("/proc") || self.host_env.real_home.starts_with(&real) {
            debug!(?path, ?real, "not granting a path, because it is in /proc or contains the home");
        } else {
            debug!(?path, ?origin, "granting a path read-only");
            self.files.add(real, Tier::ReadOnly, origin);
        }
    }

    /// Keeps the box from aiming the links on the way to a protected path elsewhere.
    pub fn fix_links(&mut self, links: impl IntoIterator<Item = (PathBuf, PathBuf)>) {
        for (link, _) in links {
            if self.files.writable(&link) {
                self.files.add(link, Tier::ReadOnly, Origin::Guard);
            }
        }
    }

    /// The paths in writable folders that are there and have a stricter rule.
    pub fn existing_restrictions(&self) -> impl Iterator<Item = PathBuf> {
        let in_writable = |path: &&Path| path.parent().is_some_and(|folder| self.files.writable(folder));
        let paths = self.files.rules().map(|(path, _)| path).filter(in_writable);
        paths.filter(|path| !self.files.writable(path) && disk::kind(path).is_some()).map(Path::to_owned)
    }

    /// The writable paths to remember. Not the home: every link in it would be distrusted for good.
    pub fn writable_projects(&self) -> BTreeSet<PathBuf> {
        let writable = self.files.rules().filter(|(_, rule)| rule.tier == Tier::ReadWrite).map(|(path, _)| path);
        writable
            .filter(|path| {
                !self.host_env.real_home.starts_with(path)
                    && matches!(disk::kind(path), Some(FileType::Directory | FileType::RegularFile))
            })
            .map(Path::to_owned)
            .collect()
    }

    pub fn take_warnings(&mut self) -> Vec<String> {
        let mut missed = self.unfollowed.iter().filter(|(_, target)| self.files.unlisted(target));
        if let Some((link, target)) = missed.next() {
            // A program needs the libraries beside its folder too.
            let target = target
                .parent()
                .filter(|folder| folder.ends_with("bin"))
                .and_then(Path::parent)
                .filter(|prefix| prefix.join("lib").is_dir() && !self.host_env.real_home.starts_with(prefix))
                .unwrap_or(target);
            let others = missed.filter(|(other, _)| other != link).count();
            self.warnings.push(format!(
                "did not follow {}{}, since a box could have made that link; to show its target: --ro {}",
                self.host_env.typed(link),
                if others > 0 { format!(" (and {others} more)") } else { String::new() },
                self.host_env.typed(target),
            ));
        }
        std::mem::take(&mut self.warnings)
    }
}
