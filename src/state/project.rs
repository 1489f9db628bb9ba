//! One project's share of the state: its home and its agents' folders.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use policy::Private;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use sys::disk::{self, FileType};

use super::{Error, State, failed, make_folder, open_folder, stored};

pub struct Project {
    pub(super) state: State,
    pub(super) folder: PathBuf,
}

/// What runs have put in the private folders to show granted paths there.
#[derive(Default, Serialize, Deserialize)]
struct MountPoints {
    /// Relative to the project's state folder.
    #[serde(with = "stored::paths")]
    paths: BTreeSet<PathBuf>,
}

/// Marks the project's folders as in use until it is dropped.
pub struct ProjectLock(File);

impl ProjectLock {
    /// Keeps other boxes from starting, if none is running. Otherwise it gives up this one's claim.
    pub fn try_alone(&self) -> bool {
        self.0.try_lock().is_ok()
    }
}

impl State {
    /// Creates nothing yet.
    pub fn project(&self, root: &Path) -> Project {
        Project { state: self.clone(), folder: self.root.join("projects").join(project::records::name_of(root)) }
    }

    pub fn projects(&self) -> Vec<Project> {
        let folder = self.root.join("projects");
        let names = disk::list(&folder).unwrap_or_default();
        names.into_iter().map(|(name, _)| Project { state: self.clone(), folder: folder.join(name) }).collect()
    }
}

impl Project {
    /// Its folder's name, which has no dot.
    pub fn name(&self) -> String {
        self.folder.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn logs(&self) -> PathBuf {
        self.folder.join("logs")
    }

    pub fn is_empty(&self) -> bool {
        disk::is_empty_folder(&self.folder)
    }

    /// Removes its home, agents' folders, logs and checkpoints. `None` if a box is using them.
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

    /// Runs with an API key have a folder apart, so that they never see the login of a run beside them.
    /// `number` counts the agent's folders from 0.
    pub fn agent(&self, name: &str, with_key: bool, number: usize) -> PathBuf {
        let kind = if with_key { "key" } else { "login" };
        self.folder.join("agents").join(name).join(if number == 0 { kind.into() } else { format!("{kind}-{number}") })
    }

    /// Makes the private folders. `fixtures` are the mount points and links that this run will put in them.
    pub fn enter(&self, private: &[Private], mount_points: &[PathBuf]) -> Result<ProjectLock, Error> {
        let project_lock = ProjectLock(open_folder(&self.folder)?);
        let needed = mount_points.iter().flat_map(|path| path.strip_prefix(&self.folder)).map(Path::to_owned).collect();
        self.update_mount_points(needed, project_lock.try_alone(), private)?;
        project_lock.0.lock_shared().map_err(failed(&self.folder))?;
        for folder in private {
            make_folder(&folder.stored)?;
            folder.seeds.iter().try_for_each(|(name, content)| copy_seed(&folder.stored, name, content))?;
            if folder.stored == self.home() {
                remove_old_seeds(folder);
            }
        }
        Ok(project_lock)
    }

    /// Removes the fixtures of grants that are not given any more, which would pass for empty files. It must wait
    /// until no box is running, since removing a mount point ends the mount.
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

    fn remove_if_empty(&self, path: &Path, private: &[Private]) {
        let has_content = |stat| disk::type_of(&stat) == FileType::RegularFile && stat.st_size > 0;
        if !disk::stat(path).is_ok_and(has_content) {
            let is_inside = |above: &&Path| *above != self.folder && private.iter().all(|own| own.stored != *above);
            let _ = path.ancestors().take_while(is_inside).try_for_each(disk::remove);
        }
    }
}

/// Puts a seed in `folder`, unless the same one was put there before: then what is there is the box's own work.
fn copy_seed(folder: &Path, name: &Path, content: &[u8]) -> Result<(), Error> {
    let (file, record, digest) = (folder.join(name), seed_records(folder).join(name), Sha256::digest(content));
    let is_copied = disk::read(&record, disk::SMALL_FILE).is_ok_and(|last| last == digest.as_slice());
    let copy = || disk::make_folder(file.parent().unwrap_or(folder)).is_ok() && disk::replace(&file, content).is_ok();
    // A box may have put a folder in the file's place, which harms only its own work.
    if (is_copied && disk::kind(&file).is_some()) || !copy() {
        return Ok(());
    }
    make_folder(record.parent().unwrap_or(folder))?;
    disk::replace(&record, &digest).map_err(failed(&record))
}

/// Removes the copies of files that the user has removed or denied since an earlier run.
fn remove_old_seeds(folder: &Private) {
    let (records, mut waiting) = (seed_records(&folder.stored), vec![PathBuf::new()]);
    while let Some(inner) = waiting.pop() {
        for (name, kind) in disk::list(&records.join(&inner)).unwrap_or_default() {
            let name = inner.join(name);
            if kind == FileType::Directory {
                waiting.push(name);
            } else if folder.seeds.iter().all(|(seed, _)| *seed != name) {
                let _ = (disk::remove(&folder.stored.join(&name)), disk::remove(&records.join(&name)));
            }
        }
    }
}

/// It holds a digest of each seed. It is beside the folder, out of the box's reach.
fn seed_records(folder: &Path) -> PathBuf {
    folder.with_extension("seeds")
}

/// For a file that a box of ralph-box's own can reach. `name` is its path in the project's state folder.
impl Project {
    pub fn load<T: serde::de::DeserializeOwned>(&self, name: &Path) -> Result<T, Error> {
        let path = self.folder.join(name);
        stored::decode(&path, &disk::read(&path, disk::SMALL_FILE).map_err(failed(&path))?)
    }

    pub fn save(&self, name: &Path, content: &impl Serialize) -> Result<(), Error> {
        stored::save(&self.folder.join(name), content)
    }
}
