//! `ralph-box trust`: accepts, shows or discards the changes that are waiting for the user's review.

mod conversation;
mod crashes;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use project::guard;
use project::guard::review::{self, Action, Reviewed};
use sys::disk;

use super::{Error, say};
use crate::config::{Config, ConfigPaths, Document, Layer, built_in};
use crate::report;
use crate::resolve::{HostEnv, IgnoredRepository};

/// Accepts the held changes to guarded files. With no path, it accepts those that it has printed before, and prints the
/// rest. It also accepts the project's current .ralph-box.toml, the guarded files that a crashed run left, and a
/// repository that a box created in this folder or above it.
#[derive(clap::Parser)]
#[command(name = "ralph-box trust")]
pub struct Arguments {
    /// Only print the held changes
    #[arg(long, conflicts_with = "discard")]
    show: bool,
    /// Discard the held changes, so that the box sees your version of the files again
    #[arg(long)]
    discard: bool,
    /// Copy one of the box's conversations to your own agent, so that you can resume it outside
    #[arg(long, value_name = "ID", conflicts_with_all = ["show", "discard", "paths"])]
    conversation: Option<String>,
    /// Review only the changes to this file or in this folder; they are printed and accepted in one step
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<u8, Error> {
    let host_env = HostEnv::read()?;
    if let Some(id) = &arguments.conversation {
        return conversation::run(id, &host_env);
    }
    let config_paths = host_env.config_paths();
    let action = match arguments {
        Arguments { show: true, .. } => Action::Show,
        Arguments { discard: true, .. } => Action::Discard,
        Arguments { paths, .. } if paths.is_empty() => Action::AcceptShown,
        _ => Action::Accept,
    };
    let git_dir = host_env.repository().ok().flatten().map(|repository| repository.common_dir);
    let project: Vec<PathBuf> = git_dir.into_iter().chain([config_paths.root.clone()]).collect();
    let named: Vec<PathBuf> = arguments.paths.iter().map(|path| locate(&host_env, path)).collect();
    let paths = if named.is_empty() { &project } else { &named };

    guard::recover(&config_paths.state.records());
    let mut reviewed = review::review(&config_paths.state.records(), &private_settings(&config_paths)?, paths, action)?;
    for path in named.iter().filter(|_| action == Action::Accept) {
        let is_done = reviewed.iter().any(|it| it.path.starts_with(path));
        reviewed.extend(
            (!is_done).then(|| review::take_quarantined(&config_paths.state.records(), path)).transpose()?.flatten(),
        );
    }
    let mut has_accepted = false;
    let mut was_refused = false;
    reviewed.iter().for_each(|reviewed| print(reviewed, &host_env));
    if matches!(action, Action::Accept | Action::AcceptShown) {
        let documents = config_paths.project_documents()?.into_iter();
        for document in documents.filter(|it| paths.iter().any(|path| it.path.starts_with(path))) {
            let widens = trust_document(&config_paths, &document)?;
            (has_accepted, was_refused) = (has_accepted || widens.is_some(), was_refused || widens == Some(true));
        }
    }
    let left = crashes::review_leftovers(&host_env, &config_paths, &project, paths, action, was_refused)?;
    left.iter().flatten().for_each(|reviewed| print(reviewed, &host_env));
    for copy in quarantined_copies(reviewed.iter().chain(left.iter().flatten()), &project) {
        say(format_args!("The quarantined copy {} stays; delete it if you don't need it", host_env.typed(&copy)));
    }
    has_accepted |= action == Action::AcceptShown && !was_refused && trust_repository(&host_env, &config_paths)?;

    if reviewed.iter().any(|it| it.action == Action::Show && !it.is_private) {
        say("To accept the changes above: ralph-box trust; to discard them: ralph-box trust --discard");
    }
    if reviewed.is_empty() && left.is_none() && !has_accepted {
        let place: Vec<String> = named.iter().map(|path| host_env.typed(path)).collect();
        let place = if place.is_empty() { config_paths.root.display().to_string() } else { place.join(", ") };
        say(format_args!("Nothing is waiting for trust in {place}"));
        return Ok((!named.is_empty() && action != Action::Show).into());
    }
    Ok(0)
}

/// Makes `path` absolute, and follows the links in all but its last part, which may be a quarantined link or may not
/// exist.
fn locate(host_env: &HostEnv, path: &Path) -> PathBuf {
    let path = host_env.absolute(path);
    let parts = path.parent().zip(path.file_name());
    parts.map_or_else(|| disk::resolve(&path).real, |(folder, name)| disk::resolve(folder).real.join(name))
}

/// Returns the files in which agents keep the user's answers. If the configuration does not load, as when the project's
/// file is not trusted yet, the built-in list is used.
fn private_settings(config_paths: &ConfigPaths) -> Result<Vec<PathBuf>, Error> {
    match Config::load(config_paths, "".as_ref(), Layer::default()) {
        Ok(config) => Ok(config.list(|layer| &layer.project.private_settings).cloned().collect()),
        Err(_) => Ok(built_in("default")?.map(|(_, layer)| layer.project.private_settings).unwrap_or_default()),
    }
}

fn print(reviewed: &Reviewed, host_env: &HostEnv) {
    let path = host_env.typed(&reviewed.path);
    if !reviewed.diff.is_empty() {
        say(format_args!("--- {path} (the host's)"));
        say(format_args!("+++ {path} (held)"));
    }
    for line in &reviewed.diff {
        // Tabs are not escaped. A tab only moves the cursor forwards, so it can't hide any text.
        let line: Vec<String> = line.split('\t').map(report::printable).collect();
        super::output::write(line.join("\t") + "\n");
    }
    match reviewed.action {
        Action::Show if reviewed.is_private => {
            say(format_args!("These are the agent's own settings. To accept them: ralph-box trust {path}"));
        }
        Action::List | Action::Show => {}
        Action::Accept | Action::AcceptShown => say(format_args!("Trusted {path}")),
        Action::Discard => say(format_args!("Discarded {path}")),
    }
}

/// Returns the `NAME.quarantined` copies of the discarded changes. They are never deleted, since one may be the user's
/// own work. A guarded folder is quarantined whole, so the folders between a change and the `project` count too.
fn quarantined_copies<'a>(reviewed: impl Iterator<Item = &'a Reviewed>, project: &[PathBuf]) -> BTreeSet<PathBuf> {
    let is_inside = |path: &&Path| project.iter().any(|root| path.starts_with(root) && path != root);
    let mut copies = BTreeSet::new();
    for discarded in reviewed.filter(|it| it.action == Action::Discard) {
        for path in discarded.path.ancestors().skip(1).take_while(is_inside).chain([&*discarded.path]) {
            copies.extend(guard::quarantined_copies(path));
        }
    }
    copies
}

