//! Carries the user's registry settings into the box, without their tokens.

use super::Error;
use super::draft::Draft;

pub fn add(_draft: &mut Draft<'_>) -> Result<(), Error> {
    Ok(())
}
