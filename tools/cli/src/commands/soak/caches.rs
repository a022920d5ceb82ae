//! The KV caches of one process. Their blocks are used in slots, and a seed describes a slot's bytes.

use std::collections::VecDeque;

use anyhow::Result;
use spinlane::{Buffer, Device, Endpoint, KvCache, KvLayout, KvShape, Lane};

use super::pattern;

const PIECE_BYTES: usize = 16 << 10;
/// Two layers of keys and values.
const BLOCK_BYTES: usize = 4 * PIECE_BYTES;
pub(super) const BLOCKS_PER_SLOT: usize = 4;
pub(super) const SLOT_BYTES: usize = BLOCKS_PER_SLOT * BLOCK_BYTES;

/// What a cache's memory is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Backing {
    /// It does not allow direct pulls.
    Plain(Device),
    /// From `cudaMalloc`, with direct pulls.
    Allocated(Device),
    /// A memfd or VMM memory, with direct pulls.
    Shareable(Device),
}

pub(super) struct SlotCache {
    /// First, since the memory of a direct cache must outlive it.
    pub(super) registered: KvCache,
    memory: Buffer,
    pub(super) backing: Backing,
    slot_count: usize,
    /// The one that has been free for longest comes first.
    pub(super) free_slots: VecDeque<usize>,
}

impl SlotCache {
    /// The lane must be dropped before it, or have no operation on it by then.
    pub(super) fn new(lane: &mut Lane, backing: Backing, slot_count: usize) -> Result<Self> {
        let memory = match backing {
            Backing::Plain(device) | Backing::Allocated(device) => Buffer::zeroed(device, slot_count * SLOT_BYTES)?,
            Backing::Shareable(device) => Buffer::shareable(device, slot_count * SLOT_BYTES)?,
        };
        Self::in_memory(lane, backing, slot_count, memory)
    }

    fn in_memory(lane: &mut Lane, backing: Backing, slot_count: usize, memory: Buffer) -> Result<Self> {
        let shape = KvShape { block_count: slot_count * BLOCKS_PER_SLOT, piece_bytes: PIECE_BYTES };
        let layout = KvLayout::contiguous(memory.device(), memory.as_ptr(), 2, shape)?;
        // SAFETY: the memory outlives every operation on it, and a slot is touched only while none has it.
        let registered = unsafe { lane.register(&layout.direct(!matches!(backing, Backing::Plain(_)))) }?;
        Ok(Self { registered, memory, backing, slot_count, free_slots: (0..slot_count).collect() })
    }

    /// Drops the registration, and makes a new one of the same memory.
    pub(super) fn register_again(self, lane: &mut Lane) -> Result<Self> {
        let Self { registered, memory, backing, slot_count, .. } = self;
        drop(registered);
        Self::in_memory(lane, backing, slot_count, memory)
    }

    /// It must then outlive the lane.
    pub(super) fn register_with_nixl(&self, lane: &mut Lane, endpoint: Endpoint) -> Result<()> {
        // SAFETY: the actor drops its lane before its caches, and never replaces this one.
        Ok(unsafe { lane.register_memory(endpoint, self.memory.as_ptr(), self.memory.len(), self.memory.device()) }?)
    }

    pub(super) fn device(&self) -> Device {
        self.memory.device()
    }

    pub(super) fn is_unused(&self) -> bool {
        self.free_slots.len() == self.slot_count
    }

    /// No two are neighbours.
    pub(super) fn ids_of(&self, slot: usize) -> [u32; BLOCKS_PER_SLOT] {
        std::array::from_fn(|position| (position * self.slot_count + slot) as u32)
    }

    /// The blocks of a slot that no operation has, each with its own seed.
    fn blocks_of(&self, slot: usize, seed: u64) -> impl Iterator<Item = (Buffer, u64)> {
        self.ids_of(slot).into_iter().zip(0..).map(move |(id, position)| {
            let (memory, offset) = (&self.memory, id as usize * BLOCK_BYTES);
            // SAFETY: the block lies in that memory, and unlike its neighbours no operation has it.
            let block = unsafe { Buffer::from_raw(memory.as_ptr().add(offset), BLOCK_BYTES, memory.device()) };
            (block, seed.wrapping_add(position))
        })
    }

    pub(super) fn fill(&mut self, slot: usize, seed: u64) -> Result<()> {
        self.blocks_of(slot, seed).try_for_each(|(mut block, seed)| pattern::fill_in(&mut block, 0, BLOCK_BYTES, seed))
    }

    pub(super) fn check(&self, slot: usize, seed: u64) -> Result<()> {
        self.blocks_of(slot, seed).try_for_each(|(block, seed)| pattern::check_in(&block, 0, BLOCK_BYTES, seed))
    }

    /// Whether any block of the slot starts with this seed's bytes.
    pub(super) fn has_part_of(&self, slot: usize, seed: u64) -> bool {
        self.blocks_of(slot, seed).any(|(block, seed)| pattern::check_in(&block, 0, 64, seed).is_ok())
    }
}
