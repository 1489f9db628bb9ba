//! Mock servers. They run in a second network namespace, because the proxy refuses the machine's own addresses.
//! `fixtures/hosts.py` describes what they serve.

use std::fs;
use std::process::Command;

use super::world::replace_in_etc;
use super::{eventually, exists, host, write};

pub const CA: &str = "/home/mocks/ca.pem";
pub const CA_VARIABLES: [&str; 4] = ["SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"];
/// What the mocks answer at example.com.
pub const HELLO: &str = "hello from example.com";
/// The address of the test's end of the veth pair. `PUBLIC` is the mocks' end.
pub const OWN: &str = "203.0.113.1";
pub const PUBLIC: &str = "203.0.113.10";
/// A name that resolves to the mocks but is missing from their certificate.
pub const UNCERTIFIED: &str = "uncertified.example.net";
const PRIVATE: &str = "10.9.8.7";
const LINK_LOCAL: &str = "169.254.7.7";
const FOLDER: &str = "/home/mocks";

const NAMES: &[(&str, &str)] = &[
    (PUBLIC, "example.com"),
    (PUBLIC, "www.example.com"),
    (PUBLIC, "a.b.example.com"),
    (PUBLIC, "badexample.com"),
    (PUBLIC, "example.org"),
    (PUBLIC, "xn--bcher-kva.example.com"),
    (PUBLIC, "api.anthropic.com"),
    (PUBLIC, "other.anthropic.com"),
    (PUBLIC, "platform.claude.com"),
    (PUBLIC, "registry.example.com"),
    (PUBLIC, "cdn.example.com"),
    (PUBLIC, "github.com"),
    (PUBLIC, "api.github.com"),
    (PUBLIC, "api.openai.com"),
    (PUBLIC, "auth.openai.com"),
    (PUBLIC, "chatgpt.com"),
    (PUBLIC, "generativelanguage.googleapis.com"),
    (PUBLIC, "oauth2.googleapis.com"),
    (PRIVATE, "private.example.com"),
    (LINK_LOCAL, "link.example.com"),
    (OWN, "own.example.com"),
    ("127.0.0.1", "loop.example.com"),
    ("127.0.0.1", "localhost"),
];

/// Runs in the test's pid 1, and returns once the mocks listen.
pub fn start() {
    write(&format!("{FOLDER}/hosts.py"), include_str!("../fixtures/hosts.py"));
    write(&format!("{FOLDER}/anthropic.py"), include_str!("../fixtures/anthropic.py"));
    write(&format!("{FOLDER}/models.py"), include_str!("../fixtures/models.py"));
    write(&format!("{FOLDER}/oauth.py"), include_str!("../fixtures/oauth.py"));
    write(&format!("{FOLDER}/flows.py"), include_str!("../fixtures/flows.py"));
    write(&format!("{FOLDER}/grpc.js"), include_str!("../fixtures/grpc.js"));
    let names = NAMES.iter().chain(&[(PUBLIC, UNCERTIFIED)]);
    replace_in_etc("hosts", &names.map(|(address, name)| format!("{address} {name}\n")).collect::<String>());
    replace_in_etc("resolv.conf", &format!("nameserver {PUBLIC}\n"));
    issue_certificates();
    let far_end = format!(
        "ip -batch - <<END
            link add far type veth peer name near netns 1
            address add {PUBLIC}/24 dev far
            address add {PRIVATE}/32 dev far
            address add {LINK_LOCAL}/32 dev far
            link set far up\nEND
        exec python3 -BS hosts.py"
    );
    let mut server = Command::new("unshare");
    server.args(["--net", "sh", "-ec", &far_end]);
    // Nothing waits for the server, since it ends with the pid namespace.
    drop(server.current_dir(FOLDER).spawn().unwrap());
    eventually("the mock hosts", || exists(&format!("{FOLDER}/log")));
    host(&format!(
        "ip -batch - <<END
            address add {OWN}/24 dev near
            link set near up
            route add default via {PUBLIC}\nEND"
    ));
}

fn issue_certificates() {
    let names = NAMES.iter().map(|(_, name)| format!("DNS:{name}")).collect::<Vec<_>>().join(",");
    let issue = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    host(&format!(
        "cd {FOLDER}; exec 2>openssl.log
        {issue} -subj /CN=mock-ca -keyout ca.key -out ca.pem -addext keyUsage=critical,keyCertSign
        {issue} -subj /CN=mock -keyout host.key -out host.pem -CA ca.pem -CAkey ca.key \
            -addext basicConstraints=CA:FALSE -addext subjectAltName={names},IP:{PUBLIC}"
    ));
}

/// Everything that the mocks have received, with one event on each line.
pub fn log() -> String {
    fs::read_to_string(format!("{FOLDER}/log")).unwrap()
}

#[track_caller]
pub fn saw(text: &str) {
    assert!(log().contains(text), "the mocks never saw {text:?}");
}

#[track_caller]
pub fn never_saw(text: &str) {
    assert!(!log().contains(text), "the mocks saw {text:?}");
}

#[track_caller]
pub fn saw_nothing() {
    assert_eq!(log(), "");
}
