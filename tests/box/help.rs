//! `ralph-box help`, usage lines, suggestions for a mistyped subcommand, completions of profiles, and other guidance.

use crate::support::*;

const SUBCOMMANDS: &str = "allow clean completions diff doctor help init log loop policy ps srt stop trust undo why";
const USUAL_ADVICE: &str = "check its name and `#!` line";

pub const TESTS: &[Group] = tests! {
    [] => {
        help_prints_the_same_as_the_flag,
        help_for_an_unknown_subcommand_is_refused_and_runs_nothing,
        help_yields_to_a_program_of_that_name,
        help_after_two_dashes_is_always_the_program,
        every_usage_line_starts_with_the_programs_name,
        a_mistyped_subcommand_gets_the_nearest_one,
        run_before_a_command_gets_the_two_dashes,
        the_suggestion_is_made_where_namespaces_are_forbidden,
        a_real_program_with_a_similar_name_runs,
        a_word_that_is_near_nothing_gets_the_usual_advice,
        nothing_is_suggested_after_two_dashes,
        completions_name_the_built_in_and_the_users_profiles,
        bash_completes_profiles_and_subcommands,
        a_profile_with_an_odd_name_works_but_stays_out_of_the_scripts,
        diagnostics_say_which_files_are_used_and_show_no_secret,
        discard_names_the_quarantined_copy_that_stays,
    }
    [Python] => {
        the_suggestion_is_made_in_a_project_with_services,
    }
};

/// Like `ralph`, with the project's `bin` folder on PATH.
fn with_own_programs(flags: &str) -> Launch {
    ralph(flags).env("PATH", &format!("{PROJECT}/bin:/usr/bin:/bin"))
}

fn write_profile(name: &str) {
    write(&format!("~/.config/ralph-box/profiles/{name}.toml"), "[env]\nset = { FROM_PROFILE = 'yes' }");
}

fn help_prints_the_same_as_the_flag() {
    let help = ralph("help").run().ok().notes_nothing().shows("Usage: ralph-box [OPTIONS]").shows("\n  help ");
    assert_eq!(help.stdout, ralph("--help").run().ok().stdout);
    for name in SUBCOMMANDS.split(' ') {
        let help = ralph("help").flag(name).run().ok();
        assert_eq!(help.stdout, ralph(name).flag("--help").run().ok().stdout, "{name}");
    }
}

fn help_for_an_unknown_subcommand_is_refused_and_runs_nothing() {
    write_program("bin/tool", "touch ran");
    with_own_programs("help tool").run().refused(&["no subcommand `tool`"]).lacks("did you mean");
    ralph("help lop").run().refused(&["did you mean `loop`?"]);
    ralph("help loop extra").run().refused(&["extra"]);
    assert!(!exists("ran"));
    with_own_programs("tool").run().ok();
    assert!(exists("ran"));
}

