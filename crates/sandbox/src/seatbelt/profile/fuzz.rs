//! The fuzz target for paths as Seatbelt's regular expressions.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::escape::{Extent, any_case};

/// Checks that the pattern decodes to the path again, so that no byte of the path acts as an operator.
pub fn seatbelt(path: &[u8]) {
    let is_operator = |byte: &u8| b"$()*+.?[\\]^{|}".contains(byte);
    for (extent, end) in [(Extent::Entry, "$"), (Extent::Tree, "(/|$)")] {
        let pattern = any_case(OsStr::from_bytes(path).as_ref(), extent);
        let rest = pattern.as_bytes().strip_prefix(b"^(/System/Volumes/Data)?").unwrap();
        let (mut rest, mut read) = (rest.strip_suffix(end.as_bytes()).unwrap(), Vec::new());
        while !rest.is_empty() {
            let (byte, after) = match rest {
                [b'[', lower @ b'a'..=b'z', upper, b']', after @ ..] if *upper == lower - 32 => (lower, after),
                [b'\\', byte, after @ ..] if is_operator(byte) => (byte, after),
                [byte, after @ ..] if !is_operator(byte) && !byte.is_ascii_alphabetic() => (byte, after),
                _ => panic!("{pattern:?} is more than a path"),
            };
            read.push(*byte);
            rest = after;
        }
        assert_eq!(read, path.to_ascii_lowercase());
    }
}
