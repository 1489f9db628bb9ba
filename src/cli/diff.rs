//! `ralph-box diff`.

use std::path::Path;

use super::flags::{InCopy, PolicyFlags};
use super::{Error, output, outside, say};
use crate::checkpoint::{self, CheckpointInfo, DiffResult, Store, UnrestoredRef};
use crate::report;

/// Shows what has changed since a checkpoint, or between two.
#[derive(clap::Parser)]
#[command(name = "ralph-box diff")]
pub struct Arguments {
    /// Its number [default: the start of the last run]
    checkpoint: Option<String>,
    /// A later checkpoint to compare it with [default: the project as it is now]
    other: Option<String>,
    /// Count each file's changed lines, in place of the patch
    #[arg(long)]
    stat: bool,
    /// List the checkpoints
    #[arg(long, conflicts_with_all = ["checkpoint", "stat"])]
    list: bool,
    #[command(flatten)]
    in_copy: InCopy,
    #[command(flatten)]
    policy: PolicyFlags,
}

pub fn run(arguments: &Arguments) -> Result<u8, Error> {
    let mut host_env = outside("diff")?;
    host_env.copy = arguments.in_copy.copy.as_ref().map(|name| crate::copy::find(&host_env, name)).transpose()?;
    let store = Store::find(&host_env);
    if arguments.list {
        return list(&store).map(|()| 0);
    }
    let from = choose(&store, arguments.checkpoint.as_deref())?;
    let to = arguments.other.as_deref().map(|name| choose(&store, Some(name))).transpose()?;
    let config = arguments.policy.config(&host_env, &[])?;
    checkpoint::diff(&config, &host_env, &store, (&from, to.as_ref()), arguments.stat, |difference, patch| {
        say(format_args!("Since checkpoint {}: {from}", from.id));
        to.iter().for_each(|to| say(format_args!("Up to checkpoint {}: {to}", to.id)));
        describe(&difference).iter().for_each(say);
        difference.unrestored.iter().for_each(|reference| say(describe_unrestored(reference, &store)));
        output::print_patch(patch);
    })?;
    Ok(0)
}

/// Finds the checkpoint called `name`, or by default the one from the start of the last run. If there is no such
/// checkpoint, it prints the list for the user to choose from.
pub fn choose(store: &Store, name: Option<&str>) -> Result<CheckpointInfo, Error> {
    let chosen = name.map_or_else(|| store.start_of_last_run(), |name| store.named(name));
    if let Err(checkpoint::Error::NotFound(_)) = chosen {
        list(store)?;
    }
    Ok(chosen?)
}

fn list(store: &Store) -> Result<(), Error> {
    store.records()?.iter().for_each(|record| say(format_args!("{:>4}  {record}", record.id)));
    Ok(())
}

fn describe(difference: &DiffResult) -> Vec<String> {
    let DiffResult { changes, switch, is_index_changed, newly_ignored, inaccessible, unsaved, .. } = difference;
    let named = |what: &str, names: &[String]| (!names.is_empty()).then(|| format!("{what}: {}", some_of(names)));
    let lines = [
        (changes.is_empty && newly_ignored.is_empty() && inaccessible.is_empty()).then(|| "Nothing has changed".into()),
        switch.as_ref().map(|(then, now)| format!("Checked out: {now}, was {then}")),
        (changes.commits > 0).then(|| format!("New commits: {}", changes.commits)),
        named("Rewritten branches", &changes.rewritten_branches),
        named("Deleted branches", &changes.deleted_branches),
        is_index_changed.then(|| "The index has changed".into()),
        named("New and now ignored, so not shown", newly_ignored),
        named("Saved, but now hidden or unreadable, so not compared", inaccessible),
        named("Refs whose history can't be read", unsaved),
    ];
    lines.into_iter().flatten().collect()
}

pub fn describe_unrestored(reference: &UnrestoredRef, store: &Store) -> String {
    let UnrestoredRef { repository, name, object, is_gone, .. } = reference;
    let status = if *is_gone { "is gone" } else { "has moved" };
    let place = if repository.is_empty() { String::new() } else { format!(" in {repository}") };
    format!("{name}{place} {status}, was {object:.12}; to bring it back: {}", restore_command(reference, store))
}

/// The shell command that puts a ref back where the checkpoint had it.
pub fn restore_command(reference: &UnrestoredRef, store: &Store) -> String {
    let UnrestoredRef { repository, name, object, is_only_in_store, .. } = reference;
    let git =
        if repository.is_empty() { "git".into() } else { format!("git -C {}", quoted(store.root.join(repository))) };
    let fetch = is_only_in_store.then(|| format!("{git} fetch {} {object} && ", quoted(&store.folder)));
    fetch.unwrap_or_default()
        + &match name.as_str() {
            "refs/stash" => format!("{git} stash store {object}"),
            "HEAD" => format!("{git} update-ref --no-deref HEAD {object}"),
            _ => format!("{git} update-ref {} {object}", quoted(name)),
        }
}

/// Quotes a word for the shell. `-` is passed as the current folder so that no path is shortened to a relative one.
pub fn quoted(word: impl AsRef<Path>) -> String {
    report::typed(word.as_ref(), Path::new("-"))
}

/// Lists the first 20 names, and counts the rest.
pub fn some_of(names: &[String]) -> String {
    report::some_of(names, 20)
}
