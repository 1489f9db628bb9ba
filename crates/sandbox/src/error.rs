//! The errors of planning and starting a box.

use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;

use crate::UsernsError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {step}: {cause}; run `ralph-box doctor` to see what this machine supports")]
    Setup { step: &'static str, cause: io::Error },
    #[error("cannot set up {} in the box: {cause}; check that you can reach it and that user namespaces may mount", path.display())]
    Mount { path: PathBuf, cause: io::Error },
    #[error("cannot apply {layer}: {cause}; check that nothing around ralph-box forbids it")]
    Confine { layer: &'static str, cause: Box<dyn std::error::Error + Send + Sync> },
    #[error("cannot start in {}: {cause}; start in a folder that you own", path.display())]
    Folder { path: PathBuf, cause: io::Error },
    #[error("namespaces are forbidden here ({cause}); for full isolation{userns_error}")]
    Forbidden { userns_error: UsernsError, cause: String },
    #[error("the landlock backend can't keep the promise of {promise}: {cause}")]
    LandlockUnusable { promise: &'static str, cause: &'static str },
    #[error("the landlock backend can't enforce {flag} {} inside a writable folder; leave it out, or use --isolation full", path.display())]
    Unenforceable { flag: &'static str, path: PathBuf },
    #[error(
        "--trace and the landlock backend need the one seccomp listener that a process can have, and another program has it; under WSL2, set networkingMode=nat in .wslconfig"
    )]
    ListenerTaken,
    #[error("that isolation is not available on this system; leave out --isolation")]
    Unavailable,
    #[error("{0} needs {1}; leave it out")]
    Requires(&'static str, &'static str),
    #[error(
        "macOS refused the box's profile ({0}); run outside any other sandbox, or report it with `ralph-box doctor`"
    )]
    Rejected(String),
    #[error(transparent)]
    Seatbelt(#[from] ProfileError),
    #[error("a folder as standard input or output would lead out of the box; redirect a file or a pipe")]
    FolderAsStream,
    #[error(
        "{0}: command not found in the box; check its name and `#!` line, grant it with --ro, or use -c for shell text"
    )]
    NotFound(String),
    #[error("cannot run {program}: {cause}; check that it is an executable file")]
    NotExecutable { program: String, cause: io::Error },
    #[error("the box's first process ended unexpectedly; run the command again")]
    Disconnected,
    /// Another of these errors, which occurred in init or in the command's process and was sent to the launcher.
    #[error("{message}")]
    Reported { status: u8, message: String },
}

impl Error {
    pub fn from_exec(program: &OsStr, cause: io::Error) -> Self {
        let program = program.to_string_lossy().into_owned();
        match cause.kind() {
            io::ErrorKind::NotFound => Self::NotFound(program),
            _ => Self::NotExecutable { program, cause },
        }
    }

    pub fn status(&self) -> u8 {
        match self {
            Self::NotExecutable { .. } => 126,
            Self::NotFound(_) => 127,
            Self::Reported { status, .. } => *status,
            _ => 125,
        }
    }
}

/// Why a policy can't be written as a Seatbelt profile.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProfileError {
    #[error("cannot write a Seatbelt rule for {0:?}: it is not a plain absolute path; give it with no `..` or NUL")]
    NotCanonical(PathBuf),
    #[error("cannot write a Seatbelt rule for {0:?}: it is over {1} bytes long; shorten or move it")]
    TooLong(PathBuf, usize),
    #[error("cannot grant {0:?}: it holds every user's files under a second name; grant a folder inside it")]
    DataVolume(PathBuf),
    #[error("cannot write a Seatbelt rule for port 0; give a port from 1 to 65535")]
    PortZero,
}

/// Returns a function for `map_err` that names the step that failed. `step` follows the word "cannot".
pub fn failed<E: Into<io::Error>>(step: &'static str) -> impl FnOnce(E) -> Error {
    move |cause| Error::Setup { step, cause: cause.into() }
}
