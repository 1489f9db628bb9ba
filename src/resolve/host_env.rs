//! Where the launcher was started, and with what environment.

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
use crate::state::log::LogPlace;
use crate::state::{Project, State};

const XDG_DEFAULTS: [(&str, &str); 4] = [
    ("XDG_CONFIG_HOME", ".config"),
    ("XDG_DATA_HOME", ".local/share"),
    ("XDG_STATE_HOME", ".local/state"),
    ("XDG_CACHE_HOME", ".cache"),
];

/// The root of a repository that does not count.
pub enum Ignored {
    /// Its `.git` leads to none.
    UnrestoredRef(PathBuf),
    /// It is above the current folder, and appeared during a run.
    BoxMade(PathBuf),
}

#[derive(Clone)]
pub struct HostEnv {
    pub folder: PathBuf,
    /// As the environment spells it.
    pub home: PathBuf,
    /// With its links followed.
    pub real_home: PathBuf,
    pub variables: BTreeMap<OsString, OsString>,
    /// Whether its boxes get a home apart from the project's usual one.
    pub is_throwaway: bool,
}

impl HostEnv {
    pub fn read() -> Result<Self, Error> {
        let home = std::env::home_dir().filter(|home| home.is_absolute()).ok_or(Error::NoHome)?;
        let real_home = disk::resolve(&home).real;
        real_home.parent().ok_or(Error::NoHome)?;
        let folder = std::env::current_dir().map_err(Error::NoFolder)?;
        Ok(Self { folder, home, real_home, variables: std::env::vars_os().collect(), is_throwaway: false })
    }

    /// An empty variable counts as not set.
    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.variables.get(OsStr::new(name)).map(OsString::as_os_str).filter(|value| !value.is_empty())
    }

    pub fn state(&self) -> State {
        State::at(disk::resolve(&self.state_folder()).real)
    }

    fn state_folder(&self) -> PathBuf {
        self.xdg("XDG_STATE_HOME").unwrap_or_default().join("ralph-box")
    }

    /// The repository that the current folder is in.
    pub fn repository(&self) -> Result<Option<Repository>, Ignored> {
        let mut below_home = self.folder.ancestors().take_while(|above| !self.real_home.starts_with(above));
        let found = below_home.find_map(|above| Some((above, disk::stat(&above.join(".git")).ok()?)));
        // As in git: another user's repository above us, in /tmp say, is not ours to open.
        let found =
            found.filter(|(root, stat)| *root == self.folder || stat.st_uid == rustix::process::geteuid().as_raw());
        let Some((root, _)) = found else { return Ok(None) };
        // Looking for a mark is the one use of the state that can do with a path through links.
        if root != self.folder && State::at(self.state_folder()).records().is_marked_repository(root) {
            return Err(Ignored::BoxMade(root.to_owned()));
        }
        let repository = Repository::at(root).filter(|found| !self.real_home.starts_with(&found.common_dir));
        repository.map(Some).ok_or_else(|| Ignored::UnrestoredRef(root.to_owned()))
    }

    pub fn project_root(&self) -> PathBuf {
        self.repository().ok().flatten().map_or_else(|| self.folder.clone(), |repository| repository.root)
    }

    /// The project's share of the state.
    pub fn project(&self) -> Project {
        self.project_at(&self.state(), &self.project_root())
    }

    /// The project's logs, oldest first. A box can change what the project is, by making or removing a `.git`, so the
    /// runs that started here count under any.
    pub fn logs(&self) -> Vec<LogPlace> {
        let (state, root) = (self.state(), self.project_root());
        let here: Vec<&Path> = self.folder.ancestors().take_while(|above| above.starts_with(&root)).collect();
        let mut logs = Vec::new();
        for above in self.folder.ancestors() {
            let all = LogPlace::all_in(&state.project(above).logs());
            logs.extend(all.into_iter().filter(|log| above == root || log.started_in(&here)));
        }
        logs.sort();
        logs
    }

    /// The project's running boxes and loops, in the same sense.
    pub fn live(&self) -> Vec<Live> {
        let mut all = self.state().live();
        // There may be thousands of logs, so they are listed only if a box is running under another project's name.
        let (project, logs) = (self.project().name(), LazyCell::new(|| self.logs()));
        all.retain(|live| live.project == project || logs.iter().any(|log| log.run == live.run));
        all
    }

    pub(super) fn project_at(&self, state: &State, root: &Path) -> Project {
        if self.is_throwaway { state.project(&root.join(".git/throwaway")) } else { state.project(root) }
    }

    /// A path as the user writes it: from `~` or the current folder.
    pub fn absolute(&self, path: &Path) -> PathBuf {
        self.written(None, path)
    }

    /// The same in a layer whose relative paths may start from another `base`.
    pub fn written(&self, base: Option<&Path>, path: &Path) -> PathBuf {
        path.strip_prefix("~").map_or_else(|_| base.unwrap_or(&self.folder).join(path), |rest| self.home.join(rest))
    }

    /// Where the configuration is looked for.
    pub fn config_paths(&self) -> ConfigPaths {
        let user = self.xdg("XDG_CONFIG_HOME").unwrap_or_default().join("ralph-box");
        ConfigPaths { folder: self.folder.clone(), root: self.project_root(), user, state: self.state() }
    }

    /// A path of the built-in data, which may also start with a variable. `None` if that is not set.
    pub fn expand(&self, path: &Path) -> Option<PathBuf> {
        let mut parts = path.iter();
        let Some(name) = parts.next()?.to_str().and_then(|first| first.strip_prefix('$')) else {
            return Some(self.absolute(path));
        };
        let mut value = self.xdg(name).or_else(|| Some(self.folder.join(self.variable(name)?)))?;
        value.extend(parts);
        Some(value)
    }

    /// `path` for a message.
    pub fn typed(&self, path: &Path) -> String {
        report::typed(path, &self.folder)
    }

    fn xdg(&self, name: &str) -> Option<PathBuf> {
        let (_, default) = XDG_DEFAULTS.iter().find(|(known, _)| *known == name)?;
        let set = self.variable(name).map(PathBuf::from).filter(|path| path.is_absolute());
        Some(set.unwrap_or_else(|| self.home.join(default)))
    }
}
