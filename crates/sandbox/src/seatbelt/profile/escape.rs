//! Escapes a path for a regular expression, which is the only place where a path becomes syntax. The pattern is passed
//! as a parameter, so only the regex compiler reads it, and quotes and newlines need no escaping.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use super::path_table::DATA_VOLUME;

#[derive(Clone, Copy)]
pub enum Extent {
    /// The path alone.
    Entry,
    /// The path and everything beneath it.
    Tree,
}

/// Returns a regular expression for `path`, with or without the data volume's prefix, that ignores ASCII case.
pub fn any_case(path: &Path, extent: Extent) -> OsString {
    let mut pattern = format!("^({DATA_VOLUME})?").into_bytes();
    for &byte in path.as_os_str().as_encoded_bytes() {
        if byte.is_ascii_alphabetic() {
            pattern.extend([b'[', byte.to_ascii_lowercase(), byte.to_ascii_uppercase(), b']']);
        } else if br"\^$.|?*+()[]{}".contains(&byte) {
            pattern.extend([b'\\', byte]);
        } else {
            pattern.push(byte);
        }
    }
    pattern.extend_from_slice(match extent {
        Extent::Entry => b"$",
        Extent::Tree => b"(/|$)",
    });
    OsString::from_vec(pattern)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_add_an_operator() {
        let pattern = any_case("/a.(|)\\\"\n[é]*".as_ref(), Extent::Tree);
        assert_eq!(pattern, "^(/System/Volumes/Data)?/[aA]\\.\\(\\|\\)\\\\\"\n\\[é\\]\\*(/|$)");
    }
}
