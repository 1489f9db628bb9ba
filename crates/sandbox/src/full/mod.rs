//! Full isolation on Linux, which uses namespaces, Landlock and seccomp, and drops all capabilities. `plan` decides
//! what to mount. `init_setup` and `command_setup` list the steps of init and of the command's process in order.

pub mod affinity;
mod command_setup;
mod forbidden;
mod init_config;
mod init_setup;
mod mount_copy;
mod mount_rootfs;
mod mount_staging;
mod mount_syscalls;
mod netns;
mod overmount_server;
mod plan;

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Duration;

use policy::Policy;
use sys::disk::{self, FileType};

use self::forbidden::{Stage, forbidden};
use self::init_setup::UserIds;
use self::plan::{FullPlan, HostInfo};
use super::init::Init;
use super::linux::{proc_files, ruleset};
use super::{
    EarlyInit, Error, Launch, OvermountClient, Plan, PlanSummary, Running, Sockets, Starting, ignore_disconnect,
};

pub fn plan(policy: &Policy) -> impl Plan + use<> {
    let abi = sys::landlock_abi();
    let sockets = if abi < ruleset::ABI_UNIX_SOCKETS { bound_sockets(policy) } else { Vec::new() };
    FullPlan::new(policy, HostInfo { has_landlock: abi >= ruleset::ABI_MINIMUM, sockets })
}

/// Whether this machine allows full isolation. It tries the steps that could be forbidden in a child process.
pub fn is_possible() -> bool {
    works_in_namespaces(|| init_setup::probe().is_ok())
}

pub fn can_mount(overlay: &policy::Overlay) -> bool {
    works_in_namespaces(|| mount_copy::mount_folders(overlay).is_ok())
}

fn works_in_namespaces(steps: impl FnOnce() -> bool) -> bool {
    let ids = UserIds::own();
    let ended = sys::fork_into_namespaces(|| i32::from(!(ids.map().is_ok() && steps())))
        .and_then(|child| Ok(rustix::process::waitpid(Some(child), rustix::process::WaitOptions::empty())?));
    ended.is_ok_and(|ended| ended.is_some_and(|(_, status)| status.exit_status() == Some(0)))
}

/// Starts init, which creates the namespaces and the base mounts, and then waits for its configuration.
pub(super) fn start_init(launch: &Launch<'_>) -> Result<EarlyInit, Error> {
    let ((channel, init_channel), (socket_requests, init_socket_requests), ids) =
        (crate::channel_pair()?, crate::channel_pair()?, UserIds::own());
    // The proxy gets the other end, and must not be able to stall init with half a request.
    init_socket_requests.set_timeout(Duration::from_secs(1)).map_err(crate::failed("talk to the box"))?;
    let (overmounts, init_overmounts) = crate::channel_pair()?;
    let run = |init| init_setup::run(init, ids, launch.notifications, &init_channel, &init_overmounts);
    let be_init = || Init::main(&init_channel, Some([&init_socket_requests, &init_overmounts]), launch, run);
    let init = sys::fork_into_namespaces(be_init).map_err(forbidden(Stage::Create, "create namespaces"))?;
    affinity::move_to_other_cpu(init)?;
    let running = Running { init, run_folder: None, channel };
    Ok(EarlyInit { running, socket_requests, overmounts: OvermountClient(overmounts) })
}

impl Plan for FullPlan {
    fn summary(&self) -> &PlanSummary {
        &self.summary
    }

    fn launch(&self, _: &Policy, launch: Launch<'_>) -> Result<Starting, Error> {
        let EarlyInit { running, socket_requests, overmounts } = launch.early_init.ok_or(Error::Disconnected)?;
        ignore_disconnect(running.channel.send_packed(&self.config))?;
        let direct = self.config.direct.len();
        let sockets = Box::new(move |running: &Running| {
            let next = || running.take_descriptor();
            let (proxy, resolver) = (next()?.into(), next()?.into());
            let direct = (0..direct).map(|_| next().map(TcpListener::from)).collect::<Result<_, _>>()?;
            Ok(Sockets { proxy, credentials: None, direct, inside: Some((resolver, socket_requests)) })
        });
        let overmounts = launch.notifications.for_guards.then_some(overmounts);
        Ok(Starting { running, has_pty: launch.pty.is_some(), sockets, overmounts })
    }
}

/// Returns the socket files that the host's processes have bound. The kernel does not say which folder a relative path
/// started from, so each writable folder is tried.
fn bound_sockets(policy: &Policy) -> Vec<PathBuf> {
    let names = proc_files::unix_socket_paths();
    let paths: BTreeSet<PathBuf> =
        names.iter().flat_map(|name| policy.guards.roots.iter().map(move |root| root.join(name))).collect();
    let found = paths.iter().map(|path| disk::resolve(path)).filter(|found| found.kind == Some(FileType::Socket));
    found.map(|found| found.real).collect()
}
