//! Takes a task from the tip of the loop's branch, and back onto it.
//!
//! The merge itself is made in the task's copy and in a box, by `merge.sh`, so that the check can run on the result. The
//! branch then only moves forward to that commit. Only the checkpoint helper can move it.

use std::ffi::OsString;
use std::io::{self, Read};

use project::checkpoint::copy::loop_branch::{Advance, BranchAction, LoopBranch};
use rustix::fs::OFlags;
use sandbox::ExitStatus;
use sys::disk;

use super::Worker;
use super::iteration::Verdict;
use super::steps::{StepKind, StepResult};
use crate::agent_loop::branch;
use crate::agent_loop::budget::{Stop, StopReason};
use crate::agent_loop::lines::short_error;
use crate::agent_loop::messages::Activity;
use crate::copy;
use crate::report::{self, some_of};

const SCRIPT: &str = include_str!("merge.sh");
/// The script's exit status if it has left conflicts to resolve.
const CONFLICT: u8 = 3;

impl Worker<'_, '_> {
    /// Brings a new copy to the tip of the branch.
    pub(super) fn start_task(&mut self) -> Result<(), Stop> {
        let is_new = self.assignment.progress.merging.base.is_none();
        if is_new {
            self.link.ask(Activity::Copying)?;
            let (tip, result) = self.run_script("start", self.context.plan.with_ticks(&self.link.permit.finished))?;
            if let Some(failure) = result.failure() {
                let cause = short_error(result.output.text().lines().next_back().unwrap_or(&failure));
                return Err(
                    StopReason::Error.because(format!("git cannot check out the branch in a task's copy: {cause}"))
                );
            }
            self.assignment.progress.merging.base = Some(tip);
        }
        self.measure();
        if let Some(copy) = self.host_env.copy.as_ref().filter(|_| is_new) {
            // From here on, `copy diff` shows the task's work, and not how the branch differs from the checkout.
            copy::start_from_saved(&self.context.shell_config, &self.host_env, copy).unwrap_or_else(report::print);
        }
        self.save_progress();
        Ok(())
    }

    /// Waits for this worker's turn to merge, and then merges. What goes wrong is left in the feedback for the agent.
    pub(super) fn merge(&mut self) -> Result<Verdict, Stop> {
        self.assignment.progress.merging.is_due = true;
        self.save_progress();
        self.link.ask(Activity::Merge)?;
        let verdict = loop {
            if let Some(verdict) = self.try_to_merge()? {
                break verdict;
            }
        };
        let merging = &mut self.assignment.progress.merging;
        (merging.is_due, merging.has_come_back, merging.offered) = (false, true, None);
        Ok(verdict)
    }

