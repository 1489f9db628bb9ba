//! Drops Linux capabilities.

use std::io;

use caps::CapSet;
pub use caps::Capability;
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

/// Drops every capability, and makes sure that the process can't gain one again.
pub fn drop_all() -> io::Result<()> {
    // They are dropped by number, since the kernel may have capabilities that `caps` has no name for.
    for bit in 0..u64::BITS {
        match rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            // EINVAL means that we are past the last one. EPERM means that we may not, and no_new_privs is enough.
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
