//! Grants the user's git configuration to the box, and computes the git settings that override it there.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use policy::{Host, Network, Origin, Private, Tier, Tracked};
use project::git::{Config, Indexes, Repository};
use sys::disk;

use super::builder::PolicyBuilder;
use super::tools::{GitMasks, GitSetup};

/// The keys that name a file which git reads, each with the name of its default in git's XDG folder.
const NAMED_FILES: [(&str, &str); 2] = [("core.excludesfile", "ignore"), ("core.attributesfile", "attributes")];
/// The other keys that name a file or a folder which git only reads.
const READ_PATHS: [&str; 9] = [
    "core.hookspath",
    "init.templatedir",
    "blame.ignorerevsfile",
    "mailmap.file",
    "diff.orderfile",
    "fsck.skiplist",
    "format.signaturefile",
    "gpg.ssh.allowedsignersfile",
    "http.sslcainfo",
];
/// The files that `git config --global` writes, relative to the home.
const GLOBAL_CONFIGS: [&str; 2] = [".gitconfig", ".config/git/config"];
/// Where the box has its copies of those, relative to the home.
const COPIES: &str = ".ralph-box";
/// Git's usual system-wide file.
const SYSTEM_CONFIG: &str = "/etc/gitconfig";
/// Each folder above a protected path gets its own masks (see [`masks`]). With more such folders than this, those that
/// are not repositories yet share one set.
const MAX_SEPARATE_MASKS: usize = 32;

pub struct UserGit {
    /// The system-wide and the user's global configuration.
    pub config: Config,
    /// The repository's own configuration, without its includes.
    own: Config,
    /// The files that `config` is read from, whether or not they exist.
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
        if give_copy(builder, file).is_none() {
            builder.grant_read(file, Origin::Git);
        }
    }
    // A relative path is in the project, and needs no grant.
    for path in READ_PATHS.iter().flat_map(|key| config.paths(key, "".as_ref(), home)).filter(|it| it.is_absolute()) {
        builder.grant_read(&path, Origin::Git);
    }
    // The XDG variables are not passed in, so git in the box looks in the default place. Link that to the real one.
    if folder != home.join(".config/git") && folder.is_dir() {
        builder.files.links.insert(host_env.real_home.join(".config/git"), folder);
    }
    let own = builder.repository.as_ref().map(|repository| Config::read(&repository.common_dir.join("config")));
    UserGit { config, own: own.unwrap_or_default(), sources: [used, unused].concat(), named }
}

/// Gives the box a copy of `file` that it can change, so that `git config --global` works. The copy is in a private
/// folder of its own and not in the private home, which a box that is denied the file shares. Returns `None` if `file`
/// is not one of [`GLOBAL_CONFIGS`], or if a rule, a variable or a link above it gives it another place.
fn give_copy(builder: &mut PolicyBuilder<'_>, file: &Path) -> Option<()> {
    let host_env = builder.host_env;
    let name = GLOBAL_CONFIGS.into_iter().find(|name| host_env.home.join(name) == file)?;
    let (place, found) = (host_env.real_home.join(name), disk::resolve(file));
    let is_free = |path: &Path| builder.files.unlisted(path) && builder.files.rule_on(path).is_none();
    let is_plain = !host_env.variables.contains_key(OsStr::new("GIT_CONFIG_GLOBAL"))
        && place.parent().is_some_and(disk::is_folder)
        && builder.planted_link(&found).is_none()
        && is_free(&found.real)
        && is_free(&place);
    let has_private_home = builder.private.iter().any(|private| private.stored == builder.project.home());
    let content = disk::read(&found.real, disk::SMALL_FILE).ok().filter(|_| is_plain && has_private_home)?;

    let name = name.trim_start_matches('.').replace('/', "-");
    let folder = host_env.real_home.join(COPIES).join(&name);
    builder.files.links.insert(place, folder.join("config"));
    let (stored, seeds) = (builder.project.git_config(&name), vec![("config".into(), content)]);
    builder.private.push(Private { stored, replaces: Some(folder), variable: None, seeds });
    Some(())
}

