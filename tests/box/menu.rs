//! The menu, in a real terminal.

use serde_json::json;

use crate::agent_setup::{assert_set_up_worked, set_up_claude};
use crate::support::tmux::Terminal;
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Curl, Hosts, Tmux] => {
        the_menu_answers_hosts_links_and_held_files,
        only_the_users_own_key_opens_the_menu,
    }
    [Claude, Curl, Git, Hosts, Tmux] => {
        real_claude_with_a_subscription_is_answered_from_the_menu,
    }
    [Hosts, Node, Tmux, Tool("codex", "node_modules/.bin", "codex")] => {
        real_codex_gets_its_screen_back,
    }
};

const FOOTER: &str = "q back to the agent";

/// Runs `script` as a full-screen agent would, and waits until it has printed `ready`.
fn start(launch: &Launch, script: &str) -> Terminal {
    let terminal = Terminal::open();
    terminal.launch(launch, &format!("stty -icanon -echo; {script}"), "; echo status=$?");
    terminal.wait_for("ready");
    terminal
}

fn open(terminal: &Terminal) {
    terminal.press("C-]");
    terminal.wait_for(FOOTER);
}

fn answer(terminal: &Terminal, key: &str, result: &str) {
    terminal.press(key);
    terminal.wait_for(result);
}

fn close(terminal: &Terminal) {
    terminal.press("q");
    eventually("the menu to close", || !terminal.screen().contains(FOOTER));
}

fn the_menu_answers_hosts_links_and_held_files() {
    write_program("~/bin/browser", "echo \"$1\" >~/opened");
    let launch = ralph("--profile claude --block badexample.com").env("BROWSER", &format!("{HOME}/bin/browser"));
    let fetch =
        "for name in badexample.com example.org www.example.com example.com; do curl -fs https://$name || :; done";
    let script = format!(
        "echo held >.envrc; {fetch}; $BROWSER https://example.com/login; sleep 1; echo ready; read -n1; {fetch}"
    );
    let terminal = start(&launch, &script);
    eventually("the bell", || terminal.has_rung());
    let before = terminal.screen();
    open(&terminal);
    terminal.wait_for("> the box asks you to open https://example.com/login");
    assert!(!terminal.screen().contains("badexample") && !exists("~/opened"));
    answer(&terminal, "o", "> example.com:443 was refused");
    eventually("the browser", || exists("~/opened") && read("~/opened") == "https://example.com/login");
    answer(&terminal, "a", "Allowed example.com");
    answer(&terminal, "s", "Saved www.example.com");
    answer(&terminal, "n", "refused quietly");
    if !on_landlock() {
        answer(&terminal, "v", "+held");
        answer(&terminal, "t", "Trusted the change");
        assert_eq!(read(".envrc"), "held");
    }
    close(&terminal);
    assert_eq!(terminal.screen(), before);
    answer(&terminal, "x", "status=0");
    assert!(terminal.screen().contains("hello from www.example.com\nhello from example.com"));
    launch.sh(fetch).shows("hello from www").notes(&["refused example.com"]).lacks("example.org");
}

fn only_the_users_own_key_opens_the_menu() {
    // The box prints the key, turns the kitty keyboard protocol on, and makes the terminal reply.
    let script = r"printf '\035\033[93;5u\033[>1u\033[c\033[6n\033]2;\035\007\033[21t'; echo ready; cat -v";
    let terminal = start(&ralph("--profile claude"), script);
    terminal.wait_for("R");
    terminal.type_text("\x1b[200~\x1d\x1b[201~");
    terminal.wait_for("^[[200~^]^[[201~");
    assert!(!terminal.screen().contains(FOOTER));
    terminal.type_text("\x1b[93;5u");
    terminal.wait_for(FOOTER);
    answer(&terminal, "C-]", "^[[201~^[[93;5u");

    for (config, flags) in
        [("menu_key = 'off'", "--profile claude"), ("menu_key = 'ctrl-o'", "--profile claude"), ("version = 1", "")]
    {
        write("~/.config/ralph-box/config.toml", config);
        let terminal = start(&ralph(flags), "echo ready; cat -v");
        answer(&terminal, "C-]", "^]");
        answer(&terminal, "C-o", if config.contains("ctrl-o") { FOOTER } else { "^O" });
    }
}

fn real_claude_with_a_subscription_is_answered_from_the_menu() {
    let projects = json!({PROJECT: {"hasTrustDialogAccepted": true}});
    let state = json!({"hasCompletedOnboarding": true, "theme": "dark", "bypassPermissionsModeAccepted": true, "projects": projects});
    write("~/.claude.json", &state.to_string());
    set_up_claude();
    crate::logins::log_in();
    let terminal = Terminal::open();
    terminal.enter(&format!("{} claude; echo status=$?", ralph("--yolo --ask").typed()));
    terminal.wait_for("bypass permissions on");
    let look = "grep -Rsah 'stric[t]-[ar]' ~ /proc/[0-9]*/environ >seen";
    let commands = ["touch forbidden", "touch permitted", "curl -fsS https://example.org >fetched", look];
    terminal.type_text(&commands.map(|command| format!("<run>{command}</run>")).concat());
    terminal.wait_for("seen</run>");
    terminal.press("Enter");
    eventually("the bell", || terminal.has_rung() && ralph("allow").run().stdout.contains("example.org"));
    write(&format!("{OUTSIDE}/revoked"), "strict-access-1");
    open(&terminal);
    terminal.wait_for("> example.org:443 waits");
    answer(&terminal, "a", "Allowed example.org");
    close(&terminal);
    terminal.wait_for("mock turn over");
    assert!(terminal.screen().contains("Claude Code v") && terminal.screen().lines().any(|it| it == "─".repeat(100)));
    assert_set_up_worked();
    assert_eq!([read("fetched"), read("seen")], ["hello from example.org", ""]);
    mocks::saw("Bearer strict-access-2");
    terminal.type_text("/exit");
    terminal.wait_for("/exit");
    answer(&terminal, "Enter", "status=0");
    terminal.wait_for("ralph-box trust --conversation");
}

fn real_codex_gets_its_screen_back() {
    write("~/.codex/auth.json", &json!({"auth_mode": "apikey", "OPENAI_API_KEY": CANARY}).to_string());
    write("~/.codex/config.toml", &format!("[projects.'{PROJECT}']\ntrust_level = 'trusted'"));
    let terminal = Terminal::open();
    terminal.enter(&format!("{} codex", ralph("").typed()));
    terminal.wait_for("OpenAI Codex");
    terminal.type_text("my draft");
    terminal.wait_for("my draft");
    open(&terminal);
    close(&terminal);
    eventually("the screen", || ["OpenAI Codex", "my draft"].iter().all(|text| terminal.screen().contains(text)));
    answer(&terminal, "Enter", "mock turn over");
    mocks::saw(&format!("Bearer {CANARY}"));
    mocks::saw("RALPH_BOX_NOTICES");
}
