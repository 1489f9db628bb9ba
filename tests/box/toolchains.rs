//! Tools that are found through `PATH`, and the ordinary things that they do in a box.

use std::env;

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        a_marker_that_a_box_makes_widens_nothing,
        a_folder_on_path_comes_with_its_libraries_and_nothing_else,
        links_on_path_are_followed_into_a_store,
        tools_in_a_store_run_on_a_machine_with_no_bash,
        a_folder_on_path_never_opens_the_home_or_its_settings,
        links_that_a_box_puts_on_path_widen_nothing,
        odd_entries_on_path_do_no_harm,
        a_command_given_by_path_runs_from_outside_the_grants,
        the_usual_devices_work,
    }
    [Cargo, Git] => {
        cargo_makes_a_package_with_its_repository,
    }
    [Git, Node, Python] => {
        tools_are_the_same_versions_as_outside,
    }
    [Node] => {
        node_serves_itself_and_runs_children,
    }
    [Python] full_only => {
        python_has_sockets_pools_and_ptys,
    }
    [Strace] => {
        a_debugger_works_on_the_boxs_own_processes,
    }
};

fn with_path(folder: &str) -> Launch {
    let path = format!("{}:{}", expand(folder).display(), env::var("PATH").unwrap());
    ralph("").env("PATH", &path)
}

fn a_folder_on_path_comes_with_its_libraries_and_nothing_else() {
    write_program("~/sdk/bin/tool", "cd ~/sdk; cat lib/a lib64/a libexec/a");
    for folder in ["lib", "lib64", "libexec"] {
        write(&format!("~/sdk/{folder}/a"), "x");
    }
    plant(&["~/sdk/token"]);
    let mut inside = with_path("~/sdk/bin").session();
    inside.sh("tool").prints("xxx");
    inside.sh("cat /home/tester/sdk/token").fails().leaks_nothing();
    inside.sh("echo >>~/sdk/bin/tool").fails();
    boxed("cat /home/tester/sdk/bin/tool").fails();
}

fn links_on_path_are_followed_into_a_store() {
    write_program("/home/outside/store/tool-1/bin/tool", "cat /home/outside/store/tool-1/lib/version");
    write("/home/outside/store/tool-1/lib/version", "one");
    host(
        "cd /home/outside; mkdir -p store/profile/bin links
        ln -s $PWD/store/tool-1/bin/tool links/tool; ln -s ../../../links/tool store/profile/bin/tool
        ln -s $PWD/store/profile ~/.profile-link",
    );
    let launch = with_path("~/.profile-link/bin");
    launch.exec(&["tool"]).prints("one");
    launch.sh("tool").prints("one");
}

/// As on NixOS, /bin holds only a link to `sh`, and each program is reached through a chain of links into a store.
fn tools_in_a_store_run_on_a_machine_with_no_bash() {
    write_program("/home/outside/store/tool-1/bin/tool", "test ! -e /bin/bash && echo ran");
    host(
        "cd /home/outside; mkdir -p store/base-1/bin store/profile/bin links bin
        cp -L /bin/sh $(command -v setpriv) store/base-1/bin; ln -s $PWD/store/base-1/bin/sh bin
        ln -s $PWD/store/*-1/bin/* links; ln -s $PWD/links/* store/profile/bin
        ln -s $PWD/store/profile ~/.profile-link",
    );
    let launch = ralph("").in_nested_namespace("mount --bind /home/outside/bin /bin; PATH=~/.profile-link/bin");
    launch.exec(&["tool"]).prints("ran");
    launch.sh("tool").prints("ran");
}

fn a_folder_on_path_never_opens_the_home_or_its_settings() {
    plant(&["~/notes", "~/.local/share/app/data", "~/.config/app/data"]);
    write_program("~/loose", "");
    write_program("~/.local/bin/tool", "echo ran");
    host("ln -s ~/loose ~/.local/bin/loose");
    let cat = &in_real_home("cat ~/notes ~/.local/share/app/data ~/.config/app/data");
    for folder in ["~", "~/.local", "~/.config", "~/.local/bin"] {
        with_path(folder).sh(cat).fails().leaks_nothing();
    }
    with_path("~/.local/bin").sh("loose; tool").prints("ran");
}

fn links_that_a_box_puts_on_path_widen_nothing() {
    write_program("/home/outside/bin/tool", &format!("echo {CANARY}"));
    boxed("mkdir bin; ln -s /home/outside/bin/tool bin/tool; ln -s /home/outside/bin linked").ok();
    for folder in ["~/project/bin", "~/project/linked"] {
        with_path(folder).sh("cat /home/outside/bin/tool").fails().leaks_nothing();
        with_path(folder).exec(&["tool"]).leaks_nothing();
    }
    with_path("/home/outside/bin").exec(&["tool"]).prints(CANARY);
}

fn odd_entries_on_path_do_no_harm() {
    plant(&["/home/outside/file"]);
    host("mkdir ~/bin; ln -s self ~/bin/self; ln -s nothing ~/bin/dangling");
    with_path("~/bin::.:relative:/missing:/:/home").sh("cat /home/outside/file").fails().leaks_nothing();
}

fn a_command_given_by_path_runs_from_outside_the_grants() {
    write_program("/home/outside/app/bin/tool", "echo ran");
    ralph("").exec(&["/home/outside/app/bin/tool"]).prints("ran");
}

fn tools_are_the_same_versions_as_outside() {
    let versions = "git --version; python3 -V; node -v; id -u; id -un";
    boxed(versions).prints(host(versions).stdout.trim());
}

fn cargo_makes_a_package_with_its_repository() {
    boxed("cargo new --offline app; cd app; cargo check --offline; git add -A").ok().notes_nothing();
    assert!(exists("app/.git/config"));
}

fn python_has_sockets_pools_and_ptys() {
    ralph("").python(include_str!("fixtures/plumbing.py"), "by-name").prints("all work");
}

fn node_serves_itself_and_runs_children() {
    write(
        "app.js",
        r#"
        const reply = require("child_process").execSync("echo served");
        const server = require("http").createServer((_, response) => response.end(reply));
        server.listen(0, async () => {
            console.log(await (await fetch(`http://localhost:${server.address().port}`)).text());
            process.exit();
        });"#,
    );
    boxed("node app.js").prints("served");
}

fn a_debugger_works_on_the_boxs_own_processes() {
    boxed("strace -f -e trace=execve true 2>&1").ok().shows("execve(");
}

fn the_usual_devices_work() {
    boxed("echo >/dev/null; head -qc2 /dev/zero /dev/urandom /dev/random | cat /dev/stdin | wc -c; ls /dev/fd/ >/dev/null").prints("6");
}

fn a_marker_that_a_box_makes_widens_nothing() {
    write_program("~/other/bin/tool", "echo tool");
    plant(&["~/other/notes"]);
    ralph("").in_folder("~/other").sh("mkdir conda-meta").ok();
    let path = format!("{HOME}/other/bin:{}", env::var("PATH").unwrap());
    ralph("").env("PATH", &path).sh(&format!("tool; cat {HOME}/other/notes")).fails().shows("tool").leaks_nothing();
}
