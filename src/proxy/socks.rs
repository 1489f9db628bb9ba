//! The SOCKS5 front end, on the same port as the HTTP one. It takes only CONNECT.

use std::sync::Arc;

use socks5_proto::handshake::{self, Method, password};
use socks5_proto::{Address, Command, Reply, Request, Response};
use tokio::net::TcpStream;

use super::gate::{Failure, Gate, Purpose};
use super::http::Password;
use super::{STALL_TIME, Slot, tunnel};
use crate::policy::{Host, Target};

pub const FIRST_BYTE: u8 = socks5_proto::SOCKS_VERSION;

pub async fn serve(mut client: TcpStream, gate: Arc<Gate>, password: Option<Password>, slot: Slot) -> Option<()> {
    let request = tokio::time::timeout(STALL_TIME, greet(&mut client, password)).await.ok()??;
    let target = match request.address {
        Address::SocketAddress(address) => {
            Some(Target { host: Host::Address(address.ip().to_canonical()), port: address.port() })
        }
        Address::DomainAddress(name, port) => {
            str::from_utf8(&name).ok().and_then(|name| name.parse().ok()).map(|host| Target { host, port })
        }
    };
    let linked = match (request.command, target) {
        (Command::Connect, Some(target)) => match gate.connect(&target, Purpose::Tunnel).await {
            Ok(server) => Ok((server, target)),
            Err(Failure::Refused(..)) => Err(Reply::ConnectionNotAllowed),
            Err(Failure::Unreachable(..)) => Err(Reply::HostUnreachable),
        },
        (Command::Connect, None) => Err(Reply::AddressTypeNotSupported),
        _ => Err(Reply::CommandNotSupported),
    };
    let reply = linked.as_ref().err().copied().unwrap_or(Reply::Succeeded);
    Response::new(reply, Address::unspecified()).write_to(&mut client).await.ok()?;
    let (server, target) = linked.ok()?;
    tunnel::serve(client, server, target, gate, slot).await;
    Some(())
}

async fn greet(client: &mut TcpStream, wanted: Option<Password>) -> Option<Request> {
    let offered = handshake::Request::read_from(client).await.ok()?.methods;
    let fitting = [Method::NONE, Method::PASSWORD]
        .into_iter()
        .skip(usize::from(wanted.is_some()))
        .find(|method| offered.contains(method));
    handshake::Response::new(fitting.unwrap_or(Method::UNACCEPTABLE)).write_to(client).await.ok()?;
    if fitting? == Method::PASSWORD {
        let shown = password::Request::read_from(client).await.ok()?;
        let fits = wanted.is_none_or(|wanted| wanted == Password::new([shown.username, shown.password].join(&b':')));
        password::Response::new(fits).write_to(client).await.ok().filter(|()| fits)?;
    }
    Request::read_from(client).await.ok()
}
