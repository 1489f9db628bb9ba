//! One direction of a tunnel that is not read.

use std::io::{self, ErrorKind};

use tokio::io::Interest;
use tokio::net::TcpStream;

const BUFFER: usize = 64 << 10;

/// Sends `start`, then all that comes, and then the end, unless it fails. What it sends is added to `count`.
pub async fn relay(start: Vec<u8>, from: &TcpStream, to: &TcpStream, count: &mut u64) -> io::Result<()> {
    let mut buffer = start;
    loop {
        let mut rest = buffer.as_slice();
        while !rest.is_empty() {
            let length = to.async_io(Interest::WRITABLE, || Ok(rustix::io::write(to, rest)?)).await?;
            (rest, *count) = (&rest[length..], *count + length as u64);
        }
        #[cfg(target_os = "linux")]
        if buffer.len() >= BUFFER / 2 {
            spliced::relay(from, to, count).await?;
        }
        buffer.clear();
        buffer.reserve(BUFFER);
        // Or a fast sender would keep the thread from every other connection.
        tokio::task::consume_budget().await;
        let mut read = || io::Result::Ok(rustix::io::read(from, rustix::buffer::spare_capacity(&mut buffer))?);
        // Tried at once, since a splice stops at an urgent byte as if nothing were there.
        let length = match read() {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => from.async_io(Interest::READABLE, read).await,
            outcome => outcome,
        };
        if length? == 0 {
            return end(to);
        }
    }
}

pub fn end(socket: &TcpStream) -> io::Result<()> {
    Ok(rustix::net::shutdown(socket, rustix::net::Shutdown::Write)?)
}

/// Makes the socket's close a reset, so that a reply which was cut off does not pass for a whole one.
pub fn break_off(socket: &TcpStream) {
    let _ = rustix::net::sockopt::set_socket_linger(socket, Some(std::time::Duration::ZERO));
}

/// A burst goes through a pipe, which spares both copies.
#[cfg(target_os = "linux")]
mod spliced {
    use std::io;
    use std::time::Duration;

    use rustix::pipe::{PipeFlags, SpliceFlags, splice};
    use rustix::process::{Resource, getrlimit};
    use tokio::io::Interest;
    use tokio::net::TcpStream;
    use tokio::sync::Semaphore;

    const PIPE_SIZE: usize = 1 << 20;
    const PAUSE: Duration = Duration::from_millis(100);
    /// Their descriptors are not part of the connections' share.
    static PIPES: Semaphore = Semaphore::const_new(8);

    /// Returns at a pause, at the end, or at once if there is no pipe to be had.
    pub async fn relay(from: &TcpStream, to: &TcpStream, count: &mut u64) -> io::Result<()> {
        let has_room = || getrlimit(Resource::Nofile).current.is_none_or(|most| most >= 1024);
        let Some(_turn) = PIPES.try_acquire().ok().filter(|_| has_room()) else { return Ok(()) };
        let Ok((outlet, inlet)) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC) else { return Ok(()) };
        let _ = rustix::pipe::fcntl_setpipe_size(&inlet, PIPE_SIZE);
        loop {
            let fill = || Ok(splice(from, None, &inlet, None, PIPE_SIZE, SpliceFlags::NONBLOCK)?);
            let filled = tokio::time::timeout(PAUSE, from.async_io(Interest::READABLE, fill)).await;
            // A filter around us may forbid the call.
            let is_refused =
                |cause: &io::Error| matches!(cause.raw_os_error(), Some(libc::ENOSYS | libc::EPERM | libc::EINVAL));
            let mut held =
                filled.unwrap_or(Ok(0)).or_else(|cause| if is_refused(&cause) { Ok(0) } else { Err(cause) })?;
            if held == 0 {
                return Ok(());
            }
            while held > 0 {
                let empty = || Ok(splice(&outlet, None, to, None, held, SpliceFlags::NONBLOCK)?);
                let length = to.async_io(Interest::WRITABLE, empty).await?;
                (held, *count) = (held - length, *count + length as u64);
            }
        }
    }
}
