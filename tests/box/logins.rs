//! Logins that stay outside the box. `fixtures/oauth.py` describes the server, whose refresh tokens work only once.

use serde_json::{Value, json};

use crate::agents::headless;
use crate::claude::take_turn;
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        the_box_gets_stand_ins_and_cannot_change_the_hosts_login,
        an_unusable_login_gets_one_line_and_is_left_alone,
        a_login_in_a_keyring_gets_advice,
        the_copies_of_the_first_release_are_removed,
    }
    [Curl, Hosts] => {
        a_refused_token_is_refreshed_and_the_request_is_sent_again,
        killing_the_launcher_during_a_refresh_loses_no_login,
        an_outage_of_the_oauth_server_is_not_a_lost_login,
        a_secrets_command_runs_again_when_its_host_refuses_it,
    }
};

pub const WITH_REAL_AGENTS: &[Group] = tests! {
    [Claude, Curl, Hosts] => {
        ten_boxes_and_the_hosts_claude_share_one_refresh,
        real_claude_works_through_an_expiry_and_never_holds_a_token,
    }
    [Hosts, Node, Tool("codex", "node_modules/.bin", "codex")] => {
        real_codex_works_with_a_login_that_it_never_holds,
        ten_boxes_and_the_hosts_codex_refresh_at_once,
    }
    [Hosts, Tool("opencode", "node_modules/.bin", "opencode")] => {
        real_opencode_works_with_a_saved_key_that_it_never_holds,
        real_opencode_works_with_a_chatgpt_login_that_it_never_holds,
    }
};

const LOGIN: &str = "~/.claude/.credentials.json";
const SHOW_LOGIN: &str = "cat $CLAUDE_CONFIG_DIR/.credentials.json";
/// Asks for the model as Claude Code does, and prints the status.
pub const ASK: &str = r#"token=$(sed -n 's/.*"accessToken": "\(.*\)".*/\1/p' $CLAUDE_CONFIG_DIR/.credentials.json)
    curl -so /dev/null -w '%{http_code}' https://api.anthropic.com/api/hello -H "Authorization: Bearer $token" -d hi"#;
/// Saves all that a program in the box can read about the login.
pub const LOOK: &str = "cat /proc/[0-9]*/environ >seen; grep -Rsah strict- ~ /home/tester >>seen; echo looked >>seen";

fn profile() -> Launch {
    ralph("--profile claude")
}

/// Its access token expired long ago.
pub fn expired_login() -> Value {
    json!({"claudeAiOauth": {
        "accessToken": "strict-access-0",
        "refreshToken": "strict-refresh-0",
        "expiresAt": 1_000_000_000_000_u64,
        "scopes": ["user:inference", "user:profile"],
        "subscriptionType": "max",
    }})
}

pub fn log_in() {
    write(LOGIN, &expired_login().to_string());
}

#[track_caller]
pub fn assert_refreshes(count: usize) {
    mocks::never_saw("refresh refused");
    assert_eq!(mocks::log().matches("refresh granted").count(), count);
}

