//! What differs between two checkpoints.

use std::collections::BTreeSet;
use std::io::{self, BufRead, Read, Write};

use super::git::{Call, Git};
use super::saved::{History, Saved};
use super::{Name, text_of};
use crate::checkpoint::{Changes, Difference};
use crate::policy::tokens;

const BRANCHES: &[u8] = b"refs/heads/";
/// A longer line is searched in pieces.
const LONGEST_LINE: u64 = 1 << 20;

pub fn changes(git: &Git, from: &Saved, to: &Saved) -> io::Result<Changes> {
    let mut changes = Changes::default();
    for change in git.changes(&from.files, &to.files)? {
        if !from.left_out.cover(&change.name) && !to.left_out.cover(&change.name) {
            if change.entry.is_some() { &mut changes.changed } else { &mut changes.deleted }
                .push(text_of(&change.name));
        }
    }
    let (from, to) = (&from.history, &to.history);
    let shallow = git.scratch_file("both-shallow", &[from.shallow(git)?, to.shallow(git)?].concat())?;
    let count = |tip: &String, known: Option<&String>| -> io::Result<u64> {
        let mut call: Call = git.store("rev-list --count").env("GIT_SHALLOW_FILE", &shallow).arg(tip);
        call.command.args(known.map(|known| format!("^{known}")));
        if Some(tip) == known { Ok(0) } else { call.line()?.parse().map_err(io::Error::other) }
    };
    for (name, then) in &from.refs {
        let Some(branch) = name.strip_prefix(BRANCHES) else { continue };
        match to.refs.get(name) {
            None => changes.deleted_branches.push(text_of(branch)),
            Some(now) if count(then, Some(now))? > 0 => changes.rewritten_branches.push(text_of(branch)),
            Some(_) => {}
        }
    }
    // A switch to an older branch makes no commit.
    let before = from.refs.get(&to.branch).or(from.head());
    changes.commits = to.head().map(|head| count(head, before)).transpose()?.unwrap_or(0);
    changes.is_none = changes.changed.is_empty()
        && changes.deleted.is_empty()
        && (&from.branch, &from.refs, &from.staged) == (&to.branch, &to.refs, &to.staged);
    Ok(changes)
}

pub fn difference(git: &Git, from: &Saved, now: &Saved, newly_ignored: &[Name]) -> io::Result<Difference> {
    let checked_out = |history: &History| match (history.branch.strip_prefix(BRANCHES), history.head()) {
        (Some(branch), _) => text_of(branch),
        (None, Some(commit)) => commit.chars().take(12).collect(),
        (None, None) => "no repository".into(),
    };
    Ok(Difference {
        changes: changes(git, from, now)?,
        switch: Some((checked_out(&from.history), checked_out(&now.history))).filter(|(then, now)| then != now),
        is_index_changed: from.history.staged != now.history.staged,
        newly_ignored: newly_ignored.iter().map(|name| text_of(name)).collect(),
    })
}

pub fn print_patch(git: &Git, from: &Saved, now: &Saved, as_stat: bool) -> io::Result<()> {
    let form = if as_stat { "--stat --summary" } else { "--patch" };
    let call = git.store(&format!("diff-tree -r -M {form} {} {}", from.files, now.files));
    match call.stream(|patch| io::copy(patch, &mut io::stdout()).and_then(|_| io::stdout().flush())) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

pub fn files_with_tokens(git: &Git, from: &Saved, to: &Saved) -> io::Result<Vec<String>> {
    let changes = git.changes(&from.files, &to.files)?;
    let written: Vec<(&Name, &String, bool)> =
        changes.iter().filter_map(|it| Some((&it.name, &it.entry.as_ref()?.1, it.is_new))).collect();
    let mut found = Vec::new();
    git.read_each(written.iter().map(|(_, blob, _)| blob), |place, content| {
        let lines = content.map(|(_, content)| lines_with_tokens(content)).transpose()?.unwrap_or_default();
        found.extend(written.get(place).filter(|_| !lines.is_empty()).map(|(name, _, is_new)| (*name, *is_new, lines)));
        Ok(())
    })?;
    let mut names = Vec::new();
    for (name, is_new, lines) in found {
        let earlier = git.store("cat-file blob").arg(super::path_of(&[from.files.as_bytes(), b":", name].concat()));
        if is_new || !lines.is_subset(&earlier.stream(|content| lines_with_tokens(content))?) {
            names.push(text_of(name));
        }
    }
    Ok(names)
}

/// A digest of each.
fn lines_with_tokens(content: &mut dyn Read) -> io::Result<BTreeSet<Vec<u8>>> {
    use sha2::Digest;
    let (mut content, mut line, mut found) = (io::BufReader::new(content), Vec::new(), BTreeSet::new());
    while content.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? > 0 {
        if tokens::holds_known(&String::from_utf8_lossy(&line)) {
            found.insert(sha2::Sha256::digest(line.trim_ascii()).to_vec());
        }
        line.clear();
    }
    Ok(found)
}
