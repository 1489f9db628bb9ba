//! What tools need under Landlock and Seatbelt, where a box has no /tmp, no name server, and a home at another path.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use policy::{BackendPaths, Origin};
use sys::disk;

use super::{Variables, own_hosts};
use crate::resolve::builder::PolicyBuilder;
use crate::resolve::home_settings;

pub struct WithoutMounts {
    /// The variables of the built-in layers' `[without_mounts]` tables.
    defaults: BTreeMap<String, String>,
    home: Option<PathBuf>,
    is_macos: bool,
}

impl WithoutMounts {
    pub fn new(builder: &PolicyBuilder<'_>) -> Self {
        // Others could use the table to set a variable that the managed file forbids.
        let built_in = builder.config.layers.iter().filter(|(origin, _)| matches!(origin, Origin::BuiltIn(_)));
        let defaults = built_in.flat_map(|(_, layer)| layer.without_mounts.env.clone()).collect();
        let home = builder.private.iter().find(|private| private.variable.as_deref() == Some("HOME"));
        Self { defaults, home: home.map(|home| home.stored.clone()), is_macos: builder.config.is_for_macos() }
    }

    pub fn add_variables(&self, env: &mut Variables, places: &BackendPaths<'_>, trust_store: Option<&Path>) {
        for (name, value) in &self.defaults {
            let in_temp = value.strip_prefix("$TMPDIR").map(|rest| disk::with_suffix(places.temp.as_os_str(), rest));
            env.entry(name.into()).or_insert(in_temp.unwrap_or_else(|| value.into()));
        }
        let preload = node_preload(places.generated).0.to_string_lossy().replace('\\', r"\\").replace('"', "\\\"");
        prepend(env, "NODE_OPTIONS", &format!("--require \"{preload}\""));
        prepend(env, "JAVA_TOOL_OPTIONS", &self.java_options(places, trust_store));
    }

    /// The JVM reads none of the usual variables, and takes its home from the account database.
    fn java_options(&self, places: &BackendPaths<'_>, trust_store: Option<&Path>) -> String {
        let port = places.proxy.rsplit(':').next().unwrap_or_default();
        // Its statistics would go to /tmp, whatever its temp folder is.
        let mut options = vec!["-XX:+PerfDisableSharedMem".to_owned(), path_property("java.io.tmpdir", places.temp)];
        options.extend(self.home.iter().map(|home| path_property("user.home", home)));
        options.extend(trust_store.map(|file| path_property("javax.net.ssl.trustStore", file)));
        options.push(format!("-Dhttp.nonProxyHosts={}|[::1]", own_hosts::ALWAYS.join("|")));
        let login = places.proxy.trim_start_matches("http://").split_once('@').and_then(|(it, _)| it.split_once(':'));
        for scheme in ["http", "https"] {
            options.push(format!("-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={port}"));
            // Under Landlock, init sends the password. On macOS these reach at least Gradle and Maven.
            let login = login.filter(|_| self.is_macos);
            options.extend(
                login.map(|(user, word)| format!("-D{scheme}.proxyUser={user} -D{scheme}.proxyPassword={word}")),
            );
        }
        // Seatbelt does not take an IPv4 address for `localhost` if an IPv6 socket names it.
        options.extend(self.is_macos.then(|| "-Djava.net.preferIPv4Stack=true".into()));
        options.join(" ")
    }
}

/// Returns the path and the text of the script that Node loads first.
pub fn node_preload(folder: &Path) -> (PathBuf, Vec<u8>) {
    (folder.join("quiet-proxy.cjs"), include_bytes!("quiet-proxy.cjs").into())
}

/// The JVM splits its options at white space, and has quotes but no escapes.
fn path_property(name: &str, path: &Path) -> String {
    format!("-D{name}=\"{}\"", path.to_string_lossy().replace('"', "\"'\"'\""))
}

/// Puts `options` before the user's own, which therefore win.
fn prepend(env: &mut Variables, name: &str, options: &str) {
    let mut all = OsString::from(options);
    all.extend(env.remove(&OsString::from(name)).into_iter().flat_map(|own| [" ".into(), own]));
    env.insert(name.into(), all);
}

/// Grants the settings that tools find by searching upwards from the project. Under Landlock they can see that such a
/// file exists, and then fail if they can't read it.
pub fn grant_searched(builder: &mut PolicyBuilder<'_>) {
    let (config, host_env) = (builder.config, builder.host_env);
    // A private copy is kept in the home.
    if config.is_for_macos() || !(host_env.folder.starts_with(&host_env.real_home) || host_env.copy.is_some()) {
        return;
    }
    for (path, origin) in config.sourced(|layer| &layer.without_mounts.searched) {
        let Some(path) = host_env.expand(path) else { continue };
        home_settings::grant_unless_token(builder, &path, origin, ", and its tool will fail here");
    }
}
