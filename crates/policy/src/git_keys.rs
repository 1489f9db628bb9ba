//! Decides which changes that a box makes to a repository's git configuration may reach the host.

use std::collections::BTreeMap;
use std::ffi::OsString;

use super::Wildcard;

/// Each key with its values in order. A key is `section.subsection.name`, in lower case except for the subsection.
pub type Keys = BTreeMap<String, Vec<OsString>>;

/// The value of a key that has no `=`, which git reads as true. No real value can contain a zero byte.
pub const NO_VALUE: &str = "\0";

const KNOWN_SECTIONS: &str = include_str!("../git-sections.txt");
/// For any other scheme, git runs the program `git-remote-SCHEME`.
const SCHEMES: [&str; 7] = ["https", "http", "ssh", "git", "file", "git+ssh", "ssh+git"];

#[derive(Clone, Default)]
pub struct KeyRules {
    pub harmless: Vec<Wildcard>,
    /// The keys that a new repository may have in addition to the harmless ones.
    pub inert: Vec<Wildcard>,
}

impl KeyRules {
    /// Whether setting `key` to `values` in an existing repository can neither run a program nor redirect git. Empty
    /// `values` remove the key. `host` is the host's current configuration, which says which remotes exist.
    pub fn is_harmless(&self, key: &str, values: &[OsString], host: &Keys) -> bool {
        let Some((section, subsection, name)) = split(key) else { return false };
        if !Wildcard::any(&self.harmless, key) {
            // The host's current value must be a boolean or a number too, or the key might name a command.
            return is_unknown_section(section)
                && all_values(values, is_scalar)
                && host.get(key).is_none_or(|old| all_values(old, is_scalar));
        }
        let is_remote = |remote: &str| is_plain_argument(remote) && host.contains_key(&format!("remote.{remote}.url"));
        let passes = |value: &str| match (section, subsection, name) {
            // These keys also accept a URL, so the value must be checked to be an existing remote.
            ("branch", _, "remote" | "pushremote") | ("remote", None, "pushdefault") => {
                value == "." || is_remote(value)
            }
            ("remote", Some(remote), _) if !is_remote(remote) => false,
            ("remote", _, "fetch") => fetches_into_remotes(value),
            // Any other value names a repository for gh to use in the remote's place.
            ("remote", _, "gh-resolved") => value == "base",
            ("core", None, "repositoryformatversion") => value == "1",
            _ => is_safe_value(section, name, value),
        };
        // Without version 1, git may ignore the repository's extensions.
        all_values(values, passes) && !(values.is_empty() && key == "core.repositoryformatversion")
    }

    /// Like [`Self::is_harmless`], for a new repository. It may also be bare and have remotes, but no promisor.
    pub fn is_inert(&self, key: &str, values: &[OsString]) -> bool {
        let Some((section, _, name)) = split(key) else { return false };
        match (section, name) {
            // With a promisor remote, even `git status` fetches.
            ("remote", "promisor" | "partialclonefilter") | ("extensions", "partialclone") => false,
            _ if Wildcard::any(&self.inert, key) || Wildcard::any(&self.harmless, key) => {
                all_values(values, |value| is_safe_value(section, name, value))
            }
            _ => is_unknown_section(section) && all_values(values, is_scalar),
        }
    }

    /// Returns the URL key of the remote that `key` refers to. `git remote rename` and `remove` change both keys.
    pub fn remote_url_of(key: &str, host: &Keys) -> Option<String> {
        let named = |key: &str| Some(host.get(key)?.last()?.to_str()?.to_owned());
        let remote = match split(key)? {
            ("remote", Some(remote), _) => remote.to_owned(),
            ("branch", Some(branch), "merge") => named(&format!("branch.{branch}.remote"))?,
            ("branch", _, "remote" | "pushremote") | ("remote", None, "pushdefault") => named(key)?,
            _ => return None,
        };
        Some(format!("remote.{remote}.url"))
    }

    /// Whether this sets an ordinary URL for a remote or a submodule that does not exist in `before`.
    pub fn is_new_url(&self, key: &str, values: &[OsString], before: &Keys) -> bool {
        let (section, owner) = match split(key) {
            // Git would use a remote that is named like a URL or a path whenever it is given that URL or path.
            Some(("remote", Some(remote), "url" | "pushurl"))
                if is_plain_argument(remote) && !remote.contains(':') && !remote.starts_with(['.', '/', '~']) =>
            {
                ("remote", remote)
            }
            Some(("submodule", Some(submodule), "url")) => ("submodule", submodule),
            _ => return false,
        };
        let has = |name: &str| before.contains_key(&format!("{section}.{owner}.{name}"));
        !["url", "pushurl", "vcs", "promisor"].into_iter().any(has)
            && !values.is_empty()
            && all_values(values, is_plain_url)
    }
}

