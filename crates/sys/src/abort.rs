//! Turns an abort into an exec, so that a fresh image of this program can clean up after a crash.

use std::ffi::{CString, OsString};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicPtr, Ordering};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

/// This array holds the program's path, its arguments and a null pointer. It is never freed.
static COMMAND: AtomicPtr<*const libc::c_char> = AtomicPtr::new(std::ptr::null_mut());

/// Until this is dropped, SIGABRT makes the process execute another program. Rust raises that signal for a stack
/// overflow, for a failed allocation and, in a release build, for a panic.
pub struct ExecOnAbort(SigAction);

impl ExecOnAbort {
    /// Installs the handler. The first of `arguments` is the program's name, `argv[0]`.
    pub fn install(program: PathBuf, arguments: Vec<OsString>) -> io::Result<Self> {
        let strings = [program.into()].into_iter().chain(arguments).map(|string| CString::new(string.into_vec()));
        let mut pointers = strings.map(|string| Ok(string?.into_raw().cast_const())).collect::<io::Result<Vec<_>>>()?;
        pointers.push(std::ptr::null());
        COMMAND.store(pointers.leak().as_mut_ptr(), Ordering::Release);
        // Without `SA_NODEFER`, the signal would stay blocked in the new program.
        let flags = SaFlags::SA_ONSTACK | SaFlags::SA_NODEFER | SaFlags::SA_RESETHAND;
        let action = SigAction::new(SigHandler::Handler(execute), flags, SigSet::empty());
        // SAFETY: the handler calls only functions that are async-signal-safe.
        Ok(Self(unsafe { sigaction(Signal::SIGABRT, &action) }?))
    }
}

impl Drop for ExecOnAbort {
    fn drop(&mut self) {
        // SAFETY: this is the action that was in place before ours.
        let _ = unsafe { sigaction(Signal::SIGABRT, &self.0) };
    }
}

extern "C" fn execute(_: libc::c_int) {
    let command = COMMAND.load(Ordering::Acquire);
    // SAFETY: `install` has stored the list before it set this handler, and the list has a path and ends in null.
    unsafe {
        libc::execv(*command, command.add(1));
        libc::raise(libc::SIGABRT);
    }
}