    /// Returns `None` if somebody else has moved the branch meanwhile.
    fn try_to_merge(&mut self) -> Result<Option<Verdict>, Stop> {
        // 1. Merge in the copy.
        let own = self.assignment.task.iter().map(|task| task.position);
        let ticked =
            || self.context.plan.with_ticks(&self.link.permit.finished.iter().copied().chain(own).collect::<Vec<_>>());
        let (tip, result) = self.run_script("merge", self.context.fixed_plan.clone().unwrap_or_else(ticked))?;
        let is_new_tip = self.assignment.progress.merging.base.as_ref() != Some(&tip);
        let (printed, output) = (result.turn.answer.text(), result.output.text());
        let is_commit = |text: &&str| [40, 64].contains(&text.len()) && text.bytes().all(|it| it.is_ascii_hexdigit());
        let head = match (result.summary.ending, printed.lines().next_back().filter(is_commit)) {
            (ExitStatus::Exited(0), Some(head)) => head.to_owned(),
            (ExitStatus::Exited(CONFLICT), _) => {
                self.assignment.progress.merging.base = Some(tip);
                let files = some_of(&printed.lines().map(String::from).collect::<Vec<_>>(), 3);
                let advice = format!(
                    "Your work conflicts with that of other tasks. A merge is under way, so resolve the conflicts in \
                     these files. Keep what both sides need, and stage each with `git add` or `git rm`:\n\n{printed}"
                );
                // A conflict with new work is nobody's fault.
                return Ok(Some(self.reject(format!("a conflict in {files}"), &advice, !is_new_tip)));
            }
            _ => {
                let cause = short_error(output.lines().next_back().unwrap_or("git failed"));
                let advice = format!("Your work can't be merged. Repair this:\n\n{output}");
                return Ok(Some(self.reject(format!("it can't be merged: {cause}"), &advice, true)));
            }
        };
        self.assignment.progress.merging.base = Some(tip.clone());

        // 2. Check the result.
        let check = self.run_check()?;
        if let Some(failure) = self.assignment.progress.check_failure.clone().filter(|_| check == Some(false)) {
            let advice = "That check ran after your work was merged with the tasks that others have finished. Your files are now that merged result.";
            return Ok(Some(Verdict { check, ..self.reject(format!("the check failed: {failure}"), advice, true) }));
        }

        // 3. Move the branch. The commit is saved first, so that `--resume` can tell whether the branch has got it.
        self.assignment.progress.merging.offered = Some(head.clone());
        self.save_progress();
        self.link.ask(Activity::Saving)?;
        let (action, copy) = (BranchAction::Advance { from: tip, to: head }, self.host_env.copy.as_ref());
        Ok(match branch::ask_with(self.context, &self.branch(), action, copy, |advance, _| advance)? {
            Advance::Moved => None,
            Advance::Done { commits, files } => {
                let is_empty =
                    files.iter().all(|file| Some(file.as_ref()) == self.context.plan_in_project().as_deref());
                let text = if is_empty { "merged, but it changed no file" } else { "merged" };
                Some(Verdict { is_done: true, check, commits, text: Some(text.into()) })
            }
            Advance::Refused(reasons) => {
                let advice = format!(
                    "The branch does not take your work. Remove these changes from every one of your commits:\n\n{}",
                    some_of(&reasons, 20).chars().take(8000).collect::<String>()
                );
                Some(Verdict { check, ..self.reject(format!("refused {}", some_of(&reasons, 3)), &advice, true) })
            }
        })
    }

    fn reject(&mut self, text: String, advice: &str, counts: bool) -> Verdict {
        self.assignment.progress.feedback += &format!("\n\n{advice}\n");
        self.assignment.progress.merging.rejections += u32::from(counts);
        Verdict { text: Some(text), ..Verdict::default() }
    }

    fn branch(&self) -> LoopBranch {
        let branch = self.assignment.task.as_ref().map(|task| task.branch.clone()).unwrap_or_default();
        LoopBranch { is_made: self.link.permit.is_branch_made, ..branch }
    }

    /// Gives the copy the branch's new commits and `plan`, and runs the script. It also returns the branch's tip.
    fn run_script(&mut self, action: &str, plan: Vec<u8>) -> Result<(String, StepResult), Stop> {
        let branch = self.branch();
        let since = self.assignment.progress.merging.base.clone().or(branch.start.clone()).unwrap_or_default();
        let receive = |tip: String, pack: &mut dyn io::BufRead| {
            let written = self.write_in_git_dir("ralph-box-pack", pack);
            // The helper fails if its output is not read.
            io::copy(pack, &mut io::sink()).and(written).map(|()| tip)
        };
        let tip = branch::ask_with(self.context, &branch, BranchAction::Pack { since }, None, receive)?
            .and_then(|tip| self.write_in_git_dir("ralph-box-plan", &mut plan.as_slice()).map(|()| tip))
            .map_err(|cause| {
                StopReason::Failing.because(format!("cannot write in the .git folder of its copy: {cause}"))
            })?;

        let title = self.task().map(|task| self.context.plan.name_of(task)).unwrap_or_default();
        let plan_path = self.context.plan_in_project().unwrap_or_default().into();
        let words = ["/bin/sh", "-s", action, &tip, &branch.name].map(OsString::from);
        let command = words.into_iter().chain([plan_path, title.into()]).collect();
        let mut step = self.new_step(StepKind::Git, command, self.context.settings.iteration_timeout);
        // As an argument, the script would fill the log. The braces make the shell read all of it before it runs any.
        step.input = format!("{{\n{SCRIPT}}} </dev/null\n").into();
        let result = self.run_step(step)?;
        self.link.stop.clone().map_or(Ok((tip, result)), Err)
    }

    /// A box has controlled the copy's files, so no link is followed.
    fn write_in_git_dir(&self, name: &str, content: &mut dyn Read) -> io::Result<()> {
        let path = self.host_env.stored_path(&self.host_env.project_root().join(".git").join(name));
        let _ = disk::remove(&path);
        io::copy(content, &mut disk::open_file(&path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?).map(drop)
    }
}
