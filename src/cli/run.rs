//! `ralph-box COMMAND`.

use super::Error;
use super::arguments::RunArguments;
use crate::backend::{Ending, Plan};
use crate::config::Config;
use crate::guard::Watcher;
use crate::policy::{Policy, Tier};
use crate::report::{self, Level};
use crate::resolve::{self, Machine, Request};
use crate::supervisor::{self, Run};

pub fn run(arguments: RunArguments) -> Result<Ending, Error> {
    let request = Request { command: arguments.command(), yolo: arguments.yolo };
    let program = request.command.first().cloned().unwrap_or_default();
    let config = Config::load(&arguments.policy.profile, &program, arguments.policy.layer())?;
    let machine = Machine::read()?;
    let (state, watcher) = (machine.state(), Watcher::new());
    let resolved = resolve::resolve(&config, &request, &machine, &state, &watcher)?;
    if !resolved.unswept.is_empty() {
        let paths: Vec<String> = resolved.unswept.iter().map(|path| machine.typed(path)).collect();
        return Err(resolve::Error::Unswept(paths.join(" ")).into());
    }
    let plan = Plan::for_this_machine(&resolved.policy)?;

    // All input is good. Nothing has been changed until here.
    resolved.crashes.into_iter().try_for_each(|crash| crash.dismiss())?;
    state.add_to_ledger(resolved.new_in_ledger)?;
    let warnings = [resolved.warnings, plan.warnings.clone()].concat();
    let level = arguments.level();
    if level == Level::Detail {
        describe(&resolved.policy);
    }
    let (policy, project) = (resolved.policy, &resolved.project);
    Ok(supervisor::run(Run {
        policy,
        plan,
        warnings,
        watcher,
        state: &state,
        project,
        level,
        keep_running: arguments.keep_running,
    })?)
}

fn describe(policy: &Policy) {
    let granted = policy.files.rules().filter(|(_, rule)| rule.tier != Tier::Denied);
    let hidden = policy.files.restrictions().filter(|(path, rule)| rule.tier == Tier::Denied && path.exists());
    for (path, rule) in granted.chain(hidden) {
        report::print(format_args!("{} {} ({})", rule.tier.flag(), path.display(), rule.origin));
    }
    policy
        .logins
        .iter()
        .for_each(|login| report::print(format_args!("--auth {} ({}'s login)", login.host.display(), login.agent)));
    policy.private.iter().for_each(|private| {
        report::print(format_args!("{} is kept in {}", private.variable, private.stored.display()))
    });
    policy.network.allow.iter().for_each(|host| report::print(format_args!("--allow {host}")));
    policy.network.block.iter().for_each(|host| report::print(format_args!("--block {host}")));
}
