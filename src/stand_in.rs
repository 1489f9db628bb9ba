//! Makes the fake token that a box gets in place of a secret.

use policy::Secret;
use sha2::{Digest, Sha256};
use text::tokens;

/// A stand-in has at least this many generated characters, so that it never appears in other text by chance.
const MIN_LENGTH: usize = 24;

/// The stand-in copies only the value's length and well-known prefix, which clients check. It is the same in every run,
/// because agents remember which key the user approved.
pub fn make(name: &str, value: Option<&Secret>) -> String {
    let real = value.map_or("", Secret::reveal);
    let prefix = tokens::prefix_of(real);
    let digits = (0_u32..).flat_map(|block| Sha256::digest(format!("{name} {block}"))).map(|byte| u32::from(byte) % 36);
    let filler =
        digits.filter_map(|digit| char::from_digit(digit, 36)).take((real.len() - prefix.len()).max(MIN_LENGTH));
    prefix.chars().chain(filler).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stand_in_looks_like_the_value_and_tells_nothing_of_it() {
        let stand_in = |name: &str, value: String| make(name, Secret::new(value.as_bytes()).as_ref());
        let key = |letter: &str| format!("sk-ant-api03-{}", letter.repeat(95));
        assert!(stand_in("A", key("x")).starts_with("sk-ant-api03-") && stand_in("A", key("x")).len() == 108);
        assert_eq!(stand_in("A", key("x")), stand_in("A", key("y")));
        assert_ne!(stand_in("A", key("x")), stand_in("B", key("x")));
        assert_eq!(stand_in("A", "pin\n".into()).len(), MIN_LENGTH);
        assert!(Secret::new(b"a\r\nHost: b").is_none() && Secret::new(b" \n").is_none());
    }
}
