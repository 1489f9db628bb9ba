//! `--resume`: what it remembers, and what survives `kill -9`.

use std::time::Duration;

use super::*;
use crate::looping::with_script;
use crate::services::with_suggested_services;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        a_loop_that_the_first_release_saved_is_resumed,
        kills_at_random_moments_lose_and_repeat_no_task,
        a_task_that_was_waiting_to_be_merged_is_not_done_again,
        a_rebase_that_was_killed_as_it_began_does_not_block_the_merge,
        a_commit_of_the_users_on_the_branch_is_kept,
    }
    [Claude, Git, Hosts, Python, Program("redis-server"), Program("pg_ctlcluster")] full_only => {
        real_claude_finishes_ten_stories_with_four_workers_and_their_own_databases,
    }
};

/// The other tests get `--isolation`, which is one of the flags that this is about.
pub const WITHOUT_FLAGS: &[Group] = tests! {
    [Git] => { resume_remembers_the_command_the_flags_and_the_copy, }
};

fn resume_remembers_the_command_the_flags_and_the_copy() {
    write_program("agent", r#"echo "args: $*, $A$B."; date +%N >work"#);
    write("PROMPT.md", "Work.");
    looped("--copy=night --env A=a --max-iterations 1 ./agent --model big").run().exits(2);
    looped("--resume --max-iterations 2").run().exits(2).shows("args: --model big, a.").shows("in the copy night");
    looped("--resume --max-iterations 3").exec(&["./agent"]).exits(2).shows("args: --model big, a.");
    looped("--resume --max-iterations 4 --env B=b").run().exits(2).shows("args: --model big, ab.");
    looped("--resume --max-iterations 5 --env B=c")
        .exec(&["./agent", "small"])
        .exits(2)
        .shows("args: small, c.")
        .notes(&["only the flags that you give now"]);
    looped("--resume --no-copy").run().refused(&["no unfinished loop"]);
    assert!(!exists("work"));
}

fn a_loop_that_the_first_release_saved_is_resumed() {
    with_script(looped("--max-iterations 1"), "true").exits(2);
    write("saved", include_str!("../../fixtures/state-0.1.0/loop.json"));
    host("mv saved $(echo ~/.local/state/ralph-box/projects/*/loop.json)");
    looped("--resume").run().refused(&["no agent was given"]);
    let run = with_script(looped("--resume --max-iterations 3 --check true"), "cat; echo FIN").ok();
    run.shows("the check `echo red; false` exited with 1").shows("3 iterations,").notes(&["3 iterations, 2h"]);
}

fn a_rebase_that_was_killed_as_it_began_does_not_block_the_merge() {
    project_with("a");
    let leave_half_a_rebase =
        "git branch --show-current >.git/ralph-box-rebasing; git checkout -q --detach HEAD~; mkdir .git/rebase-merge";
    let script = finishing(&format!("touch work; git add work; git commit -qm work; {leave_half_a_rebase}"));
    with_script(in_parallel("--jobs 1 --max-iterations 1"), &script).ok();
    assert_eq!(merged_subjects(), ["work"]);
}

fn kills_at_random_moments_lose_and_repeat_no_task() {
    project_with("a b c da e f gd h i j");
    let script = finishing("echo $id >>log-$id; echo $id >>progress.txt");
    let mut random = fastrand::Rng::with_seed(seeds(0..1).start);
    kill(in_parallel("--jobs 3 --check true").start(&script));
    while json_of("log --report --json")["summary"].is_null() {
        let before = host("git rev-parse -q --verify night || git rev-parse HEAD").stdout;
        let seconds = Duration::from_millis(random.u64(50..1500)).as_secs_f64() * time_limit(1).as_secs_f64();
        let run = looped("--resume").under(&["timeout", "--foreground", "-s", "KILL", &seconds.to_string()]).run();
        eventually("the loop's end", || count_launchers() == 0);
        host(&format!(
            "git merge-base --is-ancestor {} $(git rev-parse -q --verify night || echo HEAD)",
            before.trim()
        ));
        if run.stderr.contains("no unfinished loop") {
            break;
        }
        assert!(matches!(run.status.code(), Some(0 | 137)), "{}", run.status);
    }
    let mut subjects = merged_subjects();
    subjects.sort();
    assert_eq!(subjects, "abcdefghij".chars().map(|id| format!("{id}: Story {id}")).collect::<Vec<_>>());
    host("git show night:prd.json | grep -c '\"passes\": true'; git fsck --no-dangling").prints("10");
}

fn a_task_that_was_waiting_to_be_merged_is_not_done_again() {
    project_with("a b");
    write("~/.config/ralph-box/config.toml", "[loop]\njobs = 2\nbranch = 'night'");
    let running = looped("--plan prd.json --check").flag("sleep 98765").start(&finishing(": >$id"));
    eventually("the queue", || ralph("ps").run().stdout.contains("merge queue"));
    kill(running);
    host("rm ~/.config/ralph-box/config.toml");
    with_script(looped("--resume --check true"), "echo ran").ok().lacks("ran\n");
    assert_eq!(merged_subjects().len(), 2);
}

fn a_commit_of_the_users_on_the_branch_is_kept() {
    project_with("a");
    let check = format!("echo checking; until [ -e {OUTSIDE}/go ]; do sleep 0.05; done");
    let running = in_parallel(&format!("--ro {OUTSIDE} --check")).flag(&check).start(&finishing(": >$id"));
    running.wait_for_stdout("checking");
    host(&format!("git branch night $(git commit-tree -p HEAD -m mine HEAD^{{tree}}); : >{OUTSIDE}/go"));
    assert_eq!(running.finish().ok().stdout.matches("checking").count(), 2);
    assert_eq!(merged_subjects(), ["mine", "a: Story a"]);
}

fn real_claude_finishes_ten_stories_with_four_workers_and_their_own_databases() {
    with_suggested_services();
    host("sed -i '/^\\[setup/,/^run/d' .ralph-box.toml");
    ralph("trust").run().ok();
    write_program(
        "work",
        r#"set -e; id=$RALPH_BOX_TASK_ID; echo >>~/turns
        sql() { psql postgres://postgres@localhost:5432 -qtAc "$1"; }
        sql "create table mine as select '$id'"; sleep 1; sql 'table mine' >story-$id
        case $id$(wc -l <~/turns) in
        [ab]1) echo $id >README ;; [ab]*) echo both >README ;;
        [cd]1) : >clash-$id ;; [cd]*) rm -f clash-$id ;;
        esac
        git add -A; git commit -qm "work on $id""#,
    );
    write_prd("a b c d ea fb gc hd i jefgh");
    write("PROMPT.md", &format!("<run>./work</run> <say>{DONE}</say> Thanks.\n"));
    commit_project();
    write(&format!("{OUTSIDE}/failure"), "529");
    // Without this, claude would get past the 529 by itself.
    let with_key = |launch: Launch| {
        launch.env("ANTHROPIC_API_KEY", "sk-ant-made-up-0123456789abcdefghij").env("CLAUDE_CODE_MAX_RETRIES", "0")
    };
    let check = "pg_isready -qh localhost && [ $(ls | grep -c clash) -lt 2 ]";
    let running = with_key(in_parallel("--jobs 4 --check").flag(check)).spawn(&["claude"]);
    for notice in ["API is down: waiting", "a conflict in README", "the check failed"] {
        within(70, notice, || running.stderr().contains(notice));
    }
    within(70, "five merges", || running.stderr().matches(": merged").count() >= 5);
    kill(running);
    with_key(looped("--resume")).run().ok().shows("10 of 10 tasks merged");

    let ids = "a b c d e f g h i j";
    host(&format!("for id in {ids}; do git show night:story-$id; done | xargs")).prints(ids);
    host("git log --diff-filter=A --name-only --format= HEAD..night | grep -c story-").prints("10");
    host("git show night:README; git show night:prd.json | grep -c '\"passes\": true'").prints("both\n10");
    let rows = json_of("log --report --json")["rows"].take();
    assert!(
        rows.as_array().unwrap().iter().all(|row| row["outcome"] == "merged" && row["cost"].as_f64() > Some(0.0)),
        "{rows}"
    );
    assert!(read(rows[9]["transcript"].as_str().unwrap()).contains(r#""type":"result""#));
}
