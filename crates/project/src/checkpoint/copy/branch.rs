//! Makes the commit for `copy apply --branch`: the copy's commits, and one more with the work that it did not commit.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::commits::ref_of;
use super::trees;
use crate::checkpoint::names::{GitName, path_of};
use crate::checkpoint::project_repo::ProjectRepo;
use crate::checkpoint::store_git::Git;
use crate::checkpoint::store_index::StoreIndex;

/// Paths, each with its mode and blob, or `None` for a file that is gone.
pub type Files = BTreeMap<GitName, Option<(u32, String)>>;

pub fn check_name(git: &Git, branch: &str) -> io::Result<()> {
    let is_valid = branch != "HEAD"
        && !branch.starts_with('-')
        && git.store("check-ref-format").arg(path_of(&ref_of(branch))).bytes().is_ok();
    if is_valid { Ok(()) } else { Err(io::Error::other(format!("`{branch}` is not a valid name for a branch"))) }
}

/// Returns the tip of the branch. `touched` are the files of this repository that the copy has worked on, as they are now.
/// `copy` is the repository in the copy, unless the box has removed it.
pub fn tip(
    git: &Git,
    copy: Option<&ProjectRepo<'_>>,
    head: Option<&String>,
    mut touched: Files,
    copy_name: &str,
) -> io::Result<Option<String>> {
    let tree = trees::tree_of(git, head)?;
    // A committed file keeps its committed form. That differs from its bytes if git converts it, as Git LFS does.
    let mut committed: BTreeSet<GitName> = BTreeSet::new();
    if let Some((copy, head)) = copy.zip(head) {
        let differing =
            "-c core.checkStat=minimal -c core.trustCtime=false diff-index -z --name-only --ignore-submodules";
        if let Ok(uncommitted) = copy.command(differing).arg(head).arg("--").names() {
            committed.extend(git.store("ls-tree -r -z --name-only").arg(&tree).names()?);
            uncommitted.iter().for_each(|name| _ = committed.remove(name));
        }
    }
    touched.retain(|name, _| !committed.contains(name));
    let index = StoreIndex::empty(git);
    index.command("read-tree").arg(&tree).bytes()?;
    index.remove(touched.iter().filter(|(_, entry)| entry.is_none()).map(|(name, _)| name))?;
    index.set(touched.into_iter().filter_map(|(name, entry)| Some((entry?, name))))?;
    match index.command("write-tree --missing-ok").line()? {
        same if same == tree => Ok(head.cloned()),
        tree => trees::commit(git, &tree, head, &format!("Uncommitted work from the copy {copy_name}")).map(Some),
    }
}
