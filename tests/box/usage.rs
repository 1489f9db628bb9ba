//! The command line, and bad input: exit 125, one line, nothing started and nothing changed.

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        a_successful_run_prints_nothing_of_its_own,
        verbose_talk_is_marked_and_stays_off_standard_output,
        help_names_every_flag_and_version_names_the_release,
        options_end_at_the_command,
        dash_c_runs_shell_text,
        subcommand_names_are_reserved_but_run_after_two_dashes,
        bad_input_is_refused_in_one_line_and_changes_nothing,
        a_missing_command_or_value_is_refused,
        empty_values_are_refused,
        malformed_hosts_are_refused,
        a_path_with_control_bytes_is_reported_on_one_line,
        starting_in_the_home_or_above_it_is_refused,
        a_folder_as_standard_input_is_refused,
    }
};

fn a_successful_run_prints_nothing_of_its_own() {
    for flags in ["", "-q", "--allow example.com"] {
        assert_eq!(ralph(flags).exec(&["true"]).prints("").stderr, "");
    }
}

fn verbose_talk_is_marked_and_stays_off_standard_output() {
    let run = ralph("-v").sh("echo mine").prints("mine");
    assert_ne!(run.stderr, "");
    assert_eq!(run.notices().len(), run.stderr.lines().count());
}

fn help_names_every_flag_and_version_names_the_release() {
    let help = ralph("--help").run().ok().stdout;
    let flags = "--deny --ro --rw --auth --allow --block --env --profile --yolo --keep-running --isolation";
    for flag in flags.split(' ') {
        assert!(help.contains(flag), "{flag}");
    }
    ralph("--version").run().ok().shows(env!("CARGO_PKG_VERSION"));
}

fn options_end_at_the_command() {
    ralph("echo --allow -v --help").run().prints("--allow -v --help");
    ralph("").exec(&["echo", "--", "-q"]).prints("-- -q");
}

fn dash_c_runs_shell_text() {
    ralph("-c").flag("echo $RALPH_BOX | tr 1 2; exit 7").run().exits(7).shows("2");
}

fn subcommand_names_are_reserved_but_run_after_two_dashes() {
    let launch = ralph("").env("PATH", &format!("{PROJECT}/bin:/usr/bin:/bin"));
    for name in "loop why init completions ps log allow stop clean diff undo srt doctor policy trust".split(' ') {
        write_program(&format!("bin/{name}"), "echo the program");
        launch.clone().flag("-q").flag(name).run().refused(&[name]);
        launch.exec(&[name]).prints("the program");
    }
}

fn bad_input_is_refused_in_one_line_and_changes_nothing() {
    let before = listing("/home/tester /tmp");
    for (flags, subject) in [
        ("--alow example.com", "--alow"),
        ("--ro missing", "missing"),
        ("--rw ~/missing", "missing"),
        ("--auth ~/.ssh/missing", "missing"),
        ("--deny **/[", "["),
        ("--allow https://example.com/path", "example.com"),
        ("--block a..b", "a..b"),
        ("--env =value", "--env"),
        ("--profile nobody", "nobody"),
        ("--yolo", "--yolo"),
        ("--isolation none", "none"),
    ] {
        ralph(flags).refuses(&[subject]);
        assert_eq!(listing("/home/tester /tmp"), before, "after {flags}");
    }
}

fn a_missing_command_or_value_is_refused() {
    for flags in ["--", "-q", "--allow", "-c"] {
        ralph(flags).run().refused(&[]);
    }
}

fn empty_values_are_refused() {
    for flag in ["--deny", "--ro", "--rw", "--auth", "--allow", "--block", "--env", "--profile"] {
        ralph(flag).flag("").refuses(&[]);
    }
}

fn malformed_hosts_are_refused() {
    for name in [
        ".example.com",
        "example.com..",
        "exa mple.com",
        "exa\u{1}mple.com",
        "example.com\n",
        "example.com:0",
        "example.com:65536",
        "example.com:web",
        "www.*.com",
        "*example.com",
        "me@example.com",
    ] {
        ralph("--allow").flag(name).refuses(&[]);
    }
}

fn a_path_with_control_bytes_is_reported_on_one_line() {
    ralph("--ro").flag("two\nlines\u{1b}[2J").exec(&["true"]).refused(&["two"]).lacks("\u{1b}");
}

fn starting_in_the_home_or_above_it_is_refused() {
    for folder in [HOME, "/home", "/"] {
        ralph("").in_folder(folder).refuses(&["--rw"]);
    }
    ralph("--rw ~").in_folder(HOME).sh("touch made").adds_beside_secrets("~/made");
}

fn a_folder_as_standard_input_is_refused() {
    // An open folder would be a way out of the box's view.
    ralph("").under_shell(r#"exec "$@" </home/outside"#).refuses(&[]);
}
