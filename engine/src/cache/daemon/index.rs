//! The index of the entries in memory. It does no I/O and reads no clock: each call leaves [`IndexChange`]s, which the
//! caller carries out in their order before it answers anyone.
//!
//! After any prefix of those changes the arena's headers are true, so the daemon may die between any two.

use std::collections::HashSet;

use super::namespaces::NamespaceTable;
use super::slots::SlotAllocator;
use crate::cache::arena::{EntryName, SlotContents, WriterId};
use crate::cache::directory::KeyDigester;
use crate::cache::eviction::{EntryId, EvictionOrder};
use crate::cache::geometry::{ArenaGeometry, SlotId};
use crate::cache::limits::MAX_NAMESPACES;
use crate::cache::status::{Status, TierStatus};
use crate::cache::wire::{ChunkFormat, HeldSlot, Key, KeyList, NO_ROOM, PRESENT, ReservedSlot};
use crate::error::{Error, ErrorKind, Result};

/// A look-up that hits is a use, and so is a load. So one request that hits protects an entry.
const USES_TO_PROTECT: u8 = 2;
/// An entry that a second request has hit is not given up for the tail of a long new chain.
const FREQUENT_USES: u8 = 3;
/// It bounds the time that one report of a look-up takes.
const MAX_NOTED_HITS: u32 = 1 << 17;
const MAX_CUT_CHAINS: usize = 4096;

/// Something to do in the arena or the directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum IndexChange {
    Namespace {
        number: u32,
        record: Option<Box<(String, ChunkFormat)>>,
    },
    Stride {
        extent: usize,
        stride: u32,
    },
    Slot(SlotId, SlotContents),
    /// Copy the entry to a free slot under a new generation, and then free its old one.
    Move {
        from: SlotId,
        to: SlotId,
        generation: u64,
    },
    List(u64),
    Unlist(u64),
}

struct MemoryEntry {
    key: Key,
    namespace: u32,
    slot: SlotId,
    generation: u64,
    uses: u8,
}

/// Slots that a writer fills. It must be given back to the index.
#[derive(Debug)]
#[must_use]
pub(super) struct SlotReservation {
    /// For each key that was asked for.
    pub(super) answers: Vec<ReservedSlot>,
    /// For each key that got a slot.
    pub(super) slots: Vec<(SlotId, EntryName)>,
    namespace_generation: u64,
    /// They keep the chain's older entries from being evicted for its newer ones.
    pins: Vec<EntryId>,
}

impl SlotReservation {
    pub(super) fn bytes(&self) -> usize {
        self.slots.first().map_or(0, |(slot, _)| slot.stride as usize * self.slots.len())
    }
}

/// Entries that stay in their slots. It must be given back to the index.
#[derive(Debug)]
#[must_use]
pub(super) struct SlotHold {
    stride: u32,
    /// For each key.
    pub(super) answers: Vec<HeldSlot>,
    pins: Vec<EntryId>,
}

impl SlotHold {
    pub(super) fn slots(&self) -> impl Iterator<Item = SlotId> {
        self.answers.iter().map(|held| SlotId { stride: self.stride, number: held.slot.get() })
    }
}

pub(super) struct CacheIndex {
    geometry: ArenaGeometry,
    max_entries: usize,
    order: EvictionOrder<MemoryEntry>,
    slots: SlotAllocator,
    pub(super) namespaces: NamespaceTable,
    /// The digests of the last keys of some recent reservations that found no room for them.
    cut_chains: HashSet<u64>,
    last_generation: u64,
    pub(super) changes: Vec<IndexChange>,
    /// Its counts of events are kept up, and `used_bytes`.
    pub(super) counts: TierStatus,
    looked_up: [u64; 2],
}

impl CacheIndex {
    pub(super) fn new(
        geometry: ArenaGeometry,
        digester: KeyDigester,
        max_entries: usize,
        last_generation: u64,
    ) -> Self {
        Self {
            geometry,
            max_entries,
            order: EvictionOrder::new(geometry.capacity_bytes()),
            slots: SlotAllocator::new(geometry),
            namespaces: NamespaceTable::new(digester),
            cut_chains: HashSet::new(),
            last_generation,
            changes: Vec::new(),
            counts: TierStatus::default(),
            looked_up: [0; 2],
        }
    }

