//! A loop's settings: its flags and the `[loop]` table, with defaults filled in and checked before any box runs.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use policy::{Cpus, Limits, Policy, Size, Span};
use sys::disk;

use super::Error;
use super::budget::Budget;
use super::marker;
use super::plan::{Plan, Problem};
use crate::config::Config;
use crate::config::amounts::{Dollars, Price};
use crate::config::looping::{Loop, Shard};
use crate::report::pluralize;
use crate::resolve::{HostEnv, loop_inputs};

/// The size limit for a prompt or a plan.
const MAX_FILE_BYTES: u64 = 4 << 20;

pub struct LoopSettings {
    pub prompt: InputFile,
    pub plan: Option<InputFile>,
    /// The user's own marker, with which the agent says that it is done.
    pub until: Option<String>,
    pub check: Option<String>,
    pub checks_each: bool,
    /// `None` unless the loop is parallel.
    pub parallel: Option<ParallelSettings>,
    pub price: Option<Price>,
    pub budget: Budget,
    pub iteration_timeout: Option<Duration>,
    /// The `--notify` command, and the folder that its relative paths start from if that is not the current one.
    pub notify: Option<(String, Option<PathBuf>)>,
}

pub struct ParallelSettings {
    pub jobs: u32,
    pub branch: Option<String>,
    pub shard: Option<Shard>,
}

/// The prompt or the plan, which is read again in each iteration. Its path was resolved at the start and reading
/// follows no symbolic link, so a box can't redirect it to a secret.
#[derive(Clone)]
pub struct InputFile {
    flag: &'static str,
    pub path: PathBuf,
    pub name: String,
}

impl InputFile {
    pub fn read(&self) -> Result<Vec<u8>, Error> {
        let bytes = self.read_any()?;
        if bytes.trim_ascii().is_empty() { Err(self.error("it is empty".into())) } else { Ok(bytes) }
    }

    /// An empty plan is no error here, since some prompts have the agent remove each finished task.
    pub fn read_plan(&self) -> Result<Plan, Error> {
        let plan = Plan::parse(self.read_any()?).map_err(|problem| self.unusable(problem))?;
        match plan.is_markdown && self.path.extension().is_some_and(|it| it == "json") {
            true => Err(self.unusable(Problem::Json("it must begin with `{`, with no comment or code fence".into()))),
            false => Ok(plan),
        }
    }

    pub fn unusable(&self, problem: Problem) -> Error {
        Error::Plan { name: self.name.clone(), problem }
    }

    fn read_any(&self) -> Result<Vec<u8>, Error> {
        disk::read(&self.path, MAX_FILE_BYTES).map_err(|cause| match cause.kind() {
            std::io::ErrorKind::NotFound => self.error("no such file".into()),
            _ => self.error(format!("cannot read it ({cause})")),
        })
    }

    fn error(&self, problem: String) -> Error {
        Error::InputFile { flag: self.flag, name: self.name.clone(), problem }
    }
}

impl LoopSettings {
    pub fn marker(&self) -> &str {
        self.until.as_deref().unwrap_or(marker::DEFAULT)
    }

    /// Raises the default limit on iterations, so that a long plan can be finished.
    pub fn allow_for_tasks(&mut self, config: &Config, tasks: usize) {
        if value(config, |options| options.max_iterations).is_none() {
            self.budget.iterations = self.budget.iterations.max((5 * tasks).try_into().unwrap_or(u32::MAX));
        }
    }

