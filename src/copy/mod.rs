//! Private copies of a project, as the launcher sees them: finding, making and entering one.
//!
//! This module runs outside any box, and reads none of a copy's content. All work that needs git, and the copying
//! itself, is done by the checkpoint helper, whose code for it is in `project::checkpoint::copy`.

mod apply;
mod overlay_changes;
mod status;
mod status_cache;

use std::time::SystemTime;

use project::checkpoint::Task;
use project::checkpoint::copy::{CopyOptions, FILES, HOME, MadeCopy};
use project::records::make_folder;
use sandbox::Kind;
use sys::disk;

pub use self::apply::{Applied, ApplyRequest, apply};
pub use self::status::{
    STATUS_FLAG, changes, describe, plain_config, report_after_run, start_from_saved, status, summarize,
};
use crate::checkpoint::{self, Helper, Store};
use crate::config::Config;
use crate::resolve::HostEnv;
use crate::state::{self, CopyLock, CopyRecord, PrivateCopy};

pub const DEFAULT_NAME: &str = "default";
const MAX_NAME_LENGTH: usize = 40;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "`{name}` can't be a copy's name, which has up to {MAX_NAME_LENGTH} letters, digits, - and _; {}",
        listed(known)
    )]
    Malformed { name: String, known: Vec<String> },
    #[error("no copy is called `{name}`; {}", listed(known))]
    Unknown { name: String, known: Vec<String> },
    #[error(
        "the copy {0} is in use; wait for its box, end that with `ralph-box stop`, or use another copy with --copy=NAME"
    )]
    InUse(String),
    #[error(
        "{0} can't be copied, since it contains your home or ralph-box's state; start in a project, or leave out --copy"
    )]
    TooWide(String),
    #[error(transparent)]
    Checkpoint(#[from] checkpoint::Error),
    #[error(transparent)]
    State(#[from] state::Error),
}

fn listed(names: &[String]) -> String {
    match names {
        [] => "this project has no copies; to make one: ralph-box --copy -- COMMAND".into(),
        _ => format!("this project's copies: {}", names.join(", ")),
    }
}

/// Returns the copy of this name, which need not exist.
fn named(host_env: &HostEnv, name: &str) -> Result<PrivateCopy, Error> {
    let is_valid = name.len() <= MAX_NAME_LENGTH
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter));
    match is_valid {
        true => Ok(host_env.project().copy(name)),
        false => Err(Error::Malformed { name: name.chars().take(100).collect(), known: names(host_env) }),
    }
}

fn names(host_env: &HostEnv) -> Vec<String> {
    host_env.project().copies().into_iter().map(|copy| copy.name).collect()
}

/// Returns the existing copy of this name.
pub fn find(host_env: &HostEnv, name: &str) -> Result<PrivateCopy, Error> {
    let copy = Some(named(host_env, name)?).filter(PrivateCopy::exists);
    let copy = copy.ok_or_else(|| Error::Unknown { name: name.into(), known: names(host_env) })?;
    reopen(&copy);
    Ok(copy)
}

/// Like [`find`], but also keeps boxes and other commands out of the copy.
pub fn find_locked(host_env: &HostEnv, name: &str) -> Result<(PrivateCopy, CopyLock), Error> {
    let lock = lock(&find(host_env, name)?)?;
    // It may have been removed just before we got the lock.
    Ok((find(host_env, name)?, lock))
}

fn lock(copy: &PrivateCopy) -> Result<CopyLock, Error> {
    copy.lock()?.ok_or_else(|| Error::InUse(copy.name.clone()))
}

/// A box can take its own permissions away from the copy's root.
fn reopen(copy: &PrivateCopy) {
    if disk::stat(&copy.files()).is_ok_and(|root| root.st_mode & 0o700 != 0o700) {
        let _ = disk::set_mode(&copy.files(), rustix::fs::Mode::RWXU);
    }
}

/// Makes `host_env` that of the copy called `name`, which is made first if there is none. The copy is this process's
/// until the lock is dropped.
pub fn enter(config: &Config, host_env: &mut HostEnv, name: &str) -> Result<CopyLock, Error> {
    let copy = named(host_env, name)?;
    let lock = lock(&copy)?;
    if !copy.exists() {
        copy.remove(&lock)?;
        make(config, host_env, &copy, &lock).inspect_err(|_| _ = copy.remove(&lock))?;
    }
    reopen(&copy);
    // The current folder may be newer than the copy, or a box may have removed it there.
    let (root, overlays) = (host_env.project_root(), copy.record()?.overlays);
    if !host_env.folder.strip_prefix(&root).is_ok_and(|folder| overlays.covers(folder)) {
        let _ = disk::make_folder(&policy::renamed(&host_env.folder, &root, &copy.files()));
    }
    host_env.copy = Some(copy);
    Ok(lock)
}

fn make(config: &Config, host_env: &HostEnv, copy: &PrivateCopy, lock: &CopyLock) -> Result<(), Error> {
    let (root, state) = (host_env.project_root(), host_env.state());
    if host_env.real_home.starts_with(&root) || state.folder().starts_with(&root) {
        return Err(Error::TooWide(root.display().to_string()));
    }
    let store = Store::for_new_copy(host_env, copy);
    make_folder(&store.folder)?;
    let has_mounts = sandbox::choose(config.isolation().0) == Kind::Full;
    if !has_mounts {
        copy.keep_files_in_sight(&host_env.real_home, lock)?;
    }
    let parts = [(FILES, root), (HOME, host_env.project().home())];
    let can_overlay = parts.iter().filter(|(part, lower)| has_mounts && can_overlay(copy, part, lower));
    let options = CopyOptions {
        can_overlay: can_overlay.map(|(part, _)| (*part).into()).collect(),
        relocated: (!has_mounts).then(|| config.list(|layer| &layer.project.relocated).cloned().collect()),
    };
    let helper = Helper { copy: Some(copy.folder()), ..Helper::new(config, host_env, &store) };
    let made: MadeCopy = helper.run(&Task::MakeCopy(options))?;
    status_cache::write(copy, &status::summarize(&made.changes), lock);
    Ok(copy.save(&CopyRecord {
        created: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        is_relocated: !has_mounts,
        overlays: made.overlays,
        overlays_checked: Some(SystemTime::now()),
        left_out: made.hidden,
        ..CopyRecord::default()
    })?)
}

/// Tries to mount the overlay. That fails on a kernel before 5.11, with some file systems, and if something is mounted
/// inside `lower`.
#[cfg(target_os = "linux")]
fn can_overlay(copy: &PrivateCopy, part: &str, lower: &std::path::Path) -> bool {
    let overlay = crate::resolve::overlay(copy, part, lower, Vec::new());
    disk::is_folder(lower) && make_folder(overlay.upper.as_ref()).is_ok() && sandbox::can_mount(&overlay)
}

#[cfg(not(target_os = "linux"))]
fn can_overlay(_: &PrivateCopy, _: &str, _: &std::path::Path) -> bool {
    false
}

/// Returns the command `ralph-box copy VERB` for this copy.
pub fn command(verb: &str, name: &str) -> String {
    if name == DEFAULT_NAME { format!("ralph-box copy {verb}") } else { format!("ralph-box copy {verb} {name}") }
}

pub fn next_steps(name: &str) -> String {
    format!("to see the changes: {}; to apply them: {}", command("diff", name), command("apply", name))
}
