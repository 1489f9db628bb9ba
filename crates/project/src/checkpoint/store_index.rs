//! The store's own git index, which lists the project's files as they were last saved. It lets git skip unchanged
//! files, and it is separate from the project's index, which a box controls.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, Stat};
use rustix::io::Errno;
use sys::disk::{self, FileType};
use text::report;

use super::modes::Modes;
use super::names::{GitName, join, name_of, path_of, split, text_of};
use super::snapshot::PathSet;
use super::store_git::{Git, GitCommand};
use super::transfer::MIN_PACK_OBJECTS;
use super::{escaping, nofollow};

// Git's modes for the entries of a tree.
pub const MODE_SYMLINK: u32 = 0o120_000;
pub const MODE_EXECUTABLE: u32 = 0o100_755;
const MODE_REGULAR: u32 = 0o100_644;
/// The name of a placeholder entry. Git does not list the files in a nested repository, unless the index already has an
/// entry in that folder.
const PLACEHOLDER: &[u8] = b".ralph-box-opener";

pub struct StoreIndex<'a> {
    git: &'a Git,
    pub path: PathBuf,
}

/// Returns those of `names` that the ignore file `rules` matches. The files need not exist.
pub fn ignored_files(git: &Git, names: &[GitName], rules: &Path) -> io::Result<BTreeSet<GitName>> {
    if names.is_empty() {
        return Ok(BTreeSet::new());
    }
    let index = StoreIndex::empty(git);
    index.add_placeholders(names)?;
    index.ignored_files(rules)
}

impl<'a> StoreIndex<'a> {
    /// The index that is kept in the store between checkpoints.
    pub fn persistent(git: &'a Git) -> Self {
        Self { git, path: git.args.store.join("index") }
    }

    /// A temporary index with no entry. It replaces the one that this function made before.
    pub fn empty(git: &'a Git) -> Self {
        let path = git.scratch("names");
        let _ = fs::remove_file(&path);
        Self { git, path }
    }

    /// Makes a temporary copy of the persistent index, for changes that must not affect the next checkpoint.
    pub fn temporary_copy(git: &'a Git) -> io::Result<Self> {
        let (from, path) = (Self::persistent(git).path, git.scratch("copy"));
        if from.exists() {
            fs::write(&path, fs::read(&from)?)?;
            // Keep the modification time. Git uses it to find "racily clean" entries, whose files it must read again.
            fs::File::options().write(true).open(&path)?.set_modified(from.metadata()?.modified()?)?;
        }
        Ok(Self { git, path })
    }

    pub fn command(&self, words: &str) -> GitCommand {
        self.git.worktree(words).env("GIT_INDEX_FILE", &self.path)
    }

    /// Runs a command that lists entries of the index with `-z`, and unescapes their names.
    pub fn entries(&self, words: &str) -> io::Result<Vec<GitName>> {
        Ok(split(&self.command(words).bytes()?, 0).map(escaping::unescape).collect())
    }

    /// Lists the files that may differ from the index. For a file in an unreadable folder, git only prints a warning
    /// and does not list it. So if git warns of anything, every file is returned.
    pub fn dirty(&self) -> io::Result<Vec<GitName>> {
        let mut bytes = Vec::new();
        let (_, stderr) = self.command("diff-files -z --name-only").run(|output| output.read_to_end(&mut bytes))?;
        if stderr.is_empty() {
            Ok(split(&bytes, 0).map(escaping::unescape).collect())
        } else {
            self.entries("ls-files -z")
        }
    }

    /// Drops the entries of files that have changed in the second in which the index was written. Git compares whole
    /// seconds, so it would miss such a change if the file has kept its size and its modification time.
    pub fn forget_just_changed(&self) -> io::Result<()> {
        let (Ok(index), Ok(mut names)) = (self.path.metadata(), self.entries("ls-files -z")) else { return Ok(()) };
        names.retain(|name| {
            let file = self.git.full_path(name).symlink_metadata();
            file.is_ok_and(|file| file.ctime() == index.mtime() && file.ctime_nsec() >= index.mtime_nsec())
        });
        self.remove(names)
    }

