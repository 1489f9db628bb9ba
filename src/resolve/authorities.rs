//! The certificate authorities that the box and the proxy trust.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use super::credentials::variable;
use super::draft::Draft;
use crate::disk;
use crate::policy::Bundle;

const LARGEST_BUNDLE: u64 = 8 << 20;

/// The bundles for the box, and the files by which the proxy is to judge the real servers.
pub fn find(draft: &Draft<'_>, env: &BTreeMap<OsString, OsString>) -> (Vec<Bundle>, Vec<PathBuf>) {
    let (config, machine) = (draft.config, draft.machine);
    let system = config.list(|layer| &layer.authorities.system).find(|path| path.exists()).cloned();
    let inside =
        |name: &str| env.get(OsStr::new(name)).filter(|path| !path.is_empty()).map(|path| machine.folder.join(path));
    let general: Vec<PathBuf> = system.iter().cloned().chain(inside("SSL_CERT_FILE")).collect();
    let replacing = config.list(|layer| &layer.authorities.replacing);
    let replacing = replacing.map(|name| (name, inside(name).map_or(general.clone(), |own| vec![own])));
    let adding = config.list(|layer| &layer.authorities.adding).map(|name| (name, inside(name).into_iter().collect()));
    let mut by_files: BTreeMap<Vec<PathBuf>, Vec<String>> = BTreeMap::new();
    replacing.chain(adding).for_each(|(name, files)| by_files.entry(files).or_default().push(name.clone()));

    let names = by_files.values().flatten().map(String::as_str).chain(["SSL_CERT_DIR"]);
    let users = names.filter_map(|name| variable(draft, name)).map(|path| machine.folder.join(path));
    let is_sound =
        |found: &disk::Resolved| draft.planted_link(found).is_none() && !draft.is_box_made(&found.real.join("file"));
    let trusted = system
        .into_iter()
        .chain(users)
        .map(|path| disk::resolve(&path))
        .filter(is_sound)
        .map(|found| found.real)
        .collect();

    // Only what the box may read anyway is copied in.
    let read = |path: &PathBuf| {
        Some(disk::resolve(path).real)
            .filter(|real| draft.files.readable(real))
            .and_then(|real| disk::read(&real, LARGEST_BUNDLE).ok())
    };
    let pem = |files: Vec<PathBuf>| {
        files.iter().filter_map(read).map(|pem| [pem.as_slice(), b"\n"].concat()).collect::<Vec<_>>().concat()
    };
    (by_files.into_iter().map(|(files, variables)| Bundle { variables, pem: pem(files) }).collect(), trusted)
}
