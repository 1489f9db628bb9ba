//! ralph-box runs a command in a box: it can work on the project, reach the listed hosts, and nothing else.
//! docs/architecture.md says how the modules fit together.

// Tests and fuzzing see dependencies that are not theirs.
#![cfg_attr(not(any(test, fuzzing)), warn(unused_crate_dependencies))]

mod agent_loop;
mod backend;
mod checkpoint;
mod cli;
mod config;
mod disk;
mod explain;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod git;
mod guard;
mod hex;
mod launch;
mod policy;
mod proxy;
mod report;
mod resolve;
mod state;
mod supervisor;
mod sys;

/// The command line is the only interface: this library is for the binary and the fuzz targets.
#[doc(hidden)]
pub fn main() -> std::process::ExitCode {
    cli::main()
}
