//! The user's git configuration, and the settings that the box lays over it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use policy::{GitMasks, GitSetup, Host, Network, Origin, Tier, Tracked};
use project::git::{Config, Indexes, Repository};
use sys::disk;

use super::builder::PolicyBuilder;

/// The keys that name a file which git reads, each with the name of its default in git's XDG folder.
const NAMED_FILES: [(&str, &str); 2] = [("core.excludesfile", "ignore"), ("core.attributesfile", "attributes")];
/// From the home.
const GLOBAL_CONFIGS: [&str; 2] = [".gitconfig", ".config/git/config"];
/// Git's usual system-wide file.
const SYSTEM_CONFIG: &str = "/etc/gitconfig";
/// With more folders above protected paths than this, those that are no repository yet share one set of masks.
const MOST_OWN_MASKS: usize = 32;

pub struct UserGit {
    /// The system's and the user's.
    pub config: Config,
    /// The repository's own, without its includes.
    own: Config,
    /// The files that it is read from, whether or not they exist.
    pub sources: Vec<PathBuf>,
    /// The excludes file and the attributes file.
    named: [PathBuf; 2],
}

pub fn grant_user_config(builder: &mut PolicyBuilder<'_>) -> UserGit {
    let host_env = builder.host_env;
    let home = &host_env.home;
    let folder = host_env.expand("$XDG_CONFIG_HOME/git".as_ref()).unwrap_or_default();
    let (config, used, unused) = read_user_config(builder, &folder);
    let named =
        NAMED_FILES.map(|(key, default)| config.paths(key, home, home).pop().unwrap_or_else(|| folder.join(default)));
    let templates = config.paths("commit.template", home, home);
    for file in used.iter().chain(&named).chain(&templates).filter(|file| file.is_file()) {
        if copy_into_home(builder, file).is_none() {
            builder.show(file, Origin::Git);
        }
    }
    // A relative one is in the project.
    for hooks in config.paths("core.hookspath", "".as_ref(), home).iter().filter(|hooks| hooks.is_absolute()) {
        builder.show(hooks, Origin::Git);
    }
    // The XDG variables don't pass in, so git looks in the default place.
    if folder != home.join(".config/git") && folder.is_dir() {
        builder.files.links.insert(host_env.real_home.join(".config/git"), folder);
    }
    let own = builder.repository.as_ref().map(|repository| Config::read(&repository.common_dir.join("config")));
    UserGit { config, own: own.unwrap_or_default(), sources: [used, unused].concat(), named }
}

/// Gives the box's home a copy of `file`, if that is one that `git config --global` writes and no rule names it.
fn copy_into_home(builder: &mut PolicyBuilder<'_>, file: &Path) -> Option<()> {
    let name = file
        .strip_prefix(&builder.host_env.home)
        .ok()
        .filter(|name| GLOBAL_CONFIGS.iter().any(|it| *name == Path::new(it)))?;
    let found = disk::resolve(file);
    let is_free = |path: &Path| builder.files.unlisted(path) && builder.files.rule_on(path).is_none();
    let place = builder.host_env.real_home.join(name);
    (builder.planted_link(&found).is_none() && is_free(&found.real) && is_free(&place)).then_some(())?;
    let stored = builder.project.home();
    let home = builder.private.iter_mut().find(|private| private.stored == stored)?;
    home.seeds.push((name.to_owned(), disk::read(&found.real, disk::SMALL_FILE).ok()?));
    Some(())
}

