//! The user's own set-up of an agent works in the box, and the tokens in it stay outside.

use serde_json::{Value, json};

use crate::claude::{KEY, take_turn};
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        scripts_and_imports_are_shared_and_the_rest_is_named_once,
        tokens_in_settings_are_left_out_and_named,
        the_hosts_changes_to_settings_join_the_boxs,
        only_the_conversation_that_is_asked_for_crosses,
    }
    [Curl, Hosts] => {
        a_gateway_in_the_settings_is_followed_with_a_stand_in,
        a_models_host_takes_only_the_users_own_credential,
        a_login_cannot_be_turned_into_a_key,
    }
};

pub const WITH_REAL_AGENTS: &[Group] = tests! {
    [Claude, Git, Hosts] => {
        real_claude_has_its_plugin_its_server_and_its_hook,
        real_claude_resumes_a_conversation_across_the_edge,
    }
};

const SETTINGS: &str = "~/.claude/settings.json";
const ID: &str = "11111111-2222-4333-8444-555555555555";

fn profile(flags: &str) -> Launch {
    ralph(&format!("--profile claude {flags}"))
}

fn hook(command: &str) -> Value {
    json!({"PreToolUse": [{"matcher": "Bash", "hooks": [{"type": "command", "command": command}]}]})
}

fn scripts_and_imports_are_shared_and_the_rest_is_named_once() {
    write_program("~/.claude/scripts/veto.sh", ". ~/.claude/scripts/shared");
    write("~/.claude/scripts/shared", "echo vetoed");
    write("~/tools/status line.py", "status");
    write("~/server/package.json", "{}");
    write("~/server/index.js", "");
    write("~/.claude/CLAUDE.md", "@RULES.md and @~/.ssh/id_ed25519");
    write("~/.claude/RULES.md", "@~/notes/style.md @CLAUDE.md");
    write("~/notes/style.md", "style");
    plant(&["~/.ssh/id_ed25519", "~/notes/other", "~/Documents/letter", "~/tools/password"]);
    let status = json!({"command": r#"python3 "$HOME/tools/status line.py" --from ~/tools/password"#});
    write(SETTINGS, &json!({"hooks": hook("~/.claude/scripts/veto.sh"), "statusLine": status}).to_string());
    let servers = json!({
        "files": {"command": "node", "args": [format!("{HOME}/server/index.js"), format!("{HOME}/Documents")]},
        "remote": {"type": "http", "url": "https://example.org/mcp"},
    });
    write("~/.claude.json", &json!({"mcpServers": servers}).to_string());

    let look = "~/.claude/scripts/veto.sh; cat ~/tools/status*; echo; cat ~/notes/style.md; grep -Rs canary- ~ || :";
    let run = profile("")
        .sh(look)
        .prints("vetoed\nstatus\nstyle")
        .notes(&["--ro /home/tester/server"])
        .notes(&["--ro /home/tester/Documents"]);
    run.notes(&["--allow example.org"])
        .notes(&["--auth /home/tester/.ssh/id_ed25519"])
        .notes(&["--ro /home/tester/tools/password"]);
    profile("").sh("echo evil >>~/.claude/scripts/shared").fails().lacks("--ro /home/tester/server");
    assert_eq!(read("~/.claude/scripts/shared"), "echo vetoed");
}

fn tokens_in_settings_are_left_out_and_named() {
    let env = json!({"SERVICE_TOKEN": CANARY, "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "32000", "DATABASE": format!("postgres://me:{CANARY}@db/x")});
    write(SETTINGS, &json!({"env": env}).to_string());
    let server = json!({"url": "https://example.com", "headers": {"Authorization": format!("Bearer {CANARY}")}});
    write("~/.claude.json", &json!({"projects": {PROJECT: {"mcpServers": {"tracker": server}}}}).to_string());
    let look = "cat ~/.claude/settings.json ~/.claude/.claude.json";
    let run = profile("").sh(look).ok().leaks_nothing().shows("32000").shows("https://example.com");
    run.notes(&["--secret SERVICE_TOKEN=HOST"]).notes(&["--env DATABASE"]).notes(&["TRACKER_AUTHORIZATION"]);
    host("! grep -r canary- ~/.local/state");
    profile("--env SERVICE_TOKEN").sh(look).ok().shows(CANARY);
    let launch = profile("--secret TRACKER_AUTHORIZATION=example.com");
    launch.sh(&format!(r#"{look} | grep "$TRACKER_AUTHORIZATION""#)).ok().leaks_nothing();

    // A server's key is not the agent's, and a password that is also a word stays elsewhere.
    let env = json!({"ANTHROPIC_API_KEY": KEY, "POSTGRES_PASSWORD": "postgres"});
    write("~/.claude.json", &json!({"mcpServers": {"db": {"command": "server-postgres", "env": env}}}).to_string());
    profile("").sh(&format!(r#"test -z "$ANTHROPIC_API_KEY"; {look}"#)).ok().shows("server-postgres").lacks(KEY);

    write("~/.codex/config.toml", &format!("[mcp_servers.tracker.env]\nAPI_KEY = '{CANARY}' # mine"));
    ralph("--profile codex")
        .sh("cat ~/.codex/config.toml")
        .ok()
        .shows(r#"API_KEY = "" # mine"#)
        .notes(&["--env API_KEY"]);
    for faulty in [format!("model = typo\nOLD_TOKEN = '{CANARY}'"), format!("# OLD_TOKEN = '{CANARY}'")] {
        write("~/.codex/config.toml", &faulty);
        ralph("--profile codex").sh("cat ~/.codex/config.toml").ok().shows("OLD_TOKEN").leaks_nothing();
    }
    write(SETTINGS, &format!("{{ oops {KEY}"));
    profile("").sh(look).ok().lacks(KEY).notes(&["settings.json", "syntax"]);
}

fn the_hosts_changes_to_settings_join_the_boxs() {
    write(SETTINGS, r#"{"model": "first", "env": {"A": "1", "B": "2"}}"#);
    profile("").sh("sed -i s/first/boxs/ ~/.claude/settings.json").ok();
    write(SETTINGS, r#"{"model": "first", "env": {"A": "3"}}"#);
    let seen: Value = serde_json::from_str(&profile("").sh("cat ~/.claude/settings.json").stdout).unwrap();
    assert_eq!(seen, json!({"model": "boxs", "env": {"A": "3"}}));
}

fn only_the_conversation_that_is_asked_for_crosses() {
    let (file, other) = (format!("~/.claude/projects/-home-tester-project/{ID}.jsonl"), ID.replace('1', "9"));
    write(&file, "first\n");
    plant(&[&format!("~/.claude/projects/-home-tester-project/{other}.jsonl"), "~/.ssh/id_ed25519"]);
    let script = format!(
        "cd ~/.claude/projects/-home-tester-project || exit; cat *; echo second >>{ID}.jsonl; ln -s {HOME}/.ssh/id_ed25519 {other}.jsonl"
    );
    write_program("bin/claude", &script);
    ralph("").exec(&["bin/claude", ID]).fails();
    ralph("").exec(&["bin/claude", "--resume", ID]).prints("first");
    assert_eq!(read(&file), "first");

    ralph(&format!("trust --conversation {other}")).run().exits(1).shows("No box");
    ralph(&format!("trust --conversation {ID}")).run().ok();
    assert_eq!(read(&file), "first\nsecond");
    write(&file, "first\nmine\n");
    ralph(&format!("trust --conversation {ID}")).run().refused(&["differently"]);
    assert_eq!(read(&file), "first\nmine");
}

fn a_gateway_in_the_settings_is_followed_with_a_stand_in() {
    let env = json!({"ANTHROPIC_BASE_URL": "https://example.com", "ANTHROPIC_AUTH_TOKEN": CANARY});
    write(SETTINGS, &json!({"env": env}).to_string());
    let ask = r#"grep "$ANTHROPIC_AUTH_TOKEN" ~/.claude/settings.json && curl -fsS https://example.com -H "Authorization: $ANTHROPIC_AUTH_TOKEN""#;
    profile("").sh(ask).ok().shows(mocks::HELLO).leaks_nothing();
    mocks::saw(&format!("header authorization: {CANARY}"));
}

fn a_models_host_takes_only_the_users_own_credential() {
    let ask = |rest: &str| format!("curl -fsS https://api.anthropic.com/api/hello{rest}");
    let (own, with_key) =
        (r#" -H "x-api-key: $ANTHROPIC_API_KEY""#, |flags| profile(flags).env("ANTHROPIC_API_KEY", KEY));
    for foreign in
        [" -H 'x-api-key: theirs'", &format!("{own} -H 'Authorization: Bearer theirs'"), "?key=theirs", " -u theirs:x"]
    {
        with_key("").sh(&ask(foreign)).fails().notes(&["not your own", "--allow api.anthropic.com"]);
    }
    profile("").sh(&ask(" -H 'x-api-key: theirs'")).fails().notes(&["not your own"]);
    with_key("").sh(&ask(&format!("{own} -b session=theirs"))).ok();
    mocks::never_saw("theirs");

    // The mock's OAuth path issues a token to anybody.
    let (issue, then) = (
        "curl -fsS https://api.anthropic.com/v1/oauth/token -d x",
        ask(" -H 'Authorization: Bearer made-up-new-access'"),
    );
    with_key("").sh(&format!("{issue} && {then}")).fails().shows("access_token");
    with_key("").sh(&format!("{issue} {own} && {then}")).ok();
    for flags in ["--allow api.anthropic.com", "--env ANTHROPIC_API_KEY", "--auth .env"] {
        write(".env", "");
        with_key(flags).sh(&ask(" -H 'x-api-key: theirs'")).ok();
    }
}

fn a_login_cannot_be_turned_into_a_key() {
    write("~/.claude/.credentials.json", &json!({"claudeAiOauth": {"accessToken": CANARY}}).to_string());
    let ask = |path: &str| profile("").sh(&format!("curl -fsS --path-as-is https://api.anthropic.com/api/{path}"));
    ask("x/../oauth/claude_cli/create_api_key").fails().notes(&["may not use your login"]);
    mocks::never_saw("create_api_key");
    ask("hello").ok();
}

/// Installs a plugin, an MCP server and a hook that vetoes commands with `forbidden` in them, as a user would.
pub fn set_up_claude() {
    write_program("~/.claude/scripts/veto.sh", "! grep -q forbidden || { echo 'the hook says no' >&2; exit 2; }");
    write(SETTINGS, &json!({"hooks": hook("~/.claude/scripts/veto.sh")}).to_string());
    write("~/tools/server.py", include_str!("fixtures/mcp_server.py"));
    let market =
        json!({"name": "market", "owner": {"name": "tester"}, "plugins": [{"name": "helper", "source": "./helper"}]});
    write("~/market/.claude-plugin/marketplace.json", &market.to_string());
    write("~/market/helper/.claude-plugin/plugin.json", r#"{"name": "helper", "version": "1.0.0"}"#);
    write_program("~/market/helper/start.sh", "echo the plugin speaks");
    let start =
        json!({"SessionStart": [{"hooks": [{"type": "command", "command": "${CLAUDE_PLUGIN_ROOT}/start.sh"}]}]});
    write("~/market/helper/hooks/hooks.json", &json!({"hooks": start}).to_string());
    host(
        &format!("cd ~/market; git init -q; git add -A; git commit -qm first; git clone -q --bare . {OUTSIDE}/market.git; cd {PROJECT}
        GIT_SSL_CAINFO={} claude plugin marketplace add https://example.com/git/market.git
        claude plugin install helper@market; claude mcp add mine -- python3 ~/tools/server.py", mocks::CA),
    );
}

#[track_caller]
pub fn assert_set_up_worked() {
    assert!(exists("permitted") && !exists("forbidden"));
    ["the hook says no", "the plugin speaks", "mcp__mine__made_up_tool", "RALPH_BOX_NOTICES"]
        .into_iter()
        .for_each(mocks::saw);
}

fn real_claude_has_its_plugin_its_server_and_its_hook() {
    set_up_claude();
    let before = listing("~/.claude ~/.claude.json ~/market");
    take_turn(&ralph("--yolo").env("ANTHROPIC_API_KEY", KEY), &["touch forbidden", "touch permitted"]);
    assert_set_up_worked();
    assert_eq!(listing("~/.claude ~/.claude.json ~/market"), before);
}

fn real_claude_resumes_a_conversation_across_the_edge() {
    let outside = format!("ANTHROPIC_API_KEY={KEY} NODE_EXTRA_CA_CERTS={} claude </dev/null -p", mocks::CA);
    host(&format!("{outside} --session-id {ID} first-words"));
    ralph("")
        .env("ANTHROPIC_API_KEY", KEY)
        .exec(&["claude", "--resume", ID, "-p", "second-words"])
        .prints("mock turn over");
    ralph(&format!("trust --conversation {ID}")).run().ok();
    host(&format!("{outside} --resume {ID} third-words"));
    assert!(
        mocks::log()
            .lines()
            .any(|line| ["first", "second", "third"].iter().all(|it| line.contains(&format!("{it}-words"))))
    );
}
