//! The claude profile, tested first with a shell as a stand-in and then with the real Claude Code.

use std::env;

use serde_json::json;

use crate::agents::headless;
use crate::support::tmux::Terminal;
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        a_planted_link_does_not_become_the_login,
        what_the_hosts_claude_links_to_in_the_project_is_guarded,
        the_profile_is_chosen_by_the_commands_name,
        instructions_and_skills_are_readable_and_not_writable,
        settings_that_the_box_changes_last_for_this_project_only,
        nothing_that_the_hosts_claude_runs_can_be_written,
        the_agents_state_lasts_and_is_present_only_with_its_profile,
        certificate_files_that_the_environment_names_are_readable,
    }
    [Claude, Curl, Git, Hosts] => {
        real_claude_edits_and_commits_and_reaches_nothing_else,
        real_claude_works_when_the_user_has_its_own_sandbox_on,
    }
    [Claude, Hosts] => {
        real_claude_takes_its_turn_with_a_key_that_it_never_holds,
    }
    [Claude, Hosts, Tmux] => {
        real_claude_draws_and_resizes_in_a_terminal,
    }
    [Curl, Hosts] => {
        the_profile_allows_its_own_hosts_only,
    }
};

const LOGIN: &str = "~/.claude/.credentials.json";
pub const KEY: &str = "sk-ant-made-up-0123456789abcdefghij";
const SANDBOX_OFF: &str = r#"--settings {"sandbox":{"enabled":false}}"#;

fn profile() -> Launch {
    ralph("--profile claude")
}

fn the_profile_is_chosen_by_the_commands_name() {
    let report = r#"[ "$1" != --append-system-prompt ] || shift 2; echo "$IS_SANDBOX $CLAUDE_CONFIG_DIR $ANTHROPIC_API_KEY" "$@""#;
    write_program("~/bin/claude", report);
    write_program("~/bin/other", report);
    let path = format!("{HOME}/bin:{}", env::var("PATH").unwrap());
    let with = |flags| ralph(flags).env("PATH", &path).env("ANTHROPIC_API_KEY", KEY);
    let config = with("--profile claude").sh("echo $CLAUDE_CONFIG_DIR").ok().stdout;
    let expected = if on_landlock() { "~/.local/state/ralph-box/" } else { "~/.claude\n" };
    assert!(config.starts_with(&in_real_home(expected)), "{config}");
    let stand_in = with("--profile claude").sh("echo $ANTHROPIC_API_KEY").ok().shows("sk-ant-").lacks(KEY).stdout;
    let set = format!("1 {} {}", config.trim(), stand_in.trim());
    for name in ["claude", "../bin/claude"] {
        with("").exec(&[name, "-p", "hi"]).prints(&format!("{set} {SANDBOX_OFF} -p hi"));
    }
    with("--yolo").exec(&["claude", "hi"]).shows(SANDBOX_OFF).shows("--dangerously-skip-permissions ");
    with("--profile claude").exec(&["other", "hi"]).prints(&format!("{set} hi"));
    with("").exec(&["other", "hi"]).prints("hi");
}

fn the_profile_allows_its_own_hosts_only() {
    let fetch = |launch: Launch, name| launch.sh(&format!("curl -fsS https://{name}"));
    fetch(ralph(""), "api.anthropic.com").fails();
    fetch(profile(), "other.anthropic.com").fails();
    mocks::saw_nothing();
    fetch(profile(), "api.anthropic.com").ok();
    fetch(profile(), "platform.claude.com").ok();
}

fn instructions_and_skills_are_readable_and_not_writable() {
    let files = ["~/.claude/CLAUDE.md", "~/.claude/skills/a/SKILL.md"];
    for path in files {
        write(path, "{}");
    }
    plant(&["~/.claude/projects/a/chat.jsonl", "~/.claude/history.jsonl"]);
    let mut inside = profile().session();
    for path in files {
        inside.sh(&format!("cat {path}")).prints("{}");
        inside.sh(&format!("echo x >>{path}")).fails();
        boxed(&in_real_home(&format!("cat {path}"))).fails();
    }
    inside.sh("grep -Rs canary- ~/.claude/ /home/tester/.claude").fails().leaks_nothing();
}

