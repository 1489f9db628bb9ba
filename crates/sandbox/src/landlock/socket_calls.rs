//! Handles the socket calls of a box that shares the host's network. The box may listen only on the loopback. It may
//! connect only to the proxy, to the ports and socket files that the user allowed, and to its own listeners.
//!
//! Init creates each socket, and keeps a copy until it is connected or listens. Getting a copy later would need
//! `pidfd_getfd`, which Docker forbids.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use policy::{Host, Network, PREAMBLE, Target};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use sys::{Channel, Response, disk};

use super::plan::EnforcedRules;
use crate::linux::caller::Caller;
use crate::linux::proc_files::{inodes_open_in, is_open, listeners_on};
use crate::no_namespaces::RunSetup;
use crate::{Event, processes};

/// The most refusals that one run reports.
const MAX_REPORTS: usize = 100;

pub struct SocketBroker {
    /// The addresses on the host's loopback that the box may reach, which are the proxy's and the allowed ones.
    allowed: BTreeSet<SocketAddr>,
    proxy_port: u16,
    /// What init sends first on each connection to the proxy, so that programs in the box need no password.
    preamble: Vec<u8>,
    enforced: Arc<EnforcedRules>,
    reports: Channel,
    table: Mutex<SocketTable>,
}

/// What init knows about the box's sockets. A socket is identified by its inode number.
#[derive(Default)]
struct SocketTable {
    /// Init's copy of each socket that is not yet in use, with the id of the process that has the socket.
    held: HashMap<u64, (Arc<OwnedFd>, i32)>,
    listeners: HashSet<u64>,
    /// The box's listeners with abstract names. The kernel has separate names for each type of socket.
    abstract_names: HashMap<(SocketType, Vec<u8>), u64>,
    /// The socket files that the box listens on, by device and inode. They are held open so no inode is reused.
    files: HashMap<(u64, u64), OwnedFd>,
    reported: HashSet<SocketAddr>,
}

impl SocketTable {
    /// Whether the table has used its share of descriptors. Init needs the rest in order to end the box.
    fn is_full(&self) -> bool {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
        (self.held.len() + self.files.len()) as u64 >= limit / 4
    }
}

enum Address {
    Internet(SocketAddr),
    File(Vec<u8>),
    Abstract(Vec<u8>),
}

impl SocketBroker {
    pub fn new(network: &Network, setup: &RunSetup, enforced: Arc<EnforcedRules>, reports: Channel) -> Self {
        let (mut allowed, proxy_port) = (network.loopback(), setup.proxy_port);
        let preamble = [&[PREAMBLE, setup.credentials.len() as u8], setup.credentials.as_bytes()].concat();
        allowed.insert((Ipv4Addr::LOCALHOST, proxy_port).into());
        Self { allowed, proxy_port, preamble, enforced, reports, table: Mutex::default() }
    }

