//! `--checkpoint`, `diff` and `undo`.

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        undo_brings_back_files_index_and_branch_and_can_be_undone,
        undo_works_after_the_git_directory_was_emptied,
        undo_moves_only_this_branch_and_deleted_ones,
        undo_ends_a_merge_that_the_box_left,
        undo_does_not_move_a_branch_under_another_worktree,
        undo_touches_nothing_that_the_checkpoints_rules_ignored,
        undo_saves_what_only_newer_rules_ignore,
        undo_reopens_what_the_box_closed_and_follows_no_link,
        bytes_come_back_exactly_whatever_the_attributes,
        nothing_that_a_box_wrote_runs_beside_the_store,
        a_box_cannot_see_the_store,
        a_link_in_the_git_directory_does_not_lead_undo_into_the_store,
        overwritten_objects_come_back_and_are_not_saved,
        checkpoints_survive_the_packing_of_the_store,
        hidden_files_are_neither_saved_nor_touched,
        a_guarded_file_is_restored_only_once_its_guard_is_lifted,
        files_in_nested_repositories_come_back,
        checkpoints_work_in_a_plain_folder,
        checkpoints_work_before_the_first_commit,
        checkpoints_work_in_a_linked_worktree_whose_repository_is_emptied,
        checkpoints_work_in_a_subfolder_that_the_box_makes_a_repository,
        checkpoints_work_in_every_kind_of_repository,
        a_damaged_repository_does_not_stop_a_checkpoint,
        diff_shows_files_and_history_and_changes_nothing,
        the_default_is_the_start_of_the_last_run_or_a_refusal,
        undo_refuses_while_a_box_runs,
        a_killed_undo_loses_nothing,
        a_newer_format_is_refused,
    }
};

const STORE: &str = "$(echo ~/.local/state/ralph-box/projects/project-*/checkpoints)";
/// Every file's kind, mode and content.
const FILES: &str = "find . -name .git -prune -o ! -type d -printf '%p %y %m %l\\n' | sort
    find . -name .git -prune -o -type f -print0 | sort -z | xargs -0r cksum";
const HISTORY: &str =
    "git symbolic-ref -q HEAD; git log --format=%H; git ls-files --stage; git status -s; git fsck --no-dangling";

/// A subcommand on the test's backend.
fn on_backend(words: &str) -> Launch {
    ralph(words).flag("--isolation").flag(if on_landlock() { "landlock" } else { "full" })
}

#[track_caller]
fn run_saved(script: &str) -> Outcome {
    ralph("--checkpoint").sh(script).ok()
}

#[track_caller]
fn undo(words: &str) -> Outcome {
    on_backend(&format!("undo {words}")).run().ok()
}

#[track_caller]
fn state_of(folder: &str) -> String {
    host(&format!("cd {folder}; {FILES}; {HISTORY}")).stdout
}

/// A commit, with staged, unstaged and untracked work on top.
fn project_in_use() {
    commit_project();
    host(
        "mkdir src; echo one >src/a; echo two >src/b; ln -s src/a link; printf '#!/bin/sh\\n' >run; chmod +x run
        git add -A; git commit -qm second; echo staged >>src/a; git add src/a; echo unstaged >>src/a
        echo untracked >'new file'; echo odd >\"$(printf 'a\\377\\nb')\"",
    );
}

fn undo_brings_back_files_index_and_branch_and_can_be_undone() {
    project_in_use();
    let before = state_of(".");
    run_saved(
        "rm -r src link 'new file'; echo file >src; mkdir -p link/deep; echo x >link/deep/x; chmod -x run
        git add -A; git commit -q --amend -m rewritten; git switch -qc topic; echo more >more",
    );
    let (after, main) = (state_of("."), host("git rev-parse main").stdout);
    assert_ne!(before, after);
    undo("").shows("to go back to it: ralph-box undo 2").notes_nothing();
    assert_eq!(state_of("."), before);
    undo("2");
    assert_eq!((state_of("."), host("git rev-parse main").stdout), (after, main));
}

