//! Handles the changes to a file that Landlock does not control: its mode, owner, times, extended attributes and, in
//! old versions, length. Init makes them on the box's behalf if the box may write the file. It also reads attributes.

use std::os::fd::OwnedFd;

use libc::c_long;
use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;
use sys::{Response, disk};

use super::plan::EnforcedRules;
use crate::linux::caller::Caller;

/// `fchmodat2` has this number on every architecture.
const SYS_FCHMODAT2: c_long = 452;
const LARGEST_XATTR: u64 = 64 << 10;

/// How a call's first arguments name its file.
#[derive(Clone, Copy)]
pub enum FileArgument {
    Path,
    Link,
    Descriptor,
    /// A folder's descriptor and a path. The value is the index of the flags argument, if the call has one.
    At(Option<usize>),
}

/// The change that the remaining arguments describe.
#[derive(Clone, Copy)]
pub enum Change {
    Mode,
    Owner,
    /// The value is the unit of a timestamp's second field in nanoseconds, or 0 if the call takes whole seconds.
    Times(i64),
    Length,
    SetXattr,
    RemoveXattr,
}

pub const CALLS: &[(c_long, FileArgument, Change)] = &[
    (libc::SYS_fchmod, FileArgument::Descriptor, Change::Mode),
    (libc::SYS_fchmodat, FileArgument::At(None), Change::Mode),
    (SYS_FCHMODAT2, FileArgument::At(Some(3)), Change::Mode),
    (libc::SYS_fchown, FileArgument::Descriptor, Change::Owner),
    (libc::SYS_fchownat, FileArgument::At(Some(4)), Change::Owner),
    (libc::SYS_utimensat, FileArgument::At(Some(3)), Change::Times(1)),
    (libc::SYS_truncate, FileArgument::Path, Change::Length),
    (libc::SYS_setxattr, FileArgument::Path, Change::SetXattr),
    (libc::SYS_lsetxattr, FileArgument::Link, Change::SetXattr),
    (libc::SYS_fsetxattr, FileArgument::Descriptor, Change::SetXattr),
    (libc::SYS_removexattr, FileArgument::Path, Change::RemoveXattr),
    (libc::SYS_lremovexattr, FileArgument::Link, Change::RemoveXattr),
    (libc::SYS_fremovexattr, FileArgument::Descriptor, Change::RemoveXattr),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, FileArgument::Path, Change::Mode),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chown, FileArgument::Path, Change::Owner),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_lchown, FileArgument::Link, Change::Owner),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_utime, FileArgument::Path, Change::Times(0)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_utimes, FileArgument::Path, Change::Times(1000)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_futimesat, FileArgument::At(None), Change::Times(1000)),
];

/// Checks the call and makes it. Returns `None` if it is not one of [`CALLS`].
pub fn change(caller: &Caller, enforced: &EnforcedRules) -> Option<Result<Response, Errno>> {
    let &(_, argument, change) = CALLS.iter().find(|(number, ..)| *number == caller.call.number)?;
    let make = || {
        let file = open(caller, argument)?;
        // The check uses the open file's real path. A pipe or a deleted file has none, and is allowed.
        let real_path = disk::real_path(&file)?;
        if real_path.is_absolute() && rustix::fs::fstat(&file)?.st_nlink > 0 && !enforced.is_writable(&real_path) {
            return Err(Errno::PERM);
        }
        apply(caller, &file, change, if matches!(argument, FileArgument::At(_)) { 2 } else { 1 })
    };
    Some(make().map(|()| Response::Done))
}

fn open(caller: &Caller, argument: FileArgument) -> Result<OwnedFd, Errno> {
    match argument {
        FileArgument::Path => caller.locate(libc::AT_FDCWD, &caller.path(0)?, true),
        FileArgument::Link => caller.locate(libc::AT_FDCWD, &caller.path(0)?, false),
        FileArgument::Descriptor if caller.int(0) < 0 => Err(Errno::BADF),
        FileArgument::Descriptor => caller.descriptor(caller.int(0)),
        FileArgument::At(_) if caller.is_null(1) => open(caller, FileArgument::Descriptor),
        FileArgument::At(flags) => {
            let (path, flags) = (caller.path(1)?, flags.map_or(0, |index| caller.int(index)));
            if path.as_os_str().is_empty() && flags & libc::AT_EMPTY_PATH != 0 {
                return caller.descriptor(caller.int(0));
            }
            caller.locate(caller.int(0), &path, flags & libc::AT_SYMLINK_NOFOLLOW == 0)
        }
    }
}

/// Makes the change. `first` is the index of the first argument that describes it.
fn apply(caller: &Caller, file: &OwnedFd, change: Change, first: usize) -> Result<(), Errno> {
    let path = disk::path_of(file);
    let id = |index| Some(caller.int(index).cast_unsigned()).filter(|&id| id != u32::MAX);
    match change {
        Change::Mode => rustix::fs::chmod(path, Mode::from_raw_mode(caller.int(first).cast_unsigned())),
        Change::Owner => rustix::fs::chown(path, id(first).map(Uid::from_raw), id(first + 1).map(Gid::from_raw)),
        Change::Times(unit) => rustix::fs::utimensat(CWD, path, &times(caller, first, unit)?, AtFlags::empty()),
        Change::Length => {
            let writable = rustix::fs::open(path, OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOCTTY, Mode::empty())?;
            rustix::fs::ftruncate(writable, caller.call.arguments[first])
        }
        Change::SetXattr => {
            let value = match caller.call.arguments[first + 2] {
                0 => Vec::new(),
                length @ ..=LARGEST_XATTR => caller.bytes(first + 1, length as usize)?,
                _ => return Err(Errno::TOOBIG),
            };
            rustix::fs::setxattr(
                path,
                caller.path(first)?,
                &value,
                XattrFlags::from_bits_retain(caller.int(first + 3).cast_unsigned()),
            )
        }
        Change::RemoveXattr => rustix::fs::removexattr(path, caller.path(first)?),
    }
}

fn times(caller: &Caller, argument: usize, unit: i64) -> Result<Timestamps, Errno> {
    let mut times = [Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_NOW }; 2];
    if !caller.is_null(argument) {
        let words_each = if unit == 0 { 1 } else { 2 };
        let bytes = caller.bytes(argument, 2 * words_each * size_of::<i64>())?;
        for (time, words) in times.iter_mut().zip(bytes.as_chunks().0.chunks(words_each)) {
            let word = |index: usize| words.get(index).map_or(0, |word| i64::from_ne_bytes(*word));
            *time = Timespec { tv_sec: word(0), tv_nsec: word(1).checked_mul(unit).ok_or(Errno::INVAL)? };
        }
    }
    Ok(Timestamps { last_access: times[0], last_modification: times[1] })
}

/// Answers `getxattr`. An attribute can hold data, and Landlock would let the box read it from any file.
pub fn read_xattr(caller: &Caller, enforced: &EnforcedRules) -> Result<Response, Errno> {
    let file =
        open(caller, if caller.call.number == libc::SYS_getxattr { FileArgument::Path } else { FileArgument::Link })?;
    if !enforced.is_readable(&disk::real_path(&file)?) {
        // EACCES would make `ls -l` print an error for each file.
        return Err(Errno::NODATA);
    }
    let mut value = vec![0; caller.call.arguments[3].min(LARGEST_XATTR) as usize];
    let length = rustix::fs::getxattr(disk::path_of(&file), caller.path(1)?, &mut value[..])?;
    // If the buffer's size is 0, the caller only asks for the length.
    caller.write(2, value.get(..length).unwrap_or_default()).map(|()| Response::Length(length))
}
