//! Walks through history: which commits are the user's, what they introduce, and which are new. Only the reader
//! process runs this.

use std::collections::{BinaryHeap, HashMap, HashSet};
use std::time::Instant;

use gix_hash::ObjectId;

use super::objects::{Entry, Objects};
use super::refs::Tips;
use crate::records::Appeared;

/// How many seconds older than its parent a commit may be dated, and still be sure to be found.
const CLOCK_SKEW: i64 = 24 * 3600;

pub fn parse(hex: &str) -> Option<ObjectId> {
    ObjectId::from_hex(hex.as_bytes()).ok()
}

fn parse_all<'a>(hex: impl IntoIterator<Item = &'a String>) -> impl Iterator<Item = ObjectId> {
    hex.into_iter().filter_map(|hex| parse(hex))
}

/// All that is reachable from some tips, newest first. It reads one object a step, so it can stop at any time.
#[derive(Default)]
struct Ancestors {
    /// In the order of finding, so the tips come first.
    found: Vec<ObjectId>,
    seen: HashSet<ObjectId>,
    /// How many of `found` have been read.
    read: usize,
    waiting: BinaryHeap<(i64, ObjectId)>,
    /// The walk does not go through these.
    barriers: HashSet<ObjectId>,
}

impl Ancestors {
    fn new(tips: impl Iterator<Item = ObjectId>, appeared: &Appeared) -> Self {
        let mut walk = Self { barriers: parse_all(&appeared.unread).collect(), ..Self::default() };
        walk.add(tips);
        walk
    }

    fn add(&mut self, ids: impl Iterator<Item = ObjectId>) {
        self.found.extend(ids.filter(|&id| self.seen.insert(id)));
    }

    /// False once nothing dated `oldest` or later is left.
    fn step(&mut self, objects: &mut Objects, oldest: i64) -> bool {
        if let Some(&id) = self.found.get(self.read) {
            self.read += 1;
            self.waiting.extend(objects.node(id).filter(|_| !self.barriers.contains(&id)).map(|node| (node.date, id)));
        } else if let Some(&(_, id)) = self.waiting.peek().filter(|(date, _)| *date >= oldest) {
            self.waiting.pop();
            self.add(objects.node(id).iter().flat_map(|node| node.parents.iter().copied()));
        } else {
            return false;
        }
        true
    }

    /// Whether `id` is among them. `None` if time ran out.
    fn reaches(&mut self, objects: &mut Objects, id: ObjectId, oldest: i64, deadline: Instant) -> Option<bool> {
        while !self.seen.contains(&id) && self.step(objects, oldest) {
            (Instant::now() < deadline).then_some(())?;
        }
        Some(self.seen.contains(&id))
    }
}

/// How far the search for one place has come.
#[derive(Default)]
struct Search {
    next: usize,
    known: HashSet<Entry>,
}

pub struct UserCommits {
    pub objects: Objects,
    ancestors: Ancestors,
    appeared: Appeared,
    shallow: HashSet<ObjectId>,
    searches: HashMap<Vec<u8>, Search>,
}

impl UserCommits {
    pub fn new(objects: Objects, tips: &Tips, appeared: Appeared) -> Self {
        let ancestors = Ancestors::new(parse_all(&tips.local), &appeared);
        Self { objects, ancestors, appeared, shallow: parse_all(&tips.shallow).collect(), searches: HashMap::new() }
    }

    /// `None` if time ran out.
    pub fn contains(&mut self, id: ObjectId, deadline: Instant) -> Option<bool> {
        let Some(node) = self.objects.node(id).filter(|_| !self.has_appeared(id)) else { return Some(false) };
        self.ancestors.reaches(&mut self.objects, id, node.date.saturating_sub(CLOCK_SKEW), deadline)
    }

    fn has_appeared(&mut self, id: ObjectId) -> bool {
        self.ancestors.barriers.contains(&id)
            || self.appeared.commits.contains_key(&id.to_string())
            || self.objects.node(id).is_some_and(|node| Some(node.date) <= self.appeared.horizon)
    }

