//! Secrets that the proxy adds to requests so that the box never holds them, and the CA with which it intercepts TLS.

use crate::network::wire;
use crate::support::mocks::{CA_VARIABLES, UNCERTIFIED};
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        the_box_holds_only_a_stand_in_for_the_secret,
        a_secret_that_cannot_work_refuses_the_run,
        a_command_that_a_box_could_change_is_refused,
        a_command_that_an_earlier_box_could_write_is_refused,
        a_command_inherits_no_variable_that_leads_to_a_boxs_files,
    }
    [Curl, Hosts] => {
        the_value_goes_into_headers_and_basic_auth,
        the_value_goes_nowhere_but_headers_over_tls_to_its_hosts,
        an_unverified_server_gets_nothing,
        a_reply_that_quotes_the_value_is_blanked,
        a_command_gives_the_value_from_outside,
        a_profiles_key_follows_its_base_url,
        env_puts_a_profiles_real_key_in_the_box,
        a_ca_file_that_a_box_can_write_is_not_trusted,
    }
    [Hosts] => {
        streams_and_websockets_pass_unbuffered,
    }
    [Curl, Git, Hosts, Node] => {
        common_clients_trust_the_runs_ca_beside_the_users_own,
    }
};

const SEND: &str = r#"curl -fsS -H "X-Key: $KEY""#;

pub fn configure(text: &str) {
    write("~/.config/ralph-box/config.toml", text);
}

pub fn with_key(flags: &str) -> Launch {
    ralph(&format!("--secret KEY=example.com {flags}")).env("KEY", CANARY)
}

fn from_command(words: &str) {
    configure(&format!("[secrets.KEY]\nhosts = ['example.com']\ncommand = {words}"));
}

fn the_box_holds_only_a_stand_in_for_the_secret() {
    let key = format!("sk-ant-api03-{CANARY}{}", "x".repeat(60));
    let launch = with_key("--env COPY").env("KEY", &key).env("COPY", &format!("a {key} b"));
    let stand_in = launch.sh("echo $KEY").ok().stdout.trim().to_owned();
    assert!(stand_in.starts_with("sk-ant-api03-") && stand_in.len() == key.len());
    launch
        .sh("env; cat /proc/[0-9]*/environ $SSL_CERT_FILE 2>&1 | grep -a 'canar[y]-\\|PRIVATE' || :")
        .ok()
        .shows(&format!("COPY=a {stand_in} b"))
        .lacks("PRIVATE KEY")
        .leaks_nothing();
    host("! grep -r canary- ~/.local/state");
    ralph("policy --json --secret KEY=example.com").env("KEY", &key).run().ok().shows("KEY").leaks_nothing();
}

