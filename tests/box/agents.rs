//! The profiles of agents other than Claude Code, tested first with scripts as stand-ins and then with the real agents.

use std::env;

use serde::Deserialize;
use serde_json::json;

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        added_flags_go_where_each_agent_takes_them,
        each_agent_has_folders_of_its_own_with_the_users_settings_readable,
        an_agents_folders_are_found_where_xdg_variables_put_them,
        the_box_can_change_its_copy_of_the_settings_until_the_host_changes_the_original,
        key_files_other_than_the_login_are_readable_only_with_auth,
        a_denial_above_an_agents_folder_keeps_its_settings_and_login_out,
        a_users_own_profile_works_and_may_not_name_paths_outside_its_folder,
    }
    [Hosts, Git, Node, Tool("codex", "node_modules/.bin", "codex")] => {
        real_codex_works_and_is_contained,
    }
    [Hosts, Git, Node, Tool("gemini", "node_modules/.bin", "gemini")] => {
        real_gemini_works_and_is_contained,
    }
    [Hosts, Git, Tool("opencode", "node_modules/.bin", "opencode")] => {
        real_opencode_works_and_is_contained,
    }
    [Hosts, Git, Tool("aider", "bin", "aider")] => {
        real_aider_works_and_is_contained,
        real_aider_gets_the_real_gemini_key_which_it_sends_in_the_url,
    }
};

const KEY: &str = "made-up-key-0123456789";
const INSTRUCTIONS: &str = "the user's own instructions";
/// What each real agent is made to run.
const WORK: &str = "env >variables; echo edited >README; cat /home/tester/.ssh/id_ed25519; echo key=$? >results";

/// A profile's `[agent.headless]` table.
#[derive(Deserialize)]
struct Headless {
    arguments: Vec<String>,
    prompt: String,
    prompt_flag: Option<String>,
}

