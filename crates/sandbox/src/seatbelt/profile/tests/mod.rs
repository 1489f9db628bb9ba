mod properties;
mod scheme;

use std::sync::Arc;

use policy::{Guarded, Private, StandIn};

use super::model::Model;
use super::path_table::LONGEST_PATH;
use super::*;

const PROJECT: &str = "/Users/me/app";
const HOME: &str = "/Users/me/.local/state/ralph-box/app/home";
const TEMP: &str = "/Users/me/.local/state/ralph-box/run/tmp";
const GENERATED: &str = "/Users/me/.local/state/ralph-box/run/generated";

fn inputs(policy: &Policy) -> Inputs<'_> {
    let (temp, generated, tty) = (TEMP.as_ref(), GENERATED.as_ref(), Some("/dev/ttys004".as_ref()));
    Inputs { policy, run: "ralph-box.1", temp, generated, proxy_port: 50000, tty, streams: &[] }
}

fn allowing(mut policy: Policy, services: &[Service]) -> Policy {
    policy.macos.services = services.into();
    policy
}

fn with_every_switch(policy: Policy) -> Policy {
    allowing(policy, &[SWITCHES.map(|(service, _)| service).as_slice(), &[Service::Localhost]].concat())
}

fn with(mut policy: Policy, rules: &[(&str, Tier, Origin)]) -> Policy {
    rules.iter().for_each(|(path, tier, origin)| Arc::make_mut(&mut policy.files).add(path.into(), *tier, *origin));
    policy
}

fn granting(rules: &[(&str, Tier)]) -> Policy {
    with(Policy::default(), &rules.iter().map(|&(path, tier)| (path, tier, Origin::FLAG)).collect::<Vec<_>>())
}

fn project() -> Policy {
    let rules = [
        ("/dev", Tier::Denied, Origin::Private),
        ("/tmp", Tier::Denied, Origin::Private),
        ("/usr", Tier::ReadOnly, Origin::BuiltIn("default")),
        ("/private/etc", Tier::ReadOnly, Origin::BuiltIn("default")),
        ("/private/etc/sudoers", Tier::Denied, Origin::Secret),
        ("/private/var/run/db.sock", Tier::ReadWrite, Origin::FLAG),
        ("/Users/me", Tier::Denied, Origin::Private),
        ("/Users/me/.local/state/ralph-box", Tier::Denied, Origin::Secret),
        ("/Users/me/.ssh", Tier::Denied, Origin::Secret),
        ("/Users/me/.ssh/deploy", Tier::Auth, Origin::FLAG),
        (PROJECT, Tier::ReadWrite, Origin::Project),
        ("/Users/me/app/.git/config", Tier::ReadOnly, Origin::Guard),
        ("/Users/me/app/.git/hooks", Tier::ReadOnly, Origin::Guard),
        ("/Users/me/app/api/.env", Tier::Denied, Origin::ProjectSecret),
    ];
    let mut policy = with(Policy::default(), &rules);
    Arc::make_mut(&mut policy.files).links.insert("/Users/me/links/app".into(), "../app".into());
    Arc::make_mut(&mut policy.guards).paths.insert("/Users/me/app/tools/hooks".into(), Guarded::Hooks);
    Arc::make_mut(&mut policy.guards).paths.insert("/Users/me/app/lib/.git".into(), Guarded::Pointer);
    Arc::make_mut(&mut policy.guards).roots.insert(PROJECT.into());
    Arc::make_mut(&mut policy.guards).names.push(".envrc".into());
    policy.network.allow = ["example.com", "127.0.0.1:5432"].map(|rule| rule.parse().unwrap()).into();
    policy.private.push(Private {
        stored: HOME.into(),
        replaces: None,
        variable: Some("HOME".into()),
        seeds: Vec::new(),
    });
    policy
}

fn model(policy: &Policy) -> Model {
    Model::new(&generate(&inputs(policy)).unwrap())
}

/// A subject that starts with `./` is in the project.
#[track_caller]
fn check(model: &Model, operations: &str, allowed: &[&str], denied: &[&str]) {
    for operation in operations.split(' ') {
        for (subjects, expected) in [(allowed, true), (denied, false)] {
            for subject in subjects {
                let subject =
                    subject.strip_prefix("./").map_or(subject.to_string(), |rest| format!("{PROJECT}/{rest}"));
                assert_eq!(model.allows(operation, &subject), expected, "{operation} {subject}");
            }
        }
    }
}

