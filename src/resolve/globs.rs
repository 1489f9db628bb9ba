//! Expands the user's globs, once, at launch. Globs that start in the same folder share one walk of it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use policy::{Origin, Tier, split_glob};
use sys::disk::{self, FileType};

use super::builder::PolicyBuilder;
use super::user_rule::{UserRule, warn_about};
use super::{Error, HostEnv};
use crate::config::Layer;
use crate::config::import::srt::PathExpander;

struct Pattern<'a> {
    rule: UserRule<'a>,
    /// The part before the first wildcard, with links followed.
    base: PathBuf,
    /// How many levels beneath `base` a match can be.
    depth: usize,
    matched: bool,
}

/// Makes each rule's path absolute, and replaces each glob by one rule for each match.
pub fn expand<'a>(builder: &mut PolicyBuilder<'_>, rules: Vec<UserRule<'a>>) -> Result<Vec<UserRule<'a>>, Error> {
    let in_copy = denials_in_copy(builder, &rules)?;
    let (mut expanded, unmatched) = search(builder.host_env, &builder.root, rules)?;
    expanded.extend(in_copy);
    if let Some(grant) = unmatched.iter().find(|rule| rule.tier != Tier::Denied) {
        return Err(Error::Missing { rule: grant.describe(builder.host_env) });
    }
    warn_about(builder, &unmatched.iter().collect::<Vec<_>>(), "nothing matches, and a file made later is not hidden");
    Ok(expanded)
}

/// A private copy may have files that the project lacks, so the globs that deny are matched there too. Each match is
/// returned under its path in the project.
fn denials_in_copy<'a>(builder: &PolicyBuilder<'_>, rules: &[UserRule<'a>]) -> Result<Vec<UserRule<'a>>, Error> {
    let (host_env, root) = (builder.host_env, &builder.root);
    let Some(files) = host_env.copy.as_ref().map(|copy| copy.files()) else { return Ok(Vec::new()) };
    let in_copy = |rule: &UserRule<'a>| {
        let (start, rest) = split_glob(&rule.path);
        let is_from_root = rule.path.starts_with("**") && rule.layer.base.is_none();
        let start = if is_from_root {
            root.clone()
        } else {
            disk::resolve(&host_env.written(rule.layer.base.as_deref(), &start)).real
        };
        let path = files.join(start.strip_prefix(root).ok()?).join(&rest);
        (rule.tier == Tier::Denied && !rest.as_os_str().is_empty()).then(|| UserRule { path, ..rule.clone() })
    };
    let (found, _) = search(host_env, root, rules.iter().filter_map(in_copy).collect())?;
    let in_project = found.into_iter().map(|rule| UserRule { path: policy::renamed(&rule.path, &files, root), ..rule });
    Ok(in_project.collect())
}

impl PathExpander for HostEnv {
    fn absolute(&self, path: &Path) -> PathBuf {
        self.written(None, path)
    }

    fn matches(&self, glob: &Path, tier: Tier) -> Result<Vec<PathBuf>, String> {
        let rule = UserRule { tier, path: glob.to_owned(), origin: Origin::FLAG, layer: &Layer::default() };
        match search(self, &self.folder, vec![rule]) {
            Ok((found, _)) => Ok(found.into_iter().map(|rule| rule.path).collect()),
            Err(Error::Glob { cause, .. }) => Err(format!("{cause}; correct the pattern")),
            Err(error) => Err(error.to_string()),
        }
    }
}

