//! As much of macOS as Linux can show: the Seatbelt profile for a made-up Mac, and a Mac's rules and environment under
//! Landlock, which also has no /tmp.

use std::collections::BTreeMap;

use sandbox::seatbelt::model::Model;

use crate::logins::{ASK, LOOK, assert_refreshes, expired_login};
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        every_folder_on_the_boxs_path_is_open,
        a_profile_names_the_switch_that_its_tools_may_need,
    }
    [Git, Python] => {
        the_default_profile_allows_what_tools_need_and_no_more,
        ports_stay_closed_if_the_hosts_servers_cannot_be_told_from_the_boxs,
    }
    [Git, Node, Program("zsh")] => {
        everyday_tools_work_with_no_tmp,
    }
    [Claude, Git, Node, Program("zsh"), Tool("codex", "node_modules/.bin", "codex")] => {
        doctor_tries_the_tools_and_names_one_that_fails_only_in_a_box,
    }
    [Curl, Hosts] => {
        a_login_in_the_keychain_stays_there_and_is_refreshed_there,
        a_keychain_that_cannot_be_written_costs_no_login,
    }
};

/// Prints the real listeners as the netstat of macOS would, and a made-up one on port 5432.
const NETSTAT: &str = r#"ss -Hltn | sed 's/.*:\([0-9][0-9]*\) .*/tcp4 0 0 127.0.0.1.\1 *.* LISTEN/'
    echo 'tcp6 0 0 ::1.5432 *.* LISTEN'"#;
const WITH_APPLES_PROGRAMS: &str = "mount --bind /home/outside/sbin /usr/sbin";
const ITEM: &str = "~/Library/Keychains/tester@Claude Code-credentials";

fn as_on_a_mac(flags: &str) -> Launch {
    ralph(&format!("--isolation landlock --profile seatbelt {flags}"))
}

/// Makes the files of a Mac, which [`print_profile`] takes as the root.
fn make_mac() {
    write_program("/home/outside/sbin/netstat", NETSTAT);
    host(
        "mkdir /home/outside/mac; cd /home/outside/mac
        mkdir -p usr proc dev home old private/etc/ssl private/tmp private/var/db opt/homebrew Library/Java Library/Keychains \
            Applications/Xcode_16.app/Contents/Developer Users/me/app Users/me/.ssh Users/me/Library/Keychains
        ln -s private/etc private/tmp private/var usr/bin usr/lib usr/lib64 .
        ln -s /Applications/Xcode_16.app/Contents/Developer var/db/xcode_select_link
        cd Users/me/app; git init -q; touch .env
        printf '[services.redis]\\nrun = \"redis-server\"\\nport = 6379' >services.toml",
    );
}

fn print_profile(flags: &str) -> Outcome {
    let enter = format!(
        "{WITH_APPLES_PROGRAMS}; mount --bind /home/outside/mac /mnt; cd /mnt
        for folder in usr proc dev home; do mount --rbind /$folder $folder; done; pivot=$(PATH=/home/outside command -v pivot_root)
        $pivot . old; cd /Users/me/app"
    );
    host("cp $(command -v pivot_root) /home/outside");
    ralph(&format!("policy --seatbelt {flags}")).in_nested_namespace(&enter).env("HOME", "/Users/me").run()
}

fn the_default_profile_allows_what_tools_need_and_no_more() {
    make_mac();
    let mut models = BTreeMap::new();
    for row in include_str!("fixtures/mac-accesses.txt").lines().filter(|row| !row.is_empty() && !row.starts_with('#'))
    {
        let [flags, operation, subject, verdict] = row.split('|').map(str::trim).collect::<Vec<_>>()[..] else {
            panic!("{row}")
        };
        let model = models.entry(flags).or_insert_with(|| Model::of_printed(&print_profile(flags).ok().stdout));
        assert_eq!(model.allows(operation, subject), verdict == "allow", "{row}");
    }
}

fn ports_stay_closed_if_the_hosts_servers_cannot_be_told_from_the_boxs() {
    make_mac();
    print_profile("--macos-allow localhost --block 127.0.0.1")
        .refused(&["--macos-allow localhost", "limits the hosts"]);
    print_profile("--publish 3000 --policy offline").refused(&["a server on port 3000", "limits the hosts"]);
    write_program("/home/outside/sbin/netstat", "echo 'tcp6 0 0 ::1.5432 *.* LISTEN'");
    print_profile("--macos-allow localhost").refused(&["netstat does not list"]);
    print_profile("").ok();
}

