//! `ralph-box init`: writes a first `.ralph-box.toml` for a project.

mod detect;
mod learn;
mod toml_writer;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::Parser;
use policy::Origin;

use self::detect::{Findings, Remote};
use self::toml_writer::{TomlTable, TomlWriter};
use super::say;
use crate::config::import::{self, Imported};
use crate::config::{Config, Document, Layer, PROJECT_FILE};
use crate::resolve::HostEnv;

const LOOP_FILES: [(&str, &str); 2] =
    [("PROMPT.md", include_str!("prompt.txt")), ("PLAN.md", include_str!("plan.txt"))];
const SERVERS: &str = include_str!("servers.toml");

/// Writes a .ralph-box.toml for this project, for you to read and trust.
#[derive(Parser)]
#[command(name = "ralph-box init")]
pub struct Arguments {
    /// Import the paths and hosts from srt's settings, or from the `sandbox` block of Claude Code's settings
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// First run the install command in a box with public hosts open and no secrets, and list the hosts that it uses
    #[arg(long)]
    learn: bool,
    /// Also write a PROMPT.md and a PLAN.md for a loop; files that are there already are kept
    #[arg(long = "loop")]
    with_loop: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is there already; edit it, or remove it and run this again")]
    Exists(String),
    #[error("{0} is your home folder or contains it; run this in a project's folder")]
    AtHome(String),
    #[error("cannot write {path}: {cause}; check that you can write its folder")]
    Write { path: String, cause: io::Error },
    #[error("found no lockfile or manifest, so there is no install command to learn from; leave out --learn")]
    NothingToLearn,
    #[error("`{0}` failed in the box, so no configuration was written; fix it, or leave out --learn")]
    Install(String),
}

pub fn run(arguments: &Arguments) -> Result<u8, super::Error> {
    let here = HostEnv::read()?;
    let host_env = HostEnv { folder: here.project_root(), ..here.clone() };
    if host_env.real_home.starts_with(&host_env.folder) {
        return Err(Error::AtHome(host_env.folder.display().to_string()).into());
    }
    let path = host_env.folder.join(PROJECT_FILE);
    match path.symlink_metadata() {
        Err(_) => write_project_file(arguments, &here, &host_env, &path)?,
        Ok(_) if arguments.with_loop && !arguments.learn && arguments.from.is_none() => {}
        Ok(_) => return Err(Error::Exists(here.typed(&path)).into()),
    }
    if arguments.with_loop {
        write_loop_files(&here)?;
    }
    Ok(0)
}

/// These go into the current folder, where a loop looks for its prompt.
fn write_loop_files(here: &HostEnv) -> Result<(), Error> {
    for (name, text) in LOOP_FILES {
        match create(&here.folder.join(name), text) {
            Ok(()) => say(format_args!("Wrote {name}")),
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                say(format_args!("Kept {name}, which is there already"))
            }
            Err(cause) => return Err(Error::Write { path: name.into(), cause }),
        }
    }
    say("Put your tasks in PLAN.md. Then run, with your own check and agent:");
    say("  ralph-box loop --plan PLAN.md --check 'npm test' -- claude");
    Ok(())
}

/// `host_env` is that of the project's root, and `here` that of the current folder.
fn write_project_file(
    arguments: &Arguments,
    here: &HostEnv,
    host_env: &HostEnv,
    path: &Path,
) -> Result<(), super::Error> {
    let imported = arguments.from.as_deref().map(import::convert).transpose()?.unwrap_or_default();
    let findings = detect::findings(host_env)?;
    let flags = Layer { profiles: findings.stacks.clone(), ..Layer::default() };
    let config = Config::load(&host_env.config_paths(), "".as_ref(), flags)?;

    let mut writer = base_file(&findings, &imported);
    let mut left_out = imported.left_out;
    let mut allow = |table: &mut TomlTable, comment: &str, mut hosts: Vec<String>| {
        // Leave out the hosts that a ceiling forbids, or every run with this file would be refused.
        hosts.retain(|host| {
            let refusal = host.parse().ok().and_then(|rule| config.check_host(&rule, Origin::FLAG).err());
            refusal.map(|_| left_out.push(format!("{host} (a ceiling does not permit it)"))).is_none()
        });
        table.list("allow", comment, &hosts);
    };
    if let Some(Remote::Web(host)) = &findings.remote {
        allow(writer.table("network"), "The git remote. The box can also send data there.", vec![host.clone()]);
    }
    allow(writer.table("network"), "Imported.", imported.allow);
    if arguments.learn {
        let denials = Document::new(path, writer.to_string()).tightening_layer()?;
        for (command, hosts) in learn::hosts(host_env, &config, denials, &findings.installs)? {
            allow(writer.table("setup"), &format!("Used by `{command}`."), hosts);
        }
    }
    writer.table("network").example("allow", &["example.com"]);

    let text = writer.to_string() + &suggestions(&findings);
    Document::new(path, text.clone()).layer()?;
    create(path, &text).map_err(|cause| Error::Write { path: here.typed(path), cause })?;
    left_out.iter().for_each(|entry| say(format_args!("Left out: {entry}")));
    let stacks = match findings.stacks.as_slice() {
        [] => "with no profile, since no supported language was found".into(),
        stacks => format!("for {}", stacks.join(", ")),
    };
    say(format_args!("Wrote {} {stacks}. Read it, then run: ralph-box trust", here.typed(path)));
    Ok(())
}

/// Returns the content of the file, except for the allowed hosts, which the caller adds.
fn base_file(findings: &Findings, imported: &Imported) -> TomlWriter {
    let mut writer = TomlWriter::default();
    let top = writer.table("");
    top.comment("What a box may do in this project. After each change, run: ralph-box trust");
    for agent in &findings.agents {
        top.comment(&format!("`ralph-box -- {agent}` adds that agent's hosts and login by itself."));
    }
    top.value("version", 1);
    top.list(
        "profiles",
        "Each profile grants a language's toolchains, and allows the package registry that you use.",
        &findings.stacks,
    );

    let files = writer.table("filesystem");
    files.list("deny", "", &imported.deny);
    files.list("read_only", "", &imported.read_only);
    files.list("read_write", "", &imported.read_write);
    files.example("deny", &["private"]);
    files.example("read_only", &["~/datasets"]);

    let network = writer.table("network");
    if let Some(Remote::Ssh(host)) = &findings.remote {
        network.comment(&format!(
            "The git remote uses ssh. To use it inside, allow \"{host}\" and grant a key with `auth`."
        ));
    }
    network.list("block", "", &imported.block);

    if !findings.installs.is_empty() {
        let setup = writer.table("setup");
        setup.comment("Runs once before a loop. Hosts that are allowed here are open to no other box.");
        setup.value("run", findings.installs.join(" && "));
    }
    writer
}

/// Returns commented-out `[services]` tables for the servers that the project may need.
fn suggestions(findings: &Findings) -> String {
    let known: BTreeMap<String, String> = toml::from_str(SERVERS).unwrap_or_default();
    let commented = |table: &String| table.lines().fold("\n".to_owned(), |text, line| format!("{text}# {line}\n"));
    findings.servers.iter().filter_map(|name| known.get(name)).map(commented).collect()
}

/// Creates the file. It fails if anything exists at `path`, even a dangling link.
fn create(path: &Path, text: &str) -> io::Result<()> {
    File::create_new(path)?.write_all(text.as_bytes()).inspect_err(|_| drop(std::fs::remove_file(path)))
}
