//! Recognises the tokens in an agent's settings: by their look, or by the name of their key, flag or parameter.

use text::tokens;

use super::settings::Entry;

/// The tables of variables and headers. In these, any word of a key can show that its value is a token.
const NAMED_TABLES: [&str; 4] = ["env", "environment", "headers", "http_headers"];
const WORDS: [&str; 10] =
    ["token", "key", "apikey", "secret", "password", "pass", "pat", "authorization", "cookie", "pwd"];
/// Elsewhere a key must end in one of these, as `apiKey` does.
const ENDINGS: [&str; 5] = ["apikey", "api_key", "token", "secret", "password"];
/// A name that ends in one of these is about a token, but its value is none.
const HARMLESS_WORDS: [&str; 8] = ["file", "path", "url", "var", "name", "type", "id", "header"];
const SEPARATORS: [char; 10] = [' ', '\u{a0}', '\r', '\t', '\n', '"', '\'', '=', '&', '?'];
const MIN_LENGTH: usize = 8;

/// Returns the tokens in `entry`, each with the name by which `--secret` and `--env` know it.
pub fn find(entry: &Entry) -> Vec<(String, String)> {
    let from_end = |count: usize| entry.keys.iter().nth_back(count).map_or("", String::as_str);
    let (key, table) = (from_end(0), from_end(1));
    let is_named = has_ending(key)
        || (NAMED_TABLES.contains(&table) && has_word(key))
        || (entry.previous.starts_with('-') && !entry.previous.contains('=') && has_word(&entry.previous));
    let found = if is_named && is_literal(&entry.text) { vec![entry.text.as_str()] } else { within(&entry.text) };

    let words = entry.keys.iter().rev().take(3).rev().filter(|key| !NAMED_TABLES.contains(&key.as_str()));
    let name = match words.cloned().collect::<Vec<_>>().join("_") {
        _ if table.starts_with("env") => key.to_owned(),
        path => path.to_uppercase().replace(|letter: char| !letter.is_ascii_alphanumeric(), "_"),
    };
    found.into_iter().map(|token| (name.clone(), token.to_owned())).collect()
}

/// Finds the tokens in a command, a URL or a header.
pub fn within(text: &str) -> Vec<&str> {
    let (mut found, mut is_announced, mut previous) = (Vec::new(), false, "");
    for piece in text.split_inclusive(SEPARATORS) {
        let word = piece.trim_end_matches(SEPARATORS);
        if word.is_empty() || word == ":" {
            is_announced |= piece == "=" && has_word(previous);
            continue;
        }
        previous = word;
        found.extend(
            (tokens::holds_known(word) || has_password(word) || (is_announced && is_literal(word))).then_some(word),
        );
        let is_name = word.starts_with('-') || word.ends_with(':') || piece.ends_with('=');
        is_announced = word == "Bearer"
            || (is_name && has_word(word.trim_end_matches(':')))
            || (piece.ends_with('"') && has_ending(word));
    }
    found
}

fn has_ending(name: &str) -> bool {
    ENDINGS.iter().any(|ending| name.to_lowercase().ends_with(ending))
}

fn has_word(name: &str) -> bool {
    let lower = name.to_lowercase();
    let words: Vec<&str> = lower.split(['_', '-']).collect();
    has_ending(name)
        || (words.iter().any(|it| WORDS.contains(it)) && !words.last().is_some_and(|it| HARMLESS_WORDS.contains(it)))
}

/// Whether `text` could be a token, and not a number, a path, a flag or a reference to a variable.
fn is_literal(text: &str) -> bool {
    text.len() >= MIN_LENGTH
        && !text.starts_with(['/', '~', '.', '-', '{', '!'])
        && !text.contains("${")
        && !text.starts_with('$')
        && !text.contains(" $")
        && !text.bytes().all(|byte| byte.is_ascii_digit())
}

fn has_password(word: &str) -> bool {
    let authority = word.split_once("://").and_then(|(_, rest)| rest.split('/').next()?.rsplit_once('@'));
    authority.is_some_and(|(user, _)| user.contains(':') && !user.contains('$'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens_in(keys: &str, previous: &str, text: &str) -> Vec<String> {
        let entry =
            Entry { keys: keys.split('.').map(String::from).collect(), previous: previous.into(), text: text.into() };
        find(&entry).into_iter().map(|(_, token)| token).collect()
    }

    #[test]
    fn a_token_is_found_wherever_people_put_one() {
        for (keys, previous, text) in [
            ("env.AWS_BEARER_TOKEN_BEDROCK", "", "made-up-1"),
            ("x.env.DB_PASS", "", "made-up-1"),
            ("env.ANTHROPIC_CUSTOM_HEADERS", "", "X-Api-Key: made-up-1"),
            ("x.args", "--api-key", "made-up-1"),
            ("x.args", "", "--token=made-up-1"),
            ("x.args", "--header", "Authorization: Bearer made-up-1"),
            ("x.url", "", "https://example.com/mcp?a=b&apiKey=made-up-1"),
            ("x.options.apiKey", "", "made-up-1"),
            ("", "", "model = typo\rTRACKER_TOKEN\u{a0}= 'made-up-1'\r"),
            ("", "", r#"{ // mine\n "apiKey": "made-up-1" }"#),
        ] {
            assert_eq!(tokens_in(keys, previous, text), ["made-up-1"], "{keys} {text}");
        }
    }

    #[test]
    fn other_settings_stay() {
        for (keys, text) in [
            ("env.MAX_THINKING_TOKENS", "100000000"),
            ("env.API_KEY_HEADER", "X-Made-Up"),
            ("x.headers.Authorization", "Bearer ${TOKEN}"),
            ("x.bearer_token_env_var", "TRACKER_TOKEN"),
            ("x.options.apiKey", "{env:MY_API_KEY}"),
            ("hooks.prompt", "Check that no token whatsoever is printed"),
            ("bindings.key", "ctrl+shift+k"),
        ] {
            assert_eq!(tokens_in(keys, "", text), [""; 0], "{keys} {text}");
        }
    }
}
