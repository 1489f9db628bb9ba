//! System calls that no crate wraps safely, and file access that follows no symlink. All `unsafe` code is here.
//!
//! This crate is a part of the `ralph-box` program and not an API. Anything in it may change in any release.

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod abort;
#[cfg(target_os = "linux")]
pub mod capabilities;
mod channel;
pub mod disk;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "macos")]
mod macos;
#[cfg(target_os = "linux")]
mod notify;
mod process;
mod signals;

pub use abort::ExecOnAbort;
pub use channel::Channel;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
pub use linux::use_built_in_name_services;
#[cfg(target_os = "linux")]
pub use linux::{
    MountFlags, bind_to_loopback, bring_up_loopback, erase_arguments, landlock_abi, set_mount_flags,
    set_receive_low_water, unshare_namespaces,
};
#[cfg(target_os = "macos")]
pub use macos::{all_processes, may_look_up, memory_and_threads, parent_and_group};
#[cfg(target_os = "linux")]
pub use notify::{Listener, Notification, Response};
#[cfg(target_os = "linux")]
pub use process::fork_into_namespaces;
pub use process::{close_all_but, duplicate_inherited, fork, note_start, own_binary};
pub use signals::{Caught, Signals, ignore, is_ignored, take_default_action};

fn checked(result: libc::c_long) -> std::io::Result<libc::c_long> {
    if result < 0 { Err(std::io::Error::last_os_error()) } else { Ok(result) }
}