    /// The number of a namespace that is to get entries. Its first such call fixes its format.
    pub(super) fn open_namespace(&mut self, name: &str, format: ChunkFormat) -> Result<u32> {
        let number = self.namespaces.enter(name).or_else(|| {
            self.remove_namespace(self.namespaces.most_idle()?);
            self.namespaces.enter(name)
        });
        let full =
            || Error::limit(ErrorKind::Full, "the most namespaces with entries", MAX_NAMESPACES + 1, MAX_NAMESPACES);
        let number = number.ok_or_else(full)?;
        let namespace = self.namespaces.get_mut(number);
        namespace.check_format(format)?;
        if namespace.format.replace(format).is_none() {
            namespace.status.chunk_bytes = format.chunk_bytes as u64;
            self.changes.push(IndexChange::Namespace { number, record: Some(Box::new((name.into(), format))) });
        }
        Ok(number)
    }

    /// Gives a slot to each key that has no entry, in order, as far as there is room and they take at most `max_bytes`.
    pub(super) fn reserve(
        &mut self,
        list: KeyList<'_>,
        mut parent: Option<Key>,
        writer: WriterId,
        max_bytes: usize,
    ) -> Result<SlotReservation> {
        let stride = self.geometry.stride(list.format.chunk_bytes)?;
        let number = self.open_namespace(list.namespace, list.format)?;
        let namespace = self.namespaces.get_mut(number);
        let (digester, namespace_generation) = (namespace.digester, namespace.generation);
        let found = Vec::from_iter(list.keys.iter().map(|key| self.order.find(digester.digest(key))));
        let mut pins = Vec::from_iter(parent.map(|parent| self.order.pin(digester.digest(&parent))));
        let mut unused_run = pins.first().map_or(0, |&parent| self.order.unused_run(parent) as usize);
        pins.extend(found.iter().flatten().map(|&id| self.order.pin(self.order.digest(id))));

        let mut reservation = SlotReservation { answers: Vec::new(), slots: Vec::new(), namespace_generation, pins };
        let mut has_room = true;
        // A chain that has been cut short must not evict its own head for a part that no look-up can reach.
        let may_evict = !parent.is_some_and(|parent| self.cut_chains.remove(&digester.digest(&parent)));
        for (key, found) in list.keys.iter().zip(found) {
            let name = EntryName { namespace: number, key: *key, parent: parent.replace(*key) };
            if let Some(id) = found.filter(|&id| self.is_named(id, number, key)) {
                self.order.refresh(id);
                unused_run = self.order.unused_run(id) as usize;
                reservation.answers.push(PRESENT);
                continue;
            }
            // Another entry that has this digest keeps it.
            has_room &= found.is_none() && reservation.bytes() + stride as usize <= max_bytes;
            let slot = has_room.then(|| self.take_slot(stride, unused_run * stride as usize, may_evict)).flatten();
            (has_room, unused_run) = (slot.is_some(), unused_run + 1);
            reservation.answers.push(slot.map_or(NO_ROOM, |slot| slot.number.into()));
            if let Some(slot) = slot {
                self.cut_chains.remove(&digester.digest(key));
                reservation.slots.push((slot, name));
                self.changes.push(IndexChange::Slot(slot, SlotContents::Reserved(writer)));
            }
        }
        if let Some(last) = list.keys.last().filter(|_| reservation.answers.last() == Some(&NO_ROOM)) {
            if self.cut_chains.len() == MAX_CUT_CHAINS {
                self.cut_chains.clear();
            }
            self.cut_chains.insert(digester.digest(last));
        }
        self.counts.errors += u64::from(!has_room);
        Ok(reservation)
    }

