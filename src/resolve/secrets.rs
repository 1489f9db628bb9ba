//! Hides the project's secrets, and decides what shows in a hidden file's place.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::Error;
use super::draft::Draft;
use crate::disk::{self, FileType};
use crate::git::Indexes;
use crate::policy::{Origin, StandIn, Tier};
use crate::state::Ledger;

/// `named` holds the files with a secret's name. Returns those that are to stay hidden in later runs.
pub fn hide(draft: &mut Draft<'_>, named: &BTreeSet<PathBuf>, indexes: &mut Indexes) -> Result<Ledger, Error> {
    let (config, mut new) = (draft.config, Ledger::default());
    let patterns =
        || config.sourced(|layer| &layer.project.secrets).chain(config.sourced(|layer| &layer.project.secret_folders));
    let namers = |path: &Path| -> Vec<Origin> {
        patterns()
            .filter(|(pattern, _)| pattern.matches(path.file_name().unwrap_or_default()))
            .map(|(_, origin)| origin)
            .collect()
    };
    for path in
        named.iter().filter(|path| path.starts_with(&draft.root) && !is_example(draft, path)).collect::<Vec<_>>()
    {
        let file = disk::resolve(path);
        if disk::is_folder(path) && draft.files.readable(path) && indexes.tracked_from(path).is_empty() {
            new.hidden_while_named.insert(path.clone());
        }
        let is_file = file.kind.map_or(file.links.is_empty(), |kind| kind == FileType::RegularFile);
        let is_candidate = is_file && (draft.files.readable(&file.real) || file.links.is_empty());
        // A link named like a secret must not cost the box a system file, now and in every later run.
        let in_project = file.real.starts_with(&draft.root)
            || draft.files.rule_for(&file.real).is_some_and(|(_, rule)| rule.origin.is_user());
        if is_candidate && in_project && !is_authority(draft, &file.real) && indexes.tracked(&file.real).is_none() {
            draft.fix_links(file.links);
            let is_usual = namers(path).contains(&Origin::BuiltIn("default"));
            if is_usual { &mut new.hidden } else { &mut new.hidden_while_named }.insert(file.real);
        }
    }
    // srt's settings know no project secrets.
    let remembered = draft.ledger.hidden.iter().filter(|_| patterns().next().is_some());
    let remembered = remembered.chain(draft.ledger.hidden_while_named.iter().filter(|path| !namers(path).is_empty()));
    let remembered = remembered.filter(|path| draft.files.readable(path) && !is_authority(draft, path));
    for path in remembered.chain(&new.hidden).chain(&new.hidden_while_named).collect::<Vec<_>>() {
        match draft.files.rule_on(path) {
            Some(rule) if rule.origin.is_user() && rule.tier < Tier::Auth => {
                let path = draft.machine.typed(path);
                let rule = super::rules::as_written(rule.tier, rule.origin, &path);
                return Err(Error::Secret { rule, secret: path.clone(), path });
            }
            // What is gone may be made anew by the box, and a folder of that name is a virtual environment.
            _ if draft.files.tier(path) == Tier::Auth || (disk::is_folder(path) && !named.contains(path)) => {}
            _ if disk::stat(path).is_err_and(disk::means_absent) => {}
            _ => draft.files.add(path.clone(), Tier::Denied, Origin::ProjectSecret),
        }
    }

    draft.files.stand_ins = stand_ins(draft, indexes);
    Ok(new)
}

fn stand_ins(draft: &Draft<'_>, indexes: &mut Indexes) -> BTreeMap<PathBuf, StandIn> {
    let mut stand_ins = BTreeMap::new();
    for (path, rule) in draft.files.restrictions().filter(|(_, rule)| rule.tier == Tier::Denied) {
        if rule.origin == Origin::ProjectSecret && !disk::is_folder(path) {
            // A comment, since `.env` loaders stop at a file that they can't read.
            let flag = draft.machine.typed(path).replace('\n', "?");
            let text = format!("# Hidden by ralph-box; to read it: --auth {flag}\n");
            stand_ins.insert(path.to_owned(), StandIn { text, tracked: indexes.tracked(path) });
        } else if path.starts_with(&draft.root) {
            for (file, tracked) in
                indexes.tracked_from(path).into_iter().filter(|(file, _)| !draft.files.readable(file))
            {
                stand_ins.insert(file, StandIn { text: "# Denied by ralph-box.\n".into(), tracked: Some(tracked) });
            }
        }
    }
    stand_ins
}

fn is_example(draft: &Draft<'_>, path: &Path) -> bool {
    draft
        .config
        .list(|layer| &layer.project.examples)
        .any(|example| example.matches(path.file_name().unwrap_or_default()))
}

/// A certificate authority's file that the environment names.
fn is_authority(draft: &Draft<'_>, path: &Path) -> bool {
    let built_in = draft.config.layers.iter().filter(|(origin, _)| !origin.is_user());
    let named =
        built_in.flat_map(|(_, layer)| &layer.filesystem.read_only).filter_map(|named| draft.machine.expand(named));
    named.into_iter().any(|named| named == path)
}
