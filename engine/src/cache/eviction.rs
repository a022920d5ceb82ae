//! A tier's entries by their digests, in the order in which they are evicted. It does no I/O and reads no clock.
//!
//! A new entry joins the *probation* list, and one that is used joins the *protected* list. Victims come from the old
//! end of probation, so a scan, whose entries are never used, pushes out only its own kind. When the protected list
//! outgrows its share, its oldest entries go back to probation. That share adapts: it shrinks when an entry that was
//! evicted unused is soon stored again, and grows when one that had been protected is.
//!
//! An entry that reaches the old end while it has children or pins leaves the list, and returns to that end with the
//! last of them. So a chain goes from its tail to its head, and no entry is passed over twice for one reason.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

const NONE: u32 = u32::MAX;

/// Names an entry until it is removed, and a pin until it is let go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct EntryId(u32);

/// Digests are random already.
#[derive(Default)]
struct DigestHasher(u64);

impl Hasher for DigestHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("only digests are hashed");
    }

    fn write_u64(&mut self, digest: u64) {
        self.0 = digest;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum OrderList {
    Probation,
    Protected,
    /// In neither list.
    Unlisted,
}

/// An entry, or a digest that has children or pins while its entry is absent.
struct OrderNode<T> {
    value: Option<T>,
    digest: u64,
    bytes: u32,
    parent: u32,
    /// Its children and its pins.
    dependents: u32,
    children: u32,
    older: u32,
    newer: u32,
    /// How many entries, of it and its nearest ancestors, were unused when it came.
    unused_run: u32,
    list: OrderList,
    was_used: bool,
}

#[derive(Clone, Copy)]
struct ListEnds {
    oldest: u32,
    newest: u32,
}

pub(super) struct EvictionOrder<T> {
    ids: HashMap<u64, u32, BuildHasherDefault<DigestHasher>>,
    nodes: Vec<OrderNode<T>>,
    spare_nodes: Vec<u32>,
    /// By [`OrderList`].
    lists: [ListEnds; 2],
    len: usize,
    capacity_bytes: usize,
    protected_bytes: usize,
    max_protected_bytes: usize,
    /// Digests of evicted entries, each at the place that it picks, until another takes that. The lowest bit is
    /// replaced by whether the entry was used.
    evicted: Vec<u64>,
}

impl<T> EvictionOrder<T> {
    pub(super) fn new(capacity_bytes: usize) -> Self {
        Self {
            ids: HashMap::default(),
            nodes: Vec::new(),
            spare_nodes: Vec::new(),
            lists: [ListEnds { oldest: NONE, newest: NONE }; 2],
            len: 0,
            capacity_bytes,
            protected_bytes: 0,
            max_protected_bytes: capacity_bytes / 2,
            evicted: Vec::new(),
        }
    }

    /// Makes room for this many more entries in one step.
    pub(super) fn reserve(&mut self, additional: usize) {
        self.ids.reserve(additional);
        self.nodes.reserve(additional);
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn find(&self, digest: u64) -> Option<EntryId> {
        self.present(*self.ids.get(&digest)?)
    }

    pub(super) fn get(&self, id: EntryId) -> &T {
        self.nodes[id.0 as usize].value.as_ref().expect("the entry has not been removed")
    }

    pub(super) fn get_mut(&mut self, id: EntryId) -> &mut T {
        self.node(id.0).value.as_mut().expect("the entry has not been removed")
    }

    pub(super) fn digest(&self, id: EntryId) -> u64 {
        self.nodes[id.0 as usize].digest
    }

    /// The entry's parent, if that is here. Following parents never leads in a circle.
    pub(super) fn parent(&self, id: EntryId) -> Option<EntryId> {
        self.present(self.nodes[id.0 as usize].parent)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (EntryId, &T)> {
        (0..).zip(&self.nodes).filter_map(|(id, node)| Some((EntryId(id), node.value.as_ref()?)))
    }

    /// Adds an entry whose digest is not here. Its parent may come later, or never.
    pub(super) fn insert(&mut self, digest: u64, parent: Option<u64>, bytes: u32, value: T) -> EntryId {
        let id = self.node_of(digest);
        assert!(self.node(id).value.is_none());
        let parent = parent.filter(|&parent| !self.would_close_circle(id, parent)).map(|parent| self.pin(parent));
        if let Some(parent) = parent {
            self.node(parent.0).children += 1;
        }
        let unused_run = parent.map_or(0, |parent| self.unused_run(parent)).saturating_add(1);
        let node = self.node(id);
        (node.value, node.bytes, node.parent) = (Some(value), bytes, parent.map_or(NONE, |parent| parent.0));
        (node.unused_run, node.was_used) = (unused_run, false);
        self.len += 1;
        self.push_newest(id, OrderList::Probation);
        self.learn_from_return(digest, bytes);
        EntryId(id)
    }

    /// Notes that the entry has been used.
    pub(super) fn touch(&mut self, id: EntryId) {
        self.unlist(id.0);
        self.push_newest(id.0, OrderList::Protected);
        let node = self.node(id.0);
        (node.unused_run, node.was_used) = (0, true);
        self.demote_excess();
    }

    fn demote_excess(&mut self) {
        while self.protected_bytes > self.max_protected_bytes {
            let oldest = self.lists[OrderList::Protected as usize].oldest;
            self.unlist(oldest);
            self.push_newest(oldest, OrderList::Probation);
        }
    }

    /// Makes the entry the newest of its list, as when it is stored again, which shows no use.
    pub(super) fn refresh(&mut self, id: EntryId) {
        let list = if self.is_protected(id) { OrderList::Protected } else { OrderList::Probation };
        self.unlist(id.0);
        self.push_newest(id.0, list);
    }

    /// Keeps the entry with this digest, which may also come later, from being a victim.
    pub(super) fn pin(&mut self, digest: u64) -> EntryId {
        let id = self.node_of(digest);
        self.node(id).dependents += 1;
        EntryId(id)
    }

    pub(super) fn unpin(&mut self, id: EntryId) {
        let node = self.node(id.0);
        node.dependents -= 1;
        match (node.dependents, node.list, &node.value) {
            (0, _, None) => self.free_node(id.0),
            (0, OrderList::Unlisted, _) => {
                let oldest = self.lists[OrderList::Probation as usize].oldest;
                self.link(id.0, OrderList::Probation, NONE, oldest);
            }
            _ => {}
        }
    }

    /// The entry that should go next, which has no children and no pins. It is protected only if no other can go.
    pub(super) fn victim(&mut self) -> Option<EntryId> {
        loop {
            let oldest = self.lists.iter().map(|ends| ends.oldest).find(|&id| id != NONE)?;
            if self.node(oldest).dependents == 0 {
                return Some(EntryId(oldest));
            }
            self.unlist(oldest);
        }
    }

    pub(super) fn is_protected(&self, id: EntryId) -> bool {
        self.nodes[id.0 as usize].list == OrderList::Protected
    }

    /// How many unused entries the chain has that ends at this entry or pin.
    pub(super) fn unused_run(&self, id: EntryId) -> u32 {
        self.present(id.0).map_or(0, |_| self.nodes[id.0 as usize].unused_run)
    }

    pub(super) fn unprotected_bytes(&self) -> usize {
        self.capacity_bytes - self.protected_bytes
    }

    /// Removes an entry for lack of room, and remembers it for about as long as a whole tier takes to turn over.
    pub(super) fn evict(&mut self, id: EntryId) -> T {
        if self.evicted.len() < self.len {
            self.evicted = vec![0; self.len.next_power_of_two()];
        }
        let (digest, place) = (self.digest(id), self.place_among_evicted(self.digest(id)));
        self.evicted[place] = digest & !1 | u64::from(self.node(id.0).was_used);
        self.remove(id)
    }

    /// Removes any entry. Its pins stay valid, and its children wait for it to come again.
    pub(super) fn remove(&mut self, id: EntryId) -> T {
        self.unlist(id.0);
        self.len -= 1;
        let node = self.node(id.0);
        let (value, parent) = (node.value.take(), std::mem::replace(&mut node.parent, NONE));
        if node.dependents == 0 {
            self.free_node(id.0);
        }
        if parent != NONE {
            self.node(parent).children -= 1;
            self.unpin(EntryId(parent));
        }
        value.expect("the entry has not been removed")
    }

    /// An entry that is stored again after its eviction shows that its list was too short.
    fn learn_from_return(&mut self, digest: u64, bytes: u32) {
        let place = self.place_among_evicted(digest);
        let Some(remembered) = self.evicted.get_mut(place).filter(|remembered| **remembered | 1 == digest | 1) else {
            return;
        };
        let share_bytes = match std::mem::take(remembered) & 1 {
            0 => self.max_protected_bytes.saturating_sub(bytes as usize),
            _ => self.max_protected_bytes + bytes as usize,
        };
        self.max_protected_bytes = share_bytes.clamp(self.capacity_bytes / 8, self.capacity_bytes / 8 * 7);
        self.demote_excess();
    }

    fn place_among_evicted(&self, digest: u64) -> usize {
        (digest >> 1) as usize & self.evicted.len().saturating_sub(1)
    }

    /// Entries in a circle could never go. Only an entry whose children came first can close one, so the walk is rare.
    fn would_close_circle(&self, id: u32, parent: u64) -> bool {
        let node = &self.nodes[id as usize];
        if node.children == 0 {
            return node.digest == parent;
        }
        let above = |&id: &u32| Some(self.nodes[id as usize].parent).filter(|&parent| parent != NONE);
        std::iter::successors(self.ids.get(&parent).copied(), above).any(|ancestor| ancestor == id)
    }

    fn present(&self, id: u32) -> Option<EntryId> {
        self.nodes.get(id as usize)?.value.as_ref().map(|_| EntryId(id))
    }

    fn node(&mut self, id: u32) -> &mut OrderNode<T> {
        &mut self.nodes[id as usize]
    }

    fn node_of(&mut self, digest: u64) -> u32 {
        *self.ids.entry(digest).or_insert_with(|| {
            if let Some(id) = self.spare_nodes.pop() {
                self.nodes[id as usize].digest = digest;
                return id;
            }
            self.nodes.push(OrderNode {
                value: None,
                digest,
                bytes: 0,
                parent: NONE,
                dependents: 0,
                children: 0,
                older: NONE,
                newer: NONE,
                unused_run: 0,
                list: OrderList::Unlisted,
                was_used: false,
            });
            self.nodes.len() as u32 - 1
        })
    }

    fn free_node(&mut self, id: u32) {
        self.ids.remove(&self.nodes[id as usize].digest);
        self.spare_nodes.push(id);
    }

    fn push_newest(&mut self, id: u32, list: OrderList) {
        self.link(id, list, self.lists[list as usize].newest, NONE);
    }

    fn link(&mut self, id: u32, list: OrderList, older: u32, newer: u32) {
        self.node(id).list = list;
        self.join(list, older, id);
        self.join(list, id, newer);
        if list == OrderList::Protected {
            self.protected_bytes += self.node(id).bytes as usize;
        }
    }

    fn unlist(&mut self, id: u32) {
        let OrderNode { list, older, newer, bytes, .. } = *self.node(id);
        if list != OrderList::Unlisted {
            self.join(list, older, newer);
            self.node(id).list = OrderList::Unlisted;
        }
        if list == OrderList::Protected {
            self.protected_bytes -= bytes as usize;
        }
    }

    /// Makes two nodes neighbours, or one of them an end of the list.
    fn join(&mut self, list: OrderList, older: u32, newer: u32) {
        match older {
            NONE => self.lists[list as usize].oldest = newer,
            _ => self.node(older).newer = newer,
        }
        match newer {
            NONE => self.lists[list as usize].newest = older,
            _ => self.node(newer).older = older,
        }
    }
}
