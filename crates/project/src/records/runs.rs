//! Keeps a record of each run, from before its box starts until after its last sweep. A record that outlives its
//! launcher shows that the run crashed.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use sys::disk;

use super::{Error, Records, failed, make_folder, stored};

/// The state of the guarded files when a run started.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Baseline {
    /// The paths that the box could write.
    #[serde(with = "stored::paths")]
    pub writable: BTreeSet<PathBuf>,
    /// The guarded files that existed.
    #[serde(with = "stored::paths")]
    pub existing: BTreeSet<PathBuf>,
    /// The guarded files that the box could change directly, and whose originals the run has kept.
    #[serde(default, with = "stored::paths")]
    pub kept: BTreeSet<PathBuf>,
    /// The digest of each path in `kept`, in the same order.
    #[serde(default)]
    pub digests: Vec<String>,
}

impl Baseline {
    /// Returns whether the box may have created the guarded file at `path`.
    pub fn may_have_made(&self, path: &Path) -> bool {
        !self.existing.contains(path) && path.ancestors().skip(1).any(|above| self.writable.contains(above))
    }
}

/// The record of a run in progress. It stays locked for as long as the launcher lives.
pub struct Run {
    path: PathBuf,
    _lock: File,
}

impl Run {
    /// Returns the path of the record, which identifies this run to [`Crash::is_of`].
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the folder in which to keep the originals of the guarded files that may have to be put back.
    pub fn originals(&self) -> PathBuf {
        originals(&self.path)
    }

    /// Removes the record. Call it when the last sweep is done, or if the command never started.
    pub fn close(self) {
        let _ = std::fs::remove_dir_all(self.originals());
        let _ = std::fs::remove_file(&self.path);
    }
}

/// The record of a run whose launcher ended without closing it.
#[derive(Clone)]
pub struct Crash {
    path: PathBuf,
    /// It is `None` if the record is damaged, as after a power cut.
    pub baseline: Option<Baseline>,
}

impl Crash {
    pub fn is_of(&self, run: &Path) -> bool {
        self.path == run
    }

    /// Returns the folder with the run's originals, if it kept any.
    pub fn originals(&self) -> Option<PathBuf> {
        Some(originals(&self.path)).filter(|folder| folder.exists())
    }

    /// Accepts `paths` as they are now. The record stays, but from now on lists them as files that existed at the start
    /// and that the box could not change.
    pub fn accept(self, paths: &[PathBuf]) -> Result<(), Error> {
        let Some(mut baseline) = self.baseline.filter(|_| !paths.is_empty()) else { return Ok(()) };
        let kept = baseline.kept.into_iter().zip(baseline.digests);
        (baseline.kept, baseline.digests) = kept.filter(|(path, _)| !paths.contains(path)).unzip();
        baseline.existing.extend(paths.iter().cloned());
        stored::save(&self.path, &baseline)
    }

    /// Removes the record and its originals.
    pub fn dismiss(self) -> Result<(), Error> {
        let _ = self.originals().map(std::fs::remove_dir_all);
        match std::fs::remove_file(&self.path) {
            Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => Err(failed(&self.path)(cause)),
            _ => Ok(()),
        }
    }
}

fn originals(record: &Path) -> PathBuf {
    record.with_extension("kept")
}

impl Records {
    pub fn begin_run(&self, baseline: &Baseline) -> Result<Run, Error> {
        let folder = self.root.join("runs");
        make_folder(&folder)?;
        let draft = folder.join(disk::unique_suffix());
        let path = folder.join(format!("run{}.json", disk::unique_suffix()));
        // The file is locked before it gets its final name, so that no other launcher mistakes it for a crash.
        let write = || {
            let mut file = disk::open_file(&draft, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
            file.lock()?;
            file.write_all(&stored::encode(baseline)?)?;
            std::fs::rename(&draft, &path).map(|()| file)
        };
        let lock = write().inspect_err(|_| drop(std::fs::remove_file(&draft))).map_err(failed(&folder))?;
        Ok(Run { path, _lock: lock })
    }

    /// Returns the records that no launcher has locked.
    pub fn crashes(&self) -> Result<Vec<Crash>, Error> {
        let folder = self.root.join("runs");
        let entries = match disk::list(&folder) {
            Err(rustix::io::Errno::NOENT) => return Ok(Vec::new()),
            listed => listed.map_err(failed(&folder))?,
        };
        let mut crashes = Vec::new();
        for path in entries.into_iter().map(|(name, _)| folder.join(name)) {
            let is_record = path.extension().is_some_and(|extension| extension == "json");
            if is_record && File::open(&path).is_ok_and(|file| file.try_lock_shared().is_ok()) {
                match stored::load(&path) {
                    Err(Error::Damaged { .. }) => crashes.push(Crash { path, baseline: None }),
                    loaded => crashes.push(Crash { baseline: Some(loaded?), path }),
                }
            }
        }
        Ok(crashes)
    }
}
