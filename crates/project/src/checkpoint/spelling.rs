//! Git refuses `.git` in any case as part of a path, and `.gitmodules` in a link's. In the store such a part has a `%`
//! after it, and so has one that already ends in some.

use super::Name;

pub fn is_refused(name: &[u8], is_link: bool) -> bool {
    parts(name).any(|part| needs_mark(part, is_link))
}

pub fn stored(name: &[u8], is_link: bool) -> Name {
    let marked = parts(name).map(|part| [part, if needs_mark(part, is_link) { b"%" } else { b"" }].concat());
    marked.collect::<Vec<_>>().join(&b'/')
}

pub fn real(name: &[u8]) -> Name {
    if !name.contains(&b'%') {
        return name.to_vec();
    }
    let bare = parts(name).map(|part| part.strip_suffix(b"%").filter(|rest| needs_mark(rest, true)).unwrap_or(part));
    bare.collect::<Vec<_>>().join(&b'/')
}

fn parts(name: &[u8]) -> impl Iterator<Item = &[u8]> {
    name.split(|byte| *byte == b'/')
}

fn needs_mark(part: &[u8], is_link: bool) -> bool {
    let stem = &part[..part.iter().rposition(|byte| *byte != b'%').map_or(0, |last| last + 1)];
    stem.eq_ignore_ascii_case(b".git") || (stem.eq_ignore_ascii_case(b".gitmodules") && (is_link || stem != part))
}
