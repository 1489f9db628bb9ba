//! The user's git configuration, and the settings that the box lays over it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::draft::Draft;
use crate::disk;
use crate::git::{Config, Repository};
use crate::policy::{GitMasks, GitSetup, Origin, Tier};

/// The keys that name a file which git reads, each with the name of its default in git's XDG folder.
const NAMED_FILES: [(&str, &str); 2] = [("core.excludesfile", "ignore"), ("core.attributesfile", "attributes")];

pub struct UserGit {
    pub config: Config,
    /// The files that it is read from, whether or not they exist.
    pub sources: Vec<PathBuf>,
    /// The excludes file and the attributes file.
    named: [PathBuf; 2],
}

pub fn grant_user_config(draft: &mut Draft<'_>) -> UserGit {
    let machine = draft.machine;
    let home = &machine.home;
    let folder = machine.expand("$XDG_CONFIG_HOME/git".as_ref()).unwrap_or_default();
    let mut config = Config::default();
    let sources =
        [folder.join("config"), home.join(".gitconfig")].map(|file| config.add_with_includes(&file, home)).concat();
    let named =
        NAMED_FILES.map(|(key, default)| config.paths(key, home, home).pop().unwrap_or_else(|| folder.join(default)));
    let templates = config.paths("commit.template", home, home);
    for file in sources.iter().chain(&named).chain(&templates).filter(|file| file.is_file()) {
        draft.show(file, Origin::Git);
    }
    // The XDG variables don't pass in, so git looks in the default place.
    if folder != home.join(".config/git") && folder.is_dir() {
        draft.files.links.insert(machine.real_home.join(".config/git"), folder);
    }
    UserGit { config, sources, named }
}

pub fn setup(draft: &Draft<'_>, user: &UserGit) -> GitSetup {
    let machine = draft.machine;
    let mut own = Config::default();
    if let Some(repository) = &draft.repository {
        own = Config::read(&repository.common_dir.join("config"));
    }
    let path_of = |key| {
        own.paths(key, &draft.root, &machine.home)
            .pop()
            .or_else(|| user.config.paths(key, &machine.home, &machine.home).pop())
    };
    let has_auth = |path: PathBuf| {
        let path = disk::resolve(&path).real;
        draft.files.tier(&path) == Tier::Auth || draft.files.rules_from(&path).any(|(_, rule)| rule.tier == Tier::Auth)
    };
    let mut settings = Vec::new();
    for group in draft.config.list(|layer| &layer.repository.settings) {
        let keys = group.unless_auth_of.iter().filter_map(|key| path_of(key));
        if !group.unless_auth.iter().filter_map(|path| machine.expand(path)).chain(keys).any(has_auth) {
            settings.extend(group.set.clone());
        }
    }
    // Git's default pushes only a branch with an upstream, and recording one is a write to the config.
    if own.last("push.default").or(user.config.last("push.default")).is_none_or(|mode| mode == "simple") {
        settings.push(("push.default".into(), "current".into()));
    }

    // Only what the box may read anyway is copied in.
    let [excludes, attributes] = [0, 1].map(|which| {
        let file = disk::resolve(&path_of(NAMED_FILES[which].0).unwrap_or_else(|| user.named[which].clone())).real;
        draft.files.readable(&file).then(|| disk::read(&file, disk::SMALL_FILE).ok()).flatten().unwrap_or_default()
    });
    GitSetup { settings, masks: masks(draft), excludes, attributes }
}

/// Any folder above a hidden path is a worktree's root, or is one `git init` away from it.
fn masks(draft: &Draft<'_>) -> Vec<GitMasks> {
    let mut by_root: BTreeMap<&Path, Vec<&Path>> = BTreeMap::new();
    let hidden = draft.files.restrictions().filter(|(_, rule)| rule.tier == Tier::Denied).map(|(path, _)| path);
    for path in hidden.chain(draft.files.stand_ins.keys().map(PathBuf::as_path)).collect::<BTreeSet<_>>() {
        let in_reach = |above: &&Path| above.starts_with(&draft.root) || draft.files.writable(above);
        path.ancestors().skip(1).take_while(in_reach).for_each(|root| by_root.entry(root).or_default().push(path));
    }
    let masks = by_root.into_iter().map(|(root, hidden)| GitMasks {
        git_dir: Repository::at(root).map_or_else(|| root.join(".git"), |repository| repository.git_dir),
        any_tracked: hidden
            .iter()
            .any(|path| draft.files.stand_ins.get(*path).is_some_and(|file| file.tracked.is_some())),
        hidden: hidden.iter().flat_map(|path| path.strip_prefix(root)).map(Path::to_owned).collect(),
    });
    masks.collect()
}
