//! Linux systems that differ from the one that runs the tests, each by an imitation of what differs.

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        the_windows_folders_on_path_are_left_out_under_wsl,
        fix_changes_nothing_where_apparmor_is_not_the_cause,
    }
    [Python] => {
        trace_works_on_linux_5_15,
        a_taken_seccomp_listener_is_named_as_under_wsl2,
        a_32_bit_call_ends_the_program_and_the_run_says_why,
    }
    [Curl, Hosts] => {
        a_kernel_that_refuses_the_scopes_that_it_reports_still_confines,
        fedoras_bundle_of_authorities_is_found,
    }
    [Program("ssh")] => {
        ssh_accepts_the_files_that_fedoras_configuration_includes,
    }
    [Strace] => {
        a_refusal_by_selinux_is_not_blamed_on_apparmor,
        fix_shows_the_profile_and_then_loads_and_writes_it_through_sudo,
        fix_writes_nothing_if_the_profile_does_not_load,
        fix_refuses_a_binary_that_a_box_can_write,
    }
};

const ISOLATIONS: [&str; 2] = ["--isolation full", "--isolation landlock"];

fn on_kernel(flags: &str, kernel: &str) -> Launch {
    write("/home/outside/kernels.py", include_str!("fixtures/kernels.py"));
    // A tracer needs capabilities to reach a process that is not dumpable.
    let imitation = ["unshare", "--map-current-user", "--keep-caps", "python3", "/home/outside/kernels.py", kernel];
    ralph(flags).under(&imitation).under(&["setpriv", "--inh-caps=-all", "--ambient-caps=-all"])
}

/// `file` is the one in /sys that shows a security module to be on. Mounts then fail with `errno`.
fn forbidden_by(launch: Launch, file: &str, value: &str, errno: &str) -> Launch {
    let set_up = format!("mount -t tmpfs sys /sys; mkdir -p $(dirname {file}); echo {value} >{file}");
    launch.in_nested_namespace(&set_up).with_fault(&format!("mount:error={errno}"))
}

pub fn forbidden_by_apparmor(launch: Launch) -> Launch {
    forbidden_by(launch, "/sys/module/apparmor/parameters/enabled", "Y", "EPERM")
}

fn a_kernel_that_refuses_the_scopes_that_it_reports_still_confines() {
    on_kernel("doctor --isolation landlock", "rhel9").run().ok().shows("ABI 5");
    for isolation in ISOLATIONS {
        let launch = on_kernel(&format!("{isolation} --allow example.com"), "rhel9");
        launch.sh("curl -fsS https://example.com").prints(mocks::HELLO);
    }
}

fn trace_works_on_linux_5_15() {
    plant(&["/home/outside/file"]);
    on_kernel("--trace", "5.15").sh("cat /home/outside/file").fails().notes(&["--ro /home/outside/file"]);
}

fn a_taken_seccomp_listener_is_named_as_under_wsl2() {
    on_kernel("", "wsl2").sh("echo works").prints("works").notes(&["seccomp listener (it is taken)", "--copy"]);
    for flags in ["--trace", "--isolation landlock"] {
        on_kernel(flags, "wsl2").refuses(&["another program has it", "networkingMode=nat"]);
    }
}

fn the_windows_folders_on_path_are_left_out_under_wsl() {
    write_program("/home/outside/tool.exe", "");
    let drive = r"mount -t tmpfs 'C:\' /mnt; mkdir /mnt/Windows; cp /home/outside/tool.exe /mnt/Windows";
    let launch = |flags| ralph(flags).in_nested_namespace(drive).env("PATH", "/usr/bin:/mnt/Windows:/bin");
    let look = "echo $PATH; ls /mnt/Windows";
    launch("").sh(look).prints("/usr/bin:/mnt/Windows:/bin\ntool.exe");
    assert_eq!(launch("").env("WSL_DISTRO_NAME", "Ubuntu").sh(look).fails().stdout, "/usr/bin:/bin\n");
    launch("--ro /mnt/Windows").env("WSL_DISTRO_NAME", "Ubuntu").sh(look).ok().shows("/mnt/Windows:");
}

fn a_32_bit_call_ends_the_program_and_the_run_says_why() {
    // This calls getpid through `int 0x80`. Other processors can't switch within a program, so there it sends the signal.
    let program = "import ctypes, mmap, os, platform, signal
code = mmap.mmap(-1, 8, prot=7)
code.write(bytes.fromhex('b814000000cd80c3'))
call = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(code)))
call() if platform.machine() == 'x86_64' else os.kill(os.getpid(), signal.SIGSYS)";
    for isolation in ISOLATIONS {
        ralph(isolation).python(program, "").fails().notes(&["SIGSYS", "32-bit", "64-bit"]);
        ralph(isolation).sh("exit 1").exits(1).notes_nothing();
    }
}

