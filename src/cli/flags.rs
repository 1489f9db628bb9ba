//! The flags that several subcommands share. The policy flags become the highest layer of the configuration.

use std::ffi::{OsStr, OsString};
use std::num::NonZeroU16;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::Args;
use clap::builder::{NonEmptyStringValueParser, OsStringValueParser, TypedValueParser};
use policy::{HostPattern, Isolation, Limits, Service};

use super::Error;
use crate::config::ports::Published;
use crate::config::schema::GuardScope;
use crate::config::{Config, Layer};
use crate::report::Level;
use crate::resolve::HostEnv;
use crate::{copy, launch};

#[derive(Args, Default, PartialEq)]
pub struct PolicyFlags {
    /// Hide a path
    #[arg(long, value_name = "PATH")]
    deny: Vec<PathBuf>,
    /// Let the box read and run a path
    #[arg(long, value_name = "PATH")]
    ro: Vec<PathBuf>,
    /// Let the box change a path; a guarded file's exact path lifts its guard
    #[arg(long, value_name = "PATH")]
    rw: Vec<PathBuf>,
    /// Let the box read a secret file, which --ro does not open
    #[arg(long, value_name = "PATH")]
    auth: Vec<PathBuf>,
    /// Which files to guard, of those that your tools run automatically
    #[arg(long, value_enum, value_name = "SCOPE")]
    guards: Option<GuardScope>,
    /// Let the box reach a host: example.com (ports 443 and 80), '*.example.com', example.com:22 or '*'
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<HostPattern>,
    /// Refuse a host, whatever is allowed
    #[arg(long, value_name = "HOST[:PORT]")]
    block: Vec<HostPattern>,
    /// Let the box reach this port on the host's loopback
    #[arg(long, value_name = "N", value_parser = port)]
    host_port: Vec<NonZeroU16>,
    /// Let the host reach this port of the box on its loopback, under the same number or under HOST
    #[arg(long, value_name = "[HOST:]BOX")]
    publish: Vec<Published>,
    /// Make a connection to an unlisted host wait up to 60 seconds for your answer
    #[arg(long)]
    ask: bool,
    /// Give the box a fake token in this variable; the proxy sends the real value to these hosts only
    #[arg(long, value_name = "NAME=HOST[,HOST]")]
    secret: Vec<String>,
    /// Pass a variable in, or set it
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(variable))]
    env: Vec<(String, Option<OsString>)>,
    /// Add a stack's profile, such as node, or an agent's for a script that calls the agent
    #[arg(long, value_name = "NAME")]
    profile: Vec<String>,
    /// The base policy: default, strict, offline, or a file
    #[arg(long, value_name = "NAME|FILE", value_parser = NonEmptyStringValueParser::new())]
    policy: Option<String>,
    #[command(flatten)]
    limits: Limits,
    /// The backend that enforces the rules
    #[arg(long, value_enum, value_name = "KIND")]
    isolation: Option<Isolation>,
    /// Leave out one of the configuration's services
    #[arg(long, value_name = "NAME")]
    no_service: Vec<String>,
    /// Let the box use a part of macOS; ignored on Linux
    #[arg(long, value_enum, value_name = "SERVICE")]
    macos_allow: Vec<Service>,
}

impl PolicyFlags {
    pub fn asks_for_landlock(&self) -> bool {
        self.isolation == Some(Isolation::Landlock)
    }

    /// Loads every layer for a run of `command`, and copies the registry settings into the private home.
    pub fn config(&self, host_env: &HostEnv, command: &[OsString]) -> Result<Config, Error> {
        let mut config = self.load(host_env, command)?;
        launch::registries::add(&mut config, host_env)?;
        Ok(config)
    }

    /// Like [`Self::config`], but leaves the private home unchanged, because nothing will run.
    pub fn config_to_explain(&self, host_env: &HostEnv, command: &[OsString]) -> Result<Config, Error> {
        let mut config = self.load(host_env, command)?;
        launch::registries::add_hosts(&mut config, host_env)?;
        Ok(config)
    }

    /// Loads the layers for a run or a loop. The registries are still to be added, once it is in its copy.
    pub fn load_for_run(&self, run: &RunFlags, host_env: &HostEnv, command: &[OsString]) -> Result<Config, Error> {
        let mut layer = self.layer_with_secrets()?;
        layer.project.copy = run.copy.as_ref().map(|_| true).or(run.no_copy.then_some(false));
        Ok(Config::load(&host_env.config_paths(), program_of(command), layer)?)
    }

