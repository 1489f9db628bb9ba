//! Turns a policy into a list of mounts. Nothing here does any I/O. `mount_rootfs` makes the mounts.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::path::{Path, PathBuf};

use policy::{BackendPaths, Origin, Part, Policy, Tier};

use super::init_config::{InitConfig, Mount, Source};
use crate::init::Command;
use crate::{DEVICES, GENERATED, PlanSummary, TEMP_FOLDERS};

/// The proxy's address in the box. The port is above the ephemeral range, and no well-known server uses it.
pub const PROXY: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 61080));
pub const RESOLVER: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 53));

const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];
/// With more pinned folders than this, init pins them early and on a separate mount, which is faster.
pub const FEW_PINS: usize = 64;

/// What the plan needs to know about this machine.
#[derive(Default)]
pub struct HostInfo {
    pub has_landlock: bool,
    /// The host's socket files, which must be masked if this kernel's Landlock can't block them.
    pub sockets: Vec<PathBuf>,
}

pub struct FullPlan {
    pub(super) config: InitConfig,
    pub(super) summary: PlanSummary,
}

impl FullPlan {
    pub(super) fn new(policy: &Policy, host: HostInfo) -> Self {
        let generated = Path::new(GENERATED);
        let mut env =
            policy.environment(&BackendPaths { temp: "/tmp".as_ref(), generated, proxy: &format!("http://{PROXY}") });
        // The rules go in first, because a map is built fastest from many entries that are already sorted.
        let mut wanted: BTreeMap<PathBuf, Source> = policy_sources(policy).collect();
        for (at, source) in own_sources(policy, &host) {
            wanted.entry(at).or_insert(source);
        }
        wanted.extend(policy.files.stand_ins.iter().map(|(at, file)| (at.clone(), Source::StandIn(file.clone()))));
        for (number, private) in policy.private.iter().enumerate() {
            let at = private.replaces.clone().unwrap_or_else(|| generated.join(format!("state-{number}")));
            env.extend(private.variable.clone().map(|name| (name.into(), at.clone().into())));
            wanted.insert(at, Source::PrivateFolder(private.stored.clone()));
        }
        // These come after the rules. Denying the host's /tmp, for example, must not take away the box's own.
        for (folder, source) in private_folders() {
            if !matches!(wanted.get(&folder), Some(Source::Host { .. } | Source::PrivateFolder(_))) {
                wanted.insert(folder, source);
            }
        }
        let (mounts, mount_points) = to_mounts(wanted, policy);
        let warnings = (!host.has_landlock).then(|| {
            "this kernel has no usable Landlock, so only namespaces and seccomp confine the box, and it can reach \
             sockets that appear in granted folders; use Linux 5.19 or later with Landlock enabled"
                .to_owned()
        });
        let covered = mounts.iter().filter(|mount| mount.is_restriction()).map(|mount| mount.at.clone()).collect();
        let pinning = mounts.iter().filter(|mount| mount.pins > 0).map(|mount| &mount.at);
        let pins: Vec<OsString> = pinning.chain(policy.guards.entries.keys()).map(Into::into).collect();
        let named = policy.files.rules().filter(|(_, rule)| rule.origin.is_user() && rule.tier != Tier::Denied);
        Self {
            config: InitConfig {
                mounts,
                copy: policy.copy.clone(),
                has_landlock: host.has_landlock,
                named: named.map(|(path, _)| path.into()).collect(),
                command: Command { arguments: policy.command.clone(), env, folder: policy.folder.clone().into() },
                direct: policy.network.loopback().into_iter().collect(),
                pins: if pins.len() > FEW_PINS { pins } else { Vec::new() },
            },
            summary: PlanSummary {
                mount_points,
                covered,
                warnings: warnings.into_iter().collect(),
                ..PlanSummary::default()
            },
        }
    }
}

/// Returns the mounts that nearly every plan starts with. Init makes them while it waits for the plan.
pub fn base() -> Vec<Mount> {
    // /dev/pts is left out, because a file system can be attached only once and the base may be discarded.
    let mut sources = BTreeMap::from([("/".into(), Source::EmptyFolder)]);
    sources.extend(devices().chain(private_folders()));
    let mount = |(at, source)| Mount { at, source, over_host: false, in_writable: false, required: true, pins: 0 };
    sources.into_iter().map(mount).collect()
}