/// Reads the files that git outside reads, and points git in the box at the same ones. Returns them, and then those
/// that a variable turns off: git in another shell still reads these, so they and their hooks need guards too.
fn read_user_config(builder: &mut PolicyBuilder<'_>, xdg_folder: &Path) -> (Config, Vec<PathBuf>, Vec<PathBuf>) {
    let (host_env, home) = (builder.host_env, &builder.host_env.home);
    let no_system = host_env.variable("GIT_CONFIG_NOSYSTEM");
    builder.env.extend(no_system.map(|value| ("GIT_CONFIG_NOSYSTEM".into(), value.into())));
    let is_false = |value: &OsStr| ["0", "false", "no", "off"].iter().any(|word| value.eq_ignore_ascii_case(word));
    let (mut on, mut off) = (Vec::new(), Vec::new());
    for (name, mut files, is_on) in [
        ("GIT_CONFIG_SYSTEM", vec![SYSTEM_CONFIG.into()], no_system.is_none_or(is_false)),
        ("GIT_CONFIG_GLOBAL", vec![xdg_folder.join("config"), home.join(".gitconfig")], true),
    ] {
        // For git an empty value is set too, and names no file.
        if let Some(value) = host_env.variables.get(OsStr::new(name)) {
            let path = Path::new(if value.is_empty() { "/dev/null".as_ref() } else { value.as_os_str() });
            off.append(&mut files);
            // A relative path starts at the worktree's root for most commands, and in the current folder for some.
            off.extend(path.is_relative().then(|| host_env.folder.join(path)));
            files.push(builder.root.join(path));
            builder.env.insert(name.into(), builder.root.join(path).into());
        }
        if is_on { &mut on } else { &mut off }.append(&mut files);
    }
    let mut config = Config::default();
    let unused = off.iter().flat_map(|file| config.add_with_includes(file, home)).collect();
    config.entries.retain(|(key, _)| key == "core.hookspath");
    let used = on.iter().flat_map(|file| config.add_with_includes(file, home)).collect();
    (config, used, unused)
}

/// `config_is_writable` says whether git in the box can save the repository's configuration.
pub fn setup(builder: &PolicyBuilder<'_>, user: &UserGit, indexes: &mut Indexes, config_is_writable: bool) -> GitSetup {
    let (host_env, own) = (builder.host_env, &user.own);
    let path_of = |key| {
        own.paths(key, &builder.root, &host_env.home)
            .pop()
            .or_else(|| user.config.paths(key, &host_env.home, &host_env.home).pop())
    };
    let has_auth = |path: PathBuf| {
        let path = disk::resolve(&path).real;
        builder.files.tier(&path) == Tier::Auth
            || builder.files.rules_from(&path).any(|(_, rule)| rule.tier == Tier::Auth)
    };
    let mut settings = Vec::new();
    let groups = builder.config.list(|layer| &layer.repository.settings);
    for group in groups.filter(|group| !(group.unless_config_is_writable && config_is_writable)) {
        let keys = group.unless_auth_of.iter().filter_map(|key| path_of(key));
        if !group.unless_auth.iter().filter_map(|path| host_env.expand(path)).chain(keys).any(has_auth) {
            settings.extend(group.set.clone());
        }
    }
    let users = |key| own.last(key).or(user.config.last(key));
    // Git's default refuses a branch whose upstream has another name, and before 2.37 also one that has none.
    if users("push.default").is_none_or(|mode| mode == "simple") {
        settings.push(("push.default".into(), "current".into()));
    }
    if config_is_writable {
        if users("push.autosetupremote").is_none() {
            settings.insert(0, ("push.autoSetupRemote".into(), "true".into()));
        }
        // The box's copy of a guarded file has the size and time that the index records, but not the inode or ctime.
        settings.push(("core.checkStat".into(), "minimal".into()));
        settings.push(("core.trustCtime".into(), "false".into()));
    }

    // Only what the box may read anyway is copied in.
    let [excludes, attributes] = [0, 1].map(|which| {
        let file = disk::resolve(&path_of(NAMED_FILES[which].0).unwrap_or_else(|| user.named[which].clone())).real;
        builder.files.readable(&file).then(|| disk::read(&file, disk::SMALL_FILE).ok()).flatten().unwrap_or_default()
    });
    GitSetup { settings, excludes, attributes, ..masks(builder, indexes) }
}

/// The file with the user's own ignore rules, if the box may read it.
pub fn excludes_file(builder: &PolicyBuilder<'_>, user: &UserGit) -> Option<PathBuf> {
    let named = user.own.paths(NAMED_FILES[0].0, &builder.root, &builder.host_env.home).pop();
    Some(disk::resolve(named.as_ref().unwrap_or(&user.named[0])).real).filter(|file| builder.files.readable(file))
}

