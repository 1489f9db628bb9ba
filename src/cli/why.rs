//! `ralph-box why`: explains the verdict on one path, host or variable.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use policy::{HostPattern, Target};

use super::flags::PolicyFlags;
use super::{Error, say};
use crate::explain::Explained;
use crate::report;
use crate::resolve::HostEnv;
use crate::state::live::{ControlRequest, Live, Reply};

/// Says whether a box may use a path, a program, a host or a variable, and by which rule. Exits 0 if it may, and 1 if not.
#[derive(clap::Parser)]
#[command(name = "ralph-box why")]
pub struct Arguments {
    #[command(flatten)]
    policy: PolicyFlags,
    /// A word with a dot or a port is a host, unless a file has that name; write ./NAME for a missing file
    #[arg(value_name = "PATH|HOST[:PORT]|'$NAME'", value_parser = clap::builder::PathBufValueParser::new())]
    subject: PathBuf,
    /// The command to ask about, since an agent's profile adds rules
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub fn run(arguments: &Arguments) -> Result<u8, Error> {
    let host_env = HostEnv::read()?;
    let target = parse_host(&arguments.subject)?;
    let config = arguments.policy.config_to_explain(&host_env, &arguments.command)?;
    let mut explained = Explained::new(&config, &host_env, arguments.command.clone())?;
    explained.consider_backend()?;
    // A missing package.json looks just like the host example.com. Unless a rule names that very host, add a hint on
    // how to ask about the path.
    let is_named =
        |target: &Target| explained.policy.network.allow.iter().any(|rule| rule.exact() == Some(&target.host));
    let path_hint = target.as_ref().filter(|target| !is_named(target)).and_then(|_| path_advice(&arguments.subject));
    let in_running = target.as_ref().map(|target| running_boxes_with(&host_env, target)).unwrap_or_default();
    let verdict = match (target, arguments.subject.to_str().and_then(|word| word.strip_prefix('$'))) {
        (Some(target), _) => explained.host(&target),
        (_, Some(name)) if !name.contains('/') => explained.variable(name.trim_matches(['{', '}'])),
        _ => match program_called(&arguments.subject, &host_env) {
            Some(program) => {
                say(format_args!("{} is the program {}.", arguments.subject.display(), host_env.typed(&program)));
                explained.path(&program)
            }
            None => explained.path(&host_env.absolute(&arguments.subject)),
        },
    };
    say(&verdict.text);
    if !verdict.allowed && !in_running.is_empty() {
        say(format_args!("But `ralph-box allow` has given it to these running boxes: {}", in_running.join(", ")));
    }
    path_hint
        .into_iter()
        .for_each(|advice| say(format_args!("It was treated as a host, since no file has that name; {advice}")));
    Ok(u8::from(!verdict.allowed))
}

/// Finds `subject` on PATH, if it is a bare word and no file here has that name.
fn program_called(subject: &Path, host_env: &HostEnv) -> Option<PathBuf> {
    let is_word = !subject.as_os_str().as_encoded_bytes().contains(&b'/') && subject.symlink_metadata().is_err();
    which::which_in(subject, host_env.variable("PATH").filter(|_| is_word), &host_env.folder).ok()
}

fn running_boxes_with(host_env: &HostEnv, target: &Target) -> Vec<String> {
    let opens = |rule: &String| rule.parse::<HostPattern>().is_ok_and(|rule| rule.opens(target));
    let has_it = |live: &Live| match live.ask(&ControlRequest::Status) {
        Ok(Reply::Status(status)) => status.allowed.iter().any(opens),
        _ => false,
    };
    host_env.live().into_iter().filter(|live| !live.is_step && has_it(live)).map(|live| live.run).collect()
}

/// Returns the host that `subject` names, or `None` if it is a path or a variable.
fn parse_host(subject: &Path) -> Result<Option<Target>, Error> {
    let is_host = |word: &&str| {
        let looks_like_host = word.contains("://") || !word.starts_with(['.', '~', '$']) && !word.contains('/');
        looks_like_host && (word.contains(['.', ':']) || *word == "localhost") && subject.symlink_metadata().is_err()
    };
    let Some(word) = subject.to_str().filter(is_host) else { return Ok(None) };
    let target = word.parse::<HostPattern>().and_then(|_| Target::parse(word, Some(443)));
    let advice = path_advice(subject).map(|advice| format!("; {advice}")).unwrap_or_default();
    target.map(Some).map_err(|cause| Error::Flags(format!("{word}: {cause}{advice}")))
}

/// Says how to ask about `subject` as a path. Returns `None` if it can only be a host.
fn path_advice(subject: &Path) -> Option<String> {
    let word = subject.to_str()?;
    let is_host = word.contains(':') || word == "localhost" || word.parse::<Ipv4Addr>().is_ok();
    let typed = report::typed(&Path::new(".").join(word), "".as_ref());
    (!is_host).then(|| format!("to ask about the path: ralph-box why {typed}"))
}