    pub fn new(config: &Config, host_env: &HostEnv, policy: &Policy) -> Result<Self, Error> {
        let input_file = |flag: &'static str, (path, base): (PathBuf, Option<&Path>)| -> Result<InputFile, Error> {
            let path = host_env.written(base, &path);
            let real = loop_inputs::file(config, host_env, policy, flag, &path)?;
            // The agent ticks the plan in its private copy, if it has one. The prompt is always the project's.
            let real = if flag == "--plan" { host_env.stored_path(&real) } else { real };
            let file = InputFile { flag, path: real, name: host_env.typed(&path) };
            file.read().map(|_| file)
        };
        let prompt = value_with_base(config, |options| options.prompt.clone()).unwrap_or(("PROMPT.md".into(), None));
        let count = |field: fn(&Loop) -> _, default| value(config, field).map_or(default, std::num::NonZeroU32::get);
        let notify = value_with_base(config, |options| options.notify.clone());
        // Refuse an unsafe command now, and not only after hours of work.
        notify.iter().try_for_each(|(script, base)| loop_inputs::command(config, host_env, script, *base).map(drop))?;
        Ok(Self {
            prompt: input_file("--prompt", prompt)?,
            plan: value_with_base(config, |options| options.plan.clone())
                .map(|plan| input_file("--plan", plan))
                .transpose()?,
            until: value(config, |options| options.until.clone()).map(|marker| marker.0),
            check: value(config, |options| options.check.clone()).map(|script| script.to_string()),
            checks_each: value(config, |options| options.check_each) == Some(true),
            parallel: config.is_parallel_loop().then(|| ParallelSettings {
                jobs: value(config, |options| options.jobs).map_or(1, |jobs| jobs.0),
                branch: value(config, |options| options.branch.clone()),
                shard: value(config, |options| options.shard),
            }),
            price: value(config, |options| options.price),
            budget: Budget {
                iterations: count(|options| options.max_iterations, 50),
                time: value(config, |options| options.max_time).map_or(Duration::from_hours(4), |span| span.0),
                counts_waiting: value(config, |options| options.max_time).is_some(),
                failures: count(|options| options.max_failures, 5),
                stalls: count(|options| options.max_stalls, 3),
                cost: value(config, |options| options.max_cost).map(|dollars| dollars.0),
                tokens: value(config, |options| options.max_tokens).map(|count| count.0),
            },
            iteration_timeout: value(config, |options| options.iteration_timeout).map(|span| span.0),
            notify: notify.map(|(script, base)| (script.to_string(), base.map(Path::to_owned))),
        })
    }
}

/// Looks up a loop option in the highest layer that sets it.
fn value<T>(config: &Config, field: fn(&Loop) -> Option<T>) -> Option<T> {
    value_with_base(config, field).map(|(value, _)| value)
}

/// Like [`value`], but also returns the folder that the layer's relative paths start from.
fn value_with_base<T>(config: &Config, field: fn(&Loop) -> Option<T>) -> Option<(T, Option<&Path>)> {
    config.value(|layer| Some((field(&layer.looping)?, layer.base.as_deref()))).map(|(found, _)| found)
}

impl fmt::Display for LoopSettings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Budget { iterations, time, counts_waiting, failures, stalls, cost, tokens } = self.budget;
        match (&self.plan, &self.parallel) {
            (Some(plan), Some(_)) => write!(out, "done when every task in {} is merged", plan.name)?,
            (Some(plan), None) => write!(out, "done when every checkbox in {} is ticked", plan.name)?,
            (None, _) => write!(out, "done when the answer ends in {}", self.marker())?,
        }
        self.check.iter().try_for_each(|check| write!(out, ", and `{check}` passes"))?;
        let of_work = if counts_waiting { "" } else { " of work" };
        write!(out, "; stops at {}, {}{of_work}", pluralize(iterations, "iteration"), Span(time))?;
        cost.iter().try_for_each(|&cost| write!(out, ", {}", Dollars(cost)))?;
        tokens.iter().try_for_each(|tokens| write!(out, ", {tokens} tokens"))?;
        write!(out, ", {failures} failures or {stalls} stalls in a row")?;
        self.iteration_timeout.iter().try_for_each(|&time| write!(out, "; {} an iteration", Span(time)))
    }
}

/// The default limits for a loop's boxes, reduced to what the machine has. A loop runs unattended, so unlike a plain
/// run it has limits even if the user sets none.
pub fn default_limits() -> Limits {
    const MEMORY: u64 = 8 << 30;
    #[cfg(target_os = "linux")]
    let memory = {
        let info = rustix::system::sysinfo();
        info.totalram.saturating_mul(info.mem_unit.into()).min(MEMORY)
    };
    #[cfg(not(target_os = "linux"))]
    let memory = MEMORY;
    let cpus = std::thread::available_parallelism().map_or(4, |cpus| cpus.get().min(4));
    let pids = rustix::process::getrlimit(rustix::process::Resource::Nproc).maximum.unwrap_or(u64::MAX).min(4096);
    Limits {
        memory: Some(Size(memory)),
        cpus: Some(Cpus(cpus as u64 * 100)),
        pids: u32::try_from(pids).ok().and_then(std::num::NonZero::new),
        timeout: None,
    }
}
