//! `ralph-box copy`: lists, shows, applies and drops a project's private copies.

use std::ffi::OsString;

use clap::{Args, Subcommand};
use policy::Isolation;
use project::checkpoint::copy::ApplyPlan;
use serde_json::json;

use super::diff::some_of;
use super::flags::PolicyFlags;
use super::{Error, output, outside, say};
use crate::checkpoint::Review;
use crate::copy::{self, Applied, ApplyRequest, DEFAULT_NAME};
use crate::report::{self, pluralize};
use crate::resolve::HostEnv;

/// How many reasons for a conflict are printed.
const MAX_CONFLICTS: usize = 20;

/// Works with the private copies that --copy makes.
#[derive(clap::Parser)]
#[command(name = "ralph-box copy", disable_help_subcommand = true, arg_required_else_help = false)]
pub struct Arguments {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// List this project's copies
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        backend: Backend,
    },
    /// Print the folder that holds a copy's files
    Path {
        #[command(flatten)]
        copy: Named,
    },
    /// Show what has changed in a copy
    Diff {
        #[command(flatten)]
        copy: Named,
        /// Count each file's changed lines, in place of the patch
        #[arg(long)]
        stat: bool,
        #[command(flatten)]
        backend: Backend,
    },
    /// Merge a copy's commits and changes into the project, and remove the copy
    Apply {
        #[command(flatten)]
        copy: Named,
        /// Only make a new branch with the copy's work, and keep the copy
        #[arg(long)]
        branch: Option<String>,
        /// Also apply changes to guarded files, such as hooks and editors' tasks
        #[arg(long)]
        trust: bool,
        #[command(flatten)]
        policy: Box<PolicyFlags>,
    },
    /// Remove a copy
    Drop {
        #[command(flatten)]
        copy: Named,
        /// Even if it has work that has not been applied
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        backend: Backend,
    },
}

#[derive(Args)]
struct Named {
    /// The copy's name
    #[arg(default_value = DEFAULT_NAME)]
    name: String,
}

#[derive(Args)]
struct Backend {
    /// The backend for the box in which git runs
    #[arg(long, value_enum, value_name = "KIND")]
    isolation: Option<Isolation>,
}

/// Whether the word after `copy` is one of its verbs.
pub fn has_verb(words: &[OsString]) -> bool {
    words.get(1).and_then(|word| word.to_str()).is_some_and(Verb::has_subcommand)
}

pub fn run(arguments: Arguments) -> Result<u8, Error> {
    let host_env = &outside("copy")?;
    match arguments.verb {
        Verb::List { json, backend } => list(host_env, json, &backend),
        Verb::Path { copy } => {
            let files = copy::find(host_env, &copy.name)?.files();
            report::print("nothing in a copy is guarded, so don't run git there or let your editor trust that folder");
            say(files.display());
            Ok(0)
        }
        Verb::Diff { copy, stat, backend } => diff(host_env, &copy.name, stat, &backend),
        Verb::Apply { copy, branch, trust, policy } => {
            apply(host_env, &copy.name, &ApplyRequest { branch, trust }, &policy)
        }
        Verb::Drop { copy, force, backend } => remove(host_env, &copy.name, force, &backend),
    }
}

/// Serves [`copy::STATUS_FLAG`].
pub fn print_status(words: &[OsString]) -> Result<u8, Error> {
    let [name, isolation] = [0, 1].map(|index| words.get(index).and_then(|word| word.to_str()).unwrap_or_default());
    let (host_env, config) = (HostEnv::read()?, copy::plain_config(serde_json::from_str(isolation).ok())?);
    output::write(json!(copy::status(&config, &host_env, &copy::find(&host_env, name)?)?));
    Ok(0)
}

fn list(host_env: &HostEnv, as_json: bool, backend: &Backend) -> Result<u8, Error> {
    let (config, mut objects) = (copy::plain_config(backend.isolation)?, Vec::new());
    let mut rows = vec![["NAME", "MADE", "STATE", "CHANGES"].map(String::from)];
    for name in host_env.project().copies().into_iter().map(|copy| copy.name) {
        let copy = copy::find(host_env, &name)?;
        // The lock is not kept, so that listing never keeps a box from starting.
        let (created, is_in_use) = (copy.record()?.created, copy.lock()?.is_none());
        let status = copy::status(&config, host_env, &copy).inspect_err(|error| report::print(error)).ok();
        let changes =
            status.as_ref().map_or("unknown".into(), |status| copy::describe(status).unwrap_or("none".into()));
        objects.push(json!({
            "name": name,
            "path": copy.files().to_string_lossy(),
            "created": created,
            "in_use": is_in_use,
            "commits": status.as_ref().map(|status| status.commits),
            "files": status.as_ref().map(|status| status.files),
            "has_work": status.as_ref().map(|status| copy::describe(status).is_some()),
        }));
        rows.push([name, created, if is_in_use { "in use" } else { "idle" }.into(), changes]);
    }
    match as_json {
        true => drop(output::write(format_args!("{:#}\n", json!({"version": 1, "copies": objects})))),
        false if objects.is_empty() => say("This project has no copies"),
        false => output::print_table(&rows),
    }
    Ok(0)
}

