//! Copies bytes in one direction of a tunnel that is not intercepted.

use std::io::{self, ErrorKind};

use tokio::io::Interest;
use tokio::net::TcpStream;

const BUFFER_SIZE: usize = 64 << 10;

/// Writes `start` to `to`, followed by everything that arrives on `from`. At the end of `from`, it shuts down `to` for
/// writing. The number of bytes written is added to `count`.
pub async fn relay(start: Vec<u8>, from: &TcpStream, to: &TcpStream, count: &mut u64) -> io::Result<()> {
    let mut buffer = start;
    loop {
        let mut rest = buffer.as_slice();
        while !rest.is_empty() {
            let length = to.async_io(Interest::WRITABLE, || Ok(rustix::io::write(to, rest)?)).await?;
            (rest, *count) = (&rest[length..], *count + length as u64);
        }
        #[cfg(target_os = "linux")]
        if buffer.len() >= BUFFER_SIZE / 2 {
            spliced::relay(from, to, count).await?;
        }
        buffer.clear();
        buffer.reserve(BUFFER_SIZE);
        // Yield now and then, so that a fast sender does not starve the other connections on this thread.
        tokio::task::consume_budget().await;
        let mut read = || io::Result::Ok(rustix::io::read(from, rustix::buffer::spare_capacity(&mut buffer))?);
        // Read before waiting. A splice stops at TCP urgent data as if the socket were empty, so no wake-up may come.
        let length = match read() {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => from.async_io(Interest::READABLE, read).await,
            outcome => outcome,
        };
        if length? == 0 {
            return shutdown_write(to);
        }
    }
}

pub fn shutdown_write(socket: &TcpStream) -> io::Result<()> {
    Ok(rustix::net::shutdown(socket, rustix::net::Shutdown::Write)?)
}

/// Makes closing the socket send a TCP reset, so that the client does not take a truncated reply for a complete one.
pub fn reset_on_close(socket: impl std::os::fd::AsFd) {
    let _ = rustix::net::sockopt::set_socket_linger(socket, Some(std::time::Duration::ZERO));
}

/// Moves a burst of data with splice(2) through a pipe, which avoids copying it into and out of this process.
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
    /// Once a burst has moved this much, the kernel wakes us for a batch, and not for each packet.
    const BULK: u64 = 4 << 20;
    const BATCH: i32 = 256 << 10;
    /// The last bytes of a burst wait for this long. It also ends the batching for a sender that is slow.
    const BATCH_PAUSE: Duration = Duration::from_millis(4);

    /// Limits the number of pipes, because the connection limit does not account for their file descriptors.
    static PIPES: Semaphore = Semaphore::const_new(8);

    /// Returns when the sender pauses or ends. If no pipe is available, it returns at once and the caller copies.
    pub async fn relay(from: &TcpStream, to: &TcpStream, count: &mut u64) -> io::Result<()> {
        let has_room = || getrlimit(Resource::Nofile).current.is_none_or(|limit| limit >= 1024);
        let Some(_permit) = PIPES.try_acquire().ok().filter(|_| has_room()) else { return Ok(()) };
        let Ok((pipe_reader, pipe_writer)) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC) else { return Ok(()) };
        let _ = rustix::pipe::fcntl_setpipe_size(&pipe_writer, PIPE_SIZE);
        let (start, mut is_batching) = (*count, false);
        loop {
            is_batching = is_batching || *count - start >= BULK && sys::set_receive_low_water(from, BATCH).is_ok();
            let pause = if is_batching { BATCH_PAUSE } else { PAUSE };
            let fill = || Ok(splice(from, None, &pipe_writer, None, PIPE_SIZE, SpliceFlags::NONBLOCK)?);
            let filled = tokio::time::timeout(pause, from.async_io(Interest::READABLE, fill)).await;
            // If ralph-box itself runs under a seccomp filter, that may forbid splice.
            let is_refused =
                |cause: &io::Error| matches!(cause.raw_os_error(), Some(libc::ENOSYS | libc::EPERM | libc::EINVAL));
            let mut in_pipe =
                filled.unwrap_or(Ok(0)).or_else(|cause| if is_refused(&cause) { Ok(0) } else { Err(cause) })?;
            if in_pipe == 0 {
                return if is_batching { sys::set_receive_low_water(from, 1) } else { Ok(()) };
            }
            while in_pipe > 0 {
                let empty = || Ok(splice(&pipe_reader, None, to, None, in_pipe, SpliceFlags::NONBLOCK)?);
                let length = to.async_io(Interest::WRITABLE, empty).await?;
                (in_pipe, *count) = (in_pipe - length, *count + length as u64);
            }
        }
    }
}
