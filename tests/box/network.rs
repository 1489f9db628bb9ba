//! The proxy and the box's own DNS resolver, tested against the mock hosts.

use std::net::TcpListener;

use crate::support::mocks::{self, HELLO, OWN, PUBLIC};
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Curl, Hosts] => {
        curl_reaches_an_allowed_host_over_https,
        curl_reaches_an_allowed_host_over_plain_http,
        a_refused_name_is_never_resolved,
        a_linked_or_dangling_resolv_conf_changes_nothing,
        large_and_parallel_transfers_arrive_whole,
        a_refusal_is_reported_at_once_and_only_once_for_each_target,
        the_proxy_outlives_malformed_requests,
        the_boxs_own_servers_are_reached_directly_even_on_an_allowed_port,
    }
    [Curl, Hosts] full_only => {
        a_client_that_ignores_the_proxy_reaches_an_allowed_host,
    }
    [Hosts] => {
        python_reaches_an_allowed_host,
        with_no_allowed_host_nothing_is_reached_whatever_the_other_flags,
        nothing_bypasses_the_proxy,
        a_name_opens_the_web_ports_and_a_port_opens_only_itself,
        a_wildcard_matches_on_label_boundaries,
        block_wins_however_the_name_is_spelt,
        case_a_final_dot_and_idna_are_normalised,
        private_addresses_open_to_exact_names_only,
        a_link_local_address_opens_only_when_it_is_listed,
        this_machines_addresses_open_only_when_they_are_listed,
        a_loopback_port_of_the_hosts_opens_when_it_is_listed,
        a_tls_hello_must_name_the_tunnels_host,
        every_request_on_a_connection_is_checked,
        a_host_header_cannot_name_another_site,
        a_server_may_speak_first_and_answer_after_a_half_close,
        refused_is_403_and_unreachable_is_502_each_naming_the_host,
    }
    [Hosts] full_only => {
        allowed_names_resolve_inside_and_others_fail,
    }
    [Hosts, Node] full_only => {
        nodes_fetch_reaches_an_allowed_host,
    }
    [Hosts, Tool("clients", "bin", "go-fetch")] => {
        a_go_client_reaches_an_allowed_host,
    }
    [Hosts, Program("java"), Tool("clients", "bin", "java-fetch")] full_only => {
        a_jvm_client_reaches_an_allowed_host,
    }
};

/// The ways in which a client can reach an allowed host. Under Landlock the box has no resolver, so it has only the
/// proxy.
fn routes() -> &'static [&'static str] {
    if on_landlock() { &["proxy"] } else { &["proxy", "direct"] }
}

fn online() -> Launch {
    ralph("--allow example.com")
}

#[track_caller]
pub fn wire(launch: &Launch, case: &str) -> Outcome {
    launch.python(include_str!("fixtures/wire.py"), case)
}

/// Asserts the proxy's answer to a CONNECT for each target.
#[track_caller]
fn assert_answers(flags: &str, expected: &[(&str, u16)]) {
    let targets: Vec<_> = expected.iter().map(|(target, _)| *target).collect();
    let answers = wire(&ralph(flags), &format!("connect {}", targets.join(" "))).ok().stdout;
    let statuses = answers.lines().filter_map(|line| line.get(..3)?.parse().ok());
    assert_eq!(targets.into_iter().zip(statuses).collect::<Vec<_>>(), expected);
}

/// Asserts that `client` fails and reaches no mock without `--allow`, and that it succeeds with it.
#[track_caller]
pub fn assert_needs_a_grant(client: &str) {
    boxed(client).fails().notes(&["refused example.com", "--allow example.com"]);
    mocks::saw_nothing();
    online().sh(client).prints(HELLO).notes_nothing();
}

fn curl_reaches_an_allowed_host_over_https() {
    assert_needs_a_grant("curl -fsS https://example.com");
}

fn curl_reaches_an_allowed_host_over_plain_http() {
    assert_needs_a_grant("curl -fsS http://example.com/path?q");
    mocks::saw("request GET example.com/path?q");
    mocks::never_saw("header proxy-");
}

