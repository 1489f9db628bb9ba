//! Works out which part of a policy Landlock can enforce, and the Landlock rules for it.
//!
//! Landlock can't deny a path beneath a granted folder. To leave out a secret, we split the grant: each sibling of the
//! secret and of its parents gets a rule instead. The box then can't create files directly in those parents, so in a
//! writable folder this is done only for built-in secrets.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use policy::{Files, Origin, Policy, Tier};
use sys::disk::{self, FileType};

use crate::linux::ruleset::Access;
use crate::{DEVICES, Error, PlanSummary};

pub struct EnforcedRules {
    files: Files,
    /// The writable folders whose grant is split into one rule for each entry.
    split: BTreeSet<PathBuf>,
}

impl EnforcedRules {
    /// Also returns a summary of the rules that the launcher must enforce, or that are not enforced.
    pub fn new(policy: &Policy, temp: &Path, generated: &Path) -> Result<(Self, PlanSummary), Error> {
        let closed = policy.files.rules().filter(|(_, rule)| rule.is_always_closed());
        let above_closed = closed.flat_map(|(path, _)| path.ancestors().skip(1));
        let split: BTreeSet<PathBuf> =
            above_closed.filter(|folder| policy.files.writable(folder)).map(Path::to_owned).collect();
        let guards = &policy.guards;
        let is_guarded =
            |path: &Path| guards.paths.contains_key(path) || guards.names.iter().any(|name| path.ends_with(name));
        let (mut files, mut summary) = (Files::default(), PlanSummary::default());
        for (path, rule) in policy.files.rules() {
            let in_whole_grant = path.parent().is_some_and(|folder| files.writable(folder) && !split.contains(folder));
            match (rule.tier, rule.origin) {
                (Tier::ReadWrite, _) => files.add(path.to_owned(), rule.tier, rule.origin),
                _ if !in_whole_grant => files.add(path.to_owned(), rule.tier, rule.origin),
                (Tier::Auth, _) | (_, Origin::Guard) => summary.undone.push(path.to_owned()),
                (_, Origin::ProjectSecret) => {
                    summary.exposed.push(path.to_owned());
                    // A secret that is also guarded has only the rule that hides it, so the guard is added here.
                    summary.undone.extend(is_guarded(path).then(|| path.to_owned()));
                }
                // These are another worktree's records. The box could delete the whole repository anyway.
                (_, Origin::Git) => {}
                _ => return Err(Error::Unenforceable { flag: rule.tier.flag(), path: path.to_owned() }),
            }
        }
        for folder in policy.private.iter().map(|private| private.stored.as_path()).chain([temp]) {
            files.add(folder.to_owned(), Tier::ReadWrite, Origin::Private);
        }
        files.add(generated.to_owned(), Tier::ReadOnly, Origin::Private);
        let holds_secrets = |folder: &Path| {
            files.rules_from(folder).any(|(path, rule)| rule.tier == Tier::Denied && disk::is_folder(path))
        };
        let unlistable = files
            .rules()
            .find(|(path, rule)| rule.origin.is_user() && rule.tier != Tier::Denied && holds_secrets(path));
        summary.warnings.extend(split.first().map(PathBuf::as_path).or(unlistable.map(|(path, _)| path)).map(|folder| {
            format!("{} holds secrets or their places, so the box can neither list it nor add or remove files directly in it; grant the folders in it that are needed", folder.display())
        }));
        Ok((Self { files, split }, summary))
    }

    pub fn is_readable(&self, path: &Path) -> bool {
        self.files.readable(path)
    }

    pub fn is_writable(&self, path: &Path) -> bool {
        self.files.writable(path) && !self.split.contains(path)
    }

    /// Whether the user granted exactly this path, which is required for connecting to one of the host's sockets.
    pub fn is_granted_by_name(&self, path: &Path) -> bool {
        self.files.rule_on(path).is_some_and(|rule| rule.origin.is_user() && rule.tier != Tier::Denied)
    }

