//! All that reads or changes the user's project: git's files, guarded files and checkpoints. A box controls much of
//! what is read here.
//!
//! This crate is a part of the `ralph-box` program and not an API. Anything in it may change in any release.

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

pub mod checkpoint;
#[cfg(feature = "fuzz")]
pub mod fuzz;
pub mod git;
pub mod guard;
pub mod records;
