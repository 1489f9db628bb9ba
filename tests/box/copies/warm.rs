//! A fresh copy has the dependencies and the build output of the project.

use super::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        work_among_ignored_files_is_not_overlooked,
        the_home_starts_from_the_projects_and_stays_apart,
        no_dot_folder_is_above_a_copy_and_no_other_box_sees_it,
        gits_conditional_includes_hold_as_in_the_project,
    }
    [Git] full_only => {
        a_large_ignored_folder_takes_no_room_and_is_the_boxs_own,
        an_overlaid_folder_can_be_removed_moved_and_made_again,
        a_build_on_the_host_beneath_an_overlay_is_named_once,
    }
    [Cargo, Git, Program("cc")] full_only => {
        cargo_rebuilds_nothing_in_a_fresh_copy,
    }
    [Git, Node, Program("npm"), Python] => {
        installed_packages_and_a_virtual_environment_work_at_once,
    }
};

fn a_large_ignored_folder_takes_no_room_and_is_the_boxs_own() {
    project_in_use();
    host("mkdir node_modules; head -c 20000000 /dev/zero >node_modules/large; echo mine >node_modules/file");
    in_copy(&format!(
        "test $PWD = {PROJECT}; wc -c <node_modules/large; echo box >node_modules/file; touch node_modules/new"
    ))
    .prints("20000000");
    in_copy("cat node_modules/file").prints("box");
    host("cat node_modules/file; ls node_modules").prints("mine\nfile\nlarge");
    let kilobytes: u32 = host("du -sk ~/.local/state/ralph-box/copies | cut -f1").stdout.trim().parse().unwrap();
    assert!(kilobytes < 2000, "{kilobytes}");
    ralph("--copy --isolation landlock").refuses(&["made under full isolation"]);
    host("rm -r node_modules");
    in_copy("ls node_modules").prints("file\nnew");
    host("rm -r ~/.local/state/ralph-box");
}

fn an_overlaid_folder_can_be_removed_moved_and_made_again() {
    project_in_use();
    ["node_modules", "src/node_modules"].into_iter().for_each(fill);
    in_copy(
        "! rmdir node_modules 2>/dev/null; rm -r node_modules; mv src/node_modules src/old; ls src/old/many | wc -l",
    )
    .prints("600");
    in_copy("ls -d node_modules src/node_modules 2>/dev/null || mkdir node_modules").prints("");
    in_copy("ls node_modules; echo new >node_modules/new").prints("");
    in_copy("ls node_modules").prints("new");
    host("ls node_modules/many | wc -l").prints("600");
}

fn work_among_ignored_files_is_not_overlooked() {
    project_in_use();
    host("mkdir logs data; (cd logs; seq -f %g.log 600 | xargs touch); cd data; seq 600 | xargs touch");
    write(".git/info/exclude", "data/*\n!data/*.py\n");
    fill("node_modules");
    for (file, count) in [("logs/README", "1 changed file"), ("data/load.py", "2 changed files")] {
        in_copy(&format!("echo work >{file}")).notes(&[count]);
    }
    apply();
    assert_eq!(["logs/README", "data/load.py"].map(read), ["work"; 2]);

    for file in ["new.log", "node_modules/new"] {
        in_copy(&format!("echo work >{file}; sed -i /{:.3}/d .gitignore", file.trim_start_matches("new.")));
        apply().shows("Kept the copy").shows("which only the project ignores");
        copy("drop").run().exits(1);
        copy("drop --force").run().ok();
    }
}

fn cargo_rebuilds_nothing_in_a_fresh_copy() {
    write("build.rs", r#"fn main() { println!("cargo::rerun-if-changed=src"); }"#);
    host("cargo init -q --offline --name app");
    boxed("cargo build --offline").ok();
    fill("target");
    commit_project();
    in_copy("cargo build --offline 2>&1; cargo clean -q; ! ls target 2>/dev/null").lacks("Compiling");
    in_copy("cargo build --offline 2>&1").shows("Compiling");
}

fn installed_packages_and_a_virtual_environment_work_at_once() {
    write("package.json", r#"{"scripts": {"test": "tool"}}"#);
    write_program("node_modules/tool/cli", "echo tool ran");
    fill("node_modules");
    write("app/__init__.py", "NAME = 'project'\n");
    host(
        "mkdir node_modules/.bin; ln -s ../tool/cli node_modules/.bin/tool; python3 -m venv .venv; echo '*' >.venv/.gitignore",
    );
    // An editable install, and a file with a secret's name that is none.
    host("cd .venv/lib/python*/site-packages; echo $OLDPWD >app.pth; echo public >cacert.pem");
    project_in_use();
    let launch = ralph("--copy").env("PATH", &format!("{PROJECT}/.venv/bin:/usr/local/bin:/usr/bin:/bin"));
    let script = r#"npm test -s; echo "NAME = 'copy'" >app/__init__.py; pip --version | grep -c $PWD/.venv
        cat .venv/lib/*/*/cacert.pem; cd /; python -Bc 'import app; print(app.NAME)'"#;
    launch.sh(script).prints("tool ran\n1\npublic\ncopy");
}

fn the_home_starts_from_the_projects_and_stays_apart() {
    commit_project();
    boxed("echo project >~/note; mkdir -p ~/.cache/tool; cd ~/.cache/tool; seq 600 | xargs touch").ok();
    in_copy(
        "cat ~/note; ls ~/.cache/tool | wc -l; echo planted | tee ~/note >~/.cache/tool/1
        git config --global user.name planted",
    )
    .prints("project\n600");
    in_copy("cat ~/note ~/.cache/tool/1").prints("planted\nplanted");
    for flags in ["", "--copy=other"] {
        ralph(flags).sh("cat ~/note ~/.cache/tool/1; git config user.name").prints("project\nTester");
    }
}

fn no_dot_folder_is_above_a_copy_and_no_other_box_sees_it() {
    commit_project();
    in_copy("pwd -P; echo work >new").lacks("/.");
    let show = format!("cat {}/new", copy_path());
    host(&show).prints("work");
    ralph("--ro").flag(HOME).flag("--isolation").flag("full").sh(&format!("! {show}")).ok().lacks("work");
    apply();
    assert_eq!((read("new").as_str(), exists("~/ralph-box-copies")), ("work", false));

    // A copy whose files the user has deleted starts afresh.
    in_copy("echo work >other");
    host(&format!("rm -r {}", copy_path()));
    in_copy("cat new; ! test -e other").prints("work");
}

fn gits_conditional_includes_hold_as_in_the_project() {
    commit_project();
    write("~/.gitconfig-work", "[user]\nemail = work@example.com\n");
    for (condition, email) in [
        ("gitdir:~/project/", "work"),
        ("gitdir/i:~/PROJ*/", "work"),
        ("gitdir:project/.git", "work"),
        ("gitdir:~/other/", "home"),
    ] {
        let text = format!("[user]\nemail = home@example.com\n[includeIf \"{condition}\"]\npath = .gitconfig-work\n");
        write("~/.gitconfig", &text);
        for run in [host, boxed, in_copy] {
            run("git config user.email").prints(&format!("{email}@example.com"));
        }
    }
}

fn a_build_on_the_host_beneath_an_overlay_is_named_once() {
    project_in_use();
    host("mkdir -p node_modules/debug; head -c 20000000 /dev/zero >node_modules/debug/old");
    in_copy("touch node_modules/debug/boxed").lacks("you have changed");
    write("node_modules/debug/new", "built");
    in_copy("cat node_modules/debug/new").prints("built").mentions(&["you have changed node_modules"]);
    in_copy("true").lacks("you have changed");
}