    /// Whether one of the commits introduces `entry` at `place`. `None` if time ran out.
    pub fn knows(&mut self, place: &[u8], entry: Entry, head: Option<ObjectId>, deadline: Instant) -> Option<bool> {
        let mut search = self.searches.remove(place).unwrap_or_default();
        let answer = self.search(&mut search, place, entry, head, deadline);
        self.searches.insert(place.to_owned(), search);
        answer
    }

    fn search(
        &mut self,
        search: &mut Search,
        place: &[u8],
        entry: Entry,
        head: Option<ObjectId>,
        deadline: Instant,
    ) -> Option<bool> {
        // Finding a commit is much cheaper than reading the trees of all that are newer.
        if !search.known.contains(&entry)
            && let Some(head) = head.filter(|&head| self.vouches_for(head, place) == Some(entry))
            && self.contains(head, deadline)?
        {
            search.known.insert(entry);
        }
        while !search.known.contains(&entry) {
            if let Some(&id) = self.ancestors.found.get(search.next) {
                search.next += 1;
                search.known.extend(self.vouches_for(id, place));
            } else if !self.ancestors.step(&mut self.objects, i64::MIN) {
                return Some(false);
            }
            (Instant::now() < deadline || search.known.contains(&entry)).then_some(())?;
        }
        Some(true)
    }

    /// What the reachable commit `id` has at `place`, if that is the user's own.
    fn vouches_for(&mut self, id: ObjectId, place: &[u8]) -> Option<Entry> {
        let node = self.objects.node(id).filter(|_| !self.has_appeared(id))?;
        let entry = self.objects.entry(id, place)??;
        // If no commit ever appeared during a run, whichever ancestor introduced it is the user's too.
        let is_own = self.appeared == Appeared::default()
            || node.parents.iter().all(|&parent| {
                (self.shallow.contains(&id) && !self.has_appeared(parent))
                    || self.objects.entry(parent, place).is_some_and(|theirs| theirs != Some(entry))
            });
        is_own.then_some(entry)
    }

    /// What `now` reaches and `before` did not. Lack of time or a wrong date can only add to it.
    pub fn new_between(&mut self, before: &Tips, now: &Tips, deadline: Instant) -> Appeared {
        // A commit that was only fetched before, and that a branch reaches now, is new as well.
        let mut new = self.only_from(parse_all(&now.local), parse_all(&before.local), deadline);
        new.add(self.only_from(parse_all(&now.other), parse_all(before.local.iter().chain(&before.other)), deadline));
        // Made shallow, a commit of the user's would vouch for all that it inherits from a box's.
        let was_shallow: HashSet<_> = parse_all(&before.shallow).collect();
        for id in parse_all(&now.shallow).filter(|id| !was_shallow.contains(id)) {
            match self.objects.node(id) {
                Some(node) => drop(new.commits.insert(id.to_string(), node.date)),
                None => drop(new.unread.insert(id.to_string())),
            }
        }
        new
    }

    fn only_from(
        &mut self,
        tips: impl Iterator<Item = ObjectId>,
        old_tips: impl Iterator<Item = ObjectId>,
        deadline: Instant,
    ) -> Appeared {
        let mut old = Ancestors::new(old_tips, &self.appeared);
        let mut waiting: Vec<_> = tips.collect();
        let mut met = HashMap::new();
        while let Some(id) = waiting.pop() {
            if old.seen.contains(&id) || met.contains_key(&id) {
                continue;
            }
            let node = (Instant::now() < deadline).then(|| self.objects.node(id)).flatten();
            if let Some(node) = &node
                && old.reaches(&mut self.objects, id, node.date.saturating_sub(CLOCK_SKEW), deadline) != Some(true)
            {
                waiting.extend(&node.parents);
            }
            met.insert(id, node);
        }
        let mut new = Appeared::default();
        for (id, node) in met.into_iter().filter(|(id, _)| !old.seen.contains(id)) {
            match node {
                Some(node) => new.commits.extend(node.tree.map(|_| (id.to_string(), node.date))),
                None => drop(new.unread.insert(id.to_string())),
            }
        }
        new
    }
}
