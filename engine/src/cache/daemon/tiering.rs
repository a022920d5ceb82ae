//! Joins the disk to the memory. Every entry passes through memory: it is written behind after its store, and read
//! ahead of its load.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::connections::ConnectionId;
use super::memory::MemoryTier;
use super::read_ahead::ReadAhead;
use super::write_behind::WriteBehind;
use crate::cache::arena::Arena;
use crate::cache::disk::{DiskEvent, DiskTier};
use crate::cache::eviction::EntryId;
use crate::cache::limits::{DISK_STOP_WAIT_NS, MAX_READ_AHEAD_KEYS};
use crate::cache::status::{NamespaceStatus, Status, TierStatus};
use crate::cache::wire::{ChunkFormat, Key, KeyList};
use crate::error::Result;
use crate::sys::now_ns;
use crate::sys::poll::wait_readable;

/// A client's request, by its connection and its id.
pub(super) type RequestId = (ConnectionId, u64);

/// A hold that waits for the disk. Its pins must be given back to the index.
pub(super) struct AwaitedHold {
    namespace: Box<str>,
    format: ChunkFormat,
    keys: Vec<Key>,
    /// How many of its keys memory lacked.
    pub(super) awaited_count: u64,
    /// They keep the entries that have come from being evicted for the others.
    pub(super) pins: Vec<EntryId>,
}

impl AwaitedHold {
    pub(super) fn list(&self) -> KeyList<'_> {
        KeyList { namespace: &self.namespace, format: self.format, keys: &self.keys }
    }
}

/// What the disk does for a hold.
pub(super) enum Fetch {
    Started(AwaitedHold),
    /// It has all that memory lacks, but memory has no room for that.
    NoRoom,
    /// Memory lacks nothing, or the disk cannot give all of it.
    Nothing,
}

/// What the disk has done for a request.
pub(super) enum DiskAnswer {
    /// Reads have ended that this hold waited for, if it is still open.
    Read(RequestId),
    Cleared(RequestId, Result<()>),
}

pub(super) struct Tiering {
    disk: DiskTier,
    /// It outlives the disk's use of its slots.
    _arena: Arc<Arena>,
    reads: ReadAhead,
    writes: WriteBehind,
    /// Who waits for each of the disk's clears.
    clears: VecDeque<Option<RequestId>>,
    /// Loads that the disk has yet to hear of. That waits until they have been answered.
    loaded: Vec<(u32, Vec<Key>)>,
    misses: u64,
}

impl Tiering {
    pub(super) fn new(mut disk: DiskTier, memory: &mut MemoryTier) -> Result<Self> {
        disk.wait_until_open(&mut memory.directory)?;
        let arena = memory.owned.arena.clone();
        let (reads, writes) = (ReadAhead::default(), WriteBehind::default());
        Ok(Self { disk, _arena: arena, reads, writes, clears: VecDeque::new(), loaded: Vec::new(), misses: 0 })
    }

    /// Gives memory the format that the disk has for a namespace, so that a request with another one is refused.
    pub(super) fn share_format(&mut self, memory: &mut MemoryTier, namespace: &str) {
        let Some(format) = self.disk.format(namespace) else { return };
        let known = memory.index.namespaces.number(namespace).and_then(|number| memory.index.namespaces.get(number));
        match known.and_then(|known| known.format) {
            // With no room for the namespace, its requests fail by themselves.
            None => _ = memory.index.open_namespace(namespace, format),
            Some(own) if own == format => {}
            // Memory was filled while this disk was absent, and so is the newer.
            Some(_) => self.clear(memory, Some(namespace), None),
        }
    }

