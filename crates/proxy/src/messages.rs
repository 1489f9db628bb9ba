//! What the launcher and the proxy's process say to each other.

use std::io;
use std::net::{IpAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::time::SystemTime;

use policy::{Host, HostPattern, Network, Target};
use serde::{Deserialize, Serialize};
use sys::Channel;

use crate::ModelHosts;
use crate::ca::CaKey;
use crate::usage::Usage;

/// The most names that the launcher looks up for the proxy at one time.
pub const MAX_LOOKUPS: usize = 256;

/// All that the proxy needs, since it can read no file.
#[derive(Serialize, Deserialize)]
pub struct Config {
    /// With the values of the secrets.
    pub network: Network,
    /// The names of the secrets that the launcher can renew, each with its end if that is known.
    pub expiries: Vec<(String, Option<SystemTime>)>,
    pub model_hosts: ModelHosts,
    /// Whether a connection to an unlisted host waits for the user's answer.
    pub asks: bool,
    /// Whether a refusal has the text that srt's proxy gives it.
    pub answers_as_srt: bool,
    /// The box's port for each of [`Sockets::published`].
    pub published: Vec<u16>,
    /// `None` unless TLS is intercepted.
    pub ca: Option<CaKey>,
    /// In PEM: the certificate authorities by which to verify the real servers.
    pub roots: Vec<String>,
    /// Where the host's programs can reach the proxy too: the `user:password` that the box has.
    pub password: Option<String>,
}

/// The sockets at which connections arrive.
pub struct Sockets {
    pub proxy: TcpListener,
    /// The listed loopback addresses, which programs dial without a proxy.
    pub direct: Vec<TcpListener>,
    /// The host's ports that lead into the box.
    pub published: Vec<TcpListener>,
    /// If the box has a network of its own: its name server's socket, and the channel on which init makes more sockets.
    pub inside: Option<(UdpSocket, Channel)>,
}

/// From the launcher, once the proxy runs.
#[derive(Serialize, Deserialize)]
pub enum Command {
    /// The proxy answers with [`Report::Done`].
    Allow(HostPattern),
    /// The answer is the same.
    Replace(HostRules),
    /// Comes with a listener on the host, which is to lead to this port of the box. The answer is the same.
    Publish(u16),
    /// Leads this port of the box's loopback to the host's. The answer is the same.
    HostPort(u16),
    /// The answer to a [`Report::Ask`] is no.
    Refuse(Target),
    /// The answer to the [`Report::LookUp`] of this number.
    Addresses(u64, Result<Vec<IpAddr>, String>),
    /// The answer to the [`Report::Renew`] of this name.
    Renewed(String, Result<Renewal, RenewalError>),
    /// The box has ended. The proxy passes on what it has sent, and exits.
    Finish,
}

/// The rules that srt's `--control-fd` can replace during a run, in a [`Network`] whose other fields are not used.
#[derive(Clone, Serialize, Deserialize)]
pub struct HostRules(pub Box<Network>);

impl HostRules {
    pub fn put_in(self, network: &mut Network) {
        let Network { allow, block, block_ranges, reasons, .. } = *self.0;
        (network.allow, network.block, network.block_ranges, network.reasons) = (allow, block, block_ranges, reasons);
    }
}

#[derive(Serialize, Deserialize)]
pub struct Renewal {
    pub value: String,
    pub expires: Option<SystemTime>,
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum RenewalError {
    /// Trying again will not help until the user has done something.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unavailable(String),
}

/// From the proxy. Much of the text in it comes from the box.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// With the rule that allows it.
    Connected {
        target: Target,
        rule: Option<String>,
    },
    Closed {
        target: Target,
        sent: u64,
        received: u64,
    },
    /// `why` is worded to follow the host's name.
    Refused {
        host: Host,
        port: Option<u16>,
        why: String,
    },
    Unreachable {
        target: Target,
        why: String,
    },
    /// An intercepted request, with the names of the secrets that it was given.
    Request {
        host: Host,
        method: String,
        path: String,
        status: u16,
        secrets: Vec<String>,
    },
    /// Another problem that the user should hear of.
    Notice(String),
    /// The model's tokens so far.
    Usage(Usage),
    /// Asks for the addresses of a name. The system's resolver needs files and sockets that the proxy can't open.
    LookUp(u64, String),
    /// Asks for a newer value of a secret than `stale`.
    Renew {
        name: String,
        stale: String,
    },
    /// A connection waits for [`Command::Allow`] or [`Command::Refuse`].
    Ask(Target),
    /// With the cause, if the command could not be carried out.
    Done(Result<(), String>),
    /// The proxy could not start, and exits.
    Failed(String),
}

/// Sends a new proxy what [`receive_setup`] takes.
pub fn send_setup(channel: &Channel, config: &Config, sockets: &Sockets) -> io::Result<()> {
    let counts = (sockets.direct.len(), sockets.published.len(), sockets.inside.is_some());
    channel.send_packed(&(serde_json::to_string(config)?, counts))?;
    let listeners = [&sockets.proxy].into_iter().chain(&sockets.direct).chain(&sockets.published).map(AsFd::as_fd);
    let inside = sockets.inside.iter().flat_map(|(dns, init)| [dns.as_fd(), init.as_fd()]);
    listeners.chain(inside).try_for_each(|socket| channel.send(&(), Some(socket)))
}

pub(crate) fn receive_setup(channel: &Channel) -> io::Result<(Config, Sockets)> {
    let (config, (direct, published, is_inside)): (String, (usize, usize, bool)) = channel.receive_packed()?;
    let next = || -> io::Result<OwnedFd> {
        channel.receive::<()>()?.and_then(|((), socket)| socket).ok_or_else(|| io::Error::other("a socket is missing"))
    };
    let listeners = |count| (0..count).map(|_| next().map(TcpListener::from)).collect::<io::Result<Vec<_>>>();
    let sockets = Sockets {
        proxy: next()?.into(),
        direct: listeners(direct)?,
        published: listeners(published)?,
        inside: if is_inside { Some((next()?.into(), next()?.into())) } else { None },
    };
    Ok((serde_json::from_str(&config)?, sockets))
}
