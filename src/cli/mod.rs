//! The command line, and the exit status.

mod arguments;
mod doctor;
mod policy;
mod run;
mod trust;

use std::process::ExitCode;

use rustix::process::{Resource, Rlimit};

use self::arguments::Invocation;
use crate::backend::{self, Ending};
use crate::{config, report, resolve, state, supervisor, sys};

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Usage(#[from] arguments::Error),
    #[error(transparent)]
    Config(#[from] config::Error),
    #[error(transparent)]
    Resolve(#[from] resolve::Error),
    #[error(transparent)]
    State(#[from] state::Error),
    #[error(transparent)]
    Backend(#[from] backend::Error),
    #[error(transparent)]
    Supervisor(#[from] supervisor::Error),
    #[error(transparent)]
    Doctor(#[from] doctor::Error),
    #[error("{without}; and {forbidden}")]
    NoBackend { forbidden: backend::Error, without: backend::Error },
}

pub fn main() -> ExitCode {
    match dispatch() {
        Ok(Ending::Exited(status)) => status.into(),
        Ok(Ending::Signalled(signal)) => {
            // The command has dumped its own core, if any.
            let _ = rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
            #[cfg(target_os = "linux")]
            let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
            sys::take_default_action(signal);
            u8::try_from(128 + signal).unwrap_or(u8::MAX).into()
        }
        Err(error) => {
            report::print(&error);
            match error {
                Error::Supervisor(supervisor::Error::Backend(error)) => error.status().into(),
                _ => 125.into(),
            }
        }
    }
}

fn dispatch() -> Result<Ending, Error> {
    match arguments::parse(std::env::args_os().collect())? {
        Invocation::Run(arguments) => run::run(&arguments),
        Invocation::Doctor(arguments) => doctor::run(&arguments).map(Ending::Exited),
        Invocation::Policy(arguments) => policy::run(*arguments).map(|()| Ending::Exited(0)),
        Invocation::Trust => trust::run().map(|()| Ending::Exited(0)),
    }
}