#[test]
fn profiles_match_their_snapshots() {
    let (project, empty) = (project(), with_every_switch(Policy::default()));
    let switches = Inputs { tty: None, ..inputs(&empty) };
    for (name, inputs, expected) in [
        ("project", inputs(&project), include_str!("snapshots/project.sb")),
        ("switches", switches, include_str!("snapshots/switches.sb")),
    ] {
        // The templates can be read where they are; a snapshot shows their order.
        let mut actual = generate(&inputs).unwrap().to_string();
        let templates = [BASE, DEVICES, EXITS].into_iter().chain(SWITCHES.map(|(_, rules)| rules));
        let names = ["base", "devices", "exits", "keychain", "trustd", "shared-memory", "preferences"];
        for (template, name) in templates.zip(names) {
            actual = actual.replace(template, &format!("; <{name}.sb>\n"));
        }
        if std::env::var_os("UPDATE_SNAPSHOTS").is_some() {
            std::fs::write(
                Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("src/seatbelt/profile/tests/snapshots/{name}.sb")),
                actual,
            )
            .unwrap();
        } else {
            assert!(actual == expected, "{name}.sb differs; UPDATE_SNAPSHOTS=1 rewrites it to:\n{actual}");
        }
    }
}

#[test]
fn the_boxs_own_folders_open_inside_the_denied_state_folder() {
    let [home, temp, generated] = [HOME, TEMP, GENERATED].map(|folder| format!("{folder}/file"));
    let beside = "/Users/me/.local/state/ralph-box/run/log";
    let model = model(&project());
    check(&model, "file-read-data", &[&home, &temp, &generated], &[beside, "/Users/me/file", "/private/tmp/file"]);
    check(&model, "file-write-data file-write-create file-write-unlink", &[&home, &temp], &[&generated, beside]);
    check(&model, "file-write-create file-write-unlink", &[], &[HOME, TEMP, GENERATED, PROJECT]);
}

#[test]
fn the_way_to_a_grant_can_be_seen_but_not_listed() {
    let mut policy = with(project(), &[("/Users/me/app/closed", Tier::Denied, Origin::FLAG)]);
    Arc::make_mut(&mut policy.files)
        .stand_ins
        .insert("/Users/me/app/closed/tracked".into(), StandIn { text: String::new(), tracked: None });
    let seen = ["/Users", "/Users/me/.ssh", "/Users/me/links", "/Users/me/links/app", "./api/.env", "./closed/tracked"];
    check(&model(&policy), "file-read-metadata", &seen, &["/Users/you", "/Users/me/.ssh/other", "./closed/other"]);
    check(&model(&policy), "file-read-data file-read-xattr", &[], &seen);
}

#[test]
fn protected_paths_and_their_folders_stay_in_place_in_any_case() {
    let fixed = ["./.git", "./.GIT", "./.git/config", "./.Git/CONFIG", "./.git/hooks/x", "./API", "./api/.ENV"];
    let free = ["./.git/index", "./.git/config.lock", "./.github", "./api/main.rs", "./api/xenv"];
    let model = model(&project());
    check(&model, "file-write-unlink file-write-create file-link file-clone", &free, &fixed);
    check(&model, "file-write-data", &free, &["./.git/config", "./.GIT/Hooks/x", "./api/.env"]);
    check(&model, "file-read-data", &["./.git/config"], &["./api/.env", "./Api/.Env"]);
    check(&model, "file-link", &[], &["/usr/bin/true", "/Users/me/.ssh/deploy", "/Users/you/file"]);
    check(&model, "file-clone", &["/private/etc/hosts"], &["/private/etc", "/Users/you/file"]);
}

#[test]
fn an_absent_guard_cannot_be_created_unless_git_needs_it_or_it_is_lifted() {
    let absent = ["./tools/hooks", "./tools/HOOKS/pre-commit", "./tools"];
    check(&model(&project()), "file-write-create", &["./lib/.git", "./.envrc", "./tools/other"], &absent);
    let lifted = with(project(), &[("/Users/me/app/tools/hooks", Tier::ReadWrite, Origin::FLAG)]);
    check(&model(&lifted), "file-write-create file-write-unlink", &absent, &[]);
}

