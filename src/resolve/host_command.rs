//! Prepares a command of the user's that runs outside the box, such as one that prints a token. No box may be able to
//! influence which code it runs.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use sys::disk;

use super::builder::PolicyBuilder;
use super::{Error, HostEnv};

/// The characters that may separate paths in shell text.
const SEPARATORS: [char; 16] = [' ', '\t', '\n', '=', ';', '"', '\'', '|', '&', '(', ')', '<', '>', '`', ':', ','];

pub struct HostCommand {
    program: PathBuf,
    arguments: Vec<OsString>,
    /// PATH without the folders that a box can write.
    path: OsString,
    /// The variables that the command does not inherit.
    dropped: Vec<OsString>,
    /// Whether it names no path that a box can write. A running box could change such a path after the check.
    pub is_safe_during_run: bool,
}

impl HostCommand {
    /// Checks the command, and refuses it if a box could choose what it runs. Relative paths in `words` start from
    /// `base`.
    pub fn new(builder: &PolicyBuilder<'_>, words: &[String], base: Option<&Path>) -> Result<Self, Error> {
        let host_env = builder.host_env;
        let is_exposed = |path: &Path| builder.is_exposed(&disk::resolve(path));
        let refuse = |path: &Path| Error::WritableProgram { command: words.join(" "), path: host_env.typed(path) };
        let folders = std::env::split_paths(host_env.variable("PATH").unwrap_or_default())
            .map(|folder| host_env.folder.join(folder));
        let folders: Vec<PathBuf> = folders.collect();
        let name = words.first().map_or("", String::as_str);
        let program = match name.contains('/') {
            true => Some(host_env.written(base, name.as_ref())),
            false => find_program(&folders, name.as_ref()),
        };
        let program = program.filter(|path| path.is_file()).ok_or_else(|| Error::NoProgram(name.into()))?;
        if let Some(own) = [program.clone()].into_iter().chain(interpreter(&program)).find(|path| is_exposed(path)) {
            return Err(refuse(&own));
        }
        let stem = program.file_name().unwrap_or_default().to_string_lossy();
        let stem = stem.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '.');
        let runs_files = builder.config.list(|layer| &layer.toolchains.interpreters).any(|known| known == stem);
        // The command starts in /, since tools load settings and code from the current folder. Its file arguments must
        // therefore be made absolute. They are recognised by their prefix and not by existing, which a box could
        // influence.
        let argument = |word: &String| match ["./", "../", "~/"].iter().any(|start| word.starts_with(start)) {
            true if !word.contains(SEPARATORS) || !runs_files => host_env.written(base, word.as_ref()).into(),
            _ => OsString::from(word),
        };
        let expanded: Vec<String> = words.iter().skip(1).map(|word| expand(host_env, word)).collect();
        let pieces = expanded.iter().flat_map(|word| word.split(SEPARATORS).chain([word.as_str()]));
        let is_safe_during_run = !pieces.clone().filter(|piece| !piece.is_empty()).any(|piece| {
            let is_relative = ["./", "../", "~/"].iter().any(|start| piece.starts_with(start));
            is_exposed(&if is_relative { host_env.written(base, piece.as_ref()) } else { Path::new("/").join(piece) })
        });
        let mut named = pieces.flat_map(|piece| {
            let as_meant =
                Some(host_env.written(base, piece.as_ref())).filter(|path| piece.contains('/') || path.is_file());
            as_meant.into_iter().chain([Path::new("/").join(piece)]).filter(|path| path.exists())
        });
        // A program that only reads a file may be given one from the project, but an interpreter may not. A link that a
        // box could have made is always refused, since it could point to any of the user's files.
        let is_unsafe =
            |path: &PathBuf| builder.planted_link(&disk::resolve(path)).is_some() || (runs_files && is_exposed(path));
        if let Some(script) = named.find(is_unsafe) {
            return Err(refuse(&script));
        }
        // We can't know which variables make a program load code, so drop every one that names a path that a box can
        // write. HOME is kept, since without it tools would find the same folder in the account database.
        let leads_to_box = |value: &OsStr| paths_in(host_env, value).iter().any(|path| is_exposed(path));
        let dropped =
            host_env.variables.iter().filter(|(name, value)| *name != "PATH" && *name != "HOME" && leads_to_box(value));
        Ok(Self {
            is_safe_during_run,
            dropped: dropped.map(|(name, _)| name.clone()).collect(),
            arguments: words.iter().skip(1).map(argument).collect(),
            path: std::env::join_paths(folders.iter().filter(|folder| !is_exposed(&folder.join("program"))))
                .unwrap_or_default(),
            program,
        })
    }

    /// Like [`Self::new`], for a program that comes with the system. PATH need not have its folder.
    pub fn of_system(builder: &PolicyBuilder<'_>, words: &[&str]) -> Result<Self, Error> {
        let mut words: Vec<String> = words.iter().map(|&word| word.into()).collect();
        for program in words.iter_mut().take(1) {
            let found = system_program(program).ok_or_else(|| Error::NoProgram(program.clone()))?;
            *program = found.to_string_lossy().into_owned();
        }
        Self::new(builder, &words, None)
    }

    /// Names the dropped variables, as a phrase for an error message, since their absence may be why the command
    /// failed.
    pub fn lacks(&self) -> String {
        let names = self.dropped.iter().filter(|name| !["PWD", "OLDPWD", "_"].iter().any(|own| *name == own));
        let names = names.map(|name| format!("${}", name.display())).collect::<Vec<_>>().join(", ");
        if names.is_empty() { names } else { format!(" without {names}, where a box can write") }
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).env("PATH", &self.path).current_dir("/");
        for name in &self.dropped {
            command.env_remove(name);
        }
        command
    }
}

