//! Reads the project's repository, and copies what it has into the store. Git is given a configuration of ours in
//! place of the repository's, so it knows no hook, filter, monitor or remote.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use sys::report;

use super::git::{self, Call, Git};
use super::saved::{ALL_REFS, History, NO_OBJECT, OLDER_STASH, STASH, parse_refs};
use super::{Name, join, place, split, text_of};
use crate::git::Repository;

/// The files that a repository's worktrees share.
pub const SHARED: [&str; 2] = ["shallow", "info/exclude"];
/// Stands for the main worktree's HEAD in a linked one. It comes back only if it is gone.
pub const MAIN_HEAD: &str = "main-HEAD";
/// A worktree's own: the index, and what marks a merge or a rebase as under way.
const OWN: [&str; 9] = [
    "index",
    "MERGE_HEAD",
    "MERGE_MSG",
    "MERGE_MODE",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "REBASE_HEAD",
    "AUTO_MERGE",
    "MERGE_AUTOSTASH",
];
pub const OWN_FOLDERS: [&str; 3] = ["rebase-merge", "rebase-apply", "sequencer"];
/// Fewer objects are kept one by one, so that a long loop does not make a thousand packs.
const SMALLEST_PACK: usize = 200;
const REF_LINE: &str = "--format=%(objectname) %(refname) %(symref)";

pub struct Project<'a> {
    pub git: &'a Git,
    pub repository: &'a Repository,
}

impl<'a> Project<'a> {
    /// `None` if there is no repository that git can open.
    pub fn open(git: &'a Git) -> io::Result<Option<Self>> {
        let Some(repository) = &git.args.repository else { return Ok(None) };
        let common = &repository.common_dir;
        if !has_head(&repository.git_dir) || !["objects", "refs"].iter().all(|name| common.join(name).is_dir()) {
            return Ok(None);
        }
        if git::object_format(common) != git.format {
            report::print(
                "the repository's hash is not that of its checkpoints, so only files are saved; start afresh with: ralph-box clean --all",
            );
            return Ok(None);
        }
        let shadow = git.scratch("common");
        if shadow.exists() {
            return Ok(Some(Self { git, repository }));
        }
        fs::create_dir(&shadow)?;
        let tables = if uses_tables(repository) { "\trefStorage = reftable\n" } else { "" };
        fs::write(shadow.join("config"), git::format_config(&git.format) + tables)?;
        for name in ["objects", "refs", "packed-refs", "reftable", "logs", "worktrees"] {
            std::os::unix::fs::symlink(common.join(name), shadow.join(name))?;
        }
        Ok(Some(Self { git, repository }))
    }

    pub fn call(&self, words: &str) -> Call {
        self.git.files(words).env("GIT_DIR", &self.repository.git_dir).env("GIT_COMMON_DIR", self.git.scratch("common"))
    }

    /// With `HEAD` and the older stashes, and without the refs that only name another.
    pub fn refs(&self) -> io::Result<BTreeMap<Name, String>> {
        let mut refs = parse_refs(&self.call("for-each-ref").arg(REF_LINE).bytes()?);
        if refs.contains_key(STASH) {
            let stashes = self.call("rev-list --walk-reflogs refs/stash --").line().unwrap_or_default();
            let older = stashes.lines().enumerate().skip(1);
            refs.extend(older.map(|(number, commit)| (format!("{OLDER_STASH}{number:06}").into(), commit.into())));
        }
        refs.extend(self.call("rev-parse -q --verify HEAD^{commit}").line().ok().map(|head| (b"HEAD".to_vec(), head)));
        Ok(refs)
    }

    /// The refs that are not among the `sound` ones: those that hold junk, and those whose object can't be found.
    fn broken_refs(&self, sound: &BTreeMap<Name, String>) -> io::Result<BTreeMap<Name, String>> {
        let mut lines = Vec::new();
        let list = self.call("for-each-ref").arg(REF_LINE).env("GIT_REF_PARANOIA", "1");
        let (_, complaints) = list.run(|output| output.read_to_end(&mut lines))?;
        let mut refs = parse_refs(&lines);
        if !sound.contains_key(b"HEAD".as_slice()) {
            refs.extend(self.call("rev-parse -q --verify HEAD").line().ok().map(|head| (b"HEAD".to_vec(), head)));
        }
        refs.retain(|name, _| !sound.contains_key(name));
        // The object may be alive in another repository, which this box does not see.
        if place::kind(&self.repository.common_dir.join("objects/info/alternates")).is_none() {
            refs.values_mut().for_each(|object| *object = NO_OBJECT.into());
        }
        let junk = split(&complaints, b'\n').filter_map(|line| line.strip_prefix(b"warning: ignoring broken ref "));
        refs.extend(junk.map(|name| (name.to_vec(), NO_OBJECT.into())));
        Ok(refs)
    }

