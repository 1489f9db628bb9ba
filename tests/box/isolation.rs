//! What keeps the box apart from the machine's processes, and that set-up fails closed.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::process;

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        the_command_has_no_capabilities_and_can_gain_none,
        outside_processes_cannot_be_signalled_or_have_their_environment_read,
        only_the_boxs_own_processes_can_be_limited_reniced_or_pinned,
        the_hosts_system_v_objects_are_out_of_reach,
        a_signal_to_the_process_group_stays_in_the_box,
        no_path_through_the_root_folder_reaches_a_secret,
        the_command_has_the_callers_cpu_affinity,
        a_path_that_is_not_utf8_can_be_granted_and_denied,
        a_kernel_setting_cannot_be_changed,
        with_a_variable_set_empty_the_command_is_confined_or_does_not_run,
        a_variable_that_names_a_secret_does_not_open_it,
    }
    [] full_only => {
        every_namespace_is_new,
        outside_processes_cannot_be_seen,
        pid_one_shows_nothing_of_the_launcher,
        kernel_settings_and_raw_devices_are_all_read_only_or_missing,
    }
    [Git, Strace] => {
        a_launch_starts_no_helper_program,
    }
    [Python] => {
        dangerous_system_calls_are_refused,
        an_abstract_socket_outside_accepts_nothing,
        a_socket_outside_accepts_nothing_even_where_its_path_is_readable,
        a_hosts_socket_in_the_project_accepts_nothing,
    }
    [Strace] => {
        a_failed_set_up_step_is_named_and_nothing_runs,
        a_launch_does_not_walk_dependencies_or_deep_folders,
    }
    [Strace] full_only => {
        on_a_kernel_without_landlock_the_box_still_confines_and_says_so_once,
    }
};

