//! What the command's process does in the new namespaces before it executes the command.

use std::ffi::OsString;

use rustix::io::Errno;
use sys::Channel;

use super::{mount_rootfs, overmount_server};
use crate::init::Command;
use crate::linux::listener_passing::ListenerPassing;
use crate::linux::ruleset::{self, Access};
use crate::linux::{drop_capabilities, seccomp, trace};
use crate::{Error, Event, Notifications, failed, ignore_disconnect};

/// Confines this process as far as it can while init is mounting, and waits for the new root. Returns the command, and
/// a function that applies the remaining restrictions.
pub fn prepare_exec<'a>(
    init: Channel,
    notifications: Notifications,
    listener_passing: &'a ListenerPassing,
    launcher: &'a Channel,
) -> Result<(Command, impl FnOnce() -> Result<(), Error> + 'a), Error> {
    drop_capabilities()?;
    // A process can have only one listener. With `--trace` that is the tracer's, which includes the guards' calls.
    let no_listener =
        install_filter((notifications.for_guards && !notifications.for_trace).then_some(listener_passing))?;
    let (command, access): (_, Option<Vec<(OsString, Access)>>) =
        init.receive_packed().map_err(|_| Error::Disconnected)?;
    super::affinity::take_from_init()?;
    let access = access.map(|rules| rules.into_iter().map(|(path, access)| (path.into(), access)).collect::<Vec<_>>());
    let (root, _) = init.receive::<u64>().ok().flatten().ok_or(Error::Disconnected)?;
    // Init's `pivot_root` also changes our root. This checks that it did, or the command would see the host's files.
    if root != mount_rootfs::root_id()? {
        return Err(failed("switch the root")(Errno::XDEV));
    }
    let confine = move || {
        access.iter().try_for_each(|access| ruleset::restrict(access, ruleset::Tcp::Unrestricted))?;
        if let Some(error) = no_listener {
            let cause = if let Error::Confine { cause, .. } = error { cause.to_string() } else { "it is taken".into() };
            ignore_disconnect(launcher.send(&Event::NoListener(cause), None))?;
        }
        if notifications.for_trace {
            listener_passing.install_for(trace::calls()).and_then(|()| listener_passing.await_init())
        } else {
            Ok(())
        }
    };
    Ok((command, confine))
}

/// Installs the seccomp filter. With `listener_passing`, the filter also sends the guards' calls to init. If the kernel
/// refuses that, this installs a plain filter and returns the refusal. The mounts still protect the host then, but git
/// fails when it changes a guarded file.
fn install_filter(listener_passing: Option<&ListenerPassing>) -> Result<Option<Error>, Error> {
    let denylist = || seccomp::Denylist::common().map_err(seccomp::failure);
    let intercept =
        |it: &ListenerPassing| it.install(&denylist()?.compile(overmount_server::CALLS).map_err(seccomp::failure)?);
    match listener_passing.map(intercept) {
        Some(Ok(())) => Ok(None),
        other => denylist()?.apply().map(|()| other.and_then(Result::err)).map_err(seccomp::failure),
    }
}
