//! Walks the commit graph to find which commits are the user's, what they introduce, and which are new. Only the reader
//! process runs this code.

use std::collections::{BinaryHeap, HashMap, HashSet};
use std::time::Instant;

use gix_hash::ObjectId;

use super::objects::{Objects, TreeEntry};
use super::refs::Tips;
use crate::records::Appeared;

/// Walks stop by date. They still find a commit whose descendants are dated up to this many seconds before it.
const CLOCK_SKEW: i64 = 24 * 3600;

pub fn parse_id(hex: &str) -> Option<ObjectId> {
    ObjectId::from_hex(hex.as_bytes()).ok()
}

fn parse_ids<'a>(hex: impl IntoIterator<Item = &'a String>) -> impl Iterator<Item = ObjectId> {
    hex.into_iter().filter_map(|hex| parse_id(hex))
}

/// A walk over everything that some tips reach, newest first. Each step reads one object, so it can pause at any time.
#[derive(Default)]
struct Ancestors {
    /// The ids in the order in which they were found, so the tips come first.
    found: Vec<ObjectId>,
    seen: HashSet<ObjectId>,
    /// How many of `found` have been read.
    read: usize,
    queue: BinaryHeap<(i64, ObjectId)>,
    /// Objects that could not be read when an earlier run was recorded. The walk does not follow their parents.
    barriers: HashSet<ObjectId>,
}

impl Ancestors {
    fn new(tips: impl Iterator<Item = ObjectId>, appeared: &Appeared) -> Self {
        let mut walk = Self { barriers: parse_ids(&appeared.unread).collect(), ..Self::default() };
        walk.add(tips);
        walk
    }

    fn add(&mut self, ids: impl Iterator<Item = ObjectId>) {
        self.found.extend(ids.filter(|&id| self.seen.insert(id)));
    }

    /// Takes one step. Returns false once no object dated `oldest` or later is left.
    fn step(&mut self, objects: &mut Objects, oldest: i64) -> bool {
        if let Some(&id) = self.found.get(self.read) {
            self.read += 1;
            self.queue.extend(objects.node(id).filter(|_| !self.barriers.contains(&id)).map(|node| (node.date, id)));
        } else if let Some(&(_, id)) = self.queue.peek().filter(|(date, _)| *date >= oldest) {
            self.queue.pop();
            self.add(objects.node(id).iter().flat_map(|node| node.parents.iter().copied()));
        } else {
            return false;
        }
        true
    }

    /// Whether the walk reaches `id`. Returns `None` if the deadline passes.
    fn reaches(&mut self, objects: &mut Objects, id: ObjectId, oldest: i64, deadline: Instant) -> Option<bool> {
        while !self.seen.contains(&id) && self.step(objects, oldest) {
            (Instant::now() < deadline).then_some(())?;
        }
        Some(self.seen.contains(&id))
    }
}

/// The progress of the search for one path: the next ancestor to look at, and the user's entries found so far.
#[derive(Default)]
struct PathSearch {
    next: usize,
    known: HashSet<TreeEntry>,
}

pub struct UserCommits {
    pub objects: Objects,
    ancestors: Ancestors,
    appeared: Appeared,
    shallow: HashSet<ObjectId>,
    searches: HashMap<Vec<u8>, PathSearch>,
}

impl UserCommits {
    pub fn new(objects: Objects, tips: &Tips, appeared: Appeared) -> Self {
        let ancestors = Ancestors::new(parse_ids(&tips.local), &appeared);
        Self { objects, ancestors, appeared, shallow: parse_ids(&tips.shallow).collect(), searches: HashMap::new() }
    }

    /// Whether `id` is one of the user's commits. Returns `None` if the deadline passes.
    pub fn contains(&mut self, id: ObjectId, deadline: Instant) -> Option<bool> {
        let Some(node) = self.objects.node(id).filter(|_| !self.has_appeared(id)) else { return Some(false) };
        self.ancestors.reaches(&mut self.objects, id, node.date.saturating_sub(CLOCK_SKEW), deadline)
    }

    /// Whether the commit first appeared while a box was running, or is too old for the record to rule that out.
    fn has_appeared(&mut self, id: ObjectId) -> bool {
        self.ancestors.barriers.contains(&id)
            || self.appeared.commits.contains_key(&id.to_string())
            || self.objects.node(id).is_some_and(|node| Some(node.date) <= self.appeared.horizon)
    }

