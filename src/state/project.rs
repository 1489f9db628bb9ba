//! One project's folder within the state folder, which has its private home, its agents' folders and its logs.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::path::{Path, PathBuf};

use policy::Private;
use project::records::name_of;
use project::records::stored::StoredPath;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use sys::disk::{self, FileType};

use super::seeds;
use super::{Error, State, failed, make_folder, open_folder, stored};

const ROOT_FILE: &str = "root.json";

/// The state of a project, or of one of its private copies.
#[derive(Clone)]
pub struct Project {
    pub(super) state: State,
    pub(super) folder: PathBuf,
    /// The project's own folder, which has the logs. It differs from `folder` only for a copy.
    pub(super) shared: PathBuf,
    /// The project's root. It is `None` for a project that was found by listing the state folder.
    root: Option<PathBuf>,
}

/// Says which project a state folder is for, since its name has only a hash of the path.
#[derive(Serialize, Deserialize)]
struct RootRecord {
    root: StoredPath,
}

/// The mount points and links that runs have made in the private folders, to show granted paths there.
#[derive(Default, Serialize, Deserialize)]
struct MountPoints {
    /// The paths are relative to the project's state folder.
    #[serde(with = "stored::paths")]
    paths: BTreeSet<PathBuf>,
}

/// Marks the project's folders as in use until it is dropped.
pub struct ProjectLock(File);

impl ProjectLock {
    /// Tries to make the lock exclusive, and returns whether no other box is running. On success, no other box can
    /// start. On failure, this process no longer holds the lock at all.
    pub fn try_alone(&self) -> bool {
        self.0.try_lock().is_ok()
    }
}

impl State {
    /// Returns the state of the project at `root`. Nothing is created until it is needed.
    pub fn project(&self, root: &Path) -> Project {
        Project { root: Some(root.to_owned()), ..self.project_named(name_of(root).as_ref()) }
    }

    fn project_named(&self, name: &OsStr) -> Project {
        let folder = self.root.join("projects").join(name);
        Project { state: self.clone(), shared: folder.clone(), folder, root: None }
    }

    /// Returns every project that has a state folder.
    pub fn projects(&self) -> Vec<Project> {
        let names = disk::list(&self.root.join("projects")).unwrap_or_default();
        names.into_iter().map(|(name, _)| self.project_named(&name)).collect()
    }
}

