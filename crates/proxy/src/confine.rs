//! Confines the proxy's process on Linux, in case a box finds a fault in it. Landlock and seccomp each keep it from
//! reading or writing any file and from running any program. It can still make TCP connections, which is its job.

use std::collections::BTreeMap;
use std::io;

use landlock::{ABI, Access, AccessFs, Ruleset, RulesetAttr, Scope};
use libc::{c_int, c_long};
use rustix::process::DumpableBehavior;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// The calls that are allowed with any arguments. None of them takes a path to open.
#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Descriptors that are open already.
    libc::SYS_read, libc::SYS_readv, libc::SYS_write, libc::SYS_writev, libc::SYS_close, libc::SYS_pipe2,
    libc::SYS_splice, libc::SYS_recvfrom, libc::SYS_recvmsg, libc::SYS_sendto, libc::SYS_sendmsg,
    libc::SYS_accept4, libc::SYS_bind, libc::SYS_connect, libc::SYS_shutdown,
    libc::SYS_getsockname, libc::SYS_getpeername, libc::SYS_getsockopt, libc::SYS_setsockopt,
    // Waiting.
    libc::SYS_epoll_ctl, libc::SYS_epoll_pwait, libc::SYS_epoll_pwait2, libc::SYS_futex, libc::SYS_sched_yield,
    libc::SYS_restart_syscall, libc::SYS_ppoll,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
    // Memory, time and random numbers.
    libc::SYS_brk, libc::SYS_munmap, libc::SYS_mremap, libc::SYS_madvise, libc::SYS_clock_gettime,
    libc::SYS_gettimeofday, libc::SYS_getrandom,
    // Ending.
    libc::SYS_rt_sigaction, libc::SYS_rt_sigprocmask, libc::SYS_rt_sigreturn, libc::SYS_sigaltstack,
    libc::SYS_getpid, libc::SYS_gettid, libc::SYS_exit, libc::SYS_exit_group,
];

/// The process must have one thread.
pub fn apply() -> io::Result<()> {
    rustix::thread::set_name(c"ralph-box-proxy")?;
    // A core file would hold the secrets, and so would the memory that another process of the user's could read.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    sys::capabilities::drop_all()?;
    apply_landlock().map_err(io::Error::other)?;
    apply_seccomp()
}

/// A ruleset with no rule denies every access that the kernel can govern. Without Landlock, seccomp is enough.
fn apply_landlock() -> Result<(), landlock::RulesetError> {
    let ruleset = Ruleset::default().handle_access(AccessFs::from_all(ABI::V9))?;
    let has_scopes = sys::landlock_abi() >= ABI::V6 as i32;
    let ruleset = if has_scopes { ruleset.scope(Scope::from_all(ABI::V9))? } else { ruleset };
    ruleset.create()?.restrict_self().map(drop)
}

fn apply_seccomp() -> io::Result<()> {
    seccompiler::apply_filter(&filter().map_err(io::Error::other)?).map_err(io::Error::other)
}

/// Any call that is not listed fails with EPERM.
fn filter() -> Result<BpfProgram, BackendError> {
    const ALL_BITS: c_int = -1;
    let mut rules: BTreeMap<c_long, Vec<SeccompRule>> = ALLOWED.iter().map(|&call| (call, Vec::new())).collect();
    let tcp = |family| rule(&[(0, ALL_BITS, family), (1, 0xf, libc::SOCK_STREAM), (2, ALL_BITS, 0)]);
    // Netlink tells this machine's own addresses. A Unix socket could reach a service that runs programs.
    let netlink = rule(&[(0, ALL_BITS, libc::AF_NETLINK), (2, ALL_BITS, libc::NETLINK_ROUTE)])?;
    rules.insert(libc::SYS_socket, vec![tcp(libc::AF_INET)?, tcp(libc::AF_INET6)?, netlink]);
    let commands =
        [libc::F_GETFD, libc::F_SETFD, libc::F_GETFL, libc::F_SETFL, libc::F_DUPFD_CLOEXEC, libc::F_SETPIPE_SZ];
    let commands = commands.into_iter().map(|command| rule(&[(1, ALL_BITS, command)]));
    rules.insert(libc::SYS_fcntl, commands.collect::<Result<_, _>>()?);
    rules.insert(libc::SYS_ioctl, vec![rule(&[(1, ALL_BITS, libc::FIONBIO as c_int)])?]);
    rules.insert(libc::SYS_prlimit64, vec![rule(&[(0, ALL_BITS, 0)])?]);
    for call in [libc::SYS_mmap, libc::SYS_mprotect] {
        rules.insert(call, vec![rule(&[(2, libc::PROT_EXEC, 0)])?]);
    }
    let refusal = SeccompAction::Errno(libc::EPERM.unsigned_abs());
    SeccompFilter::new(rules, refusal, SeccompAction::Allow, std::env::consts::ARCH.try_into()?)?.try_into()
}

/// Each condition is an argument's place, a mask, and the value that the masked argument must have.
fn rule(conditions: &[(u8, c_int, c_int)]) -> Result<SeccompRule, BackendError> {
    let condition = |&(argument, mask, value): &(u8, c_int, c_int)| {
        let test = SeccompCmpOp::MaskedEq(mask.cast_unsigned().into());
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value.cast_unsigned().into())
    };
    SeccompRule::new(conditions.iter().map(condition).collect::<Result<_, _>>()?)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use super::*;

    /// Whether a thread can read a file, write one and run a program after `confine`, which binds only that thread.
    fn abilities(confine: fn()) -> [bool; 3] {
        let folder = tempfile::tempdir().unwrap();
        let (old, new) = (folder.path().join("old"), folder.path().join("new"));
        fs::write(&old, "text").unwrap();
        let attempt = move || {
            confine();
            [fs::read(old).is_ok(), fs::write(new, "text").is_ok(), Command::new("/bin/true").status().is_ok()]
        };
        std::thread::spawn(attempt).join().unwrap()
    }

    #[test]
    fn landlock_and_seccomp_each_keep_the_proxy_from_files_and_programs() {
        assert_eq!(abilities(|| ()), [true; 3]);
        assert_eq!(abilities(|| apply_seccomp().unwrap()), [false; 3]);
        assert_eq!(abilities(|| apply_landlock().unwrap()), [sys::landlock_abi() == 0; 3]);
    }
}
