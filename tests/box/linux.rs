//! The modules of the suite on Linux. A new topic also needs a line in `matrix`.

#[macro_use]
pub mod support;
mod matrix;

pub mod agent_setup;
pub mod agents;
pub mod answering;
pub mod budgets;
pub mod ceiling;
pub mod checkpoints;
pub mod choosing;
pub mod claude;
pub mod configuration;
pub mod copies;
pub mod crashes;
pub mod credentials;
pub mod doctor;
pub mod explanations;
pub mod faults;
pub mod files;
pub mod git;
pub mod guards;
pub mod help;
pub mod holding;
pub mod home;
pub mod init;
pub mod installs;
pub mod interception;
pub mod isolation;
pub mod landlock;
pub mod limits;
pub mod load;
pub mod login_copies;
pub mod logins;
pub mod looping;
pub mod loops;
pub mod loops_of_agents;
pub mod macos;
pub mod manual;
pub mod menu;
pub mod metadata;
pub mod network;
pub mod policy;
pub mod ports;
pub mod process;
pub mod project_secrets;
pub mod properties;
pub mod proxy_process;
pub mod push;
pub mod quarantine;
pub mod record;
pub mod requests;
pub mod secrets;
pub mod services;
pub mod srt;
pub mod stacks;
pub mod systems;
pub mod terminal;
pub mod toolchains;
pub mod usage;

pub fn main() -> std::process::ExitCode {
    support::runner::main(&matrix::MATRIX)
}
