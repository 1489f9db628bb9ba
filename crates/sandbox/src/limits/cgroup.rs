//! A cgroup v2 group for one box. We create it only where we are entitled to, which is in a systemd scope that we
//! request or in a group that was delegated to the user. The launcher stays outside it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use policy::Limits;
use sys::disk;

const ROOT: &str = "/sys/fs/cgroup";
/// Launchers move to this leaf group, because a group that holds processes can't enable controllers for its children.
const LEAF: &str = "ralph-box";
const CONTROLLERS: [&str; 3] = ["memory", "pids", "cpu"];
/// The period for `cpu.max`, in microseconds.
const CPU_PERIOD: u64 = 100_000;

pub struct Cgroup {
    path: PathBuf,
    procs: File,
}

impl Cgroup {
    /// Creates the group if that is possible. Also returns the limits that it does not enforce.
    pub fn new(mut limits: Limits) -> io::Result<(Option<Self>, Limits)> {
        let Some(parent) = prepare() else { return Ok((None, limits)) };
        remove_stale(&parent);
        let path = parent.join(format!("{LEAF}-{}", std::process::id()));
        let made = fs::create_dir(&path).and_then(|()| File::options().write(true).open(path.join("cgroup.procs")));
        let Ok(group) = made.map(|procs| Self { path, procs }) else { return Ok((None, limits)) };
        let has = |file: &str| group.path.join(file).exists();
        let set = |file: &str, value: String| fs::write(group.path.join(file), value);
        if let Some(memory) = limits.memory.take_if(|_| has("memory.max")) {
            set("memory.max", memory.0.to_string())?;
            set("memory.oom.group", "1".into())?;
            has("memory.swap.max").then(|| set("memory.swap.max", "0".into())).transpose()?;
        }
        if let Some(pids) = limits.pids.take_if(|_| has("pids.max")) {
            set("pids.max", pids.get().min(1 << 22).to_string())?;
        }
        if let Some(cpus) = limits.cpus.take_if(|_| has("cpu.max")) {
            set("cpu.max", format!("{} {CPU_PERIOD}", cpus.0.min(100 << 16) * CPU_PERIOD / 100))?;
        }
        Ok((Some(group), limits))
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.procs.as_fd()
    }

    /// Moves the calling process into the group.
    pub fn join(&self) -> io::Result<()> {
        (&self.procs).write_all(b"0")
    }

    pub fn ran_out_of_memory(&self) -> bool {
        let events = fs::read_to_string(self.path.join("memory.events")).unwrap_or_default();
        events.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.path);
    }
}

/// Returns the parent group for the boxes' groups, and moves this process to another group if necessary. A process that
/// will start several launchers calls this first, so that they all share that parent.
pub fn prepare() -> Option<PathBuf> {
    static FOUND: std::sync::OnceLock<Option<PathBuf>> = std::sync::OnceLock::new();
    let find = || {
        let own = own_group()?;
        let beside = || {
            own.parent().filter(|parent| is_delegated(parent) && has_enabled_controllers(parent)).map(Path::to_owned)
        };
        let is_ours = holds_only_us(&own) && (is_delegated(&own) || systemd_reports_delegation(&own));
        is_ours
            .then(|| enable_controllers(&own))
            .flatten()
            .or_else(|| enable_controllers(&enter_scope()?))
            .or_else(beside)
    };
    FOUND.get_or_init(find).clone()
}

fn own_group() -> Option<PathBuf> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = Path::new(ROOT).join(groups.lines().find_map(|line| line.strip_prefix("0::/"))?);
    own.join("cgroup.controllers").exists().then_some(own)
}

