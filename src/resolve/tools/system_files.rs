//! The system's files that would not work as they are in a user namespace, and the text that replaces each.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use policy::{HostPattern, Network, Part, Wildcard};
use sys::disk;

use super::Variables;
use super::own_hosts::OwnHosts;
use crate::resolve::builder::PolicyBuilder;

const SSH_FOLDER: &str = "/etc/ssh";
const MAX_SSH_FILES: usize = 100;

pub fn find(
    builder: &PolicyBuilder<'_>,
    network: &Network,
    env: &Variables,
    own: &OwnHosts,
) -> Vec<(PathBuf, Vec<Part>)> {
    let may_use_ssh = network.allow.iter().any(HostPattern::is_beyond_web);
    let mut files = if may_use_ssh { ssh_includes(builder) } else { BTreeMap::new() };
    files.extend(passwd(env).map(|text| ("/etc/passwd".into(), text.into_bytes())));
    files.insert("/etc/hosts".into(), own.hosts_file().into_bytes());
    files.into_iter().map(|(path, text)| (path, vec![Part::Bytes(text)])).collect()
}

/// Copies the files that ssh's system-wide configuration includes, at any depth. In a user namespace root's files belong
/// to `nobody`, and ssh then refuses them.
fn ssh_includes(builder: &PolicyBuilder<'_>) -> BTreeMap<PathBuf, Vec<u8>> {
    let read = |file: &Path| disk::read(file, disk::SMALL_FILE).ok().filter(|_| builder.files.readable(file));
    let top = read(&disk::resolve(&Path::new(SSH_FOLDER).join("ssh_config")).real).unwrap_or_default();
    let (mut found, mut waiting) = (BTreeMap::new(), included_by(&top));
    while let Some(file) = waiting.pop().map(|path| disk::resolve(&path).real).filter(|_| found.len() < MAX_SSH_FILES) {
        if let Some(text) = read(&file).filter(|_| !found.contains_key(&file)) {
            waiting.extend(included_by(&text));
            found.insert(file, text);
        }
    }
    found
}

/// Returns the existing files that the `Include` lines of `config` name.
fn included_by(config: &[u8]) -> Vec<PathBuf> {
    let config = String::from_utf8_lossy(config);
    let lines = config.lines().filter_map(|line| line.trim().split_once([' ', '\t', '=']));
    let patterns =
        lines.filter(|(key, _)| key.eq_ignore_ascii_case("include")).flat_map(|(_, it)| it.split_whitespace());
    let matching = |pattern: &str| {
        let path = Path::new(SSH_FOLDER).join(pattern.trim_matches('"'));
        let (folder, name) = (path.parent()?, Wildcard::from(path.file_name()?.to_str()?.to_owned()));
        let entries = disk::list(&disk::resolve(folder).real).ok()?.into_iter();
        Some(entries.filter(|(entry, _)| name.matches(entry)).map(|(entry, _)| folder.join(entry)).collect::<Vec<_>>())
    };
    patterns.filter_map(matching).flatten().collect()
}

/// Returns the host's /etc/passwd with the user added, if it lacks the user, as it does with LDAP.
fn passwd(env: &Variables) -> Option<String> {
    let users = std::fs::read_to_string("/etc/passwd").ok()?;
    let uid = rustix::process::geteuid().as_raw().to_string();
    if users.lines().any(|line| line.split(':').nth(2) == Some(&uid)) {
        return None;
    }
    let variable = |name: &str| env.get(OsStr::new(name))?.to_str().filter(|value| !value.contains([':', '\n']));
    let (name, home) = (variable("USER").unwrap_or("user"), variable("HOME").unwrap_or("/"));
    let gid = rustix::process::getegid().as_raw();
    Some(format!("{}\n{name}:x:{uid}:{gid}::{home}:/bin/sh\n", users.trim_end()))
}
