//! Plans and checks, in a loop with one worker.

use super::*;
use crate::looping::{COUNT, with_script};

pub const TESTS: &[Group] = tests! {
    [Git] => {
        open_tasks_overrule_the_marker_and_are_named_in_the_next_prompt,
        a_plan_that_the_agent_breaks_or_deletes_is_not_done,
        a_plan_with_no_task_or_in_utf16_is_named_at_the_start,
        check_each_feeds_every_failure_back,
        a_check_whose_program_is_missing_is_named_at_the_start_and_in_the_report,
        init_writes_a_prompt_and_a_plan_that_work_and_overwrites_nothing,
    }
};

fn open_tasks_overrule_the_marker_and_are_named_in_the_next_prompt() {
    write_prd("a b");
    let script =
        finishing(&format!(r#"{COUNT}; cat >~/prompt$n; sed -i '0,/"passes": false/s//"passes": true/' prd.json"#));
    with_script(looped("--plan prd.json"), &script).ok().shows("2 iterations,").notes(&["(1 of 2 checkboxes ticked)"]);
    let second = read(&format!("{}/prompt2", stored_home()));
    assert!(
        second.contains("open tasks") && second.ends_with("- b: Story b") && !second.contains("Story a"),
        "{second}"
    );
}

fn a_plan_that_the_agent_breaks_or_deletes_is_not_done() {
    for (damage, cause) in [("echo , >>prd.json", "not a valid prd.json"), ("rm -f prd.json", "no such file")] {
        write_prd("a");
        with_script(looped("--plan prd.json --max-iterations 2"), &finishing(&format!("cat; {damage}")))
            .exits(2)
            .shows(cause);
    }
    write("PLAN.md", "- [ ] a\n");
    with_script(looped("--plan PLAN.md"), &finishing(": >PLAN.md")).ok().shows("had 1 checkbox, and now has 0");
}

fn a_plan_with_no_task_or_in_utf16_is_named_at_the_start() {
    for plan in ["# Ideas\n- one\n", r#"{"stories": []}"#] {
        write("plan", plan);
        with_script(looped("--plan plan"), &finishing("")).ok().notes(&["plan: it has no task", DONE]);
    }
    host("echo '- [ ] a' | iconv -t UTF-16 >plan");
    looped("--plan plan").refuses(&["plan: it is in UTF-16"]);
}

fn check_each_feeds_every_failure_back() {
    let script = format!("{COUNT}; grep -c wrong-42; : >file$n; [ $n != 3 ] || echo '{DONE}'");
    let check = "test -e file2 || { echo wrong-$((6 * 7)); false; }";
    let run = with_script(looped("--check-each --check").flag(check), &script).ok();
    run.shows("0\nwrong-42\n1\n0\n")
        .notes(&["iteration 1", "the check failed"])
        .notes(&["iteration 2", "not done yet"]);
    let checks: Value =
        json_of("log --report --json")["rows"].as_array().unwrap().iter().map(|row| row["check"].clone()).collect();
    assert_eq!(checks, json!([false, true, true]));
}

fn a_check_whose_program_is_missing_is_named_at_the_start_and_in_the_report() {
    let run = with_script(looped("--check").flag("true && no-such-pnpm tset"), &finishing("")).exits(1);
    assert!(run.stderr.find("the check needs no-such-pnpm") < run.stderr.find("iteration 1"));
    run.notes(&["the check needs no-such-pnpm"])
        .shows("The latest check failed: `true && no-such-pnpm tset` exited with 127");
    with_script(looped("--check").flag("CI=1 ls && cd / && true"), &finishing("")).ok().lacks("the check needs");
}

fn init_writes_a_prompt_and_a_plan_that_work_and_overwrites_nothing() {
    ralph("init --loop").run().ok().shows("Wrote PROMPT.md").shows("Wrote PLAN.md").shows("Wrote .ralph-box.toml");
    looped("--plan PLAN.md --max-iterations 1").exec(&["cat"]).exits(2).notes(&["it has no task"]);
    host("echo '- [ ] mine' >>PLAN.md; rm PROMPT.md; echo '# mine' >>.ralph-box.toml");
    ralph("init --loop").run().ok().shows("Wrote PROMPT.md").shows("Kept PLAN.md");
    assert!(read(".ralph-box.toml").ends_with("# mine"));
    with_script(looped("--plan PLAN.md"), r"sed -i 's/\[ \] mine/[x] mine/' PLAN.md")
        .ok()
        .notes(&["1 of 1 checkbox ticked"]);
}
