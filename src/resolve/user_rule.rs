//! A path rule that the user wrote, and how messages quote it.

use std::path::PathBuf;

use policy::{Origin, Tier};

use super::HostEnv;
use super::builder::PolicyBuilder;
use crate::config::Layer;

/// A rule that the user wrote, for one path or glob.
#[derive(Clone)]
pub struct UserRule<'a> {
    pub tier: Tier,
    pub path: PathBuf,
    pub origin: Origin,
    pub layer: &'a Layer,
}

impl UserRule<'_> {
    pub fn describe(&self, host_env: &HostEnv) -> String {
        let path = if self.path.as_os_str().is_empty() { "''".into() } else { host_env.typed(&self.path) };
        as_written(self.tier, self.origin, &path)
    }
}

/// Formats a rule for a message, as its flag or as its file and key.
pub fn as_written(tier: Tier, origin: Origin, path: &str) -> String {
    if origin == Origin::FLAG { format!("{} {path}", tier.flag()) } else { format!("{origin}: {} {path}", tier.key()) }
}

/// Adds one warning for all of `rules`, which names the first.
pub fn warn_about(builder: &mut PolicyBuilder<'_>, rules: &[&UserRule<'_>], problem: &str) {
    if let Some((first, others)) = rules.split_first() {
        let others = if others.is_empty() { String::new() } else { format!(" (and {} more)", others.len()) };
        builder.warnings.push(format!("{}{others}: {problem}", first.describe(builder.host_env)));
    }
}
