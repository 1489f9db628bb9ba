//! Keeps git from hanging on named pipes.
//!
//! A box can replace a file that git reads, such as `.gitignore`, with a named pipe. Git would then block forever when
//! it opens the file. A background thread finds such pipes and keeps opening them for writing, which unblocks git.

use std::ffi::OsStr;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use text::report;

use super::args::HelperArgs;

/// The search walks the whole project, so it starts only if the task is still running after this time.
const SEARCH_DELAY: Duration = Duration::from_secs(1);
/// Dependency and build folders are large and usually ignored, so they are searched only after this time.
const FULL_SEARCH_DELAY: Duration = Duration::from_secs(10);
const UNBLOCK_INTERVAL: Duration = Duration::from_millis(5);
/// With more pipes than this, the task fails.
const MAX_PIPES: usize = 100;

/// Starts the thread, which runs until the process exits. If a pipe can't be unblocked, it exits the process.
pub fn watch(args: &HelperArgs) -> io::Result<()> {
    let (root, args) = (args.root.clone(), args.clone());
    let git_dirs: Vec<PathBuf> = args.repository.iter().map(|it| it.common_dir.clone()).collect();
    let keep_unblocked = move || {
        let (started, mut pipes) = (Instant::now(), Vec::new());
        std::thread::sleep(SEARCH_DELAY);
        loop {
            let found = search(&root, &git_dirs, |name| started.elapsed() < FULL_SEARCH_DELAY && args.is_skipped(name));
            let shown = |pipe: &Path| report::typed(pipe, &root);
            if let Some(pipe) = found.first().filter(|_| pipes.is_empty()) {
                report::print(format_args!("skipped {}, a named pipe that stalls git; remove it", shown(pipe)));
            }
            pipes = found;
            let next_search = started.elapsed() * 4;
            while started.elapsed() < next_search {
                if let Some(pipe) = pipes.get(MAX_PIPES).or_else(|| pipes.iter().find(|pipe| !unblock(pipe))) {
                    report::print(format_args!("{} is a named pipe, on which git would wait", shown(pipe)));
                    std::process::exit(125);
                }
                std::thread::sleep(if pipes.is_empty() { SEARCH_DELAY } else { UNBLOCK_INTERVAL });
            }
        }
    };
    std::thread::Builder::new().spawn(keep_unblocked).map(drop)
}

/// Opens and closes the pipe, so that a blocked reader continues and sees an empty file. Returns false if it can't.
fn unblock(pipe: &Path) -> bool {
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
    matches!(rustix::fs::open(pipe, flags, Mode::empty()), Ok(_) | Err(Errno::NOENT))
}

/// Finds only the pipes that git might open. Any other pipe may be in use by one of the user's programs.
fn search(root: &Path, git_dirs: &[PathBuf], is_skipped: impl Fn(&OsStr) -> bool) -> Vec<PathBuf> {
    let outer = git_dirs.iter().filter(|folder| **folder != root.join(".git")).map(|folder| (folder.clone(), true));
    let (mut folders, mut pipes): (Vec<_>, _) = (outer.chain([(root.to_owned(), false)]).collect(), Vec::new());
    while let Some((folder, in_git_dir)) = folders.pop().filter(|_| pipes.len() <= MAX_PIPES) {
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            let (Ok(kind), name) = (entry.file_type(), entry.file_name()) else { continue };
            let git_reads_it =
                in_git_dir || [".gitignore", ".gitattributes", ".gitmodules"].iter().any(|own| name == *own);
            if kind.is_dir() {
                folders
                    .extend((in_git_dir || !is_skipped(&name)).then(|| (entry.path(), in_git_dir || name == ".git")));
            } else if git_reads_it
                && !kind.is_file()
                && entry.path().metadata().is_ok_and(|it| it.file_type().is_fifo())
            {
                pipes.push(entry.path());
            }
        }
    }
    pipes
}
