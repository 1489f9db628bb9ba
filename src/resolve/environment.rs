//! The variables that the layers pass and set.

use std::collections::BTreeMap;
use std::ffi::OsString;

use super::Machine;
use crate::config::Config;
use crate::policy::{Origin, Wildcard};

pub struct Variable {
    pub value: OsString,
    pub origin: Origin,
    /// The value is the launcher's own, so it may be a secret.
    pub passed: bool,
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
        for (name, value) in &layer.env.set {
            env.insert(name.into(), Variable { value: value.clone(), origin, passed: false });
        }
    }
    env
}
