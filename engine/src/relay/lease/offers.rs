//! An endpoint's offers, by operation and by key.

use std::collections::{HashMap, VecDeque};
use std::ops::{Index, IndexMut};

use crate::error::{ErrorKind, Result};
use crate::ops::{Peer, filled, reserved, reserved_map};
use crate::sys::random::KeyHasher;

/// How many keys of failed or single-use offers are remembered, so that their readers fail rather than wait.
const REMEMBERED_KEYS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum OfferState {
    #[default]
    Open,
    /// No reader can reach it any more. Its blocks are held while the GPU still gathers from them.
    Ended(Result<(), ErrorKind>),
}

/// How a peer that has asked about an offer stands with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Readership {
    /// It owes a release, and its death counts as one.
    Reading,
    /// It has made a release that counted the readers, of which it may be several.
    BetweenReads,
    Released,
}

/// It means something only while its operation is an active offer.
#[derive(Default)]
pub(super) struct OfferRecord {
    pub(super) state: OfferState,
    pub(super) key_hash: u64,
    pub(super) layers_ready: u32,
    is_once: bool,
    releases: u32,
    releases_needed: u32,
    readers: Vec<(Peer, Readership)>,
    has_lost_reader: bool,
    /// How many parcels are being gathered from it.
    pub(super) serves: usize,
}

impl OfferRecord {
    fn readership(&mut self, peer: Peer) -> Option<&mut Readership> {
        self.readers.iter_mut().find(|(reader, _)| *reader == peer).map(|(_, readership)| readership)
    }

    /// Notes that a peer asks about it. False if that peer has released it for good.
    pub(super) fn admit(&mut self, peer: Peer) -> bool {
        match self.readership(peer) {
            Some(Readership::Released) => return false,
            Some(readership) => *readership = Readership::Reading,
            None => self.readers.push((peer, Readership::Reading)),
        }
        true
    }

    /// Counts the release of a peer that has been admitted, and says that there are `readers` in all unless that is 0.
    /// Returns the offer's result, if this was the last.
    pub(super) fn release(&mut self, peer: Peer, readers: u32) -> Option<Result<(), ErrorKind>> {
        *self.readership(peer)? = if readers > 0 { Readership::BetweenReads } else { Readership::Released };
        (self.releases, self.releases_needed) = (self.releases + 1, self.releases_needed.max(readers));
        let status = if self.has_lost_reader { Err(ErrorKind::PeerGone) } else { Ok(()) };
        (self.releases >= self.releases_needed).then_some(status)
    }

    /// The same for a peer that has gone, if it owed a release.
    pub(super) fn lose(&mut self, peer: Peer) -> Option<Result<(), ErrorKind>> {
        self.readership(peer).filter(|readership| **readership == Readership::Reading)?;
        self.has_lost_reader = true;
        self.release(peer, 0)
    }
}

/// What is known under a key's hash.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum KeyState {
    Offered(u16),
    /// Its last offer failed.
    Failed,
    /// Its one offer has ended.
    Retired,
}

pub(super) struct OfferTable {
    records: Box<[OfferRecord]>,
    by_key: HashMap<u64, KeyState>,
    /// The keys that have failed or been retired, oldest first.
    ended_keys: VecDeque<u64>,
    hasher: KeyHasher,
}

impl OfferTable {
    pub(super) fn new(slots: usize) -> Result<Self> {
        Ok(Self {
            records: filled(slots, |_| OfferRecord { readers: Vec::with_capacity(2), ..OfferRecord::default() })?,
            // Under half full, the map rehashes without allocating.
            by_key: reserved_map(2 * (slots + REMEMBERED_KEYS))?,
            ended_keys: reserved(REMEMBERED_KEYS)?.into(),
            hasher: KeyHasher::new()?,
        })
    }

    pub(super) fn hash(&self, key: &[u8]) -> u64 {
        self.hasher.hash(key)
    }

    pub(super) fn find(&self, key_hash: u64) -> Option<KeyState> {
        self.by_key.get(&key_hash).copied()
    }

    /// The key is neither offered nor retired.
    pub(super) fn open(&mut self, op: u16, key_hash: u64, releases_needed: u32, layers_ready: u32, is_once: bool) {
        self.by_key.insert(key_hash, KeyState::Offered(op));
        let mut readers = std::mem::take(&mut self[op].readers);
        readers.clear();
        self[op] = OfferRecord { key_hash, layers_ready, is_once, releases_needed, readers, ..Default::default() };
    }

    /// Frees or retires an open offer's key.
    pub(super) fn end(&mut self, op: u16, status: Result<(), ErrorKind>) {
        self[op].state = OfferState::Ended(status);
        let OfferRecord { key_hash, is_once, .. } = self[op];
        if status.is_ok() && !is_once {
            self.by_key.remove(&key_hash);
            return;
        }
        if self.ended_keys.len() == REMEMBERED_KEYS
            && let Some(oldest) = self.ended_keys.pop_front()
            && !matches!(self.find(oldest), Some(KeyState::Offered(_)))
        {
            self.by_key.remove(&oldest);
        }
        self.ended_keys.push_back(key_hash);
        self.by_key.insert(key_hash, if is_once { KeyState::Retired } else { KeyState::Failed });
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
