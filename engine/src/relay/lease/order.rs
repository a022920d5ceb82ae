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
    latest: HashMap<LinkKey, u16>,
}

impl KeyOrder {
    pub(super) fn new(slots: usize) -> Result<Self> {
        // Under half full, the map rehashes without allocating.
        Ok(Self { entries: OpMap::new(slots)?, latest: reserved_map(2 * slots)? })
    }

    pub(super) fn push(&mut self, op: u16, key: LinkKey, is_release: bool) {
        let previous = self.latest.insert(key, op);
        previous.inspect(|&previous| self.entries[previous].next = Some(op));
        let follows_release = self.holds_back(previous);
        self.entries.insert(op, OrderEntry { key, is_release, previous, next: None, follows_release });
    }

    /// Removing a request a second time does nothing.
    pub(super) fn remove(&mut self, op: u16) {
        let Some(OrderEntry { key, previous, next, .. }) = self.entries.take(op) else { return };
        previous.inspect(|&previous| self.entries[previous].next = next);
        match (next, previous) {
            (Some(next), _) => self.entries[next].previous = previous,
            (None, Some(previous)) => drop(self.latest.insert(key, previous)),
            (None, None) => drop(self.latest.remove(&key)),
        }
        if !self.holds_back(previous) {
            let mut freed = next;
            while let Some(entry) = freed.and_then(|op| self.entries.get_mut(op)).filter(|entry| entry.follows_release)
            {
                entry.follows_release = false;
                freed = entry.next.filter(|_| !entry.is_release);
            }
        }
    }

    /// Whether whatever comes after this request must wait for a release.
    fn holds_back(&self, op: Option<u16>) -> bool {
        op.is_some_and(|op| self.entries[op].is_release || self.entries[op].follows_release)
    }

    pub(super) fn may_ask(&self, op: u16) -> bool {
        let entry = &self.entries[op];
        if entry.is_release { entry.previous.is_none() } else { !entry.follows_release }
    }

    /// The next request under the same key.
    pub(super) fn after(&self, op: u16) -> Option<u16> {
        self.entries[op].next
    }
}
