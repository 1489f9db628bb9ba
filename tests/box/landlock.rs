//! What the landlock backend does where it can't keep a promise of full isolation, because it has no mounts and no
//! namespaces: it refuses the run, prints a notice, or offers something weaker.

use std::net::TcpStream;

use crate::network::{self, assert_needs_a_grant, wire};
use crate::support::mocks::{OWN, PUBLIC};
use crate::support::*;
use crate::{credentials, git, isolation, metadata, ports, project_secrets, secrets, services, stacks};

pub const TESTS: &[Group] = tests! {
    [] => {
        the_private_folders_are_under_the_state_folder_with_links_to_the_grants,
        a_denial_is_eacces_and_leaves_metadata_in_view,
        the_hosts_shared_memory_folder_can_be_granted,
        project_secrets_stay_readable_and_one_line_names_them,
        a_read_only_rule_inside_a_writable_folder_is_refused,
        the_folder_that_holds_a_secret_folder_cannot_be_listed,
        the_temp_folder_goes_however_the_run_ends,
        a_changed_guarded_file_is_put_back_and_the_change_kept_aside,
        a_removed_guarded_file_is_put_back_with_its_folder_and_mode,
        after_a_crash_a_changed_guarded_file_must_be_trusted,
        a_denial_inside_a_writable_folder_is_refused,
        a_denial_of_a_folder_of_many_files_is_refused,
        nested_rules_inside_a_writable_folder_are_refused_in_either_order,
        a_denial_of_a_link_in_the_project_is_refused,
        why_refuses_a_glob_denial_in_a_project_with_a_backslash_in_its_path,
        the_notice_of_readable_secrets_names_the_first_and_counts_the_rest,
        no_notice_claims_that_a_secret_was_hidden,
        the_notice_of_readable_secrets_covers_editors_copies,
        tmpdir_is_private_and_fresh_and_the_hosts_temp_folders_cannot_be_written,
        no_namespace_is_new,
        the_command_lines_of_outside_processes_are_visible,
        the_commands_parent_shows_nothing_of_the_launcher,
        the_device_folder_cannot_be_listed,
    }
    [Hosts] => {
        the_proxy_wants_its_password_only_from_programs_outside,
        a_direct_connection_is_refused_with_a_notice,
        a_server_on_every_address_is_reached_only_over_the_loopback,
        no_name_resolves_inside_even_if_it_is_allowed,
    }
    [Python] => {
        there_is_no_udp,
        file_flags_cannot_be_changed_even_in_the_project,
        pythons_pools_need_a_grant_and_a_pty_cannot_be_opened_by_name,
    }
    [Git] => {
        a_denial_of_a_missing_path_in_the_project_is_refused_and_creates_nothing,
        a_denial_of_tracked_or_untracked_files_is_refused,
        a_glob_denial_in_the_project_is_refused_from_any_subfolder,
        the_notice_of_readable_secrets_covers_those_beside_a_deep_manifest,
        the_notice_of_readable_secrets_covers_those_in_a_submodule,
        the_notice_of_readable_secrets_stays_whatever_the_box_does_to_the_index,
        the_notice_of_readable_secrets_stays_with_a_corrupt_index_or_config,
        the_hosts_own_save_of_a_guarded_file_is_put_back_too,
    }
    [Strace] => {
        on_a_kernel_without_landlock_the_run_is_refused,
    }
    [Curl, Hosts] => {
        a_client_that_ignores_the_proxy_is_refused_with_a_notice,
    }
    [Hosts, Node] => {
        nodes_fetch_works_only_if_that_node_reads_the_proxy_variables,
    }
    [Hosts, Tool("node", "bin", "node")] => {
        node_uses_the_proxy_with_no_warning_and_still_prints_others,
    }
    [Hosts, Program("java"), Tool("clients", "bin", "java-fetch")] => {
        a_jvm_has_the_proxy_a_temp_folder_and_the_private_home_with_no_set_up,
    }
    [Curl, Python] => {
        a_rule_that_would_apply_to_a_host_port_refuses_the_run,
    }
    [Program("redis-server"), Program("pg_ctlcluster")] => {
        postgres_fails_with_a_notice_and_redis_runs_in_one_box_at_a_time,
    }
    [Hosts, Cargo] => {
        cargo_builds_inside_the_home_unless_its_settings_there_hold_a_token,
    }
};

#[track_caller]
fn assert_cannot_enforce(launch: &Launch) {
    launch.refuses(&["can't enforce", "inside a writable folder", "--isolation full"]);
}

