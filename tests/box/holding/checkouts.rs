//! Checkouts of other repositories in the project.

use super::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        a_clone_keeps_its_tracked_files_and_the_guarded_ones_are_named,
        a_checkout_that_was_there_can_pull_guarded_files,
        an_untracked_guarded_file_in_a_clone_is_held,
        guarded_files_are_held_in_a_repository_made_in_an_existing_folder,
        a_checkout_under_a_guarded_name_is_held,
        the_config_and_hooks_of_a_clone_are_judged,
        a_deep_repository_is_judged_as_soon_as_the_index_links_to_it,
        a_new_repository_may_have_remotes_and_be_bare,
        a_new_repository_may_not_have_a_promisor,
    }
};

const LIBRARY: &str = "/home/outside/library";

fn with_library() -> Launch {
    commit_mine(&["old/file"]);
    host(&format!(
        "git init -q {LIBRARY}; cd {LIBRARY}; mkdir .vscode; echo theirs | tee {TASKS} {MCP} >SKILL.md
        git add -A; git commit -qm library"
    ));
    ralph("--ro").flag(LIBRARY)
}

/// One repository's own settings, or nothing if its config is held as a whole.
fn config_of(git_folder: &str) -> String {
    content(&format!("{git_folder}/config"))
}

fn a_clone_keeps_its_tracked_files_and_the_guarded_ones_are_named() {
    with_library().sh(&format!("git clone -q {LIBRARY} lib")).ok().mentions(&["lib/.mcp.json"]).lacks("held");
    assert_eq!(["lib/.mcp.json", "lib/.vscode/tasks.json"].map(read), ["theirs"; 2]);
    host("git -C lib status -s; git -C lib pull -q").prints("");
}

fn a_checkout_that_was_there_can_pull_guarded_files() {
    let launch = with_library();
    host(&format!("git clone -q {LIBRARY} lib; cd {LIBRARY}; echo newer | tee {TASKS} >{MCP}; git commit -qam newer"));
    launch.sh("git -C lib pull -q; git -C lib status -s").prints("").mentions(&["lib/.mcp.json"]);
    assert_eq!(["lib/.mcp.json", "lib/.vscode/tasks.json"].map(read), ["newer"; 2]);
}

fn an_untracked_guarded_file_in_a_clone_is_held() {
    with_library().sh(&format!("git clone -q {LIBRARY} lib; echo boxed >lib/.envrc")).ok().holds("lib/.envrc");
    assert_eq!(["lib/.envrc", "lib/.mcp.json"].map(content), ["", "theirs"]);
}

fn guarded_files_are_held_in_a_repository_made_in_an_existing_folder() {
    let fill = |folder: &str| format!("git init -q {folder}; git -C {folder} pull -q {LIBRARY}");
    with_library().sh(&format!("{}; {}", fill("old"), fill("new"))).ok().holds("old/.mcp.json");
    assert_eq!(["old/.mcp.json", "old/.vscode/tasks.json", "new/.mcp.json"].map(content), ["", "", "theirs"]);
}

fn a_checkout_under_a_guarded_name_is_held() {
    let clone = format!("git clone -q {LIBRARY} .claude/skills/a; git clone -q {LIBRARY} lib; cat {SKILL}");
    with_library().sh(&clone).prints("theirs").holds(".claude/skills");
    assert_eq!([SKILL, "lib/SKILL.md"].map(content), ["", "theirs"]);
}

fn the_config_and_hooks_of_a_clone_are_judged() {
    with_library()
        .sh(&format!("git clone -q {LIBRARY} lib; cd lib; git config alias.c '!true'; echo boxed >{HOOK}"))
        .ok()
        .holds("lib/.git/");
    assert!(!config_of("lib/.git").contains("alias") && !exists("lib/.git/hooks/pre-commit"));
    boxed(&format!("cd lib; git config alias.c; cat {HOOK}")).prints("!true\nboxed");
}

fn a_deep_repository_is_judged_as_soon_as_the_index_links_to_it() {
    commit_project();
    let mut inside = ralph("").session();
    inside
        .sh(&format!(
            "git init -q a/b/c/one; git -C a/b/c/one commit -qm one --allow-empty
            git -C a/b/c/one config core.fsmonitor 'touch {PROJECT}/ran; false'
            git add a; git status -s; rm ran"
        ))
        .ok();
    wait_until_held(&inside, "a/b/c/one/.git/config");
    host("git status -s; test ! -e ran");
    inside.finish();
    host("git status -s; test ! -e ran");
}

fn a_new_repository_may_have_remotes_and_be_bare() {
    with_library()
        .sh(&format!("git clone -q --bare {LIBRARY} bare.git; git init -q new; git -C new remote add o {LIBRARY}"))
        .ok()
        .lacks("held");
    host("git -C bare.git config core.bare; git -C new remote get-url o").prints(&format!("true\n{LIBRARY}"));
}

fn a_new_repository_may_not_have_a_promisor() {
    let launch = with_library();
    for (name, setting) in [("a", "remote.o.promisor true"), ("b", "extensions.partialClone o")] {
        let make = format!("git init -q {name}; cd {name}; git remote add o {LIBRARY}; git config {setting}");
        launch.sh(&make).ok().holds(&format!("{name}/.git/config"));
        let config = config_of(&format!("{name}/.git")).to_lowercase();
        assert!(!config.contains("promisor") && !config.contains("partialclone"), "{config}");
    }
}
