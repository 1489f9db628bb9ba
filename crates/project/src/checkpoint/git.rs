//! Runs git on the store, with no configuration but ours.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use tempfile::TempDir;

use super::{HelperArgs, Name, both, join, place, spelling, split, text_of};

/// They outrank any file. Most keep git from trusting a shortcut that a box could have written.
const SETTINGS: [&str; 15] = [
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
    // Not `batch`, with which git drops objects without a word when the disk fills. `Saved::store` flushes the disk.
    "core.fsyncMethod=writeout-only",
    "gc.auto=0",
    "protocol.allow=never",
    "user.name=ralph-box",
    "user.email=ralph-box@localhost",
];
const VARIABLES: [(&str, &str); 6] = [
    ("GIT_CONFIG_NOSYSTEM", "1"),
    ("GIT_ATTR_NOSYSTEM", "1"),
    ("GIT_NO_REPLACE_OBJECTS", "1"),
    ("GIT_OPTIONAL_LOCKS", "0"),
    // A ref whose object is gone counts as deleted.
    ("GIT_REF_PARANOIA", "0"),
    ("LC_ALL", "C"),
];
/// They outrank every `.gitattributes`, so that bytes are saved and shown as they are.
const ATTRIBUTES: &str = "* -text -eol -ident -filter -working-tree-encoding !diff\n";
const CHECKPOINTS_A_PACK: u32 = 50;

pub struct Git {
    pub args: HelperArgs,
    /// `sha1` or `sha256`.
    pub format: String,
    scratch: TempDir,
}

/// One command of git's.
pub struct Call {
    pub command: Command,
    verb: String,
    input: Option<File>,
}

/// An entry that differs between two trees.
pub struct Change {
    pub name: Name,
    pub is_new: bool,
    /// Its object in the first tree.
    pub earlier: String,
    /// Its mode and object in the second tree, if it is there.
    pub entry: Option<(u32, String)>,
}

impl Git {
    /// Makes the store's repository if it is not there.
    pub fn open(args: HelperArgs) -> io::Result<Self> {
        let store = &args.store;
        if !store.join("config").exists() {
            // Git would make the inner ones, but on a full disk it then says only that they are missing.
            ["objects/pack", "refs/checkpoints"]
                .iter()
                .try_for_each(|folder| fs::create_dir_all(store.join(folder)))?;
            place::put(&store.join("HEAD"), &mut "ref: refs/heads/none\n".as_bytes())?;
            place::put(&store.join("info/attributes"), &mut ATTRIBUTES.as_bytes())?;
            let format = args.repository.as_ref().map_or("sha1", |it| object_format(&it.common_dir));
            // Only the checkpoints' text names the project's commits, so git would take them for garbage.
            let config = format!("{}\tpreciousObjects = true\n[core]\n\tbare = true\n", format_config(format));
            place::put(&store.join("config"), &mut config.as_bytes())?;
        }
        Ok(Self { format: object_format(store).into(), args, scratch: tempfile::tempdir()? })
    }

    /// Waits for a box that is being killed, and clears what it left.
    pub fn take_turn(&self) -> io::Result<File> {
        let turn = File::open(&self.args.store)?;
        turn.lock()?;
        place::discard(&self.args.store.join("index.lock"));
        Ok(turn)
    }

