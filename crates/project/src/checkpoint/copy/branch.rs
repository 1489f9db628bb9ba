//! Makes the commit for `copy apply --branch`: the copy's commits, and one more with the work that it did not commit.

use std::collections::BTreeSet;
use std::io;

use super::trees;
use crate::checkpoint::names::GitName;
use crate::checkpoint::project_repo::ProjectRepo;
use crate::checkpoint::store_git::{Git, TreeChange};
use crate::checkpoint::store_index::StoreIndex;

/// Returns the tip of the branch. `changes` are those of the copy's files that belong to this repository, by their path
/// in it. `copy` is the repository in the copy, unless the box has removed it.
pub fn tip(
    git: &Git,
    copy: Option<&ProjectRepo<'_>>,
    head: Option<&String>,
    changes: Vec<TreeChange>,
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
    let (written, removed): (Vec<_>, Vec<_>) = changes.into_iter().partition(|change| change.entry.is_some());
    let index = StoreIndex::empty(git);
    index.command("read-tree").arg(&tree).bytes()?;
    index.remove(removed.iter().map(|change| &change.name))?;
    let written = written.into_iter().filter(|change| !committed.contains(&change.name));
    index.set(written.filter_map(|change| Some((change.entry?, change.name))))?;
    match index.command("write-tree --missing-ok").line()? {
        same if same == tree => Ok(head.cloned()),
        tree => trees::commit(git, &tree, head, &format!("Uncommitted work from the copy {copy_name}")).map(Some),
    }
}
