//! The proxy's end of its channels to the launcher.

use std::collections::HashMap;
use std::fmt::Display;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use sys::Channel;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::messages::{Command, MAX_LOOKUPS, Renewal, RenewalError, Report};

/// The log keeps no more of any text, and a message has room for a few of this length.
const LONGEST_TEXT: usize = 4096;
/// A burst of connections to one name shares a lookup for this long. The addresses are checked for each.
const LOOKUP_LIFETIME: Duration = Duration::from_secs(1);
/// A refresh may have to wait for the lock of the user's own agent, and then for the server.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(150);

/// Whoever waits for a name's addresses. The permit stays here until the launcher answers, even if they give up.
type Lookup = (oneshot::Sender<Result<Vec<IpAddr>, String>>, OwnedSemaphorePermit);

pub struct Launcher {
    /// It blocks, so that no report is ever dropped.
    reports: Channel,
    lookups: Mutex<HashMap<u64, Lookup>>,
    lookup_count: AtomicU64,
    recent_lookups: Mutex<HashMap<String, (Instant, Vec<IpAddr>)>>,
    free_lookups: Arc<Semaphore>,
    /// Whoever waits for a secret's new value, by its name.
    renewals: Mutex<HashMap<String, oneshot::Sender<Result<Renewal, RenewalError>>>>,
}

impl Launcher {
    pub fn new(reports: Channel) -> Self {
        let free_lookups = Arc::new(Semaphore::new(MAX_LOOKUPS));
        Self {
            reports,
            lookups: Mutex::default(),
            lookup_count: AtomicU64::new(0),
            recent_lookups: Mutex::default(),
            free_lookups,
            renewals: Mutex::default(),
        }
    }

    /// A failure means that the launcher has gone, which [`Self::obey`] notices.
    pub fn report(&self, report: &Report) {
        let _ = self.reports.send(report, None);
    }

    pub async fn look_up(&self, name: String) -> io::Result<Vec<IpAddr>> {
        let recent = || self.recent_lookups.lock().unwrap_or_else(PoisonError::into_inner);
        recent().retain(|_, (time, _)| time.elapsed() < LOOKUP_LIFETIME);
        if let Some((_, addresses)) = recent().get(&name) {
            return Ok(addresses.clone());
        }
        let addresses = self.ask_resolver(name.clone()).await?;
        recent().insert(name, (Instant::now(), addresses.clone()));
        Ok(addresses)
    }

    async fn ask_resolver(&self, name: String) -> io::Result<Vec<IpAddr>> {
        let permit = self.free_lookups.clone().acquire_owned().await.map_err(io::Error::other)?;
        // A loop's launcher is a fork that has executed nothing, and the resolver of macOS can crash in such a process.
        if cfg!(target_os = "macos") {
            return Ok(tokio::net::lookup_host((name, 0)).await?.map(|address| address.ip()).collect());
        }
        let (number, (sender, answer)) = (self.lookup_count.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        self.lookups.lock().unwrap_or_else(PoisonError::into_inner).insert(number, (sender, permit));
        self.report(&Report::LookUp(number, name));
        answer.await.map_err(io::Error::other)?.map_err(io::Error::other)
    }

    pub async fn renew(&self, name: &str, stale: &str) -> Result<Renewal, RenewalError> {
        let (sender, answer) = oneshot::channel();
        // A request that was given up may have asked already. Its answer then serves this one.
        if self.renewals.lock().unwrap_or_else(PoisonError::into_inner).insert(name.into(), sender).is_none() {
            self.report(&Report::Renew { name: name.into(), stale: stale.into() });
        }
        let answer = tokio::time::timeout(RENEWAL_TIMEOUT, answer).await.ok().and_then(Result::ok);
        answer.unwrap_or(Err(RenewalError::Unavailable("it takes too long".into())))
    }

    /// Takes the launcher's commands until the next [`Command::Finish`], and passes those that are no answer of its own to
    /// `carry_out`. It fails if the launcher has gone.
    pub async fn obey(&self, commands: &Channel, carry_out: impl Fn(Command, Option<OwnedFd>)) -> io::Result<()> {
        let socket = std::os::unix::net::UnixStream::from(commands.as_fd().try_clone_to_owned()?);
        socket.set_nonblocking(true)?;
        let socket = UnixStream::from_std(socket)?;
        loop {
            // A command is short, and so arrives in one piece.
            let received = socket.async_io(Interest::READABLE, || commands.receive()).await?;
            let (command, socket) = received.ok_or(io::ErrorKind::UnexpectedEof)?;
            match command {
                Command::Addresses(number, answer) => {
                    if let Some((waiting, _)) =
                        self.lookups.lock().unwrap_or_else(PoisonError::into_inner).remove(&number)
                    {
                        let _ = waiting.send(answer);
                    }
                }
                Command::Renewed(name, answer) => {
                    let waiting = self.renewals.lock().unwrap_or_else(PoisonError::into_inner).remove(&name);
                    let _ = waiting.map(|waiting| waiting.send(answer));
                }
                Command::Finish => return Ok(()),
                command => carry_out(command, socket),
            }
        }
    }
}

/// Text from the box, cut to fit in a report.
pub fn cut(text: impl Display) -> String {
    let mut text = text.to_string();
    text.truncate(text.floor_char_boundary(LONGEST_TEXT));
    text
}
