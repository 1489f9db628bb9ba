//! Hides the project's secret files, such as `.env`, and decides what the box sees in place of a hidden file.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use policy::{Files, Guards, LEVELS, Origin, SecretNames, StandIn, Tier, Wildcard};
use project::git::{Indexes, Repository};
use sys::disk::{self, FileType};
use tracing::debug;

use super::builder::PolicyBuilder;
use super::{Error, HostEnv, user_rule};
use crate::config::Config;
use crate::state::PathHistory;

pub fn names(config: &Config) -> SecretNames {
    SecretNames {
        files: config.list(|layer| &layer.project.secrets).cloned().collect(),
        folders: config.list(|layer| &layer.project.secret_folders).cloned().collect(),
        examples: config.list(|layer| &layer.project.examples).cloned().collect(),
        copies: config.list(|layer| &layer.project.copies).cloned().collect(),
    }
}

/// Returns the notice about files that are hidden for the first time. The path history also lists those that `--auth`
/// opens, so they are filtered out.
pub fn first_hidden(new_in_path_history: &PathHistory, files: &Files, host_env: &HostEnv) -> Option<String> {
    let paths =
        new_in_path_history.hidden.union(&new_in_path_history.hidden_while_named).filter(|path| !files.readable(path));
    let first = host_env.typed(paths.clone().min_by_key(|path| path.iter().count())?);
    Some(match paths.count() - 1 {
        0 => format!("hid {first} from the box, as it looks like a secret; to let the box read it: --auth {first}"),
        more => format!(
            "hid {first} and {more} more from the box, as they look like secrets; to let the box read one: --auth {first}"
        ),
    })
}

/// Finds the entries with a secret's name beneath `top`, at any depth. It does not enter dependency and build folders.
pub fn search(config: &Config, top: &Path) -> BTreeSet<PathBuf> {
    let (names, mut found, mut waiting) = (names(config), BTreeSet::new(), vec![top.to_owned()]);
    while let Some(folder) = waiting.pop() {
        for (name, kind) in disk::list(&folder).unwrap_or_default() {
            let is_folder = kind == FileType::Directory;
            found.extend(names.matches(&name, is_folder).then(|| folder.join(&name)));
            waiting.extend((is_folder && name != ".git" && !is_skipped(config, &name)).then(|| folder.join(name)));
        }
    }
    found
}

pub fn is_skipped(config: &Config, name: &OsStr) -> bool {
    config.list(|layer| &layer.project.skip).any(|skip| skip.matches(name))
}

/// Hides the secrets that the scan for guarded files has found, and those beside a manifest. Returns the files that must
/// stay hidden in later runs.
pub fn hide(builder: &mut PolicyBuilder<'_>, guards: &Guards, indexes: &mut Indexes) -> Result<PathHistory, Error> {
    let mut named = beside_manifests(builder, &guards.secrets, indexes);
    named.extend(guards.existing_secrets.iter().cloned());
    hide_among(builder, &guards.secrets, &named, indexes)
}