    /// Reads what memory lacks of a hold's entries. Unless that has started, the hold succeeds or fails at once.
    pub(super) fn fetch(
        &mut self,
        memory: &mut MemoryTier,
        request: RequestId,
        list: KeyList<'_>,
        now_ns: u64,
    ) -> Fetch {
        self.share_format(memory, list.namespace);
        let number = memory.index.namespaces.number(list.namespace);
        let is_lacking = |key: &Key| number.and_then(|number| memory.index.find(number, key)).is_none();
        let lacking = Vec::from_iter(list.keys.iter().copied().filter(is_lacking));
        let missing = lacking.iter().filter(|key| self.disk.find(list.namespace, key).is_none()).count();
        self.misses += missing as u64;
        let is_readable = self.disk.can_read() && self.disk.format(list.namespace) == Some(list.format);
        if lacking.is_empty() || missing > 0 || !is_readable {
            return Fetch::Nothing;
        }
        let geometry = memory.owned.arena.geometry();
        let stride = geometry.stride(list.format.chunk_bytes);
        let fits = stride.is_ok_and(|stride| list.keys.len() * stride as usize <= geometry.capacity_bytes());
        let Some(number) = number.filter(|_| fits) else { return Fetch::NoRoom };
        let pins = memory.index.pin_keys(number, list.keys);
        let has_room = self.reads.start(memory, &mut self.disk, list.namespace, &lacking, usize::MAX, now_ns);
        if !(has_room && self.wait(memory, request, list)) {
            memory.index.unpin(pins);
            return Fetch::NoRoom;
        }
        let (namespace, awaited_count) = (list.namespace.into(), lacking.len() as u64);
        Fetch::Started(AwaitedHold { namespace, format: list.format, keys: list.keys.into(), awaited_count, pins })
    }

    /// Says whether any of the entries is being read, and then gives the request a [`DiskAnswer::Read`] later.
    pub(super) fn wait(&mut self, memory: &MemoryTier, request: RequestId, list: KeyList<'_>) -> bool {
        self.reads.wait(memory, request, list)
    }

    pub(super) fn note_load(&mut self, memory: &MemoryTier, list: KeyList<'_>) {
        self.loaded.extend(memory.index.namespaces.number(list.namespace).map(|number| (number, list.keys.into())));
    }

    /// Notes a use of the entries that a look-up hit, and reads those that a load would have to wait for.
    pub(super) fn looked_up(
        &mut self,
        memory: &mut MemoryTier,
        namespace: &str,
        hits: u32,
        last_hit: Key,
        now_ns: u64,
    ) {
        self.share_format(memory, namespace);
        let Some(number) = memory.index.namespaces.number(namespace) else { return };
        let (mut chain, mut next) = (Vec::new(), Some(last_hit));
        while let Some(key) = next.filter(|_| chain.len() < MAX_READ_AHEAD_KEYS.min(hits as usize)) {
            let Some(parent) = self.disk.find(namespace, &key).or_else(|| memory.parent(number, &key)) else { break };
            chain.push(key);
            next = parent;
        }
        chain.reverse();
        self.note_use(memory, number, &chain);
        let in_memory = Vec::from_iter(chain.iter().rev().filter_map(|key| memory.index.find(number, key)));
        if in_memory.len() == chain.len() {
            return;
        }
        // Memory's own walk starts at the last hit, and so has not found a head whose tail is only on disk.
        if memory.index.find(number, &last_hit).is_none() {
            in_memory.into_iter().for_each(|id| memory.index.note_use(id));
        }
        let pins = memory.index.pin_keys(number, &chain);
        chain.retain(|key| memory.index.find(number, key).is_none());
        // A look-up is no promise of a load, so most of the memory stays with what it has.
        let max_bytes = memory.owned.arena.geometry().capacity_bytes() / 4;
        self.reads.start(memory, &mut self.disk, namespace, &chain, max_bytes, now_ns);
        memory.index.unpin(pins);
    }

    /// `request` gets a [`DiskAnswer::Cleared`].
    pub(super) fn clear(&mut self, memory: &mut MemoryTier, namespace: Option<&str>, request: Option<RequestId>) {
        self.disk.clear(namespace, &mut memory.directory);
        self.clears.push_back(request);
    }

    pub(super) fn deadline_ns(&self) -> u64 {
        let has_work = !self.loaded.is_empty() || (self.disk.can_write() && self.writes.has_queued());
        if has_work { 0 } else { self.disk.deadline_ns() }
    }