fn devices() -> impl Iterator<Item = (PathBuf, Source)> {
    let links = DEVICE_LINKS.map(|(at, content)| (at.into(), Source::Link(content.into())));
    DEVICES.map(|device| (device.into(), Source::Device)).into_iter().chain(links)
}

fn private_folders() -> impl Iterator<Item = (PathBuf, Source)> {
    let scratch = TEMP_FOLDERS.map(|folder| (folder.into(), Source::TempFolder));
    scratch.into_iter().chain([("/dev".into(), Source::EmptyFolder), ("/proc".into(), Source::Proc)])
}

/// Returns the mounts that remain to be made on top of `base`, or `None` if `mounts` conflict with it.
pub fn remaining_mounts<'a>(base: &[Mount], mounts: &'a [Mount]) -> Option<Vec<&'a Mount>> {
    let (below, rest): (Vec<&Mount>, _) =
        mounts.iter().partition(|mount| base.iter().any(|made| made.at.starts_with(&mount.at)));
    below.into_iter().eq(base).then_some(rest)
}

fn own_sources(policy: &Policy, host: &HostInfo) -> BTreeMap<PathBuf, Source> {
    let mut sources = BTreeMap::from([("/".into(), Source::EmptyFolder), ("/dev/pts".into(), Source::Devpts)]);
    sources.extend(policy.files.links.iter().map(|(at, content)| (at.clone(), Source::Link(content.clone()))));
    sources.extend(devices());
    // The box can't reach the host's name servers and directory services.
    let name_services = [
        // Without a search list, the C library would derive one from the host name, and send each query twice.
        ("/etc/resolv.conf", format!("nameserver {}\nsearch .\n", RESOLVER.ip())),
        ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n".to_owned()),
    ];
    let texts = name_services.map(|(path, text)| (path.into(), vec![Part::Bytes(text.into())])).into_iter();
    let texts = texts.chain(policy.system_files.clone()).chain(policy.generated(GENERATED.as_ref()));
    sources.extend(texts.map(|(at, text)| (at, Source::GeneratedFile(text))));
    sources.extend(host.sockets.iter().map(|at| (at.clone(), Source::Mask { passable: false })));
    sources
}

fn policy_sources(policy: &Policy) -> impl Iterator<Item = (PathBuf, Source)> {
    let files = &policy.files;
    let rules = files.rules().filter(|(path, rule)| {
        rule.origin != Origin::Private && !DEVICES.iter().any(|&device| path.as_os_str() == device)
    });
    // Denying the root changes nothing, because whatever is not granted is denied already.
    rules.filter(|(path, rule)| path.parent().is_some() || rule.tier != Tier::Denied).map(|(path, rule)| {
        let source = match rule.tier {
            Tier::Denied => Source::Mask { passable: false },
            tier => Source::Host { writable: tier == Tier::ReadWrite },
        };
        (path.to_owned(), source)
    })
}