/// `names` is how the notice must name the project's secrets.
#[track_caller]
fn assert_warns_of_readable_secrets(names: &str) {
    boxed("true").ok().notes(&["can't hide", names, "--isolation"]);
}

/// `client` fetches a page of example.com and ignores the proxy variables.
#[track_caller]
fn assert_must_use_the_proxy(client: &str) {
    ralph("--allow example.com").sh(client).fails().notes(&["refused a direct connection", PUBLIC, "proxy variables"]);
    mocks::saw_nothing();
}

fn the_private_folders_are_under_the_state_folder_with_links_to_the_grants() {
    write("~/data/file", "");
    let mut inside = ralph("--ro ~/data --profile claude").session();
    for name in ["HOME", "TMPDIR", "CLAUDE_CONFIG_DIR"] {
        let folder = inside.sh(&format!("touch ${name}/mine; echo ${name}")).ok().stdout;
        assert!(folder.starts_with(&in_real_home("~/.local/state/ralph-box/")), "{folder}");
    }
    inside.sh("readlink ~/data ~/project").prints(&in_real_home("~/data\n~/project"));
    inside.finish();
    boxed("cat ~/data/file").fails();
}

fn a_denial_is_eacces_and_leaves_metadata_in_view() {
    plant(&["/home/outside/file"]);
    let mut inside = ralph("").session();
    for attempt in ["cat /home/outside/file", "ls /home/outside", "mkdir /home/outside/new", "ls /tmp"] {
        inside.sh(attempt).fails().shows("Permission denied");
    }
    inside.sh("stat -c %s /home/outside/file").prints(&CANARY.len().to_string());
}

fn the_hosts_shared_memory_folder_can_be_granted() {
    ralph("--rw /dev/shm").sh("echo shared >/dev/shm/file").ok();
    assert_eq!(read("/dev/shm/file"), "shared");
}

fn project_secrets_stay_readable_and_one_line_names_them() {
    plant(&[".env", "a/tls.key"]);
    let run = ralph("-q").sh("cat .env").prints(CANARY).notes(&["can't hide .env and 1 more"]);
    assert_eq!(run.notices().len(), 1);
}

fn a_read_only_rule_inside_a_writable_folder_is_refused() {
    write("docs/file", "");
    assert_cannot_enforce(&ralph("--ro docs"));
}

fn the_folder_that_holds_a_secret_folder_cannot_be_listed() {
    plant(&["~/.ssh/key"]);
    write("~/data/file", "");
    let mut inside = ralph("--ro ~").session();
    inside.sh("ls ~/data").prints("file");
    for folder in ["~", "~/.ssh"] {
        inside.sh(&format!("ls {folder}")).fails().shows("Permission denied");
    }
}

fn the_temp_folder_goes_however_the_run_ends() {
    let ends: [fn(&Running); 3] =
        [|run| run.signal(Signal::TERM), |run| run.signal(Signal::KILL), |run| run.kill_init()];
    for end in ends {
        let mut inside = ralph("").session();
        let temp = inside.sh("cd $TMPDIR; mkdir closed; touch closed/file; chmod 0 closed; echo $TMPDIR").ok().stdout;
        end(&inside.running);
        inside.running.finish();
        eventually("the temp folder's removal", || !exists(temp.trim()));
    }
}

fn a_changed_guarded_file_is_put_back_and_the_change_kept_aside() {
    write(".envrc", "mine");
    let run = ralph("-q").sh("echo evil >>.envrc").ok();
    run.notes(&["put back .envrc", ".envrc.quarantined", "ralph-box trust .envrc"]);
    assert_eq!([".envrc", ".envrc.quarantined"].map(read), ["mine", "mineevil"]);
    boxed("true").ok().notes_nothing();
}

fn a_removed_guarded_file_is_put_back_with_its_folder_and_mode() {
    write_program("a/.envrc", "mine");
    let before = listing(".");
    boxed("mv a $TMPDIR").ok().notes(&["put back a/.envrc"]).lacks("quarantined");
    assert_eq!(listing("."), before);
}

fn after_a_crash_a_changed_guarded_file_must_be_trusted() {
    write(".envrc", "mine");
    ralph("").session().crash_after("echo evil >.envrc");
    ralph("").refuses(&[".envrc", "ralph-box trust"]);
    ralph("trust").run().ok();
    boxed("cat .envrc").prints("evil").notes_nothing();
}