    /// Returns the Landlock rules. This reads the entries of each folder whose grant is split.
    pub fn rules(&self) -> Vec<(PathBuf, Access)> {
        let mut rules = vec![("/proc".into(), Access::Read)];
        let multiplexer = disk::resolve("/dev/ptmx".as_ref()).real;
        rules.extend(DEVICES.map(PathBuf::from).into_iter().chain([multiplexer]).map(|device| (device, Access::Write)));
        for (path, rule) in self.files.rules().filter(|(_, rule)| rule.tier != Tier::Denied) {
            let is_system = matches!(rule.origin, Origin::BuiltIn(_));
            let beneath = |stricter_than| {
                self.files.rules_from(path).filter(move |(_, below)| below.tier > stricter_than).map(|(path, _)| path)
            };
            let hidden: Vec<&Path> = beneath(Tier::Auth).filter(|secret| !is_system || is_accessible(secret)).collect();
            grant_around(path, &hidden, Access::Read, &mut rules);
            // The right to list applies to subfolders too, so it would reveal the names in a hidden folder.
            let lists = |folder: &&Path| {
                is_system || !hidden.iter().any(|path| path.starts_with(folder) && disk::is_folder(path))
            };
            let on_the_way: BTreeSet<&Path> = hidden
                .iter()
                .flat_map(|secret| secret.ancestors().skip(1))
                .filter(|above| above.starts_with(path))
                .collect();
            rules.extend(on_the_way.into_iter().filter(lists).map(|folder| (folder.to_owned(), Access::List)));
            if rule.tier == Tier::ReadWrite {
                grant_around(path, &beneath(Tier::ReadWrite).collect::<Vec<_>>(), Access::Write, &mut rules);
            }
        }
        rules
    }
}

/// Whether the user could read or create this system secret. Most are absent or unreadable, and need no split.
fn is_accessible(path: &Path) -> bool {
    let may = |access| rustix::fs::access(path, access).is_ok();
    may(rustix::fs::Access::READ_OK)
        || may(rustix::fs::Access::EXEC_OK)
        || disk::kind(path).is_none() && path.parent().is_some_and(is_users_own)
}

fn is_users_own(folder: &Path) -> bool {
    !rustix::process::geteuid().is_root() && disk::is_own_folder(folder)
}

fn grant_around(path: &Path, left_out: &[&Path], access: Access, rules: &mut Vec<(PathBuf, Access)>) {
    if !left_out.iter().any(|out| out.starts_with(path)) {
        rules.push((path.to_owned(), access));
    } else if !left_out.contains(&path) {
        for (name, _) in disk::list(path).unwrap_or_default().into_iter().filter(|(_, kind)| *kind != FileType::Symlink)
        {
            grant_around(&path.join(name), left_out, access, rules);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn enforced(rules: &[(&str, Tier, Origin)]) -> Result<(EnforcedRules, PlanSummary), Error> {
        let mut files = Files::default();
        rules.iter().for_each(|(path, tier, origin)| files.add(path.into(), *tier, *origin));
        EnforcedRules::new(&Policy { files: files.into(), ..Policy::default() }, "/run/t".as_ref(), "/run/etc".as_ref())
    }

    #[test]
    fn each_rule_in_a_writable_folder_is_enforced_reported_or_refused() {
        let project = ("/h/p", Tier::ReadWrite, Origin::Project);
        let (kept, summary) = enforced(&[
            ("/h", Tier::ReadWrite, Origin::FLAG),
            ("/h/.ssh", Tier::Denied, Origin::Secret),
            ("/h/.bashrc", Tier::ReadOnly, Origin::Guard),
            project,
            ("/h/p/.env", Tier::Denied, Origin::ProjectSecret),
            ("/h/p/.envrc", Tier::ReadOnly, Origin::Guard),
        ])
        .unwrap();
        assert_eq!(
            ["/h", "/h/.ssh/key", "/h/.bashrc", "/h/p/x"].map(|path| kept.is_writable(path.as_ref())),
            [false, false, false, true]
        );
        assert_eq!((summary.exposed, summary.undone), (vec!["/h/p/.env".into()], vec!["/h/p/.envrc".into()]));
        for tier in [Tier::Denied, Tier::ReadOnly] {
            assert!(matches!(enforced(&[project, ("/h/p/x", tier, Origin::FLAG)]), Err(Error::Unenforceable { .. })));
        }
    }
}
