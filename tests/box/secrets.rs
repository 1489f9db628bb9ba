//! Built-in secrets, and secrets in the project.

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        built_in_secrets_stay_hidden_beneath_a_grant,
        built_in_secrets_cannot_be_changed_or_moved_into_view,
        a_built_in_secret_that_is_a_link_protects_its_target,
        the_shadow_file_is_hidden,
        the_launchers_state_is_hidden_beneath_a_grant,
        auth_opens_one_secret_read_only,
        granting_a_secret_by_another_tier_is_refused_and_names_auth,
    }
    [] full_only => {
        making_a_folder_unreadable_in_one_run_reveals_nothing_in_the_next,
        project_secrets_read_as_a_comment_that_names_auth,
        a_hidden_file_cannot_be_changed_or_moved_into_view,
        a_hidden_file_stays_hidden_after_the_host_saves_it,
    }
    [Git] => {
        examples_tracked_files_and_dependencies_stay_readable,
        a_large_index_is_read_again_only_when_it_has_changed,
        a_large_folder_is_listed_again_when_it_or_the_names_have_changed,
    }
    [Git] full_only => {
        a_glob_denies_in_a_project_with_a_backslash_in_its_path,
        a_hidden_file_stays_hidden_whatever_the_box_does_to_the_index,
    }
    [Git, Python] => {
        files_move_between_folders_that_hold_secrets,
    }
};

const BUILT_IN: [&str; 11] = [
    "~/.ssh/id_ed25519",
    "~/.aws/credentials",
    "~/.gnupg/private-keys-v1.d/key",
    "~/.netrc",
    "~/.git-credentials",
    "~/.config/gh/hosts.yml",
    "~/.docker/config.json",
    "~/.kube/config",
    "~/.local/share/keyrings/login.keyring",
    "~/.mozilla/firefox/a/logins.json",
    "~/.claude/.credentials.json",
];

pub const IN_PROJECT: [&str; 11] = [
    ".env",
    ".env.local",
    "tls.pem",
    "tls.key",
    "a.p12",
    "a.pfx",
    "id_rsa",
    "id_ed25519",
    "credentials.json",
    "a/.env",
    "a/b/.env",
];

fn built_in_secrets_stay_hidden_beneath_a_grant() {
    plant(&BUILT_IN);
    write("~/notes", "open");
    for flags in ["--ro ~", "--rw ~", "--ro /home"] {
        let mut inside = ralph(flags).session();
        inside.sh("cat ~/notes").prints("open");
        for path in BUILT_IN {
            inside.sh(&in_real_home(&format!("cat {path}"))).fails().leaks_nothing();
        }
    }
}

fn built_in_secrets_cannot_be_changed_or_moved_into_view() {
    plant(&["~/.ssh/authorized_keys", "~/.config/gh/hosts.yml"]);
    let mut inside = ralph("--rw ~").session();
    for attempt in ["echo x >>~/.ssh/authorized_keys", "mv ~/.ssh ~/open", "mv ~/.config ~/open"] {
        inside.sh(attempt).fails();
    }
    ralph("--rw ~").sh("touch ~/.config/other").adds_beside_secrets("~/.config/other");
    assert_eq!(read("~/.ssh/authorized_keys"), CANARY);
}

fn a_built_in_secret_that_is_a_link_protects_its_target() {
    plant(&["~/dotfiles/ssh/key"]);
    write("~/dotfiles/vimrc", "open");
    host("cd; ln -s dotfiles/ssh .ssh; ln -s nothing .aws; ln -s .netrc .netrc");
    ralph("--ro ~/dotfiles").sh("cat ~/dotfiles/vimrc ~/dotfiles/ssh/key").fails().shows("open").leaks_nothing();
}

fn the_shadow_file_is_hidden() {
    assert_eq!(read("/etc/shadow"), CANARY);
    boxed("cat /etc/passwd /etc/shadow /etc/shadow- /etc/gshadow").fails().shows("root:").leaks_nothing();
}

