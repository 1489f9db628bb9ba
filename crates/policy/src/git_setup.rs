//! The configuration that makes git work in a box, and keeps it from recording a hidden file's stand-in.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

#[derive(Default)]
pub struct GitSetup {
    /// Keys as `section.name` or `section.subsection.name`, with their values.
    pub settings: Vec<(String, String)>,
    pub masks: Vec<GitMasks>,
    /// For the folders that are too many to have masks of their own.
    pub shared: Option<SharedMasks>,
    /// The user's own excludes and attributes, since git reads only one file of each.
    pub excludes: Vec<u8>,
    pub attributes: Vec<u8>,
}

/// The protected paths of one repository, or of one that the box may yet create.
#[derive(Default)]
pub struct GitMasks {
    pub git_dir: PathBuf,
    /// What git is to leave out of `add -A` and `stash -u`. Like `frozen`, relative to the worktree's root.
    pub ignored: Vec<PathBuf>,
    /// The files whose content git is to take from its index.
    pub frozen: Vec<PathBuf>,
    pub has_tracked_stand_in: bool,
}

/// One set of masks for every repository that the box may create beneath some folders. Git tests each `includeIf` at
/// every call, so a set for each of thousands of folders would slow all of them.
#[derive(Default)]
pub struct SharedMasks {
    pub beneath: BTreeSet<PathBuf>,
    /// Each protected path, as seen from each folder above it. So a namesake in another new repository is ignored too.
    pub ignored: BTreeSet<PathBuf>,
    pub frozen: BTreeSet<PathBuf>,
    /// The frozen files' absolute paths, by which the filter lets a namesake through.
    pub frozen_files: BTreeSet<PathBuf>,
}

/// Whatever a stand-in holds, git is given the content that it already has. For an untracked file that fails.
const FILTER: &str = "[filter \"ralph-box\"]\nclean = git cat-file blob :0:%f\nsmudge = cat\nrequired = true\n";
/// A stand-in has the size and time of the index's entry, but can't have its inode.
const COMPARE_LOOSELY: &str = "checkStat = minimal\ntrustCtime = false\n";

impl GitSetup {
    pub fn variables(folder: &Path) -> [(OsString, OsString); 3] {
        [
            ("GIT_CONFIG_COUNT".into(), "1".into()),
            ("GIT_CONFIG_KEY_0".into(), "include.path".into()),
            ("GIT_CONFIG_VALUE_0".into(), folder.join("gitconfig").into()),
        ]
    }

    /// The files to put in `folder`.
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
        // First, so that a repository's own masks replace them.
        if let Some(shared) = &self.shared {
            let own = folder.join("gitconfig-shared");
            for top in &shared.beneath {
                config.extend(include_if(&[pattern(top).as_slice(), b"/**/.git"].concat(), &own));
            }
            files.extend(self.shared_files(shared, own, folder));
        }
        for (number, masks) in self.masks.iter().enumerate() {
            let [own, excludes, attributes] =
                ["gitconfig", "excludes", "attributes"].map(|name| folder.join(format!("{name}-{number}")));
            config.extend(include_if(&pattern(&masks.git_dir), &own));
            let compare = if masks.has_tracked_stand_in { COMPARE_LOOSELY } else { "" };
            let paths = [path_key("excludesFile", &excludes), path_key("attributesFile", &attributes)].concat();
            files.push((own, [FILTER.as_bytes(), b"[core]\n", compare.as_bytes(), &paths].concat()));
            files.push((excludes, listing(&self.excludes, &masks.ignored, "")));
            files.push((attributes, listing(&self.attributes, &masks.frozen, " filter=ralph-box")));
        }
        files.push((folder.join("gitconfig"), config));
        files
    }

    fn shared_files(&self, shared: &SharedMasks, own: PathBuf, folder: &Path) -> [(PathBuf, Vec<u8>); 4] {
        let [excludes, attributes, list] =
            ["excludes", "attributes", "frozen"].map(|name| folder.join(format!("{name}-shared")));
        // The path is quoted for the shell, and `%` is doubled for git.
        let word = list.to_string_lossy().replace('\'', r"'\''").replace('%', "%%");
        // Only grep's "no match" lets the content through, so a failure of grep records nothing.
        let clean = format!(
            r#"grep -qxF -e "$(pwd -P)"/%f '{word}'; if [ $? = 1 ]; then cat; else git cat-file blob :0:%f; fi"#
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
            (own, config.concat()),
            (excludes, listing(&self.excludes, &shared.ignored, "")),
            (attributes, listing(&self.attributes, &shared.frozen, " filter=ralph-box-shared")),
            (list, lines.copied().collect()),
        ]
    }
}

fn include_if(git_dir: &[u8], file: &Path) -> Vec<u8> {
    [b"[includeIf ", quote(&[b"gitdir:", git_dir].concat()).as_slice(), b"]\n", &path_key("path", file)].concat()
}

fn listing<'a>(users: &[u8], hidden: impl IntoIterator<Item = &'a PathBuf>, suffix: &str) -> Vec<u8> {
    let lines = hidden.into_iter().flat_map(|path| [b"/", pattern(path).as_slice(), suffix.as_bytes(), b"\n"].concat());
    users.iter().copied().chain([b'\n']).chain(lines).collect()
}

fn path_key(name: &str, path: &Path) -> Vec<u8> {
    [name.as_bytes(), b" = ", &quote(path.as_os_str().as_encoded_bytes()), b"\n"].concat()
}

/// A pattern for `path`. White space would end the pattern or the line, so `?` stands for it.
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
        assert_eq!(listing(b"*.log", &hidden, ""), b"*.log\n/a?b/\\*?!x.pem\n");
        assert_eq!(quote(b"a\"\n[core]\\"), br#""a\"\n[core]\\""#);
    }
}
