//! Refs, the index and objects.

use super::*;

pub fn undo_works_after_the_git_directory_was_emptied() {
    project_in_use();
    host("git tag -am release v1; git branch other HEAD~; git gc -q");
    let before = (state_of("."), host("git for-each-ref").stdout);
    run_saved("rm -rf ./* .git/* 2>/dev/null || :; ! git status 2>/dev/null");
    on_backend("diff").run().ok().shows("Deleted branches: main, other").shows("-untracked");
    undo("");
    assert_eq!((state_of("."), host("git for-each-ref").stdout), before);

    host("rm -rf .git");
    undo("1");
    assert_eq!((state_of("."), host("git for-each-ref").stdout), before);
}

pub fn undo_moves_only_this_branch_and_deleted_ones() {
    project_in_use();
    host("git branch moved; git tag dropped; git branch deleted $(git commit-tree -m lone HEAD^{tree})");
    let before = host("git rev-parse main deleted").stdout;
    run_saved(
        "git branch -f moved HEAD~; git branch -D deleted; git tag -d dropped; git branch made; git reset -q --hard HEAD~
        git reflog expire --expire=now --all; git gc -q --prune=now",
    );
    let kept = host("git rev-parse moved made").stdout;
    undo("").shows("refs/heads/deleted, refs/heads/main");
    assert_eq!(host("git fsck --no-dangling; git rev-parse main deleted").stdout, before);
    assert_eq!(host("git rev-parse moved made; git tag").stdout, kept);
}

pub fn undo_does_not_move_a_branch_under_another_worktree() {
    commit_project();
    run_saved("git commit -q --allow-empty -m more; git switch -q --detach");
    host("git worktree add -q ~/linked main");
    on_backend("undo").run().exits(1).notes(&["refs/heads/main", "another worktree"]);
    let tips = "git log -1 --format=%s; git log -1 --format=%s main; git branch --show-current";
    host(tips).prints("first\nmore");
    undo("2");
    host(tips).prints("more\nmore");
}

pub fn undo_ends_a_merge_that_the_box_left() {
    commit_project();
    let before = state_of(".");
    run_saved(
        "git switch -qc topic; echo a >README; git commit -qam a; git switch -q main; echo b >README; git commit -qam b
        git merge topic || touch .git/index.lock .git/refs/heads/main.lock",
    );
    let merging = state_of(".");
    undo("");
    assert_eq!(state_of("."), before);
    assert!(!exists(".git/MERGE_HEAD") && !exists(".git/index.lock"));
    undo("2");
    assert!(state_of(".") == merging && merging.contains("UU README") && exists(".git/MERGE_HEAD"));
}

pub fn overwritten_objects_come_back_and_are_not_saved() {
    project_in_use();
    let before = state_of(".");
    run_saved(
        "file() { echo .git/objects/$(git rev-parse $1 | sed 's,..,&/,'); }
        git switch -qc topic; echo new >new; git add new; git commit -qm new; rm new
        cp -f $(file HEAD:README) $(file HEAD:new); emptied=$(file HEAD:src/b); rm -f $emptied; touch $emptied",
    );
    run_saved("true").notes(&["cannot save refs/heads/topic"]);
    undo("1");
    host("git branch -D topic; git reflog expire --expire=now --all; git prune");
    assert_eq!(state_of("."), before);
}

pub fn checkpoints_work_before_the_first_commit() {
    host("git init -q; echo old | tee staged loose; git add staged");
    run_saved("echo new >staged; git add -A; git commit -qm new; git gc -q --prune=now");
    undo("");
    host("git status -sb; git show :staged").prints("## No commits yet on main\nA  staged\n?? loose\nold");
    undo("2");
    host("git log --format=%s; git status -s").prints("new");
}

pub fn checkpoints_work_in_a_linked_worktree_whose_repository_is_emptied() {
    commit_project();
    host("git worktree add -q ~/linked; cd ~/linked; echo staged >file; git add file");
    let before = state_of("~/linked");
    let (saved, undo) = (ralph("--checkpoint").in_folder("~/linked"), on_backend("undo").in_folder("~/linked"));
    saved.sh("git commit -qm more; git rm -q README").ok();
    host("git commit -q --allow-empty -m meanwhile");
    undo.run().ok();
    assert_eq!(state_of("~/linked"), before);
    host("git log -1 --format=%s; git status -s").prints("meanwhile");

    saved.sh(&format!("rm -rf file {PROJECT}/.git/* 2>/dev/null || :; ! git status 2>/dev/null")).ok();
    undo.run().ok();
    assert_eq!(state_of("~/linked"), before);
}

