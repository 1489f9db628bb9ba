//! Answering a running box from another terminal: `--ask`, `allow`, and what the agent is told.

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Curl, Hosts] => {
        with_ask_a_connection_waits_for_allow,
        an_unanswered_question_is_a_refusal_and_is_not_asked_again,
        the_agent_can_read_what_was_refused_and_telemetry_is_quiet,
        ports_can_be_opened_during_a_run,
    }
};

fn offers() -> String {
    ralph("allow").run().stdout
}

fn with_ask_a_connection_waits_for_allow() {
    ralph("allow").run().exits(1).shows("No box");
    let direct = if on_landlock() { "" } else { "--noproxy '*'" };
    let script = format!(
        "! curl -fs https://example.org && ! curl -fs http://{} && curl -fsS https://example.com && curl -fsS {direct} https://www.example.com; read end",
        mocks::PUBLIC
    );
    let mut running = ralph("--ask --block example.org").start(&script);
    for name in ["example.com", "www.example.com"] {
        running.wait_for_notice(&[&format!(": {name}:443 waits"), &format!("ralph-box allow {name}")]);
        assert!(offers().contains(&format!("{name}:443 waits")) && !offers().contains("example.org"));
        mocks::never_saw(&format!("GET {name}"));
        ralph(&format!("allow {name}")).run().ok();
        running.wait_for_stdout(&format!("hello from {name}"));
    }
    assert!(offers().contains("Nothing waits"));
    ralph("why example.com").run().exits(1).shows("running boxes");
    running.send_line("");
    running.finish().ok();
}

fn an_unanswered_question_is_a_refusal_and_is_not_asked_again() {
    let running =
        ralph("--ask").start("curl -fs https://example.com || curl -fs -m 20 https://example.com || echo status=$?");
    within(90, "the refusal", || running.stdout().contains("status="));
    running.finish().lacks("status=28").lacks("status=0").notes(&["refused example.com"]);
    mocks::saw_nothing();
}

fn the_agent_can_read_what_was_refused_and_telemetry_is_quiet() {
    let mut inside = ralph("--profile claude --ask").session();
    inside.sh("curl -fs -m 20 https://logs.datadoghq.com || echo status=$?").shows("status=").lacks("status=28");
    inside.sh("curl -fs -m 20 https://github.com || echo status=$?").shows("status=").lacks("status=28");
    eventually("a question", || inside.sh("curl -fs -m 1 https://github.com || echo status=$?").stdout.contains("=28"));
    inside.finish().notes(&["github.com:443 waits"]).lacks("datadoghq.com:443");
    ralph("log").run().shows("logs.datadoghq.com");

    let mut inside = ralph("--profile claude").session();
    inside.sh("curl -s http://example.org").shows("ralph-box allow example.org");
    inside.sh("$BROWSER file:///etc/passwd; $BROWSER https://example.com/login").ok();
    eventually("the notice", || inside.sh("cat $RALPH_BOX_NOTICES").stdout.contains("ralph-box allow example.org"));
    assert!(offers().contains("open https://example.com/login") && !offers().contains("passwd"));
    inside.finish();
    host("find ~/.local/state -name 'ralph-box-notices-*'").prints("");
}

fn ports_can_be_opened_during_a_run() {
    let serve = |port| format!("python3 -m http.server -b 127.0.0.1 {port} >/dev/null 2>&1 &");
    let reaches = |port| host(&format!("curl -so /dev/null localhost:{port} && echo yes || :")).stdout == "yes\n";
    if on_landlock() {
        ralph("--publish 8081:8080").refuses(&["needs full isolation"]);
        let inside = ralph("").session();
        ralph("allow --publish 8080").run().exits(1).shows("only when it starts");
        return drop(inside.finish());
    }
    let mut inside = ralph("--publish 8081:8080 --block 127.0.0.1:9001").session();
    inside.sh(&format!("{} {}", serve(8080), serve(3000))).ok();
    eventually("the published port", || reaches(8081));
    eventually("the offer", || offers().contains("allow --publish 3000"));
    assert!(!reaches(3000) && !reaches(8080) && !offers().contains("8080"));
    ralph("allow --publish 8081:3000").run().exits(1).shows("cannot listen on port 8081");
    ralph("allow --publish 3001:3000").run().ok();
    assert!(reaches(3001) && !offers().contains("3000"));

    host(&serve(9000));
    eventually("the host's server", || reaches(9000));
    inside.sh("curl -so /dev/null localhost:9000").fails();
    ralph("allow --host-port 9000").run().ok();
    inside.sh("curl -so /dev/null localhost:9000").ok();
    ralph("allow --host-port 9001").run().exits(1).shows("--block");
    ralph("allow --host-port 3000").run().exits(1).shows("cannot open port 3000");
    inside.finish();
}
