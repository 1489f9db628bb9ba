//! Reads the arguments of a suspended system call. The caller's other threads keep running and can change its memory,
//! so each argument must be read only once.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use sys::{Listener, Notification, Response};

use super::proc_files;

const PATH_MAX: usize = libc::PATH_MAX as usize;

#[derive(Clone)]
pub struct Caller {
    pub listener: Arc<Listener>,
    pub call: Notification,
}

impl Caller {
    pub fn answer(&self, answer: Result<Response, Errno>) {
        self.listener.answer(&self.call, answer);
    }

    /// Returns an argument that the kernel reads as a 32-bit integer.
    pub fn int(&self, argument: usize) -> i32 {
        self.call.arguments[argument] as i32
    }

    pub fn is_null(&self, argument: usize) -> bool {
        self.call.arguments[argument] == 0
    }

    /// Reads the `length` bytes that an argument points at.
    pub fn bytes(&self, argument: usize, length: usize) -> Result<Vec<u8>, Errno> {
        Some(self.read(argument, length)?).filter(|bytes| bytes.len() == length).ok_or(Errno::FAULT)
    }

    /// Writes `bytes` to the memory that an argument points at.
    pub fn write(&self, argument: usize, bytes: &[u8]) -> Result<(), Errno> {
        File::from(self.open_proc_file("mem", OFlags::WRONLY)?)
            .write_all_at(bytes, self.call.arguments[argument])
            .map_err(|_| Errno::FAULT)
    }

    pub fn path(&self, argument: usize) -> Result<PathBuf, Errno> {
        let mut bytes = self.read(argument, PATH_MAX)?;
        bytes.truncate(bytes.iter().position(|&byte| byte == 0).ok_or(Errno::NAMETOOLONG)?);
        Ok(OsString::from_vec(bytes).into())
    }

    /// Opens, with `O_PATH`, the file behind the caller's descriptor. `AT_FDCWD` gives its working directory.
    pub fn descriptor(&self, fd: i32) -> Result<OwnedFd, Errno> {
        let name = if fd == libc::AT_FDCWD { "cwd".to_owned() } else { format!("fd/{fd}") };
        self.open_proc_file(&name, OFlags::PATH)
            .map_err(|cause| if cause == Errno::NOENT { Errno::BADF } else { cause })
    }

    /// Opens `path` with `O_PATH`, and resolves it as the caller would from its descriptor `folder`.
    pub fn locate(&self, folder: i32, path: &Path, follow: bool) -> Result<OwnedFd, Errno> {
        // Here /proc/self would mean init, so it is translated. The C library and Go use it for their own descriptors.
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

    /// Opens a file in the caller's /proc folder, and then checks that its thread id has not been reused.
    pub fn open_proc_file(&self, name: &str, flags: OFlags) -> Result<OwnedFd, Errno> {
        let opened =
            rustix::fs::open(format!("/proc/{}/{name}", self.call.thread), flags | OFlags::CLOEXEC, Mode::empty())?;
        if self.listener.is_waiting(&self.call) { Ok(opened) } else { Err(Errno::SRCH) }
    }

    /// Returns the number on the `name:` line of a file in the caller's /proc folder.
    pub fn field(&self, entry: &str, name: &str) -> Option<i32> {
        let mut bytes = Vec::new();
        std::io::Read::read_to_end(&mut File::from(self.open_proc_file(entry, OFlags::RDONLY).ok()?), &mut bytes)
            .ok()?;
        proc_files::sum_fields(&bytes, &[name])?.try_into().ok()
    }

    /// Reads up to `most` bytes from where an argument points. It returns fewer if the mapping ends first.
    fn read(&self, argument: usize, most: usize) -> Result<Vec<u8>, Errno> {
        let mut bytes = vec![0; most];
        let memory = File::from(self.open_proc_file("mem", OFlags::RDONLY)?);
        let length = memory.read_at(&mut bytes, self.call.arguments[argument]).map_err(|_| Errno::FAULT)?;
        bytes.truncate(length);
        Ok(bytes)
    }
}
