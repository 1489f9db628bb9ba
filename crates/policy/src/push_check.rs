//! Decides which git pushes may leave the box.

use std::fmt;

use serde::{Deserialize, Serialize, Serializer};

use super::{Target, Wildcard};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PushGuard {
    pub push: Vec<Remote>,
    /// The branches that may be pushed. If this is empty, any branch may be.
    #[serde(deserialize_with = "branch_names", skip_serializing_if = "Vec::is_empty")]
    pub branches: Vec<Wildcard>,
}

/// Refuses an explicitly empty list, which the user could mean as either no branch or any branch.
fn branch_names<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Vec<Wildcard>, D::Error> {
    let names = Vec::<String>::deserialize(input)?;
    if names.is_empty() {
        return Err(serde::de::Error::custom("list a branch; for any, leave it out, and for none, leave out `push`"));
    }
    Ok(names.iter().map(|name| name.trim_start_matches("refs/heads/").to_owned().into()).collect())
}

impl PushGuard {
    pub fn names(&self, target: &Target) -> bool {
        self.push.iter().any(|remote| remote.target.host == target.host)
    }

    /// Checks the repository at the URL path `repository`. The error is a message for git to print.
    pub fn check_repository(&self, target: &Target, repository: &str) -> Result<(), String> {
        let remote = Remote { target: target.clone(), path: normalize(repository) };
        let is_listed = self.push.contains(&remote);
        is_listed.then_some(()).ok_or_else(|| format!("{remote} is not listed under `push` in [git]"))
    }

    pub fn check_change(&self, name: &str, deletes: bool) -> Result<(), String> {
        match name.strip_prefix("refs/heads/").filter(|branch| !branch.contains("..")) {
            _ if deletes => Err("[git] allows no deletion".into()),
            None => Err("[git] allows pushes to branches only".into()),
            Some(branch) if self.branches.is_empty() || Wildcard::any(&self.branches, branch) => Ok(()),
            Some(_) => {
                let listed: Vec<String> = self.branches.iter().map(Wildcard::to_string).collect();
                Err(format!("[git] allows only these branches: {}", listed.join(", ")))
            }
        }
    }
}

#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Remote {
    target: Target,
    path: String,
}

/// Normalizes a repository's path. Hosts such as GitHub ignore its case and a trailing `.git`.
fn normalize(path: &str) -> String {
    let path = path.trim_matches('/').to_lowercase();
    path.strip_suffix(".git").unwrap_or(&path).to_owned()
}

impl Serialize for Remote {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        // Parsing removes one `.git`, so one is added here to keep a path that itself ends in `.git` intact.
        out.collect_str(&format_args!("{}/{}.git", self.target, self.path))
    }
}

impl TryFrom<String> for Remote {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parts = text.strip_prefix("https://").unwrap_or(&text).split_once('/');
        // In `me/app`, the host was left out.
        let parts =
            parts.filter(|(host, path)| host.contains(['.', ':']) || path.contains('/') || *host == "localhost");
        let remote = parts.and_then(|(host, path)| {
            Some(Self { target: Target::parse(host, Some(443)).ok()?, path: normalize(path) })
        });
        remote
            .filter(|remote| !remote.path.is_empty() && !remote.path.contains('*'))
            .ok_or("write a repository like github.com/me/app")
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Target { host, port } = &self.target;
        if *port == 443 { write!(out, "{host}/{}", self.path) } else { write!(out, "{host}:{port}/{}", self.path) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guard_that_would_not_mean_what_it_says_is_refused() {
        let guard = |text| toml::from_str::<PushGuard>(text);
        assert!(guard("branches = []").is_err() && guard("push = ['me/app']").is_err());
        let full_names = guard("push = ['a.test/app']\nbranches = ['refs/heads/ralph/*']").unwrap();
        assert!(full_names.check_change("refs/heads/ralph/x", false).is_ok());
        assert!(full_names.check_change("refs/heads/main", false).is_err());
    }
}
