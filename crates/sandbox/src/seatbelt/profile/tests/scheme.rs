//! Seatbelt's parser is derived from TinyScheme, so TinyScheme gives an independent check of a profile's syntax.

use std::io::Write;
use std::process::Command;

use super::properties::{Random, profile_with};
use super::*;

/// Evaluates the printed profile. The result has one rule on each line, with `/KEY` as each parameter's value.
fn evaluate(profile: &Profile) -> Option<Result<String, String>> {
    let values = profile.parameters.iter().map(|(key, _)| format!("(bind \"{key}\")\n"));
    let mut file = tempfile::NamedTempFile::new().unwrap();
    // TinyScheme does not report a missing parenthesis, but it would then not print the final "end".
    write!(file, "{}{}{profile}(display \"end\")", include_str!("reader.scm"), values.collect::<String>()).unwrap();
    let mut command = Command::new("tinyscheme");
    let init = Path::new("/usr/lib/tinyscheme/init.scm");
    command.arg(file.path()).envs(init.exists().then_some(("TINYSCHEMEINIT", init)));
    let output = match command.output() {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return None,
        output => output.unwrap(),
    };
    let [rules, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    Some(if errors.is_empty() && rules.ends_with("\nend") { Ok(rules) } else { Err(rules + &errors) })
}

#[test]
fn tinyscheme_reads_the_rules_that_were_meant() {
    let profile = generate(&inputs(&with_every_switch(project()))).unwrap();
    let Some(rules) = evaluate(&profile) else {
        // On a Mac, the real parser reads the profile in the portable tests.
        let may_skip = std::env::var_os("CI").is_none() || cfg!(target_os = "macos");
        assert!(may_skip, "tinyscheme is not installed; apt-get install tinyscheme");
        // The test harness would capture `eprintln!`, so this writes directly.
        writeln!(std::io::stderr(), "skipped: tinyscheme is not installed, so it has not read the profile").unwrap();
        return;
    };
    let rules = rules.unwrap();
    assert!(rules.starts_with("(version 1)\n(deny default (with message \"/RUN\"))\n"), "{rules}");
    for expected in [
        r#"(require-any (subpath "/P0") (subpath "/System/Volumes/Data/P0"))"#,
        "(deny file-ioctl (ioctl-command 2147578994))",
        "(deny syscall-unix (syscall-number 427 217 479 225))",
        "(deny system-fcntl (fcntl-command 80 110))",
    ] {
        assert!(rules.contains(expected), "{expected} is not in {rules}");
    }
    let written = profile.text.lines().filter(|line| line.starts_with("(allow ")).count();
    assert_eq!(rules.lines().filter(|line| line.starts_with("(allow ")).count(), written);
    assert!(profile.parameters.iter().all(|(key, _)| rules.contains(&format!("\"/{key}\""))));

    let plain = evaluate(&profile_with(&"plain".into())).unwrap().unwrap();
    for seed in 0..20 {
        assert_eq!(evaluate(&profile_with(&Random(seed).name())).unwrap().unwrap(), plain, "seed {seed}");
    }

    for mistake in ["(allow file-raed*)", "(allow file-read* (box-tree \"P999\"))", "(allow file-read*"] {
        let broken = Profile { text: format!("{}{mistake}\n", profile.text), parameters: profile.parameters.clone() };
        assert!(evaluate(&broken).unwrap().is_err(), "{mistake}");
    }
}