fn diff(host_env: &HostEnv, name: &str, as_stat: bool, backend: &Backend) -> Result<u8, Error> {
    let (config, copy) = (copy::plain_config(backend.isolation)?, copy::find(host_env, name)?);
    copy::changes(&config, host_env, &copy, Some(as_stat), |changes, patch| {
        let named = |what: &str, names: &[String]| (!names.is_empty()).then(|| format!("{what}: {}", some_of(names)));
        let lines = [
            (changes.commits > 0).then(|| format!("New commits: {}", changes.commits)),
            named("Other branches and stashes with new commits", &changes.branches),
            named("Not shown, and can't be applied", &changes.leftovers),
        ];
        if lines.iter().all(Option::is_none) && changes.changed.is_empty() && changes.deleted.is_empty() {
            say("Nothing has changed");
        }
        lines.iter().flatten().for_each(say);
        output::print_patch(patch);
    })?;
    Ok(0)
}

fn apply(host_env: &HostEnv, name: &str, request: &ApplyRequest, policy: &PolicyFlags) -> Result<u8, Error> {
    let (copy, lock) = copy::find_locked(host_env, name)?;
    let (config, command) = (policy.config(host_env, &[])?, copy::command("apply", name));
    let root = host_env.project_root();
    let guarded =
        |plan: &ApplyPlan| some_of(&plan.guarded.iter().map(|it| host_env.typed(&root.join(it))).collect::<Vec<_>>());
    let as_branch = format!("to get its work as a branch instead: {command} --branch BRANCH");
    let (plan, checkpoint, leftovers) = match copy::apply(
        &config,
        host_env,
        (&copy, &lock),
        request,
        output::print_patch,
    )? {
        Applied::Done { plan, checkpoint, leftovers } => (plan, checkpoint, leftovers),
        Applied::Nothing => {
            say(format_args!("The copy {name} had no changes, and has been removed"));
            return Ok(0);
        }
        Applied::Failed(failures) => {
            failures
                .iter()
                .take(MAX_CONFLICTS)
                .for_each(|failure| report::print(format_args!("cannot apply: {failure}")));
            report::print(format_args!("changed nothing; fix that, and run it again; {as_branch}"));
            return Ok(1);
        }
        Applied::Refused(plan) if plan.conflicts.is_empty() => {
            let guarded = guarded(&plan);
            report::print(format_args!(
                "changed nothing, since the copy changes guarded files, which your tools would run: {guarded}; once you \
                 have read those changes above: {command} --trust"
            ));
            return Ok(1);
        }
        Applied::Refused(ApplyPlan { conflicts, .. }) => {
            conflicts
                .iter()
                .take(MAX_CONFLICTS)
                .for_each(|conflict| report::print(format_args!("conflict: {conflict}")));
            let count = pluralize(conflicts.len() as u64, "conflict");
            report::print(format_args!(
                "changed nothing, since the copy {name} has {count} with the project; {as_branch}"
            ));
            return Ok(1);
        }
    };

    match &request.branch {
        Some(branch) => say(format_args!("Made the branch {branch} from the copy {name}")),
        None if plan.changes.commits == 0 => say(format_args!("Applied the copy {name}")),
        None => say(format_args!("Applied the copy {name}, with {}", pluralize(plan.changes.commits, "commit"))),
    }
    let guarded = (!plan.guarded.is_empty()).then(|| guarded(&plan));
    Review::new(plan.changes, plan.tokens, Vec::new()).lines().iter().for_each(say);
    guarded.iter().for_each(|names| say(format_args!("Guarded files, which your tools would run: {names}")));
    if !plan.new_branches.is_empty() {
        say(format_args!("The copy's other branches and stashes: {}", some_of(&plan.new_branches)));
    }
    let drop = copy::command("drop", name);
    match checkpoint {
        _ if !leftovers.is_empty() => {
            say(format_args!("Kept the copy, which still has {}; to remove it: {drop} --force", some_of(&leftovers)));
        }
        None => say(format_args!("To remove the copy: {drop}")),
        Some(_) => {}
    }
    checkpoint.iter().for_each(|id| say(format_args!("To take it back: ralph-box undo {id}")));
    Ok(0)
}

fn remove(host_env: &HostEnv, name: &str, is_forced: bool, backend: &Backend) -> Result<u8, Error> {
    let (copy, lock) = copy::find_locked(host_env, name)?;
    if !is_forced {
        // The kept status is not good enough here, since a box can change a file through `mmap` without a trace.
        let changes =
            copy::changes(&copy::plain_config(backend.isolation)?, host_env, &copy, None, |changes, _| changes);
        let changes = changes.inspect_err(|_| report::print("--force drops a copy without looking at it"))?;
        let is_saved = copy.record()?.saved_digest.as_ref() == Some(&changes.digest) && changes.leftovers.is_empty();
        if let Some(work) = copy::describe(&copy::summarize(&changes)).filter(|_| !is_saved) {
            let steps = copy::next_steps(name);
            let force = copy::command("drop", name);
            report::print(format_args!(
                "kept the copy {name}, which has {work}; {steps}; to lose them: {force} --force"
            ));
            return Ok(1);
        }
    }
    copy.remove(&lock)?;
    say(format_args!("Dropped the copy {name}"));
    Ok(0)
}
