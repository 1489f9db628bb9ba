//! `ralph-box trust`: the user has read the project's file, and reviewed what a crashed run left here.

use std::path::PathBuf;

use super::{Error, say};
use crate::config::{Config, Document, Layer, Site};
use crate::resolve::{self, Ignored, Machine};

/// Accepts the project's .ralph-box.toml as it now is, the guarded files that a crashed run left, and a repository
/// that a box made here or above.
#[derive(clap::Parser)]
#[command(name = "ralph-box trust")]
pub struct Arguments {}

pub fn run(_: &Arguments) -> Result<u8, Error> {
    let machine = Machine::read()?;
    let site = machine.site();
    let documents = site.project_files().iter().map(|path| Document::read(path)).collect::<Result<Vec<_>, _>>()?;
    documents.iter().try_for_each(|document| document.layer().map(drop))?;
    let (mut accepted, mut was_refused) = (false, false);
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
            was_refused |= widens;
        }
    }
    accepted |= settle_crashes(&machine, &site, was_refused)?;
    let marked = match machine.repository() {
        Err(Ignored::BoxMade(root)) => Some(root),
        _ => Some(site.root.clone()).filter(|root| site.state.is_marked_repository(root)),
    };
    if let (Some(root), false) = (marked, was_refused) {
        site.state.trust_repository(&root)?;
        say(format_args!(
            "Trusted the repository at {}; a box in any of its folders can read all of it",
            root.display()
        ));
    } else if !accepted {
        say(format_args!("Nothing is waiting for trust in {}", site.root.display()));
    }
    Ok(0)
}

/// Accepts what crashed runs left in this project, and names what they left elsewhere. If the project's file
/// `was_refused`, no run has got as far as listing the rest, so that is only named too. Returns whether it named any.
fn settle_crashes(machine: &Machine, site: &Site, was_refused: bool) -> Result<bool, Error> {
    let git_dir = machine.repository().ok().flatten().map(|repository| repository.common_dir);
    let own: Vec<PathBuf> = git_dir.into_iter().chain([site.root.clone()]).collect();
    let overlaps = |folder: &PathBuf| own.iter().any(|own| folder.starts_with(own) || own.starts_with(folder));
    let mut crashes = site.state.crashes()?;
    crashes.retain(|crash| crash.baseline.as_ref().is_none_or(|baseline| baseline.writable.iter().any(overlaps)));
    let (project_files, mut has_named) = (site.project_files(), false);
    for crash in crashes {
        let leftovers = resolve::leftovers(&Config::load(site, "".as_ref(), Layer::default())?, machine, &crash)?;
        has_named |= !leftovers.is_empty();
        let is_here = |path: &PathBuf| crash.baseline.is_none() || own.iter().any(|own| path.starts_with(own));
        let (accepted, waiting): (Vec<_>, Vec<_>) =
            leftovers.into_iter().partition(|path| is_here(path) && (!was_refused || project_files.contains(path)));
        for path in &accepted {
            say(format_args!("Trusted {}, as a crashed run left it", machine.typed(path)));
        }
        for path in &waiting {
            let granted = crash
                .baseline
                .as_ref()
                .and_then(|baseline| path.ancestors().skip(1).find(|above| baseline.writable.contains(*above)));
            let place = granted
                .filter(|_| !is_here(path))
                .map_or("again".into(), |folder| format!("in {}", machine.typed(folder)));
            say(format_args!(
                "A crashed run left {}, which the host would run; review or remove it, then run `ralph-box trust` {place}",
                machine.typed(path)
            ));
        }
        if waiting.is_empty() { crash.dismiss() } else { crash.accept(&accepted) }?;
    }
    Ok(has_named)
}
