//! The system calls that a box may not make. They fail with an errno, since runtimes probe for several of them.

use std::collections::BTreeMap;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

use super::Error;

/// `open_tree_attr` has this number on every architecture, and no name in libc yet.
const SYS_OPEN_TREE_ATTR: libc::c_long = 467;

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

pub fn restrict() -> Result<(), Error> {
    let apply = || seccompiler::apply_filter(&program()?);
    apply().map_err(|cause| Error::Confine { layer: "seccomp", cause: cause.into() })
}

fn program() -> Result<BpfProgram, BackendError> {
    use SeccompCmpOp::{Eq, MaskedEq, Ne};
    let mut rules: BTreeMap<i64, Vec<SeccompRule>> = REFUSED.iter().map(|&call| (call, Vec::new())).collect();
    let namespaces = NEW_NAMESPACES.map(|flag| rule([(0, MaskedEq(flag.unsigned_abs().into()), flag)]));
    let namespaces: Vec<SeccompRule> = namespaces.into_iter().collect::<Result<_, _>>()?;
    rules.insert(libc::SYS_clone, namespaces.clone());
    rules.insert(libc::SYS_unshare, namespaces);
    let [inject, console] = [libc::TIOCSTI, libc::TIOCLINUX].map(|request| rule([(1, Eq, request as libc::c_int)]));
    rules.insert(libc::SYS_ioctl, vec![inject?, console?]);
    // Other families, such as VSOCK, ignore the network namespace.
    let family = rule([libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK].map(|family| (0, Ne, family)))?;
    let netlink = rule([(0, Eq, libc::AF_NETLINK), (2, Ne, libc::NETLINK_ROUTE), (2, Ne, libc::NETLINK_SOCK_DIAG)])?;
    rules.insert(libc::SYS_socket, vec![family.clone(), netlink]);
    rules.insert(libc::SYS_socketpair, vec![family]);

    let refuse = SeccompAction::Errno(libc::EPERM.unsigned_abs());
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, std::env::consts::ARCH.try_into()?)?;
    Ok(absent_calls().into_iter().chain(BpfProgram::try_from(filter)?).collect())
}

/// All of these must hold. Arguments are compared as 32 bits, which is all that the kernel reads of them.
fn rule<const N: usize>(conditions: [(u8, SeccompCmpOp, libc::c_int); N]) -> Result<SeccompRule, BackendError> {
    let condition = |(argument, test, value): (u8, _, libc::c_int)| {
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value.unsigned_abs().into())
    };
    SeccompRule::new(conditions.into_iter().map(condition).collect::<Result<_, _>>()?)
}

/// ENOSYS for `clone3`, whose flags a filter can't read, and for the x32 numbers, which would get past every rule.
/// seccompiler has one errno for a whole filter, and a second filter would slow each launch.
fn absent_calls() -> [sock_filter; 4] {
    const X32_BIT: u32 = 0x4000_0000;
    let step = |code: u32, jt, jf, k| sock_filter { code: code as u16, jt, jf, k };
    [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K, 1, 0, X32_BIT),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 0, 1, libc::SYS_clone3 as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS.unsigned_abs()),
    ]
}
