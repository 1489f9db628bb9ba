//! The folders of a project's private copies, with their records and locks.
//!
//! A copy exists exactly while its folder has a record. The record is written last and removed first, so a folder
//! without one is only what a killed command has left.

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use policy::Tier;
use project::checkpoint::copy::{self, AppliedCommits, Overlays};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use sys::disk;

use super::{Error, Project, failed, make_folder, stored};

/// The folder in the home for the files of copies that boxes see at their own paths. The default policy hides it.
pub const IN_SIGHT: &str = "ralph-box-copies";
const RECORD: &str = "copy.json";
const STATUS: &str = "status.json";
/// The paths that the status depends on, with a NUL between them.
const STATUS_PATHS: &str = "status.paths";

/// One copy, which need not exist.
#[derive(Clone)]
pub struct PrivateCopy {
    pub name: String,
    /// The copy's own state: its home, its agents' folders, its loop and its checkpoints.
    pub state: Project,
}

/// What the launcher remembers about a copy. The paths are relative to the project's root.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CopyRecord {
    pub created: String,
    /// Whether its generated files name the copy's own path, because it was made for a box without mounts.
    pub is_relocated: bool,
    pub overlays: Overlays,
    /// The user has been told of their changes to the overlaid folders up to this time.
    pub overlays_checked: Option<SystemTime>,
    /// The secrets and denied paths that it was made without.
    #[serde(with = "stored::paths")]
    pub left_out: BTreeSet<PathBuf>,
    /// The paths that were denied in its last run.
    #[serde(with = "stored::paths")]
    pub denied: BTreeSet<PathBuf>,
    /// The paths that were read-only in its last run.
    #[serde(with = "stored::paths")]
    pub read_only: BTreeSet<PathBuf>,
    /// The secrets that `--auth` has put into it. The next run without that flag takes them out again.
    #[serde(with = "stored::paths")]
    pub lent: BTreeSet<PathBuf>,
    pub applied: Vec<AppliedCommits>,
    /// The checkpoint from before an apply that has begun to change the project, and has not ended.
    pub unfinished: Option<u32>,
    /// Its digest when `apply --branch` last saved all its work.
    pub saved_digest: Option<String>,
}

impl CopyRecord {
    /// The paths that the copy's work may not change in the project, each with the tier that it had in the copy.
    pub fn rules(&self) -> Vec<(PathBuf, Tier)> {
        let denied = self.left_out.union(&self.denied).map(|path| (path.clone(), Tier::Denied));
        denied.chain(self.read_only.iter().map(|path| (path.clone(), Tier::ReadOnly))).collect()
    }
}

/// How much has changed in a copy. This is a cache, which holds until a file in the copy changes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CopyStatus {
    pub files: usize,
    pub commits: u64,
    /// The number of other branches and stashes with new commits, and of things that no apply can bring.
    pub others: usize,
    pub ignored_folders: BTreeSet<PathBuf>,
}

/// Keeps every other box, apply and drop away from a copy until it is dropped.
pub struct CopyLock {
    _file: File,
    path: PathBuf,
}

impl Drop for CopyLock {
    fn drop(&mut self) {
        let _ = disk::remove(&self.path);
    }
}

impl Project {
    /// The copies are not in the project's state folder, because the layers of an overlay may not contain each other.
    fn copies_folder(&self) -> PathBuf {
        self.state.root.join("copies").join(self.name())
    }

    /// `name` must be a single component, without a dot.
    pub fn copy(&self, name: &str) -> PrivateCopy {
        let mut state = self.clone();
        state.folder = self.copies_folder().join(name);
        PrivateCopy { name: name.into(), state }
    }

    /// Lists the copies by name, including the folders that killed commands have left.
    pub fn copy_folders(&self) -> Vec<PrivateCopy> {
        let names =
            disk::list(&self.copies_folder()).unwrap_or_default().into_iter().flat_map(|(name, _)| name.into_string());
        let names: BTreeSet<String> = names.filter(|name| !name.contains('.')).collect();
        names.iter().map(|name| self.copy(name)).collect()
    }

    pub fn copies(&self) -> Vec<PrivateCopy> {
        self.copy_folders().into_iter().filter(PrivateCopy::exists).collect()
    }
}

impl PrivateCopy {
    pub fn folder(&self) -> &Path {
        &self.state.folder
    }

    /// The folder that stands in for the project's root.
    pub fn files(&self) -> PathBuf {
        copy::files_folder(self.folder())
    }

