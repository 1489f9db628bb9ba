//! Compares the strict reader and the editor with real git, on random files. `RALPH_BOX_TEST_SEEDS=FIRST..END` chooses
//! the random seeds.

use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::process::Command;

use fastrand::Rng;
use policy::{Keys, NO_VALUE};

use super::Config;

const HEADERS: &[&str] = &[
    "[core]",
    "[Alias]",
    "[a.B]",
    "[a.b.c]",
    "[a \"B\"]",
    "[a.B \"c\"]",
    "[a \t\"é ]#\"]",
    r#"[a "q\"\\"]"#,
    "[a \"\"]",
];
const NAMES: &[&str] = &["x", "Y", "long-name2"];
const WORDS: &[&str] = &[
    "v",
    "é",
    " ",
    "\t",
    "=",
    "[a]",
    "'",
    "\x1b",
    "\"\"",
    "\" #;\t\"",
    r"\\",
    "\\\"",
    r"\n",
    r"\t",
    r"\b",
    "\\\n",
    "\\\r\n",
    "\"a \\\n b\"",
];
const LINE_ENDS: &[&str] = &["\n", "\n", "\r\n", "\n\n", " \n", " # \"note\\\n", ";x = 1\r\n", "\n# note\n"];
const DAMAGE: &[&[u8]] = &[
    b"\\",
    b"\"",
    b"\n",
    b"\r",
    b"\0",
    b"\x0b",
    b"\x0c",
    b"\xff",
    b"\xef\xbb\xbf",
    b"\xff\xfe",
    b"+/v8",
    b"[",
    b"]",
    b" ",
    b"\t",
    b".",
    b"#",
    b";",
    b"=",
    b"_",
    b"-",
    b"1",
    b"x",
    b"\\\n",
    b"[b]",
    b"\xc2\xa0",
];

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// Generates a valid file, such as a user might write.
fn valid_file(rng: &mut Rng) -> Vec<u8> {
    let mut text = String::from(pick(rng, &["", "", "\u{feff}", "; top\n"]));
    for _ in 0..rng.usize(1..4) {
        text.extend([pick(rng, HEADERS), pick(rng, &["\n", "\n", "\r\n", " ", "", " # note\n"])]);
        for _ in 0..rng.usize(..4) {
            text.extend([pick(rng, &["", "\t", "  "]), pick(rng, NAMES)]);
            if rng.usize(..6) == 0 {
                text.push_str(pick(rng, &["\n", " \n", "\r\n"]));
                continue;
            }
            text.push_str(pick(rng, &["=", " = ", "\t=\t"]));
            text.extend((0..rng.usize(..6)).map(|_| pick(rng, WORDS)));
            text.push_str(pick(rng, LINE_ENDS));
        }
    }
    text.into_bytes()
}

fn damage(rng: &mut Rng, bytes: &mut Vec<u8>) {
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..=bytes.len());
        match rng.usize(..6) {
            0 => bytes.truncate(at),
            1 if at < bytes.len() => drop(bytes.remove(at)),
            _ => drop(bytes.splice(at..at, pick(rng, DAMAGE).iter().copied())),
        }
    }
}

fn read_by_git(bytes: &[u8]) -> Option<Keys> {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join("file"), bytes).unwrap();
    let mut git = Command::new("git");
    git.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).env("HOME", home.path());
    let output = git.args(["config", "-l", "-z", "-f", "file"]).current_dir(home.path()).output().unwrap();
    let mut keys = Keys::new();
    for entry in output.stdout.split(|&byte| byte == 0).filter(|entry| !entry.is_empty()) {
        let mut parts = entry.splitn(2, |&byte| byte == b'\n');
        let key = String::from_utf8_lossy(parts.next().unwrap()).into_owned();
        keys.entry(key)
            .or_default()
            .push(parts.next().map_or(NO_VALUE.into(), |value| OsString::from_vec(value.into())));
    }
    output.status.success().then_some(keys)
}

/// Git before 2.45 reads an unquoted tab as a space.
fn without_tabs(mut keys: Keys) -> Keys {
    for value in keys.values_mut().flatten() {
        let bytes = value.as_encoded_bytes().iter().map(|&byte| if byte == b'\t' { b' ' } else { byte });
        *value = OsString::from_vec(bytes.collect());
    }
    keys
}

#[track_caller]
fn assert_git_reads(bytes: &[u8], keys: Keys) {
    assert_eq!(read_by_git(bytes).map(without_tabs), Some(without_tabs(keys)), "{}", bytes.escape_ascii());
}

fn seeds() -> Range<u64> {
    let chosen = std::env::var("RALPH_BOX_TEST_SEEDS").unwrap_or("0..300".into());
    let (first, end) = chosen.split_once("..").unwrap();
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn a_users_file_is_read_as_git_reads_it() {
    for seed in seeds() {
        let bytes = valid_file(&mut Rng::with_seed(seed));
        assert_git_reads(&bytes, Config::keys(&bytes).unwrap_or_else(|| panic!("refused {}", bytes.escape_ascii())));
    }
}

#[test]
fn a_damaged_file_is_refused_or_read_as_git_reads_it() {
    for mut rng in seeds().map(Rng::with_seed) {
        for _ in 0..4 {
            let mut bytes = valid_file(&mut rng);
            damage(&mut rng, &mut bytes);
            if let Some(keys) = Config::keys(&bytes) {
                assert_git_reads(&bytes, keys);
            }
        }
    }
}

#[test]
fn git_finds_exactly_the_changes_in_an_edited_file() {
    for mut rng in seeds().map(Rng::with_seed) {
        let mut bytes = valid_file(&mut rng);
        bytes.pop_if(|byte| *byte == b'\n' && rng.bool());
        let Some(mut keys) = Config::keys(&bytes) else { continue };
        let others = Config::keys(&valid_file(&mut rng)).unwrap();
        let values: Vec<_> = others.values().cloned().chain([Vec::new(), Vec::new()]).collect();
        let mut changes = Keys::new();
        for key in keys.keys().chain(others.keys()) {
            changes.extend(rng.bool().then(|| (key.clone(), values[rng.usize(..values.len())].clone())));
        }
        let edited = Config::with_keys(&bytes, &changes);
        let edited = edited.unwrap_or_else(|| panic!("refused {changes:?} in {}", bytes.escape_ascii()));
        keys.extend(changes);
        keys.retain(|_, values| !values.is_empty());
        assert_git_reads(&edited, keys);
    }
}
