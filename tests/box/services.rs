//! `[services]`, and what `init` writes for it and for `[setup]`.

use std::net::{TcpListener, TcpStream};
use std::os::unix::process::ExitStatusExt;

use crate::stacks::publish;
use crate::support::*;

const FILE: &str = ".ralph-box.toml";
const REDIS: &str = "[services.cache]\nport = 6379\nrun = 'redis-server --port 6379 --dir $TMPDIR'\n";

pub const TESTS: &[Group] = tests! {
    [] => {
        the_setup_and_services_tables_need_trust,
        bad_tables_are_refused,
        a_service_that_dies_gives_125_and_its_last_lines,
        a_service_that_never_answers_gives_125_and_its_last_lines,
        a_port_that_is_not_the_services_own_is_refused,
        init_suggests_a_service_only_for_a_client_in_the_manifest,
    }
    [Program("redis-server"), Git, Python] => {
        streams_status_and_signals_stay_the_commands,
        the_command_waits_for_the_port_and_for_ready,
        a_service_is_confined_and_ends_with_the_box,
        a_later_death_is_reported_and_the_command_goes_on,
        a_services_log_stays_small,
        the_projects_service_replaces_the_users_and_runs_in_the_folder_of_its_file,
        ctrl_c_spares_the_services,
        each_iteration_and_check_gets_fresh_services_and_the_setup_none,
    }
    [Program("redis-server"), Program("pg_ctlcluster")] full_only => {
        two_boxes_run_the_suggested_redis_and_postgres_on_the_same_ports,
    }
    [Hosts, Program("npm")] => {
        learnt_hosts_are_for_the_setup_alone,
    }
};

#[track_caller]
pub fn configure(text: &str) {
    write(FILE, text);
    ralph("trust").run().ok();
}

#[track_caller]
fn fails_to_start(flags: &str, words: &[&str]) -> Outcome {
    let run = ralph(flags).exec(&["echo", "ran"]).exits(125).notes(words);
    assert_eq!(run.stdout, "");
    run
}

fn the_setup_and_services_tables_need_trust() {
    for (text, key) in [
        ("[setup]\nrun = 'touch made'", "setup.run"),
        ("[services.a]\nrun = 'touch made; exit 1'\nport = 4000", "services.a"),
    ] {
        write(FILE, text);
        ralph("").refuses(&[key, "ralph-box trust"]);
        assert!(!exists("made"));
        ralph("trust").run().ok().shows("touch made");
        ralph("").exec(&["true"]).lacks("ralph-box trust");
        assert_eq!(exists("made"), key == "services.a");
        write(FILE, &text.replace("made", "other"));
        ralph("").refuses(&[key, "ralph-box trust"]);
    }
}

fn bad_tables_are_refused() {
    for (text, word) in [
        ("[setup]\nrun = ' '", "shell command"),
        ("[services.a]\nrun = ''\nport = 1", "shell command"),
        ("[services.a]\nrun = 'a'", "port"),
        ("[services.a]\nrun = 'a'\nport = 0", "port"),
        ("[services.a]\nrun = 'a'\nport = 1\ntimeout = '0s'", "timeout"),
    ] {
        write(FILE, text);
        ralph("").refuses(&[FILE, word]);
    }
}

fn a_service_that_dies_gives_125_and_its_last_lines() {
    configure(
        r#"services.a = { run = 'sleep 600', port = 4000 }
        services.b = { run = 'seq 100 150; printf "no \033[2Jdisk" >&2; sleep 600 & exit 3', port = 4001 }"#,
    );
    let run = fails_to_start("", &["service b ended", "status: 3"]).notes(&["b: 150"]).notes(&["b: no", "disk"]);
    run.lacks("b: 100").lacks("\x1b");
    assert_eq!(count_processes("sleep 600"), 0);
}

fn a_service_that_never_answers_gives_125_and_its_last_lines() {
    let seconds = time_limit(2).as_secs();
    configure(&format!("services.a = {{ run = 'echo waiting; sleep 600', port = 4000, timeout = '{seconds}s' }}"));
    fails_to_start("", &["service a did not answer on port 4000", "`timeout`"]).notes(&["a: waiting"]);
}

/// Asserts that the run says why a service can't start, and how to go without it, and nothing else.
#[track_caller]
pub fn assert_refused(launch: &Launch, words: &[&str]) {
    let run = launch.exec(&["echo", "ran"]).exits(125).notes(words).notes(&["--no-service"]);
    assert_eq!((run.stdout.as_str(), run.stderr.lines().count()), ("", 2));
}

fn a_port_that_is_not_the_services_own_is_refused() {
    let one = "services.a = { run = 'touch made; exit 1', port = 4000 }\n";
    configure(&format!("{one}services.b = {{ run = 'true', port = 4000 }}"));
    assert_refused(&ralph(""), &["service b", "port 4000", "another service"]);
    configure(one);
    let _hosts = TcpListener::bind("127.0.0.1:4000").unwrap();
    assert_refused(&ralph("--host-port 4000"), &["the service a", "port 4000"]);
    assert!(!exists("made"));
    fails_to_start("", &[if on_landlock() { "private loopback" } else { "service a ended" }]);
    assert_eq!(exists("made"), !on_landlock());
}

