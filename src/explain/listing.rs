//! Lists every rule with its origin, for `ralph-box policy`.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use policy::{HostPattern, Isolation, Origin, Wildcard};
use serde::Serialize;

use super::Explained;
use crate::config::Layer;
use crate::resolve;

#[derive(Serialize)]
pub struct ListedRule {
    pub kind: &'static str,
    pub rule: &'static str,
    pub subject: String,
    pub origin: String,
}

#[derive(Default)]
struct Listing(Vec<ListedRule>);

impl Listing {
    fn add<S: Display>(
        &mut self,
        kind: &'static str,
        rule: &'static str,
        items: impl IntoIterator<Item = (S, Origin)>,
    ) {
        let entry = |(subject, origin): (S, Origin)| ListedRule {
            kind,
            rule,
            subject: subject.to_string(),
            origin: origin.to_string(),
        };
        self.0.extend(items.into_iter().map(entry));
    }
}

impl Explained<'_> {
    /// Returns the rules, grouped by kind. The value of a passed variable may be a secret, so it is never included.
    pub fn entries(&self) -> Vec<ListedRule> {
        let (config, policy, mut listing) = (self.config, &self.policy, Listing::default());
        for (path, rule) in policy.files.rules() {
            let name = match rule.origin {
                Origin::Private => "private",
                _ if self.exposed.iter().any(|exposed| exposed == path) => "exposed",
                _ => rule.tier.key(),
            };
            listing.add("filesystem", name, [(path.display(), rule.origin)]);
        }
        let logins = policy.logins.iter().map(|login| (&login.host, &login.agent));
        let logins = logins.chain(self.stand_in_files.iter().map(|file| (&file.host, &file.agent)));
        listing.add("filesystem", "login", logins.map(|(path, agent)| (path.display(), self.origin_of_agent(agent))));

        listing.add("project", "secrets", config.sourced(|layer| &layer.project.secrets));
        listing.add("project", "secret_folders", config.sourced(|layer| &layer.project.secret_folders));
        let copies = config.sourced(|layer| &layer.project.copies);
        listing.add(
            "project",
            "copies",
            copies.map(|(copy, origin)| (format!("{}*{}", copy.before, copy.after), origin)),
        );
        listing.add("project", "manifests", config.sourced(|layer| &layer.project.manifests));
        let guards = config.value(|layer| layer.project.guards);
        listing.add("project", "guards", [guards.unwrap_or((config.guards(), Origin::BuiltIn("default")))]);
        let paths =
            |field: fn(&Layer) -> &Vec<PathBuf>| config.sourced(field).map(|(path, origin)| (path.display(), origin));
        listing.add("project", "guarded", paths(|layer| &layer.project.guarded));
        listing.add("project", "guarded_folders", paths(|layer| &layer.project.guarded_folders));
        listing.add("project", "shared_folders", paths(|layer| &layer.project.shared_folders));
        listing.add("project", "private_settings", paths(|layer| &layer.project.private_settings));

        listing.add("network", "allow", self.allowed());
        listing.add("network", "rule", config.sourced(|layer| &layer.network.rules));
        listing.add("network", "publish", config.sourced(|layer| &layer.network.publish));
        listing.add("network", "block", config.sourced(|layer| &layer.network.block));
        listing.add("network", "block", config.sourced(|layer| &layer.network.block_ranges));
        listing.add("network", "private", config.value(|layer| layer.network.private));

        for &(origin, ref layer) in &config.layers {
            listing.add("git", "push", layer.git.iter().map(|guard| (joined(guard.push.iter()), origin)));
            listing.add(
                "git",
                "branches",
                layer.git.iter().flat_map(|guard| &guard.branches).map(|branch| (branch, origin)),
            );
        }
        let secrets = policy.network.credentials.iter();
        listing.add(
            "env",
            "secret",
            secrets.map(|secret| (format!("{} for {}", secret.name, joined(secret.hosts.iter())), secret.origin)),
        );
        let is_secret = |name: &OsString| policy.network.credentials.iter().any(|secret| *secret.name == *name);
        for (name, variable) in
            resolve::variables(config, self.host_env).into_iter().filter(|(name, _)| !is_secret(name))
        {
            let name = name.display();
            match variable.passed {
                true => listing.add("env", "pass", [(name, variable.origin)]),
                false => listing.add("env", "set", [(format!("{name}={}", variable.value.display()), variable.origin)]),
            }
        }
        listing.add::<&Wildcard>("env", "deny", config.sourced(|layer| &layer.env.deny));

        for limit in policy.limits.listed() {
            let origin = config.value(|layer| layer.limits.listed().contains(&limit).then_some(()));
            listing.add("limits", limit.0, origin.map(|((), origin)| (&limit.1, origin)));
        }
        let (isolation, origin) = config.isolation();
        let name = |isolation| match isolation {
            Isolation::Auto => "auto",
            Isolation::Full => "full",
            Isolation::Landlock => "landlock",
        };
        listing.add("isolation", "isolation", [(name(isolation), origin.unwrap_or(Origin::BuiltIn("default")))]);

        for &(origin, ref layer) in &config.layers {
            let ceiling = &layer.ceiling;
            let hosts = ceiling.hosts.iter().map(|hosts| joined(hosts.iter()));
            listing.add("ceiling", "hosts", hosts.map(|hosts| (hosts, origin)));
            let auth = ceiling.auth.iter().map(|paths| joined(paths.iter().map(PathBuf::as_path).map(Path::display)));
            listing.add("ceiling", "auth", auth.map(|paths| (paths, origin)));
            listing.add("ceiling", "isolation", ceiling.isolation.map(|isolation| (name(isolation), origin)));
            listing.add("ceiling", "guards", ceiling.guards.map(|scope| (scope, origin)));
            listing.add("ceiling", "yolo", ceiling.yolo.map(|allowed| (allowed, origin)));
        }
        listing.0
    }

    /// Returns the allowed hosts: first those in the configuration, and then those that secrets and base URLs add.
    pub(super) fn allowed(&self) -> Vec<(HostPattern, Origin)> {
        let mut rules: Vec<_> = self.config.allowed().collect();
        let network = &self.policy.network;
        for rule in network.allow.iter().skip(rules.len()) {
            let secret = network.credentials.iter().find(|secret| secret.hosts.contains(rule));
            if rules.iter().all(|(known, _)| known != rule) {
                rules.push((rule.clone(), secret.map_or(Origin::BuiltIn("agent profile"), |secret| secret.origin)));
            }
        }
        rules
    }

    pub(super) fn origin_of_agent(&self, command: &str) -> Origin {
        let found = self.config.value(|layer| layer.agent.as_ref().filter(|agent| agent.command == command));
        found.map_or(Origin::FLAG, |(_, origin)| origin)
    }
}

fn joined(items: impl Iterator<Item = impl Display>) -> String {
    format!("[{}]", items.map(|item| item.to_string()).collect::<Vec<_>>().join(", "))
}
