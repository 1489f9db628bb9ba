//! The system calls that no crate wraps safely. All `unsafe` code is here.
#![allow(unsafe_code)]

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "macos")]
mod macos;
#[cfg(target_os = "linux")]
mod notify;
mod process;
mod signals;

#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
pub use linux::use_built_in_name_services;
#[cfg(target_os = "linux")]
pub use linux::{
    MountFlags, bind_to_loopback, bring_up_loopback, erase_arguments, landlock_abi, set_mount_flags, unshare_namespaces,
};
#[cfg(target_os = "macos")]
pub use macos::{all_processes, memory_and_threads, parent_and_group};
#[cfg(target_os = "linux")]
pub use notify::{Answer, Call, Listener};
#[cfg(target_os = "linux")]
pub use process::fork_into_namespaces;
pub use process::{close_all_but, fork};
pub use signals::{Caught, Signals, is_ignored, take_default_action};

fn checked(result: libc::c_long) -> std::io::Result<libc::c_long> {
    if result < 0 { Err(std::io::Error::last_os_error()) } else { Ok(result) }
}
