//! Converts srt's settings into the layers of a run.

use std::net::IpAddr;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use policy::{LEVELS, Network, Service, Tier, Upstream};

use super::entries::{self, PathEntry};
use super::json::{JsonFile, Node};
use super::keys;
use super::paths::{ListedPath, Paths};
use crate::config::schema::{GitSettings, SecretSource};
use crate::config::{Config, Error, Layer, built_in, embedded, read_pipe, source};

/// The highest `mandatoryDenySearchDepth` that srt takes.
const MAX_SEARCH_DEPTH: u64 = 10;

/// Expands the paths and globs of the settings. `resolve` implements this for the real file system.
pub trait PathExpander {
    fn absolute(&self, path: &Path) -> PathBuf;
    /// Returns the paths that `glob` matches. The error is a message for the user.
    fn matches(&self, glob: &Path, tier: Tier) -> Result<Vec<PathBuf>, String>;
}

struct Reader<'a> {
    expander: &'a dyn PathExpander,
    layer: Layer,
    paths: Paths,
    warnings: Vec<Error>,
}

/// Loads the settings at `path`, or only srt's defaults if there is none. Also returns the warnings to print.
pub fn load(path: Option<&Path>, expander: &dyn PathExpander) -> Result<(Config, Vec<Error>), Error> {
    let (origin, mut defaults) = embedded::SRT.parse()?;
    if let Some((_, default)) = built_in("default")? {
        defaults.project.skip = default.project.skip;
        defaults.authorities = default.authorities;
        defaults.repository.harmless = default.repository.harmless;
        defaults.repository.inert = default.repository.inert;
    }
    let mut reader = Reader { expander, layer: Layer::default(), paths: Paths::default(), warnings: Vec::new() };
    let is_pipe = |path: &Path| path.metadata().is_ok_and(|file| file.file_type().is_fifo());
    if let Some(path) = path {
        let file = if is_pipe(path) { JsonFile::parse(path, read_pipe(path)?) } else { JsonFile::read(path) };
        reader.read(&file?.root())?;
    }
    let Reader { mut layer, mut paths, warnings, .. } = reader;
    defaults.filesystem.rules().for_each(|(tier, path)| paths.add_default(tier, expander.absolute(path).into()));
    defaults.filesystem.read_only.clear();
    defaults.filesystem.read_write.clear();
    paths.add_to(&mut layer);
    let layers = vec![(origin, defaults), source(path.unwrap_or("srt".as_ref()), None, layer)];
    let files = path
        .filter(|path| !is_pipe(path))
        .map(|path| expander.absolute(&Path::new(".").join(path)).components().collect());
    Ok((Config::from_layers(layers, files.into_iter().collect())?, warnings))
}

/// Reads the rules for hosts from one line of `--control-fd`. As in srt, the line must hold whole settings, but their
/// paths don't apply to a box that runs already.
pub fn load_update(line: String, expander: &dyn PathExpander) -> Result<Network, Error> {
    let (name, layer) = (Path::new("--control-fd"), Layer::default());
    let (file, mut reader) =
        (JsonFile::parse(name, line)?, Reader { expander, layer, paths: Paths::default(), warnings: Vec::new() });
    keys::check(&file.root(), &mut reader.warnings)?;
    file.root().require("filesystem")?;
    reader.network(&file.root().require("network")?)?;
    Ok(Config::from_layers(vec![source(name, None, reader.layer)], Vec::new())?.network())
}

fn optional<'a>(table: &Node<'a>, name: &str) -> Result<Vec<Node<'a>>, Error> {
    table.get(name).map_or(Ok(Vec::new()), |list| list.items())
}

fn is_on(table: &Node<'_>, name: &str) -> Result<bool, Error> {
    table.get(name).map_or(Ok(false), |flag| flag.flag())
}

