//! `ralph-box policy --seatbelt`, which works on any system.

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        the_profile_denies_by_default_and_has_paths_as_parameters,
        printing_it_runs_nothing_and_changes_nothing,
        bad_input_is_refused,
    }
};

fn the_profile_denies_by_default_and_has_paths_as_parameters() {
    let profile = ralph("policy --seatbelt --ro /home/outside").run().ok().shows("(deny default").stdout;
    for path in [PROJECT, OUTSIDE] {
        let mut comments = profile.lines().filter_map(|line| line.strip_prefix("; ")?.split_once(" = "));
        let (name, _) = comments.find(|(_, value)| value.trim_matches('"') == path).expect(path);
        assert!(name.starts_with('P') && profile.contains(&format!(r#" "{name}")"#)), "{name}");
    }
    ralph("policy --seatbelt").run().ok().lacks(OUTSIDE).lacks("(allow default");
}

fn printing_it_runs_nothing_and_changes_nothing() {
    plant(&[".env", "~/.claude/.credentials.json"]);
    let before = listing("/home/tester /tmp");
    ralph("policy --seatbelt --profile claude").exec(&["touch", "ran"]).ok().leaks_nothing();
    assert_eq!(listing("/home/tester /tmp"), before);
}

fn bad_input_is_refused() {
    for (flags, subject) in [("policy --json --seatbelt", "--seatbelt"), ("policy --seatbelt --ro missing", "missing")]
    {
        ralph(flags).run().refused(&[subject]);
    }
}
