//! `--copy`, and the `copy` subcommand.

mod applying;
mod commands;
mod confinement;
mod failures;
mod kinds;
mod refusing;
mod warm;

use crate::support::*;

pub const OF_CONFINEMENT: &[&[Group]] = &[confinement::TESTS, refusing::TESTS];
pub const OF_FEATURES: &[&[Group]] = &[applying::TESTS, commands::TESTS, failures::TESTS, kinds::TESTS, warm::TESTS];

/// Every file with its content, and all that git shows of the project.
const STATE: &str = "find . -name .git -prune -o ! -type d -printf '%p %y %m %l\\n' | sort
    find . -name .git -prune -o -type f -print0 | sort -z | xargs -0r cksum
    git symbolic-ref -q HEAD || :; git for-each-ref; git ls-files --stage; git status -s; git fsck --no-dangling";

/// Runs a script in the default copy. It must succeed.
#[track_caller]
fn in_copy(script: &str) -> Outcome {
    ralph("--copy").sh(script).ok()
}

/// `ralph-box copy WORDS`, on the test's backend.
fn copy(words: &str) -> Launch {
    ralph(&format!("copy {words}")).flag("--isolation").flag(if on_landlock() { "landlock" } else { "full" })
}

#[track_caller]
fn apply() -> Outcome {
    copy("apply").run().ok()
}

#[track_caller]
fn copy_path() -> String {
    ralph("copy path").run().ok().stdout.trim().into()
}

#[track_caller]
fn project_state() -> String {
    host(STATE).stdout
}

/// Asserts that the apply is refused, with a line that has `words`, and that it changes nothing.
#[track_caller]
fn assert_refused(words: &[&str]) -> Outcome {
    let before = project_state();
    let run = copy("apply").run().exits(1).mentions(words);
    assert_eq!(project_state(), before);
    run
}

/// A commit of some files, with a staged, an unstaged, an untracked and an ignored one on top.
fn project_in_use() {
    write(".gitignore", "*.log\nnode_modules\n.env\n");
    host("mkdir src; seq 20 >src/a; seq 30 50 >src/b; echo c >src/c; ln -s src/a link");
    commit_project();
    host("echo staged >>src/b; git add src/b; echo unstaged >>src/c; echo untracked >loose; echo old >build.log");
}

/// Fills `folder` with so many files that it gets an overlay.
fn fill(folder: &str) {
    host(&format!("mkdir -p {folder}/many; cd {folder}/many; seq 600 | xargs touch"));
}
