//! What an undo brings back after the worst, and how the store is kept sound and small.

use super::*;
use crate::looping::{looped, with_script};
use crate::support::small_disk::{Room, SmallDisk};

pub fn submodules_and_nested_repositories_come_back_with_their_history() {
    write(".gitignore", "*.out\n");
    commit_project();
    host(
        "git init -q ~/lib; (cd ~/lib; echo a >kept.out; git add -A; git commit -qm pushed)
        git -c protocol.file.allow=always submodule add -q ~/lib lib; (cd lib; git commit -qm unpushed --allow-empty)
        git commit -qam submodule; git init -q a/b/c/d; cd a/b/c/d; echo b >b; git add b; git commit -qm b; echo c >c; git add c",
    );
    let states = || [".", "lib", "a/b/c/d"].map(state_of);
    let before = states();
    run_saved("cd lib; git commit -qm more --allow-empty; cd ../a/b/c/d; git commit -qm more");
    let after = states();
    undo("");
    assert_eq!(states(), before);
    undo("2");
    assert_eq!(states(), after);

    run_saved("rm -rf .git lib a 2>/dev/null || :");
    undo("").notes_nothing();
    assert_eq!(states(), after);
    host("git -C lib remote").prints("origin");
}

pub fn what_no_checkpoint_can_hold_is_named_when_it_is_gone() {
    write(".gitignore", "*.db\nnode_modules\n");
    commit_project();
    write(".git/lfs/objects/ab/cd/abcd", "large");
    host("git worktree add -q tree; touch local.db; mkdir node_modules; touch node_modules/x");
    run_saved("rm -r local.db node_modules");
    undo("").shows("not saved because git ignores it: local.db").lacks("node_modules");
    run_saved("rm -rf .git/lfs tree");
    on_backend("undo").run().exits(1).notes(&["cannot bring back .git/lfs, tree"]);
}

pub fn a_file_that_the_user_saves_during_an_undo_is_kept() {
    host("seq 400 | split -l1");
    commit_project();
    run_saved("for f in x*; do echo box >$f; done; echo box >zz");
    // The line comes once the present state is saved, and these two files are the last to be restored and removed.
    let save = r#""$@" | { read line; echo mine | tee xpj >zz; cat; }"#;
    on_backend("undo").under_shell(save).run().notes(&["xpj", "kept"]).notes(&["zz", "kept"]);
    assert_eq!(["xaa", "xpj", "zz"].map(read), ["1", "mine", "mine"]);
}

pub fn a_damaged_store_is_noticed_and_filled_again() {
    project_in_use();
    host("seq 300 | split -l1");
    let before = state_of(".");
    run_saved("true");
    let loose =
        "$(git rev-parse $(git for-each-ref --format='%(refname)' | tail -1):files/src | sed 's,..,objects/&/,')";
    for damage in [
        format!("f={loose}; rm -f $f; : >$f"),
        format!("f={loose}; chmod +w $f; truncate -s -5 $f"),
        "f=$(ls objects/pack/*.pack | head -1); chmod +w $f; printf xxxx | dd of=$f bs=1 seek=900 conv=notrunc".into(),
        "rm -rf objects/??".into(),
    ] {
        host(&format!("cd {STORE}; {damage}"));
        run_saved("rm -rf ./* .git/* 2>/dev/null || :").notes(&["damaged"]);
        undo("");
        assert_eq!(state_of("."), before, "{damage}");
        run_saved("true").lacks("damaged");
    }
    for cache in ["index", "modes", "tracked-though-ignored", "objects-seen"] {
        host(&format!(": >{STORE}/{cache}"));
        run_saved("rm README").notes_nothing();
        undo("");
        assert_eq!(state_of("."), before, "{cache}");
    }
}

