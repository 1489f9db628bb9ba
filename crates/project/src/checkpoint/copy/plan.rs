//! Lists what goes into a copy. It only reads folders; `files` does the copying.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::files::{self, Item, Relocation};

/// A folder with more entries or more bytes than these is worth an overlay. A smaller one is copied, which is nearly as
/// quick, and gives the box an ordinary folder.
const MANY_ENTRIES: usize = 500;
const MANY_BYTES: u64 = 16 << 20;

/// What to do with one file or folder.
#[derive(Clone, Copy, PartialEq)]
pub enum Choice {
    Copy,
    /// Copy it, with the project's path replaced by the copy's.
    Relocate,
    /// Make only an empty folder.
    Empty,
    Skip,
}

#[derive(Default)]
pub struct Plan {
    /// Each folder's source and target, parents first.
    folders: Vec<(PathBuf, PathBuf)>,
    items: Vec<Item>,
    /// What the user can't read, and the copy therefore lacks.
    pub unreadable: Vec<PathBuf>,
}

impl Plan {
    /// Adds `from`, and everything beneath it that `choose` accepts. Sockets, pipes and devices are left out.
    pub fn add(
        &mut self,
        from: &Path,
        to: &Path,
        mut choose: impl FnMut(&Path, fs::FileType) -> io::Result<Choice>,
    ) -> io::Result<()> {
        let top = from.symlink_metadata().map(|metadata| (from.to_owned(), to.to_owned(), metadata.file_type()));
        let mut waiting = Vec::from_iter(top);
        while let Some((from, to, kind)) = waiting.pop() {
            match choose(&from, kind)? {
                Choice::Skip => {}
                Choice::Empty => self.folders.push((from, to)),
                _ if kind.is_dir() => {
                    match fs::read_dir(&from) {
                        Ok(entries) => waiting.extend(entries.flatten().filter_map(|entry| {
                            Some((entry.path(), to.join(entry.file_name()), entry.file_type().ok()?))
                        })),
                        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
                            self.unreadable.push(from.clone())
                        }
                        Err(cause)
                            if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
                        {
                            continue;
                        }
                        Err(cause) => return Err(io::Error::new(cause.kind(), format!("{}: {cause}", from.display()))),
                    }
                    self.folders.push((from, to));
                }
                choice if kind.is_file() || kind.is_symlink() => {
                    self.items.push(Item {
                        from,
                        to,
                        is_link: kind.is_symlink(),
                        is_relocated: choice == Choice::Relocate,
                    });
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Copies what has been added since the last call, and returns how many files and links that was.
    pub fn copy(&mut self, relocation: &Relocation<'_>) -> io::Result<usize> {
        for (_, to) in &self.folders {
            fs::create_dir(to).or_else(|cause| if to.is_dir() { Ok(()) } else { Err(cause) })?;
        }
        let items = std::mem::take(&mut self.items);
        self.unreadable.extend(files::copy_all(&items, relocation)?);
        Ok(items.len())
    }

    /// Gives the folders their modes and times.
    pub fn finish(&self) -> io::Result<()> {
        let closed: BTreeSet<&PathBuf> = self.unreadable.iter().collect();
        let mut open = self.folders.iter().rev().filter(|(from, _)| !closed.contains(from));
        open.try_for_each(|(from, to)| files::finish_folder(from, to))
    }
}

/// Chooses the folders of one tree that get an overlay in place of a copy.
pub struct OverlayChooser<'a> {
    root: &'a Path,
    /// The overlay's upper folder, or `None` if no overlay can be mounted.
    upper: Option<PathBuf>,
    /// The last folder that was found to be small. The walk is depth first, so this saves measuring what is in it.
    small: Option<PathBuf>,
    /// The chosen folders, relative to `root`.
    pub chosen: Vec<String>,
}

impl<'a> OverlayChooser<'a> {
    pub fn new(root: &'a Path, upper: Option<PathBuf>) -> Self {
        Self { root, upper, small: None, chosen: Vec::new() }
    }

    pub fn choose(&mut self, folder: &Path) -> io::Result<Choice> {
        let name = folder.strip_prefix(self.root).ok().and_then(Path::to_str);
        let Some((upper, name)) = self.upper.as_ref().zip(name) else { return Ok(Choice::Copy) };
        if self.small.as_ref().is_some_and(|small| folder.starts_with(small)) {
            return Ok(Choice::Copy);
        }
        // The kernel can't change a file in an overlay if its owner or group is not the box's.
        let ids = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let is_own = folder
            .ancestors()
            .take_while(|it| *it != self.root)
            .all(|it| it.symlink_metadata().is_ok_and(|it| (it.uid(), it.gid()) == ids));
        match file_in_large(folder).filter(|_| is_own) {
            None => self.small = Some(folder.to_owned()),
            Some(file) if files::has_reflinks(&file, upper) => self.upper = None,
            Some(_) => {
                // With a folder in the upper layer, the overlay has one even after the user has removed theirs.
                fs::create_dir_all(upper.join(name))?;
                files::finish_folder(folder, &upper.join(name))?;
                self.chosen.push(name.to_owned());
                return Ok(Choice::Empty);
            }
        }
        Ok(Choice::Copy)
    }
}

/// If `folder` is large, returns one of its files, or the folder itself if none has been seen.
fn file_in_large(folder: &Path) -> Option<PathBuf> {
    let (mut waiting, mut entries, mut bytes, mut file) = (vec![folder.to_owned()], 0, 0, None);
    while let Some(next) = waiting.pop() {
        for entry in fs::read_dir(next).into_iter().flatten().flatten() {
            let Ok(metadata) = entry.metadata() else { continue };
            waiting.extend(metadata.is_dir().then(|| entry.path()));
            file = file.or_else(|| metadata.is_file().then(|| entry.path()));
            (entries, bytes) = (entries + 1, bytes + metadata.len());
            if entries > MANY_ENTRIES || bytes > MANY_BYTES {
                return file.or(Some(folder.to_owned()));
            }
        }
    }
    None
}
