//! Saves the project's files. Nested repositories count as plain folders, so that git never enters one as such.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, io};

use rustix::fs::{Access, Mode};
use sha2::{Digest, Sha256};
use sys::disk::{self, FileType};

use super::git::Git;
use super::history::Project;
use super::listing::{Listing, covered};
use super::modes::Modes;
use super::saved::{History, Paths, Saved};
use super::{Name, both, ignore, join, place, place_of, spelling, split};

const NEW: &str = "ls-files -z --others --exclude-standard --exclude=!.gitignore";

/// What differs from the store's index.
pub struct Survey {
    dirty: Vec<Name>,
    /// With every ignore file that counts, even one that ignores itself.
    new: Vec<Name>,
    known_rules: Vec<Name>,
}

pub fn survey(git: &Git) -> io::Result<Survey> {
    // Git looks here for the user's rules.
    fs::create_dir_all(git.scratch("home/.config/git"))?;
    git.scratch_file("home/.config/git/ignore", &ignore::outer(git)?)?;
    let listing = Listing::lasting(git);
    let (known, new) =
        both(|| Ok((listing.dirty()?, listing.entries("ls-files -z *.gitignore")?)), || listing.call(NEW).names());
    let (dirty, known_rules) = known?;
    Ok(Survey { dirty, new: new?, known_rules })
}

/// Returns the tree and the ignore rules.
pub fn save(
    git: &Git,
    Survey { mut dirty, mut new, known_rules }: Survey,
    project: Option<&Project<'_>>,
    history: &History,
    left_out: &mut Paths,
    modes: &mut Modes,
) -> io::Result<(String, Vec<u8>)> {
    let listing = Listing::lasting(git);
    // A file's entry hides a repository that has taken its place. One with another spelling is made anew each time.
    let is_replaced = |name: &mut Name| spelling::is_refused(name, true) || place::is_folder(&place_of(git, name));
    let replaced: Vec<Name> = dirty.extract_if(.., is_replaced).collect();
    if !replaced.is_empty() {
        listing.remove(&replaced)?;
        new = listing.call(NEW).names()?;
    }
    let mut new = listing.through_repositories(new, left_out, || listing.call(NEW))?;
    let rules = ignore::all(git, known_rules.iter().chain(&new).filter(|name| ignore::is_rules(name)).collect())?;
    let rules_file = git.scratch_file("ignore", &rules)?;
    let new_rules: Vec<Name> = new.extract_if(.., |name| ignore::is_rules(name)).collect();
    let ignored = covered(git, &new_rules, &rules_file)?;
    new.extend(new_rules.into_iter().filter(|name| !ignored.contains(name)));

    // Matching every name takes as long as all the rest, so it is done only when the outcome could be another.
    let memo = git.args.store.join("tracked-though-ignored");
    let key = Sha256::digest([history.staged.as_bytes(), &[0], &join(&left_out.0, 0), &[0], &rules].concat());
    let remembered = fs::read(&memo).ok().and_then(|bytes| Some(bytes.strip_prefix(key.as_slice())?.to_vec()));
    let tracked = match &remembered {
        Some(tracked) => tracked.clone(),
        None => {
            place::discard(&memo);
            let tracked = project.map(|project| project.tracked_though_ignored(&rules_file)).unwrap_or_default();
            let kept: BTreeSet<&[u8]> = split(&tracked, 0).collect();
            let mut unwanted = listing.covered(&rules_file)?;
            unwanted.retain(|name| !kept.contains(name.as_slice()));
            if !left_out.0.is_empty() {
                unwanted.extend(listing.entries("ls-files -z")?.into_iter().filter(|name| left_out.cover(name)));
            }
            dirty.retain(|name| !unwanted.contains(name));
            listing.remove(&unwanted)?;
            tracked
        }
    };
    new.extend(split(&tracked, 0).map(<[u8]>::to_vec));
    listing.update(dirty, new, left_out, modes)?;
    if remembered.is_none() {
        place::put(&memo, &mut [key.as_slice(), &tracked].concat().as_slice())?;
    }
    Ok((listing.call("write-tree").line()?, rules))
}

/// For an undo: adds to `now` what only its own rules leave out, since bringing `target` back may overwrite that.
pub fn widen(git: &Git, now: &mut Saved, target: &Saved) -> io::Result<()> {
    let listing = Listing::copy(git)?;
    let missing = only_in(git, target, now)?;
    let hidden = Paths::of(&git.args.hidden);
    for name in missing.iter().filter(|name| !hidden.cover(name)) {
        if reopen(git, name) && !target.left_out.cover(name) {
            now.left_out.0.remove(name);
        }
    }
    let rules = git.scratch_file("earlier-ignore", &target.ignore)?;
    let list = || listing.call("ls-files -z --others --exclude-from").arg(&rules);
    let mut new = listing.through_repositories(list().names()?, &mut now.left_out, list)?;
    new.extend(missing);
    listing.update(Vec::new(), new, &mut now.left_out, &mut now.modes)?;
    listing.call("write-tree").line().map(|tree| now.files = tree)
}

/// For a diff: makes `now` differ from `earlier` only where an undo would act. Returns the new paths that are ignored
/// now and were not then, and those of `earlier` that can't be seen now.
pub fn align(git: &Git, now: &mut Saved, earlier: &Saved) -> io::Result<(Vec<Name>, Vec<Name>)> {
    let listing = Listing::copy(git)?;
    listing.update(Vec::new(), only_in(git, earlier, now)?, &mut now.left_out, &mut now.modes)?;
    let rules = git.scratch_file("earlier-ignore", &earlier.ignore)?;
    let mut newly_ignored =
        listing.call("ls-files -z --others --directory --no-empty-directory --exclude-from").arg(&rules).names()?;
    newly_ignored.retain(|name| !now.left_out.cover(name) && !spelling::is_refused(name, true));
    listing.remove(&covered(git, &only_in(git, now, earlier)?, &rules)?)?;
    let unknown =
        git.changes(&now.files, &earlier.files)?.into_iter().filter(|change| now.left_out.cover(&change.name));
    let unknown: Vec<_> = unknown.filter_map(|change| Some((change.entry?, change.name))).collect();
    let unseen = unknown.iter().map(|(_, name)| name.clone()).collect();
    listing.set(unknown.into_iter())?;
    now.files = listing.call("write-tree").line()?;
    Ok((newly_ignored, unseen))
}

/// Gives the owner back what a box's `chmod` took on the way to a file. Returns whether the file can be read.
pub fn reopen(git: &Git, name: &[u8]) -> bool {
    let place = place_of(git, name);
    let way: Vec<&Path> = place.ancestors().take_while(|above| above.starts_with(&git.args.root)).collect();
    for path in way.into_iter().rev() {
        let Ok(stat) = place::stat(path) else { break };
        let needed = if disk::type_of(&stat) == FileType::Directory { Mode::RWXU } else { Mode::RUSR };
        let mode = Mode::from_raw_mode(stat.st_mode);
        if !mode.contains(needed) && disk::type_of(&stat) != FileType::Symlink {
            let _ = rustix::fs::chmod(path, mode | needed);
        }
    }
    rustix::fs::access(&place, Access::READ_OK).is_ok()
}

fn only_in(git: &Git, one: &Saved, other: &Saved) -> io::Result<Vec<Name>> {
    Ok(git.changes(&other.files, &one.files)?.into_iter().filter(|it| it.is_new).map(|it| it.name).collect())
}