    /// Runs a command with `records` on its standard input, each ending in a zero byte.
    fn feed(&self, words: &str, records: impl IntoIterator<Item = impl AsRef<[u8]>>) -> io::Result<()> {
        let input = join(records, 0);
        if input.is_empty() { Ok(()) } else { self.command(words).input(&input)?.bytes().map(drop) }
    }

    pub fn remove(&self, names: impl IntoIterator<Item = impl AsRef<[u8]>>) -> io::Result<()> {
        let escaped_forms = |name: &[u8]| BTreeSet::from([false, true].map(|is_link| escaping::escape(name, is_link)));
        self.feed(
            "update-index -z --force-remove --stdin",
            names.into_iter().flat_map(|name| escaped_forms(name.as_ref())),
        )
    }

    pub fn set(&self, entries: impl Iterator<Item = ((u32, String), GitName)>) -> io::Result<()> {
        let records = entries.map(|((mode, object), name)| {
            [format!("{mode:o} {object}\t").into_bytes(), escaping::escape(&name, mode == MODE_SYMLINK)].concat()
        });
        self.feed("update-index -z --index-info", records)
    }

    /// Adds entries with a made-up object id, for commands that look only at names.
    fn add_placeholders(&self, names: &[GitName]) -> io::Result<()> {
        let object = "1".repeat(if self.git.format == "sha1" { 40 } else { 64 });
        self.set(names.iter().map(|name| ((MODE_REGULAR, object.clone()), name.clone())))
    }

    /// Lists the entries that the ignore file `rules` matches.
    pub fn ignored_files(&self, rules: &Path) -> io::Result<BTreeSet<GitName>> {
        let names = self.command("ls-files -z --cached --ignored --exclude-from").arg(rules).bytes()?;
        Ok(split(&names, 0).map(escaping::unescape).collect())
    }

    /// Replaces each nested repository in `new` with the files in it. `new` is the output of the command `list`, in
    /// which git marks a nested repository with a final slash. A linked worktree is added to `left_out` instead.
    pub fn expand_nested_repositories(
        &self,
        mut new: Vec<GitName>,
        left_out: &mut PathSet,
        list: impl Fn() -> GitCommand,
    ) -> io::Result<Vec<GitName>> {
        let mut placeholders = BTreeSet::new();
        loop {
            let is_linked =
                |name: &mut GitName| name.ends_with(b"/") && nofollow::is_linked_worktree(&self.git.full_path(name));
            left_out.0.extend(new.extract_if(.., is_linked).map(|folder| folder[..folder.len() - 1].to_vec()));
            let nested = new.extract_if(.., |name| name.ends_with(b"/")).map(|folder| [&folder, PLACEHOLDER].concat());
            let nested: Vec<GitName> = nested.filter(|placeholder| placeholders.insert(placeholder.clone())).collect();
            if nested.is_empty() {
                self.remove(&placeholders)?;
                new.extend(placeholders);
                return Ok(new);
            }
            self.add_placeholders(&nested)?;
            new = list().names()?;
        }
    }

