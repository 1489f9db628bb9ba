//! `ps`, `stop`, `clean` and `allow`.

use std::os::unix::process::ExitStatusExt;

use serde_json::json;

use super::{OTHER, STATE, elsewhere, latest, logged, running};
use crate::support::mocks::HELLO;
use crate::support::*;

const FILE: &str = ".ralph-box.toml";
const FETCH: &str = "curl -fsS https://example.com";

pub fn stop_ends_this_projects_boxes_or_the_named_one() {
    ralph("stop").run().ok().shows("No box is running");
    let polite = "trap 'echo tidied; exit 7' TERM; echo ready; sleep 600 & wait";
    let ours = [ralph("").start(polite), ralph("").start(polite)];
    ours.iter().for_each(|inside| inside.wait_for_stdout("ready"));
    let mut other = elsewhere("").session();
    assert_eq!(ralph("stop").run().ok().stdout.matches("Stopped").count(), 2);
    for inside in ours {
        inside.finish().exits(7).shows("tidied").notes(&["ralph-box stop"]);
    }
    assert_eq!(count_processes("sleep 600"), 0);
    logged(json!({"event": "exit", "status": 7, "reason": "stop"}));

    ralph("stop nothing").run().refused(&["no running box is called nothing"]);
    other.sh("true").ok();
    let listed = ralph("ps").run().ok().stdout;
    let run = listed.lines().nth(1).unwrap().split(' ').next().unwrap();
    ralph("stop").flag(run).run().prints(&format!("Stopped {run}"));
    assert_eq!(other.running.finish().status.signal(), Some(Signal::TERM.as_raw()));
}

pub fn stop_kills_a_command_that_ignores_it() {
    let inside = ralph("").start("trap '' TERM; echo ready; sleep 600");
    inside.wait_for_stdout("ready");
    ralph("stop").run().ok().shows("Stopped");
    assert_eq!(count_processes("sleep 600"), 0);
    assert!(!inside.finish().status.success());
    logged(json!({"event": "exit", "reason": "stop"}));
}

pub fn a_suspended_box_is_listed_and_a_killed_one_is_not() {
    // A long folder name gives the control socket the longest name that it can have.
    let folder = format!("~/{}", "a".repeat(60));
    write(&format!("{folder}/file"), "");
    let inside = running(ralph("").in_folder(&folder));
    inside.running.signal(Signal::STOP);
    ralph("ps").run().ok().shows("(suspended)");
    inside.running.signal(Signal::KILL);
    inside.running.finish();
    eventually("an empty list", || ralph("ps").run().ok().stdout.lines().count() == 1);
}

pub fn clean_removes_old_logs_and_keeps_the_rest() {
    boxed("echo kept >~/file").ok();
    let (_, old) = latest();
    let second_part = old.replace(".jsonl", ".1.jsonl");
    boxed("true").ok();
    let (_, recent) = latest();
    let inside = running(ralph(""));
    let (_, live) = latest();
    let checkpoint = stored_home().replace("/home/tester/", "~/").replace("/home", "/checkpoints/one");
    write(&checkpoint, "");
    host(&format!("touch -d '8 days ago' {old} {second_part} {live} {checkpoint}; touch -d '6 days ago' {recent}"));
    ralph("clean").run().ok().shows("old logs: 1;");
    assert_eq!(
        [old, second_part, recent, live, checkpoint].map(|path| exists(&path)),
        [false, false, true, true, true]
    );
    inside.finish();
    boxed("cat ~/file").prints("kept");
}

pub fn clean_removes_a_dead_runs_leftovers_but_its_files_must_still_be_trusted() {
    running(elsewhere("")).crash_after("touch $TMPDIR/left");
    host(&format!("rm -r {OTHER}"));
    running(ralph("")).crash_after("touch .envrc $TMPDIR/left");
    eventually("the boxes' end", || count_launchers() == 0);
    host(&format!("touch -d '1 minute ago' {STATE}/live/*"));
    ralph("clean").run().ok();
    host(&format!("cd {STATE}; find . -name left -o -path './live/*'; ls runs/*.json | wc -l")).prints("1");
    ralph("clean --all").run().ok();
    ralph("").refuses(&[".envrc", "ralph-box trust"]);
}

pub fn clean_all_empties_every_project_but_a_running_one() {
    plant(&["~/precious/file"]);
    let fill = "echo kept >~/file; mkdir -p ~/shut/in; chmod 0 ~/shut; ln -s /home/tester/precious ~/link";
    elsewhere("").sh(fill).ok();
    boxed(fill).ok();
    let (_, log) = latest();
    host(&format!("for p in {STATE}/projects/*; do mkdir -p $p/checkpoints; touch $p/checkpoints/one; done"));
    let mut inside = running(ralph(""));
    ralph("clean --all").run().ok().shows("Kept project-").shows("Emptied");
    host(&format!("ls -A {STATE}/projects/other-*; ls {log} {STATE}/projects/project-*/checkpoints/one >/dev/null"))
        .prints("");
    inside.sh("cat ~/file").prints("kept");
    inside.finish();
    ralph("clean --all").run().ok().lacks("other-");
    host(&format!("find {STATE}/projects -mindepth 2")).prints("");
    assert_eq!(read("~/precious/file"), CANARY);
    boxed("test ! -e ~/file").ok();
}

