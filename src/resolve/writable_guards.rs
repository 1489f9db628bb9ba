//! Decides which guarded paths the box may write, with each change checked before the host gets it, and which stay
//! read-only.

use std::path::{Path, PathBuf};

use policy::{Guarded, Origin, Tier};

use super::builder::PolicyBuilder;
use super::guards::GuardedFiles;

/// Removes the read-only rule from each guarded path whose changes can be checked instead, and records it in `guards`.
/// Call this after all other rules have been added.
pub fn choose(builder: &mut PolicyBuilder<'_>, guarded: &mut GuardedFiles) {
    for (path, found) in &guarded.found {
        let is_in_entry = guarded.guards.owner(&guarded.guards.entries, path).is_some();
        let Some(folder) = path.parent().filter(|_| !is_in_entry) else { continue };
        let rules: Vec<_> = builder.files.rules_from(path).collect();
        let is_own_grant = |at: &Path, tier| at == path && tier == Tier::ReadWrite && found.what == Guarded::Settings;
        let is_free = rules.iter().all(|(at, rule)| {
            is_own_grant(at, rule.tier) || rule.origin == Origin::Guard && !guarded.read_only.contains(*at)
        });
        // Directly in the home or above it, Landlock can keep a file read-only, which is stronger than restoring it
        // after a change.
        let is_beside_secrets = builder.host_env.real_home.starts_with(folder);
        if is_free && builder.files.writable(folder) && !is_beside_secrets {
            let guards = rules
                .iter()
                .filter(|(at, rule)| rule.origin == Origin::Guard && !guarded.guards.is_shared_beneath(path, at));
            guards.map(|(at, _)| at.to_path_buf()).collect::<Vec<_>>().iter().for_each(|at| builder.files.remove(at));
            let chosen = if found.is_link { &mut guarded.guards.links } else { &mut guarded.guards.entries };
            chosen.insert(path.clone(), found.what);
        }
    }
}

/// Warns about `--rw` on a folder such as `.claude`. It looks as if it lifted the guards in that folder, but it does
/// not.
pub fn warn_of_ineffective_grants(builder: &mut PolicyBuilder<'_>, guarded: &GuardedFiles) {
    let granted = builder.files.rules().filter(|(_, rule)| rule.tier == Tier::ReadWrite && rule.origin == Origin::FLAG);
    for (folder, _) in granted.filter(|(path, _)| path.parent().is_some_and(|above| builder.files.writable(above))) {
        let inside =
            guarded.guards.names.iter().filter(|name| name.parent().is_some_and(|it| it != "" && folder.ends_with(it)));
        let inside = inside.filter_map(|name| Some(folder.join(name.file_name()?)));
        let inside: Vec<PathBuf> =
            inside.filter(|path| builder.files.rule_on(path).is_none_or(|it| !it.origin.is_user())).collect();
        if let Some(example) = inside.iter().find(|path| path.exists()).or(inside.first()) {
            let (folder, example) = (builder.host_env.typed(folder), builder.host_env.typed(example));
            builder.warnings.push(format!(
                "--rw {folder} lifts no guard in that folder; name the guarded path itself, like --rw {example}, or use --guards git"
            ));
        }
    }
}