    /// A place for a file that ends with the box.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn scratch_file(&self, name: &str, content: &[u8]) -> io::Result<PathBuf> {
        fs::write(self.scratch(name), content).map(|()| self.scratch(name))
    }

    /// `words` are split at spaces.
    pub fn store(&self, words: &str) -> Call {
        let mut command = Command::new(&self.args.git);
        command.env_clear().envs(VARIABLES).env("HOME", self.scratch("home")).env("TMPDIR", self.scratch.path());
        command.env("PATH", self.scratch("no-programs")).env("GIT_DIR", &self.args.store);
        command.current_dir(&self.args.store).args(SETTINGS.iter().flat_map(|setting| ["-c", setting]));
        command.args(words.split(' '));
        Call { command, verb: words.split(' ').next().unwrap_or_default().into(), input: None }
    }

    /// With the project's files as the worktree. The store's index remembers what they were last time.
    pub fn files(&self, words: &str) -> Call {
        let mut call = self.store(words).env("GIT_WORK_TREE", &self.args.root);
        call.command.current_dir(&self.args.root);
        call
    }

    pub fn changes(&self, from: &str, to: &str) -> io::Result<Vec<Change>> {
        let raw = self.store(&format!("diff-tree -r -z --raw --no-renames {from} {to}")).bytes()?;
        let fields: Vec<&[u8]> = split(&raw, 0).collect();
        let change = |pair: &[&[u8]]| {
            let words: Vec<&str> = str::from_utf8(pair[0]).ok()?.split(' ').collect();
            let [_, mode, earlier, object, status] = words[..] else { return None };
            let entry = (status != "D").then_some((u32::from_str_radix(mode, 8).ok()?, object.to_owned()));
            Some(Change { name: spelling::real(pair[1]), is_new: status == "A", earlier: earlier.into(), entry })
        };
        fields.chunks_exact(2).map(|pair| change(pair).ok_or_else(|| unreadable("diff-tree"))).collect()
    }

    /// Gives `each` the content of the named objects in turn, or `None` for one that is missing.
    pub fn read_each(
        &self,
        names: impl IntoIterator<Item = impl AsRef<[u8]>>,
        mut each: impl FnMut(usize, Option<(&str, &mut dyn Read)>) -> io::Result<()>,
    ) -> io::Result<()> {
        self.store("cat-file --batch --buffer").input(&join(names, b'\n'))?.stream(|output| {
            for place in 0.. {
                let mut header = String::new();
                if output.read_line(&mut header)? == 0 {
                    break;
                }
                let [object, _, size] = header.split_whitespace().collect::<Vec<_>>()[..] else {
                    each(place, None)?;
                    continue;
                };
                let mut content = output.take(size.parse().map_err(|_| unreadable("cat-file"))?);
                each(place, Some((object, &mut content)))?;
                io::copy(&mut content, &mut io::sink())?;
                output.read_exact(&mut [0])?;
            }
            Ok(())
        })
    }

    /// Packing stores each version of a file, and of the index, as a difference. It can wait if it fails.
    pub fn pack_now_and_then(&self, id: u32) {
        let pack = || {
            let objects = self.args.store.join("objects");
            let mut loose = Vec::new();
            for start in place::names_in(&objects).into_iter().filter(|name| name.len() == 2) {
                let names = place::names_in(&objects.join(&start)).into_iter();
                let names = names.map(|rest| [start.as_encoded_bytes(), rest.as_encoded_bytes()].concat());
                loose.extend(names.filter(|name| name.iter().all(u8::is_ascii_hexdigit)));
            }
            self.store("pack-objects -q --non-empty --window-memory=256m objects/pack/pack")
                .input(&join(loose, b'\n'))?
                .bytes()?;
            self.store("prune-packed -q").bytes()
        };
        if id.is_multiple_of(CHECKPOINTS_A_PACK) {
            let _ = pack();
        }
    }
}

impl Call {
    pub fn arg(mut self, word: impl AsRef<std::ffi::OsStr>) -> Self {
        self.command.arg(word);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn input(self, bytes: &[u8]) -> io::Result<Self> {
        let mut file = tempfile::tempfile()?;
        file.write_all(bytes).and_then(|()| file.rewind())?;
        Ok(self.input_from(file))
    }

    pub fn input_from(self, file: File) -> Self {
        Self { input: Some(file), ..self }
    }

    /// Lets `read` have the output as it comes.
    pub fn stream<T>(self, read: impl FnOnce(&mut BufReader<ChildStdout>) -> io::Result<T>) -> io::Result<T> {
        self.run(read).map(|(value, _)| value)
    }

    /// The same, with what git wrote on standard error.
    pub fn run<T>(
        mut self,
        read: impl FnOnce(&mut BufReader<ChildStdout>) -> io::Result<T>,
    ) -> io::Result<(T, Vec<u8>)> {
        self.command.stdin(self.input.map_or_else(Stdio::null, Stdio::from));
        let mut child: Child = self.command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (output, mut complaints) =
            child.stdout.take().zip(child.stderr.take()).ok_or_else(|| unreadable(&self.verb))?;
        // Not through a file, since the complaint may be that the disk is full.
        let listen = move || {
            let mut said = Vec::new();
            complaints.read_to_end(&mut said).map(|_| said)
        };
        let (said, outcome) = both(listen, || read(&mut BufReader::with_capacity(1 << 16, output)));
        let (status, said) = (child.wait()?, said?);
        // A signal is what it gets when the reader gives up.
        if status.success() || (outcome.is_err() && status.code().is_none()) {
            return outcome.map(|value| (value, said));
        }
        let errors =
            split(&said, b'\n').filter_map(|line| line.strip_prefix(b"fatal: ").or(line.strip_prefix(b"error: ")));
        let cause = errors.map(text_of).next().unwrap_or_else(|| status.to_string());
        Err(io::Error::other(format!("git {}: {cause}", self.verb)))
    }

    pub fn bytes(self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.stream(|output| output.read_to_end(&mut bytes)).map(|_| bytes)
    }

    pub fn line(self) -> io::Result<String> {
        self.bytes().map(|bytes| text_of(bytes.trim_ascii_end()))
    }

    /// For a command with `-z`.
    pub fn names(self) -> io::Result<Vec<Name>> {
        self.bytes().map(|bytes| split(&bytes, 0).map(<[u8]>::to_vec).collect())
    }
}

pub fn object_format(git_dir: &Path) -> &'static str {
    if place::is_set(git_dir, "extensions.objectformat", "sha256") { "sha256" } else { "sha1" }
}

/// The start of a configuration. It ends in the section `extensions`.
pub fn format_config(format: &str) -> String {
    format!("[core]\n\trepositoryformatversion = 1\n[extensions]\n\tobjectFormat = {format}\n")
}

fn unreadable(verb: &str) -> io::Error {
    io::Error::other(format!("git {verb} gave an answer that can't be read"))
}
