//! Merges the policy's paths and the box's private folders into one table, in the form that the macOS kernel uses.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use policy::{Files, Guarded, Origin, Policy, Tier};

use super::Inputs;
use crate::ProfileError;

/// Firmlinks join this volume to the root, so most files have a second path beneath it.
pub const DATA_VOLUME: &str = "/System/Volumes/Data";
const UNDER_PRIVATE: [&str; 3] = ["etc", "tmp", "var"];
/// This leaves room for the data volume's prefix within `PATH_MAX`.
pub const LONGEST_PATH: usize = 1023 - DATA_VOLUME.len();

pub struct PathTable {
    /// The rules. One that denies the root is left out, since it would also deny the system's own files.
    pub files: Files,
    /// The box's own writable folders.
    pub own: BTreeSet<PathBuf>,
    /// The paths that the box may `stat` or traverse, although it can't open them.
    pub visible: BTreeSet<PathBuf>,
}

impl PathTable {
    pub fn new(inputs: &Inputs<'_>) -> Result<Self, ProfileError> {
        let policy = inputs.policy;
        let stored = policy.private.iter().map(|private| private.stored.as_path());
        let own: BTreeSet<PathBuf> = stored.chain([inputs.temp]).map(kernel_path).collect::<Result<_, _>>()?;
        let mut files = Files::default();
        own.iter().for_each(|folder| files.add(folder.clone(), Tier::ReadWrite, Origin::Private));
        files.add(kernel_path(inputs.generated)?, Tier::ReadOnly, Origin::Private);
        add_rules(&mut files, policy)?;
        add_absent_guards(&mut files, policy)?;
        let visible = visible(&files, policy)?;
        Ok(Self { files, own, visible })
    }
}

/// Returns the form of `path` that the kernel compares with rules. A rule in any other form silently matches nothing.
pub fn kernel_path(path: &Path) -> Result<PathBuf, ProfileError> {
    let has_nul = path.as_os_str().as_encoded_bytes().contains(&0);
    if has_nul || !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        return Err(ProfileError::NotCanonical(path.to_owned()));
    }
    let on_volume = path.strip_prefix(DATA_VOLUME).ok().filter(|rest| rest.iter().next().is_some());
    let rest = on_volume.or(path.strip_prefix("/").ok()).unwrap_or(path);
    let mut converted =
        PathBuf::from(if UNDER_PRIVATE.iter().any(|top| rest.starts_with(top)) { "/private" } else { "/" });
    converted.extend(rest.components());
    if converted.as_os_str().len() > LONGEST_PATH {
        return Err(ProfileError::TooLong(path.to_owned(), LONGEST_PATH));
    }
    Ok(converted)
}

/// Returns the parent folders of `path`, except for the root.
pub fn folders_above(path: &Path) -> impl Iterator<Item = &Path> {
    path.ancestors().skip(1).filter(|folder| folder.parent().is_some())
}

fn add_rules(files: &mut Files, policy: &Policy) -> Result<(), ProfileError> {
    let mut replaced = Vec::new();
    for (path, rule) in policy.files.rules() {
        let path = kernel_path(path)?;
        let is_root = path.parent().is_none();
        match (rule.tier, rule.origin) {
            (Tier::Denied, _) if is_root => {}
            (Tier::Denied, Origin::Private) => replaced.push(path),
            (tier, _) if tier != Tier::Denied && !is_root && Path::new(DATA_VOLUME).starts_with(&path) => {
                return Err(ProfileError::DataVolume(path));
            }
            (tier, origin) => files.add(path, tier, origin),
        }
    }
    // Here a private folder such as /tmp only means "not granted", so a grant of /private/tmp overrides it.
    for path in replaced {
        if files.rule_on(&path).is_none() {
            files.add(path, Tier::Denied, Origin::Private);
        }
    }
    Ok(())
}

/// Makes the guarded paths that do not exist yet read-only, which a mount could not. The others already are.
fn add_absent_guards(files: &mut Files, policy: &Policy) -> Result<(), ProfileError> {
    for (path, what) in &policy.guards.paths {
        let path = kernel_path(path)?;
        // `git worktree add` and `git submodule update` must create these, so the guards check them afterwards.
        let git_creates = matches!(what, Guarded::Pointer | Guarded::CommonDir | Guarded::BackPointer);
        let lifted = files.rule_on(&path).is_some_and(|rule| rule.origin.is_user());
        if files.writable(&path) && !git_creates && !lifted {
            files.add(path, Tier::ReadOnly, Origin::Guard);
        }
    }
    Ok(())
}

fn visible(files: &Files, policy: &Policy) -> Result<BTreeSet<PathBuf>, ProfileError> {
    // `stat` must work on a hidden file in a readable folder, or `ls -l` fails and git sees the file as changed.
    let listed = |path: &Path| files.readable(path) || path.parent().is_some_and(|folder| files.readable(folder));
    let mut ends: Vec<PathBuf> =
        files.rules().map(|(path, _)| path).filter(|path| listed(path)).map(Into::into).collect();
    for path in policy.files.links.keys().chain(policy.files.stand_ins.keys()) {
        ends.push(kernel_path(path)?);
    }
    let ancestors = ends.iter().flat_map(|end| end.ancestors());
    Ok(ancestors.filter(|path| path.parent().is_some() && !files.readable(path)).map(Path::to_owned).collect())
}
