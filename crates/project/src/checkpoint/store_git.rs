//! Runs git on the checkpoint store. Git gets only our settings, never the system's, the user's or the project's.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::fs::Mode;
use tempfile::TempDir;

use super::args::HelperArgs;
use super::names::{GitName, join, path_of, split, text_of};
use super::{escaping, in_parallel, nofollow};

/// These are passed with `-c`, so they override every configuration file. Most of them stop git from running a program
/// or trusting a cache that a box could have written.
const SETTINGS: [&str; 16] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.attributesFile=/dev/null",
    "core.commitGraph=false",
    "core.multiPackIndex=false",
    "pack.useBitmaps=false",
    "core.protectNTFS=false",
    "core.protectHFS=false",
    "core.quotePath=false",
    "core.fsync=objects,reference",
    // With `batch`, git silently loses objects when the disk is full. `Snapshot::commit` does the final flush.
    "core.fsyncMethod=writeout-only",
    "gc.auto=0",
    // A merge must not move the user's new file because a copy has renamed the folder that it is in.
    "merge.directoryRenames=false",
    "protocol.allow=never",
    "user.name=ralph-box",
    "user.email=ralph-box@localhost",
];
const VARIABLES: [(&str, &str); 7] = [
    ("GIT_CONFIG_NOSYSTEM", "1"),
    ("GIT_ATTR_NOSYSTEM", "1"),
    ("GIT_NO_REPLACE_OBJECTS", "1"),
    ("GIT_OPTIONAL_LOCKS", "0"),
    // A ref whose object is gone counts as deleted.
    ("GIT_REF_PARANOIA", "0"),
    ("LC_ALL", "C"),
    // Without this, glibc gives zlib's memory back to the kernel after each object, which doubles the time to write many.
    ("MALLOC_TOP_PAD_", "4000000"),
];
/// The store's `info/attributes`. It overrides every `.gitattributes`, so that files are saved and shown unconverted.
const ATTRIBUTES: &str = "* -text -eol -ident -filter -working-tree-encoding !diff\n";

/// The open store, from which git commands are built.
pub struct Git {
    pub args: HelperArgs,
    /// The store's object format: `sha1` or `sha256`.
    pub format: String,
    /// The umask for files in the project. Those in the store are private to the user.
    pub user_umask: Mode,
    /// While a copy's start is being saved, the copy's own `objects` folders. Git need not write what it finds in those.
    /// Nothing is flushed to the disk then, just as the copy's files are not.
    pub borrowed: Option<Vec<PathBuf>>,
    scratch: TempDir,
}

/// A git command that has not run yet.
pub struct GitCommand {
    pub inner: Command,
    /// Names the command in error messages.
    subcommand: String,
    input: Option<File>,
}

/// An entry that differs between two trees.
#[derive(Clone)]
pub struct TreeChange {
    pub name: GitName,
    /// Whether only the second tree has it.
    pub is_new: bool,
    /// Its object in the first tree.
    pub old_object: String,
    /// Its mode and object in the second tree, or `None` if that tree lacks it.
    pub entry: Option<(u32, String)>,
}

impl TreeChange {
    /// Whether the second tree has a submodule's commit here.
    pub fn is_gitlink(&self) -> bool {
        self.entry.as_ref().is_some_and(|(mode, _)| *mode == 0o160_000)
    }
}

impl Git {
    /// Opens the store, and creates its bare repository on first use.
    pub fn open(args: HelperArgs, user_umask: Mode) -> io::Result<Self> {
        let store = &args.store;
        let has_content = |name: &str| store.join(name).metadata().is_ok_and(|file| file.len() > 0);
        if !["HEAD", "info/attributes", "config"].into_iter().all(has_content) {
            // Git could create the subfolders itself, but on a full disk it would only report that they are missing.
            ["objects/pack", "refs/checkpoints"]
                .iter()
                .try_for_each(|folder| fs::create_dir_all(store.join(folder)))?;
            nofollow::replace(&store.join("HEAD"), &mut "ref: refs/heads/none\n".as_bytes())?;
            nofollow::replace(&store.join("info/attributes"), &mut ATTRIBUTES.as_bytes())?;
            let format = args.repository.as_ref().map_or("sha1", |it| object_format(&it.common_dir));
            // No ref in the store reaches the project's commits: a checkpoint only lists them in a text file. Without
            // `preciousObjects`, `git gc` would prune them.
            let config = format!("{}\tpreciousObjects = true\n[core]\n\tbare = true\n", format_config(format));
            nofollow::replace(&store.join("config"), &mut config.as_bytes())?;
        }
        Ok(Self {
            format: object_format(store).into(),
            args,
            user_umask,
            borrowed: None,
            scratch: tempfile::tempdir()?,
        })
    }