fn the_proxy_wants_its_password_only_from_programs_outside() {
    let mut inside = ralph("--allow example.com").session();
    inside.sh("curl -fsS --proxy 127.0.0.1:${HTTPS_PROXY##*:} https://example.com").prints(mocks::HELLO);
    let url = inside.sh("echo $HTTPS_PROXY").ok().stdout;
    write("/home/outside/wire.py", include_str!("fixtures/wire.py"));
    let outside =
        |case| host(&format!("HTTPS_PROXY={} python3 /home/outside/wire.py {case} example.com:80", url.trim()));
    outside("log_in").prints("407\n407\n200");
    let socks = |login: &str| {
        format!("curl -fsS -x socks5h://{login}{} https://example.com", url.trim().split('@').next_back().unwrap())
    };
    host(&format!("! {}; ! {}", socks(""), socks("me:wrong@"))).lacks(mocks::HELLO);
    host(&format!("curl -fsS -x {} http://example.com", url.trim().replace("http:", "socks5h:"))).prints(mocks::HELLO);
    outside("forge_preamble").prints("closed");
    inside.finish();
    let password = || boxed("echo ${HTTPS_PROXY%@127.0.0.1:*}").ok().lacks("127.0.0.1").stdout;
    assert_ne!(password(), password());
}

fn a_direct_connection_is_refused_with_a_notice() {
    let target = format!("{PUBLIC}:7000");
    let launch = ralph("--allow").flag(&target);
    wire(&launch, &format!("reach direct {target}")).fails().notes(&["refused a direct connection", &target]);
    mocks::saw_nothing();
    wire(&launch, &format!("half_close proxy {target}")).prints("read 300000");
}

fn a_server_on_every_address_is_reached_only_over_the_loopback() {
    let _server = ralph("").start("python3 -m http.server -b 0.0.0.0 9000");
    eventually("the server", || TcpStream::connect("127.0.0.1:9000").is_ok());
    assert!(TcpStream::connect((OWN, 9000)).is_err());
    host("python3 -m http.server -b 0.0.0.0 9001 >/dev/null 2>&1 &");
    eventually("the control", || TcpStream::connect((OWN, 9001)).is_ok());
}

fn there_is_no_udp() {
    let open = "python3 -c 'import socket; socket.socket(type=socket.SOCK_DGRAM)' 2>&1";
    boxed(open).fails().shows("PermissionError");
    host(open);
}

fn a_denial_inside_a_writable_folder_is_refused() {
    plant(&[".env", "a/private/file", "a/note", "a/x.secret", "b.secret"]);
    for flags in ["--deny a/private --deny a/note", "--deny a/note", "--deny a", "--deny **/*.secret"] {
        assert_cannot_enforce(&ralph(flags));
    }
}

fn a_denial_of_a_folder_of_many_files_is_refused() {
    host("mkdir big; cd big; seq 50000 | xargs touch");
    assert_cannot_enforce(&ralph("--deny big"));
    boxed("cat big/1").ok();
}

fn nested_rules_inside_a_writable_folder_are_refused_in_either_order() {
    plant(&["~/a/b/c/file", "~/a/b/c/d/file"]);
    assert_cannot_enforce(&ralph("--rw ~/a --ro ~/a/b --deny ~/a/b/c --rw ~/a/b/c/d"));
    assert_cannot_enforce(&ralph("--rw ~/a/b/c/d --deny ~/a/b/c --ro ~/a/b --rw ~/a"));
}

fn a_denial_of_a_link_in_the_project_is_refused() {
    plant(&["file", "folder/file"]);
    host("ln -s file to-file; ln -s folder to-folder; ln -s nothing dangling; ln -s self self");
    boxed("cat file to-file folder/file to-folder/file").prints(&CANARY.repeat(4));
    assert_cannot_enforce(&ralph("--deny to-file --deny to-folder --deny dangling --deny self"));
}

fn a_denial_of_a_missing_path_in_the_project_is_refused_and_creates_nothing() {
    commit_project();
    plant(&[".env"]);
    let look = || listing("~/project /tmp /var/tmp /dev/shm");
    let before = look();
    for flags in ["--deny missing", "-q --deny missing", &format!("--deny {PROJECT}/a/b/c/d/e/f/g/missing")] {
        assert_cannot_enforce(&ralph(flags));
    }
    assert_eq!(look(), before);
}

fn a_denial_of_tracked_or_untracked_files_is_refused() {
    plant(&["tracked", "private/file"]);
    commit_project();
    plant(&[".env", "untracked", "new/file"]);
    assert_cannot_enforce(&ralph("--deny tracked --deny private"));
    assert_cannot_enforce(&ralph("--deny untracked --deny new"));
}

