//! The rules that are written down, and those for the project and the home.

use std::path::{Path, PathBuf};

use super::draft::Draft;
use super::{Error, Machine, globs};
use crate::config::{Config, Layer};
use crate::disk::{self, Resolved};
use crate::policy::{Origin, Private, Rule, Tier};

/// The host's are never shown, but for single devices.
const KERNEL_FOLDERS: [&str; 2] = ["/proc", "/dev"];
/// The host's are shown only when they are named.
const TEMP_FOLDERS: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

/// A rule of the user's, for one path.
#[derive(Clone)]
pub struct Written<'a> {
    pub tier: Tier,
    pub path: PathBuf,
    pub origin: Origin,
    pub layer: &'a Layer,
}

impl Written<'_> {
    pub fn describe(&self, machine: &Machine) -> String {
        let path = if self.path.as_os_str().is_empty() { "''".into() } else { machine.typed(&self.path) };
        as_written(self.tier, self.origin, &path)
    }
}

/// A rule, for a message: as its flag, or as its file and key.
pub fn as_written(tier: Tier, origin: Origin, path: &str) -> String {
    if origin == Origin::FLAG { format!("{} {path}", tier.flag()) } else { format!("{origin}: {} {path}", tier.key()) }
}

/// One warning for any number of `rules`.
pub fn warn_of(draft: &mut Draft<'_>, rules: &[&Written<'_>], problem: &str) {
    if let Some((first, others)) = rules.split_first() {
        let others = if others.is_empty() { String::new() } else { format!(" (and {} more)", others.len()) };
        draft.warnings.push(format!("{}{others}: {problem}", first.describe(draft.machine)));
    }
}

pub fn add(draft: &mut Draft<'_>) -> Result<(), Error> {
    let (config, machine) = (draft.config, draft.machine);
    let mut denied_links = Vec::new();
    let secrets = config.layers.iter().flat_map(|(origin, layer)| {
        let place = move |path: &PathBuf| match origin.is_user() {
            true => Some(machine.written(layer.base.as_deref(), path)),
            false => machine.expand(path),
        };
        layer.filesystem.secrets.iter().filter_map(place)
    });
    for secret in secrets {
        let resolved = disk::resolve(&secret);
        draft.files.add(resolved.real, Tier::Denied, Origin::Secret);
        denied_links.extend(resolved.links);
    }

    let written = globs::expand(draft, users_rules(config))?;
    let written: Vec<(&Written<'_>, Resolved)> = written.iter().map(|rule| (rule, disk::resolve(&rule.path))).collect();
    // All are checked against the secrets before any is added, since a deeper rule would win over one.
    written.iter().try_for_each(|(rule, resolved)| check(draft, rule, resolved))?;
    let starts_in_secret = !draft.files.unlisted(&machine.folder);
    for (rule, resolved) in &written {
        draft.files.add(resolved.real.clone(), rule.tier, rule.origin);
        draft.sealed.extend(rule.layer.ceiling.is_managed.then(|| (resolved.real.clone(), rule.origin)));
    }
    for (rule, resolved) in written.iter().filter(|(rule, _)| rule.tier != Tier::Denied) {
        if let Some((denied, ceiling)) = draft.sealed.iter().find(|(denied, _)| resolved.real.starts_with(denied)) {
            let says = format!("denies {}", machine.typed(denied));
            return Err(Error::Ceiling { rule: rule.describe(machine), ceiling: *ceiling, says });
        }
    }
    add_project(draft, starts_in_secret)?;

    let mut absent = Vec::new();
    for (rule, resolved) in written {
        if rule.tier == Tier::Denied {
            let could_show = resolved.real.parent().is_some_and(|folder| draft.files.readable(folder));
            absent.extend((resolved.kind.is_none() && (could_show || rule.origin == Origin::FLAG)).then_some(rule));
            denied_links.extend(resolved.links);
        } else if let Some(link) = draft.planted_link(&resolved) {
            let instead = format!("{} {}", rule.tier.flag(), machine.typed(&resolved.real));
            return Err(Error::Link { rule: rule.describe(machine), link: machine.typed(link), instead });
        } else {
            draft.files.links.extend(resolved.links);
        }
    }
    warn_of(draft, &absent, "nothing is there yet; it is hidden a moment after it appears");
    draft.fix_links(denied_links);
    add_private(draft);
    add_built_in(draft);
    Ok(())
}

fn users_rules(config: &Config) -> Vec<Written<'_>> {
    let layers = config.layers.iter().filter(|(origin, _)| origin.is_user());
    layers
        .flat_map(|&(origin, ref layer)| {
            layer.filesystem.rules().map(move |(tier, path)| Written { tier, path: path.clone(), origin, layer })
        })
        .collect()
}

