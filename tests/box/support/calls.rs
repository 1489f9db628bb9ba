//! Lists the system calls that a launch makes, so that strace can inject a fault at each of them.

use std::collections::{BTreeMap, BTreeSet};
use std::env;

use super::{Launch, Outcome, SWEEP, read, time_limit};

const TRACE: &str = "/var/tmp/trace";

/// A place for a fault: the `nth` call with this name and path. strace counts separately in each process, so the fault
/// hits every process that makes that many such calls.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    pub call: String,
    /// Without a path, a call of init's could not be singled out, because the launcher would reach the count first.
    path: Option<String>,
    nth: usize,
}

/// strace lets go of a process when it runs another program, so the command in the box is not traced.
fn traced(launch: &Launch) -> Launch {
    let limit = time_limit(20).as_secs().to_string();
    launch.clone().under(&["timeout", &limit, "strace", "-f", "-b", "execve", "--quiet=all", "-I2", "-o", TRACE])
}

/// Yields the pid, the name and the first string argument of each call in a trace.
fn calls(trace: &str) -> impl Iterator<Item = (&str, &str, Option<&str>)> {
    trace.lines().filter_map(|line| {
        let (process, rest) = line.split_once(' ')?;
        let (call, arguments) = rest.trim_start().split_once('(')?;
        let is_name = call.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        is_name.then(|| (process, call, arguments.split('"').nth(1).filter(|text| !text.is_empty())))
    })
}

/// Returns the sites of the `wanted` calls. `run` is called twice, and must start from the same state each time.
///
/// Unless `SWEEP` is set, only the middle one of a process's calls with the same name becomes a site.
pub fn sites(launch: &Launch, wanted: impl Fn(&str) -> bool, mut run: impl FnMut(Launch) -> Outcome) -> BTreeSet<Site> {
    let [trace, again] = [(); 2].map(|()| {
        run(traced(launch)).ok();
        read(TRACE)
    });
    // Only a path that both runs used can identify a site, since a name with a random part will not come again.
    let lasting: BTreeSet<&str> = calls(&again).filter_map(|(.., text)| text).collect();
    let mut made = BTreeMap::<(&str, &str), Vec<Option<&str>>>::new();
    for (process, call, text) in calls(&trace).skip(1).filter(|(_, call, _)| wanted(call)) {
        let takes_path = ["open", "mkdir", "unlink", "readlink", "statx", "newfstatat", "access"];
        let path = text.filter(|text| lasting.contains(text) && takes_path.iter().any(|name| call.starts_with(name)));
        made.entry((process, call)).or_default().push(path);
    }
    let mut sites = BTreeSet::new();
    for ((_, call), paths) in made {
        let middle = paths.len() / 2;
        for index in if env::var_os(SWEEP).is_some() { 0..paths.len() } else { middle..middle + 1 } {
            let path = paths[index];
            let nth = paths[..=index].iter().filter(|&&earlier| path.is_none() || earlier == path).count();
            sites.insert(Site { call: call.into(), path: path.map(String::from), nth });
        }
    }
    sites
}

impl Site {
    /// `fault` is in strace's syntax, such as `error=EIO` or `signal=KILL`. If the launch hangs or leaves a traced
    /// process behind, it exits with 124.
    pub fn inject(&self, launch: &Launch, fault: &str) -> Launch {
        let Self { call, path, nth } = self;
        let (only, inject) = (format!("trace={call}"), format!("inject={call}:{fault}:when={nth}"));
        let launch = traced(launch).under(&["-e", &only, "-e", &inject]);
        path.iter().fold(launch, |launch, path| launch.under(&["-P", path]))
    }
}

/// Whether the last launch reached its site. It may not have, if the call depends on timing.
pub fn was_injected() -> bool {
    let trace = read(TRACE);
    trace.contains("(INJECTED)") || trace.contains("= ?\n") && trace.contains("killed by SIGKILL")
}
