//! Turns a policy into a Seatbelt profile. Nothing here does any I/O.
//!
//! Seatbelt uses the last matching rule, but prefers a rule that names an operation to one with a wildcard. So every
//! tier is written with the same operations, parents before their children, which makes the deepest rule win. The more
//! specific operations are reserved for rules that must override every tier.

mod escape;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
#[cfg(any(test, feature = "fuzz"))]
#[path = "tests/model.rs"]
pub mod model;
mod path_table;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use policy::{Files, Origin, Policy, Service, Tier};

use self::escape::Extent;
use self::path_table::{PathTable, folders_above, kernel_path};
use self::writer::Writer;
use crate::ProfileError;

const BASE: &str = include_str!("../../../seatbelt/base.sb");
const SWITCHES: [(Service, &str); 4] = [
    (Service::Keychain, include_str!("../../../seatbelt/keychain.sb")),
    (Service::Trustd, include_str!("../../../seatbelt/trustd.sb")),
    (Service::SharedMemory, include_str!("../../../seatbelt/shared-memory.sb")),
    (Service::Preferences, include_str!("../../../seatbelt/preferences.sb")),
];
const DEVICES: &str = include_str!("../../../seatbelt/devices.sb");
const EXITS: &str = include_str!("../../../seatbelt/exits.sb");

const READ: &str = "file-read* file-map-executable process-exec file-clone";
/// Creating a hard link counts as a write, because the new name would have the access of its own folder.
const WRITE: &str = "file-write* file-ioctl file-link";
/// These could move a file. A rename unlinks one name and creates another, and a clone copies a whole folder.
const PIN: &str = "deny file-write-unlink file-write-create file-link file-clone";

pub struct Inputs<'a> {
    pub policy: &'a Policy,
    /// The run's name. It marks the denials in the system log, and is the Mach service that shows a process to be ours.
    pub run: &'a str,
    /// The run's private temp folder, which is writable.
    pub temp: &'a Path,
    /// The folder with the run's generated files, which is read-only.
    pub generated: &'a Path,
    pub proxy_port: u16,
    /// The run's own pty, which is the only terminal that the profile allows by its path.
    pub tty: Option<&'a Path>,
    /// The files behind the standard streams. Node aborts if it can't `fstat` them.
    pub streams: &'a [PathBuf],
}

#[derive(Debug)]
pub struct Profile {
    pub text: String,
    /// Each is passed to `sandbox-exec` as `-D KEY=VALUE`.
    pub parameters: Vec<(String, OsString)>,
}

impl fmt::Display for Profile {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (key, value) in &self.parameters {
            // The debug form has no line break or other control character.
            writeln!(out, "; {key} = {value:?}")?;
        }
        write!(out, "\n{}", self.text)
    }
}

