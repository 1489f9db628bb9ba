//! TCP listeners, chiefly for programs that ignore the proxy variables. The name server gives each allowed name its own
//! loopback address in the box, with a listener on each allowed port. The address that a program connects to then shows
//! which host it wants.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use policy::{Host, Target};
use tokio::net::{TcpListener, TcpStream};

use crate::connection_pool::{ConnectionPermit, ConnectionPool};
use crate::connector::{Connector, Payload};
use crate::socket_broker::SocketBroker;
use crate::tunnel;

/// This is far from the loopback addresses that programs pick for themselves.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 77, 0, 1);

/// How long to wait after `accept` has failed, as it does when descriptors run out.
const RETRY_DELAY: Duration = Duration::from_millis(50);

/// The address that each name has been given, and the listeners that are open on those addresses.
pub struct HostListeners {
    broker: Arc<SocketBroker>,
    pub connector: Arc<Connector>,
    connection_pool: ConnectionPool,
    addresses: HashMap<Host, Ipv4Addr>,
    listening: HashSet<SocketAddr>,
    max_listeners: usize,
}

impl HostListeners {
    pub fn new(
        broker: Arc<SocketBroker>,
        connector: Arc<Connector>,
        connection_pool: ConnectionPool,
        max_listeners: usize,
    ) -> Self {
        Self { broker, connector, connection_pool, addresses: HashMap::new(), listening: HashSet::new(), max_listeners }
    }

    /// Returns the address for `host`, or `None` if no listener could be opened on any of its `ports`. Listeners are
    /// opened only on demand, because each one stops the box's own servers from binding that port on 0.0.0.0.
    pub fn address_of(&mut self, host: &Host, ports: impl IntoIterator<Item = u16>) -> Option<Ipv4Addr> {
        let next = Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + self.addresses.len() as u32);
        let address = self.addresses.get(host).copied().unwrap_or(next);
        let listening_ports =
            ports.into_iter().filter(|&port| self.listen((address, port).into(), Target { host: host.clone(), port }));
        (listening_ports.count() > 0).then(|| *self.addresses.entry(host.clone()).or_insert(address))
    }

    fn listen(&mut self, address: SocketAddr, target: Target) -> bool {
        if self.listening.contains(&address) {
            return true;
        }
        let listener = if self.listening.len() < self.max_listeners {
            self.broker.listen(address)
        } else {
            Err(io::Error::other("too many names"))
        };
        match listener.and_then(register) {
            Ok(listener) => {
                forward(listener, target, self.connector.clone(), self.connection_pool.clone());
                self.listening.insert(address)
            }
            Err(cause) => {
                self.connector.report_notice(format_args!(
                    "cannot listen for direct connections to {target}: {cause}; use the proxy, or keep the box's own server on 127.0.0.1"
                ));
                false
            }
        }
    }
}

/// Relays each connection that `listener` accepts to `target`.
pub fn forward(listener: TcpListener, target: Target, connector: Arc<Connector>, connection_pool: ConnectionPool) {
    tokio::spawn(accept(listener, connection_pool, move |client, permit| {
        let (connector, target) = (connector.clone(), target.clone());
        async move {
            if let Ok(server) = connector.connect(&target, Payload::Tunnel).await {
                tunnel::serve(client, Default::default(), server, target, connector, permit).await;
            }
        }
    }));
}

/// Publishes a port of the box: relays each connection that the host's `listener` accepts to `port` in the box.
pub fn publish(listener: TcpListener, port: u16, broker: Arc<SocketBroker>, connection_pool: ConnectionPool) {
    tokio::spawn(accept(listener, connection_pool, move |mut client, permit| {
        let broker = broker.clone();
        async move {
            permit.has_sent_all();
            // A server that listens on `localhost` may have bound either address.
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
}

/// Registers a listener with the async runtime.
pub fn register(listener: std::net::TcpListener) -> io::Result<TcpListener> {
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

/// Accepts connections, and runs `serve` in a task for each. At the connection limit, it waits for a free slot.
pub async fn accept<F>(
    listener: TcpListener,
    connection_pool: ConnectionPool,
    serve: impl Fn(TcpStream, ConnectionPermit) -> F,
) where
    F: Future<Output = ()> + Send + 'static,
{
    loop {
        match listener.accept().await {
            Ok((client, _)) => {
                let Ok(permit) = connection_pool.take(&client).await else { continue };
                let _ = client.set_nodelay(true);
                // The loopback has no congestion, and where BBR is the default, its pacing slows a download.
                #[cfg(target_os = "linux")]
                let _ = rustix::net::sockopt::set_tcp_congestion(&client, "reno");
                permit.spawn(serve(client, permit.clone()));
            }
            Err(_) => tokio::time::sleep(RETRY_DELAY).await,
        }
    }
}
