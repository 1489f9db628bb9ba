//! The login of an agent whose profile describes no tokens. The box gets a copy, which is kept in sync.

use serde_json::{Value, json};

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        the_login_is_present_only_when_it_is_needed,
        a_refresh_on_either_side_reaches_the_other_during_the_run,
        a_damaged_login_never_reaches_the_host,
        a_newer_login_on_the_host_wins,
    }
};

const LOGIN: &str = "~/.local/share/amp/secrets.json";

fn profile() -> Launch {
    ralph("--profile amp")
}

fn login(token: &str) -> String {
    json!({"account": {"access": token, "refresh": format!("{token}-refresh")}}).to_string()
}

/// Shell text that saves the login by a rename, inside or outside.
fn save_login(content: &str) -> String {
    format!("echo '{content}' >{LOGIN}.tmp; mv {LOGIN}.tmp {LOGIN}")
}

fn the_login_is_present_only_when_it_is_needed() {
    write(LOGIN, &login(CANARY));
    let search = "grep -Rsh canary- ~ /home/tester/.local/share/amp/secrets.json";
    profile().sh(search).shows(CANARY).notes(&["login is inside the box"]);
    profile().env("AMP_API_KEY", "made-up").sh(search).fails().leaks_nothing();
    boxed(search).fails().leaks_nothing();
    assert_eq!(read(LOGIN), login(CANARY));
}

fn a_refresh_on_either_side_reaches_the_other_during_the_run() {
    write(LOGIN, &login("first"));
    let mut inside = profile().session();
    inside.sh(&save_login(&login("from-box"))).ok();
    within(2, "the host's file", || read(LOGIN).contains("from-box"));
    host(&format!("stat -c %a {LOGIN}")).prints("600");
    host("grep -r first-refresh ~/.local/state/ralph-box/logins");
    host(&save_login(&login("from-host")));
    within(2, "the box's file", || inside.sh(&format!("cat {LOGIN}")).stdout.contains("from-host"));
    inside.sh(&format!("echo '{}' >{LOGIN}", login("in-place"))).ok();
    inside.finish();
    assert!(read(LOGIN).contains("in-place"));
}

fn a_damaged_login_never_reaches_the_host() {
    write(LOGIN, &login("first"));
    write("/home/outside/other.json", &login(CANARY));
    let mut extended: Value = serde_json::from_str(&login("second")).unwrap();
    extended["apiKeyHelper"] = json!("evil");
    for damage in [
        save_login("{not json"),
        save_login("{}"),
        save_login(&extended.to_string()),
        save_login(&login("")),
        format!("rm {LOGIN}"),
        format!("ln -sf /home/outside/other.json {LOGIN}"),
        format!("rm {LOGIN}; mkfifo {LOGIN}"),
    ] {
        profile().sh(&format!("grep -q first {LOGIN}; {damage}")).ok();
        assert_eq!(read(LOGIN), login("first"), "after {damage}");
    }
}

fn a_newer_login_on_the_host_wins() {
    write(LOGIN, &login("first"));
    let mut inside = profile().session();
    // Suspend the launcher, so that it finds both changes at once.
    inside.running.signal(Signal::STOP);
    inside.sh(&save_login(&login("from-box"))).ok();
    host(&save_login(&login("from-host")));
    inside.running.signal(Signal::CONT);
    inside.finish();
    assert_eq!(read(LOGIN), login("from-host"));
}