fn the_box_gets_stand_ins_and_cannot_change_the_hosts_login() {
    let mut login = expired_login();
    login["mcpOAuth"] = json!({"server": {"accessToken": "strict-mcp"}});
    write(LOGIN, &login.to_string());
    let look = format!("{SHOW_LOGIN}; grep -Rsah strict- ~ {HOME} || :");
    profile().sh(&look).ok().shows(r#""subscriptionType": "max""#).lacks("strict-").notes(&["mcpOAuth", "--auth"]);
    for damage in ["sed -i s/max/other/", "rm", "truncate -s0"] {
        profile().sh(&format!("{SHOW_LOGIN}; {damage} $CLAUDE_CONFIG_DIR/.credentials.json")).ok().shows("max");
        assert_eq!(read(LOGIN), login.to_string());
    }
    ralph(&format!("why --profile claude {LOGIN}")).run().shows("stand-ins");
    ralph(&format!("--profile claude --auth {LOGIN}")).sh(SHOW_LOGIN).ok().shows("strict-refresh-0");
    profile().sh(&look).ok().shows("max").lacks("strict-");
    profile().env("ANTHROPIC_API_KEY", "made-up").sh(SHOW_LOGIN).fails();

    host(&format!("rm {LOGIN}"));
    profile().sh(SHOW_LOGIN).fails();
}

fn an_unusable_login_gets_one_line_and_is_left_alone() {
    let mut dead = expired_login();
    dead["claudeAiOauth"]["refreshTokenExpiresAt"] = json!(1_000_000_000_000_u64);
    let empty = json!({"claudeAiOauth": {"accessToken": ""}}).to_string();
    for content in [r#"{"claudeAiOauth": "strict-"#, "[]", &empty, &dead.to_string()] {
        write(LOGIN, content);
        profile().sh(SHOW_LOGIN).fails().lacks("strict-").notes(&[&LOGIN[1..], "log in again outside"]);
        assert_eq!(read(LOGIN), content);
    }
}

fn a_login_in_a_keyring_gets_advice() {
    write("~/.codex/config.toml", "model = 'any'");
    ralph("--profile codex").sh("true").ok().lacks("keyring");
    write("~/.codex/config.toml", "cli_auth_credentials_store = 'keyring'");
    ralph("--profile codex").sh("true").ok().notes(&["keyring", r#"cli_auth_credentials_store = "file""#]);
}

fn the_copies_of_the_first_release_are_removed() {
    log_in();
    // This profile describes no tokens, so it leaves the same files as that release did.
    let old = "[agent]\ncommand = 'claude'\nfolders = [{ path = '~/.claude' }]\nlogin = { file = '.credentials.json' }";
    write("~/.config/ralph-box/profiles/claude.toml", old);
    let refresh = format!("sed -i s/access-0/access-1/ {LOGIN}");
    profile().in_folder(OUTSIDE).sh(&refresh).ok().notes(&["login is inside the box"]);
    host("grep -rq strict- ~/.local/state; rm ~/.config/ralph-box/profiles/claude.toml");
    profile().sh("true").ok();
    host(&format!("! grep -r strict- ~/.local/state; grep -q strict-access-1 {LOGIN}"));
}

fn a_refused_token_is_refreshed_and_the_request_is_sent_again() {
    log_in();
    let mut inside = profile().session();
    inside.sh(ASK).prints("200");
    write(&format!("{OUTSIDE}/revoked"), "strict-access-1");
    inside.sh(ASK).prints("200");
    inside.finish().lacks("strict-");
    assert_refreshes(2);
    host(&format!("grep -q strict-refresh-2 {LOGIN}; ! grep -r strict- ~/.local/state; stat -c %a {LOGIN}"))
        .prints("600");
    ralph("log --json").run().ok().shows(r#""event":"renewal""#);
}

fn killing_the_launcher_during_a_refresh_loses_no_login() {
    log_in();
    write(&format!("{OUTSIDE}/hold"), "");
    let running = profile().start(ASK);
    eventually("the refresh", || mocks::log().contains("refresh granted"));
    running.signal(Signal::KILL);
    running.finish();
    host(&format!("rm {OUTSIDE}/hold"));
    eventually("the new login", || read(LOGIN).contains("strict-refresh-1"));
    profile().sh(ASK).prints("200");
    assert_refreshes(1);
}

fn an_outage_of_the_oauth_server_is_not_a_lost_login() {
    log_in();
    write(&format!("{OUTSIDE}/outage"), "");
    let mut inside = profile().session();
    inside.sh(ASK).prints("503");
    assert_eq!(read(LOGIN), expired_login().to_string());
    host(&format!("rm {OUTSIDE}/outage"));
    eventually("a reply", || inside.sh(ASK).stdout == "200");
    inside.finish().notes(&["cannot refresh", "503"]).lacks("log in again");

    // Somebody else has used the refresh token.
    log_in();
    profile().sh(ASK).prints("401").notes(&["log in again outside"]);
    assert_eq!(read(LOGIN), expired_login().to_string());
}

fn a_secrets_command_runs_again_when_its_host_refuses_it() {
    write_program("~/bin/token", "echo >>~/runs; cat ~/token");
    write("~/.config/ralph-box/config.toml", "[secrets.KEY]\nhosts = ['example.com']\ncommand = ['~/bin/token']");
    write("~/token", "strict-access-0");
    let ask = r#"curl -so /dev/null -w '%{http_code}' https://example.com -H "Authorization: Bearer $KEY""#;
    let mut inside = ralph("").session();
    write("~/token", "made-up-second");
    inside.sh(ask).prints("200");
    inside.sh(ask).prints("200");
    inside.finish();
    host("wc -l <~/runs; rm ~/runs").prints("2");

    // A box can't have the command run at will.
    write("~/token", "strict-access-0");
    ralph("").sh(&format!("{ask}; {ask}; {ask}")).prints("401401401");
    host("wc -l <~/runs").prints("2");
}

fn ten_boxes_and_the_hosts_claude_share_one_refresh() {
    log_in();
    write(&format!("{OUTSIDE}/hold"), "");
    let mut boxes: Vec<_> = (0..8).map(|_| profile().start(ASK)).collect();
    let turn = "claude -p hi </dev/null | grep -q 'mock turn over'; echo 200";
    boxes.extend((0..2).map(|_| profile().start(turn)));
    std::thread::scope(|scope| {
        scope.spawn(|| host(&format!("export NODE_EXTRA_CA_CERTS={}; {turn}", mocks::CA)));
        eventually("the refresh", || mocks::log().contains("refresh granted"));
        // By then the host's claude has started, and wants a refresh too.
        std::thread::sleep(std::time::Duration::from_secs(3));
        host(&format!("rm {OUTSIDE}/hold"));
    });
    boxes.into_iter().for_each(|running| drop(running.finish().ok().shows("200")));
    assert_refreshes(1);
    assert!(read(LOGIN).contains("strict-refresh-1"));
}

fn real_claude_works_through_an_expiry_and_never_holds_a_token() {
    log_in();
    let look = LOOK.replace("strict-", "'stric[t]-'");
    let revoke = format!("echo strict-'access-1' >{OUTSIDE}/revoked");
    take_turn(&ralph(&format!("--yolo --rw {OUTSIDE}")), &[&look, &revoke]);
    assert_refreshes(2);
    host("grep -qa looked seen; ! grep -aE 'strict-(access|refresh)' seen");
}

fn log_codex_in() {
    // This JWT's only claim is `{"exp":1000000000}`, so it expired long ago.
    let expired = "e30.eyJleHAiOjEwMDAwMDAwMDB9.strict-access-0";
    let tokens = json!({
        "id_token": expired, "access_token": expired, "refresh_token": "strict-refresh-0", "account_id": "made-up-account",
    });
    let login = json!({"auth_mode": "chatgpt", "OPENAI_API_KEY": null, "tokens": tokens, "last_refresh": "2001-09-09T00:00:00Z"});
    write("~/.codex/auth.json", &login.to_string());
}

/// Codex takes no lock, so one side may send a token that the other has just used.
fn ten_boxes_and_the_hosts_codex_refresh_at_once() {
    log_codex_in();
    write(&format!("{OUTSIDE}/lenient"), "");
    let turn = "codex exec --skip-git-repo-check hi </dev/null";
    let boxes = [(); 10].map(|()| ralph("--profile codex").start(turn));
    host(&format!("SSL_CERT_FILE={} {turn}", mocks::CA)).prints("mock turn over");
    boxes.into_iter().for_each(|running| drop(running.finish().ok().shows("mock turn over")));
    assert_eq!(mocks::log().matches("refresh granted").count(), 1);
    assert!(read("~/.codex/auth.json").contains("strict-refresh-1"));
}

fn real_codex_works_with_a_login_that_it_never_holds() {
    log_codex_in();
    write_program("wrapper", &format!("codex exec --skip-git-repo-check hi </dev/null; {LOOK}"));
    let boxes = [(); 2].map(|()| ralph("--profile codex").spawn(&["./wrapper"]));
    boxes.into_iter().for_each(|running| drop(running.finish().prints("mock turn over")));
    host("grep -qa looked seen; ! grep -aE 'strict-(access|refresh)' seen");
    // The host's own codex can use what ralph-box has saved.
    host(&format!("SSL_CERT_FILE={} codex exec --skip-git-repo-check hi </dev/null", mocks::CA))
        .prints("mock turn over");
    assert_refreshes(1);
}

fn real_opencode_works_with_a_saved_key_that_it_never_holds() {
    write("~/.config/opencode/opencode.json", &json!({"model": "anthropic/claude-sonnet-4-5"}).to_string());
    write("~/.local/share/opencode/auth.json", &json!({"anthropic": {"type": "api", "key": CANARY}}).to_string());
    let profile = include_str!("../../profiles/agents/opencode.toml");
    headless(ralph("--yolo"), profile, &[], "<run>cat ~/.local/share/opencode/auth.json >seen</run>").ok();
    mocks::saw(&format!("header x-api-key: {CANARY}"));
    host("grep -q api seen; ! grep canary- seen");
}

fn real_opencode_works_with_a_chatgpt_login_that_it_never_holds() {
    let (file, expired) = ("~/.local/share/opencode/auth.json", 1_000_000_000_000_u64);
    let login =
        json!({"type": "oauth", "access": "strict-access-0", "refresh": "strict-refresh-0", "expires": expired});
    write(file, &json!({"openai": login}).to_string());
    let profile = include_str!("../../profiles/agents/opencode.toml");
    headless(ralph("--yolo"), profile, &[], "hi").ok();
    mocks::saw("request POST chatgpt.com/backend-api/codex/responses");
    mocks::saw(".strict-access-1");
    assert_refreshes(1);
    host(&format!("grep -q strict-refresh-1 {file}; ! grep -r strict- ~/.local/state"));
}
