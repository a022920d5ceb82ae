//! Which readers wait for a change under which key.

use std::collections::HashMap;

use super::messages::send;
use crate::error::Result;
use crate::ops::reserved_map;
use crate::relay::links::{Links, PerLink};
use crate::relay::wire::lease_message::LeaseMessage;

#[derive(Clone, Copy, PartialEq, Eq)]
struct KeyWatch {
    link: u16,
    key_token: u64,
}

pub(super) struct Watches {
    /// By a key's hash and a number. A key's watches are numbered from 0, with no gap.
    by_key: HashMap<(u64, u32), KeyWatch>,
    counts: PerLink<usize>,
}

impl Watches {
    pub(super) fn new(slots: usize) -> Result<Self> {
        // Under half full, the map rehashes without allocating.
        Ok(Self { by_key: reserved_map(4 * slots)?, counts: PerLink::default() })
    }

    pub(super) fn add_link(&mut self, link: u16) {
        self.counts.reset(link);
    }

    /// A reader does not say when it stops waiting. So once it has twice as many watches as it has operations,
    /// all are forgotten, and those that still wait ask again.
    pub(super) fn add(&mut self, links: &mut Links, link: u16, key_hash: u64, key_token: u64) {
        if self.counts[link] >= 2 * links[link].remote.parcels.slots {
            self.forget_link(link);
            send(links, link, &LeaseMessage::AllChanged {});
        }
        self.counts[link] += usize::from(self.insert(key_hash, KeyWatch { link, key_token }));
    }

    /// A link has one watch for a key at most. Says whether this one is new.
    fn insert(&mut self, key_hash: u64, watch: KeyWatch) -> bool {
        let mut numbers = 0..;
        let is_place =
            |number: &u32| self.by_key.get(&(key_hash, *number)).is_none_or(|other| other.link == watch.link);
        self.by_key.insert((key_hash, numbers.find(is_place).unwrap_or(0)), watch).is_none()
    }

    /// Tells the readers that wait under a key to ask again.
    pub(super) fn announce(&mut self, links: &mut Links, key_hash: u64) {
        for KeyWatch { link, key_token } in (0..).map_while(|number| self.by_key.remove(&(key_hash, number))) {
            self.counts[link] -= 1;
            send(links, link, &LeaseMessage::Changed { key_token });
        }
    }

    #[cold]
    pub(super) fn forget_link(&mut self, link: u16) {
        if std::mem::take(&mut self.counts[link]) == 0 {
            return;
        }
        let keys = Vec::from_iter(self.by_key.iter().filter(|(_, watch)| watch.link == link).map(|(key, _)| *key));
        for (key_hash, number) in keys {
            let last = (number..).take_while(|&later| self.by_key.contains_key(&(key_hash, later))).last();
            if let Some(moved) =
                last.and_then(|last| self.by_key.remove(&(key_hash, last))).filter(|moved| moved.link != link)
            {
                self.by_key.insert((key_hash, number), moved);
            }
        }
    }
}
