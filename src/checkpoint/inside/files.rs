//! Saves the project's files. Nested repositories count as plain folders, so that git never enters one as such.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, Mode, Stat};
use rustix::io::Errno;
use sha2::{Digest, Sha256};

use super::git::{Call, Git};
use super::history::Project;
use super::modes::Modes;
use super::saved::{History, Paths, Saved};
use super::{Name, both, ignore, join, name_of, path_of, place, place_of, spelling, split, text_of};
use crate::disk::{self, FileType};
use crate::report;

pub const LINK: u32 = 0o120_000;
pub const PROGRAM: u32 = 0o100_755;
const PLAIN: u32 = 0o100_644;
const NEW: &str = "ls-files -z --others --exclude-standard --exclude=!.gitignore";
/// With an entry in a folder, git lists what else is there, even if it has a `.git`.
const OPENER: &[u8] = b".ralph-box-opener";

/// What differs from the store's index.
pub struct Survey {
    dirty: Vec<Name>,
    /// With every ignore file that counts, even one that ignores itself.
    new: Vec<Name>,
    known_rules: Vec<Name>,
}

/// An index that lists files of the project.
struct Listing<'a> {
    git: &'a Git,
    index: PathBuf,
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
    let memo = git.brief.store.join("tracked-though-ignored");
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
    let hidden = Paths::of(&git.brief.hidden);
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

/// Those of `names` that the rules in a file ignore.
pub fn covered(git: &Git, names: &[Name], rules: &Path) -> io::Result<BTreeSet<Name>> {
    if names.is_empty() {
        return Ok(BTreeSet::new());
    }
    let listing = Listing { git, index: git.scratch("names") };
    let _ = fs::remove_file(&listing.index);
    listing.mention(names)?;
    listing.covered(rules)
}