/// Returns the expanded rules, and the globs that match nothing.
fn search<'a>(
    host_env: &HostEnv,
    root: &Path,
    rules: Vec<UserRule<'a>>,
) -> Result<(Vec<UserRule<'a>>, Vec<UserRule<'a>>), Error> {
    let mut expanded = Vec::new();
    let mut patterns = Vec::new();
    let mut set = GlobSetBuilder::new();
    for rule in rules {
        if rule.origin != Origin::FLAG && rule.path.as_os_str().as_encoded_bytes().starts_with(b"$") {
            return Err(Error::Variable { rule: rule.describe(host_env) });
        }
        let (start, rest) = split_glob(&rule.path);
        let absolute = |path| host_env.written(rule.layer.base.as_deref(), path);
        let whole = absolute(&rule.path);
        let is_name = !rest.as_os_str().is_empty() && whole.symlink_metadata().is_ok();
        if rule.path.as_os_str().is_empty() {
            return Err(Error::Missing { rule: rule.describe(host_env) });
        } else if rest.as_os_str().is_empty() || rest == Path::new("**") || is_name && rule.tier != Tier::Denied {
            let path = if rest == Path::new("**") { absolute(&start) } else { whole };
            expanded.push(UserRule { path, ..rule });
            continue;
        }
        // If a file is named like the glob, a denial applies both to that file and as a glob. Otherwise a box could
        // switch the denial off by creating such a file.
        expanded.extend(is_name.then(|| UserRule { path: whole, ..rule.clone() }));
        // A leading `**` starts at the project's root, so that it means the same in each of the project's folders.
        let start =
            if rule.path.starts_with("**") && rule.layer.base.is_none() { root.to_owned() } else { absolute(&start) };
        let rest = if rest.ends_with("**") { rest.parent().unwrap_or(&rest) } else { &rest };
        let base = disk::resolve(&start).real;
        let base_text = globset::escape(base.to_string_lossy().trim_end_matches('/')).replace('\\', r"\\");
        let text = format!("{base_text}/{}", rest.display());
        let malformed =
            |cause: globset::Error| Error::Glob { rule: rule.describe(host_env), cause: cause.kind().clone() };
        match GlobBuilder::new(&text).literal_separator(true).build() {
            Err(_) if is_name => continue,
            glob => set.add(glob.map_err(malformed)?),
        };
        let depth = if text.contains("**") { usize::MAX } else { rest.iter().count() };
        // Matches are reported beneath `start` and not `base`, so that the caller still sees a link that a box made on
        // the way.
        patterns.push((Pattern { rule, base, depth, matched: is_name }, start));
    }
    if patterns.is_empty() {
        return Ok((expanded, Vec::new()));
    }
    let too_many = |cause: globset::Error| Error::Glob { rule: "a glob of yours".into(), cause: cause.kind().clone() };
    let (patterns, starts): (Vec<_>, Vec<_>) = patterns.into_iter().unzip();
    let denied =
        expanded.iter().filter(|rule| rule.tier == Tier::Denied).map(|rule| disk::resolve(&rule.path).real).collect();
    let granted = expanded.iter().filter(|rule| rule.tier != Tier::Denied).map(|rule| disk::resolve(&rule.path).real);
    let granted = granted.chain([host_env.folder.clone()]).collect();
    let mut walk = Walk { set: set.build().map_err(too_many)?, patterns, denied, granted, matches: Vec::new() };
    walk.run().map_err(|folder| Error::Unlistable(host_env.typed(&folder)))?;
    for (number, path) in walk.matches {
        let Pattern { rule, base, .. } = &walk.patterns[number];
        expanded.push(UserRule { path: starts[number].join(path.strip_prefix(base).unwrap_or(&path)), ..rule.clone() });
    }
    let unmatched = walk.patterns.into_iter().filter(|pattern| !pattern.matched).map(|pattern| pattern.rule);
    Ok((expanded, unmatched.collect()))
}

struct Walk<'a> {
    set: GlobSet,
    patterns: Vec<Pattern<'a>>,
    /// The paths that are denied without a glob.
    denied: Vec<PathBuf>,
    /// The granted paths. They can reopen part of a denied folder, so the walk enters a denied folder that contains
    /// one.
    granted: Vec<PathBuf>,
    matches: Vec<(usize, PathBuf)>,
}

impl Walk<'_> {
    /// The error is a folder that the user owns but can't list. A box may have removed its permissions to escape a
    /// denial.
    fn run(&mut self) -> Result<(), PathBuf> {
        let denies = self.patterns.iter().any(|pattern| pattern.rule.tier == Tier::Denied);
        let mut waiting: BTreeMap<PathBuf, usize> = BTreeMap::new();
        let wait = |waiting: &mut BTreeMap<_, _>, folder, depth: usize| {
            waiting.entry(folder).and_modify(|known| *known = depth.max(*known)).or_insert(depth);
        };
        self.patterns.iter().for_each(|pattern| wait(&mut waiting, pattern.base.clone(), pattern.depth));
        // A folder sorts before those beneath it, so each is listed once.
        while let Some((folder, depth)) = waiting.pop_first() {
            let entries = disk::list(&folder);
            let is_closed = entries.is_err() || rustix::fs::access(&folder, rustix::fs::Access::EXEC_OK).is_err();
            if denies && is_closed && disk::is_own_folder(&folder) && !self.denied.contains(&folder) {
                return Err(folder);
            }
            for (name, kind) in entries.unwrap_or_default() {
                let path = folder.join(name);
                let denied = self.visit(&path, kind) && !self.granted.iter().any(|below| below.starts_with(&path));
                if kind == FileType::Directory && depth > 1 && !denied {
                    wait(&mut waiting, path, depth - 1);
                }
            }
        }
        Ok(())
    }

    /// Records the globs that match `path`. Returns whether one of them denies it.
    fn visit(&mut self, path: &Path, kind: FileType) -> bool {
        let mut denied = false;
        for number in self.set.matches(path) {
            let pattern = &mut self.patterns[number];
            denied |= pattern.rule.tier == Tier::Denied;
            // A grant never matches a link, which could point anywhere.
            if pattern.rule.tier == Tier::Denied || kind != FileType::Symlink {
                pattern.matched = true;
                self.matches.push((number, path.to_owned()));
            }
        }
        denied
    }
}
