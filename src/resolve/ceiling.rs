//! Holds the paths and the command to what each `[ceiling]`, and the managed file, permit.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::draft::Draft;
use super::{Error, Request, rules};
use crate::disk;
use crate::policy::Tier;

/// What the user wrote is refused. What was granted for them is left out.
pub fn apply(draft: &mut Draft<'_>, request: &Request, command: &[OsString]) -> Result<(), Error> {
    let machine = draft.machine;
    for (denied, ceiling) in std::mem::take(&mut draft.sealed) {
        if machine.folder.starts_with(&denied) {
            return Err(Error::StartsInDenied(ceiling));
        }
        let beneath = draft.files.rules_from(&denied).filter(|(_, rule)| rule.tier != Tier::Denied);
        beneath.map(|(path, _)| path.to_owned()).collect::<Vec<_>>().iter().for_each(|path| draft.files.remove(path));
        leave_out_logins(draft, &format!("{ceiling} denies it"), |login| login.starts_with(&denied));
    }

    for (ceiling, layer) in &draft.config.layers {
        let Some(listed) = &layer.ceiling.auth else { continue };
        let permitted: Vec<PathBuf> =
            listed.iter().map(|path| disk::resolve(&machine.written(layer.base.as_deref(), path)).real).collect();
        let passes = |path: &Path| !permitted.iter().any(|above| path.starts_with(above));
        if let Some((path, rule)) = draft.files.rules().find(|(path, rule)| rule.tier == Tier::Auth && passes(path)) {
            let rule = rules::as_written(rule.tier, rule.origin, &machine.typed(path));
            return Err(Error::Ceiling { rule, ceiling: *ceiling, says: "does not list it under `auth`".into() });
        }
        leave_out_logins(draft, &format!("{ceiling} does not list it under `auth`"), passes);
    }

    let Some(ceiling) = draft.config.yolo_forbidden_by() else { return Ok(()) };
    let mut words = command.iter().flat_map(|word| word.to_str().unwrap_or_default().split([' ', '=']));
    let is_yolo = |word: &&str| {
        draft
            .config
            .agents()
            .flat_map(|agent| agent.yolo.first().into_iter().chain(&agent.yolo_aliases))
            .any(|flag| flag == word)
    };
    let variables = super::variables(draft.config, machine);
    let mut settings = draft.config.agents().flat_map(|agent| &agent.yolo_env);
    let set = settings
        .find(|(name, value)| variables.get(OsStr::new(name.as_str())).is_some_and(|set| set.value == value.as_str()));
    let given = words.find(is_yolo).or(set.map(|(name, _)| name.as_str())).map(String::from);
    request.yolo.then(|| "--yolo".into()).or(given).map_or(Ok(()), |flag| Err(Error::NoYolo { ceiling, flag }))
}

fn leave_out_logins(draft: &mut Draft<'_>, why: &str, is_barred: impl Fn(&Path) -> bool) {
    for login in draft.logins.extract_if(.., |login| is_barred(&login.host)).filter(|login| login.host.exists()) {
        draft.warnings.push(format!("left {}'s login out, since {why}; use an API key", login.agent));
    }
}
