//! What a loop is to do, settled before anything runs.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use policy::{Limits, Policy, Size, Span};
use sys::disk;

use super::Error;
use super::budget::counted;
use crate::config::Config;
use crate::config::looping::{Dollars, Loop};
use crate::resolve::{HostEnv, keeper};

/// Of a prompt or a plan.
const LARGEST_FILE: u64 = 4 << 20;

pub struct Settings {
    pub prompt: Text,
    pub plan: Option<Text>,
    pub until: String,
    pub check: Option<String>,
    pub budget: Budget,
    pub iteration_timeout: Option<Duration>,
    /// With the folder that its relative paths start from.
    pub notify: Option<(String, Option<PathBuf>)>,
}

pub struct Budget {
    pub iterations: u32,
    pub time: Duration,
    pub failures: u32,
    pub stalls: u32,
    pub cost: Option<f64>,
    pub tokens: Option<u64>,
}

/// A file that is read again and again, by a path that leads through no link.
pub struct Text {
    flag: &'static str,
    pub path: PathBuf,
    name: String,
}

impl Text {
    pub fn read(&self) -> Result<Vec<u8>, Error> {
        let problem = match disk::read(&self.path, LARGEST_FILE) {
            Ok(bytes) if bytes.trim_ascii().is_empty() => "it is empty".into(),
            Ok(bytes) => return Ok(bytes),
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => "no such file".into(),
            Err(cause) => format!("cannot read it ({cause})"),
        };
        Err(Error::Text { flag: self.flag, name: self.name.clone(), problem })
    }
}

impl Settings {
    /// How many of the plan's boxes are ticked now, and how many it has.
    pub fn boxes(&self) -> Option<(usize, usize)> {
        self.plan.as_ref()?.read().ok().map(|plan| super::done::boxes(&plan))
    }

    pub fn new(config: &Config, host_env: &HostEnv, policy: &Policy) -> Result<Self, Error> {
        let text = |flag: &'static str, (path, base): (PathBuf, Option<&Path>)| -> Result<Text, Error> {
            let path = host_env.written(base, &path);
            let text =
                Text { flag, path: keeper::file(config, host_env, policy, flag, &path)?, name: host_env.typed(&path) };
            text.read().map(|_| text)
        };
        let prompt = based(config, |given| given.prompt.clone()).unwrap_or(("PROMPT.md".into(), None));
        let count = |field: fn(&Loop) -> _, default| value(config, field).map_or(default, std::num::NonZeroU32::get);
        let notify = based(config, |given| given.notify.clone());
        notify.iter().try_for_each(|(script, base)| keeper::command(config, host_env, script, *base).map(drop))?;
        Ok(Self {
            prompt: text("--prompt", prompt)?,
            plan: based(config, |given| given.plan.clone()).map(|plan| text("--plan", plan)).transpose()?,
            until: value(config, |given| given.until.clone()).map_or("<promise>COMPLETE</promise>".into(), |it| it.0),
            check: value(config, |given| given.check.clone()).map(|script| script.to_string()),
            budget: Budget {
                iterations: count(|given| given.max_iterations, 50),
                time: value(config, |given| given.max_time).map_or(Duration::from_hours(4), |span| span.0),
                failures: count(|given| given.max_failures, 5),
                stalls: count(|given| given.max_stalls, 3),
                cost: value(config, |given| given.max_cost).map(|dollars| dollars.0),
                tokens: value(config, |given| given.max_tokens).map(u64::from),
            },
            iteration_timeout: value(config, |given| given.iteration_timeout).map(|span| span.0),
            notify: notify.map(|(script, base)| (script.to_string(), base.map(Path::to_owned))),
        })
    }
}

fn value<T>(config: &Config, field: fn(&Loop) -> Option<T>) -> Option<T> {
    based(config, field).map(|(value, _)| value)
}

fn based<T>(config: &Config, field: fn(&Loop) -> Option<T>) -> Option<(T, Option<&Path>)> {
    config.value(|layer| Some((field(&layer.looping)?, layer.base.as_deref()))).map(|(found, _)| found)
}

impl fmt::Display for Settings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Budget { iterations, time, failures, stalls, cost, tokens } = self.budget;
        write!(out, "done when the answer ends in {}", self.until)?;
        self.plan.iter().try_for_each(|plan| write!(out, " or {} is ticked", plan.name))?;
        self.check.iter().try_for_each(|check| write!(out, ", and `{check}` passes"))?;
        write!(out, "; stops at {}, {}", counted(iterations, "iteration"), Span(time))?;
        cost.iter().try_for_each(|&cost| write!(out, ", {}", Dollars(cost)))?;
        tokens.iter().try_for_each(|tokens| write!(out, ", {tokens} tokens"))?;
        write!(out, ", {failures} failures or {stalls} stalls in a row")?;
        self.iteration_timeout.iter().try_for_each(|&time| write!(out, "; {} an iteration", Span(time)))
    }
}

/// For a loop's boxes, where no layer says otherwise.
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
