//! The system calls that no crate wraps safely. All `unsafe` code is here.
#![allow(unsafe_code)]

mod linux;
mod process;
mod signals;

pub use linux::{MountFlags, bring_up_loopback, erase_arguments, landlock_abi, set_mount_flags};
pub use process::{close_all_but, fork, fork_into_namespaces};
pub use signals::{Caught, Signals, is_ignored, take_default_action};

fn checked(result: libc::c_long) -> std::io::Result<libc::c_long> {
    if result < 0 { Err(std::io::Error::last_os_error()) } else { Ok(result) }
}
