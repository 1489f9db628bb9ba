//! The SOCKS5 front end, on the same port as the HTTP one. It takes only CONNECT.

use std::net::IpAddr;
use std::sync::Arc;

use policy::{Host, Target};
use socksv5::v5::{
    self, SocksV5AuthMethod as Method, SocksV5Command as Command, SocksV5Host as Address, SocksV5Request as Request,
    SocksV5RequestStatus as Status,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::connector::{Connector, Payload};
use crate::dial::Failure;
use crate::http::Password;
use crate::slots::Slot;
use crate::{STALL_TIME, Stream, tunnel};

pub const FIRST_BYTE: u8 = 5;
/// Of RFC 1929's exchange of a password.
const PASSWORD_VERSION: u8 = 1;

pub async fn serve(
    mut client: TcpStream,
    connector: Arc<Connector>,
    password: Option<Password>,
    slot: Slot,
) -> Option<()> {
    let request = tokio::time::timeout(STALL_TIME, greet(&mut client, password)).await.ok()??;
    let linked = match (&request.command, target(&request)) {
        (Command::Connect, Some(target)) => match connector.connect(&target, Payload::Tunnel).await {
            Ok(server) => Ok((server, target)),
            Err(Failure::Refused(..)) => Err(Status::ConnectionNotAllowed),
            Err(Failure::Unreachable(..)) => Err(Status::HostUnreachable),
        },
        (Command::Connect, None) => Err(Status::AddrtypeNotSupported),
        _ => Err(Status::CommandNotSupported),
    };
    let (status, linked) = linked.map_or_else(|status| (status, None), |linked| (Status::Success, Some(linked)));
    v5::write_request_status(&mut client, status, Address::Ipv4([0; 4]), 0).await.ok()?;
    let (server, target) = linked?;
    tunnel::serve(client, Default::default(), server, target, connector, slot).await;
    Some(())
}

pub(super) async fn greet(client: &mut impl Stream, wanted: Option<Password>) -> Option<Request> {
    let offered = v5::read_handshake(&mut *client).await.ok()?.methods;
    let mut methods = [Method::Noauth, Method::UsernamePassword].into_iter().skip(usize::from(wanted.is_some()));
    let fitting = methods.find(|method| offered.contains(method));
    let has_password = fitting.as_ref().map(|method| *method == Method::UsernamePassword);
    v5::write_auth_method(&mut *client, fitting.unwrap_or(Method::NoAcceptableMethod)).await.ok()?;
    if has_password? {
        client.read_u8().await.ok().filter(|&version| version == PASSWORD_VERSION)?;
        let shown = [field(client).await?, field(client).await?].join(&b':');
        let fits = wanted.is_none_or(|wanted| wanted == Password::new(shown));
        client.write_all(&[PASSWORD_VERSION, u8::from(!fits)]).await.ok().filter(|()| fits)?;
    }
    v5::read_request(client).await.ok()
}

async fn field(client: &mut impl Stream) -> Option<Vec<u8>> {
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
