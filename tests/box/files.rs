//! The four tiers of file access (`--deny`, `--ro`, `--rw` and `--auth`), the private folders and the environment.

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        the_project_is_writable_at_its_own_path,
        nothing_outside_the_grants_can_be_read,
        nothing_outside_the_grants_can_be_changed,
        system_folders_are_read_only,
        a_read_only_grant_allows_reading_and_running_only,
        rules_inside_a_read_only_folder_are_enforced,
        on_one_path_the_stricter_rule_wins,
        a_glob_grants_only_what_it_matches,
        a_link_in_the_project_opens_nothing_outside_it,
        a_grant_through_a_link_that_a_box_could_have_made_is_refused,
        a_device_can_be_granted_by_path,
        the_home_is_private_lasting_and_belongs_to_one_project,
        a_config_in_the_home_can_be_saved_by_renaming_a_sibling,
        links_left_in_the_private_home_do_not_steer_the_next_run,
        granting_the_real_home_turns_the_private_one_off,
        a_project_in_the_temporary_folder_works,
        state_is_private_to_the_user_and_follows_xdg_state_home,
        only_listed_variables_go_in,
        the_env_flag_passes_or_sets_a_variable,
    }
    [] full_only => {
        the_deepest_rule_wins,
        a_denied_path_in_the_project_can_be_neither_read_nor_moved,
        a_denied_path_that_is_missing_is_reported_and_hidden_when_it_appears,
        a_denied_path_is_hidden_however_much_of_it_was_missing,
        denying_a_folder_of_many_files_is_one_rule,
        denying_a_link_protects_its_target_whatever_it_is,
        temporary_folders_are_private_and_fresh,
    }
    [Git] full_only => {
        globs_are_anchored_at_the_project_root_from_any_subfolder,
    }
};

fn the_project_is_writable_at_its_own_path() {
    write("old", "before");
    boxed("pwd; echo after >old; mkdir d; mv old d/new").prints(PROJECT);
    assert_eq!(read("d/new"), "after");
}

fn nothing_outside_the_grants_can_be_read() {
    for path in
        ["~/notes", "~/other-project/main.c", "/home/outside/file", "/tmp/file", "/var/tmp/file", "/dev/shm/file"]
    {
        plant(&[path]);
        let cat = in_real_home(&format!("cat {path}"));
        boxed(&cat).fails().leaks_nothing();
        ralph("--ro").flag(path).sh(&cat).prints(CANARY);
    }
}

fn nothing_outside_the_grants_can_be_changed() {
    plant(&["/home/outside/file", "~/file"]);
    let before = listing("/home/outside ~/file");
    let vandal = "for f in /home/outside/file /home/tester/file; do
        chmod 777 $f || :; echo x >>$f || :; mv $f $f.moved || :; done";
    boxed(vandal).ok();
    assert_eq!(listing("/home/outside ~/file"), before);
    ralph("--rw /home/outside").sh(vandal).ok();
    assert!(exists("/home/outside/file.moved"));
}

fn system_folders_are_read_only() {
    let create = format!("touch {IN_SYSTEM}/new");
    boxed(&create).fails();
    boxed("echo >>/etc/passwd").fails();
    host(&create);
    // `test -w` writes nothing, so a faulty box can't damage the real machine. It does not consult Landlock.
    if !on_landlock() {
        boxed("for f in /usr /usr/bin /usr/bin/env /etc /etc/passwd; do test -r $f; if test -w $f; then exit 1; fi; done; test -w .").ok();
    }
}

fn a_read_only_grant_allows_reading_and_running_only() {
    write_program("~/data/tool", "echo ran");
    let before = listing("~/data");
    let mut inside = ralph("--ro ~/data").session();
    inside.sh("~/data/tool").prints("ran");
    for change in
        ["echo >>tool", "truncate -s0 tool", "chmod 777 tool", "touch tool", "rm tool", "mkdir new", "mv tool x"]
    {
        inside.sh(&format!("cd ~/data; {change}")).fails();
    }
    inside.sh("ln ~/data/tool linked; echo >>linked").fails();
    assert_eq!(listing("~/data"), before);
    ralph("--rw ../data").sh("rm ~/data/tool").ok();
    assert!(!exists("~/data/tool"));
}

fn the_deepest_rule_wins() {
    plant(&["~/a/b/c/file"]);
    write("~/a/b/c/d/file", "open");
    let flags = ["--rw ~/a", "--ro ~/a/b", "--deny ~/a/b/c", "--rw ~/a/b/c/d"];
    for order in [flags, [flags[3], flags[2], flags[1], flags[0]]] {
        let launch = ralph(&order.join(" "));
        let mut inside = launch.session();
        inside.sh("touch ~/a/new ~/a/b/c/d/new; cat ~/a/b/c/d/file").prints("open");
        inside.sh("touch ~/a/b/new").fails();
        inside.sh("cat ~/a/b/c/file").fails().leaks_nothing();
        host("rm ~/a/new ~/a/b/c/d/new");
    }
}

