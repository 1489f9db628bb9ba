//! The state that ralph-box 0.1.0 wrote can still be read. tests/fixtures/state-0.1.0/README.md describes it.

use super::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        the_config_the_trust_record_and_the_private_home_still_apply,
        the_log_and_the_checkpoint_still_open,
        the_original_that_a_killed_run_kept_comes_back,
    }
    [Git] full_only => {
        a_secret_in_the_path_history_is_still_hidden,
    }
};

const STATE: &str = "~/.local/state/ralph-box";

fn unpack() {
    fs::write("/var/tmp/home.tar.gz", include_bytes!("../../fixtures/state-0.1.0/home.tar.gz")).unwrap();
    host("tar -xzf /var/tmp/home.tar.gz -C ~ --no-same-owner");
}

fn unpack_without_the_killed_run() {
    unpack();
    host(&format!("rm -r {STATE}/runs/*; git checkout -q .envrc"));
}

fn the_config_the_trust_record_and_the_private_home_still_apply() {
    unpack_without_the_killed_run();
    write(&format!("{OUTSIDE}/granted"), "granted");
    boxed(&format!("echo $FROM_CONFIG; cat ~/note {OUTSIDE}/granted")).prints("config\nkept\ngranted");
    host(&format!("rm {STATE}/trust.json"));
    ralph("").refuses(&[".ralph-box.toml", "ralph-box trust"]);
}

fn a_secret_in_the_path_history_is_still_hidden() {
    unpack_without_the_killed_run();
    // A tracked file is hidden only if the path history says that it was hidden before it was tracked.
    host("git add .env");
    boxed("cat .env").ok().lacks("made-up");
    host(&format!("rm {STATE}/ledger.json"));
    boxed("cat .env").prints("made-up");
}

fn the_log_and_the_checkpoint_still_open() {
    unpack_without_the_killed_run();
    ralph("log").run().ok().shows("backend=landlock");
    ralph("diff 1").run().ok().shows("README");
    assert_eq!(read("README"), "second");
    ralph("undo 1").run().ok();
    assert_eq!(read("README"), "first");
}

fn the_original_that_a_killed_run_kept_comes_back() {
    unpack();
    assert_eq!(read(".envrc"), "boxed");
    // The launch may put the file back itself, or refuse until the user has chosen.
    ralph("").exec(&["true"]).mentions(&[".envrc", "ralph-box trust"]);
    trust("--show").shows("-mine").shows("+boxed");
    trust("--discard");
    assert_eq!([".envrc", TASKS].map(read), ["mine"; 2]);
    boxed("cat .envrc").prints("mine");
}
