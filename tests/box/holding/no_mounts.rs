//! Under Landlock the box has no private view of guarded files. Known and harmless changes stay, and the launcher
//! restores the file after any other change.

use super::*;
use crate::support::small_disk::SmallDisk;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        known_content_stays,
        unknown_content_is_put_back_and_trust_takes_it_in,
        a_new_guarded_file_is_quarantined_and_trust_takes_it_in,
        an_upstream_set_on_either_side_stays,
        a_prompt_edited_during_a_loop_is_taken_with_trust,
    }
    [] => {
        the_only_original_survives_a_full_disk_and_trust,
    }
};

fn known_content_stays() {
    commit_mine(&[TASKS, MCP]);
    branch("up", &format!("echo up | tee {TASKS} >.envrc; rm {MCP}"));
    boxed("git merge -q up").ok().lacks("put back").lacks("quarantined");
    assert_eq!([TASKS, ".envrc", MCP].map(content), ["up", "up", ""]);
    host("git status -s").prints("");
}

fn unknown_content_is_put_back_and_trust_takes_it_in() {
    commit_mine(&[TASKS]);
    let mut inside = ralph("").session();
    inside.sh(&format!("echo boxed >{TASKS}")).ok();
    wait_until_host_has(TASKS, "mine");
    inside.finish().mentions(&["put back", TASKS]).mentions(&["ralph-box trust"]).mentions(&["--guards git", "--copy"]);
    trust(TASKS).shows("+boxed");
    boxed(&format!("cat {TASKS}")).prints("boxed").notes_nothing();
}

fn a_new_guarded_file_is_quarantined_and_trust_takes_it_in() {
    commit_project();
    boxed("echo boxed >.envrc").ok().mentions(&["quarantined", ".envrc"]).mentions(&["ralph-box trust"]);
    assert!(!exists(".envrc"));
    trust(".envrc");
    assert_eq!(read(".envrc"), "boxed");
}

fn an_upstream_set_on_either_side_stays() {
    commit_project();
    let mut inside = add_origin().session();
    host("git switch -qc outer; git push -qu origin outer");
    inside.sh("git switch -qc inner; git push -qu origin inner").ok();
    inside.sh("git config alias.c '!true'").ok();
    inside.finish().mentions(&["put back", ".git/config"]).lacks("--guards git");
    host("git rev-parse --abbrev-ref outer@{u} inner@{u}").prints("origin/outer\norigin/inner");
    assert!(!host_config().contains("alias"));
}

fn a_prompt_edited_during_a_loop_is_taken_with_trust() {
    commit_mine(&["PROMPT.md"]);
    let agent = "cat >/dev/null; touch started; until [ -e go ]; do sleep 0.05; done";
    std::thread::scope(|scope| {
        scope.spawn(|| {
            eventually("the iteration", || exists("started"));
            write("PROMPT.md", "edited\n");
            wait_until_host_has("PROMPT.md", "mine");
            write("go", "");
        });
        ralph("loop --max-iterations 1").exec(&["sh", "-c", agent]).mentions(&["PROMPT.md", "ralph-box trust"]);
    });
    trust("PROMPT.md");
    assert_eq!(read("PROMPT.md"), "edited");
}

fn the_only_original_survives_a_full_disk_and_trust() {
    let disk = SmallDisk::mount_at(PROJECT);
    let (envrc, original) = (format!("{}/.envrc", disk.root), "# the original\n".repeat(10_000));
    write(&envrc, &original);
    let mut inside = disk.holds(ralph("")).session();
    // Suspend the launcher, so that the disk is full by the time it tries to restore the file.
    inside.running.signal(Signal::STOP);
    inside.sh("echo boxed >.envrc; cat /dev/zero >filler").fails();
    inside.running.signal(Signal::CONT);
    inside.running.finish().mentions(&[".envrc"]);
    disk.holds(ralph("trust")).run();
    host(&format!("grep -rqx '# the original' {}/ ~/.local/state; rm {0}/filler", disk.root));
    disk.holds(ralph("")).sh("true").ok();
    assert!(read(&envrc) == original.trim(), "the original is not back");
}