pub fn generate(inputs: &Inputs<'_>) -> Result<Profile, ProfileError> {
    let table = PathTable::new(inputs)?;
    let (mut out, services) = (Writer::new(inputs.run), &inputs.policy.macos.services);
    // The base comes before the tiers, so that the user can deny one of the system's paths.
    out.section(BASE);
    SWITCHES.iter().filter(|(service, _)| services.contains(service)).for_each(|(_, rules)| out.section(rules));
    let pins = tiers(&mut out, &table.files);
    pin(&mut out, &table.files, &pins);
    out.section("; Hidden files and the parents of granted paths can be seen, but not opened or listed.\n");
    for path in table.visible.iter().cloned().chain(inputs.streams.iter().flat_map(|path| kernel_path(path))) {
        let filter = out.exact(&path, Extent::Entry);
        out.rule("allow file-read-metadata", &filter);
    }
    if services.contains(&Service::ParentFolders) {
        for folder in folders_above(&kernel_path(&inputs.policy.folder)?) {
            let filter = out.exact(folder, Extent::Entry);
            out.rule("allow file-read-data", &filter);
        }
    }
    out.section(DEVICES);
    if let Some(tty) = inputs.tty {
        // Without a pty of the box's own, /dev/tty could be the user's terminal.
        let filter = format!(r#"(literal (param {})) (literal "/dev/tty")"#, out.key(kernel_path(tty)?));
        out.rule("allow file-read* file-write-data file-ioctl", &filter);
    }
    out.section("; An outbound rule must never name the local end, because that matches every connection.\n");
    ports(&mut out, inputs)?;
    sockets(&mut out, &table);
    out.section(EXITS);
    Ok(out.finish())
}

/// Writes each rule that differs from the access to its parent. Returns the paths that must not be renamed.
fn tiers<'a>(out: &mut Writer, files: &'a Files) -> BTreeSet<&'a Path> {
    out.section("; The policy's paths and the box's own folders, parents before their children.\n");
    let mut pins = BTreeSet::new();
    for (path, rule) in files.rules() {
        let above = path.parent().and_then(|folder| files.rule_for(folder)).map(|(_, rule)| rule.tier);
        let mut write = |head: String, any_case: bool| {
            let exact = out.exact(path, Extent::Tree);
            out.rule(&head, &exact);
            if any_case {
                let variants = out.any_case(path, Extent::Tree);
                out.rule(&head, &variants);
                pins.extend(folders_above(path));
            }
        };
        match (above, rule.tier) {
            (Some(Tier::ReadWrite), Tier::ReadWrite)
            | (Some(Tier::ReadOnly | Tier::Auth), Tier::ReadOnly | Tier::Auth)
            | (Some(Tier::Denied), Tier::Denied) => {}
            (_, Tier::ReadWrite) => {
                write(format!("allow {READ} {WRITE}"), false);
                // If the box replaced this folder with a symlink, the launcher or a later run would follow that.
                pins.extend(path.parent().map(|_| path));
            }
            (Some(Tier::ReadWrite), Tier::ReadOnly | Tier::Auth) => {
                let clone = if rule.origin == Origin::Guard { " file-clone" } else { "" };
                write(format!("deny {WRITE}{clone}"), true);
            }
            (_, Tier::ReadOnly | Tier::Auth) => write(format!("allow {READ}"), false),
            // Even with no rule above it, the path may be in a folder that one of the templates allows.
            (_, Tier::Denied) => write(format!("deny {READ} {WRITE}"), above.is_some() || rule.origin.is_user()),
        }
    }
    pins
}

fn pin(out: &mut Writer, files: &Files, pins: &BTreeSet<&Path>) {
    out.section("; Rules follow paths, not files, so these can't be moved, replaced, linked or cloned.\n");
    for path in pins {
        let exact = out.exact(path, Extent::Entry);
        out.rule(PIN, &exact);
        if path.parent().is_some_and(|folder| files.writable(folder)) {
            let variants = out.any_case(path, Extent::Entry);
            out.rule(PIN, &variants);
        }
    }
}

fn ports(out: &mut Writer, inputs: &Inputs<'_>) -> Result<(), ProfileError> {
    let (network, macos) = (&inputs.policy.network, &inputs.policy.macos);
    let any = macos.services.contains(&Service::Localhost).then(|| "*".to_owned());
    let own: Vec<String> = macos.own_ports.iter().map(u16::to_string).chain(any).collect();
    for (head, end) in [("allow network-bind network-inbound", "local"), ("allow network-outbound", "remote")] {
        own.iter().for_each(|port| out.rule(head, &format!(r#"({end} tcp "localhost:{port}")"#)));
    }
    for port in &macos.closed_ports {
        out.rule("deny network-outbound", &format!(r#"(remote tcp "localhost:{port}")"#));
    }
    // These connections bypass the proxy, so `loopback` has already left out the blocked ports.
    let direct = network.loopback().into_iter().map(|address| address.port());
    for port in direct.chain([inputs.proxy_port]).collect::<BTreeSet<_>>() {
        if port == 0 {
            return Err(ProfileError::PortZero);
        }
        out.rule("allow network-outbound", &format!(r#"(remote tcp "localhost:{port}")"#));
    }
    Ok(())
}

/// Allows Unix sockets, which file rules do not cover. The project is left out, since the host's daemons listen there.
fn sockets(out: &mut Writer, table: &PathTable) {
    for (head, end) in [("allow network-bind network-inbound", "local"), ("allow network-outbound", "remote")] {
        for folder in &table.own {
            let filter = format!("({end} unix-socket (subpath (param {})))", out.key(folder));
            out.rule(head, &filter);
        }
    }
    for (path, _) in table.files.rules().filter(|(_, rule)| rule.origin.is_user() && rule.tier != Tier::Denied) {
        let filter = format!("(remote unix-socket (path-literal (param {})))", out.key(path));
        out.rule("allow network-outbound", &filter);
    }
}
