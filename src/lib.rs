//! ralph-box runs a command in a box: it can work on the project, reach the listed hosts, and nothing else.
//! docs/architecture.md says how the modules fit together.

// Tests see dependencies that are not theirs.
#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod agent_loop;
mod checkpoint;
mod cli;
mod config;
mod conversations;
mod copy;
mod explain;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod launch;
mod login;
mod report;
mod resolve;
mod stand_in;
mod state;
mod supervisor;

/// The command line is the only interface: this library is for the binary and the fuzz targets.
#[doc(hidden)]
pub fn main() -> std::process::ExitCode {
    cli::main()
}
