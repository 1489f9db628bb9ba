//! Escapes the paths that git refuses to store.
//!
//! Git refuses a path with a component `.git`, in upper or lower case, and a symbolic link with a component
//! `.gitmodules`. In the store, such a component gets a `%` appended. To keep this reversible, so does one of those
//! names that is already followed by `%` signs: `.Git` is stored as `.Git%`, and `.Git%` as `.Git%%`.

use super::names::GitName;

pub fn needs_escaping(name: &[u8], is_link: bool) -> bool {
    components(name).any(|component| component_needs_escaping(component, is_link))
}

pub fn escape(name: &[u8], is_link: bool) -> GitName {
    let escaped = components(name)
        .map(|component| [component, if component_needs_escaping(component, is_link) { b"%" } else { b"" }].concat());
    escaped.collect::<Vec<_>>().join(&b'/')
}

pub fn unescape(name: &[u8]) -> GitName {
    if !name.contains(&b'%') {
        return name.to_vec();
    }
    let unescaped = components(name).map(|component| {
        component.strip_suffix(b"%").filter(|rest| component_needs_escaping(rest, true)).unwrap_or(component)
    });
    unescaped.collect::<Vec<_>>().join(&b'/')
}

fn components(name: &[u8]) -> impl Iterator<Item = &[u8]> {
    name.split(|byte| *byte == b'/')
}

fn component_needs_escaping(component: &[u8], is_link: bool) -> bool {
    let stem = &component[..component.iter().rposition(|byte| *byte != b'%').map_or(0, |last| last + 1)];
    stem.eq_ignore_ascii_case(b".git") || (stem.eq_ignore_ascii_case(b".gitmodules") && (is_link || stem != component))
}