/// Reads the configuration that git reads outside the box, and points git in the box at the same files.
///
/// Returns the configuration, the files in use, and the files that a variable turns off. Git in another shell still
/// reads the latter, so they and their hooks need guards too.
fn read_user_config(builder: &mut PolicyBuilder<'_>, xdg_folder: &Path) -> (Config, Vec<PathBuf>, Vec<PathBuf>) {
    let (host_env, home) = (builder.host_env, &builder.host_env.home);
    let no_system = host_env.variable("GIT_CONFIG_NOSYSTEM");
    builder.env.extend(no_system.map(|value| ("GIT_CONFIG_NOSYSTEM".into(), value.into())));
    let (mut on, mut off) = (Vec::new(), Vec::new());
    for (name, mut files, is_on) in [
        ("GIT_CONFIG_SYSTEM", vec![SYSTEM_CONFIG.into()], no_system.is_none_or(is_false)),
        ("GIT_CONFIG_GLOBAL", vec![xdg_folder.join("config"), home.join(".gitconfig")], true),
    ] {
        // Git treats an empty value as set, and then reads no file.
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

fn is_false(value: &OsStr) -> bool {
    ["0", "false", "no", "off"].iter().any(|word| value.eq_ignore_ascii_case(word))
}

/// Computes git's settings for the box. `config_is_writable` says whether git in the box can write the repository's
/// configuration.
pub fn setup(
    builder: &mut PolicyBuilder<'_>,
    user: &UserGit,
    indexes: &mut Indexes,
    config_is_writable: bool,
) -> GitSetup {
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

    // Copy only files that the box may read anyway.
    let [excludes, attributes] = [0, 1].map(|which| {
        let file = disk::resolve(&path_of(NAMED_FILES[which].0).unwrap_or_else(|| user.named[which].clone())).real;
        builder.files.readable(&file).then(|| disk::read(&file, disk::SMALL_FILE).ok()).flatten().unwrap_or_default()
    });
    if users("commit.gpgsign").is_some_and(|it| !is_false(it))
        && settings.iter().any(|(key, _)| key == "commit.gpgSign")
    {
        let is_ssh = users("gpg.format").is_some_and(|format| format == "ssh");
        let key = path_of("user.signingkey").filter(|_| is_ssh).map_or("~/.gnupg".into(), |key| host_env.typed(&key));
        let notice = format!("commits in the box are not signed, as it lacks your key; to give it that: --auth {key}");
        builder.agent.one_time_notices.push(notice);
    }
    GitSetup { settings, excludes, attributes, ..masks(builder, indexes) }
}

/// Returns the file with the user's own ignore rules, if the box may read it.
pub fn excludes_file(builder: &PolicyBuilder<'_>, user: &UserGit) -> Option<PathBuf> {
    let named = user.own.paths(NAMED_FILES[0].0, &builder.root, &builder.host_env.home).pop();
    Some(disk::resolve(named.as_ref().unwrap_or(&user.named[0])).real).filter(|file| builder.files.readable(file))
}

/// ssh ignores the proxy variables, so this returns a git setting that makes `ralph-box --connect` ssh's
/// `ProxyCommand`.
pub fn ssh_through_proxy(
    builder: &mut PolicyBuilder<'_>,
    user: &UserGit,
    network: &Network,
    env: &mut BTreeMap<OsString, OsString>,
) -> Option<(String, String)> {
    let may_pass =
        network.allow.iter().any(|rule| rule.is_beyond_web() && !rule.exact().is_some_and(Host::is_loopback));
    // Do this for an ssh remote even if its port is not allowed, so that the proxy's refusal tells the user which flag
    // to add.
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

/// Computes the masks, which keep git from tripping over paths that the box can't change. Git ignores the untracked
/// ones, and treats the tracked (`frozen`) ones as unchanged. The other fields of the result are empty.
fn masks(builder: &PolicyBuilder<'_>, indexes: &mut Indexes) -> GitSetup {
    let files = &builder.files;
    let (mut ignored, mut frozen): (BTreeSet<PathBuf>, BTreeSet<PathBuf>) =
        (BTreeSet::new(), files.stand_ins.keys().cloned().collect());
    for (path, rule) in files.restrictions().filter(|(path, _)| path.iter().all(|part| part != ".git")) {
        let tracked = if rule.tier == Tier::Denied { Vec::new() } else { indexes.tracked_from(path) };
        // Ignore an untracked path, or `git stash` would save it and then fail to remove it.
        if tracked.is_empty() && !(rule.tier == Tier::ReadOnly && rule.origin.is_user()) {
            ignored.insert(path.to_owned());
        }
        // Freeze an unchanged tracked file. A branch switch can't update it, so the next commit would otherwise revert
        // the branch's change.
        let is_unchanged = |(file, entry): &(PathBuf, Tracked)| {
            file.symlink_metadata()
                .is_ok_and(|now| now.len() == entry.size && now.modified().is_ok_and(|time| time == entry.modified))
        };
        frozen.extend(
            tracked.into_iter().filter(is_unchanged).map(|(file, _)| file).filter(|file| !files.writable(file)),
        );
    }

    // Every folder above such a path needs masks, since it is the root of a worktree or may become one by `git init`.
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

    let are_few = by_root.len() <= MAX_SEPARATE_MASKS;
    let (mut setup, mut top) = (GitSetup::default(), None);
    // The map is sorted, so a folder comes before those beneath it.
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
