//! The fuzz targets for the files in a project that a box can write and the launcher reads.

mod scan;

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use policy::{Keys, NO_VALUE};
use sys::disk;

pub use self::scan::scan;
use crate::git::{Config, Indexes, Repository};

/// A temporary folder, in memory where the system allows. Dropping it removes it, whatever modes were set in it.
struct TempFolder(PathBuf);

impl TempFolder {
    fn new() -> Self {
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        Self(folder.keep().canonicalize().unwrap())
    }
}

impl Drop for TempFolder {
    fn drop(&mut self) {
        disk::remove_tree(&self.0);
    }
}

/// Whether `path` is `root` or lies beneath it, with no `..` on the way.
fn is_within(root: &Path, path: &Path) -> bool {
    path.strip_prefix(root).is_ok_and(|rest| rest.components().all(|part| matches!(part, Component::Normal(_))))
}

/// Reads the input as the index of a repository, once with each hash, and asks for every kind of path in it.
pub fn index(bytes: &[u8]) {
    let temp = TempFolder::new();
    let root = &temp.0;
    fs::create_dir(root.join(".git")).unwrap();
    fs::create_dir(root.join("a")).unwrap();
    fs::write(root.join(".git/index"), bytes).unwrap();
    for hash in ["sha1", "sha256"] {
        fs::write(root.join(".git/config"), format!("[extensions]\nobjectformat = {hash}\n")).unwrap();
        let (repository, mut indexes) = (Repository::at(root).unwrap(), Indexes::default());
        let submodules = indexes.submodules(&repository).unwrap_or_default().to_vec();
        let folders = indexes.manifest_folders(&repository, &["go.mod".into(), "*".into()]).to_vec();
        let files: Vec<PathBuf> = indexes.tracked_from(&root.join("a")).into_iter().map(|(file, _)| file).collect();
        for (paths, start) in [(&submodules, root), (&folders, root), (&files, &root.join("a"))] {
            let mut size = 0;
            for path in paths.iter().map(|path| root.join(path)) {
                assert!(is_within(start, &path), "{path:?} leads out of {start:?}");
                assert!(!path.as_os_str().as_bytes().contains(&0), "git would read only the start of {path:?}");
                size += path.strip_prefix(root).unwrap().as_os_str().len();
            }
            assert!(size <= 64 * bytes.len(), "the paths take {size} bytes");
        }
        for file in files.iter().take(4) {
            let _ = (indexes.tracked(file), indexes.holds(file, b""));
        }
    }
}

/// The input has up to four parts between zero bytes: a config file, a second file whose keys are written into the
/// first, and a raw key and value to write into it.
pub fn gitconfig(bytes: &[u8]) {
    let mut parts = bytes.splitn(4, |&byte| byte == 0);
    let [file, other_file, raw_key, raw_value] = std::array::from_fn(|_| parts.next().unwrap_or_default());
    if let Some(config) = Config::parse(bytes) {
        let _ = (config.has_ssh_remote(&config), config.relative_paths("core.hookspath").count());
    }
    let Some(keys) = Config::keys(file) else {
        return assert_eq!(Config::with_keys(file, &Keys::new()), None, "a file that was refused is edited");
    };
    assert_both_readers_agree(file, &keys);
    assert_eq!(Config::with_keys(file, &keys).as_deref(), Some(file), "writing the same values changes the text");

    // Any key and value that can be read can also be written, and any key can be removed.
    let mut changes = Config::keys(other_file).unwrap_or_default();
    for key in keys.keys().skip(bytes.len() % 2).step_by(2) {
        changes.entry(key.clone()).or_default();
    }
    assert!(edit(file, &keys, changes), "a valid edit is refused");
    // These may be refused, but must never change another key.
    let value = OsString::from(OsStr::from_bytes(raw_value));
    edit(file, &keys, Keys::from([(String::from_utf8_lossy(raw_key).into_owned(), vec![value])]));
}

/// The lenient reader finds the hooks and includes to guard, so it must miss no value that the strict one finds.
fn assert_both_readers_agree(file: &[u8], keys: &Keys) {
    let mut found = Keys::new();
    for (key, value) in Config::parse(file).expect("only the strict reader accepts the file").entries {
        found.entry(key).or_default().push(value);
    }
    let mut expected = keys.clone();
    expected.values_mut().flatten().filter(|value| *value == NO_VALUE).for_each(OsString::clear);
    assert_eq!(found, expected, "the readers differ");
}

/// Writes `changes` into `file`, which holds `keys`, and reads the result back. Returns false if the editor refuses.
fn edit(file: &[u8], keys: &Keys, changes: Keys) -> bool {
    let Some(edited) = Config::with_keys(file, &changes) else { return false };
    let mut expected = keys.clone();
    expected.extend(changes);
    expected.retain(|_, values| !values.is_empty());
    assert_eq!(Config::keys(&edited).as_ref(), Some(&expected));
    assert_both_readers_agree(&edited, &expected);
    true
}