fn every_folder_on_the_boxs_path_is_open() {
    write_program("~/tools/tool", "");
    let path = in_real_home("/missing/bin:~/tools:~/.ssh:node_modules/.bin:~/project/later:/usr/bin:/bin");
    let open = in_real_home("~/tools:node_modules/.bin:~/project/later:/usr/bin:/bin");
    as_on_a_mac("").env("PATH", &path).sh("tool; echo $PATH").prints(&open);
    ralph("").env("PATH", &path).sh("echo $PATH").prints(&path);
}

fn everyday_tools_work_with_no_tmp() {
    commit_project();
    let mut inside = as_on_a_mac("--profile claude").session();
    let commit = "zsh -fc 'git commit -q --allow-empty -m \"$(cat <<END\nby zsh\nEND\n)\"'";
    inside.sh(&format!("{commit}; git log -1 --format=%s")).prints("by zsh");
    inside.sh(&format!("unset TMPPREFIX; {commit}")).fails();
    inside.sh(r#"mktemp; node -e 'require("child_process").execFileSync("git", ["status"])'"#).ok();
    inside
        .sh("case $TMPDIR in */) mkdir $CLAUDE_CODE_TMPDIR/a $CLANG_MODULE_CACHE_PATH; ls $TMPDIR; esac")
        .ok()
        .shows("a\nclang\n");
    inside.finish();
    as_on_a_mac("").sh("echo $SSL_CERT_FILE $PIP_USE_DEPRECATED").prints("/etc/ssl/cert.pem legacy-certs");
    as_on_a_mac("").env("SSL_CERT_FILE", "/etc/mine.pem").sh("echo $SSL_CERT_FILE").prints("/etc/mine.pem");
}

fn a_profile_names_the_switch_that_its_tools_may_need() {
    let launch = |flags| as_on_a_mac(&format!("--profile github {flags}")).env("GH_TOKEN", "made-up");
    launch("--macos-allow trustd").sh("true").ok().lacks("trustd");
    launch("").sh("true").ok().notes(&["github", "--macos-allow trustd"]);
}

fn doctor_tries_the_tools_and_names_one_that_fails_only_in_a_box() {
    let doctor = ralph("doctor --tools --isolation landlock");
    assert_eq!(doctor.run().ok().stdout.matches(" works ").count(), 6);
    write_program("/home/outside/bin/mktemp", "exec /usr/bin/mktemp -p /tmp \"$@\"");
    write_program("/home/outside/bin/zsh", "exit 1");
    let run = doctor.env("PATH", "/home/outside/bin:/usr/bin:/bin").run().exits(1);
    let verdict = |tool: &str| run.stdout.lines().find_map(|line| line.strip_prefix(tool)?.split_whitespace().next());
    assert_eq!(["mktemp", "zsh", "git", "codex"].map(verdict), ["FAILED", "skipped", "works", "skipped"].map(Some));
}

fn with_keychain() -> Launch {
    write("/home/outside/sbin/security", include_str!("fixtures/security.py"));
    host("chmod +x /home/outside/sbin/security; mkdir -p ~/.claude");
    write(ITEM, &expired_login().to_string());
    as_on_a_mac("--profile claude").in_nested_namespace(WITH_APPLES_PROGRAMS)
}

fn a_login_in_the_keychain_stays_there_and_is_refreshed_there() {
    let launch = with_keychain();
    launch.sh(&format!("{ASK}; set +e; {LOOK}")).prints("200");
    assert_refreshes(1);
    assert!(read(ITEM).contains("strict-refresh-1") && !read("seen").contains("strict-"));
    host("ls ~/Library/Keychains; ! grep -r 'strict-[ar]' ~/.claude ~/.local/state")
        .prints("tester@Claude Code-credentials");

    // Claude Code names the item after a folder that is not the usual one.
    let moved = launch.clone().env("CLAUDE_CONFIG_DIR", "/home/outside/claude");
    moved.sh(ASK).fails();
    host("cd ~/Library/Keychains; mv tester@* \"$(ls)-$(printf /home/outside/claude | sha256sum | cut -c -8)\"");
    moved.sh(ASK).prints("200");
    write("~/Library/Keychains/locked", "");
    moved.sh("true").ok().notes(&["keychain is locked", "security unlock-keychain"]);
}

fn a_keychain_that_cannot_be_written_costs_no_login() {
    write("~/Library/Keychains/read-only", "");
    with_keychain().sh(ASK).ok().notes(&["keychain's item", "can't be written"]);
    assert_refreshes(0);
}
