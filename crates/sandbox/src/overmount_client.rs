//! The launcher's side of the channel on which it asks init to mount private copies of guarded files.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use policy::{CallResult, Mounter, Overmount};
use serde::{Deserialize, Serialize};
use sys::Channel;

use super::ignore_disconnect;

#[derive(Serialize, Deserialize)]
pub enum OvermountRequest {
    /// See [`Mounter::begin`].
    Begin {
        store: Option<OsString>,
        names: OsString,
        mounts: Vec<Overmount>,
        wants_reply: bool,
    },
    Mount(Overmount),
    /// The answer to the [`super::Event::Call`] with this number.
    Answer(u64, CallResult),
}

#[derive(Serialize, Deserialize)]
pub enum MountReply {
    Mounted,
    /// The mount exists already, or there is no file to mount over.
    Unchanged,
    Failed(String),
}

pub struct OvermountClient(pub(super) Channel);

impl Mounter for OvermountClient {
    fn begin(&self, store: Option<&Path>, names: OsString, mounts: Vec<Overmount>, waits: bool) -> io::Result<()> {
        let begin = OvermountRequest::Begin { store: store.map(Into::into), names, mounts, wants_reply: waits };
        ignore_disconnect(self.0.send_packed(&begin)).map_err(io::Error::other)?;
        if waits {
            let _ = self.0.receive::<MountReply>();
        }
        Ok(())
    }

    fn mount(&self, mount: Overmount) -> io::Result<bool> {
        match self.0.send_packed(&OvermountRequest::Mount(mount)).and_then(|()| self.0.receive()) {
            Ok(Some((MountReply::Mounted, _))) => Ok(true),
            Ok(Some((MountReply::Failed(cause), _))) => Err(io::Error::other(cause)),
            Ok(Some((MountReply::Unchanged, _)) | None) | Err(_) => Ok(false),
        }
    }

    fn answer(&self, number: u64, result: CallResult) {
        let _ = self.0.send_packed(&OvermountRequest::Answer(number, result));
    }
}
