//! Has the checkpoint helper work on a parallel loop's branch, since git runs only in a box.

use std::io::BufRead;

use project::checkpoint::Task;
use project::checkpoint::copy::loop_branch::{BranchAction, LoopBranch};
use serde::de::DeserializeOwned;

use super::{Error, LoopContext};
use crate::checkpoint::{Helper, Store};
use crate::state::PrivateCopy;

pub fn ask<T: DeserializeOwned>(
    context: &LoopContext<'_>,
    branch: &LoopBranch,
    action: BranchAction,
) -> Result<T, Error> {
    ask_with(context, branch, action, None, |result, _| result)
}

/// `copy` is the one whose commits are offered. `receive` gets the result and the rest of the helper's output.
pub fn ask_with<T: DeserializeOwned, R>(
    context: &LoopContext<'_>,
    branch: &LoopBranch,
    action: BranchAction,
    copy: Option<&PrivateCopy>,
    receive: impl FnOnce(T, &mut dyn BufRead) -> R,
) -> Result<R, Error> {
    let store = Store::of(context.host_env);
    project::records::make_folder(&store.folder)?;
    let rules = copy.map(PrivateCopy::record).transpose()?.map(|record| record.rules()).unwrap_or_default();
    let helper = Helper::new(&context.shell_config, context.host_env, &store);
    let helper = Helper { copy: copy.map(PrivateCopy::folder), rules: &rules, ..helper };
    Ok(helper.run_with_output(&Task::Branch(branch.clone(), action), receive)?)
}
