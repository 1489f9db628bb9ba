//! Notices when the box tries to create a file in one of the host's temp folders. Landlock refuses that silently, and
//! the user should hear which flag allows it. The calls only pass by here, so nothing depends on what we read.

use std::collections::HashSet;

use sys::{Channel, Response};

use super::plan::EnforcedRules;
use crate::Event;
use crate::linux::caller::Caller;
use crate::linux::seccomp::{Rules, any, has, rule};

/// Each call, the index of its path, and whether it creates a file only with `O_CREAT` in the next argument.
const CALLS: &[(libc::c_long, u8, bool)] = &[
    (libc::SYS_openat, 1, true),
    (libc::SYS_mkdirat, 1, false),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 0, true),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mkdir, 0, false),
];

pub fn calls() -> Result<Rules, seccompiler::BackendError> {
    let rules = |path: u8, is_open: bool| any(is_open.then(|| rule([has(path + 1, libc::O_CREAT)])));
    CALLS.iter().map(|&(call, path, is_open)| Ok((call, rules(path, is_open)?))).collect()
}

pub struct TempWatch {
    pub reports: Channel,
    pub reported: HashSet<&'static str>,
}

impl TempWatch {
    /// If the call is one of [`calls`], lets the kernel proceed with it, and returns true.
    pub fn handle(&mut self, caller: &Caller, enforced: &EnforcedRules) -> bool {
        let Some(&(_, index, _)) = CALLS.iter().find(|(call, ..)| *call == caller.call.number) else { return false };
        let path = caller.path(index.into()).unwrap_or_default();
        let folder = crate::TEMP_FOLDERS.into_iter().find(|folder| path.starts_with(folder));
        // `mkdir -p` tries each folder on the way to a granted one.
        if let Some(folder) =
            folder.filter(|it| !enforced.is_writable(&path) && !path.is_dir() && self.reported.insert(it))
        {
            self.reports.send_or_drop(&Event::NoTempFolder { folder: folder.into(), path: path.display().to_string() });
        }
        caller.answer(Ok(Response::Proceed));
        true
    }
}
