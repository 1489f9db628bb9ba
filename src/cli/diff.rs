//! `ralph-box diff`.

use super::Error;

/// Shows what has changed since a checkpoint.
#[derive(clap::Parser)]
#[command(name = "ralph-box diff")]
pub struct Arguments {}

pub fn run(_: &Arguments) -> Result<u8, Error> {
    Err(crate::checkpoint::Error::NotBuilt.into())
}
