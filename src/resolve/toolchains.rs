//! Grants read access to the command and the tools on PATH, and to the files that they need to run.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use policy::Origin;
use sys::disk::{self, FileType};

use super::builder::PolicyBuilder;
use super::host_command::find_program;
use crate::config::Layer;

struct Toolchains<'d, 'a> {
    builder: &'d mut PolicyBuilder<'a>,
    system: Vec<PathBuf>,
    shared: Vec<PathBuf>,
    seen: HashSet<PathBuf>,
}

pub fn add(builder: &mut PolicyBuilder<'_>, command: &[OsString]) {
    let host_env = builder.host_env;
    let set_by_user = builder.config.layers.iter().rev().find_map(|(_, layer)| layer.env.set.get("PATH"));
    let path = set_by_user.map(OsString::as_os_str).or(host_env.variable("PATH")).unwrap_or_default();
    let folders = std::env::split_paths(path).map(|folder| host_env.folder.join(folder));
    let folders: Vec<PathBuf> = folders.filter(|folder| !builder.is_on_windows(folder)).collect();

    let expand =
        |field: fn(&Layer) -> &Vec<PathBuf>| builder.config.list(field).filter_map(|path| host_env.expand(path));
    let system = expand(|layer| &layer.toolchains.system).collect();
    let shared = expand(|layer| &layer.toolchains.shared).map(|path| disk::resolve(&path).real).collect();
    let mut toolchains = Toolchains { builder, system, shared, seen: HashSet::new() };
    toolchains.managers(&folders);
    folders.iter().for_each(|folder| toolchains.path_folder(folder));

    let Some(program) = command.first().map(Path::new) else { return };
    if program.as_os_str().as_encoded_bytes().contains(&b'/') {
        toolchains.program(&host_env.folder.join(program));
    } else if let Some(found) = find_program(&folders, program) {
        toolchains.program(&found);
    }
}

impl Toolchains<'_, '_> {
    /// Grants the folders of each version manager that has a folder on PATH.
    fn managers(&mut self, folders: &[PathBuf]) {
        let host_env = self.builder.host_env;
        for (trigger, needs) in
            self.builder.config.list(|layer| &layer.toolchains.managers).filter_map(|paths| paths.split_first())
        {
            if host_env.expand(trigger).is_some_and(|trigger| folders.iter().any(|folder| folder.starts_with(&trigger)))
            {
                needs.iter().filter_map(|path| host_env.expand(path)).for_each(|path| self.grant(&path));
            }
        }
    }

    fn path_folder(&mut self, folder: &Path) {
        let Some(found) = self.builder.follow(folder).filter(|found| found.kind == Some(FileType::Directory)) else {
            return;
        };
        if self.is_shared(&found.real) && self.builder.files.unlisted(&found.real) && found.real != self.builder.root {
            let folder = self.builder.host_env.typed(folder);
            self.builder.warnings.push(format!(
                "{folder} is on PATH but holds more than tools, so it is hidden; to show it: --ro {folder}"
            ));
        } else {
            self.tool_folder(&found.real);
        }
    }

    /// Grants a folder of programs, its siblings, and the installations that its links lead to.
    fn tool_folder(&mut self, folder: &Path) {
        if self.system.iter().any(|system| folder.starts_with(system)) || !self.seen.insert(folder.to_owned()) {
            return;
        }
        if let Some(prefix) = folder.parent().filter(|_| self.builder.files.unlisted(folder)) {
            let config = self.builder.config;
            let mut markers = config.list(|layer| &layer.toolchains.markers).map(|marker| prefix.join(marker));
            if markers.any(|marker| disk::kind(&marker).is_some() && !self.builder.is_box_made(&marker)) {
                self.grant(prefix);
            }
            self.grant(folder);
            config.list(|layer| &layer.toolchains.siblings).for_each(|sibling| self.grant(&prefix.join(sibling)));
        }
        if self.builder.files.readable(folder) {
            disk::links_in(folder).for_each(|link| self.program(&link));
        }
    }

    /// Grants a program and the installation that it is part of.
    fn program(&mut self, path: &Path) {
        let Some(found) = self.builder.follow(path).filter(|found| found.kind == Some(FileType::RegularFile)) else {
            return;
        };
        let Some(folder) = found.real.parent().filter(|_| self.builder.files.unlisted(&found.real)) else { return };
        let in_bin = folder.ends_with("bin");
        if let Some(packages) = folder.ancestors().filter(|above| above.ends_with("node_modules")).last() {
            self.grant(packages);
        } else if in_bin {
            self.tool_folder(folder);
        }
        // If the program was reached through a link, its target is an installed tool, which needs the files around it.
        // A script that is run by its own path gets only itself.
        let is_linked = found.links.iter().any(|(link, _)| link.file_name() == path.file_name());
        let installation = if in_bin { folder.parent() } else { Some(folder) };
        if let Some(installation) = installation.filter(|folder| is_linked && self.is_installation(folder)) {
            self.grant(installation);
        }
        self.grant(&found.real);
    }

    /// Whether `folder` looks like one tool's installation, rather than a git checkout or a general folder like
    /// ~/Downloads.
    fn is_installation(&self, folder: &Path) -> bool {
        let hidden = folder.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        let general =
            !hidden && folder.parent().is_none_or(|parent| self.builder.host_env.real_home.starts_with(parent));
        !general
            && folder
                .ancestors()
                .take_while(|above| !self.is_shared(above))
                .all(|above| disk::kind(&above.join(".git")).is_none())
    }

    /// Whether `folder` is or contains a folder with much unrelated data, such as the home. It is never granted for a
    /// tool's sake.
    fn is_shared(&self, folder: &Path) -> bool {
        self.shared.iter().chain([&self.builder.root]).any(|shared| shared.starts_with(folder))
    }

    fn grant(&mut self, path: &Path) {
        if !self.is_shared(&disk::resolve(path).real) {
            self.builder.grant_read(path, Origin::Toolchain);
        }
    }
}
