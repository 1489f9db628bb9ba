//! System calls that only macOS has.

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
