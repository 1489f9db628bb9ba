//! `ralph-box init --from`: converts another tool's lists of paths and domains into those of a project file.

use std::path::{Path, PathBuf};

use policy::Wildcard;

use super::entries::{self, PathEntry};
use super::json::{JsonFile, Node};
use crate::config::{Error, Layer, built_in};

#[derive(Debug, Default)]
pub struct Imported {
    pub deny: Vec<String>,
    pub read_only: Vec<String>,
    pub read_write: Vec<String>,
    pub allow: Vec<String>,
    pub block: Vec<String>,
    /// The keys and entries that could not be converted. Each entry is followed by the reason.
    pub left_out: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum List {
    DenyRead,
    AllowRead,
    AllowWrite,
    DenyWrite,
}

struct ImportedRule {
    list: List,
    key: String,
    pattern: String,
    real_path: PathBuf,
    is_glob: bool,
}

struct Converter {
    home: PathBuf,
    root: PathBuf,
    /// The folder that the file's relative paths start from, if it is not the project's root.
    base: Option<PathBuf>,
    defaults: Layer,
    rules: Vec<ImportedRule>,
    imported: Imported,
}

/// Reads srt's settings, or Claude Code's with a `sandbox` block, for the project that the current folder is in.
pub fn convert(path: &Path) -> Result<Imported, Error> {
    let (home, folder) = (std::env::home_dir().unwrap_or_default(), std::env::current_dir().unwrap_or_default());
    let mut below_home = folder.ancestors().take_while(|above| !home.starts_with(above));
    let root = below_home.find(|above| above.join(".git").exists()).unwrap_or(&folder).to_owned();
    convert_in(&folder.join(path), &JsonFile::read(path)?, home, root)
}

pub(super) fn convert_in(file_path: &Path, file: &JsonFile, home: PathBuf, root: PathBuf) -> Result<Imported, Error> {
    let top = file.root();
    let members = top.members()?;
    let sandbox = top.get("sandbox");
    if sandbox.is_none() && top.get("network").is_none() && top.get("filesystem").is_none() {
        return Err(top.error("has no `sandbox`, `network` or `filesystem`; name srt's or Claude Code's settings"));
    }
    let folder = sys::disk::resolve(file_path.parent().unwrap_or(file_path)).real;
    let is_users = folder == sys::disk::resolve(&home.join(".claude")).real
        || std::env::var_os("CLAUDE_CONFIG_DIR").is_some_and(|own| folder == own);
    let project = folder.parent().filter(|project| folder.ends_with(".claude") && *project != root);
    let base = sandbox.as_ref().and(if is_users { Some(&*folder) } else { project }).map(Path::to_owned);
    let defaults = built_in("default")?.map(|(_, layer)| layer).unwrap_or_default();
    let mut converter = Converter { home, root, base, defaults, rules: Vec::new(), imported: Imported::default() };
    for (name, node) in sandbox.as_ref().unwrap_or(&top).members()? {
        if matches!(name, "network" | "filesystem") {
            node.members()?.iter().try_for_each(|(key, list)| converter.add(name, key, list))?;
        } else {
            converter.imported.left_out.push(node.key);
        }
    }
    // Claude Code also applies `permissions` to its sandbox, so tell the user that they were not converted.
    let permissions = members.into_iter().filter(|(name, _)| sandbox.is_some() && *name == "permissions");
    converter.imported.left_out.extend(permissions.map(|(_, node)| node.key));
    Ok(converter.finish())
}

impl Converter {
    fn add(&mut self, table: &str, key: &str, node: &Node<'_>) -> Result<(), Error> {
        let list = match (table, key) {
            ("filesystem", "denyRead" | "deny") => List::DenyRead,
            ("filesystem", "allowRead") => List::AllowRead,
            ("filesystem", "allowWrite" | "allow") => List::AllowWrite,
            ("filesystem", "denyWrite") => List::DenyWrite,
            ("network", "allowedDomains" | "deniedDomains") => return self.add_hosts(key == "allowedDomains", node),
            _ => {
                self.imported.left_out.push(node.key.clone());
                return Ok(());
            }
        };
        for item in node.items()? {
            let only_writes = key == "deny" && item.get("access").is_some_and(|access| access.value == "write");
            let mut entry = PathEntry::read(&item)?;
            if let Some(base) = self.base.as_ref().filter(|_| !entry.path.starts_with("~")) {
                let path = base.join(&entry.path);
                entry.path = path.strip_prefix(&self.home).map_or(path.clone(), |rest| Path::new("~").join(rest));
                entry.path = entry.path.components().collect();
            }
            self.rules.push(ImportedRule {
                list: if only_writes { List::DenyWrite } else { list },
                key: node.key.clone(),
                pattern: entry.pattern(),
                real_path: self.real_path(&entry.path),
                is_glob: entry.is_glob,
            });
        }
        Ok(())
    }

