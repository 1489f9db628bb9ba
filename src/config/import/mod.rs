//! Reads the settings of other sandboxes.

mod convert;
mod entries;
mod json;
mod keys;
mod paths;
pub mod srt;

pub use self::convert::{Imported, convert};
