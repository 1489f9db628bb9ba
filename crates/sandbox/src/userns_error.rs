//! Why namespaces are forbidden on a machine, and what lifts that.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use sys::report;

const INSTALLED_PROFILE: &str = "/etc/apparmor.d/ralph-box";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum UsernsError {
    Quota,
    /// Debian's switch.
    Switch,
    /// The namespace is made, but has no capabilities.
    AppArmor,
    /// Or another sandbox around us.
    Container,
}

/// Says the fix.
impl fmt::Display for UsernsError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("for full isolation")?;
        match self {
            Self::Quota => out.write_str(": sudo sysctl user.max_user_namespaces=15000 user.max_net_namespaces=15000"),
            Self::Switch => out.write_str(": sudo sysctl kernel.unprivileged_userns_clone=1"),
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

#[cfg(target_os = "linux")]
#[derive(Clone, Copy)]
pub enum Stage {
    Create,
    /// Creating a namespace from inside our user namespace.
    Extend,
    Use,
    Proc,
}

/// Sorts the failure of a set-up step into "forbidden here" and any other.
#[cfg(target_os = "linux")]
pub fn forbidden<E: Into<std::io::Error>>(stage: Stage, step: &'static str) -> impl FnOnce(E) -> super::Error {
    move |cause| {
        let cause = cause.into();
        let says = |path, word| std::fs::read_to_string(path).is_ok_and(|text| text.contains(word));
        // The AppArmor profiles of Docker and Podman have this in their names.
        let in_container = says("/proc/self/attr/current", "-default");
        let userns_error = match (stage, cause.raw_os_error()) {
            (Stage::Create | Stage::Extend, Some(libc::ENOSPC | libc::EUSERS)) => UsernsError::Quota,
            (Stage::Create, Some(libc::EPERM)) if says("/proc/sys/kernel/unprivileged_userns_clone", "0") => {
                UsernsError::Switch
            }
            (Stage::Create, Some(libc::EACCES)) | (Stage::Extend | Stage::Use, Some(libc::EPERM | libc::EACCES))
                if !in_container =>
            {
                UsernsError::AppArmor
            }
            (Stage::Create | Stage::Extend, Some(libc::EINVAL))
            | (_, Some(libc::EPERM | libc::EACCES | libc::ENOSYS)) => UsernsError::Container,
            _ => return super::Error::Setup { step, cause },
        };
        // ENOSPC's own text would speak of a full disk.
        let errno = nix::errno::Errno::from_raw(cause.raw_os_error().unwrap_or(0));
        let reason = if userns_error == UsernsError::Quota { "the quota is used up" } else { errno.desc() };
        super::Error::Forbidden { userns_error, cause: format!("cannot {step}: {reason}") }
    }
}