    fn add_hosts(&mut self, allows: bool, node: &Node<'_>) -> Result<(), Error> {
        let Imported { allow, block, left_out, .. } = &mut self.imported;
        for item in node.items()? {
            item.text()?;
            match if allows { entries::allowed(&item) } else { entries::blocked(&item) } {
                Ok(host) if allows => allow.push(host.to_string()),
                Ok(host) => block.push(host.to_string()),
                Err(_) => left_out.push(format!("{} {} (not a host)", node.key, item.value)),
            }
        }
        Ok(())
    }

    fn real_path(&self, path: &Path) -> PathBuf {
        let path = path.strip_prefix("~").map_or_else(|_| self.root.join(path), |rest| self.home.join(rest));
        sys::disk::resolve(&path).real
    }

    fn is_under(&self, list: List, rule: &ImportedRule) -> bool {
        self.rules.iter().any(|above| above.list == list && rule.real_path.starts_with(&above.real_path))
    }

    fn is_secret(&self, rule: &ImportedRule) -> bool {
        let in_config = |path: &PathBuf| {
            path.strip_prefix("$XDG_CONFIG_HOME").map_or(path.clone(), |rest| Path::new("~/.config").join(rest))
        };
        let name = rule.real_path.file_name().unwrap_or_default();
        let project = &self.defaults.project;
        self.defaults
            .filesystem
            .secrets
            .iter()
            .any(|secret| rule.real_path.starts_with(self.real_path(&in_config(secret))))
            || rule.real_path.starts_with(&self.root)
                && Wildcard::any(&project.secrets, name)
                && !Wildcard::any(&project.examples, name)
    }

    /// Chooses the list in which a rule keeps its meaning, or says why there is none. Our rules differ from the other
    /// tools' in three ways: the deepest rule wins, `read_only` both grants and restricts, and a grant must name a path
    /// that exists and is not a secret.
    fn choose_list(&self, rule: &ImportedRule) -> Result<List, &'static str> {
        let is_writable = rule.real_path.starts_with(&self.root) || self.is_under(List::AllowWrite, rule);
        let holds_writable = self.root.starts_with(&rule.real_path);
        match rule.list {
            _ if rule.is_glob && globset::Glob::new(&rule.pattern).is_err() => Err("a malformed glob"),
            List::DenyRead => Ok(List::DenyRead),
            List::DenyWrite if !is_writable && !holds_writable => Err("not writable anyway"),
            List::DenyWrite if self.is_secret(rule) || self.is_under(List::DenyRead, rule) => Ok(List::DenyRead),
            _ if self.is_secret(rule) => Err("a secret, which only `auth` opens"),
            _ if rule.is_glob => Err("a glob, which must match something in every run"),
            _ if !rule.real_path.exists() => Err("nothing is there"),
            List::DenyWrite if holds_writable && rule.real_path != self.root => Err("it holds the project"),
            List::AllowWrite if self.is_under(List::DenyWrite, rule) => Err("a denial of writes covers it"),
            List::AllowRead if is_writable && !self.is_under(List::DenyWrite, rule) => {
                let is_closed =
                    |above: &ImportedRule| above.list == List::DenyRead && rule.real_path.starts_with(&above.real_path);
                let mut inner = self.rules.iter().filter(|above| !self.root.starts_with(&above.real_path));
                let is_named =
                    |other: &ImportedRule| other.list == List::AllowWrite && other.real_path == rule.real_path;
                if inner.any(is_closed) && !self.rules.iter().any(is_named) {
                    Ok(List::AllowRead)
                } else {
                    Err("readable already")
                }
            }
            list => Ok(list),
        }
    }

