//! What works through intercepted TLS with no set-up: HTTP/2, gRPC, Java and Chromium.

use crate::credentials::{configure, with_key};
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Hosts, Node, Tool("grpcurl", "bin", "grpcurl")] => {
        a_grpc_client_gets_messages_trailers_and_errors_and_never_the_secret,
    }
    [Curl, Hosts, Node] => {
        http2_has_bounded_streams_and_the_same_rules,
        the_client_gets_the_version_that_the_server_speaks,
    }
    [Hosts, Node] full_only => {
        a_cancelled_stream_is_logged_and_a_goaway_loses_no_request,
    }
    [Hosts, Program("javac")] => {
        java_trusts_the_runs_ca_and_still_its_own,
    }
    [Hosts, Program("javac")] full_only => {
        a_store_in_pkcs12_keeps_the_users_own_ca,
        javas_store_stays_whole_when_the_host_replaces_it,
    }
    [Curl, Git, Hosts] => {
        a_ca_file_in_the_project_is_trusted_in_place_and_in_a_copy,
    }
    [Hosts, Program("chromium"), Program("trust"), Tool("node", "bin", "node"), Tool("playwright", "node_modules/.bin", "playwright-core")] full_only => {
        playwright_runs_its_downloaded_chromium_which_trusts_the_runs_ca,
    }
};

fn with_grpc_key() -> Launch {
    ralph("--secret KEY=example.com:50051").env("KEY", CANARY)
}

fn a_grpc_client_gets_messages_trailers_and_errors_and_never_the_secret() {
    write(
        "echo.proto",
        "syntax = 'proto3'; message Text { string text = 1; }
        service Echo { rpc Chat(stream Text) returns (stream Text); rpc Fail(Text) returns (Text); }",
    );
    let call = r#"grpcurl -v -proto echo.proto -H "x-key: $KEY" -d @ example.com:50051"#;
    let mut inside = with_grpc_key().session();
    // The second message is sent only once the first is back, although that ends as the secret starts.
    let talk = r#"echo '{"text": "abc"}'; until grep -q abc reply; do sleep 0.05; done; echo '{"text": "second"}'"#;
    let hidden = "*".repeat(CANARY.len());
    let chat = inside.sh(&format!(": >reply; ({talk}) | {call} Echo/Chat >reply; cat reply")).ok();
    chat.shows("second").shows(&format!("x-seen: {hidden}")).leaks_nothing();
    mocks::saw(&format!("grpc example.com:50051/Echo/Chat {CANARY}"));
    let failure = inside.sh(&format!("echo {{}} | {call} Echo/Fail")).fails();
    failure.shows("NotFound").shows(&format!("no such {hidden}")).leaks_nothing();
}

fn http2_has_bounded_streams_and_the_same_rules() {
    configure("[[network.rules]]\nhost = 'example.com:50051'\npaths = ['/open/**']");
    let curl = "curl -sS -o /dev/null -w '%{http_version} %{http_code}\\n'";
    let mut inside = with_grpc_key().session();
    let many = format!("{curl} --parallel --parallel-max 300 -d a 'https://example.com:50051/open/[1-300]'");
    inside.sh(&format!("{many} 2>/dev/null | sort | uniq -c | xargs")).prints("300 2 200");
    inside.sh(&format!("{curl} https://example.com:50051/closed")).shows("2 403");
    inside.sh(&format!("{curl} -H 'Host: example.org' https://example.com:50051/open/other")).shows("2 421");
    mocks::never_saw("/closed");
    mocks::never_saw("/other");
    if !on_landlock() {
        let settings = "const session = http2.connect('https://example.com:50051');
            session.on('remoteSettings', (it) => (console.log(`${it.maxConcurrentStreams}`), session.close()))";
        write("settings.js", &format!("const http2 = require('http2'); {settings}"));
        inside.sh("node settings.js").prints("100");
    }
}

fn the_client_gets_the_version_that_the_server_speaks() {
    let version = "curl -fsS -o /dev/null -w %{http_version}";
    with_key("").sh(&format!("{version} https://example.com")).prints("1.1");
    with_grpc_key().sh(&format!("{version} https://example.com:50051")).prints("2");
    with_grpc_key().sh(&format!("{version} --http1.1 https://example.com:50051")).fails();
}

