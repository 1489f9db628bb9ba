//! `ralph-box trust`: the user has reviewed what a crashed run left here.

use std::io::Write;

use super::Error;
use crate::resolve::Machine;

pub fn run() -> Result<(), Error> {
    let machine = Machine::read()?;
    let project = machine.project_root();
    let mut accepted = 0;
    for crash in machine.state().crashes()? {
        let overlaps = |folder: &std::path::PathBuf| folder.starts_with(&project) || project.starts_with(folder);
        if crash.baseline.as_ref().is_none_or(|baseline| baseline.writable.iter().any(overlaps)) {
            crash.dismiss()?;
            accepted += 1;
        }
    }
    let outcome = if accepted == 0 { "Nothing is waiting for trust in" } else { "Trusted the guarded files in" };
    let _ = writeln!(std::io::stdout(), "{outcome} {}", project.display());
    Ok(())
}
