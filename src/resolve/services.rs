//! Puts the start of the services before the command.

use std::ffi::OsString;

use super::Error;
use super::draft::Draft;

pub fn wrap(_draft: &mut Draft<'_>, command: Vec<OsString>) -> Result<Vec<OsString>, Error> {
    Ok(command)
}