/// ssh knows no proxy variables, so git's is given this binary as its way out.
pub fn ssh_through_proxy(
    builder: &mut PolicyBuilder<'_>,
    user: &UserGit,
    network: &Network,
    env: &mut BTreeMap<OsString, OsString>,
) -> Option<(String, String)> {
    let may_pass =
        network.allow.iter().any(|rule| rule.is_beyond_web() && !rule.exact().is_some_and(Host::is_loopback));
    // Where it may not, the proxy's refusal names the flag.
    (may_pass || user.own.has_ssh_remote(&user.config)).then_some(())?;
    let binary = super::binary::own_binary(builder, Origin::Git, |_, _| false).ok()?;
    env.insert("RALPH_BOX_BINARY".into(), binary.into());
    let ssh = user
        .own
        .last("core.sshcommand")
        .or(user.config.last("core.sshcommand"))
        .map_or("ssh".into(), |ssh| ssh.to_string_lossy());
    Some(("core.sshCommand".into(), format!(r#"{ssh} -o 'ProxyCommand="$RALPH_BOX_BINARY" --connect %h %p'"#)))
}

/// A setup with only its masks filled in.
fn masks(builder: &PolicyBuilder<'_>, indexes: &mut Indexes) -> GitSetup {
    let files = &builder.files;
    let (mut ignored, mut frozen): (BTreeSet<PathBuf>, BTreeSet<PathBuf>) =
        (BTreeSet::new(), files.stand_ins.keys().cloned().collect());
    for (path, rule) in files.restrictions().filter(|(path, _)| path.iter().all(|part| part != ".git")) {
        let tracked = if rule.tier == Tier::Denied { Vec::new() } else { indexes.tracked_from(path) };
        // Git could stash it, but would then fail to remove it.
        if tracked.is_empty() && !(rule.tier == Tier::ReadOnly && rule.origin.is_user()) {
            ignored.insert(path.to_owned());
        }
        // A branch switch can't update it, and the next commit would undo the branch's change.
        let is_unchanged = |(file, entry): &(PathBuf, Tracked)| {
            file.symlink_metadata()
                .is_ok_and(|now| now.len() == entry.size && now.modified().is_ok_and(|time| time == entry.modified))
        };
        frozen.extend(
            tracked.into_iter().filter(is_unchanged).map(|(file, _)| file).filter(|file| !files.writable(file)),
        );
    }

    // Any folder above one of them is a worktree's root, or is one `git init` away from it.
    let mut by_root: BTreeMap<&Path, GitMasks> = BTreeMap::new();
    for path in ignored.union(&frozen) {
        let (is_ignored, is_frozen) = (ignored.contains(path), frozen.contains(path));
        let is_tracked_stand_in = files.stand_ins.get(path).is_some_and(|file| file.tracked.is_some());
        for root in
            path.ancestors().skip(1).take_while(|above| above.starts_with(&builder.root) || files.writable(above))
        {
            let (masks, relative) = (by_root.entry(root).or_default(), path.strip_prefix(root).unwrap_or(path));
            masks.ignored.extend(is_ignored.then(|| relative.to_owned()));
            masks.frozen.extend(is_frozen.then(|| relative.to_owned()));
            masks.has_tracked_stand_in |= is_tracked_stand_in;
        }
    }

    let are_few = by_root.len() <= MOST_OWN_MASKS;
    let (mut setup, mut top) = (GitSetup::default(), None);
    // A folder comes before those beneath it.
    for (root, masks) in by_root {
        let above = top.filter(|top| root.starts_with(top));
        top = above.or(Some(root));
        match (Repository::at(root), above) {
            (Some(repository), _) => setup.masks.push(GitMasks { git_dir: repository.git_dir, ..masks }),
            (None, Some(top)) if !are_few => {
                let shared = setup.shared.get_or_insert_default();
                shared.beneath.insert(top.to_owned());
                shared.ignored.extend(masks.ignored);
                shared.frozen.extend(masks.frozen);
            }
            (None, _) => setup.masks.push(GitMasks { git_dir: root.join(".git"), ..masks }),
        }
    }
    if let Some(shared) = &mut setup.shared {
        shared.frozen_files = frozen;
    }
    setup
}
