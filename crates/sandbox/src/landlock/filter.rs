//! What seccomp must add when no namespace stands between the box and the host.

use libc::{c_int, c_long};
use seccompiler::SeccompCmpOp::{Eq, Ne};

use super::{file_calls, process_calls};
use crate::linux::ruleset::{GOVERNS_SIGNALS, GOVERNS_SOCKETS, GOVERNS_TRUNCATE};
use crate::linux::seccomp::{Refusals, Rules, any, has, masked, rule};

/// The host's shared memory and queues, which have no path for Landlock to judge.
#[rustfmt::skip]
const SHARED_WITH_HOST: [c_long; 13] = [
    libc::SYS_shmget, libc::SYS_shmat, libc::SYS_shmctl, libc::SYS_semget, libc::SYS_semop, libc::SYS_semtimedop,
    libc::SYS_semctl, libc::SYS_msgget, libc::SYS_msgsnd, libc::SYS_msgrcv, libc::SYS_msgctl,
    libc::SYS_mq_open, libc::SYS_mq_unlink,
];

/// `setxattrat`, `getxattrat`, `removexattrat` and `file_setattr`, which have these numbers on every architecture,
/// and `openat2`, whose flags a filter can't see.
const NEWER_FILE_CALLS: [c_long; 5] = [463, 464, 466, 469, libc::SYS_openat2];

/// The ioctls that change a file through a read-only descriptor, by their low 16 bits: flags, version, project,
/// encryption and verity, and Btrfs's making and removing of subvolumes.
const FILE_IOCTLS: [c_int; 13] =
    [0x6602, 0x6604, 0x7602, 0x5820, 0x6613, 0x6685, 0x9401, 0x940e, 0x940f, 0x9417, 0x9418, 0x941a, 0x943f];

/// These choose who gets a signal for a descriptor, and which, by way of the caller's memory.
const F_SETSIG: c_int = 10;
const F_SETOWN_EX: c_int = 15;
const OWNER_IOCTLS: [c_int; 2] = [0x8901, 0x8902];

#[cfg(target_arch = "x86_64")]
const OPENS: &[(c_long, u8)] = &[(libc::SYS_openat, 2), (libc::SYS_open, 1)];
#[cfg(not(target_arch = "x86_64"))]
const OPENS: &[(c_long, u8)] = &[(libc::SYS_openat, 2)];

pub fn refusals(abi: i32) -> Result<Refusals, seccompiler::Error> {
    let Refusals { mut refused, mut absent } = Refusals::common()?;
    refused.extend(SHARED_WITH_HOST.map(|call| (call, Vec::new())));
    absent.extend(NEWER_FILE_CALLS);
    let mut refuse = |call, rules: Vec<_>| refused.entry(call).or_default().extend(rules);
    refuse(libc::SYS_ioctl, any(FILE_IOCTLS.map(|request| rule([masked(1, 0xffff, request)])))?);
    // If init were gone, a listener of the box's own would get its calls, and could let them all through.
    refuse(libc::SYS_seccomp, any([rule([has(1, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as c_int)])])?);
    // This flag connects with no `connect`.
    for (call, flags) in [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)] {
        refuse(call, any([rule([has(flags, libc::MSG_FASTOPEN)])])?);
    }
    // Init's group must hold init alone, so that the box's groups can be signalled whole.
    refuse(libc::SYS_setpgid, any([rule([(1, Eq, nix::unistd::getppid().as_raw())])])?);
    for &(call, flags) in OPENS {
        // An open for neither reading nor writing needs no right, and serves for ioctls.
        refuse(call, any([rule([has(flags, libc::O_ACCMODE)])])?);
        if abi < GOVERNS_TRUNCATE {
            refuse(call, any([rule([masked(flags, libc::O_ACCMODE | libc::O_TRUNC, libc::O_TRUNC)])])?);
        }
    }
    if abi < GOVERNS_SIGNALS {
        absent.push(libc::SYS_pidfd_send_signal);
        refuse(libc::SYS_fcntl, any([F_SETSIG, F_SETOWN_EX].map(|command| rule([(1, Eq, command)])))?);
        refuse(libc::SYS_ioctl, any(OWNER_IOCTLS.map(|request| rule([(1, Eq, request)])))?);
    }
    if abi < GOVERNS_SOCKETS {
        // A datagram socket can send to any of the host's, even if it is one of a pair.
        refuse(libc::SYS_socketpair, any([libc::SOCK_DGRAM, libc::SOCK_RAW].map(|kind| rule([masked(1, 0xf, kind)])))?);
    }
    Ok(Refusals { refused, absent })
}

pub fn handed_to_init(abi: i32) -> Result<Rules, seccompiler::Error> {
    let changes = file_calls::CALLS
        .iter()
        .map(|(call, ..)| *call)
        .filter(|&call| call != libc::SYS_truncate || abi < GOVERNS_TRUNCATE);
    let mut rules: Rules =
        changes.chain([libc::SYS_connect, libc::SYS_bind, libc::SYS_listen]).map(|call| (call, Vec::new())).collect();
    rules.insert(libc::SYS_socket, any([rule([(0, Ne, libc::AF_NETLINK)])])?);
    rules.insert(libc::SYS_ioctl, any([rule([(1, Eq, libc::TIOCGPTPEER as c_int)])])?);
    rules.extend(
        [libc::SYS_getxattr, libc::SYS_lgetxattr, libc::SYS_setpriority, libc::SYS_ioprio_set]
            .map(|call| (call, Vec::new())),
    );
    rules.insert(libc::SYS_prctl, any([rule([(0, Eq, libc::PR_SET_DUMPABLE), (1, Eq, 0)])])?);
    for call in process_calls::ADJUSTING {
        rules.insert(call, any([rule([(0, Ne, 0)])])?);
    }
    if abi < GOVERNS_SIGNALS {
        rules.extend(process_calls::SENDING.into_iter().chain([libc::SYS_kill]).map(|call| (call, Vec::new())));
        rules.insert(libc::SYS_fcntl, any([rule([(1, Eq, libc::F_SETOWN)])])?);
    }
    Ok(rules)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::linux::ruleset::FIRST_USABLE;
    use crate::linux::trace;

    #[test]
    fn a_trace_lets_through_no_call_that_init_must_decide() {
        let traced = trace::calls();
        for abi in FIRST_USABLE..=GOVERNS_SOCKETS {
            let shared: Vec<_> =
                handed_to_init(abi).unwrap().into_keys().filter(|call| traced.contains_key(call)).collect();
            assert_eq!(shared, [0; 0], "ABI {abi}");
        }
    }
}
