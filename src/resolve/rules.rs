//! Adds the path rules from the configuration, and the rules for the project and the home.

use std::path::{Path, PathBuf};

use policy::{Origin, Private, Rule, Tier};
use sandbox::TEMP_FOLDERS;
use sys::disk::{self, Resolved};

use super::builder::PolicyBuilder;
use super::user_rule::{UserRule, warn_about};
use super::{Error, globs};
use crate::config::Config;

/// The box never sees the host's version of these, except for single devices.
const KERNEL_FOLDERS: [&str; 2] = ["/proc", "/dev"];

pub fn add(builder: &mut PolicyBuilder<'_>) -> Result<(), Error> {
    let (config, host_env) = (builder.config, builder.host_env);
    let mut denied_links = add_secrets(builder);

    let written = globs::expand(builder, user_rules(config))?;
    let written: Vec<(&UserRule<'_>, Resolved)> =
        written.iter().map(|rule| (rule, disk::resolve(&rule.path))).collect();
    // Check every rule against the secrets before adding any, since an added rule could mask a secret above it.
    written.iter().try_for_each(|(rule, resolved)| check(builder, rule, resolved))?;
    let starts_in_secret = !builder.files.unlisted(&host_env.folder);
    for (rule, resolved) in &written {
        builder.files.add(resolved.real.clone(), rule.tier, rule.origin);
        builder.managed_denials.extend(rule.layer.ceiling.is_managed.then(|| (resolved.real.clone(), rule.origin)));
    }
    for (rule, resolved) in written.iter().filter(|(rule, _)| rule.tier != Tier::Denied) {
        if let Some((denied, ceiling)) =
            builder.managed_denials.iter().find(|(denied, _)| resolved.real.starts_with(denied))
        {
            let says = format!("denies {}", host_env.typed(denied));
            return Err(Error::Ceiling { rule: rule.describe(host_env), ceiling: *ceiling, says });
        }
    }
    add_project(builder, starts_in_secret)?;

    let mut absent = Vec::new();
    for (rule, resolved) in written {
        if rule.tier == Tier::Denied {
            let could_show = resolved.real.parent().is_some_and(|folder| builder.files.readable(folder));
            let is_absent = resolved.kind.is_none() && disk::kind(&host_env.stored_path(&resolved.real)).is_none();
            absent.extend((is_absent && (could_show || rule.origin == Origin::FLAG)).then_some(rule));
            denied_links.extend(resolved.links);
        } else if let Some(link) = builder.planted_link(&resolved) {
            let instead = format!("{} {}", rule.tier.flag(), host_env.typed(&resolved.real));
            return Err(Error::Link { rule: rule.describe(host_env), link: host_env.typed(link), instead });
        } else {
            builder.files.links.extend(resolved.links);
        }
    }
    warn_about(builder, &absent, "nothing is there yet; it is hidden a moment after it appears");
    builder.protect_links(denied_links);
    add_private(builder);
    add_built_in(builder);
    builder.grant_read(&builder.root.clone(), Origin::Project);
    Ok(())
}

/// Adds only the rules that every box has, with no project and none of the user's grants.
pub fn add_system(builder: &mut PolicyBuilder<'_>) {
    add_secrets(builder);
    add_private(builder);
    add_built_in(builder);
}

/// Returns the links on the way to the secrets.
fn add_secrets(builder: &mut PolicyBuilder<'_>) -> Vec<(PathBuf, PathBuf)> {
    let (config, host_env) = (builder.config, builder.host_env);
    let mut links = Vec::new();
    let secrets = config.layers.iter().flat_map(|(origin, layer)| {
        let place = move |path: &PathBuf| match origin.is_user() {
            true => Some(host_env.written(layer.base.as_deref(), path)),
            false => host_env.expand(path),
        };
        layer.filesystem.secrets.iter().filter_map(place)
    });
    for secret in secrets {
        let resolved = disk::resolve(&secret);
        builder.files.add(resolved.real, Tier::Denied, Origin::Secret);
        links.extend(resolved.links);
    }
    links
}

fn user_rules(config: &Config) -> Vec<UserRule<'_>> {
    let layers = config.layers.iter().filter(|(origin, _)| origin.is_user());
    layers
        .flat_map(|&(origin, ref layer)| {
            layer.filesystem.rules().map(move |(tier, path)| UserRule { tier, path: path.clone(), origin, layer })
        })
        .collect()
}

