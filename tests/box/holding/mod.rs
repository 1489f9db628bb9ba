//! A box may change guarded files. The host gets what is known or harmless, and the rest is held.

mod agent;
mod checkouts;
mod comparison;
mod config;
mod everyday;
mod failures;
mod generator;
mod held;
mod host_side;
mod hostile;
mod installers;
mod known;
mod lifting;
mod moving;
mod no_mounts;
mod released;
mod trusting;

use std::fs;

use crate::support::*;

pub const ON_EACH_BACKEND: &[&[Group]] = &[lifting::TESTS, released::TESTS, failures::ON_EACH_BACKEND];

/// These need the box's private view of guarded files.
pub const ON_FULL: &[&[Group]] = &[
    comparison::TESTS,
    hostile::TESTS,
    moving::TESTS,
    agent::TESTS,
    installers::TESTS,
    everyday::TESTS,
    known::TESTS,
    held::TESTS,
    trusting::TESTS,
    host_side::TESTS,
    config::TESTS,
    checkouts::TESTS,
    failures::TESTS,
];

pub const ON_LANDLOCK: &[&[Group]] = &[no_mounts::TESTS];

/// A guarded file in a guarded folder.
const TASKS: &str = ".vscode/tasks.json";
/// A guarded file that is not in a guarded folder.
const MCP: &str = ".mcp.json";
const SKILL: &str = ".claude/skills/a/SKILL.md";
const HOOK: &str = ".git/hooks/pre-commit";

/// Makes the project a repository in which each of `paths` is tracked and holds `mine`.
#[track_caller]
fn commit_mine(paths: &[&str]) {
    paths.iter().for_each(|path| write(path, "mine\n"));
    commit_project();
}

/// Makes a branch of the user's with what `script` changes, and goes back to `main`.
#[track_caller]
fn branch(name: &str, script: &str) {
    host(&format!("git switch -qc {name}; {script}; git add -A; git commit -qm {name}; git switch -q main"));
}

/// Gives the project an `origin`, and returns a launch that can push to it.
#[track_caller]
fn add_origin() -> Launch {
    host(&format!(
        "git clone -q --bare . {OUTSIDE}/origin.git; git remote add origin {OUTSIDE}/origin.git
        git fetch -q; git branch -qu origin/main"
    ));
    ralph(&format!("--rw {OUTSIDE}/origin.git"))
}

/// A teammate pushes what `script` changes to the `main` of `origin`.
#[track_caller]
fn teammate_pushes(script: &str) {
    host(&format!(
        "cd $(mktemp -d); git clone -q {OUTSIDE}/origin.git .; {script}; git add -A; git commit -qm teammate; git push -q"
    ));
}

#[track_caller]
fn trust(arguments: &str) -> Outcome {
    ralph(&format!("trust {arguments}")).run().ok()
}

/// The content of a file on the host. A missing file reads as empty, like a placeholder.
fn content(path: &str) -> String {
    fs::read_to_string(expand(path)).unwrap_or_default().trim().into()
}

/// The repository's own settings, as the host's git sees them.
#[track_caller]
fn host_config() -> String {
    host("git config --local --list").stdout
}

#[track_caller]
fn wait_until_held(inside: &Session, path: &str) {
    inside.running.wait_for_notice(&["held", path, "ralph-box trust"]);
}

#[track_caller]
fn wait_until_host_has(path: &str, text: &str) {
    eventually(&format!("{text} in the host's {path}"), || content(path) == text);
}

#[track_caller]
fn wait_until_box_has(inside: &mut Session, path: &str, text: &str) {
    eventually(&format!("{text} in the box's {path}"), || inside.sh(&format!("cat {path}")).stdout.trim() == text);
}
