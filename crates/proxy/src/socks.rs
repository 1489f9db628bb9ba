//! The SOCKS5 front end, on the same port as the HTTP one. It supports only the CONNECT command.

use std::net::IpAddr;
use std::sync::Arc;

use policy::{Host, Target};
use socksv5::v5::{
    self, SocksV5AuthMethod as Method, SocksV5Command as Command, SocksV5Host as Address, SocksV5Request as Request,
    SocksV5RequestStatus as Status,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::connection_pool::ConnectionPermit;
use crate::connector::{Connector, Payload};
use crate::host_check::ConnectError;
use crate::http::Password;
use crate::{CLIENT_TIMEOUT, Stream, tunnel};

/// The protocol's version, with which every SOCKS5 connection starts.
pub const FIRST_BYTE: u8 = 5;
/// The version of the username and password subnegotiation (RFC 1929).
const PASSWORD_VERSION: u8 = 1;

pub async fn serve(
    mut client: TcpStream,
    connector: Arc<Connector>,
    password: Option<Password>,
    permit: ConnectionPermit,
) -> Option<()> {
    let request = tokio::time::timeout(CLIENT_TIMEOUT, handshake(&mut client, password)).await.ok()??;
    let connected = match (&request.command, target(&request)) {
        (Command::Connect, Some(target)) => match connector.connect(&target, Payload::Tunnel).await {
            Ok(server) => Ok((server, target)),
            Err(ConnectError::Refused(..)) => Err(Status::ConnectionNotAllowed),
            Err(ConnectError::Unreachable(..)) => Err(Status::HostUnreachable),
        },
        (Command::Connect, None) => Err(Status::AddrtypeNotSupported),
        _ => Err(Status::CommandNotSupported),
    };
    let (status, connected) =
        connected.map_or_else(|status| (status, None), |connected| (Status::Success, Some(connected)));
    v5::write_request_status(&mut client, status, Address::Ipv4([0; 4]), 0).await.ok()?;
    let (server, target) = connected?;
    tunnel::serve(client, Default::default(), server, target, connector, permit).await;
    Some(())
}

/// Negotiates authentication, checks the password if one is `required`, and reads the client's request.
pub(super) async fn handshake(client: &mut impl Stream, required: Option<Password>) -> Option<Request> {
    let offered = v5::read_handshake(&mut *client).await.ok()?.methods;
    let mut methods = [Method::Noauth, Method::UsernamePassword].into_iter().skip(usize::from(required.is_some()));
    let chosen = methods.find(|method| offered.contains(method));
    let has_password = chosen.as_ref().map(|method| *method == Method::UsernamePassword);
    v5::write_auth_method(&mut *client, chosen.unwrap_or(Method::NoAcceptableMethod)).await.ok()?;
    if has_password? {
        client.read_u8().await.ok().filter(|&version| version == PASSWORD_VERSION)?;
        let presented = [read_field(client).await?, read_field(client).await?].join(&b':');
        let is_accepted = required.is_none_or(|required| required == Password::new(presented));
        client.write_all(&[PASSWORD_VERSION, u8::from(!is_accepted)]).await.ok().filter(|()| is_accepted)?;
    }
    v5::read_request(client).await.ok()
}

/// Reads a length byte, and then that many bytes.
pub async fn read_field(client: &mut impl Stream) -> Option<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await.ok()?.into()];
    client.read_exact(&mut bytes).await.ok().map(|_| bytes)
}

pub(super) fn target(request: &Request) -> Option<Target> {
    let host = match &request.host {
        Address::Ipv4(octets) => Host::Address(IpAddr::from(*octets)),
        Address::Ipv6(octets) => Host::Address(IpAddr::from(*octets).to_canonical()),
        Address::Domain(name) => str::from_utf8(name).ok()?.parse().ok()?,
    };
    Some(Target { host, port: request.port })
}