    /// Answers `socket`. It allows only types that must connect before they send, so that init sees every peer.
    pub fn create(&self, caller: &Caller) -> Result<Response, Errno> {
        let flags = SocketFlags::from_bits_retain(caller.int(1).cast_unsigned() & !0xf);
        let (family, kind) = match (caller.int(0), caller.int(1) & 0xf, caller.int(2)) {
            (libc::AF_UNIX, libc::SOCK_STREAM, _) => (AddressFamily::UNIX, SocketType::STREAM),
            (libc::AF_UNIX, libc::SOCK_SEQPACKET, _) => (AddressFamily::UNIX, SocketType::SEQPACKET),
            (libc::AF_INET, libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => (AddressFamily::INET, SocketType::STREAM),
            (libc::AF_INET6, libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => (AddressFamily::INET6, SocketType::STREAM),
            // This is multipath TCP or a similar protocol. After this error, programs fall back on TCP.
            (_, libc::SOCK_STREAM, _) => return Err(Errno::PROTONOSUPPORT),
            _ => return Err(Errno::PERM),
        };
        let file = rustix::net::socket_with(family, kind, flags, None)?;
        if family != AddressFamily::UNIX {
            sys::bind_to_loopback(&file)?;
        }
        let (copy, owner) = (rustix::io::dup(&file)?, caller.field("status", "Tgid").ok_or(Errno::SRCH)?);
        // Pruning is slow, so it is done only once for many sockets.
        if self.table().held.len() % 64 == 63 || self.table().is_full() {
            self.prune_closed();
        }
        if self.table().is_full() {
            return Err(Errno::NFILE);
        }
        self.table().held.insert(rustix::fs::fstat(&file)?.st_ino, (Arc::new(copy), owner));
        Ok(Response::Descriptor { file, close_on_exec: flags.contains(SocketFlags::CLOEXEC) })
    }

    /// Answers `bind`. Any address is safe, because the socket is tied to the loopback and Landlock controls socket
    /// files. It prunes first, since our copy of a socket that the box has closed may still occupy the port.
    pub fn bind(&self) -> Result<Response, Errno> {
        self.prune_closed();
        Ok(Response::Proceed)
    }

    pub fn listen(&self, caller: &Caller) -> Result<Response, Errno> {
        let inode = inode_of(caller)?;
        // The lock is held throughout, so that no `connect` is checked before the new listener is recorded.
        let mut table = self.table();
        table.listeners.insert(inode);
        let Some((socket, _)) = table.held.remove(&inode) else { return Ok(Response::Proceed) };
        rustix::net::listen(&socket, caller.int(1))?;
        if let Ok(name) = SocketAddrUnix::try_from(rustix::net::getsockname(&socket)?) {
            if let Some(name) = name.abstract_name() {
                table.abstract_names.insert((sockopt::socket_type(&socket)?, name.to_vec()), inode);
            } else if let Some(file) = name.path_bytes().and_then(|path| self.file_of(&socket, caller, path)) {
                table.files.retain(|_, file| rustix::fs::fstat(file).is_ok_and(|stat| stat.st_nlink > 0));
                table.files.insert(identity(&file)?, file);
            }
        }
        Ok(Response::Done)
    }

    pub fn connect(&self, caller: &Caller) -> Result<Response, Errno> {
        let inode = inode_of(caller)?;
        // A socket that we no longer hold is connected already. Programs call `connect` again to get the result.
        let socket = self.table().held.get(&inode).ok_or(Errno::ISCONN)?.0.clone();
        let outcome = match read_address(caller)? {
            Address::Internet(address) => {
                let outcome = self.check(address).and_then(|()| rustix::net::connect(&socket, &address));
                if address.port() == self.proxy_port && matches!(outcome, Ok(()) | Err(Errno::INPROGRESS)) {
                    // On the loopback the connection is made at once, unless the proxy's queue is full.
                    let _ =
                        poll(&mut [PollFd::new(&socket, PollFlags::OUT)], Some(&Timespec { tv_sec: 10, tv_nsec: 0 }));
                    let _ = rustix::net::send(&socket, &self.preamble, rustix::net::SendFlags::NOSIGNAL);
                }
                outcome
            }
            Address::Abstract(name) => {
                let key = (sockopt::socket_type(&socket)?, name.clone());
                let listener = self.table().abstract_names.get(&key).copied();
                listener.filter(|&inode| is_open(inode)).ok_or(Errno::CONNREFUSED)?;
                rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(&name)?)
            }
            Address::File(path) => {
                let file = caller.locate(libc::AT_FDCWD, as_path(&path), true)?;
                let real_path = disk::real_path(&file)?;
                if !self.table().files.contains_key(&identity(&file)?) && !self.enforced.is_granted_by_name(&real_path)
                {
                    // In a writable folder the file is probably stale, and ECONNREFUSED makes programs replace it.
                    return Err(if self.enforced.is_writable(&real_path) { Errno::CONNREFUSED } else { Errno::ACCESS });
                }
                rustix::net::connect(&socket, &SocketAddrUnix::new(disk::path_of(&file))?)
            }
        };
        if matches!(outcome, Ok(()) | Err(Errno::INPROGRESS)) {
            self.table().held.remove(&inode);
        }
        outcome.map(|()| Response::Done)
    }

    pub fn holds_any(&self) -> bool {
        !self.table().held.is_empty()
    }

    /// Closes our copies of the sockets that the box has closed.
    pub fn prune_closed(&self) {
        let mut open: HashMap<i32, HashSet<u64>> = HashMap::new();
        let mut has =
            |process, inode: &u64| open.entry(process).or_insert_with(|| inodes_open_in(process)).contains(inode);
        let everyone = std::cell::LazyCell::new(processes::in_box);
        self.table().held.retain(|inode, (_, owner)| {
            // It may have been passed on to a child or a worker.
            has(*owner, inode)
                || everyone
                    .iter()
                    .find(|process| has(process.pid, inode))
                    .inspect(|holder| *owner = holder.pid)
                    .is_some()
        });
    }

    fn check(&self, address: SocketAddr) -> Result<(), Errno> {
        // The kernel treats 0.0.0.0 as the loopback address.
        let ip = Some(address.ip().to_canonical())
            .filter(|ip| *ip != Ipv4Addr::UNSPECIFIED)
            .unwrap_or(Ipv4Addr::LOCALHOST.into());
        let address = SocketAddr::new(ip, address.port());
        if self.allowed.contains(&address) {
            return Ok(());
        }
        let target = Target { host: Host::Address(ip), port: address.port() };
        if !ip.is_loopback() && ip != IpAddr::from([0_u16; 8]) {
            self.report(address, format!("refused a direct connection to {target}; without namespaces, a program must use the proxy variables"));
            return Err(Errno::NETUNREACH);
        }
        let listeners = listeners_on(address.port()).map_err(|_| Errno::NOBUFS)?;
        if listeners.iter().any(|inode| !self.table().listeners.contains(inode)) {
            // Only IPv4 is reported, because a program that is refused on ::1 tries 127.0.0.1 next.
            if ip.is_ipv4() {
                self.report(
                    address,
                    format!("refused {target}, a port of the host's; to allow it: {}", flag_for(&target)),
                );
            }
            return Err(Errno::CONNREFUSED);
        }
        if listeners.is_empty() { Err(Errno::CONNREFUSED) } else { Ok(()) }
    }

    /// Opens the socket file at `path`, if a test connection to it reaches `listener`. The box could have swapped it.
    fn file_of(&self, listener: &OwnedFd, caller: &Caller, path: &[u8]) -> Option<OwnedFd> {
        let file = caller.locate(libc::AT_FDCWD, as_path(path), false).ok()?;
        disk::real_path(&file).ok().filter(|real_path| self.enforced.is_writable(real_path))?;
        let probe = rustix::net::socket_with(
            AddressFamily::UNIX,
            sockopt::socket_type(listener).ok()?,
            SocketFlags::NONBLOCK,
            None,
        )
        .ok()?;
        rustix::net::connect(&probe, &SocketAddrUnix::new(disk::path_of(&file)).ok()?).ok()?;
        // The peer is the process that called `listen`, which is init for every listener of the box.
        getsockopt(&probe, PeerCredentials).ok().filter(|peer| peer.pid() == processes::own_pid())?;
        // No connection is pending here if the file belongs to another of the box's listeners.
        poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&Timespec::default()))
            .ok()
            .filter(|&ready| ready == 1)?;
        rustix::net::accept(listener).ok().map(|_| file)
    }

    fn report(&self, address: SocketAddr, message: String) {
        let mut table = self.table();
        if table.reported.len() < MAX_REPORTS && table.reported.insert(address) {
            self.reports.send_or_drop(&Event::Refused(message));
        }
    }

    fn table(&self) -> MutexGuard<'_, SocketTable> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn flag_for(target: &Target) -> String {
    let is_usual = target.host == Host::Address(Ipv4Addr::LOCALHOST.into());
    if is_usual { format!("--host-port {}", target.port) } else { format!("--allow {target}") }
}