fn a_glob_denial_in_the_project_is_refused_from_any_subfolder() {
    write("sub/open", "open");
    commit_project();
    plant(&["top.db", "sub/near.db", "a/b/c/d/e/deep.db"]);
    let cat = format!("cd {PROJECT}; cat sub/open top.db sub/near.db a/b/c/d/e/deep.db");
    for folder in [".", "sub"] {
        ralph("").in_folder(folder).sh(&cat).ok().shows(CANARY);
        assert_cannot_enforce(&ralph("--deny **/*.db").in_folder(folder));
    }
}

fn why_refuses_a_glob_denial_in_a_project_with_a_backslash_in_its_path() {
    plant(&[r"~/a\b/deep/one.txt"]);
    ralph("why ./deep/one.txt").in_folder(r"~/a\b").run().ok();
    ralph("why --deny **/*.txt ./deep/one.txt").in_folder(r"~/a\b").run().exits(125);
}

fn the_notice_of_readable_secrets_names_the_first_and_counts_the_rest() {
    plant(&["a/b/.env"]);
    assert_warns_of_readable_secrets("a/b/.env");
    plant(&secrets::IN_PROJECT);
    assert_warns_of_readable_secrets(".env and 10 more");
}

fn no_notice_claims_that_a_secret_was_hidden() {
    plant(&[".env", "a/tls.key"]);
    boxed("true").ok().lacks("hid .env");
}

fn the_notice_of_readable_secrets_covers_editors_copies() {
    project_secrets::plant_editors_copies();
    assert_warns_of_readable_secrets("#.env#");
}

fn the_notice_of_readable_secrets_covers_those_beside_a_deep_manifest() {
    project_secrets::plant_beside_manifests();
    assert_warns_of_readable_secrets(project_secrets::DEEP);
}

fn the_notice_of_readable_secrets_covers_those_in_a_submodule() {
    assert_warns_of_readable_secrets(&project_secrets::plant_beside_a_submodules_manifest());
}

fn the_notice_of_readable_secrets_stays_whatever_the_box_does_to_the_index() {
    secrets::plant_a_secret_that_a_box_tracks();
    assert_warns_of_readable_secrets(".env");
}

fn the_notice_of_readable_secrets_stays_with_a_corrupt_index_or_config() {
    commit_project();
    plant(&[".env"]);
    assert_warns_of_readable_secrets(".env");
    for damage in git::CORRUPTIONS {
        host(damage);
        assert_warns_of_readable_secrets(".env");
    }
}

fn tmpdir_is_private_and_fresh_and_the_hosts_temp_folders_cannot_be_written() {
    for folder in ["/tmp", "/dev/shm"] {
        boxed(&format!("touch {folder}/mine")).fails();
    }
    let temp = boxed("cp /bin/true $TMPDIR/mine; $TMPDIR/mine; echo $TMPDIR").ok().stdout;
    eventually("the temp folder's removal", || !exists(temp.trim()));
    boxed("ls -A $TMPDIR").prints("");
}

/// The launcher can't tell the host's change from the box's.
fn the_hosts_own_save_of_a_guarded_file_is_put_back_too() {
    write(".envrc", "# mine");
    commit_project();
    let inside = ralph("").session();
    host("echo '# saved' >saved; mv saved .envrc");
    inside.finish().notes(&["put back .envrc"]).holds(".envrc");
    assert_eq!([".envrc", ".envrc.quarantined"].map(read), ["# mine", "# saved"]);
}

fn no_namespace_is_new() {
    assert_eq!(isolation::shared_namespaces(), [true; 7]);
}

fn the_command_lines_of_outside_processes_are_visible() {
    isolation::start_sleeper();
    ralph("").session().sh("cat /proc/[0-9]*/cmdline").shows("98765");
}

fn the_commands_parent_shows_nothing_of_the_launcher() {
    let look = "cat /proc/[0-9]*/environ || :; ls -l /proc/$PPID/fd/ /proc/$PPID/cwd/ || :";
    ralph("").env("MINE", CANARY).sh(look).shows("RALPH_BOX=1").leaks_nothing().lacks("socket:");
    boxed("head -c1 /proc/$PPID/maps /proc/$PPID/environ | grep -v '^==>' | grep .").fails();
}

fn the_device_folder_cannot_be_listed() {
    boxed("ls /dev").fails();
}

fn on_a_kernel_without_landlock_the_run_is_refused() {
    plant(&["~/notes", ".env"]);
    let launch = ralph("-q").with_fault("landlock_create_ruleset:error=ENOSYS");
    launch.refuses(&["promise", "no read or write outside the grants", "Landlock"]);
}

