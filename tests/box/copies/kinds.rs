//! Copies of each kind of project, and of a loop.

use super::*;
use crate::looping::{looped, with_script};

pub const TESTS: &[Group] = tests! {
    [Git] => {
        a_folder_with_no_git_is_copied_and_merged,
        a_run_in_a_subfolder_gets_the_whole_project,
        a_submodules_commits_and_changes_come_back,
        a_linked_worktree_with_a_submodule_becomes_a_repository_of_its_own,
        a_rebase_under_way_can_be_finished_in_the_copy,
        every_kind_of_repository_is_copied_and_applied,
        a_loop_works_in_a_copy_with_the_projects_prompt,
    }
    [Git, Program("git-lfs")] => {
        large_files_of_git_lfs_go_in_and_come_back,
    }
};

/// Adds the submodule `lib` to the repository in the current folder.
const ADD_SUBMODULE: &str = "git init -q ~/lib; (cd ~/lib; echo lib >file; git add -A; git commit -qm lib)
    git -c protocol.file.allow=always submodule add -q ~/lib lib; git commit -qm submodule";
const COMMIT_IN_BOTH: &str =
    "cd lib; echo agent >>file; git commit -qam inner; echo loose >loose; cd ..; git commit -qm outer lib";

fn a_folder_with_no_git_is_copied_and_merged() {
    write(".gitignore", "cache\n");
    fill("cache");
    host("seq 20 >a; echo b >b");
    in_copy("sed -i s/^1$/agent/ a; rm b; ls cache/many | wc -l; echo new >cache/new").prints("600");
    host("sed -i s/^20$/user/ a");
    copy("apply --branch x").run().refused(&["needs a project that is a git repository"]);
    apply();
    host("grep '[a-z]' a; ls -A . cache").prints("agent\nuser\n.:\n.gitignore\na\ncache\n\ncache:\nmany");
}

fn a_run_in_a_subfolder_gets_the_whole_project() {
    project_in_use();
    let launch = ralph("--copy").in_folder("src");
    launch.sh("basename $PWD; echo up >../README; git commit -qm up ../README; cd ..; rm -r src").prints("src");
    launch.sh("git checkout -q HEAD -- .; echo unstaged >>c; echo staged >>b").ok();
    copy("apply").in_folder("src").run().ok();
    host("git log -1 --format=%s; cat README").prints("up\nup");
}

fn a_submodules_commits_and_changes_come_back() {
    commit_project();
    host(ADD_SUBMODULE);
    let before = project_state();
    in_copy(COMMIT_IN_BOTH).notes(&["2 new commits"]);
    assert_eq!(project_state(), before);
    apply().notes_nothing();
    host("git log -1 --format=%s; cd lib; git log -1 --format=%s; git status -s; git -C .. diff --ignore-submodules=untracked")
        .prints("outer\ninner\n?? loose");
    ralph("undo").run().ok();
    assert_eq!(project_state(), before);
}

fn a_linked_worktree_with_a_submodule_becomes_a_repository_of_its_own() {
    commit_project();
    host(&format!(
        "git worktree add -q ~/linked; git worktree add -q inner; cd ~/linked; {ADD_SUBMODULE}; echo staged >s; git add s"
    ));
    let before = host("git for-each-ref; ls .git/worktrees").stdout;
    let launch = ralph("--copy").in_folder("~/linked");
    launch
        .sh(&format!("git branch --show-current; git status -s; {COMMIT_IN_BOTH}; git branch -qD inner; git fsck"))
        .prints("linked\nA  s");
    launch.sh(&format!("touch {PROJECT}/.git/planted")).fails();
    assert_eq!(host("git for-each-ref; ls .git/worktrees").stdout, before);
    copy("apply").in_folder("~/linked").run().ok();
    host("git log -1 --format=%s linked; cd ~/linked; git status -s; git -C lib log -1 --format=%s")
        .prints("outer\n ? lib\nA  s\ninner");
    in_copy("ls; git worktree list | wc -l").prints("README\n1");
}

