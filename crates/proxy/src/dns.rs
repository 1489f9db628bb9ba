//! The box's name server. It answers from the policy alone and forwards no query, since a query could carry data out.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::Arc;

use policy::{Host, Network, Refusal};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};
use tokio::net::UdpSocket;

use crate::listeners::HostListeners;

/// Clients may cache an answer for long, because a name keeps its address for the whole run.
const TTL_SECONDS: u32 = 3600;

pub async fn serve(socket: UdpSocket, mut listeners: HostListeners) {
    let connector = listeners.connector.clone();
    let mut buffer = [0; 1500];
    loop {
        let Ok((length, client)) = socket.recv_from(&mut buffer).await else { continue };
        let assign_address = |host: &Host, ports| listeners.address_of(host, ports);
        let report_refusal = |host: &Host, refusal| connector.report_refusal(host, None, refusal);
        let mut network = connector.network();
        if connector.questions.are_asked {
            // Any name gets an address, so that there is a connection to hold. That one is checked by the real rules.
            Arc::make_mut(&mut network).allow.extend("*".parse());
        }
        if let Some(reply) = answer(&buffer[..length], &network, assign_address, report_refusal) {
            let _ = socket.send_to(&reply, client).await;
        }
    }
}

/// Builds the reply to the first question in `query`. Returns `None` if the packet is not a valid query.
///
/// `assign_address` gets an allowed name with its allowed ports, and returns the address at which the box reaches it.
pub fn answer(
    query: &[u8],
    network: &Network,
    assign_address: impl FnOnce(&Host, BTreeSet<u16>) -> Option<Ipv4Addr>,
    report_refusal: impl FnOnce(&Host, Refusal),
) -> Option<Vec<u8>> {
    let query = Packet::parse(query).ok().filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
    let question = query.questions.first()?;
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE | PacketFlag::AUTHORITATIVE_ANSWER);
    reply.questions.push(question.clone());
    match look_up(question, network, assign_address, report_refusal) {
        Ok(address) => {
            let record = |address: Ipv4Addr| {
                ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL_SECONDS, RData::A(address.into()))
            };
            reply.answers.extend(address.map(record));
        }
        Err(code) => *reply.rcode_mut() = code,
    }
    reply.build_bytes_vec().ok()
}

/// Returns `Ok(None)` if the name is allowed, but the question asks for something other than an IPv4 address.
fn look_up(
    question: &Question<'_>,
    network: &Network,
    assign_address: impl FnOnce(&Host, BTreeSet<u16>) -> Option<Ipv4Addr>,
    report_refusal: impl FnOnce(&Host, Refusal),
) -> Result<Option<Ipv4Addr>, RCODE> {
    let name = question.qname.as_bytes().collect::<Vec<_>>().join(&b'.');
    let Ok(Ok(host @ Host::Name(_))) = &str::from_utf8(&name).map(str::parse) else {
        return Err(RCODE::NameError);
    };
    let wants_v4 = question.qtype == QTYPE::TYPE(TYPE::A);
    if host.is_loopback() {
        return Ok(wants_v4.then_some(Ipv4Addr::LOCALHOST));
    }
    match network.ports(host) {
        Ok(ports) if wants_v4 => assign_address(host, ports).map(Some).ok_or(RCODE::ServerFailure),
        Ok(_) => Ok(None),
        Err(refusal) => {
            if wants_v4 || question.qtype == QTYPE::TYPE(TYPE::AAAA) {
                report_refusal(host, refusal);
            }
            Err(RCODE::NameError)
        }
    }
}
