//! The mounts that make a policy true. Nothing here looks at the machine.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::path::{Path, PathBuf};

use policy::{Origin, Places, Policy, Tier};

use super::init_config::{InitConfig, Mount, Source};
use crate::init::Command;
use crate::{DEVICES, PlanSummary};

/// Above the range of ephemeral ports, and no well-known server's.
pub const PROXY: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 61080));
pub const RESOLVER: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 53));
/// Under /dev, because that is the one place which is never the host's.
const GENERATED: &str = "/dev/ralph-box";

const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];
const SCRATCH: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];
/// With more pins than this, it matters for speed when and where they are made.
pub const FEW_PINS: usize = 64;

/// What the plan needs to know of the machine.
#[derive(Default)]
pub struct Facts {
    pub has_landlock: bool,
    /// The host's socket files, where Landlock can't keep the box from them.
    pub sockets: Vec<PathBuf>,
    pub etc: Vec<(PathBuf, Vec<u8>)>,
}

pub struct FullPlan {
    pub(super) config: InitConfig,
    pub(super) summary: PlanSummary,
}

impl FullPlan {
    pub(super) fn new(policy: &Policy, facts: Facts) -> Self {
        let generated = Path::new(GENERATED);
        let mut env =
            policy.environment(&Places { temp: "/tmp".as_ref(), generated, proxy: &format!("http://{PROXY}") });
        // The rules are many and in order, so they go in first and at once.
        let mut wanted: BTreeMap<PathBuf, Source> = policy_sources(policy).collect();
        for (at, source) in own_sources(policy, &facts) {
            wanted.entry(at).or_insert(source);
        }
        wanted.extend(policy.files.stand_ins.iter().map(|(at, file)| (at.clone(), Source::StandIn(file.clone()))));
        for (number, private) in policy.private.iter().enumerate() {
            let at = private.replaces.clone().unwrap_or_else(|| generated.join(format!("state-{number}")));
            env.extend(private.variable.clone().map(|name| (name.into(), at.clone().into())));
            wanted.insert(at, Source::Stored(private.stored.clone()));
        }
        // After the rules, which may deny these places on the host but not take the box's own away.
        for (folder, source) in private_folders() {
            if !matches!(wanted.get(&folder), Some(Source::Host { .. } | Source::Stored(_))) {
                wanted.insert(folder, source);
            }
        }
        let (mounts, mount_points) = arrange(wanted, policy);
        let warnings = (!facts.has_landlock).then(|| {
            "this kernel has no usable Landlock, so only namespaces and seccomp confine the box, and it can reach \
             sockets that appear in granted folders; use Linux 5.19 or later with Landlock enabled"
                .to_owned()
        });
        let covered = mounts.iter().filter(|mount| mount.is_cover()).map(|mount| mount.at.clone()).collect();
        let pinning = mounts.iter().filter(|mount| mount.pins > 0).map(|mount| &mount.at);
        let pins: Vec<OsString> = pinning.chain(policy.guards.entries.keys()).map(Into::into).collect();
        let named = policy.files.rules().filter(|(_, rule)| rule.origin.is_user() && rule.tier != Tier::Denied);
        Self {
            config: InitConfig {
                mounts,
                has_landlock: facts.has_landlock,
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

/// The mounts that nearly every plan starts with, which init makes while it waits for one.
pub fn base() -> Vec<Mount> {
    // The ptys are left out: a file system can be attached only once, and the base may be thrown away.
    let mut sources = BTreeMap::from([("/".into(), Source::Frame)]);
    sources.extend(devices().chain(private_folders()));
    let mount = |(at, source)| Mount { at, source, over_host: false, in_writable: false, required: true, pins: 0 };
    sources.into_iter().map(mount).collect()
}

fn devices() -> impl Iterator<Item = (PathBuf, Source)> {
    let links = DEVICE_LINKS.map(|(at, content)| (at.into(), Source::Link(content.into())));
    DEVICES.map(|device| (device.into(), Source::Device)).into_iter().chain(links)
}

fn private_folders() -> impl Iterator<Item = (PathBuf, Source)> {
    let scratch = SCRATCH.map(|folder| (folder.into(), Source::Scratch));
    scratch.into_iter().chain([("/dev".into(), Source::Frame), ("/proc".into(), Source::Proc)])
}

/// The rest of `mounts`, if they can be made on top of `base`.
pub fn beyond<'a>(base: &[Mount], mounts: &'a [Mount]) -> Option<Vec<&'a Mount>> {
    let (below, rest): (Vec<&Mount>, _) =
        mounts.iter().partition(|mount| base.iter().any(|made| made.at.starts_with(&mount.at)));
    below.into_iter().eq(base).then_some(rest)
}

fn own_sources(policy: &Policy, facts: &Facts) -> BTreeMap<PathBuf, Source> {
    let mut sources = BTreeMap::from([("/".into(), Source::Frame), ("/dev/pts".into(), Source::Ptys)]);
    sources.extend(policy.files.links.iter().map(|(at, content)| (at.clone(), Source::Link(content.clone()))));
    sources.extend(devices());
    let texts = facts.etc.iter().cloned().chain(policy.generated(GENERATED.as_ref()));
    sources.extend(texts.map(|(at, text)| (at, Source::Text(text))));
    sources.extend(facts.sockets.iter().map(|at| (at.clone(), Source::Mask { passable: false })));
    sources
}

fn policy_sources(policy: &Policy) -> impl Iterator<Item = (PathBuf, Source)> {
    let files = &policy.files;
    let rules = files.rules().filter(|(path, rule)| {
        rule.origin != Origin::Private && !DEVICES.iter().any(|&device| path.as_os_str() == device)
    });
    // Denying the root changes nothing: what is not listed is denied already.
    rules.filter(|(path, rule)| path.parent().is_some() || rule.tier != Tier::Denied).map(|(path, rule)| {
        let source = match rule.tier {
            Tier::Denied => Source::Mask { passable: false },
            tier => Source::Host { writable: tier == Tier::ReadWrite },
        };
        (path.to_owned(), source)
    })
}

/// Leaves out what the mount above already gives, and notes how each of the rest relates to that mount.
fn arrange(wanted: BTreeMap<PathBuf, Source>, policy: &Policy) -> (Vec<Mount>, Vec<PathBuf>) {
    let mut mounts: Vec<Mount> = Vec::new();
    let mut mount_points = Vec::new();
    let mut enclosing: Vec<usize> = Vec::new();
    for (at, source) in wanted {
        while enclosing.pop_if(|&mut above| !at.starts_with(&mounts[above].at)).is_some() {}
        let above = enclosing.last().map(|&above| &mounts[above]);
        let over_host = above.is_some_and(|above| matches!(above.source, Source::Host { .. }));
        let needless = match &source {
            Source::Host { .. } => above.is_some_and(|above| above.source == source),
            Source::Link(_) => over_host,
            Source::Mask { .. } => !over_host,
            Source::StandIn(_) => !over_host && !above.is_some_and(|above| matches!(above.source, Source::Mask { .. })),
            _ => false,
        };
        // Nothing can be made beneath a link, or in /proc.
        if needless || above.is_some_and(|above| matches!(above.source, Source::Link(_) | Source::Proc)) {
            continue;
        }
        let in_writable = above.is_some_and(|above| above.source == Source::Host { writable: true });
        let mut pins = 0;
        match above.map(|above| (&above.at, &above.source)) {
            Some((top, Source::Host { writable: true })) => {
                pins = at.ancestors().skip(1).take_while(|folder| folder != top).count()
            }
            Some((top, Source::Stored(stored))) => {
                mount_points.extend(at.strip_prefix(top).map(|rest| stored.join(rest)))
            }
            _ => {}
        }
        // If a hidden file is gone already, another box may have moved it out from under its rule.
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
        FullPlan::new(&Policy { files: files.into(), ..Policy::default() }, Facts::default())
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
        let fits = |path, tier| beyond(&base(), &plan(&[(path, tier)]).config.mounts).is_some();
        assert!(
            fits("/usr", Tier::ReadOnly) && fits("/tmp/project", Tier::ReadWrite) && fits("/dev/kvm", Tier::ReadWrite)
        );
        assert!(!fits("/", Tier::ReadOnly) && !fits("/var", Tier::ReadOnly) && !fits("/tmp", Tier::ReadWrite));
    }

    #[test]
    fn the_temp_folder_is_private_unless_it_is_named() {
        assert_eq!(mounts_in(&plan(&[("/", Tier::ReadOnly)]), "/tmp"), ["/tmp Scratch []"]);
        assert_eq!(mounts_in(&plan(&[("/tmp", Tier::Denied)]), "/tmp"), ["/tmp Scratch []"]);
        assert_eq!(mounts_in(&plan(&[("/tmp", Tier::ReadWrite)]), "/tmp"), ["/tmp Host { writable: true } []"]);
    }
}