/// Splits a key into its section, subsection and name.
fn split(key: &str) -> Option<(&str, Option<&str>, &str)> {
    let (prefix, name) = key.rsplit_once('.')?;
    Some(prefix.split_once('.').map_or((prefix, None, name), |(section, rest)| (section, Some(rest), name)))
}

/// Invalid UTF-8 becomes U+FFFD, which [`is_plain_argument`] refuses, so it never matches a remote's name.
fn all_values(values: &[OsString], passes: impl Fn(&str) -> bool) -> bool {
    values.iter().all(|value| passes(&value.to_string_lossy()))
}

/// Checks the value of a listed key. These checks apply to both new and existing repositories.
fn is_safe_value(section: &str, name: &str, value: &str) -> bool {
    match (section, name) {
        ("remote" | "submodule", "url" | "pushurl")
        | ("branch", "remote" | "pushremote")
        | ("remote", "pushdefault") => is_plain_url(value),
        // Tools pass these to git as arguments.
        ("branch", "merge" | "vscode-merge-base" | "gh-merge-base") | ("submodule", "branch") => {
            is_plain_argument(value) && !value.contains(':')
        }
        ("remote", "fetch") => is_plain_argument(value),
        ("remote", "tagopt") => matches!(value, "--tags" | "--no-tags"),
        // `!COMMAND` runs that command.
        ("submodule", "update") => matches!(value, "checkout" | "rebase" | "merge" | "none"),
        // It also takes a URI, which sends git's writes to any folder.
        ("extensions", "refstorage") => matches!(value, "files" | "reftable"),
        ("extensions", "worktreeconfig") => is_scalar(value),
        _ => true,
    }
}

/// Whether `text` is a single command-line argument that can't be mistaken for an option.
fn is_plain_argument(text: &str) -> bool {
    let is_unsafe =
        |letter: char| letter.is_whitespace() || letter.is_control() || letter == char::REPLACEMENT_CHARACTER;
    !text.is_empty() && !text.starts_with('-') && !text.contains(is_unsafe)
}

/// Whether `value` is a boolean or an integer.
fn is_scalar(value: &str) -> bool {
    let is_boolean = ["true", "false", "yes", "no", "on", "off"].iter().any(|word| value.eq_ignore_ascii_case(word));
    is_boolean || value == NO_VALUE || value.parse::<i64>().is_ok()
}

/// Whether git gives the section no meaning.
fn is_unknown_section(section: &str) -> bool {
    let lines = KNOWN_SECTIONS.lines().filter(|line| !line.starts_with('#'));
    !lines.flat_map(str::split_whitespace).any(|known| known.eq_ignore_ascii_case(section))
}

/// Whether a refspec leaves the user's branches and tags alone.
fn fetches_into_remotes(refspec: &str) -> bool {
    let is_tracking = |target: &str| target.starts_with("refs/remotes/") && !target.contains("..");
    is_plain_argument(refspec)
        && refspec.rsplit_once(':').map_or(refspec.starts_with('^'), |(_, target)| is_tracking(target))
}

