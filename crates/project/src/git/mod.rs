//! Reads git's files directly. ralph-box never runs git outside a box, because a repository's config can make git run
//! any command.

mod config;
pub mod history;
mod index;
mod layout;

pub use config::Config;
pub use history::{Blob, History, NewCommit};
pub use index::{IndexCache, Indexes};
pub use layout::{Repository, common_dir_of, is_git_dir, pointer_target, read_path_file, unseen_worktree};

/// The id that git gives a blob with `content`. `None` if the content is part of a SHA-1 collision attack.
fn hash_blob(hash: gix_hash::Kind, content: &[u8]) -> Option<gix_hash::ObjectId> {
    gix_object::compute_hash(hash, gix_object::Kind::Blob, content).ok()
}
