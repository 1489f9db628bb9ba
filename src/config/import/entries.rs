//! One entry of a path or domain list, in our spelling.

use std::path::{Path, PathBuf};

use policy::HostPattern;

use super::json::Node;
use crate::config::Error;

pub struct PathEntry {
    pub path: PathBuf,
    pub is_glob: bool,
}

impl PathEntry {
    /// Takes `"PATH"`, or `{"path": "PATH", "literal": true}`.
    pub fn read(node: &Node<'_>) -> Result<Self, Error> {
        let text = if node.value.is_object() { node.require("path")?.text()? } else { node.text()? };
        let is_literal = node.get("literal").map_or(Ok(false), |literal| literal.flag())?;
        let whole = text.strip_suffix("/**").filter(|_| !is_literal);
        let text = whole.map_or(text, |folder| if folder.is_empty() { "/" } else { folder });
        let path: PathBuf = Path::new(text).components().collect();
        let beneath = path.strip_prefix(".").ok().filter(|rest| *rest != Path::new("")).map(Path::to_owned);
        // Without its `./`, a folder called `~` would be the home.
        let path = beneath.filter(|rest| !rest.starts_with("~")).unwrap_or(path);
        Ok(Self { path, is_glob: !is_literal && text.contains(['*', '?', '[']) })
    }

    /// Braces are plain characters to the other tools.
    pub fn pattern(&self) -> String {
        let text = self.path.to_string_lossy();
        if self.is_glob {
            return text.replace('{', "[{]").replace('}', "[}]");
        }
        let escaped = globset::escape(&text);
        // A backslash is special only once the path has become a pattern.
        if escaped.contains('[') { escaped.replace('\\', r"[\]") } else { escaped }
    }
}

/// A host with no port has every port, as it does in our `block`.
pub fn blocked(node: &Node<'_>) -> Result<HostPattern, Error> {
    node.text()?.parse().map_err(|cause| node.fault(format!("is {}: {cause}", node.value)))
}

pub fn allowed(node: &Node<'_>) -> Result<HostPattern, Error> {
    let host = blocked(node)?;
    // With a port already, this does not parse.
    Ok(format!("{host}:*").parse().unwrap_or(host))
}
