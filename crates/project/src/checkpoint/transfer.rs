//! Moves objects between git repositories as a pack. The receiver hashes each object, so none can be forged.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;

use super::names::{join, split};
use super::store_git::GitCommand;

/// Fewer objects than this are stored loose, so that a long loop does not create a thousand small packs.
pub const MIN_PACK_OBJECTS: usize = 200;
/// Looks up the objects on standard input, and prints `ID missing` for each that is not there.
pub const LOOK_UP: &str = "cat-file --buffer --batch-check=%(objectname)";
/// Lists every object that is reachable from the commits on standard input.
pub const WALK: &str = "rev-list --objects --no-object-names --stdin";
/// Packs the objects on standard input. It searches for no new deltas, which would be slow.
pub const PACK: &str = "pack-objects -q --stdout --window=0 --delta-base-offset";

/// Returns the objects that the `cat-file` command `look_up` does not find. `objects` has one id per line.
pub fn missing_objects(look_up: GitCommand, objects: &[u8]) -> io::Result<BTreeSet<Vec<u8>>> {
    let found = look_up.input(objects)?.bytes()?;
    Ok(split(&found, b'\n').filter_map(|line| line.strip_suffix(b" missing")).map(<[u8]>::to_vec).collect())
}

/// Copies objects between repositories. `pack` packs them in the source, and `receiver` builds a command for the
/// destination. The pack is written to a temporary file in `folder`, because the box's temp folder may be in memory.
pub fn transfer(
    folder: &Path,
    objects: &BTreeSet<Vec<u8>>,
    pack: GitCommand,
    receiver: impl Fn(&str) -> GitCommand,
) -> io::Result<()> {
    if objects.is_empty() {
        return Ok(());
    }

    let mut file: File = tempfile::tempfile_in(folder)?;
    pack.input(&join(objects, b'\n'))?.stream(|output| io::copy(output, &mut file))?;
    file.rewind()?;
    let words = if objects.len() < MIN_PACK_OBJECTS { "unpack-objects -q" } else { "index-pack --stdin" };
    receiver(words).input_from(file).bytes().map(drop)
}

/// Where a walk through history ends.
pub struct HistoryBounds<'a> {
    /// The commits whose history the store has already.
    pub known: BTreeSet<&'a String>,
    /// The content of git's `shallow` file.
    pub shallow: Vec<u8>,
    /// Whether objects may be missing, as in a partial clone.
    pub is_partial: bool,
}

/// How the store checks the objects that it receives.
#[derive(Clone, Copy)]
pub enum Check {
    Hashes,
    /// Also refuse what `git fsck` would, such as a tree with an entry called `..` or `.git`.
    Fsck,
}
