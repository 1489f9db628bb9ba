//! Generates git's configuration for a box. It keeps git from committing the stand-in for a hidden file.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

#[derive(Default)]
pub struct GitSetup {
    /// Keys as `section.name` or `section.subsection.name`, with their values.
    pub settings: Vec<(String, String)>,
    pub masks: Vec<GitMasks>,
    /// One shared set of masks, used when there are too many folders for each to have its own.
    pub shared: Option<SharedMasks>,
    /// The user's global excludes and attributes. They are copied into ours, since git reads only one file of each.
    pub excludes: Vec<u8>,
    pub attributes: Vec<u8>,
}

/// The paths that git must leave alone in one repository, which exists or which the box might create.
#[derive(Default)]
pub struct GitMasks {
    pub git_dir: PathBuf,
    /// The paths that `add -A` and `stash -u` must skip. These and `frozen` are relative to the worktree's root.
    pub ignored: Vec<PathBuf>,
    /// The files whose content git must take from its index instead of the worktree.
    pub frozen: Vec<PathBuf>,
    pub has_tracked_stand_in: bool,
}

/// One set of masks for every repository that the box may create beneath some folders. Git tests each `includeIf` at
/// every call, so a set for each of thousands of folders would slow all of them.
#[derive(Default)]
pub struct SharedMasks {
    pub beneath: BTreeSet<PathBuf>,
    /// Each path relative to each folder above it. So a file of the same name in another new repository is ignored too.
    pub ignored: BTreeSet<PathBuf>,
    pub frozen: BTreeSet<PathBuf>,
    /// The absolute paths of the frozen files, which let the filter tell them from other files of the same name.
    pub frozen_files: BTreeSet<PathBuf>,
}

/// This clean filter gives git the content from its index, whatever the stand-in holds. It fails for an untracked file.
const FILTER: &str = "[filter \"ralph-box\"]\nclean = git cat-file blob :0:%f\nsmudge = cat\nrequired = true\n";
/// A stand-in has the size and mtime that the index records, but not the inode or ctime, so git must ignore those.
const COMPARE_LOOSELY: &str = "checkStat = minimal\ntrustCtime = false\n";

impl GitSetup {
    /// Updates the paths for a copy that the box sees at the project's own path.
    pub fn rename(&mut self, from: &Path, to: &Path) {
        let seen = |path: &PathBuf| policy::renamed(path, from, to);
        self.masks.iter_mut().for_each(|masks| masks.git_dir = seen(&masks.git_dir));
        for paths in self.shared.iter_mut().flat_map(|shared| [&mut shared.beneath, &mut shared.frozen_files]) {
            *paths = paths.iter().map(seen).collect();
        }
    }

    pub fn variables(folder: &Path) -> [(OsString, OsString); 3] {
        [
            ("GIT_CONFIG_COUNT".into(), "1".into()),
            ("GIT_CONFIG_KEY_0".into(), "include.path".into()),
            ("GIT_CONFIG_VALUE_0".into(), folder.join("gitconfig").into()),
        ]
    }

    /// Returns the path and content of each configuration file to create in `folder`.
    pub fn files(&self, folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
        let mut config = Vec::new();
        for (key, value) in &self.settings {
            let (section, name) = key.rsplit_once('.').unwrap_or((key, ""));
            let subsection =
                |(section, sub): (&str, &str)| format!("{section} {}", String::from_utf8_lossy(&quote(sub.as_bytes())));
            let section = section.split_once('.').map_or(section.to_owned(), subsection);
            config.extend(
                [format!("[{section}]\n{name} = ").into_bytes(), quote(value.as_bytes()), vec![b'\n']].concat(),
            );
        }
        let mut files = Vec::new();
        // The shared masks are included first, so that a repository's own masks override them.
        if let Some(shared) = &self.shared {
            let included = folder.join("gitconfig-shared");
            for top in &shared.beneath {
                config.extend(include_if(&[pattern(top).as_slice(), b"/**/.git"].concat(), &included));
            }
            files.extend(self.shared_files(shared, included, folder));
        }
        for (number, masks) in self.masks.iter().enumerate() {
            let [included, excludes, attributes] =
                ["gitconfig", "excludes", "attributes"].map(|name| folder.join(format!("{name}-{number}")));
            config.extend(include_if(&pattern(&masks.git_dir), &included));
            let compare = if masks.has_tracked_stand_in { COMPARE_LOOSELY } else { "" };
            let paths = [path_key("excludesFile", &excludes), path_key("attributesFile", &attributes)].concat();
            files.push((included, [FILTER.as_bytes(), b"[core]\n", compare.as_bytes(), &paths].concat()));
            files.push((excludes, pattern_file(&self.excludes, &masks.ignored, "")));
            files.push((attributes, pattern_file(&self.attributes, &masks.frozen, " filter=ralph-box")));
        }
        files.push((folder.join("gitconfig"), config));
        files
    }