/// Gives the owner back what a box's `chmod` took on the way to a file. Returns whether the file can be read.
pub fn reopen(git: &Git, name: &[u8]) -> bool {
    let place = place_of(git, name);
    let way: Vec<&Path> = place.ancestors().take_while(|above| above.starts_with(&git.brief.root)).collect();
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

impl<'a> Listing<'a> {
    fn lasting(git: &'a Git) -> Self {
        Self { git, index: git.brief.store.join("index") }
    }

    fn copy(git: &'a Git) -> io::Result<Self> {
        let (from, index) = (Self::lasting(git).index, git.scratch("copy"));
        if from.exists() {
            fs::write(&index, fs::read(&from)?)?;
            // By this git knows which entries are too fresh to trust.
            fs::File::options().write(true).open(&index)?.set_modified(from.metadata()?.modified()?)?;
        }
        Ok(Self { git, index })
    }

    fn call(&self, words: &str) -> Call {
        self.git.files(words).env("GIT_INDEX_FILE", &self.index)
    }

    /// For a command that lists entries of the index.
    fn entries(&self, words: &str) -> io::Result<Vec<Name>> {
        Ok(split(&self.call(words).bytes()?, 0).map(spelling::real).collect())
    }

    /// Git only complains of a file in a folder that was closed, so then all are looked at.
    fn dirty(&self) -> io::Result<Vec<Name>> {
        let mut bytes = Vec::new();
        let (_, complaints) = self.call("diff-files -z --name-only").run(|output| output.read_to_end(&mut bytes))?;
        if complaints.is_empty() {
            Ok(split(&bytes, 0).map(spelling::real).collect())
        } else {
            self.entries("ls-files -z")
        }
    }

    fn feed(&self, words: &str, records: impl IntoIterator<Item = impl AsRef<[u8]>>) -> io::Result<()> {
        let input = join(records, 0);
        if input.is_empty() { Ok(()) } else { self.call(words).input(&input)?.bytes().map(drop) }
    }

    fn remove(&self, names: impl IntoIterator<Item = impl AsRef<[u8]>>) -> io::Result<()> {
        let spellings = |name: &[u8]| BTreeSet::from([false, true].map(|is_link| spelling::stored(name, is_link)));
        self.feed("update-index -z --force-remove --stdin", names.into_iter().flat_map(|name| spellings(name.as_ref())))
    }

    fn set(&self, entries: impl Iterator<Item = ((u32, String), Name)>) -> io::Result<()> {
        let records = entries.map(|((mode, object), name)| {
            [format!("{mode:o} {object}\t").into_bytes(), spelling::stored(&name, mode == LINK)].concat()
        });
        self.feed("update-index -z --index-info", records)
    }

    /// Lists names with no content.
    fn mention(&self, names: &[Name]) -> io::Result<()> {
        let object = "1".repeat(if self.git.format == "sha1" { 40 } else { 64 });
        self.set(names.iter().map(|name| ((PLAIN, object.clone()), name.clone())))
    }

    fn covered(&self, rules: &Path) -> io::Result<BTreeSet<Name>> {
        let names = self.call("ls-files -z --cached --ignored --exclude-from").arg(rules).bytes()?;
        Ok(split(&names, 0).map(spelling::real).collect())
    }

    /// `new` is what `list` gave, in which a final slash marks a nested repository. Returns it with their files.
    /// A linked worktree joins `left_out` instead.
    fn through_repositories(
        &self,
        mut new: Vec<Name>,
        left_out: &mut Paths,
        list: impl Fn() -> Call,
    ) -> io::Result<Vec<Name>> {
        let mut openers = BTreeSet::new();
        loop {
            let is_linked =
                |name: &mut Name| name.ends_with(b"/") && place::is_linked_worktree(&place_of(self.git, name));
            left_out.0.extend(new.extract_if(.., is_linked).map(|folder| folder[..folder.len() - 1].to_vec()));
            let closed = new.extract_if(.., |name| name.ends_with(b"/")).map(|folder| [&folder, OPENER].concat());
            let closed: Vec<Name> = closed.filter(|opener| openers.insert(opener.clone())).collect();
            if closed.is_empty() {
                self.remove(&openers)?;
                new.extend(openers);
                return Ok(new);
            }
            self.mention(&closed)?;
            new = list().names()?;
        }
    }

    /// Brings the entries of `known` up to date, and adds `new`. A file that can't be read joins `left_out`.
    fn update(&self, known: Vec<Name>, new: Vec<Name>, left_out: &mut Paths, modes: &mut Modes) -> io::Result<()> {
        let (mut gone, mut there, mut closed) = (Vec::new(), Vec::new(), Vec::new());
        for (name, is_known) in
            known.into_iter().map(|name| (name, true)).chain(new.into_iter().map(|name| (name, false)))
        {
            let place = place_of(self.git, &name);
            match place::stat(&place).map(|stat| (disk::type_of(&stat), stat)) {
                // The project's index may name anything.
                _ if left_out.cover(&name) || !is_plain(self.git, &name) => gone.extend(is_known.then_some(name)),
                Ok((FileType::Symlink, stat)) => there.push((name, stat)),
                Ok((FileType::RegularFile, stat)) if rustix::fs::access(&place, Access::READ_OK).is_ok() => {
                    there.push((name, stat))
                }
                Ok((FileType::RegularFile, _)) | Err(Errno::ACCESS) => closed.push(name),
                _ => gone.extend(is_known.then_some(name)),
            }
        }
        if let Some(first) = closed.first() {
            let others = if closed.len() > 1 { format!(" (and {} more)", closed.len() - 1) } else { String::new() };
            report::print(format_args!("cannot read {}{others}, so it is not saved; chmod opens it", text_of(first)));
        }
        self.remove(gone.iter().chain(&closed))?;
        left_out.0.extend(closed);
        // Before the index, which would keep the next run from looking again.
        modes.update(self.git, &there, &gone)?;
        let refused: Vec<_> = there.extract_if(.., |(name, stat)| spelling::is_refused(name, is_link(stat))).collect();
        self.feed("update-index -z --add --remove --replace --stdin", there.iter().map(|(name, _)| name))?;
        refused.chunks(100).try_for_each(|files| self.add_refused(files))
    }

    fn add_refused(&self, files: &[(Name, Stat)]) -> io::Result<()> {
        let mut hash = self.git.store("hash-object -w --no-filters --");
        for (number, (name, stat)) in files.iter().enumerate() {
            let place = place_of(self.git, name);
            let target = || self.git.scratch_file(&format!("link-{number}"), &name_of(&fs::read_link(&place)?));
            hash = hash.arg(if is_link(stat) { target()? } else { place });
        }
        let mode = |stat: &Stat| match stat.st_mode & 0o100 {
            _ if is_link(stat) => LINK,
            0 => PLAIN,
            _ => PROGRAM,
        };
        let objects = hash.line()?;
        self.set(
            files.iter().zip(objects.lines()).map(|((name, stat), blob)| ((mode(stat), blob.into()), name.clone())),
        )
    }
}

fn is_link(stat: &Stat) -> bool {
    disk::type_of(stat) == FileType::Symlink
}

fn is_plain(git: &Git, name: &[u8]) -> bool {
    // Where case does not count, `.Git` is the git directory.
    let is_git_dir = |path: &Path| {
        let inode = |path: &Path| place::stat(&git.brief.root.join(path)).ok().map(|stat| stat.st_ino);
        inode(path).is_some_and(|own| inode(&path.with_file_name(".git")) == Some(own))
    };
    name.split(|byte| *byte == b'/').all(|part| !matches!(part, b"" | b"." | b".." | b".git"))
        && !(spelling::is_refused(name, false) && path_of(name).ancestors().any(is_git_dir))
}
