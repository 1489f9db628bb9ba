//! Frees a git that waits on a named pipe which stands in the place of one of its files.

use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use sys::report;

use super::HelperArgs;

/// The search walks the whole project, so a task that is done by then is spared it.
const FIRST_SEARCH: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(5);
const MOST: usize = 100;

/// Goes on until the process ends, and ends it if a pipe can't be dealt with.
pub fn watch(args: &HelperArgs) -> io::Result<()> {
    let root = args.root.clone();
    let git_dirs: Vec<PathBuf> = args.repository.iter().map(|it| it.common_dir.clone()).collect();
    let keep_free = move || {
        let (started, mut pipes) = (Instant::now(), Vec::new());
        std::thread::sleep(FIRST_SEARCH);
        loop {
            let found = search(&root, &git_dirs);
            let shown = |pipe: &Path| report::typed(pipe, &root);
            if let Some(pipe) = found.first().filter(|_| pipes.is_empty()) {
                report::print(format_args!("skipped {}, a named pipe that stalls git; remove it", shown(pipe)));
            }
            pipes = found;
            let next_search = started.elapsed() * 4;
            while started.elapsed() < next_search {
                if let Some(pipe) = pipes.get(MOST).or_else(|| pipes.iter().find(|pipe| !release(pipe))) {
                    report::print(format_args!("{} is a named pipe, on which git would wait", shown(pipe)));
                    std::process::exit(125);
                }
                std::thread::sleep(if pipes.is_empty() { FIRST_SEARCH } else { TICK });
            }
        }
    };
    std::thread::Builder::new().spawn(keep_free).map(drop)
}

/// Whoever waits to open the pipe goes on, and finds it empty.
fn release(pipe: &Path) -> bool {
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
    matches!(rustix::fs::open(pipe, flags, Mode::empty()), Ok(_) | Err(Errno::NOENT))
}

/// Only those that git might open: another program may be reading the others.
fn search(root: &Path, git_dirs: &[PathBuf]) -> Vec<PathBuf> {
    let outer = git_dirs.iter().filter(|folder| **folder != root.join(".git")).map(|folder| (folder.clone(), true));
    let (mut folders, mut pipes): (Vec<_>, _) = (outer.chain([(root.to_owned(), false)]).collect(), Vec::new());
    while let Some((folder, is_gits)) = folders.pop().filter(|_| pipes.len() <= MOST) {
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            let (Ok(kind), name) = (entry.file_type(), entry.file_name()) else { continue };
            let is_read = is_gits || [".gitignore", ".gitattributes", ".gitmodules"].iter().any(|own| name == *own);
            if kind.is_dir() {
                folders.push((entry.path(), is_gits || name == ".git"));
            } else if is_read && !kind.is_file() && entry.path().metadata().is_ok_and(|it| it.file_type().is_fifo()) {
                pipes.push(entry.path());
            }
        }
    }
    pipes
}
