//! Joins a project's ignore files into one, which can still be applied after they have changed.

use super::git::Git;
use super::{Name, place, place_of, split};
use crate::disk;

pub const FILE: &[u8] = b".gitignore";
/// Git's own limit.
const LARGEST: u64 = 100 << 20;

pub fn is_rules(name: &[u8]) -> bool {
    name.strip_suffix(FILE).is_some_and(|folder| folder.is_empty() || folder.ends_with(b"/"))
}

/// The user's rules and the repository's, which are in no folder of the project.
pub fn outer(git: &Git) -> Vec<u8> {
    let own = git.brief.repository.as_ref().map(|it| disk::resolve(&it.common_dir.join("info/exclude")).real);
    let texts = git.brief.excludes.iter().chain(&own).map(|file| place::read(file, LARGEST));
    texts.flat_map(|text| anchored(b"", &text)).collect()
}

/// The last rule that matches wins, so the deeper files come later.
pub fn all(git: &Git, mut files: Vec<&Name>) -> Vec<u8> {
    files.sort_by_key(|name| (name.len(), *name));
    files.dedup();
    let mut rules = outer(git);
    for name in files {
        let text = place::read(&place_of(git, name), LARGEST);
        rules.extend(anchored(name.strip_suffix(FILE).unwrap_or_default(), &text));
    }
    rules
}

/// The rules of a file in `folder`, which is empty or ends in a slash, as the root's file would have them.
fn anchored(folder: &[u8], text: &[u8]) -> Vec<u8> {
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
        let (way, pattern): (&[u8], _) = match bare.contains(&b'/') {
            _ if bare.is_empty() => continue,
            // Git matches a plain name much faster.
            false if folder.is_empty() => {
                rules.extend([line, b"\n"].concat());
                continue;
            }
            false => (b"**/", pattern),
            true => (b"", pattern.strip_prefix(b"/").unwrap_or(pattern)),
        };
        rules.extend([sign, b"/", &folder, way, pattern, b"\n"].concat());
    }
    rules
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_keep_their_meaning_at_the_root() {
        let rules = anchored(b"a*/", b"# note\n*.log\n!keep.log\n/top\nsub/x\nout/ \r\n/\n\n\\#hash");
        let expected =
            "/a\\*/**/*.log\n!/a\\*/**/keep.log\n/a\\*/top\n/a\\*/sub/x\n/a\\*/**/out/ \r\n/a\\*/**/\\#hash\n";
        assert_eq!(String::from_utf8(rules).unwrap(), expected);
        assert_eq!(anchored(b"", b"\xef\xbb\xbf*.log\n!a/b"), b"*.log\n!/a/b\n");
    }
}
