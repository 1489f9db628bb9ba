//! Writes the files that are generated for a box.

use std::io::{self, Read, Seek, SeekFrom, Write};

use policy::Part;
use rustix::fs::OFlags;

pub fn write_parts(to: &mut impl Write, parts: &[Part]) -> io::Result<()> {
    parts.iter().try_for_each(|part| match part {
        Part::Bytes(bytes) => to.write_all(bytes),
        Part::Copied(path, range) => {
            let mut from = sys::disk::open_file(path.as_ref(), OFlags::RDONLY)?;
            from.seek(SeekFrom::Start(range.start))?;
            io::copy(&mut from.take(range.end - range.start), to).map(drop)
        }
    })
}
