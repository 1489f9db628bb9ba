//! Black-box tests of ralph-box on the real kernel.
//!
//! Each run of a test is named `BACKEND::ROLE::TOPIC::NAME`, and has namespaces of its own (see `support::world`). The
//! backend is `full`, `landlock`, or `auto` for the tests that choose one themselves. The role is `root` or `user`.
//! `matrix` says which tests run in which combinations. To run one: `cargo test --test box -- full::user::git::NAME`.
//!
//! `RALPH_BOX_BIN` names another binary to test. `RALPH_BOX_TEST_SLOWDOWN=N` multiplies every time limit. With `CI`
//! set, a skipped test is a failure. `--nocapture` shows what passing tests printed. On systems other than Linux, only
//! the tests in `portable` run.
//!
//! Two variables make a longer search. `RALPH_BOX_TEST_SEEDS=FIRST..END` chooses the random cases of `properties`,
//! `holding::comparison` and `holding::hostile`. `RALPH_BOX_TEST_SWEEP=all` makes `faults` try every system call, and
//! a list such as `open,mkdir` makes it try every call whose name starts with one of those words.

// With `path`, the modules that linux.rs declares are found beside it, not in a folder linux/.
#[cfg(target_os = "linux")]
#[path = "linux.rs"]
mod platform;
#[cfg(not(target_os = "linux"))]
#[path = "portable.rs"]
mod platform;

// This brings in `main`, and lets the modules name each other as `crate::support` and so on.
use platform::*;
