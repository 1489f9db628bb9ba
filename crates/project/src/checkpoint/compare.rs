//! What differs between two checkpoints.

use std::collections::BTreeSet;
use std::io::{self, BufRead, Read, Write};

use policy::tokens;

use super::git::{Call, Change, Git};
use super::history::{LOOK_UP, Project, lacking};
use super::saved::{History, Saved};
use super::{Changes, Difference, Name, join, strays, text_of};

const BRANCHES: &[u8] = b"refs/heads/";
/// A longer line is searched in pieces.
const LONGEST_LINE: u64 = 1 << 20;

pub fn changes(git: &Git, from: &Saved, to: &Saved) -> io::Result<Changes> {
    let mut changes = Changes::default();
    for change in git.changes(&from.files, &to.files)? {
        if !from.left_out.cover(&change.name) {
            // A box can change a file and then have it hidden.
            if change.entry.is_some() || to.left_out.cover(&change.name) {
                &mut changes.changed
            } else {
                &mut changes.deleted
            }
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
            None if to.at_risk(name).is_some() => {}
            None => changes.deleted_branches.push(text_of(branch)),
            Some(now) if count(then, Some(now))? > 0 => changes.rewritten_branches.push(text_of(branch)),
            Some(_) => {}
        }
    }
    // A switch to an older branch makes no commit.
    let before = from.refs.get(&to.branch).or(from.head());
    let is_known = !from.lacks(&to.branch) || before.is_some();
    changes.commits = to.head().filter(|_| is_known).map(|head| count(head, before)).transpose()?.unwrap_or(0);
    changes.is_none = changes.changed.is_empty()
        && changes.deleted.is_empty()
        && (&from.branch, &from.refs, &from.unsaved, &from.staged) == (&to.branch, &to.refs, &to.unsaved, &to.staged);
    Ok(changes)
}

pub fn difference(
    git: &Git,
    from: &Saved,
    now: &Saved,
    newly_ignored: &[Name],
    unseen: &[Name],
) -> io::Result<Difference> {
    let checked_out = |history: &History| match (history.branch.strip_prefix(BRANCHES), history.head()) {
        (Some(branch), _) => text_of(branch),
        (None, Some(commit)) => commit.chars().take(12).collect(),
        (None, None) => "no repository".into(),
    };
    let unsaved = now.history.unsaved.iter().filter(|(name, _)| now.history.at_risk(name).is_some());
    let present = now.history.refs.iter().chain(unsaved.clone()).map(|(name, object)| (name.clone(), object.clone()));
    let mut strays = strays::find(&from.history, &present.collect());
    if !strays.is_empty() {
        let objects = join(strays.iter().map(|stray| &stray.object), b'\n');
        let absent = Project::open(git)?.and_then(|project| lacking(project.call(LOOK_UP), &objects).ok());
        for stray in &mut strays {
            stray.is_only_in_store = absent.as_ref().is_none_or(|absent| absent.contains(stray.object.as_bytes()));
        }
    }
    Ok(Difference {
        strays,
        unseen: unseen.iter().map(|name| text_of(name)).collect(),
        unsaved: unsaved.filter(|(name, _)| name.starts_with(b"refs/")).map(|(name, _)| text_of(name)).collect(),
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
    let written: Vec<(&Change, &String)> = changes.iter().filter_map(|it| Some((it, &it.entry.as_ref()?.1))).collect();
    let mut found = Vec::new();
    git.read_each(written.iter().map(|(_, blob)| blob), |place, content| {
        let lines = content.map(|(_, content)| lines_with_tokens(content)).transpose()?.unwrap_or_default();
        found.extend(written.get(place).filter(|_| !lines.is_empty()).map(|(change, _)| (*change, lines)));
        Ok(())
    })?;
    let mut names = Vec::new();
    for (Change { name, is_new, earlier, .. }, lines) in found {
        let earlier = git.store("cat-file blob").arg(earlier);
        if *is_new || !lines.is_subset(&earlier.stream(|content| lines_with_tokens(content))?) {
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
