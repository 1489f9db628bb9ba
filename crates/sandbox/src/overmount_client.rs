//! The launcher's line to the part of init that mounts private copies of guarded files.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use policy::{CallResult, Mounter, Overmount};
use serde::{Deserialize, Serialize};
use sys::Channel;

use super::unless_gone;

#[derive(Serialize, Deserialize)]
pub enum GuardRequest {
    /// See [`Mounter::begin`].
    Begin {
        store: Option<OsString>,
        names: OsString,
        mounts: Vec<Overmount>,
        wants_reply: bool,
    },
    Mount(Overmount),
    /// To the [`super::Event::Call`] of this number.
    Answer(u64, CallResult),
}

#[derive(Serialize, Deserialize)]
pub enum Mounted {
    Now,
    /// The mount is there already, or nothing is there to mount over.
    Needless,
    Failed(String),
}

pub struct Overmounts(pub(super) Channel);

impl Mounter for Overmounts {
    fn begin(&self, store: Option<&Path>, names: OsString, mounts: Vec<Overmount>, waits: bool) -> io::Result<()> {
        let begin = GuardRequest::Begin { store: store.map(Into::into), names, mounts, wants_reply: waits };
        unless_gone(self.0.send_packed(&begin)).map_err(io::Error::other)?;
        if waits {
            let _ = self.0.receive::<Mounted>();
        }
        Ok(())
    }

    fn mount(&self, mount: Overmount) -> io::Result<bool> {
        match self.0.send_packed(&GuardRequest::Mount(mount)).and_then(|()| self.0.receive()) {
            Ok(Some((Mounted::Now, _))) => Ok(true),
            Ok(Some((Mounted::Failed(cause), _))) => Err(io::Error::other(cause)),
            Ok(Some((Mounted::Needless, _)) | None) | Err(_) => Ok(false),
        }
    }

    fn answer(&self, number: u64, result: CallResult) {
        let _ = self.0.send_packed(&GuardRequest::Answer(number, result));
    }
}