    fn finish(mut self) -> Imported {
        let mut imported = std::mem::take(&mut self.imported);
        for rule in &self.rules {
            let (list, entry) = match self.choose_list(rule) {
                Ok(List::DenyRead) => (&mut imported.deny, rule.pattern.clone()),
                Ok(List::AllowRead | List::DenyWrite) => (&mut imported.read_only, rule.pattern.clone()),
                Ok(List::AllowWrite) => (&mut imported.read_write, rule.pattern.clone()),
                Err(why) => (&mut imported.left_out, format!("{} {} ({why})", rule.key, rule.pattern)),
            };
            if !list.contains(&entry) {
                list.push(entry);
            }
        }
        imported
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Converts `text`, saved at `name` in a made-up home with the project `p`.
    fn converted(name: &str, text: &str) -> Imported {
        let folder = tempfile::tempdir().unwrap();
        let home = folder.path().canonicalize().unwrap();
        for made in ["p/.claude", "p/locked/deeper", ".claude/notes", "out"] {
            std::fs::create_dir_all(home.join(made)).unwrap();
        }
        let path = home.join(name);
        std::fs::write(&path, text).unwrap();
        convert_in(&path, &JsonFile::read(&path).unwrap(), home.clone(), home.join("p")).unwrap()
    }

    #[test]
    fn srts_lists_keep_their_meaning_and_the_rest_is_named() {
        let text = r#"{"allowPty": true, "network": {"allowedDomains": ["A.b", "c.d:22"], "deniedDomains": ["e.f"]},
            "filesystem": {"denyRead": ["~/x/**", {"path": "[a]", "literal": true}], "allowRead": ["."],
            "allowWrite": ["~/out/", "locked/deeper", "gone"], "denyWrite": ["./locked", ".env", "/etc"]}}"#;
        let found = converted("s.json", text);
        assert_eq!([found.allow, found.block], [vec!["a.b:*", "c.d:22"], vec!["e.f"]]);
        assert_eq!(found.deny, ["~/x", "[[]a[]]", ".env"]);
        assert_eq!([found.read_only, found.read_write], [["locked"], ["~/out"]]);
        let named: Vec<_> = found.left_out.iter().map(|line| line.split(' ').nth(1).unwrap_or(line)).collect();
        assert_eq!(named, ["allowPty", ".", "locked/deeper", "gone", "/etc"]);
    }

    #[test]
    fn a_literal_path_with_a_backslash_matches_itself() {
        let found = converted("s.json", r#"{"filesystem": {"denyRead": ["{a}\\b"]}}"#);
        assert!(globset::Glob::new(&found.deny[0]).unwrap().compile_matcher().is_match(r"{a}\b"));
    }

    #[test]
    fn claude_codes_relative_paths_start_where_its_file_says() {
        let text = r#"{"sandbox": {"filesystem": {"denyRead": ["./notes", "//srv"]}}}"#;
        assert_eq!(converted("p/.claude/settings.json", text).deny, ["notes", "/srv"]);
        assert_eq!(converted(".claude/settings.json", text).deny, ["~/.claude/notes", "/srv"]);
    }
}
