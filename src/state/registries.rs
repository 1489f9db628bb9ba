//! Caches the package registries that the user's tools have reported, and copies those tools' settings into the private
//! home.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use sys::disk;

use super::{Error, Project, State, failed, make_folder, open_folder, stored};

const MAX_ANSWERS: usize = 100;
/// The first line of each copied file. It distinguishes a copy from a file that a box wrote for itself.
const HEADER: &str = "ralph-box copies this from the host's settings at each launch.";

#[derive(Default, Serialize, Deserialize)]
struct Answers {
    /// The newest answer comes first.
    answers: Vec<Answer>,
}

/// The registry hosts that one tool reported.
#[derive(Serialize, Deserialize)]
struct Answer {
    /// A digest of everything that the answer depends on.
    key: String,
    hosts: BTreeSet<String>,
}

impl State {
    /// Returns the cached hosts for one of the `keys`, if there are any.
    pub fn registries(&self, keys: &[String]) -> Result<Option<BTreeSet<String>>, Error> {
        let Answers { answers } = stored::load(&self.root.join("registries/answers.json"))?;
        Ok(answers.into_iter().find(|answer| keys.contains(&answer.key)).map(|answer| answer.hosts))
    }

    /// Keeps other launchers from asking a tool until the result is dropped. This is a separate lock because the tool
    /// runs in a box, whose launch would wait forever for the state folder's own lock.
    pub fn lock_registries(&self) -> Result<File, Error> {
        let path = self.root.join("registries");
        let folder = open_folder(&path)?;
        folder.lock().map_err(failed(&path))?;
        Ok(folder)
    }

    /// Caches the hosts for `key`. The caller must hold the lock from [`Self::lock_registries`].
    pub fn save_registries(&self, key: String, hosts: BTreeSet<String>) -> Result<(), Error> {
        let record = self.root.join("registries/answers.json");
        let Answers { mut answers } = stored::load(&record)?;
        answers.insert(0, Answer { key, hosts });
        answers.truncate(MAX_ANSWERS);
        stored::save(&record, &Answers { answers })
    }
}

impl Project {
    /// Writes `text` at the path `relative` in the private home, or removes an earlier copy if `text` is `None`.
    pub fn copy_settings(&self, relative: &Path, text: Option<&str>) -> Result<(), Error> {
        let is_xml = relative.extension().is_some_and(|extension| extension == "xml");
        let header = if is_xml { format!("<!-- {HEADER} -->\n") } else { format!("# {HEADER}\n") };
        let (home, wanted) = (self.home(), text.map(|text| format!("{header}{text}").into_bytes()));
        let path = home.join(relative);
        let present = disk::read(&path, disk::SMALL_FILE).ok().filter(|bytes| bytes.starts_with(header.as_bytes()));
        match wanted {
            _ if wanted == present => Ok(()),
            None => disk::remove(&path).map_err(failed(&path)),
            Some(bytes) => {
                make_folder(&home)?;
                make_parents(&home, relative).and_then(|()| disk::replace(&path, &bytes)).map_err(failed(&path))
            }
        }
    }
}

/// Creates the folders above `relative`. It follows no link, because a box can plant links in the home.
pub(super) fn make_parents(home: &Path, relative: &Path) -> io::Result<()> {
    let flags = disk::HANDLE | OFlags::DIRECTORY;
    let mut folder = disk::open(home, flags)?;
    for name in relative.parent().into_iter().flatten() {
        rustix::fs::mkdirat(&folder, name, Mode::RWXU).or_else(disk::ignore_exists)?;
        folder = disk::open_at(&folder, name.as_ref(), flags)?;
    }
    Ok(())
}
