//! The layers that a policy is made from: the base policy, profiles and flags.

mod schema;

use std::ffi::OsStr;
use std::path::Path;

pub use schema::{Agent, Layer, Seed};

use crate::policy::Origin;

const DEFAULT_POLICY: &str = include_str!("../../policies/default.toml");
const PROFILES: [(&str, &str); 1] = [("claude", include_str!("../../profiles/agents/claude.toml"))];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no profile is called `{0}`; choose from: {names}", names = PROFILES.map(|(name, _)| name).join(", "))]
    UnknownProfile(String),
    #[error("the built-in `{name}` is malformed ({}); rebuild ralph-box from clean sources", cause.message())]
    Malformed { name: &'static str, cause: Box<toml::de::Error> },
}

/// The layers of one run, lowest first.
pub struct Config {
    pub layers: Vec<(Origin, Layer)>,
}

impl Config {
    /// The base policy, the profiles that were asked for or that `program` selects, then `flags`.
    pub fn load(profiles: &[String], program: &OsStr, flags: Layer) -> Result<Self, Error> {
        let known = |wanted: &&String| PROFILES.iter().any(|(name, _)| name == wanted);
        if let Some(unknown) = profiles.iter().find(|wanted| !known(wanted)) {
            return Err(Error::UnknownProfile(unknown.clone()));
        }
        let mut layers = vec![parse("default", DEFAULT_POLICY)?];
        for (name, text) in PROFILES {
            if profiles.iter().any(|wanted| wanted == name) || is_called(program, name) {
                layers.push(parse(name, text)?);
            }
        }
        layers.push((Origin::User, flags));
        Ok(Self { layers })
    }

    /// One list, added up over the layers.
    pub fn list<'a, T: 'a>(&'a self, field: fn(&Layer) -> &Vec<T>) -> impl Iterator<Item = &'a T> {
        self.layers.iter().flat_map(move |(_, layer)| field(layer))
    }

    pub fn agents(&self) -> impl Iterator<Item = &Agent> {
        self.layers.iter().filter_map(|(_, layer)| layer.agent.as_ref())
    }
}

pub fn is_called(program: &OsStr, name: &str) -> bool {
    Path::new(program).file_name() == Some(name.as_ref())
}

fn parse(name: &'static str, text: &str) -> Result<(Origin, Layer), Error> {
    let layer = toml::from_str(text).map_err(|cause| Error::Malformed { name, cause: Box::new(cause) })?;
    Ok((Origin::BuiltIn(name), layer))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_profile_is_selected_by_its_agents_command() {
        for (name, _) in PROFILES {
            let config = Config::load(&[], format!("/opt/bin/{name}").as_ref(), Layer::default()).unwrap();
            assert_eq!(config.agents().map(|agent| agent.command.as_str()).collect::<Vec<_>>(), [name]);
        }
        assert_eq!(Config::load(&[], "sh".as_ref(), Layer::default()).unwrap().agents().count(), 0);
    }

    #[test]
    fn an_unknown_key_or_version_is_an_error() {
        assert!(parse("x", "version = 1\n[network]\nallow = []").is_ok());
        assert!(parse("x", "[network]\nalow = []").is_err());
        assert!(parse("x", "version = 2").is_err());
    }
}
