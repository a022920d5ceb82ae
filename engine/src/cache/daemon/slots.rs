//! Which slots are taken, and which stride each extent has.
//!
//! A slot is taken while it has an entry or a *user*: its writer, or each hold on it. An extent gives its stride up
//! with its last slot.

use std::collections::{BTreeMap, BTreeSet};

use crate::cache::eviction::EntryId;
use crate::cache::geometry::{ArenaGeometry, SlotId};

#[derive(Clone, Copy, Default)]
struct SlotUse {
    entry: Option<EntryId>,
    users: u32,
}

#[derive(Default)]
struct ExtentUse {
    /// Zero while the extent is empty.
    stride: u32,
    first_slot: u32,
    slot_count: usize,
    /// For the slots from the first on, as far as any has been taken.
    slots: Vec<SlotUse>,
    /// The free places among those.
    spare: Vec<u32>,
    /// Of all its slots.
    users: usize,
}

impl ExtentUse {
    fn taken_count(&self) -> usize {
        self.slots.len() - self.spare.len()
    }

    fn slot(&self, place: usize) -> SlotId {
        SlotId { stride: self.stride, number: self.first_slot + place as u32 }
    }
}

/// The extents of one stride.
#[derive(Default)]
struct SizeClass {
    with_room: BTreeSet<usize>,
    free_slots: usize,
}

pub(super) struct SlotAllocator {
    geometry: ArenaGeometry,
    extents: Vec<ExtentUse>,
    /// The lowest is used first, since that is the first to be filled and pinned.
    empty_extents: BTreeSet<usize>,
    /// Only strides that have a free slot are here.
    classes: BTreeMap<u32, SizeClass>,
    taken_count: usize,
    taken_bytes: usize,
}

impl SlotAllocator {
    pub(super) fn new(geometry: ArenaGeometry) -> Self {
        let extents = Vec::from_iter((0..geometry.extent_count()).map(|_| ExtentUse::default()));
        let empty_extents = BTreeSet::from_iter(0..extents.len());
        Self { geometry, extents, empty_extents, classes: BTreeMap::new(), taken_count: 0, taken_bytes: 0 }
    }

    pub(super) fn taken_count(&self) -> usize {
        self.taken_count
    }

    pub(super) fn taken_bytes(&self) -> usize {
        self.taken_bytes
    }

    /// Gives an empty extent this stride, if there is one.
    pub(super) fn open_extent(&mut self, stride: u32) -> Option<usize> {
        let extent = *self.empty_extents.first()?;
        self.open(extent, stride);
        Some(extent)
    }

    /// Takes a free slot of an extent that has this stride, with one user.
    pub(super) fn take(&mut self, stride: u32) -> Option<SlotId> {
        let extent = *self.classes.get(&stride)?.with_room.first()?;
        Some(self.take_in(extent))
    }

    /// Takes this very slot, with one user. An extent's slots come in rising order, before any other use of it.
    pub(super) fn restore(&mut self, slot: SlotId) {
        let (index, place) = self.locate(slot);
        if self.extents[index].stride == 0 {
            self.open(index, slot.stride);
        }
        let extent = &mut self.extents[index];
        extent.spare.extend(extent.slots.len() as u32..=place as u32);
        extent.slots.resize(place + 1, SlotUse::default());
        self.take_in(index);
    }

    pub(super) fn add_user(&mut self, slot: SlotId) {
        let (index, place) = self.locate(slot);
        self.extents[index].users += 1;
        self.extents[index].slots[place].users += 1;
    }

    pub(super) fn remove_user(&mut self, slot: SlotId) {
        let (index, place) = self.locate(slot);
        self.extents[index].users -= 1;
        self.extents[index].slots[place].users -= 1;
        self.free_if_unused(index, place);
    }

    pub(super) fn set_entry(&mut self, slot: SlotId, entry: Option<EntryId>) {
        let (index, place) = self.locate(slot);
        self.extents[index].slots[place].entry = entry;
        self.free_if_unused(index, place);
    }

