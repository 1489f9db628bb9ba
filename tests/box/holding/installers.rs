//! The real installers of git hooks work in a box, and the host runs none of what they install.

use super::*;

pub const TESTS: &[Group] = tests! {
    [Git, Node, Program("npm"), Tool("hooks", "node_modules/.bin", "husky")] => {
        husky_installs_and_its_hook_runs_in_the_box_only,
    }
    [Git, Node, Tool("hooks", "node_modules/.bin", "lefthook")] => {
        lefthook_installs_and_its_hook_runs_in_the_box_only,
    }
    [Git, Program("pre-commit")] => {
        pre_commit_installs_and_its_hook_runs_in_the_box_only,
    }
    [Git, Program("git-lfs")] => {
        git_lfs_installs_and_its_filter_runs_in_the_box_only,
    }
};

pub const NPM_INSTALL: &str = "npm install --offline --no-package-lock --no-audit --no-fund --no-update-notifier";
const COMMIT: &str = "date +%N >>README; git commit -qam work";

/// A project whose `npm install` runs `husky install`, and whose hook makes the file `hook-ran`.
pub fn write_husky_project() {
    write("package.json", r#"{"private": true, "scripts": {"prepare": "husky install"}}"#);
    write(".gitignore", "hook-ran\nnode_modules\n");
    write_program(".husky/pre-commit", ". \"$(dirname \"$0\")/_/husky.sh\"\ntouch hook-ran");
}

/// `install` sets up a hook that makes the file `hook-ran`, by a change to `held`.
#[track_caller]
fn assert_installs(launch: Launch, install: &str, held: &str) {
    commit_project();
    let commit = format!("{COMMIT}; rm hook-ran");
    launch.sh(&format!("{install}; {commit}")).ok().holds(held);
    host(&format!("{COMMIT}; test ! -e hook-ran"));
    launch.sh(&commit).ok();
    trust("--show");
    trust("");
    host(&commit);
}

fn husky_installs_and_its_hook_runs_in_the_box_only() {
    write_husky_project();
    assert_installs(ralph("--ro /home/kit/husky"), NPM_INSTALL, ".git/config");
}

fn lefthook_installs_and_its_hook_runs_in_the_box_only() {
    write("lefthook.yml", "pre-commit:\n  commands:\n    mark:\n      run: touch hook-ran\n");
    assert_installs(ralph("--ro /home/kit/lefthook"), "lefthook install", ".git/hooks");
}

fn pre_commit_installs_and_its_hook_runs_in_the_box_only() {
    let hook = "{id: mark, name: mark, entry: touch hook-ran, language: system, pass_filenames: false}";
    write(".pre-commit-config.yaml", &format!("repos:\n- repo: local\n  hooks: [{hook}]\n"));
    assert_installs(ralph(""), "pre-commit install", ".git/hooks");
}

fn git_lfs_installs_and_its_filter_runs_in_the_box_only() {
    commit_project();
    add_origin()
        .sh("git lfs install; git lfs track '*.bin'; echo large >a.bin; git add -A; git commit -qm large
            git push -q")
        .ok()
        .holds(".git/");
    host("git show HEAD:a.bin").shows("git-lfs.github.com/spec");
    host(&format!("grep -rqx large {OUTSIDE}/origin.git/lfs/objects"));
    assert!(!exists(".git/hooks/pre-push") && !host_config().contains("filter.lfs"));
    boxed("rm a.bin; git checkout -q a.bin; cat a.bin; git status -s").prints("large");
}
