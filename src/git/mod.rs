//! Reads git's files. Git itself never runs outside a box, because a repository can make it run anything.

mod config;
pub mod history;
mod index;
mod layout;

pub use config::Config;
pub use history::{Blob, History, NewCommit};
pub use index::{Excerpt, Indexes};
pub use layout::{Repository, common_dir_of, is_git_dir, named_in, pointer_target};
