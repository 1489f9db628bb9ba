//! The loop with a script in the agent's place: its prompt, when it is done, and what a person sees.

use serde_json::{Value, json};

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        each_iteration_gets_the_prompt_byte_for_byte_in_a_fresh_box,
        the_agent_cannot_change_the_next_prompt_or_aim_it_at_a_secret,
        only_the_marker_in_the_agents_own_answer_ends_the_loop,
        a_ticked_plan_ends_the_loop,
        a_sample_in_indented_code_is_not_a_task,
        a_failed_check_goes_into_the_next_prompt,
        options_come_from_the_file_and_are_fixed_at_the_start,
        a_policy_file_that_the_agent_writes_widens_no_later_iteration,
        a_repository_that_the_agent_points_at_is_not_granted,
        bad_input_is_refused_before_anything_runs,
        a_project_has_one_loop_and_other_terminals_can_see_and_stop_it,
        an_interrupt_ends_the_agent_and_resume_goes_on,
        nothing_outlives_a_killed_loop,
        a_killed_loop_keeps_its_set_up_and_each_finished_iteration,
        the_report_says_what_to_review_and_reaches_notify,
        notify_never_runs_what_the_box_wrote,
        output_cannot_drive_the_terminal,
        what_follows_two_dashes_is_no_flag_of_the_agents,
        a_limit_that_goes_to_the_agent_is_warned_of,
    }
    [Git, Curl, Hosts] => {
        only_the_set_up_gets_its_hosts_and_only_once,
        a_host_that_is_allowed_meanwhile_stays_so_in_later_iterations,
        an_iteration_that_reached_hundreds_of_hosts_ends,
    }
};

pub const DONE: &str = "<promise>COMPLETE</promise>";
/// Shell text that sets `$n` to the number of this turn.
pub const COUNT: &str = "echo >>~/turns; n=$(wc -l <~/turns)";

/// A loop, with a prompt if there is none yet.
pub fn looped(flags: &str) -> Launch {
    if !exists("PROMPT.md") {
        write("PROMPT.md", "Work.\n");
    }
    ralph(&format!("loop {flags}"))
}

#[track_caller]
pub fn with_script(launch: Launch, script: &str) -> Outcome {
    launch.exec(&["sh", "-c", script])
}

fn each_iteration_gets_the_prompt_byte_for_byte_in_a_fresh_box() {
    host(r"printf -- '-a $(b)\0\377\r\n' >PROMPT.md; head -c 300000 /dev/urandom >>PROMPT.md; cp PROMPT.md first");
    let script = "cat >>given; ls $TMPDIR >>left; : >$TMPDIR/a; until [ -e go ]; do sleep 0.05; done";
    let running = looped("--max-iterations 2").start(script);
    eventually("the first prompt", || exists("left"));
    host("printf second >PROMPT.md; touch go");
    running.finish().exits(2);
    // Without mounts, the host's edit can't be told from the box's, and is put back.
    let second = if on_landlock() { "cat first" } else { "printf second" };
    host(&format!("{{ cat first; {second}; }} | cmp - given"));
    assert_eq!(read("left"), "");
}

fn the_agent_cannot_change_the_next_prompt_or_aim_it_at_a_secret() {
    plant(&["~/.ssh/id_ed25519"]);
    let aim = in_real_home("rm -f PROMPT.md; ln -s ~/.ssh/id_ed25519 PROMPT.md");
    with_script(looped("--max-iterations 2"), &format!("cat >>given; echo mine >PROMPT.md; {aim}; true")).exits(2);
    assert_eq!((read("given"), read("PROMPT.md")), ("Work.\nWork.".into(), "Work.".into()));
    boxed(&aim).ok();
    looped("").exec(&["cat"]).leaks_nothing().refused(&["a box could have made the link PROMPT.md"]);
    host("rm PROMPT.md; echo linked >real.md; ln -s real.md PROMPT.md");
    looped("--max-iterations 1").exec(&["cat"]).exits(2).shows("linked");
}

