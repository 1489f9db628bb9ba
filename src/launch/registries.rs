//! Asks each stack's tool which registry it uses.

use super::Error;
use crate::config::Config;
use crate::resolve::Machine;

pub fn add(_config: &mut Config, _machine: &Machine) -> Result<(), Error> {
    Ok(())
}
