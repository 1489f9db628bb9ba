//! A cgroup v2 group for one box. It is made only where that is ours to do: in a systemd scope that we ask for, or in a
//! group that was delegated to the user. The launcher stays beside it.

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
/// A group that holds processes can't pass controllers down, so the launchers have this one to themselves.
const LEAF: &str = "ralph-box";
const CONTROLLERS: [&str; 3] = ["memory", "pids", "cpu"];
/// In microseconds.
const CPU_PERIOD: u64 = 100_000;

pub struct Group {
    path: PathBuf,
    procs: File,
}

impl Group {
    /// Also returns the limits that are left to other means.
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
            set("cpu.max", format!("{} {CPU_PERIOD}", u64::from(cpus.get().min(1 << 16)) * CPU_PERIOD))?;
        }
        Ok((Some(group), limits))
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.procs.as_fd()
    }

    /// Moves the caller in.
    pub fn join(&self) -> io::Result<()> {
        (&self.procs).write_all(b"0")
    }

    pub fn ran_out_of_memory(&self) -> bool {
        let events = fs::read_to_string(self.path.join("memory.events")).unwrap_or_default();
        events.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.path);
    }
}

/// Returns the group in which boxes' groups can be made, and moves this process if that takes it. A process that will
/// start several launchers calls it first, so that they share the result.
pub fn prepare() -> Option<PathBuf> {
    static FOUND: std::sync::OnceLock<Option<PathBuf>> = std::sync::OnceLock::new();
    let find = || {
        let own = own_group()?;
        let beside =
            || own.parent().filter(|parent| is_delegated(parent) && passes_any_down(parent)).map(Path::to_owned);
        let is_ours = holds_only_us(&own) && (is_delegated(&own) || is_said_to_be_delegated(&own));
        is_ours.then(|| divide(&own)).flatten().or_else(|| divide(&enter_scope()?)).or_else(beside)
    };
    FOUND.get_or_init(find).clone()
}

fn own_group() -> Option<PathBuf> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = Path::new(ROOT).join(groups.lines().find_map(|line| line.strip_prefix("0::/"))?);
    own.join("cgroup.controllers").exists().then_some(own)
}

/// Root owns every group, and a user all those of their own systemd, which may turn their controllers off. For these,
/// only systemd's mark counts.
fn is_delegated(group: &Path) -> bool {
    let user = rustix::process::geteuid();
    let is_own = |group: &Path| group.metadata().is_ok_and(|folder| folder.uid() == user.as_raw());
    let is_unit = group.extension().is_some_and(|kind| kind == "service" || kind == "scope" || kind == "slice");
    let needs_mark = user.is_root() || is_unit && group.parent().is_some_and(is_own);
    is_own(group) && (!needs_mark || rustix::fs::getxattr(group, "user.delegate", &mut [0; 1]).is_ok())
}

/// For our own group, since not every systemd leaves the mark.
fn is_said_to_be_delegated(group: &Path) -> bool {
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

fn passes_any_down(group: &Path) -> bool {
    let passed = fs::read_to_string(group.join("cgroup.subtree_control")).unwrap_or_default();
    passed.split_whitespace().any(|name| CONTROLLERS.contains(&name))
}

/// Makes room in a group that holds only this process.
fn divide(group: &Path) -> Option<PathBuf> {
    fs::create_dir_all(group.join(LEAF)).and_then(|()| fs::write(group.join(LEAF).join("cgroup.procs"), "0")).ok()?;
    for name in CONTROLLERS {
        let _ = fs::write(group.join("cgroup.subtree_control"), format!("+{name}"));
    }
    passes_any_down(group).then(|| group.to_owned())
}

/// Asks systemd to put this process in a scope of its own, which goes when the process does.
fn enter_scope() -> Option<PathBuf> {
    let (pid, name) = (std::process::id().to_string(), format!("{LEAF}{}.scope", disk::unique_suffix()));
    let method = ["/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager", "StartTransientUnit"];
    let properties = ["3", "PIDs", "au", "1", &pid, "Delegate", "b", "true", "CollectMode", "s", "inactive-or-failed"];
    ask_systemd("call", &[&method[..], &["ssa(sv)a(sa(sv))", &name, "fail"], &properties, &["0"]].concat())?;
    // The move comes after the answer.
    (0..1000).find_map(|_| {
        own_group().filter(|group| group.ends_with(&name)).or_else(|| {
            std::thread::sleep(Duration::from_millis(5));
            None
        })
    })
}

fn ask_systemd(verb: &str, words: &[&str]) -> Option<Vec<u8>> {
    let bus = if rustix::process::geteuid().is_root() { "--system" } else { "--user" };
    // By its whole path, since a box may write a folder on PATH.
    let program =
        ["/usr/bin/busctl", "/run/current-system/sw/bin/busctl"].into_iter().find(|path| Path::new(path).exists());
    let answer =
        Command::new(program?).args([bus, "--timeout=5", verb, "org.freedesktop.systemd1"]).args(words).output();
    answer.ok().filter(|answer| answer.status.success()).map(|answer| answer.stdout)
}

/// The groups of launchers that were killed. One that is in use can't be removed.
fn remove_stale(parent: &Path) {
    for (name, _) in disk::list(parent).unwrap_or_default() {
        let launcher = name.to_str().and_then(|name| name.strip_prefix(LEAF)?.strip_prefix('-')?.parse::<u32>().ok());
        if launcher.is_some_and(|pid| pid == std::process::id() || !Path::new(&format!("/proc/{pid}")).exists()) {
            let _ = fs::remove_dir(parent.join(name));
        }
    }
}
