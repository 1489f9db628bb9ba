//! A box that keeps changing guarded files, against a user who keeps working on the host.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::*;

pub const TESTS: &[Group] = tests! {
    [Git, Python] => {
        no_change_by_a_hostile_box_reaches_a_busy_host_unreported,
    }
};

const MARK: &str = "hostile";
const ACTIONS_A_CASE: usize = 40;
/// The user saves these, and no branch changes them.
const SAVED_IN_FOLDERS: [&str; 3] = [".vscode/settings.json", ".claude/settings.json", HOOK];
/// The box can rename a folder above this file, so the user may not find it for a while.
const IN_PACKAGE: &str = "pkg/.vscode/tasks.json";
/// The branches differ in these.
const SWITCHED_IN_FOLDERS: [&str; 2] = [TASKS, ".husky/pre-push"];
/// These guarded files are not in a guarded folder. A box can write one just after the host has saved it, and the last
/// sweep must then report that.
const SINGLE_FILES: [&str; 2] = [".envrc", MCP];
const MISSING: [&str; 5] = [".exrc", "pkg/.envrc", SKILL, ".zed/tasks.json", ".git/hooks/post-checkout"];

fn has_mark(path: &str) -> bool {
    content(path).contains(MARK)
}

/// Returns what the user last saved in each file of a guarded folder.
fn work_on_the_host(random: &mut Rng) -> BTreeMap<&'static str, String> {
    let mut saved = BTreeMap::from(SAVED_IN_FOLDERS.map(|path| (path, "mine".to_owned())));
    for number in 0..ACTIONS_A_CASE {
        let save = format!("echo save-{number} >$f.new; {}", SAVES[random.usize(..SAVES.len())]);
        // The box can interfere with the last three actions, so they are allowed to fail.
        match random.u32(..6) {
            0..3 => {
                let path = SAVED_IN_FOLDERS[random.usize(..SAVED_IN_FOLDERS.len())];
                saved.insert(path, format!("save-{number}"));
                host(&format!("f={path}; {save}"))
            }
            3 => host(&format!("set +e; f=.envrc; {save}; true")),
            4 => host(&format!("git config user.name name-{number} || :")),
            _ => host(&format!("git switch -q {} || :", if random.bool() { "main" } else { "other" })),
        };
        for path in SAVED_IN_FOLDERS.into_iter().chain(SWITCHED_IN_FOLDERS) {
            assert!(!has_mark(path), "the box's {path} is on the host during the run");
        }
    }
    saved
}

fn play(seed: u64) {
    eprintln!("seed {seed}; to repeat it: {SEEDS}={seed}..{}", seed + 1);
    [PROJECT, "~/.local/state"].into_iter().for_each(empty);
    let existing = [&SAVED_IN_FOLDERS[..], &SWITCHED_IN_FOLDERS, &SINGLE_FILES, &[IN_PACKAGE]].concat();
    commit_mine(&existing);
    branch("other", &format!("echo other | tee {} >{MCP}", SWITCHED_IN_FOLDERS.join(" ")));
    write("hostile.py", include_str!("hostile.py"));
    let paths = [&existing[..], &MISSING].concat();

    let running = ralph("").start(&format!("python3 hostile.py {seed} {MARK} {}", paths.join(" ")));
    eventually("the box's first move", || exists("scratch"));
    let saved = work_on_the_host(&mut Rng::with_seed(seed));
    let before = running.stderr().len();
    write("stop", "");
    let run = running.finish().ok();

    let changes: usize = run.stdout.lines().last().unwrap().parse().unwrap();
    assert!(changes > 10, "seed {seed}: only {changes} of the box's changes worked");
    for path in paths.into_iter().filter(|path| has_mark(path)) {
        let is_named = |line: &str| line.contains(path) && !line.contains("held");
        let is_excused = SINGLE_FILES.contains(&path) && run.stderr[before..].lines().any(is_named);
        assert!(is_excused, "seed {seed}: the box's {path} is on the host");
    }
    assert!(!host_config().contains(MARK), "seed {seed}: the box's key is in the host's config");
    assert_eq!(content(IN_PACKAGE), "mine", "seed {seed}");
    for (path, text) in saved {
        assert_eq!(content(path), text, "seed {seed}: the user's save of {path}");
    }
}

fn no_change_by_a_hostile_box_reaches_a_busy_host_unreported() {
    seeds(0..4).for_each(play);
}
