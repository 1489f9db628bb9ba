//! Rules that limit HTTP requests by method and path.

use crate::credentials::{configure, with_key};
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Curl, Hosts] => {
        a_host_with_rules_accepts_only_what_matches_one,
        a_path_is_normalised_before_it_is_checked_and_sent,
        an_intercepted_request_must_name_the_tunnels_host,
        a_rule_allows_no_host_by_itself_and_limits_its_host_to_http,
    }
    [] => {
        a_malformed_rule_refuses_the_run,
    }
};

const RULES: &str = "
[[network.rules]]
host = 'example.com'
methods = ['GET']
paths = ['/repos/me/app/**']
[[network.rules]]
host = 'example.com'
paths = ['/echo']";

fn with_rules(flags: &str) -> Session {
    configure(RULES);
    ralph(&format!("--allow example.com {flags}")).session()
}

#[track_caller]
fn status(inside: &mut Session, arguments: &str) -> String {
    inside.sh(&format!("curl -sS --path-as-is -o /dev/null -w '%{{http_code}} ' {arguments}")).ok().stdout.trim().into()
}

fn a_host_with_rules_accepts_only_what_matches_one() {
    let mut inside = with_rules("--allow example.org");
    let mut routes = vec!["https://example.com", "http://example.com", "--proxytunnel http://example.com"];
    routes.extend((!on_landlock()).then_some("--noproxy '*' https://example.com"));
    for route in routes {
        assert_eq!(status(&mut inside, &format!("{route}/repos/me/app/issues?page=2")), "200");
        assert_eq!(status(&mut inside, &format!("-d a {route}/echo")), "200");
        assert_eq!(status(&mut inside, &format!("-d a {route}/repos/me/app/issues")), "403");
        assert_eq!(status(&mut inside, &format!("{route}/repos/me/apple")), "403");
    }
    inside.sh("curl -sS https://example.com/echo https://example.com/second").shows("no rule accepts GET /second");
    assert_eq!(status(&mut inside, "-d a https://example.org/anything"), "200");
    mocks::saw("request GET example.com/repos/me/app/issues?page=2");
    ["POST example.com/repos", "apple", "second"].into_iter().for_each(mocks::never_saw);
    inside.finish().notes(&["example.com:443", "POST /repos/me/app/issues", "[[network.rules]]"]);
}

fn a_path_is_normalised_before_it_is_checked_and_sent() {
    let mut inside = with_rules("");
    for tail in ["../other", "%2e%2e/other", "..%2fother", "..;/other", "%252e%252e/other"] {
        assert_eq!(status(&mut inside, &format!("'https://example.com/repos/me/app/{tail}'")), "403", "{tail}");
    }
    mocks::never_saw("request");
    let roundabout = "-H 'X-HTTP-Method-Override: DELETE' https://example.com//repos/you/../me/%61pp/./a";
    assert_eq!(status(&mut inside, roundabout), "200");
    mocks::saw("request GET example.com/repos/me/app/a\n");
    mocks::never_saw("DELETE");
}

fn an_intercepted_request_must_name_the_tunnels_host() {
    let mut inside = with_key("--allow example.org").session();
    for other in ["-H 'Host: example.org'", "--request-target https://example.org/"] {
        assert_eq!(status(&mut inside, &format!("{other} https://example.com")), "421");
    }
    mocks::never_saw("request");
    assert_eq!(status(&mut inside, "-H 'Host: EXAMPLE.com:443' https://example.com"), "200");
    inside.finish().notes(&["refused example.com:443", "names example.org"]);
}

fn a_rule_allows_no_host_by_itself_and_limits_its_host_to_http() {
    let raw = "echo words | curl -sS --proxytunnel -x $HTTPS_PROXY -m 20 gopher://example.com:8080/0GET%20/raw%0d%0aHost:%20a%0d%0a";
    ralph("--allow example.com:8080").sh(raw).ok();
    mocks::saw("/raw");
    configure(RULES);
    boxed("curl -fsS https://example.com/echo").fails().notes(&["--allow example.com"]);
    ralph("--allow example.com:8080").sh(raw).shows("400 Bad Request");
    assert_eq!(mocks::log().matches("request").count(), 1);
}

fn a_malformed_rule_refuses_the_run() {
    configure("[[network.rules]]\nhost = 'exmaple.com'");
    ralph("--allow example.com").sh("true").notes(&["exmaple.com", "governs no allowed host"]);
    ralph("--allow *.com").sh("true").notes_nothing();
    for (line, problem) in
        [("paths = ['repos']", "starts with /"), ("paths = ['/a?b']", "no query"), ("path = []", "paths")]
    {
        configure(&format!("[[network.rules]]\nhost = 'example.com'\n{line}"));
        ralph("").refuses(&["config.toml:3", problem]);
    }
}
