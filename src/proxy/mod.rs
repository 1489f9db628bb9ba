//! The box's only way out. It runs on one thread of the launcher; if that ends, the box has no network.

mod doors;
mod gate;
mod http;
mod resolver;
mod tunnel;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::doors::Directory;
use self::gate::Gate;
use crate::backend::Sockets;
use crate::policy::{Host, Network, Target};
use crate::report::{Level, Reporter};

/// A connection's share of the descriptors, held for as long as it is open.
type Slot = Arc<OwnedSemaphorePermit>;

pub fn start(sockets: Sockets, network: Network, reporter: Arc<Reporter>) -> io::Result<()> {
    let run = move || {
        let gate = Arc::new(Gate::new(network, reporter.clone()));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        if let Err(cause) = runtime.and_then(|runtime| runtime.block_on(serve(sockets, gate))) {
            reporter.say(
                Level::Warning,
                format_args!("the proxy failed ({cause}), so the box has no network; run the command again"),
            );
        }
    };
    std::thread::Builder::new().name("proxy".into()).spawn(run).map(drop)
}

async fn serve(sockets: Sockets, gate: Arc<Gate>) -> io::Result<()> {
    // The guards need descriptors too, so the box's connections, at two each, and its doors get only a part.
    let open_files = getrlimit(Resource::Nofile).current.map_or(1 << 16, |limit| limit.min(1 << 16) as usize);
    let slots = Arc::new(Semaphore::new(open_files / 4));
    for listener in sockets.direct {
        let address = listener.local_addr()?;
        let target = Target { host: Host::Address(address.ip()), port: address.port() };
        doors::serve(adopt(listener)?, target, gate.clone(), slots.clone());
    }
    if let Some((resolver, doors)) = sockets.inside {
        resolver.set_nonblocking(true)?;
        let directory = Directory::new(doors, gate.clone(), slots.clone(), open_files / 8);
        tokio::spawn(resolver::serve(UdpSocket::from_std(resolver)?, directory));
    }
    let password = sockets.credentials.as_deref().map(http::Password::new);
    accept(adopt(sockets.proxy)?, slots, move |client, slot| http::serve(client, gate.clone(), password, slot)).await;
    Ok(())
}

fn adopt(listener: std::net::TcpListener) -> io::Result<TcpListener> {
    listener.set_nonblocking(true)?;
    rustix::net::listen(&listener, i32::MAX)?;
    TcpListener::from_std(listener)
}

async fn accept<F>(listener: TcpListener, slots: Arc<Semaphore>, serve: impl Fn(TcpStream, Slot) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    loop {
        match listener.accept().await {
            Ok((client, _)) => {
                let Ok(slot) = slots.clone().acquire_owned().await else { return };
                let _ = client.set_nodelay(true);
                tokio::spawn(serve(client, Arc::new(slot)));
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}
