//! The reasons why a machine forbids user namespaces.

/// Each message is the fix, and follows the words "for full isolation".
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, thiserror::Error)]
pub enum UsernsError {
    /// The limit on the number of namespaces is zero or has been reached.
    #[error(": sudo sysctl user.max_user_namespaces=15000 user.max_net_namespaces=15000")]
    Quota,
    /// Debian's `kernel.unprivileged_userns_clone` is 0.
    #[error(": sudo sysctl kernel.unprivileged_userns_clone=1")]
    Disabled,
    /// AppArmor refuses the namespace, or denies us its capabilities.
    #[error(": ralph-box doctor --fix")]
    AppArmor,
    #[error(", SELinux must allow them to your account; to see what it denied: sudo ausearch -m avc -ts recent")]
    SeLinux,
    /// We are in a container or another sandbox that forbids them.
    #[error(", run outside the container or sandbox, or let it make namespaces and mount /proc")]
    Container,
}
