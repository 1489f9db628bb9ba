//! `ralph-box undo`.

use super::diff::{choose, some_of};
use super::flags::PolicyFlags;
use super::{Error, outside, say};
use crate::checkpoint::{self, Store};
use crate::report;

/// Brings a checkpoint back, after taking one of the present.
#[derive(clap::Parser)]
#[command(name = "ralph-box undo")]
pub struct Arguments {
    /// Its number, from `ralph-box diff --list` [default: the start of the last run]
    checkpoint: Option<String>,
    #[command(flatten)]
    policy: PolicyFlags,
}

pub fn run(arguments: &Arguments) -> Result<u8, Error> {
    let machine = outside("undo")?;
    let store = Store::find(&machine);
    let target = choose(&store, arguments.checkpoint.as_deref())?;
    let config = arguments.policy.config(&machine, &[])?;
    let restored = checkpoint::undo(&config, &machine, &store, &target, |id| {
        say(format_args!("Saved the present as checkpoint {id}; to go back to it: ralph-box undo {id}"));
    })?;
    say(format_args!("Back at checkpoint {}: {target}", target.id));
    say(format_args!("Files: {} written, {} removed", restored.written, restored.removed));
    if !restored.refs.is_empty() {
        say(format_args!("Refs: {}", some_of(&restored.refs)));
    }
    let typed = |name: &String| machine.typed(&store.root.join(name));
    for path in restored.hidden.iter().map(typed) {
        report::print(format_args!("left {path} as it is, since it is hidden; review it yourself"));
    }
    for path in restored.fixed.iter().map(typed) {
        report::print(format_args!(
            "left {path} as it is, since it is guarded or read-only; to restore it: ralph-box undo {} --rw {path}",
            target.id
        ));
    }
    for failure in &restored.failures {
        report::print(format_args!("cannot restore {failure}; mend that, then: ralph-box undo {}", target.id));
    }
    Ok(u8::from(!restored.failures.is_empty() || !restored.fixed.is_empty()))
}