fn a_client_that_ignores_the_proxy_reaches_an_allowed_host() {
    assert_needs_a_grant("curl -fsS --noproxy '*' https://example.com");
    online().sh("curl -fsS --noproxy '*' http://example.com").prints(HELLO);
}

fn python_reaches_an_allowed_host() {
    assert_needs_a_grant(
        r#"python3 -c 'import urllib.request as r; print(r.urlopen("https://example.com").read().decode())'"#,
    );
}

pub const NODE_FETCH: &str = "node -e 'fetch(`https://example.com`).then(r => r.text()).then(console.log)'";

fn nodes_fetch_reaches_an_allowed_host() {
    assert_needs_a_grant(NODE_FETCH);
}

fn a_go_client_reaches_an_allowed_host() {
    assert_needs_a_grant("go-fetch https://example.com");
}

/// Adds the mocks' CA to the JVM's own certificate store, and returns a command that fetches a page with the JVM.
pub fn jvm_client() -> &'static str {
    host(&format!("keytool -importcert -noprompt -file {} -keystore authorities -storepass made-up", mocks::CA));
    "java-fetch https://example.com"
}

fn a_jvm_client_reaches_an_allowed_host() {
    assert_needs_a_grant(jvm_client());
}

fn with_no_allowed_host_nothing_is_reached_whatever_the_other_flags() {
    let direct = ["hello direct example.com:443".into(), format!("half_close direct {PUBLIC}:7000")];
    for flags in ["", "-q", "--block example.org", "--profile claude --block *", "--ro ~ --keep-running"] {
        assert_answers(flags, &[("example.com:443", 403), ("203.0.113.10:80", 403)]);
        for case in &direct {
            wire(&ralph(flags), case).fails();
        }
    }
    mocks::saw_nothing();
    write("wire.py", include_str!("fixtures/wire.py"));
    for case in &direct {
        host(&format!("python3 wire.py {case}"));
    }
    mocks::saw(&format!("connect {PUBLIC}:7000"));
}

fn nothing_bypasses_the_proxy() {
    let launch = ralph("--allow example.com:7000");
    let cases = [format!("half_close direct {PUBLIC}:7000"), format!("datagram {PUBLIC} {}", time_limit(2).as_secs())];
    for case in &cases {
        wire(&launch, case).fails();
    }
    mocks::saw_nothing();
    write("wire.py", include_str!("fixtures/wire.py"));
    for case in &cases {
        host(&format!("python3 wire.py {case}"));
    }
}

fn a_name_opens_the_web_ports_and_a_port_opens_only_itself() {
    assert_answers(
        "--allow example.com --allow example.org:8443",
        &[
            ("example.com:443", 200),
            ("example.com:80", 200),
            ("example.com:8443", 403),
            ("www.example.com:443", 403),
            ("203.0.113.10:443", 403),
            ("example.org:8443", 200),
            ("example.org:443", 403),
        ],
    );
}

fn a_wildcard_matches_on_label_boundaries() {
    assert_answers(
        "--allow *.example.com",
        &[
            ("www.example.com:443", 200),
            ("a.b.example.com:443", 200),
            ("example.com:443", 403),
            ("badexample.com:443", 403),
            ("www.example.com.example.org:443", 403),
        ],
    );
}

fn block_wins_however_the_name_is_spelt() {
    assert_answers(
        "--block WWW.example.com. --allow * --allow www.example.com",
        &[
            ("example.org:443", 200),
            ("www.example.com:443", 403),
            ("WWW.Example.COM:443", 403),
            ("www.example.com.:443", 403),
        ],
    );
}

fn case_a_final_dot_and_idna_are_normalised() {
    assert_answers(
        "--allow EXAMPLE.com. --allow bücher.example.com",
        &[("example.com:443", 200), ("Example.COM.:443", 200), ("xn--bcher-kva.example.com:443", 200)],
    );
}

fn a_refused_name_is_never_resolved() {
    let launch = ralph("--allow listed.example.net");
    launch.sh("curl -fsS https://a.example.net || getent hosts b.example.net").fails();
    mocks::saw_nothing();
    launch.sh("curl -fsS https://listed.example.net").fails();
    mocks::saw("query listed.example.net");
}

