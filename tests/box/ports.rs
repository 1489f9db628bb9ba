//! Forwarded ports in both directions, SOCKS5, ssh, and an upstream proxy.

use std::net::TcpStream;

use crate::credentials::{configure, with_key};
use crate::support::mocks::OWN;
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Curl, Python] => {
        a_host_port_answers_inside_and_its_neighbour_does_not,
        the_ollama_profile_reaches_its_server,
        a_reset_by_the_server_reaches_the_client_as_an_error,
        only_a_box_with_a_network_of_its_own_may_take_port_80,
    }
    [Curl, Python] full_only => {
        rules_apply_to_a_host_port,
    }
    [Curl, Hosts] => {
        a_published_port_answers_on_the_hosts_loopback_only,
        socks_reaches_what_is_allowed_and_is_held_to_the_same_rules,
        allowed_hosts_go_through_the_upstream_proxy_and_refused_ones_never_reach_it,
        no_proxy_hosts_and_the_loopback_bypass_the_upstream_proxy,
        a_failing_upstream_proxy_is_reported_and_not_bypassed,
    }
    [Curl, Hosts, Strace] => {
        a_download_is_whole_where_splice_is_forbidden,
    }
    [Git, Hosts, Program("ssh")] => {
        an_ssh_remote_is_refused_by_name,
    }
    [Git, Hosts, Program("ssh"), Program("sshd")] => {
        git_works_over_ssh_with_an_allowed_port_and_a_granted_agent,
    }
};

/// The URL of the mock upstream proxy, with the login that it requires.
pub const UPSTREAM_PROXY: &str = "http://staff:canary-5f1c9a%40@203.0.113.10:3128";

const ASK_TO_PUSH: &str = "curl -sS 'http://localhost:9000/a.git/info/refs?service=git-receive-pack'";
/// Each kind of rule that can apply to port 9000: its configuration, its name in messages, and what `ASK_TO_PUSH` gets.
pub const HOST_PORT_RULES: [(&str, &str, &str); 3] = [
    ("[[network.rules]]\nhost = '127.0.0.1'\npaths = ['/']", "a request rule", "no rule accepts"),
    ("[git]", "[git]", "is not listed"),
    ("[secrets.KEY]\nhosts = ['127.0.0.1:9000']", "a secret", "404"),
];

fn serve_on_the_host(port: u16) {
    write("/home/outside/index.html", "from the host");
    host(&format!("python3 -m http.server -d {OUTSIDE} -b 127.0.0.1 {port} >/dev/null 2>&1 &"));
    eventually("the server", || TcpStream::connect(("127.0.0.1", port)).is_ok());
}

fn a_host_port_answers_inside_and_its_neighbour_does_not() {
    [9000, 9001].into_iter().for_each(serve_on_the_host);
    let mut inside = ralph("--host-port 9000").session();
    for name in ["127.0.0.1", "localhost"] {
        inside.sh(&format!("curl -fsS http://{name}:9000")).prints("from the host");
        inside.sh(&format!("curl -fsS http://{name}:9001")).fails();
    }
    boxed("curl -fsS http://localhost:9000").fails();
    ralph("--host-port 9000 --publish 9000").refuses(&["9000", "both"]);
}

fn the_ollama_profile_reaches_its_server() {
    serve_on_the_host(11434);
    boxed("curl -fsS http://127.0.0.1:11434").fails();
    ralph("--profile ollama").sh("curl -fsS http://127.0.0.1:11434").prints("from the host");
}

/// Serves a port on the host, shows that a box reaches it, and returns that box's launch.
pub fn with_host_port() -> Launch {
    serve_on_the_host(9000);
    let launch = ralph("--host-port 9000").env("KEY", CANARY);
    launch.sh(ASK_TO_PUSH).shows("404");
    launch
}

fn rules_apply_to_a_host_port() {
    let launch = with_host_port();
    for (table, _, answer) in HOST_PORT_RULES {
        configure(table);
        launch.sh(ASK_TO_PUSH).shows(answer);
    }
}

