//! Reads and changes a login file by the JSON pointers of the agent's profile.

use std::io;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use policy::Secret;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use text::tokens;

use super::Store;
use crate::config::agent::Pointer;
use crate::config::login::Token;

/// The box's tokens seem to last until the year 2100, so that its agent never tries to refresh them.
const FAR_OFF: Duration = Duration::from_secs(4_102_444_800);
const REFRESH_STAND_IN: &str = "ralph-box-keeps-this-token-outside";

#[derive(Clone, Default)]
pub struct LoginFile(Map<String, Value>);

/// An OAuth 2.0 server's reply to a refresh.
#[derive(Deserialize)]
pub struct Grant {
    pub access_token: String,
    refresh_token: Option<String>,
    id_token: Option<String>,
    expires_in: Option<f64>,
    refresh_token_expires_in: Option<f64>,
}

impl LoginFile {
    /// Returns `None` if there is no login.
    pub fn read(store: &Store) -> io::Result<Option<Self>> {
        let read = || match store.read() {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            // serde's message could quote a token.
            bytes => {
                let bytes = bytes?;
                let parsed = serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes));
                let problem =
                    |at: serde_json::Error| format!("its JSON is faulty in line {}, column {}", at.line(), at.column());
                parsed.map(|it| Some(Self(it))).map_err(|cause| io::Error::other(problem(cause)))
            }
        };
        // Some agents write the file in place, so it may be half written.
        read().or_else(|_| {
            std::thread::sleep(Duration::from_millis(50));
            read()
        })
    }

    pub fn bytes(&self) -> Vec<u8> {
        serde_json::to_vec_pretty(&self.0).unwrap_or_default()
    }

    pub fn save(&self, store: &Store) -> io::Result<()> {
        match store {
            Store::File(_) => store.write(&self.bytes()),
            // With a line break in the value, `security` would give it to the agent in hexadecimal.
            Store::Keychain(_) => store.write(&serde_json::to_vec(&self.0)?),
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.0.iter().filter(|(_, value)| !value.is_null()).map(|(key, _)| key)
    }

    pub fn get(&self, at: &Pointer) -> Option<&Value> {
        let mut names = at.as_str().split('/').skip(1);
        let top = self.0.get(names.next()?)?;
        names.try_fold(top, Value::get)
    }

    pub fn secret(&self, at: &Pointer) -> Option<Secret> {
        Secret::new(self.get(at)?.as_str()?.as_bytes())
    }

    fn set(&mut self, at: &Pointer, value: impl Into<Value>) {
        let names: Vec<&str> = at.as_str().split('/').skip(1).collect();
        let Some((last, above)) = names.split_last() else { return };
        let object =
            above.iter().try_fold(&mut self.0, |object, name| object.entry(*name).or_insert(json!({})).as_object_mut());
        object.map(|object| object.insert((*last).into(), value.into()));
    }

    /// When the token expires, if it can be refreshed and the time is known.
    pub fn expiry(&self, token: &Token) -> Option<SystemTime> {
        match &token.refresh.as_ref()?.expires {
            Some(at) => self.time(at),
            None => after_1970(claims(self.get(&token.at)?.as_str()?)?.get("exp")?.as_f64()?),
        }
    }

    /// Whether the token has expired, and no refresh can bring it back.
    pub fn is_dead(&self, token: &Token) -> bool {
        let is_past = |time: Option<SystemTime>| time.is_some_and(|time| time <= SystemTime::now());
        let can_refresh = token.refresh.as_ref().is_some_and(|refresh| {
            self.secret(&refresh.token).is_some()
                && !is_past(refresh.token_expires.as_ref().and_then(|at| self.time(at)))
        });
        is_past(self.expiry(token)) && !can_refresh
    }

    fn time(&self, at: &Pointer) -> Option<SystemTime> {
        after_1970(self.get(at)?.as_f64()? / 1000.0)
    }

    /// Adds to the box's file what it needs for one of the tokens in `real`.
    pub fn add_stand_in(&mut self, real: &Self, token: &Token, stand_in: &str) {
        token.kept.iter().for_each(|at| real.get(at).into_iter().for_each(|value| self.set(at, value.clone())));
        self.set(&token.at, stand_in);
        if let Some(at) = &token.id_token {
            let mut claims = real.get(at).and_then(Value::as_str).and_then(claims).unwrap_or_default();
            claims.insert("exp".into(), FAR_OFF.as_secs().into());
            self.set(at, unsigned(&claims.into(), "unsigned"));
        }
        if let Some(refresh) = &token.refresh {
            self.set(&refresh.token, REFRESH_STAND_IN);
            refresh.expires.iter().for_each(|at| self.set(at, FAR_OFF.as_secs() * 1000));
            refresh.time.iter().for_each(|at| self.set(at, rfc3339(SystemTime::UNIX_EPOCH + FAR_OFF)));
        }
    }

    /// Stores the result of a refresh, and leaves all else as it is.
    pub fn add_grant(&mut self, token: &Token, grant: Grant) {
        let Some(refresh) = &token.refresh else { return };
        let now = SystemTime::now();
        let milliseconds = |seconds: f64| {
            ((now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64() + seconds) * 1000.0) as u64
        };
        self.set(&token.at, grant.access_token);
        grant.refresh_token.into_iter().for_each(|new| self.set(&refresh.token, new));
        token.id_token.iter().zip(grant.id_token).for_each(|(at, new)| self.set(at, new));
        // A server that gives no lifetime usually means an hour. If that is wrong, a 401 brings the next refresh.
        refresh.expires.iter().for_each(|at| self.set(at, milliseconds(grant.expires_in.unwrap_or(3600.0))));
        refresh
            .token_expires
            .iter()
            .zip(grant.refresh_token_expires_in)
            .for_each(|(at, it)| self.set(at, milliseconds(it)));
        refresh.time.iter().for_each(|at| self.set(at, rfc3339(now)));
    }
}

/// Returns the stand-in for the token called `name`. The boxes of a project share their file, so it must not change when
/// the token does.
pub fn stand_in(name: &str, real: &Secret) -> String {
    let like = format!("{}{:64}.", tokens::prefix_of(real.reveal()), "x");
    let text = crate::stand_in::make(name, Secret::new(like.as_bytes()).as_ref());
    if claims(real.reveal()).is_some() { unsigned(&json!({"exp": FAR_OFF.as_secs()}), &text) } else { text }
}

/// The claims of a JSON Web Token, whose signature is not checked.
fn claims(token: &str) -> Option<Map<String, Value>> {
    let [_, payload, _] = token.split('.').collect::<Vec<_>>()[..] else { return None };
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(payload.trim_end_matches('=')).ok()?).ok()
}

/// A JSON Web Token that no server accepts.
fn unsigned(claims: &Value, filler: &str) -> String {
    [r#"{"alg":"none"}"#, &claims.to_string(), filler].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join(".")
}

fn after_1970(seconds: f64) -> Option<SystemTime> {
    SystemTime::UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(seconds).ok()?)
}

fn rfc3339(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}
