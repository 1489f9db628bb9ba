//! The additional seccomp rules that a box needs when no namespace separates it from the host.

use libc::{c_int, c_long};
use seccompiler::SeccompCmpOp::{Eq, Ne};

use super::{file_calls, process_calls};
use crate::linux::ruleset::{ABI_SIGNALS, ABI_TRUNCATE, ABI_UNIX_SOCKETS};
use crate::linux::seccomp::{Denylist, Rules, any, has, masked, rule};

/// These reach the host's shared memory, semaphores and queues, which have no path for Landlock to check.
#[rustfmt::skip]
const SHARED_WITH_HOST: [c_long; 13] = [
    libc::SYS_shmget, libc::SYS_shmat, libc::SYS_shmctl, libc::SYS_semget, libc::SYS_semop, libc::SYS_semtimedop,
    libc::SYS_semctl, libc::SYS_msgget, libc::SYS_msgsnd, libc::SYS_msgrcv, libc::SYS_msgctl,
    libc::SYS_mq_open, libc::SYS_mq_unlink,
];

/// The numbers are those of `setxattrat`, `getxattrat`, `removexattrat` and `file_setattr` on every architecture. Init
/// does not emulate them. `openat2` is listed because a filter can't read its flags.
const NEWER_FILE_CALLS: [c_long; 5] = [463, 464, 466, 469, libc::SYS_openat2];

/// The low 16 bits of the ioctls that change a file through a read-only descriptor. They set flags, version, project,
/// encryption and verity, or create and remove Btrfs subvolumes.
const FILE_IOCTLS: [c_int; 13] =
    [0x6602, 0x6604, 0x7602, 0x5820, 0x6613, 0x6685, 0x9401, 0x940e, 0x940f, 0x9417, 0x9418, 0x941a, 0x943f];

/// These choose the signal for a descriptor's events, or pass its recipient in memory, where a filter can't read it.
const F_SETSIG: c_int = 10;
const F_SETOWN_EX: c_int = 15;
const OWNER_IOCTLS: [c_int; 2] = [0x8901, 0x8902];

#[cfg(target_arch = "x86_64")]
const OPENS: &[(c_long, u8)] = &[(libc::SYS_openat, 2), (libc::SYS_open, 1)];
#[cfg(not(target_arch = "x86_64"))]
const OPENS: &[(c_long, u8)] = &[(libc::SYS_openat, 2)];

pub fn denylist(abi: i32) -> Result<Denylist, seccompiler::Error> {
    let Denylist { mut refused, mut absent } = Denylist::common()?;
    refused.extend(SHARED_WITH_HOST.map(|call| (call, Vec::new())));
    absent.extend(NEWER_FILE_CALLS);
    let mut refuse = |call, rules: Vec<_>| refused.entry(call).or_default().extend(rules);
    refuse(libc::SYS_ioctl, any(FILE_IOCTLS.map(|request| rule([masked(1, 0xffff, request)])))?);
    // If init died, a listener that the box had installed would receive init's calls, and could allow them all.
    refuse(libc::SYS_seccomp, any([rule([has(1, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as c_int)])])?);
    // With this flag, sending opens a connection without a call to `connect`.
    for (call, flags) in [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)] {
        refuse(call, any([rule([has(flags, libc::MSG_FASTOPEN)])])?);
    }
    // No process may join init's process group, so that init can signal each of the box's groups as a whole.
    refuse(libc::SYS_setpgid, any([rule([(1, Eq, nix::unistd::getppid().as_raw())])])?);
    for &(call, flags) in OPENS {
        // Landlock does not check an open for neither reading nor writing, but its descriptor still works for ioctls.
        refuse(call, any([rule([has(flags, libc::O_ACCMODE)])])?);
        if abi < ABI_TRUNCATE {
            refuse(call, any([rule([masked(flags, libc::O_ACCMODE | libc::O_TRUNC, libc::O_TRUNC)])])?);
        }
    }
    if abi < ABI_SIGNALS {
        absent.push(libc::SYS_pidfd_send_signal);
        refuse(libc::SYS_fcntl, any([F_SETSIG, F_SETOWN_EX].map(|command| rule([(1, Eq, command)])))?);
        refuse(libc::SYS_ioctl, any(OWNER_IOCTLS.map(|request| rule([(1, Eq, request)])))?);
    }
    if abi < ABI_UNIX_SOCKETS {
        // A datagram socket can send to any socket of the host, even if it was created as one of a pair.
        refuse(libc::SYS_socketpair, any([libc::SOCK_DGRAM, libc::SOCK_RAW].map(|kind| rule([masked(1, 0xf, kind)])))?);
    }
    Ok(Denylist { refused, absent })
}

pub fn notified_calls(abi: i32) -> Result<Rules, seccompiler::Error> {
    let changes = file_calls::CALLS
        .iter()
        .map(|(call, ..)| *call)
        .filter(|&call| call != libc::SYS_truncate || abi < ABI_TRUNCATE);
    let mut rules: Rules =
        changes.chain([libc::SYS_connect, libc::SYS_bind, libc::SYS_listen]).map(|call| (call, Vec::new())).collect();
    rules.insert(libc::SYS_socket, any([rule([(0, Ne, libc::AF_NETLINK)])])?);
    rules.insert(libc::SYS_ioctl, any([rule([(1, Eq, libc::TIOCGPTPEER as c_int)])])?);
    rules.extend(
        [libc::SYS_getxattr, libc::SYS_lgetxattr, libc::SYS_setpriority, libc::SYS_ioprio_set]
            .map(|call| (call, Vec::new())),
    );
    rules.insert(libc::SYS_prctl, any([rule([(0, Eq, libc::PR_SET_DUMPABLE), (1, Eq, 0)])])?);
    for call in process_calls::SCHEDULING_CALLS {
        rules.insert(call, any([rule([(0, Ne, 0)])])?);
    }
    if abi < ABI_SIGNALS {
        rules.extend(process_calls::SIGNAL_CALLS.into_iter().chain([libc::SYS_kill]).map(|call| (call, Vec::new())));
        rules.insert(libc::SYS_fcntl, any([rule([(1, Eq, libc::F_SETOWN)])])?);
    }
    Ok(rules)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::linux::ruleset::ABI_MINIMUM;
    use crate::linux::trace;

    #[test]
    fn a_trace_lets_through_no_call_that_init_must_decide() {
        let traced = trace::calls();
        for abi in ABI_MINIMUM..=ABI_UNIX_SOCKETS {
            let shared: Vec<_> =
                notified_calls(abi).unwrap().into_keys().filter(|call| traced.contains_key(call)).collect();
            assert_eq!(shared, [0; 0], "ABI {abi}");
        }
    }
}
