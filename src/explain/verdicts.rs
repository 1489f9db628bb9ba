//! Explains the verdict on one path, host or variable, for `ralph-box why`.

use std::ffi::OsStr;
use std::path::Path;

use policy::{BackendPaths, Guarded, Host, Origin, Policy, Refusal, Rule, Target, Tier, Wildcard};
use sandbox::{DEVICES, Kind};
use sys::disk::{self, FileType};

use super::Explained;
use crate::resolve;

pub struct Verdict {
    pub allowed: bool,
    pub text: String,
}

fn yes(text: String) -> Verdict {
    Verdict { allowed: true, text }
}

fn no(text: String) -> Verdict {
    Verdict { allowed: false, text }
}

impl Explained<'_> {
    /// Explains an absolute path. It counts as allowed if the box can read the host's file there.
    pub fn path(&self, named: &Path) -> Verdict {
        let files = &self.policy.files;
        let resolved = disk::resolve(named);
        let (path, shown) = (&resolved.real, self.host_env.typed(&resolved.real));
        let subject = if resolved.links.is_empty() {
            shown.clone()
        } else {
            format!("{} -> {shown}", self.host_env.typed(named))
        };
        if let Some(login) = self.policy.logins.iter().find(|login| login.host == *path) {
            return yes(format!(
                "{subject}: auth, as a copy that is kept in sync ({})",
                self.origin_of_agent(&login.agent)
            ));
        }
        if let Some(file) = self.stand_in_files.iter().find(|file| file.host == *path) {
            let origin = self.origin_of_agent(&file.agent);
            return yes(format!(
                "{subject}: the box gets a file with stand-ins, and the login stays outside ({origin})"
            ));
        }
        let place = named.parent().zip(named.file_name()).map(|(folder, name)| disk::resolve(folder).real.join(name));
        if place.and_then(|place| self.policy.stored_seed(files.links.get(&place)?)).is_some() {
            return yes(format!("{subject}: the box has its own copy, which is renewed when you change yours"));
        }
        if DEVICES.iter().any(|device| path == Path::new(device)) || path.starts_with("/proc") {
            return yes(format!("{subject}: every box has it"));
        }
        let is_unseen = |link: &&Path| !files.readable(link) && !files.links.contains_key(*link);
        let unseen = resolved.links.iter().map(|(link, _)| link.as_path()).find(is_unseen);
        if let Some(link) = unseen.filter(|_| self.backend == Kind::Full && files.readable(path)) {
            return no(format!(
                "{subject}: denied, since no rule shows the link {}; use the target's own path",
                self.host_env.typed(link)
            ));
        }
        let Some((top, rule)) = files.rule_for(path) else {
            return no(format!("{subject}: denied, since no rule lists it; to read it: --ro {shown}"));
        };
        let by = if top == path {
            format!("({})", rule.origin)
        } else {
            format!("by the rule on {} ({})", top.display(), rule.origin)
        };
        let top_shown = self.host_env.typed(top);
        if let Some(limitation) = self.landlock_limitation(path, rule, resolved.kind) {
            return no(format!(
                "{subject}: {limitation}; grant the folders in it that are needed, or use --isolation full"
            ));
        }
        match (rule.tier, rule.origin) {
            _ if self.exposed.iter().any(|exposed| exposed == top) => {
                let how = if self.is_undone(path) { "readable" } else { "read-write" };
                yes(format!(
                    "{subject}: {how}, since the landlock backend can't hide it {by}; move it out of the project"
                ))
            }
            (Tier::Denied, Origin::Private) if self.backend != Kind::Full && top.ends_with("tmp") => {
                no(format!("{subject}: denied, since the box has only its own $TMPDIR; to read it: --ro {shown}"))
            }
            (Tier::Denied, Origin::Private) => no(format!(
                "{subject}: denied, since the box sees a private {} instead of yours; to read yours: --ro {shown}",
                top.display()
            )),
            (Tier::Denied, _) if self.is_managed(rule) => {
                no(format!("{subject}: denied {by}, which nothing overrides"))
            }
            (Tier::Denied, Origin::Secret | Origin::ProjectSecret) if self.ceiling_forbids_auth(path) => {
                no(format!("{subject}: denied {by}, and a ceiling does not list it under `auth`"))
            }
            (Tier::Denied, Origin::Secret | Origin::ProjectSecret) => {
                no(format!("{subject}: denied {by}; to read it: --auth {shown}"))
            }
            (Tier::Denied, _) if top == path => no(format!("{subject}: denied {by}; to read it, remove that rule")),
            (Tier::Denied, _) => no(format!("{subject}: denied {by}; to read it: --ro {shown}")),
            (Tier::Auth, _) => yes(format!("{subject}: auth, read-only {by}")),
            (Tier::ReadOnly, Origin::Guard) => {
                let how = if self.is_undone(path) { "put back after a change" } else { "read-only" };
                yes(format!(
                    "{subject}: {how} {by}, so git can't change it on a branch switch either; to change it: --rw {top_shown}"
                ))
            }
            (Tier::ReadOnly, Origin::User(_)) if top == path => {
                yes(format!("{subject}: read-only {by}; to change it, make that rule read-write"))
            }
            (Tier::ReadOnly, _) => yes(format!("{subject}: read-only {by}; to change it: --rw {shown}")),
            (Tier::ReadWrite, _) if self.is_undone(path) => yes(format!(
                "{subject}: put back after a change, although it is granted {by}, since the landlock backend keeps a \
                 folder above it whole; to change it, make that folder read-write"
            )),
            (Tier::ReadWrite, _) => yes(match self.guard_of(path) {
                Some(guarded) => {
                    let how = match (resolved.kind, self.backend) {
                        (None, _) => "a new one is quarantined or held",
                        (_, Kind::Full) => "the host gets only known or harmless changes, and others are held",
                        _ => "any change that is not known or harmless is put back and held",
                    };
                    let guarded = self.host_env.typed(guarded);
                    format!(
                        "{subject}: read-write {by}, but guarded, so {how} for `ralph-box trust`; to lift the guard: --rw {guarded}"
                    )
                }
                None => format!("{subject}: read-write {by}"),
            }),
        }
    }

    /// Says what the box can't do at a granted path under Landlock. Landlock can't take access away beneath a grant, so
    /// a folder that contains a protected path is granted only entry by entry.
    fn landlock_limitation(&self, path: &Path, rule: Rule, kind: Option<FileType>) -> Option<String> {
        if self.backend != Kind::Landlock || rule.tier == Tier::Denied || matches!(rule.origin, Origin::BuiltIn(_)) {
            return None;
        }
        let files = &self.policy.files;
        let (limitation, folder, (protected, _)) = match kind {
            Some(FileType::Directory) => {
                let is_hidden = |(path, rule): &(&Path, Rule)| {
                    rule.tier == Tier::Denied && disk::is_folder(path) && !self.exposed.iter().any(|it| it == path)
                };
                ("listed", path, files.rules_from(path).find(is_hidden)?)
            }
            None if rule.tier == Tier::ReadWrite => {
                let folder = path.ancestors().find(|above| disk::is_folder(above))?;
                ("made", folder, files.rules_from(folder).find(|(_, rule)| rule.is_always_closed())?)
            }
            _ => return None,
        };
        let (folder, protected) = (self.host_env.typed(folder), self.host_env.typed(protected));
        Some(format!("can't be {limitation} under the landlock backend, since {folder} holds {protected}"))
    }

    fn is_undone(&self, path: &Path) -> bool {
        self.undone.iter().any(|undone| path.starts_with(undone))
    }

    /// Explains a host by its name alone, since `why` makes no DNS query.
    pub fn host(&self, target: &Target) -> Verdict {
        let network = &self.policy.network;
        let checked = network.check(target).and_then(|permit| match target.host {
            Host::Address(address) => network.check_address(target, permit, address, &[]),
            Host::Name(_) if target.host.is_loopback() => {
                network.check_address(target, permit, [127, 0, 0, 1].into(), &[])
            }
            Host::Name(_) => Ok(()),
        });
        if matches!(checked, Err(Refusal::Unlisted(_) | Refusal::Local(_))) && target.host.is_loopback() {
            return no(format!(
                "{target}: the box reaches only its own server there; to reach your machine's: --host-port {}",
                target.port
            ));
        }
        if let Err(refusal) = checked {
            return no(format!("{target}: refused{refusal}"));
        }
        let rule = self.allowed().into_iter().rfind(|(rule, _)| rule.opens(target));
        let rule = rule.map(|(rule, origin)| format!(" by the rule {rule} ({origin})")).unwrap_or_default();
        let only = network.rules.iter().filter(|rule| rule.governs(target)).map(|rule| format!("; accepts {rule}"));
        let secrets = network
            .credentials
            .iter()
            .filter(|secret| secret.is_for(target))
            .map(|secret| format!("; gets {}", secret.name));
        yes(format!("{target}: allowed{rule}{}", only.chain(secrets).collect::<String>()))
    }

    pub fn variable(&self, name: &str) -> Verdict {
        if let Some(secret) = self.policy.network.credentials.iter().find(|secret| secret.name == name) {
            return yes(format!("${name}: a stand-in, which the proxy replaces for its hosts ({})", secret.origin));
        }
        let key = OsStr::new(name);
        let places = BackendPaths { temp: "".as_ref(), generated: "".as_ref(), proxy: "" };
        let is_ours = self.policy.environment(&places).contains_key(key)
            || self.policy.private.iter().any(|own| own.variable.as_deref() == Some(name));
        let lists = |list: &Vec<Wildcard>| Wildcard::any(list, name).then_some(());
        // A layer with `reset` cancels what the layers below it pass.
        let passing =
            self.config.value(|layer| lists(&layer.env.pass).map(|()| true).or(layer.env.reset.then_some(false)));
        match (
            resolve::variables(self.config, self.host_env).get(key),
            self.config.value(|layer| lists(&layer.env.deny)),
            passing,
        ) {
            (Some(variable), ..) if variable.passed => yes(format!("${name}: passed ({})", variable.origin)),
            (Some(variable), ..) => yes(format!("${name}: set to {} ({})", variable.value.display(), variable.origin)),
            _ if is_ours => yes(format!("${name}: set by ralph-box")),
            (_, Some(((), origin)), _) => {
                no(format!("${name}: dropped ({origin}); to pass it, remove it from `deny` there"))
            }
            (_, _, Some((true, origin))) => yes(format!("${name}: passed ({origin}), but it is not set")),
            _ => no(format!("${name}: dropped, since no rule lists it; to pass it: --env {name}")),
        }
    }

    pub(super) fn ceiling_forbids_auth(&self, path: &Path) -> bool {
        self.config.layers.iter().any(|(_, layer)| {
            let holds = |listed: &std::path::PathBuf| {
                path.starts_with(disk::resolve(&self.host_env.written(layer.base.as_deref(), listed)).real)
            };
            layer.ceiling.auth.as_ref().is_some_and(|listed| !listed.iter().any(holds))
        })
    }

    fn is_managed(&self, rule: Rule) -> bool {
        self.config.layers.iter().any(|(origin, layer)| layer.ceiling.is_managed && *origin == rule.origin)
    }

    /// Returns the guarded path that is or contains `path`, unless its guard is lifted. The path need not exist.
    fn guard_of<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        let Policy { guards, files, .. } = &self.policy;
        let what = |above: &Path| guards.entries.get(above).copied().or_else(|| guards.named(above, files));
        let ways = path.ancestors().take_while(|above| files.rule_on(above).is_none());
        let named = ways.clone().filter(|above| what(above).is_some_and(|what| what != Guarded::Settings)).last();
        let guards_it = |folder: &Path| {
            what(folder) == Some(Guarded::Settings)
                && !guards.is_shared_beneath(folder, path)
                && guards.guards_in(folder, path)
        };
        named.or(ways.skip(1).any(guards_it).then_some(path))
    }
}
