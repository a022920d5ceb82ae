//! An endpoint's offers, by operation and by key.

use std::collections::{HashMap, VecDeque};
use std::ops::{Index, IndexMut};

use crate::error::{ErrorKind, Result};
use crate::ops::{Peer, filled, reserved_map};
use crate::sys::random::KeyHasher;

/// How many failed offers are remembered, so that their readers fail rather than wait.
const REMEMBERED_FAILURES: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum OfferState {
    #[default]
    Open,
    /// No reader can reach it any more. Its blocks are held while the GPU still gathers from them.
    Ended(Result<(), ErrorKind>),
}

/// It means something only while its operation is an active offer.
#[derive(Default)]
pub(crate) struct OfferRecord {
    pub(crate) state: OfferState,
    pub(crate) key_hash: u64,
    pub(crate) layers_ready: u32,
    pub(crate) releases_left: u32,
    /// The peers that have asked about it, and whether each has released it.
    pub(crate) readers: Vec<(Peer, bool)>,
    pub(crate) has_lost_reader: bool,
    /// How many parcels are being gathered from it.
    pub(crate) serves: usize,
}

/// What is known under a key's hash.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeyState {
    Offered(u16),
    /// Its last offer failed.
    Failed,
}

pub(crate) struct OfferTable {
    records: Box<[OfferRecord]>,
    by_key: HashMap<u64, KeyState>,
    /// The keys that have failed, oldest first.
    failures: VecDeque<u64>,
    hasher: KeyHasher,
}

impl OfferTable {
    pub(crate) fn new(slots: usize) -> Result<Self> {
        Ok(Self {
            records: filled(slots, |_| OfferRecord { readers: Vec::with_capacity(2), ..OfferRecord::default() })?,
            // Under half full, the map rehashes without allocating.
            by_key: reserved_map(2 * (slots + REMEMBERED_FAILURES))?,
            failures: VecDeque::with_capacity(REMEMBERED_FAILURES),
            hasher: KeyHasher::new()?,
        })
    }

    pub(crate) fn hash(&self, key: &[u8]) -> u64 {
        self.hasher.hash(key)
    }

    pub(crate) fn find(&self, key_hash: u64) -> Option<KeyState> {
        self.by_key.get(&key_hash).copied()
    }

    pub(crate) fn open(&mut self, op: u16, key_hash: u64, readers: u32, layers_ready: u32) -> Result<(), ErrorKind> {
        if let Some(KeyState::Offered(_)) = self.find(key_hash) {
            return Err(ErrorKind::KeyInUse);
        }
        self.by_key.insert(key_hash, KeyState::Offered(op));
        let mut peers = std::mem::take(&mut self[op].readers);
        peers.clear();
        self[op] = OfferRecord { key_hash, layers_ready, releases_left: readers, readers: peers, ..Default::default() };
        Ok(())
    }

    /// Frees an open offer's key.
    pub(crate) fn end(&mut self, op: u16, status: Result<(), ErrorKind>) {
        self[op].state = OfferState::Ended(status);
        let key_hash = self[op].key_hash;
        if status.is_ok() {
            self.by_key.remove(&key_hash);
            return;
        }
        if self.failures.len() == REMEMBERED_FAILURES
            && let Some(oldest) = self.failures.pop_front()
            && self.find(oldest) == Some(KeyState::Failed)
        {
            self.by_key.remove(&oldest);
        }
        self.failures.push_back(key_hash);
        self.by_key.insert(key_hash, KeyState::Failed);
    }
}

impl Index<u16> for OfferTable {
    type Output = OfferRecord;

    fn index(&self, op: u16) -> &OfferRecord {
        &self.records[usize::from(op)]
    }
}

impl IndexMut<u16> for OfferTable {
    fn index_mut(&mut self, op: u16) -> &mut OfferRecord {
        &mut self.records[usize::from(op)]
    }
}
