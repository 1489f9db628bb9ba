//! The files through which an agent learns what was refused, and asks for a link to be opened. They are in the agent's
//! private folder, and last for one run. The box can change them, so nothing in them is trusted.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, test_kill_process};
use sys::disk;

/// The name of a run's notices is this, followed by the launcher's pid.
pub const NOTICES_PREFIX: &str = "ralph-box-notices-";
/// The box's `BROWSER`.
pub const OPENER: &str = "ralph-box-open";
const OPENER_SCRIPT: &str = r#"#!/bin/sh
printf '%s\n' "$1" >>"$RALPH_BOX_NOTICES.links" && echo "ralph-box: the link was offered to the user" >&2
"#;
const MAX_LINK_BYTES: usize = 2000;
const MAX_READ_BYTES: u64 = 64 << 10;

pub struct AgentFiles {
    path: PathBuf,
    notices: File,
    links: File,
}

impl AgentFiles {
    /// `folder` is where the host stores the agent's private folder.
    pub fn make(folder: &Path) -> io::Result<Self> {
        for (name, _) in disk::list(folder)? {
            // A launcher that was killed has left its files.
            let pid = name.to_str().and_then(|it| it.strip_prefix(NOTICES_PREFIX)?.split('.').next()?.parse().ok());
            if pid.filter(|pid| *pid > 0).and_then(Pid::from_raw).is_some_and(|pid| test_kill_process(pid).is_err()) {
                let _ = disk::remove(&folder.join(name));
            }
        }
        let opener = folder.join(OPENER);
        if !disk::read(&opener, disk::SMALL_FILE).is_ok_and(|now| now == OPENER_SCRIPT.as_bytes()) {
            disk::replace(&opener, OPENER_SCRIPT.as_bytes())?;
            disk::set_mode(&opener, Mode::RWXU)?;
        }
        let path = folder.join(format!("{NOTICES_PREFIX}{}", std::process::id()));
        let make = |path: &Path| {
            let _ = disk::remove(path);
            disk::open_file(path, OFlags::RDWR | OFlags::APPEND | OFlags::CREATE | OFlags::EXCL)
        };
        Ok(Self { notices: make(&path)?, links: make(&path.with_extension("links"))?, path })
    }

    pub fn tell(&self, line: &str) {
        let _ = writeln!(&self.notices, "{line}");
    }

    /// Returns the web links that have come since the last call.
    pub fn new_links(&self) -> Vec<String> {
        let mut bytes = Vec::new();
        let _ = (&self.links).take(MAX_READ_BYTES).read_to_end(&mut bytes);
        let is_link = |line: &&str| {
            ["https://", "http://"].iter().any(|scheme| line.starts_with(scheme))
                && line.len() <= MAX_LINK_BYTES
                && line.bytes().all(|byte| byte.is_ascii_graphic())
        };
        String::from_utf8_lossy(&bytes).lines().filter(is_link).map(String::from).collect()
    }

    pub fn remove(&self) {
        let _ = (disk::remove(&self.path), disk::remove(&self.path.with_extension("links")));
    }
}
