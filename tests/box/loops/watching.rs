//! `ps` while a loop runs, and `log` and `diff` the next morning.

use super::*;
use crate::looping::{COUNT, with_script};
use crate::support::tmux::Terminal;

pub const TESTS: &[Group] = tests! {
    [Git, Curl, Hosts] => {
        ps_shows_each_workers_task_tokens_and_wait,
        a_plain_log_leaves_out_allowed_connections,
    }
    [Git, Tmux] => {
        watch_shows_the_chosen_workers_output_in_80_columns,
    }
    [Git] => {
        the_night_is_one_command_away_whatever_ran_since,
        a_killed_loop_has_a_report_and_clean_removes_an_old_one,
    }
};

fn ps_shows_each_workers_task_tokens_and_wait() {
    project_with("a b c da");
    let ask = r#"curl -fso /dev/null https://api.anthropic.com/v1/messages -d '{"model":"m","messages":[]}'"#;
    let launch = in_parallel("--jobs 3 --allow api.anthropic.com --price 100 --check").flag("sleep 98765");
    let running = launch.start(&finishing(&format!("[ $id != a ] || {{ {ask}; sleep 98765; }}")));
    let seen = || {
        let status = json_of("ps --json")["runs"][0]["loop"].take();
        let mut states: Vec<String> =
            status["workers"].as_array().unwrap().iter().map(|it| it["state"].to_string()).collect();
        states.sort();
        json!([states.concat(), status["tokens"], status["workers"][0]["tokens"], status["total"]])
    };
    eventually("all three states", || {
        seen() == json!([r#""running the check""waiting: merge queue""working""#, 10585, 10585, 4])
    });
    let table = ralph("ps").run().ok().stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(table.contains("0 0/4 10k $1.06 3 workers night a 1 10k $1.06 working Story a"), "{table}");
    ralph("stop").run().ok();
    running.finish().exits(130).shows("waits for a").shows("10585 tokens");
    assert_eq!(count_processes("sleep 98765"), 0);
}

fn watch_shows_the_chosen_workers_output_in_80_columns() {
    project_with("a b");
    let running =
        in_parallel("--jobs 2 -v").start(r"seq 200; printf '\033]0;x\007said by %s\n' $RALPH_BOX_TASK_ID; sleep 98765");
    ["[a] said by a", "[b] said by b"].iter().for_each(|line| running.wait_for_stdout(line));
    let terminal = Terminal::open();
    terminal.resize(80, 24);
    let modes = terminal.modes();
    terminal.enter(ralph("ps --watch").typed().trim_end_matches("--"));
    terminal.wait_for("200\nsaid by a");
    assert!(terminal.screen().contains("working    Story b"), "{}", terminal.screen());
    terminal.press("Down");
    terminal.wait_for("said by b");
    ralph("stop").run().ok();
    terminal.wait_for("No box is running");
    terminal.press("q");
    terminal.wait_for_prompt();
    assert_eq!(terminal.modes(), modes);
    ralph("ps --watch").run().refused(&["needs a terminal"]);
    running.finish().exits(130);
}

fn the_night_is_one_command_away_whatever_ran_since() {
    write("PROMPT.md", "Work.\n");
    write(".envrc", "mine");
    commit_project();
    let key = format!("ghp_{}", "a1B2".repeat(9));
    let work =
        format!("{COUNT}; echo said-$n {key}; echo $n >file$n; git add file$n; git commit -qm $n; echo more >>.envrc");
    with_script(looped("--check true"), &format!("{work}; [ $n = 1 ] || echo '{DONE}'")).ok();
    ralph("status").run().exits(127);
    boxed("true").ok();

    ralph("log").run().ok().notes(&["ralph-box log --report"]);
    ralph("diff").run().exits(125).notes(&["starts at checkpoint 1"]);
    let run = ralph("log --report").run().ok().shows("Done: the agent says so").shows("Held for your review: .envrc");
    let rows = json_of("log --report --json")["rows"].take();
    assert_eq!(
        json!([rows[0]["commits"], rows[0]["check"], rows[1]["check"], rows[1]["checkpoint"]]),
        json!([1, null, true, "3"])
    );
    let transcript = rows[0]["transcript"].as_str().unwrap();
    run.shows(transcript);
    assert_eq!(read(transcript), "said-1 ***");
    ralph("diff 2 3").run().ok().shows("New commits: 1").shows("b/file2").lacks("file1");
    ralph("diff 2 9").run().exits(125).notes(&["no checkpoint is called `9`"]);
    // The report has named the held change, but not shown it.
    ralph("trust").run().ok().shows("+minemore").lacks("Trusted");

    let listed = json_of("log --list --json")["runs"].take();
    let endings: Vec<_> = listed.as_array().unwrap().iter().map(|run| json!([run["kind"], run["ending"]])).collect();
    assert_eq!(json!([endings[0], endings.last()]), json!([["loop", "done"], ["run", "exit 0"]]));
    ralph("log --list").run().ok().shows(listed[0]["run"].as_str().unwrap());
}

fn a_killed_loop_has_a_report_and_clean_removes_an_old_one() {
    ralph("log --report").run().refused(&["no log of a loop"]);
    let running = looped("").start(&format!("{COUNT}; : >file$n; [ $n = 1 ] || {{ echo stuck; sleep 98765; }}"));
    running.wait_for_stdout("stuck");
    ralph("log --report").run().ok().shows("not done yet").shows("still running");
    kill(running);
    ralph("log --report").run().ok().shows("not done yet").shows("It was killed");
    host("touch -d '8 days ago' ~/.local/state/ralph-box/projects/*/logs/*.jsonl");
    ralph("clean").run().ok();
    host("ls ~/.local/state/ralph-box/projects/*/logs").prints("");
}

fn a_plain_log_leaves_out_allowed_connections() {
    ralph("--allow example.com").sh("curl -s http://example.com; curl -s http://other.test").ok();
    ralph("log").run().ok().shows("verdict=refused").lacks("verdict=allowed").lacks("closed");
    ralph("log -v").run().ok().shows("verdict=allowed").shows("closed");
    ralph("log --json").run().ok().shows(r#""verdict":"allowed""#);
}
