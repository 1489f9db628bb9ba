//! Fits the user's tools to a box: the variables and generated files that lead them to its proxy, its certificate
//! authority and its temp folder. Nothing here confines the box.

mod git_config;
pub mod java_trust;
pub mod own_hosts;
pub mod system_files;
pub mod without_mounts;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use policy::{BackendPaths, Part, ToolSetup};

pub use self::git_config::{GitMasks, GitSetup};
use self::own_hosts::OwnHosts;
use self::without_mounts::WithoutMounts;
use super::ca_bundles::Bundle;
use crate::config::Config;

type Variables = BTreeMap<OsString, OsString>;

/// NSS's list of modules, relative to the home.
pub const NSS_MODULES: &str = ".pki/nssdb/pkcs11.txt";
const JAVA_STORE: &str = "cacerts";
const PYENV_HOOKS: &str = "pyenv.d";

pub struct Tools {
    pub git: GitSetup,
    /// There are none unless the proxy intercepts TLS.
    pub bundles: Vec<Bundle>,
    pub own_hosts: OwnHosts,
    /// Java's trust store with the run's CA, where it can't be mounted over the real one.
    pub java_store: Option<Vec<Part>>,
    pub without_mounts: Option<WithoutMounts>,
    pub has_pyenv: bool,
}

/// Whether pyenv's shims are on the box's PATH.
pub fn has_pyenv(env: &Variables) -> bool {
    let mut folders = env.get(OsStr::new("PATH")).into_iter().flat_map(std::env::split_paths);
    folders.any(|folder| folder.ends_with("shims") && folder.to_string_lossy().contains("pyenv"))
}

impl Tools {
    /// Returns the text for [`NSS_MODULES`] under full isolation, where a bundle has the same path in every run.
    pub fn nss_modules(&self, config: &Config) -> Option<String> {
        let (bundle, _) = self.bundle_files(sandbox::GENERATED.as_ref()).next()?;
        let module = config.list(|layer| &layer.authorities.nss_module).find(|module| module.exists())?;
        Some(format!("\nlibrary={}\nname=ralph-box\nparameters=paths={}\n\n", module.display(), bundle.display()))
    }

    fn bundle_files(&self, folder: &Path) -> impl Iterator<Item = (PathBuf, &Bundle)> {
        self.bundles.iter().enumerate().map(move |(number, bundle)| (folder.join(format!("ca-{number}.pem")), bundle))
    }
}

impl ToolSetup for Tools {
    fn add_variables(&self, env: &mut Variables, places: &BackendPaths<'_>) {
        let (proxy, direct) = (places.proxy, self.own_hosts.list());
        let proxies = [("HTTP_PROXY", proxy), ("HTTPS_PROXY", proxy), ("ALL_PROXY", proxy), ("NO_PROXY", &direct)];
        let proxies = proxies.into_iter().flat_map(|(name, value)| {
            [name.to_owned(), name.to_lowercase()].map(|name| (OsString::from(name), OsString::from(value)))
        });
        let pyenv = self.has_pyenv.then(|| ("PYENV_HOOK_PATH".into(), places.generated.join(PYENV_HOOKS).into()));
        for (name, value) in proxies.chain(GitSetup::variables(places.generated)).chain(pyenv) {
            env.entry(name).or_insert(value);
        }
        let java_store = self.java_store.as_ref().map(|_| places.generated.join(JAVA_STORE));
        self.without_mounts.iter().for_each(|setup| setup.add_variables(env, places, java_store.as_deref()));
        for (file, bundle) in self.bundle_files(places.generated) {
            env.extend(bundle.variables.iter().map(|name| (name.into(), file.clone().into())));
        }
    }

    fn files(&self, folder: &Path) -> Vec<(PathBuf, Vec<Part>)> {
        let preload = self.without_mounts.iter().map(|_| without_mounts::node_preload(folder));
        let hook = || (folder.join(PYENV_HOOKS).join("exec/ralph-box.bash"), include_bytes!("pyenv-hook.bash").into());
        let texts = self.git.files(folder).into_iter().chain(preload).chain(self.has_pyenv.then(hook));
        let bundles = self.bundle_files(folder).map(|(file, bundle)| (file, bundle.pem.clone()));
        let java_store = self.java_store.clone().map(|parts| (folder.join(JAVA_STORE), parts));
        texts.map(|(file, text)| (file, vec![Part::Bytes(text)])).chain(bundles).chain(java_store).collect()
    }
}
