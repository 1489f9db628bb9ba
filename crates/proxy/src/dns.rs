//! The box's name server. It answers from the policy alone, and passes no query on.

use std::net::Ipv4Addr;

use policy::Host;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};
use tokio::net::UdpSocket;

use crate::listeners::Directory;

/// An address stays the same for the whole run.
const SECONDS_TO_LIVE: u32 = 3600;

pub async fn serve(socket: UdpSocket, mut directory: Directory) {
    let mut buffer = [0; 1500];
    loop {
        if let Ok((length, client)) = socket.recv_from(&mut buffer).await
            && let Some(reply) = reply(&buffer[..length], &mut directory)
        {
            let _ = socket.send_to(&reply, client).await;
        }
    }
}

fn reply(query: &[u8], directory: &mut Directory) -> Option<Vec<u8>> {
    let query = Packet::parse(query).ok().filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
    let question = query.questions.first()?;
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE | PacketFlag::AUTHORITATIVE_ANSWER);
    reply.questions.push(question.clone());
    match look_up(question, directory) {
        Ok(address) => {
            let record = |address: Ipv4Addr| {
                ResourceRecord::new(question.qname.clone(), CLASS::IN, SECONDS_TO_LIVE, RData::A(address.into()))
            };
            reply.answers.extend(address.map(record));
        }
        Err(code) => *reply.rcode_mut() = code,
    }
    reply.build_bytes_vec().ok()
}

/// `None` for an allowed name that is asked for anything but an IPv4 address.
fn look_up(question: &Question<'_>, directory: &mut Directory) -> Result<Option<Ipv4Addr>, RCODE> {
    let name = question.qname.as_bytes().collect::<Vec<_>>().join(&b'.');
    let Ok(Ok(host @ Host::Name(_))) = &str::from_utf8(&name).map(str::parse) else {
        return Err(RCODE::NameError);
    };
    let wants_v4 = question.qtype == QTYPE::TYPE(TYPE::A);
    if host.is_loopback() {
        return Ok(wants_v4.then_some(Ipv4Addr::LOCALHOST));
    }
    match directory.connector.network().ports(host) {
        Ok(ports) if wants_v4 => directory.address_of(host, ports).map(Some).ok_or(RCODE::ServerFailure),
        Ok(_) => Ok(None),
        Err(refusal) => {
            if wants_v4 || question.qtype == QTYPE::TYPE(TYPE::AAAA) {
                directory.connector.refuse(host, None, refusal);
            }
            Err(RCODE::NameError)
        }
    }
}
