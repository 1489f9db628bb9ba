//! Changes to a file's mode, owner, times, attributes and size, which Landlock alone would not stop.

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Python] => {
        metadata_outside_the_writable_folders_cannot_be_changed,
        metadata_in_the_writable_folders_changes_as_it_does_outside,
    }
    [Python] full_only => {
        file_flags_in_the_project_change_as_they_do_outside,
    }
};

const CHANGES: &str = "chmod fchmod chown fchown utime futime setxattr fsetxattr removexattr truncate";

/// Shell text that makes `changes` to `path`, and prints each result.
pub fn change(path: &str, changes: &str) -> String {
    write("metadata.py", include_str!("fixtures/metadata.py"));
    format!("python3 metadata.py {path} {changes}")
}

/// Compares with the result on the host instead of a fixed one, because tmpfs on older kernels has no attributes.
#[track_caller]
fn assert_works_as_outside(path: &str, changes: &str) {
    let script = format!("echo text >{path}; {}; stat -c '%a %s' {path}; rm {path}", change(path, changes));
    let outside = host(&format!("TMPDIR=/tmp; {script}")).stdout;
    ralph("--rw /home/outside").sh(&script).prints(outside.trim());
}

fn metadata_outside_the_writable_folders_cannot_be_changed() {
    plant(&["/home/outside/file"]);
    host("ln -s /home/outside/file link");
    let state = || host("stat -c '%a %s %y %z' /home/outside/file").stdout;
    let (before, changes) = (state(), format!("{CHANGES} chattr"));
    for flags in ["", "--ro /home/outside"] {
        for path in ["/home/outside/file", "link"] {
            ralph(flags).sh(&change(path, &changes)).ok().shows("chattr E").lacks(" done");
        }
    }
    assert_eq!(state(), before);
    ralph("--rw /home/outside").sh(&change("link", CHANGES)).shows("chmod done").shows("truncate done");
    assert_ne!(state(), before);
}

fn metadata_in_the_writable_folders_changes_as_it_does_outside() {
    for path in ["file", "~/file", "$TMPDIR/file", "/home/outside/file"] {
        assert_works_as_outside(path, CHANGES);
    }
}

fn file_flags_in_the_project_change_as_they_do_outside() {
    assert_works_as_outside("file", "chattr");
}