    /// Makes entries of the slots, and gives those that are new. A key that another writer has published meanwhile
    /// keeps that entry, and a namespace that has been cleared meanwhile gets none.
    pub(super) fn publish(&mut self, reservation: SlotReservation) -> Vec<(SlotId, EntryName)> {
        let SlotReservation { mut slots, namespace_generation, pins, .. } = reservation;
        slots.retain(|&(slot, name)| {
            let (generation, namespace) = (self.next_generation(), self.namespaces.get(name.namespace));
            let is_current = namespace.is_some_and(|namespace| namespace.generation == namespace_generation);
            self.finish_slot(slot, is_current.then_some(name), generation, true)
        });
        self.counts.stores += slots.len() as u64;
        self.unpin(pins);
        slots
    }

    /// Ends a reservation that will not be published. Its slots stay taken until each is given to [`free_reserved`].
    ///
    /// [`free_reserved`]: Self::free_reserved
    pub(super) fn withdraw(&mut self, reservation: SlotReservation) -> Vec<SlotId> {
        self.unpin(reservation.pins);
        reservation.slots.iter().map(|&(slot, _)| slot).collect()
    }

    /// Nothing may write to the slot any more.
    pub(super) fn free_reserved(&mut self, slot: SlotId) {
        self.changes.push(IndexChange::Slot(slot, SlotContents::Free));
        self.slots.remove_user(slot);
    }

    /// Ends a reservation whose slots nothing writes to any more.
    pub(super) fn abandon(&mut self, reservation: SlotReservation) {
        self.withdraw(reservation).into_iter().for_each(|slot| self.free_reserved(slot));
    }

    /// Holds every key's entry for a load, or none.
    pub(super) fn hold(&mut self, list: KeyList<'_>) -> Result<SlotHold> {
        let number = self.namespaces.number(list.namespace);
        number.map(|number| self.namespaces.get_mut(number).check_format(list.format)).transpose()?;
        let found = Vec::from_iter(list.keys.iter().filter_map(|key| self.find(number?, key)));
        let missing = list.keys.len() - found.len();
        if missing > 0 {
            self.counts.misses += missing as u64;
            let text = format!("the cache lacks {missing} of {} keys in {:?}", list.keys.len(), list.namespace);
            return Err(Error::new(ErrorKind::Stale, text));
        }
        self.counts.hits += found.len() as u64;
        found.iter().rev().for_each(|&id| self.note_use(id));
        Ok(self.hold_entries(&found))
    }

    /// Holds entries of one namespace, which is no use of them.
    pub(super) fn hold_entries(&mut self, ids: &[EntryId]) -> SlotHold {
        let mut hold =
            SlotHold { stride: 0, answers: Vec::with_capacity(ids.len()), pins: Vec::with_capacity(ids.len()) };
        for &id in ids {
            let MemoryEntry { slot, generation, .. } = *self.order.get(id);
            self.slots.add_user(slot);
            hold.stride = slot.stride;
            hold.answers.push(HeldSlot { slot: slot.number.into(), generation: generation.into() });
            hold.pins.push(self.order.pin(self.order.digest(id)));
        }
        hold
    }

    pub(super) fn release(&mut self, hold: SlotHold) {
        hold.slots().for_each(|slot| self.slots.remove_user(slot));
        self.unpin(hold.pins);
    }

    /// Keeps entries, which may also come later, from being evicted until [`unpin`](Self::unpin).
    pub(super) fn pin_keys(&mut self, namespace: u32, keys: &[Key]) -> Vec<EntryId> {
        let digester = self.namespaces.get_mut(namespace).digester;
        keys.iter().map(|key| self.order.pin(digester.digest(key))).collect()
    }

    pub(super) fn unpin(&mut self, pins: Vec<EntryId>) {
        pins.into_iter().for_each(|pin| self.order.unpin(pin));
    }

    pub(super) fn slot(&self, id: EntryId) -> SlotId {
        self.order.get(id).slot
    }

    pub(super) fn find(&self, namespace: u32, key: &Key) -> Option<EntryId> {
        let digest = self.namespaces.get(namespace)?.digester.digest(key);
        self.order.find(digest).filter(|&id| self.is_named(id, namespace, key))
    }

