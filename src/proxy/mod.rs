//! The box's only way out. It runs on one thread of the launcher; if that ends, the box has no network.

mod authority;
mod dial;
mod doors;
mod exchange;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gate;
mod http;
mod link;
mod message;
mod meter;
mod opened;
mod opening;
mod push;
mod relay;
mod resolver;
mod secrets;
mod slots;
mod socks;
mod tunnel;
mod upstream;

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::oneshot;

pub use self::authority::Authority;
use self::doors::Directory;
pub use self::gate::{Gate, Traffic};
use self::slots::{Slot, Slots};
pub use self::upstream::Company;
use crate::backend::Sockets;
use crate::policy::{Host, Target};

/// How long the last bytes of a box that has ended may take to go out.
const LAST_BYTES: Duration = Duration::from_secs(1);
/// How long a client may take to say what it wants.
const STALL_TIME: Duration = Duration::from_secs(10);
const RETRY_TIME: Duration = Duration::from_millis(50);

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

/// Its thread starts with the first connection, so a box that makes none does not wait for it to start or to end.
pub struct Proxy {
    idle: Option<(Sockets, Vec<std::net::TcpListener>, Arc<Gate>)>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Proxy {
    /// `published` are the host's listeners that lead into the box.
    pub fn new(sockets: Sockets, published: Vec<std::net::TcpListener>, gate: Arc<Gate>) -> Self {
        Self { idle: Some((sockets, published, gate)), running: None }
    }

    /// When one of these is readable, [`Self::start`] is due. After that there are none.
    pub fn entrances(&self) -> Vec<PollFd<'_>> {
        let Some((sockets, published, _)) = &self.idle else { return Vec::new() };
        let listeners = [&sockets.proxy].into_iter().chain(&sockets.direct).chain(published).map(AsFd::as_fd);
        let resolver = sockets.inside.iter().map(|(resolver, _)| resolver.as_fd());
        listeners.chain(resolver).map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect()
    }

    pub fn start(&mut self) -> io::Result<()> {
        let Some((sockets, published, gate)) = self.idle.take() else { return Ok(()) };
        let (end, mut ended) = oneshot::channel();
        let entrance = sockets.proxy.try_clone()?;
        entrance.set_nonblocking(true)?;
        let run = move || {
            let served = tokio::runtime::Builder::new_current_thread().enable_all().build().and_then(|runtime| {
                let served = runtime.block_on(serve(sockets, published, gate.clone(), &mut ended));
                // A name may still be being resolved.
                runtime.shutdown_background();
                served
            });
            served.unwrap_or_else(|cause| {
                gate.warn(format_args!("the proxy failed ({cause}), so the box has no network; run the command again"));
                turn_away(&entrance, &mut ended);
            });
        };
        self.running = Some((end, std::thread::Builder::new().name("proxy".into()).spawn(run)?));
        Ok(())
    }

    /// A program may send and exit at once. Without a box the kernel would still deliver that, so we do too.
    pub fn finish(mut self) {
        if poll(&mut self.entrances(), Some(&Timespec::default())) != Ok(0) {
            let _ = self.start();
        }
        if let Some((end, thread)) = self.running {
            drop(end);
            let _ = thread.join();
        }
    }
}

async fn serve(
    sockets: Sockets,
    published: Vec<std::net::TcpListener>,
    gate: Arc<Gate>,
    ended: &mut oneshot::Receiver<()>,
) -> io::Result<()> {
    // The guards need descriptors too, so the box's connections, at two each, and its doors get only a part.
    let open_files = getrlimit(Resource::Nofile).current.map_or(1 << 16, |limit| limit.min(1 << 16) as usize);
    let slots = Slots::new(open_files / 4);
    for listener in sockets.direct {
        let address = listener.local_addr()?;
        let target = Target { host: Host::Address(address.ip()), port: address.port() };
        doors::serve(adopt(listener)?, target, gate.clone(), slots.clone());
    }
    if let Some((resolver, doors)) = sockets.inside {
        let doors = Arc::new(doors);
        published
            .into_iter()
            .try_for_each(|listener| doors::publish(adopt(listener)?, doors.clone(), slots.clone()))?;
        resolver.set_nonblocking(true)?;
        let directory = Directory::new(doors, gate.clone(), slots.clone(), open_files / 8);
        tokio::spawn(resolver::serve(UdpSocket::from_std(resolver)?, directory));
    }
    let password = sockets.credentials.as_deref().map(http::Password::new);
    tokio::spawn(accept(adopt(sockets.proxy)?, slots.clone(), move |client, slot| {
        front(client, gate.clone(), password, slot)
    }));
    let _ = ended.await;
    let _ = tokio::time::timeout(LAST_BYTES, slots.drained()).await;
    Ok(())
}

/// The port stays ours, so that no other program gets the box's connections. Unanswered, they would wait for ever.
fn turn_away(entrance: &std::net::TcpListener, ended: &mut oneshot::Receiver<()>) {
    while ended.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
        if entrance.accept().is_err() {
            std::thread::sleep(RETRY_TIME);
        }
    }
}

async fn front(client: TcpStream, gate: Arc<Gate>, password: Option<http::Password>, slot: Slot) {
    let mut first = [0];
    match tokio::time::timeout(STALL_TIME, client.peek(&mut first)).await {
        Ok(Ok(1)) if first[0] == socks::FIRST_BYTE => drop(socks::serve(client, gate, password, slot).await),
        Ok(Ok(1)) => http::serve(client, gate, password, slot).await,
        _ => {}
    }
}

fn adopt(listener: std::net::TcpListener) -> io::Result<TcpListener> {
    listener.set_nonblocking(true)?;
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
            Err(_) => tokio::time::sleep(RETRY_TIME).await,
        }
    }
}
