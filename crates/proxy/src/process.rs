//! The proxy's process, from its start to its end. It has one thread.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsFd;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use policy::{Host, Target};
use rustix::process::{Resource, getrlimit};
use sys::Channel;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpStream, UdpSocket};

use crate::ca::Ca;
use crate::connection_pool::{ConnectionPermit, ConnectionPool};
use crate::connector::Connector;
use crate::launcher::Launcher;
use crate::listeners::{self, HostListeners, accept, register};
use crate::messages::{self, Command, Config, Report, Sockets};
use crate::own_credential::OwnCredentials;
use crate::questions::Questions;
use crate::renewal::Renewals;
use crate::socket_broker::SocketBroker;
use crate::{CLIENT_TIMEOUT, dns, http, socks};

/// The argument that makes the binary a proxy. Its standard input and output are then channels to the launcher: one
/// for commands, and one for reports.
pub const FLAG: &str = "--proxy-process";
/// How long the last bytes of a box that has ended may take to go out.
pub const LAST_BYTES: Duration = Duration::from_secs(1);

/// Returns the exit status.
pub fn main() -> u8 {
    // Whoever started the launcher may have left files open in it.
    if sys::close_all_but(&[]).is_err() {
        return 125;
    }
    let streams = [io::stdin().as_fd(), io::stdout().as_fd()].map(|it| it.try_clone_to_owned().map(Channel::from));
    let [Ok(commands), Ok(reports)] = streams else { return 125 };
    let launcher = Arc::new(Launcher::new(reports));
    let Err(cause) = run(&commands, &launcher) else { return 0 };
    launcher.report(&Report::Failed(cause.to_string()));
    125
}

fn run(commands: &Channel, launcher: &Arc<Launcher>) -> io::Result<()> {
    // These are for the launcher, which ends the proxy once the box has ended.
    SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM]).thread_block()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    // Before it has the secrets, or a socket that the box can write to.
    #[cfg(target_os = "linux")]
    crate::confine::apply()?;
    let (Config { network, expiries, model_hosts, asks, answers_as_srt, published, ca, roots, password }, sockets) =
        messages::receive_setup(commands)?;
    let ca = ca.map(|key| Ca::new(&key, roots)).transpose()?;
    let (renewals, own, questions) = (Renewals::new(expiries), OwnCredentials::new(model_hosts), Questions::new(asks));
    let connector = Arc::new(Connector::new(network, ca, renewals, own, questions, launcher.clone(), answers_as_srt));
    runtime.block_on(async {
        let (connection_pool, broker) =
            listen(sockets, &published, password.as_deref().map(http::Password::new), &connector)?;
        let carry_out = |command, socket: Option<OwnedFd>| {
            let done = match (command, socket, &broker) {
                (Command::Refuse(target), ..) => return connector.questions.refuse(&target),
                (Command::Allow(rule), ..) => return connector.allow(rule),
                (Command::Replace(hosts), ..) => return connector.replace_hosts(hosts),
                (Command::Publish(port), Some(socket), Some(broker)) => register(socket.into())
                    .map(|listener| listeners::publish(listener, port, broker.clone(), connection_pool.clone())),
                (Command::HostPort(port), _, Some(broker)) => broker
                    .listen((Ipv4Addr::LOCALHOST, port).into())
                    .and_then(|listener| forward_to_host(listener, &connector, &connection_pool)),
                _ => Err(io::ErrorKind::Unsupported.into()),
            };
            launcher.report(&Report::Done(done.map_err(|cause| cause.to_string())));
        };
        launcher.obey(commands, carry_out).await?;
        // A program may send and exit at once. Without a box the kernel would still deliver that, so we do too.
        tokio::select! {
            _ = tokio::time::timeout(LAST_BYTES, connection_pool.drained()) => Ok(()),
            ended = launcher.obey(commands, |_, _| ()) => ended,
        }
    })
}

/// Starts a task for each socket.
fn listen(
    sockets: Sockets,
    published: &[u16],
    password: Option<http::Password>,
    connector: &Arc<Connector>,
) -> io::Result<(ConnectionPool, Option<Arc<SocketBroker>>)> {
    // A connection takes three descriptors, and a fourth while it tries two addresses at once.
    let open_files = getrlimit(Resource::Nofile).current.map_or(1 << 16, |limit| limit.min(1 << 16) as usize);
    let connection_pool = ConnectionPool::new(open_files / 5, connector.launcher.clone());
    for listener in sockets.direct {
        forward_to_host(listener, connector, &connection_pool)?;
    }
    let inside = sockets.inside.map(|(dns, init)| (dns, Arc::new(SocketBroker(init))));
    let broker = inside.as_ref().map(|(_, broker)| broker.clone());
    if let Some((dns, broker)) = inside {
        for (listener, &port) in sockets.published.into_iter().zip(published) {
            listeners::publish(register(listener)?, port, broker.clone(), connection_pool.clone());
        }
        dns.set_nonblocking(true)?;
        let directory = HostListeners::new(broker, connector.clone(), connection_pool.clone(), open_files / 8);
        tokio::spawn(dns::serve(UdpSocket::from_std(dns)?, directory));
    }
    let connector = connector.clone();
    let serve = move |client, permit| serve_client(client, connector.clone(), password, permit);
    tokio::spawn(accept(register(sockets.proxy)?, connection_pool.clone(), serve));
    Ok((connection_pool, broker))
}

/// Leads a listener on the box's loopback to the same address on the host.
fn forward_to_host(listener: TcpListener, connector: &Arc<Connector>, pool: &ConnectionPool) -> io::Result<()> {
    let address = listener.local_addr()?;
    let target = Target { host: Host::Address(address.ip()), port: address.port() };
    listeners::forward(register(listener)?, target, connector.clone(), pool.clone());
    Ok(())
}

async fn serve_client(
    mut client: TcpStream,
    connector: Arc<Connector>,
    mut password: Option<http::Password>,
    permit: ConnectionPermit,
) {
    // The first byte tells SOCKS from HTTP.
    match tokio::time::timeout(CLIENT_TIMEOUT, first_byte(&mut client, &mut password)).await {
        Ok(Some(socks::FIRST_BYTE)) => drop(socks::serve(client, connector, password, permit).await),
        Ok(Some(_)) => http::serve(client, connector, password, permit).await,
        _ => {}
    }
}

/// Returns the client's own first byte, and leaves it unread. If init has sent the `required` password before that, the
/// client need not send it again.
async fn first_byte(client: &mut TcpStream, required: &mut Option<http::Password>) -> Option<u8> {
    let mut first = [0];
    client.peek(&mut first).await.ok().filter(|&length| length == 1)?;
    if let (Some(password), [policy::PREAMBLE]) = (*required, first) {
        client.read_u8().await.ok()?;
        socks::read_field(client).await.filter(|presented| http::Password::new(presented) == password)?;
        *required = None;
        client.peek(&mut first).await.ok().filter(|&length| length == 1)?;
    }
    Some(first[0])
}
