//! Black-box tests of ralph-box on the real kernel.
//!
//! Each test runs as `BACKEND::ROLE::TOPIC::NAME`, on the backends `full` and `landlock` and in the
//! roles `root` and `user`, in namespaces of its own (see `support::world`). The tests that choose a
//! backend themselves have `auto` in its place. To run one: `cargo test --test box -- full::user::git::NAME`.
//!
//! `RALPH_BOX_BIN` names another binary to test. `RALPH_BOX_TEST_SLOWDOWN=N` multiplies every time
//! limit. With `CI` set, a skipped test is a failure. Other systems than Linux run only `portable`.
//!
//! For a longer search, `RALPH_BOX_TEST_SEEDS=FIRST..END` chooses the cases of `properties`,
//! `holding::comparison` and `holding::hostile`, and
//! `RALPH_BOX_TEST_SWEEP=all` makes `faults` try every system call (`=open,mkdir`: all whose names start so).
//! `--nocapture` shows what passing tests printed.

#[cfg(not(target_os = "linux"))]
mod portable;
#[cfg(target_os = "linux")]
#[macro_use]
mod support;

#[cfg(target_os = "linux")]
mod agents;
#[cfg(target_os = "linux")]
mod budgets;
#[cfg(target_os = "linux")]
mod ceiling;
#[cfg(target_os = "linux")]
mod checkpoints;
#[cfg(target_os = "linux")]
mod choosing;
#[cfg(target_os = "linux")]
mod claude;
#[cfg(target_os = "linux")]
mod configuration;
#[cfg(target_os = "linux")]
mod crashes;
#[cfg(target_os = "linux")]
mod credentials;
#[cfg(target_os = "linux")]
mod doctor;
#[cfg(target_os = "linux")]
mod explanations;
#[cfg(target_os = "linux")]
mod faults;
#[cfg(target_os = "linux")]
mod files;
#[cfg(target_os = "linux")]
mod git;
#[cfg(target_os = "linux")]
mod guards;
#[cfg(target_os = "linux")]
mod help;
#[cfg(target_os = "linux")]
mod holding;
#[cfg(target_os = "linux")]
mod init;
#[cfg(target_os = "linux")]
mod isolation;
#[cfg(target_os = "linux")]
mod landlock;
#[cfg(target_os = "linux")]
mod limits;
#[cfg(target_os = "linux")]
mod load;
#[cfg(target_os = "linux")]
mod looping;
#[cfg(target_os = "linux")]
mod loops_of_agents;
#[cfg(target_os = "linux")]
mod manual;
#[cfg(target_os = "linux")]
mod metadata;
#[cfg(target_os = "linux")]
mod network;
#[cfg(target_os = "linux")]
mod policy;
#[cfg(target_os = "linux")]
mod ports;
#[cfg(target_os = "linux")]
mod process;
#[cfg(target_os = "linux")]
mod project_secrets;
#[cfg(target_os = "linux")]
mod properties;
#[cfg(target_os = "linux")]
mod proxy_process;
#[cfg(target_os = "linux")]
mod push;
#[cfg(target_os = "linux")]
mod quarantine;
#[cfg(target_os = "linux")]
mod record;
#[cfg(target_os = "linux")]
mod requests;
#[cfg(target_os = "linux")]
mod secrets;
#[cfg(target_os = "linux")]
mod services;
#[cfg(target_os = "linux")]
mod srt;
#[cfg(target_os = "linux")]
mod stacks;
#[cfg(target_os = "linux")]
mod terminal;
#[cfg(target_os = "linux")]
mod toolchains;
#[cfg(target_os = "linux")]
mod usage;

#[cfg(not(target_os = "linux"))]
use portable::main;

#[cfg(target_os = "linux")]
fn main() -> std::process::ExitCode {
    let on_each_backend = [
        faults::TESTS,
        properties::TESTS,
        agents::TESTS,
        crashes::TESTS,
        credentials::TESTS,
        proxy_process::TESTS,
        requests::TESTS,
        push::TESTS,
        ports::TESTS,
        load::TESTS,
        record::TESTS,
        checkpoints::TESTS,
        services::TESTS,
        looping::TESTS,
        budgets::TESTS,
        loops_of_agents::TESTS,
        claude::TESTS,
        explanations::TESTS,
        limits::TESTS,
        stacks::TESTS,
        files::TESTS,
        git::TESTS,
        guards::TESTS,
        isolation::TESTS,
        metadata::TESTS,
        network::TESTS,
        process::TESTS,
        quarantine::TESTS,
        secrets::TESTS,
        project_secrets::TESTS,
        terminal::TESTS,
        toolchains::TESTS,
        usage::TESTS,
    ];
    support::runner::main(&[
        (&["full", "landlock"], &on_each_backend),
        (&["full", "landlock"], holding::ON_EACH_BACKEND),
        (&["full"], holding::ON_FULL),
        (&["landlock"], holding::ON_LANDLOCK),
        (&["landlock"], &[landlock::TESTS]),
        (
            &[support::AUTO],
            &[
                choosing::TESTS,
                doctor::TESTS,
                policy::TESTS,
                configuration::TESTS,
                ceiling::TESTS,
                help::TESTS,
                init::TESTS,
                manual::TESTS,
                srt::TESTS,
            ],
        ),
    ])
}
