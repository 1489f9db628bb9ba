//! Checks the paths and the command against each `[ceiling]` and the managed file.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use policy::Tier;
use sys::disk;

use super::builder::PolicyBuilder;
use super::{Error, RunRequest, environment, user_rule};

/// A rule of the user's that exceeds a ceiling is an error. A grant that ralph-box added automatically is removed
/// instead.
pub fn apply(builder: &mut PolicyBuilder<'_>, request: &RunRequest, command: &[OsString]) -> Result<(), Error> {
    let host_env = builder.host_env;
    for (denied, ceiling) in std::mem::take(&mut builder.managed_denials) {
        if host_env.folder.starts_with(&denied) {
            return Err(Error::StartsInDenied(ceiling));
        }
        let beneath = builder.files.rules_from(&denied).filter(|(_, rule)| rule.tier != Tier::Denied);
        beneath.map(|(path, _)| path.to_owned()).collect::<Vec<_>>().iter().for_each(|path| builder.files.remove(path));
        leave_out_logins(builder, &format!("{ceiling} denies it"), |login| login.starts_with(&denied));
    }

    for (ceiling, layer) in &builder.config.layers {
        let Some(listed) = &layer.ceiling.auth else { continue };
        let permitted: Vec<PathBuf> =
            listed.iter().map(|path| disk::resolve(&host_env.written(layer.base.as_deref(), path)).real).collect();
        let is_unlisted = |path: &Path| !permitted.iter().any(|above| path.starts_with(above));
        if let Some((path, rule)) =
            builder.files.rules().find(|(path, rule)| rule.tier == Tier::Auth && is_unlisted(path))
        {
            let rule = user_rule::as_written(rule.tier, rule.origin, &host_env.typed(path));
            return Err(Error::Ceiling { rule, ceiling: *ceiling, says: "does not list it under `auth`".into() });
        }
        leave_out_logins(builder, &format!("{ceiling} does not list it under `auth`"), is_unlisted);
    }

    let Some(ceiling) = builder.config.yolo_forbidden_by() else { return Ok(()) };
    let mut words = command.iter().flat_map(|word| word.to_str().unwrap_or_default().split([' ', '=']));
    let is_yolo = |word: &&str| {
        builder
            .config
            .agents()
            .flat_map(|agent| agent.yolo.first().into_iter().chain(&agent.yolo_aliases))
            .any(|flag| flag == word)
    };
    let variables = environment::variables(builder.config, host_env);
    let mut settings = builder.config.agents().flat_map(|agent| &agent.yolo_env);
    let set = settings
        .find(|(name, value)| variables.get(OsStr::new(name.as_str())).is_some_and(|set| set.value == value.as_str()));
    let given = words.find(is_yolo).or(set.map(|(name, _)| name.as_str())).map(String::from);
    request.yolo.then(|| "--yolo".into()).or(given).map_or(Ok(()), |flag| Err(Error::NoYolo { ceiling, flag }))
}

fn leave_out_logins(builder: &mut PolicyBuilder<'_>, why: &str, is_forbidden: impl Fn(&Path) -> bool) {
    for login in builder.logins.extract_if(.., |login| is_forbidden(&login.host)).filter(|login| login.host.exists()) {
        builder.warnings.push(format!("left {}'s login out, since {why}; use an API key", login.agent));
    }
}
