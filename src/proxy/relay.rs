//! One direction of a tunnel that is not read.

use std::io::{self, ErrorKind};

use tokio::net::TcpStream;

const BUFFER: usize = 64 << 10;

/// Sends `start`, then all that comes, and then the end. What it sends is added to `count`.
pub async fn relay(start: Vec<u8>, from: &TcpStream, to: &TcpStream, count: &mut u64) -> io::Result<()> {
    let mut buffer = start;
    let copy = async {
        loop {
            let mut rest = buffer.as_slice();
            while !rest.is_empty() {
                let length = to.async_io(tokio::io::Interest::WRITABLE, || to.try_write(rest)).await?;
                (rest, *count) = (&rest[length..], *count + length as u64);
            }
            #[cfg(target_os = "linux")]
            if buffer.len() >= BUFFER / 2 {
                spliced::relay(from, to, count).await?;
            }
            buffer.clear();
            // Or a fast sender would keep the thread from every other connection.
            tokio::task::consume_budget().await;
            from.readable().await?;
            buffer.reserve(BUFFER);
            match from.try_read_buf(&mut buffer) {
                Ok(0) => return Ok(()),
                Err(cause) if cause.kind() != ErrorKind::WouldBlock => return Err(cause),
                _ => {}
            }
        }
    };
    let copied: io::Result<()> = copy.await;
    copied.and(rustix::net::shutdown(to, rustix::net::Shutdown::Write).map_err(Into::into))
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
            let mut held = filled.unwrap_or(Ok(0))?;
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
