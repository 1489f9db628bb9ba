//! Takes a copy's work into the project, in three helper jobs: save the copy, merge it, and change the project.

use std::io::BufRead;

use policy::Tier;
use project::checkpoint::Task;
use project::checkpoint::copy::{ApplyPlan, MergeOptions};

use super::{Error, changes, status};
use crate::checkpoint::{self, Helper, Store};
use crate::config::Config;
use crate::report;
use crate::resolve::HostEnv;
use crate::state::{CopyLock, CopyRecord, PrivateCopy};

pub struct ApplyRequest {
    /// Only make a branch of this name.
    pub branch: Option<String>,
    /// Whether guarded files may change.
    pub trust: bool,
}

pub enum Applied {
    /// The copy had no changes, and has been removed.
    Nothing,
    /// Nothing was changed, because of the plan's conflicts or its guarded files.
    Refused(ApplyPlan),
    /// These steps failed, and all was taken back.
    Failed(Vec<String>),
    Done {
        plan: ApplyPlan,
        /// The checkpoint that takes it back. A branch has none.
        checkpoint: Option<u32>,
        /// The work that is still only in the copy. If there is any, the copy stays.
        leftovers: Vec<String>,
    },
}

/// `show_guarded` gets the patch of the guarded files, before anything is changed.
pub fn apply(
    config: &Config,
    host_env: &HostEnv,
    (copy, lock): (&PrivateCopy, &CopyLock),
    request: &ApplyRequest,
    show_guarded: impl FnOnce(&mut dyn BufRead),
) -> Result<Applied, Error> {
    let (store, mut record) = (Store::of(host_env), copy.record()?);
    let _store_lock = store.lock()?;
    checkpoint::refuse_while_running(host_env, &store)?;
    let changes = changes(config, host_env, copy, None, |changes, _| changes)?;
    if request.branch.is_none() && !changes.has_moved && status::describe(&status::summarize(&changes)).is_none() {
        return Ok(copy.remove(lock).map(|()| Applied::Nothing)?);
    }

    let mut rules = record.rules();
    let helper = Helper { copy: Some(copy.folder()), ..Helper::new(config, host_env, &store) };
    let (id, last) = store.next_id()?;
    let options =
        MergeOptions { name: copy.name.clone(), branch: request.branch.clone(), applied: record.applied.clone() };
    let plan = Helper { rules: &rules, ..helper }.run_with_output(
        &Task::Merge { id, last, options },
        |plan: ApplyPlan, patch| {
            show_guarded(patch);
            plan
        },
    )?;
    if !plan.conflicts.is_empty() || !(plan.guarded.is_empty() || request.trust || request.branch.is_some()) {
        return Ok(Applied::Refused(plan));
    }

    let checkpoint = request.branch.is_none().then_some(id);
    if checkpoint.is_some() {
        rules.extend(plan.guarded.iter().map(|path| (path.clone(), Tier::ReadWrite)));
        record.applied.retain(|earlier| !plan.applied.contains(earlier));
        record.applied.extend(plan.applied.iter().cloned());
        if let Some(first) = record.unfinished {
            report::print(format_args!(
                "an earlier apply was cut short; to go back to before that one: ralph-box undo {first}"
            ));
        }
        copy.save(&CopyRecord { unfinished: record.unfinished.or(Some(id)), ..record.clone() })?;
        store.add_before_apply(id, host_env, &copy.name, &plan.guarded)?;
    }
    let failures: Vec<String> = Helper { rules: &rules, ..helper }.run(&Task::Apply { from: id })?;
    if !failures.is_empty() {
        copy.save(&record)?;
        return Ok(Applied::Failed(failures));
    }
    match (checkpoint, changes.leftovers.is_empty()) {
        (Some(_), true) => copy.remove(lock)?,
        (None, true) => copy.save(&CopyRecord { saved_digest: Some(changes.digest), ..record })?,
        (Some(_), false) => {
            super::start_from_saved(config, host_env, copy)?;
            copy.save(&CopyRecord { unfinished: None, applied: Vec::new(), ..record })?;
        }
        (None, false) => {}
    }
    Ok(Applied::Done { plan, checkpoint, leftovers: changes.leftovers })
}