fn fedoras_bundle_of_authorities_is_found() {
    let launch = |bundle: &str| {
        write(&format!("/home/outside/managed/pki/{bundle}"), &read(mocks::CA));
        let unset: Vec<&str> =
            ["env"].into_iter().chain(mocks::CA_VARIABLES.iter().flat_map(|name| ["-u", name])).collect();
        ralph("--secret TOKEN=example.com").env("TOKEN", "made-up").under(&unset).with_own_etc()
    };
    launch("elsewhere.pem").sh("curl -fsS https://example.com").fails();
    launch("ca-trust/extracted/pem/tls-ca-bundle.pem").sh("curl -fsS https://example.com").prints(mocks::HELLO);
}

fn ssh_accepts_the_files_that_fedoras_configuration_includes() {
    write("/home/outside/managed/ssh/ssh_config", "Include /etc/ssh/ssh_config.d/*.conf\n");
    write(
        "/home/outside/managed/ssh/ssh_config.d/50-redhat.conf",
        "Match all\n\tInclude /etc/policies/openssh.config\n",
    );
    write("/home/outside/managed/policies/openssh.config", "Ciphers aes256-ctr\n");
    // Only root could give the file another owner. ssh refuses a file that others can write in the same way.
    let launch = |flags| ralph(flags).with_own_etc().under_shell(r#"chmod o+w /etc/policies/*; exec "$@""#);
    launch("").sh("ssh -G example.com 2>&1").fails().shows("Bad owner or permissions");
    launch("--allow example.com:22").sh("ssh -G example.com").ok().shows("ciphers aes256-ctr\n");
}

fn a_refusal_by_selinux_is_not_blamed_on_apparmor() {
    let launch = |enforces| forbidden_by(ralph(""), "/sys/fs/selinux/enforce", enforces, "EACCES");
    launch("1").sh("true").ok().notes(&["SELinux", "ausearch"]).lacks("--fix");
    launch("0").sh("true").ok().notes(&["outside the container"]).lacks("SELinux");
}

/// `parser` is the script that stands in for `apparmor_parser`. The made-up sudo notes its arguments, and redirects /etc.
fn fix(parser: &str) -> Launch {
    let sudo = r#"echo "$*" >>/home/outside/sudo.log; exec $(echo "$*" | sed 's| /etc/apparmor.d| /home/outside|')"#;
    write_program("/home/outside/sbin/sudo", sudo);
    write_program("/home/outside/sbin/apparmor_parser", parser);
    forbidden_by_apparmor(ralph("doctor --fix").in_nested_namespace("mount --bind /home/outside/sbin /usr/sbin"))
}

fn fix_shows_the_profile_and_then_loads_and_writes_it_through_sudo() {
    let name = "home.kit.ralph-box";
    let line = format!(r#"profile {name} "{BINARY}" flags=(unconfined) {{"#);
    for _ in 0..2 {
        empty(OUTSIDE);
        // The imitated refusal stays, and `doctor` must notice that.
        let run = fix("cat >/home/outside/loaded").run().exits(1).shows("The profile is loaded, but");
        run.shows(&format!("/etc/apparmor.d/{name}")).shows(&line);
        let calls = format!("/usr/sbin/apparmor_parser --replace --skip-cache\n/usr/bin/tee /etc/apparmor.d/{name}");
        assert_eq!(read("/home/outside/sudo.log"), calls);
        assert_eq!(read("/home/outside/loaded"), read(&format!("/home/outside/{name}")));
        assert!(read("/home/outside/loaded").contains(&line));
    }
}

fn fix_writes_nothing_if_the_profile_does_not_load() {
    fix("exit 1").run().exits(125).notes(&["apparmor_parser failed"]);
    assert!(!read("/home/outside/sudo.log").contains("tee"));
}

fn fix_refuses_a_binary_that_a_box_can_write() {
    ralph("--rw /home/kit").sh("true").ok();
    fix("").run().refused(&["a box can write", BINARY]);
    assert!(!exists("/home/outside/sudo.log"));
}

fn fix_changes_nothing_where_apparmor_is_not_the_cause() {
    ralph("doctor --fix").run().ok().shows("nothing to fix");
    ralph("doctor --fix")
        .with_no_namespace_quota()
        .run()
        .exits(1)
        .shows("Nothing was changed")
        .shows("max_user_namespaces");
}
