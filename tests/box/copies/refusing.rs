//! What a copy holds can't make `apply` run anything, or write where the box could not.

use super::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        a_path_that_the_project_ignores_hides_or_protects_is_a_conflict_even_if_committed,
        a_guarded_file_is_shown_and_needs_trust,
        undo_takes_back_the_guarded_files_that_an_apply_changed,
        a_commit_from_a_copy_does_not_count_as_the_users,
        nothing_in_a_copy_runs_while_it_is_compared_or_applied,
        links_and_odd_names_lead_apply_nowhere,
        forged_and_malformed_objects_do_not_reach_the_project,
    }
};

/// Shell text that commits `$tree` on top of HEAD, without touching any file.
const COMMIT_TREE: &str = "git update-ref HEAD $(git commit-tree -p HEAD -m planted $tree)";

fn a_path_that_the_project_ignores_hides_or_protects_is_a_conflict_even_if_committed() {
    plant(&["a/b/c/d/tls.key", "denied"]);
    host("git init -q; echo denied >.git/info/exclude; echo tls.key >>.git/info/exclude");
    project_in_use();
    host(": >.git/info/exclude");
    for (flags, work, words) in [
        ("", "echo box >build.log; git add -f build.log; git commit -qm a", ["build.log", "ignores"]),
        (
            "",
            ": >.gitignore; mkdir node_modules; touch node_modules/x; git add -A; git commit -qm a",
            ["node_modules/x", "ignores"],
        ),
        ("", "echo box >a/b/c/d/tls.key", ["a/b/c/d/tls.key", "hidden"]),
        (
            "--auth denied",
            "git add -f denied; git commit -qm a; git rm -q --cached denied; git commit -qm b",
            ["denied", "hidden"],
        ),
        ("--deny denied", "echo box >denied", ["denied", "denied"]),
    ] {
        ralph(&format!("--copy {flags}")).sh(work).ok();
        assert_refused(&words);
        copy("drop --force").run().ok();
    }
    in_copy("echo box >README; git commit -qm a README; echo first >README");
    copy("apply --ro README").run().exits(1).mentions(&["README", "read-only"]);
    apply();
}

fn a_guarded_file_is_shown_and_needs_trust() {
    write(".husky/pre-push", "mine\n");
    write("scripts/hooks/pre-commit", "mine\n");
    commit_project();
    host("git config core.hooksPath scripts/hooks");
    for (work, path) in [
        ("echo planted >.envrc", ".envrc"),
        ("mkdir build; echo planted >build/.envrc", "build/.envrc"),
        ("echo planted >.husky/pre-push", ".husky"),
        ("echo planted >scripts/hooks/post-merge", "scripts/hooks"),
        ("mkdir -p a/b/c/d/.vscode; printf 'planted\\0' >a/b/c/d/.vscode/tasks.json", "a/b/c/d/.vscode/tasks.json"),
        ("echo planted >.mcp.json; git add .mcp.json; git commit -qm a; rm .mcp.json", ".mcp.json"),
    ] {
        in_copy(work);
        assert_refused(&["guarded", path, "--trust"]).shows("+planted");
        copy("apply --trust").run().ok().shows("+planted").shows(path).lacks("quarantined");
    }
    assert_eq!([".envrc", ".husky/pre-push", "scripts/hooks/post-merge"].map(read), ["planted"; 3]);

    for work in
        ["ln -s scripts .claude", "mkdir -p bare/refs bare/objects; cp .git/HEAD .git/config bare; touch bare/refs/x"]
    {
        in_copy(work);
        assert_refused(&["guarded"]);
        copy("drop --force").run().ok();
    }
}

fn undo_takes_back_the_guarded_files_that_an_apply_changed() {
    write(".envrc", "mine\n");
    commit_project();
    in_copy(
        "echo theirs >.envrc; mkdir -p a/.vscode .vscode; echo theirs | tee a/.vscode/tasks.json >.vscode/tasks.json",
    );
    let before = project_state();
    copy("apply --trust").run().ok();
    ralph("undo").run().ok().lacks("guarded");
    assert_eq!(project_state(), before);

    // The apply gives no right to another guarded file, or to one that the user now makes read-only.
    in_copy("echo theirs >.envrc; mkdir -p a/.vscode; echo theirs >a/.vscode/tasks.json");
    copy("apply --trust").run().ok();
    write(".mcp.json", "{}");
    ralph("undo --ro a").run().exits(1).mentions(&["left .mcp.json as it is"]);
    assert_eq!([".envrc", ".mcp.json", "a/.vscode/tasks.json"].map(read), ["mine", "{}", "theirs"]);
}

