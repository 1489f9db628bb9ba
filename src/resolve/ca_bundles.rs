//! Prepares TLS interception: the CA bundles that programs in the box trust, and those that the proxy trusts.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use policy::{Part, Tier};
use proxy::CaKey;
use rustix::fs::OFlags;
use sys::disk;

use super::Error;
use super::builder::PolicyBuilder;
use super::credentials::variable;

const MAX_BUNDLE_SIZE: u64 = 8 << 20;

/// A file of certificate authorities for the box to trust. The run's own CA is added last.
pub struct Bundle {
    /// The environment variables that are set to the file's path.
    pub variables: Vec<String>,
    pub pem: Vec<Part>,
}

/// What the proxy needs to intercept TLS.
pub struct Interception {
    pub ca: CaKey,
    /// The files and folders of CA certificates with which the proxy verifies the real servers.
    pub roots: Vec<PathBuf>,
}

/// Generates the run's CA. Returns the box's bundles, each with that CA's certificate appended, and the proxy's part.
pub fn find(
    builder: &PolicyBuilder<'_>,
    env: &BTreeMap<OsString, OsString>,
) -> Result<(Vec<Bundle>, Option<Interception>), Error> {
    let (config, host_env) = (builder.config, builder.host_env);
    let system = config.list(|layer| &layer.authorities.system).find(|path| path.exists()).cloned();
    let inside =
        |name: &str| env.get(OsStr::new(name)).filter(|path| !path.is_empty()).map(|path| host_env.folder.join(path));
    let general: Vec<PathBuf> = system.iter().cloned().chain(inside("SSL_CERT_FILE")).collect();
    let replacing = config.list(|layer| &layer.authorities.replacing);
    let replacing = replacing.map(|name| (name, inside(name).map_or(general.clone(), |own| vec![own])));
    let adding = config.list(|layer| &layer.authorities.adding).map(|name| (name, inside(name).into_iter().collect()));
    let mut by_files: BTreeMap<Vec<PathBuf>, Vec<String>> = BTreeMap::new();
    replacing.chain(adding).for_each(|(name, files)| by_files.entry(files).or_default().push(name.clone()));

    let names = by_files.values().flatten().map(String::as_str).chain(["SSL_CERT_DIR"]);
    let users = names.filter_map(|name| variable(builder, name)).map(|path| host_env.folder.join(path));
    // The proxy must not trust a CA that a box could have supplied.
    let is_sound = |found: &disk::Resolved| {
        builder.planted_link(found).is_none() && !builder.is_box_made(&found.real.join("file"))
    };
    let roots = system
        .into_iter()
        .chain(users)
        .map(|path| disk::resolve(&path))
        .filter(is_sound)
        .map(|found| found.real)
        .collect();

    // Copy only files that the box may read anyway.
    let copied = |path: &PathBuf| {
        let in_copy = host_env.copy.as_ref().and_then(|_| path.strip_prefix(host_env.project_root()).ok());
        let real = disk::resolve(&in_copy.map_or(path.clone(), |rest| builder.root.join(rest))).real;
        let part = match builder.files.tier(&real) {
            Tier::Denied => return None,
            Tier::ReadOnly => {
                let size = disk::open_file(&real, OFlags::RDONLY).and_then(|file| file.metadata()).ok()?.len();
                (size <= MAX_BUNDLE_SIZE).then(|| Part::Copied(real.into(), 0..MAX_BUNDLE_SIZE))?
            }
            // Another box could remove it before init reads it.
            _ => Part::Bytes(disk::read(&real, MAX_BUNDLE_SIZE).ok()?),
        };
        Some([part, Part::Bytes(b"\n".into())])
    };
    let (ca, certificate) = CaKey::generate().map_err(Error::Authority)?;
    let pem = |files: Vec<PathBuf>| {
        files.iter().filter_map(copied).flatten().chain([Part::Bytes(certificate.clone().into())]).collect()
    };
    let bundles = by_files.into_iter().map(|(files, variables)| Bundle { variables, pem: pem(files) });
    Ok((bundles.collect(), Some(Interception { ca, roots })))
}
