//! `ralph-box init`.

use clap::Parser;

/// Writes a .ralph-box.toml for this project.
#[derive(Parser)]
#[command(name = "ralph-box init")]
pub struct Arguments {}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("`init` is not built yet")]
    NotBuilt,
}

pub fn run(_arguments: &Arguments) -> Result<u8, super::Error> {
    Err(Error::NotBuilt.into())
}