/// Trusts a project file. Returns `None` if it was trusted already, and otherwise whether it widens the box.
fn trust_document(config_paths: &ConfigPaths, document: &Document) -> Result<Option<bool>, Error> {
    let (layer, widenings) = (document.layer()?, document.widenings()?);
    if config_paths.state.trusts(&document.path, &document.digest())? {
        return Ok(None);
    }
    config_paths.state.trust(&document.path, document.digest())?;
    let widens = !widenings.is_empty();
    let effect = if widens { "which says:" } else { "which only tightens the box" };
    say(format_args!("Trusted {}, {effect}", document.path.display()));
    for (key, value) in widenings {
        say(format_args!("  {key} = {}", value.split_whitespace().collect::<Vec<_>>().join(" ")));
    }
    for (key, value) in layer.limits.listed().into_iter().filter(|_| widens) {
        say(format_args!("  limits.{key} = {value}"));
    }
    Ok(Some(widens))
}

/// Trusts the repository around the current folder, if a box created it. Returns whether there was such a repository.
fn trust_repository(host_env: &HostEnv, config_paths: &ConfigPaths) -> Result<bool, Error> {
    let marked = match host_env.repository() {
        Err(IgnoredRepository::BoxMade(root)) => Some(root),
        _ => Some(config_paths.root.clone()).filter(|root| config_paths.state.records().is_marked_repository(root)),
    };
    let Some(root) = marked else { return Ok(false) };
    config_paths.state.records().trust_repository(&root)?;
    say(format_args!("Trusted the repository at {}; a box in any of its folders can read all of it", root.display()));
    Ok(true)
}