pub fn a_checkpoint_that_fills_the_disk_gives_the_room_back() {
    commit_project();
    let disk = SmallDisk::mount();
    let launch = disk.holds(ralph("--checkpoint"));
    launch.sh("true").ok();
    host("for f in a b c; do head -c 300000 /dev/urandom >$f; done");
    disk.leave(Room::Blocks(180));
    launch.exec(&["echo", "ran"]).exits(125).mentions(&["space"]);
    host(&format!("head -c 600000 /dev/zero >{}/room", disk.root));

    disk.free();
    host(&format!(
        "cd {}/ralph-box/projects/*/checkpoints; head -c 1000000 /dev/zero >objects/pack/tmp_pack_x",
        disk.root
    ));
    disk.holds(ralph("clean")).run().ok().shows("Freed 1.0 MB");
}

pub fn versions_of_a_large_file_take_the_room_of_about_one() {
    host("head -c 40000000 /dev/urandom >large");
    let before = host("cksum large").stdout;
    for _ in 0..4 {
        run_saved("echo line >>large");
    }
    let megabytes: u32 = host(&format!("du -sm {STORE} | cut -f1")).stdout.trim().parse().unwrap();
    assert!(megabytes < 50, "{megabytes}");
    undo("1");
    assert_eq!(host("cksum large").stdout, before);
}

pub fn old_checkpoints_expire_except_a_loops_start_and_those_of_the_first_release() {
    project_in_use();
    host(
        "git stash push -q src/a; echo staged >staged; git add staged; rm staged; git commit -qm gone --allow-empty --only",
    );
    write("PROMPT.md", "Work.\n");
    let before = state_of(".");
    run_saved("git reset -q --hard HEAD~; git stash clear; head -c 2000000 /dev/urandom >large");
    run_saved("rm large");
    with_script(looped("--max-iterations 12"), "date +%N >now").exits(2);
    // The first release wrote no `expires`.
    host(&format!(
        r#"cd {STORE}/list; sed -i 's/"time": "..../"time": "2020/' *; sed -i -z 's/,\s*"expires": true//' 1.json"#
    ));
    ralph("clean").run().ok().shows("Expired checkpoints: 3").shows("Freed 2.");
    let listed = ralph("diff --list").run().ok().stdout;
    let ids: Vec<_> = listed.lines().map(|line| line[..4].trim()).collect();
    assert_eq!(ids, ["1", "3", "6", "7", "8", "9", "10", "11", "12", "13", "14", "15"]);
    on_backend("undo 2").run().exits(125).notes(&["checkpoint 2 has expired"]);
    host("rm -rf ./* .git/objects/*");
    undo("1");
    host("git reflog expire --stale-fix --all");
    assert_eq!(state_of("."), before);
}

pub fn clean_removes_the_state_of_a_project_that_is_gone_only_when_asked() {
    for name in ["gone", "older", "kept"] {
        host(&format!("mkdir ~/{name}; echo a >~/{name}/a"));
        ralph("--checkpoint").in_folder(&format!("~/{name}")).sh("true").ok();
    }
    ralph("--copy").in_folder("~/gone").sh("echo work >work").ok();
    // The first release did not record a project's root.
    host("rm -r ~/gone ~/older; cd ~/.local/state/ralph-box/projects; rm older-*/root.json");
    let stores =
        || host("cd ~/.local/state/ralph-box; ls -d projects/*/checkpoints copies/*/*/files/work | cut -d- -f1").stdout;
    ralph("clean").run().ok().shows("2 projects").shows("ralph-box clean --gone");
    assert_eq!(stores(), "copies/gone\nprojects/gone\nprojects/kept\nprojects/older\n");
    ralph("clean --gone").run().ok().shows("a copy of /home/tester/gone");
    assert_eq!(stores(), "copies/gone\nprojects/kept\n");
}

pub fn output_that_cannot_be_written_is_an_error_but_a_closed_pipe_is_not() {
    commit_project();
    run_saved("seq 100000 >README");
    for words in ["diff", "diff --list", "log", "ps"] {
        ralph(words).under_shell(r#""$@" >/dev/full"#).run().exits(125).notes(&["cannot write the output", "No space"]);
        ralph(words).under_shell(r#"{ "$@"; echo $? >&2; } | :"#).run().notes_nothing().lacks("125");
    }
}