pub fn save_keeps_the_files_text_and_trusts_nothing_unread() {
    ralph("allow example.com").run().exits(1).shows("ralph-box allow --save example.com");
    let inside = running(ralph(""));
    ralph("allow 127.0.0.1:5432").run().exits(1).shows("--host-port 5432");
    inside.finish();
    ralph("allow --save https://example.com/x").run().refused(&["example.com"]);
    assert!(!exists(FILE));
    let text = "# mine\n[network]\nallow = [\"example.org\"] # why";
    write(FILE, text);
    ralph("allow --save example.com").run().refused(&["ralph-box trust"]);
    assert_eq!(read(FILE), text);
    ralph("trust").run().ok();
    ralph("allow --save example.com").run().ok().shows("Saved");
    ralph("allow --save example.com").run().ok().shows("already");
    assert_eq!(read(FILE), text.replace(r#"org""#, r#"org", "example.com""#));
    ralph("why example.com").run().ok();
}

pub fn ps_shows_time_memory_and_refusals() {
    let script = "curl -s http://a.test http://b.test http://a.test; sleep 1
        python3 -c 'held = b\"x\" * (100 << 20); print(\"ready\", flush=True); input()' || true";
    let inside = ralph("").start(script);
    let other = elsewhere("").session();
    inside.wait_for_stdout("ready");
    let listed = ralph("ps").run().ok().stdout;
    let rows: Vec<Vec<&str>> = listed.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(rows[0], ["RUN", "TIME", "MEMORY", "NET-REFUSALS", "FOLDER", "COMMAND"]);
    let figure = |cell: &str, unit| cell.strip_suffix(unit).unwrap().parse::<u32>().unwrap();
    assert_eq!([rows[1][0], rows[1][3], rows[1][4], rows[1][5]], [&latest().0, "3", PROJECT, "sh"]);
    assert!(figure(rows[1][1], "s") >= 1 && (100..150).contains(&figure(rows[1][2], "MiB")));
    assert!(figure(rows[2][2], "MiB") < 50 && rows[2][3..5] == ["0", "/home/tester/other"]);
    inside.finish().ok();
    other.finish();
    assert_eq!(ralph("ps").run().ok().stdout.lines().count(), 1);
}

pub fn allow_reaches_this_projects_running_boxes_only() {
    let mut ours = [running(ralph("")), running(ralph("--allow example.org"))];
    let mut other = elsewhere("").session();
    ours.iter_mut().for_each(|inside| drop(inside.sh(FETCH).fails()));
    assert_eq!(ralph("allow example.com").run().ok().stdout.matches("Allowed example.com").count(), 2);
    for inside in &mut ours {
        inside.sh(FETCH).prints(HELLO);
        inside.sh("curl -fsS https://www.example.com").fails();
        if !on_landlock() {
            inside.sh(&format!("{FETCH} --noproxy '*'")).prints(HELLO);
        }
    }
    logged(json!({"event": "allow", "rule": "example.com"}));
    other.sh(FETCH).fails();
    boxed(FETCH).fails();
}

pub fn save_reaches_the_running_box_and_later_ones() {
    // First the file is new to the running box, and then it is a guarded one.
    for name in ["example.com", "example.org"] {
        let (mut inside, fetch) = (running(ralph("")), format!("curl -fsS https://{name}"));
        inside.sh(&fetch).fails();
        ralph("allow --save").flag(name).run().ok().shows("Saved").shows("Allowed");
        inside.sh(&fetch).ok();
        inside.finish().lacks("quarantined").lacks("put back");
        boxed(&fetch).ok();
    }
    // Saving the file must not let the box change it.
    let mut inside = running(ralph(""));
    ralph("allow --save www.example.com").run().ok();
    let saved = read(FILE);
    inside.sh(&format!("sleep 1; echo '# changed' >>{FILE} || true")).ok();
    inside.finish();
    assert_eq!(read(FILE), saved);
}

pub fn allow_overrides_neither_a_block_nor_the_ceiling() {
    let managed = |flags| ralph(flags).managed("ceiling.hosts = ['example.com', '*.example.com']");
    let mut inside = running(managed("--block cdn.example.com"));
    for flags in ["allow example.org", "allow --save example.org", "allow *"] {
        managed(flags).run().refused(&["managed.toml"]);
    }
    assert!(!exists(FILE));
    // The launcher checks for itself, whatever the caller sees in /etc.
    ralph("allow example.org").run().exits(1).shows("managed.toml");
    managed("allow cdn.example.com").run().exits(1).shows("--block cdn.example.com");
    managed("allow *.example.com").run().ok();
    inside.sh("curl -fsS https://example.org || curl -fsS https://cdn.example.com").fails();
    mocks::saw_nothing();
    inside.sh("curl -fsS https://www.example.com").ok();
    inside.finish();

    let mut offline = running(ralph("--policy offline"));
    ralph("allow example.com").run().exits(1).shows("offline");
    offline.sh(FETCH).fails();
}

pub fn a_box_cannot_allow_itself_a_host() {
    let mut inside = running(ralph(&format!("--rw ~ --ro {BINARY}")));
    for words in ["allow example.com", "allow --save example.com", "stop", "ps", "log", "clean --all"] {
        inside.sh(&format!("{BINARY} {words}")).exits(125).shows("inside a box");
    }
    for words in ["allow example.com", "allow --save example.com"] {
        assert!(!inside.sh(&format!("env -u RALPH_BOX {BINARY} {words}")).lacks("Allowed").status.success());
    }
    let ask = format!(
        r#"cd {STATE}/live; python3 -c 'import socket; s = socket.socket(socket.AF_UNIX); s.connect("{}")
s.send(b"{{\"Allow\": \"example.com\"}}"); s.shutdown(1); print(s.recv(99).decode())'"#,
        host(&format!("ls {STATE}/live | head -1")).stdout.trim()
    );
    inside.sh(&ask).fails();
    inside.sh(FETCH).fails();
    mocks::saw_nothing();
    host(&ask).shows("Done");
    inside.sh(FETCH).prints(HELLO);
}