    /// Counts a look-up, and notes a use of the entries that it hit, from the last to the first.
    pub(super) fn looked_up(&mut self, namespace: &str, hits: u32, misses: u32, last_hit: &Key) {
        self.looked_up[0] += u64::from(hits);
        self.looked_up[1] += u64::from(misses);
        let Some(number) = self.namespaces.enter(namespace) else { return };
        let status = &mut self.namespaces.get_mut(number).status;
        (status.hits, status.misses) = (status.hits + u64::from(hits), status.misses + u64::from(misses));
        let mut next = self.find(number, last_hit);
        for _ in 0..hits.min(MAX_NOTED_HITS) {
            let Some(id) = next else { break };
            self.note_use(id);
            next = self.order.parent(id);
        }
    }

    /// Removes one namespace, or all. A held entry goes too: its load fails, and its slot is free after the release.
    pub(super) fn clear(&mut self, namespace: Option<&str>) {
        let only = namespace.map(|name| self.namespaces.number(name));
        let is_cleared = |number| only.is_none_or(|only| only == Some(number));
        let numbers =
            Vec::from_iter(self.namespaces.iter().map(|(number, _)| number).filter(|&number| is_cleared(number)));
        if !numbers.is_empty() {
            let ids = self.order.iter().filter(|(_, entry)| is_cleared(entry.namespace)).map(|(id, _)| id);
            Vec::from_iter(ids).into_iter().for_each(|id| self.remove(id, EvictionOrder::remove));
            numbers.into_iter().for_each(|number| self.remove_namespace(number));
        }
    }

    /// Takes over a namespace's record of an earlier daemon, unless it is one that no daemon writes.
    pub(super) fn restore_namespace(&mut self, number: u32, name: &str, format: ChunkFormat) {
        if self.namespaces.number(name).is_some() || format.chunk_bytes == 0 {
            return self.changes.push(IndexChange::Namespace { number, record: None });
        }
        self.namespaces.insert(number, name);
        let namespace = self.namespaces.get_mut(number);
        (namespace.format, namespace.status.chunk_bytes) = (Some(format), format.chunk_bytes as u64);
    }

    /// Takes over a slot of an earlier daemon, as if it were reserved. Slots come in rising order.
    pub(super) fn restore_slot(&mut self, slot: SlotId) {
        self.slots.restore(slot);
    }

    /// Makes a restored slot the entry that its header names, or frees it if there can be no such entry.
    pub(super) fn restore_entry(&mut self, slot: SlotId, name: EntryName, generation: u64) {
        let format = self.namespaces.get(name.namespace).and_then(|namespace| namespace.format);
        let fits = format.is_some_and(|format| self.geometry.stride(format.chunk_bytes) == Ok(slot.stride));
        self.last_generation = self.last_generation.max(generation);
        self.finish_slot(slot, (fits && self.order.len() < self.max_entries).then_some(name), generation, false);
    }

    /// The index's part of the daemon's status.
    pub(super) fn status(&self) -> Status {
        let memory = TierStatus {
            capacity_bytes: self.geometry.capacity_bytes() as u64,
            pending_bytes: self.slots.taken_bytes() as u64 - self.counts.used_bytes,
            entries: self.order.len() as u64,
            ..self.counts.clone()
        };
        let mut namespaces = Vec::from_iter(self.namespaces.iter().map(|(_, namespace)| namespace.status.clone()));
        namespaces.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Status { hits: self.looked_up[0], misses: self.looked_up[1], memory, namespaces, ..Status::default() }
    }

    fn is_named(&self, id: EntryId, namespace: u32, key: &Key) -> bool {
        let entry = self.order.get(id);
        (entry.namespace, &entry.key) == (namespace, key)
    }

    fn next_generation(&mut self) -> u64 {
        // The first two stand for slots without an entry. Only a damaged arena makes the count wrap.
        self.last_generation = self.last_generation.wrapping_add(1).max(2);
        self.last_generation
    }

    pub(super) fn note_use(&mut self, id: EntryId) {
        let uses = &mut self.order.get_mut(id).uses;
        *uses = uses.saturating_add(1);
        if *uses >= USES_TO_PROTECT { self.order.touch(id) } else { self.order.refresh(id) }
    }

