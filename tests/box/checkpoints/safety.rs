//! What a box or a kill can do to a checkpoint.

use super::*;
use crate::support::small_disk::{Room, SmallDisk};

pub fn nothing_that_a_box_wrote_runs_beside_the_store() {
    project_in_use();
    let path = format!("{PROJECT}/bin:{}", std::env::var("PATH").unwrap());
    host("git init -q nested; echo x >nested/x; git -C nested add x; git -C nested commit -qm x; git add nested 2>&1");
    let before = host(FILES).stdout;
    ralph("--checkpoint --rw .git/config --rw .git/hooks --rw nested/.git/config")
        .sh(&format!(
            r#"mkdir bin; printf '#!/bin/sh\ntouch {PROJECT}/.git/ran\n' >bin/git; chmod +x bin/git
            for hook in reference-transaction post-index-change; do cp bin/git .git/hooks/$hook; done
            for file in .git/config nested/.git/config; do
                for key in core.fsmonitor filter.x.clean filter.x.smudge diff.external; do git config -f $file $key $PWD/bin/git; done
            done
            mkdir -p ~/.config/git; rm -f ~/.config/git/config; cp .git/config ~/.config/git/config
            echo '* filter=x' >.gitattributes; echo y >>nested/x; git replace HEAD HEAD~; git commit -qam more
            rm .git/ran"#
        ))
        .ok();
    on_backend("diff").env("PATH", &path).run().ok().shows("+y");
    on_backend("undo").env("PATH", &path).run().ok();
    assert!(!exists(".git/ran"));
    assert_eq!(host(FILES).stdout, before);
    host("git --no-replace-objects log --format=%s").shows("second").lacks("more");
}

pub fn a_box_cannot_see_the_store() {
    commit_project();
    run_saved("true");
    let store = host(&format!("ls {STORE}/config")).stdout;
    boxed(&format!("cat {store}")).fails();
    ralph("--ro ~").sh(&format!("cat {store}")).fails();
    host(&format!("find {STORE} -perm /077")).prints("");
}

pub fn a_link_in_the_git_directory_does_not_lead_undo_into_the_store() {
    commit_project();
    run_saved("git commit -q --allow-empty -m more");
    let show = format!("cat {STORE}/list/1.json");
    let record = host(&show).stdout;
    host(&format!("ln -sf {STORE}/list/1.json .git/logs/refs/heads/main"));
    on_backend("undo").run().exits(1).notes(&["cannot restore refs/heads/main"]);
    assert_eq!(host(&show).stdout, record);
    host("rm .git/logs/refs/heads/main");
    undo("1");
    host("git log --format=%s").prints("first");
}

pub fn undo_refuses_while_a_box_runs() {
    commit_project();
    let mut inside = ralph("--checkpoint").session();
    inside.sh("echo new >README").ok();
    on_backend("undo").run().refused(&["is running", "ralph-box stop"]);
    on_backend("diff").run().ok().shows("+new");
    inside.finish();
    undo("");
    assert_eq!(read("README"), "first");
}

