//! A thread of the box that waits for init's answer. Its other threads go on, so whatever is read here is read once.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use sys::{Answer, Call, Listener};

use super::proc_files;

const PATH_MAX: usize = libc::PATH_MAX as usize;

#[derive(Clone)]
pub struct Caller {
    pub listener: Arc<Listener>,
    pub call: Call,
}

impl Caller {
    pub fn answer(&self, answer: Result<Answer, Errno>) {
        self.listener.answer(&self.call, answer);
    }

    /// An argument that the kernel reads as 32 bits.
    pub fn int(&self, argument: usize) -> i32 {
        self.call.arguments[argument] as i32
    }

    pub fn is_null(&self, argument: usize) -> bool {
        self.call.arguments[argument] == 0
    }

    /// The `length` bytes that an argument points at.
    pub fn bytes(&self, argument: usize, length: usize) -> Result<Vec<u8>, Errno> {
        Some(self.read(argument, length)?).filter(|bytes| bytes.len() == length).ok_or(Errno::FAULT)
    }

    /// Puts `bytes` where an argument points.
    pub fn write(&self, argument: usize, bytes: &[u8]) -> Result<(), Errno> {
        File::from(self.open_own("mem", OFlags::WRONLY)?)
            .write_all_at(bytes, self.call.arguments[argument])
            .map_err(|_| Errno::FAULT)
    }

    pub fn text(&self, argument: usize) -> Result<PathBuf, Errno> {
        let mut bytes = self.read(argument, PATH_MAX)?;
        bytes.truncate(bytes.iter().position(|&byte| byte == 0).ok_or(Errno::NAMETOOLONG)?);
        Ok(OsString::from_vec(bytes).into())
    }

    /// A handle on what the caller's descriptor, or with `AT_FDCWD` its folder, leads to.
    pub fn descriptor(&self, fd: i32) -> Result<OwnedFd, Errno> {
        let name = if fd == libc::AT_FDCWD { "cwd".to_owned() } else { format!("fd/{fd}") };
        self.open_own(&name, OFlags::PATH).map_err(|cause| if cause == Errno::NOENT { Errno::BADF } else { cause })
    }

    /// A handle on what `path` means to the caller.
    pub fn locate(&self, folder: i32, path: &Path, follow: bool) -> Result<OwnedFd, Errno> {
        // To us, /proc/self is init. The C library and Go reach their own descriptors this way.
        let mut parts = ["/proc/self/fd", "/proc/thread-self/fd", "/dev/fd"]
            .iter()
            .find_map(|own| path.strip_prefix(own).ok())
            .map(Path::iter);
        let own = parts.as_mut().and_then(|parts| Some((parts.next()?.to_str()?.parse().ok()?, parts.as_path())));
        let (folder, path) = match own {
            Some((fd, rest)) if rest.as_os_str().is_empty() => return self.descriptor(fd),
            Some(own) => own,
            None => (folder, path),
        };
        let start = self.descriptor(if path.is_absolute() { libc::AT_FDCWD } else { folder })?;
        let flags = OFlags::PATH | OFlags::CLOEXEC | if follow { OFlags::empty() } else { OFlags::NOFOLLOW };
        rustix::fs::openat2(start, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS)
    }

    /// Opens an entry of the caller's folder in /proc.
    pub fn open_own(&self, name: &str, flags: OFlags) -> Result<OwnedFd, Errno> {
        let opened =
            rustix::fs::open(format!("/proc/{}/{name}", self.call.thread), flags | OFlags::CLOEXEC, Mode::empty())?;
        if self.listener.is_waiting(&self.call) { Ok(opened) } else { Err(Errno::SRCH) }
    }

    /// The value of a `name:` line in such an entry.
    pub fn field(&self, entry: &str, name: &str) -> Option<i32> {
        let mut bytes = Vec::new();
        std::io::Read::read_to_end(&mut File::from(self.open_own(entry, OFlags::RDONLY).ok()?), &mut bytes).ok()?;
        proc_files::sum_fields(&bytes, &[name])?.try_into().ok()
    }

    /// Fewer bytes if the memory ends first.
    fn read(&self, argument: usize, most: usize) -> Result<Vec<u8>, Errno> {
        let mut bytes = vec![0; most];
        let memory = File::from(self.open_own("mem", OFlags::RDONLY)?);
        let length = memory.read_at(&mut bytes, self.call.arguments[argument]).map_err(|_| Errno::FAULT)?;
        bytes.truncate(length);
        Ok(bytes)
    }
}
