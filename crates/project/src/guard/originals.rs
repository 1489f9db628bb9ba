//! Records the state of the guarded files at launch, so that a later command can clean up if this launcher is killed.
//!
//! The originals are the host's versions of the files that the box can change directly.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use policy::{Guarded, Tier};
use rustix::io::Errno;
use sha2::{Digest, Sha256};
use sys::disk;

use super::tree::{self, Node, Reader, Tree};
use super::{Error, Sweeper};
use crate::records::copies::GuardedPath;
use crate::records::{Baseline, Crash};

impl Sweeper {
    /// Describes what the box can write, and which guarded paths exist, as the run starts.
    pub fn baseline(&self) -> Baseline {
        let judge = &self.context.judge;
        let writable = judge.files.rules().filter(|(_, rule)| rule.tier == Tier::ReadWrite);
        let writable: BTreeSet<PathBuf> = writable.map(|(path, _)| path.to_owned()).collect();
        let originals = self.originals();
        let digests = originals.values().map(|node| digest_of(node, &[])).collect();
        let mut existing = &judge.guards.existing | &writable;
        // Leave out exposed folders, so that files added to them count as new after a crash. The files that they have
        // now are listed one by one, as originals.
        let is_exposed =
            |path: &PathBuf| self.entries.get(path).is_some_and(|it| it.guarded().is_folder && it.accepted.is_some());
        existing.retain(|path| !is_exposed(path));
        existing.extend(originals.keys().chain(&judge.host_only).cloned());
        // With `--guards git` these have no guard now, but a sweep after a crash will look for them.
        existing.extend(judge.guards.reported.iter().cloned());
        Baseline { writable, existing, kept: originals.into_keys().collect(), digests }
    }

    /// Copies the originals into the new folder `to`, each under its full path.
    pub fn save_originals(&self, to: &Path) -> Result<(), Error> {
        self.originals().iter().try_for_each(|(path, node)| {
            let copy = original_in(to, path);
            let save = || {
                disk::private_folders()
                    .create(copy.parent().unwrap_or(to))
                    .and_then(|()| tree::write(&copy, Some(node)))
            };
            save().map_err(|cause| Error::Copy { path: path.clone(), cause })
        })
    }

    /// Returns the files and links that may have to be put back, by their full paths.
    fn originals(&self) -> Tree {
        let entries = self.entries.values().filter(|_| self.context.judge.box_writes_host);
        let nodes = entries.flat_map(|entry| {
            entry.accepted.iter().flatten().map(|(relative, node)| (tree::join(entry.path(), relative), node))
        });
        nodes
            .filter(|(_, node)| matches!(node, Node::File { .. } | Node::Link(_)))
            .map(|(path, node)| (path, node.clone()))
            .chain(self.links.iter().map(|(path, link)| (path.clone(), link.node.clone())))
            .collect()
    }
}

/// Returns where the folder `originals` keeps the original of `path`.
pub(super) fn original_in(originals: &Path, path: &Path) -> PathBuf {
    originals.join(path.strip_prefix("/").unwrap_or(path))
}

/// Restores the originals of a crashed run that are missing on the host. A full disk can leave them missing.
pub(super) fn restore_missing(crash: &Crash) -> Result<(), Error> {
    let Some((originals, baseline)) = crash.originals().zip(crash.baseline.as_ref()) else { return Ok(()) };
    let is_granted = |path: &Path| path.ancestors().any(|it| baseline.writable.contains(it) && disk::is_folder(it));
    for path in
        baseline.kept.iter().filter(|path| disk::stat(path).is_err_and(|it| it == Errno::NOENT) && is_granted(path))
    {
        let restored = read_whole(&original_in(&originals, path)).and_then(|whole| tree::write_all(path, &whole));
        restored.map_err(|cause| Error::PutBack { path: path.clone(), cause })?;
    }
    Ok(())
}

/// Returns the digest of what is now at `path`, to compare with one in a [`Baseline`]. It is `None` if nothing is
/// there, and an empty string if the path can't be read.
pub fn digest(path: &Path) -> Option<String> {
    let Ok(whole) = read_whole(path) else { return Some(String::new()) };
    // Work from the deepest path up, so that the digests of a folder's contents are at the top of the stack when the
    // folder's turn comes.
    let mut done: Vec<(PathBuf, String)> = Vec::new();
    for (relative, node) in whole.into_iter().rev() {
        let count = done.iter().rev().take_while(|(below, _)| below.starts_with(&relative)).count();
        let entries: Vec<_> = done.drain(done.len() - count..).rev().collect();
        done.push((relative, digest_of(&node, &entries)));
    }
    done.pop().map(|(_, digest)| digest)
}

/// Reads whatever is at `path`, including everything in it if it is a folder.
pub(super) fn read_whole(path: &Path) -> io::Result<Tree> {
    let guarded = GuardedPath { path: path.to_owned(), what: Guarded::File, is_folder: true };
    let mut whole = Reader { guarded, shared: Vec::new(), watcher: None }.read(path)?;
    whole.extend(tree::read_node(path)?.map(|node| (PathBuf::new(), node)));
    Ok(whole)
}

fn digest_of(node: &Node, entries: &[(PathBuf, String)]) -> String {
    let mut hash = Sha256::new();
    match node {
        Node::File { content, .. } => hash.update([b"file ", content.as_slice()].concat()),
        Node::Link(target) => hash.update([b"link ", target.as_os_str().as_encoded_bytes()].concat()),
        Node::Folder | Node::Other => {}
    }
    for (relative, digest) in entries {
        let name = relative.file_name().unwrap_or_default().as_encoded_bytes();
        hash.update([b"/", name, b"/", digest.as_bytes()].concat());
    }
    hex::encode(hash.finalize())
}
