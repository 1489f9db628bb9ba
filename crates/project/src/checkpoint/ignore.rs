//! Joins a project's ignore files into one, which can still be applied after they have changed.

use std::io;

use sys::{disk, report};

use super::git::Git;
use super::{Name, place, place_of, split};

pub const FILE: &[u8] = b".gitignore";
/// The bytes of all rules, each with its folder's name.
const MOST: usize = 8 << 20;

pub fn is_rules(name: &[u8]) -> bool {
    name.strip_suffix(FILE).is_some_and(|folder| folder.is_empty() || folder.ends_with(b"/"))
}

/// The user's rules and the repository's, which are in no folder of the project.
pub fn outer(git: &Git) -> io::Result<Vec<u8>> {
    all(git, Vec::new())
}

/// The last rule that matches wins, so the deeper files come later.
pub fn all(git: &Git, mut files: Vec<&Name>) -> io::Result<Vec<u8>> {
    files.sort_by_key(|name| (name.len(), *name));
    files.dedup();
    let own = git.args.repository.as_ref().map(|it| disk::resolve(&it.common_dir.join("info/exclude")).real);
    let outer = git.args.excludes.iter().cloned().chain(own).map(|file| (file, b"".as_slice()));
    let inner = files.into_iter().map(|name| (place_of(git, name), name.strip_suffix(FILE).unwrap_or_default()));
    let (mut rules, mut total) = (Vec::new(), 0);
    for (file, folder) in outer.chain(inner) {
        let text = place::read(&file, MOST as u64 + 1);
        total += text.len() + split(&text, b'\n').count().saturating_mul(folder.len()).min(MOST);
        // Going on without some would have an undo remove what they ignore.
        if total > MOST {
            let file = report::typed(&file, &git.args.root);
            return Err(io::Error::other(format!("with {file}, the ignore rules are over {} MB", MOST >> 20)));
        }
        rules.extend(anchored(folder, &text));
    }
    Ok(rules)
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
