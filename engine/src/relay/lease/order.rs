//! The order among one link's requests under one key.
//!
//! A key can be used again for another offer, and a release is the border between the two. So a
//! release waits for every earlier request under its key, and every later one waits for the release.

use std::collections::HashMap;

use crate::error::Result;
use crate::ops::{OpMap, reserved_map};

/// A link, and the hash of a key.
pub(super) type LinkKey = (u16, u64);

struct OrderEntry {
    key: LinkKey,
    is_release: bool,
    /// Its neighbours among the requests under that key, in the order of their arrival.
    previous: Option<u16>,
    next: Option<u16>,
    /// Whether a release is among the earlier ones.
    follows_release: bool,
}

pub(super) struct KeyOrder {
    entries: OpMap<OrderEntry>,
    /// The first and the last request under each key.
    ends: HashMap<LinkKey, (u16, u16)>,
}

impl KeyOrder {
    pub(super) fn new(slots: usize) -> Result<Self> {
        // Under half full, the map rehashes without allocating.
        Ok(Self { entries: OpMap::new(slots)?, ends: reserved_map(2 * slots)? })
    }

    pub(super) fn push(&mut self, op: u16, key: LinkKey, is_release: bool) {
        let (_, last) = self.ends.entry(key).or_insert((op, op));
        let previous = Some(std::mem::replace(last, op)).filter(|&previous| previous != op);
        previous.inspect(|&previous| self.entries[previous].next = Some(op));
        let follows_release = self.holds_back(previous);
        self.entries.insert(op, OrderEntry { key, is_release, previous, next: None, follows_release });
    }

    /// Returns the first of the requests that may ask only now. Removing a request a second time does nothing.
    pub(super) fn remove(&mut self, op: u16) -> Option<u16> {
        let OrderEntry { key, previous, next, .. } = self.entries.take(op)?;
        previous.inspect(|&previous| self.entries[previous].next = next);
        next.inspect(|&next| self.entries[next].previous = previous);
        match (previous, next) {
            (Some(_), Some(_)) => {}
            (None, Some(next)) => self.ends.get_mut(&key)?.0 = next,
            (Some(previous), None) => self.ends.get_mut(&key)?.1 = previous,
            (None, None) => drop(self.ends.remove(&key)),
        }
        let next = next.filter(|_| !self.holds_back(previous))?;
        let was_held = self.entries[next].follows_release || self.entries[next].is_release;
        let mut freed = Some(next);
        while let Some(entry) = freed.and_then(|op| self.entries.get_mut(op)).filter(|entry| entry.follows_release) {
            entry.follows_release = false;
            freed = entry.next.filter(|_| !entry.is_release);
        }
        was_held.then_some(next)
    }

    /// Whether whatever comes after this request must wait for a release.
    fn holds_back(&self, op: Option<u16>) -> bool {
        op.is_some_and(|op| self.entries[op].is_release || self.entries[op].follows_release)
    }

    pub(super) fn may_ask(&self, op: u16) -> bool {
        let entry = &self.entries[op];
        if entry.is_release { entry.previous.is_none() } else { !entry.follows_release }
    }

    pub(super) fn first(&self, key: LinkKey) -> Option<u16> {
        self.ends.get(&key).map(|&(first, _)| first)
    }

    /// The next request under the same key.
    pub(super) fn after(&self, op: u16) -> Option<u16> {
        self.entries[op].next
    }
}
