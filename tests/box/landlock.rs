//! What only the landlock backend does, for want of mounts and of a network of its own.

use std::net::TcpStream;

use crate::network::wire;
use crate::support::mocks::{OWN, PUBLIC};
use crate::support::*;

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
    }
    [Hosts] => {
        the_proxy_wants_its_password_and_takes_a_retry,
        a_direct_connection_is_refused_with_a_notice,
        a_server_on_every_address_is_reached_only_over_the_loopback,
    }
    [Python] => {
        there_is_no_udp,
    }
};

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
    assert!(ralph("--ro docs").is_refused_by_landlock());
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

fn the_proxy_wants_its_password_and_takes_a_retry() {
    wire(&ralph("--allow example.com"), "log_in example.com:80").prints("407\n407\n200");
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
