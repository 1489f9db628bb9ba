//! Writes a box's login file. It has stand-ins or, for an agent whose login can't stay outside, is kept in sync with the
//! host's file.
//!
//! A server that rotates tokens logs out whichever side misses a refresh, so a refresh on either side has to reach the
//! other.

use std::io;
use std::path::{Path, PathBuf};

use policy::Login;
use serde_json::Value;
use sys::disk;

use super::{Error, State, failed, make_folder};
use crate::login::StandInFile;

pub struct LoginSync {
    state: State,
    pub host: PathBuf,
    pub copy: PathBuf,
    /// The file with the content that both sides last shared. The box can't reach it.
    agreed: PathBuf,
    /// A backup of the host's file from before a box last replaced it.
    previous: PathBuf,
}

impl State {
    pub fn login(&self, login: &Login) -> LoginSync {
        let folder = login.copy.parent().unwrap_or(&login.copy);
        LoginSync {
            state: self.clone(),
            host: login.host.clone(),
            copy: login.copy.clone(),
            agreed: folder.with_extension("agreed"),
            previous: self.root.join("logins").join(format!("{}.previous", login.agent)),
        }
    }

    /// Gives a box its file of stand-ins, whatever an earlier box has done to it.
    pub fn put_stand_ins(&self, file: &StandInFile) -> Result<(), Error> {
        self.remove_real_copies(file)?;
        let marker = file.copy.parent().unwrap_or(&file.copy).with_extension("stand-ins");
        match &file.content {
            Some(content) if read(&file.copy).is_ok_and(|now| now.as_ref() == Some(content)) => Ok(()),
            Some(content) => {
                // Without this, a launcher that syncs would take the stand-ins for a refresh, and give them to the host.
                self.sync_of(file, file.copy.clone()).forget()?;
                disk::remove_tree(&file.copy);
                disk::replace(&marker, b"")
                    .and_then(|()| disk::replace(&file.copy, content))
                    .map_err(failed(&file.copy))
            }
            // The user has logged out. A login that was made inside the box has no marker, and stays.
            None => {
                let _ = disk::remove(&marker).and_then(|()| disk::remove(&file.copy));
                Ok(())
            }
        }
    }

    /// Removes, in every project, the copies of this login that the first release made. It is done once for each agent.
    fn remove_real_copies(&self, file: &StandInFile) -> Result<(), Error> {
        let (folder, name) = (self.root.join("logins"), file.copy.file_name().unwrap_or_default());
        let done = folder.join(format!("{}.outside", file.agent));
        if done.exists() {
            return Ok(());
        }
        let projects = self.projects();
        for place in
            projects.iter().flat_map(|it| it.copy_folders().into_iter().map(|copy| copy.state).chain([it.clone()]))
        {
            let sync = self.sync_of(file, place.agent(&file.agent, false, 0).join(name));
            sync.forget()?;
            let _ = disk::remove(&sync.previous);
        }
        make_folder(&folder).and_then(|()| disk::replace(&done, b"").map_err(failed(&done)))
    }

    fn sync_of(&self, file: &StandInFile, copy: PathBuf) -> LoginSync {
        self.login(&Login { agent: file.agent.clone(), host: file.host.clone(), copy })
    }
}

impl LoginSync {
    /// Copies a change from either side to the other. Returns false if the box's copy has changed in a way that is not
    /// a token refresh. The copy is then left alone, since it may be half written.
    pub fn sync(&self) -> Result<bool, Error> {
        let _lock = self.state.lock()?;
        let agreed = read(&self.agreed)?;
        let Some(host) = read(&self.host)? else {
            // The host has logged out, so remove the copy. A login that was made inside the box, and never synced,
            // stays.
            return agreed.map_or(Ok(true), |_| self.remove_copy().map(|()| true));
        };
        // The host's file may be half written, so wait until it parses.
        let Ok(old) = serde_json::from_slice::<Value>(&host) else { return Ok(true) };
        if agreed.as_ref() != Some(&host) {
            return self.agree(&host, None).map(|()| true);
        }
        let copy = read(&self.copy).ok().flatten().unwrap_or_default();
        if copy == host {
            return Ok(true);
        }
        let Some(new) = refreshed(&old, &copy) else { return Ok(false) };
        make_folder(self.previous.parent().unwrap_or(&self.previous))?;
        disk::replace(&self.previous, &host).map_err(failed(&self.previous))?;
        let holds = |expected: &[u8]| read(&self.host).is_ok_and(|now| now.as_deref() == Some(expected));
        disk::replace_if(&self.host, &new, || holds(&host)).map_err(failed(&self.host))?;
        if holds(&new) {
            self.agree(&new, Some(&copy))?;
        }
        Ok(true)
    }