/// Returns the first program called `name` in `folders`, as `execvp` would find it. The `which` crate would not agree
/// with `execvp`, because it expands a `~` in PATH.
pub(super) fn find_program(folders: &[PathBuf], name: &Path) -> Option<PathBuf> {
    folders.iter().map(|folder| folder.join(name)).find(|path| is_program(path))
}

/// Finds a program in the folders that only root can write.
pub fn system_program(name: &str) -> Option<PathBuf> {
    find_program(&["/usr/sbin", "/usr/bin", "/sbin", "/bin"].map(PathBuf::from), name.as_ref())
}

/// Whether `path` is a file that we may execute.
pub fn is_program(path: &Path) -> bool {
    path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok()
}

/// Returns everything in a variable's value that a program running in / might take for a path. The value may be a list,
/// some options or a URL.
fn paths_in(host_env: &HostEnv, value: &OsStr) -> BTreeSet<PathBuf> {
    let text = expand(host_env, &value.to_string_lossy());
    // Split a second time without the spaces, since a path may contain some.
    let pieces =
        text.split(SEPARATORS).chain(text.split([':', ';', '=', '"', '\''])).filter(|piece| piece.contains('/'));
    // Strip the prefix from forms such as `-I/path` and `@/path`.
    let pieces = pieces.map(|piece| {
        PathBuf::from(if piece.starts_with(['-', '@']) {
            piece.trim_start_matches(|letter| letter != '/')
        } else {
            piece
        })
    });
    let listed = std::env::split_paths(value).filter(|path| path.is_absolute());
    pieces.chain(listed).map(|path| host_env.written(Some("/".as_ref()), &path)).collect()
}

/// Replaces `$NAME` and `${NAME}` in `text` by their values.
fn expand(host_env: &HostEnv, text: &str) -> String {
    let mut pieces = text.split('$');
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces.map(|piece| piece.trim_start_matches('{')) {
        let length = piece.find(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_').unwrap_or(piece.len());
        let (name, rest) = piece.split_at(length);
        expanded.push_str(&host_env.variable(name).unwrap_or_default().to_string_lossy());
        expanded.push_str(rest.trim_start_matches(['}', '"']));
    }
    expanded
}

/// Returns the paths in a script's `#!` line.
fn interpreter(program: &Path) -> Vec<PathBuf> {
    let mut start = Vec::new();
    let _ = std::fs::File::open(program).and_then(|file| file.take(256).read_to_end(&mut start));
    let start = String::from_utf8_lossy(&start);
    let line = start.strip_prefix("#!").and_then(|rest| rest.lines().next()).unwrap_or_default();
    line.split_whitespace().filter(|word| word.starts_with('/')).map(PathBuf::from).collect()
}
