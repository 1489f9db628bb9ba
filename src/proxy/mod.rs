//! The box's only way out. It runs on one thread of the launcher; if that ends, the box has no network.

mod doors;
mod gate;
mod http;
mod resolver;
mod slots;
mod tunnel;

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::oneshot;

use self::doors::Directory;
use self::gate::Gate;
pub use self::gate::Traffic;
use self::slots::{Slot, Slots};
use crate::backend::Sockets;
use crate::policy::{Host, Network, Target};
use crate::report::{Level, Reporter};

/// How long the last bytes of a box that has ended may take to go out.
const LAST_BYTES: Duration = Duration::from_secs(1);

pub struct Proxy {
    end: oneshot::Sender<()>,
    thread: JoinHandle<Traffic>,
}

impl Proxy {
    pub fn start(sockets: Sockets, network: Network, reporter: Arc<Reporter>) -> io::Result<Self> {
        let (end, ended) = oneshot::channel();
        let run = move || {
            let gate = Arc::new(Gate::new(network, reporter.clone()));
            let served = tokio::runtime::Builder::new_current_thread().enable_all().build().and_then(|runtime| {
                let served = runtime.block_on(serve(sockets, gate.clone(), ended));
                // A name may still be being resolved.
                runtime.shutdown_background();
                served
            });
            if let Err(cause) = served {
                reporter.say(
                    Level::Warning,
                    format_args!("the proxy failed ({cause}), so the box has no network; run the command again"),
                );
            }
            gate.traffic()
        };
        Ok(Self { end, thread: std::thread::Builder::new().name("proxy".into()).spawn(run)? })
    }

    /// A program may send and exit at once. Without a box the kernel would still deliver that, so we do too.
    pub fn finish(self) -> Traffic {
        drop(self.end);
        self.thread.join().unwrap_or_default()
    }
}

async fn serve(sockets: Sockets, gate: Arc<Gate>, ended: oneshot::Receiver<()>) -> io::Result<()> {
    // The guards need descriptors too, so the box's connections, at two each, and its doors get only a part.
    let open_files = getrlimit(Resource::Nofile).current.map_or(1 << 16, |limit| limit.min(1 << 16) as usize);
    let slots = Slots::new(open_files / 4);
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
    tokio::spawn(accept(adopt(sockets.proxy)?, slots.clone(), move |client, slot| {
        http::serve(client, gate.clone(), password, slot)
    }));
    let _ = ended.await;
    let _ = tokio::time::timeout(LAST_BYTES, slots.drained()).await;
    Ok(())
}

fn adopt(listener: std::net::TcpListener) -> io::Result<TcpListener> {
    listener.set_nonblocking(true)?;
    rustix::net::listen(&listener, i32::MAX)?;
    TcpListener::from_std(listener)
}

async fn accept<F>(listener: TcpListener, slots: Slots, serve: impl Fn(TcpStream, Slot) -> F)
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
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}