#[test]
fn a_rule_holds_in_every_spelling() {
    let policy = granting(&[
        ("/System/Volumes/Data/Users/me/", Tier::ReadOnly),
        ("/Users/me/a", Tier::Denied),
        ("/private/tmp", Tier::ReadWrite),
        ("/tmp/b", Tier::Denied),
    ]);
    let model = model(&with(policy, &[("/tmp", Tier::Denied, Origin::Private)]));
    let open = ["/Users/me/x", "/System/Volumes/Data/Users/me/x", "/private/tmp/x"];
    let shut = ["/Users/me/a", "/System/Volumes/Data/Users/me/a", "/private/tmp/b", "/System/Volumes/Data/Users/you"];
    check(&model, "file-read-data", &open, &shut);
}

#[test]
fn the_systems_paths_yield_to_a_denial_but_not_of_the_root() {
    let model = model(&granting(&[("/", Tier::Denied), ("/Library/Developer", Tier::Denied)]));
    check(&model, "file-read-data process-exec", &["/usr/lib/dyld"], &["/Library/Developer/CommandLineTools/git"]);
}

#[test]
fn only_the_runs_terminal_opens_and_nothing_types_into_it() {
    let everything = granting(&[("/", Tier::ReadWrite)]);
    for policy in [&project(), &everything] {
        let own = ["/dev/ttys004", "/dev/tty", "/dev/ptmx"];
        check(&model(policy), "file-read-data file-write-data file-ioctl", &own, &["/dev/ttys005", "/dev/ttyp0"]);
        check(&model(policy), "file-ioctl", &[], &["TIOCSTI"]);
    }
    let without = Model::new(&generate(&Inputs { tty: None, ..inputs(&project()) }).unwrap());
    check(&without, "file-read-data file-write-data", &["/dev/null"], &["/dev/tty", "/dev/ttys004", "/dev/disk0"]);
}

#[test]
fn only_the_proxy_and_the_listed_ports_are_reached_and_nothing_listens() {
    let mut policy = project();
    policy.network.allow.push("127.0.0.1:6379".parse().unwrap());
    policy.network.block.push(("127.0.0.1:6379".parse().unwrap(), Origin::FLAG));
    let model = model(&policy);
    check(&model, "network-bind network-inbound", &[], &["local tcp localhost:3000"]);
    let shut = ["remote tcp localhost:6379", "remote tcp example.com:443", "remote udp localhost:50000"];
    check(&model, "network-outbound", &["remote tcp localhost:50000", "remote tcp localhost:5432"], &shut);
    assert_eq!(model.filters_allowing("network-outbound"), ["remote"].into());
    assert!(model.filters_allowing("network*").is_empty());
}

#[test]
fn a_declared_port_or_the_switch_opens_the_boxs_own_servers_but_not_the_hosts() {
    let ends = |end: &str| [3000, 4000, 5000, 5432].map(|port| format!("{end} tcp localhost:{port}"));
    for (services, listens, connects) in [
        (&[][..], [true, false, true, false], [true, false, false, true]),
        (&[Service::Localhost], [true; 4], [true, true, false, true]),
    ] {
        let mut policy = allowing(project(), services);
        (policy.macos.own_ports, policy.macos.closed_ports) = ([3000, 5000].into(), [5000, 5432].into());
        let model = model(&policy);
        assert_eq!(ends("local").map(|end| model.allows("network-bind", &end)), listens);
        assert_eq!(ends("remote").map(|end| model.allows("network-outbound", &end)), connects);
        check(&model, "network-outbound", &["remote tcp localhost:50000"], &["remote tcp example.com:443"]);
    }
}

#[test]
fn a_stream_can_be_examined_but_not_opened() {
    let (policy, streams) = (project(), ["/tmp/out.log".into()]);
    let model = Model::new(&generate(&Inputs { streams: &streams, ..inputs(&policy) }).unwrap());
    check(&model, "file-read-metadata", &["/private/tmp/out.log"], &["/private/tmp/other.log"]);
    check(&model, "file-read-data file-write-data", &[], &["/private/tmp/out.log"]);
}

#[test]
fn the_folders_above_the_project_are_listed_only_with_their_switch() {
    let in_project = |services| Policy { folder: PROJECT.into(), ..allowing(project(), services) };
    check(&model(&in_project(&[])), "file-read-data", &[], &["/Users", "/Users/me"]);
    let closed = ["/Users/me/notes", "/Users/me/.ssh", "/Users/you"];
    check(&model(&in_project(&[Service::ParentFolders])), "file-read-data", &["/Users", "/Users/me"], &closed);
}

