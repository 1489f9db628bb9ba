//! `ralph-box policy`: prints the rules that a run would get.

use std::ffi::OsString;

use policy::{Policy, Rule, Tier};
use sandbox::seatbelt;
use serde_json::{Value, json};

use super::flags::PolicyFlags;
use super::{Error, say};
use crate::explain::{Explained, ListedRule};
use crate::report;
use crate::resolve::HostEnv;

/// Prints every rule that a command would get, with its origin.
#[derive(clap::Parser)]
#[command(name = "ralph-box policy")]
pub struct Arguments {
    #[command(flatten)]
    policy: PolicyFlags,
    /// Print the rules as JSON
    #[arg(long, conflicts_with = "seatbelt")]
    json: bool,
    /// Print the rules as a Seatbelt profile for macOS
    #[arg(long)]
    seatbelt: bool,
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(arguments: Arguments) -> Result<u8, Error> {
    let host_env = HostEnv::read()?;
    let mut config = arguments.policy.config_to_explain(&host_env, &arguments.command)?;
    if arguments.seatbelt {
        config.add_macos_layer()?;
    }
    let mut explained = Explained::new(&config, &host_env, arguments.command)?;
    if arguments.seatbelt {
        let profile = seatbelt::example(&explained.policy, &host_env.state().scratch())?;
        super::output::write(profile);
    } else {
        explained.consider_backend()?;
        let entries = explained.entries();
        if arguments.json {
            let layers: Vec<String> = config.layers.iter().map(|(origin, _)| origin.to_string()).collect();
            let report: Value = json!({"version": 1, "backend": explained.backend, "layers": layers, "rules": entries});
            super::output::write(format_args!("{report:#}\n"));
        } else {
            print_summary(&explained.policy, &host_env, entries.len());
            print_table(&entries);
        }
    }
    explained.warnings.iter().for_each(report::print);
    Ok(0)
}

/// Says what the box gets beyond reading the system's files and the user's tools.
fn print_summary(policy: &Policy, host_env: &HostEnv, rule_count: usize) {
    let paths = |is_wanted: fn(Rule) -> bool| -> Vec<String> {
        policy.files.rules().filter(|(_, rule)| is_wanted(*rule)).map(|(path, _)| host_env.typed(path)).collect()
    };
    let secrets = policy.network.credentials.iter().filter(|secret| secret.name != "none");
    for (what, list) in [
        ("can write", paths(|rule| rule.tier == Tier::ReadWrite)),
        ("can also read", paths(|rule| rule.tier == Tier::ReadOnly && rule.origin.is_user())),
        ("has the credentials in", paths(|rule| rule.tier == Tier::Auth)),
        ("can use, but not see,", secrets.map(|secret| secret.name.clone()).collect()),
        ("can reach", policy.network.allow.iter().map(ToString::to_string).collect()),
    ] {
        if !list.is_empty() {
            say(format_args!("The box {what} {}", report::some_of(&list, 6)));
        }
    }
    let hosts = if policy.network.allow.is_empty() { "no host" } else { "no other host" };
    say(format_args!("It can read the system and your tools, and reach {hosts}. These are all {rule_count} rules:"));
    say("");
}

fn print_table(entries: &[ListedRule]) {
    for (index, group) in entries.chunk_by(|one, other| one.kind == other.kind).enumerate() {
        let width = |text: fn(&ListedRule) -> &str| {
            group.iter().map(|entry| text(entry).chars().count()).max().unwrap_or(0).min(56)
        };
        let (rules, subjects) = (width(|entry| entry.rule), width(|entry| &entry.subject));
        (index > 0).then(|| say(""));
        say(format_args!("[{}]", group[0].kind));
        for ListedRule { rule, subject, origin, .. } in group {
            say(format_args!("{rule:rules$}  {subject:subjects$}  {origin}"));
        }
    }
}
