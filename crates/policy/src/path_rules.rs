//! Decides what a box may do with a path. Every path here is absolute and contains no symlink.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// A level of access to a path. The order is from the loosest to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    ReadWrite,
    ReadOnly,
    Auth,
    Denied,
}

impl Tier {
    pub fn flag(self) -> &'static str {
        match self {
            Self::ReadWrite => "--rw",
            Self::ReadOnly => "--ro",
            Self::Auth => "--auth",
            Self::Denied => "--deny",
        }
    }

    /// Returns the tier's key in a configuration file.
    pub fn key(self) -> &'static str {
        match self {
            Self::ReadWrite => "read_write",
            Self::ReadOnly => "read_only",
            Self::Auth => "auth",
            Self::Denied => "deny",
        }
    }
}

/// Where a rule comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Origin {
    /// The user wrote it, either in the file at this path or as a flag.
    User(#[serde(deserialize_with = "leak")] Name),
    /// It comes from the built-in policy or profile with this name.
    BuiltIn(#[serde(deserialize_with = "leak")] Name),
    Project,
    Git,
    Toolchain,
    /// The box has a private folder at this path, in place of the host's.
    Private,
    Secret,
    ProjectSecret,
    Guard,
    /// The box works in a copy of this path.
    Copied,
}

/// These names are leaked, so that an [`Origin`] is `Copy`. A run has only a few different ones.
type Name = &'static str;

fn leak<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Name, D::Error> {
    <String as serde::Deserialize>::deserialize(input).map(|name| &*name.leak())
}

impl Origin {
    pub const FLAG: Self = Self::User("a flag");

    pub fn is_user(self) -> bool {
        matches!(self, Self::User(_))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::User(place) => place,
            Self::BuiltIn(name) => return write!(out, "built-in {name}"),
            Self::Project => "the project",
            Self::Git => "git",
            Self::Toolchain => "a toolchain",
            Self::Private => "the box has its own",
            Self::Secret => "a built-in secret",
            Self::ProjectSecret => "a project secret",
            Self::Guard => "a guarded file",
            Self::Copied => "the box has a copy",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    pub tier: Tier,
    pub origin: Origin,
}

/// The metadata that git's index records for a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Tracked {
    pub size: u64,
    pub modified: SystemTime,
    pub executable: bool,
}

/// The file that the box sees in place of a hidden one, when an error on opening it would break the user's tools.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct StandIn {
    pub text: String,
    /// The metadata that it needs for git to see it as unchanged, if the hidden file is tracked.
    pub tracked: Option<Tracked>,
}

/// The rules for paths. The deepest rule on or above a path applies to it, and a path with no rule is denied.
#[derive(Clone, Default)]
pub struct Files {
    /// The rules, indexed by the [`key`] of their path.
    rules: BTreeMap<Vec<u8>, (PathBuf, Rule)>,
    /// The symlinks that lead to granted paths, each with its target.
    pub links: BTreeMap<PathBuf, PathBuf>,
    pub stand_ins: BTreeMap<PathBuf, StandIn>,
}

/// Encodes a path as its components, each followed by a zero byte. The root is an empty component. Keys sort as paths
/// do, but several times as fast, which matters because a launch looks up thousands. A zero byte in a name becomes a
/// slash, so that no two paths have the same key.
fn key(path: &Path) -> Vec<u8> {
    let bytes = path.as_os_str().as_encoded_bytes();
    let mut key = Vec::with_capacity(bytes.len() + 1);
    key.extend(path.has_root().then_some(0));
    for name in bytes.split(|&byte| byte == b'/').filter(|name| !matches!(name, [] | [b'.'])) {
        key.extend(name.iter().map(|&byte| if byte == 0 { b'/' } else { byte }));
        key.push(0);
    }
    key
}

impl Files {
    /// Adds a rule. Of two rules for one path the stricter wins, except that `--auth` overrides the hiding of a secret.
    pub fn add(&mut self, path: PathBuf, tier: Tier, origin: Origin) {
        let rule = Rule { tier, origin };
        let (_, current) = self.rules.entry(key(&path)).or_insert((path, rule));
        let unlocks_secret = tier == Tier::Auth && current.is_secret();
        let stays_unlocked = current.tier == Tier::Auth && rule.is_secret();
        let user_repeats_it = tier == current.tier && origin.is_user();
        if unlocks_secret || user_repeats_it || (tier > current.tier && !stays_unlocked) {
            *current = rule;
        }
    }

    pub fn remove(&mut self, path: &Path) {
        self.rules.remove(&key(path));
    }

    /// Updates the rules after the folder `from` has been renamed.
    pub fn rename(&mut self, from: &Path, to: &Path) {
        for (path, rule) in std::mem::take(&mut self.rules).into_values() {
            self.add(renamed(&path, from, to), rule.tier, rule.origin);
        }
    }