/// Hides those of the `named` paths that are secrets, and the files that earlier runs have hidden.
pub fn hide_among(
    builder: &mut PolicyBuilder<'_>,
    names: &SecretNames,
    named: &BTreeSet<PathBuf>,
    indexes: &mut Indexes,
) -> Result<PathHistory, Error> {
    let is_example = |path: &Path| names.is_example(path.file_name().unwrap_or_default());
    let (config, mut new) = (builder.config, PathHistory::default());
    let patterns =
        || config.sourced(|layer| &layer.project.secrets).chain(config.sourced(|layer| &layer.project.secret_folders));
    let matching_origins = |path: &Path| -> Vec<Origin> {
        patterns()
            .filter(|(pattern, _)| {
                names.with_originals(path.file_name().unwrap_or_default()).any(|name| pattern.matches(name))
            })
            .map(|(_, origin)| origin)
            .collect()
    };
    for path in named.iter().filter(|path| path.starts_with(&builder.root) && !is_example(path)).collect::<Vec<_>>() {
        let file = disk::resolve(path);
        if disk::is_folder(path) && builder.files.readable(path) && indexes.tracked_from(path).is_empty() {
            new.hidden_while_named.insert(path.clone());
        }
        let is_file = file.kind.map_or(file.links.is_empty(), |kind| kind == FileType::RegularFile);
        let is_candidate = is_file && (builder.files.readable(&file.real) || file.links.is_empty());
        // Only a file in the project or in one of the user's grants is hidden. Otherwise a link with a secret's name
        // could hide a system file, in this run and every later one.
        let in_project = file.real.starts_with(&builder.root)
            || builder.files.rule_for(&file.real).is_some_and(|(_, rule)| rule.origin.is_user());
        if is_candidate && in_project && !is_ca_bundle(builder, &file.real) && indexes.tracked(&file.real).is_none() {
            builder.protect_links(file.links);
            let is_in_default_list = matching_origins(path).contains(&Origin::BuiltIn("default"));
            if is_in_default_list { &mut new.hidden } else { &mut new.hidden_while_named }.insert(file.real);
        } else if is_candidate {
            debug!(?path, "not hiding a file with a secret's name: it is tracked, a CA bundle, or outside the project");
        }
    }
    // With no patterns at all, as under srt's settings, the files that earlier runs hid are not hidden.
    let remembered = builder.path_history.hidden.iter().filter(|_| patterns().next().is_some());
    let remembered = remembered
        .chain(builder.path_history.hidden_while_named.iter().filter(|path| !matching_origins(path).is_empty()));
    let remembered = remembered.filter(|path| builder.files.readable(path) && !is_ca_bundle(builder, path));
    for path in remembered.chain(&new.hidden).chain(&new.hidden_while_named).collect::<Vec<_>>() {
        match builder.files.rule_on(path) {
            Some(rule) if rule.origin.is_user() && rule.tier < Tier::Auth => {
                let path = builder.host_env.typed(path);
                let rule = user_rule::as_written(rule.tier, rule.origin, &path);
                return Err(Error::Secret { rule, secret: path.clone(), path });
            }
            // Don't hide a path that `auth` opens, or one that is now a folder, such as a virtual environment called
            // `.env`. Don't hide one that is gone either, since the box may create it anew.
            _ if builder.files.tier(path) == Tier::Auth || (disk::is_folder(path) && !named.contains(path)) => {}
            _ if disk::stat(path).is_err_and(disk::means_absent) => {}
            _ => {
                debug!(?path, "hiding a project secret");
                builder.files.add(path.clone(), Tier::Denied, Origin::ProjectSecret);
            }
        }
    }

    builder.files.stand_ins = stand_ins(builder, indexes);
    Ok(new)
}

/// Finds the entries with a secret's name in each folder that has a tracked manifest, in the project and its
/// submodules. This reaches folders that are too deep for the usual scan.
fn beside_manifests(builder: &PolicyBuilder<'_>, names: &SecretNames, indexes: &mut Indexes) -> BTreeSet<PathBuf> {
    let (config, mut found) = (builder.config, BTreeSet::new());
    let manifests: Vec<String> = config.list(|layer| &layer.project.manifests).map(Wildcard::to_string).collect();
    let is_scanned = |folder: &Path| {
        let below = folder.strip_prefix(&builder.root);
        below.is_ok_and(|below| below.iter().count() < LEVELS && !below.iter().any(|name| is_skipped(config, name)))
    };
    let mut waiting: Vec<Repository> = builder.repository.iter().filter(|_| !manifests.is_empty()).cloned().collect();
    let mut seen = BTreeSet::new();
    while let Some(repository) = waiting.pop() {
        let folders = indexes.manifest_folders(&repository, &manifests).iter().map(|path| repository.root.join(path));
        for folder in folders.filter(|folder| !is_scanned(folder) && builder.files.readable(folder)) {
            let is_secret = |(name, kind): &(OsString, FileType)| names.matches(name, *kind == FileType::Directory);
            let entries = disk::list(&folder).unwrap_or_default();
            found.extend(entries.into_iter().filter(is_secret).map(|(name, _)| folder.join(name)));
        }
        let submodules = indexes.submodules(&repository).unwrap_or_default().iter();
        let roots = submodules.map(|path| repository.root.join(path)).filter(|root| seen.insert(root.clone()));
        waiting.extend(roots.filter_map(|root| Repository::at(&root)));
    }
    found
}

