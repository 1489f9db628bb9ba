//! Lists every key of srt's settings, and whether ralph-box implements, ignores or refuses it.

use super::json::Node;
use crate::config::{Error, nearest};

/// The keys of one JSON object. Each list is a string of names that are separated by spaces.
struct KeyTable {
    name: &'static str,
    implemented: &'static str,
    /// Keys that have no meaning for ralph-box, and are ignored silently.
    ignored: &'static str,
    /// Keys that would give more access. They are ignored with a warning.
    loosening: &'static str,
    /// Keys that would restrict or redirect in a way that ralph-box does not implement. The run is refused.
    unsupported: &'static str,
}

const NONE: KeyTable = KeyTable { name: "", implemented: "", ignored: "", loosening: "", unsupported: "" };

const TABLES: [KeyTable; 9] = [
    KeyTable {
        name: "",
        implemented: "network filesystem credentials git enableWeakerNetworkIsolation mandatoryDenySearchDepth",
        ignored: "$schema ignoreViolations enableWeakerNestedSandbox allowPty ripgrep seccomp bwrapPath socatPath \
            javaAgentJarPath windows",
        loosening: "default allowNestedUserNamespaces allowAppleEvents",
        ..NONE
    },
    KeyTable {
        name: "filesystem",
        implemented: "denyRead allowRead allowWrite denyWrite allowGitConfig",
        loosening: "default disabled",
        ..NONE
    },
    KeyTable {
        name: "network",
        implemented: "allowedDomains deniedDomains deniedDomainReasons deniedResolvedAddresses allowUnixSockets \
            parentProxy tlsTerminate",
        ignored: "default strictAllowlist allowLocalBinding allowLocalPorts allowMachLookup allowPlaintextHeaderSet \
            ambiguousRequestTarget",
        loosening: "allowAllUnixSockets",
        unsupported: "allowRead allowWrite askRead askWrite denyRead denyWrite httpProxyPort socksProxyPort \
            mitmProxy stripResponseHeaders refuseOpaqueTunnels requireHostMatch filterRequest \
            ruleCallbacks",
    },
    KeyTable {
        name: "credentials",
        implemented: "files envVars",
        loosening: "allowPlaintextInject",
        unsupported: "awsPairs sigv4",
        ..NONE
    },
    KeyTable { name: "credentials.files", implemented: "path mode", ignored: MASKING, ..NONE },
    KeyTable {
        name: "credentials.envVars",
        implemented: "name mode injectHosts",
        ignored: "onExtractNoMatch maskDuplicates",
        unsupported: "extract decode maskClaims",
        ..NONE
    },
    KeyTable { name: "network.parentProxy", implemented: "http https noProxy", ..NONE },
    KeyTable {
        name: "network.tlsTerminate",
        implemented: "excludeDomains",
        ignored: "maxTunnels handshakeTimeoutMs",
        unsupported: "caCertPath caKeyPath extraCaCertPaths",
        ..NONE
    },
    KeyTable { name: "git", implemented: "safeDirectories", ..NONE },
];

/// These keys matter only with the mode `mask`, which is refused for files.
const MASKING: &str = "injectHosts extract onExtractNoMatch decode maskClaims maskDuplicates";

pub fn unsupported(node: &Node<'_>) -> Error {
    node.error("asks for what ralph-box can't enforce; remove it, or run these settings with srt itself")
}

/// Returns an error or adds a warning for each key beneath `node` that ralph-box will not obey.
pub fn check(node: &Node<'_>, warnings: &mut Vec<Error>) -> Result<(), Error> {
    let name = node.key.trim_end_matches(|last: char| last.is_ascii_digit() || "[]".contains(last));
    let Some(table) = TABLES.iter().find(|table| table.name == name) else { return Ok(()) };
    if node.value.is_array() && table.name.contains('.') {
        return node.items()?.iter().try_for_each(|item| check(item, warnings));
    }
    for (name, member) in node.members()? {
        let is_in = |names: &str| names.split(' ').any(|known| known == name && !name.is_empty());
        let value = member.value;
        let is_off = value == false || value == "deny" || value.as_array().is_some_and(Vec::is_empty);
        if is_in(table.implemented) {
            check(&member, warnings)?;
        } else if is_in(table.unsupported) && !is_off {
            return Err(unsupported(&member));
        } else if is_in(table.loosening) && !is_off {
            warnings.push(member.error("opens nothing here; list the paths or sockets that the command needs"));
        } else if ![table.ignored, table.loosening, table.unsupported].into_iter().any(is_in) {
            let known = [table.implemented, table.ignored, table.loosening, table.unsupported];
            let hint = nearest(name, known.into_iter().flat_map(str::split_whitespace)).unwrap_or_default();
            let unknown = member.error(format!("is an unknown key; did you mean `{hint}`?"));
            // A typo in this table would expose a credential, so it is an error, as it is for srt.
            if table.name == "credentials" {
                return Err(unknown);
            }
            warnings.push(unknown);
        }
    }
    Ok(())
}