    /// Returns the deepest rule on or above `path`, and that rule's path. If there is none, `path` is denied.
    pub fn rule_for<'a>(&self, path: &'a Path) -> Option<(&'a Path, Rule)> {
        let (levels_up, rule) = self.deepest_rule(path)?;
        Some((path.ancestors().nth(levels_up)?, rule))
    }

    /// Returns how many levels above `path` the deepest rule is, and the rule.
    fn deepest_rule(&self, path: &Path) -> Option<(usize, Rule)> {
        let key = key(path);
        let mut ends = (0..key.len()).rev().filter(|&end| key[end] == 0).enumerate();
        ends.find_map(|(levels_up, end)| Some((levels_up, self.rules.get(&key[..=end])?.1)))
    }

    pub fn rule_on(&self, path: &Path) -> Option<Rule> {
        self.rules.get(&key(path)).map(|(_, rule)| *rule)
    }

    pub fn tier(&self, path: &Path) -> Tier {
        self.deepest_rule(path).map_or(Tier::Denied, |(_, rule)| rule.tier)
    }

    pub fn readable(&self, path: &Path) -> bool {
        self.tier(path) != Tier::Denied
    }

    pub fn writable(&self, path: &Path) -> bool {
        self.tier(path) == Tier::ReadWrite
    }

    /// Whether `path` is denied only because no rule grants it.
    pub fn unlisted(&self, path: &Path) -> bool {
        self.deepest_rule(path).is_none_or(|(_, rule)| rule.origin == Origin::Private)
    }

    /// Returns every rule, parents before their children.
    pub fn rules(&self) -> impl Iterator<Item = (&Path, Rule)> {
        self.rules.values().map(|(path, rule)| (path.as_path(), *rule))
    }

    /// Returns the rules on `path` and beneath it.
    pub fn rules_from(&self, path: &Path) -> impl Iterator<Item = (&Path, Rule)> {
        let top = key(path);
        let from = self.rules.range(top.clone()..);
        from.take_while(move |(below, _)| below.starts_with(&top)).map(|(_, (below, rule))| (below.as_path(), *rule))
    }

    /// Returns the rules that take away some of the access that the parent folder gives.
    pub fn restrictions(&self) -> impl Iterator<Item = (&Path, Rule)> {
        self.rules().filter(|(path, rule)| {
            let above = path.parent().map_or(Tier::Denied, |parent| self.tier(parent));
            let tighter = match rule.tier {
                Tier::ReadWrite => false,
                Tier::ReadOnly | Tier::Auth => above == Tier::ReadWrite,
                Tier::Denied => above != Tier::Denied,
            };
            tighter && rule.origin != Origin::Private
        })
    }
}

impl Rule {
    pub fn is_secret(self) -> bool {
        matches!(self.origin, Origin::Secret | Origin::ProjectSecret)
    }

    /// Whether the rule must be enforced even if the box then can't add or remove files in the folders above it.
    pub fn is_always_closed(self) -> bool {
        matches!(self.origin, Origin::Secret | Origin::Private | Origin::Copied)
    }
}

/// Returns the new location of `path` after the folder `from` has been renamed.
pub fn renamed(path: &Path, from: &Path, to: &Path) -> PathBuf {
    path.strip_prefix(from).map_or_else(|_| path.to_owned(), |rest| to.iter().chain(rest).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files(rules: &[(&str, Tier, Origin)]) -> Files {
        let mut files = Files::default();
        for (path, tier, origin) in rules {
            files.add(path.into(), *tier, *origin);
        }
        files
    }

    #[test]
    fn the_deepest_rule_wins_and_the_rest_is_denied() {
        let user = Origin::FLAG;
        let files =
            files(&[("/a", Tier::ReadWrite, user), ("/a/b", Tier::Denied, user), ("/a/b/c", Tier::ReadOnly, user)]);
        let tiers = ["/a/x", "/a/b/x", "/a/b/c/x", "/a/bb", "/x"].map(|path| files.tier(path.as_ref()));
        assert_eq!(tiers, [Tier::ReadWrite, Tier::Denied, Tier::ReadOnly, Tier::ReadWrite, Tier::Denied]);
        assert_eq!(files.restrictions().map(|(path, _)| path).collect::<Vec<_>>(), [Path::new("/a/b")]);
    }

    #[test]
    fn a_rule_holds_for_every_spelling_of_its_path_and_for_no_other_path() {
        let paths = ["/", "/a", "/a-b", "/a/b", "/a\0b"];
        let files = files(&paths.map(|path| (path, Tier::Denied, Origin::FLAG)));
        for (asked, holder) in
            [("/a//./b/", "/a/b"), ("/a/b/c", "/a/b"), ("/a/bc", "/a"), ("/a-b/c", "/a-b"), ("/b", "/")]
        {
            assert_eq!(files.rule_for(asked.as_ref()).unwrap().0, Path::new(holder));
        }
        assert_eq!(["", "a", "\0"].map(|relative| files.rule_for(relative.as_ref())), [None; 3]);
        assert_eq!(files.rules_from("/a".as_ref()).map(|(path, _)| path).collect::<Vec<_>>(), ["/a", "/a/b"]);
        assert_eq!(files.rules().count(), paths.len());
    }

    #[test]
    fn on_one_path_the_order_of_rules_does_not_matter() {
        let secret = ("/a", Tier::Denied, Origin::Secret);
        let user = |tier| ("/a", tier, Origin::FLAG);
        for (mut rules, expected) in [
            (vec![user(Tier::ReadWrite), user(Tier::ReadOnly)], Tier::ReadOnly),
            (vec![secret, user(Tier::ReadOnly)], Tier::Denied),
            (vec![secret, user(Tier::Auth)], Tier::Auth),
            (vec![secret, user(Tier::Denied), user(Tier::Auth)], Tier::Denied),
        ] {
            assert_eq!(files(&rules).tier("/a".as_ref()), expected);
            rules.reverse();
            assert_eq!(files(&rules).tier("/a".as_ref()), expected);
        }
    }
}
