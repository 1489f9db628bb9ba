//! The part of `ralph-box trust` that reviews the guarded files which a crashed run left on the host.

use std::path::PathBuf;

use project::guard::review::{self, Action, Reviewed};

use crate::cli::{Error, say};
use crate::config::{Config, ConfigPaths, Layer};
use crate::resolve::{self, HostEnv};

/// Applies `action` to the files that crashed runs left beneath `paths`, and only lists those that they left elsewhere.
/// `project` holds the project's root and its git directory.
///
/// `was_refused` means that an untrusted project file has been blocking every run. The user has then not been shown the
/// other files yet, so those are only listed too.
///
/// Returns the results that the caller still has to print, or `None` if no crashed run left anything.
pub fn review_leftovers(
    host_env: &HostEnv,
    config_paths: &ConfigPaths,
    project: &[PathBuf],
    paths: &[PathBuf],
    action: Action,
    was_refused: bool,
) -> Result<Option<Vec<Reviewed>>, Error> {
    let overlaps = |folder: &PathBuf| project.iter().any(|own| folder.starts_with(own) || own.starts_with(folder));
    let mut crashes = config_paths.state.records().crashes()?;
    crashes.retain(|crash| crash.baseline.as_ref().is_none_or(|baseline| baseline.writable.iter().any(overlaps)));
    let (project_files, mut reviewed) = (config_paths.project_files(), None);
    for crash in crashes {
        let leftovers =
            resolve::leftovers(&Config::load(config_paths, "".as_ref(), Layer::default())?, host_env, &crash)?;
        let is_here = |path: &PathBuf| crash.baseline.is_none() || project.iter().any(|own| path.starts_with(own));
        let is_chosen = |path: &PathBuf| paths.iter().any(|chosen| path.starts_with(chosen)) || paths == project;
        // `guard::recover` could not restore these files, so the only copies are in the crashed run's record.
        let is_missing = |path: &PathBuf| crash.originals().is_some() && path.symlink_metadata().is_err();
        let (missing, leftovers): (Vec<_>, Vec<_>) = leftovers.into_iter().partition(is_missing);
        for (path, originals) in missing.iter().zip(crash.originals().iter().cycle()) {
            reviewed.get_or_insert_default();
            say(format_args!(
                "Cannot put back {}, whose original is in {}; make room for it, then run `ralph-box trust` again",
                host_env.typed(path),
                originals.display()
            ));
        }
        let (chosen, waiting): (Vec<_>, Vec<_>) = leftovers
            .into_iter()
            .partition(|path| is_here(path) && is_chosen(path) && (!was_refused || project_files.contains(path)));
        for path in &chosen {
            let all = reviewed.get_or_insert_with(Vec::new);
            match action {
                Action::Accept | Action::AcceptShown => {
                    say(format_args!("Trusted {}, as a crashed run left it", host_env.typed(path)));
                }
                Action::List | Action::Show | Action::Discard => {
                    all.extend(review::leftover(crash.originals(), path, action)?)
                }
            }
        }
        for path in &waiting {
            reviewed.get_or_insert_default();
            let granted = crash
                .baseline
                .as_ref()
                .and_then(|baseline| path.ancestors().skip(1).find(|above| baseline.writable.contains(*above)));
            let place = granted
                .filter(|_| !is_here(path))
                .map_or("again".into(), |folder| format!("in {}", host_env.typed(folder)));
            say(format_args!(
                "A crashed run left {}, which the host would run; review or remove it, then run `ralph-box trust` {place}",
                host_env.typed(path)
            ));
        }
        match action {
            Action::List | Action::Show => {}
            _ if waiting.is_empty() && missing.is_empty() => crash.dismiss()?,
            Action::Discard => {}
            Action::Accept | Action::AcceptShown => crash.accept(&chosen)?,
        }
    }
    Ok(reviewed)
}
