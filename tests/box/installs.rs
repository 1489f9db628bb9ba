//! Each package manager installs at the first try, from a mock registry whose downloads are on a second host.

use crate::stacks::publish;
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Hosts, Program("npm")] => {
        init_and_trust_are_enough_for_npm,
        a_block_and_a_ceiling_hold_for_the_trial_download,
        a_project_cannot_name_the_download_host,
    }
    [Hosts, Program("npm"), Tool("pnpm", "node_modules/.bin", "pnpm")] full_only => { pnpm_installs, }
    [Hosts, Program("npm"), Tool("yarn-classic", "node_modules/.bin", "yarn")] full_only => { yarn_1_installs, }
    [Hosts, Program("npm"), Tool("yarn", "node_modules/.bin", "yarn")] full_only => { yarn_4_installs, }
    [Hosts, Program("npm"), Tool("bun", "bin", "bun")] full_only => { bun_installs, }
    [Hosts, Program("pip3")] full_only => { pip_installs, }
    [Hosts, Tool("uv", "bin", "uv")] => { uv_syncs, }
    [Hosts, Program("pip3"), Tool("poetry", "bin", "poetry")] full_only => { poetry_installs, }
    [Hosts, Cargo] full_only => { cargo_fetches, }
    [Curl, Hosts, Program("go")] full_only => { go_gets, }
    [Hosts, Program("bundle")] full_only => { bundler_installs, }
    [Hosts, Program("mvn")] full_only => { maven_resolves, }
    [Hosts, Program("mvn"), Tool("gradle", "bin", "gradle")] full_only => { gradle_resolves, }
};

const FILES: &str = "https://registry.example.com/files";
const DOWNLOADS: &str = "cdn.example.com";

/// The first run says which host it has found, and a later one asks no more.
#[track_caller]
fn assert_installs(launch: &Launch, script: &str) {
    let run = launch.sh(script).ok().shows("hello").notes(&["downloads from", DOWNLOADS]);
    assert!(!run.stderr.contains("ralph-box: refused"));
    let requests = mocks::log();
    assert!(requests.lines().any(|line| line.contains("GET cdn.example.com") && line.contains("greeting")));
    launch.sh("true").ok().notes_nothing();
    assert_eq!(mocks::log(), requests);
}