    /// What is damaged is reported and left out, so that a box can't stop the saving of the rest.
    pub fn save(&self, last: &History) -> io::Result<History> {
        let branch = self.call("symbolic-ref -q HEAD").bytes().unwrap_or_default().trim_ascii_end().to_vec();
        let (refs, unsaved) =
            self.refs().and_then(|refs| self.broken_refs(&refs).map(|broken| (refs, broken))).unwrap_or_else(|cause| {
                warn("the refs", &cause);
                (BTreeMap::new(), [(ALL_REFS.to_vec(), NO_OBJECT.into())].into())
            });
        if let Some((name, _)) =
            unsaved.iter().rfind(|(name, object)| name.starts_with(b"refs/heads/") && *object != NO_OBJECT)
        {
            warn(&text_of(name), &io::Error::other("its objects are in another repository, which --ro would show"));
        }
        let mut history = History { branch, refs, unsaved, state: self.save_state()?, ..History::default() };
        self.save_commits(&mut history, last)?;
        history.staged = match history.state.get("index") {
            None => String::new(),
            index if index == last.state.get("index") && !last.staged.is_empty() => last.staged.clone(),
            Some(_) => self.save_staged().inspect_err(|cause| warn("what is staged", cause)).unwrap_or_default(),
        };
        Ok(history)
    }

    /// As `ls-files -z` lists them. None if the index is damaged.
    pub fn tracked_though_ignored(&self, rules: &Path) -> Vec<u8> {
        self.call("ls-files -z --cached --ignored --exclude-from").arg(rules).bytes().unwrap_or_default()
    }

    /// The index's entries, and the blobs among them.
    pub fn staged(&self) -> io::Result<(Vec<u8>, Vec<u8>)> {
        let entries = self.call("ls-files -z --stage -v").bytes()?;
        let blobs = split(&entries, 0).filter_map(|entry| {
            let mut words = entry.splitn(4, |byte| *byte == b' ').skip(1);
            words.next().filter(|mode| *mode != b"160000").and(words.next())
        });
        let blobs = join(blobs, b'\n');
        Ok((entries, blobs))
    }

    pub fn place_of(&self, state: &str) -> PathBuf {
        match state {
            MAIN_HEAD => self.repository.common_dir.join("HEAD"),
            _ if SHARED.contains(&state) => self.repository.common_dir.join(state),
            _ => self.repository.git_dir.join(state),
        }
    }

    fn save_state(&self) -> io::Result<BTreeMap<String, String>> {
        let names_in = |folder: &str| {
            let entries = place::names_in(&self.repository.git_dir.join(folder));
            let is_plain =
                |name: &String| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
            let names = entries.into_iter().filter_map(|name| name.into_string().ok()).filter(is_plain);
            names.filter(|name| !name.starts_with('.')).collect::<Vec<_>>()
        };
        let mut names: Vec<String> = SHARED.into_iter().chain(OWN).map(String::from).collect();
        names.extend((self.repository.git_dir != self.repository.common_dir).then(|| MAIN_HEAD.into()));
        names.extend(names_in("").into_iter().filter(|name| name.starts_with("sharedindex.")));
        names
            .extend(OWN_FOLDERS.iter().flat_map(|it| names_in(it).into_iter().map(move |name| format!("{it}/{name}"))));
        names.retain(|name| place::open(&self.place_of(name)).is_ok());
        let mut hash = self.git.store("hash-object -w --no-filters --");
        hash.command.args(names.iter().map(|name| self.place_of(name)));
        Ok(names.into_iter().zip(split(&hash.bytes()?, b'\n').map(text_of)).collect())
    }

