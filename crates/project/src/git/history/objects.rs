//! Reads commits and trees. A box can overwrite an object's file, so each object is checked against its id. Only the
//! reader process runs this code.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::rc::Rc;
use std::time::Instant;

use gix_hash::ObjectId;
use gix_object::tree::EntryKind;
use gix_object::{CommitRef, Find, Kind, TagRefIter, TreeRefIter};

const MAX_OBJECT_SIZE: usize = 64 << 20;
const DELTA_CACHE_SIZE: usize = 32 << 20;
const MAX_PATHS: usize = 10_000;
const MAX_PATH_LENGTH: usize = 4096;

pub type TreeEntry = (EntryKind, ObjectId);

/// An object as a node in the commit graph. The parent of a tag is its target.
pub struct Node {
    /// `None` unless the object is a commit.
    pub tree: Option<ObjectId>,
    pub parents: Vec<ObjectId>,
    /// The committer date. Any other object counts as the newest, so that a walk peels tags first.
    pub date: i64,
}

pub struct Objects {
    database: gix_odb::Handle,
    buffer: Vec<u8>,
    nodes: HashMap<ObjectId, Rc<Node>>,
}

impl Objects {
    pub fn open(folder: &Path, hash: gix_hash::Kind) -> Option<Self> {
        let options = gix_odb::store::init::Options { alloc_limit_bytes: Some(MAX_OBJECT_SIZE), ..Default::default() };
        let database = gix_odb::at_opts(folder, hash, None, options).ok()?;
        let cache = || Box::new(gix_pack::cache::lru::MemoryCappedHashmap::new(DELTA_CACHE_SIZE)) as _;
        Some(Self { database: database.with_pack_cache(cache), buffer: Vec::new(), nodes: HashMap::new() })
    }

    fn read(&mut self, id: ObjectId) -> Option<gix_object::Data<'_>> {
        (id.kind() == self.database.store_ref().object_hash()).then_some(())?;
        self.database.try_find(&id, &mut self.buffer).ok()?.filter(|object| object.verify_checksum(&id).is_ok())
    }

    pub fn node(&mut self, id: ObjectId) -> Option<Rc<Node>> {
        if let Some(node) = self.nodes.get(&id) {
            return Some(node.clone());
        }
        let object = self.read(id)?;
        let mut node = Node { tree: None, parents: Vec::new(), date: i64::MAX };
        match object.kind {
            Kind::Commit => {
                let commit = CommitRef::from_bytes(object.data, id.kind()).ok()?;
                let date = commit.committer().map_or(0, |committer| committer.seconds());
                node = Node { tree: Some(commit.tree()), parents: commit.parents().collect(), date };
            }
            Kind::Tag => node.parents.push(TagRefIter::from_bytes(object.data, id.kind()).target_id().ok()?),
            Kind::Tree | Kind::Blob => {}
        }
        Some(self.nodes.entry(id).or_insert(Rc::new(node)).clone())
    }

    fn tree(&mut self, id: ObjectId) -> Option<TreeRefIter<'_>> {
        // Git knows the empty tree without storing it.
        if id == ObjectId::empty_tree(id.kind()) {
            return Some(TreeRefIter::from_bytes(&[], id.kind()));
        }
        let object = self.read(id).filter(|object| object.kind == Kind::Tree)?;
        Some(TreeRefIter::from_bytes(object.data, id.kind()))
    }

    /// The entry that `commit` has at `path`. Returns `Some(None)` if it has none, and `None` if that is unknown.
    pub fn entry(&mut self, commit: ObjectId, path: &[u8]) -> Option<Option<TreeEntry>> {
        let mut entry = (EntryKind::Tree, self.node(commit)?.tree?);
        for name in path.split(|&byte| byte == b'/') {
            match entry.0 {
                EntryKind::Tree => {}
                // The path is inside a submodule, whose files this commit does not list.
                EntryKind::Commit => return None,
                _ => return Some(None),
            }
            let found = self.tree(entry.1)?.find(|it| it.as_ref().map_or(true, |it| it.filename == name));
            let Some(found) = found.transpose().ok()? else { return Some(None) };
            entry = (found.mode.kind(), found.oid.to_owned());
        }
        Some(Some(entry))
    }

    /// The files in which `commit` differs from every one of `bases`, or all its files if there is no base. The list
    /// is cut off at the deadline or at [`MAX_PATHS`].
    pub fn changes(&mut self, commit: ObjectId, bases: &[ObjectId], deadline: Instant) -> Vec<Vec<u8>> {
        let mut root = |id| self.node(id).and_then(|node| node.tree);
        let mut roots: Vec<_> = [commit].iter().chain(bases).map(|&id| root(id)).collect();
        roots.resize(roots.len().max(2), None);
        let (mut paths, mut waiting) = (Vec::new(), vec![(Vec::new(), roots)]);
        while let Some((folder, trees)) = waiting.pop().filter(|_| Instant::now() < deadline) {
            let sides: Vec<_> = trees.into_iter().map(|tree| self.entries(tree)).collect();
            for name in sides.iter().flat_map(BTreeMap::keys).collect::<BTreeSet<_>>() {
                // A name can be a folder on one side and a file on another, so the two are compared separately.
                let ids = |of_folder: bool| {
                    let entry = |side: &BTreeMap<_, TreeEntry>| side.get(name).copied();
                    let all = sides.iter().map(entry).map(|it| it.filter(|it| (it.0 == EntryKind::Tree) == of_folder));
                    Some(all.collect::<Vec<_>>()).filter(|all| !all[1..].contains(&all[0]))
                };
                let path = [&folder[..], name].concat();
                if let Some(trees) = ids(true).filter(|_| path.len() < MAX_PATH_LENGTH) {
                    waiting.push(([&path[..], b"/"].concat(), trees.iter().map(|it| it.map(|it| it.1)).collect()));
                }
                paths.extend(ids(false).filter(|_| path.len() < MAX_PATH_LENGTH).map(|_| path));
                if paths.len() == MAX_PATHS {
                    return paths;
                }
            }
        }
        paths
    }

    /// Lists a tree. It omits names that git would not check out, so that no path leads out of the worktree.
    fn entries(&mut self, tree: Option<ObjectId>) -> BTreeMap<Vec<u8>, TreeEntry> {
        let entries = tree.and_then(|tree| self.tree(tree)).into_iter().flatten().map_while(Result::ok);
        entries
            .map(|entry| (entry.filename.to_vec(), (entry.mode.kind(), entry.oid.to_owned())))
            .filter(|(name, _)| !matches!(&name[..], b"" | b"." | b"..") && !name.contains(&b'/'))
            .collect()
    }
}