    /// Replaces the box's copy with the host's file.
    pub fn reset(&self) -> Result<(), Error> {
        self.forget()?;
        self.sync().map(drop)
    }

    /// Removes the box's copy, if it came from the host.
    pub fn forget(&self) -> Result<(), Error> {
        let _lock = self.state.lock()?;
        read(&self.agreed)?.map_or(Ok(()), |_| self.remove_copy())
    }

    fn remove_copy(&self) -> Result<(), Error> {
        let _ = disk::remove(&self.copy);
        disk::remove(&self.agreed).map_err(failed(&self.agreed))
    }

    /// Writes `content` to the copy, unless `copy_holds` shows that it is there already, and records it as synced.
    fn agree(&self, content: &[u8], copy_holds: Option<&[u8]>) -> Result<(), Error> {
        if copy_holds != Some(content) {
            disk::replace(&self.copy, content).map_err(failed(&self.copy))?;
        }
        disk::replace(&self.agreed, content).map_err(failed(&self.agreed))
    }
}

fn read(path: &Path) -> Result<Option<Vec<u8>>, Error> {
    match disk::read(path, disk::SMALL_FILE) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(failed(path)),
    }
}

/// Returns the new content for the host's file, or `None` if `copy` is not a token refresh of it. A refresh has the
/// same top-level keys, and only changes values.
fn refreshed(old: &Value, copy: &[u8]) -> Option<Vec<u8>> {
    let new: Value = serde_json::from_slice(copy).ok()?;
    let kept = with_keys_of(old, &new)
        .filter(|_| old.as_object().map(|keys| keys.len()) == new.as_object().map(|keys| keys.len()))?;
    if kept == new { Some(copy.to_vec()) } else { serde_json::to_vec(&kept).ok() }
}

/// Returns `new` without the keys that `old` lacks, or `None` if `new` drops a value, empties it or changes its type.
/// Extra keys are left out instead of refused, because a newer agent may add a field beside its token.
fn with_keys_of(old: &Value, new: &Value) -> Option<Value> {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => old
            .iter()
            .map(|(key, value)| Some((key.clone(), with_keys_of(value, new.get(key)?)?)))
            .collect::<Option<_>>()
            .map(Value::Object),
        (Value::String(old), Value::String(new)) if new.is_empty() && !old.is_empty() => None,
        (Value::Null, Value::Object(_)) => None,
        _ => (old.is_null() || std::mem::discriminant(old) == std::mem::discriminant(new)).then(|| new.clone()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_new_values_for_the_same_keys_count_as_a_refresh() {
        let old = serde_json::json!({"login": {"token": "a", "plan": null}});
        let after = |copy: &str| refreshed(&old, copy.as_bytes()).map(|bytes| String::from_utf8(bytes).unwrap());
        let refresh = r#"{"login":{"token":"b","plan":"max"}}"#;
        assert_eq!(after(refresh).as_deref(), Some(refresh));
        assert_eq!(after(r#"{"login":{"token":"b","plan":"max","run":"x"}}"#).as_deref(), Some(refresh));
        for copy in [
            "",
            "{}",
            r#"{"login":{"token":"b""#,
            r#"{"login":{"plan":null}}"#,
            r#"{"login":{"token":"","plan":null}}"#,
            r#"{"login":{"token":null,"plan":null}}"#,
            r#"{"login":{"token":"b","plan":null},"run":"x"}"#,
        ] {
            assert_eq!(after(copy), None, "{copy}");
        }
    }
}
