//! The variables that the layers pass and set.

use std::collections::BTreeMap;
use std::ffi::OsString;

use super::Machine;
use super::draft::Draft;
use crate::config::Config;
use crate::disk;
use crate::policy::{Origin, Tier, Wildcard};

pub struct Variable {
    pub value: OsString,
    pub origin: Origin,
    /// The value is the launcher's own, so it may be a secret.
    pub passed: bool,
}

/// Those of the layers, and those that were worked out for the box.
pub(super) fn of_box(draft: &mut Draft<'_>) -> BTreeMap<OsString, OsString> {
    let (config, machine) = (draft.config, draft.machine);
    let mut env = std::mem::take(&mut draft.env);
    for name in config.list(|layer| &layer.env.with_auth) {
        let path = machine.variable(name).map(|path| disk::resolve(&machine.folder.join(path)).real);
        env.extend(path.filter(|path| draft.files.tier(path) == Tier::Auth).map(|path| (name.into(), path.into())));
    }
    for (name, Variable { value, origin, .. }) in variables(config, machine) {
        if origin.is_user() || !env.contains_key(&name) {
            env.insert(name, value);
        }
    }
    env
}

pub fn variables(config: &Config, machine: &Machine) -> BTreeMap<OsString, Variable> {
    let denied: Vec<Wildcard> = config.list(|layer| &layer.env.deny).cloned().collect();
    let mut env: BTreeMap<OsString, Variable> = BTreeMap::new();
    for &(origin, ref layer) in &config.layers {
        env.retain(|_, variable| !(variable.passed && layer.env.reset));
        let passes = |name: &OsString| Wildcard::any(&layer.env.pass, name) && !Wildcard::any(&denied, name);
        for (name, value) in machine.variables.iter().filter(|(name, _)| passes(name)) {
            env.insert(name.clone(), Variable { value: value.clone(), origin, passed: true });
        }
        env.retain(|name, _| !(layer.ceiling.is_managed && Wildcard::any(&layer.env.deny, name)));
        for (name, value) in &layer.env.set {
            env.insert(name.into(), Variable { value: value.clone(), origin, passed: false });
        }
    }
    env
}
