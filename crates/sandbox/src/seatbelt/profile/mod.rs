//! The Seatbelt profile that makes a policy true. Nothing here looks at the machine.
//!
//! Seatbelt takes the last matching rule, but prefers one that names an operation to one with a wildcard. So every
//! tier is written with the same operations, each path before those beneath it, and the deepest rule wins. The
//! narrower operations are kept for what must hold whatever the tiers say.

mod escape;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod path_table;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fmt;
use std::path::Path;

use policy::{Files, Origin, Policy, Tier};

use self::escape::Extent;
use self::path_table::{Layout, folders_above, spell};
use self::writer::Writer;
use crate::ProfileError;

const BASE: &str = include_str!("../../../seatbelt/base.sb");
const KEYCHAIN: &str = include_str!("../../../seatbelt/keychain.sb");
const TRUSTD: &str = include_str!("../../../seatbelt/trustd.sb");
const DEVICES: &str = include_str!("../../../seatbelt/devices.sb");
const NETWORK: &str = include_str!("../../../seatbelt/network.sb");
const EXITS: &str = include_str!("../../../seatbelt/exits.sb");

const READ: &str = "file-read* file-map-executable process-exec file-clone";
/// A hard link is a write: the new name would have the access of its own folder.
const WRITE: &str = "file-write* file-ioctl file-link";
/// A rename is an unlink of one name and a creation of the other. A folder's clone holds all that is in it.
const PIN: &str = "deny file-write-unlink file-write-create file-link file-clone";

pub struct Inputs<'a> {
    pub policy: &'a Policy,
    /// The run's private temp folder: read-write.
    pub temp: &'a Path,
    /// The run's generated files: read-only.
    pub generated: &'a Path,
    pub proxy_port: u16,
    /// The run's own pty, the only terminal to be named.
    pub tty: Option<&'a Path>,
    /// Opens the keychain's services. The user's keychain files are the policy's to grant.
    pub keychain: bool,
    /// Opens the system's certificate checks.
    pub trustd: bool,
}

#[derive(Debug)]
pub struct Profile {
    pub text: String,
    /// Each goes to `sandbox-exec` as `-D KEY=VALUE`.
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
    let layout = Layout::new(inputs)?;
    let mut out = Writer::default();
    // Before the tiers, so that the user can deny a path of the system's.
    out.section(BASE);
    if inputs.keychain {
        out.section(KEYCHAIN);
    }
    if inputs.trustd {
        out.section(TRUSTD);
    }
    let pins = tiers(&mut out, &layout.files);
    pin(&mut out, &layout.files, &pins);
    out.section("; The way to what is granted, and hidden entries: they can be seen, but not opened or listed.\n");
    for path in &layout.visible {
        let filter = out.exact(path, Extent::Entry);
        out.rule("allow file-read-metadata", &filter);
    }
    out.section(DEVICES);
    if let Some(tty) = inputs.tty {
        // Without a pty of the box's own, /dev/tty could be the user's terminal.
        let filter = format!(r#"(literal (param {})) (literal "/dev/tty")"#, out.key(spell(tty)?));
        out.rule("allow file-read* file-write-data file-ioctl", &filter);
    }
    out.section(NETWORK);
    ports(&mut out, inputs)?;
    sockets(&mut out, &layout);
    out.section(EXITS);
    Ok(out.finish())
}

/// Writes the rules that change what the folder above gives. Returns the paths that must stay where they are.
fn tiers<'a>(out: &mut Writer, files: &'a Files) -> BTreeSet<&'a Path> {
    out.section("; The policy's paths and the box's own folders, each before those beneath it.\n");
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
                // A link put in its place would lead the launcher, or a later run, elsewhere.
                pins.extend(path.parent().map(|_| path));
            }
            (Some(Tier::ReadWrite), Tier::ReadOnly | Tier::Auth) => {
                let clone = if rule.origin == Origin::Guard { " file-clone" } else { "" };
                write(format!("deny {WRITE}{clone}"), true);
            }
            (_, Tier::ReadOnly | Tier::Auth) => write(format!("allow {READ}"), false),
            // With no rule above, it may still lie in a folder that a template opens.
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
    let network = &inputs.policy.network;
    // These connections pass no proxy that could apply a block.
    let direct = network.loopback().into_iter().map(|address| address.port());
    for port in direct.chain([inputs.proxy_port]).collect::<BTreeSet<_>>() {
        if port == 0 {
            return Err(ProfileError::PortZero);
        }
        out.rule("allow network-outbound", &format!(r#"(remote tcp "localhost:{port}")"#));
    }
    Ok(())
}

/// File rules do not govern sockets. The project is not among the folders, since the host's daemons listen there too.
fn sockets(out: &mut Writer, layout: &Layout) {
    for (head, end) in [("allow network-bind network-inbound", "local"), ("allow network-outbound", "remote")] {
        for folder in &layout.own {
            let filter = format!("({end} unix-socket (subpath (param {})))", out.key(folder));
            out.rule(head, &filter);
        }
    }
    for (path, _) in layout.files.rules().filter(|(_, rule)| rule.origin.is_user() && rule.tier != Tier::Denied) {
        let filter = format!("(remote unix-socket (path-literal (param {})))", out.key(path));
        out.rule("allow network-outbound", &filter);
    }
}