/// Drops each mount that its parent mount makes redundant, and records how the others relate to their parents. Also
/// returns the mount points that will be created in private folders.
fn to_mounts(wanted: BTreeMap<PathBuf, Source>, policy: &Policy) -> (Vec<Mount>, Vec<PathBuf>) {
    let mut mounts: Vec<Mount> = Vec::new();
    let mut mount_points = Vec::new();
    let mut enclosing: Vec<usize> = Vec::new();
    for (at, source) in wanted {
        while enclosing.pop_if(|&mut above| !at.starts_with(&mounts[above].at)).is_some() {}
        let above = enclosing.last().map(|&above| &mounts[above]);
        let over_host = above.is_some_and(|above| matches!(above.source, Source::Host { .. }));
        let is_redundant = match &source {
            Source::Host { .. } => above.is_some_and(|above| above.source == source),
            Source::Link(_) => over_host,
            Source::Mask { .. } => !over_host,
            Source::StandIn(_) => !over_host && !above.is_some_and(|above| matches!(above.source, Source::Mask { .. })),
            _ => false,
        };
        // Nothing can be made beneath a link, or in /proc.
        if is_redundant || above.is_some_and(|above| matches!(above.source, Source::Link(_) | Source::Proc)) {
            continue;
        }
        let in_writable = above.is_some_and(|above| above.source == Source::Host { writable: true });
        let mut pins = 0;
        match above.map(|above| (&above.at, &above.source)) {
            Some((top, Source::Host { writable: true })) => {
                pins = at.ancestors().skip(1).take_while(|folder| folder != top).count()
            }
            Some((top, Source::PrivateFolder(stored))) => {
                mount_points.extend(at.strip_prefix(top).map(|rest| stored.join(rest)))
            }
            _ => {}
        }
        // If a hidden file has vanished, the launch must fail. Another box may have moved it to a visible path.
        let hidden = matches!(source, Source::Mask { .. } | Source::StandIn(_)) && policy.guards.existing.contains(&at);
        if let Some(Source::Mask { passable }) = enclosing.last().map(|&above| &mut mounts[above].source) {
            *passable = true;
        }
        enclosing.push(mounts.len());
        mounts.push(Mount { required: !over_host || hidden, at, source, over_host, in_writable, pins });
    }
    (mounts, mount_points)
}

#[cfg(test)]
mod tests {
    use policy::Files;

    use super::*;

    fn plan(rules: &[(&str, Tier)]) -> FullPlan {
        let mut files = Files::default();
        rules.iter().for_each(|(path, tier)| files.add(path.into(), *tier, Origin::FLAG));
        FullPlan::new(&Policy { files: files.into(), ..Policy::default() }, HostInfo::default())
    }

    fn mounts_in(plan: &FullPlan, folder: &str) -> Vec<String> {
        let inside = plan.config.mounts.iter().filter(|mount| mount.at.starts_with(folder));
        inside
            .map(|mount| format!("{} {:?} {:?}", mount.at.display(), mount.source, Vec::from_iter(mount.pinned())))
            .collect()
    }

    #[test]
    fn only_what_changes_the_rootfs_is_mounted() {
        let plan = plan(&[
            ("/p", Tier::ReadWrite),
            ("/p/same", Tier::ReadWrite),
            ("/p/a/b/hidden", Tier::Denied),
            ("/p/a/b/hidden/again", Tier::Denied),
            ("/p/closed", Tier::Denied),
            ("/p/closed/key", Tier::Auth),
            ("/q/unlisted", Tier::Denied),
        ]);
        let expected = [
            "/p Host { writable: true } []",
            r#"/p/a/b/hidden Mask { passable: false } ["/p/a/b", "/p/a"]"#,
            "/p/closed Mask { passable: true } []",
            "/p/closed/key Host { writable: false } []",
        ];
        assert_eq!(mounts_in(&plan, "/p"), expected);
        assert!(mounts_in(&plan, "/q").is_empty());
    }

    #[test]
    fn the_base_is_built_on_only_if_the_plan_starts_with_it() {
        let fits = |path, tier| remaining_mounts(&base(), &plan(&[(path, tier)]).config.mounts).is_some();
        assert!(
            fits("/usr", Tier::ReadOnly) && fits("/tmp/project", Tier::ReadWrite) && fits("/dev/kvm", Tier::ReadWrite)
        );
        assert!(!fits("/", Tier::ReadOnly) && !fits("/var", Tier::ReadOnly) && !fits("/tmp", Tier::ReadWrite));
    }

    #[test]
    fn the_temp_folder_is_private_unless_it_is_named() {
        assert_eq!(mounts_in(&plan(&[("/", Tier::ReadOnly)]), "/tmp"), ["/tmp TempFolder []"]);
        assert_eq!(mounts_in(&plan(&[("/tmp", Tier::Denied)]), "/tmp"), ["/tmp TempFolder []"]);
        assert_eq!(mounts_in(&plan(&[("/tmp", Tier::ReadWrite)]), "/tmp"), ["/tmp Host { writable: true } []"]);
    }
}
