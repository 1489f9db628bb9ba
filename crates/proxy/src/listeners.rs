//! The way out for programs that ignore proxy variables. Each allowed name gets a loopback address in the box,
//! with a listener on each of its ports, so the address that a program dials tells which name it means.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use policy::{Host, Target};
use tokio::net::{TcpListener, TcpStream};

use crate::connector::{Connector, Payload};
use crate::slots::{Slot, Slots};
use crate::socket_broker::SocketBroker;
use crate::tunnel;

/// Well away from the loopback addresses that programs pick for themselves.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 77, 0, 1);

/// How long to wait after `accept` has failed, as it does when descriptors run out.
const RETRY_TIME: Duration = Duration::from_millis(50);

pub struct Directory {
    broker: Arc<SocketBroker>,
    pub connector: Arc<Connector>,
    slots: Slots,
    addresses: HashMap<Host, Ipv4Addr>,
    listening: HashSet<SocketAddr>,
    most: usize,
}

impl Directory {
    /// It opens at most `most` listeners.
    pub fn new(broker: Arc<SocketBroker>, connector: Arc<Connector>, slots: Slots, most: usize) -> Self {
        Self { broker, connector, slots, addresses: HashMap::new(), listening: HashSet::new(), most }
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
            self.broker.listen(address)
        } else {
            Err(io::Error::other("too many names"))
        };
        match listener.and_then(adopt) {
            Ok(listener) => {
                forward(listener, target, self.connector.clone(), self.slots.clone());
                self.listening.insert(address)
            }
            Err(cause) => {
                self.connector.tell(format_args!(
                    "no direct way to {target}: {cause}; use the proxy, or keep the box's own server on 127.0.0.1"
                ));
                false
            }
        }
    }
}

/// Relays each connection to `listener` to `target`.
pub fn forward(listener: TcpListener, target: Target, connector: Arc<Connector>, slots: Slots) {
    tokio::spawn(accept(listener, slots, move |client, slot| {
        let (connector, target) = (connector.clone(), target.clone());
        async move {
            if let Ok(server) = connector.connect(&target, Payload::Tunnel).await {
                tunnel::serve(client, Default::default(), server, target, connector, slot).await;
            }
        }
    }));
}

/// The other way: relays each connection to the host's `listener` to the same port in the box.
pub fn publish(listener: TcpListener, broker: Arc<SocketBroker>, slots: Slots) -> io::Result<()> {
    let port = listener.local_addr()?.port();
    tokio::spawn(accept(listener, slots, move |mut client, slot| {
        let broker = broker.clone();
        async move {
            slot.has_sent_all();
            // A server that listens on `localhost` may have taken either.
            for address in [SocketAddr::from((Ipv4Addr::LOCALHOST, port)), (Ipv6Addr::LOCALHOST, port).into()] {
                let socket = broker.socket(address.is_ipv6()).map(std::net::TcpStream::from);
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

pub fn adopt(listener: std::net::TcpListener) -> io::Result<TcpListener> {
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

/// Starts a task with `serve` for each connection, as slots come free.
pub async fn accept<F>(listener: TcpListener, slots: Slots, serve: impl Fn(TcpStream, Slot) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    loop {
        match listener.accept().await {
            Ok((client, _)) => {
                let Some(slot) = slots.take().await else { return };
                let _ = client.set_nodelay(true);
                tokio::spawn(serve(client, slot));
            }
            Err(_) => tokio::time::sleep(RETRY_TIME).await,
        }
    }
}