fn undo_works_after_the_git_directory_was_emptied() {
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

fn undo_moves_only_this_branch_and_deleted_ones() {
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

fn undo_does_not_move_a_branch_under_another_worktree() {
    commit_project();
    run_saved("git commit -q --allow-empty -m more; git switch -q --detach");
    host("git worktree add -q ~/linked main");
    on_backend("undo").run().exits(1).notes(&["refs/heads/main", "another worktree"]);
    let tips = "git log -1 --format=%s; git log -1 --format=%s main; git branch --show-current";
    host(tips).prints("first\nmore");
    undo("2");
    host(tips).prints("more\nmore");
}

fn undo_ends_a_merge_that_the_box_left() {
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

fn undo_touches_nothing_that_the_checkpoints_rules_ignored() {
    commit_project();
    write("~/.config/git/ignore", "*.users");
    host(
        "mkdir sub cache out; printf '*.log\\nout/\\n' >.gitignore; echo '*.tmp' >sub/.gitignore; echo '*' >cache/.gitignore
        echo '*.own' >>.git/info/exclude; echo old >tracked.log; git add -f tracked.log
        for file in a.log sub/a.tmp cache/a out/a a.own a.users; do echo ignored-then >$file; done",
    );
    let ignored = "a.log new.log sub/a.tmp sub/new.tmp cache/a cache/new out/a out/new a.own new.own a.users";
    run_saved(&format!(
        "rm .gitignore sub/.gitignore cache/.gitignore .git/info/exclude
        for file in {ignored} tracked.log top.tmp; do echo changed >$file; done; git add -A"
    ));
    on_backend("diff").run().ok().shows("top.tmp").shows("tracked.log").lacks("new.log").lacks("cache/");
    undo("");
    host(&format!("cat {ignored} | uniq")).prints("changed");
    host("cat tracked.log sub/.gitignore; test ! -e top.tmp; git check-ignore a.own").prints("old\n*.tmp\na.own");
    host(&format!("git --git-dir={STORE} grep -c ignored-then checkpoints/1 || echo none")).prints("none");
}

fn undo_saves_what_only_newer_rules_ignore() {
    project_in_use();
    let before = state_of(".");
    run_saved("echo '*' >.gitignore; echo changed >'new file'; mkdir made; echo work >made/file");
    let after = state_of(".");
    on_backend("diff").run().ok().shows("+changed").shows("now ignored").shows("made/");
    undo("");
    assert_eq!(state_of("."), before);
    undo("2");
    assert_eq!(state_of("."), after);
}

fn undo_reopens_what_the_box_closed_and_follows_no_link() {
    project_in_use();
    write("/home/outside/a", "outside");
    host("mkdir closed; echo old >closed/file; echo old >private; chmod 600 private");
    run_saved(
        "rm -r src; ln -s /home/outside src; echo new >closed/file; chmod 0 closed/file closed; echo new >private
        rm README; mkfifo README",
    );
    undo("--rw /home/outside");
    host("cat closed/file private src/b; stat -c %a private; ls /home/outside; cat /home/outside/a README")
        .prints("old\nold\ntwo\n600\na\noutsidefirst");
}

fn bytes_come_back_exactly_whatever_the_attributes() {
    commit_project();
    host(
        r"git config core.autocrlf true; git config filter.upper.clean 'tr a-z A-Z'
        printf '* text eol=crlf ident filter=upper -diff\n*.16 working-tree-encoding=UTF-16\n' >.gitattributes
        printf 'a\r\nb\n$Id: mine $\n' >mixed; printf '\377\376a\0' >text.16; head -c 3000000 /dev/urandom >large",
    );
    let before = host(FILES).stdout;
    run_saved("echo other | tee mixed text.16 large");
    on_backend("diff").run().ok().shows("+other");
    undo("");
    assert_eq!(host(FILES).stdout, before);
}

fn nothing_that_a_box_wrote_runs_beside_the_store() {
    project_in_use();
    let path = format!("{PROJECT}/bin:{}", std::env::var("PATH").unwrap());
    host("git init -q nested; echo x >nested/x; git -C nested add x; git -C nested commit -qm x; git add nested 2>&1");
    let before = host(FILES).stdout;
    ralph("--checkpoint --rw .git/config --rw .git/hooks --rw nested/.git/config")
        .sh(&format!(
            r#"mkdir bin; printf '#!/bin/sh\ntouch {PROJECT}/.git/ran\n' >bin/git; chmod +x bin/git
            for hook in reference-transaction post-index-change; do cp bin/git .git/hooks/$hook; done
            for file in .git/config nested/.git/config; do
                for key in core.fsmonitor filter.x.clean filter.x.smudge diff.external; do git config -f $file $key $PWD/bin/git; done
            done
            mkdir -p ~/.config/git; rm -f ~/.config/git/config; cp .git/config ~/.config/git/config
            echo '* filter=x' >.gitattributes; echo y >>nested/x; git replace HEAD HEAD~; git commit -qam more
            rm .git/ran"#
        ))
        .ok();
    on_backend("diff").env("PATH", &path).run().ok().shows("+y");
    on_backend("undo").env("PATH", &path).run().ok();
    assert!(!exists(".git/ran"));
    assert_eq!(host(FILES).stdout, before);
    host("git --no-replace-objects log --format=%s").shows("second").lacks("more");
}

fn a_box_cannot_see_the_store() {
    commit_project();
    run_saved("true");
    let store = host(&format!("ls {STORE}/config")).stdout;
    boxed(&format!("cat {store}")).fails();
    ralph("--ro ~").sh(&format!("cat {store}")).fails();
    host(&format!("find {STORE} -perm /077")).prints("");
}

fn a_link_in_the_git_directory_does_not_lead_undo_into_the_store() {
    commit_project();
    run_saved("git commit -q --allow-empty -m more");
    let show = format!("cat {STORE}/list/1.json");
    let record = host(&show).stdout;
    host(&format!("ln -sf {STORE}/list/1.json .git/logs/refs/heads/main"));
    on_backend("undo").run().exits(1).notes(&["cannot restore refs/heads/main"]);
    assert_eq!(host(&show).stdout, record);
    host("rm .git/logs/refs/heads/main");
    undo("1");
    host("git log --format=%s").prints("first");
}

fn overwritten_objects_come_back_and_are_not_saved() {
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

fn checkpoints_survive_the_packing_of_the_store() {
    project_in_use();
    let before = state_of(".");
    run_saved("rm -rf ./* .git/* 2>/dev/null || :");
    // Stands for 48 more.
    host(&format!(
        r#"cd {STORE}; git update-ref refs/checkpoints/49 checkpoints/1; sed 's/"id": 1/"id": 49/' list/1.json >list/49.json"#
    ));
    let count = format!("git --git-dir={STORE} count-objects");
    host(&count).lacks("0 objects, 0 ");
    run_saved("true");
    host(&count).prints("0 objects, 0 kilobytes");
    undo("1");
    assert_eq!(state_of("."), before);
}

fn hidden_files_are_neither_saved_nor_touched() {
    commit_project();
    plant(&[".env", "keys/server.pem", "private/notes"]);
    write("plain", "saved");
    let flags = if on_landlock() { "--checkpoint" } else { "--checkpoint --deny private" };
    if on_landlock() {
        host("rm -r private");
    }
    ralph(flags).sh("rm plain; echo made >made.key").ok();
    host("echo more | tee -a .env keys/server.pem; test ! -e private || echo more >>private/notes");
    let secrets = host("cat .env keys/* private/* 2>&1 || :").stdout;
    on_backend("diff").run().ok().shows("-saved").leaks_nothing().lacks("Hidden by");
    undo("").notes(&["left made.key", "hidden"]);
    assert_eq!(host("cat .env keys/* private/* 2>&1 || :").stdout, secrets);
    host(&format!("git --git-dir={STORE} cat-file --batch-all-objects --batch | tr -cd '[:print:]'"))
        .shows("saved")
        .leaks_nothing();
}

fn a_guarded_file_is_restored_only_once_its_guard_is_lifted() {
    commit_project();
    write(".envrc", "old");
    write(".mcp.json", "old");
    write("vendor/.envrc", "unguarded");
    ralph("--checkpoint --rw .envrc").sh("rm -r vendor; echo new >.envrc; echo new >README").ok();
    host("rm .mcp.json");
    on_backend("undo").run().exits(1).notes(&["left .envrc", "undo 1 --rw .envrc"]).notes(&["left .mcp.json"]);
    host("cat .envrc README vendor/.envrc; ls -A").shows("new\nfirst\nunguarded").lacks(".mcp");
    undo("1 --rw .envrc --rw .mcp.json").notes_nothing();
    host("cat .envrc .mcp.json").prints("oldold");
}

fn files_in_nested_repositories_come_back() {
    crate::git::add_submodule();
    host("git init -q nested; git init -q nested/deeper; echo old | tee nested/file nested/deeper/file plain");
    let before = host(FILES).stdout;
    run_saved("rm lib/README nested/file plain; echo new >nested/deeper/file; git init -q plain; echo new >plain/file");
    on_backend("undo").run().exits(1).notes(&["cannot restore plain"]);
    assert!(exists("plain/.git/HEAD") && !exists("plain/file"));
    host("rm -rf plain");
    undo("1");
    assert_eq!(host(FILES).stdout, before);
    host("git -C lib status -s").prints("");
}

fn checkpoints_work_in_a_plain_folder() {
    run_saved("echo new >first");
    undo("");
    host("ls -A").prints("");
    host("echo '*.log' >.gitignore; echo old >file");
    run_saved("echo new | tee file a.log; git init -q; git add -A; git commit -qm new");
    undo("");
    host("cat file a.log; git log --format=%s").prints("old\nnew\nnew");
}

fn checkpoints_work_before_the_first_commit() {
    host("git init -q; echo old | tee staged loose; git add staged");
    run_saved("echo new >staged; git add -A; git commit -qm new; git gc -q --prune=now");
    undo("");
    host("git status -sb; git show :staged").prints("## No commits yet on main\nA  staged\n?? loose\nold");
    undo("2");
    host("git log --format=%s; git status -s").prints("new");
}

fn checkpoints_work_in_a_linked_worktree_whose_repository_is_emptied() {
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

fn checkpoints_work_in_a_subfolder_that_the_box_makes_a_repository() {
    project_in_use();
    let before = state_of(".");
    let (saved, undo) = (ralph("--checkpoint").in_folder("src"), on_backend("undo").in_folder("src"));
    saved.sh("rm a; echo new >c; git add -A .; git commit -qm new").ok();
    host("echo new >README");
    undo.run().ok();
    assert_eq!(state_of("."), before);

    saved.sh("rm a; git init -q").ok();
    undo.run().ok();
    host("rm -rf src/.git");
    assert_eq!(state_of("."), before);
}

fn checkpoints_work_in_every_kind_of_repository() {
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

fn a_damaged_repository_does_not_stop_a_checkpoint() {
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

fn diff_shows_files_and_history_and_changes_nothing() {
    project_in_use();
    host("git branch gone");
    run_saved("git status");
    on_backend("diff").run().ok().shows("Nothing has changed");
    run_saved(r"git branch -D gone; git commit -q --amend -m other; rm src/b; printf '\033[2J\n' >made");
    let before = listing(".");
    let shown = on_backend("diff").run().ok().shows("New commits: 1").shows("Rewritten branches: main");
    shown.shows("Deleted branches: gone").shows("-two").shows("+\x1b[2J").lacks("src/a");
    on_backend("diff 1 --stat").run().ok().shows("delete mode 100644 src/b").lacks("-two");
    let on_terminal = on_backend("diff").under_shell(r#"script -qec "$*" /dev/null"#).run().ok();
    on_terminal.shows(r"+\u{1b}[2J").lacks("\x1b[2J");
    assert_eq!(listing("."), before);
    ralph("diff --list").run().ok().shows("   2  ").lacks("   3  ");
}

fn the_default_is_the_start_of_the_last_run_or_a_refusal() {
    commit_project();
    on_backend("undo").run().refused(&["no checkpoints", "--checkpoint"]);
    run_saved("echo 1 >README");
    run_saved("echo 2 >README");
    undo("");
    undo("");
    assert_eq!(read("README"), "1");
    boxed("echo 3 >README").ok();
    for words in ["undo", "diff"] {
        on_backend(words)
            .run()
            .exits(125)
            .notes(&["took no checkpoint"])
            .shows("the start of run")
            .shows("before the undo to 2");
    }
    on_backend("undo 9").run().exits(125).notes(&["no checkpoint is called `9`"]);
    assert_eq!(read("README"), "3");
    undo("1");
    assert_eq!(read("README"), "first");
}

fn undo_refuses_while_a_box_runs() {
    commit_project();
    let mut inside = ralph("--checkpoint").session();
    inside.sh("echo new >README").ok();
    on_backend("undo").run().refused(&["is running", "ralph-box stop"]);
    on_backend("diff").run().ok().shows("+new");
    inside.finish();
    undo("");
    assert_eq!(read("README"), "first");
}

fn a_killed_undo_loses_nothing() {
    commit_project();
    host("mkdir old; cd old; seq 3000 | split -l1 -a3");
    let before = state_of(".");
    run_saved("mv old new; echo work >>new/xaaa; git add -A; git commit -qm new; echo loose >loose");
    let after = state_of(".");
    let kill_once = |condition: &str| {
        let script = format!(r#""$@" & until {condition}; do :; done; kill -9 $!; wait $!"#);
        let killed = on_backend("undo 1").under_shell(&script).run().exits(137);
        eventually("the end of the box", || count_launchers() == 0);
        killed
    };
    kill_once("test -n \"$(ls ~/.local/state/ralph-box/live)\"");
    assert_eq!(state_of("."), after);
    kill_once("test -e old/xaaa").shows("ralph-box undo 2");
    let halfway = host(FILES).stdout;
    assert!(!before.starts_with(&halfway) && !after.starts_with(&halfway), "the kill came too late");
    undo("2");
    assert_eq!(state_of("."), after);
    kill_once("test ! -e loose");
    undo("1");
    assert_eq!(state_of("."), before);
}

fn a_newer_format_is_refused() {
    commit_project();
    run_saved("true");
    host(&format!(r#"sed -i 's/"version": 1/"version": 2/' {STORE}/list/1.json"#));
    on_backend("undo").run().refused(&["format 2", "upgrade"]);
    ralph("--checkpoint").refuses(&["format 2"]);
}