fn check(builder: &PolicyBuilder<'_>, rule: &UserRule<'_>, resolved: &Resolved) -> Result<(), Error> {
    let host_env = builder.host_env;
    match (rule.tier, builder.files.rule_for(&resolved.real)) {
        (Tier::Denied, _) => Ok(()),
        (Tier::ReadWrite, None) if resolved.kind.is_none() && is_guarded_name(builder, &resolved.real) => Ok(()),
        _ if resolved.kind.is_none() => Err(Error::Missing { rule: rule.describe(host_env) }),
        (Tier::ReadWrite | Tier::ReadOnly, Some((secret, _))) => Err(Error::Secret {
            rule: rule.describe(host_env),
            path: host_env.typed(&rule.path),
            secret: host_env.typed(secret),
        }),
        _ => check_grantable(&resolved.real),
    }
}

/// Whether `path` has the name of a guarded file. `--rw` may name one that does not exist yet: that only lifts its
/// guard, so that the box or a checkout may create it.
fn is_guarded_name(builder: &PolicyBuilder<'_>, path: &Path) -> bool {
    path.starts_with(&builder.root)
        && builder.config.list(|layer| &layer.project.guarded).any(|name| path.ends_with(name))
}

fn check_grantable(path: &Path) -> Result<(), Error> {
    if path.starts_with("/proc") || path.starts_with("/dev/pts") || path == Path::new("/dev") {
        return Err(Error::KernelFolder(path.display().to_string()));
    }
    Ok(())
}

fn add_project(builder: &mut PolicyBuilder<'_>, starts_in_secret: bool) -> Result<(), Error> {
    let folder = &builder.host_env.folder;
    check_grantable(folder)?;
    if builder.config.value(|layer| layer.project.writable).is_some_and(|(writable, _)| !writable) {
        return Ok(());
    }
    // Starting inside a denied folder does not override a denial from a configuration file. Otherwise the same path
    // would get different verdicts depending on the current folder.
    let by_file = |rule: Rule| rule.tier == Tier::Denied && rule.origin.is_user() && rule.origin != Origin::FLAG;
    let is_denied = builder
        .files
        .rule_for(folder)
        .is_some_and(|(path, rule)| by_file(rule) && !builder.host_env.real_home.starts_with(path));
    if builder.host_env.real_home.starts_with(folder) {
        if builder.files.unlisted(folder) {
            return Err(Error::StartsAtHome(folder.display().to_string()));
        }
    } else if !starts_in_secret && !is_denied {
        builder.files.add(folder.clone(), Tier::ReadWrite, Origin::Project);
    }
    let rule = builder.files.rule_for(folder).map(|(_, rule)| rule);
    if let Some(rule) = rule.filter(|rule| rule.tier == Tier::Denied) {
        return Err(Error::StartsInDenied(rule.origin));
    }
    let is_others = |stat: rustix::fs::Stat| stat.st_uid != 0 && stat.st_mode & 0o002 == 0;
    if rustix::process::geteuid().is_root() && builder.files.writable(folder) && disk::stat(folder).is_ok_and(is_others)
    {
        builder.warnings.push(
            "the box has none of root's privileges, so it can't write this folder, which another user owns; run as its owner"
                .into(),
        );
    }
    // If the current folder is read-only, so is the git directory.
    let tier = if builder.files.writable(folder) { Tier::ReadWrite } else { Tier::ReadOnly };
    if let Some(repository) = &builder.repository {
        let common_dir = &repository.common_dir;
        let is_closed = !builder.files.readable(common_dir) && !builder.files.unlisted(common_dir);
        if !is_closed && builder.files.tier(common_dir) > tier {
            builder.files.add(common_dir.clone(), tier, Origin::Git);
        }
    }
    Ok(())
}

/// Hides the host's home, kernel folders and temp folders, for which the box has private ones.
fn add_private(builder: &mut PolicyBuilder<'_>) {
    let home = disk::resolve(&builder.host_env.home);
    builder.files.links.extend(home.links);
    if !builder.files.readable(&home.real) {
        builder.files.add(home.real.clone(), Tier::Denied, Origin::Private);
        let stored = builder.project.home();
        builder.private.push(Private {
            stored,
            replaces: Some(home.real),
            variable: Some("HOME".into()),
            seeds: Vec::new(),
        });
    }
    for folder in KERNEL_FOLDERS.into_iter().chain(TEMP_FOLDERS).map(Path::new) {
        if builder.files.rule_on(folder).is_none() {
            builder.files.add(folder.to_owned(), Tier::Denied, Origin::Private);
        }
    }
}

fn add_built_in(builder: &mut PolicyBuilder<'_>) {
    for (origin, layer) in builder.config.layers.iter().filter(|(origin, _)| !origin.is_user()) {
        for path in layer.filesystem.read_only.iter().filter_map(|path| builder.host_env.expand(path)) {
            builder.grant_read(&path, *origin);
        }
    }
}