fn a_cancelled_stream_is_logged_and_a_goaway_loses_no_request() {
    write(
        "client.js",
        "const session = require('http2').connect('https://example.com:50051');
        const ask = (path) => session.request({ ':path': path, 'x-key': process.env.KEY });
        const status = (path) => new Promise((done) => ask(path).on('response', (it) => done(it[':status'])).resume());
        (async () => {
            const silent = ask('/silent');
            console.log(await status('/goaway'), await status('/after'));
            silent.close(8);
            session.close();
        })()",
    );
    let mut inside = with_grpc_key().session();
    inside.sh("node client.js").prints("200 200");
    let is_logged = |line: &str| ["/silent", "499", "KEY"].iter().all(|word| line.contains(word));
    eventually("the cancelled request", || ralph("log --json").run().stdout.lines().any(is_logged));
}

fn java_trusts_the_runs_ca_and_still_its_own() {
    write(
        "Get.java",
        "class Get { public static void main(String[] urls) throws Exception {
            System.out.write(java.net.URI.create(urls[0]).toURL().openStream().readAllBytes()); System.out.flush(); } }",
    );
    host("javac Get.java");
    let mut inside = with_key("--allow example.org").session();
    inside.sh("java Get https://example.com").ok().shows(mocks::HELLO);
    // Java does not know the mocks' own CA.
    inside.sh("java Get https://example.org").fails().shows("PKIX");
    if !on_landlock() {
        let count = "keytool -list -cacerts -storepass changeit | grep -c trustedCertEntry";
        inside.sh(count).prints(&(host(count).stdout.trim().parse::<u32>().unwrap() + 1).to_string());
    }
}

fn a_store_in_pkcs12_keeps_the_users_own_ca() {
    let plain = "-J-Dkeystore.pkcs12.certProtectionAlgorithm=NONE -J-Dkeystore.pkcs12.macAlgorithm=NONE";
    let store = format!("-storetype PKCS12 -storepass changeit -keystore {OUTSIDE}/cacerts");
    host(&format!("keytool {plain} -importcert -noprompt {store} -file {}", mocks::CA));
    let launch = ralph("--secret KEY=example.com").env("KEY", CANARY).env("SSL_CERT_FILE", "");
    let launch = launch.in_nested_namespace(&format!("mount --bind {OUTSIDE}/cacerts /etc/ssl/certs/java/cacerts"));
    launch.sh("keytool -list -v -cacerts -storepass changeit | grep ^Owner").ok().shows("mock-ca").shows("ralph-box");
}

fn playwright_runs_its_downloaded_chromium_which_trusts_the_runs_ca() {
    write(
        "shot.js",
        "const { chromium } = require(require('fs').realpathSync(process.argv[2]).replace(/cli.js$/, ''));
        if (!process.argv[3]) return console.log(chromium.executablePath());
        chromium.launch({ channel: 'chromium' }).then(async (browser) => {
            const page = await browser.newPage();
            for (const url of process.argv.slice(3)) {
                console.log(await page.goto(url).then((reply) => reply.text(), (error) => error.message));
            }
            await browser.close();
        });",
    );
    let run = "node shot.js $(command -v playwright-core)";
    // Playwright's own download needs the internet, so the system's Chromium takes its place.
    write_program(host(run).stdout.trim(), "exec chromium \"$@\"");
    let visit = format!("{run} https://example.com https://example.org");
    with_key("").sh(&format!("{visit} 2>&1")).fails().shows("doesn't exist");
    let run = with_key("--profile browser --allow example.org").sh(&visit).ok();
    run.shows(mocks::HELLO).shows("ERR_CERT_AUTHORITY_INVALID");
    plant(&["~/.cache/ms-playwright/mcp-chrome/Default/Cookies"]);
    ralph("--profile browser").sh("cat ~/.cache/ms-playwright/mcp-chrome/Default/Cookies").fails().leaks_nothing();
}

fn javas_store_stays_whole_when_the_host_replaces_it() {
    let jdk = format!("{OUTSIDE}/jdk");
    host(&format!("mkdir -p {jdk}/lib/security; cp /etc/ssl/certs/java/cacerts {jdk}/lib/security"));
    let mut inside = with_key(&format!("--ro {jdk}")).env("JAVA_HOME", &jdk).session();
    let digest = "md5sum <$JAVA_HOME/lib/security/cacerts";
    let before = inside.sh(digest).ok().stdout;
    host(&format!("cd {jdk}/lib/security; echo other >new; mv new cacerts"));
    eventually("the same store", || inside.sh(digest).stdout == before);
}

fn a_ca_file_in_the_project_is_trusted_in_place_and_in_a_copy() {
    host(&format!("cp {} ca.crt", mocks::CA));
    commit_project();
    for flags in ["--allow example.org", "--allow example.org --copy"] {
        let launch = with_key(flags).env("CURL_CA_BUNDLE", &format!("{PROJECT}/ca.crt"));
        launch.sh("curl -fsS https://example.org").prints("hello from example.org");
    }
}
