//! The parts that look after a running box from outside: its terminal, its signals, its proxy, its guards and its log.
//! `launch::sequence` says in which order they start and end.

pub mod agent_files;
pub mod crash;
mod event_loop;
mod host_updates;
mod listening;
mod logins;
mod menu;
mod monitor;
mod offers;
mod parent;
mod proxy_process;
mod run_log;
mod screen;
mod signals;
mod terminal;
mod traffic;
mod worker;

use std::io;

use project::guard;

pub use self::event_loop::{OFFER_INTERVAL, RunState, Supervisor};
pub use self::host_updates::HostUpdates;
pub use self::menu::{Menu, MenuSettings};
pub use self::monitor::{Covered, IdleMonitor};
pub use self::offers::Offers;
pub use self::parent::Parent;
pub use self::proxy_process::{ProxyProcess, ProxySettings};
pub use self::run_log::{Role, RunLog};
pub use self::signals::SignalGuard;
pub use self::terminal::{Relay, Terminal};
pub use self::traffic::{Traffic, TrafficLog};
use crate::state;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Backend(#[from] sandbox::Error),
    #[error(transparent)]
    State(#[from] state::Error),
    #[error(transparent)]
    Guard(#[from] guard::Error),
    #[error("cannot {step}: {cause}; check the limits on processes and open files")]
    Setup { step: &'static str, cause: io::Error },
}

pub fn failed<E: Into<io::Error>>(step: &'static str) -> impl FnOnce(E) -> Error {
    move |cause| Error::Setup { step, cause: cause.into() }
}