fn a_published_port_answers_on_the_hosts_loopback_only() {
    write("index.html", "from the box");
    let mut inside = ralph("--publish 3000").session();
    inside
        .sh("for port in 3000 3001; do
            python3 -m http.server $port -b 0.0.0.0 >/dev/null 2>&1 &
            until curl -fs http://127.0.0.1:$port; do kill -0 $!; sleep 0.05; done
        done")
        .ok();
    host("curl -fsS http://localhost:3000").prints("from the box");
    assert!(TcpStream::connect((OWN, 3000)).is_err());
    // Under Landlock the box shares the host's loopback, so even its unpublished servers answer there.
    assert_eq!(TcpStream::connect("127.0.0.1:3001").is_ok(), on_landlock());
    if !on_landlock() {
        ralph("--publish 3000").refuses(&["cannot publish port 3000"]);
    }
    inside.finish();
    assert!(TcpStream::connect("127.0.0.1:3000").is_err());
}

fn socks_reaches_what_is_allowed_and_is_held_to_the_same_rules() {
    let curl = r#"curl -fsS -H "X-Key: $KEY" -x socks5h://${HTTPS_PROXY#http://}"#;
    let mut inside = with_key("--allow www.example.com").session();
    inside.sh(&format!("{curl} https://example.org")).fails();
    inside.sh(&format!("{curl} http://{}", mocks::PUBLIC)).fails();
    mocks::saw_nothing();
    inside.sh(&format!("{curl} http://www.example.com")).prints("hello from www.example.com");
    inside.sh(&format!("{curl} https://example.com")).prints("hello from example.com");
    mocks::saw(CANARY);
    inside.finish().notes(&["refused example.org:443", "--allow example.org"]);
}

fn behind(proxy: &str, launch: Launch) -> Launch {
    launch.env("HTTPS_PROXY", proxy).env("http_proxy", proxy)
}

fn allowed_hosts_go_through_the_upstream_proxy_and_refused_ones_never_reach_it() {
    let launch = ralph("--allow example.com --allow only.corp.test --allow loop.example.com");
    let mut inside = behind(UPSTREAM_PROXY, launch).session();
    for url in ["https://example.org", "http://example.org", "https://loop.example.com"] {
        inside.sh(&format!("curl -fsS {url}")).fails();
    }
    mocks::saw_nothing();
    inside.sh("env").ok().leaks_nothing();
    inside.sh("curl -fsS https://example.com").prints("hello from example.com");
    inside
        .sh("curl -fsS http://only.corp.test/a?b")
        .shows("upstream has http://only.corp.test")
        .shows("/a?b from Basic ****");
    behind(UPSTREAM_PROXY, with_key(""))
        .env("KEY", "the-value")
        .sh(r#"curl -fsS -H "X-Key: $KEY" https://example.com"#)
        .ok();
    mocks::saw("header x-key: the-value");
    assert_eq!(mocks::log().matches("upstream CONNECT example.com:443").count(), 2);
    mocks::never_saw("203.0.113.10:443");
    mocks::never_saw("header proxy-");
    host("! grep -r canary- ~/.local/state");
    behind(UPSTREAM_PROXY, ralph("policy --allow example.com")).run().ok().leaks_nothing();
}

fn no_proxy_hosts_and_the_loopback_bypass_the_upstream_proxy() {
    serve_on_the_host(9000);
    let launch = behind(UPSTREAM_PROXY, ralph("--allow * --host-port 9000")).env("NO_PROXY", "a.test, .example.com");
    launch.sh("curl -fsS https://www.example.com http://www.example.com http://localhost:9000").ok();
    mocks::never_saw("upstream");
    launch.sh("curl -fsS https://badexample.com").ok();
    mocks::saw("upstream CONNECT badexample.com:443");
}

fn a_failing_upstream_proxy_is_reported_and_not_bypassed() {
    let through = |proxy| behind(proxy, ralph("--allow example.com"));
    let fetch = "curl -fsS https://example.com";
    through("http://203.0.113.10:3128").sh(fetch).fails().notes(&["203.0.113.10:3128", "password"]);
    through("203.0.113.10:81").sh(fetch).fails().notes(&["the proxy 203.0.113.10:81 failed"]);
    through("socks5://203.0.113.10:3128").refuses(&["HTTPS_PROXY", "not a URL"]);
    mocks::never_saw("request");
}

fn git_works_over_ssh_with_an_allowed_port_and_a_granted_agent() {
    commit_project();
    // As an ordinary user, sshd needs no account or folder of its own.
    host(&format!(
        r#"cd {OUTSIDE}; git init -q --bare app.git
        for key in server user; do ssh-keygen -qt ed25519 -N '' -f $key; done
        mkdir -p ~/.ssh; echo "* $(cat server.pub)" >~/.ssh/known_hosts
        git config --global core.sshCommand 'ssh -o BatchMode=yes'
        unshare --map-user=4001 --map-group=4001 $(command -v sshd) -f /dev/null -E $PWD/sshd.log -h $PWD/server \
            -o ListenAddress={OWN}:2222 -o AuthorizedKeysFile=$PWD/user.pub -o StrictModes=no -o PidFile=none
        ssh-agent -a $PWD/agent >/dev/null; SSH_AUTH_SOCK=$PWD/agent ssh-add -q user"#
    ));
    eventually("sshd", || TcpStream::connect((OWN, 2222)).is_ok());
    let agent = format!("{OUTSIDE}/agent");
    let with = |flags: &str| {
        ralph(&format!("--allow {OWN}:2222 --auth ~/.ssh/known_hosts {flags}")).env("SSH_AUTH_SOCK", &agent)
    };
    let push =
        |flags: &str| with(flags).sh(&format!("git push ssh://tester@own.example.com:2222{OUTSIDE}/app.git main 2>&1"));
    push(&format!("--auth {agent}")).fails().notes(&["refused own.example.com:2222", "--allow own.example.com:2222"]);
    push("--allow own.example.com:2222").fails().shows("Permission denied");
    ralph("").sh(&format!("SSH_AUTH_SOCK={agent} ssh-add -l")).fails();
    let granted = format!("--allow own.example.com:2222 --auth {agent}");
    push(&granted).ok();
    let way = if on_landlock() { r#"-o 'ProxyCommand="$RALPH_BOX_BINARY" --connect %h %p'"# } else { "" };
    with(&granted).sh(&format!("ssh {way} -p 2222 tester@own.example.com echo hello")).prints("hello");
    host(&format!("git -C {OUTSIDE}/app.git log --format=%s main")).prints("first");
}

fn a_reset_by_the_server_reaches_the_client_as_an_error() {
    let listener = std::net::TcpListener::bind("127.0.0.1:9000").unwrap();
    std::thread::spawn(move || {
        for (client, linger) in listener.incoming().flatten().zip([None, Some(std::time::Duration::ZERO)]) {
            rustix::io::read(&client, &mut [0; 4096]).unwrap();
            rustix::io::write(&client, b"HTTP/1.0 200 OK\r\n\r\npart").unwrap();
            rustix::net::sockopt::set_socket_linger(&client, linger).unwrap();
        }
    });
    let fetch = || ralph("--host-port 9000").sh("curl -sS http://127.0.0.1:9000");
    fetch().prints("part");
    fetch().exits(56);
}

fn only_a_box_with_a_network_of_its_own_may_take_port_80() {
    let run = ralph("").python("import socket; socket.create_server(('127.0.0.1', 80))", "");
    assert_eq!(run.status.success(), !on_landlock());
}

fn a_download_is_whole_where_splice_is_forbidden() {
    let sum = host(&format!("head -c 3000000 /dev/urandom >{OUTSIDE}/big; cksum <{OUTSIDE}/big")).stdout;
    for launch in [ralph("--allow example.com"), ralph("--allow example.com").with_fault("splice:error=ENOSYS")] {
        launch.sh("curl -fsS https://example.com/files/big | cksum").prints(sum.trim());
    }
}

fn an_ssh_remote_is_refused_by_name() {
    commit_project();
    host("git remote add origin https://example.com/app.git");
    let launch = ralph("--allow example.com");
    launch.sh("git config core.sshCommand").fails();
    for change in [
        "git remote set-url origin git@example.com:app.git",
        "git remote set-url origin ssh://git@example.com/app.git",
        "git remote set-url origin https://example.com/app.git
        git config --global url.git@example.com:.pushInsteadOf https://example.com/",
    ] {
        host(change);
        launch.sh("git push origin main").fails().notes(&["refused example.com:22", "--allow example.com:22"]);
    }
}
