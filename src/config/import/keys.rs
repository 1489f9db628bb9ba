//! Every key of srt's settings, and what becomes of it.

use super::json::Node;
use crate::config::{Error, nearest};

/// Each field lists key names.
struct Table {
    name: &'static str,
    implemented: &'static str,
    /// They have nothing to act on here.
    idle: &'static str,
    /// They would open something that stays shut here.
    loosening: &'static str,
    /// They would restrict or redirect in a way that is not built, so the run is refused.
    lacking: &'static str,
}

const NONE: Table = Table { name: "", implemented: "", idle: "", loosening: "", lacking: "" };

const TABLES: [Table; 9] = [
    Table {
        name: "",
        implemented: "network filesystem credentials git enableWeakerNetworkIsolation mandatoryDenySearchDepth",
        idle: "$schema ignoreViolations enableWeakerNestedSandbox allowPty ripgrep seccomp bwrapPath socatPath \
            javaAgentJarPath windows",
        loosening: "default allowNestedUserNamespaces allowAppleEvents",
        ..NONE
    },
    Table {
        name: "filesystem",
        implemented: "denyRead allowRead allowWrite denyWrite allowGitConfig",
        loosening: "default disabled",
        ..NONE
    },
    Table {
        name: "network",
        implemented: "allowedDomains deniedDomains deniedDomainReasons deniedResolvedAddresses allowUnixSockets \
            parentProxy tlsTerminate",
        idle: "default strictAllowlist allowLocalBinding allowLocalPorts allowMachLookup allowPlaintextHeaderSet \
            ambiguousRequestTarget",
        loosening: "allowAllUnixSockets",
        lacking: "allowRead allowWrite askRead askWrite denyRead denyWrite httpProxyPort socksProxyPort \
            mitmProxy stripResponseHeaders refuseOpaqueTunnels requireHostMatch filterRequest \
            ruleCallbacks",
    },
    Table {
        name: "credentials",
        implemented: "files envVars",
        loosening: "allowPlaintextInject",
        lacking: "awsPairs sigv4",
        ..NONE
    },
    Table { name: "credentials.files", implemented: "path mode", idle: MASKING, ..NONE },
    Table {
        name: "credentials.envVars",
        implemented: "name mode injectHosts",
        idle: "onExtractNoMatch maskDuplicates",
        lacking: "extract decode maskClaims",
        ..NONE
    },
    Table { name: "network.parentProxy", implemented: "http https noProxy", ..NONE },
    Table {
        name: "network.tlsTerminate",
        idle: "maxTunnels handshakeTimeoutMs",
        lacking: "caCertPath caKeyPath excludeDomains extraCaCertPaths",
        ..NONE
    },
    Table { name: "git", implemented: "safeDirectories", ..NONE },
];

/// These count only with the mode `mask`.
const MASKING: &str = "injectHosts extract onExtractNoMatch decode maskClaims maskDuplicates";

pub fn lacking(node: &Node<'_>) -> Error {
    node.fault("asks for what ralph-box can't enforce; remove it, or run these settings with srt itself")
}

/// Refuses or warns of each key beneath `node` that will not be obeyed.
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
        } else if is_in(table.lacking) && !is_off {
            return Err(lacking(&member));
        } else if is_in(table.loosening) && !is_off {
            warnings.push(member.fault("opens nothing here; list the paths or sockets that the command needs"));
        } else if ![table.idle, table.loosening, table.lacking].into_iter().any(is_in) {
            let known = [table.implemented, table.idle, table.loosening, table.lacking];
            let hint = nearest(name, known.into_iter().flat_map(str::split_whitespace)).unwrap_or_default();
            let unknown = member.fault(format!("is an unknown key; did you mean `{hint}`?"));
            // A slip there would show a credential, and srt stops too.
            if table.name == "credentials" {
                return Err(unknown);
            }
            warnings.push(unknown);
        }
    }
    Ok(())
}