pub fn checkpoints_work_in_every_kind_of_repository() {
    project_in_use();
    host("git commit -qam third; git config uploadpack.allowFilter true");
    let kinds = [
        ("shallow", format!("git clone -q --depth 1 file://{PROJECT} .")),
        ("partial", format!("git clone -q --filter=blob:none file://{PROJECT} .")),
        ("sha256", "git init -q --object-format=sha256".into()),
        ("reftable", "git init -q --ref-format=reftable 2>/dev/null || git init -q".into()),
        ("split", "git init -q; git config core.splitIndex true".into()),
    ];
    for (name, make) in kinds {
        let folder = &format!("~/{name}");
        host(&format!(
            "mkdir {folder}; cd {folder}; {make}; echo a >a; git add a; git commit -qm a; echo b >b; git add b"
        ));
        let before = state_of(folder);
        ralph("--checkpoint").in_folder(folder).sh("rm -rf ./* .git/* 2>/dev/null || :").ok();
        on_backend("undo").in_folder(folder).run().ok();
        assert_eq!(state_of(folder), before, "{name}");
    }
}

pub fn a_damaged_repository_does_not_stop_a_checkpoint() {
    project_in_use();
    let before = state_of(".");
    run_saved(
        "echo lost >lost; git add -A; git commit -qm new; tree=$(git rev-parse HEAD^{tree} | sed 's,..,&/,'); rm -f .git/objects/$tree
        echo junk >.git/index; echo work >work",
    );
    run_saved("rm work; echo junk | tee .git/packed-refs .git/refs/heads/main .git/HEAD")
        .notes(&["cannot save refs/heads/main"]);
    undo("1");
    host("git reflog expire --expire=now --all; git prune");
    assert_eq!(state_of("."), before);
    on_backend("diff 2").run().ok().shows("-work");
}

pub fn undo_neither_moves_nor_deletes_a_branch_that_was_not_saved() {
    commit_project();
    host("echo 2 >README; git commit -qam second; git clone -q --shared . ~/borrowed; git clone -q --shared . ~/own
        git -C ~/own commit -q --allow-empty -m mine
        git clone -q --no-hardlinks . ~/damaged; rm -f ~/damaged/.git/objects/$(git rev-parse HEAD~:README | sed 's,..,&/,')");
    for folder in ["~/borrowed", "~/own", "~/damaged"] {
        let tip = || host(&format!("git -C {folder} rev-parse main")).stdout;
        let (first, undo) = (tip(), on_backend("undo 1").in_folder(folder));
        ralph("--checkpoint").in_folder(folder).sh("echo new >new").ok().notes(&["cannot save refs/heads/main"]);
        on_backend("diff").in_folder(folder).run().ok().lacks("Deleted branches");
        undo.run().ok();
        assert!(tip() == first && !exists(&format!("{folder}/new")));

        host(&format!("git -C {folder} commit -q --allow-empty -m later"));
        let later = tip();
        undo.run().exits(1).notes(&["cannot restore refs/heads/main", first.trim()]);
        assert_eq!(tip(), later);
    }
}

pub fn undo_does_not_leave_a_commit_that_it_could_not_save() {
    commit_project();
    let damage = "git commit -qam new; rm -f .git/objects/$(git rev-parse HEAD^{tree} | sed 's,..,&/,')";
    for (start, name) in [(":", "refs/heads/main"), ("git switch -q --detach", "HEAD")] {
        run_saved(&format!("{start}; echo {name} >README; {damage}"));
        let refused = on_backend("undo").run().exits(1).notes(&[&format!("cannot restore {name}")]);
        host("git log -1 --format=%s; cat README").prints("new\nfirst");
        host(&commands_in(&refused.stderr, "move it anyway: "));
        host("git log --format=%s").prints("first");
    }
}

pub fn refs_and_stashes_that_stay_changed_are_named_with_a_way_back() {
    commit_project();
    host(
        "git tag -am release 'v;1'; git branch side $(git commit-tree -m lone HEAD^{tree}); git tag same
        for work in older newer; do echo $work >README; git stash -q; done",
    );
    let refs = "git for-each-ref; git stash list --format=%H; git fsck --no-dangling";
    let before = host(refs).stdout;
    let change =
        "git checkout -q README; git tag -d 'v;1'; git branch -f side main; git stash pop -q; git stash drop -q";
    let prune = "; git reflog expire --expire=now --all; git gc -q --prune=now";
    for (words, more) in [("undo", ""), ("diff", ""), ("diff", prune)] {
        run_saved(&format!("{change}{more}"));
        let shown = on_backend(words).run().ok().shows("refs/tags/v;1 is gone").shows("refs/heads/side has moved");
        let shown = shown.shows("refs/stash is gone").lacks("tags/same");
        host(&commands_in(&shown.stdout, "to bring it back: "));
        assert_eq!(host(refs).stdout, before);
    }
    run_saved("echo more >README; git stash -q");
    undo("").lacks("refs/stash");
}

pub fn stashes_that_went_with_the_repository_are_listed_again() {
    commit_project();
    host("for work in older newer; do echo $work >README; git stash -qm $work; done");
    let before = host("git stash list; git stash show -p 1").shows("+older").stdout;
    run_saved("rm -rf .git/* 2>/dev/null || :");
    undo("").shows("refs/stash").lacks("is gone");
    assert_eq!(host("git stash list; git stash show -p 1").stdout, before);
}
