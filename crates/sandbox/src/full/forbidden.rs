//! Decides whether a step of the set-up failed because this machine forbids namespaces. Only then may the launcher
//! fall back to the landlock backend.

use crate::{Error, UsernsError};

#[derive(Clone, Copy)]
pub enum Stage {
    Create,
    /// Creating a namespace from inside our user namespace.
    Extend,
    Use,
    Proc,
}

/// Sorts the failure of a set-up step into "forbidden here" and any other.
pub fn forbidden<E: Into<std::io::Error>>(stage: Stage, step: &'static str) -> impl FnOnce(E) -> Error {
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
            _ => return Error::Setup { step, cause },
        };
        // ENOSPC's own text would speak of a full disk.
        let errno = nix::errno::Errno::from_raw(cause.raw_os_error().unwrap_or(0));
        let reason = if userns_error == UsernsError::Quota { "the quota is used up" } else { errno.desc() };
        Error::Forbidden { userns_error, cause: format!("cannot {step}: {reason}") }
    }
}