    fn shared_files(&self, shared: &SharedMasks, included: PathBuf, folder: &Path) -> [(PathBuf, Vec<u8>); 4] {
        let [excludes, attributes, list] =
            ["excludes", "attributes", "frozen"].map(|name| folder.join(format!("{name}-shared")));
        // The path is quoted for the shell, and `%` is doubled for git.
        let quoted_list = list.to_string_lossy().replace('\'', r"'\''").replace('%', "%%");
        // Only grep's status for "no match" lets the content through, so a failure of grep can't commit a stand-in.
        let clean = format!(
            r#"grep -qxF -e "$(pwd -P)"/%f '{quoted_list}'; if [ $? = 1 ]; then cat; else git cat-file blob :0:%f; fi"#
        );
        let config = [
            b"[filter \"ralph-box-shared\"]\nsmudge = cat\nrequired = true\nclean = ".as_slice(),
            &quote(clean.as_bytes()),
            b"\n[core]\n",
            &path_key("excludesFile", &excludes),
            &path_key("attributesFile", &attributes),
        ];
        let lines = shared.frozen_files.iter().flat_map(|file| file.as_os_str().as_encoded_bytes().iter().chain(b"\n"));
        [
            (included, config.concat()),
            (excludes, pattern_file(&self.excludes, &shared.ignored, "")),
            (attributes, pattern_file(&self.attributes, &shared.frozen, " filter=ralph-box-shared")),
            (list, lines.copied().collect()),
        ]
    }
}

fn include_if(git_dir: &[u8], file: &Path) -> Vec<u8> {
    [b"[includeIf ", quote(&[b"gitdir:", git_dir].concat()).as_slice(), b"]\n", &path_key("path", file)].concat()
}

fn pattern_file<'a>(user_lines: &[u8], hidden: impl IntoIterator<Item = &'a PathBuf>, suffix: &str) -> Vec<u8> {
    let lines = hidden.into_iter().flat_map(|path| [b"/", pattern(path).as_slice(), suffix.as_bytes(), b"\n"].concat());
    user_lines.iter().copied().chain([b'\n']).chain(lines).collect()
}

fn path_key(name: &str, path: &Path) -> Vec<u8> {
    [name.as_bytes(), b" = ", &quote(path.as_os_str().as_encoded_bytes()), b"\n"].concat()
}

/// Returns a git pattern that matches `path`. White space would end the pattern or the line, so it becomes `?`.
fn pattern(path: &Path) -> Vec<u8> {
    let escape = |&byte: &u8| match byte {
        b'*' | b'?' | b'[' | b'\\' => vec![b'\\', byte],
        ..=b' ' => vec![b'?'],
        _ => vec![byte],
    };
    path.as_os_str().as_encoded_bytes().iter().flat_map(escape).collect()
}

fn quote(text: &[u8]) -> Vec<u8> {
    let escape = |&byte: &u8| match byte {
        b'"' | b'\\' => vec![b'\\', byte],
        b'\n' => b"\\n".to_vec(),
        _ => vec![byte],
    };
    [b'"'].into_iter().chain(text.iter().flat_map(escape)).chain([b'"']).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_name_cannot_add_a_line_or_a_wildcard() {
        let hidden = [PathBuf::from("a b/*\n!x.pem")];
        assert_eq!(pattern_file(b"*.log", &hidden, ""), b"*.log\n/a?b/\\*?!x.pem\n");
        assert_eq!(quote(b"a\"\n[core]\\"), br#""a\"\n[core]\\""#);
    }
}
