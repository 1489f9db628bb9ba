//! `ralph-box COMMAND`.

use super::Error;
use super::arguments::{Isolation, PolicyFlags, RunArguments};
use crate::backend::{self, Ending, Kind, Outline};
use crate::config::Config;
use crate::guard::Watcher;
use crate::policy::{Policy, Tier};
use crate::report::Level;
use crate::resolve::{self, Machine, Request, Resolution};
use crate::state::Crash;
use crate::supervisor::{self, Run};

pub fn run(arguments: &RunArguments) -> Result<Ending, Error> {
    let machine = Machine::read()?;
    let attempt = |kind, forbidden| attempt(arguments, &machine, kind, forbidden);
    match arguments.isolation {
        Isolation::Full => attempt(Kind::Full, None),
        Isolation::Landlock => attempt(Kind::Landlock, None),
        Isolation::Auto if cfg!(target_os = "macos") => attempt(Kind::Seatbelt, None),
        // Trying is the only probe that finds every way in which namespaces are forbidden, and it costs a launch that
        // works nothing.
        Isolation::Auto => match attempt(Kind::Full, None) {
            Err(Error::Supervisor(supervisor::Error::Backend(forbidden @ backend::Error::Forbidden { .. }))) => {
                match attempt(Kind::Landlock, Some(&forbidden)) {
                    Err(Error::Backend(without)) => Err(Error::NoBackend { forbidden, without }),
                    outcome => outcome,
                }
            }
            outcome => outcome,
        },
    }
}

pub fn resolve(
    flags: &PolicyFlags,
    request: &Request,
    machine: &Machine,
    watcher: &Watcher,
) -> Result<Resolution, Error> {
    let program = request.command.first().cloned().unwrap_or_default();
    let config = Config::load(&flags.profile, &program, flags.layer())?;
    Ok(resolve::resolve(&config, request, machine, &machine.state(), watcher)?)
}

fn attempt(
    arguments: &RunArguments,
    machine: &Machine,
    kind: Kind,
    forbidden: Option<&backend::Error>,
) -> Result<Ending, Error> {
    let request =
        Request { command: arguments.command(), yolo: arguments.yolo, services: arguments.policy.macos_allow.clone() };
    let watcher = Watcher::new();
    let Resolution { policy, project, mut warnings, new_in_ledger, crashes, unswept } =
        resolve(&arguments.policy, &request, machine, &watcher)?;
    if !unswept.is_empty() {
        let originals = crashes
            .iter()
            .filter_map(Crash::originals)
            .map(|folder| format!("(the originals are in {})", folder.display()));
        let listed: Vec<String> = unswept.iter().map(|path| machine.typed(path)).chain(originals).collect();
        return Err(resolve::Error::Unswept(listed.join(" ")).into());
    }
    let state = machine.state();
    let plan = backend::plan(kind, &policy, &state.scratch())?;
    warnings.extend(lacks(plan.outline(), forbidden, machine).into_iter().chain(plan.outline().warnings.clone()));

    // All input is good. Nothing has been changed until here.
    crashes.into_iter().try_for_each(|crash| crash.dismiss())?;
    state.add_to_ledger(new_in_ledger)?;
    let (level, keep_running) = (arguments.level(), arguments.keep_running);
    if level == Level::Detail {
        warnings.extend(describe(&policy));
    }
    Ok(supervisor::run(Run {
        policy,
        plan: &*plan,
        warnings,
        watcher,
        state: &state,
        project: &project,
        level,
        keep_running,
    })?)
}

/// The one line on what the landlock backend does not enforce. If it was asked for, only exposed secrets are news.
fn lacks(outline: &Outline, forbidden: Option<&backend::Error>, machine: &Machine) -> Option<String> {
    let exposed = outline.exposed.split_first().map(|(first, others)| {
        let others = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        format!("{}{others}", machine.typed(first))
    });
    let Some(backend::Error::Forbidden { obstacle, cause }) = forbidden else {
        return exposed.map(|files| format!("the landlock backend can't hide {files} from the box; move such files out of the project, or leave out --isolation"));
    };
    let hidden = exposed.map_or("project secrets".to_owned(), |files| format!("project secrets ({files})"));
    Some(format!(
        "namespaces are forbidden here ({cause}), so this is the landlock backend: {hidden} are not hidden, changes \
         to guarded files (yours too) are only put back, /tmp, /dev/shm and UDP are shut, and the loopback and \
         process list are shared; {obstacle}"
    ))
}

fn describe(policy: &Policy) -> Vec<String> {
    let granted = policy.files.rules().filter(|(_, rule)| rule.tier != Tier::Denied);
    let hidden = policy.files.restrictions().filter(|(path, rule)| rule.tier == Tier::Denied && path.exists());
    let mut lines: Vec<String> = granted
        .chain(hidden)
        .map(|(path, rule)| format!("{} {} ({})", rule.tier.flag(), path.display(), rule.origin))
        .collect();
    lines
        .extend(policy.logins.iter().map(|login| format!("--auth {} ({}'s login)", login.host.display(), login.agent)));
    lines.extend(
        policy.private.iter().map(|private| format!("{} is kept in {}", private.variable, private.stored.display())),
    );
    lines.extend(policy.network.allow.iter().map(|host| format!("--allow {host}")));
    lines.extend(policy.network.block.iter().map(|host| format!("--block {host}")));
    lines
}
