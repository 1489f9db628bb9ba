//! System calls that only Linux has.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;

use procfs_core::FromRead;
use procfs_core::process::Stat;
pub use rustix::mount::MountAttrFlags as MountFlags;
use rustix::net::{AddressFamily, SocketType};
use rustix::thread::UnshareFlags;

use super::checked;

/// Adds `flags` to a mount. With `recursive`, it also adds them to the mounts beneath it.
pub fn set_mount_flags(mount: impl AsFd, flags: MountFlags, recursive: bool) -> io::Result<()> {
    let change = libc::mount_attr { attr_set: flags.bits().into(), attr_clr: 0, propagation: 0, userns_fd: 0 };
    let at = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let fd = mount.as_fd().as_raw_fd();
    // SAFETY: the path and `change` outlive the call, which only reads them, and the size is `change`'s.
    checked(unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), at, &raw const change, size_of_val(&change))
    })
    .map(drop)
}

/// Moves this thread to new network, IPC, UTS and cgroup namespaces.
pub fn unshare_namespaces() -> io::Result<()> {
    let flags = UnshareFlags::NEWNET | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS | UnshareFlags::NEWCGROUP;
    // SAFETY: only unsharing the table of descriptors can invalidate what other threads own.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags) }?)
}

/// Brings up `lo`, and adds 127.0.0.2. With only 127.0.0.1, the C library assumes no IPv4 and resolves no names.
pub fn bring_up_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let configure = |name: &str, action, ifr_ifru| {
        let mut request = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru };
        request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(slot, character)| *slot = character as libc::c_char);
        // SAFETY: both actions only read one `ifreq`, and of its union only the member that is set for them.
        checked(unsafe { libc::ioctl(socket.as_raw_fd(), action, &raw const request) }.into()).map(drop)
    };
    configure("lo", libc::SIOCSIFFLAGS, libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as libc::c_short })?;
    // A `sockaddr_in` holds two bytes of port and then the address.
    let sa_data = [0, 0, 127, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0];
    let ifru_addr = libc::sockaddr { sa_family: libc::AF_INET as libc::sa_family_t, sa_data };
    configure("lo:1", libc::SIOCSIFADDR, libc::__c_anonymous_ifr_ifru { ifru_addr })
}

/// Binds a new socket to the loopback interface. Only a process with a capability can undo that.
pub fn bind_to_loopback(socket: impl AsFd) -> Result<(), rustix::io::Errno> {
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel reads the two bytes of the name, which outlive the call.
    let result = unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_BINDTODEVICE, c"lo".as_ptr().cast(), 2) };
    checked(result.into()).map(drop).map_err(|_| rustix::io::Errno::PERM)
}

/// Sets how many bytes a TCP socket must hold before it is reported as readable (`SO_RCVLOWAT`).
pub fn set_receive_low_water(socket: impl AsFd, bytes: i32) -> std::io::Result<()> {
    let (fd, value) = (socket.as_fd().as_raw_fd(), (&raw const bytes).cast());
    // SAFETY: the kernel reads the four bytes of the number, which outlive the call.
    checked(unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, 4) }.into()).map(drop)
}

/// Returns the kernel's Landlock ABI version, or 0 if it has no Landlock. A process and its forks get one answer.
pub fn landlock_abi() -> i32 {
    const ASK_VERSION: u32 = 1;
    /// A `landlock_ruleset_attr` that scopes abstract sockets and signals, and handles no access.
    const SCOPES: [u64; 3] = [0, 0, 0b11];
    static ABI: OnceLock<i32> = OnceLock::new();
    // SAFETY: the kernel reads only the given slice. Without the flag it returns a new descriptor, which we close.
    *ABI.get_or_init(|| unsafe {
        let version = libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, ASK_VERSION).max(0) as i32;
        // Some kernels of RHEL 9 report version 6, but refuse the scopes that it added.
        match checked(libc::syscall(libc::SYS_landlock_create_ruleset, SCOPES.as_ptr(), size_of_val(&SCOPES), 0u32)) {
            Ok(ruleset) => drop(OwnedFd::from_raw_fd(ruleset as i32)),
            Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => return version.min(5),
            Err(_) => {}
        }
        version
    })
}

/// Overwrites what /proc shows as this process's arguments and environment. The process must have one thread.
pub fn erase_arguments() -> io::Result<()> {
    let stat = Stat::from_read(std::fs::read("/proc/self/stat")?.as_slice()).map_err(io::Error::other)?;
    let bounds = [stat.arg_start, stat.arg_end, stat.env_start, stat.env_end].map(|at| at.unwrap_or(0) as usize);
    if bounds.contains(&0) || !bounds.is_sorted() {
        return Err(io::ErrorKind::InvalidData.into());
    }
    for (range, title) in bounds.chunks_exact(2).zip(["ralph-box", ""]) {
        // SAFETY: the kernel reports these ranges of our own stack. Rust holds only copies of the strings there, and
        // the last byte stays zero, so C's pointers into them still point at terminated strings.
        let bytes = unsafe {
            std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut::<u8>(range[0]), range[1] - range[0])
        };
        bytes.fill(0);
        bytes.iter_mut().rev().skip(1).rev().zip(title.bytes()).for_each(|(byte, character)| *byte = character);
    }
    Ok(())
}

/// Keeps a static binary from loading the system's NSS modules, which were built for another C library.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
pub fn use_built_in_name_services() {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const libc::c_char, services: *const libc::c_char) -> libc::c_int;
    }
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        // SAFETY: the declaration matches glibc's nss.h. It only reads the two strings, and no other thread exists yet.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
