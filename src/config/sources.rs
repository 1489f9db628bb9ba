//! Finds and orders the layers of a run: the base policy, the profiles, the user's file, the project's files, the flags
//! and the managed file.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use policy::Origin;
pub use policy::PROJECT_FILE;
use sys::disk;
use tracing::debug;

use super::document::{Document, nearest, read_text};
use super::embedded::{self, AGENTS, Embedded, POLICIES, find};
use super::{Config, Error, Layer};
use crate::state::State;

const MANAGED_FILE: &str = "/etc/ralph-box/managed.toml";

type SourcedLayer = (Origin, Layer);

/// Where the configuration files are looked for.
pub struct ConfigPaths {
    /// The current folder.
    pub folder: PathBuf,
    /// The project's root, which is `folder` or a folder above it.
    pub root: PathBuf,
    /// The user's configuration folder for ralph-box, usually `~/.config/ralph-box`.
    pub user: PathBuf,
    pub state: State,
}

impl ConfigPaths {
    /// Returns the path that the user's own profile of this name has, if it exists.
    pub fn user_profile(&self, name: &str) -> PathBuf {
        self.user.join("profiles").join(format!("{name}.toml"))
    }

    /// Returns the paths of the project's files, from the root down to the current folder.
    pub fn project_files(&self) -> Vec<PathBuf> {
        let may_exist =
            |file: &PathBuf| self.state.records().with_host_file(file, |own| may_exist(own).then_some(())).is_some();
        self.project_file_candidates().filter(may_exist).collect()
    }

    /// Reads the files that [`Self::project_files`] lists.
    pub fn project_documents(&self) -> Result<Vec<Document>, Error> {
        self.project_file_candidates().filter_map(|path| self.read_if(&path, may_exist)).collect()
    }

    fn project_file_candidates(&self) -> impl Iterator<Item = PathBuf> {
        let folders: Vec<&Path> = self.folder.ancestors().take_while(|folder| folder.starts_with(&self.root)).collect();
        folders.into_iter().rev().map(|folder| folder.join(PROJECT_FILE))
    }

    /// Reads the project files above the project's root. A box can turn a subfolder into a project by creating a `.git`
    /// in it, and that must not free the subfolder from the denials above it.
    fn outer_documents(&self) -> Result<Vec<Document>, Error> {
        let is_own = |path: &Path| {
            let Ok(stat) = disk::stat(path) else { return false };
            let is_own = stat.st_uid == rustix::process::geteuid().as_raw();
            if !is_own {
                debug!(?path, "ignoring a file above the project, because another user owns it");
            }
            is_own
        };
        self.root.ancestors().skip(1).filter_map(|folder| self.read_if(&folder.join(PROJECT_FILE), is_own)).collect()
    }

    /// Reads the file if `counts` accepts it. This reads the host's version even if a running box has moved it aside,
    /// so that a box can't free another run from a file by removing it.
    fn read_if(&self, path: &Path, counts: impl Fn(&Path) -> bool) -> Option<Result<Document, Error>> {
        self.state
            .records()
            .with_host_file(path, |own| counts(own).then(|| read_text(own).map(|text| Document::new(path, text))))
    }
}

