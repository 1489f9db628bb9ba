//! `ralph-box undo`.

use super::diff::{choose, describe_unrestored, quoted, restore_command, some_of};
use super::flags::{InCopy, PolicyFlags};
use super::{Error, outside, say};
use crate::checkpoint::{self, Store};
use crate::report;

/// Restores a checkpoint, after saving the current state as a new one.
#[derive(clap::Parser)]
#[command(name = "ralph-box undo")]
pub struct Arguments {
    /// Its number, from `ralph-box diff --list` [default: the start of the last run, or before the last apply]
    checkpoint: Option<String>,
    #[command(flatten)]
    in_copy: InCopy,
    #[command(flatten)]
    policy: PolicyFlags,
}

pub fn run(arguments: &Arguments) -> Result<u8, Error> {
    let mut host_env = outside("undo")?;
    let locked = arguments.in_copy.copy.as_ref().map(|name| crate::copy::find_locked(&host_env, name)).transpose()?;
    host_env.copy = locked.as_ref().map(|(copy, _)| copy.clone());
    let undo =
        host_env.copy.as_ref().map_or("ralph-box undo".into(), |copy| format!("ralph-box undo --copy={}", copy.name));
    let store = Store::find(&host_env);
    let target = choose(&store, arguments.checkpoint.as_deref())?;
    let config = arguments.policy.config(&host_env, &[])?;
    let mut saved = 0;
    let restored = checkpoint::undo(&config, &host_env, &store, &target, |id| {
        saved = id;
        say(format_args!("Saved the current state as checkpoint {id}; to go back to it: {undo} {id}"));
    })?;
    say(format_args!("Back at checkpoint {}: {target}", target.id));
    say(format_args!("Files: {} written, {} removed", restored.written, restored.removed));
    if !restored.removed_paths.is_empty() {
        say(format_args!("Removed: {}; to get that back: {undo} {saved}", some_of(&restored.removed_paths)));
    }
    if !restored.refs.is_empty() {
        say(format_args!("Refs restored: {}", some_of(&restored.refs)));
    }
    restored.unrestored.iter().for_each(|reference| say(describe_unrestored(reference, &store)));
    let typed = |name: &String| host_env.typed(&store.root.join(name));
    for path in restored.nested.iter().map(typed) {
        report::print(format_args!(
            "left {path} as it is, since it is another worktree or repository; review it yourself"
        ));
    }
    for name in &restored.inaccessible {
        report::print(format_args!(
            "cannot compare or restore {}, since it is now hidden or part of another worktree; to see what was saved: git --git-dir={} show {}",
            typed(name),
            quoted(&store.folder),
            quoted(format!("checkpoints/{}:files/{name}", target.id)),
        ));
    }
    for reference in &restored.unmoved {
        let advice = match reference.object.as_str() {
            "" => "see git reflog".into(),
            _ => format!("to move it anyway: {}", restore_command(reference, &store)),
        };
        report::print(format_args!(
            "cannot restore {}, since its history could not be saved; {advice}",
            reference.name
        ));
    }
    for path in restored.hidden.iter().map(typed) {
        report::print(format_args!("left {path} as it is, since it is hidden; review it yourself"));
    }
    for path in restored.read_only.iter().map(typed) {
        report::print(format_args!(
            "left {path} as it is, since it is guarded or read-only; to restore it: {undo} {} --rw {path}",
            target.id
        ));
    }
    for failure in &restored.failures {
        report::print(format_args!("cannot restore {failure}; fix that, then: {undo} {}", target.id));
    }
    let listed = |names: &[String]| some_of(&names.iter().map(typed).collect::<Vec<_>>());
    if !restored.lost.is_empty() {
        report::print(format_args!("cannot bring back {}, which no checkpoint can hold", listed(&restored.lost)));
    }
    if !restored.lost_ignored.is_empty() {
        say(format_args!("Gone, and not saved because git ignores it: {}", listed(&restored.lost_ignored)));
    }
    let is_complete = [&restored.failures, &restored.read_only, &restored.inaccessible, &restored.lost]
        .iter()
        .all(|left| left.is_empty());
    Ok(u8::from(!is_complete || !restored.unmoved.is_empty()))
}