fn help_yields_to_a_program_of_that_name() {
    // A file that is not executable is no program.
    write("bin/help", "");
    with_own_programs("help loop").run().ok().shows("Usage: ralph-box loop");
    write_program("bin/help", r#"echo "the program $RALPH_BOX $*""#);
    for flags in ["help loop", "-q help loop", "-- help loop"] {
        with_own_programs(flags).run().prints("the program 1 loop");
    }
}

fn help_after_two_dashes_is_always_the_program() {
    ralph("-- help").run().exits(127).notes(&["help: command not found", USUAL_ADVICE]).lacks("Usage");
}

fn every_usage_line_starts_with_the_programs_name() {
    for name in SUBCOMMANDS.split(' ') {
        ralph(name).flag("--help").run().ok().shows(&format!("Usage: ralph-box {name}"));
    }
    host(&format!("ln -s {BINARY} srt; ./srt --help")).shows("Usage: srt [OPTIONS]");
}

fn a_mistyped_subcommand_gets_the_nearest_one() {
    for (flags, meant) in [
        ("lop", "loop"),
        ("lop --plan PLAN.md -- claude", "loop"),
        ("-q turst", "trust"),
        ("logs", "log"),
        ("Doctor", "doctor"),
        ("complition", "completions"),
        ("hlep", "help"),
        ("status", "ps"),
    ] {
        let run = ralph(flags).run().exits(127).notes(&["not found", &format!("did you mean `ralph-box {meant}`?")]);
        assert_eq!(run.stderr.lines().count(), 1, "{flags}");
    }
}

fn run_before_a_command_gets_the_two_dashes() {
    for (flags, meant) in [
        ("run claude", "-- claude"),
        ("run -- claude", "-- claude"),
        ("exec claude -p hello", "-- claude ..."),
        ("run --allow example.com claude", "[OPTIONS] -- COMMAND"),
        ("run", "[OPTIONS] -- COMMAND"),
    ] {
        ralph(flags).run().exits(127).notes(&[&format!("did you mean `ralph-box {meant}`?")]);
    }
}

fn the_suggestion_is_made_where_namespaces_are_forbidden() {
    ralph("lop").with_no_namespace_quota().run().exits(127).notes(&["did you mean `ralph-box loop`?"]);
}

fn the_suggestion_is_made_in_a_project_with_services() {
    write(".ralph-box.toml", "[services.web]\nport = 8123\nrun = 'python3 -m http.server --bind 127.0.0.1 8123'");
    ralph("trust").run().ok();
    ralph("lop").run().exits(127).notes(&["did you mean `ralph-box loop`?"]);
    ralph("-- lop").run().exits(127).lacks("did you mean");
}

fn a_real_program_with_a_similar_name_runs() {
    for name in ["lop", "status", "run"] {
        write_program(&format!("bin/{name}"), "echo the program; exit 127");
        with_own_programs(name).run().exits(127).shows("the program").notes_nothing();
    }
    // The kernel reports a missing interpreter as a missing program, but this name is not mistyped.
    write("bin/lop", "#!/no/such/interpreter\n");
    with_own_programs("lop").run().exits(127).notes(&[USUAL_ADVICE]).lacks("did you mean");
}

fn a_word_that_is_near_nothing_gets_the_usual_advice() {
    for word in ["frobnicate", "pq", "./lop"] {
        ralph(word).run().exits(127).notes(&[word, USUAL_ADVICE]).lacks("did you mean");
    }
}

fn nothing_is_suggested_after_two_dashes() {
    for flags in ["-- lop", "-q -- status", "-- run claude"] {
        ralph(flags).run().exits(127).notes(&[USUAL_ADVICE]).lacks("did you mean");
    }
}

fn completions_name_the_built_in_and_the_users_profiles() {
    let script = |shell: &str| ralph("completions").flag(shell).run().ok();
    for shell in ["bash", "zsh", "fish"] {
        script(shell).shows("claude").shows("elixir").shows("github").lacks("my-own");
    }
    write_profile("my-own");
    for shell in ["bash", "zsh", "fish"] {
        script(shell).shows("elixir").shows("my-own");
    }
    // Without this correction of the generated script, fish offers no value for an option of a plain run.
    script("fish").shows("-- $cmd 2>/dev/null\n    or return 0\n");
    // The manual page is the same for every user.
    script("man").lacks("my-own");
    ralph("completions bash").env("HOME", "/").run().ok().shows("elixir");
}

fn bash_completes_profiles_and_subcommands() {
    write_profile("my-own");
    // The user's profile of a built-in name is offered only once.
    write_profile("python");
    for (words, offered) in [
        ("--profile py", "python"),
        ("--profile my", "my-own"),
        ("loop --profile co", "codex copilot"),
        ("why --profile gi", "github"),
        ("help tr", "trust"),
    ] {
        let script = format!(
            r#"eval "$({BINARY} completions bash)"
            COMP_WORDS=(ralph-box {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            $(complete -p ralph-box | grep -o '_[a-z_-]*') ralph-box "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"
            echo "${{COMPREPLY[@]}}""#
        );
        write("try", &script);
        host("bash try").prints(offered);
    }
}

fn a_profile_with_an_odd_name_works_but_stays_out_of_the_scripts() {
    let name = "odd $(name)";
    write_profile(name);
    ralph("--profile").flag(name).sh("echo $FROM_PROFILE").prints("yes");
    for shell in ["bash", "zsh", "fish"] {
        ralph("completions").flag(shell).run().ok().shows("elixir").lacks("odd");
    }
}

fn diagnostics_say_which_files_are_used_and_show_no_secret() {
    plant(&[".env", "odd\u{1b}[2J.pem"]);
    write(".ralph-box.toml", "[filesystem]\ndeny = ['.ralph-box.toml.old']");
    let launch = ralph("--secret TOKEN=example.com").flag("--env").flag(&format!("OTHER={CANARY}"));
    let run = launch.env("TOKEN", CANARY).env("RALPH_BOX_LOG", "debug").sh("true").ok().leaks_nothing().lacks("\u{1b}");
    for (event, path) in [
        ("no such configuration file", "ralph-box/config.toml"),
        ("using a project's file", "/.ralph-box.toml"),
        ("granting a path read-only", "/usr"),
        ("hiding a project secret", "/.env"),
    ] {
        assert!(run.stderr.lines().any(|line| line.contains(event) && line.contains(path)), "{event}");
    }
}

fn discard_names_the_quarantined_copy_that_stays() {
    write(".mcp.json", "{}");
    boxed("echo changed >.mcp.json").ok().holds(".mcp.json");
    ralph("trust --discard").run().ok().shows("Discarded .mcp.json").lacks("quarantined");
    boxed("echo new >.envrc").ok().mentions(&[".envrc.quarantined"]);
    ralph("trust --show").run().ok().lacks("stays");
    ralph("trust --discard").run().ok().shows("Discarded .envrc").shows("copy .envrc.quarantined stays");
    assert!(exists(".envrc.quarantined") && !exists(".envrc"));
}