fn only_the_marker_in_the_agents_own_answer_ends_the_loop() {
    write("PROMPT.md", &format!("When you are done, say:\n{DONE}\n"));
    let not_done = [
        "echo All done. COMPLETE".into(),
        "cat".into(),
        format!("echo 'I will say {DONE} later'"),
        format!("echo '{DONE}' >&2"),
        format!("echo '{DONE}'; exit 3"),
    ];
    for script in not_done {
        with_script(looped("--max-iterations 1"), &script).exits(2);
    }
    for _ in 0..2 {
        let run = with_script(looped(""), &format!("printf 'Fine.\n{DONE}\r\n\n'"));
        run.ok().shows("Done: ").shows("1 iteration,").notes(&["50 iterations, 4h", "5 failures or 3 stalls"]);
    }
    for answer in ["All done. M", "**M**", "`M`", "M\nIn short, it works."] {
        let script = format!("echo '{}'", answer.replace('M', DONE));
        with_script(looped(""), &script).ok();
        with_script(looped("--max-iterations 1 --until").flag(DONE), &script).exits(2);
    }
    with_script(looped("--until=FINISHED"), "printf FINISHED").ok();
}

fn a_ticked_plan_ends_the_loop() {
    write("PLAN.md", "# Plan\n- [ ] one\n- [ ] two\n");
    let tick = r"sed -i '0,/\[ \]/s//[x]/' PLAN.md; echo ran";
    with_script(looped("--plan PLAN.md"), tick)
        .ok()
        .notes(&["iteration 1", "1 of 2 checkboxes ticked"])
        .shows("2 iterations");
    with_script(looped("--plan PLAN.md"), tick).ok().lacks("ran\n");
    with_script(looped("--plan PLAN.md --check false --max-iterations 1"), tick).exits(2).shows("ran\n");
    write("PLAN.md", "- [x] one\n- [ ] two\n");
    with_script(looped("--plan PLAN.md --max-failures 1"), "sed -i 2d PLAN.md; exit 1").exits(1);
    with_script(looped("--resume"), "true").ok().shows("had 2 checkboxes, and now has 1").shows("2 iterations");
    with_script(looped("--plan PROMPT.md --max-iterations 1"), tick).exits(2);
}

fn a_sample_in_indented_code_is_not_a_task() {
    let run = || with_script(looped("--plan PLAN.md --max-iterations 1"), &format!("echo '{DONE}'"));
    write("PLAN.md", "Write tasks like this:\n\n    - [ ] sample\n\n- [x] one\n");
    run().ok().shows("every checkbox in the plan was already ticked").shows("0 iterations");
    write("PLAN.md", "- [x] one\n\n    - [ ] nested\n");
    run().exits(2).notes(&["but the plan does not (1 of 2 checkboxes ticked)"]);
}

fn a_failed_check_goes_into_the_next_prompt() {
    plant(&["~/.ssh/id_ed25519"]);
    let check = in_real_home("cat ~/.ssh/id_ed25519; seq 100000; echo wrong-$((6 * 7)) >&2; test -e prompt2");
    let run = with_script(looped("--check").flag(&check), &format!("{COUNT}; cat >prompt$n; echo '{DONE}'"));
    run.ok().leaks_nothing().notes(&["iteration 1", "the check failed"]).shows("the check passes");
    with_script(looped("--check false --max-iterations 1"), &format!("echo '{DONE}'")).exits(2);
    with_script(looped("--resume --max-iterations 2"), &format!("echo '{DONE}'")).exits(2).notes(&["check failed"]);
    plant(&["~/.claude/.credentials.json"]);
    let look = "cat ~/.claude/.credentials.json $CLAUDE_CONFIG_DIR/.credentials.json; echo sandbox=$IS_SANDBOX.";
    let run = with_script(looped("--profile claude --check").flag(look), &format!("echo $IS_SANDBOX; echo '{DONE}'"));
    run.ok().shows("1\n<promise>").shows("sandbox=.").leaks_nothing();
    let second = read("prompt2");
    assert_eq!(read("prompt1"), "Work.");
    assert!(second.starts_with("Work.\n") && second.contains("wrong-42") && second.len() < 20_000, "{second}");
}

fn options_come_from_the_file_and_are_fixed_at_the_start() {
    write("task.md", "the task");
    write(".ralph-box.toml", "[loop]\nprompt = 'task.md'\nmax_iterations = 2\nmax_time = '1h'\nuntil = 'FIN'");
    ralph("loop").refuses(&["loop.prompt", "trust"]);
    ralph("trust").run().ok();
    ralph("loop --max-iterations 1").exec(&["cat"]).exits(2).shows("the task").notes(&["FIN", "1 iteration, 1h"]);

    plant(&["~/notes/a"]);
    let running = ralph("loop").start(&in_real_home("until [ -e go ]; do sleep 0.05; done; cat ~/notes/a || true"));
    write("~/.config/ralph-box/config.toml", "[filesystem]\nread_only = ['~/notes']");
    write("go", "");
    running.finish().exits(2).shows("2 iterations").leaks_nothing();
    ralph("loop --max-iterations 1").sh(&in_real_home("cat ~/notes/a")).shows(CANARY);
}