    fn load(&self, host_env: &HostEnv, command: &[OsString]) -> Result<Config, Error> {
        Ok(Config::load(&host_env.config_paths(), program_of(command), self.layer_with_secrets()?)?)
    }

    /// `--secret` is parsed here because clap's error would print the flag's text, and a user may have put the secret's
    /// value there by mistake.
    fn layer_with_secrets(&self) -> Result<Layer, Error> {
        let mut layer = self.layer();
        for text in &self.secret {
            let parts = text.split_once('=').filter(|(name, hosts)| {
                !name.is_empty() && hosts.split(',').all(|host| host.contains(['.', ':', '*']))
            });
            let parsed = parts.and_then(|(name, hosts)| {
                Some((name, hosts.split(',').map(|host| host.trim().parse().ok()).collect::<Option<Vec<_>>>()?))
            });
            let (name, hosts) = parsed.ok_or(Error::Flags(
                "write --secret like NAME=example.com, with hosts and not URLs, and the value in $NAME".into(),
            ))?;
            layer.secrets.entry(name.into()).or_default().hosts.extend(hosts);
        }
        Ok(layer)
    }

    pub fn layer(&self) -> Layer {
        let mut layer = Layer {
            policy: self.policy.clone(),
            profiles: self.profile.clone(),
            isolation: self.isolation,
            macos_allow: self.macos_allow.clone(),
            skipped_services: self.no_service.clone(),
            limits: self.limits,
            ..Layer::default()
        };
        layer.filesystem.deny.clone_from(&self.deny);
        layer.filesystem.read_only.clone_from(&self.ro);
        layer.filesystem.read_write.clone_from(&self.rw);
        layer.filesystem.auth.clone_from(&self.auth);
        layer.project.guards = self.guards;
        layer.network.allow.clone_from(&self.allow);
        layer.network.block.clone_from(&self.block);
        layer.network.host_ports.clone_from(&self.host_port);
        layer.network.publish.clone_from(&self.publish);
        layer.network.ask = self.ask.then_some(true);
        for (name, value) in self.env.iter().cloned() {
            match value {
                Some(value) => drop(layer.env.set.insert(name, value)),
                None => layer.env.pass.push(name.into()),
            }
        }
        layer
    }
}

/// The flag with which `diff` and `undo` choose a copy's checkpoints.
#[derive(Args)]
pub struct InCopy {
    /// Use the checkpoints of this private copy, in place of the project's
    #[arg(long, value_name = "NAME", num_args = 0..=1, require_equals = true, default_missing_value = copy::DEFAULT_NAME)]
    pub copy: Option<String>,
}

/// The flags that a plain run and a loop share.
#[derive(Args)]
pub struct RunFlags {
    /// Work in a private copy of the project, which `ralph-box copy apply` takes back [default name: default]
    #[arg(long, value_name = "NAME", num_args = 0..=1, require_equals = true, default_missing_value = copy::DEFAULT_NAME)]
    pub copy: Option<String>,
    /// Work in the project itself, even if the configuration asks for a copy
    #[arg(long, overrides_with = "copy")]
    pub no_copy: bool,
    /// Keep running when the parent process ends
    #[arg(long)]
    pub keep_running: bool,
    /// Don't report refusals
    #[arg(short, long, overrides_with = "verbose")]
    quiet: bool,
    /// Also print the rules and each connection
    #[arg(short, long)]
    verbose: bool,
}

impl RunFlags {
    /// The copy to work in, if the flags or the configuration ask for one.
    pub fn copy_name(&self) -> &str {
        self.copy.as_deref().unwrap_or(copy::DEFAULT_NAME)
    }

    pub fn level(&self) -> Level {
        match (self.quiet, self.verbose) {
            (true, _) => Level::Warning,
            (_, true) => Level::Detail,
            _ => Level::Notice,
        }
    }
}

fn program_of(command: &[OsString]) -> &OsStr {
    command.first().map_or("".as_ref(), |word| word.as_os_str())
}

pub fn port(text: &str) -> Result<NonZeroU16, &'static str> {
    text.parse().map_err(|_| "write one port, from 1 to 65535; it is the same inside and outside")
}

fn variable(text: OsString) -> Result<(String, Option<OsString>), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
    let name = parts.next().and_then(|name| str::from_utf8(name).ok()).filter(|name| !name.is_empty());
    let value = parts.next().map(|value| OsStr::from_bytes(value).to_owned());
    Ok((name.ok_or("write it like NAME or NAME=VALUE")?.to_owned(), value))
}