/// Whether git handles this URL or path without a remote helper, and neither it nor its host looks like an option.
fn is_plain_url(url: &str) -> bool {
    let is_in_scheme = |letter: char| letter.is_ascii_alphanumeric() || "+-.".contains(letter);
    let (scheme, rest) = url.split_at(url.find(|letter| !is_in_scheme(letter)).unwrap_or(url.len()));
    let address = match rest.strip_prefix("://") {
        Some(address) if SCHEMES.contains(&scheme) => address,
        None if !rest.starts_with("::") => url,
        _ => return false,
    };
    !address.is_empty() && !address.trim_start_matches('[').starts_with('-') && !url.contains(char::is_control)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules() -> KeyRules {
        let default: toml::Table = toml::from_str(include_str!("../../../policies/default.toml")).unwrap();
        let list = |name: &str| default["repository"][name].clone().try_into().unwrap();
        KeyRules { harmless: list("harmless"), inert: list("inert") }
    }

    fn host() -> Keys {
        let keys = ["remote.origin.url", "submodule.lib.url", "tool.command"];
        keys.map(|key| (key.into(), vec!["https://example.com/a".into()])).into()
    }

    /// Each case is `key=value,value`, or a bare key for its removal.
    #[track_caller]
    fn check(rule: impl Fn(&str, &[OsString]) -> bool, passing: &str, failing: &str) {
        for (cases, expected) in [(passing, true), (failing, false)] {
            for case in cases.split_whitespace() {
                let parts =
                    case.split_once('=').map(|(key, values)| (key, values.split(',').map(Into::into).collect()));
                let (key, values): (_, Vec<_>) = parts.unwrap_or((case, Vec::new()));
                assert_eq!(rule(key, &values), expected, "{case}");
            }
        }
    }

    #[track_caller]
    fn check_harmless(passing: &str, failing: &str) {
        check(|key, values| rules().is_harmless(key, values, &host()), passing, failing);
    }

    #[test]
    fn a_days_work_is_harmless_and_commands_and_urls_are_not() {
        check_harmless(
            "user.name=Ann user.email branch.a.b.merge=refs/heads/a.b branch.a.merge branch.a.description=text
            branch.a.vscode-merge-base=origin/main core.sparsecheckout=true core.sparsecheckoutcone=true index.sparse=false
            submodule.lib.active=true lfs.repositoryformatversion=0 lfs.https://example.com/a.git/info/lfs.access=basic",
            "core.fsmonitor=true core.hookspath core.bare=true push.default=matching hook.a.command=x include.path=x
            remote.origin.url=https://example.com/b remote.origin.url remote.origin.mirror=true remote.origin.promisor=true
            lfs.url=https://example.com alias.a=1 branch.a.merge=--upload-pack=x branch.a.mergeoptions=-sx nodot=1",
        );
    }

    #[test]
    fn an_upstream_is_harmless_only_on_an_existing_remote() {
        check_harmless(
            "branch.a.remote=origin branch.a.remote=. branch.a.pushremote=origin branch.a.remote remote.pushdefault=origin",
            "branch.a.remote=other branch.a.remote=https://example.com/b branch.a.remote=origin,../b branch.a.remote=
            branch.a.pushremote=host:path remote.pushdefault=other",
        );
    }

    #[test]
    fn an_existing_remote_may_fetch_only_into_tracking_refs() {
        check_harmless(
            "remote.origin.fetch=+refs/heads/*:refs/remotes/origin/*,^refs/heads/a remote.origin.tagopt=--no-tags
            remote.origin.gh-resolved=base",
            "remote.origin.fetch=+refs/*:refs/* remote.origin.fetch=a:refs/remotes/../heads/a remote.origin.fetch=a
            remote.origin.fetch=a:refs/remotes/a:refs/heads/a remote.other.fetch=a:refs/remotes/other/a
            remote.origin.tagopt=--upload-pack=x remote.origin.gh-resolved=other/repository",
        );
    }

    #[test]
    fn values_that_run_a_command_or_change_the_format_are_not_harmless() {
        check_harmless(
            "submodule.lib.update=rebase extensions.worktreeconfig=true core.repositoryformatversion=1",
            "submodule.lib.update=!x submodule.lib.update=none,!x extensions.worktreeconfig=x extensions.refstorage=reftable
            core.repositoryformatversion=0 core.repositoryformatversion",
        );
    }

    #[test]
    fn a_switch_in_a_section_that_git_does_not_know_is_harmless() {
        check_harmless(
            "x.y=1 x.a.y=True x.y=\0 x.y",
            "x.y=text x.y=1,text tool.command=1 tool.command pager.log=1 gc.auto=1",
        );
    }

    #[test]
    fn a_new_repository_may_have_remotes_and_be_bare_but_have_no_promisor() {
        let inert =
            "core.bare=true core.repositoryformatversion=0 core.sharedrepository=1 receive.denynonfastforwards=true
            remote.o.url=git@example.com:a remote.o.fetch=+refs/*:refs/* remote.o.mirror=true remote.o.tagopt=--no-tags
            remote.o.gh-resolved=base branch.a.remote=o branch.a.pushremote=https://example.com/b submodule.active=.
            submodule.a.update=none lfs.https://example.com.locksverify=false extensions.refstorage=reftable x.y=1";
        let others = "remote.o.promisor=true remote.o.partialclonefilter=blob:none extensions.partialclone=o core.worktree=..
            remote.o.url=ext::x branch.a.remote=ext::x submodule.a.update=!x extensions.refstorage=files:///a core.fsmonitor=1";
        check(|key, values| rules().is_inert(key, values), inert, others);
        let everything = KeyRules { inert: vec!["*".to_owned().into()], ..KeyRules::default() };
        check(|key, values| everything.is_inert(key, values), "core.pager=less", "remote.o.promisor=true");
    }

    #[test]
    fn a_url_is_new_only_if_it_is_plain_and_replaces_none() {
        check(
            |key, values| rules().is_new_url(key, values, &host()),
            "remote.fork.url=https://[::1]/a remote.fork.url=git@example.com:a remote.fork.pushurl=/a submodule.a/b.url=../b",
            "remote.origin.url=/a remote.origin.pushurl=/a submodule.lib.url=/a remote.fork.url remote.fork.url=
            remote.fork.url=/a,ext::x remote.fork.url=helper://a remote.fork.url=-oX remote.fork.url=ssh://-oX/a
            remote.fork.url=\0 remote.fork.proxy=/a remote...url=/a remote.https://example.com/a.url=/a remote.url=/a",
        );
    }
}
