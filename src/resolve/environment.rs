//! Computes the box's environment from the variables that the layers pass and set.

use std::collections::BTreeMap;
use std::ffi::OsString;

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
    env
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
