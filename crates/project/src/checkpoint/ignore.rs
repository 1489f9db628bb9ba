//! Combines a project's ignore files into one. A checkpoint saves the result, so that an undo can apply the rules of
//! that time even if a box has changed the files since.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, io};

use sys::disk;
use text::report;

use super::names::{GitName, in_folder, join, path_of, split};
use super::nofollow;
use super::store_git::{Git, GitCommand};

pub const FILE: &[u8] = b".gitignore";
/// The limit on the size of all rules together, counting the folder name that is put before each rule.
const MAX_RULES_BYTES: usize = 8 << 20;
/// How many levels [`excluded_folders`] goes down.
const MAX_EXCLUDED_DEPTH: usize = 3;

pub fn is_ignore_file(name: &[u8]) -> bool {
    name.strip_suffix(FILE).is_some_and(|folder| folder.is_empty() || folder.ends_with(b"/"))
}

/// Combines only the rules from outside the worktree: the user's global ignore file and `info/exclude`.
pub fn global(git: &Git) -> io::Result<Vec<u8>> {
    combine(git, Vec::new())
}

/// Combines the global rules with the ignore files `files`. The last matching rule wins, so deeper files come later.
pub fn combine(git: &Git, mut files: Vec<&GitName>) -> io::Result<Vec<u8>> {
    files.sort_by_key(|name| (name.len(), *name));
    files.dedup();
    let info_exclude = git.args.repository.as_ref().map(|it| disk::resolve(&it.common_dir.join("info/exclude")).real);
    let global = git.args.excludes.iter().cloned().chain(info_exclude).map(|file| (file, b"".as_slice()));
    let inner = files.into_iter().map(|name| (git.full_path(name), name.strip_suffix(FILE).unwrap_or_default()));
    let (mut rules, mut total) = (Vec::new(), 0);
    for (file, folder) in global.chain(inner) {
        let text = nofollow::read(&file, MAX_RULES_BYTES as u64 + 1);
        total += text.len() + split(&text, b'\n').count().saturating_mul(folder.len()).min(MAX_RULES_BYTES);
        // Fail instead of dropping rules, or an undo would remove the files that those rules ignore.
        if total > MAX_RULES_BYTES {
            let file = report::typed(&file, &git.args.root);
            return Err(io::Error::other(format!(
                "with {file}, the ignore rules are over {} MB",
                MAX_RULES_BYTES >> 20
            )));
        }
        rules.extend(relative_to_root(folder, &text));
    }
    Ok(rules)
}

/// Rewrites the rules of an ignore file in `folder`, so that they mean the same in the project's root. `folder` is
/// either empty or ends in a slash.
fn relative_to_root(folder: &[u8], text: &[u8]) -> Vec<u8> {
    let escape = |&byte: &u8| match byte {
        b'*' | b'?' | b'[' | b'\\' => vec![b'\\', byte],
        b'\n' => vec![b'?'],
        _ => vec![byte],
    };
    let folder: Vec<u8> = folder.iter().flat_map(escape).collect();
    let mut rules = Vec::new();
    for line in split(text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text), b'\n').filter(|line| line[0] != b'#') {
        let (sign, pattern) = line.split_at(usize::from(line[0] == b'!'));
        let mut bare = pattern.strip_suffix(b"\r").unwrap_or(pattern);
        while let Some(shorter) = bare.strip_suffix(b" ") {
            bare = shorter;
        }
        let bare = bare.strip_suffix(b"/").unwrap_or(bare);
        let (prefix, pattern): (&[u8], _) = match bare.contains(&b'/') {
            _ if bare.is_empty() => continue,
            // Leave this rule as it is, because git matches a bare name much faster than `/**/name`.
            false if folder.is_empty() => {
                rules.extend([line, b"\n"].concat());
                continue;
            }
            false => (b"**/", pattern),
            true => (b"", pattern.strip_prefix(b"/").unwrap_or(pattern)),
        };
        rules.extend([sign, b"/", &folder, prefix, pattern, b"\n"].concat());
    }
    rules
}

/// Returns the folders among `listed`, which is the output of `LIST_IGNORED`, in which every file is certain to be
/// ignored. Git also lists a folder whose present files merely happen to be, and then its subfolders are examined.
pub fn excluded_folders<'n>(
    root: &Path,
    listed: impl Iterator<Item = &'n GitName>,
    command: impl Fn(&str) -> GitCommand,
) -> io::Result<BTreeSet<GitName>> {
    let mut waiting: BTreeSet<GitName> = listed.filter_map(|name| Some(name.strip_suffix(b"/")?.to_vec())).collect();
    let mut excluded = BTreeSet::new();
    for _ in 0..MAX_EXCLUDED_DEPTH {
        if waiting.is_empty() {
            break;
        }
        // With "./", a name that starts with a colon is not taken for a pattern. The command fails if none is ignored.
        let paths = join(waiting.iter().map(|name| [b"./", name.as_slice()].concat()), 0);
        let (found, _) = command("check-ignore -z --no-index --stdin").input(&paths)?.bytes_and_outcome();
        excluded.extend(split(&found, 0).filter_map(|name| Some(name.strip_prefix(b"./")?.to_vec())));
        let inside = waiting.difference(&excluded).flat_map(|name| {
            let entries = fs::read_dir(root.join(path_of(name))).into_iter().flatten().flatten();
            let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            folders.map(move |entry| in_folder(name, entry.file_name().as_encoded_bytes()))
        });
        waiting = inside.collect();
    }
    Ok(excluded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_keep_their_meaning_at_the_root() {
        let rules = relative_to_root(b"a*/", b"# note\n*.log\n!keep.log\n/top\nsub/x\nout/ \r\n/\n\n\\#hash");
        let expected =
            "/a\\*/**/*.log\n!/a\\*/**/keep.log\n/a\\*/top\n/a\\*/sub/x\n/a\\*/**/out/ \r\n/a\\*/**/\\#hash\n";
        assert_eq!(String::from_utf8(rules).unwrap(), expected);
        assert_eq!(relative_to_root(b"", b"\xef\xbb\xbf*.log\n!a/b"), b"*.log\n!/a/b\n");
    }
}