impl Config {
    /// Loads every layer of a run. `program` selects an agent's profile. `policy` may name a file only in `flags`.
    pub fn load(config_paths: &ConfigPaths, program: &OsStr, mut flags: Layer) -> Result<Self, Error> {
        let mut loader = Loader { config_paths, files: Vec::new() };
        let mut upper = Vec::new();
        let own = config_paths.user.join("config.toml");
        upper.extend(loader.optional(&own)?);
        // The user's relative paths start from the project's root. A box can move that root down by creating a `.git`,
        // so the user's restrictions also apply from each outer folder that an earlier box could write.
        let earlier = if upper.is_empty() { Default::default() } else { config_paths.state.path_history()?.writable };
        for root in config_paths.root.ancestors().skip(1).filter(|above| earlier.contains(*above)) {
            upper.push(
                loader
                    .outer(&Document::read(&own)?, root, true)
                    .map(|(origin, layer)| (origin, Layer { policy: None, limits: Default::default(), ..layer }))?,
            );
        }
        for document in config_paths.outer_documents()? {
            upper.push(loader.outer(&document, document.path.parent().unwrap_or(&config_paths.root), false)?);
        }
        for document in config_paths.project_documents()? {
            upper.push(loader.project(&document)?);
        }
        let is_file =
            |name: &mut String| name.contains(['/', '.']) || find(POLICIES, name).is_none() && may_exist(name.as_ref());
        let mut own_policy = Vec::new();
        if let Some(name) = flags.policy.take_if(is_file) {
            let path = config_paths.folder.join(name);
            let mut layer = loader.read(&path)?.layer()?;
            let policy = layer.policy.take().or(Some("default".into()));
            let (origin, layer) = source(&path, Some(&config_paths.root), layer);
            upper.push((origin, Layer { policy, ..Layer::default() }));
            own_policy.push((origin, layer));
        }
        upper.push((Origin::FLAG, flags));

        let mut layers = base_policies(&upper)?;
        upper.retain(|(origin, _)| own_policy.iter().all(|(own, _)| own != origin));
        layers.extend(own_policy);
        let named = layers
            .iter()
            .chain(&upper)
            .flat_map(|(origin, layer)| layer.profiles.iter().map(|name| (*origin, name.clone())));
        let profiles = loader.profiles(named.collect(), program)?;
        layers.extend(profiles.into_iter().chain(upper));
        Self::from_layers(layers, loader.files)
    }

    /// Makes a configuration from these layers, lowest first, and the managed file. No other file is read.
    pub fn from_layers(layers: Vec<SourcedLayer>, files: Vec<PathBuf>) -> Result<Self, Error> {
        let mut config = Self { layers, files, fetched: Default::default() };
        if cfg!(target_os = "macos") {
            config.add_macos_layer()?;
        }
        config.with_managed_file()
    }

    /// Adds the layer that every box on macOS has, just above the first base policy.
    pub fn add_macos_layer(&mut self) -> Result<(), Error> {
        if !self.is_for_macos() {
            self.layers.insert(self.layers.len().min(1), embedded::SEATBELT.parse()?);
        }
        Ok(())
    }

    pub fn is_for_macos(&self) -> bool {
        self.layers.iter().any(|(origin, _)| *origin == Origin::BuiltIn(embedded::SEATBELT.name))
    }

    fn with_managed_file(mut self) -> Result<Self, Error> {
        let path = Path::new(MANAGED_FILE);
        if may_exist(path) {
            let document = Document::read(path)?;
            let mut layer = document.layer()?;
            let mut invalid = document
                .widenings()?
                .into_iter()
                .map(|(key, _)| key)
                .chain(layer.policy.as_ref().map(|_| "policy".into()));
            if let Some(key) = invalid.next() {
                let problem =
                    format!("`{key}` can't be set in this file, which may only restrict; have its owner remove it");
                return Err(Error::Invalid { path: path.to_owned(), problem });
            }
            make_paths_absolute(&mut layer).map_err(|relative| {
                let problem =
                    format!("{} would depend on the current folder; start it with /, ~/ or **/", relative.display());
                Error::Invalid { path: path.to_owned(), problem }
            })?;
            layer.ceiling.is_managed = true;
            layer.ceiling.isolation = layer.ceiling.isolation.or(layer.isolation.take());
            self.layers.push((Origin::User(MANAGED_FILE), layer));
        }
        debug!(layers = ?Vec::from_iter(self.layers.iter().map(|(origin, _)| origin)), "loaded the layers, lowest first");
        self.check_ceilings()?;
        Ok(self)
    }
}

