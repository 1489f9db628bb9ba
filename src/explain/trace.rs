//! The report of `--trace`: the paths and variables that the command may have wanted and did not get.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use aho_corasick::AhoCorasick;
use policy::{BackendPaths, Origin, Tier, Wildcard};
use rustix::fs::OFlags;
use sandbox::{AccessKind, DEVICES, PathAccess};
use sys::disk;

use super::Explained;

const MAX_LINES: usize = 25;
/// How many bytes of the files that the command read are searched for the names of variables.
const MAX_SEARCHED_BYTES: u64 = 1 << 30;
/// A variable name shorter than this matches only as a whole word. A longer one matches anywhere, since a binary may
/// store strings with nothing between them.
const DISTINCT_LENGTH: usize = 8;

impl Explained<'_> {
    pub fn trace(&self, accesses: &[PathAccess]) -> Vec<String> {
        let wanted = self.wanted_paths(accesses);
        let mut lines = self.path_advice(&wanted, MAX_LINES);
        let read =
            wanted.iter().filter(|(path, purpose)| **purpose == AccessKind::Read && self.policy.files.readable(path));
        let named = self.dropped_and_named(read.map(|(path, _)| path.as_path()));
        lines.extend(
            named
                .iter()
                .map(|name| format!("${name} was dropped, and the command's files name it; to pass it: --env {name}")),
        );
        if lines.is_empty() {
            lines.push("saw no hidden path or dropped variable to suggest; built-in secrets are never listed".into());
        }
        lines.into_iter().map(|line| format!("trace: {line}")).collect()
    }

    /// Returns the host's paths behind `accesses`, each with the most that was asked of it.
    pub(super) fn wanted_paths(&self, accesses: &[PathAccess]) -> BTreeMap<PathBuf, AccessKind> {
        let mut wanted: BTreeMap<PathBuf, AccessKind> = BTreeMap::new();
        let subject = |access: &PathAccess| {
            // Creating a file needs write access to its folder, so suggest that.
            let folder =
                || self.on_host(Path::new(&access.path).parent()?).filter(|folder| self.policy.files.readable(folder));
            self.on_host(access.path.as_ref()).or_else(|| folder().filter(|_| access.purpose == AccessKind::Write))
        };
        for (path, purpose) in accesses.iter().filter_map(|access| Some((subject(access)?, access.purpose))) {
            wanted.entry(path).and_modify(|known| *known = purpose.max(*known)).or_insert(purpose);
        }
        let unmentioned =
            self.config.list(|layer| &layer.filesystem.unmentioned).filter_map(|path| self.host_env.expand(path));
        let unmentioned: Vec<PathBuf> = unmentioned.chain(DEVICES.map(PathBuf::from)).collect();
        wanted.retain(|path, _| !unmentioned.iter().any(|above| path.starts_with(above)));
        wanted
    }

    pub(super) fn path_advice(&self, wanted: &BTreeMap<PathBuf, AccessKind>, most: usize) -> Vec<String> {
        // Don't list a file if the suggestion for its folder covers it.
        let comes_with_folder = |path: &Path| {
            let is_advised = |folder: &Path| {
                wanted.get(folder) == Some(&AccessKind::Write) && self.advice(folder, AccessKind::Write).is_some()
            };
            self.policy.files.rule_on(path).is_none() && path.parent().is_some_and(is_advised)
        };
        let apart = wanted.iter().filter(|(path, _)| !comes_with_folder(path));
        let mut lines: Vec<String> = apart.filter_map(|(path, &purpose)| self.advice(path, purpose)).collect();
        if lines.len() > most {
            let more = lines.split_off(most).len();
            lines.push(format!("and {more} more paths; `ralph-box why PATH` explains any"));
        }
        lines
    }

    /// Returns the host's file that corresponds to a path in the box. Returns `None` if the host has none, or if the
    /// box found a private file there.
    fn on_host(&self, path: &Path) -> Option<PathBuf> {
        let mut path = path.to_owned();
        // Try the last one first. It is the deepest, since an agent's folder is inside the home.
        for private in self.policy.private.iter().rev() {
            let Some(place) = &private.replaces else { continue };
            let Ok(rest) = path.strip_prefix(&private.stored).or(path.strip_prefix(place)) else { continue };
            let (own, hosts) = (private.stored.join(rest), place.join(rest));
            if self.policy.files.unlisted(&hosts) && disk::kind(&own).is_some() {
                return None;
            }
            path = hosts;
            break;
        }
        let found = disk::resolve(&path);
        found.kind.map(|_| found.real)
    }

    fn advice(&self, path: &Path, purpose: AccessKind) -> Option<String> {
        let files = &self.policy.files;
        let (shown, rule) = (self.host_env.typed(path), files.rule_for(path).map(|(_, rule)| rule));
        // Never suggest a folder that has rules beneath it. Programs look at every folder on the way to a file, and
        // such a grant would be too wide.
        let is_above_rules =
            files.rules_from(path).any(|(below, rule)| below != path || rule.origin == Origin::Private);
        let flag = if purpose == AccessKind::Write { "--rw" } else { "--ro" };
        match rule.map(|rule| (rule.tier, rule.origin)) {
            _ if is_above_rules => None,
            None | Some((Tier::Denied, Origin::Private)) => {
                Some(format!("{shown} is hidden; to grant it: {flag} {shown}"))
            }
            Some((Tier::Denied, Origin::ProjectSecret))
                if purpose != AccessKind::Find && !self.ceiling_forbids_auth(path) =>
            {
                Some(format!("{shown} is a project secret; to read it: --auth {shown}"))
            }
            Some((Tier::Denied, origin @ Origin::User(_)))
                if purpose != AccessKind::Find && !self.is_in_secret(path) =>
            {
                Some(format!("{shown} is denied by {origin}"))
            }
            Some((Tier::ReadOnly, origin)) if purpose == AccessKind::Write => {
                Some(format!("{shown} is read-only ({origin}); to change it: --rw {shown}"))
            }
            Some(_) => None,
        }
    }

    fn is_in_secret(&self, path: &Path) -> bool {
        path.ancestors().any(|above| self.policy.files.rule_on(above).is_some_and(|rule| rule.origin == Origin::Secret))
    }

    /// Returns the dropped variables whose names occur in the command or in `files`. Reading a variable makes no system
    /// call, so a text search is the only evidence.
    fn dropped_and_named<'p>(&self, files: impl Iterator<Item = &'p Path>) -> BTreeSet<&str> {
        let inside = self.policy.environment(&BackendPaths { temp: "".as_ref(), generated: "".as_ref(), proxy: "" });
        let unmentioned: Vec<Wildcard> = self
            .config
            .list(|layer| &layer.env.unmentioned)
            .chain(self.config.list(|layer| &layer.env.deny))
            .cloned()
            .collect();
        let dropped = self
            .host_env
            .variables
            .keys()
            .filter(|name| !inside.contains_key(*name) && !Wildcard::any(&unmentioned, name));
        let dropped: Vec<&str> =
            dropped.filter_map(|name| name.to_str()).filter(|name| name.bytes().all(is_in_name)).collect();
        let Some(finder) = AhoCorasick::new(&dropped).ok().filter(|_| !dropped.is_empty()) else {
            return BTreeSet::new();
        };
        let mut named = BTreeSet::new();
        let mut search = |text: &[u8]| {
            let is_edge = |at: Option<usize>| !at.and_then(|at| text.get(at)).copied().is_some_and(is_in_name);
            let found = finder.find_overlapping_iter(text);
            let found = found.filter(|hit| {
                hit.len() >= DISTINCT_LENGTH || is_edge(hit.start().checked_sub(1)) && is_edge(Some(hit.end()))
            });
            named.extend(found.map(|hit| dropped[hit.pattern().as_usize()]));
        };
        self.policy.command.iter().for_each(|word| search(word.as_encoded_bytes()));
        let mut budget = MAX_SEARCHED_BYTES;
        for file in files.filter_map(|path| disk::open_file(path, OFlags::RDONLY).ok()) {
            let mut text = Vec::new();
            while let Ok(length @ 1..) = (&file).take(budget.min(1 << 20)).read_to_end(&mut text) {
                budget -= length as u64;
                search(&text);
                // Keep an overlap, so that a name which spans two reads is found.
                text.drain(..text.len().saturating_sub(256));
            }
        }
        named
    }
}

fn is_in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}