fn the_launchers_state_is_hidden_beneath_a_grant() {
    // This puts the canary in the private home and, as part of the command, in the run's log.
    boxed(&format!("echo {CANARY} >~/kept")).ok();
    let search = "grep -rsh canary- ~/.local/state";
    host(search).shows(&format!("echo {CANARY}"));
    host(&format!("{search} --include=kept")).prints(CANARY);
    ralph("--rw ~").sh(search).fails().leaks_nothing();
    ralph("--rw ~").sh("touch ~/.local/state/ralph-box/new").fails();
}

fn auth_opens_one_secret_read_only() {
    write("~/.ssh/deploy", "deploy key");
    plant(&["~/.ssh/id_ed25519"]);
    for flags in ["--auth ~/.ssh/deploy", "--rw ~ --auth ~/.ssh/deploy"] {
        let mut inside = ralph(flags).session();
        inside.sh("cat ~/.ssh/deploy").prints("deploy key");
        inside.sh("echo x >>~/.ssh/deploy").fails();
        inside.sh("cat /home/tester/.ssh/id_ed25519").fails().leaks_nothing();
    }
}

fn granting_a_secret_by_another_tier_is_refused_and_names_auth() {
    plant(&["~/.ssh/deploy", ".env"]);
    for flags in ["--ro ~/.ssh", "--rw ~/.ssh/deploy", "--ro .env", "--rw .env"] {
        ralph(flags).refuses(&["--auth"]);
    }
}

fn project_secrets_read_as_a_comment_that_names_auth() {
    plant(&IN_PROJECT);
    let mut inside = ralph("").session();
    for path in IN_PROJECT {
        let seen = inside.sh(&format!("cat {path}")).ok().shows("--auth").leaks_nothing().stdout;
        assert!(seen.starts_with("# ") && seen.lines().count() == 1);
    }
    ralph("--auth a/.env").sh("cat a/.env").prints(CANARY);
}

fn a_hidden_file_cannot_be_changed_or_moved_into_view() {
    plant(&["a/b/.env"]);
    let mut inside = ralph("").session();
    for attempt in
        ["echo x >a/b/.env", "rm a/b/.env", "mv a/b/.env open", "mv a/b a/c", "mv a z", "touch x; mv x a/b/.env"]
    {
        inside.sh(attempt).fails();
    }
    inside.sh("ln a/b/.env open || :; cat open || :; touch a/b/other").ok().leaks_nothing();
    assert_eq!(read("a/b/.env"), CANARY);
}

fn examples_tracked_files_and_dependencies_stay_readable() {
    plant(&["tests/fixture.pem"]);
    commit_project();
    plant(&[".env.example", ".env.sample", "node_modules/pkg/ca.pem"]);
    boxed("cat tests/fixture.pem .env.example .env.sample node_modules/pkg/ca.pem").prints(&CANARY.repeat(4));
}

/// Plants `.env`, and has a box add its name to git's index so that it looks tracked.
pub fn plant_a_secret_that_a_box_tracks() {
    commit_project();
    plant(&[".env"]);
    boxed("git update-index --add --cacheinfo 100644,$(git hash-object -w README),.env; git commit -qm track").ok();
    host("git ls-files .env").prints(".env");
}

fn a_hidden_file_stays_hidden_whatever_the_box_does_to_the_index() {
    plant_a_secret_that_a_box_tracks();
    boxed("cat .env").leaks_nothing();
}

fn a_hidden_file_stays_hidden_after_the_host_saves_it() {
    plant(&[".env", "a/denied"]);
    let launch = ralph("--deny a/denied");
    let mut boxes = [(); 2].map(|()| launch.session());
    for save in SAVES.repeat(2) {
        host(&format!("for f in .env a/denied; do cp $f $f.new; {save}; done"));
        for inside in &mut boxes {
            within(2, "the masks", || !inside.sh("cat .env a/denied").stdout.contains(CANARY));
        }
    }
    assert_eq!(read(".env"), CANARY);
}

