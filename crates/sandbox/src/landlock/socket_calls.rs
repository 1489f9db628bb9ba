//! The box's sockets, on the host's network. It listens only on the loopback, and connects only to the proxy, to what
//! it was given and to its own listeners.
//!
//! Init makes each socket and keeps a copy until it is connected or listens. Taking a copy later would need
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
use policy::{Host, Network, Target};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use sys::{Answer, Channel, disk};

use super::plan::Grants;
use crate::linux::caller::Caller;
use crate::linux::proc_files::{inodes_open_in, is_open, listeners_on};
use crate::{Event, processes};

/// The most refusals that one run reports.
const MOST_REPORTS: usize = 100;

pub struct Sockets {
    /// The host's loopback ports that the box may reach: the proxy's, and the listed ones.
    given: BTreeSet<SocketAddr>,
    grants: Arc<Grants>,
    reports: Channel,
    table: Mutex<Table>,
}

/// Sockets are known by their inode's number.
#[derive(Default)]
struct Table {
    /// With the process that has each.
    held: HashMap<u64, (Arc<OwnedFd>, i32)>,
    listeners: HashSet<u64>,
    /// The kernel keeps these names apart by the socket's type.
    abstract_names: HashMap<(SocketType, Vec<u8>), u64>,
    /// The files that the box listens on. The handle keeps another file from getting the number.
    files: HashMap<(u64, u64), OwnedFd>,
    reported: HashSet<SocketAddr>,
}

impl Table {
    /// Init needs descriptors to end the box.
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

impl Sockets {
    pub fn new(network: &Network, proxy_port: u16, grants: Arc<Grants>, reports: Channel) -> Self {
        let mut given = network.loopback();
        given.insert((Ipv4Addr::LOCALHOST, proxy_port).into());
        Self { given, grants, reports, table: Mutex::default() }
    }

