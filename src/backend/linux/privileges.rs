//! Capabilities.

use rustix::io::Errno;
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::backend::Error;

/// Leaves the process with none, and with no way to gain one.
pub fn drop_all() -> Result<(), Error> {
    let drop_all = || {
        for bit in 0..u64::BITS {
            match rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
                // Past the last one that this kernel knows, or as an ordinary user, whom no_new_privs holds.
                Err(Errno::INVAL | Errno::PERM) => break,
                result => result?,
            }
        }
        rustix::thread::set_no_new_privs(true)?;
        keep_only(CapabilitySet::empty())
    };
    drop_all().map_err(|cause| Error::Confine { layer: "the drop of capabilities", cause: cause.into() })
}

pub fn keep_only(kept: CapabilitySet) -> Result<(), Errno> {
    rustix::thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )
}
