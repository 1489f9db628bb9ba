//! The way out for programs that ignore proxy variables. Each allowed name gets a loopback address in the box,
//! with a listener on each of its ports, so the address that a program dials tells which name it means.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use super::gate::{Gate, Purpose};
use super::{Slots, accept, adopt, tunnel};
use crate::backend::Doors;
use crate::policy::{Host, Target};

/// Well away from the loopback addresses that programs pick for themselves.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 77, 0, 1);

pub struct Directory {
    doors: Arc<Doors>,
    pub gate: Arc<Gate>,
    slots: Slots,
    addresses: HashMap<Host, Ipv4Addr>,
    listening: HashSet<SocketAddr>,
    most: usize,
}

impl Directory {
    /// It opens at most `most` listeners.
    pub fn new(doors: Arc<Doors>, gate: Arc<Gate>, slots: Slots, most: usize) -> Self {
        Self { doors, gate, slots, addresses: HashMap::new(), listening: HashSet::new(), most }
    }

    /// The address for `host`, or `None` if none of its `ports` could be opened. Listeners are opened only on demand,
    /// because each keeps the box's own servers from taking that port on every address.
    pub fn address_of(&mut self, host: &Host, ports: impl IntoIterator<Item = u16>) -> Option<Ipv4Addr> {
        let next = Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + self.addresses.len() as u32);
        let address = self.addresses.get(host).copied().unwrap_or(next);
        let opened =
            ports.into_iter().filter(|&port| self.open((address, port).into(), Target { host: host.clone(), port }));
        (opened.count() > 0).then(|| *self.addresses.entry(host.clone()).or_insert(address))
    }

    fn open(&mut self, address: SocketAddr, target: Target) -> bool {
        if self.listening.contains(&address) {
            return true;
        }
        let listener = if self.listening.len() < self.most {
            self.doors.open(address)
        } else {
            Err(io::Error::other("too many names"))
        };
        match listener.and_then(adopt) {
            Ok(listener) => {
                serve(listener, target, self.gate.clone(), self.slots.clone());
                self.listening.insert(address)
            }
            Err(cause) => {
                self.gate.tell(format_args!(
                    "no direct way to {target}: {cause}; use the proxy, or keep the box's own server on 127.0.0.1"
                ));
                false
            }
        }
    }
}

/// Relays each connection to `listener` to `target`.
pub fn serve(listener: tokio::net::TcpListener, target: Target, gate: Arc<Gate>, slots: Slots) {
    tokio::spawn(accept(listener, slots, move |client, slot| {
        let (gate, target) = (gate.clone(), target.clone());
        async move {
            if let Ok(server) = gate.connect(&target, Purpose::Tunnel).await {
                tunnel::serve(client, Default::default(), server, target, gate, slot).await;
            }
        }
    }));
}

/// The other way: relays each connection to the host's `listener` to the same port in the box.
pub fn publish(listener: tokio::net::TcpListener, doors: Arc<Doors>, slots: Slots) -> io::Result<()> {
    let port = listener.local_addr()?.port();
    tokio::spawn(accept(listener, slots, move |mut client, slot| {
        let doors = doors.clone();
        async move {
            slot.has_sent_all();
            // A server that listens on `localhost` may have taken either.
            for address in [SocketAddr::from((Ipv4Addr::LOCALHOST, port)), (Ipv6Addr::LOCALHOST, port).into()] {
                let socket = doors.socket(address.is_ipv6()).map(std::net::TcpStream::from);
                let Ok(socket) = socket.and_then(|socket| socket.set_nonblocking(true).map(|()| socket)) else {
                    continue;
                };
                if let Ok(mut server) = tokio::net::TcpSocket::from_std_stream(socket).connect(address).await {
                    let _ = server.set_nodelay(true);
                    let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
                    return;
                }
            }
        }
    }));
    Ok(())
}
