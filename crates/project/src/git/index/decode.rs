//! Decodes git's index file, in the versions 2 to 4 that gitformat-index(5) describes.
//!
//! A box can write this file, and the launcher itself reads it. So the decoder takes time and memory in proportion to
//! the file, parses no extension that it does not need, and refuses a file in which git could find other entries. The
//! gix-index crate is not used, because it recurses into extensions and expands compressed paths without a limit.

use std::ops::Range;
use std::time::{Duration, UNIX_EPOCH};

use gix_hash::{Kind, ObjectId};
use policy::Tracked;

/// The limit on the file's size, and on the total size of its paths.
pub const MAX_INDEX_SIZE: usize = 1 << 30;
/// Version 4 can repeat a long path in few bytes. An entry takes at least 64, so this allows any path up to PATH_MAX.
const MAX_PATH_EXPANSION: usize = 64;

const FLAG_EXTENDED: u16 = 0x4000;
/// The flags' low bits hold the length of the path. If all are set, a zero byte ends the path instead.
const FLAG_LENGTH: u16 = 0x0fff;

const MODE_TYPE: u32 = 0o170000;
const MODE_FOLDER: u32 = 0o040000;
const MODE_GITLINK: u32 = 0o160000;
const MODE_FILE: u32 = 0o100644;
const MODE_EXECUTABLE: u32 = 0o100755;

pub struct IndexFile {
    /// In the file's order. Git sorts them by path and stage. If a box has not, a lookup may miss an entry.
    pub entries: Vec<IndexEntry>,
    /// A split index keeps most of its entries in another file, which is not read.
    pub is_split: bool,
    /// The paths of all entries, one after another.
    paths: Vec<u8>,
}

pub struct IndexEntry {
    pub id: ObjectId,
    /// 0, or in a conflict 1 for the base, 2 for ours and 3 for theirs.
    pub stage: u8,
    mode: u32,
    size: u32,
    mtime: (u32, u32),
    path: Range<usize>,
    /// Where the entry starts in the file. `None` if its path depends on the previous entry's.
    restart_offset: Option<u32>,
}

impl IndexEntry {
    /// Whether the entry is a submodule. Git ignores the permission bits here.
    pub fn is_gitlink(&self) -> bool {
        self.mode & MODE_TYPE == MODE_GITLINK
    }

    /// Whether the entry stands for a whole folder, as in a sparse index.
    pub fn is_sparse_folder(&self) -> bool {
        self.mode & MODE_TYPE == MODE_FOLDER
    }

    pub fn is_regular_file(&self) -> bool {
        matches!(self.mode, MODE_FILE | MODE_EXECUTABLE)
    }

    pub fn tracked(&self) -> Tracked {
        let modified = UNIX_EPOCH + Duration::new(self.mtime.0.into(), self.mtime.1);
        Tracked { size: self.size.into(), modified, executable: self.mode == MODE_EXECUTABLE }
    }
}

impl IndexFile {
    /// Returns `None` if the file is malformed. Like git, this does not verify the checksum at its end.
    pub fn decode(file: &[u8], hash: Kind) -> Option<Self> {
        let body = file.get(..file.len().checked_sub(hash.len_in_bytes())?)?;
        let mut input = Input(body.strip_prefix(b"DIRC")?);
        let (version, count) = (input.u32().filter(|version| (2..=4).contains(version))?, input.u32()?);
        let max_paths = file.len().saturating_mul(MAX_PATH_EXPANSION).min(MAX_INDEX_SIZE);
        let mut index = Self { entries: Vec::new(), is_split: false, paths: Vec::new() };
        for _ in 0..count {
            let offset = u32::try_from(body.len() - input.0.len()).ok()?;
            index.read_entry(&mut input, offset, version, hash)?;
            if index.paths.len() > max_paths {
                return None;
            }
        }
        if stated_end_of_entries(body, hash).is_some_and(|end| end as usize != body.len() - input.0.len()) {
            return None;
        }
        while !input.0.is_empty() {
            let (signature, size) = (input.bytes(4)?, input.u32()?);
            let data = input.bytes(size as usize)?;
            match signature {
                b"link" => index.is_split = true,
                b"IEOT" => index.check_offset_table(Input(data))?,
                // `sdir` only marks a sparse index, and an extension that starts with a capital is optional.
                b"sdir" | [b'A'..=b'Z', ..] => {}
                _ => return None,
            }
        }
        Some(index)
    }

