//! Which files are saved and brought back, and how.

use super::*;

pub fn undo_touches_nothing_that_the_checkpoints_rules_ignored() {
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

pub fn undo_saves_what_only_newer_rules_ignore() {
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

pub fn undo_reopens_what_the_box_closed_and_follows_no_link() {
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

pub fn bytes_come_back_exactly_whatever_the_attributes() {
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

pub fn secret_files_are_neither_saved_nor_touched() {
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

pub fn a_guarded_file_is_restored_only_once_its_guard_is_lifted() {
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

pub fn files_in_nested_repositories_come_back() {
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

pub fn checkpoints_work_in_a_plain_folder() {
    run_saved("echo new >first");
    undo("");
    host("ls -A").prints("");
    host("echo '*.log' >.gitignore; echo old >file");
    run_saved("echo new | tee file a.log; git init -q; git add -A; git commit -qm new");
    undo("");
    host("cat file a.log; git log --format=%s").prints("old\nnew\nnew");
}

pub fn checkpoints_work_in_a_subfolder_that_the_box_makes_a_repository() {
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

pub fn a_saved_file_that_is_hidden_now_is_never_called_unchanged() {
    write("c.pem", "good");
    commit_project();
    host("git add c.pem; git commit -q --allow-empty -m key");
    write("PROMPT.md", "go");
    ralph("loop --max-iterations 1").exec(&["sh", "-c", "echo bad >c.pem; git rm -q --cached c.pem"]).shows("1 file");
    on_backend("diff").run().ok().shows("not compared: c.pem").lacks("bad");
    let refused = on_backend("undo").run().exits(1).notes(&["c.pem", "hidden"]);
    host(&commands_in(&refused.stderr, "what was saved: ")).prints("good");
    // The index is back, so it is no secret any more.
    undo("1");
    assert_eq!(read("c.pem"), "good");
}

pub fn names_that_git_refuses_are_saved_and_removed() {
    commit_project();
    host(
        "mkdir -p .Git/deep a; echo 1 >.Git/deep/old; echo 2 >a/.GIT; echo 3 >.git%; chmod +x a/.GIT; ln -s README a/.gitmodules",
    );
    let before = host(FILES).stdout;
    run_saved("true");
    on_backend("diff").run().ok().shows("Nothing has changed");
    run_saved("rm -r a .git%; echo edit >.Git/deep/old; mkdir .gIt; echo made >.gIt/new");
    let after = host(FILES).stdout;
    on_backend("diff").run().ok().shows("+edit").shows("+made").lacks("now ignored");
    undo("");
    assert_eq!(host(FILES).stdout, before);
    undo("3");
    assert_eq!(host(FILES).stdout, after);
}

pub fn undo_leaves_other_worktrees_and_new_repositories_alone() {
    commit_project();
    host("git worktree add -q trees/old; mkdir src; echo old >src/file");
    run_saved("echo new | tee trees/old/README trees/loose src/file src/more; git init -q src");
    host("git worktree add -q trees/new; git clone -q . clone; echo work | tee trees/new/work clone/work");
    let others = format!("for folder in trees/old trees/new clone; do (cd $folder; {FILES}); done");
    let before = host(&others).stdout;
    undo("").notes(&["left trees/old"]).notes(&["left trees/new"]).notes(&["left clone"]);
    assert_eq!(host(&others).stdout, before);
    host("ls trees; cat src/*").prints("new\nold\nold");
}

pub fn undo_names_what_it_removes() {
    commit_project();
    host("echo ign/ >.gitignore; mkdir ign; echo only >ign/copy");
    run_saved("mv ign moved; for number in $(seq 30); do touch new$number; done");
    undo("").shows("Removed: moved/, new1, ").shows(" and 11 more; to get that back: ralph-box undo 2");
    undo("2");
    assert_eq!(read("moved/copy"), "only");
}

pub fn undo_widens_no_mode() {
    commit_project();
    host(
        "mkdir -m 700 closed; for file in gone opened run closed/file; do echo old >$file; done
        chmod 600 gone opened; chmod 710 run",
    );
    let modes = "stat -c '%n %a' gone opened run closed closed/file README";
    let before = host(modes).stdout;
    run_saved("true");
    run_saved("rm -r gone run closed README; chmod 644 opened; echo new >opened");
    undo("");
    assert_eq!(host(modes).stdout, before);
}
