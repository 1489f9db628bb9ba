//! Grants what the user's tools keep in the home and is no secret, and the links by which the user reaches the project.

use std::path::{Path, PathBuf};

use policy::Origin;
use sys::disk::{self, FileType};

use super::agents::settings_tokens;
use super::builder::PolicyBuilder;
use crate::config::schema::ToolStore;

/// The limit on the mounts that one store adds to a launch.
const MAX_STORE_FOLDERS: usize = 200;
const MAX_STORE_LIST_SIZE: u64 = 8 << 20;

pub fn add(builder: &mut PolicyBuilder<'_>) {
    let (config, host_env) = (builder.config, builder.host_env);
    for (written, origin) in config.sourced(|layer| &layer.toolchains.settings) {
        let (written, names) = policy::split_glob(written);
        let Some(path) = host_env.expand(&written).filter(|path| path.exists()) else { continue };
        matching(&path, &names).iter().for_each(|path| grant_unless_token(builder, path, origin, ""));
        // The XDG variables are not passed in, so the tool looks in the default place.
        let default = host_env.default_place(&written).filter(|default| !default.exists());
        builder.files.links.extend(default.map(|default| (default, disk::resolve(&path).real)));
    }
    let is_there = |path: &PathBuf| host_env.expand(path).is_some_and(|path| path.exists());
    let groups = config.list(|layer| &layer.toolchains.variables).filter(|group| group.with.iter().any(is_there));
    let is_denied = |name: &String| config.list(|layer| &layer.env.deny).any(|denied| denied.matches(name));
    let variables = groups.flat_map(|group| &group.set).filter(|(name, _)| !is_denied(name));
    builder.env.extend(variables.map(|(name, value)| (name.into(), value.into())));
    config.list(|layer| &layer.toolchains.stores).for_each(|store| _ = add_store(builder, store));
    add_links_to_project(builder);
}

/// Returns the entries of the folder `path` that match the glob `names`, or `path` itself if there is no glob.
fn matching(path: &Path, names: &Path) -> Vec<PathBuf> {
    if names.as_os_str().is_empty() {
        return vec![path.to_owned()];
    }
    let glob = globset::Glob::new(&names.to_string_lossy()).map(|glob| glob.compile_matcher());
    let entries = path.read_dir().into_iter().flatten().flatten();
    entries.filter(|it| glob.as_ref().is_ok_and(|glob| glob.is_match(it.file_name()))).map(|it| it.path()).collect()
}

/// `effect` is what the user should know of a file that stays hidden, worded to follow a comma.
pub fn grant_unless_token(builder: &mut PolicyBuilder<'_>, path: &Path, origin: Origin, effect: &str) {
    let found = disk::resolve(path);
    let text = match found.kind {
        _ if !builder.files.unlisted(&found.real) => Vec::new(),
        Some(FileType::Directory) => Vec::new(),
        _ => match disk::read(&found.real, disk::SMALL_FILE) {
            Ok(text) => text,
            Err(_) => return,
        },
    };
    if settings_tokens::within(&String::from_utf8_lossy(&text)).is_empty() {
        return builder.grant_read(path, origin);
    }
    let path = builder.host_env.typed(path);
    let notice = format!("hid {path}, as it seems to hold a token{effect}; move the token out, or add: --ro {path}");
    builder.agent.one_time_notices.push(notice);
}

fn add_store(builder: &mut PolicyBuilder<'_>, store: &ToolStore) -> Option<()> {
    disk::kind(&builder.root.join(&store.marker))?;
    let host_env = builder.host_env;
    let folder = store.from.iter().find_map(|path| builder.follow(&host_env.expand(path)?))?.real;
    let list = folder.join(store.list.file_name()?);
    let content = disk::read(&list, MAX_STORE_LIST_SIZE).ok().filter(|_| builder.files.unlisted(&list))?;
    let mut installed = disk::list(&folder).ok()?;
    installed.retain(|(_, kind)| *kind == FileType::Directory);
    let home = builder.private.iter_mut().find(|private| private.variable.as_deref() == Some("HOME"));
    home.filter(|_| installed.len() <= MAX_STORE_FOLDERS)?.seeds.push((store.list.clone(), content));
    installed.iter().for_each(|(name, _)| builder.grant_read(&folder.join(name), Origin::Toolchain));
    Some(())
}

/// Scripts and virtual environments hold the path that the user typed. A link opens nothing that no rule grants.
fn add_links_to_project(builder: &mut PolicyBuilder<'_>) {
    let host_env = builder.host_env;
    let typed =
        host_env.variable("PWD").map(PathBuf::from).filter(|path| path.is_absolute() && *path != host_env.folder);
    for found in typed.into_iter().chain(disk::links_in(&host_env.real_home)).map(|path| disk::resolve(&path)) {
        let is_on_the_way = builder.root.starts_with(&found.real) || found.real.starts_with(&builder.root);
        if is_on_the_way && found.kind == Some(FileType::Directory) && builder.planted_link(&found).is_none() {
            builder.files.links.extend(found.links);
        }
    }
}
