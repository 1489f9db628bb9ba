//! The restrictions that both Linux backends put on the command, and init's means to answer its system calls.

pub mod caller;
pub mod listener_passing;
pub mod proc_files;
pub mod ruleset;
pub mod seccomp;
pub mod trace;

pub fn drop_capabilities() -> Result<(), crate::Error> {
    let failure =
        |cause: std::io::Error| crate::Error::Confine { layer: "the removal of capabilities", cause: cause.into() };
    sys::capabilities::drop_all().map_err(failure)
}
