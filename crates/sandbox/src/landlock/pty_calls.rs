//! The box's own ptys. Init opens them for it, since a rule for /dev/pts would open the user's terminals too.

use rustix::fs::OFlags;
use rustix::io::Errno;
use sys::{Answer, disk};

use crate::linux::caller::Caller;

/// Opens the inner end of a pty that the box has made.
pub fn open_peer(caller: &Caller) -> Result<Answer, Errno> {
    let number = || caller.field(&format!("fdinfo/{}", caller.int(0)), "tty-index").ok_or(Errno::NOTTY);
    let (before, flags) = (number()?, OFlags::from_bits_retain(caller.int(2).cast_unsigned()));
    let kept = flags & (OFlags::ACCMODE | OFlags::NONBLOCK);
    let file = disk::open(format!("/dev/pts/{before}").as_ref(), kept | OFlags::NOCTTY)?;
    // Now that we hold it, the number can't pass to another terminal.
    if number()? != before {
        return Err(Errno::BADF);
    }
    Ok(Answer::Descriptor { file, close_on_exec: flags.contains(OFlags::CLOEXEC) })
}