fn streams_status_and_signals_stay_the_commands() {
    configure(&REDIS.replace("'redis", "'cat; echo out; echo err >&2; redis"));
    let script = "cat; redis-cli ping; env | grep SERVICES; echo mine >&2; exit 7";
    let run = ralph("").under_shell(r#"echo input | "$@""#).exec(&["sh", "-c", script]).exits(7);
    assert_eq!((&*run.stdout, &*run.stderr), ("input\nPONG\n", "mine\n"));
    ralph("")
        .exec(&["python3", "-c", "import os\ntry: os.wait()\nexcept ChildProcessError: print('none')"])
        .prints("none");
    ralph("").exec(&["no-such-program"]).exits(127).notes(&["no-such-program", "not found"]);
    ralph("").exec(&["./.ralph-box.toml"]).exits(126);

    let running = ralph("").start("exec sleep 600");
    running.signal(Signal::TERM);
    assert_eq!(running.finish().status.signal(), Some(libc::SIGTERM));
    // The reader sees the output close while the box runs.
    let reader = ralph("").under_shell(r#""$@" | { cat; touch closed; }"#);
    reader.exec(&["sh", "-c", "exec >&-; until test -e closed; do sleep 0.1; done"]).ok();
}

fn the_command_waits_for_the_port_and_for_ready() {
    configure(&REDIS.replace("'redis-server", "'sleep 1; redis-server --daemonize yes --pidfile $TMPDIR/pid"));
    boxed("redis-cli ping").prints("PONG");
    let late = REDIS.replace("'redis", "'(sleep 1; touch $TMPDIR/up) & redis");
    configure(&format!("{late}ready = 'echo probe; test -e $TMPDIR/up'"));
    boxed("test -e $TMPDIR/up").prints("");
    configure(&format!("{REDIS}ready = 'echo stuck; sleep 600'\ntimeout = '{}s'", time_limit(3).as_secs()));
    fails_to_start("", &["service cache", "`ready`"]).notes(&["cache: stuck"]);
}

fn a_service_is_confined_and_ends_with_the_box() {
    plant(&["/home/outside/secret"]);
    configure("services.a = { port = 6379, run = 'cat /home/outside/secret; sleep 98765 & redis-server' }");
    let show = "cat $TMPDIR/service-6379.log";
    boxed(show).ok().shows("Redis").leaks_nothing();
    ralph("--ro /home/outside").sh(show).ok().shows(CANARY);
    assert_eq!(count_processes("sleep 98765"), 0);
    let running = ralph("").start("sleep 600");
    eventually("the service's child", || count_processes("sleep 98765") == 1);
    running.signal(Signal::KILL);
    eventually("the service's end", || count_processes("sleep 98765") + count_launchers() == 0);
}

fn a_later_death_is_reported_and_the_command_goes_on() {
    configure(&REDIS.replace("$TMPDIR'", "$TMPDIR; echo gone; exit 9'"));
    let mut running = ralph("").start("redis-cli shutdown nosave; read -r line; echo on");
    running.wait_for_stderr("cache: gone");
    running.send_line("");
    running.finish().ok().shows("on").notes(&["service cache ended", "status: 9"]);
}

fn a_services_log_stays_small() {
    configure(&REDIS.replace("'redis", "'yes | head -c 30M; redis"));
    let size: u64 = boxed("wc -c <$TMPDIR/service-6379.log").ok().stdout.trim().parse().unwrap();
    assert!((1..2 << 20).contains(&size), "{size}");
}

fn the_projects_service_replaces_the_users_and_runs_in_the_folder_of_its_file() {
    write("~/.config/ralph-box/config.toml", "services.cache = { run = 'exit 1', port = 6379 }");
    fails_to_start("", &["service cache ended"]);
    write_program("serve", "exec redis-server --dir $TMPDIR");
    host("git init -q; mkdir sub");
    configure("services.cache = { run = './serve', port = 6379 }");
    ralph("").in_folder("sub").sh("redis-cli ping; pwd").prints(&format!("PONG\n{PROJECT}/sub"));
}

fn ctrl_c_spares_the_services() {
    configure(REDIS);
    let script = "import os, pty, sys
pid, terminal = pty.fork()
if not pid: os.execvp(sys.argv[1], sys.argv[1:])
seen = b''
while b'waiting' not in seen: seen += os.read(terminal, 99)
os.write(terminal, b'\\x03')
os.waitpid(pid, 0)";
    let command = "trap 'sleep 1; redis-cli --raw ping >answer; exit' INT; echo waiting; while :; do sleep 1; done";
    ralph("").under(&["python3", "-c", script]).exec(&["sh", "-c", command]).ok();
    assert_eq!(read("answer"), "PONG");
}

fn each_iteration_and_check_gets_fresh_services_and_the_setup_none() {
    write("PROMPT.md", "work");
    configure(&format!("{REDIS}[setup]\nrun = 'redis-cli ping || echo setup >>seen'"));
    commit_project();
    let agent = "echo agent $(redis-cli incr n) >>seen; [ $(wc -l <seen) = 2 ] || echo DONE";
    let launch = ralph("loop --until DONE --check").flag("echo check $(redis-cli incr n) >>seen");
    launch.exec(&["sh", "-c", agent]).ok();
    assert_eq!(read("seen"), "setup\nagent 1\nagent 1\ncheck 1");
}

/// What `init` writes for a project with only this file.
#[track_caller]
fn init_with(manifest: &str, text: &str) -> String {
    host("rm -f ./* .ralph-box.toml");
    write(manifest, text);
    ralph("init").run().ok();
    read(FILE)
}

fn init_suggests_a_service_only_for_a_client_in_the_manifest() {
    for (manifest, postgres, redis) in [
        ("package.json", r#""pg": "^8""#, r#""ioredis": "5""#),
        ("requirements.txt", "psycopg2-binary==2.9", "Redis[hiredis]>=5"),
        ("Cargo.toml", r#"sqlx = { features = ["postgres"] }"#, r#"redis = "1""#),
        ("go.mod", "github.com/jackc/pgx/v5 v5.7.0", "github.com/redis/go-redis/v9 v9.7.0"),
        ("Gemfile", "gem 'pg'", "gem 'sidekiq'"),
        ("pom.xml", "<artifactId>postgresql</artifactId>", "<artifactId>jedis</artifactId>"),
        ("mix.exs", r#"{:postgrex, "~> 0.19"}"#, r#"{:redix, "~> 1.5"}"#),
    ] {
        for (text, expected) in [(postgres, [true, false]), (redis, [false, true]), ("jpg redistribute", [false; 2])] {
            let file = init_with(manifest, text);
            assert_eq!(
                ["postgres", "redis"].map(|name| file.contains(&format!("\n# [services.{name}]"))),
                expected,
                "{text}"
            );
        }
    }
    host("rm .ralph-box.toml; touch package.json package-lock.json; rm mix.exs; touch Cargo.toml");
    ralph("init").run().ok();
    ralph("trust").run().ok().shows(r#"setup.run = "npm ci && cargo fetch""#);
}

/// Turns on the PostgreSQL and Redis services that `init` suggests. Returns a launch, and the table of Redis alone.
pub fn with_suggested_services() -> (Launch, String) {
    let file = init_with("Gemfile", "gem 'pg'\ngem 'redis'");
    let (start, suggested) = file.split_at(file.find("\n# [services.").unwrap());
    let uncommented = suggested.replace("\n# ", "\n");
    configure(&format!("{start}{uncommented}"));
    // Debian keeps `initdb` outside these folders, so the suggested command has to find it.
    let launch = ralph("").env("PATH", "/usr/bin:/bin");
    (launch, uncommented[uncommented.find("[services.redis]").unwrap()..].into())
}

fn two_boxes_run_the_suggested_redis_and_postgres_on_the_same_ports() {
    let (launch, redis_alone) = with_suggested_services();
    let has_postgres = host("id -u").stdout.trim() != "0";
    if !has_postgres {
        let run = launch.exec(&["echo", "ran"]).exits(125).notes(&["service postgres ended"]);
        run.notes(&["cannot be run as root"]);
        configure(&redis_alone);
    }
    let mut boxes = [(launch.session(), "one"), (launch.session(), "two")];
    let sql = |text: &str| format!(r#"psql postgres://postgres@localhost -qtc "{text}""#);
    for (session, name) in &mut boxes {
        session.sh(&format!("redis-cli set name {name}")).prints("OK");
        if has_postgres {
            session.sh(&sql(&format!("create table t as select '{name}'"))).ok();
        }
    }
    assert!([5432, 6379].iter().all(|&port| TcpStream::connect(("127.0.0.1", port)).is_err()));
    for (mut session, name) in boxes {
        session.sh("redis-cli get name").prints(name);
        if has_postgres {
            session.sh(&sql("table t")).prints(name);
        }
        session.finish();
    }
    assert_eq!(host("ls -A").stdout, ".ralph-box.toml\nGemfile\n");
}

fn learnt_hosts_are_for_the_setup_alone() {
    publish("npm", "cdn.example.com");
    write("~/.npmrc", "registry=https://registry.example.com/files/npm/");
    write(".npmrc", &format!("audit=false\ncafile={}", mocks::CA));
    write("package.json", r#"{"dependencies": {"greeting": "1"}}"#);
    ralph("init --learn").run().ok();
    let trusted = ralph("trust").run().ok().stdout;
    assert!(trusted.lines().any(|line| line.contains("setup.allow") && line.contains("cdn.example.com")));
    ralph("why cdn.example.com").run().exits(1);
}