/// Makes the managed layer's paths independent of the caller's current folder and `HOME`, by taking `~` from the
/// account database. The error is a path that depends on the current folder.
fn make_paths_absolute(layer: &mut Layer) -> Result<(), PathBuf> {
    let (files, auth) = (&mut layer.filesystem, &mut layer.ceiling.auth);
    let mut all = files.deny.iter().chain(&files.secrets).chain(auth.iter().flatten());
    if let Some(relative) = all.find(|path| !["/", "~", "**"].iter().any(|start| path.starts_with(start))) {
        return Err(relative.clone());
    }
    let Some(home) = account_home().filter(|home| Some(home) != std::env::home_dir().as_ref()) else { return Ok(()) };
    let in_account = |path: &PathBuf| path.strip_prefix("~").ok().map(|rest| home.join(rest));
    for paths in [&mut files.deny, &mut files.secrets] {
        paths.extend(paths.iter().filter_map(in_account).collect::<Vec<_>>());
    }
    auth.iter_mut().flatten().for_each(|path| *path = in_account(path).unwrap_or(path.clone()));
    Ok(())
}

/// Returns the home that the account database has for the user. A static binary can't ask LDAP, so `getent` does then.
fn account_home() -> Option<PathBuf> {
    let uid = nix::unistd::geteuid();
    nix::unistd::User::from_uid(uid).ok().flatten().map(|user| user.dir).or_else(|| {
        let entry =
            std::process::Command::new("/usr/bin/getent").args(["passwd", &uid.to_string()]).env_clear().output();
        String::from_utf8(entry.ok()?.stdout).ok()?.split(':').nth(5).map(PathBuf::from).filter(|it| it.is_absolute())
    })
}

/// Returns the built-in policy or profile of this name.
pub fn built_in(name: &str) -> Result<Option<SourcedLayer>, Error> {
    find(POLICIES.iter().chain(embedded::profiles()), name).map(Embedded::parse).transpose()
}

/// Returns the default policy and the other base policies that `upper` chooses. The highest layer's choice wins, except
/// that a project's choice is added to the user's.
fn base_policies(upper: &[SourcedLayer]) -> Result<Vec<SourcedLayer>, Error> {
    let mut chosen = Vec::new();
    for (origin, layer) in upper {
        let Some(name) = &layer.policy else { continue };
        let unknown = || unknown("policy", name, *origin, POLICIES.iter().map(|policy| policy.name.into()).collect());
        chosen.retain(|&(_, stays)| stays || layer.is_project_file);
        chosen.push((find(POLICIES, name).ok_or_else(unknown)?, layer.is_project_file));
    }
    POLICIES
        .iter()
        .filter(|policy| policy.name == "default" || chosen.iter().any(|(named, _)| named.name == policy.name))
        .map(Embedded::parse)
        .collect()
}

struct Loader<'a> {
    config_paths: &'a ConfigPaths,
    files: Vec<PathBuf>,
}

