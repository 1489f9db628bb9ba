//! The changes to a file that Landlock does not govern: its mode, owner, times, extended attributes and, in old
//! versions, length. Init makes them for the box, where the box may write. It also reads attributes.

use std::os::fd::OwnedFd;

use libc::c_long;
use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;
use sys::{Answer, disk};

use super::plan::Grants;
use crate::linux::caller::Caller;

/// It has this number on every architecture.
const SYS_FCHMODAT2: c_long = 452;
const LARGEST_XATTR: u64 = 64 << 10;

/// How a call's first arguments name its file.
#[derive(Clone, Copy)]
pub enum Subject {
    Path,
    Link,
    Descriptor,
    /// A folder and a path, and the place of the flags if there are any.
    At(Option<usize>),
}

/// What the arguments after those give.
#[derive(Clone, Copy)]
pub enum Change {
    Mode,
    Owner,
    /// With this many nanoseconds to the unit of a time's second word, or 0 if a time is one word.
    Times(i64),
    Length,
    SetXattr,
    RemoveXattr,
}

pub const CALLS: &[(c_long, Subject, Change)] = &[
    (libc::SYS_fchmod, Subject::Descriptor, Change::Mode),
    (libc::SYS_fchmodat, Subject::At(None), Change::Mode),
    (SYS_FCHMODAT2, Subject::At(Some(3)), Change::Mode),
    (libc::SYS_fchown, Subject::Descriptor, Change::Owner),
    (libc::SYS_fchownat, Subject::At(Some(4)), Change::Owner),
    (libc::SYS_utimensat, Subject::At(Some(3)), Change::Times(1)),
    (libc::SYS_truncate, Subject::Path, Change::Length),
    (libc::SYS_setxattr, Subject::Path, Change::SetXattr),
    (libc::SYS_lsetxattr, Subject::Link, Change::SetXattr),
    (libc::SYS_fsetxattr, Subject::Descriptor, Change::SetXattr),
    (libc::SYS_removexattr, Subject::Path, Change::RemoveXattr),
    (libc::SYS_lremovexattr, Subject::Link, Change::RemoveXattr),
    (libc::SYS_fremovexattr, Subject::Descriptor, Change::RemoveXattr),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, Subject::Path, Change::Mode),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chown, Subject::Path, Change::Owner),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_lchown, Subject::Link, Change::Owner),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_utime, Subject::Path, Change::Times(0)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_utimes, Subject::Path, Change::Times(1000)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_futimesat, Subject::At(None), Change::Times(1000)),
];

/// `None` if the call is none of these.
pub fn change(caller: &Caller, grants: &Grants) -> Option<Result<Answer, Errno>> {
    let &(_, subject, change) = CALLS.iter().find(|(number, ..)| *number == caller.call.number)?;
    let make = || {
        let file = open(caller, subject)?;
        // The file is judged by where it is, however the caller got to it. One with no name is nobody else's.
        let place = disk::place_of(&file)?;
        if place.is_absolute() && rustix::fs::fstat(&file)?.st_nlink > 0 && !grants.is_writable(&place) {
            return Err(Errno::PERM);
        }
        apply(caller, &file, change, if matches!(subject, Subject::At(_)) { 2 } else { 1 })
    };
    Some(make().map(|()| Answer::Done))
}

fn open(caller: &Caller, subject: Subject) -> Result<OwnedFd, Errno> {
    match subject {
        Subject::Path => caller.locate(libc::AT_FDCWD, &caller.text(0)?, true),
        Subject::Link => caller.locate(libc::AT_FDCWD, &caller.text(0)?, false),
        Subject::Descriptor if caller.int(0) < 0 => Err(Errno::BADF),
        Subject::Descriptor => caller.descriptor(caller.int(0)),
        Subject::At(_) if caller.is_null(1) => open(caller, Subject::Descriptor),
        Subject::At(flags) => {
            let (path, flags) = (caller.text(1)?, flags.map_or(0, |place| caller.int(place)));
            if path.as_os_str().is_empty() && flags & libc::AT_EMPTY_PATH != 0 {
                return caller.descriptor(caller.int(0));
            }
            caller.locate(caller.int(0), &path, flags & libc::AT_SYMLINK_NOFOLLOW == 0)
        }
    }
}

/// `first` is the place of the change's first argument.
fn apply(caller: &Caller, file: &OwnedFd, change: Change, first: usize) -> Result<(), Errno> {
    let path = disk::path_of(file);
    let id = |place| Some(caller.int(place).cast_unsigned()).filter(|&id| id != u32::MAX);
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
                caller.text(first)?,
                &value,
                XattrFlags::from_bits_retain(caller.int(first + 3).cast_unsigned()),
            )
        }
        Change::RemoveXattr => rustix::fs::removexattr(path, caller.text(first)?),
    }
}

fn times(caller: &Caller, argument: usize, unit: i64) -> Result<Timestamps, Errno> {
    let mut times = [Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_NOW }; 2];
    if !caller.is_null(argument) {
        let words_each = if unit == 0 { 1 } else { 2 };
        let bytes = caller.bytes(argument, 2 * words_each * size_of::<i64>())?;
        for (time, words) in times.iter_mut().zip(bytes.as_chunks().0.chunks(words_each)) {
            let word = |place: usize| words.get(place).map_or(0, |word| i64::from_ne_bytes(*word));
            *time = Timespec { tv_sec: word(0), tv_nsec: word(1).checked_mul(unit).ok_or(Errno::INVAL)? };
        }
    }
    Ok(Timestamps { last_access: times[0], last_modification: times[1] })
}

/// An attribute's value is content, which Landlock would let the box read from any file.
pub fn read_xattr(caller: &Caller, grants: &Grants) -> Result<Answer, Errno> {
    let file = open(caller, if caller.call.number == libc::SYS_getxattr { Subject::Path } else { Subject::Link })?;
    if !grants.is_readable(&disk::place_of(&file)?) {
        // Not a refusal, which `ls -l` would report for each file.
        return Err(Errno::NODATA);
    }
    let mut value = vec![0; caller.call.arguments[3].min(LARGEST_XATTR) as usize];
    let length = rustix::fs::getxattr(disk::path_of(&file), caller.text(1)?, &mut value[..])?;
    // With no room given, the caller only asks for the length.
    caller.write(2, value.get(..length).unwrap_or_default()).map(|()| Answer::Length(length))
}