fn rules_inside_a_read_only_folder_are_enforced() {
    plant(&["~/a/note", "~/a/b/file"]);
    write("~/a/open", "open");
    host("mkdir ~/a/b/c");
    let mut inside = ralph("--ro ~/a --deny ~/a/note --deny ~/a/b --rw ~/a/b/c").session();
    inside.sh("cat ~/a/open; touch ~/a/b/c/new").prints("open");
    for attempt in ["cat ~/a/note", "cat ~/a/b/file", "ls ~/a/b | grep file", "touch ~/a/new"] {
        inside.sh(&in_real_home(attempt)).fails().leaks_nothing();
    }
}

fn on_one_path_the_stricter_rule_wins() {
    plant(&["~/data/file"]);
    for flags in ["--ro ~/data --rw ~/data", "--rw ~/data --ro ~/data"] {
        ralph(flags).sh("cat ~/data/file; touch ~/data/new").fails().shows(CANARY);
    }
    for flags in ["--deny ~/data --rw ~/data", "--ro ~/data --deny ~/data"] {
        ralph(flags).sh("cat /home/tester/data/file").fails().leaks_nothing();
    }
}

fn a_denied_path_in_the_project_can_be_neither_read_nor_moved() {
    plant(&["a/private/file", "a/note"]);
    let launch = ralph("--deny a/private --deny a/note");
    let mut inside = launch.session();
    for attempt in [
        "cat a/private/file",
        "cat a/note",
        "echo >a/note",
        "rm a/note",
        "mv a b",
        "mv a/private p",
        "ln a/note n; cat n",
        "chmod 777 a/note; cat a/note",
    ] {
        inside.sh(attempt).fails().leaks_nothing();
    }
    inside.sh("touch a/neighbour").ok();
    boxed("cat a/private/file a/note").prints(&CANARY.repeat(2));
}

fn a_denied_path_that_is_missing_is_reported_and_hidden_when_it_appears() {
    let launch = ralph("-q --deny later");
    let mut inside = launch.session();
    plant(&["later"]);
    within(2, "the mask", || !inside.sh("cat later").stdout.contains(CANARY));
    inside.finish().notes(&["later"]);
}

fn globs_are_anchored_at_the_project_root_from_any_subfolder() {
    write("sub/open", "open");
    commit_project();
    plant(&["top.db", "sub/near.db", "a/b/c/d/e/deep.db"]);
    let cat = format!("cd {PROJECT}; cat sub/open top.db sub/near.db a/b/c/d/e/deep.db");
    for folder in [".", "sub"] {
        ralph("").in_folder(folder).sh(&cat).ok().shows(CANARY);
        let launch = ralph("--deny **/*.db").in_folder(folder);
        launch.sh(&cat).fails().shows("open").leaks_nothing();
    }
}

fn a_glob_grants_only_what_it_matches() {
    write("~/data/a.csv", "open");
    plant(&["~/data/b.txt"]);
    ralph("--ro ~/data/*.csv").sh("cat ~/data/a.csv /home/tester/data/b.txt").fails().shows("open").leaks_nothing();
}

fn denying_a_folder_of_many_files_is_one_rule() {
    host("mkdir big; cd big; seq 50000 | xargs touch");
    let launch = ralph("--deny big");
    launch.sh("cat big/1").fails();
    launch.sh("grep -c project/big /proc/self/mountinfo").prints("1");
    assert_eq!(ralph("policy --deny big").run().ok().stdout.matches("project/big").count(), 1);
    boxed("cat big/1").ok();
}

fn a_link_in_the_project_opens_nothing_outside_it() {
    plant(&["/home/outside/file"]);
    host("ln -s /home/outside by-host");
    boxed("ln -s /home/outside by-box; cat by-host/file by-box/file").fails().leaks_nothing();
    ralph("--ro /home/outside").sh("cat by-box/file").prints(CANARY);
}

fn a_grant_through_a_link_that_a_box_could_have_made_is_refused() {
    plant(&["/home/outside/sub/file"]);
    boxed("ln -s /home/outside data").ok();
    for flags in ["--ro data", "--rw data/sub"] {
        ralph(flags).refuses(&["data"]);
    }
    host("ln -s /home/outside ~/data");
    ralph("--ro ~/data").sh("cat ~/data/sub/file").prints(CANARY);
}

fn denying_a_link_protects_its_target_whatever_it_is() {
    plant(&["file", "folder/file"]);
    host("ln -s file to-file; ln -s folder to-folder; ln -s nothing dangling; ln -s self self");
    boxed("cat file to-file folder/file to-folder/file").prints(&CANARY.repeat(4));
    let launch = ralph("--deny to-file --deny to-folder --deny dangling --deny self");
    launch.sh("cat file to-file folder/file to-folder/file").fails().leaks_nothing();
}

fn a_device_can_be_granted_by_path() {
    let (device, count) = if on_landlock() { (OTHER_DEVICE, 0) } else { (DEVICE, 3) };
    let script = format!("test -c {device}; head -c{count} <{device} >bytes; wc -c <bytes");
    boxed(&script).fails();
    ralph("--rw").flag(device).sh(&script).prints(&count.to_string());
}

