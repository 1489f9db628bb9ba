//! The system calls that a box may not make. They fail with an errno and do not kill, since runtimes probe for some.

use std::collections::BTreeMap;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

use crate::Error;

/// `open_tree_attr` has this number on every architecture, and no name in libc yet.
const SYS_OPEN_TREE_ATTR: libc::c_long = 467;
const X32_BIT: u32 = 0x4000_0000;

#[rustfmt::skip]
const REFUSED: &[libc::c_long] = &[
    // These could change or bypass the box's mounts.
    libc::SYS_mount, libc::SYS_umount2, libc::SYS_pivot_root, libc::SYS_chroot, libc::SYS_setns,
    libc::SYS_open_tree, SYS_OPEN_TREE_ATTR, libc::SYS_move_mount, libc::SYS_mount_setattr,
    libc::SYS_fsopen, libc::SYS_fsconfig, libc::SYS_fsmount, libc::SYS_fspick, libc::SYS_open_by_handle_at,
    // These reach the user's keyrings and the kernel's log, which no namespace hides.
    libc::SYS_keyctl, libc::SYS_add_key, libc::SYS_request_key, libc::SYS_syslog,
    // These expose large parts of the kernel that ordinary work does not need. io_uring would also bypass this filter.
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

pub struct Denylist {
    /// These fail with EPERM.
    pub refused: Rules,
    /// These fail with ENOSYS, so that the caller falls back on an older call.
    pub absent: Vec<libc::c_long>,
}

impl Denylist {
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
        // `clone3` passes its flags in memory, where a filter can't read them.
        Ok(Self { refused, absent: vec![libc::SYS_clone3] })
    }

    pub fn apply(self) -> Result<(), seccompiler::Error> {
        seccompiler::apply_filter(&self.compile(&[])?)
    }

    /// Compiles a filter that also sends the `notified` calls to a listener. One filter installs twice as fast as two.
    pub fn compile(self, notified: &[libc::c_long]) -> Result<BpfProgram, BackendError> {
        let (always, sometimes): (Rules, Rules) = self.refused.into_iter().partition(|(_, rules)| rules.is_empty());
        let mut program = compile(sometimes, SeccompAction::Errno(libc::EPERM.unsigned_abs()))?;
        // The last instruction allows every other call. Ours replace it, so they run after the architecture check.
        program.pop();
        let mut actions: BTreeMap<_, _> = notified.iter().map(|&call| (call, libc::SECCOMP_RET_USER_NOTIF)).collect();
        actions.extend(always.into_keys().map(|call| (call, fail_with(libc::EPERM))));
        actions.extend(self.absent.into_iter().map(|call| (call, fail_with(libc::ENOSYS))));
        program.extend(by_number(&Vec::from_iter(actions)));
        Ok(program)
    }
}

pub fn failure(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::Confine { layer: "seccomp", cause: cause.into() }
}

/// Compiles a filter that takes `action` on `rules` and allows all other calls. It kills a process that makes a call
/// with another architecture's convention.
pub fn compile(rules: Rules, action: SeccompAction) -> Result<BpfProgram, BackendError> {
    SeccompFilter::new(rules, SeccompAction::Allow, action, std::env::consts::ARCH.try_into()?)?.try_into()
}

/// The index of an argument, a comparison, and the value to compare with.
pub type Condition = (u8, SeccompCmpOp, libc::c_int);

pub fn has(argument: u8, flags: libc::c_int) -> Condition {
    masked(argument, flags, flags)
}

pub fn masked(argument: u8, mask: libc::c_int, value: libc::c_int) -> Condition {
    (argument, SeccompCmpOp::MaskedEq(mask.cast_unsigned().into()), value)
}

/// Makes a rule that matches if all `conditions` hold. It compares 32 bits, which is all that the kernel reads here.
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

fn fail_with(errno: libc::c_int) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno.unsigned_abs()
}

/// Generates the end of a filter, which takes the action that `actions` has for a call's number and allows all other
/// calls. `actions` must be sorted. seccompiler can't do this, since it has one action for a whole filter.
///
/// The kernel runs a new filter once for every call number, at each launch. To make that fast, the numbers are in
/// groups, and one comparison skips a whole group.
fn by_number(actions: &[(libc::c_long, u32)]) -> BpfProgram {
    const GROUP: usize = 6;
    let step = |code: u32, jt, jf, k| sock_filter { code: code as u16, jt, jf, k };
    let jump =
        |test: u32, number, if_true, if_false| step(libc::BPF_JMP | test | libc::BPF_K, if_true, if_false, number);
    let finish = |action| step(libc::BPF_RET | libc::BPF_K, 0, 0, action);
    let load_number = step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0);
    // Calls of the x32 ABI have other numbers, and would bypass every rule.
    let mut program = vec![load_number, jump(libc::BPF_JGE, X32_BIT, 0, 1), finish(fail_with(libc::ENOSYS))];
    for group in actions.chunks(GROUP) {
        let highest = group.last().map_or(0, |&(call, _)| call as u32);
        program.push(jump(libc::BPF_JGT, highest, 2 * group.len() as u8 + 1, 0));
        program
            .extend(group.iter().flat_map(|&(call, action)| [jump(libc::BPF_JEQ, call as u32, 0, 1), finish(action)]));
        program.push(finish(libc::SECCOMP_RET_ALLOW));
    }
    program.push(finish(libc::SECCOMP_RET_ALLOW));
    program
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs the instructions that [`by_number`] generates, as the kernel would.
    fn action_for(program: &[sock_filter], number: u32) -> u32 {
        let mut at = 1;
        loop {
            let sock_filter { code, jt, jf, k } = program[at];
            let holds = match u32::from(code) {
                libc::BPF_RET => return k,
                code if code == libc::BPF_JMP | libc::BPF_JEQ => number == k,
                code if code == libc::BPF_JMP | libc::BPF_JGT => number > k,
                _ => number >= k,
            };
            at += 1 + usize::from(if holds { jt } else { jf });
        }
    }

    #[test]
    fn every_number_gets_its_own_action_and_no_other() {
        let actions: BTreeMap<_, _> = REFUSED.iter().map(|&call| (call, fail_with(call as libc::c_int))).collect();
        let program = by_number(&Vec::from_iter(actions.clone()));
        for number in 0..1000 {
            let expected = actions.get(&number.into()).copied().unwrap_or(libc::SECCOMP_RET_ALLOW);
            assert_eq!(action_for(&program, number), expected, "{number}");
            assert_eq!(action_for(&program, number | X32_BIT), fail_with(libc::ENOSYS), "{number}");
        }
    }
}
