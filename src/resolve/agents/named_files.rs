//! Shares the files that the user's settings name: the scripts of hooks and servers, and imported instructions. What can't
//! be shared safely is named with its flag.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use policy::{Network, Target};
use sys::disk::{self, FileType};
use text::tokens;

use super::settings::Entry;
use super::settings_tokens;
use crate::config::agent::Settings;
use crate::resolve::builder::PolicyBuilder;
use crate::resolve::credentials::{as_dialled, target_of};
use crate::resolve::is_program;

const SCRIPT_EXTENSIONS: [&str; 11] = ["sh", "bash", "zsh", "py", "js", "mjs", "cjs", "ts", "rb", "pl", "jar"];
/// A script in a folder with one of these is likely to need the rest of that folder.
const MANIFESTS: [&str; 2] = ["package.json", "pyproject.toml"];
const MAX_IMPORTS: usize = 200;

/// What the settings name, before the rules are complete.
#[derive(Default)]
pub struct Named {
    /// Each with whether it is a script or an import, and so is meant to be shared.
    pub paths: Vec<(PathBuf, bool)>,
    pub servers: Vec<Target>,
}

/// `folder` is the agent's own on the host.
pub fn find(builder: &PolicyBuilder<'_>, settings: &Settings, entries: &[Entry], folder: &Path) -> Named {
    let mut named = Named::default();
    let home = &builder.host_env.real_home;
    let path_of = |word: &str| {
        let beneath = |starts: &[&str]| starts.iter().find_map(|start| word.strip_prefix(start));
        let in_home = beneath(&["~/", "$HOME/", "${HOME}/"]).map(|rest| home.join(rest));
        in_home.or(word.starts_with('/').then(|| word.into()))
    };
    for Entry { keys, text, .. } in
        entries.iter().filter(|it| it.keys.iter().any(|key| settings.commands.contains(key)))
    {
        if keys.last().is_some_and(|key| key == "url") {
            named.servers.extend(server_of(text));
        }
        // An argument may be a path with spaces, and shell text may quote a part of one.
        let unquoted = text.replace(['"', '\''], "");
        let words = unquoted.split([' ', '\t', '\n', ';', '|', '&', '(', ')', '=']).chain(text.split(['"', '\'']));
        for path in words.filter_map(path_of).filter(|path| path.exists()) {
            let has_extension = path.extension().is_some_and(|it| SCRIPT_EXTENSIONS.iter().any(|known| it == *known));
            // A command may also load a file of variables, with the user's tokens in it.
            let holds_token = || {
                let content = disk::read(&disk::resolve(&path).real, disk::SMALL_FILE).unwrap_or_default();
                let is_export = |line: &&str| line.starts_with("export ") || tokens::holds_known(line);
                str::from_utf8(&content)
                    .is_ok_and(|it| it.lines().filter(is_export).any(|line| !settings_tokens::within(line).is_empty()))
            };
            let is_script = (is_program(&path) || (has_extension && path.is_file())) && !holds_token();
            // A script in a subfolder of the agent's often loads its neighbours.
            let top = path.strip_prefix(folder).ok().filter(|_| is_script).and_then(|rest| rest.iter().next());
            named.paths.push((top.map_or(path.clone(), |top| folder.join(top)), is_script));
        }
    }

    let (mut left, mut seen) =
        (Vec::from_iter(settings.imports.iter().map(|it| folder.join(it.as_str()))), BTreeSet::new());
    while let Some(file) = left.pop().filter(|_| seen.len() < MAX_IMPORTS) {
        let resolved = disk::resolve(&file);
        // A box must not choose what is shared.
        if !seen.insert(resolved.real.clone()) || builder.is_exposed(&resolved) {
            continue;
        }
        let text =
            String::from_utf8_lossy(&disk::read(&resolved.real, disk::SMALL_FILE).unwrap_or_default()).into_owned();
        for word in text.split_whitespace().filter_map(|word| word.strip_prefix('@')) {
            let path = path_of(word).unwrap_or_else(|| file.with_file_name(word));
            if path.is_file() {
                named.paths.push((path.clone(), true));
                left.push(path);
            }
        }
    }
    named
}

fn server_of(url: &str) -> Option<Target> {
    let url: hyper::Uri = url.parse().ok()?;
    target_of(&url, if url.scheme_str() == Some("http") { 80 } else { 443 })
}

/// Names what the finished rules still keep from the box.
pub fn name_missing(builder: &mut PolicyBuilder<'_>, network: &Network) {
    let (host_env, mut notices) = (builder.host_env, Vec::new());
    for (agent, Named { paths, servers }) in &builder.agent.named {
        for (path, is_script) in paths {
            let real = disk::resolve(path).real;
            let is_package = |above: &&Path| {
                !host_env.real_home.starts_with(above) && MANIFESTS.iter().any(|name| above.join(name).exists())
            };
            let needed = real.ancestors().filter(|_| *is_script).find(is_package).unwrap_or(&real);
            let is_ordinary = matches!(disk::kind(needed), Some(FileType::Directory | FileType::RegularFile));
            if is_ordinary && !builder.files.readable(needed) && !host_env.real_home.starts_with(needed) {
                let is_secret = builder.files.rule_for(needed).is_some_and(|(_, rule)| rule.is_secret());
                let (flag, needed) = (if is_secret { "--auth" } else { "--ro" }, host_env.typed(needed));
                notices.push(format!(
                    "{agent}'s settings use {needed}, which the box can't read; to show it: {flag} {needed}"
                ));
            }
        }
        for server in servers {
            if network.check(&as_dialled(server.clone())).is_err() {
                let flag = match server.host.is_loopback() {
                    true => format!("--host-port {}", server.port),
                    false => format!("--allow {}", server.rule()),
                };
                notices.push(format!(
                    "{agent}'s settings use the server {server}, which the box can't reach; to allow it: {flag}"
                ));
            }
        }
    }
    builder.agent.one_time_notices.extend(notices);
}
