//! The self-test's own home, project and canaries, in a temp folder.

use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;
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
pub enum Place<'a> {
    HostCommand,
    /// With this `--isolation` and these other flags.
    Box(&'a str, &'a [&'a OsStr]),
}

impl Fixture {
    pub fn new(binary: PathBuf) -> io::Result<Self> {
        // Not TMPDIR: on macOS it leaves no room for a socket's name.
        let folder = tempfile::Builder::new().prefix("ralph-box").tempdir_in("/tmp")?;
        let root = folder.path().canonicalize()?;
        ["home/.ssh", "project", "outside"].iter().try_for_each(|name| std::fs::create_dir_all(root.join(name)))?;
        Ok(Self { binary, root, _folder: folder })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// The error is what the launcher said.
    pub fn starts(&self, isolation: &str) -> Result<(), String> {
        self.succeeds(Place::Box(isolation, &[]), "nothing", "-".as_ref()).map(drop)
    }

    pub fn succeeds(&self, place: Place<'_>, probe: &str, target: &OsStr) -> Result<bool, String> {
        verdict(&mut self.command(place, probe, target))
    }

    pub fn command(&self, place: Place<'_>, probe: &str, target: &OsStr) -> Command {
        let mut command = Command::new(&self.binary);
        if let Place::Box(isolation, flags) = place {
            command.args(["-q", "--isolation", isolation]).args(flags).arg("--").arg(&self.binary);
        }
        command.args(["doctor", "--probe", probe]).arg(target).current_dir(self.path("project")).stdin(Stdio::null());
        command.env_clear().env("HOME", self.path("home")).env("PATH", "/usr/bin:/bin");
        command
    }
}

/// Runs a probe, and returns whether it did what it tried.
pub fn verdict(command: &mut Command) -> Result<bool, String> {
    let output = command.output().map_err(|cause| format!("cannot start a probe: {cause}"))?;
    match String::from_utf8_lossy(&output.stdout).trim() {
        DONE => Ok(true),
        REFUSED => Ok(false),
        _ => {
            let complaint = String::from_utf8_lossy(&output.stderr);
            let complaint = complaint.lines().last().map(|line| line.trim_start_matches("ralph-box: ").to_owned());
            Err(complaint.unwrap_or_else(|| format!("the probe did not run ({})", output.status)))
        }
    }
}
