//! The fuzz target for settings files. Input that starts with `{` is read as another tool's JSON, and any other as our
//! TOML.

use std::path::{Component, Path, PathBuf};

use policy::{HostPattern, Tier};

use super::json::JsonFile;
use super::{convert, srt};
use crate::config::{Document, Error, Layer};

pub fn config(bytes: &[u8]) {
    let Ok(text) = str::from_utf8(bytes) else { return };
    if let Err(Error::InvalidAtLine { line, .. }) =
        if text.starts_with('{') { imported_json(text) } else { own_toml(text) }
    {
        assert!((1..=text.split('\n').count()).contains(&line), "the file has no line {line}");
    }
}

fn own_toml(text: &str) -> Result<(), Error> {
    let document = Document::new("file".as_ref(), text.into());
    let layer = document.layer()?;
    assert!(!grants(&document.tightening_layer().unwrap()), "it grants without trust");
    assert!(!grants(&layer) || !document.widenings().unwrap().is_empty(), "it grants, and trust is not asked for");
    Ok(())
}

fn grants(layer: &Layer) -> bool {
    let Layer { filesystem, network, env, .. } = layer;
    let paths = filesystem.read_only.len() + filesystem.read_write.len() + filesystem.auth.len();
    let hosts = network.allow.len() + network.host_ports.len() + network.publish.len();
    let others = env.pass.len() + env.set.len() + layer.profiles.len() + layer.secrets.len() + layer.services.len();
    paths + hosts + others > 0 || layer.setup.is_some() || layer.agent.is_some() || network.upstream.is_some()
}

fn imported_json(text: &str) -> Result<(), Error> {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join("settings.json");
    std::fs::write(&path, text).unwrap();
    let file = JsonFile::read(&path)?;
    let converted = convert::convert_in(&path, &file, home.path().into(), home.path().join("project"));
    if let Ok(found) = &converted {
        for host in found.allow.iter().chain(&found.block) {
            assert_eq!(host.parse::<HostPattern>().unwrap().to_string(), *host);
        }
        for glob in found.deny.iter().filter(|path| path.contains(['*', '?', '[', '{'])) {
            globset::Glob::new(glob).unwrap();
        }
    }
    srt::load(Some(&path), &ConfinedPaths(home.path())).and(converted).map(drop)
}

/// Maps every path into one folder, so that the fuzzer does not search the real file system.
struct ConfinedPaths<'a>(&'a Path);

impl srt::PathExpander for ConfinedPaths<'_> {
    fn absolute(&self, path: &Path) -> PathBuf {
        self.0.components().chain(path.components().filter(|part| matches!(part, Component::Normal(_)))).collect()
    }

    fn matches(&self, glob: &Path, _: Tier) -> Result<Vec<PathBuf>, String> {
        Ok(vec![self.absolute(glob)])
    }
}
