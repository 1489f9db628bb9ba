//! `ralph-box undo`.

use super::Error;

/// Brings a checkpoint back.
#[derive(clap::Parser)]
#[command(name = "ralph-box undo")]
pub struct Arguments {}

pub fn run(_: &Arguments) -> Result<u8, Error> {
    Err(crate::checkpoint::Error::NotBuilt.into())
}
