//! The schema that policies, profiles and configuration files share. docs/configuration.md explains each key.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use policy::{
    CopyName, HostPattern, Isolation, Limits, Meter, PushGuard, RequestRule, Service, Tier, Upstream, Wildcard,
    split_glob,
};
use serde::Deserialize;

use super::agent::Agent;
use super::looping::Loop;
use super::ports::Published;
use super::stack::Stack;
use super::work;

/// One source of configuration: a policy, a profile, a file or the flags.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Layer {
    pub version: Version,
    pub policy: Option<String>,
    pub profiles: Vec<String>,
    pub isolation: Option<Isolation>,
    pub macos_allow: Vec<Service>,
    /// The parts of macOS that the profile's tools may fail without. A run names their flags, and does not allow them.
    pub macos_may_need: Vec<Service>,
    pub menu_key: Option<MenuKey>,
    pub filesystem: Filesystem,
    pub project: Project,
    pub repository: Repository,
    pub toolchains: Toolchains,
    pub network: Network,
    pub env: Env,
    pub without_mounts: WithoutMounts,
    #[serde(deserialize_with = "secret_names")]
    pub secrets: BTreeMap<String, SecretSource>,
    pub git: Option<PushGuard>,
    pub authorities: Authorities,
    pub limits: Limits,
    pub ceiling: Ceiling,
    pub setup: Option<work::Setup>,
    pub services: BTreeMap<String, work::Service>,
    /// The services that `--no-service` leaves out.
    #[serde(skip)]
    pub skipped_services: Vec<String>,
    #[serde(rename = "loop")]
    pub looping: Loop,
    pub agent: Option<Agent>,
    pub stack: Option<Stack>,
    /// The folder that the layer's relative paths start from, if it is not the current folder.
    #[serde(skip)]
    pub base: Option<PathBuf>,
    /// The layer is used without the user's trust, so a value in it applies only if it is stricter than the one below.
    #[serde(skip)]
    pub only_tightens: bool,
    /// The layer is a project's file. Its `policy` is added to the user's choice, and does not replace it.
    #[serde(skip)]
    pub is_project_file: bool,
    /// The layer has the hosts that a package manager uses when nothing tells it otherwise.
    #[serde(skip)]
    pub is_public_registry: bool,
}

impl Layer {
    /// Returns the layer's read-only paths that are inside `folder`. If that folder is writable, these rules only take
    /// access away.
    pub fn read_only_in(&self, folder: &Path) -> Vec<PathBuf> {
        let is_inside = |path: &&PathBuf| {
            let (start, _) = split_glob(path);
            let found = self.base.as_ref().map(|base| sys::disk::resolve(&base.join(start)));
            found.is_some_and(|found| found.kind.is_some() && found.real.starts_with(folder))
        };
        self.filesystem.read_only.iter().filter(is_inside).cloned().collect()
    }
}

/// Upper bounds on what any layer may allow.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Ceiling {
    /// The only hosts that may be allowed.
    pub hosts: Option<Vec<HostPattern>>,
    /// The only paths that `auth` may open, along with what is beneath them.
    pub auth: Option<Vec<PathBuf>>,
    pub isolation: Option<Isolation>,
    pub yolo: Option<bool>,
    /// With `all`, no layer may choose `git`.
    pub guards: Option<GuardScope>,
    /// Whether this is the managed file. No deeper rule overrides its denied paths, and its limits are upper bounds.
    #[serde(skip)]
    pub is_managed: bool,
}

/// The key that opens the menu, as the character that is typed with Ctrl. It is `None` if the menu is off.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct MenuKey(pub Option<u8>);

impl TryFrom<String> for MenuKey {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        // Ctrl-H, Ctrl-I, Ctrl-J and Ctrl-M are the same as Backspace, Tab and Enter. A terminal's replies end in Ctrl-G.
        let is_usable = |key: &u8| matches!(key, b'a'..=b'z' | b']' | b'\\') && !b"cghijmz".contains(key);
        match text.to_lowercase().as_bytes() {
            b"off" => Ok(Self(None)),
            [b'c', b't', b'r', b'l', b'-', key] if is_usable(key) => Ok(Self(Some(*key))),
            _ => Err("write \"off\", or a key like \"ctrl-]\" or \"ctrl-o\"; it can't be c, g, h, i, j, m or z"),
        }
    }
}

/// The `version` key, which must be 1.
#[derive(Default, Deserialize)]
#[serde(try_from = "u32")]
pub struct Version;

