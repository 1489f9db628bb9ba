//! Picks out the changes that deserve a look, for a loop's report and for `copy apply`.

use std::collections::BTreeMap;

use globset::{GlobBuilder, GlobSet};
use serde::Serialize;

use super::ChangeSummary;
use crate::report::{self, pluralize};

const REVIEW_GLOBS: &str = include_str!("../../profiles/review.toml");
/// How many names of each kind are printed. The JSON has them all.
const MAX_PRINTED_NAMES: usize = 10;

/// The changes that the user should look at before using the agent's work.
#[derive(Serialize)]
pub struct Review {
    changed: usize,
    lockfiles: Vec<String>,
    ci: Vec<String>,
    instructions: Vec<String>,
    deleted: Vec<String>,
    deleted_secrets: Vec<String>,
    rewritten_branches: Vec<String>,
    deleted_branches: Vec<String>,
    /// The files that gained text that looks like an access token.
    tokens: Vec<String>,
    /// The guarded files that a parallel loop's branch changes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub guarded: Vec<String>,
}

impl Review {
    pub fn new(changes: ChangeSummary, tokens: Vec<String>, deleted_secrets: Vec<String>) -> Self {
        let patterns: BTreeMap<String, Vec<String>> = toml::from_str(REVIEW_GLOBS).unwrap_or_default();
        let of_kind = |kind: &str| -> Vec<String> {
            let glob = |pattern| GlobBuilder::new(&format!("**/{pattern}")).literal_separator(true).build();
            let set = GlobSet::new(patterns.get(kind).into_iter().flatten().flat_map(glob)).unwrap_or_default();
            changes.changed.iter().chain(&changes.deleted).filter(|path| set.is_match(path)).cloned().collect()
        };
        Self {
            changed: changes.changed.len() + changes.deleted.len(),
            lockfiles: of_kind("lockfiles"),
            ci: of_kind("ci"),
            instructions: of_kind("instructions"),
            deleted: changes.deleted,
            deleted_secrets,
            rewritten_branches: changes.rewritten_branches,
            deleted_branches: changes.deleted_branches,
            tokens,
            guarded: Vec::new(),
        }
    }

    pub fn lines(&self) -> Vec<String> {
        let kinds = [
            ("guarded files, which your tools may run once you check the branch out", &self.guarded),
            ("lockfiles", &self.lockfiles),
            ("CI", &self.ci),
            ("agent instructions", &self.instructions),
            ("deleted files", &self.deleted),
            ("deleted secrets, which `undo` can't bring back", &self.deleted_secrets),
            ("rewritten branches", &self.rewritten_branches),
            ("deleted branches", &self.deleted_branches),
            ("possible access tokens in", &self.tokens),
        ];
        let line =
            |(kind, names): (&str, &Vec<String>)| format!("  {kind}: {}", report::some_of(names, MAX_PRINTED_NAMES));
        let listed: Vec<String> = kinds.into_iter().filter(|(_, names)| !names.is_empty()).map(line).collect();
        let head = format!(
            "{} changed{}",
            pluralize(self.changed as u64, "file"),
            if listed.is_empty() { "" } else { "; to review:" }
        );
        [head].into_iter().chain(listed).collect()
    }
}
