//! One load's or store's request for slots, as its lane and the client's thread share it.

use std::sync::{Arc, OnceLock};

use super::entries::Entries;
use super::mapping::MappedArena;
use super::shared::{CacheClientShared, ToConnection, closed};
use crate::cache::geometry::SlotId;
use crate::cache::limits::MAX_KEYS_PER_MESSAGE;
use crate::cache::wire::{ChunkFormat, Key};
use crate::error::{Error, ErrorKind, Result};
use crate::kv::{ChunkMemory, ChunkMove};
use crate::memory::Hold;

pub(super) struct RequestRecord {
    /// That of its first message. The others follow it.
    pub(super) id: u64,
    pub(super) way: ChunkMove,
    pub(super) namespace: Box<str>,
    pub(super) format: ChunkFormat,
    pub(super) keys: Box<[Key]>,
    pub(super) parent: Option<Key>,
    pub(super) grant: OnceLock<Result<SlotGrant>>,
    pub(super) published: OnceLock<Result<()>>,
}

/// The daemon's answer for one key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum KeyAnswer {
    /// The slot exists in the arena.
    Held {
        slot: u32,
        generation: u64,
    },
    Reserved {
        slot: u32,
    },
    Present,
    NoRoom,
}

/// A request's slots. It keeps them mapped, whatever becomes of the daemon and the client.
pub(super) struct SlotGrant {
    pub(super) arena: Arc<MappedArena>,
    /// The incarnation of the daemon that gave them.
    pub(super) daemon: u64,
    pub(super) stride: u32,
    pub(super) answers: Vec<KeyAnswer>,
}

impl SlotGrant {
    /// For each key, the slot that is to be copied.
    pub(super) fn slots(&self) -> impl Iterator<Item = Option<u32>> {
        self.answers.iter().map(|answer| match *answer {
            KeyAnswer::Held { slot, .. } | KeyAnswer::Reserved { slot } => Some(slot),
            KeyAnswer::Present | KeyAnswer::NoRoom => None,
        })
    }

    pub(super) fn memory(&self) -> ChunkMemory {
        let stride = self.stride as usize;
        self.arena.memory(stride, self.slots().flatten().max().map_or(0, |last| (last as usize + 1) * stride))
    }

    /// A load asks after its copy has ended. A hold ends with its connection, and the slot may then have been
    /// written during the copy.
    pub(super) fn check_unchanged(&self) -> Result<()> {
        let is_unchanged = |answer: &KeyAnswer| match *answer {
            KeyAnswer::Held { slot, generation } => {
                self.arena.get().is_unchanged(SlotId { stride: self.stride, number: slot }, generation)
            }
            _ => false,
        };
        let is_whole = self.answers.iter().all(is_unchanged);
        if self.arena.get().daemon() != self.daemon {
            return Err(Error::fixed(ErrorKind::PeerGone, "the cache's daemon was replaced during the load"));
        }
        if is_whole { Ok(()) } else { Err(Error::fixed(ErrorKind::Stale, "an entry was removed during the load")) }
    }

    /// A store asks once it has published the entries that it had room for.
    fn check_room(&self) -> Result<()> {
        let (left_out, count) =
            (self.answers.iter().filter(|&&answer| answer == KeyAnswer::NoRoom).count(), self.answers.len());
        if left_out == 0 {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Full, format!("the cache had no room for {left_out} of the {count} entries")))
    }
}

/// The lane's end of a request. Dropping it gives up the slots.
pub(crate) struct SlotRequest {
    record: Arc<RequestRecord>,
    shared: Arc<CacheClientShared>,
}

impl SlotRequest {
    pub(super) fn new(
        shared: &Arc<CacheClientShared>,
        way: ChunkMove,
        format: ChunkFormat,
        entries: &Entries<'_>,
    ) -> Result<Self> {
        let record = RequestRecord {
            id: shared.add_user(entries.keys.len().div_ceil(MAX_KEYS_PER_MESSAGE).max(1))?,
            way,
            namespace: entries.namespace.into(),
            format,
            keys: entries.keys.into(),
            parent: entries.parent.copied(),
            grant: OnceLock::new(),
            published: OnceLock::new(),
        };
        Ok(Self { record: Arc::new(record), shared: shared.clone() })
    }

    pub(super) fn way(&self) -> ChunkMove {
        self.record.way
    }

    /// `grant` has the answer once `hold` has been dropped.
    pub(super) fn ask(&self, hold: Hold) {
        self.shared.post(ToConnection::Ask(self.record.clone(), hold));
    }

    pub(super) fn grant(&self) -> Result<&SlotGrant> {
        self.record.grant.get().ok_or_else(closed)?.as_ref().map_err(Error::clone)
    }

    /// `published` has the answer once `hold` has been dropped.
    pub(super) fn publish(&self, hold: Hold) {
        self.shared.post(ToConnection::Publish(self.record.id, hold));
    }

    pub(super) fn published(&self) -> Result<()> {
        self.record.published.get().ok_or_else(closed)?.clone()?;
        self.grant()?.check_room()
    }

    pub(super) fn report_timeout(&self) {
        self.shared.post(ToConnection::TimedOut);
    }
}

impl Drop for SlotRequest {
    fn drop(&mut self) {
        self.shared.post(ToConnection::End(self.record.id));
        self.shared.remove_user();
    }
}
