//! Holds the policy while it is being built, and decides when a path that the user did not name may be granted.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use policy::{Files, Login, Origin, Private, Tier};
use project::git::Repository;
use sys::disk::{self, FileType, Resolved};
use tracing::debug;

use super::{HostEnv, IgnoredRepository};
use crate::config::Config;
use crate::launch::agent::AgentSetup;
use crate::launch::secrets::Renewable;
use crate::state::{PathHistory, Project, State};

pub struct PolicyBuilder<'a> {
    pub config: &'a Config,
    pub host_env: &'a HostEnv,
    pub path_history: &'a PathHistory,
    pub repository: Option<Repository>,
    /// The root of the git worktree, or the current folder if there is none.
    pub root: PathBuf,
    pub project: Project,
    pub files: Files,
    pub private: Vec<Private>,
    pub logins: Vec<Login>,
    /// The secrets that can get a new value during the run.
    pub renewables: Vec<Renewable>,
    pub agent: AgentSetup,
    /// The variables and tokens in the agents' settings. They count as if the host's environment had them.
    pub from_settings: BTreeMap<String, String>,
    pub warnings: Vec<String>,
    /// Variables that `resolve` computes. They override a built-in layer's values, but not the user's.
    pub env: BTreeMap<OsString, OsString>,
    /// The paths that the managed file denies. No deeper rule can open them.
    pub managed_denials: Vec<(PathBuf, Origin)>,
    /// The path of a copy of this binary that a rule grants. The launch has to create the copy.
    pub binary_copy: Option<PathBuf>,
    /// Links that a box could have made, each with the target that was therefore not granted.
    skipped_links: Vec<(PathBuf, PathBuf)>,
    windows_drives: Vec<PathBuf>,
}

impl<'a> PolicyBuilder<'a> {
    pub fn new(config: &'a Config, host_env: &'a HostEnv, path_history: &'a PathHistory, state: &State) -> Self {
        let mut warnings = Vec::new();
        let repository = host_env.repository().unwrap_or_else(|ignored| {
            let (root, why) = match ignored {
                IgnoredRepository::InvalidGitDir(root) => {
                    (root, "whose target does not point back; grant its git directory with --rw")
                }
                IgnoredRepository::BoxMade(root) => (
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
            renewables: Vec::new(),
            agent: AgentSetup::default(),
            from_settings: BTreeMap::new(),
            warnings,
            env: BTreeMap::new(),
            managed_denials: Vec::new(),
            binary_copy: None,
            skipped_links: Vec::new(),
            windows_drives: super::wsl::windows_drives(host_env),
        }
    }

    /// Whether `path` is on a Windows drive under WSL, and no rule grants it.
    pub fn is_on_windows(&self, path: &Path) -> bool {
        self.windows_drives.iter().any(|drive| path.starts_with(drive)) && !self.files.readable(path)
    }

    /// Whether this box or an earlier one could have created `path`, because a folder above it is or was writable.
    pub fn is_box_made(&self, path: &Path) -> bool {
        path.ancestors().skip(1).any(|above| self.path_history.writable.contains(above))
            || path.parent().is_some_and(|folder| self.files.writable(folder))
    }

    /// Whether this box or an earlier one could change what runs under this path, by writing the file or redirecting a
    /// link.
    pub fn is_exposed(&self, program: &Resolved) -> bool {
        self.planted_link(program).is_some()
            || self.is_box_made(&program.real)
            || self.path_history.writable.contains(&program.real)
            || self.files.writable(&program.real)
    }

    /// Returns the first link on the way to a path that a box could have made.
    pub fn planted_link<'r>(&self, resolved: &'r Resolved) -> Option<&'r Path> {
        resolved.links.iter().map(|(link, _)| link.as_path()).find(|link| self.is_box_made(link))
    }

    /// Resolves `path` for a grant that the user did not write. Returns `None` if it is missing, or goes through a link
    /// that a box could have made.
    pub fn follow(&mut self, path: &Path) -> Option<Resolved> {
        let resolved = disk::resolve(path);
        if resolved.kind.is_none() {
            debug!(?path, "not granting a path, because it does not exist");
            return None;
        }
        if let Some(link) = self.planted_link(&resolved) {
            debug!(?path, ?link, "not granting a path, because a box could have made a link on the way to it");
            self.skipped_links.push((link.to_owned(), resolved.real));
            return None;
        }
        self.files.links.extend(resolved.links.iter().cloned());
        Some(resolved)
    }

    /// Grants `path` read-only, unless it is missing or another rule covers it already.
    pub fn grant_read(&mut self, path: &Path, origin: Origin) {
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

    /// Makes the links on the way to a protected path read-only, so that the box can't point them elsewhere.
    pub fn protect_links(&mut self, links: impl IntoIterator<Item = (PathBuf, PathBuf)>) {
        for (link, _) in links {
            if self.files.writable(&link) {
                self.files.add(link, Tier::ReadOnly, Origin::Guard);
            }
        }
    }

    /// Returns the existing paths that are read-only or hidden inside a writable folder.
    pub fn existing_restrictions(&self) -> impl Iterator<Item = PathBuf> {
        let in_writable = |path: &&Path| path.parent().is_some_and(|folder| self.files.writable(folder));
        let paths = self.files.rules().map(|(path, _)| path).filter(in_writable);
        paths.filter(|path| !self.files.writable(path) && disk::kind(path).is_some()).map(Path::to_owned)
    }

    /// Returns the writable paths to add to the path history. The home is left out, or no link in it would ever be
    /// followed again.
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
        let mut missed = self.skipped_links.iter().filter(|(_, target)| self.files.unlisted(target));
        if let Some((link, target)) = missed.next() {
            // For a program in `bin`, suggest the whole installation, since the program needs its libraries too.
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