pub fn stand_ins(builder: &PolicyBuilder<'_>, indexes: &mut Indexes) -> BTreeMap<PathBuf, StandIn> {
    let mut stand_ins = BTreeMap::new();
    for (path, rule) in builder.files.restrictions().filter(|(_, rule)| rule.tier == Tier::Denied) {
        if rule.origin == Origin::ProjectSecret && !disk::is_folder(path) {
            // The stand-in is a readable comment, since `.env` loaders fail on a file that they can't read.
            let flag = builder.host_env.typed(path).replace('\n', "?");
            let text = format!("# Hidden by ralph-box; to read it: --auth {flag}\n");
            stand_ins.insert(path.to_owned(), StandIn { text, tracked: indexes.tracked(path) });
        } else if path.starts_with(&builder.root) {
            for (file, tracked) in
                indexes.tracked_from(path).into_iter().filter(|(file, _)| !builder.files.readable(file))
            {
                stand_ins.insert(file, StandIn { text: "# Denied by ralph-box.\n".into(), tracked: Some(tracked) });
            }
        }
    }
    stand_ins
}

/// Whether `path` is a CA bundle that a variable such as `SSL_CERT_FILE` names. Its name may match `*.pem`, but it is
/// no secret.
fn is_ca_bundle(builder: &PolicyBuilder<'_>, path: &Path) -> bool {
    let built_in = builder.config.layers.iter().filter(|(origin, _)| !origin.is_user());
    let named =
        built_in.flat_map(|(_, layer)| &layer.filesystem.read_only).filter_map(|named| builder.host_env.expand(named));
    named.into_iter().any(|named| named == path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn editors_copies_have_a_secrets_name() {
        let layers = crate::config::built_in("default").unwrap().into_iter().collect();
        let config = Config { layers, files: Vec::new(), fetched: BTreeMap::new() };
        let secrets = [
            ".env",
            ".env~",
            "#.env#",
            ".#.env",
            "..env.swp",
            ".env.swp",
            "#.env.local#",
            "tls.key.orig",
            ".id_rsa.swp",
        ];
        for name in secrets.into_iter().chain(["notes~", "#notes#", ".envrc.bak", "id_rsa.pub", "~", "#"]) {
            assert_eq!(names(&config).matches(name.as_ref(), false), secrets.contains(&name), "{name}");
        }
    }

    #[test]
    fn the_line_names_the_nearest_newly_hidden_file_and_none_that_is_opened() {
        let (home, variables) = (PathBuf::from("/h"), BTreeMap::new());
        let host_env =
            HostEnv { folder: "/p".into(), real_home: home.clone(), home, variables, is_throwaway: false, copy: None };
        let path_history =
            PathHistory { hidden: ["/p/a/.env", "/p/tls.key"].map(PathBuf::from).into(), ..PathHistory::default() };
        let mut files = Files::default();
        let line = |files: &Files| first_hidden(&path_history, files, &host_env);
        assert!(line(&files).unwrap().starts_with("hid tls.key and 1 more "));
        files.add("/p/tls.key".into(), Tier::Auth, Origin::FLAG);
        assert!(line(&files).unwrap().ends_with("read it: --auth a/.env"));
        files.add("/p/a/.env".into(), Tier::Auth, Origin::FLAG);
        assert_eq!(line(&files), None);
    }
}