/// Whether the group was delegated to us. Ownership is not always enough, because root owns every group, and a user
/// owns those that their own systemd manages and may reconfigure. Those need systemd's `user.delegate` attribute.
fn is_delegated(group: &Path) -> bool {
    let user = rustix::process::geteuid();
    let is_own = |group: &Path| group.metadata().is_ok_and(|folder| folder.uid() == user.as_raw());
    let is_unit = group.extension().is_some_and(|kind| kind == "service" || kind == "scope" || kind == "slice");
    let needs_mark = user.is_root() || is_unit && group.parent().is_some_and(is_own);
    is_own(group) && (!needs_mark || rustix::fs::getxattr(group, "user.delegate", &mut [0; 1]).is_ok())
}

/// Asks systemd whether our own group is delegated, since not every version sets the attribute.
fn systemd_reports_delegation(group: &Path) -> bool {
    let interface = match group.extension().and_then(|kind| kind.to_str()) {
        Some("service") => "org.freedesktop.systemd1.Service",
        Some("scope") => "org.freedesktop.systemd1.Scope",
        _ => return false,
    };
    let answer = ask_systemd("get-property", &["/org/freedesktop/systemd1/unit/self", interface, "Delegate"]);
    answer.is_some_and(|answer| answer.trim_ascii() == b"b true")
}

fn holds_only_us(group: &Path) -> bool {
    fs::read_to_string(group.join("cgroup.procs")).is_ok_and(|members| members.trim() == std::process::id().to_string())
}

fn has_enabled_controllers(group: &Path) -> bool {
    let passed = fs::read_to_string(group.join("cgroup.subtree_control")).unwrap_or_default();
    passed.split_whitespace().any(|name| CONTROLLERS.contains(&name))
}

/// Moves this process, which must be alone in `group`, to a leaf. Then it enables the controllers for child groups.
fn enable_controllers(group: &Path) -> Option<PathBuf> {
    fs::create_dir_all(group.join(LEAF)).and_then(|()| fs::write(group.join(LEAF).join("cgroup.procs"), "0")).ok()?;
    for name in CONTROLLERS {
        let _ = fs::write(group.join("cgroup.subtree_control"), format!("+{name}"));
    }
    has_enabled_controllers(group).then(|| group.to_owned())
}

/// Asks systemd to move this process to a new scope, which is removed when the process exits.
fn enter_scope() -> Option<PathBuf> {
    let (pid, name) = (std::process::id().to_string(), format!("{LEAF}{}.scope", disk::unique_suffix()));
    let method = ["/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager", "StartTransientUnit"];
    let properties = ["3", "PIDs", "au", "1", &pid, "Delegate", "b", "true", "CollectMode", "s", "inactive-or-failed"];
    ask_systemd("call", &[&method[..], &["ssa(sv)a(sa(sv))", &name, "fail"], &properties, &["0"]].concat())?;
    // systemd moves the process only after it has replied.
    (0..1000).find_map(|_| {
        own_group().filter(|group| group.ends_with(&name)).or_else(|| {
            std::thread::sleep(Duration::from_millis(5));
            None
        })
    })
}

fn ask_systemd(verb: &str, arguments: &[&str]) -> Option<Vec<u8>> {
    let bus = if rustix::process::geteuid().is_root() { "--system" } else { "--user" };
    // PATH is not searched, since a box may be able to write a folder on it.
    let program =
        ["/usr/bin/busctl", "/run/current-system/sw/bin/busctl"].into_iter().find(|path| Path::new(path).exists());
    let answer =
        Command::new(program?).args([bus, "--timeout=5", verb, "org.freedesktop.systemd1"]).args(arguments).output();
    answer.ok().filter(|answer| answer.status.success()).map(|answer| answer.stdout)
}

/// Removes the groups that killed launchers have left. The kernel refuses to remove one that is still in use.
fn remove_stale(parent: &Path) {
    for (name, _) in disk::list(parent).unwrap_or_default() {
        let launcher = name.to_str().and_then(|name| name.strip_prefix(LEAF)?.strip_prefix('-')?.parse::<u32>().ok());
        if launcher.is_some_and(|pid| pid == std::process::id() || !Path::new(&format!("/proc/{pid}")).exists()) {
            let _ = fs::remove_dir(parent.join(name));
        }
    }
}
