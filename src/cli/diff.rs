//! `ralph-box diff`.

use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::path::Path;

use super::flags::PolicyFlags;
use super::{Error, outside, say};
use crate::checkpoint::{self, CheckpointInfo, Difference, Store, UnrestoredRef};
use crate::report;

/// Shows what has changed since a checkpoint.
#[derive(clap::Parser)]
#[command(name = "ralph-box diff")]
pub struct Arguments {
    /// Its number [default: the start of the last run]
    checkpoint: Option<String>,
    /// Count each file's changed lines, in place of the patch
    #[arg(long)]
    stat: bool,
    /// List the checkpoints
    #[arg(long, conflicts_with_all = ["checkpoint", "stat"])]
    list: bool,
    #[command(flatten)]
    policy: PolicyFlags,
}

pub fn run(arguments: &Arguments) -> Result<u8, Error> {
    let host_env = outside("diff")?;
    let store = Store::find(&host_env);
    if arguments.list {
        return list(&store).map(|()| 0);
    }
    let from = choose(&store, arguments.checkpoint.as_deref())?;
    let config = arguments.policy.config(&host_env, &[])?;
    checkpoint::diff(&config, &host_env, &store, (&from, arguments.stat), |difference, patch| {
        say(format_args!("Since checkpoint {}: {from}", from.id));
        describe(&difference).iter().for_each(say);
        difference.strays.iter().for_each(|stray| say(describe_stray(stray, &store)));
        // A reader that has gone is no error.
        let _ = pass_on(patch);
    })?;
    Ok(0)
}

/// Lists the checkpoints if the choice fails.
pub fn choose(store: &Store, name: Option<&str>) -> Result<CheckpointInfo, Error> {
    let chosen = name.map_or_else(|| store.start_of_last_run(), |name| store.named(name));
    if let Err(checkpoint::Error::Unchosen(_)) = chosen {
        list(store)?;
    }
    Ok(chosen?)
}

fn list(store: &Store) -> Result<(), Error> {
    store.records()?.iter().for_each(|record| say(format_args!("{:>4}  {record}", record.id)));
    Ok(())
}

fn describe(difference: &Difference) -> Vec<String> {
    let Difference { changes, switch, is_index_changed, newly_ignored, unseen, unsaved, .. } = difference;
    let named = |what: &str, names: &[String]| (!names.is_empty()).then(|| format!("{what}: {}", some_of(names)));
    let lines = [
        (changes.is_none && newly_ignored.is_empty() && unseen.is_empty()).then(|| "Nothing has changed".into()),
        switch.as_ref().map(|(then, now)| format!("Checked out: {now}, was {then}")),
        (changes.commits > 0).then(|| format!("New commits: {}", changes.commits)),
        named("Rewritten branches", &changes.rewritten_branches),
        named("Deleted branches", &changes.deleted_branches),
        is_index_changed.then(|| "The index has changed".into()),
        named("New and now ignored, so not shown", newly_ignored),
        named("Saved, but now hidden or unreadable, so not compared", unseen),
        named("Refs whose history can't be read", unsaved),
    ];
    lines.into_iter().flatten().collect()
}

pub fn describe_stray(stray: &UnrestoredRef, store: &Store) -> String {
    let UnrestoredRef { name, object, is_gone, .. } = stray;
    let fate = if *is_gone { "is gone" } else { "has moved" };
    format!("{name} {fate}, was {object:.12}; to bring it back: {}", way_back(stray, store))
}

pub fn way_back(UnrestoredRef { name, object, is_only_in_store, .. }: &UnrestoredRef, store: &Store) -> String {
    let fetch = is_only_in_store.then(|| format!("git fetch {} {object} && ", quoted(&store.folder)));
    fetch.unwrap_or_default()
        + &match name.as_str() {
            "refs/stash" => format!("git stash store {object}"),
            "HEAD" => format!("git update-ref --no-deref HEAD {object}"),
            _ => format!("git update-ref {} {object}", quoted(name)),
        }
}

/// As one word for a shell.
pub fn quoted(word: impl AsRef<Path>) -> String {
    report::typed(word.as_ref(), Path::new("-"))
}

pub fn some_of(names: &[String]) -> String {
    report::some_of(names, 20)
}

/// A pipe gets the exact bytes. A terminal must not be driven by what a box wrote.
fn pass_on(patch: &mut dyn BufRead) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if !out.is_terminal() {
        return io::copy(patch, &mut out).and_then(|_| out.flush());
    }
    let mut line = Vec::new();
    while (&mut *patch).take(1 << 20).read_until(b'\n', &mut line)? > 0 {
        let text = String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(&line));
        writeln!(out, "{}", text.split('\t').map(report::printable).collect::<Vec<_>>().join("\t"))?;
        line.clear();
    }
    Ok(())
}
