//! Makes text safe to show or to store: `report` escapes what a box has chosen, and `tokens` masks credentials.
//!
//! This crate is a part of the `ralph-box` program and not an API. Anything in it may change in any release.

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

pub mod report;
pub mod tokens;
