//! Fits the user's tools to a box: the variables and generated files that lead them to its proxy, its certificate
//! authority and its temp folder. Nothing here confines the box.

mod git_config;
pub mod system_files;
pub mod without_mounts;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use policy::{BackendPaths, ToolSetup};

pub use self::git_config::{GitMasks, GitSetup};
use self::without_mounts::WithoutMounts;
use super::ca_bundles::Bundle;

type Variables = BTreeMap<OsString, OsString>;

/// The names and addresses that mean the box itself, for which a program must not use the proxy.
const OWN_HOSTS: [&str; 4] = ["localhost", "127.0.0.1", "::1", "0.0.0.0"];

pub struct Tools {
    pub git: GitSetup,
    /// There are none unless the proxy intercepts TLS.
    pub bundles: Vec<Bundle>,
    pub without_mounts: Option<WithoutMounts>,
}

impl Tools {
    fn bundle_files(&self, folder: &Path) -> impl Iterator<Item = (PathBuf, &Bundle)> {
        self.bundles.iter().enumerate().map(move |(number, bundle)| (folder.join(format!("ca-{number}.pem")), bundle))
    }
}

impl ToolSetup for Tools {
    fn add_variables(&self, env: &mut Variables, places: &BackendPaths<'_>) {
        let (proxy, direct) = (places.proxy, OWN_HOSTS.join(","));
        let proxies = [("HTTP_PROXY", proxy), ("HTTPS_PROXY", proxy), ("ALL_PROXY", proxy), ("NO_PROXY", &direct)];
        let proxies = proxies.into_iter().flat_map(|(name, value)| {
            [name.to_owned(), name.to_lowercase()].map(|name| (OsString::from(name), OsString::from(value)))
        });
        for (name, value) in proxies.chain(GitSetup::variables(places.generated)) {
            env.entry(name).or_insert(value);
        }
        self.without_mounts.iter().for_each(|setup| setup.add_variables(env, places));
        for (file, bundle) in self.bundle_files(places.generated) {
            env.extend(bundle.variables.iter().map(|name| (name.into(), file.clone().into())));
        }
    }

    fn files(&self, folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
        let bundles = self.bundle_files(folder).map(|(file, bundle)| (file, bundle.pem.clone()));
        let others = self.without_mounts.iter().map(|_| without_mounts::node_preload(folder));
        self.git.files(folder).into_iter().chain(bundles).chain(others).collect()
    }
}