    /// Whether one of the user's commits introduces `entry` at `path`. Returns `None` if the deadline passes.
    pub fn knows(&mut self, path: &[u8], entry: TreeEntry, head: Option<ObjectId>, deadline: Instant) -> Option<bool> {
        let mut search = self.searches.remove(path).unwrap_or_default();
        let answer = self.search(&mut search, path, entry, head, deadline);
        self.searches.insert(path.to_owned(), search);
        answer
    }

    fn search(
        &mut self,
        search: &mut PathSearch,
        path: &[u8],
        entry: TreeEntry,
        head: Option<ObjectId>,
        deadline: Instant,
    ) -> Option<bool> {
        // Try HEAD first. Walking to one commit is much cheaper than reading the trees of all the newer ones.
        if !search.known.contains(&entry)
            && let Some(head) = head.filter(|&head| self.user_entry(head, path) == Some(entry))
            && self.contains(head, deadline)?
        {
            search.known.insert(entry);
        }
        while !search.known.contains(&entry) {
            if let Some(&id) = self.ancestors.found.get(search.next) {
                search.next += 1;
                search.known.extend(self.user_entry(id, path));
            } else if !self.ancestors.step(&mut self.objects, i64::MIN) {
                return Some(false);
            }
            (Instant::now() < deadline || search.known.contains(&entry)).then_some(())?;
        }
        Some(true)
    }

    /// The entry that the reachable commit `id` has at `path`, unless it may be inherited from a box's commit.
    fn user_entry(&mut self, id: ObjectId, path: &[u8]) -> Option<TreeEntry> {
        let node = self.objects.node(id).filter(|_| !self.has_appeared(id))?;
        let entry = self.objects.entry(id, path)??;
        // If no commit ever appeared during a run, whichever ancestor introduced it is the user's too.
        let is_own = self.appeared == Appeared::default()
            || node.parents.iter().all(|&parent| {
                (self.shallow.contains(&id) && !self.has_appeared(parent))
                    || self.objects.entry(parent, path).is_some_and(|theirs| theirs != Some(entry))
            });
        is_own.then_some(entry)
    }

    /// The commits that `now` reaches and `before` does not. A timeout or a wrong date can only add to the result.
    pub fn new_between(&mut self, before: &Tips, now: &Tips, deadline: Instant) -> Appeared {
        // A commit that was only fetched before, and that a branch reaches now, is new as well.
        let mut new = self.only_from(parse_ids(&now.local), parse_ids(&before.local), deadline);
        new.add(self.only_from(parse_ids(&now.other), parse_ids(before.local.iter().chain(&before.other)), deadline));
        // A newly shallow commit counts as new too. With its parents cut off, it would seem to introduce everything
        // that it inherits from a box's commit.
        let was_shallow: HashSet<_> = parse_ids(&before.shallow).collect();
        for id in parse_ids(&now.shallow).filter(|id| !was_shallow.contains(id)) {
            match self.objects.node(id) {
                Some(node) => drop(new.commits.insert(id.to_string(), node.date)),
                None => drop(new.unread.insert(id.to_string())),
            }
        }
        new
    }

    /// The commits that `tips` reach and `old_tips` do not.
    fn only_from(
        &mut self,
        tips: impl Iterator<Item = ObjectId>,
        old_tips: impl Iterator<Item = ObjectId>,
        deadline: Instant,
    ) -> Appeared {
        let mut old = Ancestors::new(old_tips, &self.appeared);
        let mut queue: Vec<_> = tips.collect();
        let mut visited = HashMap::new();
        while let Some(id) = queue.pop() {
            if old.seen.contains(&id) || visited.contains_key(&id) {
                continue;
            }
            let node = (Instant::now() < deadline).then(|| self.objects.node(id)).flatten();
            if let Some(node) = &node
                && old.reaches(&mut self.objects, id, node.date.saturating_sub(CLOCK_SKEW), deadline) != Some(true)
            {
                queue.extend(&node.parents);
            }
            visited.insert(id, node);
        }
        let mut new = Appeared::default();
        for (id, node) in visited.into_iter().filter(|(id, _)| !old.seen.contains(id)) {
            match node {
                Some(node) => new.commits.extend(node.tree.map(|_| (id.to_string(), node.date))),
                None => drop(new.unread.insert(id.to_string())),
            }
        }
        new
    }
}