impl Project {
    /// Returns the name of the project's state folder. It contains no dot.
    pub fn name(&self) -> String {
        self.shared.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn logs(&self) -> PathBuf {
        self.shared.join("logs")
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn is_copy(&self) -> bool {
        self.folder != self.shared
    }

    /// Returns the project's root, if it is known. The first release did not record it, but it is then one of the
    /// folders above those in `started_in`.
    pub fn root(&self, started_in: impl Iterator<Item = PathBuf>) -> Option<PathBuf> {
        let recorded = self.load::<RootRecord>(ROOT_FILE.as_ref()).ok().map(|record| record.root.into());
        let mut folders = recorded.into_iter().chain(started_in);
        folders.find_map(|folder| Some(folder.ancestors().find(|above| name_of(above) == self.name())?.to_owned()))
    }

    pub fn is_empty(&self) -> bool {
        disk::is_empty_folder(&self.folder) && self.copies().is_empty()
    }

    /// Removes the project's home, agents' folders, logs and checkpoints, and returns the folder that held them.
    /// Returns `None` if a box is using them.
    pub fn remove(&self) -> Result<Option<PathBuf>, Error> {
        let lock = open_folder(&self.folder)?;
        if lock.try_lock().is_err() {
            return Ok(None);
        }
        // The folder itself stays, since a launcher may be waiting for its lock.
        for (name, _) in disk::list(&self.folder).unwrap_or_default() {
            disk::remove_tree(&self.folder.join(&name));
            let _ = disk::remove(&self.folder.join(name));
        }
        Ok(Some(self.folder.clone()))
    }

    pub fn home(&self) -> PathBuf {
        self.folder.join("home")
    }

    /// Returns the path of the folder that holds the box's copy of one of the user's git config files.
    pub fn git_config(&self, name: &str) -> PathBuf {
        self.folder.join("git").join(name)
    }

    /// Returns the path of one of an agent's folders, which `number` counts from 0. Runs with an API key get separate
    /// folders, so that they never see the login of another run.
    pub fn agent(&self, name: &str, with_key: bool, number: usize) -> PathBuf {
        let kind = if with_key { "key" } else { "login" };
        self.folder.join("agents").join(name).join(if number == 0 { kind.into() } else { format!("{kind}-{number}") })
    }

    /// Makes the private folders, copies their seeds in, and marks them as in use. `mount_points` are the mount points
    /// and links that this run will make in them.
    pub fn enter(&self, private: &[Private], mount_points: &[PathBuf]) -> Result<ProjectLock, Error> {
        let project_lock = ProjectLock(open_folder(&self.folder)?);
        let needed = mount_points.iter().flat_map(|path| path.strip_prefix(&self.folder)).map(Path::to_owned).collect();
        // A helper job has no private folder, and leaves those of the other boxes as they are.
        if !private.is_empty() {
            self.update_mount_points(needed, project_lock.try_alone(), private)?;
        }
        project_lock.0.lock_shared().map_err(failed(&self.folder))?;
        if let Some(root) = self.root.as_deref().filter(|_| !self.is_copy() && !self.folder.join(ROOT_FILE).exists()) {
            // Only `clean` reads this, so it is not worth a flush, or a failed run.
            let record = stored::encode(&RootRecord { root: root.into() });
            let _ = record.and_then(|bytes| std::fs::write(self.folder.join(ROOT_FILE), bytes));
        }
        for folder in private {
            make_folder(&folder.stored)?;
            folder.seeds.iter().try_for_each(|(name, content)| seeds::copy(&folder.stored, name, content))?;
        }
        Ok(project_lock)
    }

    /// Returns true only the first time that this project has the notice.
    pub fn is_new_notice(&self, notice: &str) -> bool {
        let (folder, digest) = (self.folder.join("notices"), Sha256::digest(notice));
        let made = disk::make_folder(&folder)
            .map_err(Into::into)
            .and_then(|()| File::create_new(folder.join(hex::encode(&digest[..12]))));
        !made.is_err_and(|cause| cause.kind() == std::io::ErrorKind::AlreadyExists)
    }

    /// Records the `needed` mount points, and removes those of earlier grants, which would look like empty files in the
    /// box. They are removed only if this run is `alone`, because removing a mount point ends another box's mount.
    fn update_mount_points(&self, needed: BTreeSet<PathBuf>, alone: bool, private: &[Private]) -> Result<(), Error> {
        let record = self.folder.join("fixtures.json");
        if stored::load::<MountPoints>(&record)?.paths == needed {
            return Ok(());
        }
        let _lock = self.state.lock()?;
        let mut mount_points: MountPoints = stored::load(&record)?;
        if alone {
            for stale in std::mem::take(&mut mount_points.paths).difference(&needed) {
                self.remove_if_empty(&self.folder.join(stale), private);
            }
        }
        mount_points.paths.extend(needed);
        stored::save(&record, &mount_points)
    }

    /// Removes an old mount point unless it has content, and then the empty folders above it within the private folder.
    fn remove_if_empty(&self, path: &Path, private: &[Private]) {
        let has_content = |stat| disk::type_of(&stat) == FileType::RegularFile && stat.st_size > 0;
        if !disk::stat(path).is_ok_and(has_content) {
            let is_inside = |above: &&Path| *above != self.folder && private.iter().all(|own| own.stored != *above);
            let _ = path.ancestors().take_while(is_inside).try_for_each(disk::remove);
        }
    }
}

/// These load and save files that a helper job's box can reach, so they follow no link. `name` is the file's path
/// within the project's state folder.
impl Project {
    pub fn load<T: serde::de::DeserializeOwned>(&self, name: &Path) -> Result<T, Error> {
        let path = self.folder.join(name);
        stored::decode(&path, &disk::read(&path, disk::SMALL_FILE).map_err(failed(&path))?)
    }

    pub fn save(&self, name: &Path, content: &impl Serialize) -> Result<(), Error> {
        stored::save(&self.folder.join(name), content)
    }
}
