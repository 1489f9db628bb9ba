//! The reasons why a machine forbids user namespaces, and the fix for each.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use sys::report;

const INSTALLED_PROFILE: &str = "/etc/apparmor.d/ralph-box";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum UsernsError {
    /// The limit on the number of namespaces is zero or has been reached.
    Quota,
    /// Debian's `kernel.unprivileged_userns_clone` is 0.
    Disabled,
    /// AppArmor lets us create the namespace, but denies us its capabilities.
    AppArmor,
    /// We are in a container or another sandbox that forbids them.
    Container,
}

/// The message tells the user how to get full isolation.
impl fmt::Display for UsernsError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("for full isolation")?;
        match self {
            Self::Quota => out.write_str(": sudo sysctl user.max_user_namespaces=15000 user.max_net_namespaces=15000"),
            Self::Disabled => out.write_str(": sudo sysctl kernel.unprivileged_userns_clone=1"),
            Self::Container => {
                out.write_str(", run outside the container or sandbox, or let it make namespaces and mount /proc")
            }
            Self::AppArmor => {
                let binary = report::typed(&std::env::current_exe().unwrap_or_default(), Path::new("-"));
                write!(
                    out,
                    ": {binary} doctor --apparmor | sudo sh -c 'cat >{INSTALLED_PROFILE} && apparmor_parser -r {INSTALLED_PROFILE}'"
                )
            }
        }
    }
}
