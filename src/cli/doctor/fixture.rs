//! The temporary home and project in which the self-test runs its probes.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::probes::{DONE, REFUSED};

pub struct Fixture {
    binary: PathBuf,
    root: PathBuf,
    _folder: TempDir,
}

/// Where a probe runs.
#[derive(Clone, Copy)]
pub enum Location<'a> {
    Host,
    /// In a box, with this value for `--isolation` and these other flags.
    Box(&'a str, &'a [&'a OsStr]),
}

impl Fixture {
    pub fn new(binary: PathBuf) -> io::Result<Self> {
        // This avoids TMPDIR, which on macOS is too long to hold the path of a Unix socket.
        let folder = tempfile::Builder::new().prefix("ralph-box").tempdir_in("/tmp")?;
        let root = folder.path().canonicalize()?;
        ["home/.ssh", "project", "outside"].iter().try_for_each(|name| std::fs::create_dir_all(root.join(name)))?;
        Ok(Self { binary, root, _folder: folder })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// Starts a box that does nothing. The error is the launcher's message.
    pub fn try_start(&self, isolation: &str) -> Result<(), String> {
        self.succeeds(Location::Box(isolation, &[]), "nothing", "-".as_ref()).map(drop)
    }

    pub fn succeeds(&self, location: Location<'_>, probe: &str, target: &OsStr) -> Result<bool, String> {
        run_probe(&mut self.command(location, probe, target))
    }

    pub fn command(&self, location: Location<'_>, probe: &str, target: &OsStr) -> Command {
        let mut command = self.program(location, &self.binary);
        command.args(["doctor", "--probe", probe]).arg(target);
        command
    }

    pub fn program(&self, location: Location<'_>, program: &Path) -> Command {
        let mut command = Command::new(if let Location::Host = location { program } else { &self.binary });
        if let Location::Box(isolation, flags) = location {
            command.args(["-q", "--isolation", isolation]).args(flags).arg("--").arg(program);
        }
        command.current_dir(self.path("project")).stdin(Stdio::null());
        command.env_clear().env("HOME", self.path("home")).env("PATH", "/usr/bin:/bin");
        command
    }
}

/// Runs a probe, and returns whether its action succeeded. It is an error if the probe did not run at all.
pub fn run_probe(command: &mut Command) -> Result<bool, String> {
    let output = command.output().map_err(|cause| format!("cannot start a probe: {cause}"))?;
    match String::from_utf8_lossy(&output.stdout).trim() {
        DONE => Ok(true),
        REFUSED => Ok(false),
        _ => {
            let stderr = String::from_utf8_lossy(&output.stderr);
            let stderr = stderr.lines().last().map(|line| line.trim_start_matches("ralph-box: ").to_owned());
            Err(stderr.unwrap_or_else(|| format!("the probe did not run ({})", output.status)))
        }
    }
}
