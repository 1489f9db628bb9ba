//! `ralph-box --connect HOST PORT`: runs inside a box as ssh's `ProxyCommand`, and relays standard input and output
//! through the proxy.

use std::ffi::OsString;
use std::io::{self, Write};
use std::net::Shutdown;

use policy::Target;

use super::Error;

pub fn run(words: &[OsString]) -> Result<u8, Error> {
    let words: Vec<_> = words.iter().map(|word| word.to_string_lossy()).collect();
    let [host, port] = &words[..] else { return Err(Error::Flags("--connect takes a host and a port".into())) };
    let authority = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    let target = Target::parse(&authority, None).map_err(|cause| Error::Flags(format!("{authority}: {cause}")))?;
    let fix = "ralph-box has printed the flag that allows it, outside the box";
    relay(&target).map(|()| 0).map_err(|cause| Error::Io { step: format!("reach {target}"), cause, fix })
}

fn relay(target: &Target) -> io::Result<()> {
    let server = proxy::connect_through(std::env::var("HTTPS_PROXY").ok(), target)?;
    let mut upward = server.try_clone()?;
    std::thread::Builder::new().spawn(move || pump(io::stdin(), &mut upward).and(upward.shutdown(Shutdown::Write)))?;
    pump(server, &mut io::stdout())
}

fn pump(mut from: impl io::Read, to: &mut impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while let length @ 1.. = from.read(&mut buffer)? {
        to.write_all(&buffer[..length]).and_then(|()| to.flush())?;
    }
    Ok(())
}
