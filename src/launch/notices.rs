//! The messages that a launch prints before the command starts, and when a limit has ended the box.

use std::path::Path;

use policy::{Limits, Policy, Tier};
use sandbox::{ExitStatus, Kind, LimitExceeded, PlanSummary};

use super::Job;
use crate::report::{self, Level};
use crate::resolve::{self, HostEnv, Resolution};

pub fn before_start(
    job: &Job<'_>,
    resolution: &Resolution,
    kind: Kind,
    summary: &PlanSummary,
    forbidden: Option<&sandbox::Error>,
) -> Vec<String> {
    let mut lines = resolution.warnings.clone();
    lines.extend(landlock_warnings(summary, forbidden, job.host_env));
    lines.extend(summary.warnings.clone());
    if job.level >= Level::Notice && kind != Kind::Landlock {
        lines.extend(resolve::first_hidden(&resolution.new_in_path_history, &resolution.policy.files, job.host_env));
    }
    if job.level == Level::Detail {
        lines.extend(describe(&resolution.policy));
        let files = resolution.stand_in_files.iter().filter(|file| file.content.is_some());
        lines.extend(files.map(|file| format!("{} stays outside, and the box gets stand-ins", file.host.display())));
    }
    lines
}

/// Says which limit has ended the box, and returns the exit status for it.
pub fn limit_exceeded(excess: LimitExceeded, limits: Limits, is_step: bool) -> ExitStatus {
    let (key, problem, status) = match excess {
        LimitExceeded::Memory => ("memory", "it ran out of memory", 137),
        LimitExceeded::Pids => ("pids", "it had too many processes", 137),
        // The loop prints its own message, since only it knows which of its time limits this was.
        LimitExceeded::Timeout if is_step => return ExitStatus::Exited(124),
        LimitExceeded::Timeout => ("timeout", "its time was up", 124),
    };
    let limit = limits.listed().into_iter().find(|(listed, _)| *listed == key).map(|(_, value)| format!(" ({value})"));
    report::print(format_args!(
        "ended the box, because {problem}{}; to give it more: --{key}",
        limit.unwrap_or_default()
    ));
    ExitStatus::Exited(status)
}

/// Explains an end by SIGSYS, which a shell reports as an exit status. Seccomp sends it for a 32-bit system call.
pub fn name_bad_system_call(ending: ExitStatus) {
    const IN_SHELL: u8 = 128 + libc::SIGSYS as u8;
    if cfg!(target_os = "linux") && matches!(ending, ExitStatus::Signalled(libc::SIGSYS) | ExitStatus::Exited(IN_SHELL))
    {
        report::notice("a program ended with SIGSYS, as every 32-bit one does in a box; use its 64-bit build");
    }
}

/// Names the flags for the temp folders that a box lacks under Landlock, which refuses them without telling us.
pub fn name_closed_temp_folders(ending: ExitStatus, policy: &Policy) {
    let is_closed = |folder: &&str| policy.files.tier(Path::new(folder)) != Tier::ReadWrite;
    let closed: Vec<&str> = ["/tmp", "/dev/shm"].into_iter().filter(is_closed).collect();
    if matches!(ending, ExitStatus::Exited(1..124)) && !closed.is_empty() {
        let (folders, flags) = (closed.join(" or "), closed.join(" or --rw "));
        report::notice(format_args!("if the command failed for want of {folders}, add: --rw {flags}"));
    }
}

/// Returns the warnings about what the landlock backend does not enforce. If the user chose that backend, it only names
/// the secrets that are exposed.
fn landlock_warnings(summary: &PlanSummary, forbidden: Option<&sandbox::Error>, host_env: &HostEnv) -> Vec<String> {
    let exposed: Vec<String> = summary.exposed.iter().map(|path| host_env.typed(path)).collect();
    let exposed = (!exposed.is_empty()).then(|| report::some_of(&exposed, 1));
    let Some(sandbox::Error::Forbidden { userns_error, .. }) = forbidden else {
        return Vec::from_iter(exposed.map(|files| {
            format!("the landlock backend can't hide {files} from the box; use --copy, or leave out --isolation")
        }));
    };
    let secrets = exposed.unwrap_or("the project's secrets".into());
    let in_place = format!("the box can read {secrets}, and change git hooks for a moment; to prevent both: --copy");
    let weaker =
        format!("namespaces are forbidden, so this is the weaker landlock backend; for full isolation{userns_error}");
    [weaker].into_iter().chain(host_env.copy.is_none().then_some(in_place)).collect()
}

/// Lists the rules for `-v`.
fn describe(policy: &Policy) -> Vec<String> {
    let granted = policy.files.rules().filter(|(_, rule)| rule.tier != Tier::Denied);
    let hidden = policy.files.restrictions().filter(|(path, rule)| rule.tier == Tier::Denied && path.exists());
    let mut lines: Vec<String> = granted
        .chain(hidden)
        .map(|(path, rule)| format!("{} {} ({})", rule.tier.flag(), path.display(), rule.origin))
        .collect();
    lines
        .extend(policy.logins.iter().map(|login| format!("--auth {} ({}'s login)", login.host.display(), login.agent)));
    lines.extend(policy.private.iter().map(|private| {
        let place = private.replaces.as_ref().map(|place| place.display().to_string());
        format!("{} is kept in {}", private.variable.clone().or(place).unwrap_or_default(), private.stored.display())
    }));
    lines.extend(policy.network.allow.iter().map(|host| format!("--allow {host}")));
    lines.extend(policy.network.block.iter().map(|(host, _)| format!("--block {host}")));
    lines
}