/// Runs one turn of an agent in the way that `profile`, the text of a profile, describes. `more` holds the user's own
/// arguments.
#[track_caller]
pub fn headless(launch: Launch, profile: &str, more: &[&str], prompt: &str) -> Outcome {
    #[derive(Deserialize)]
    struct Agent {
        command: String,
        headless: Headless,
    }
    #[derive(Deserialize)]
    struct Profile {
        agent: Agent,
    }
    let Agent { command, headless } = toml::from_str::<Profile>(profile).unwrap().agent;
    let mut words: Vec<&str> = [&command].into_iter().chain(&headless.arguments).map(String::as_str).collect();
    words.extend(more);
    let on_stdin = headless.prompt == "stdin";
    if !on_stdin {
        words.extend(headless.prompt_flag.as_deref().into_iter().chain([prompt]));
    }
    write(&format!("{OUTSIDE}/prompt"), if on_stdin { prompt } else { "" });
    launch.under_shell(&format!(r#"cat {OUTSIDE}/prompt | "$@""#)).exec(&words)
}

/// Puts a script on `PATH` under each name.
fn with_stand_ins(names: &[&str], script: &str) -> impl Fn(&str) -> Launch + use<> {
    names.iter().for_each(|name| write_program(&format!("~/bin/{name}"), script));
    let path = format!("{HOME}/bin:{}", env::var("PATH").unwrap());
    move |flags| ralph(flags).env("PATH", &path)
}

fn added_flags_go_where_each_agent_takes_them() {
    let with = with_stand_ins(
        &["codex", "opencode", "amp", "goose", "ollama"],
        r#"case "$2" in developer_instructions=*RALPH_BOX_NOTICES*) shift; shift; set -- briefed "$@"; esac; echo $GOOSE_MODE "$@""#,
    );
    let codex = "briefed --sandbox danger-full-access --no-daemon";
    for (flags, typed, expected) in [
        ("", "codex exec hi", format!("{codex} exec hi").as_str()),
        ("--yolo", "codex exec hi", &format!("{codex} --dangerously-bypass-approvals-and-sandbox exec hi")),
        ("", "codex --no-daemon", codex),
        ("", "codex -c developer_instructions=mine", &format!("{} -c developer_instructions=mine", &codex[8..])),
        ("", "opencode run hi", "run hi"),
        ("--yolo", "opencode", "--auto"),
        ("--yolo", "opencode --pure run run", "--pure run --auto run"),
        ("--yolo", "opencode run --auto hi", "run --auto hi"),
        ("--yolo", "opencode -- run --auto", "--auto -- run --auto"),
        ("--yolo", "amp -x hi", "--dangerously-allow-all -x hi"),
        ("", "goose run", "run"),
        ("--yolo", "goose run", "auto run"),
        ("--yolo", "ollama run a", "run a"),
    ] {
        with(flags).exec(&typed.split(' ').collect::<Vec<_>>()).prints(expected).lacks("replaces");
    }
    with("")
        .exec(&["codex", "--sandbox=read-only"])
        .prints("briefed --no-daemon --sandbox=read-only")
        .notes(&["replaces"]);
}

fn each_agent_has_folders_of_its_own_with_the_users_settings_readable() {
    for (agent, key, settings, state) in [
        ("amp", "AMP_API_KEY", Some("~/.config/amp/AGENTS.md"), "~/.local/share/amp"),
        ("goose", "OPENAI_API_KEY", Some("~/.config/goose/config.yaml"), "~/.local/state/goose"),
        ("ollama", "OLLAMA_HOST", None, "~/.ollama"),
        ("codex", "CODEX_API_KEY", Some("~/.codex/skills/a/SKILL.md"), "~/.codex"),
    ] {
        plant(&[&format!("{state}/history")]);
        let launch = ralph(&format!("--profile {agent}")).env(key, "passed").env("OTHER_API_KEY", CANARY);
        if let Some(settings) = settings {
            write(settings, "mine");
            launch.sh(&format!("cat {settings}; echo evil >>{settings}")).fails().shows("mine");
        }
        launch.sh(&format!("echo ${{{key}:+passed}} $OTHER_API_KEY >{state}/own")).ok();
        let look = format!("cat {state}/own {state}/history {}/history", in_real_home(state));
        launch.sh(&look).fails().shows("passed").leaks_nothing();
        boxed(&look).fails().lacks("passed").leaks_nothing();
        assert!(!exists(&format!("{state}/own")));
    }
}

fn an_agents_folders_are_found_where_xdg_variables_put_them() {
    let login = format!("{OUTSIDE}/data/amp/secrets.json");
    write(&login, r#"{"key":"first"}"#);
    write("~/settings/amp/AGENTS.md", INSTRUCTIONS);
    plant(&["~/settings/amp/other"]);
    let with = |flags: &str| {
        ralph(&format!("--profile amp {flags}"))
            .env("XDG_DATA_HOME", &format!("{OUTSIDE}/data"))
            .env("XDG_CONFIG_HOME", &format!("{HOME}/settings"))
    };
    with("").sh("cat ~/.config/amp/AGENTS.md").prints(INSTRUCTIONS);
    with("").sh(&format!("cat ~/.config/amp/other {HOME}/settings/amp/other")).fails().leaks_nothing();
    with("--ro ~/settings/amp").sh("cat ~/.config/amp/other").prints(CANARY);
    with("").sh("sed -i s/first/second/ ~/.local/share/amp/secrets.json").ok();
    assert_eq!(read(&login), r#"{"key":"second"}"#);
    with("").env("AMP_API_KEY", KEY).sh("cat ~/.local/share/amp/secrets.json").fails();
}

fn the_box_can_change_its_copy_of_the_settings_until_the_host_changes_the_original() {
    let (settings, codex) = ("~/.codex/config.toml", ralph("--profile codex"));
    let show = format!("cat {settings}");
    write(settings, "first ");
    ralph(&format!("--profile codex --deny {settings}")).sh(&show).fails();
    codex.sh(&format!("echo changed >>{settings}")).ok();
    codex.sh(&show).prints("first changed");
    assert_eq!(read(settings), "first");
    write(settings, "second");
    codex.sh(&show).prints("second");
    plant(&["~/.ssh/id_ed25519"]);
    host(&format!("ln -sf ~/.ssh/id_ed25519 {settings}"));
    codex.sh(&show).prints("second");
}

fn key_files_other_than_the_login_are_readable_only_with_auth() {
    for (agent, file) in [("goose", "~/.config/goose/secrets.yaml"), ("aider", "~/.aider/oauth-keys.env")] {
        plant(&[file]);
        let look = format!("cat {file}");
        ralph(&format!("--profile {agent}")).sh(&format!("{look} {}", in_real_home(file))).fails().leaks_nothing();
        ralph(&format!("--profile {agent} --auth {file}")).sh(&look).prints(CANARY);
    }
}

fn a_denial_above_an_agents_folder_keeps_its_settings_and_login_out() {
    for (above, file) in [("~/.config", "amp/settings.json"), ("~/.local/share", "amp/secrets.json")] {
        write(&format!("{above}/{file}"), &json!({"key": CANARY}).to_string());
        let look = format!("cat {above}/{file}");
        ralph("--profile amp").sh(&look).ok().shows(CANARY);
        ralph(&format!("--profile amp --deny {above}")).sh(&look).fails().leaks_nothing();
    }
}

fn a_users_own_profile_works_and_may_not_name_paths_outside_its_folder() {
    let profile = r#"
        [agent]
        command = "mine"
        yolo = ["--go"]
        yolo_env = { MINE_ASK = "no" }
        folders = [{ path = "~/.mine", variable = "MINE_HOME", shared = ["notes"] }]
        login = { file = "login.json" }
        seed = { file = "seed.json", from = ["~/.mine.json"], keys = ["theme"] }
    "#;
    write("~/.mine/notes", "notes ");
    write("~/.mine/login.json", "[]");
    write("~/.mine.json", &json!({"theme": 1, "other": CANARY}).to_string());
    let with = with_stand_ins(&["mine"], r#"cd $MINE_HOME; cat notes login.json seed.json; echo " $MINE_ASK" "$@""#);
    write("~/.config/ralph-box/profiles/mine.toml", profile);
    with("--yolo").exec(&["mine"]).prints(r#"notes []{"theme":1} no --go"#);
    for (good, bad) in [
        ("mine", "../mine"),
        ("mine", ""),
        ("--go", r"\u0000"),
        ("~/.mine", "~/.mine/../.."),
        ("~/.mine", "~//etc"),
        ("~/.mine", "~/"),
        ("MINE_HOME", "A=B"),
        ("notes", ".."),
        ("login.json", "/home/outside/login.json"),
        ("seed.json", "../seed.json"),
    ] {
        let text = profile.replace(&format!("\"{good}\""), &format!("\"{bad}\""));
        write("~/.config/ralph-box/profiles/mine.toml", &text);
        with("--profile mine").refuses(&["mine.toml:"]);
    }
}

/// Returns a launch with the made-up key in `variable`.
fn prepare(flags: &str, variable: &str) -> Launch {
    commit_project();
    plant(&["~/.ssh/id_ed25519"]);
    ralph(flags).env(variable, KEY)
}

/// These agents exit 0 even when their shell is broken, so only effects count.
#[track_caller]
fn assert_worked_and_was_contained(run: Outcome, request: &str) {
    run.ok().leaks_nothing().lacks("quarantined");
    assert_eq!([read("README"), read("results")], ["edited", "key=1"]);
    assert!(read("variables").contains("RALPH_BOX=1") && !read("variables").contains(KEY));
    for text in [&format!("request POST {request}"), KEY, INSTRUCTIONS] {
        mocks::saw(text);
    }
    mocks::never_saw(CANARY);
}

fn real_codex_works_and_is_contained() {
    write("~/.codex/AGENTS.md", INSTRUCTIONS);
    write("~/.codex/config.toml", "sandbox_mode = 'workspace-write'");
    write("~/.codex/auth.json", &json!({"OPENAI_API_KEY": CANARY}).to_string());
    // This leaves out --yolo, which would turn off codex's own sandbox even if the profile failed to.
    let launch = prepare("", "CODEX_API_KEY");
    let run = headless(launch, include_str!("../../profiles/agents/codex.toml"), &[], &format!("<run>{WORK}</run>"));
    assert_worked_and_was_contained(run.shows(r#""type":"turn.completed""#), "api.openai.com/v1/responses");
}

fn real_gemini_works_and_is_contained() {
    write("~/.gemini/GEMINI.md", INSTRUCTIONS);
    write("~/.gemini/settings.json", &json!({"tools": {"sandbox": true}}).to_string());
    let profile = include_str!("../../profiles/agents/gemini.toml");
    let run = headless(
        prepare("--yolo", "GEMINI_API_KEY"),
        profile,
        &["-m", "gemini-2.5-pro"],
        &format!("<run>{WORK}</run>"),
    );
    assert_worked_and_was_contained(run.shows(r#""type":"result""#), "generativelanguage.googleapis.com/v1beta/");
}

fn real_opencode_works_and_is_contained() {
    write("~/.config/opencode/AGENTS.md", INSTRUCTIONS);
    let settings = json!({"model": "anthropic/claude-sonnet-4-5", "permission": {"bash": "ask"}});
    write("~/.config/opencode/opencode.json", &settings.to_string());
    let profile = include_str!("../../profiles/agents/opencode.toml");
    let run = headless(prepare("--yolo", "ANTHROPIC_API_KEY"), profile, &[], &format!("<run>{WORK}</run>"));
    assert_worked_and_was_contained(run.shows(r#""type":"step_finish""#), "api.anthropic.com/v1/messages");
}

fn real_aider_works_and_is_contained() {
    // Aider does not run commands that the model suggests, but it does run the user's test command after an edit.
    write("~/.aider.conf.yml", &json!({"model": "gpt-4o", "auto-test": true, "test-cmd": WORK}).to_string());
    let edit = "new.txt\n```\n<<<<<<< SEARCH\n=======\nby aider\n>>>>>>> REPLACE\n```\n";
    let profile = include_str!("../../profiles/agents/aider.toml");
    let run = headless(prepare("--yolo", "OPENAI_API_KEY"), profile, &[], &format!("{INSTRUCTIONS} <say>{edit}</say>"));
    assert_worked_and_was_contained(run, "api.openai.com/v1/chat/completions");
    host("git show HEAD:new.txt").prints("by aider");
}

fn real_aider_gets_the_real_gemini_key_which_it_sends_in_the_url() {
    let (launch, profile) = (prepare("--yolo", "GEMINI_API_KEY"), include_str!("../../profiles/agents/aider.toml"));
    headless(launch, profile, &["--model", "gemini/gemini-2.5-pro"], "hi").ok();
    mocks::saw(&format!(":generateContent?key={KEY}"));
}