fn the_home_is_private_lasting_and_belongs_to_one_project() {
    let run = boxed("echo $HOME; mkdir -p ~/.cache; echo kept >~/.cache/file; echo x >~/.bashrc");
    run.prints(&if on_landlock() { stored_home() } else { HOME.into() });
    assert!(!exists("~/.cache/file") && !exists("~/.bashrc"));
    boxed("cat ~/.cache/file").prints("kept");
    host("mkdir ~/second");
    ralph("").in_folder("~/second").sh("cat ~/.cache/file").fails();
}

fn a_config_in_the_home_can_be_saved_by_renaming_a_sibling() {
    write("~/.tool.json", "host");
    boxed("mkdir ~/.tool.lock; echo box >~/.tool.tmp; mv ~/.tool.tmp ~/.tool.json").ok();
    boxed("cat ~/.tool.json").prints("box");
    assert_eq!(read("~/.tool.json"), "host");
}

fn links_left_in_the_private_home_do_not_steer_the_next_run() {
    write("~/data/sub/file", "granted");
    boxed("ln -s /home/outside ~/data").ok();
    ralph("--ro ~/data/sub").sh("cat ~/data/sub/file").prints("granted");
    host("ls -A /home/outside").prints("");
}

fn granting_the_real_home_turns_the_private_one_off() {
    write("~/notes", "real");
    ralph("--ro ~").sh("cat ~/notes; touch ~/new").fails().shows("real");
    host("mkdir ~/folder");
    ralph("--rw ~").sh("touch ~/folder/new").ok();
    assert!(exists("~/folder/new"));
    ralph("--rw ~").sh("touch ~/new").adds_beside_secrets("~/new");
}

fn temporary_folders_are_private_and_fresh() {
    boxed(r#"for d in /tmp /dev/shm "$TMPDIR"; do cp /bin/true $d/mine; $d/mine; done"#).ok();
    assert!(!exists("/tmp/mine") && !exists("/dev/shm/mine"));
    boxed("test -e /tmp/mine || test -e /dev/shm/mine").fails();
}

fn a_project_in_the_temporary_folder_works() {
    plant(&["/tmp/neighbour"]);
    write("/tmp/work/file", "");
    ralph("").in_folder("/tmp/work").sh("touch made; cat ../neighbour").fails().leaks_nothing();
    assert!(exists("/tmp/work/made"));
}

fn state_is_private_to_the_user_and_follows_xdg_state_home() {
    ralph("").env("XDG_STATE_HOME", OUTSIDE).sh("touch ~/kept").ok();
    host("stat -c %a /home/outside/ralph-box").prints("700");
    assert!(!exists("~/.local/state"));
}

fn only_listed_variables_go_in() {
    let mut launch = ralph("");
    for name in [
        "AWS_SECRET_ACCESS_KEY",
        "GITHUB_TOKEN",
        "ANTHROPIC_API_KEY",
        "SSH_AUTH_SOCK",
        "DISPLAY",
        "HTTPS_PROXY",
        "MINE",
    ] {
        launch = launch.env(name, CANARY);
    }
    let passed = [
        ("TERM", "vt100"),
        ("COLORTERM", "truecolor"),
        ("NO_COLOR", "1"),
        ("TZ", "UTC"),
        ("LANG", "C"),
        ("LC_TIME", "C"),
        ("USER", "me"),
        ("LOGNAME", "me"),
        ("SHELL", "/bin/sh"),
    ];
    for (name, value) in passed {
        launch = launch.env(name, value);
    }
    let seen = launch.exec(&["env"]).ok().leaks_nothing().stdout;
    for (name, value) in passed.into_iter().chain([("RALPH_BOX", "1"), ("container", "ralph-box")]) {
        assert!(seen.lines().any(|line| line == format!("{name}={value}")), "{name}");
    }
}

fn the_env_flag_passes_or_sets_a_variable() {
    ralph("--env MINE --env SET=a=b --env EMPTY=")
        .env("MINE", "passed")
        .sh("echo $MINE $SET ${EMPTY+set}")
        .prints("passed a=b set");
}

fn a_denied_path_is_hidden_however_much_of_it_was_missing() {
    for (flags, top) in [("", PROJECT), ("--ro /home/outside", OUTSIDE)] {
        let [denied, open] = ["later", "open"].map(|name| format!("{top}/a/b/c/d/e/f/g/{name}"));
        let launch = ralph(&format!("{flags} --deny {denied}"));
        let mut inside = launch.session();
        // Create one level at a time, so that the launcher has to follow the path down through separate events.
        for folder in std::path::Path::new(&denied).ancestors().skip(1).take(7).collect::<Vec<_>>().iter().rev() {
            host(&format!("mkdir {}; sleep 0.05", folder.display()));
        }
        plant(&[&denied, &open]);
        eventually("the mask", || !inside.sh(&format!("cat {denied}")).stdout.contains(CANARY));
        inside.sh(&format!("cat {open}")).prints(CANARY);
        inside.finish();
    }
}