fn inode_of(caller: &Caller) -> Result<u64, Errno> {
    let stat = rustix::fs::fstat(caller.descriptor(caller.int(0))?)?;
    if disk::type_of(&stat) == disk::FileType::Socket { Ok(stat.st_ino) } else { Err(Errno::NOTSOCK) }
}

fn identity(file: &OwnedFd) -> Result<(u64, u64), Errno> {
    rustix::fs::fstat(file).map(|stat| (stat.st_dev, stat.st_ino))
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn read_address(caller: &Caller) -> Result<Address, Errno> {
    let length = usize::try_from(caller.int(2)).ok().filter(|&length| length <= size_of::<libc::sockaddr_storage>());
    parse_address(&caller.bytes(1, length.ok_or(Errno::INVAL)?)?).ok_or(Errno::AFNOSUPPORT)
}

fn parse_address(bytes: &[u8]) -> Option<Address> {
    let (family, rest) = bytes.split_first_chunk()?;
    let port = || rest.first_chunk().copied().map(u16::from_be_bytes);
    Some(match (u16::from_ne_bytes(*family).into(), rest) {
        (libc::AF_INET, _) => Address::Internet((*rest.get(2..)?.first_chunk::<4>()?, port()?).into()),
        (libc::AF_INET6, _) => {
            Address::Internet(SocketAddrV6::new((*rest.get(6..)?.first_chunk::<16>()?).into(), port()?, 0, 0).into())
        }
        (libc::AF_UNIX, [0, name @ ..]) => Address::Abstract(name.to_vec()),
        (libc::AF_UNIX, [_, ..]) => Address::File(rest.split(|&byte| byte == 0).next()?.to_vec()),
        _ => return None,
    })
}
