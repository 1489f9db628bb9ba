//! Computes the box's environment from the variables that the layers pass and set.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use policy::{Origin, Tier, Wildcard};
use sys::disk;

use super::HostEnv;
use super::builder::PolicyBuilder;
use crate::config::Config;

pub struct Variable {
    pub value: OsString,
    pub origin: Origin,
    /// The value comes from the host's environment, so it may be a secret and must not be printed.
    pub passed: bool,
}

/// Returns the box's environment: the variables of the layers, and those that `resolve` has computed.
pub(super) fn for_box(builder: &mut PolicyBuilder<'_>) -> BTreeMap<OsString, OsString> {
    let (config, host_env) = (builder.config, builder.host_env);
    let mut env = std::mem::take(&mut builder.env);
    for name in config.list(|layer| &layer.env.with_auth) {
        let path = host_env.variable(name).map(|path| disk::resolve(&host_env.folder.join(path)).real);
        env.extend(path.filter(|path| builder.files.tier(path) == Tier::Auth).map(|path| (name.into(), path.into())));
    }
    for (name, Variable { value, origin, .. }) in variables(config, host_env) {
        if origin.is_user() || !env.contains_key(&name) {
            env.insert(name, value);
        }
    }
    env.get_mut(OsStr::new("PATH")).into_iter().for_each(|path| drop_closed_folders(builder, path));
    env
}

/// Seatbelt answers a look into a closed folder with an error that ends Node's search for a program.
fn drop_closed_folders(builder: &PolicyBuilder<'_>, path: &mut OsString) {
    let is_closed = |folder: &PathBuf| {
        let is_denied = || folder.is_absolute() && !builder.files.readable(&disk::resolve(folder).real);
        // A private copy's box has its own version of the project's folders.
        let is_copied = || builder.files.rule_for(folder).is_some_and(|(_, rule)| rule.origin == Origin::Copied);
        builder.is_on_windows(folder) || (builder.config.is_for_macos() && is_denied() && !is_copied())
    };
    if let Ok(open) = std::env::join_paths(std::env::split_paths(path).filter(|folder| !is_closed(folder))) {
        *path = open;
    }
}

/// Returns the variables that the layers pass or set. A higher layer overrides a lower one.
pub fn variables(config: &Config, host_env: &HostEnv) -> BTreeMap<OsString, Variable> {
    let denied: Vec<Wildcard> = config.list(|layer| &layer.env.deny).cloned().collect();
    let mut env: BTreeMap<OsString, Variable> = BTreeMap::new();
    for &(origin, ref layer) in &config.layers {
        env.retain(|_, variable| !(variable.passed && layer.env.reset));
        let passes = |name: &OsString| Wildcard::any(&layer.env.pass, name) && !Wildcard::any(&denied, name);
        for (name, value) in host_env.variables.iter().filter(|(name, _)| passes(name)) {
            env.insert(name.clone(), Variable { value: value.clone(), origin, passed: true });
        }
        env.retain(|name, _| !(layer.ceiling.is_managed && Wildcard::any(&layer.env.deny, name)));
        for (name, value) in &layer.env.set {
            env.insert(name.into(), Variable { value: value.clone(), origin, passed: false });
        }
    }
    env
}