    /// Locks the store until the result is dropped. An earlier helper may still be dying after its launcher was
    /// killed, so this waits for it and then removes the index lock that it may have left.
    pub fn lock(&self) -> io::Result<File> {
        let lock = File::open(&self.args.store)?;
        lock.lock()?;
        nofollow::try_remove(&self.args.store.join("index.lock"));
        Ok(lock)
    }

    /// The absolute path of a file in the project.
    pub fn full_path(&self, name: &[u8]) -> PathBuf {
        self.args.root.join(path_of(name))
    }

    /// A path in a temporary folder that is removed when the helper exits.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn scratch_file(&self, name: &str, content: &[u8]) -> io::Result<PathBuf> {
        fs::write(self.scratch(name), content).map(|()| self.scratch(name))
    }

    /// Builds a command that works on the store alone. `words` is split at spaces, so pass paths with `arg`.
    pub fn store(&self, words: &str) -> GitCommand {
        let mut command = Command::new(&self.args.git);
        command.env_clear().envs(VARIABLES).env("HOME", self.scratch("home")).env("TMPDIR", self.scratch.path());
        command.env("PATH", self.scratch("no-programs")).env("GIT_DIR", &self.args.store);
        command.current_dir(&self.args.store).args(SETTINGS.iter().flat_map(|setting| ["-c", setting]));
        if let Some(folders) = &self.borrowed {
            // Git splits this variable at colons, except in a path that is quoted as JSON would quote it.
            let quoted = folders.iter().map(|folder| serde_json::json!(folder.to_string_lossy()).to_string());
            command.env("GIT_ALTERNATE_OBJECT_DIRECTORIES", Vec::from_iter(quoted).join(":"));
            command.args(["-c", "core.fsync=none"]);
        }
        command.args(words.split(' '));
        let subcommand = words.split(' ').find(|word| *word != "-c" && !word.contains('='));
        GitCommand { inner: command, subcommand: subcommand.unwrap_or_default().into(), input: None }
    }

    /// Builds a command that has the project's files as its worktree. It uses the store's index, not the project's.
    pub fn worktree(&self, words: &str) -> GitCommand {
        let mut git = self.store(words).env("GIT_WORK_TREE", &self.args.root);
        git.inner.current_dir(&self.args.root);
        git
    }

    pub fn hash_kind(&self) -> gix_hash::Kind {
        if self.format == "sha1" { gix_hash::Kind::Sha1 } else { gix_hash::Kind::Sha256 }
    }

    /// Hashes `header` and then `content` with the store's algorithm, and returns the result in hex.
    pub fn hash(&self, header: &[u8], content: &mut dyn Read) -> io::Result<String> {
        hash(self.hash_kind(), &mut header.chain(content))
    }

    pub fn empty_tree(&self) -> io::Result<String> {
        self.store("hash-object -t tree --stdin").line()
    }

    /// Lists the files that differ between two trees in the store.
    pub fn diff_trees(&self, from: &str, to: &str) -> io::Result<Vec<TreeChange>> {
        let raw = self.store(&format!("diff-tree -r -z --raw --no-renames {from} {to}")).bytes()?;
        let fields: Vec<&[u8]> = split(&raw, 0).collect();
        let change = |pair: &[&[u8]]| {
            let words: Vec<&str> = str::from_utf8(pair[0]).ok()?.split(' ').collect();
            let [_, mode, old, object, status] = words[..] else { return None };
            let entry = (status != "D").then_some((u32::from_str_radix(mode, 8).ok()?, object.to_owned()));
            Some(TreeChange { name: escaping::unescape(pair[1]), is_new: status == "A", old_object: old.into(), entry })
        };
        fields.chunks_exact(2).map(|pair| change(pair).ok_or_else(|| unparsable("diff-tree"))).collect()
    }

    /// Reads the named objects in order. For each one, `each` gets its position in `names`, and either its id and
    /// content or `None` if it is missing.
    pub fn read_each(
        &self,
        names: impl IntoIterator<Item = impl AsRef<[u8]>>,
        mut each: impl FnMut(usize, Option<(&str, &mut dyn Read)>) -> io::Result<()>,
    ) -> io::Result<()> {
        self.store("cat-file --batch --buffer").input(&join(names, b'\n'))?.stream(|output| {
            for position in 0.. {
                let mut header = String::new();
                if output.read_line(&mut header)? == 0 {
                    break;
                }
                let [object, _, size] = header.split_whitespace().collect::<Vec<_>>()[..] else {
                    each(position, None)?;
                    continue;
                };
                let mut content = output.take(size.parse().map_err(|_| unparsable("cat-file"))?);
                each(position, Some((object, &mut content)))?;
                io::copy(&mut content, &mut io::sink())?;
                output.read_exact(&mut [0])?;
            }
            Ok(())
        })
    }
}

