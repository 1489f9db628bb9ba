//! `ralph-box init`.

use std::env;

use crate::stacks::publish;
use crate::support::*;

const FILE: &str = ".ralph-box.toml";

pub const TESTS: &[Group] = tests! {
    [] => {
        an_empty_project_gets_a_file_that_needs_no_trust,
        nothing_is_overwritten_or_written_through_a_link,
        bad_input_writes_nothing,
        another_tools_settings_are_converted,
        learning_gives_no_secret_whatever_the_user_grants,
        learning_is_refused_where_project_secrets_would_show,
    }
    [Git] => {
        stacks_agent_and_remote_are_found_and_wait_for_trust,
    }
    [Hosts, Program("npm")] => {
        learning_finds_the_host_that_the_registry_points_to,
    }
};

/// A stack of the user's own, which the project uses.
fn install_with(script: &str) {
    let profile = format!("[stack]\nmarkers = ['mine']\ninstalls = [{{ lockfile = 'mine', run = '{script}' }}]");
    write("~/.config/ralph-box/profiles/mine.toml", &profile);
    write("mine", "");
}

fn an_empty_project_gets_a_file_that_needs_no_trust() {
    ralph("init").run().ok().shows("no supported language");
    assert!(read(FILE).contains("version = 1"));
    boxed("true").ok().notes_nothing();
}

fn nothing_is_overwritten_or_written_through_a_link() {
    write(FILE, "# mine");
    ralph("init").run().refused(&[FILE, "already"]);
    assert_eq!(read(FILE), "# mine");
    host("ln -sf /home/outside/new .ralph-box.toml");
    ralph("init").run().refused(&[FILE, "already"]);
    assert!(!exists("/home/outside/new"));
}

fn bad_input_writes_nothing() {
    write("broken.json", "{");
    ralph("init --from missing.json").run().refused(&["missing.json"]);
    ralph("init --from broken.json").run().refused(&["broken.json"]);
    ralph("init --learn").run().refused(&["no install command"]);
    ralph("init").in_folder("~").run().refused(&["your home"]);
    install_with("exit 3");
    ralph("init --learn").run().exits(125).notes(&["`exit 3` failed"]);
    assert!(!exists(FILE) && !exists("~/.ralph-box.toml"));
}

fn another_tools_settings_are_converted() {
    plant(&["private/a"]);
    write(
        "~/srt.json",
        r#"{"network": {"allowedDomains": ["a.test"], "allowLocalBinding": true},
        "filesystem": {"denyRead": ["private", "x\"]\nauth = [\"y\"]"], "allowWrite": ["/home/outside"]}}"#,
    );
    ralph("init --from /home/tester/srt.json").run().ok().shows("Left out: network.allowLocalBinding");
    ralph("trust").run().ok().lacks("filesystem.auth");
    ralph("why a.test").run().ok();
    boxed("touch /home/outside/made; cat private/a").fails().leaks_nothing();
    assert!(exists("/home/outside/made"));
}

fn learning_gives_no_secret_whatever_the_user_grants() {
    plant(&["~/.ssh/key", ".env", "~/.claude/.credentials.json"]);
    let grants = "profiles = ['claude']\n[filesystem]\nauth = ['~/.ssh/key']\n[env]\npass = ['TOKEN']";
    write("~/.config/ralph-box/config.toml", grants);
    boxed(&format!("echo {CANARY} >~/left")).ok();
    let look = "env; cat ~/.ssh/key ~/left .env ~/.claude/.credentials.json; touch ~/made; echo looked";
    install_with(look);
    let with_keys = |flags| ralph(flags).env("TOKEN", CANARY).env("ANTHROPIC_API_KEY", "made-up-key");
    with_keys("init --learn").run().ok().shows("\nlooked").leaks_nothing().lacks("ANTHROPIC_API_KEY=");
    host("find ~/.local/state -name made").prints("");
    ralph("trust").run().ok();
    // A usual box has the variable, the key file, its home's file, and a stand-in that spends the API key.
    let usual = with_keys("").exec(&["sh", "-c", look]).shows("ANTHROPIC_API_KEY=");
    assert_eq!(usual.stdout.matches(CANARY).count(), 3);
}

fn learning_is_refused_where_project_secrets_would_show() {
    plant(&[".env"]);
    install_with("touch ran");
    ralph("init --learn").with_no_namespace_quota().run().exits(125).notes(&[".env", "full isolation"]);
    assert!(!exists("ran"));
    host("rm .env");
    ralph("init --learn").with_no_namespace_quota().run().ok();
    assert!(exists("ran"));
}

fn stacks_agent_and_remote_are_found_and_wait_for_trust() {
    host(&format!(
        "git init -q; git remote add origin https://me:{CANARY}@github.com/me/app; mkdir sub; touch go.mod mix.exs"
    ));
    for tool in ["claude", "git", "go"] {
        write_program(&format!("~/bin/{tool}"), "touch /home/outside/ran");
    }
    let path = format!("{HOME}/bin:{}", env::var("PATH").unwrap());
    ralph("init").env("PATH", &path).in_folder("sub").run().ok().shows("ralph-box trust").notes_nothing();
    let text = read(FILE);
    assert!(text.contains(r#"profiles = ["go", "elixir"]"#) && text.contains("ralph-box -- claude"), "{text}");
    assert!(!text.contains(CANARY) && !exists("/home/outside/ran"));
    ralph("").refuses(&["ralph-box trust"]);
    ralph("trust").run().ok();
    ralph("why github.com").run().ok();
    boxed("true").ok();
}

fn learning_finds_the_host_that_the_registry_points_to() {
    publish("npm", "cdn.example.com");
    write("~/.npmrc", "registry=https://registry.example.com/files/npm/");
    write(".npmrc", &format!("audit=false\ncafile={}", mocks::CA));
    write("package.json", r#"{"dependencies": {"greeting": "1"}}"#);
    ralph("init --learn").run().ok();
    ralph("trust").run().ok().shows(r#"setup.allow = ["cdn.example.com", "registry.example.com"]"#).lacks("*");
    // The learnt hosts are the set-up's alone, and they are enough for an install with no cache.
    ralph("why cdn.example.com").run().exits(1);
    let install = "test ! -e ~/.npm; rm -r node_modules; npm install; node -e 'require(\"greeting\")'";
    ralph("--allow cdn.example.com --allow registry.example.com").sh(install).ok().shows("hello");
    ralph("why example.org").run().exits(1);
}
