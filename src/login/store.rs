//! Where the host keeps a login: in a file, or in an item of the keychain of macOS, which Apple's `security` reaches.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use project::records::stored::StoredPath;
use serde::{Deserialize, Serialize};
use sys::disk;

/// The exit status of `security` for an item that does not exist.
const NO_SUCH_ITEM: i32 = 44;
/// `security -i` cuts a longer command in two.
const MAX_COMMAND_LENGTH: usize = 4000;

#[derive(Clone, Serialize, Deserialize)]
pub enum Store {
    File(StoredPath),
    Keychain(KeychainItem),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct KeychainItem {
    /// The path of `security`.
    pub program: StoredPath,
    /// The user's home, in which `security` finds the keychains.
    pub home: StoredPath,
    pub service: String,
    pub account: String,
}

impl Store {
    /// Fails with `NotFound` if there is no login.
    pub fn read(&self) -> io::Result<Vec<u8>> {
        match self {
            Self::File(path) => disk::read(&PathBuf::from(path.clone()), disk::SMALL_FILE),
            Self::Keychain(item) => item.read(),
        }
    }

    pub fn write(&self, content: &[u8]) -> io::Result<()> {
        match self {
            Self::File(path) => disk::replace(&PathBuf::from(path.clone()), content),
            Self::Keychain(item) => item.write(content),
        }
    }

    /// Fails unless a login somewhat larger than the present one could be saved. It leaves the content as it is.
    pub fn check_writable(&self) -> io::Result<()> {
        let content = self.read()?;
        match self {
            Self::File(path) => disk::replace_if(&PathBuf::from(path.clone()), &content.repeat(2), || false),
            // The agent may save the item at any time, so the trial uses another one.
            Self::Keychain(item) => {
                let trial = KeychainItem { service: format!("{} (ralph-box's trial)", item.service), ..item.clone() };
                let outcome = trial.write(&b"x".repeat(content.len() * 2));
                let _ = trial.run(&["delete-generic-password", "-a", &trial.account, "-s", &trial.service], "");
                outcome
            }
        }
    }
}

impl std::fmt::Display for Store {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::File(path) => PathBuf::from(path.clone()).display().fmt(out),
            Self::Keychain(item) => write!(out, "the keychain's item \"{}\"", item.service),
        }
    }
}

impl KeychainItem {
    fn read(&self) -> io::Result<Vec<u8>> {
        let output = self.run(&["find-generic-password", "-a", &self.account, "-s", &self.service, "-w"], "")?;
        match output.status.code() {
            // It prints a value in hexadecimal unless that is plain ASCII.
            Some(0) => {
                Ok(hex::decode(output.stdout.trim_ascii()).unwrap_or_else(|_| output.stdout.trim_ascii().into()))
            }
            Some(NO_SUCH_ITEM) => Err(io::ErrorKind::NotFound.into()),
            _ => Err(io::Error::other("the keychain is locked; to unlock it: security unlock-keychain")),
        }
    }

    fn write(&self, content: &[u8]) -> io::Result<()> {
        let value = hex::encode(content);
        let words = ["add-generic-password", "-U", "-a", &self.account, "-s", &self.service, "-X", &value];
        let command = words.map(|word| format!("\"{}\"", word.replace('\\', r"\\").replace('"', "\\\""))).join(" ");
        // Standard input keeps the value out of the list of processes. A longer value has no other way in.
        let fits = command.len() <= MAX_COMMAND_LENGTH;
        if fits { self.run(&["-i"], &format!("{command}\n")) } else { self.run(&words, "") }?;
        if self.read()? == content { Ok(()) } else { Err(io::Error::other("the keychain did not keep it")) }
    }

    fn run(&self, arguments: &[&str], input: &str) -> io::Result<Output> {
        let mut command = Command::new(PathBuf::from(self.program.clone()));
        command.args(arguments).env_clear().env("HOME", PathBuf::from(self.home.clone())).current_dir("/");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        child.stdin.take().map(|mut pipe| pipe.write_all(input.as_bytes())).transpose()?;
        child.wait_with_output()
    }
}
