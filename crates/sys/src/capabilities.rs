//! Gives up Linux capabilities.

use std::io;

use caps::CapSet;
pub use caps::Capability;
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

/// Leaves the process with none, and with no way to gain one.
pub fn drop_all() -> io::Result<()> {
    // By number, since the kernel may know capabilities that `caps` has no name for.
    for bit in 0..u64::BITS {
        match rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            // That is past the last one, or we lack the right, in which case no_new_privs is enough.
            Err(Errno::INVAL | Errno::PERM) => break,
            result => result?,
        }
    }
    rustix::thread::set_no_new_privs(true)?;
    keep_only(&[])
}

pub fn keep_only(kept: &[Capability]) -> io::Result<()> {
    let kept = kept.iter().copied().collect();
    let set = || {
        caps::clear(None, CapSet::Inheritable)?;
        caps::set(None, CapSet::Effective, &kept)?;
        caps::set(None, CapSet::Permitted, &kept)
    };
    set().map_err(io::Error::other)
}
