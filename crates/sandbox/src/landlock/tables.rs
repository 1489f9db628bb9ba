//! What /proc says of sockets, each of which is known by its inode's number.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader};

const LISTENING: &str = "0A";

/// Whoever's they are, and at whichever address.
pub fn listeners_on(port: u16) -> io::Result<Vec<u64>> {
    let (suffix, mut found) = (format!(":{port:04X}"), Vec::new());
    for table in ["/proc/net/tcp", "/proc/net/tcp6"] {
        for row in rows(table)? {
            match row?.as_slice() {
                [_, address, _, state, _, _, _, _, _, inode, ..] if state == LISTENING => {
                    found.extend(address.ends_with(&suffix).then(|| inode.parse().unwrap_or(0)));
                }
                // Listeners come first.
                _ => break,
            }
        }
    }
    Ok(found)
}

pub fn is_open(unix_socket: u64) -> bool {
    let inode = unix_socket.to_string();
    rows("/proc/net/unix").is_ok_and(|rows| rows.map_while(Result::ok).any(|row| row.get(6) == Some(&inode)))
}

pub fn inodes_open_in(process: i32) -> HashSet<u64> {
    let entries = std::fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    let inode = |link: std::path::PathBuf| link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok();
    entries.filter_map(|entry| inode(std::fs::read_link(entry.path()).ok()?)).collect()
}

/// Each split into its columns. A kernel without IPv6 has no table for it.
fn rows(table: &str) -> io::Result<impl Iterator<Item = io::Result<Vec<String>>> + use<>> {
    let file = match File::open(table) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
        opened => Some(opened?),
    };
    let lines = file.into_iter().flat_map(|file| BufReader::new(file).split(b'\n').skip(1));
    Ok(lines.map(|line| Ok(String::from_utf8_lossy(&line?).split_whitespace().map(str::to_owned).collect())))
}
