//! Full isolation on Linux: namespaces, Landlock, seccomp and no capabilities.

mod affinity;
mod command_setup;
mod etc;
mod forbidden;
mod init_config;
mod init_setup;
mod mount_rootfs;
mod mount_staging;
mod mount_syscalls;
mod netns;
mod overmount_server;
mod plan;

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::path::PathBuf;

use policy::Policy;
use sys::Channel;
use sys::disk::{self, FileType};

use self::forbidden::{Stage, forbidden};
use self::init_setup::Ids;
use self::plan::{Facts, FullPlan};
use super::init::Init;
use super::linux::{proc_files, ruleset};
use super::{Error, Launch, Overmounts, Plan, PlanSummary, Running, Sockets, Starting, unless_gone};

pub fn plan(policy: &Policy) -> impl Plan + use<> {
    let abi = sys::landlock_abi();
    let sockets = if abi < ruleset::GOVERNS_SOCKETS { bound_sockets(policy) } else { Vec::new() };
    FullPlan::new(policy, Facts { has_landlock: abi >= ruleset::FIRST_USABLE, sockets, etc: etc::files(policy) })
}

/// Tries the steps that a machine may forbid.
pub fn is_possible() -> bool {
    let ids = Ids::own();
    let ended = sys::fork_into_namespaces(|| i32::from(init_setup::rehearse(ids).is_err()))
        .and_then(|child| Ok(rustix::process::waitpid(Some(child), rustix::process::WaitOptions::empty())?));
    ended.is_ok_and(|ended| ended.is_some_and(|(_, status)| status.exit_status() == Some(0)))
}

/// Init makes the namespaces and the base of the view, and then waits for its orders.
pub(super) fn start_init(launch: &Launch<'_>) -> Result<(Running, Channel, Overmounts), Error> {
    let ((channel, init_channel), (doors, init_doors), ids) =
        (crate::channel_pair()?, crate::channel_pair()?, Ids::own());
    let (overmounts, init_overmounts) = crate::channel_pair()?;
    let run = |init| init_setup::run(init, ids, launch.notifications, &init_channel, &init_overmounts);
    let be_init = || Init::main(&init_channel, Some([&init_doors, &init_overmounts]), launch, run);
    let init = sys::fork_into_namespaces(be_init).map_err(forbidden(Stage::Create, "create namespaces"))?;
    affinity::send_away(init)?;
    Ok((Running { init, unmounted: None, channel }, doors, Overmounts(overmounts)))
}

impl Plan for FullPlan {
    fn summary(&self) -> &PlanSummary {
        &self.summary
    }

    fn launch(&self, _: &Policy, launch: Launch<'_>) -> Result<Starting, Error> {
        let (running, doors, overmounts) = launch.early.ok_or(Error::Lost)?;
        unless_gone(running.channel.send_packed(&self.config))?;
        let direct = self.config.direct.len();
        let sockets = Box::new(move |running: &Running| {
            let next = || running.take_descriptor();
            let (proxy, resolver) = (next()?.into(), next()?.into());
            let direct = (0..direct).map(|_| next().map(TcpListener::from)).collect::<Result<_, _>>()?;
            Ok(Sockets { proxy, credentials: None, direct, inside: Some((resolver, doors)) })
        });
        let overmounts = launch.notifications.for_guards.then_some(overmounts);
        Ok(Starting { running, has_pty: launch.pty.is_some(), sockets, overmounts })
    }
}

/// The socket files that the host's processes have bound. The kernel does not say where a relative path started, so
/// each writable folder is tried.
fn bound_sockets(policy: &Policy) -> Vec<PathBuf> {
    let names = proc_files::unix_socket_paths();
    let paths: BTreeSet<PathBuf> =
        names.iter().flat_map(|name| policy.guards.roots.iter().map(move |root| root.join(name))).collect();
    let found = paths.iter().map(|path| disk::resolve(path)).filter(|found| found.kind == Some(FileType::Socket));
    found.map(|found| found.real).collect()
}
