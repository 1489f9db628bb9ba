//! A command of the user's that runs outside the box. No box may have a hand in what it runs.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Error;
use super::draft::Draft;
use crate::disk;

pub struct Outside {
    program: PathBuf,
    arguments: Vec<OsString>,
    /// PATH, less the folders that a box can write.
    path: OsString,
}

impl Outside {
    /// Relative paths in `words` start from `base`.
    pub fn new(draft: &Draft<'_>, words: &[String], base: Option<&Path>) -> Result<Self, Error> {
        let machine = draft.machine;
        let is_boxs = |path: &Path| {
            let found = disk::resolve(path);
            draft.planted_link(&found).is_some() || draft.is_box_made(&found.real) || draft.files.writable(&found.real)
        };
        let refuse = |path: &Path| Error::BoxsProgram { command: words.join(" "), path: machine.typed(path) };
        let folders = std::env::split_paths(machine.variable("PATH").unwrap_or_default())
            .map(|folder| machine.folder.join(folder));
        let folders: Vec<PathBuf> = folders.collect();
        let name = words.first().map_or("", String::as_str);
        let program = match name.contains('/') {
            true => Some(machine.written(base, name.as_ref())),
            false => folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file()),
        };
        let program = program.filter(|path| path.is_file()).ok_or_else(|| Error::NoProgram(name.into()))?;
        if is_boxs(&program) {
            return Err(refuse(&program));
        }
        let stem = program.file_name().unwrap_or_default().to_string_lossy();
        let stem = stem.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '.');
        let runs_files = draft.config.list(|layer| &layer.toolchains.interpreters).any(|known| known == stem);
        // It starts in /, since tools take settings and code from the current folder. So its files need whole paths.
        let file = |word: &str| {
            Some(machine.written(base, word.as_ref())).filter(|path| word.contains(['/', '.']) && path.exists())
        };
        let pieces =
            words.iter().skip(1).flat_map(|word| word.split([' ', '=', ';', '"', '\'']).chain([word.as_str()]));
        // A file that is only read may be the project's, but a link there could lead to any of the user's.
        let is_unsafe =
            |path: &PathBuf| draft.planted_link(&disk::resolve(path)).is_some() || (runs_files && is_boxs(path));
        if let Some(script) = pieces.filter_map(file).find(is_unsafe) {
            return Err(refuse(&script));
        }
        Ok(Self {
            arguments: words.iter().skip(1).map(|word| file(word).map_or(word.into(), Into::into)).collect(),
            path: std::env::join_paths(folders.iter().filter(|folder| !is_boxs(&folder.join("program"))))
                .unwrap_or_default(),
            program,
        })
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).env("PATH", &self.path).current_dir("/");
        command
    }
}