fn check(draft: &Draft<'_>, rule: &Written<'_>, resolved: &Resolved) -> Result<(), Error> {
    let machine = draft.machine;
    match (rule.tier, draft.files.rule_for(&resolved.real)) {
        (Tier::Denied, _) => Ok(()),
        (Tier::ReadWrite, None) if resolved.kind.is_none() && is_guarded_name(draft, &resolved.real) => Ok(()),
        _ if resolved.kind.is_none() => Err(Error::Missing { rule: rule.describe(machine) }),
        (Tier::ReadWrite | Tier::ReadOnly, Some((secret, _))) => Err(Error::Secret {
            rule: rule.describe(machine),
            path: machine.typed(&rule.path),
            secret: machine.typed(secret),
        }),
        _ => check_grantable(&resolved.real),
    }
}

/// Such a file need not exist: the grant only lifts its guard, so that the box or a checkout may create it.
fn is_guarded_name(draft: &Draft<'_>, path: &Path) -> bool {
    path.starts_with(&draft.root) && draft.config.list(|layer| &layer.project.guarded).any(|name| path.ends_with(name))
}

fn check_grantable(path: &Path) -> Result<(), Error> {
    if path.starts_with("/proc") || path.starts_with("/dev/pts") || path == Path::new("/dev") {
        return Err(Error::KernelFolder(path.display().to_string()));
    }
    Ok(())
}

fn add_project(draft: &mut Draft<'_>, starts_in_secret: bool) -> Result<(), Error> {
    let folder = &draft.machine.folder;
    check_grantable(folder)?;
    if draft.config.value(|layer| layer.project.writable).is_some_and(|(writable, _)| !writable) {
        return Ok(());
    }
    // Nor does a file's denial give way to starting beneath it, or each subfolder would have verdicts of its own.
    let by_file = |rule: Rule| rule.tier == Tier::Denied && rule.origin.is_user() && rule.origin != Origin::FLAG;
    let is_shut = draft
        .files
        .rule_for(folder)
        .is_some_and(|(path, rule)| by_file(rule) && !draft.machine.real_home.starts_with(path));
    if draft.machine.real_home.starts_with(folder) {
        if draft.files.unlisted(folder) {
            return Err(Error::StartsAtHome(folder.display().to_string()));
        }
    } else if !starts_in_secret && !is_shut {
        draft.files.add(folder.clone(), Tier::ReadWrite, Origin::Project);
    }
    let rule = draft.files.rule_for(folder).map(|(_, rule)| rule);
    if let Some(rule) = rule.filter(|rule| rule.tier == Tier::Denied) {
        return Err(Error::StartsInDenied(rule.origin));
    }
    let is_others = |stat: rustix::fs::Stat| stat.st_uid != 0 && stat.st_mode & 0o002 == 0;
    if rustix::process::geteuid().is_root() && draft.files.writable(folder) && disk::stat(folder).is_ok_and(is_others) {
        draft.warnings.push(
            "the box has none of root's powers, so it can't write this folder of another user's; run as its owner"
                .into(),
        );
    }
    // With the folder read-only, its history is too.
    let tier = if draft.files.writable(folder) { Tier::ReadWrite } else { Tier::ReadOnly };
    if let Some(repository) = &draft.repository {
        let common_dir = &repository.common_dir;
        let is_closed = !draft.files.readable(common_dir) && !draft.files.unlisted(common_dir);
        if !is_closed && draft.files.tier(common_dir) > tier {
            draft.files.add(common_dir.clone(), tier, Origin::Git);
        }
    }
    Ok(())
}

fn add_private(draft: &mut Draft<'_>) {
    let home = disk::resolve(&draft.machine.home);
    draft.files.links.extend(home.links);
    if !draft.files.readable(&home.real) {
        draft.files.add(home.real.clone(), Tier::Denied, Origin::Private);
        let stored = draft.project.home();
        draft.private.push(Private {
            stored,
            replaces: Some(home.real),
            variable: Some("HOME".into()),
            seeds: Vec::new(),
        });
    }
    for folder in KERNEL_FOLDERS.into_iter().chain(TEMP_FOLDERS).map(Path::new) {
        if draft.files.rule_on(folder).is_none() {
            draft.files.add(folder.to_owned(), Tier::Denied, Origin::Private);
        }
    }
}

fn add_built_in(draft: &mut Draft<'_>) {
    for (origin, layer) in draft.config.layers.iter().filter(|(origin, _)| !origin.is_user()) {
        for path in layer.filesystem.read_only.iter().filter_map(|path| draft.machine.expand(path)) {
            draft.show(&path, *origin);
        }
    }
    draft.show(&draft.root.clone(), Origin::Project);
}