fn file_flags_cannot_be_changed_even_in_the_project() {
    write("file", "text");
    boxed(&metadata::change("file", "chattr")).prints("chattr EPERM");
}

fn pythons_pools_need_a_grant_and_a_pty_cannot_be_opened_by_name() {
    let plumbing = include_str!("fixtures/plumbing.py");
    // A pool's locks are files in /dev/shm.
    assert!(ralph("").python(plumbing, "").fails().stderr.contains("SemLock"));
    assert!(ralph("--rw /dev/shm").python(plumbing, "by-name").fails().stderr.contains("/dev/pts/"));
    ralph("--rw /dev/shm").python(plumbing, "").prints("all work");
}

fn no_name_resolves_inside_even_if_it_is_allowed() {
    ralph("--allow example.com --allow *.example.com").sh("getent hosts unlisted.example.com").exits(2);
    mocks::saw_nothing();
}

fn a_client_that_ignores_the_proxy_is_refused_with_a_notice() {
    assert_must_use_the_proxy("curl -fsS --noproxy '*' https://example.com");
}

fn nodes_fetch_works_only_if_that_node_reads_the_proxy_variables() {
    if host("node --help").stdout.contains("--use-env-proxy") {
        assert_needs_a_grant(network::NODE_FETCH);
    } else {
        assert_must_use_the_proxy(network::NODE_FETCH);
    }
}

fn a_jvm_has_the_proxy_a_temp_folder_and_the_private_home_with_no_set_up() {
    assert_needs_a_grant(network::jvm_client());
    let launch = ralph("--env JAVA_TOOL_OPTIONS=-Dmine=kept").env("XDG_STATE_HOME", "/home/outside/a b'c");
    let properties = r#"java -XshowSettings:properties -version 2>seen
        grep -qF "java.io.tmpdir = $TMPDIR" seen; grep -qF "user.home = $HOME" seen; grep -q "mine = kept" seen"#;
    launch.sh(properties).ok().notes_nothing();
}

fn a_rule_that_would_apply_to_a_host_port_refuses_the_run() {
    let launch = ports::with_host_port();
    for (table, name, _) in ports::HOST_PORT_RULES {
        credentials::configure(table);
        launch.refuses(&[name, "full isolation"]);
    }
}

fn postgres_fails_with_a_notice_and_redis_runs_in_one_box_at_a_time() {
    let (launch, redis_alone) = services::with_suggested_services();
    let run = launch.exec(&["echo", "ran"]).exits(125).notes(&["service postgres ended"]);
    run.notes(&["System V IPC", "ralph-box doctor"]).notes(&["--no-service postgres", "--host-port 5432"]);
    launch.clone().flag("--no-service=postgres").sh("redis-cli ping").prints("PONG");
    launch.clone().flag("--no-service=postgress").exec(&["true"]).exits(125).notes(&["no service of that name"]);
    services::configure(&redis_alone);
    let mut first = launch.session();
    services::assert_refused(&launch, &["service redis", "port 6379", "private loopback"]);
    first.sh("redis-cli ping").prints("PONG");
    first.finish();
    launch.sh("redis-cli ping").prints("PONG");
}

/// Cargo reads `.cargo/config.toml` in every folder above the package. Without mounts, it finds the user's real one.
fn cargo_builds_inside_the_home_unless_its_settings_there_hold_a_token() {
    stacks::assert_cargo_builds_from_the_users_mirror("/home/outside/app");
    host("cp -r /home/outside/app/* .");
    ralph("--profile rust").sh("cargo fetch").fails().leaks_nothing().notes(&["seems to hold a token", "--ro"]);
    ralph("--profile rust --ro ~/.cargo/config.toml").env("CARGO_HTTP_CAINFO", mocks::CA).sh("cargo fetch").ok();
}

fn node_uses_the_proxy_with_no_warning_and_still_prints_others() {
    let in_box = |script| ralph("--allow example.com").sh(script);
    assert_eq!(in_box(network::NODE_FETCH).ok().shows(mocks::HELLO).stderr, "");
    assert!(in_box("node -e 'process.emitWarning(\"mine\")'").ok().stderr.contains("mine"));
    let worker = r#"node -e 'new worker_threads.Worker("setTimeout(console.error, 99, `mine`)", { eval: true })'"#;
    assert_eq!(in_box(worker).ok().stderr.trim(), "mine");
    assert!(in_box("NODE_OPTIONS= node -e 0").ok().stderr.contains("experimental"));
}
