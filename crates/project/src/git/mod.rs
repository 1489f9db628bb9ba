//! Reads git's files. Git itself never runs outside a box, because a repository can make it run anything.

mod config;
pub mod history;
mod index;
mod layout;

pub use config::Config;
pub use history::{Blob, History, NewCommit};
pub use index::{IndexCache, Indexes};
pub use layout::{Repository, common_dir_of, is_git_dir, named_in, pointer_target, unseen_worktree};

/// The id that git gives `content`. `None` if it is built to collide under SHA-1.
fn hash_blob(hash: gix_hash::Kind, content: &[u8]) -> Option<gix_hash::ObjectId> {
    gix_object::compute_hash(hash, gix_object::Kind::Blob, content).ok()
}
