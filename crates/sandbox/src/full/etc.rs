//! Generates the box's files in /etc, since it can't reach the host's name servers and directory services.

use std::path::{Path, PathBuf};

use policy::{HostPattern, Policy};
use sys::disk;

use super::plan::RESOLVER;

pub fn files(policy: &Policy) -> Vec<(PathBuf, Vec<u8>)> {
    let system = rustix::system::uname();
    let name = system.nodename().to_string_lossy();
    let mut files = vec![
        ("/etc/hosts", format!("127.0.0.1 localhost {name}\n::1 localhost ip6-localhost\n")),
        // Without a search list, the C library would derive one from the host name, and send each query twice.
        ("/etc/resolv.conf", format!("nameserver {}\nsearch .\n", RESOLVER.ip())),
        ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n".to_owned()),
    ];
    files.extend(passwd(policy).map(|text| ("/etc/passwd", text)));
    files.into_iter().map(|(path, text)| (path.into(), text.into_bytes())).chain(ssh_includes(policy)).collect()
}

/// Copies ssh's included files. In a user namespace root's files belong to `nobody`, and ssh then refuses them.
fn ssh_includes(policy: &Policy) -> Vec<(PathBuf, Vec<u8>)> {
    let folder = Path::new("/etc/ssh/ssh_config.d");
    let is_needed = policy.network.allow.iter().any(HostPattern::is_beyond_web);
    let names = is_needed.then(|| disk::list(folder).ok()).flatten().unwrap_or_default();
    let files = names
        .into_iter()
        .map(|(name, _)| disk::resolve(&folder.join(name)).real)
        .filter(|file| policy.files.readable(file));
    files.filter_map(|file| Some((file.clone(), disk::read(&file, disk::SMALL_FILE).ok()?))).collect()
}

/// Returns the host's /etc/passwd with the user added, if it lacks the user, as it does with LDAP.
fn passwd(policy: &Policy) -> Option<String> {
    let users = std::fs::read_to_string("/etc/passwd").ok()?;
    let uid = rustix::process::geteuid().as_raw().to_string();
    if users.lines().any(|line| line.split(':').nth(2) == Some(&uid)) {
        return None;
    }
    let variable =
        |name: &str| policy.env.get(std::ffi::OsStr::new(name))?.to_str().filter(|value| !value.contains([':', '\n']));
    let (name, home) = (variable("USER").unwrap_or("user"), variable("HOME").unwrap_or("/"));
    let gid = rustix::process::getegid().as_raw();
    Some(format!("{}\n{name}:x:{uid}:{gid}::{home}:/bin/sh\n", users.trim_end()))
}
