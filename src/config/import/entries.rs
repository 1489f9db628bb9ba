//! Reads one entry of another tool's list of paths or domains.

use std::path::{Path, PathBuf};

use policy::HostPattern;

use super::json::Node;
use crate::config::Error;

pub struct PathEntry {
    pub path: PathBuf,
    pub is_glob: bool,
}

impl PathEntry {
    /// Accepts `"PATH"`, or `{"path": "PATH", "literal": true}`.
    pub fn read(node: &Node<'_>) -> Result<Self, Error> {
        let text = if node.value.is_object() { node.require("path")?.text()? } else { node.text()? };
        let is_literal = node.get("literal").map_or(Ok(false), |literal| literal.flag())?;
        let whole = text.strip_suffix("/**").filter(|_| !is_literal);
        let text = whole.map_or(text, |folder| if folder.is_empty() { "/" } else { folder });
        let path: PathBuf = Path::new(text).components().collect();
        let beneath = path.strip_prefix(".").ok().filter(|rest| *rest != Path::new("")).map(Path::to_owned);
        // Keep the `./` before a folder called `~`, which would otherwise mean the home.
        let path = beneath.filter(|rest| !rest.starts_with("~")).unwrap_or(path);
        Ok(Self { path, is_glob: !is_literal && text.contains(['*', '?', '[']) })
    }

    /// Returns the path in our glob syntax. Braces are escaped, because the other tools give them no meaning.
    pub fn pattern(&self) -> String {
        let text = self.path.to_string_lossy();
        if self.is_glob {
            return text.replace('{', "[{]").replace('}', "[}]");
        }
        let escaped = globset::escape(&text);
        // A backslash needs escaping only if the escapes above have turned the path into a glob.
        if escaped.contains('[') { escaped.replace('\\', r"[\]") } else { escaped }
    }
}

/// Reads a denied domain. Without a port it covers every port, both for the other tools and in our `block`.
pub fn blocked(node: &Node<'_>) -> Result<HostPattern, Error> {
    node.text()?.parse().map_err(|cause| node.error(format!("is {}: {cause}", node.value)))
}

/// Reads an allowed domain. Without a port it covers every port, which our `allow` writes as `HOST:*`.
pub fn allowed(node: &Node<'_>) -> Result<HostPattern, Error> {
    let host = blocked(node)?;
    // If the host has a port already, this does not parse, and the host is kept as it is.
    Ok(format!("{host}:*").parse().unwrap_or(host))
}
