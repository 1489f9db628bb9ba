//! `ralph-box doctor`.

use serde_json::Value;

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        all_five_promises_hold_on_each_backend,
        it_leaves_nothing_behind,
        where_namespaces_are_forbidden_it_tests_the_fallback_and_gives_the_fix,
        when_no_box_starts_no_promise_is_held,
        a_control_that_fails_is_not_blamed_on_the_backend,
        the_apparmor_profile_names_this_binary,
        bad_flags_are_refused,
    }
    [Strace] => {
        a_defeated_layer_is_found_out,
    }
};

/// Asserts that the table and the JSON both name `backend` and agree, and returns how many promises hold.
#[track_caller]
fn count_held(doctor: Launch, backend: Option<&str>) -> usize {
    let json = doctor.clone().flag("--json").run();
    let report: Value = serde_json::from_str(&json.stdout).unwrap();
    let promises = report["promises"].as_array().unwrap();
    assert_eq!((promises.len(), report["backend"].as_str()), (5, backend));
    for promise in promises {
        assert_eq!(promise["held"] == false, promise["fix"].as_str().is_some_and(|fix| !fix.is_empty()), "{promise}");
    }
    let broken = promises.iter().filter(|promise| promise["held"] != true).count();
    assert_eq!(report["ok"], broken == 0);
    let status = i32::from(broken > 0);
    json.exits(status);
    let table = doctor.run().exits(status).shows(&format!("Backend: {}\n", backend.unwrap_or("none"))).stdout;
    assert_eq!(
        [" passed ", " FAILED ", " fix: "].map(|word| table.matches(word).count()),
        [5 - broken, broken, broken]
    );
    5 - broken
}

fn all_five_promises_hold_on_each_backend() {
    for (flags, backend) in [("", "full"), ("--isolation full", "full"), ("--isolation landlock", "landlock")] {
        assert_eq!(count_held(ralph(&format!("doctor {flags}")), Some(backend)), 5);
    }
}

fn it_leaves_nothing_behind() {
    let look = || listing("/home/tester /tmp /var/tmp /dev/shm");
    let before = look();
    ralph("doctor").run().ok().notes_nothing();
    eventually("its processes' end", || count_launchers() == 0);
    assert_eq!(look(), before);
}

fn where_namespaces_are_forbidden_it_tests_the_fallback_and_gives_the_fix() {
    let doctor = ralph("doctor").with_no_namespace_quota();
    doctor.run().shows("user.max_user_namespaces");
    assert_eq!(count_held(doctor, Some("landlock")), 5);
}

fn when_no_box_starts_no_promise_is_held() {
    assert_eq!(count_held(ralph("doctor --isolation full").with_no_namespace_quota(), None), 0);
}

fn a_control_that_fails_is_not_blamed_on_the_backend() {
    let doctor = ralph("doctor").under(&["unshare", "--map-current-user", "--net"]);
    doctor.run().exits(1).shows("its loopback is up").lacks("do not rely");
}

fn a_defeated_layer_is_found_out() {
    let doctor = ralph("doctor --isolation landlock").with_fault("landlock_restrict_self:retval=0");
    assert!(count_held(doctor, Some("landlock")) <= 3, "reads and writes are both open");
}

fn the_apparmor_profile_names_this_binary() {
    ralph("doctor --apparmor").run().ok().shows(&format!(r#"profile ralph-box "{BINARY}""#)).shows("userns,");
}

fn bad_flags_are_refused() {
    for flags in ["doctor --jsno", "doctor --isolation none", "doctor --apparmor --json", "doctor extra", "-q doctor"] {
        ralph(flags).run().refused(&[]);
    }
}
