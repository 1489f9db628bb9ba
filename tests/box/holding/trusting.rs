//! Every form of `ralph-box trust`.

use super::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        show_prints_differences_and_takes_nothing,
        a_path_is_printed_and_taken_alone,
        a_path_is_relative_to_the_current_folder,
        bare_trust_takes_only_what_it_printed_before,
        bare_trust_takes_only_what_show_printed_unchanged,
        discard_drops_one_change_or_all,
        every_form_works_during_a_run,
        a_box_cannot_trust_its_own_change,
        a_diff_cannot_send_control_characters_to_the_terminal,
    }
};

fn hold_two() {
    commit_mine(&[TASKS, MCP]);
    boxed(&format!("echo new-tasks >{TASKS}; echo new-mcp >{MCP}")).ok().holds(TASKS).holds(MCP);
}

fn on_host() -> [String; 2] {
    [TASKS, MCP].map(read)
}

fn show_prints_differences_and_takes_nothing() {
    hold_two();
    trust("--show").shows(TASKS).shows(MCP).shows("@@").shows("-mine").shows("+new-tasks").shows("+new-mcp");
    trust(&format!("--show {MCP}")).shows("+new-mcp").lacks("new-tasks");
    assert_eq!(on_host(), ["mine"; 2]);
}

fn a_path_is_printed_and_taken_alone() {
    hold_two();
    trust(TASKS).shows("+new-tasks").shows(&format!("Trusted {TASKS}")).lacks("new-mcp");
    assert_eq!(on_host(), ["new-tasks", "mine"]);
    trust("--show").shows("+new-mcp").lacks("new-tasks");
}

fn a_path_is_relative_to_the_current_folder() {
    hold_two();
    ralph("trust tasks.json").in_folder(".vscode").run().ok().shows("Trusted");
    assert_eq!(on_host(), ["new-tasks", "mine"]);
}

fn bare_trust_takes_only_what_it_printed_before() {
    hold_two();
    trust("").shows("+new-tasks").shows("+new-mcp").lacks("Trusted");
    assert_eq!(on_host(), ["mine"; 2]);
    trust("").shows(&format!("Trusted {TASKS}")).shows(&format!("Trusted {MCP}"));
    assert_eq!(on_host(), ["new-tasks", "new-mcp"]);
    trust("").shows("Nothing is waiting");
}

fn bare_trust_takes_only_what_show_printed_unchanged() {
    hold_two();
    trust("--show");
    boxed(&format!("echo swapped >{MCP}")).ok();
    trust("").shows(&format!("Trusted {TASKS}")).shows("+swapped").lacks(&format!("Trusted {MCP}"));
    assert_eq!(on_host(), ["new-tasks", "mine"]);
    trust("");
    assert_eq!(read(MCP), "swapped");
}

fn discard_drops_one_change_or_all() {
    hold_two();
    let look = format!("cat {TASKS} {MCP}");
    trust(&format!("--discard {MCP}")).shows(&format!("Discarded {MCP}")).lacks(TASKS);
    boxed(&format!("{look}; echo new >.envrc; git config alias.s status")).prints("new-tasks\nmine");
    trust("--discard").shows(&format!("Discarded {TASKS}")).shows("Discarded .envrc");
    boxed(&format!("{look}; test ! -e .envrc; ! git config alias.s")).prints("mine\nmine").notes_nothing();
    assert_eq!(on_host(), ["mine"; 2]);
}

fn every_form_works_during_a_run() {
    commit_mine(&[TASKS, MCP]);
    let mut inside = ralph("").session();
    for path in [TASKS, MCP] {
        let change = |inside: &mut Session, text: &str| {
            inside.sh(&format!("echo {text} >{path}")).ok();
            eventually("the difference", || trust("--show").stdout.contains(&format!("+{text}")));
        };
        change(&mut inside, "by-path");
        assert_eq!(read(path), "mine");
        trust(path).shows(&format!("Trusted {path}"));
        assert_eq!(read(path), "by-path");
        change(&mut inside, "shown");
        assert_eq!(read(path), "by-path");
        trust("").shows(&format!("Trusted {path}"));
        assert_eq!(read(path), "shown");
        change(&mut inside, "unwanted");
        trust(&format!("--discard {path}")).shows(&format!("Discarded {path}"));
        wait_until_box_has(&mut inside, path, "shown");
    }
    inside.sh("echo new >.envrc").ok();
    wait_until_held(&inside, ".envrc");
    trust(".envrc");
    inside.finish();
    assert_eq!([TASKS, MCP, ".envrc"].map(read), ["shown", "shown", "new"]);
    trust("--show").lacks("@@");
}

fn a_box_cannot_trust_its_own_change() {
    hold_two();
    ralph("--ro").flag(BINARY).sh(&format!("{BINARY} --version; {BINARY} trust {TASKS} || :")).ok();
    assert_eq!(read(TASKS), "mine");
    trust(TASKS);
    assert_eq!(read(TASKS), "new-tasks");
}

fn a_diff_cannot_send_control_characters_to_the_terminal() {
    commit_mine(&[TASKS]);
    boxed(&format!(r"printf 'evil\033[2K\rharmless\n' >{TASKS}")).ok();
    trust("--show").shows("evil").lacks("\x1b").lacks("\r");
}
