//! Refreshes a login, once for all boxes.
//!
//! A refresh token works only once, so the login is lost if the reply is not saved. The refresh therefore runs in a process
//! and a session of its own, which finishes even if the launcher is killed.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use policy::Network;
use proxy::messages::RenewalError::{Refused, Unavailable};
use proxy::messages::{Renewal, RenewalError};
use serde::{Deserialize, Serialize};

use super::file::Grant;
use super::{LoginFile, LoginToken, Store, locks};
use crate::config::login::Refresh;

/// As the first argument, this makes the binary refresh a login. It reads a [`Job`] and prints the result, both as JSON.
pub const FLAG: &str = "--refresh-login";
/// After a refusal, an agent that takes no lock has this long to save the refresh with which it came first.
const RIVAL_TIME: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
struct Job {
    login: LoginToken,
    /// The token that has expired, or that was refused.
    stale: String,
    network: Network,
    roots: Vec<String>,
}

/// Returns a newer token than `stale`. `roots` are the certificate authorities, in PEM.
pub fn renew(
    login: &LoginToken,
    stale: String,
    network: &Network,
    roots: Vec<String>,
) -> Result<Renewal, RenewalError> {
    let job =
        Job { login: login.clone(), stale, network: Network { credentials: Vec::new(), ..network.clone() }, roots };
    let run = || -> io::Result<Result<Renewal, RenewalError>> {
        let mut command = Command::new(sys::own_binary()?);
        command.arg0("ralph-box").arg(FLAG).env_clear().current_dir("/");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let input = serde_json::to_vec(&job)?;
        child.stdin.take().map(|mut pipe| pipe.write_all(&input)).transpose()?;
        Ok(serde_json::from_slice(&child.wait_with_output()?.stdout)?)
    };
    run().unwrap_or_else(|cause| Err(Unavailable(cause.to_string()))).map_err(|error| match error {
        Refused(cause) => Refused(format!("cannot refresh {}'s login: {cause}", login.agent)),
        Unavailable(cause) => Unavailable(format!("cannot refresh {}'s login just now: {cause}", login.agent)),
    })
}

/// Returns the exit status.
pub fn serve() -> u8 {
    let _ = (sys::close_all_but(&[]), rustix::process::setsid());
    let Ok(job) = serde_json::from_reader::<_, Job>(io::BufReader::new(io::stdin())) else { return 125 };
    u8::from(serde_json::to_writer(io::stdout(), &job.run()).is_err())
}

fn unavailable(cause: io::Error) -> RenewalError {
    Unavailable(cause.to_string())
}

fn log_in_again(cause: impl std::fmt::Display) -> RenewalError {
    Refused(format!("{cause}; log in again outside the box"))
}

impl Job {
    fn run(&self) -> Result<Renewal, RenewalError> {
        if let Some(newer) = self.newer(&self.read()?) {
            return Ok(newer);
        }
        let refresh = self.login.token.refresh.as_ref().ok_or_else(|| log_in_again("its key was refused"))?;
        // This lock is for other launchers. Unlike the agent's, it ends with its holder.
        let folder = File::open(self.shared_folder()).map_err(unavailable)?;
        // Some network file systems have no such lock.
        let _ = folder.lock();
        locks::with(&PathBuf::from(self.login.folder.clone()), &refresh.locks, || self.refresh(refresh))
            .map_err(unavailable)?
    }

    /// Returns a folder that is the same for all who use this login.
    fn shared_folder(&self) -> PathBuf {
        match &self.login.store {
            Store::File(path) => PathBuf::from(path.clone()).with_file_name(""),
            Store::Keychain(_) => self.login.folder.clone().into(),
        }
    }

    fn read(&self) -> Result<LoginFile, RenewalError> {
        let file = LoginFile::read(&self.login.store)
            .map_err(|cause| log_in_again(format!("its file is unusable ({cause})")))?;
        file.ok_or_else(|| log_in_again("you have logged out"))
    }

    /// Returns the file's token if somebody has replaced the stale one, and it has not expired.
    fn newer(&self, file: &LoginFile) -> Option<Renewal> {
        let (value, expires) = (file.secret(&self.login.token.at)?.reveal().to_owned(), file.expiry(&self.login.token));
        (value != self.stale && expires.is_none_or(|end| end > SystemTime::now())).then_some(Renewal { value, expires })
    }

    fn refresh(&self, refresh: &Refresh) -> Result<Renewal, RenewalError> {
        let before = self.read()?;
        if let Some(newer) = self.newer(&before) {
            return Ok(newer);
        }
        let spent = before.secret(&refresh.token).ok_or_else(|| log_in_again("it has no refresh token"))?;
        // Make sure that the reply can be saved, before the token is spent on it.
        let store = &self.login.store;
        store.check_writable().map_err(|cause| Refused(format!("{store} can't be written ({cause}); fix that")))?;
        let grant = match self.request(refresh, spent.reveal()) {
            Ok(grant) => grant,
            Err(error) => {
                std::thread::sleep(if matches!(error, Refused(_)) { RIVAL_TIME } else { Duration::ZERO });
                return self.newer(&self.read()?).ok_or(error);
            }
        };
        let grant = &mut Some(grant);
        let mut save = || {
            // The user may have logged out or in meanwhile. An agent that has lost a race empties the token.
            let mut file = match LoginFile::read(&self.login.store) {
                Ok(file) => file.ok_or_else(|| log_in_again("you have logged out"))?,
                // The reply has the only refresh token that still works.
                Err(_) => before.clone(),
            };
            let is_ours = file.get(&refresh.token).is_some_and(|now| now == spent.reveal() || now == "");
            if let Some(grant) = grant.take().filter(|_| is_ours) {
                file.add_grant(&self.login.token, grant);
                file.save(store).map_err(|cause| log_in_again(format!("it can't be saved ({cause})")))?;
            }
            self.newer(&file).ok_or_else(|| log_in_again("its new token is unusable"))
        };
        // The reply must be saved even if the lock can't be had.
        locks::with(&PathBuf::from(self.login.folder.clone()), &refresh.write_locks, &mut save)
            .unwrap_or_else(|_| save())
    }

    fn request(&self, refresh: &Refresh, token: &str) -> Result<Grant, RenewalError> {
        let mut fields = refresh.parameters.clone();
        fields.extend([("grant_type".into(), "refresh_token".into()), ("refresh_token".into(), token.into())]);
        let (kind, body) = match refresh.form {
            true => (
                "application/x-www-form-urlencoded",
                form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish(),
            ),
            false => ("application/json", serde_json::json!(fields).to_string()),
        };
        let url =
            refresh.url.as_str().parse().map_err(|cause| Refused(format!("{cause}; correct the agent's profile")))?;
        match proxy::post(&self.network, &self.roots, &url, kind, body)? {
            (200..300, reply) => {
                serde_json::from_slice(&reply).map_err(|_| Unavailable("its server sent no token".into()))
            }
            (status @ (400 | 401 | 403), _) => Err(log_in_again(format!("its server refused it with status {status}"))),
            (status, _) => Err(Unavailable(format!("its server answered with status {status}"))),
        }
    }
}