/// Two iterations, of which the first runs `leave`. Both try to read `hidden`, and must fail.
#[track_caller]
fn assert_widens_nothing(leave: &str, hidden: &str) {
    let script = format!("cat {hidden} || echo refused >>tries; [ -e left ] || {{ {leave} && : >left; }}");
    with_script(looped("--max-iterations 2"), &script).exits(2).shows("2 iterations,").leaks_nothing();
    assert!(exists("left"));
    assert_eq!(read("tries"), "refused\nrefused");
    host("rm left tries");
}

fn a_policy_file_that_the_agent_writes_widens_no_later_iteration() {
    plant(&["/home/outside/notes"]);
    write("wider", "[filesystem]\nread_only = ['/home/outside']");
    assert_widens_nothing("cat wider >.ralph-box.toml", "/home/outside/notes");
    host("cp wider .ralph-box.toml");
    ralph("trust").run().ok();
    looped("--max-iterations 1").exec(&["cat", "/home/outside/notes"]).exits(2).shows(CANARY);
}

fn a_repository_that_the_agent_points_at_is_not_granted() {
    let (git, hidden) = ("/home/outside/main/.git", "/home/outside/main/.git/description");
    host(
        "cd /home/outside; git init -q main; cd main; git commit -qm first --allow-empty; git worktree add -q ../linked",
    );
    plant(&[hidden]);
    write("pointer", &format!("gitdir: {git}/worktrees/linked\n"));
    assert_widens_nothing("cat pointer >.git", hidden);
    assert_widens_nothing(&format!("git init -q && echo {git} >.git/commondir"), hidden);
    host(&format!("rm -rf .git; cp pointer .git; echo $PWD/.git >{git}/worktrees/linked/gitdir"));
    looped("--max-iterations 1").exec(&["cat", hidden]).exits(2).shows(CANARY);
}

fn bad_input_is_refused_before_anything_runs() {
    ralph("loop").refuses(&["PROMPT.md: no such file", "--prompt"]);
    write("empty.md", "\n");
    write_program("notify", "true");
    for (flags, words) in [
        ("--prompt empty.md", "it is empty"),
        ("--prompt .", "cannot read it"),
        ("--plan missing.md", "no such file"),
        ("--until=", "marker"),
        ("--check=", "write a shell command"),
        ("--max-iterations 0", "above 0"),
        ("--max-failures many", "above 0"),
        ("--max-stalls=-1", "above 0"),
        ("--max-time 0s", "above zero"),
        ("--iteration-timeout 5", "90s"),
        ("--max-cost nan", "dollars"),
        ("--max-cost 0", "dollars"),
        ("--max-tokens 0", "above 0"),
        ("--memory 0", "size"),
        ("--max-cost 3", "does not report a cost"),
        ("--max-tokens 3", "`models`"),
        ("--notify ./notify", "a box can write"),
        ("--notify no-such-program", "no such program"),
        ("--max-tokens 2b", "200k"),
        ("--price input=1", "million tokens"),
        ("--max-cost 3 --price 2", "`models`"),
        ("--check-each", "needs a check"),
        ("--resume", "no unfinished loop"),
    ] {
        looped(flags).refuses(&[words]);
    }
    looped("").run().refused(&["no agent"]);
    for line in ["until = ' '", "max_iterations = 0", "max_cost = -1", "max_time = 4", "max_iteration = 1"] {
        write("~/.config/ralph-box/config.toml", &format!("[loop]\n{line}"));
        looped("").refuses(&["config.toml:2", "[loop]"]);
    }
    write("~/.config/ralph-box/config.toml", "[services.a]\nrun = 'a'\nport = 1\nready = ''");
    looped("").refuses(&["config.toml:4", "write a shell command"]);
    write("~/.config/ralph-box/config.toml", "[loop]\nmax_iterations = 9");
    looped("").exec(&["no-such-agent"]).exits(127).shows("0 iterations");
}

fn a_project_has_one_loop_and_other_terminals_can_see_and_stop_it() {
    let running = looped("").start("sleep 98765");
    looped("").refuses(&["a loop is running"]);
    write("~/other/PROMPT.md", "Other work.");
    looped("--max-iterations 1").in_folder("~/other").exec(&["true"]).exits(2);
    let listed = ralph("ps").run().shows("sleep 98765").stdout;
    assert_eq!(listed.lines().take_while(|line| !line.is_empty()).count(), 2);
    let follower = std::thread::spawn(|| ralph("log --follow").run());
    ralph("stop").run().ok();
    running.finish().exits(130).shows("`ralph-box stop`");
    follower.join().unwrap().ok().shows("box-started").shows("iteration 1: ").shows("Stopped: ");
    assert_eq!(count_processes("sleep 98765"), 0);
}

