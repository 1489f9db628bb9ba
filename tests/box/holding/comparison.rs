//! Random git scripts, generated from seeds, have the same results in a box as outside.

use std::fmt::Write;
use std::ops::Range;

use super::generator::{ENVIRONMENT, Generator, Theme};
use super::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        moves_through_history_end_as_they_do_outside,
        changes_to_the_working_tree_end_as_they_do_outside,
        config_worktrees_clones_and_submodules_end_as_they_do_outside,
        mixed_scripts_end_as_they_do_outside,
    }
};

const TASKS_A_CASE: usize = 8;
/// A folder that the box is granted. It holds the transcript and, for odd seeds, the remotes.
const SHARED: &str = "/home/outside/shared";

/// Shell functions that print the state of the repository. They leave out folders, because a folder that the host keeps
/// is still visible, though empty, in a box that removed it.
const OBSERVERS: &str = r#"files() {
    find . \( -name .git -o -name remotes -o -name '*.quarantined*' \) -prune -o ! -type d "$@" | sort
}
contents() {
    files -exec cksum {} + | sed 's/^/file /'
    files -perm -100 -print | sed 's/^/executable /'
}
observe() {
    git rev-parse HEAD; git status --porcelain --branch; git ls-files -s; git config --local --list | sort
    contents
}"#;

fn script(generator: &mut Generator, theme: Theme) -> String {
    let mut script = format!("set +e\n{ENVIRONMENT}\n{OBSERVERS}\nexec >{SHARED}/transcript 2>{SHARED}/errors\n");
    let steps: Vec<_> = (0..TASKS_A_CASE).flat_map(|_| generator.task(theme)).collect();
    for (number, step) in steps.iter().enumerate() {
        writeln!(script, "echo step {number} >&2; ({step}) >&2; echo step {number} exits $?").unwrap();
        // Observing after every step would give the launcher time to catch up, and so hide its races.
        if generator.one_in(3) {
            script += "observe\n";
        }
    }
    script + "echo at the end; git for-each-ref; observe\n"
}

/// The runs outside and inside use the same path, one after the other, because paths end up in config and commits.
fn reset_to(history: &str) {
    [PROJECT, OUTSIDE, "~/.local/state"].into_iter().for_each(empty);
    write("/var/tmp/history", &format!("mkdir {SHARED}\n{ENVIRONMENT}\n{history}"));
    host("sh -e /var/tmp/history");
}

/// The first step after which the transcripts differ, and the lines that only one side has there.
fn first_difference(outside: &str, inside: &str) -> Option<String> {
    let mut pairs = outside.split("step ").zip(inside.split("step ").chain(std::iter::repeat("")));
    let (outside, inside) = pairs.find(|(outside, inside)| outside != inside)?;
    let only = |one: &str, other: &str| {
        one.lines().filter(|&line| !other.lines().any(|each| each == line)).collect::<Vec<_>>().join("\n")
    };
    let step = outside.split(' ').next().unwrap();
    Some(format!(
        "after step {step}\nonly outside:\n{}\nonly inside:\n{}",
        only(outside, inside),
        only(inside, outside)
    ))
}

fn compare(seed: u64, theme: Theme) {
    let remotes = format!("{}/remotes", if seed.is_multiple_of(2) { PROJECT } else { SHARED });
    let mut generator = Generator::new(seed, &remotes);
    let (history, script) = (generator.history(), script(&mut generator, theme));
    let result = |name: &str| read(&format!("{SHARED}/{name}"));
    let run = format!("sh {SHARED}/script");
    eprintln!("seed {seed}; to repeat it: {SEEDS}={seed}..{}", seed + 1);

    reset_to(&history);
    write(&format!("{SHARED}/script"), &script);
    host(&run);
    let outside = result("transcript");
    assert!(outside.contains(" exits 0"), "no step of seed {seed} works outside:\n{}", result("errors"));

    reset_to(&history);
    write(&format!("{SHARED}/script"), &script);
    ralph("--rw").flag(SHARED).sh(&run).ok();
    let case = format!("seed {seed}\n\nhistory:\n{history}\n\nscript:\n{script}\nin the box:\n{}\n", result("errors"));
    if let Some(difference) = first_difference(&outside, &result("transcript")) {
        panic!("{case}\nseed {seed} differs {difference}");
    }

    // The host may have extra files, because a held removal of a single file is not always kept after the run.
    trust("--show");
    trust("");
    let on_host = host(&format!("{ENVIRONMENT}\n{OBSERVERS}\ncontents")).stdout;
    let (_, end) = outside.split_once("at the end").unwrap();
    let files = end.lines().filter(|line| line.starts_with("file ") || line.starts_with("executable "));
    let lost: Vec<_> = files.filter(|&line| !on_host.lines().any(|each| each == line)).collect();
    assert!(lost.is_empty(), "{case}\nafter seed {seed} and `trust`, the host lacks {lost:#?}");
}

fn compare_all(default: Range<u64>, theme: Theme) {
    seeds(default).for_each(|seed| compare(seed, theme));
}

fn moves_through_history_end_as_they_do_outside() {
    compare_all(0..4, Theme::History);
}

fn changes_to_the_working_tree_end_as_they_do_outside() {
    compare_all(4..8, Theme::Tree);
}

fn config_worktrees_clones_and_submodules_end_as_they_do_outside() {
    compare_all(8..12, Theme::Layout);
}

fn mixed_scripts_end_as_they_do_outside() {
    compare_all(12..16, Theme::Mixed);
}
