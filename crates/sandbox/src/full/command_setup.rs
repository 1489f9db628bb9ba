//! What the command's process does in the new namespaces before it executes the command.

use std::ffi::OsString;

use rustix::io::Errno;
use sys::Channel;

use super::{mount_rootfs, overmount_server};
use crate::init::Command;
use crate::linux::listener_passing::ListenerPassing;
use crate::linux::ruleset::{self, Access};
use crate::linux::{drop_capabilities, seccomp, trace};
use crate::{Error, Event, Notifications, failed, unless_gone};

/// Confines this process as far as it can while init mounts, and waits for the new root. Returns the command, and the
/// function that does the rest.
pub fn get_ready<'a>(
    init: Channel,
    notifications: Notifications,
    listener_passing: &'a ListenerPassing,
    launcher: &'a Channel,
) -> Result<(Command, impl FnOnce() -> Result<(), Error> + 'a), Error> {
    drop_capabilities()?;
    // The tracer's filter has all the guards' calls, and a process can have only one listener.
    let no_listener =
        install_filter((notifications.for_guards && !notifications.for_trace).then_some(listener_passing))?;
    let (command, access): (_, Option<Vec<(OsString, Access)>>) = init.receive_packed().map_err(|_| Error::Lost)?;
    let access = access.map(|rules| rules.into_iter().map(|(path, access)| (path.into(), access)).collect::<Vec<_>>());
    let (root, _) = init.receive::<u64>().ok().flatten().ok_or(Error::Lost)?;
    // The kernel switches our root with init's. If it ever did not, we would have the host's.
    if root != mount_rootfs::root_id()? {
        return Err(failed("switch the root")(Errno::XDEV));
    }
    let confine = move || {
        access.iter().try_for_each(|access| ruleset::restrict(access, ruleset::Tcp::Free))?;
        if let Some(Error::Confine { cause, .. }) = no_listener {
            unless_gone(launcher.send(&Event::NoListener(cause.to_string()), None))?;
        }
        if notifications.for_trace {
            listener_passing.give(trace::calls()).and_then(|()| listener_passing.await_init())
        } else {
            Ok(())
        }
    };
    Ok((command, confine))
}

/// With a `handover`, the filter also sends the guards' calls to init. If the kernel refuses that, a plain filter is
/// installed and the refusal is returned: the mounts hold without it, but git then fails on them.
fn install_filter(listener_passing: Option<&ListenerPassing>) -> Result<Option<Error>, Error> {
    let refusals = || seccomp::Refusals::common().map_err(seccomp::failure);
    let intercept =
        |it: &ListenerPassing| it.install(&refusals()?.compile(overmount_server::CALLS).map_err(seccomp::failure)?);
    match listener_passing.map(intercept) {
        Some(Ok(())) => Ok(None),
        other => refusals()?.apply().map(|()| other.and_then(Result::err)).map_err(seccomp::failure),
    }
}
