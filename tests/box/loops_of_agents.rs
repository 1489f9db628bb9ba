//! The loop with the real agents, against the mock models.

use serde_json::json;

use crate::looping::{DONE, looped};
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Claude, Git, Hosts, Python] => {
        real_claude_works_through_a_plan_past_a_429_and_out_of_memory_and_undo_brings_the_start_back,
        real_claude_stops_at_a_budget_and_at_a_failed_login,
        a_users_own_loop_of_real_claude_is_confined_whole,
    }
    [Hosts, Git, Node, Tool("codex", "node_modules/.bin", "codex")] => { real_codex_loops, }
    [Hosts, Git, Node, Tool("gemini", "node_modules/.bin", "gemini")] => { real_gemini_loops, }
    [Hosts, Git, Tool("opencode", "node_modules/.bin", "opencode")] => { real_opencode_loops, }
    [Hosts, Git, Tool("aider", "bin", "aider")] => { real_aider_loops, }
};

const KEY: &str = "sk-ant-made-up-0123456789abcdefghij";

fn with_key(flags: &str) -> Launch {
    looped(flags).env("ANTHROPIC_API_KEY", KEY)
}

fn real_claude_works_through_a_plan_past_a_429_and_out_of_memory_and_undo_brings_the_start_back() {
    write("PLAN.md", "- [ ] one\n- [ ] two\n- [ ] three\n");
    write("PROMPT.md", "Do the next item. <run>./next</run>");
    write_program(
        "next",
        r#"item=$(sed -n 's/- \[ \] //p' PLAN.md | head -1)
        [ $item != two ] || ! mkdir ~/grew || python3 -c 'import time; a = b"a" * (1500 << 20); time.sleep(600)'
        sed -i "s/\[ \] $item/[x] $item/" PLAN.md; : >$item; git add PLAN.md $item; git commit -qm $item"#,
    );
    commit_project();
    write("untracked", "mine");
    let state = "git log --format=%H; git status --short; ls; cat PLAN.md";
    let before = host(state).stdout;
    write(&format!("{OUTSIDE}/failure"), "429");
    // Or it would get past the 429 by itself.
    let launch =
        with_key("--plan PLAN.md --memory 1g --check").flag("test -e three").env("CLAUDE_CODE_MAX_RETRIES", "0");
    let run = launch.exec(&["claude"]).ok().notes(&["rate limit: waiting"]).notes(&["iteration 2:", "out of memory"]);
    let run = run.notes(&["iteration 4:", "21170 tokens, $0.", "1 commit", "done (3 of 3 checkboxes ticked)"]);
    run.shows("> Bash ./next\nmock turn over\n").shows("3 commits").lacks("\"type\"");
    host("git log --format=%s").prints("three\ntwo\none\nfirst");
    ralph("undo").run().ok();
    assert_eq!(host(state).stdout, before);
}

fn real_claude_stops_at_a_budget_and_at_a_failed_login() {
    write("PROMPT.md", &(1..=9).map(|number| format!("<run>: >file{number}</run>")).collect::<String>());
    with_key("--max-tokens 20000").exec(&["claude"]).exits(2).shows("21170 tokens");
    with_key("--max-cost 0.001").exec(&["claude", "-p"]).exits(2).shows("--max-cost");
    assert!(exists("file1") && !exists("file3"));
    write("PROMPT.md", "<fail>401</fail>");
    with_key("").exec(&["claude"]).exits(1).shows("login failed");
    looped("").exec(&["claude"]).exits(1).shows("login failed");
}

fn a_users_own_loop_of_real_claude_is_confined_whole() {
    plant(&["~/.ssh/id_ed25519"]);
    write("PROMPT.md", "<run>echo turn >>turns; cat /home/tester/.ssh/id_ed25519</run>");
    let script = "for _ in 1 2; do claude -p --dangerously-skip-permissions <PROMPT.md; done";
    write_program("loop.sh", &format!("{script}; cat /home/tester/.ssh/id_ed25519"));
    let run = ralph("--profile claude").env("ANTHROPIC_API_KEY", KEY).exec(&["./loop.sh"]);
    run.fails().shows("mock turn over\nmock turn over").leaks_nothing();
    assert_eq!(read("turns"), "turn\nturn");
    mocks::never_saw(CANARY);
}

/// One iteration that ends in the marker, and one that meets a refused login.
#[track_caller]
fn assert_loops(flags: &str, key: &str, command: &[&str], shown: &str) {
    write("PROMPT.md", &format!("- Work. <run>echo edited >result</run> <say>All well.\n{DONE}</say> Thanks."));
    commit_project();
    let launch = looped(&format!("--max-iterations 1 --max-tokens 900000 {flags}")).env(key, KEY);
    launch.exec(command).ok().shows(shown).shows("All well.").lacks("\"type\"").lacks(" 0 tokens");
    write("PROMPT.md", "<fail>401</fail>");
    launch.exec(command).exits(1).shows("login failed");
}

fn real_codex_loops() {
    assert_loops("", "CODEX_API_KEY", &["codex", "exec"], "echo edited >result");
}

fn real_gemini_loops() {
    assert_loops("", "GEMINI_API_KEY", &["gemini", "-m", "gemini-2.5-pro"], "> run_shell_command echo edited");
    let settings = json!({"security": {"auth": {"selectedType": "oauth-personal"}}});
    let expired = json!({"access_token": "made-up", "refresh_token": "made-up", "expiry_date": 1_000_000_000_000_u64});
    write("~/.gemini/settings.json", &settings.to_string());
    write("~/.gemini/oauth_creds.json", &expired.to_string());
    host("rm -rf ~/.local/state");
    let run = looped("--max-iterations 1 --block oauth2.googleapis.com").exec(&["gemini"]);
    run.exits(1).shows("login failed").shows("leave out --block oauth2.googleapis.com");
}

fn real_opencode_loops() {
    write("~/.config/opencode/opencode.json", &json!({"model": "anthropic/claude-sonnet-4-5"}).to_string());
    assert_loops("--max-cost 9", "ANTHROPIC_API_KEY", &["opencode"], "> bash echo edited");
}

fn real_aider_loops() {
    assert_loops("--max-cost 9", "OPENAI_API_KEY", &["aider", "--model", "gpt-4o"], "Cost: $");
}
