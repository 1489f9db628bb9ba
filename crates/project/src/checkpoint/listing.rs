//! An index of git's in the store, by which the project's files are listed and saved.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, Stat};
use rustix::io::Errno;
use sys::disk::{self, FileType};
use sys::report;

use super::git::{Call, Git};
use super::modes::Modes;
use super::saved::Paths;
use super::{Name, join, name_of, path_of, place, place_of, spelling, split, text_of};

pub const LINK: u32 = 0o120_000;
pub const PROGRAM: u32 = 0o100_755;
const PLAIN: u32 = 0o100_644;
/// With an entry in a folder, git lists what else is there, even if it has a `.git`.
const OPENER: &[u8] = b".ralph-box-opener";

pub struct Listing<'a> {
    git: &'a Git,
    index: PathBuf,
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

impl<'a> Listing<'a> {
    pub fn lasting(git: &'a Git) -> Self {
        Self { git, index: git.args.store.join("index") }
    }

    pub fn copy(git: &'a Git) -> io::Result<Self> {
        let (from, index) = (Self::lasting(git).index, git.scratch("copy"));
        if from.exists() {
            fs::write(&index, fs::read(&from)?)?;
            // By this git knows which entries are too fresh to trust.
            fs::File::options().write(true).open(&index)?.set_modified(from.metadata()?.modified()?)?;
        }
        Ok(Self { git, index })
    }

    pub fn call(&self, words: &str) -> Call {
        self.git.files(words).env("GIT_INDEX_FILE", &self.index)
    }

    /// For a command that lists entries of the index.
    pub fn entries(&self, words: &str) -> io::Result<Vec<Name>> {
        Ok(split(&self.call(words).bytes()?, 0).map(spelling::real).collect())
    }

    /// Git only complains of a file in a folder that was closed, so then all are looked at.
    pub fn dirty(&self) -> io::Result<Vec<Name>> {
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

    pub fn remove(&self, names: impl IntoIterator<Item = impl AsRef<[u8]>>) -> io::Result<()> {
        let spellings = |name: &[u8]| BTreeSet::from([false, true].map(|is_link| spelling::stored(name, is_link)));
        self.feed("update-index -z --force-remove --stdin", names.into_iter().flat_map(|name| spellings(name.as_ref())))
    }

    pub fn set(&self, entries: impl Iterator<Item = ((u32, String), Name)>) -> io::Result<()> {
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

    pub fn covered(&self, rules: &Path) -> io::Result<BTreeSet<Name>> {
        let names = self.call("ls-files -z --cached --ignored --exclude-from").arg(rules).bytes()?;
        Ok(split(&names, 0).map(spelling::real).collect())
    }

    /// `new` is what `list` gave, in which a final slash marks a nested repository. Returns it with their files.
    /// A linked worktree joins `left_out` instead.
    pub fn through_repositories(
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
    pub fn update(&self, known: Vec<Name>, new: Vec<Name>, left_out: &mut Paths, modes: &mut Modes) -> io::Result<()> {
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
        let inode = |path: &Path| place::stat(&git.args.root.join(path)).ok().map(|stat| stat.st_ino);
        inode(path).is_some_and(|own| inode(&path.with_file_name(".git")) == Some(own))
    };
    name.split(|byte| *byte == b'/').all(|part| !matches!(part, b"" | b"." | b".." | b".git"))
        && !(spelling::is_refused(name, false) && path_of(name).ancestors().any(is_git_dir))
}
