//! `ralph-box policy --seatbelt`.

use std::io::Write;

use super::arguments::PolicyArguments;
use super::{Error, run};
use crate::backend::seatbelt;
use crate::guard::Watcher;
use crate::report;
use crate::resolve::{Machine, Request};

pub fn run(arguments: PolicyArguments) -> Result<(), Error> {
    let machine = Machine::read()?;
    let request = Request { command: arguments.command, yolo: false, services: arguments.policy.macos_allow.clone() };
    let resolved = run::resolve(&arguments.policy, &request, &machine, &Watcher::new())?;
    let profile = seatbelt::example(&resolved.policy, &machine.state().scratch())?;
    resolved.warnings.iter().for_each(report::print);
    let _ = std::io::stdout().write_all(profile.as_bytes());
    Ok(())
}
