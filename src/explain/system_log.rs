//! Reads what Seatbelt has refused a box from the system log of macOS, and names the flag for each refusal.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use policy::Service;
use sandbox::{AccessKind, PathAccess};

use super::Explained;
use crate::resolve::macos_flag;

const LOG_DELAY: Duration = Duration::from_millis(500);
const MAX_ENTRIES: usize = 5000;
const MAX_LINES: usize = 10;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Denial {
    operation: String,
    subject: String,
}

/// Returns the denials of the run with this tag, which has lasted for `span`. If the log can't be read there are none.
pub fn denials(tag: &str, span: Duration) -> BTreeSet<Denial> {
    // Most commands end at their first denial, which takes a moment to reach the log.
    std::thread::sleep(LOG_DELAY);
    let (last, predicate) =
        (format!("{}m", span.as_secs() / 60 + 1), format!("processID == 0 AND eventMessage CONTAINS \"{tag}\""));
    let mut log = Command::new("/usr/bin/log");
    log.args(["show", "--style", "ndjson", "--last", &last, "--predicate", &predicate]).env_clear();
    let Ok(mut child) = log.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn() else {
        return BTreeSet::new();
    };
    let lines = child.stdout.take().into_iter().flat_map(|output| BufReader::new(output).lines().map_while(Result::ok));
    let found = lines.take(MAX_ENTRIES).filter_map(|line| parse(&line, tag)).collect();
    let _ = child.kill().and_then(|()| child.wait());
    found
}

/// An entry's message is like `Sandbox: cat(501) deny(1) file-read-data /a/b`, with the tag on a line of its own.
fn parse(line: &str, tag: &str) -> Option<Denial> {
    let entry: serde_json::Value = serde_json::from_str(line).ok()?;
    let message = entry["eventMessage"].as_str()?.trim_end().strip_suffix(tag)?.trim_end();
    let rest = message.split_once(") deny(")?.1.split_once(") ")?.1;
    let (operation, subject) = rest.split_once(' ').unwrap_or((rest, ""));
    Some(Denial { operation: operation.into(), subject: subject.into() })
}

impl Denial {
    pub fn path_access(&self) -> Option<PathAccess> {
        let purpose = match self.operation.as_str() {
            "file-read-metadata" => AccessKind::Find,
            "file-read-data" | "file-map-executable" | "process-exec*" => AccessKind::Read,
            operation if operation.starts_with("file-write") => AccessKind::Write,
            _ => return None,
        };
        Some(PathAccess { path: self.subject.clone(), purpose })
    }

    /// Returns what was refused and the flag for it. The many other denials are of probes that programs do without.
    fn advice(&self) -> Option<String> {
        let Self { operation, subject } = self;
        let port = subject.rsplit(':').next().and_then(|port| port.parse::<u16>().ok());
        let (what, flag) = match (operation.as_str(), port) {
            ("network-bind" | "network-inbound", Some(0)) => ("a server".into(), macos_flag(Service::Localhost)),
            ("network-bind" | "network-inbound", Some(port)) => {
                (format!("a server on port {port}"), format!("--publish {port}"))
            }
            ("network-outbound", Some(53 | 80 | 443)) => {
                return Some("macOS refused a direct connection; a program must use the proxy variables".into());
            }
            // The log does not say to which address.
            ("network-outbound", Some(port)) => {
                return Some(format!(
                    "macOS refused a connection to port {port}; another machine is reached through the proxy, and a \
                     server on this Mac with --host-port {port}"
                ));
            }
            ("mach-lookup", _) if subject.starts_with("com.apple.trustd") => {
                ("its certificate checks".into(), macos_flag(Service::Trustd))
            }
            ("mach-lookup", _) if subject == "com.apple.SecurityServer" => {
                ("the keychain".into(), macos_flag(Service::Keychain))
            }
            _ if operation.starts_with("ipc-") && !subject.contains("apple.") => {
                ("shared memory".into(), macos_flag(Service::SharedMemory))
            }
            _ if operation.starts_with("file-write") && subject.starts_with("/private/tmp/") => {
                ("a file in /tmp".into(), "--rw /tmp".into())
            }
            _ => return None,
        };
        Some(format!("macOS refused {what}; to allow it: {flag}"))
    }
}

/// Returns the advice on everything but paths.
pub fn advice(denials: &BTreeSet<Denial>) -> Vec<String> {
    denials.iter().filter_map(Denial::advice).collect::<BTreeSet<_>>().into_iter().take(MAX_LINES).collect()
}

impl Explained<'_> {
    /// Returns the advice on the paths that a failed run tried to open. A mere look for one is usually a search.
    pub fn path_denials(&self, denials: &BTreeSet<Denial>) -> Vec<String> {
        let opened = denials.iter().filter_map(Denial::path_access).filter(|it| it.purpose != AccessKind::Find);
        self.path_advice(&self.wanted_paths(&opened.collect::<Vec<_>>()), MAX_LINES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn denial(text: &str, tag: &str) -> Option<Denial> {
        let entry = serde_json::json!({"eventMessage": format!("Sandbox: a (b)(77) deny(1) {text}\n{tag}")});
        parse(&entry.to_string(), "ralph-box.1")
    }

    #[test]
    fn each_denial_of_this_run_names_its_flag() {
        for (text, flag) in [
            ("network-bind local:*:0", Some("--macos-allow localhost")),
            ("network-bind local:*:3000", Some("--publish 3000")),
            ("network-outbound remote:*:5432", Some("--host-port 5432")),
            ("network-outbound remote:*:443", Some("proxy variables")),
            ("mach-lookup com.apple.trustd.agent", Some("--macos-allow trustd")),
            ("ipc-sysv-shm", Some("--macos-allow shared-memory")),
            ("file-write-create /private/tmp/x", Some("--rw /tmp")),
            ("mach-lookup com.apple.diagnosticd", None),
            ("ipc-posix-shm-read-data apple.cfprefs.501v1", None),
        ] {
            let advice = denial(text, "ralph-box.1").unwrap().advice();
            assert!(
                advice.as_ref().zip(flag).map_or(advice.is_none() && flag.is_none(), |(it, flag)| it.ends_with(flag)),
                "{advice:?}"
            );
            assert_eq!(denial(text, "ralph-box.2"), None);
        }
        let access = denial("file-read-data /Users/me/a b", "ralph-box.1").unwrap().path_access();
        assert_eq!(access, Some(PathAccess { path: "/Users/me/a b".into(), purpose: AccessKind::Read }));
    }
}
