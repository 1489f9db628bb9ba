//! A fresh copy has the dependencies and the build output of the project.

use super::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        work_among_ignored_files_is_not_overlooked,
        the_home_starts_from_the_projects_and_stays_apart,
    }
    [Git] full_only => {
        a_large_ignored_folder_takes_no_room_and_is_the_boxs_own,
        an_overlaid_folder_can_be_removed_moved_and_made_again,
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