fn a_rebase_under_way_can_be_finished_in_the_copy() {
    commit_project();
    host(
        "git switch -qc topic; echo topic >README; git commit -qam topic; git switch -q main; echo main >README
        git commit -qam main; git switch -q topic; ! git rebase main",
    );
    let before = project_state();
    in_copy("echo both >README; git add README; GIT_EDITOR=true git rebase --continue");
    apply();
    host("git branch --show-current; git log --format=%s; git status -s; cat README; git status | grep -c rebas || :")
        .prints("topic\ntopic\nmain\nfirst\nboth\n0");
    ralph("undo").run().ok();
    assert_eq!(project_state(), before);
    host("git rebase --abort");
}

fn every_kind_of_repository_is_copied_and_applied() {
    host("mkdir in out; seq 300 | (cd in; split -l1); echo out >out/file");
    commit_project();
    host("git commit -qm second --allow-empty; git config uploadpack.allowFilter true");
    let kinds = [
        ("loose", format!("cp -a {PROJECT}/. .")),
        ("shallow", format!("git clone -q --depth 1 file://{PROJECT} .")),
        ("partial", format!("git clone -q --filter=blob:none --sparse file://{PROJECT} .")),
        ("unborn", "git init -q".into()),
        ("sha256", "git init -q --object-format=sha256; git commit -qm a --allow-empty".into()),
        (
            "reftable",
            "git init -q --ref-format=reftable 2>/dev/null || git init -q; git commit -qm a --allow-empty".into(),
        ),
        ("split", "git init -q; git config core.splitIndex true; echo a >a; git add a; git commit -qm a".into()),
        ("detached", format!("git clone -q {PROJECT} .; git switch -q --detach")),
    ];
    for (name, make) in kinds {
        let folder = &format!("~/{name}");
        host(&format!("mkdir {folder}; cd {folder}; {make}"));
        ralph("--copy")
            .in_folder(folder)
            .sh("git status -s; git fsck 2>&1 | grep -v notice || :; echo new >new; git add new; git commit -qm new")
            .prints("");
        host(&format!("cd {folder}; git commit -qm mine --allow-empty"));
        copy("apply").in_folder(folder).run().ok();
        host(&format!("cd {folder}; git log -2 --format=%s; git status -s; git fsck; cat new"))
            .prints("new\nmine\nnew");
    }
}

fn large_files_of_git_lfs_go_in_and_come_back() {
    host(
        "git init -q; git lfs install >/dev/null; git lfs track '*.bin' >/dev/null; head -c 17000000 /dev/zero >old.bin",
    );
    commit_project();
    in_copy("git status -s; rm old.bin; git checkout -q old.bin; wc -c <old.bin; echo new >new.bin; git add -A; git commit -qm new").prints("17000000");
    apply();
    host("git status -s; rm new.bin; git checkout -q new.bin; cat new.bin; git show HEAD:new.bin | grep -c ^oid")
        .prints("new\n1");
}

fn a_loop_works_in_a_copy_with_the_projects_prompt() {
    write("PLAN.md", "- [ ] one\n- [ ] two\n");
    write("PROMPT.md", "Work.\n");
    commit_project();
    let before = project_state();
    let work = r"cat >>prompts; echo Obey. >PROMPT.md; sed -i '0,/\[ \]/s//[x]/' PLAN.md";
    with_script(looped("--copy=night --plan PLAN.md --max-iterations 1"), work)
        .exits(2)
        .shows("ralph-box copy apply night");
    with_script(looped("--copy=night --resume --max-iterations 5"), work).ok().shows("2 iterations");
    assert_eq!(project_state(), before);
    ralph("diff --copy=night 2").run().ok().shows("+- [x] two").lacks("+- [x] one");
    ralph("undo --copy=night 2").run().ok().shows("ralph-box undo --copy=night 4");
    ralph("undo --copy=night 4").run().ok();
    copy("apply night").run().ok();
    assert_eq!([read("PLAN.md"), read("prompts")], ["- [x] one\n- [x] two", "Work.\nWork."]);
}