    /// Updates or removes the entries in `known`, and adds the files in `new`. Unreadable files go into `left_out`.
    pub fn update(
        &self,
        known: Vec<GitName>,
        new: Vec<GitName>,
        left_out: &mut PathSet,
        modes: &mut Modes,
    ) -> io::Result<()> {
        let (mut gone, mut existing, mut unreadable) = (Vec::new(), Vec::new(), Vec::new());
        // Checking the folders above a file takes longer than all else here, and the files of one folder come together.
        let mut checked_folder = PathBuf::new();
        let mut stat = |file: &Path| {
            if file.parent() != Some(&checked_folder) {
                nofollow::checked(file)?.parent().unwrap_or(file).clone_into(&mut checked_folder);
            }
            rustix::fs::lstat(file)
        };
        for (name, is_known) in
            known.into_iter().map(|name| (name, true)).chain(new.into_iter().map(|name| (name, false)))
        {
            let file = self.git.full_path(&name);
            match stat(&file).map(|stat| (disk::type_of(&stat), stat)) {
                // Some names come from the project's index, where a box may have put a path such as `../x`.
                _ if left_out.covers(&name) || !is_safe_path(self.git, &name) => gone.extend(is_known.then_some(name)),
                Ok((FileType::Symlink, stat)) => existing.push((name, stat)),
                Ok((FileType::RegularFile, stat)) if rustix::fs::access(&file, Access::READ_OK).is_ok() => {
                    existing.push((name, stat))
                }
                Ok((FileType::RegularFile, _)) | Err(Errno::ACCESS) => unreadable.push(name),
                _ => gone.extend(is_known.then_some(name)),
            }
        }
        if let Some(first) = unreadable.first() {
            let others =
                if unreadable.len() > 1 { format!(" (and {} more)", unreadable.len() - 1) } else { String::new() };
            report::print(format_args!(
                "cannot read {}{others}, so it is not saved; to save it, make it readable with chmod",
                text_of(first)
            ));
        }
        self.remove(gone.iter().chain(&unreadable))?;
        left_out.0.extend(unreadable);
        // Save the modes first. Once the index is updated, the next checkpoint will not look at these files again.
        modes.update(self.git, &existing, &gone)?;
        let to_escape: Vec<_> =
            existing.extract_if(.., |(name, stat)| escaping::needs_escaping(name, is_link(stat))).collect();
        // Git writes the files that it counts as big into one pack, which is much quicker than a loose object for each.
        let has_most = self.git.borrowed.as_ref().is_some_and(|folders| !folders.is_empty());
        let as_pack = if existing.len() < MIN_PACK_OBJECTS || has_most {
            ""
        } else {
            "-c core.bigFileThreshold=1 -c pack.compression=1 "
        };
        let add = format!("{as_pack}update-index -z --add --remove --replace --stdin");
        self.feed(&add, existing.iter().map(|(name, _)| name))?;
        to_escape.chunks(100).try_for_each(|files| self.add_escaped(files))
    }

    /// Adds files whose names need escaping. Git would refuse to read them by name, so they are hashed separately.
    fn add_escaped(&self, files: &[(GitName, Stat)]) -> io::Result<()> {
        let mut hash = self.git.store("hash-object -w --no-filters --");
        for (number, (name, stat)) in files.iter().enumerate() {
            let file = self.git.full_path(name);
            let target = || self.git.scratch_file(&format!("link-{number}"), &name_of(&fs::read_link(&file)?));
            hash = hash.arg(if is_link(stat) { target()? } else { file });
        }
        let mode = |stat: &Stat| match stat.st_mode & 0o100 {
            _ if is_link(stat) => MODE_SYMLINK,
            0 => MODE_REGULAR,
            _ => MODE_EXECUTABLE,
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

/// Whether `name` is a relative path that stays inside the project and outside every git directory.
pub fn is_safe_path(git: &Git, name: &[u8]) -> bool {
    // On a case-insensitive file system, `.Git` is the git directory.
    let is_git_dir = |path: &Path| {
        let inode = |path: &Path| nofollow::stat(&git.args.root.join(path)).ok().map(|stat| stat.st_ino);
        inode(path).is_some_and(|own| inode(&path.with_file_name(".git")) == Some(own))
    };
    name.split(|byte| *byte == b'/').all(|part| !matches!(part, b"" | b"." | b".." | b".git"))
        && !(escaping::needs_escaping(name, false) && path_of(name).ancestors().any(is_git_dir))
}
