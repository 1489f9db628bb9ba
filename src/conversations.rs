//! Copies one conversation between the host's agent and a box's. No other crosses the box's edge.

use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use globset::Glob;
use sys::disk::{self, FileType};

use crate::config::agent::Conversations;

const ID_LENGTH: usize = 36;
const MAX_BYTES: u64 = 1 << 30;

/// Whether `word` is a UUID.
pub fn is_id(word: &str) -> bool {
    word.len() == ID_LENGTH
        && word.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && word.chars().all(|it| it == '-' || it.is_ascii_hexdigit())
}

/// Lists the conversations in an agent's `folder`, each with its id and its path in that folder. It follows no link.
pub fn list(folder: &Path, conversations: &Conversations) -> Vec<(String, PathBuf)> {
    let mut found = vec![(PathBuf::new(), FileType::Directory)];
    for pattern in conversations.files.as_str().split('/').filter_map(|part| Glob::new(part).ok()) {
        let pattern = pattern.compile_matcher();
        let within = |(path, _): (PathBuf, FileType)| {
            let entries = disk::list(&folder.join(&path)).unwrap_or_default().into_iter();
            entries
                .filter(|(name, _)| pattern.is_match(name))
                .map(|(name, kind)| (path.join(name), kind))
                .collect::<Vec<_>>()
        };
        found = found.into_iter().filter(|(_, kind)| *kind == FileType::Directory).flat_map(within).collect();
    }
    let id_of = |path: &Path| {
        let stem = path.file_stem()?.to_str()?;
        stem.get(stem.len().checked_sub(ID_LENGTH)?..).filter(|id| is_id(id)).map(String::from)
    };
    let files = found.into_iter().filter(|(_, kind)| *kind == FileType::RegularFile);
    files.filter_map(|(path, _)| Some((id_of(&path)?, path))).collect()
}

/// Returns the id of the conversation that was changed last, if that was after `start`.
pub fn newest_since(folder: &Path, conversations: &Conversations, start: SystemTime) -> Option<String> {
    let time = |path: &Path| folder.join(path).symlink_metadata().and_then(|it| it.modified()).ok();
    let dated = list(folder, conversations).into_iter().filter_map(|(id, path)| Some((time(&path)?, id)));
    dated.max().filter(|(time, _)| *time >= start).map(|(_, id)| id)
}

/// A conversation only grows, so the file at `to` is replaced only by a longer form of itself.
pub fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let new = disk::read(from, MAX_BYTES)?;
    match disk::read(to, MAX_BYTES) {
        Ok(old) if old.starts_with(&new) => return Ok(()),
        Ok(old) if !new.starts_with(&old) => {
            return Err(io::Error::other(format!("it has gone on differently in {}", to.display())));
        }
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(cause),
        _ => {}
    }
    disk::make_folder(to.parent().unwrap_or(to))?;
    disk::replace(to, &new)
}
