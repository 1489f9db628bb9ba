//! One project's share of the state: its home and its agents' folders.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Error, State, failed, make_folder, open_folder, stored};
use crate::disk::{self, FileType};
use crate::policy::Private;

pub struct Project {
    state: State,
    folder: PathBuf,
}

/// What runs have put in the private folders to show granted paths there.
#[derive(Default, Serialize, Deserialize)]
struct Fixtures {
    /// Relative to the project's state folder.
    #[serde(with = "stored::paths")]
    paths: BTreeSet<PathBuf>,
}

/// Marks the project's folders as in use until it is dropped.
pub struct Tenancy(File);

impl Tenancy {
    /// Keeps other boxes from starting, if none is running. Otherwise it gives up this one's claim.
    pub fn try_alone(&self) -> bool {
        self.0.try_lock().is_ok()
    }
}

impl State {
    /// Creates nothing yet.
    pub fn project(&self, root: &Path) -> Project {
        let name = root.file_name().unwrap_or_default().to_string_lossy();
        let name: String = name.chars().filter(|letter| letter.is_ascii_alphanumeric()).take(32).collect();
        let digest = Sha256::digest(root.as_os_str().as_encoded_bytes());
        let digest: String = digest.iter().take(12).map(|byte| format!("{byte:02x}")).collect();
        Project { state: self.clone(), folder: self.root.join("projects").join(format!("{name}-{digest}")) }
    }
}

impl Project {
    pub fn home(&self) -> PathBuf {
        self.folder.join("home")
    }

    /// Runs with an API key have a folder apart, so that they never see the login of a run beside them.
    pub fn agent(&self, name: &str, with_key: bool) -> PathBuf {
        self.folder.join("agents").join(name).join(if with_key { "key" } else { "login" })
    }

    /// Makes the private folders. `fixtures` are the mount points and links that this run will put in them.
    pub fn enter(&self, private: &[Private], fixtures: &[PathBuf]) -> Result<Tenancy, Error> {
        let tenancy = Tenancy(open_folder(&self.folder)?);
        let needed = fixtures.iter().flat_map(|path| path.strip_prefix(&self.folder)).map(Path::to_owned).collect();
        self.track(needed, tenancy.try_alone(), private)?;
        tenancy.0.lock_shared().map_err(failed(&self.folder))?;
        for folder in private {
            make_folder(&folder.stored)?;
            for (name, content) in &folder.seeds {
                // Whatever is in its place, the box's agent put it there.
                let created =
                    disk::open_file(&folder.stored.join(name), OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL);
                created.map_or(Ok(()), |mut file| file.write_all(content)).map_err(failed(&folder.stored))?;
            }
        }
        Ok(tenancy)
    }

    /// Removes the fixtures of grants that are not given any more, which would pass for empty files. It must wait
    /// until no box is running, since removing a mount point ends the mount.
    fn track(&self, needed: BTreeSet<PathBuf>, alone: bool, private: &[Private]) -> Result<(), Error> {
        let record = self.folder.join("fixtures.json");
        if stored::load::<Fixtures>(&record)?.paths == needed {
            return Ok(());
        }
        let _lock = self.state.lock()?;
        let mut fixtures: Fixtures = stored::load(&record)?;
        if alone {
            for stale in std::mem::take(&mut fixtures.paths).difference(&needed) {
                self.remove_if_empty(&self.folder.join(stale), private);
            }
        }
        fixtures.paths.extend(needed);
        stored::save(&record, &fixtures)
    }

    fn remove_if_empty(&self, path: &Path, private: &[Private]) {
        let has_content = |stat| disk::type_of(&stat) == FileType::RegularFile && stat.st_size > 0;
        if !disk::stat(path).is_ok_and(has_content) {
            let is_inside = |above: &&Path| *above != self.folder && private.iter().all(|own| own.stored != *above);
            let _ = path.ancestors().take_while(is_inside).try_for_each(disk::remove);
        }
    }
}
