//! Parsers for the files in /proc that `procfs-core` can't read for us. It rejects a whole `status` file or socket
//! table if one name in it is not UTF-8, and a box chooses those names. A socket is identified by its inode number.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

const LISTENING: &str = "0A";

/// Adds up the numbers on the `name: number` lines with these `names`. Returns `None` if one is missing.
pub fn sum_fields(file: &[u8], names: &[&str]) -> Option<u64> {
    let text = String::from_utf8_lossy(file);
    let value = |line: &str, name| line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next()?.parse().ok();
    names.iter().map(|&name| text.split('\n').find_map::<u64, _>(|line| value(line, name))).sum()
}

/// Returns the bytes of a process's memory that no file backs, and its number of threads.
pub fn memory_and_threads(pid: i32) -> Option<(u64, u64)> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let bytes = |status: &[u8]| Some(sum_fields(status, &["RssAnon", "RssShmem", "VmSwap"])? << 10);
    // Once the main thread has exited, only the status of the other threads shows the memory.
    let by_thread = || {
        let threads = sys::disk::list(format!("/proc/{pid}/task").as_ref()).ok()?;
        threads
            .iter()
            .find_map(|(id, _)| bytes(&std::fs::read(format!("/proc/{pid}/task/{}/status", id.display())).ok()?))
    };
    Some((bytes(&status).or_else(by_thread).unwrap_or(0), sum_fields(&status, &["Threads"])?))
}

/// Returns the same memory as [`memory_and_threads`], but with each shared page divided among its processes.
pub fn proportional_memory(pid: i32) -> Option<u64> {
    let rollup = std::fs::read(format!("/proc/{pid}/smaps_rollup")).ok()?;
    Some(sum_fields(&rollup, &["Pss_Anon", "Pss_Shmem", "SwapPss"])? << 10)
}

/// Returns the sockets that listen on this TCP port, at any address and for any user.
pub fn listeners_on(port: u16) -> io::Result<Vec<u64>> {
    let (suffix, mut found) = (format!(":{port:04X}"), Vec::new());
    for table in ["/proc/net/tcp", "/proc/net/tcp6"] {
        for row in rows(table)? {
            match row?.as_slice() {
                [_, address, _, state, _, _, _, _, _, inode, ..] if state == LISTENING => {
                    found.extend(address.ends_with(&suffix).then(|| inode.parse().unwrap_or(0)));
                }
                // The kernel lists the listeners first, so the rest can be skipped.
                _ => break,
            }
        }
    }
    Ok(found)
}

/// The paths to which Unix sockets are bound, as they were given to `bind`. Abstract names are left out.
pub fn unix_socket_paths() -> Vec<PathBuf> {
    let table = std::fs::read("/proc/net/unix").unwrap_or_default();
    let names = table.split(|&byte| byte == b'\n').skip(1).filter_map(|line| {
        let skip_field = |rest: &'_ [u8], _| rest.iter().position(|&byte| byte == b' ');
        let name = (0..7).try_fold(line, |rest, field| Some(rest[skip_field(rest, field)?..].trim_ascii_start()))?;
        (!name.starts_with(b"@")).then(|| OsStr::from_bytes(name).into())
    });
    names.collect()
}

pub fn is_open(unix_socket: u64) -> bool {
    let inode = unix_socket.to_string();
    rows("/proc/net/unix").is_ok_and(|rows| rows.map_while(Result::ok).any(|row| row.get(6) == Some(&inode)))
}

pub fn inodes_open_in(process: i32) -> HashSet<u64> {
    let entries = std::fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    let inode = |link: PathBuf| link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok();
    entries.filter_map(|entry| inode(std::fs::read_link(entry.path()).ok()?)).collect()
}

/// Returns a table's rows, split into columns. A missing table has none, as for IPv6 on a kernel without it.
fn rows(table: &str) -> io::Result<impl Iterator<Item = io::Result<Vec<String>>> + use<>> {
    let file = match File::open(table) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
        opened => Some(opened?),
    };
    let lines = file.into_iter().flat_map(|file| BufReader::new(file).split(b'\n').skip(1));
    Ok(lines.map(|line| Ok(String::from_utf8_lossy(&line?).split_whitespace().map(str::to_owned).collect())))
}
