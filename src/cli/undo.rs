//! `ralph-box undo`.

use super::diff::{choose, describe_unrestored, quoted, restore_command, some_of};
use super::flags::PolicyFlags;
use super::{Error, outside, say};
use crate::checkpoint::{self, Store};
use crate::report;

/// Restores a checkpoint, after saving the current state as a new one.
#[derive(clap::Parser)]
#[command(name = "ralph-box undo")]
pub struct Arguments {
    /// Its number, from `ralph-box diff --list` [default: the start of the last run]
    checkpoint: Option<String>,
    #[command(flatten)]
    policy: PolicyFlags,
}

pub fn run(arguments: &Arguments) -> Result<u8, Error> {
    let host_env = outside("undo")?;
    let store = Store::find(&host_env);
    let target = choose(&store, arguments.checkpoint.as_deref())?;
    let config = arguments.policy.config(&host_env, &[])?;
    let mut saved = 0;
    let restored = checkpoint::undo(&config, &host_env, &store, &target, |id| {
        saved = id;
        say(format_args!("Saved the current state as checkpoint {id}; to go back to it: ralph-box undo {id}"));
    })?;
    say(format_args!("Back at checkpoint {}: {target}", target.id));
    say(format_args!("Files: {} written, {} removed", restored.written, restored.removed));
    if !restored.removed_paths.is_empty() {
        say(format_args!("Removed: {}; to get that back: ralph-box undo {saved}", some_of(&restored.removed_paths)));
    }
    if !restored.refs.is_empty() {
        say(format_args!("Refs: {}", some_of(&restored.refs)));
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
            "left {path} as it is, since it is guarded or read-only; to restore it: ralph-box undo {} --rw {path}",
            target.id
        ));
    }
    for failure in &restored.failures {
        report::print(format_args!("cannot restore {failure}; fix that, then: ralph-box undo {}", target.id));
    }
    let is_complete =
        [&restored.failures, &restored.read_only, &restored.inaccessible].iter().all(|left| left.is_empty());
    Ok(u8::from(!is_complete || !restored.unmoved.is_empty()))
}