    /// Only sockets that must connect before they can send.
    pub fn create(&self, caller: &Caller) -> Result<Answer, Errno> {
        let flags = SocketFlags::from_bits_retain(caller.int(1).cast_unsigned() & !0xf);
        let (family, kind) = match (caller.int(0), caller.int(1) & 0xf, caller.int(2)) {
            (libc::AF_UNIX, libc::SOCK_STREAM, _) => (AddressFamily::UNIX, SocketType::STREAM),
            (libc::AF_UNIX, libc::SOCK_SEQPACKET, _) => (AddressFamily::UNIX, SocketType::SEQPACKET),
            (libc::AF_INET, libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => (AddressFamily::INET, SocketType::STREAM),
            (libc::AF_INET6, libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => (AddressFamily::INET6, SocketType::STREAM),
            // Multipath TCP and the like: programs fall back on TCP after this answer.
            (_, libc::SOCK_STREAM, _) => return Err(Errno::PROTONOSUPPORT),
            _ => return Err(Errno::PERM),
        };
        let file = rustix::net::socket_with(family, kind, flags, None)?;
        if family != AddressFamily::UNIX {
            sys::bind_to_loopback(&file)?;
        }
        let (copy, owner) = (rustix::io::dup(&file)?, caller.field("status", "Tgid").ok_or(Errno::SRCH)?);
        // The cost of tidying is spread over many sockets.
        if self.table().held.len() % 64 == 63 || self.table().is_full() {
            self.tidy();
        }
        if self.table().is_full() {
            return Err(Errno::NFILE);
        }
        self.table().held.insert(rustix::fs::fstat(&file)?.st_ino, (Arc::new(copy), owner));
        Ok(Answer::Descriptor { file, close_on_exec: flags.contains(SocketFlags::CLOEXEC) })
    }

    /// Any address is safe: the socket is tied to the loopback, and Landlock governs a socket's file. But our copy of
    /// a closed socket may still hold the port.
    pub fn bind(&self) -> Result<Answer, Errno> {
        self.tidy();
        Ok(Answer::Proceed)
    }

    pub fn listen(&self, caller: &Caller) -> Result<Answer, Errno> {
        let inode = inode_of(caller)?;
        // Held throughout, so that no connection comes between the listening and our knowing of it.
        let mut table = self.table();
        table.listeners.insert(inode);
        let Some((socket, _)) = table.held.remove(&inode) else { return Ok(Answer::Proceed) };
        rustix::net::listen(&socket, caller.int(1))?;
        if let Ok(name) = SocketAddrUnix::try_from(rustix::net::getsockname(&socket)?) {
            if let Some(name) = name.abstract_name() {
                table.abstract_names.insert((sockopt::socket_type(&socket)?, name.to_vec()), inode);
            } else if let Some(file) = name.path_bytes().and_then(|path| self.file_of(&socket, caller, path)) {
                table.files.retain(|_, file| rustix::fs::fstat(file).is_ok_and(|stat| stat.st_nlink > 0));
                table.files.insert(identity(&file)?, file);
            }
        }
        Ok(Answer::Done)
    }

    pub fn connect(&self, caller: &Caller) -> Result<Answer, Errno> {
        let inode = inode_of(caller)?;
        // One that we have let go of is connected, and is asked again to see how that went.
        let socket = self.table().held.get(&inode).ok_or(Errno::ISCONN)?.0.clone();
        let outcome = match read_address(caller)? {
            Address::Internet(address) => self.check(address).and_then(|()| rustix::net::connect(&socket, &address)),
            Address::Abstract(name) => {
                let key = (sockopt::socket_type(&socket)?, name.clone());
                let listener = self.table().abstract_names.get(&key).copied();
                listener.filter(|&inode| is_open(inode)).ok_or(Errno::CONNREFUSED)?;
                rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(&name)?)
            }
            Address::File(path) => {
                let file = caller.locate(libc::AT_FDCWD, as_path(&path), true)?;
                let place = disk::place_of(&file)?;
                if !self.table().files.contains_key(&identity(&file)?) && !self.grants.names(&place) {
                    // In the box's own folders it is most likely left over, and this answer has it replaced.
                    return Err(if self.grants.is_writable(&place) { Errno::CONNREFUSED } else { Errno::ACCESS });
                }
                rustix::net::connect(&socket, &SocketAddrUnix::new(disk::path_of(&file))?)
            }
        };
        if matches!(outcome, Ok(()) | Err(Errno::INPROGRESS)) {
            self.table().held.remove(&inode);
        }
        outcome.map(|()| Answer::Done)
    }

    pub fn holds_any(&self) -> bool {
        !self.table().held.is_empty()
    }

    /// Lets go of the sockets that the box has closed.
    pub fn tidy(&self) {
        let mut open: HashMap<i32, HashSet<u64>> = HashMap::new();
        let mut has =
            |process, inode: &u64| open.entry(process).or_insert_with(|| inodes_open_in(process)).contains(inode);
        let everyone = std::cell::LazyCell::new(processes::in_box);
        self.table().held.retain(|inode, (_, owner)| {
            // It may have been passed on to a child or a worker.
            has(*owner, inode)
                || everyone.iter().find(|process| has(process.pid, inode)).inspect(|heir| *owner = heir.pid).is_some()
        });
    }

    fn check(&self, address: SocketAddr) -> Result<(), Errno> {
        // The kernel takes 0.0.0.0 for the loopback.
        let ip = Some(address.ip().to_canonical())
            .filter(|ip| *ip != Ipv4Addr::UNSPECIFIED)
            .unwrap_or(Ipv4Addr::LOCALHOST.into());
        let address = SocketAddr::new(ip, address.port());
        if self.given.contains(&address) {
            return Ok(());
        }
        let target = Target { host: Host::Address(ip), port: address.port() };
        if !ip.is_loopback() && ip != IpAddr::from([0_u16; 8]) {
            self.report(address, format!("refused a direct connection to {target}; without namespaces, a program must use the proxy variables"));
            return Err(Errno::NETUNREACH);
        }
        let listeners = listeners_on(address.port()).map_err(|_| Errno::NOBUFS)?;
        if listeners.iter().any(|inode| !self.table().listeners.contains(inode)) {
            // A program that finds ::1 closed goes on to 127.0.0.1.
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

    /// The file at `path`, if a connection to it arrives at `listener`. The box could have swapped the file.
    fn file_of(&self, listener: &OwnedFd, caller: &Caller, path: &[u8]) -> Option<OwnedFd> {
        let file = caller.locate(libc::AT_FDCWD, as_path(path), false).ok()?;
        disk::place_of(&file).ok().filter(|place| self.grants.is_writable(place))?;
        let probe = rustix::net::socket_with(
            AddressFamily::UNIX,
            sockopt::socket_type(listener).ok()?,
            SocketFlags::NONBLOCK,
            None,
        )
        .ok()?;
        rustix::net::connect(&probe, &SocketAddrUnix::new(disk::path_of(&file)).ok()?).ok()?;
        // The kernel names whoever called `listen`.
        getsockopt(&probe, PeerCredentials).ok().filter(|peer| peer.pid() == processes::own_pid())?;
        // It is not there if the file is that of another of the box's listeners.
        poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&Timespec::default()))
            .ok()
            .filter(|&ready| ready == 1)?;
        rustix::net::accept(listener).ok().map(|_| file)
    }

    fn report(&self, address: SocketAddr, message: String) {
        let mut table = self.table();
        if table.reported.len() < MOST_REPORTS && table.reported.insert(address) {
            self.reports.send_or_drop(&Event::Refused(message));
        }
    }

    fn table(&self) -> MutexGuard<'_, Table> {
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
