//! Reads the settings of other sandboxes.

mod convert;
mod entries;
mod json;

pub use self::convert::{Imported, convert};
