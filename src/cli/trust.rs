//! `ralph-box trust`: the user has read the project's file, and reviewed what a crashed run left here.

use super::{Error, say};
use crate::config::Document;
use crate::resolve::Machine;

/// Accepts the project's .ralph-box.toml as it now is, and the guarded files that a crashed run left.
#[derive(clap::Parser)]
#[command(name = "ralph-box trust")]
pub struct Arguments {}

pub fn run(_: &Arguments) -> Result<u8, Error> {
    let machine = Machine::read()?;
    let site = machine.site();
    let documents = site.project_files().iter().map(|path| Document::read(path)).collect::<Result<Vec<_>, _>>()?;
    documents.iter().try_for_each(|document| document.layer().map(drop))?;
    let mut accepted = false;
    for document in documents {
        let widenings = document.widenings()?;
        if !site.state.trusts(&document.path, &document.digest())? {
            site.state.trust(&document.path, document.digest())?;
            let widens = !widenings.is_empty();
            let effect = if widens { "which says:" } else { "which only tightens the box" };
            say(format_args!("Trusted {}, {effect}", document.path.display()));
            for (key, value) in widenings {
                say(format_args!("  {key} = {}", value.split_whitespace().collect::<Vec<_>>().join(" ")));
            }
            for (key, value) in document.layer()?.limits.listed().into_iter().filter(|_| widens) {
                say(format_args!("  limits.{key} = {value}"));
            }
            accepted = true;
        }
    }
    let overlaps = |folder: &std::path::PathBuf| folder.starts_with(&site.root) || site.root.starts_with(folder);
    let mut crashes = site.state.crashes()?;
    crashes.retain(|crash| crash.baseline.as_ref().is_none_or(|baseline| baseline.writable.iter().any(overlaps)));
    if !crashes.is_empty() {
        crashes.into_iter().try_for_each(|crash| crash.dismiss())?;
        say(format_args!("Trusted the guarded files in {}", site.root.display()));
    } else if !accepted {
        say(format_args!("Nothing is waiting for trust in {}", site.root.display()));
    }
    Ok(0)
}
