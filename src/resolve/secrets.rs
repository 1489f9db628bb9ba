//! Hides the project's secrets, and decides what shows in a hidden file's place.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::Error;
use super::draft::Draft;
use crate::disk::{self, FileType};
use crate::git::{Index, Repository};
use crate::policy::{Origin, StandIn, Tier, Tracked};

/// `named` holds the files with a secret's name. Returns those that are to stay hidden in later runs.
pub fn hide(draft: &mut Draft<'_>, named: &BTreeSet<PathBuf>) -> Result<BTreeSet<PathBuf>, Error> {
    let mut indexes = Indexes::default();
    let mut hidden = BTreeSet::new();
    for path in
        named.iter().filter(|path| path.starts_with(&draft.root) && !is_example(draft, path)).collect::<Vec<_>>()
    {
        let file = disk::resolve(path);
        let is_candidate =
            file.kind == Some(FileType::RegularFile) && (draft.files.readable(&file.real) || file.links.is_empty());
        // A link named like a secret must not cost the box a system file, now and in every later run.
        let in_project = file.real.starts_with(&draft.root)
            || draft.files.rule_for(&file.real).is_some_and(|(_, rule)| rule.origin == Origin::User);
        if is_candidate && in_project && !is_authority(draft, &file.real) && indexes.tracked(&file.real).is_none() {
            draft.fix_links(file.links);
            hidden.insert(file.real);
        }
    }
    let remembered = draft.ledger.hidden.iter().filter(|path| draft.files.readable(path) && !is_authority(draft, path));
    for path in remembered.chain(&hidden).collect::<Vec<_>>() {
        match draft.files.rule_on(path) {
            Some(rule) if rule.origin == Origin::User && rule.tier < Tier::Auth => {
                let path = draft.machine.typed(path);
                return Err(Error::Secret { flag: rule.tier.flag(), secret: path.clone(), path });
            }
            // What is gone may be made anew by the box, and a folder of that name is a virtual environment.
            _ if draft.files.tier(path) == Tier::Auth
                || disk::stat(path).is_ok_and(|stat| disk::type_of(&stat) == FileType::Directory) => {}
            _ if disk::stat(path).is_err_and(|cause| cause != rustix::io::Errno::ACCESS) => {}
            _ => draft.files.add(path.clone(), Tier::Denied, Origin::ProjectSecret),
        }
    }

    let mut stand_ins = BTreeMap::new();
    for (path, rule) in draft.files.restrictions().filter(|(_, rule)| rule.tier == Tier::Denied) {
        let tracked = if disk::kind(path) == Some(FileType::RegularFile) { indexes.tracked(path) } else { None };
        let text = match rule.origin {
            // A comment, since `.env` loaders stop at a file that they can't read.
            Origin::ProjectSecret => {
                format!("# Hidden by ralph-box; to read it: --auth {}\n", draft.machine.typed(path).replace('\n', "?"))
            }
            _ if tracked.is_some() => "# Denied by ralph-box.\n".to_owned(),
            _ => continue,
        };
        stand_ins.insert(path.to_owned(), StandIn { text, tracked });
    }
    draft.files.stand_ins = stand_ins;
    Ok(hidden)
}

fn is_example(draft: &Draft<'_>, path: &Path) -> bool {
    draft
        .config
        .list(|layer| &layer.project.examples)
        .any(|example| example.matches(path.file_name().unwrap_or_default()))
}

/// A certificate authority's file that the environment names.
fn is_authority(draft: &Draft<'_>, path: &Path) -> bool {
    let built_in = draft.config.layers.iter().filter(|(origin, _)| *origin != Origin::User);
    let named =
        built_in.flat_map(|(_, layer)| &layer.filesystem.read_only).filter_map(|named| draft.machine.expand(named));
    named.into_iter().any(|named| named == path)
}

/// Each repository's index, read when it is first needed.
#[derive(Default)]
struct Indexes(BTreeMap<PathBuf, Option<Index>>);

impl Indexes {
    fn tracked(&mut self, path: &Path) -> Option<Tracked> {
        let repository = Repository::around(path)?;
        let index = self.0.entry(repository.root.clone()).or_insert_with(|| Index::read(&repository));
        index.as_ref()?.tracked(path.strip_prefix(&repository.root).ok()?)
    }
}