    /// Takes up what the disk has done, and gives it more to write. None if nothing has happened.
    pub(super) fn advance(&mut self, memory: &mut MemoryTier, now_ns: u64) -> Option<Vec<DiskAnswer>> {
        let (events, mut answers) = (self.disk.poll(now_ns, &mut memory.directory), Vec::new());
        let has_changed = !events.is_empty();
        for event in events {
            match event {
                DiskEvent::Opened => self.writes.queue_all(memory, &self.disk),
                DiskEvent::Read { digest, is_whole } => {
                    answers.extend(self.reads.end(memory, digest, is_whole).into_iter().map(DiskAnswer::Read));
                }
                DiskEvent::Written => self.writes.end(memory),
                DiskEvent::Cleared(outcome) => {
                    answers.extend(self.clears.pop_front().flatten().map(|id| DiskAnswer::Cleared(id, outcome)));
                }
            }
        }
        memory.apply();
        for name in std::mem::take(&mut memory.new_entries) {
            self.writes.queue(memory, &self.disk, name.namespace, &name.key);
        }
        for (number, keys) in std::mem::take(&mut self.loaded) {
            self.note_use(memory, number, &keys);
        }
        if let Some(number) = self.writes.next_namespace().filter(|_| self.disk.can_write()) {
            let name = memory.index.namespaces.get(number).map(|namespace| namespace.status.name.clone());
            name.inspect(|name| self.share_format(memory, name));
            self.writes.start(memory, &mut self.disk, number, now_ns);
        }
        memory.apply();
        has_changed.then_some(answers)
    }

    /// Writes what waits, for as long as the disk keeps up and a daemon may take to stop.
    pub(super) fn write_out(&mut self, memory: &mut MemoryTier) {
        let deadline_ns = now_ns() + DISK_STOP_WAIT_NS;
        loop {
            self.advance(memory, now_ns());
            let has_work = self.disk.is_writing() || (self.disk.can_write() && self.writes.has_queued());
            if !has_work || now_ns() >= deadline_ns {
                break;
            }
            wait_readable(self.disk.as_fd(), deadline_ns.min(self.deadline_ns()));
        }
        if self.writes.unwritten_count() > 0 {
            tracing::warn!(
                "the cache stops with {} entries that its disk was too slow for",
                self.writes.unwritten_count()
            );
        }
    }

    /// Adds the disk's part to the memory's status.
    pub(super) fn complete(&self, status: &mut Status) {
        let mut disk =
            TierStatus { misses: self.misses, unwritten: self.writes.unwritten_count() as u64, ..self.disk.status() };
        let known_count = status.namespaces.len();
        for on_disk in self.disk.namespaces().chain(self.disk.undeleted()) {
            disk.entries += on_disk.disk_entries;
            disk.used_bytes += on_disk.disk_bytes;
            match status.namespaces[..known_count].binary_search_by(|known| known.name.cmp(&on_disk.name)) {
                Ok(_) if on_disk.chunk_bytes == 0 => {}
                Ok(index) => {
                    let known = &mut status.namespaces[index];
                    let NamespaceStatus { chunk_bytes, disk_entries, disk_bytes, .. } = on_disk;
                    (known.chunk_bytes, known.disk_entries, known.disk_bytes) = (chunk_bytes, disk_entries, disk_bytes);
                }
                Err(_) => status.namespaces.push(on_disk),
            }
        }
        status.namespaces.sort_by(|a, b| a.name.cmp(&b.name));
        status.disk = Some(disk);
    }

    /// An entry in use that the disk lacks, since it was evicted or could not be written, is written again.
    fn note_use(&mut self, memory: &MemoryTier, number: u32, chain: &[Key]) {
        let Some(namespace) = memory.index.namespaces.get(number) else { return };
        let lacking = Vec::from_iter(chain.iter().rev().filter(|key| !self.disk.touch(&namespace.status.name, key)));
        lacking.into_iter().rev().for_each(|key| self.writes.queue(memory, &self.disk, number, key));
    }
}

impl AsFd for Tiering {
    /// It is readable when [`advance`](Self::advance) has work.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.disk.as_fd()
    }
}