fn node_project() -> Launch {
    publish("npm", DOWNLOADS);
    write("~/.npmrc", &format!("registry={FILES}/npm/"));
    write("package.json", r#"{"dependencies": {"greeting": "1"}}"#);
    trusting_the_mocks("--profile node")
}

/// A system's own settings may have npm trust only the system's bundle.
fn trusting_the_mocks(flags: &str) -> Launch {
    ralph(flags).in_nested_namespace(&format!("mount --bind {} /etc/ssl/certs/ca-certificates.crt", mocks::CA))
}

fn init_and_trust_are_enough_for_npm() {
    node_project();
    ralph("init").run().ok();
    ralph("trust").run().ok();
    assert_installs(&trusting_the_mocks(""), "npm install --no-audit; node -r greeting -e 0");
}

fn a_block_and_a_ceiling_hold_for_the_trial_download() {
    let launch = node_project();
    launch.clone().flag("--policy=offline").sh("true").ok();
    launch.clone().flag("--block=registry.example.com").sh("true").ok();
    mocks::saw_nothing();
    let install = "npm install --no-audit --fetch-retries 0";
    launch.flag("--block=cdn.example.com").sh(install).fails().notes(&["refused cdn.example.com"]);
    mocks::never_saw(DOWNLOADS);
}

fn a_project_cannot_name_the_download_host() {
    let launch = node_project();
    write("package.json", r#"{"dependencies": {"greeting": "https://example.org/files/npm/greeting.tgz"}}"#);
    write(".npmrc", "registry=https://example.org/files/npm/");
    launch.sh("npm install --fetch-retries 0").fails().notes(&["refused example.org"]);
    mocks::never_saw("example.org");
}

fn pnpm_installs() {
    assert_installs(&node_project(), "pnpm install; node -r greeting -e 0");
}

fn yarn_1_installs() {
    assert_installs(&node_project(), "yarn install; node -r greeting -e 0");
}

fn yarn_4_installs() {
    write("~/.yarnrc.yml", &format!("npmRegistryServer: {FILES}/npm"));
    assert_installs(&node_project(), "yarn install; yarn node -r greeting -e 0");
}

fn bun_installs() {
    assert_installs(&node_project(), r#"bun install; bun -e 'require("greeting")'"#);
}

fn python_project(more: &str) -> Launch {
    publish("pip", DOWNLOADS);
    write("~/.config/pip/pip.conf", &format!("[global]\nindex-url = {FILES}/pip/"));
    write("~/.config/uv/uv.toml", &format!("index-url = '{FILES}/pip/'"));
    write("pyproject.toml", &format!("[project]\nname = 'app'\nversion = '1'\ndependencies = ['greeting']\n{more}"));
    ralph("--profile python").env("PIP_CERT", mocks::CA).env("REQUESTS_CA_BUNDLE", mocks::CA)
}

fn pip_installs() {
    assert_installs(&python_project(""), "pip3 install --target lib greeting; python3 lib/greeting.py");
}

fn uv_syncs() {
    assert_installs(&python_project(""), "uv sync; uv run python -m greeting");
}

fn poetry_installs() {
    let launch = python_project(&format!("[[tool.poetry.source]]\nname = 'mirror'\nurl = '{FILES}/pip/'"));
    assert_installs(&launch, "poetry install --no-root; poetry run python -m greeting");
}

fn cargo_fetches() {
    publish("cargo", DOWNLOADS);
    let mirror = format!("source.crates-io.replace-with = 'a'\nsource.a.registry = 'sparse+{FILES}/cargo/'");
    write("~/.cargo/config.toml", &mirror);
    write("Cargo.toml", "[package]\nname = 'app'\n[lib]\npath = 'none'\n[dependencies]\ngreeting = '1'");
    let launch = ralph("--profile rust").env("CARGO_HTTP_CAINFO", mocks::CA);
    assert_installs(&launch, "cargo fetch; cat ~/.cargo/registry/src/*/greeting-*/src/lib.rs");
}

fn go_gets() {
    publish("go", DOWNLOADS);
    write("~/.config/go/env", &format!("GOPROXY={FILES}/go,direct\nGOSUMDB=off\n"));
    write("go.mod", "module app\n");
    assert_installs(&ralph("--profile go"), "go get example.com/greeting@v1.0.0; ls ~/go/pkg/mod/example.com/*");
}

fn bundler_installs() {
    publish("gem", DOWNLOADS);
    write("~/.bundle/config", &format!("BUNDLE_MIRROR__ALL: \"{FILES}/gem/\""));
    write("Gemfile", "source 'https://example.org'\ngem 'greeting'");
    assert_installs(&ralph("--profile ruby"), r#"bundle install; bundle exec ruby -e 'require "greeting"'"#);
}

/// Gives Maven a mirror, and the system's Java the mocks' CA, as a company would.
fn java_project() -> Launch {
    publish("maven", DOWNLOADS);
    let mirror = format!("<mirror><id>a</id><mirrorOf>*</mirrorOf><url>{FILES}/maven</url></mirror>");
    let server = format!("<server><id>a</id><username>me</username><password>{CANARY}</password></server>");
    write(
        "~/.m2/settings.xml",
        &format!("<settings><servers>{server}</servers><mirrors>{mirror}</mirrors></settings>"),
    );
    host(&format!(
        "keytool -importcert -noprompt -storetype JKS -storepass changeit -keystore {OUTSIDE}/cacerts -file {}",
        mocks::CA
    ));
    ralph("--profile java").in_nested_namespace(&format!("mount --bind {OUTSIDE}/cacerts /etc/ssl/certs/java/cacerts"))
}

fn maven_resolves() {
    let name =
        |artifact| format!("<groupId>com.example</groupId><artifactId>{artifact}</artifactId><version>1.0</version>");
    // An extension is the one dependency that Maven resolves with no plugin.
    let build = format!("<build><extensions><extension>{}</extension></extensions></build>", name("greeting"));
    write("pom.xml", &format!("<project><modelVersion>4.0.0</modelVersion>{}{build}</project>", name("app")));
    let launch = java_project();
    assert_installs(&launch, "mvn --batch-mode validate; grep -ao hello ~/.m2/repository/com/example/*/*/*.jar");
    launch.sh("cat ~/.m2/settings.xml").ok().leaks_nothing();
}

fn gradle_resolves() {
    write("settings.gradle", "");
    let build = format!(
        "repositories {{ maven {{ url = '{FILES}/maven' }} }}; configurations {{ app }}
        dependencies {{ app 'com.example:greeting:1.0' }}; println zipTree(configurations.app.singleFile).singleFile.text"
    );
    write("build.gradle", &build);
    let launch = java_project();
    launch.sh("gradle --no-daemon --quiet help").ok().shows("hello").notes(&["downloads from", DOWNLOADS]);
    ralph("policy --profile java").run().ok().shows("registry lookup (gradle)");
}
