//! Decides whether a step of the set-up failed because this machine forbids namespaces. Only then may the launcher
//! fall back to the landlock backend.

use crate::{Error, UsernsError};

#[derive(Clone, Copy)]
pub enum Stage {
    Create,
    /// Creating more namespaces from inside our user namespace.
    CreateNested,
    /// Using the capabilities that the user namespace gives, for example to mount.
    Use,
    MountProc,
}

/// Returns a function for `map_err` that chooses between [`Error::Forbidden`] and [`Error::Setup`] by the errno.
pub fn forbidden<E: Into<std::io::Error>>(stage: Stage, step: &'static str) -> impl FnOnce(E) -> Error {
    move |cause| {
        let cause = cause.into();
        let contains = |path, needle: &str| std::fs::read_to_string(path).is_ok_and(|text| text.contains(needle));
        // The AppArmor profiles and SELinux types of Docker and Podman have these in their names.
        let in_container = ["-default", ":container_t"].iter().any(|name| contains("/proc/self/attr/current", name));
        let has_apparmor = !in_container && contains("/sys/module/apparmor/parameters/enabled", "Y");
        let has_selinux = !in_container && contains("/sys/fs/selinux/enforce", "1");
        let userns_error = match (stage, cause.raw_os_error()) {
            (Stage::Create | Stage::CreateNested, Some(libc::ENOSPC | libc::EUSERS)) => UsernsError::Quota,
            (Stage::Create, Some(libc::EPERM)) if contains("/proc/sys/kernel/unprivileged_userns_clone", "0") => {
                UsernsError::Disabled
            }
            (Stage::Create, Some(libc::EACCES))
            | (Stage::CreateNested | Stage::Use, Some(libc::EPERM | libc::EACCES))
                if has_apparmor =>
            {
                UsernsError::AppArmor
            }
            (_, Some(libc::EACCES)) if has_selinux => UsernsError::SeLinux,
            (Stage::Create | Stage::CreateNested, Some(libc::EINVAL))
            | (_, Some(libc::EPERM | libc::EACCES | libc::ENOSYS)) => UsernsError::Container,
            _ => return Error::Setup { step, cause },
        };
        // The usual text for ENOSPC would wrongly suggest a full disk.
        let errno = nix::errno::Errno::from_raw(cause.raw_os_error().unwrap_or(0));
        let reason = if userns_error == UsernsError::Quota { "the quota is used up" } else { errno.desc() };
        Error::Forbidden { userns_error, cause: format!("cannot {step}: {reason}") }
    }
}
