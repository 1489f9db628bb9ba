//! The launcher's current folder, home and environment, and the locations that follow from them.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use project::git::Repository;
use sys::disk;

use super::Error;
use crate::config::ConfigPaths;
use crate::report;
use crate::state::live::Live;
use crate::state::log::LogLocation;
use crate::state::{PrivateCopy, Project, State};

const XDG_DEFAULTS: [(&str, &str); 4] = [
    ("XDG_CONFIG_HOME", ".config"),
    ("XDG_DATA_HOME", ".local/share"),
    ("XDG_STATE_HOME", ".local/state"),
    ("XDG_CACHE_HOME", ".cache"),
];

/// Why a repository is not used. Each variant holds the repository's root.
pub enum IgnoredRepository {
    /// Its `.git` does not lead to a valid git directory.
    InvalidGitDir(PathBuf),
    /// It is above the current folder and appeared during a run, so a box may have made it to widen the next run.
    BoxMade(PathBuf),
}

#[derive(Clone)]
pub struct HostEnv {
    pub folder: PathBuf,
    /// The home as `HOME` gives it.
    pub home: PathBuf,
    /// The home with its links followed.
    pub real_home: PathBuf,
    pub variables: BTreeMap<OsString, OsString>,
    /// Whether boxes get a temporary private home instead of the project's usual one.
    pub is_throwaway: bool,
    /// The private copy that boxes work in, in place of the project.
    pub copy: Option<PrivateCopy>,
}

impl HostEnv {
    pub fn read() -> Result<Self, Error> {
        let home = std::env::home_dir().filter(|home| home.is_absolute()).ok_or(Error::NoHome)?;
        let real_home = disk::resolve(&home).real;
        real_home.parent().ok_or(Error::NoHome)?;
        let folder = std::env::current_dir().map_err(Error::NoFolder)?;
        Ok(Self { folder, home, real_home, variables: std::env::vars_os().collect(), is_throwaway: false, copy: None })
    }

    /// Returns a variable's value. An empty variable counts as not set.
    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.variables.get(OsStr::new(name)).map(OsString::as_os_str).filter(|value| !value.is_empty())
    }

    pub fn state(&self) -> State {
        State::at(disk::resolve(&self.state_folder()).real)
    }

    fn state_folder(&self) -> PathBuf {
        self.xdg("XDG_STATE_HOME").unwrap_or_default().join("ralph-box")
    }

    /// Returns the repository that the current folder is in.
    pub fn repository(&self) -> Result<Option<Repository>, IgnoredRepository> {
        let mut below_home = self.folder.ancestors().take_while(|above| !self.real_home.starts_with(above));
        let found = below_home.find_map(|above| Some((above, disk::stat(&above.join(".git")).ok()?)));
        // Like git, ignore a repository above us that belongs to another user, such as one in /tmp.
        let found =
            found.filter(|(root, stat)| *root == self.folder || stat.st_uid == rustix::process::geteuid().as_raw());
        let Some((root, _)) = found else { return Ok(None) };
        // This skips resolving the state folder's links, as `state` does. It only tests whether a marker file exists,
        // which works through links.
        if root != self.folder && State::at(self.state_folder()).records().is_marked_repository(root) {
            return Err(IgnoredRepository::BoxMade(root.to_owned()));
        }
        let repository = Repository::at(root).filter(|found| !self.real_home.starts_with(&found.common_dir));
        repository.map(Some).ok_or_else(|| IgnoredRepository::InvalidGitDir(root.to_owned()))
    }

    pub fn project_root(&self) -> PathBuf {
        self.repository().ok().flatten().map_or_else(|| self.folder.clone(), |repository| repository.root)
    }

    /// Returns the project's part of the state folder, or the copy's.
    pub fn project(&self) -> Project {
        self.project_at(&self.state(), &self.project_root())
    }

    /// Returns the project's logs, oldest first. A box can change the project's root by creating or removing a `.git`,
    /// so this includes the runs that started here but were filed under an outer folder.
    pub fn logs(&self) -> Vec<LogLocation> {
        let (state, root) = (self.state(), self.project_root());
        let here: Vec<&Path> = self.folder.ancestors().take_while(|above| above.starts_with(&root)).collect();
        let mut logs = Vec::new();
        for above in self.folder.ancestors() {
            let all = LogLocation::all_in(&state.project(above).logs());
            logs.extend(all.into_iter().filter(|log| above == root || log.started_in(&here)));
        }
        logs.sort();
        logs
    }

    /// Returns the project's running boxes and loops, including those that [`Self::logs`] finds under an outer folder.
    pub fn live(&self) -> Vec<Live> {
        let mut all = self.state().live();
        // There may be thousands of logs, so they are listed only if a box is running under another project's name.
        let (project, logs) = (self.project().name(), LazyCell::new(|| self.logs()));
        all.retain(|live| live.project == project || logs.iter().any(|log| log.run == live.run));
        all
    }

    pub(super) fn project_at(&self, state: &State, root: &Path) -> Project {
        match &self.copy {
            Some(copy) => copy.state.clone(),
            None if self.is_throwaway => state.project(&root.join(".git/throwaway")),
            None => state.project(root),
        }
    }

    /// Returns where the host keeps the file that a box works on for `path`. That differs only in a private copy.
    pub fn stored_path(&self, path: &Path) -> PathBuf {
        self.copy.as_ref().map_or(path.to_owned(), |copy| policy::renamed(path, &self.project_root(), &copy.files()))
    }

    /// Makes a path that the user typed absolute. It may start with `~`, or be relative to the current folder.
    pub fn absolute(&self, path: &Path) -> PathBuf {
        self.written(None, path)
    }

    /// Like [`Self::absolute`], for a path in a layer whose relative paths start from `base`.
    pub fn written(&self, base: Option<&Path>, path: &Path) -> PathBuf {
        path.strip_prefix("~").map_or_else(|_| base.unwrap_or(&self.folder).join(path), |rest| self.home.join(rest))
    }

    /// Returns where the configuration files are looked for.
    pub fn config_paths(&self) -> ConfigPaths {
        let user = self.xdg("XDG_CONFIG_HOME").unwrap_or_default().join("ralph-box");
        ConfigPaths { folder: self.folder.clone(), root: self.project_root(), user, state: self.state() }
    }

    /// Makes a path from a built-in layer absolute. It may also start with a variable, and is `None` if that is not
    /// set.
    pub fn expand(&self, path: &Path) -> Option<PathBuf> {
        let mut parts = path.iter();
        let Some(name) = parts.next()?.to_str().and_then(|first| first.strip_prefix('$')) else {
            return Some(self.absolute(path));
        };
        let mut value = self.xdg(name).or_else(|| Some(self.folder.join(self.variable(name)?)))?;
        value.extend(parts);
        Some(value)
    }

    /// If `path` starts with an XDG variable, returns where it would be were that not set.
    pub fn default_place(&self, path: &Path) -> Option<PathBuf> {
        XDG_DEFAULTS.iter().find_map(|(name, default)| {
            Some(self.real_home.join(default).join(path.strip_prefix(format!("${name}")).ok()?))
        })
    }

    /// Formats `path` for a message, as the user would type it in the current folder.
    pub fn typed(&self, path: &Path) -> String {
        report::typed(path, &self.folder)
    }

    fn xdg(&self, name: &str) -> Option<PathBuf> {
        let (_, default) = XDG_DEFAULTS.iter().find(|(known, _)| *known == name)?;
        let set = self.variable(name).map(PathBuf::from).filter(|path| path.is_absolute());
        Some(set.unwrap_or_else(|| self.home.join(default)))
    }
}
