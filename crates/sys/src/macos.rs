//! System calls that only macOS has.

use std::ffi::OsStr;
use std::os::fd::{AsRawFd, OwnedFd};

pub fn all_processes() -> Vec<i32> {
    /// This is above the system's highest process id.
    const MAX_PIDS: usize = 100_000;
    let mut pids = vec![0; MAX_PIDS];
    // SAFETY: the call writes at most the given number of bytes, which is the buffer's size.
    let count = unsafe { libc::proc_listallpids(pids.as_mut_ptr().cast(), (MAX_PIDS * size_of::<i32>()) as i32) };
    pids.truncate(count.try_into().unwrap_or(0));
    pids
}

pub fn parent_and_group(pid: i32) -> Option<(i32, i32)> {
    let size = size_of::<libc::proc_bsdinfo>() as i32;
    // SAFETY: all zeros is a valid `proc_bsdinfo`, and the call writes at most its size.
    unsafe {
        let mut info: libc::proc_bsdinfo = std::mem::zeroed();
        let written = libc::proc_pidinfo(pid, libc::PROC_PIDTBSDINFO, 0, (&raw mut info).cast(), size);
        (written == size).then_some((info.pbi_ppid.cast_signed(), info.pbi_pgid.cast_signed()))
    }
}

/// Returns a process's resident memory in bytes, and its number of threads.
pub fn memory_and_threads(pid: i32) -> Option<(u64, u64)> {
    let size = size_of::<libc::proc_taskinfo>() as i32;
    // SAFETY: all zeros is a valid `proc_taskinfo`, and the call writes at most its size.
    unsafe {
        let mut info: libc::proc_taskinfo = std::mem::zeroed();
        let written = libc::proc_pidinfo(pid, libc::PROC_PIDTASKINFO, 0, (&raw mut info).cast(), size);
        (written == size).then_some((info.pti_resident_size, info.pti_threadnum.unsigned_abs().into()))
    }
}

/// Asks whether a process's sandbox lets it look up a Mach service. Returns `None` if the process is gone.
pub fn may_look_up(pid: i32, service: &str) -> Option<bool> {
    const GLOBAL_NAME: libc::c_int = 2;
    // Apple does not document these, so `doctor` tests that they work.
    unsafe extern "C" {
        static SANDBOX_CHECK_NO_REPORT: libc::c_int;
        fn sandbox_check(pid: libc::pid_t, operation: *const libc::c_char, filter: libc::c_int, ...) -> libc::c_int;
    }
    let service = std::ffi::CString::new(service).ok()?;
    // SAFETY: this filter takes one string. The call only reads the two strings, which outlive it.
    let verdict =
        unsafe { sandbox_check(pid, c"mach-lookup".as_ptr(), GLOBAL_NAME | SANDBOX_CHECK_NO_REPORT, service.as_ptr()) };
    parent_and_group(pid).filter(|_| verdict >= 0).map(|_| verdict == 0)
}

/// Clears the flags that `chflags uchg` and `uappnd` set on `name` in `folder`. It follows no symlink.
pub(crate) fn unlock(folder: &OwnedFd, name: &OsStr) {
    let Ok(stat) = rustix::fs::statat(folder, name, rustix::fs::AtFlags::SYMLINK_NOFOLLOW) else { return };
    let mut flags: u32 = stat.st_flags & !(libc::UF_IMMUTABLE | libc::UF_APPEND);
    let Ok(name) = std::ffi::CString::new(name.as_encoded_bytes()) else { return };
    // SAFETY: all zeros is a valid `attrlist`. It then names one attribute of four bytes, which the buffer holds.
    unsafe {
        let mut list = std::mem::zeroed::<libc::attrlist>();
        (list.bitmapcount, list.commonattr) = (libc::ATTR_BIT_MAP_COUNT, libc::ATTR_CMN_FLAGS);
        let (list, flags) = ((&raw mut list).cast(), (&raw mut flags).cast());
        libc::setattrlistat(folder.as_raw_fd(), name.as_ptr(), list, flags, size_of::<u32>(), libc::FSOPT_NOFOLLOW);
    }
}