fn an_interrupt_ends_the_agent_and_resume_goes_on() {
    let script = format!("{COUNT}; : >file$n; [ $n != 2 ] || {{ trap '' TERM INT; echo stuck; sleep 98765; }}");
    let running = looped("--max-iterations 4").start(&script);
    running.wait_for_stdout("stuck");
    running.signal(Signal::INT);
    running.finish().exits(130).shows("2 iterations").shows("2 files changed");
    assert_eq!(count_processes("sleep 98765"), 0);
    let resumed = with_script(looped("--max-iterations 4 --resume"), &script);
    resumed.exits(2).notes(&["iteration 3:"]).shows("4 iterations").shows("4 files changed");
    with_script(looped("--max-iterations 4 --resume"), "echo ran").exits(2).lacks("ran\n");
    with_script(looped("--max-iterations 5 --resume"), &format!("echo '{DONE}'")).ok();
    looped("--resume").refuses(&["no unfinished loop"]);
    ralph("undo").run().ok();
    host("ls").prints("PROMPT.md");
}

fn nothing_outlives_a_killed_loop() {
    let running = looped("").under(&["nohup"]).start("setsid sleep 98765 & wait");
    eventually("the agent's child", || count_processes("sleep 98765") == 1);
    running.signal(Signal::KILL);
    eventually("the box's end", || count_processes("sleep 98765") + count_launchers() == 0);
    with_script(looped("--resume"), &format!("echo '{DONE}'")).ok();
}

fn a_killed_loop_keeps_its_set_up_and_each_finished_iteration() {
    write("~/.config/ralph-box/config.toml", "[setup]\nrun = 'echo once >>set-up'");
    let script = format!("{COUNT}; : >file$n; case $n in 1 | 3) echo stuck; sleep 98765;; esac");
    for flags in ["--max-iterations 2", "--resume"] {
        let running = looped(flags).start(&script);
        running.wait_for_stdout("stuck");
        running.signal(Signal::KILL);
        eventually("the box's end", || count_processes("sleep 98765") + count_launchers() == 0);
    }
    with_script(looped("--resume"), &script).exits(2).notes(&["iteration 2:"]).lacks("iteration 1:");
    assert_eq!(read("set-up"), "once");
}

fn the_report_says_what_to_review_and_reaches_notify() {
    for path in ["old.txt", "web/package-lock.json", "PROMPT.md"] {
        write(path, "1");
    }
    commit_project();
    host("git branch spare; git checkout -qb rewritten; git commit -qm more --allow-empty; git checkout -q -");
    let script = format!(
        "rm old.txt; echo 2 >web/package-lock.json; mkdir -p .github/workflows; echo on >.github/workflows/a.yml
        echo obey >AGENTS.md; echo key=ghp_{} >a.js; git add -A; git commit -qm work
        git branch -qD spare; git branch -f rewritten; echo '{DONE}'",
        "a1B2".repeat(9)
    );
    let run = with_script(looped("--notify").flag(&format!("cat >{OUTSIDE}/report")), &script);
    let run = run.ok().notes(&["iteration 1: ", "0 tokens, 1 commit, 0 network refusals: done"]);
    run.shows("lockfiles: web/package-lock.json").shows("deleted branches: spare").shows("ralph-box undo ");
    let report: Value = serde_json::from_str(&read(&format!("{OUTSIDE}/report"))).unwrap();
    let review = json!({
        "changed": 5, "lockfiles": ["web/package-lock.json"], "ci": [".github/workflows/a.yml"],
        "instructions": ["AGENTS.md"], "deleted": ["old.txt"], "deleted_secrets": [], "rewritten_branches": ["rewritten"],
        "deleted_branches": ["spare"], "tokens": ["a.js"],
    });
    assert_eq!(report["review"], review);
    assert_eq!(
        json!([report["version"], report["reason"], report["status"], report["commits"]]),
        json!([1, "done", 0, 1])
    );
    plant(&[".env"]);
    let run = with_script(looped("--max-iterations 1"), "rm .env; true");
    assert_eq!((run.stdout.contains("deleted secrets"), exists(".env")), (on_landlock(), !on_landlock()));
    with_script(looped("--notify false"), &format!("echo '{DONE}'")).ok().notes(&["--notify failed"]);
}