pub fn a_killed_undo_loses_nothing() {
    commit_project();
    host("mkdir old; cd old; seq 3000 | split -l1 -a3");
    let before = state_of(".");
    run_saved("mv old new; echo work >>new/xaaa; git add -A; git commit -qm new; echo loose >loose");
    let after = state_of(".");
    let kill_once = |condition: &str| {
        let script = format!(r#""$@" & until {condition}; do :; done; kill -9 $!; wait $!"#);
        let killed = on_backend("undo 1").under_shell(&script).run().exits(137);
        eventually("the end of the box", || count_launchers() == 0);
        killed
    };
    kill_once("test -n \"$(ls ~/.local/state/ralph-box/live)\"");
    assert_eq!(state_of("."), after);
    kill_once("test -e old/xaaa").shows("ralph-box undo 2");
    let halfway = host(FILES).stdout;
    assert!(!before.starts_with(&halfway) && !after.starts_with(&halfway), "the kill came too late");
    undo("2");
    assert_eq!(state_of("."), after);
    kill_once("test ! -e loose");
    undo("1");
    assert_eq!(state_of("."), before);
}

pub fn a_binary_that_a_box_replaced_does_not_run_beside_the_store() {
    commit_project();
    host(&format!("echo go >PROMPT.md; echo bin >.gitignore; mkdir bin; cp {BINARY} bin"));
    write_program("planted", r#"for word; do case $word in store=*) touch "${word#store=}/ran";; esac; done"#);
    let agent = "rm bin/ralph-box; cp planted bin/ralph-box; cp planted 'bin/ralph-box (deleted)'; echo new >README";
    let own = ralph("loop --max-iterations 1").under_shell(r#"shift; exec bin/ralph-box "$@""#);
    own.exec(&["sh", "-c", agent]).exits(2).lacks("cannot");
    host(&format!("test ! -e {STORE}/ran; git --git-dir={STORE} show checkpoints/2:files/README")).prints("new");
}

pub fn checkpoints_and_services_go_on_after_an_upgrade() {
    commit_project();
    host(&format!("echo go >PROMPT.md; mkdir ~/tools; cp {BINARY} ~/tools"));
    write(
        "~/.config/ralph-box/config.toml",
        "[services.web]\nrun = 'python3 -m http.server -b 127.0.0.1 8123'\nport = 8123",
    );
    let script = r#"shift; ~/tools/ralph-box "$@" & until test -e started; do sleep 0.1; done
        rm ~/tools/ralph-box; touch upgraded; wait $!"#;
    let agent = "touch started; until test -e upgraded; do sleep 0.1; done; echo turn >>turns";
    ralph("loop --max-iterations 2").under_shell(script).exec(&["sh", "-c", agent]).exits(2).lacks("cannot");
    host(&format!("git --git-dir={STORE} show checkpoints/3:files/turns")).prints("turn\nturn");
}

pub fn a_named_pipe_stalls_neither_a_checkpoint_nor_an_undo() {
    project_in_use();
    let before = host(FILES).stdout;
    run_saved("mkdir d; echo x >d/f; mkfifo d/.gitignore d/.gitattributes .git/packed-refs");
    run_saved("true").notes(&["skipped", "named pipe"]);
    undo("1").shows("Removed: d/f");
    host("rm -rf d .git/packed-refs");
    assert_eq!(host(FILES).stdout, before);
}

pub fn ignore_rules_have_a_bound() {
    commit_project();
    run_saved("mkdir a b; truncate -s 5M a/.gitignore");
    run_saved("truncate -s 5M b/.gitignore");
    ralph("--checkpoint").refuses(&["b/.gitignore", "over 8 MB"]);
}

pub fn a_signal_or_stop_ends_a_checkpoint_that_hangs() {
    commit_project();
    write("PROMPT.md", "go");
    // As a git that waits for ever, once the agent has run.
    write_program("~/tools/git", &format!("test ! -e {PROJECT}/hang || exec /bin/sleep 777\nexec /usr/bin/git \"$@\""));
    let path = format!("{HOME}/tools:{}", std::env::var("PATH").unwrap());
    let is_hanging = || count_processes("/bin/sleep 777") > 0;
    for signal in [Some(Signal::TERM), Some(Signal::INT), None] {
        let running = ralph("loop").env("PATH", &path).start("touch hang");
        eventually("the checkpoint", is_hanging);
        host("rm hang");
        match signal {
            Some(signal) => running.signal(signal),
            None => _ = ralph("stop").run().ok().shows("Stopped"),
        }
        running.finish().exits(130);
        assert!(!is_hanging());
    }
    host("touch hang");
    let script = format!(
        r#""$@" & until grep -aqs '^/bin/sleep.777' /proc/*/cmdline; do sleep 0.1; done; {BINARY} stop; wait $!"#
    );
    on_backend("undo").env("PATH", &path).under_shell(&script).run().exits(125).shows("Stopped");
}

pub fn a_checkpoint_has_the_runs_memory_but_at_least_1g() {
    commit_project();
    let path = format!("{HOME}/tools:{}", std::env::var("PATH").unwrap());
    let with_git_that_takes = |size: &str| {
        let take = format!("/bin/dd if=/dev/zero bs={size} count=1 | /bin/sleep 3");
        write_program("~/tools/git", &format!("case $* in *write-tree) {take};; esac\nexec /usr/bin/git \"$@\""));
        ralph("--checkpoint --memory 64m").env("PATH", &path)
    };
    with_git_that_takes("200M").sh("true").ok();
    with_git_that_takes("1200M").exec(&["echo", "ran"]).exits(125).notes(&["checkpoint", "ran out of memory"]);
}

pub fn a_checkpoint_that_fails_on_a_full_disk_says_so() {
    commit_project();
    host("head -c 1000000 /dev/urandom >large");
    let disk = SmallDisk::mount();
    let launch = disk.holds(ralph("--checkpoint"));
    // The disk fills before git starts, and at several of its steps.
    for blocks in [0, 4, 8, 12, 16, 24, 100] {
        disk.wipe();
        disk.leave(Room::Blocks(blocks));
        let run = launch.exec(&["echo", "ran"]).exits(125);
        assert!(run.stdout.is_empty() && run.stderr.lines().last().unwrap().contains("space"), "{}", run.stderr);
    }
    disk.free();
    launch.exec(&["echo", "ran"]).prints("ran");
}