fn a_commit_from_a_copy_does_not_count_as_the_users() {
    commit_project();
    in_copy("echo planted >.envrc; git add -A; git commit -qm a");
    copy("apply --branch theirs").run().ok().shows("Guarded files, which your tools would run: .envrc");
    boxed("git switch -q theirs").ok().holds(".envrc");
    assert!(!exists(".envrc"));
}

fn nothing_in_a_copy_runs_while_it_is_compared_or_applied() {
    commit_project();
    let run = format!("touch {OUTSIDE}/ran {PROJECT}/ran ./ran");
    in_copy(&format!(
        "echo '* filter=x diff=x merge=x' >.gitattributes; seq 9 >README; git add -A; git commit -qm a; seq 8 >README
        for key in core.fsmonitor core.pager filter.x.clean filter.x.smudge diff.x.textconv diff.external merge.x.driver
        do git config $key '{run}'; done
        for hook in reference-transaction post-index-change; do printf '#!/bin/sh\\n{run}\\n' >.git/hooks/$hook; done
        chmod +x .git/hooks/*"
    ));
    host("git commit -qm mine --allow-empty");
    copy("diff").run().ok();
    copy("apply --branch b").run().ok();
    let path = copy_path();
    host(&format!("cp -a {path} ~/control"));
    apply();
    assert!(!exists("ran") && !exists(&format!("{OUTSIDE}/ran")));
    host("git -C ~/control status || :");
    assert!(exists(&format!("{OUTSIDE}/ran")));
}

fn links_and_odd_names_lead_apply_nowhere() {
    project_in_use();
    host(&format!("mkdir {OUTSIDE}/target; ln -s {OUTSIDE}/target node_modules"));
    in_copy(&format!(
        "rm -r src; ln -s {OUTSIDE}/target src; echo odd >\"$(printf 'a\\377\\n\\033[2J')\"; echo x >./--help"
    ));
    apply().lacks("\x1b");
    assert!(exists("--help") && expand("src").is_symlink());
    in_copy("rm src node_modules; mkdir src node_modules; echo box >src/a; echo box >node_modules/a");
    apply();
    assert_eq!(read("src/a"), "box");
    in_copy("mkdir -p .GIT/hooks; echo box >.GIT/hooks/x");
    assert_refused(&[".GIT/hooks/x", "no such name"]);
    host(&format!("ls -A {OUTSIDE}/target")).prints("");
}

fn forged_and_malformed_objects_do_not_reach_the_project() {
    commit_project();
    let loose =
        r#"loose() { echo .git/objects/$(echo $1 | sed 's,..,&/,'); }; blob=$(echo real | git hash-object -w --stdin)"#;
    let tree_with =
        |name: &str| format!(r#"tree=$(printf '100644 blob %s\t{name}\n' $blob | git mktree); {COMMIT_TREE}"#);
    for work in [
        tree_with(".."),
        tree_with(".git"),
        "git config -f .gitmodules -- submodule.x.url -oops; git add -A; git commit -qm a".into(),
        format!("{}; cp -f $(loose $(echo forged | git hash-object -w --stdin)) $(loose $blob)", tree_with("file")),
        format!("{}; rm -f $(loose $blob)", tree_with("file")),
    ] {
        in_copy(&format!("{loose}; {work}"));
        let before = (project_state(), listing(".git/objects"));
        for words in ["apply", "apply --branch b"] {
            copy(words).run().exits(125).notes(&["damaged"]);
        }
        assert_eq!((project_state(), listing(".git/objects")), before);
        copy("drop --force").run().ok();
    }
    in_copy(&format!("{loose}; {}", tree_with("file")));
    apply();
    host("git show HEAD:file").prints("real");
}
