//! The fuzz targets for the parsers in the proxy.

use std::collections::VecDeque;
use std::io;
use std::net::Ipv4Addr;
use std::pin::Pin;
use std::slice::Chunks;
use std::task::{Context, Poll};

use policy::{Host, Network, Origin, Target};
use simple_dns::rdata::RData;
use simple_dns::{Packet, PacketFlag, RCODE};
use tokio::io::{AsyncRead, ReadBuf};
use tokio::runtime::{Builder, Runtime};

use crate::client_hello::{ClientHello, read_client_hello};
use crate::http::Password;
use crate::meter::TokenCounter;

thread_local! {
    static RUNTIME: Runtime = Builder::new_current_thread().enable_time().build().unwrap();
}

/// A stream that returns at most one piece for each read.
struct Client(VecDeque<Vec<u8>>);

impl Client {
    fn new(pieces: Chunks<'_, u8>) -> Self {
        Self(pieces.map(Vec::from).collect())
    }
}

impl AsyncRead for Client {
    fn poll_read(mut self: Pin<&mut Self>, _: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if let Some(piece) = self.0.front_mut() {
            into.put_slice(piece.drain(..into.remaining().min(piece.len())).as_slice());
            self.0.pop_front_if(|piece| piece.is_empty());
        }
        Poll::Ready(Ok(()))
    }
}

pub fn dns(query: &[u8]) {
    const ASSIGNED: Ipv4Addr = Ipv4Addr::new(127, 77, 0, 1);
    let network = Network {
        allow: ["a.test", "*.b.test:22"].map(|rule| rule.parse().unwrap()).into(),
        block: vec![("no.b.test".parse().unwrap(), Origin::FLAG)],
        ..Network::default()
    };
    // This repeats the rules above without the policy's own matching.
    let is_allowed = |name: &str| name == "a.test" || (name.ends_with(".b.test") && name != "no.b.test");
    let assign_address = |host: &Host, _| {
        assert!(is_allowed(&host.to_string()), "a listener is opened for {host}");
        Some(ASSIGNED)
    };
    let report_refusal = |host: &Host, _| assert!(!is_allowed(&host.to_string()), "{host} is refused");
    let Some(reply) = super::dns::answer(query, &network, assign_address, report_refusal) else { return };

    assert_eq!(reply[..2], query[..2], "the reply has another id");
    assert_eq!(query[2] & 0x80, 0, "a reply is answered, which could go on for ever");
    let (query, reply) = (Packet::parse(query).unwrap(), Packet::parse(&reply).expect("the reply does not parse"));
    assert!(reply.has_flags(PacketFlag::RESPONSE));
    let ([question], asked) = (&reply.questions[..], &query.questions[0]) else { panic!("{reply:?}") };
    assert_eq!((&question.qname, question.qtype), (&asked.qname, asked.qtype));
    assert!(reply.answers.len() <= usize::from(reply.rcode() == RCODE::NoError));
    for record in &reply.answers {
        let RData::A(address) = &record.rdata else { panic!("{record:?} is not an IPv4 address") };
        let name = asked.qname.as_bytes().collect::<Vec<_>>().join(&b'.');
        let name = str::from_utf8(&name).unwrap().parse::<Host>().unwrap().to_string();
        let is_localhost = name == "localhost" || name.ends_with(".localhost");
        assert!(is_localhost || is_allowed(&name), "{name} gets an address");
        assert_eq!(Ipv4Addr::from(address.address), if is_localhost { Ipv4Addr::LOCALHOST } else { ASSIGNED });
    }
}

pub fn hello(bytes: &[u8]) {
    let hello = same_in_pieces(bytes, |pieces| {
        let (mut client, mut seen) = (Client::new(pieces), Vec::new());
        let hello = RUNTIME.with(|runtime| runtime.block_on(read_client_hello(&mut client, &mut seen))).unwrap();
        assert!(bytes.starts_with(&seen), "what is passed on is what came");
        hello
    });
    assert!(hello != ClientHello::NotTls || !bytes.starts_with(&[22, 3]), "a handshake passes unchecked");
}

pub fn socks(bytes: &[u8]) {
    for password in [None, Some(Password::new("me:pw"))] {
        let (target, _) = same_in_pieces(bytes, |pieces| {
            let mut client = tokio::io::join(Client::new(pieces), Vec::new());
            let request = RUNTIME.with(|runtime| runtime.block_on(super::socks::handshake(&mut client, password)));
            (request.as_ref().map(super::socks::target), client.into_inner().1)
        });
        let has_shown_it = memchr::memmem::find(bytes, b"\x02me\x02pw").is_some();
        assert!(target.is_none() || password.is_none() || has_shown_it, "let in without the password");
        if let Some(target) = target.flatten() {
            assert_eq!(Target::parse(&target.to_string(), None).ok(), Some(target).filter(|target| target.port != 0));
        }
    }
}

pub fn push(bytes: &[u8]) {
    let commands = same_in_pieces(bytes, |pieces| {
        let mut end = 0;
        let mut so_far = pieces.map(|piece| {
            end += piece.len();
            super::push_check::parse(&bytes[..end])
        });
        so_far.find_map(Result::transpose)
    });
    let Some(Ok(commands)) = commands else { return };
    // Read the commands again as a server would, to show that no change goes unchecked.
    let (mut rest, mut changes) = (bytes, Vec::new());
    while let length @ 1.. = usize::from_str_radix(str::from_utf8(&rest[..4]).unwrap(), 16).unwrap() {
        let line = str::from_utf8(&rest[4..length]).unwrap();
        if let [_, new, name] = line.split(['\0', '\n']).next().unwrap().splitn(3, ' ').collect::<Vec<_>>()[..] {
            changes.push((name.to_owned(), new.trim_matches('0').is_empty()));
        }
        rest = &rest[length..];
    }
    assert_eq!(commands.changes, changes);
}

pub fn meter(bytes: &[u8]) {
    same_in_pieces(bytes, |pieces| {
        let mut counter = TokenCounter::default();
        for piece in pieces {
            let before = counter.tokens().total;
            counter.feed(piece);
            assert!(counter.tokens().total >= before);
        }
        counter.tokens()
    });
}

/// Returns the result of `read` on `bytes`, and checks that it is the same whether they arrive at once or in pieces.
pub fn same_in_pieces<T: PartialEq + std::fmt::Debug>(
    bytes: &[u8],
    read: impl Fn(std::slice::Chunks<'_, u8>) -> T,
) -> T {
    let whole = read(bytes.chunks(usize::MAX));
    for size in [1, 2 + bytes.len() % 61] {
        assert_eq!(read(bytes.chunks(size)), whole, "in pieces of {size}");
    }
    whole
}