impl Loader<'_> {
    fn read(&mut self, path: &Path) -> Result<Document, Error> {
        self.files.push(path.to_owned());
        Document::read(path)
    }

    fn optional(&mut self, path: &Path) -> Result<Option<SourcedLayer>, Error> {
        if !may_exist(path) {
            debug!(?path, "no such configuration file");
            return Ok(None);
        }
        Ok(Some(source(path, Some(&self.config_paths.root), self.read(path)?.layer()?)))
    }

    fn project(&mut self, document: &Document) -> Result<SourcedLayer, Error> {
        let path = document.path.as_path();
        self.files.push(path.to_owned());
        let layer = document.layer()?;
        let keys: Vec<String> = document.widenings()?.into_iter().map(|(key, _)| key).collect();
        if !keys.is_empty() && !self.config_paths.state.trusts(path, &document.digest())? {
            return Err(Error::Untrusted { path: path.to_owned(), keys: keys.join(", ") });
        }
        debug!(?path, widening_keys = ?keys, "using a project's file");
        Ok(source(path, path.parent(), Layer { only_tightens: keys.is_empty(), is_project_file: true, ..layer }))
    }

    /// Returns only the restrictions of a file, with its relative paths starting from `base`, a folder above the
    /// project.
    fn outer(&mut self, document: &Document, base: &Path, is_users: bool) -> Result<SourcedLayer, Error> {
        let path = document.path.as_path();
        self.files.push(path.to_owned());
        let whole = Layer { base: Some(base.to_owned()), ..document.layer()? };
        let mut layer = Layer { is_project_file: true, ..document.tightening_layer()? };
        if is_users || self.config_paths.state.trusts(path, &document.digest())? {
            layer.filesystem.read_only = whole.read_only_in(&self.config_paths.root);
            layer.project.writable = whole.project.writable.filter(|writable| !writable);
        }
        debug!(?path, ?base, "using only the restrictions of a file, because they were written for an outer folder");
        Ok(source(path, Some(base), layer))
    }

    /// Loads the built-in profile and then the user's profile of each name, and of the names that those list in turn.
    fn profiles(&mut self, mut named: Vec<(Origin, String)>, program: &OsStr) -> Result<Vec<SourcedLayer>, Error> {
        let called = Path::new(program).file_name().and_then(OsStr::to_str).unwrap_or_default();
        let is_agent = find(AGENTS, called).is_some()
            || self.optional(&self.config_paths.user_profile(called))?.is_some_and(|(_, layer)| layer.agent.is_some());
        named.extend(is_agent.then(|| (Origin::FLAG, called.to_owned())));
        let (mut layers, mut next) = (Vec::new(), 0);
        while let Some((origin, name)) = named.get(next).cloned() {
            if named[..next].iter().all(|(_, earlier)| *earlier != name) {
                let built_in = find(embedded::profiles(), &name).map(Embedded::parse).transpose()?;
                let own =
                    if name.contains('/') { None } else { self.optional(&self.config_paths.user_profile(&name))? };
                if built_in.is_none() && own.is_none() {
                    return Err(unknown("profile", &name, origin, profile_names(Some(&self.config_paths.user))));
                }
                for (origin, layer) in built_in.into_iter().chain(own) {
                    if layer.policy.is_some() {
                        let problem = "a profile can't choose the `policy`; move that key to config.toml".into();
                        return Err(Error::Invalid { path: self.config_paths.user_profile(&name), problem });
                    }
                    named.extend(layer.profiles.iter().map(|name| (origin, name.clone())));
                    layers.push((origin, layer));
                }
            }
            next += 1;
        }
        Ok(layers)
    }
}

/// Returns the names of the built-in profiles, and then those of the user's own, which are beneath `user_folder`.
pub fn profile_names(user_folder: Option<&Path>) -> Vec<String> {
    let mut names: Vec<String> = embedded::profiles().map(|profile| profile.name.into()).collect();
    let own = user_folder.map(user_profile_names).unwrap_or_default();
    names.extend(own.into_iter().filter(|name| !names.contains(name)).collect::<Vec<_>>());
    names
}

/// Returns the names of the user's own profiles, in the order of their files' names.
pub fn user_profile_names(user_folder: &Path) -> Vec<String> {
    let mut files = disk::list(&disk::resolve(&user_folder.join("profiles")).real).unwrap_or_default();
    files.sort_by(|(one, _), (other, _)| one.cmp(other));
    files.into_iter().filter_map(|(file, _)| Some(file.to_str()?.strip_suffix(".toml")?.to_owned())).collect()
}

/// Gives `layer` the origin of the user's file at `path`.
pub fn source(path: &Path, base: Option<&Path>, layer: Layer) -> SourcedLayer {
    // The name is leaked so that `Origin` can be `Copy`. Every rule carries one until the process exits.
    (Origin::User(path.to_string_lossy().into_owned().leak()), Layer { base: base.map(Path::to_owned), ..layer })
}

/// An inaccessible file counts as existing, so that it is reported rather than skipped.
fn may_exist(path: &Path) -> bool {
    use std::io::ErrorKind::{InvalidFilename, NotADirectory, NotFound};
    !path.symlink_metadata().is_err_and(|cause| matches!(cause.kind(), NotFound | NotADirectory | InvalidFilename))
}

fn unknown(kind: &'static str, name: &str, origin: Origin, known: Vec<String>) -> Error {
    let nearest = nearest(name, known.iter().map(String::as_str)).unwrap_or_default().to_owned();
    Error::Unknown { kind, name: name.into(), origin, nearest, known: known.join(", ") }
}