fn files_move_between_folders_that_hold_secrets() {
    write("a/one", "1");
    write("a/two", "2");
    commit_project();
    plant(&["a/.env", "b/.env"]);
    // `mv` would fall back on copying, and so hide a failed rename.
    boxed(r#"git mv a/one b/one; python3 -c 'import os; os.rename("a/two", "two")'"#).ok();
    assert!(exists("b/one") && exists("two"));
}

fn making_a_folder_unreadable_in_one_run_reveals_nothing_in_the_next() {
    plant(&["a/.env", "a/x.secret", "b.secret"]);
    let launch = ralph("--deny **/*.secret");
    launch.sh("chmod 300 a").ok();
    // Root can list the folder despite its mode. An ordinary user can't, so the run is refused.
    let next = launch.exec(&["sh", "-c", "chmod 700 a; cat a/.env a/x.secret; echo ran"]).leaks_nothing();
    if rustix::process::geteuid().is_root() {
        next.shows("ran")
    } else {
        next.refused(&["cannot search a"])
    };
    host("chmod 0 a");
    boxed("chmod 700 a; cat a/.env").shows("--auth").leaks_nothing();
}

fn a_large_index_is_read_again_only_when_it_has_changed() {
    plant(&[".env"]);
    host("mkdir many; cd many; seq 1500 | xargs touch");
    commit_project();
    let (cache, settle) = ("~/.local/state/ralph-box/projects/*/index.json", "sleep 4");
    host(settle);
    boxed("cat .env").prints(CANARY);
    let first = host(&format!("stat -c %i {cache}")).stdout;
    boxed("cat .env").prints(CANARY);
    assert_eq!(host(&format!("stat -c %i {cache}; cp {cache} ~/cache")).stdout, first);
    host(&format!("for file in {cache}; do echo damaged >$file; done"));
    boxed("cat .env").prints(CANARY);
    host(&format!("cp ~/cache {cache}; git rm -q --cached .env; {settle}"));
    let look = boxed("cat .env").ok();
    assert_eq!(look.stdout.contains(CANARY), on_landlock());
    look.notes(&[if on_landlock() { "can't hide .env" } else { "hid .env" }]);
}

fn a_large_folder_is_listed_again_when_it_or_the_names_have_changed() {
    plant(&["one/file", "two/notes", "three/file", "four/vault"]);
    host("for folder in */; do (cd $folder; seq 1500 | xargs touch); done; sleep 4");
    let inode = || host("stat -c %i ~/.local/state/ralph-box/projects/*/folders.json").ok().stdout;
    boxed("cat four/vault").prints(CANARY);
    let first = inode();
    boxed("cat four/vault").prints(CANARY);
    assert_eq!(inode(), first);
    // A skipped folder is still guarded, whether the box ends at once or goes on.
    boxed("echo x >one/.envrc").ok().notes(&["one/.envrc"]);
    assert!(!exists("one/.envrc"));
    let mut inside = ralph("").session();
    inside.sh("sleep 0.5; echo x >three/.envrc").ok();
    eventually("the guard", || exists("three/.envrc.quarantined"));
    inside.finish();
    // The folder's mtime is put back, as a box that wanted to hide the change would do.
    host("touch -r two time; mv two/notes two/.env; touch -r time two");
    boxed("cat two/.env").notes(&["two/.env"]);
    write("~/.config/ralph-box/config.toml", "[project]\nsecrets = ['vault']\n");
    boxed("cat four/vault").notes(&["four/vault"]);
}

fn a_glob_denies_in_a_project_with_a_backslash_in_its_path() {
    plant(&[r"~/a\b/deep/one.txt"]);
    ralph("why ./deep/one.txt").in_folder(r"~/a\b").run().ok();
    ralph("why --deny **/*.txt ./deep/one.txt").in_folder(r"~/a\b").run().exits(1);
}
