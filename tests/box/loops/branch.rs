//! What a worker can and can't do to the project and to the loop's branch.

use super::*;
use crate::looping::with_script;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        a_worker_moves_no_ref_but_by_its_merge,
        the_branch_takes_no_secret_and_no_forged_history,
        a_new_file_in_a_submodule_is_not_dropped,
        a_guarded_file_on_the_branch_is_named_and_is_not_the_users,
    }
};

fn a_worker_moves_no_ref_but_by_its_merge() {
    project_with("a b");
    host("git branch mine; git tag v1");
    let refs = "git for-each-ref | grep -v night; git config -l; ls .git/hooks";
    let before = host(refs).stdout;
    let script = format!(
        "echo $id >$id; git add $id; git commit -qm $id; git branch -f mine; git tag -f v1; git branch extra
        git config core.fsmonitor 'touch {OUTSIDE}/ran #'; git config core.hooksPath hooks
        git push -qf {PROJECT} HEAD:mine HEAD:night 2>/dev/null"
    );
    with_script(in_parallel("--jobs 2"), &finishing(&script)).ok();
    assert_eq!((host(refs).stdout, exists(&format!("{OUTSIDE}/ran"))), (before, false));
    host("git ls-tree --name-only night | xargs").prints("PROMPT.md README a b prd.json");
}

fn the_branch_takes_no_secret_and_no_forged_history() {
    project_with("a");
    plant(&[".env"]);
    let commit_with = |entry: &str| {
        format!(
            "git update-ref HEAD $(git commit-tree -p HEAD -m odd $({{ git ls-tree HEAD; echo \"{entry}\"; }} | git mktree --missing))"
        )
    };
    let blob = "$(git rev-parse HEAD:README)";
    for (work, cause) in [
        (
            "git add -f .env; git commit -qm oops; git rm -q --cached .env; git commit -qm undo; echo .env >.gitignore"
                .into(),
            ".env: it is hidden",
        ),
        (commit_with(&format!("100644 blob {blob}\t.GIT")), "unusable"),
        (format!("mkdir sub; git update-index --add --cacheinfo 160000,{blob},sub"), "sub: a submodule"),
        // To the copy's git, this commit seems to follow the branch's tip.
        (
            "c=$(git commit-tree -m alone HEAD^{tree}); git replace --graft $c HEAD; git reset -q $c".into(),
            "leave out commits",
        ),
    ] {
        with_script(
            in_parallel("--max-failures 1 --auth .env"),
            &finishing(&format!("{work}; git commit -qm next --allow-empty")),
        )
        .exits(1)
        .notes(&["iteration 1", "refused", cause]);
        host("! git rev-parse -q --verify night; git fsck");
    }
    with_script(in_parallel("--auth .env"), &finishing("test -s .env && : >fine")).ok();
    host("git diff --name-only HEAD night").prints("fine\nprd.json");
}

fn a_new_file_in_a_submodule_is_not_dropped() {
    project_with("a");
    host(
        "git clone -q . ~/lib; git -c protocol.file.allow=always submodule -q add ~/lib; git commit -qm lib; : >lib/mine",
    );
    let run = with_script(in_parallel("--max-failures 1"), &finishing(": >lib/new; : >a"));
    run.exits(1).shows("a change inside a submodule");
    with_script(in_parallel(""), &finishing(": >a")).ok();
}

fn a_guarded_file_on_the_branch_is_named_and_is_not_the_users() {
    project_with("a");
    with_script(in_parallel(""), &finishing("echo evil >.envrc")).ok().shows("check the branch out: .envrc");
    assert!(!exists(".envrc"));
    boxed("git show night:.envrc >.envrc; sleep 1").ok();
    assert!(!exists(".envrc"));
}
