//! Naming, listing, showing and dropping copies, and the ways to ask for one.

use super::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        a_copy_has_the_project_as_it_is_and_lasts_between_runs,
        the_line_after_a_run_notices_each_kind_of_change_in_a_large_copy,
        list_diff_and_path_show_each_copy,
        an_unknown_or_malformed_name_gets_the_list_of_copies,
        drop_keeps_work_that_is_nowhere_else_and_clean_removes_no_copy,
        a_copy_with_a_box_refuses_a_second_box_and_apply_and_drop,
        a_projects_file_can_ask_for_a_copy_without_trust_and_only_a_flag_declines,
        a_program_called_copy_still_runs,
    }
};

fn the_line_after_a_run_notices_each_kind_of_change_in_a_large_copy() {
    host("mkdir -p a/b; for n in $(seq 600); do echo old >a/b/$n; done");
    commit_project();
    for (work, line) in [
        ("true", "has no changes"),
        ("touch -r a/b/7 $TMPDIR/time; echo new >a/b/7; touch -r $TMPDIR/time a/b/7", "has 1 changed file"),
        ("mkdir a/c; echo new >a/c/1", "has 2 changed files"),
        ("true", "has 2 changed files"),
        ("echo new >a/c/2", "has 3 changed files"),
        ("rm a/b/600", "has 4 changed files"),
    ] {
        in_copy(work).notes(&[line]);
    }
}

fn a_copy_has_the_project_as_it_is_and_lasts_between_runs() {
    project_in_use();
    host("git branch other; git stash push -q src/c; echo again >>src/c; mkdir empty; chmod 600 loose");
    let before = project_state();
    in_copy(&format!("{STATE}; git stash list | wc -l; test -d empty")).prints(&format!("{before}1"));
    in_copy("echo more >>src/a; git commit -qm next").notes(&[
        "the copy default has 1 new commit and 1 changed file",
        "ralph-box copy diff",
        "ralph-box copy apply",
    ]);
    host("echo later >later");
    in_copy("git log --format=%s; tail -1 src/a; ls later 2>/dev/null || :")
        .prints("next\nfirst\nmore")
        .notes(&["1 new commit"]);
    ralph("--copy=second")
        .sh("cat later")
        .prints("later")
        .notes(&["second has no changes", "ralph-box copy drop second"]);
    ralph("-q --copy").sh("true").ok().notes_nothing();
}

fn list_diff_and_path_show_each_copy() {
    project_in_use();
    copy("list").run().prints("This project has no copies");
    in_copy(r"printf '\033[2J\n' >made; rm src/a; echo new >new.log");
    ralph("--copy=idle").sh("true").ok();
    copy("list").run().ok().shows("2 changed files").shows("idle     ");
    let listed: serde_json::Value = serde_json::from_str(&copy("list --json").run().ok().stdout).unwrap();
    let first = &listed["copies"][0];
    assert_eq!((&first["name"], &first["files"], &first["has_work"]), (&"default".into(), &2.into(), &true.into()));
    assert_eq!((&first["path"], &listed["copies"][1]["has_work"]), (&copy_path().into(), &false.into()));
    assert!(exists(&format!("{}/made", copy_path())));

    copy("diff").run().ok().shows("+\x1b[2J").shows("-20").lacks("unstaged").lacks("new.log");
    copy("diff --stat").run().ok().shows("delete mode 100644 src/a").lacks("-20");
    copy("diff idle").run().prints("Nothing has changed");
    copy("diff").under_shell(r#"script -qec "$*" /dev/null"#).run().ok().lacks("\x1b[2J");
    copy("diff").under_shell(r#""$@" >/dev/full"#).run().exits(125).notes(&["No space"]);
}

fn an_unknown_or_malformed_name_gets_the_list_of_copies() {
    commit_project();
    copy("diff").run().refused(&["no copy is called `default`", "no copies"]);
    ralph("--copy=one").sh("true").ok();
    for verb in ["diff", "apply", "drop"] {
        copy(&format!("{verb} two")).run().refused(&["`two`", "copies: one"]);
    }
    for name in ["..", "../one", "a/b", "a.b", "", "a b", &"x".repeat(41)] {
        ralph("").flag(&format!("--copy={name}")).refuses(&["name", "copies: one"]);
        ralph("copy path").flag(name).run().refused(&["name", "copies: one"]);
    }
}

fn drop_keeps_work_that_is_nowhere_else_and_clean_removes_no_copy() {
    project_in_use();
    in_copy("echo ignored >>build.log");
    copy("drop").run().ok();
    for work in [
        "echo work >work",
        "git commit -qm work",
        "git stash -q",
        "git switch -qc side; git commit -qm a; git switch -q main; : >.git/HEAD",
        "git switch -qc side; git commit -qm a; git switch -q main",
    ] {
        in_copy(work);
        copy("drop").run().exits(1).notes(&["kept the copy", "--force"]);
        ralph("clean --all").run().ok();
        let path = copy_path();
        copy("drop --force").run().ok();
        assert!(!exists(&path));
    }
    in_copy("mkdir -p a/b; touch a/b/c; chmod 0 a/b a .");
    copy("drop --force").run().ok();
    host("find ~/.local/state/ralph-box/copies -mindepth 2").prints("");
}

fn a_copy_with_a_box_refuses_a_second_box_and_apply_and_drop() {
    commit_project();
    let mut inside = ralph("--copy").session();
    inside.sh("echo work >work").ok();
    ralph("--copy").refuses(&["default is in use"]);
    for words in ["apply", "drop --force"] {
        copy(words).run().refused(&["default is in use"]);
    }
    copy("list").run().ok().shows("in use");
    copy("diff").run().ok().shows("+work");
    ralph("ps").run().ok().shows("(copy default)");
    // Another copy, and the project, are free meanwhile.
    ralph("--copy=other").sh("echo other >other").ok();
    copy("apply other").run().ok();
    inside.finish();
    apply();
    assert_eq!([read("work"), read("other")], ["work", "other"]);

    in_copy("echo more >more");
    let in_place = ralph("").session();
    copy("apply").run().refused(&["is running"]);
    in_place.finish();
}

fn a_projects_file_can_ask_for_a_copy_without_trust_and_only_a_flag_declines() {
    write(".ralph-box.toml", "[project]\ncopy = true\n");
    commit_project();
    boxed("echo a >a").ok().notes(&["the copy default"]);
    ralph("--copy --no-copy").sh("echo b >b").ok().notes_nothing();
    assert!(!exists("a") && exists("b"));
    ralph("--no-copy").managed("[project]\ncopy = true\n").refuses(&["working in place", "a copy"]);
    write(".ralph-box.toml", "[project]\ncopy = false\n");
    ralph("").refuses(&["project.copy", "ralph-box trust"]);
}

fn a_program_called_copy_still_runs() {
    ralph("copy a b").run().refused(&["'a'"]);
    write_program("~/bin/copy", r#"echo "program $*""#);
    let with_program = |words| ralph(words).env("PATH", &format!("{HOME}/bin:/usr/bin:/bin"));
    with_program("copy a b").run().prints("program a b");
    with_program("copy list").run().prints("This project has no copies");
    with_program("").exec(&["copy", "list"]).prints("program list");
}
