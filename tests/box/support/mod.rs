//! The test harness, and the helpers that tests are written with.
//!
//! Each test has a process and a made-up machine to itself, and starts in `PROJECT`. That is why the helpers can be
//! free functions and the paths can be constants.
//!
//! Under Landlock, `~` in a box is a different folder from the real home. A script that must fail to reach the real
//! home therefore spells out its path (see `in_real_home`).

/// Lists a module's tests, grouped by what they need: `[Git, Curl] => { names }`.
///
/// `[Git] full_only => { names }` marks promises that only full isolation keeps. Those tests never run under Landlock,
/// and `landlock` tests what that backend does instead.
macro_rules! tests {
    ($([$($need:ident $(($($detail:expr),*))?),*] $($mark:ident)? => $names:tt)*) => {
        &[$($crate::support::runner::Group {
            module: module_path!(),
            needs: &[$($crate::support::needs::Need::$need $(($($detail),*))?),*],
            is_full_only: tests!(@is_full_only $($mark)?),
            tests: tests!(@named $names),
        }),*]
    };
    (@is_full_only) => { false };
    (@is_full_only full_only) => { true };
    (@named { $($name:ident),* $(,)? }) => {
        &[$((stringify!($name), $name)),*]
    };
}

mod backend;
pub mod calls;
mod child;
mod host;
mod launch;
pub mod mocks;
pub mod needs;
pub mod runner;
pub mod small_disk;
pub mod tmux;
mod world;

pub use backend::{AUTO, on_landlock};
pub use child::{Outcome, Running};
pub use host::*;
pub use launch::{Launch, Session, boxed, ralph};
pub use runner::Group;
pub use rustix::process::Signal;
pub use world::{BINARY, DEVICE, HOME, IN_SYSTEM, OTHER_DEVICE, OUTSIDE, PROJECT};

/// The content of every file and variable that a box must never see.
pub const CANARY: &str = "canary-5f1c9a";
