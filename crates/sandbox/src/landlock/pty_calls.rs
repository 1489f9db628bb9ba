//! Opens ptys for the box. A Landlock rule for /dev/pts would also give it the user's other terminals.

use rustix::fs::OFlags;
use rustix::io::Errno;
use sys::{Response, disk};

use crate::linux::caller::Caller;

/// Answers `TIOCGPTPEER` by opening the slave end of a pty that the box has created.
pub fn open_peer(caller: &Caller) -> Result<Response, Errno> {
    let number = || caller.field(&format!("fdinfo/{}", caller.int(0)), "tty-index").ok_or(Errno::NOTTY);
    let (before, flags) = (number()?, OFlags::from_bits_retain(caller.int(2).cast_unsigned()));
    let kept = flags & (OFlags::ACCMODE | OFlags::NONBLOCK);
    let file = disk::open(format!("/dev/pts/{before}").as_ref(), kept | OFlags::NOCTTY)?;
    // The box could have closed the pty meanwhile. We check again now that its number can't be reused.
    if number()? != before {
        return Err(Errno::BADF);
    }
    Ok(Response::Descriptor { file, close_on_exec: flags.contains(OFlags::CLOEXEC) })
}