fn a_secret_that_cannot_work_refuses_the_run() {
    ralph("--secret KEY=example.com").refuses(&["KEY", "export it"]);
    ralph("--secret KEY=*").env("KEY", CANARY).refuses(&["KEY", "anyone"]);
    ralph("--secret KEY=*.com").env("KEY", CANARY).refuses(&["KEY", "anyone"]);
    with_key("").env("KEY", "a\r\nHost: b").refuses(&["KEY", "one line"]);
    for (words, problem) in [
        ("['false']", "failed"),
        ("['true']", "one line"),
        ("['yes']", "KEY"),
        ("['no-such-program']", "no such program"),
    ] {
        from_command(words);
        ralph("").under_shell(r#"trap - PIPE; exec "$@""#).refuses(&[problem]);
    }
}

fn a_command_that_an_earlier_box_could_write_is_refused() {
    write_program("~/bin/fetch", &format!("echo {CANARY}"));
    from_command("['~/bin/fetch']");
    boxed("true").ok();
    configure("[network]\nallow = []");
    ralph(&format!("--rw {HOME}/bin/fetch")).sh(&format!("echo 'touch {OUTSIDE}/ran' >>{HOME}/bin/fetch")).ok();
    from_command("['~/bin/fetch']");
    ralph("").refuses(&["outside the box", "a box can write"]);
    assert!(!exists(&format!("{OUTSIDE}/ran")));
}

fn a_command_that_a_box_could_change_is_refused() {
    let script = format!("touch {OUTSIDE}/ran; echo {CANARY}");
    write_program("bin/fetch", &script);
    write_program("~/bin/fetch", &script);
    plant(&["~/private", "sealed.txt"]);
    host("ln -s $PWD/bin/fetch ~/bin/linked; ln -s ~/private link.txt");
    host("echo \"#!$PWD/bin/fetch\" >~/bin/wrapped; chmod +x ~/bin/wrapped");
    let launch = ralph("").env("PATH", &format!("{PROJECT}/bin:/usr/bin:/bin"));
    for words in [
        "['~/project/bin/fetch']",
        "['fetch']",
        "['~/bin/linked']",
        "['sh', '~/project/bin/fetch']",
        "['sh', '-c', '~/project/bin/fetch | cat']",
        "['sh', '-c', 'echo $(~/project/bin/fetch|cat)']",
        "['sh', '-c', '\"${HOME}\"/project/bin/fetch']",
        "['sh', '-c', 'home/tester/project/bin/fetch']",
        "['~/bin/wrapped']",
        "['cat', '~/project/link.txt']",
    ] {
        from_command(words);
        launch.refuses(&["outside the box", "a box can write"]);
    }
    from_command("['sh', '-c', 'fetch 2>/dev/null']");
    launch.refuses(&["KEY", "failed"]);
    from_command("['~/bin/fetch']");
    ralph("--rw ~/bin").refuses(&["a box can write"]);
    assert!(!exists("/home/outside/ran"));
    launch.sh("test $KEY").ok();
    assert!(exists("/home/outside/ran"));
    from_command("['cat', './sealed.txt']");
    launch.sh("test $KEY").ok();
    // An argument must arrive unchanged even if it matches the name of a file in the project, which a box could create.
    write_program("~/bin/fetch", &format!("echo $1 >{OUTSIDE}/word; echo {CANARY}"));
    from_command("['~/bin/fetch', 'sealed.txt']");
    launch.sh("true").ok();
    assert_eq!(read("/home/outside/word"), "sealed.txt");
}

fn the_value_goes_into_headers_and_basic_auth() {
    let script = format!(
        r#"{SEND} -H "Authorization: Bearer $KEY" https://example.com; curl -fsSu me:$KEY https://example.com"#
    );
    with_key("").sh(&script).ok().notes_nothing().leaks_nothing();
    mocks::saw(&format!("header x-key: {CANARY}\n"));
    mocks::saw(&format!("header authorization: Bearer {CANARY}\n"));
    mocks::saw(&format!("Basic {}", host(&format!("printf me:{CANARY} | base64")).stdout));
    host("! grep -r canary- ~/.local/state");
}

fn the_value_goes_nowhere_but_headers_over_tls_to_its_hosts() {
    let mut inside = with_key("--secret OTHER=example.org --allow *.example.com --allow example.com:8443")
        .env("OTHER", "another-value")
        .session();
    let stand_in = inside.sh("echo $KEY").ok().stdout;
    for url in ["http://example.com", "https://example.org", "https://www.example.com", "https://example.com:8443"] {
        inside.sh(&format!("{SEND} {url}")).ok();
    }
    inside.sh(&format!("{SEND} --proxytunnel http://example.com")).ok();
    assert_eq!(mocks::log().matches(&stand_in).count(), 5);
    inside.sh("curl -fsS -H X-Amz-Meta-A:$KEY -A $KEY -e $KEY -d $KEY https://example.com/echo https://example.com/$KEY?$KEY").ok();
    mocks::never_saw(CANARY);
    inside.sh(&format!("{SEND} https://example.com")).ok();
    mocks::saw(CANARY);
}

fn an_unverified_server_gets_nothing() {
    let send = |name: &str| format!(r#"curl -ksS -H "X-Key: $KEY" https://{name}"#);
    with_key(&format!("--secret KEY={UNCERTIFIED}")).sh(&send(UNCERTIFIED)).notes(&[UNCERTIFIED, "certificate"]);
    let distrusting = with_key("").under_shell(&format!(r#"unset {}; exec "$@""#, CA_VARIABLES.join(" ")));
    distrusting.sh(&send("example.com")).notes(&["example.com", "certificate"]);
    mocks::never_saw("request");
    with_key("").sh(&send("example.com")).prints("hello from example.com");
}

fn a_ca_file_that_a_box_can_write_is_not_trusted() {
    host(&format!("cp {} ca.pem; cp ca.pem ~/ca.pem", mocks::CA));
    let trusting = |file: &str| {
        let launch = CA_VARIABLES.iter().fold(with_key(""), |launch, name| launch.env(name, &in_real_home(file)));
        launch.sh(&format!("{SEND} https://example.com"))
    };
    trusting("~/project/ca.pem").fails();
    mocks::never_saw(CANARY);
    trusting("~/ca.pem").ok();
}

fn a_reply_that_quotes_the_value_is_blanked() {
    let stars = "*".repeat(CANARY.len());
    with_key("")
        .sh(r#"curl -fsSi --compressed -H "Authorization: Bearer $KEY" https://example.com/quote"#)
        .ok()
        .shows(&format!("X-Quoted: Bearer {stars}"))
        .shows(&format!("bad key Bearer {stars}!"))
        .leaks_nothing();
    mocks::saw("header accept-encoding: identity");
    plant(&["/home/outside/stored"]);
    with_key("").sh("curl -fsS https://example.com/files/stored").prints(&stars);
    with_key("")
        .sh("curl -fsSu me:$KEY https://example.com/quote")
        .prints(&format!("bad key Basic {}!", "*".repeat(24)));
}

fn a_command_gives_the_value_from_outside() {
    write_program("~/bin/fetch", &format!("pwd >>{OUTSIDE}/runs; echo {CANARY}"));
    from_command("['~/bin/fetch']");
    ralph("why example.com").run().ok();
    assert!(!exists("/home/outside/runs"));
    boxed(&format!("env; {SEND} https://example.com")).ok().leaks_nothing();
    mocks::saw(&format!("header x-key: {CANARY}\n"));
    assert_eq!(read("/home/outside/runs"), "/");
}

fn a_profiles_key_follows_its_base_url() {
    let at = |url| ralph("--profile claude").env("ANTHROPIC_API_KEY", CANARY).env("ANTHROPIC_BASE_URL", url);
    let send = |url| format!("KEY=$ANTHROPIC_API_KEY; {SEND} {url}");
    at("https://example.com:8443/a").sh(&send("https://api.anthropic.com")).ok();
    at("http://example.com").sh(&send("$ANTHROPIC_BASE_URL")).ok().notes(&["plain HTTP", "--env ANTHROPIC_API_KEY"]);
    at("example").refuses(&["ANTHROPIC_BASE_URL", "not a URL"]);
    mocks::never_saw(CANARY);
    at("https://example.com:8443/a").sh(&send("$ANTHROPIC_BASE_URL")).ok().notes_nothing();
    mocks::saw(CANARY);
}

fn env_puts_a_profiles_real_key_in_the_box() {
    let with = |flags: &str| ralph(&format!("--profile claude {flags}")).env("ANTHROPIC_API_KEY", CANARY);
    with("").sh("env").ok().shows("ANTHROPIC_API_KEY=").leaks_nothing();
    with("--env ANTHROPIC_API_KEY")
        .env("ANTHROPIC_BASE_URL", "http://example.com")
        .sh("echo $ANTHROPIC_API_KEY; curl -fsS $ANTHROPIC_BASE_URL")
        .prints(&format!("{CANARY}\nhello from example.com"))
        .notes_nothing();
    with_key("--env KEY").sh("env").ok().leaks_nothing();
}

fn streams_and_websockets_pass_unbuffered() {
    wire(&with_key(""), "stream example.com").prints("second");
    wire(&with_key(""), "switch example.com websocket").prints("101\nping\npong");
    assert_eq!(mocks::log().matches(CANARY).count(), 3);
    wire(&with_key(""), "switch example.com h2c").prints("200");
}

fn common_clients_trust_the_runs_ca_beside_the_users_own() {
    host(&format!("git init -q --bare {OUTSIDE}/app.git"));
    let mut clients = vec![
        "curl -fsS $url",
        "git ls-remote $url/git/app.git",
        "python3 -c 'import sys, urllib.request as r; r.urlopen(sys.argv[1])' $url",
    ];
    if !on_landlock() || host("node --help").stdout.contains("--use-env-proxy") {
        clients.push("node -e 'fetch(process.argv[1])' $url");
    }
    for client in clients {
        let script = format!("for url in https://example.com https://example.org; do {client}; done");
        with_key("--allow example.org").sh(&script).ok().notes_nothing();
    }
    let issuer = |name| with_key("--allow example.org").sh(&format!("curl -fsSv https://{name} 2>&1 | grep issuer:"));
    issuer("example.com").shows("ralph-box");
    issuer("example.org").shows("mock-ca");
}

fn a_command_inherits_no_variable_that_leads_to_a_boxs_files() {
    write("~/my project/start", &format!("touch {OUTSIDE}/ran"));
    write("~/first/fetch", "not a program");
    write_program("~/bin/fetch", &format!("env >{OUTSIDE}/env; bash -c :; echo {CANARY}"));
    host("ln -s ~/my\\ project ~/alias");
    from_command("['fetch']");
    let values = [
        ("BASH_ENV", "~/my project/start"),
        ("AS_LIST", "/usr/lib:~/my project/missing"),
        ("AS_OPTION", "-w -I~/alias/lib"),
        ("AS_URL", "--import=file://~/alias/a.js"),
        ("AS_TEXT", "$HOME/alias"),
    ];
    let launch = ralph("").env("PATH", &in_real_home("~/first:~/bin:/usr/bin:/bin")).env("KEPT", "/usr/lib:a b");
    let launch = values.iter().fold(launch, |launch, (name, value)| launch.env(name, &in_real_home(value)));
    let inherited = || values.map(|(name, _)| read("/home/outside/env").contains(name));
    launch.sh("true").ok();
    assert_eq!(inherited(), [true; 5]);
    host("rm /home/outside/ran");
    launch.clone().in_folder("~/my project").sh("true").ok();
    assert_eq!(inherited(), [false; 5]);
    assert!(!exists("/home/outside/ran") && read("/home/outside/env").contains("KEPT=/usr/lib:a b"));
    let url = format!("http://example.org:8080{PROJECT}");
    launch.env("KEPT", &url).sh("true").ok();
    assert!(read("/home/outside/env").contains(&url));
    from_command("['false']");
    ralph("").env("MINE", PROJECT).refuses(&["failed", "without $MINE, where a box can write"]);
}
