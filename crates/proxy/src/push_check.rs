//! Checks a push over git's smart HTTP protocol against the push guard. A refusal is sent in a form that git prints.

use std::pin::Pin;
use std::task::{Context, Poll};

use gix_packetline::PacketLineRef;
use gix_packetline::decode::{Stream, streaming};
use http_body_util::BodyExt;
use hyper::body::{Bytes, Frame};
use hyper::{Request, StatusCode, header};
use percent_encoding::percent_decode_str;
use policy::{PushGuard, Target, UrlPath};

use crate::CLIENT_TIMEOUT;
use crate::http_util::{Body, Refused, full_reply};

const SERVICE: &str = "git-receive-pack";
/// Enough for a few hundred refs. The commands are buffered, and parsed again as each piece arrives.
const MAX_COMMANDS_SIZE: usize = 64 << 10;

/// The list of ref updates with which a push starts.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Commands {
    /// Each ref's name, and whether it is to be deleted.
    pub(super) changes: Vec<(String, bool)>,
    has_side_band: bool,
    /// Push options follow the commands. A forge can take them as orders, such as to merge or to skip its checks.
    has_options: bool,
}

/// Returns the request unchanged, unless it is part of a push that `guard` forbids or that can't be parsed.
pub async fn check(
    guard: &PushGuard,
    target: &Target,
    path: &UrlPath,
    request: Request<Body>,
) -> Result<Request<Body>, Refused> {
    let (path, query) = (
        path.decoded.to_lowercase(),
        percent_decode_str(request.uri().query().unwrap_or_default()).decode_utf8_lossy(),
    );
    let content_types = request.headers().get_all(header::CONTENT_TYPE);
    let has_push_type = content_types
        .iter()
        .any(|content_type| String::from_utf8_lossy(content_type.as_bytes()).to_lowercase().contains(SERVICE));
    if request.method().is_safe() {
        let repository = path.strip_suffix("/info/refs").filter(|_| query.contains(SERVICE));
        return Ok(repository
            .map_or(Ok(()), |repository| guard.check_repository(target, repository))
            .map(|()| request)?);
    }
    if !has_push_type && !path.contains(SERVICE) && !query.to_lowercase().contains(SERVICE) {
        return Ok(request);
    }
    let unreadable =
        || Refused::from("[git] can't read it; push with git itself, unsigned, and at most 300 refs".to_owned());
    let repository = path.strip_suffix(SERVICE).filter(|_| query.is_empty()).ok_or_else(unreadable)?;
    guard.check_repository(target, repository)?;
    if request.headers().contains_key(header::CONTENT_ENCODING) {
        return Err(unreadable());
    }
    let (head, mut body) = request.into_parts();
    let mut seen = Vec::new();
    let read = async {
        loop {
            let data = body.frame().await?.ok()?.into_data().unwrap_or_default();
            seen.extend(data);
            if let Some(commands) = parse(&seen).ok()? {
                return Some(commands);
            }
            (seen.len() < MAX_COMMANDS_SIZE).then_some(())?;
        }
    };
    let commands = tokio::time::timeout(CLIENT_TIMEOUT, read).await.ok().flatten().ok_or_else(unreadable)?;
    let options = commands.has_options.then(|| "[git] allows no push options; leave out -o".to_owned());
    let verdict = |name, deletes| guard.check_change(name, deletes).err().or(options.clone());
    let verdicts: Vec<_> = commands.changes.iter().map(|(name, deletes)| (name, verdict(name, *deletes))).collect();
    let Some((name, Some(why))) = verdicts.iter().find(|(_, refusal)| refusal.is_some()) else {
        return Ok(Request::from_parts(head, ReplayedBody { seen: Some(seen.into()), rest: body }.boxed()));
    };
    // Once git has sent its commands, it prints no error page, only a status report for each ref. It reads that report
    // only after it has sent the whole pack.
    while let Some(Ok(_)) = body.frame().await {}
    let mut report = pkt_line(b"unpack ok\n");
    for (name, refusal) in &verdicts {
        let reason = refusal.as_deref().unwrap_or("another ref of this push is refused");
        report.extend(pkt_line(format!("ng {name} ralph-box: {reason}\n").as_bytes()));
    }
    report.extend(b"0000");
    if commands.has_side_band {
        report = report.chunks(990).flat_map(|piece| pkt_line(&[&[1], piece].concat())).chain(*b"0000").collect();
    }
    Err(Refused {
        why: format!("{why} ({name})"),
        reply: Some(Box::new(full_reply(StatusCode::OK, "application/x-git-receive-pack-result", report))),
    })
}

/// Parses the commands at the start of a push. Returns `Ok(None)` if they continue beyond `bytes`.
pub fn parse(mut bytes: &[u8]) -> Result<Option<Commands>, ()> {
    let mut commands = Commands::default();
    while let Stream::Complete { line, bytes_consumed } = streaming(bytes).map_err(drop)? {
        bytes = &bytes[bytes_consumed..];
        let text = match line {
            PacketLineRef::Flush => return Ok(Some(commands)),
            PacketLineRef::Data(data) => str::from_utf8(data).map_err(drop)?,
            _ => return Err(()),
        };
        let (command, capabilities) =
            text.strip_suffix('\n').unwrap_or(text).split_once('\0').unwrap_or((text.trim_end_matches('\n'), ""));
        commands.has_side_band |= capabilities.contains("side-band");
        commands.has_options |= capabilities.contains("push-options");
        let is_id = |id: &str| [40, 64].contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        match command.split(' ').collect::<Vec<_>>()[..] {
            ["shallow", id] if is_id(id) => {}
            [old, new, name] if is_id(old) && is_id(new) && name.len() < 4096 && !name.contains(char::is_control) => {
                commands.changes.push((name.to_owned(), new.bytes().all(|byte| byte == b'0')));
            }
            _ => return Err(()),
        }
    }
    Ok(None)
}

fn pkt_line(data: &[u8]) -> Vec<u8> {
    [format!("{:04x}", data.len() + 4).as_bytes(), data].concat()
}

/// A body that first replays the bytes that were read for the check, and then continues with the rest.
struct ReplayedBody {
    seen: Option<Bytes>,
    rest: Body,
}

impl hyper::body::Body for ReplayedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        match self.seen.take() {
            Some(seen) => Poll::Ready(Some(Ok(Frame::data(seen)))),
            None => Pin::new(&mut self.rest).poll_frame(context),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_is_read_and_anything_else_is_an_error() {
        let (id, none) = ("a".repeat(40), "0".repeat(40));
        let lines = [
            format!("shallow {id}\n"),
            format!("{none} {id} refs/heads/a\0 side-band-64k"),
            format!("{id} {none} refs/heads/b\n"),
        ];
        let bytes: Vec<u8> = lines.iter().flat_map(|line| pkt_line(line.as_bytes())).chain(*b"0000PACK").collect();
        let changes = vec![("refs/heads/a".into(), false), ("refs/heads/b".into(), true)];
        assert_eq!(parse(&bytes), Ok(Some(Commands { changes, has_side_band: true, has_options: false })));
        assert_eq!(parse(&bytes[..bytes.len() - 6]), Ok(None));
        for line in ["push-cert\0".to_owned(), format!("{id} {id} a b"), format!("{id} 0 a"), format!("{id} {id} a\nb")]
        {
            assert_eq!(parse(&pkt_line(line.as_bytes())), Err(()), "{line}");
        }
        assert!(parse(b"0001").is_err() && parse(b"zzzz").is_err());
    }
}
