//! Recognizes and masks text that looks like a credential.

use std::ops::Range;

/// The prefixes of well-known tokens. The first match is used, so a prefix comes before any shorter form of it.
const PREFIXES: [&str; 20] = [
    "sk-ant-api03-",
    "sk-ant-oat01-",
    "sk-ant-",
    "sk-proj-",
    "sk-or-",
    "sk-",
    "sk_live_",
    "ghp_",
    "gho_",
    "ghs_",
    "ghu_",
    "github_pat_",
    "glpat-",
    "AIza",
    "AKIA",
    "xoxb-",
    "xoxp-",
    "npm_",
    "hf_",
    "sgamp_",
];
/// A token has at least this many characters after its prefix.
const MIN_BODY_LENGTH: usize = 16;
/// A run of this many letters and digits counts as a token even without a known prefix.
const MIN_UNPREFIXED_LENGTH: usize = 32;

pub fn prefix_of(token: &str) -> &'static str {
    PREFIXES.into_iter().find(|prefix| token.starts_with(prefix)).unwrap_or_default()
}

/// Whether `text` contains a well-known kind of token, or a private key.
pub fn holds_known(text: &str) -> bool {
    text.contains("PRIVATE KEY-----") || words(text).any(|word| is_known(&text[word]))
}

/// Replaces tokens with `***`. To be safe, it also masks long runs of letters and digits, the word after `Bearer` or
/// `Basic`, and the user and password in a URL.
pub fn mask(text: &str) -> String {
    let looks_random = |word: &str| {
        word.split(['-', '_'])
            .any(|run| run.len() >= MIN_UNPREFIXED_LENGTH && run.contains(|letter: char| letter.is_ascii_digit()))
    };
    let is_password = |word: &Range<usize>| {
        let (before, after) = (text[..word.start].rsplit('/').next().unwrap_or_default(), &text[word.end..]);
        text[..word.start - before.len()].ends_with("://")
            && !before.contains(['@', ' '])
            && after.split(['/', ' ']).next().is_some_and(|rest| rest.contains('@'))
    };
    let (mut masked, mut copied) = (String::new(), 0);
    for word in words(text) {
        let follows_scheme = ["Bearer ", "Basic "].iter().any(|scheme| text[..word.start].ends_with(scheme));
        let is_web_token = text[word.clone()].starts_with("eyJ") && word.len() > MIN_BODY_LENGTH;
        if is_known(&text[word.clone()])
            || looks_random(&text[word.clone()])
            || is_web_token
            || follows_scheme
            || is_password(&word)
        {
            masked.extend([&text[copied..word.start], "***"]);
            copied = word.end;
        }
    }
    masked + &text[copied..]
}

fn is_known(word: &str) -> bool {
    let prefix = prefix_of(word);
    !prefix.is_empty() && word.len() >= prefix.len() + MIN_BODY_LENGTH
}

fn words(text: &str) -> impl Iterator<Item = Range<usize>> {
    let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_".contains(byte);
    let mut start = 0;
    text.as_bytes().split(move |byte| !is_in_word(byte)).filter_map(move |word| {
        let range = start..start + word.len();
        start = range.end + 1;
        (!word.is_empty()).then_some(range)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_masked_and_ordinary_text_is_not() {
        let token = format!("ghp_{}", "a1".repeat(10));
        assert_eq!(mask(&format!("é --token={token}.")), "é --token=***.");
        assert_eq!(mask("https://me:p.w@example.com/a@b"), "https://***:***.***@example.com/a@b");
        assert_eq!(mask(&format!("Bearer abc {}", "0f".repeat(20))), "Bearer *** ***");
        let plain = "task-list sk-short /home/me/a-very-long-folder-name-with-many-words-2 https://example.com/@scope";
        assert_eq!(mask(plain), plain);
        assert!(holds_known(&token) && !holds_known(plain) && !holds_known(&"0f".repeat(20)));
    }
}
