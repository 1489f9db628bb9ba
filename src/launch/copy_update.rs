//! Brings a private copy in line with a run's rules, before its box starts. An earlier box controlled the copy's files,
//! so no link in it is followed.

use std::io;
use std::path::Path;

use policy::Tier;
use project::records::failed;
use rustix::fs::OFlags;
use sys::disk::{self, FileType};

use crate::resolve::CopyUpdate;
use crate::state::{CopyRecord, Error};

/// Lends the copy the secrets that `--auth` names, takes back those of the last run, and records what `apply` must refuse.
pub fn carry_out(update: &CopyUpdate) -> Result<(), Error> {
    let CopyUpdate { copy, root, record, restricted } = update;
    let (files, paths) = (copy.files(), |tier| restricted.get(&tier).cloned().unwrap_or_default());
    record
        .lent
        .iter()
        .map(|path| files.join(path))
        .for_each(|lent| _ = (disk::remove_tree(&lent), disk::remove(&lent)));
    let mut lent = paths(Tier::Auth);
    lent.retain(|path| disk::stat(&files.join(path)).is_err() && !record.overlays.covers(path));
    let new = CopyRecord { denied: paths(Tier::Denied), read_only: paths(Tier::ReadOnly), lent, ..record.clone() };
    // The record comes first, so that no secret is ever in the copy without being listed.
    if (&new.denied, &new.read_only, &new.lent) != (&record.denied, &record.read_only, &record.lent) {
        copy.save(&new)?;
    }
    new.lent.iter().try_for_each(|path| lend(&root.join(path), &files.join(path)).map_err(failed(&files.join(path))))
}

fn lend(from: &Path, to: &Path) -> io::Result<()> {
    let mut waiting = vec![(from.to_owned(), to.to_owned())];
    while let Some((from, to)) = waiting.pop() {
        match disk::kind(&from) {
            Some(FileType::Directory) => {
                disk::make_folder(&to)?;
                waiting.extend(disk::list(&from)?.into_iter().map(|(name, _)| (from.join(&name), to.join(name))));
            }
            Some(FileType::RegularFile) => {
                disk::make_folder(to.parent().unwrap_or(&to))?;
                let mut target = disk::open_file(&to, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
                io::copy(&mut disk::open_file(&from, OFlags::RDONLY)?, &mut target)?;
            }
            _ => {}
        }
    }
    Ok(())
}
