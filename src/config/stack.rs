//! The `[stack]` table of a profile.

use std::path::PathBuf;

use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stack {
    /// One of these files in a project shows that it uses the stack.
    pub markers: Vec<PathBuf>,
}
