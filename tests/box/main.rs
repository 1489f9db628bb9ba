//! Black-box tests of ralph-box on the real kernel.
//!
//! Each test runs twice, as `root::TOPIC::NAME` and `user::TOPIC::NAME`, in namespaces of its own
//! (see `support::world`). To run one: `cargo test --test box -- user::git::NAME`.
//!
//! `RALPH_BOX_BIN` names another binary to test. With `CI` set, a skipped test is a failure.

#[macro_use]
mod support;

mod claude;
mod files;
mod git;
mod guards;
mod isolation;
mod network;
mod process;
mod quarantine;
mod secrets;
mod terminal;
mod toolchains;
mod usage;

fn main() -> std::process::ExitCode {
    support::runner::main(&[
        claude::TESTS,
        files::TESTS,
        git::TESTS,
        guards::TESTS,
        isolation::TESTS,
        network::TESTS,
        process::TESTS,
        quarantine::TESTS,
        secrets::TESTS,
        terminal::TESTS,
        toolchains::TESTS,
        usage::TESTS,
    ])
}