    fn save_commits(&self, history: &mut History, last: &History) -> io::Result<()> {
        let is_as_deep = history.state.get("shallow") == last.state.get("shallow");
        let known: BTreeSet<&String> = last.refs.values().filter(|_| is_as_deep).collect();
        let wanted: BTreeSet<String> = history.refs.values().filter(|it| !known.contains(it)).cloned().collect();
        if wanted.is_empty() {
            return Ok(());
        }
        let shallow = self.git.scratch_file("shallow", &history.shallow(self.git)?)?;
        let packs = place::names_in(&self.repository.common_dir.join("objects/pack"));
        let is_partial = packs.iter().any(|name| name.as_encoded_bytes().ends_with(b".promisor"));
        let walk = format!("{WALK} --missing={}", if is_partial { "allow-any" } else { "error" });
        let copy = |tips: &[&String]| {
            let lines = tips.iter().map(|tip| (*tip).clone()).chain(known.iter().map(|tip| format!("^{tip}")));
            let lines = join(lines, b'\n');
            let objects =
                self.borrowing(self.git.store(&walk)).env("GIT_SHALLOW_FILE", &shallow).input(&lines)?.bytes()?;
            self.copy(&objects)?;
            // The store names each object by its content, so one that was forged is still missing.
            match lacking(self.git.store(LOOK_UP), &objects)?.is_empty() {
                true => Ok(()),
                false => Err(io::Error::other("an object does not match its name")),
            }
        };
        if let Err(cause) = copy(&wanted.iter().collect::<Vec<_>>()) {
            let broken: BTreeSet<&String> = wanted.iter().filter(|tip| copy(&[tip]).is_err()).collect();
            let names: Vec<_> = history.refs.extract_if(.., |_, tip| broken.contains(tip)).collect();
            let named = names.iter().min_by_key(|(name, _)| (*name != history.branch, !name.starts_with(b"refs/")));
            named.iter().for_each(|(name, _)| warn(&text_of(name), &cause));
            history.unsaved.extend(names);
        }
        Ok(())
    }

    fn save_staged(&self) -> io::Result<String> {
        let (entries, blobs) = self.staged()?;
        self.copy(&blobs)?;
        Ok(hex::encode(&Sha256::digest(entries)))
    }

    /// Copies those of the objects, one a line, that the store lacks and the repository has.
    fn copy(&self, objects: &[u8]) -> io::Result<()> {
        let mut wanted = lacking(self.git.store(LOOK_UP), objects)?;
        if !wanted.is_empty() {
            // A partial clone has not fetched them all.
            let absent = lacking(self.call(LOOK_UP), &join(&wanted, b'\n'))?;
            wanted.retain(|object| !absent.contains(object));
        }
        transfer(&self.git.args.store, &wanted, self.call(PACK), |words| self.git.store(words))
    }

    /// Lets a call on the store read the repository's objects as well.
    fn borrowing(&self, call: Call) -> Call {
        // By a link, since a colon in the path would split it.
        let mut call = call.env("GIT_ALTERNATE_OBJECT_DIRECTORIES", "common/objects");
        call.command.current_dir(self.git.scratch(""));
        call
    }
}

pub const LOOK_UP: &str = "cat-file --buffer --batch-check=%(objectname)";
pub const WALK: &str = "rev-list --objects --no-object-names --stdin";
pub const PACK: &str = "pack-objects -q --stdout --window=0 --delta-base-offset";

/// Those of the objects, one a line, that `look_up` does not find.
pub fn lacking(look_up: Call, objects: &[u8]) -> io::Result<BTreeSet<Vec<u8>>> {
    let found = look_up.input(objects)?.bytes()?;
    Ok(split(&found, b'\n').filter_map(|line| line.strip_suffix(b" missing")).map(<[u8]>::to_vec).collect())
}

/// Has `pack` write the objects, and the repository that `receiver` calls on read them. They wait in `folder`,
/// since the box's temp folder may be memory.
pub fn transfer(
    folder: &Path,
    objects: &BTreeSet<Vec<u8>>,
    pack: Call,
    receiver: impl Fn(&str) -> Call,
) -> io::Result<()> {
    if objects.is_empty() {
        return Ok(());
    }

    let mut file: File = tempfile::tempfile_in(folder)?;
    pack.input(&join(objects, b'\n'))?.stream(|output| io::copy(output, &mut file))?;
    file.rewind()?;
    let words = if objects.len() < SMALLEST_PACK { "unpack-objects -q" } else { "index-pack --stdin" };
    receiver(words).input_from(file).bytes().map(drop)
}

pub fn has_head(git_dir: &Path) -> bool {
    let head = place::read(&git_dir.join("HEAD"), 40);
    head.starts_with(b"ref: refs/") || (head.len() == 40 && head.iter().all(u8::is_ascii_hexdigit))
}

pub fn uses_tables(repository: &Repository) -> bool {
    place::is_set(&repository.common_dir, "extensions.refstorage", "reftable")
}

fn warn(what: &str, cause: &io::Error) {
    report::print(format_args!("cannot save {what} ({cause}), so the checkpoint lacks it; see git fsck"));
}