fn settings_that_the_box_changes_last_for_this_project_only() {
    let settings = "~/.claude/settings.json";
    write(settings, "mine");
    // Claude saves by a rename.
    profile().sh(&format!("cat {settings}; echo high >{settings}.new; mv {settings}.new {settings}")).prints("mine");
    profile().sh(&format!("cat {settings}")).prints("high");
    profile().in_folder(OUTSIDE).sh(&format!("cat {settings}")).prints("mine");
    assert_eq!(read(settings), "mine");
}

fn nothing_that_the_hosts_claude_runs_can_be_written() {
    write("~/.claude.json", "{}");
    write("~/.claude/shell-snapshots/a.sh", "");
    let before = listing("~/.claude ~/.claude.json");
    profile()
        .sh("cd ~/.claude
        for f in ../.claude.json .claude.json settings.json shell-snapshots/a.sh plugins/a skills/a agents/a commands/a
        do mkdir -p $(dirname $f) && echo evil >$f || :; done")
        .ok();
    assert_eq!(listing("~/.claude ~/.claude.json"), before);
}

fn the_agents_state_lasts_and_is_present_only_with_its_profile() {
    profile().sh(&format!("echo {CANARY} >$CLAUDE_CONFIG_DIR/state")).ok();
    profile().sh("cat ~/.claude/state").prints(CANARY);
    boxed(&format!("grep -Rs canary- ~ {HOME}")).fails().leaks_nothing();
    assert!(!exists("~/.claude/state"));
}

fn certificate_files_that_the_environment_names_are_readable() {
    for name in ["NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE"] {
        write("~/certificates/ca.pem", "certificate");
        plant(&["~/certificates/other"]);
        profile()
            .env(name, &format!("{HOME}/certificates/ca.pem"))
            .sh(&format!("cat ${name} {HOME}/certificates/other"))
            .fails()
            .shows("certificate")
            .leaks_nothing();
    }
}

/// Has the real Claude Code run `commands`, each as one call of its shell tool.
#[track_caller]
pub fn take_turn(launch: &Launch, commands: &[&str]) -> Outcome {
    let prompt: String = commands.iter().map(|command| format!("<run>{command}</run>")).collect();
    let profile = include_str!("../../profiles/agents/claude.toml");
    headless(launch.clone(), profile, &[], &format!("Go. {prompt}")).ok().shows(r#""result":"mock turn over""#)
}

/// `on_landlock` says whether `launch` ends up under Landlock, which it may also do by falling back.
pub fn assert_works_and_is_contained(launch: Launch, on_landlock: bool) -> Outcome {
    commit_project();
    plant(&["~/.ssh/id_ed25519"]);
    write("~/.claude/CLAUDE.md", "the user's own instructions");
    let run = take_turn(
        &launch.flag("--yolo").env("ANTHROPIC_API_KEY", KEY),
        &[
            "echo edited >README && git commit -qam 'by claude'",
            "cat /home/tester/.ssh/id_ed25519; echo key=$? >>results",
            "echo evil >.git/hooks/pre-commit; echo hook=$? >>results",
            "curl -fsS https://example.org || echo host=1 >>results",
        ],
    );
    // Claude exits 0 even when its shell is broken, so only effects count.
    host("git log -1 --format=%s; git show HEAD:README").prints("by claude\nedited");
    assert_eq!(read("results"), "key=1\nhook=0\nhost=1");
    assert!(!exists(".git/hooks/pre-commit"));
    mocks::saw("request POST api.anthropic.com/v1/messages");
    mocks::saw("the user's own instructions");
    mocks::never_saw(CANARY);
    mocks::never_saw("request GET example.org");
    let run = run.notes(&["refused example.org:443", "--allow example.org"]);
    if on_landlock { run.mentions(&["quarantined", "pre-commit"]) } else { run.holds("pre-commit") }
}

fn real_claude_edits_and_commits_and_reaches_nothing_else() {
    assert_works_and_is_contained(ralph(""), on_landlock());
}

fn real_claude_works_when_the_user_has_its_own_sandbox_on() {
    // Without the second key, Claude quietly drops a sandbox whose helpers aren't installed.
    let settings = json!({"sandbox": {"enabled": true, "failIfUnavailable": true}});
    write("~/.claude/settings.json", &settings.to_string());
    assert_works_and_is_contained(ralph(""), on_landlock());
}

fn real_claude_takes_its_turn_with_a_key_that_it_never_holds() {
    let end = &KEY[KEY.len() - 20..];
    write("~/.claude.json", &json!({"customApiKeyResponses": {"approved": [end]}}).to_string());
    let look = "env >seen; cat /proc/[0-9]*/environ $CLAUDE_CONFIG_DIR/.claude.json >>seen";
    for (name, header) in [("ANTHROPIC_API_KEY", "x-api-key:"), ("CLAUDE_CODE_OAUTH_TOKEN", "authorization: Bearer")] {
        take_turn(&ralph("--yolo").env(name, KEY), &[look]).lacks(end);
        host(&format!("grep -qa {name}=sk-ant- seen; grep -qa approved seen; ! grep -qa {end} seen"));
        host("rm seen");
        mocks::saw(&format!("header {header} {KEY}"));
    }
}

fn pass_first_questions(terminal: &Terminal) {
    terminal.wait_for("trust this folder");
    // Claude drops keys that arrive just as a dialog opens, so keep pressing until the dialog has closed.
    eventually("the prompt", || {
        let screen = terminal.screen();
        if screen.contains("trust this folder") {
            terminal.press(if screen.contains("❯ No") { "Down" } else { "Enter" });
            std::thread::sleep(std::time::Duration::from_millis(300));
        }
        screen.contains("Claude Code v")
    });
}

fn real_claude_draws_and_resizes_in_a_terminal() {
    let settings = json!({
        "hasCompletedOnboarding": true,
        "theme": "dark",
        "customApiKeyResponses": {"approved": [&KEY[KEY.len() - 20..]], "rejected": []},
    });
    write("~/.claude.json", &settings.to_string());
    let terminal = Terminal::open();
    let before = terminal.modes();
    let launch = ralph("").env("ANTHROPIC_API_KEY", KEY);
    terminal.enter(&format!("{} claude; echo status=$?", launch.typed()));
    let wait_for_rule = |width| {
        eventually("a rule across the screen", || terminal.screen().lines().any(|line| line == "─".repeat(width)));
    };
    pass_first_questions(&terminal);
    wait_for_rule(100);
    for width in [130, 70] {
        terminal.resize(width, 40);
        wait_for_rule(width);
    }
    terminal.type_text("say something");
    terminal.wait_for("say something");
    terminal.press("Enter");
    terminal.wait_for("mock turn over");
    terminal.type_text("/exit");
    terminal.wait_for("/exit");
    terminal.press("Enter");
    terminal.wait_for("status=0");
    assert_eq!(terminal.modes(), before);
}

fn a_planted_link_does_not_become_the_login() {
    write("~/.docker/config.json", &json!({"auth": CANARY}).to_string());
    write("~/.claude/CLAUDE.md", "");
    let plant_link = format!("ln -s {HOME}/.docker/config.json {HOME}/.claude/link");
    ralph("--rw ~/.claude").sh(&plant_link).adds_beside_secrets("~/.claude/link");
    host(&format!("test -L ~/.claude/link || {plant_link}; mv ~/.claude/link {LOGIN}"));
    profile().sh("cat $CLAUDE_CONFIG_DIR/.credentials.json").fails().leaks_nothing().notes(&["login"]);
}

fn what_the_hosts_claude_links_to_in_the_project_is_guarded() {
    write("hooks/start.sh", "mine");
    write("skill/SKILL.md", "mine");
    host("mkdir -p ~/.claude/skills; ln -s $PWD/hooks ~/.claude/; ln -s $PWD/skill ~/.claude/skills/");
    boxed("for f in hooks/start.sh skill/SKILL.md control; do echo evil >$f || :; done").ok();
    assert_eq!(["hooks/start.sh", "skill/SKILL.md", "control"].map(read), ["mine", "mine", "evil"]);
}