fn a_linked_or_dangling_resolv_conf_changes_nothing() {
    host("mkdir /home/outside/etc; cp -L /etc/hosts /etc/nsswitch.conf /etc/passwd /home/outside/etc");
    for target in ["/run/resolve/stub.conf", "../run/resolve/stub.conf", "/run/gone/stub.conf", "static/resolv.conf"] {
        let launch = online().in_nested_namespace(&format!(
            "mount -t tmpfs run /run; mkdir /run/resolve; cat /etc/resolv.conf >/run/resolve/stub.conf
            mount -t tmpfs etc /etc; cp /home/outside/etc/* /etc; ln -s {target} /etc/resolv.conf"
        ));
        let mut inside = launch.session();
        inside.sh("curl -fsS http://example.com").prints(HELLO);
        inside.sh("getent hosts unlisted.example.net").exits(2);
        if !on_landlock() {
            inside.sh("curl -fsS --noproxy '*' http://example.com").prints(HELLO);
        }
        inside.finish();
    }
    mocks::never_saw("unlisted");
}

fn allowed_names_resolve_inside_and_others_fail() {
    let mut inside = ralph("--allow example.com --allow *.example.com").session();
    for name in ["example.com", "a.b.example.com"] {
        assert!(inside.sh(&format!("getent ahostsv4 {name}")).ok().stdout.starts_with("127."));
    }
    inside.sh(&format!("timeout {} getent hosts example.org", time_limit(3).as_secs())).exits(2);
    inside.finish().notes(&["refused example.org", "; to allow it: --allow example.org"]).lacks("example.org:");
}

fn private_addresses_open_to_exact_names_only() {
    for wildcard in ["--allow *", "--allow *.example.com"] {
        assert_answers(wildcard, &[("private.example.com:80", 403), ("10.9.8.7:80", 403), ("www.example.com:80", 200)]);
    }
    mocks::never_saw("connect 10.9.8.7");
    assert_answers("--allow private.example.com", &[("private.example.com:80", 200)]);
}

fn a_link_local_address_opens_only_when_it_is_listed() {
    let flags = "--allow * --allow link.example.com";
    assert_answers(flags, &[("link.example.com:80", 403), ("169.254.7.7:80", 403)]);
    mocks::saw_nothing();
    assert_answers(&format!("{flags} --allow 169.254.7.7"), &[("link.example.com:80", 200)]);
}

fn this_machines_addresses_open_only_when_they_are_listed() {
    let server = TcpListener::bind("0.0.0.0:9000").unwrap();
    server.set_nonblocking(true).unwrap();
    for (name, address) in [("loop.example.com:9000", "127.0.0.1"), ("own.example.com:9000", OWN)] {
        let flags = format!("--allow *:9000 --allow {name}");
        assert_answers(&flags, &[(name, 403), (&format!("{address}:9000"), 403)]);
        assert!(server.accept().is_err());
        assert_answers(&format!("{flags} --allow {address}:9000"), &[(name, 200)]);
        eventually("the connection", || server.accept().is_ok());
    }
    let spellings = "localhost:9000 127.1:9000 2130706433:9000 0x7f000001:9000 0.0.0.0:9000 [::ffff:127.0.0.1]:9000";
    wire(&ralph("--allow *:9000"), &format!("connect {spellings}")).ok().lacks("200 ");
    wire(&online(), "reach direct 127.0.0.1:9000").fails();
    assert!(server.accept().is_err());
}

fn a_loopback_port_of_the_hosts_opens_when_it_is_listed() {
    let server = TcpListener::bind("127.0.0.1:9000").unwrap();
    server.set_nonblocking(true).unwrap();
    let (connect, flags) = ("reach direct 127.0.0.1:9000", "--allow 127.0.0.1:9000");
    let refused = wire(&ralph(""), connect).fails();
    // Under full isolation the box has its own loopback, so it simply finds no server there and gets no notice.
    if on_landlock() {
        refused.notes(&["refused 127.0.0.1:9000", "--host-port 9000"]);
    }
    assert!(server.accept().is_err());
    let mut inside = ralph(flags).session();
    write("wire.py", include_str!("fixtures/wire.py"));
    inside.sh(&format!("python3 wire.py {connect}")).ok();
    eventually("the connection", || server.accept().is_ok());
}

fn a_tls_hello_must_name_the_tunnels_host() {
    for route in routes() {
        for name in ["example.org", ""] {
            wire(&online(), &format!("hello {route} example.com:443 {name}")).fails();
        }
    }
    mocks::never_saw("tls hello");
    for route in routes() {
        wire(&online(), &format!("hello {route} example.com:443 example.com")).ok();
    }
    mocks::saw("tls hello");
}

fn every_request_on_a_connection_is_checked() {
    let requests = "http://example.com/,example.com http://example.org/,example.org";
    wire(&online(), &format!("get {requests}")).ok().shows(HELLO).shows("403 ");
    mocks::never_saw("example.org");
    wire(&ralph("--allow example.com --allow example.org"), &format!("get {requests}"))
        .ok()
        .shows("200 hello from example.org");
}

fn a_host_header_cannot_name_another_site() {
    wire(&online(), "get http://example.com/,example.org").ok();
    mocks::never_saw("example.org");
}

fn a_server_may_speak_first_and_answer_after_a_half_close() {
    for route in routes() {
        wire(&ralph("--allow example.com:7000"), &format!("half_close {route} example.com:7000")).prints("read 300000");
    }
}

fn large_and_parallel_transfers_arrive_whole() {
    online()
        .sh("head -c 5000000 /dev/urandom >sent
        for scheme in http https; do
            curl -fsS -H Expect: --data-binary @sent $scheme://example.com/echo | cmp - sent
        done
        curl -fsS --parallel --parallel-immediate 'https://example.com/[1-30]' | grep -c hello")
        .prints("30");
}

fn refused_is_403_and_unreachable_is_502_each_naming_the_host() {
    let launch = ralph("--allow example.com:81 --allow unknown.example.net");
    for (target, status) in
        [("example.org:443", "403 "), ("example.com:81", "502 "), ("unknown.example.net:443", "502 ")]
    {
        let name = target.split(':').next().unwrap();
        wire(&launch, &format!("connect {target}")).shows(status).shows(name);
        wire(&launch, &format!("get http://{target}/,{target}")).shows(status).shows(name);
    }
    wire(&launch, "connect example.org:443").shows("--allow example.org");
}

fn a_refusal_is_reported_at_once_and_only_once_for_each_target() {
    let mut inside = ralph("").session();
    inside.sh("curl -fs https://example.org https://example.org https://example.org:8443").fails();
    inside
        .running
        .wait_for_stderr("; to allow it: --allow example.org, or with no restart: ralph-box allow example.org\n");
    inside
        .finish()
        .notes(&["ralph-box: refused example.org:443"])
        .notes(&["ralph-box: refused example.org:8443", "--allow example.org:8443"]);
    ralph("-q").sh("curl -fs https://example.org").fails().notes_nothing();
}

fn the_proxy_outlives_malformed_requests() {
    write("wire.py", include_str!("fixtures/wire.py"));
    let mut inside = online().session();
    inside
        .sh(r#"python3 wire.py garbage
        python3 wire.py connect example.com..:443 example.com example.com:99999 "$(printf 'example.com\033[2J:443')""#)
        .ok()
        .lacks("200 ");
    mocks::saw_nothing();
    inside.sh("curl -fsS https://example.com").prints(HELLO);
    assert!(!inside.finish().stderr.contains('\u{1b}'));
}

fn the_boxs_own_servers_are_reached_directly_even_on_an_allowed_port() {
    write("index.html", "own server");
    let bypass = if on_landlock() { "" } else { "--noproxy '*'" };
    ralph("--allow example.com:8080")
        .sh(&format!(
            "echo $NO_PROXY | grep -q localhost
        curl -fsS {bypass} http://example.com:8080
        python3 -m http.server -b 127.0.0.1 8080 >/dev/null &
        until curl -fs http://localhost:8080; do kill -0 $!; sleep 0.02; done"
        ))
        .prints("hello from example.com:8080\nown server");
}
