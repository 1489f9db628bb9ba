//! A box in a copy can't change the project, and has none of its secrets.

use super::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        nothing_in_a_copy_is_guarded_and_none_of_it_reaches_the_project,
        a_grant_above_the_project_does_not_open_it_and_other_grants_stay_guarded,
        a_copy_lacks_secrets_at_any_depth_unless_auth_names_them,
        a_denied_file_is_left_out_and_git_does_not_miss_it,
        a_box_sees_neither_its_copys_records_nor_another_copy,
    }
    [Git] full_only => {
        deny_and_ro_apply_to_what_a_copy_has,
        a_secret_that_appears_beneath_an_overlay_is_hidden_at_the_next_run,
    }
};

fn nothing_in_a_copy_is_guarded_and_none_of_it_reaches_the_project() {
    for file in [".mcp.json", ".vscode/tasks.json", ".envrc"] {
        write(file, "mine\n");
    }
    project_in_use();
    let listed = || host("find . -printf '%p %y %m %s %T@\\n' | sort").stdout;
    let before = listed();
    let run = in_copy(&format!(
        "mv .vscode old; mkdir .vscode .claude; echo box >.vscode/tasks.json; rm .mcp.json; echo box >.envrc
        echo box >.git/hooks/pre-push; git config core.pager box; cat .envrc .git/hooks/pre-push
        echo box >>{PROJECT}/README || :; rm -rf .git ./*"
    ));
    assert_eq!(run.prints("box\nbox").notices().len(), 1);
    assert_eq!(listed(), before);
}

fn a_grant_above_the_project_does_not_open_it_and_other_grants_stay_guarded() {
    host("mkdir -p ~/work/app ~/work/other; cd ~/work/app; git init -q; echo mine >README; echo mine >../other/.envrc");
    let launch = ralph("--copy --rw ~/work --rw README").in_folder("~/work/app");
    let script =
        "echo box >README; echo box >~/work/app/README || :; cd ~/work/other; echo box >file; echo box >.envrc";
    launch.sh(&in_real_home(script)).ok().holds(".envrc");
    assert_eq!(
        ["app/README", "other/file", "other/.envrc"].map(|path| read(&format!("~/work/{path}"))),
        ["mine", "box", "mine"]
    );
}

fn a_copy_lacks_secrets_at_any_depth_unless_auth_names_them() {
    write("fixtures/test.pem", "tracked");
    write(".env.example", "example");
    project_in_use();
    host("echo data >>.gitignore; mkdir -p a/b/c/d; ln -s ../../../../real a/b/c/d/.env.local");
    fill("data/set");
    plant(&[".env", ".env~", "a/b/c/d/e/tls.key", "real", "data/deep/er/id_rsa"]);
    let search = format!("grep -rl {CANARY} . | sort; cat {PROJECT}/.env 2>/dev/null || :");
    in_copy(&format!("{search}; ls data/set/many | wc -l; cat fixtures/test.pem .env.example"))
        .prints("600\ntrackedexample");
    host(&format!("grep -rl {CANARY} ~/.local/state/ralph-box/copies || :")).prints("");

    ralph("--copy --auth .env --auth real").sh("git add -A; cat .env real").prints(&CANARY.repeat(2));
    copy("diff").run().ok().leaks_nothing();
    ralph("--copy --checkpoint").sh("true").ok();
    ralph("diff --copy").run().ok().leaks_nothing();
    in_copy(&format!("{search}; git grep --cached {CANARY} || cp .env.example .env")).prints("");
    apply();
    assert_eq!(read(".env"), CANARY);
}

fn a_denied_file_is_left_out_and_git_does_not_miss_it() {
    plant(&["private/plan"]);
    commit_project();
    ralph("--copy --deny private").sh("ls; git status -s; echo b >README; git commit -qam b").prints("README");
    copy("apply --deny private").run().ok();
    host("git status -s; git ls-files; cat private/plan").prints(&format!("README\nprivate/plan\n{CANARY}"));
}

fn deny_and_ro_apply_to_what_a_copy_has() {
    project_in_use();
    in_copy(&format!("echo {CANARY} >made.db"));
    let launch = ralph("--copy --deny src/c --deny *.db --ro README");
    launch.sh("cat made.db || cat src/c").ok().leaks_nothing().lacks("unstaged");
    launch.sh("echo box >README").fails();
    in_copy("cat made.db src/c; echo box >README").shows(CANARY).shows("unstaged");
}

fn a_secret_that_appears_beneath_an_overlay_is_hidden_at_the_next_run() {
    write(".gitignore", "data\n");
    fill("data");
    commit_project();
    in_copy("true");
    write("data/a/b/notes", "shows through");
    plant(&["data/a/b/.env"]);
    in_copy("cat data/a/b/notes; cat data/a/b/.env || :").shows("shows through").leaks_nothing();
}

fn a_box_sees_neither_its_copys_records_nor_another_copy() {
    commit_project();
    ralph("--copy=other").sh(&format!("echo {CANARY} >theirs")).ok();
    in_copy("true");
    let theirs = ralph("copy path other").run().ok().stdout;
    let records = host("echo ~/.local/state/ralph-box/copies/*/default").stdout;
    let files = format!("{0}/copy.json {0}/checkpoints/config {1}/theirs", records.trim(), theirs.trim());
    host(&format!("cat {files}"));
    in_copy(&format!("for file in {files}; do cat $file 2>/dev/null || echo no; done")).prints("no\nno\nno");
}