    /// Whether evictions could free a slot of this stride, or let an extent be emptied for it.
    pub(super) fn could_make_room(&self, stride: u32) -> bool {
        let is_evictable = |slot: &SlotUse| slot.entry.is_some() && slot.users == 0;
        self.extents.iter().any(|extent| extent.users == 0)
            || self.extents.iter().any(|extent| extent.stride == stride && extent.slots.iter().any(is_evictable))
    }

    /// Empties an extent that has no users, if its entries fit into the other extents of its stride. Of those that do,
    /// it is the one with the fewest. Gives each entry with its old slot and its new one.
    pub(super) fn vacate_extent(&mut self) -> Option<Vec<(EntryId, SlotId, SlotId)>> {
        // An extent has this many slots, or one more.
        let could_spare =
            |stride: u32, class: &SizeClass| class.free_slots + 1 >= self.geometry.extent_bytes() / stride as usize;
        if !self.classes.iter().any(|(&stride, class)| could_spare(stride, class)) {
            return None;
        }
        let can_vacate = |extent: &ExtentUse| {
            let free_slots = self.classes.get(&extent.stride).map_or(0, |class| class.free_slots);
            extent.stride != 0 && extent.users == 0 && extent.slot_count <= free_slots
        };
        let candidates = self.extents.iter().enumerate().filter(|(_, extent)| can_vacate(extent));
        let (index, extent) = candidates.min_by_key(|(_, extent)| extent.taken_count() * extent.stride as usize)?;
        let entries =
            extent.slots.iter().enumerate().filter_map(|(place, slot)| Some((slot.entry?, extent.slot(place))));
        let moves = Vec::from_iter(entries).into_iter().map(|(entry, from)| {
            let other = self.classes[&from.stride].with_room.iter().find(|&&other| other != index);
            let to = self.take_in(*other.expect("the other extents have room for all"));
            self.set_entry(to, Some(entry));
            self.remove_user(to);
            self.set_entry(from, None);
            (entry, from, to)
        });
        Some(moves.collect())
    }

    fn locate(&self, slot: SlotId) -> (usize, usize) {
        self.geometry.locate(slot).expect("the slot is one that was taken")
    }

    fn open(&mut self, index: usize, stride: u32) {
        let numbers = self.geometry.slots_in(index, stride);
        self.empty_extents.remove(&index);
        self.extents[index] =
            ExtentUse { stride, first_slot: numbers.start, slot_count: numbers.len(), ..ExtentUse::default() };
        self.add_room(index, numbers.len());
    }

    fn take_in(&mut self, index: usize) -> SlotId {
        let extent = &mut self.extents[index];
        let place = extent.spare.pop().map_or(extent.slots.len(), |place| place as usize);
        extent.slots.resize(extent.slots.len().max(place + 1), SlotUse::default());
        extent.slots[place].users = 1;
        extent.users += 1;
        let (slot, is_full) = (extent.slot(place), extent.taken_count() == extent.slot_count);
        (self.taken_count, self.taken_bytes) = (self.taken_count + 1, self.taken_bytes + slot.stride as usize);
        self.remove_room(index, 1, is_full);
        slot
    }

    fn free_if_unused(&mut self, index: usize, place: usize) {
        let extent = &mut self.extents[index];
        if let SlotUse { entry: None, users: 0 } = extent.slots[place] {
            extent.spare.push(place as u32);
            (self.taken_count, self.taken_bytes) = (self.taken_count - 1, self.taken_bytes - extent.stride as usize);
            self.add_room(index, 1);
            if self.extents[index].taken_count() == 0 {
                self.remove_room(index, self.extents[index].slot_count, true);
                self.extents[index] = ExtentUse::default();
                self.empty_extents.insert(index);
            }
        }
    }

    fn add_room(&mut self, index: usize, count: usize) {
        let class = self.classes.entry(self.extents[index].stride).or_default();
        class.free_slots += count;
        class.with_room.insert(index);
    }

    fn remove_room(&mut self, index: usize, count: usize, is_all: bool) {
        let stride = self.extents[index].stride;
        let class = self.classes.get_mut(&stride).expect("the extent had room");
        class.free_slots -= count;
        if is_all {
            class.with_room.remove(&index);
        }
        if class.free_slots == 0 {
            self.classes.remove(&stride);
        }
    }
}
