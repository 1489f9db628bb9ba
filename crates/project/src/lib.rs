//! Everything that reads or changes the user's project. A box can write much of what is read here, so none of it is
//! trusted.
//!
//! - [`git`] reads a repository's layout, config, index and history, without running git.
//! - [`guard`] keeps a box from changing the files that the host runs automatically, such as git hooks.
//! - [`checkpoint`] saves and restores the project.
//! - [`records`] stores what these need to remember between runs.
//!
//! This crate is a part of the `ralph-box` program and not an API. Anything in it may change in any release.

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

pub mod checkpoint;
#[cfg(feature = "fuzz")]
pub mod fuzz;
pub mod git;
pub mod guard;
pub mod records;