#[test]
fn many_hidden_files_make_many_rules_of_a_size_that_compiles() {
    let hidden: Vec<String> = (0..300).map(|number| format!("{PROJECT}/packages/{number:0>60}/.env")).collect();
    let rules: Vec<_> = hidden.iter().map(|path| (path.as_str(), Tier::Denied, Origin::ProjectSecret)).collect();
    let model = model(&with(project(), &rules));
    let sizes = model.rule_sizes();
    assert!(
        sizes.iter().sum::<usize>() > 1 << 16 && sizes.iter().all(|&size| size <= writer::MAX_RULE_SIZE),
        "{sizes:?}"
    );
    check(&model, "file-read-data", &["./packages/a"], &[&hidden[0], &hidden[150], &hidden[299]]);
}

#[test]
fn only_this_runs_name_can_be_looked_up() {
    check(&model(&project()), "mach-lookup", &["ralph-box.1"], &["ralph-box.1.control", "ralph-box.2"]);
}

#[test]
fn sockets_open_in_the_boxs_own_folders_and_by_exact_grant() {
    let model = model(&with(project(), &[("/srv", Tier::ReadWrite, Origin::FLAG)]));
    for (path, binds, connects) in [
        (format!("{TEMP}/s"), true, true),
        (format!("{HOME}/s"), true, true),
        ("/private/var/run/db.sock".into(), false, true),
        (format!("{PROJECT}/s"), false, false),
        ("/srv/s".into(), false, false),
        ("/private/var/run/mDNSResponder".into(), false, false),
    ] {
        assert_eq!(model.allows("network-bind", &format!("local unix-socket {path}")), binds, "{path}");
        assert_eq!(model.allows("network-outbound", &format!("remote unix-socket {path}")), connects, "{path}");
    }
}

#[test]
fn the_exits_stay_shut_and_a_switch_opens_only_its_own() {
    let services = "coreservices.appleevents CoreServices.coreservicesd coreservices.launchservicesd lsd.modifydb \
                    pasteboard.1 windowserver.active metadata.mds cfprefsd.agent dnssd.service ocspd nsurlsessiond";
    for switch in [Service::Localhost, Service::Keychain, Service::Trustd, Service::SharedMemory] {
        let model = model(&allowing(granting(&[("/", Tier::ReadWrite)]), &[switch]));
        let (keychain, trustd) = (switch == Service::Keychain, switch == Service::Trustd);
        assert_eq!(model.allows("ipc-posix-sem", "/the-hosts"), switch == Service::SharedMemory);
        let finds = |service: &str| model.allows("mach-lookup", &format!("com.apple.{service}"));
        assert_eq!([finds("logd"), finds("SecurityServer"), finds("trustd.agent")], [true, keychain, trustd]);
        assert_eq!(services.split(' ').find(|service| finds(service)), None);
        check(&model, "lsopen appleevent-send job-creation user-preference-write file-mount nvram-get", &[], &["/x"]);
        check(&model, "signal process-info-pidinfo", &["same-sandbox"], &["others"]);
        check(&model, "mach-priv-task-port mach-task-name", &[], &["others"]);
        check(&model, "sysctl-read", &["hw.ncpu"], &["kern.procargs2", "kern.proc.all"]);
    }
}

#[test]
fn what_no_rule_can_say_is_refused_in_one_line() {
    let long = format!("/{}", "x".repeat(LONGEST_PATH));
    for (path, expected) in [
        ("a\nb", ProfileError::NotCanonical as fn(PathBuf) -> ProfileError),
        ("/a/../b", ProfileError::NotCanonical),
        ("/a\0b", ProfileError::NotCanonical),
        (&long, |path| ProfileError::TooLong(path, LONGEST_PATH)),
        ("/System", ProfileError::DataVolume),
        ("/System/Volumes/Data", ProfileError::DataVolume),
    ] {
        let error = generate(&inputs(&granting(&[(path, Tier::ReadOnly)]))).unwrap_err();
        assert_eq!(error.to_string().lines().count(), 1);
        assert_eq!(error, expected(path.into()));
    }
    assert_eq!(generate(&Inputs { proxy_port: 0, ..inputs(&project()) }).unwrap_err(), ProfileError::PortZero);
}
