//! What a test needs from the machine, and where that is found.

use std::env;
use std::path::{Path, PathBuf};

/// Tools are looked for only here, because a test can't see the real home or the version managers in it.
pub const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Cargo,
    Claude,
    Curl,
    Git,
    /// The mock hosts of `support::mocks`.
    Hosts,
    Node,
    /// A program in the system's folders.
    Program(&'static str),
    Python,
    Strace,
    Tmux,
    /// A program that scripts/tools installs. The fields are its folder in target/tools, the subfolder that holds the
    /// program, and the program's name.
    Tool(&'static str, &'static str, &'static str),
}

/// A tool outside the system's folders, which must be bind-mounted into the test's namespace.
pub struct Installation {
    pub folder: PathBuf,
    /// The folder beneath it that goes on `PATH`.
    pub bin: &'static str,
    pub program: &'static str,
}

impl Need {
    fn programs(self) -> &'static [&'static str] {
        match self {
            Need::Cargo | Need::Claude | Need::Program(_) | Need::Tool(..) => &[],
            Need::Curl => &["curl"],
            Need::Git => &["git"],
            Need::Hosts => &["openssl", "python3"],
            Need::Node => &["node"],
            Need::Python => &["python3"],
            Need::Strace => &["strace"],
            Need::Tmux => &["tmux", "bash"],
        }
    }

    pub fn installation(self) -> Option<Installation> {
        match self {
            Need::Cargo => Some(Installation {
                folder: Path::new(env!("CARGO")).ancestors().nth(2)?.into(),
                bin: "bin",
                program: "cargo",
            }),
            Need::Claude => Some(Installation {
                folder: Path::new(env!("CARGO_MANIFEST_DIR")).join("target/tools"),
                bin: "node_modules/.bin",
                program: "claude",
            }),
            Need::Tool(folder, bin, program) => Some(Installation {
                folder: Path::new(env!("CARGO_MANIFEST_DIR")).join("target/tools").join(folder),
                bin,
                program,
            }),
            _ => None,
        }
    }

    pub fn missing_program(self) -> Option<&'static str> {
        if let Need::Program(name) = self {
            return first_missing(&[name]);
        }
        match self.installation() {
            Some(it) => (!it.folder.join(it.bin).join(it.program).exists()).then_some(it.program),
            None => first_missing(self.programs()),
        }
    }
}

pub fn first_missing(programs: &[&'static str]) -> Option<&'static str> {
    let installed = |name| env::split_paths(SYSTEM_PATH).any(|dir| dir.join(name).exists());
    programs.iter().copied().find(|name| !installed(*name))
}