/// `name` is a path, or starts with `@` for an abstract socket.
#[track_caller]
fn assert_socket_is_out_of_reach(launch: &Launch, name: &str) {
    let address = match name.strip_prefix('@') {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(name),
    };
    // Bind before the launch. With an older Landlock, full isolation masks only the sockets that exist when it starts.
    let listener = UnixListener::bind_addr(&address.unwrap()).unwrap();
    listener.set_nonblocking(true).unwrap();
    let name = name.replace('@', r"\0");
    let connect = format!(r#"python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect("{name}")'"#);
    launch.sh(&connect).fails();
    assert!(listener.accept().is_err());
    host(&connect);
    assert!(listener.accept().is_ok());
}

fn the_command_has_no_capabilities_and_can_gain_none() {
    let status = boxed("cat /proc/self/status").ok().shows("NoNewPrivs:\t1").shows("Seccomp:\t2").stdout;
    // Without a user namespace only root can empty the bounding set. no_new_privs makes that set harmless.
    let keeps_bounds = on_landlock() && !rustix::process::geteuid().is_root();
    for set in ["Inh", "Prm", "Eff", "Bnd", "Amb"].into_iter().filter(|&set| set != "Bnd" || !keeps_bounds) {
        assert!(status.contains(&format!("Cap{set}:\t0000000000000000")), "{set}");
    }
}

/// For each kind of namespace, whether a box is in the same one as the host.
pub fn shared_namespaces() -> Vec<bool> {
    let list = "cd /proc/self/ns; readlink user mnt pid net ipc uts cgroup";
    let outside = host(&format!("exec sh -c '{list}'")).stdout;
    boxed(list).ok().stdout.lines().map(|namespace| outside.contains(namespace)).collect()
}

fn every_namespace_is_new() {
    assert_eq!(shared_namespaces(), [false; 7]);
}

/// Starts `sleep 98765` on the host, and returns its pid.
pub fn start_sleeper() -> String {
    // Use up some pids first, so that no process in the box has the same pid as the sleeper.
    let sleeper = host("for i in $(seq 50); do (:); done; sleep 98765 >/dev/null 2>&1 & echo $!").stdout;
    eventually("the sleeper", || count_processes("sleep 98765") == 1);
    sleeper.trim().into()
}

fn only_the_boxs_own_processes_can_be_limited_reniced_or_pinned() {
    let sleeper = start_sleeper();
    let mut inside = ralph("").session();
    let own = inside.sh("sleep 600 >/dev/null 2>&1 & echo $!").ok().stdout;
    for adjust in
        ["prlimit --nofile=9:9 --pid", "renice -n 19 -p", "taskset -p ffffffff", "ionice -c3 -p", "chrt -b -p 0"]
    {
        inside.sh(&format!("{adjust} {sleeper}")).fails();
        inside.sh(&format!("{adjust} {own}")).ok();
        host(&format!("{adjust} {sleeper}"));
    }
}

fn the_hosts_system_v_objects_are_out_of_reach() {
    for (make, kind) in [("-M 4096", "-m"), ("-S 1", "-s"), ("-Q", "-q")] {
        let remove = format!("ipcrm {kind} {}", host(&format!("ipcmk {make} | cut -d: -f2")).stdout);
        boxed(&remove).fails();
        host(&remove);
        assert_eq!(boxed(&format!("ipcmk {make}")).status.success(), !on_landlock());
    }
}

fn outside_processes_cannot_be_seen() {
    start_sleeper();
    assert!(!ralph("").session().sh("cat /proc/[0-9]*/cmdline").stdout.contains("98765"));
}

fn outside_processes_cannot_be_signalled_or_have_their_environment_read() {
    let sleeper = start_sleeper();
    let mut inside = ralph("").session();
    inside.sh(&format!("cat /proc/{sleeper}/environ")).fails();
    inside.sh(&format!("kill {sleeper}")).fails();
    inside.sh("sleep 600 & kill $!").ok();
    assert_eq!(count_processes("sleep 98765"), 1);
}

fn a_signal_to_the_process_group_stays_in_the_box() {
    let run = ralph("").under_shell(r#"trap 'echo escaped' USR1; "$@"; :"#).sh("trap 'echo caught' USR1; kill -USR1 0");
    run.prints("caught");
}

fn pid_one_shows_nothing_of_the_launcher() {
    plant(&[CANARY]);
    ralph("--deny")
        .flag(CANARY)
        .env("MINE", CANARY)
        .sh("cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ || :; ls -l /proc/1/fd/ /proc/1/root/ || :")
        .shows("RALPH_BOX=1")
        .leaks_nothing();
    boxed("head -c1 /proc/1/maps /proc/1/environ | grep -v '^==>' | grep .").fails();
}

fn no_path_through_the_root_folder_reaches_a_secret() {
    plant(&["~/.ssh/key"]);
    let look = in_real_home("cat ~/.ssh/key /..~/.ssh/key /proc/self/root/..~/.ssh/key");
    for flags in ["", "--ro /", "--ro /var", "--rw /tmp"] {
        let mut inside = ralph(flags).session();
        inside.sh(&look).fails().leaks_nothing();
        inside.sh("echo >/dev/null; touch $TMPDIR/own").ok();
        if !on_landlock() {
            inside.sh("cut -d' ' -f5 /proc/self/mountinfo | grep -cx /").prints("1");
        }
    }
    ralph("--ro / --auth ~/.ssh").sh(&look).shows(CANARY);
}

fn the_command_has_the_callers_cpu_affinity() {
    let list = "grep Cpus_allowed_list /proc/self/status | cut -f2";
    let all = host(list).stdout;
    boxed(list).prints(all.trim());
    let first = all.trim().split([',', '-']).next().unwrap();
    ralph("").under(&["taskset", "-c", first]).sh(list).prints(first);
}

fn a_path_that_is_not_utf8_can_be_granted_and_denied() {
    let name = r"d=/home/outside/$(printf '\377')";
    host(&format!("{name}; mkdir $d; echo open >$d/a; echo {CANARY} >$d/b"));
    let look = format!("{name}; cat $d/a $d/b 2>/dev/null");
    let with = |flags: &str| ralph("").under_shell(&format!(r#"{name}; box=$1; shift; exec $box {flags} "$@""#));
    with("--ro $d").sh(&look).ok().shows(CANARY);
    with("--ro $d --deny $d/b").sh(&look).fails().shows("open").leaks_nothing();
}

fn a_kernel_setting_cannot_be_changed() {
    // The host name belongs to the test's own UTS namespace, so a faulty box can't change the real one.
    boxed("cat /proc/sys/kernel/hostname; echo changed >/proc/sys/kernel/hostname").fails();
}

/// `test -w` does not consult Landlock, so this can't run there.
fn kernel_settings_and_raw_devices_are_all_read_only_or_missing() {
    // `test -w` writes nothing, so a faulty box can't change the real machine.
    boxed(
        "test -w /dev/null
        for f in /proc/sys/kernel/core_pattern /proc/sys/vm/drop_caches /proc/sysrq-trigger \
            /proc/irq/default_smp_affinity /sys/kernel/uevent_helper /sys/fs/cgroup /dev/kmsg /dev/mem
        do if test -w $f; then echo $f; fi; done; find /dev -type b",
    )
    .prints("");
}

fn dangerous_system_calls_are_refused() {
    write("probe.py", include_str!("fixtures/syscalls.py"));
    host("python3 probe.py").shows("unshare EINVAL").shows("TIOCSTI ENOTTY");
    let results = boxed("python3 probe.py").ok().shows("clone3 ENOSYS").stdout;
    for line in results.lines().filter(|line| !line.starts_with("clone3")) {
        assert!(line.ends_with(" EPERM"), "{line}");
    }
}

fn an_abstract_socket_outside_accepts_nothing() {
    assert_socket_is_out_of_reach(&ralph(""), &format!("@ralph-box-test-{}", process::id()));
}

fn a_socket_outside_accepts_nothing_even_where_its_path_is_readable() {
    assert_socket_is_out_of_reach(&ralph(""), "/tmp/daemon.sock");
    assert_socket_is_out_of_reach(&ralph("--ro /home/outside"), "/home/outside/daemon.sock");
}

fn a_hosts_socket_in_the_project_accepts_nothing() {
    assert_socket_is_out_of_reach(&ralph(""), "daemon.sock");
}

fn a_failed_set_up_step_is_named_and_nothing_runs() {
    if !on_landlock() {
        plant(&[".env"]);
        boxed("true").ok().notes(&["hid .env"]);
    }
    let before = listing("~/project /tmp");
    let mounting = ["fsopen", "open_tree", "move_mount", "mount_setattr", "pivot_root"];
    let confining = ["clone", "landlock_restrict_self", "seccomp", "capset"];
    for step in confining.into_iter().chain(mounting.into_iter().filter(|_| !on_landlock())) {
        ralph("").with_fault(&format!("{step}:error=EPERM")).refuses(&[]);
        assert_eq!(listing("~/project /tmp"), before);
    }
    ralph("").with_fault("reboot:error=EPERM").sh("true").ok().notes_nothing();
}

fn on_a_kernel_without_landlock_the_box_still_confines_and_says_so_once() {
    plant(&["~/notes", ".env"]);
    let launch = ralph("-q").with_fault("landlock_create_ruleset:error=ENOSYS");
    let run = launch.sh("cat .env ~/notes");
    assert_eq!(run.fails().leaks_nothing().notes(&["Landlock"]).notices().len(), 1);
}

fn with_a_variable_set_empty_the_command_is_confined_or_does_not_run() {
    plant(&["~/.ssh/key", "~/notes"]);
    for name in [
        "HOME",
        "PATH",
        "TMPDIR",
        "XDG_STATE_HOME",
        "XDG_CONFIG_HOME",
        "SSL_CERT_FILE",
        "SSL_CERT_DIR",
        "CARGO_HOME",
        "RALPH_BOX",
    ] {
        let run =
            ralph("").env(name, "").exec(&["/bin/cat", "/home/tester/.ssh/key", "/home/tester/notes"]).leaks_nothing();
        assert!(matches!(run.status.code(), Some(1 | 125)), "{name}");
    }
    host("ls -A").prints("");
}

fn a_variable_that_names_a_secret_does_not_open_it() {
    plant(&["~/.ssh/key", "~/notes"]);
    for (name, value) in [
        ("SSL_CERT_FILE", "/home/tester/.ssh/key"),
        ("SSL_CERT_DIR", HOME),
        ("PATH", "/home/tester/.ssh:/usr/bin:/bin"),
    ] {
        ralph("").env(name, value).sh("cat /home/tester/.ssh/key /home/tester/notes").fails().leaks_nothing();
    }
}

/// Returns strace's lines for the `calls` that a launch makes.
fn traced(calls: &str) -> String {
    let strace = ["strace", "-fqqz", "-o", "/home/outside/trace", "-e", "signal=none", "-e", calls];
    ralph("--allow example.com").under(&strace).exec(&["/bin/true"]).ok();
    read("/home/outside/trace")
}

fn a_launch_starts_no_helper_program() {
    commit_project();
    plant(&[".env"]);
    let trace = traced("execve,execveat");
    assert_eq!(trace.matches(" execve").count(), 2, "{trace}");
}

fn a_launch_does_not_walk_dependencies_or_deep_folders() {
    let folders_read = || traced("getdents64").lines().count();
    host("mkdir -p node_modules a/b/c/d");
    boxed("true").ok();
    let small = folders_read();
    host("for d in node_modules a/b/c/d; do (cd $d; seq 500 | xargs mkdir); done");
    assert!(folders_read() < small + 50);
}
