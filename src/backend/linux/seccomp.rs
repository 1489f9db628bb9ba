//! The system calls that a box may not make. They fail with an errno, since runtimes probe for several of them.

use std::collections::BTreeMap;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

use crate::backend::Error;

/// `open_tree_attr` has this number on every architecture, and no name in libc yet.
const SYS_OPEN_TREE_ATTR: libc::c_long = 467;
const X32_BIT: u32 = 0x4000_0000;

#[rustfmt::skip]
const REFUSED: &[libc::c_long] = &[
    // Changing the view.
    libc::SYS_mount, libc::SYS_umount2, libc::SYS_pivot_root, libc::SYS_chroot, libc::SYS_setns,
    libc::SYS_open_tree, SYS_OPEN_TREE_ATTR, libc::SYS_move_mount, libc::SYS_mount_setattr,
    libc::SYS_fsopen, libc::SYS_fsconfig, libc::SYS_fsmount, libc::SYS_fspick, libc::SYS_open_by_handle_at,
    // The user's keyrings and the kernel's log, which no namespace hides.
    libc::SYS_keyctl, libc::SYS_add_key, libc::SYS_request_key, libc::SYS_syslog,
    // Large parts of the kernel that work does not need. io_uring would also get round this filter.
    libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register,
    libc::SYS_bpf, libc::SYS_perf_event_open, libc::SYS_userfaultfd, libc::SYS_fanotify_init,
    libc::SYS_init_module, libc::SYS_finit_module, libc::SYS_delete_module, libc::SYS_kexec_load,
    libc::SYS_reboot, libc::SYS_swapon, libc::SYS_swapoff, libc::SYS_acct, libc::SYS_quotactl,
];

const NEW_NAMESPACES: [libc::c_int; 7] = [
    libc::CLONE_NEWUSER,
    libc::CLONE_NEWNS,
    libc::CLONE_NEWPID,
    libc::CLONE_NEWNET,
    libc::CLONE_NEWIPC,
    libc::CLONE_NEWUTS,
    libc::CLONE_NEWCGROUP,
];

/// The calls that a filter acts on. One with an empty list of rules always matches.
pub type Rules = BTreeMap<libc::c_long, Vec<SeccompRule>>;

pub struct Refusals {
    /// These fail with EPERM.
    pub refused: Rules,
    /// These fail with ENOSYS, so that the caller falls back on an older call.
    pub absent: Vec<libc::c_long>,
}

impl Refusals {
    pub fn common() -> Result<Self, seccompiler::Error> {
        use SeccompCmpOp::{Eq, Ne};
        let mut refused: Rules = REFUSED.iter().map(|&call| (call, Vec::new())).collect();
        let namespaces = any(NEW_NAMESPACES.map(|flag| rule([has(0, flag)])))?;
        refused.insert(libc::SYS_clone, namespaces.clone());
        refused.insert(libc::SYS_unshare, namespaces);
        refused.insert(
            libc::SYS_ioctl,
            any([libc::TIOCSTI, libc::TIOCLINUX].map(|request| rule([(1, Eq, request as libc::c_int)])))?,
        );
        // Other families, such as VSOCK, ignore the network namespace.
        let family =
            rule([libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK].map(|family| (0, Ne, family)))?;
        let netlink =
            rule([(0, Eq, libc::AF_NETLINK), (2, Ne, libc::NETLINK_ROUTE), (2, Ne, libc::NETLINK_SOCK_DIAG)])?;
        refused.insert(libc::SYS_socket, vec![family.clone(), netlink]);
        refused.insert(libc::SYS_socketpair, vec![family]);
        // A filter can't read its flags.
        Ok(Self { refused, absent: vec![libc::SYS_clone3] })
    }

    pub fn apply(self) -> Result<(), seccompiler::Error> {
        seccompiler::apply_filter(&self.compile(&[])?)
    }

    /// A filter that also hands the `notified` calls to a listener. One filter takes half as long to install as two.
    pub fn compile(self, notified: &[libc::c_long]) -> Result<BpfProgram, BackendError> {
        let (always, sometimes): (Rules, Rules) = self.refused.into_iter().partition(|(_, rules)| rules.is_empty());
        let mut refusing = compile(sometimes, SeccompAction::Errno(libc::EPERM.unsigned_abs()))?;
        let absent = self.absent.into_iter().map(|call| (libc::BPF_JEQ, call as u32, libc::ENOSYS));
        let refused = always.into_keys().map(|call| (libc::BPF_JEQ, call as u32, libc::EPERM));
        // The x32 numbers would get past every rule.
        let outright = absent.chain(refused).chain([(libc::BPF_JGE, X32_BIT, libc::ENOSYS)]);
        let outright = by_number(
            outright.map(|(test, number, errno)| (test, number, libc::SECCOMP_RET_ERRNO | errno.unsigned_abs())),
        );
        // In the place of the last step, which allows what no rule has matched, and so after the test of the architecture.
        let allow = refusing.pop();
        let notifying =
            by_number(notified.iter().map(|&call| (libc::BPF_JEQ, call as u32, libc::SECCOMP_RET_USER_NOTIF)));
        Ok([outright, refusing, notifying, allow.into_iter().collect()].concat())
    }
}

pub fn failure(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::Confine { layer: "seccomp", cause: cause.into() }
}

/// A filter that allows all else, and kills a process that calls in the manner of another architecture.
pub fn compile(rules: Rules, action: SeccompAction) -> Result<BpfProgram, BackendError> {
    SeccompFilter::new(rules, SeccompAction::Allow, action, std::env::consts::ARCH.try_into()?)?.try_into()
}

/// An argument's place, a comparison and a value.
pub type Condition = (u8, SeccompCmpOp, libc::c_int);

pub fn has(argument: u8, flags: libc::c_int) -> Condition {
    masked(argument, flags, flags)
}

pub fn masked(argument: u8, mask: libc::c_int, value: libc::c_int) -> Condition {
    (argument, SeccompCmpOp::MaskedEq(mask.cast_unsigned().into()), value)
}

/// All of these must hold. Arguments are compared as 32 bits, which is all that the kernel reads of them.
pub fn rule<const N: usize>(conditions: [Condition; N]) -> Result<SeccompRule, BackendError> {
    let condition = |(argument, test, value): Condition| {
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value.cast_unsigned().into())
    };
    SeccompRule::new(conditions.into_iter().map(condition).collect::<Result<_, _>>()?)
}

pub fn any(
    rules: impl IntoIterator<Item = Result<SeccompRule, BackendError>>,
) -> Result<Vec<SeccompRule>, BackendError> {
    rules.into_iter().collect()
}

/// Each of `tests` is a comparison, a call's number and the action if they match. seccompiler has one action for a
/// whole filter, and takes several steps a call, each of which the kernel must compile at every launch.
fn by_number(tests: impl Iterator<Item = (u32, u32, u32)>) -> BpfProgram {
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let tests = tests.flat_map(|(test, number, action)| {
        [step(libc::BPF_JMP | test | libc::BPF_K, 1, number), step(libc::BPF_RET | libc::BPF_K, 0, action)]
    });
    let load_number = step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0);
    [load_number].into_iter().chain(tests).collect()
}