impl GitCommand {
    pub fn arg(mut self, word: impl AsRef<std::ffi::OsStr>) -> Self {
        self.inner.arg(word);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.inner.env(name, value);
        self
    }

    /// Sets standard input. It goes through a temporary file, so that a full pipe can't cause a deadlock.
    pub fn input(self, bytes: &[u8]) -> io::Result<Self> {
        let mut file = tempfile::tempfile()?;
        file.write_all(bytes).and_then(|()| file.rewind())?;
        Ok(self.input_from(file))
    }

    pub fn input_from(self, file: File) -> Self {
        Self { input: Some(file), ..self }
    }

    /// Runs the command, and lets `read` consume its standard output as it arrives.
    pub fn stream<T>(self, read: impl FnOnce(&mut BufReader<ChildStdout>) -> io::Result<T>) -> io::Result<T> {
        self.run(read).map(|(value, _)| value)
    }

    /// Like [`Self::stream`], but also returns git's standard error.
    pub fn run<T>(
        mut self,
        read: impl FnOnce(&mut BufReader<ChildStdout>) -> io::Result<T>,
    ) -> io::Result<(T, Vec<u8>)> {
        self.inner.stdin(self.input.map_or_else(Stdio::null, Stdio::from));
        let mut child: Child = self.inner.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (output, mut stderr) =
            child.stdout.take().zip(child.stderr.take()).ok_or_else(|| unparsable(&self.subcommand))?;
        // Standard error is a pipe and not a file, because the error may be that the disk is full.
        let read_stderr = move || {
            let mut message = Vec::new();
            stderr.read_to_end(&mut message).map(|_| message)
        };
        let (message, outcome) = in_parallel(read_stderr, || read(&mut BufReader::with_capacity(1 << 16, output)));
        let (status, message) = (child.wait()?, message?);
        // If `read` fails and closes the pipe, git dies of SIGPIPE. The reader's error is then the real cause.
        if status.success() || (outcome.is_err() && status.code().is_none()) {
            return outcome.map(|value| (value, message));
        }
        let errors =
            split(&message, b'\n').filter_map(|line| line.strip_prefix(b"fatal: ").or(line.strip_prefix(b"error: ")));
        let cause = errors.map(text_of).next().unwrap_or_else(|| status.to_string());
        Err(io::Error::other(format!("git {}: {cause}", self.subcommand)))
    }

    /// Runs the command, and returns its standard output.
    pub fn bytes(self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.stream(|output| output.read_to_end(&mut bytes)).map(|_| bytes)
    }

    /// Runs a command whose failure is an answer, and returns its standard output together with how it ended.
    pub fn bytes_and_outcome(self) -> (Vec<u8>, io::Result<()>) {
        let mut bytes = Vec::new();
        let outcome = self.stream(|output| output.read_to_end(&mut bytes)).map(drop);
        (bytes, outcome)
    }

    /// Runs the command, and returns its output as text without the final newline.
    pub fn line(self) -> io::Result<String> {
        self.bytes().map(|bytes| text_of(bytes.trim_ascii_end()))
    }

    /// Runs a command that has `-z`, and splits its output at the zero bytes.
    pub fn names(self) -> io::Result<Vec<GitName>> {
        self.bytes().map(|bytes| split(&bytes, 0).map(<[u8]>::to_vec).collect())
    }
}

pub fn object_format(git_dir: &Path) -> &'static str {
    if nofollow::git_config_is(git_dir, "extensions.objectformat", "sha256") { "sha256" } else { "sha1" }
}

/// The start of a git config file for this object format. It ends inside `[extensions]`, so callers can append keys.
pub fn format_config(format: &str) -> String {
    format!("[core]\n\trepositoryformatversion = 1\n[extensions]\n\tobjectFormat = {format}\n")
}

fn unparsable(subcommand: &str) -> io::Error {
    io::Error::other(format!("cannot parse the output of git {subcommand}"))
}

/// Returns the hash of `content` in hex.
pub fn hash(kind: gix_hash::Kind, content: &mut dyn Read) -> io::Result<String> {
    let mut hashing = gix_hash::io::Write::new(io::sink(), kind);
    io::copy(content, &mut hashing)?;
    hashing.hash.try_finalize().map(|id| id.to_string()).map_err(|cause| io::Error::other(cause.to_string()))
}