impl Reader<'_> {
    fn read(&mut self, top: &Node<'_>) -> Result<(), Error> {
        if let Some(sandbox) = top.get("sandbox").filter(|_| top.get("network").is_none()) {
            return Err(sandbox.error("is Claude Code's, not srt's; convert it with: ralph-box init --from FILE"));
        }
        keys::check(top, &mut self.warnings)?;
        self.network(&top.require("network")?)?;
        if let Some(credentials) = top.get("credentials") {
            self.credentials(&credentials)?;
        }
        let terminate = top.require("network")?.get("tlsTerminate");
        for entry in terminate.map_or(Ok(Vec::new()), |table| optional(&table, "excludeDomains"))? {
            let host = entries::blocked(&entry)?;
            self.layer.secrets.values_mut().for_each(|secret| secret.except.push(host.clone()));
        }
        self.filesystem(&top.require("filesystem")?)?;
        for folder in top.get("git").map_or(Ok(Vec::new()), |git| optional(&git, "safeDirectories"))? {
            let set = [("safe.directory".into(), folder.text()?.into())].into();
            self.layer.repository.settings.push(GitSettings { set, ..GitSettings::default() });
        }
        self.layer.macos_allow.extend(is_on(top, "enableWeakerNetworkIsolation")?.then_some(Service::Trustd));
        match top.get("mandatoryDenySearchDepth").map(|depth| (depth.value.as_u64(), depth)) {
            None => {}
            Some((Some(depth @ 1..=MAX_SEARCH_DEPTH), _)) => {
                self.layer.project.extra_levels = (depth as usize).saturating_sub(LEVELS);
            }
            Some((_, depth)) => return Err(depth.error(format!("must be a number from 1 to {MAX_SEARCH_DEPTH}"))),
        }
        Ok(())
    }

    fn network(&mut self, table: &Node<'_>) -> Result<(), Error> {
        let network = &mut self.layer.network;
        for entry in table.require("allowedDomains")?.items()? {
            let host = entries::allowed(&entry)?;
            let text = host.to_string();
            if text.starts_with('*') && text.matches('.').count() < 2 {
                return Err(entry.error("is too wide for srt; name a domain, like *.example.com"));
            }
            // The proxy connects to the loopback only if the address itself is allowed, so allow that too.
            let loopback = text.strip_prefix("localhost:").and_then(|port| format!("127.0.0.1:{port}").parse().ok());
            network.allow.extend(loopback.into_iter().chain([host]));
        }
        for entry in table.require("deniedDomains")?.items()? {
            network.block.push(entries::blocked(&entry)?);
        }
        for (host, reason) in table.get("deniedDomainReasons").map_or(Ok(Vec::new()), |reasons| reasons.members())? {
            let reason = reason.text()?;
            network.reasons.extend(host.parse().ok().map(|host| (host, reason.into())));
        }
        for entry in optional(table, "deniedResolvedAddresses")? {
            let text = entry.text()?;
            let range = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
            network
                .block_ranges
                .push(range.map_err(|_| entry.error("must be an address or a range, like 10.0.0.0/8"))?);
        }
        if let Some(parent) = table.get("parentProxy") {
            let text = |key| parent.get(key).map(|value| value.text().map(String::from)).transpose();
            network.upstream =
                Some(Upstream { http: text("http")?, https: text("https")?, no_proxy: text("noProxy")? });
        }
        let sockets = self.listed_paths(&optional(table, "allowUnixSockets")?, Tier::ReadOnly, false)?;
        let is_socket = |place: &ListedPath| sys::disk::kind(place.real()) == Some(sys::disk::FileType::Socket);
        self.paths.allow_read.extend(sockets.into_iter().filter(is_socket));
        Ok(())
    }

    fn filesystem(&mut self, table: &Node<'_>) -> Result<(), Error> {
        let hidden = self.listed_paths(&table.require("denyRead")?.items()?, Tier::Denied, true)?;
        self.paths.deny_read.extend(hidden);
        let shown = self.listed_paths(&optional(table, "allowRead")?, Tier::ReadOnly, true)?;
        self.paths.allow_read.extend(shown);
        for entry in table.require("allowWrite")?.items()? {
            for listed in self.listed_paths(std::slice::from_ref(&entry), Tier::ReadWrite, false)? {
                if listed.is_redirected() {
                    self.warnings
                        .push(entry.error("leads through a link, so it opens nothing; name the link's target"));
                } else {
                    self.paths.allow_write.push(listed);
                }
            }
        }
        // Expand these as denials, so that a folder which can't be listed stops the run.
        self.paths.deny_write = self.listed_paths(&table.require("denyWrite")?.items()?, Tier::Denied, true)?;
        let config = ListedPath::from(self.expander.absolute(".git/config".as_ref()));
        if is_on(table, "allowGitConfig")?
            && self.paths.tier(config.real()) == Tier::ReadWrite
            && config.real().exists()
        {
            self.layer.filesystem.read_write.push(".git/config".into());
        }
        Ok(())
    }

    fn credentials(&mut self, table: &Node<'_>) -> Result<(), Error> {
        let check_mode = |entry: &Node<'_>| {
            let mode = entry.require("mode")?;
            match mode.text()? {
                "deny" => Ok(()),
                "mask" => Err(mode.error("is \"mask\", which ralph-box can't do for a file; make it \"deny\"")),
                _ => Err(mode.error("must be \"deny\" or \"mask\"")),
            }
        };
        let files = optional(table, "files")?;
        files.iter().try_for_each(check_mode)?;
        let hidden = self.listed_paths(&files, Tier::Denied, true)?;
        self.paths.deny_read.extend(hidden);
        for variable in optional(table, "envVars")? {
            let name = variable.require("name")?.text()?.to_owned();
            if variable.require("mode")?.text()? != "mask" {
                check_mode(&variable)?;
                self.layer.env.deny.push(name.into());
            } else if std::env::var_os(&name).is_some_and(|value| !value.is_empty()) {
                let allowed = &self.layer.network.allow;
                let within = |entry: &Node<'_>| {
                    let host = entries::allowed(entry)?;
                    let narrower = allowed.iter().filter(|rule| host.covers(rule)).cloned().collect();
                    let hosts: Vec<_> =
                        if allowed.iter().any(|rule| rule.covers(&host)) { vec![host] } else { narrower };
                    if hosts.is_empty() {
                        Err(entry.error("is not among `allowedDomains`; add it there"))
                    } else {
                        Ok(hosts)
                    }
                };
                let listed = variable
                    .get("injectHosts")
                    .map(|hosts| hosts.items()?.iter().map(within).collect::<Result<Vec<_>, _>>());
                let hosts = listed.transpose()?.map_or(allowed.clone(), |hosts| hosts.concat());
                self.layer.secrets.insert(name, SecretSource { hosts, ..SecretSource::default() });
            }
        }
        Ok(())
    }

    fn listed_paths(&mut self, entries: &[Node<'_>], tier: Tier, takes_globs: bool) -> Result<Vec<ListedPath>, Error> {
        let mut listed_paths = Vec::new();
        for node in entries {
            let entry = PathEntry::read(node)?;
            let place = ListedPath::from(self.expander.absolute(&entry.path));
            if tier == Tier::Denied && place.real().starts_with("/proc") && place.real() != Path::new("/proc") {
                return Err(keys::unsupported(node));
            }
            let is_there = place.real().exists();
            if entry.is_glob && takes_globs {
                let matches = self.expander.matches(entry.pattern().as_ref(), tier);
                let matches = matches.map_err(|problem| node.error(format!("can't be expanded: {problem}")))?;
                listed_paths.extend(matches.into_iter().map(ListedPath::from));
            } else if entry.is_glob && !is_there {
                self.warnings.push(node.error("is a glob, which opens nothing there; name each path"));
            }
            listed_paths.extend((!entry.is_glob || is_there).then_some(place));
        }
        Ok(listed_paths)
    }
}
