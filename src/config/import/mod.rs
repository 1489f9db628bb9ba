//! Reads the settings of other sandboxes.

mod convert;
mod entries;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod json;
mod keys;
mod paths;
pub mod srt;

pub use self::convert::{Imported, convert};
