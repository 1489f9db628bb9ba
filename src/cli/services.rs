//! `ralph-box --services`: inside a box, starts the services and becomes the command.

use std::ffi::OsString;

use super::Error;

pub fn run(_words: &[OsString]) -> Result<u8, Error> {
    Err(Error::Flags("--services is not built yet".into()))
}