    /// Makes the folder for the files of a new copy in `home`, if its path in the state folder would have a dot folder.
    /// A box without mounts sees that path, and web servers and linters skip whatever lies below such a folder.
    pub fn keep_files_in_sight(&self, home: &Path, _: &CopyLock) -> Result<(), Error> {
        let has_dot = |path: &Path| path.iter().any(|name| name.as_encoded_bytes().starts_with(b"."));
        let project = self.folder().parent().and_then(Path::file_name).unwrap_or_default();
        let parent = home.join(IN_SIGHT).join(project.to_string_lossy().trim_start_matches('.'));
        let (link, files) = (self.folder().join(copy::FILES), parent.join(&self.name));
        // What is there already belongs to another state folder, or to the user.
        if !has_dot(&link) || has_dot(&files) || files.symlink_metadata().is_ok() || disk::make_folder(&parent).is_err()
        {
            return Ok(());
        }
        disk::set_mode(&parent, Mode::RWXU).map_err(failed(&parent))?;
        // The link comes first, so that `remove` finds what a killed command has left.
        std::os::unix::fs::symlink(&files, &link).map_err(failed(&link))?;
        disk::make_folder(&files).map_err(failed(&files))
    }

    pub fn exists(&self) -> bool {
        // The user may have deleted the files by hand.
        disk::kind(&self.folder().join(RECORD)).is_some()
            && !disk::stat(&self.files()).is_err_and(|it| it == Errno::NOENT)
    }

    pub fn record(&self) -> Result<CopyRecord, Error> {
        let path = self.folder().join(RECORD);
        stored::decode(&path, &std::fs::read(&path).map_err(failed(&path))?)
    }

    pub fn save(&self, record: &CopyRecord) -> Result<(), Error> {
        stored::save(&self.folder().join(RECORD), record)
    }

    /// Returns the cached status, the paths that it depends on, and the change time of its file.
    pub fn status(&self) -> Option<(CopyStatus, Vec<u8>, (i64, i64))> {
        let path = self.folder().join(STATUS);
        let (file, bytes) = (path.metadata().ok()?, std::fs::read(&path).ok()?);
        let paths = std::fs::read(self.folder().join(STATUS_PATHS)).ok()?;
        Some((stored::decode(&path, &bytes).ok()?, paths, (file.ctime(), file.ctime_nsec())))
    }

    /// Call this only while no box can change the copy. A failure costs the next command some time, and nothing else.
    pub fn save_status(&self, status: &CopyStatus, paths: &[u8], _: &CopyLock) {
        let _ = std::fs::write(self.folder().join(STATUS_PATHS), paths)
            .and_then(|()| std::fs::write(self.folder().join(STATUS), stored::encode(status)?));
    }

    pub fn forget_status(&self) {
        let _ = disk::remove(&self.folder().join(STATUS));
    }

    /// Returns `None` if the copy is in use.
    pub fn lock(&self) -> Result<Option<CopyLock>, Error> {
        let path = self.folder().with_extension("lock");
        make_folder(path.parent().unwrap_or(&path))?;
        loop {
            let file = disk::open_file(&path, OFlags::WRONLY | OFlags::CREATE).map_err(failed(&path))?;
            match file.try_lock() {
                // The last holder may have removed the file since we opened it.
                Ok(()) if file.metadata().map_err(failed(&path))?.nlink() == 0 => {}
                Ok(()) => return Ok(Some(CopyLock { _file: file, path })),
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(cause)) => return Err(failed(&path)(cause)),
            }
        }
    }

    /// Removes the copy, or what is left of one.
    pub fn remove(&self, _: &CopyLock) -> Result<(), Error> {
        let record = self.folder().join(RECORD);
        disk::remove(&record)
            .or_else(|cause| if disk::means_absent(cause) { Ok(()) } else { Err(cause) })
            .map_err(failed(&record))?;
        let files = self.files();
        if !files.starts_with(self.folder()) && disk::is_folder(&files) {
            disk::remove_tree(&files);
            if files.exists() {
                std::fs::remove_dir_all(&files).map_err(failed(&files))?;
            }
            // These go only if they are empty.
            files.ancestors().skip(1).take(2).for_each(|above| _ = std::fs::remove_dir(above));
        }
        disk::remove_tree(self.folder());
        // Another try gives the cause.
        if self.folder().exists() {
            std::fs::remove_dir_all(self.folder()).map_err(failed(self.folder()))
        } else {
            Ok(())
        }
    }
}
