//! A loop's settings: its flags and the `[loop]` table, with defaults filled in and checked before any box runs.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use policy::{Limits, Policy, Size, Span};
use sys::disk;

use super::Error;
use super::budget::Budget;
use super::checkboxes::Checkboxes;
use crate::config::Config;
use crate::config::looping::{Dollars, Loop};
use crate::report::pluralize;
use crate::resolve::{HostEnv, loop_inputs};

/// The size limit for a prompt or a plan.
const MAX_FILE_BYTES: u64 = 4 << 20;

pub struct LoopSettings {
    pub prompt: InputFile,
    pub plan: Option<InputFile>,
    /// The marker with which the agent says that it is done.
    pub until: String,
    pub check: Option<String>,
    pub budget: Budget,
    pub iteration_timeout: Option<Duration>,
    /// The `--notify` command, and the folder that its relative paths start from if that is not the current one.
    pub notify: Option<(String, Option<PathBuf>)>,
}

/// The prompt or the plan, which is read again in each iteration. Its path was resolved at the start and reading
/// follows no symbolic link, so a box can't redirect it to a secret.
pub struct InputFile {
    flag: &'static str,
    pub path: PathBuf,
    name: String,
}

impl InputFile {
    pub fn read(&self) -> Result<Vec<u8>, Error> {
        let problem = match disk::read(&self.path, MAX_FILE_BYTES) {
            Ok(bytes) if bytes.trim_ascii().is_empty() => "it is empty".into(),
            Ok(bytes) => return Ok(bytes),
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => "no such file".into(),
            Err(cause) => format!("cannot read it ({cause})"),
        };
        Err(Error::InputFile { flag: self.flag, name: self.name.clone(), problem })
    }
}

impl LoopSettings {
    /// Counts the checkboxes that the plan has now. Returns `None` if there is no plan, or if it can't be read.
    pub fn read_checkboxes(&self) -> Option<Checkboxes> {
        self.plan.as_ref()?.read().ok().map(|plan| Checkboxes::in_plan(&plan))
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
            until: value(config, |options| options.until.clone())
                .map_or("<promise>COMPLETE</promise>".into(), |it| it.0),
            check: value(config, |options| options.check.clone()).map(|script| script.to_string()),
            budget: Budget {
                iterations: count(|options| options.max_iterations, 50),
                time: value(config, |options| options.max_time).map_or(Duration::from_hours(4), |span| span.0),
                failures: count(|options| options.max_failures, 5),
                stalls: count(|options| options.max_stalls, 3),
                cost: value(config, |options| options.max_cost).map(|dollars| dollars.0),
                tokens: value(config, |options| options.max_tokens).map(u64::from),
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
        let Budget { iterations, time, failures, stalls, cost, tokens } = self.budget;
        write!(out, "done when the answer ends in {}", self.until)?;
        self.plan.iter().try_for_each(|plan| write!(out, " or every checkbox in {} is ticked", plan.name))?;
        self.check.iter().try_for_each(|check| write!(out, ", and `{check}` passes"))?;
        write!(out, "; stops at {}, {}", pluralize(iterations, "iteration"), Span(time))?;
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
        cpus: u32::try_from(cpus).ok().and_then(std::num::NonZero::new),
        pids: u32::try_from(pids).ok().and_then(std::num::NonZero::new),
        timeout: None,
    }
}
