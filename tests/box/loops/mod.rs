//! Loops that run for a night: their plans, their workers, why they stop, and what the user sees meanwhile and afterwards.

mod branch;
mod leaving;
mod parallel;
mod plans;
mod resuming;
mod stopping;
mod watching;

use serde_json::{Value, json};

use crate::looping::{DONE, looped};
use crate::support::*;

pub const OF_CONFINEMENT: &[&[Group]] = &[branch::TESTS];
pub const OF_FEATURES: &[&[Group]] =
    &[leaving::TESTS, parallel::TESTS, plans::TESTS, resuming::TESTS, stopping::TESTS, watching::TESTS];

pub const OF_COMMAND_LINES: &[&[Group]] = &[resuming::WITHOUT_FLAGS];

/// Writes a `prd.json`. Each word is a story's id, followed by those that it depends on.
fn write_prd(stories: &str) {
    let story = |(position, word): (usize, &str)| {
        let ids: Vec<String> = word.chars().map(String::from).collect();
        json!({"id": ids[0], "title": format!("Story {}", ids[0]), "priority": position, "dependsOn": ids[1..], "passes": false})
    };
    let stories: Vec<Value> = stories.split_whitespace().enumerate().map(story).collect();
    write("prd.json", &serde_json::to_string_pretty(&json!({"userStories": stories})).unwrap());
}

/// Commits a project with these stories.
fn project_with(stories: &str) {
    write_prd(stories);
    write("PROMPT.md", "Work.\n");
    commit_project();
}

/// A loop that merges the stories onto the branch `night`.
fn in_parallel(flags: &str) -> Launch {
    looped(&format!("--plan prd.json --branch night {flags}"))
}

/// An agent that runs `script`, with its task's id in `$id`, and then says that it is done.
fn finishing(script: &str) -> String {
    format!("id=$RALPH_BOX_TASK_ID\n{script}\necho '{DONE}'")
}

/// The subjects of the commits that the branch `night` has gained, oldest first.
fn merged_subjects() -> Vec<String> {
    host("git log --reverse --format=%s HEAD..night").stdout.lines().map(String::from).collect()
}

#[track_caller]
fn json_of(words: &str) -> Value {
    serde_json::from_str(&ralph(words).run().ok().stdout).unwrap()
}

#[track_caller]
fn kill(running: Running) {
    running.signal(Signal::KILL);
    eventually("the loop's end", || count_launchers() == 0);
}