    /// Makes a reserved slot an entry if it has a name that no entry has, and else frees it. Says which.
    fn finish_slot(&mut self, slot: SlotId, name: Option<EntryName>, generation: u64, needs_header: bool) -> bool {
        let digester = name.map(|name| self.namespaces.get_mut(name.namespace).digester);
        let named = name.zip(digester).map(|(name, digester)| (name, digester, digester.digest(&name.key)));
        let Some((name, digester, digest)) = named.filter(|&(.., digest)| self.order.find(digest).is_none()) else {
            self.free_reserved(slot);
            return false;
        };
        let entry = MemoryEntry { key: name.key, namespace: name.namespace, slot, generation, uses: 0 };
        let id = self.order.insert(digest, name.parent.map(|parent| digester.digest(&parent)), slot.stride, entry);
        self.slots.set_entry(slot, Some(id));
        self.slots.remove_user(slot);
        self.count_entry(name.namespace, slot, 1);
        self.changes.extend(needs_header.then_some(IndexChange::Slot(slot, SlotContents::Entry { name, generation })));
        self.changes.push(IndexChange::List(digest));
        true
    }

    /// Takes a slot for the next entry of a chain that ends in `unused_bytes` of unused entries.
    ///
    /// Victims come in one order whatever their size. When those of another size have left an extent's worth of slots,
    /// that size's entries move closer together. So a size gets what its entries earn, and no chain loses its middle.
    fn take_slot(&mut self, stride: u32, unused_bytes: usize, may_evict: bool) -> Option<SlotId> {
        loop {
            if self.slots.taken_count() < self.max_entries {
                if let Some(slot) = self.slots.take(stride) {
                    return Some(slot);
                }
                if let Some(extent) = self.slots.open_extent(stride) {
                    self.changes.push(IndexChange::Stride { extent, stride });
                    continue;
                }
                if let Some(moves) = self.slots.vacate_extent() {
                    moves.into_iter().for_each(|(id, from, to)| self.note_move(id, from, to));
                    continue;
                }
                if !self.slots.could_make_room(stride) {
                    return None;
                }
            }
            let victim = self.order.victim().filter(|_| may_evict)?;
            // A chain cannot evict its own head, so one that has filled probation would go on to flush the rest.
            let is_frequent = self.order.is_protected(victim) && self.order.get(victim).uses >= FREQUENT_USES;
            if is_frequent && unused_bytes >= self.order.unprotected_bytes() / 2 {
                return None;
            }
            self.counts.evictions += 1;
            self.remove(victim, EvictionOrder::evict);
        }
    }

    fn note_move(&mut self, id: EntryId, from: SlotId, to: SlotId) {
        let generation = self.next_generation();
        let entry = self.order.get_mut(id);
        (entry.slot, entry.generation) = (to, generation);
        self.changes.push(IndexChange::Move { from, to, generation });
    }

    fn remove(&mut self, id: EntryId, take_out: fn(&mut EvictionOrder<MemoryEntry>, EntryId) -> MemoryEntry) {
        self.changes.push(IndexChange::Unlist(self.order.digest(id)));
        let MemoryEntry { slot, namespace, .. } = take_out(&mut self.order, id);
        self.changes.push(IndexChange::Slot(slot, SlotContents::Free));
        self.slots.set_entry(slot, None);
        self.count_entry(namespace, slot, -1);
    }

    fn count_entry(&mut self, namespace: u32, slot: SlotId, sign: i64) {
        let (status, bytes) = (&mut self.namespaces.get_mut(namespace).status, sign * i64::from(slot.stride));
        status.memory_entries = status.memory_entries.wrapping_add_signed(sign);
        status.memory_bytes = status.memory_bytes.wrapping_add_signed(bytes);
        self.counts.used_bytes = self.counts.used_bytes.wrapping_add_signed(bytes);
    }

    fn remove_namespace(&mut self, number: u32) {
        self.namespaces.remove(number);
        self.changes.push(IndexChange::Namespace { number, record: None });
    }
}