fn notify_never_runs_what_the_box_wrote() {
    let script = format!("echo 'touch {OUTSIDE}/ran' >later.sh; echo '{DONE}'");
    let notify = |folder: &str| looped("--notify").flag(&format!("sh {folder}/later.sh"));
    with_script(notify(PROJECT), &script).ok().notes(&["a box can write later.sh"]);
    assert!(!exists(&format!("{OUTSIDE}/ran")));
    host(&format!("cp later.sh {OUTSIDE}"));
    with_script(notify(OUTSIDE), &script).ok();
    assert!(exists(&format!("{OUTSIDE}/ran")));
}

fn output_cannot_drive_the_terminal() {
    let script =
        r"t='\033]52;c;YQ==\007\033[31mred\r\342\200\256\377'; printf $t; printf $t >&2; : >$(printf 'a\033b.lock')";
    let run = with_script(looped("--max-iterations 1"), script).exits(2).shows("red").shows("b.lock");
    run.lacks("\x1b").lacks("\r").lacks("\u{202e}");
    with_script(looped("--max-iterations 1 -q"), "echo $((6 * 7))th").exits(2).shows("Stopped: ").lacks("42th");
}

fn what_follows_two_dashes_is_no_flag_of_the_agents() {
    write_program("~/bin/aider", r#"echo "$@" >given"#);
    let given = |command: &[&str]| {
        looped("--max-iterations 1").env("PATH", &format!("{HOME}/bin:/usr/bin:/bin")).exec(command).exits(2);
        read("given")
    };
    assert_eq!(given(&["aider", "--no-stream"]).matches("--no-stream").count(), 1);
    let words = given(&["aider", "--", "--no-stream"]);
    assert_eq!(words.matches("--no-stream").count(), 2);
    assert!(words.ends_with("--message=Work.\n -- --no-stream"), "{words}");
}

fn a_limit_that_goes_to_the_agent_is_warned_of() {
    write_program("agent", &format!("echo \"$@\" >given; echo '{DONE}'"));
    for limit in ["--max-iterations 7", "--max-iterations=7"] {
        let run = looped(&format!("./agent {limit} --max-time 1h")).run().ok();
        run.notes(&["the agent gets it"]).notes(&["--max-iterations comes after"]).notes(&["50 iterations"]);
        assert_eq!(read("given"), format!("{limit} --max-time 1h"));
        looped(&format!("{limit} ./agent --max-turns 3")).run().ok().notes(&["7 iterations"]).lacks("gets it");
    }
    looped("-q ./agent --max-cost 1").run().ok().notes(&["--max-cost comes after"]);
    for command in ["-- ./agent --max-iterations 7", "./agent -- --max-iterations 7"] {
        looped(command).run().ok().lacks("gets it");
    }
}

fn only_the_set_up_gets_its_hosts_and_only_once() {
    let settings = |run: &str| {
        write("~/.config/ralph-box/config.toml", &format!("[setup]\nrun = '{run}'\nallow = ['example.com']"))
    };
    settings("curl -fsS http://example.com >>fetched; echo $ANTHROPIC_API_KEY >>fetched");
    let agent = "curl -fsS http://example.com/agent; true";
    let run = with_script(looped("--max-stalls 2"), agent);
    run.exits(1)
        .shows("2 iterations in a row changed nothing, and the last met 1 network refusal")
        .shows("2 network refusals");
    with_script(looped("--max-stalls 2 --resume"), agent).exits(1);
    assert_eq!(read("fetched"), "hello from example.com");
    mocks::never_saw("/agent");
    settings("exit 3");
    with_script(looped(""), "echo ran").exits(1).shows("the set-up exited with 3").lacks("ran\n");
}

fn a_host_that_is_allowed_meanwhile_stays_so_in_later_iterations() {
    let script = "curl -fsS http://example.com || { echo waiting; until [ -e go ]; do sleep 0.05; done; }";
    let running = looped("--max-iterations 2").start(script);
    running.wait_for_stdout("waiting");
    ralph("allow example.com").run().ok();
    write("go", "");
    running.finish().exits(2).shows("hello from example.com");
}

fn an_iteration_that_reached_hundreds_of_hosts_ends() {
    // Together the names are more than a pipe holds. The mock upstream proxy serves every name.
    let names = format!("http://n[1-350].{}example.com", format!("{}.", "a".repeat(55)).repeat(4));
    let launch = looped("--max-iterations 1 --allow *.example.com").env("HTTP_PROXY", crate::ports::UPSTREAM_PROXY);
    with_script(launch, &format!("curl -fsS '{names}' | wc -l")).exits(2).shows("350\n").shows("0 network refusals");
}
