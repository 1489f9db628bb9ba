//! Finds the servers that listen in a box's own network, and that the host therefore can't reach.

use std::collections::BTreeSet;
use std::net::IpAddr;

use procfs_core::net::{TcpNetEntries, TcpState};
use procfs_core::{ExplicitSystemInfo, FromReadSI};
use rustix::process::Pid;

/// From here on, the kernel hands out ports to servers that ask for any, as those of tests do.
const FIRST_EPHEMERAL: u16 = 32768;

pub fn ports(init: Pid) -> BTreeSet<u16> {
    let is_little_endian = cfg!(target_endian = "little");
    let system = ExplicitSystemInfo { boot_time_secs: 0, ticks_per_second: 100, page_size: 4096, is_little_endian };
    let read = |name| TcpNetEntries::from_file(format!("/proc/{}/net/{name}", init.as_raw_nonzero()), &system);
    // The proxy's listeners for hosts are on other loopback addresses.
    let is_usual =
        |address: IpAddr| address.is_unspecified() || address.is_ipv6() || address == IpAddr::from([127, 0, 0, 1]);
    let sockets = ["tcp", "tcp6"].into_iter().flat_map(read).flat_map(|entries| entries.0);
    let addresses = sockets.filter(|socket| socket.state == TcpState::Listen).map(|socket| socket.local_address);
    addresses.filter(|it| is_usual(it.ip()) && it.port() < FIRST_EPHEMERAL).map(|address| address.port()).collect()
}