    pub fn path(&self, entry: &IndexEntry) -> &[u8] {
        &self.paths[entry.path.clone()]
    }

    /// The entries for exactly `path`: one, or one for each stage of a conflict.
    pub fn entries_at(&self, path: &[u8]) -> impl Iterator<Item = &IndexEntry> {
        self.entries_with_prefix(path).take_while(|entry| self.path(entry).len() == path.len())
    }

    pub fn entries_with_prefix(&self, prefix: &[u8]) -> impl Iterator<Item = &IndexEntry> {
        let first = self.entries.partition_point(|entry| self.path(entry) < prefix);
        self.entries[first..].iter().take_while(|entry| self.path(entry).starts_with(prefix))
    }

    fn read_entry(&mut self, input: &mut Input<'_>, offset: u32, version: u32, hash: Kind) -> Option<()> {
        let length_before = input.0.len();
        let (_ctime, mtime, _device_and_inode) = (input.bytes(8)?, (input.u32()?, input.u32()?), input.bytes(8)?);
        let (mode, _owner, size) = (input.u32()?, input.bytes(8)?, input.u32()?);
        let id = ObjectId::try_from(input.bytes(hash.len_in_bytes())?).ok()?;
        let flags = input.u16()?;
        if flags & FLAG_EXTENDED != 0 {
            input.u16()?;
        }

        // In version 4, a path starts with the previous path, less a stated number of bytes at its end.
        let dropped = if version == 4 { Some(input.varint()?) } else { None };
        let shared = match self.entries.last().zip(dropped) {
            Some((previous, dropped)) => {
                previous.path.start..previous.path.start + previous.path.len().checked_sub(dropped)?
            }
            None => 0..0,
        };
        let own_length = match flags & FLAG_LENGTH {
            FLAG_LENGTH => input.0.iter().position(|&byte| byte == 0)?,
            length => usize::from(length).checked_sub(shared.len())?,
        };
        let (start, restart_offset) = (self.paths.len(), shared.is_empty().then_some(offset));
        self.paths.extend_from_within(shared);
        self.paths.extend_from_slice(input.bytes(own_length)?);

        // A zero byte ends the path. Before version 4, more of them pad the entry to a multiple of eight bytes.
        let padding = if version == 4 { 1 } else { 8 - (length_before - input.0.len()) % 8 };
        input.bytes(padding).filter(|padding| padding.starts_with(&[0]))?;
        let (stage, path) = ((flags >> 12) as u8 & 3, start..self.paths.len());
        self.entries.push(IndexEntry { id, stage, mode, size, mtime, path, restart_offset });
        Some(())
    }

    /// With several threads, git reads blocks of entries from the offsets in this table. They must be our entries.
    fn check_offset_table(&self, mut table: Input<'_>) -> Option<()> {
        table.u32().filter(|&version| version == 1)?;
        let mut rest = self.entries.as_slice();
        while !table.0.is_empty() {
            let (offset, count) = (table.u32()?, table.u32()?);
            rest.first().filter(|entry| entry.restart_offset == Some(offset))?;
            rest = rest.get(count as usize..)?;
        }
        rest.is_empty().then_some(())
    }
}

/// The offset in the EOIE extension, from which git may read the other extensions. Git looks for it at a fixed
/// distance from the end, even if that is inside another extension. It holds a hash, which git may take for SHA-1.
fn stated_end_of_entries(body: &[u8], hash: Kind) -> Option<u32> {
    [Kind::Sha1, hash].into_iter().find_map(|hash| {
        let size = 4 + hash.len_in_bytes();
        let mut input = Input(body.get(body.len().checked_sub(8 + size)?..)?.strip_prefix(b"EOIE")?);
        input.u32().filter(|&stated| stated as usize == size).and_then(|_| input.u32())
    })
}

/// The bytes that are still to be read. Each method returns `None` if there are too few.
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn u16(&mut self) -> Option<u16> {
        self.bytes(2)?.try_into().ok().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.bytes(4)?.try_into().ok().map(u32::from_be_bytes)
    }

    /// Git's offset encoding: seven bits a byte, with one added at each continuation.
    fn varint(&mut self) -> Option<usize> {
        let mut value = 0_usize;
        loop {
            let byte = *self.0.split_off_first()?;
            value |= usize::from(byte & 0x7f);
            if byte & 0x80 == 0 {
                return Some(value);
            }
            value = value.checked_add(1)?.checked_mul(0x80)?;
        }
    }
}
