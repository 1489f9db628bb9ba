//! What a launch says before the command starts.

use crate::backend::{self, Outline};
use crate::policy::{Policy, Tier};
use crate::resolve::Machine;

/// The one line on what the landlock backend does not enforce. If it was asked for, only exposed secrets are news.
pub fn lacks(outline: &Outline, forbidden: Option<&backend::Error>, machine: &Machine) -> Option<String> {
    let exposed = outline.exposed.split_first().map(|(first, others)| {
        let others = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        format!("{}{others}", machine.typed(first))
    });
    let Some(backend::Error::Forbidden { obstacle, cause }) = forbidden else {
        return exposed.map(|files| format!("the landlock backend can't hide {files} from the box; move such files out of the project, or leave out --isolation"));
    };
    let hidden = exposed.map_or("project secrets".to_owned(), |files| format!("project secrets ({files})"));
    Some(format!(
        "namespaces are forbidden here ({cause}), so this is the landlock backend: {hidden} are not hidden, unknown \
         changes to guarded files (yours too) are only put back, /tmp, /dev/shm and UDP are shut, and the loopback and \
         process list are shared; {obstacle}"
    ))
}

pub fn describe(policy: &Policy) -> Vec<String> {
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