impl TryFrom<u32> for Version {
    type Error = &'static str;

    fn try_from(number: u32) -> Result<Self, Self::Error> {
        if number == 1 { Ok(Self) } else { Err("the version must be 1") }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Filesystem {
    pub deny: Vec<PathBuf>,
    pub read_only: Vec<PathBuf>,
    pub read_write: Vec<PathBuf>,
    pub auth: Vec<PathBuf>,
    pub secrets: Vec<PathBuf>,
    /// The hidden paths that `--trace` does not suggest.
    pub unmentioned: Vec<PathBuf>,
}

impl Filesystem {
    pub fn rules(&self) -> impl Iterator<Item = (Tier, &PathBuf)> {
        let lists = [
            (Tier::Denied, &self.deny),
            (Tier::Auth, &self.auth),
            (Tier::ReadOnly, &self.read_only),
            (Tier::ReadWrite, &self.read_write),
        ];
        lists.into_iter().flat_map(|(tier, paths)| paths.iter().map(move |path| (tier, path)))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Project {
    pub secrets: Vec<Wildcard>,
    pub secret_folders: Vec<Wildcard>,
    pub examples: Vec<Wildcard>,
    /// How editors name their copies of a file. A copy of a secret is a secret.
    pub copies: Vec<CopyName>,
    /// A folder in which git tracks one of these is searched for secrets, however deep it is.
    pub manifests: Vec<Wildcard>,
    pub skip: Vec<Wildcard>,
    /// How much deeper than usual the search for guarded files goes. Only srt's settings can ask for that.
    #[serde(skip)]
    pub extra_levels: usize,
    pub guards: Option<GuardScope>,
    pub guarded: Vec<PathBuf>,
    /// Small folders of settings. The box gets a private copy of each as a whole.
    pub guarded_folders: Vec<PathBuf>,
    /// Folders in those that hold whole checkouts, and so stay shared with the host.
    pub shared_folders: Vec<PathBuf>,
    /// Guarded files in which an agent keeps the user's answers.
    pub private_settings: Vec<PathBuf>,
    /// If this is false, the current folder and its git directory are not granted automatically.
    pub writable: Option<bool>,
    /// Whether a run or a loop works in a private copy.
    pub copy: Option<bool>,
    /// Generated files that name the project's path, which is replaced in a copy that has a path of its own.
    pub relocated: Vec<Wildcard>,
}

/// Which files are guarded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum GuardScope {
    /// Every file that your tools run automatically
    #[default]
    All,
    /// Only git's own files; changes to the others are listed at the end
    Git,
}

impl std::fmt::Display for GuardScope {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(match self {
            Self::All => "all",
            Self::Git => "git",
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Repository {
    /// The git keys that a box may change in an existing repository.
    pub harmless: Vec<Wildcard>,
    /// The further keys that a new repository may have.
    pub inert: Vec<Wildcard>,
    pub settings: Vec<GitSettings>,
}

/// Git settings that apply in the box, unless one of the conditions is met.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GitSettings {
    pub set: BTreeMap<String, String>,
    /// Skip them if `auth` opens one of these paths.
    pub unless_auth: Vec<PathBuf>,
    /// Skip them if `auth` opens the path in this key of the user's git configuration.
    pub unless_auth_of: Option<String>,
    /// Skip them if git in the box can write the repository's configuration.
    pub unless_config_is_writable: bool,
}

/// How to find the installations of the tools on PATH. policies/default.toml explains each list.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Toolchains {
    pub system: Vec<PathBuf>,
    pub siblings: Vec<PathBuf>,
    pub markers: Vec<PathBuf>,
    pub shared: Vec<PathBuf>,
    pub managers: Vec<Vec<PathBuf>>,
    pub interpreters: Vec<String>,
    pub settings: Vec<PathBuf>,
    pub variables: Vec<ToolVariables>,
    pub stores: Vec<ToolStore>,
}

/// Variables that are set if one of the paths exists.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ToolVariables {
    pub with: Vec<PathBuf>,
    pub set: BTreeMap<String, String>,
}

/// A folder in which a tool keeps what it has installed, each in a subfolder, and a file that lists those.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ToolStore {
    /// The file in the project's root that shows that it uses the tool.
    pub marker: PathBuf,
    /// The possible paths of the folder. The first that exists is used.
    pub from: Vec<PathBuf>,
    /// The path of the list's copy, relative to the private home.
    #[serde(deserialize_with = "super::stack::inner_path")]
    pub list: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    pub allow: Vec<HostPattern>,
    pub block: Vec<HostPattern>,
    pub block_ranges: Vec<IpNet>,
    /// The explanation to show for an entry of `block`.
    pub reasons: BTreeMap<HostPattern, String>,
    pub private: Option<bool>,
    pub host_ports: Vec<NonZeroU16>,
    pub publish: Vec<Published>,
    /// Whether a connection to an unlisted host waits for the user's answer.
    pub ask: Option<bool>,
    /// The hosts whose refusal is only logged, and that are never asked about.
    pub quiet: Vec<HostPattern>,
    /// The same, for a run's first seconds only.
    pub quiet_at_start: Vec<HostPattern>,
    pub rules: Vec<RequestRule>,
    pub upstream: Option<Upstream>,
    /// The hosts in whose replies a loop counts tokens. Listing a host here does not allow it.
    pub models: Vec<HostPattern>,
    #[serde(skip)]
    pub meter: Option<Meter>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SecretSource {
    pub hosts: Vec<HostPattern>,
    /// The hosts that srt's `excludeDomains` names.
    #[serde(skip)]
    pub except: Vec<HostPattern>,
    /// The variables to take the value from. With neither this nor `command`, it is the variable of the secret's name.
    pub from: Vec<String>,
    /// A command that prints the value. It runs outside the box, if none of the variables is set.
    pub command: Vec<String>,
    /// The variables that override the API's URL. If one is set, the host of that URL replaces `hosts`.
    pub base_url: Vec<String>,
}

/// Where programs find the certificate authorities that they trust.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Authorities {
    /// The possible paths of the system's CA bundle. The first that exists is used.
    pub system: Vec<PathBuf>,
    /// Variables that name a bundle to use instead of the system's.
    pub replacing: Vec<String>,
    /// Variables that name a bundle to use in addition to the system's.
    pub adding: Vec<String>,
    /// The possible paths of the module that gives NSS a bundle.
    pub nss_module: Vec<PathBuf>,
}

fn secret_names<'de, D: serde::Deserializer<'de>>(input: D) -> Result<BTreeMap<String, SecretSource>, D::Error> {
    let secrets = BTreeMap::<String, SecretSource>::deserialize(input)?;
    let is_name = |name: &String| !name.is_empty() && !name.contains(['=', '\0']);
    if secrets.keys().all(is_name) {
        Ok(secrets)
    } else {
        Err(serde::de::Error::custom("a secret's name must be the name of a variable, without `=`"))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Env {
    /// Stops passing the variables that the lower layers pass.
    pub reset: bool,
    #[serde(deserialize_with = "variable_names")]
    pub pass: Vec<Wildcard>,
    /// Variables that hold a path, and are passed only if `auth` opens that path.
    pub with_auth: Vec<String>,
    /// Variables that are never passed, whatever another layer says.
    #[serde(deserialize_with = "variable_names")]
    pub deny: Vec<Wildcard>,
    /// The dropped variables that `--trace` does not suggest.
    pub unmentioned: Vec<Wildcard>,
    #[serde(deserialize_with = "text_values")]
    pub set: BTreeMap<String, OsString>,
}

/// What tools need under Landlock and Seatbelt. policies/default.toml explains each key.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WithoutMounts {
    pub searched: Vec<PathBuf>,
    pub env: BTreeMap<String, String>,
}

fn variable_names<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Vec<Wildcard>, D::Error> {
    let names = Vec::<String>::deserialize(input)?;
    match names.iter().find(|name| name.is_empty() || name.contains(['$', '='])) {
        Some(name) => {
            Err(serde::de::Error::custom(format!("`{name}` is not a variable's name; write it with no `$` or value")))
        }
        None => Ok(names.into_iter().map(Wildcard::from).collect()),
    }
}

/// Reads the values as text. They are stored as `OsString` because a value from a flag may be any bytes.
fn text_values<'de, D: serde::Deserializer<'de>>(input: D) -> Result<BTreeMap<String, OsString>, D::Error> {
    let values = BTreeMap::<String, String>::deserialize(input)?;
    if values.iter().any(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')) {
        return Err(serde::de::Error::custom("a variable has a name without `=`, and holds no zero byte"));
    }
    Ok(values.into_iter().map(|(name, value)| (name, value.into())).collect())
}
