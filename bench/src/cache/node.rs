//! An engine's side: a lane, and a KV cache whose blocks it stores and loads.

use anyhow::{Result, ensure};
use spinlane::cache::{Client, Entries};
use spinlane::{Buffer, Device, Engine, Event, Idle, KvCache, KvLayout, KvShape, Lane, LaneConfig};

use crate::harness::{Row, Timing, timed_options};

pub(super) const LAYERS: usize = 32;
pub(super) const NAMESPACE: &str = "bench";

pub(super) type Key = [u8; 32];

/// The same keys for the same number, and as random as hashes.
pub(super) fn chain(number: usize, len: usize) -> Vec<Key> {
    let (mut keys, mut random) = (vec![[0; 32]; len], fastrand::Rng::with_seed(number as u64));
    random.fill(keys.as_flattened_mut());
    // No two chains share a key, whatever the generator's period.
    keys.iter_mut().for_each(|key| key[24..].copy_from_slice(&(number as u64).to_le_bytes()));
    keys
}

pub(super) struct Node {
    /// It comes first, so that its copies have ended when the memory is freed.
    lane: Lane,
    cache: KvCache,
    pub(super) memory: Buffer,
    /// Every other block, in a random order, so that no pieces merge.
    ids: Vec<u32>,
    chunk_bytes: usize,
}

impl Node {
    pub(super) fn new(device: Device, blocks: usize, chunk_bytes: usize) -> Result<Self> {
        let mut lane = Engine::new()?.lane(&LaneConfig::new().device(device).idle(Idle::Spin))?;
        let len = 2 * blocks * chunk_bytes;
        // Pages of zeros that were never written would all be one page.
        let memory = if device == Device::Cpu { vec![1; len].into() } else { Buffer::zeroed(device, len)? };
        let bases = Vec::from_iter((0..LAYERS).map(|layer| memory.as_ptr().wrapping_add(layer * len / LAYERS)));
        let shape = KvShape { block_count: 2 * blocks, piece_bytes: chunk_bytes / LAYERS };
        // SAFETY: the layout lies in a buffer that outlives the lane, and that is touched only between copies.
        let cache = unsafe { lane.register(&KvLayout::mla(device, &bases, shape)?) }?;
        let mut ids = Vec::from_iter((0..blocks as u32).map(|block| 2 * block));
        fastrand::Rng::with_seed(1).shuffle(&mut ids);
        Ok(Self { lane, cache, memory, ids, chunk_bytes })
    }

    pub(super) fn blocks(&self) -> usize {
        self.ids.len()
    }

    /// What one load or store moves.
    pub(super) fn bytes(&self) -> usize {
        self.blocks() * self.chunk_bytes
    }

    pub(super) fn store(&mut self, client: &Client, keys: &[Key]) -> Result<()> {
        let entries = Entries::new(NAMESPACE, keys, &self.ids);
        let stored_bytes = self.lane.store_blocks_blocking(client, &self.cache, &entries, &timed_options())?.len;
        ensure!(stored_bytes == self.bytes(), "the cache took {stored_bytes} of {} bytes", self.bytes());
        Ok(())
    }

    /// Loads in `parts` operations at once, so that the copy of one can overlap the disk's read of the next.
    pub(super) fn load(&mut self, client: &Client, keys: &[Key], parts: usize) -> Result<()> {
        let part_len = keys.len().div_ceil(parts);
        for (keys, ids) in keys.chunks(part_len).zip(self.ids.chunks(part_len)) {
            self.lane.load_blocks(0, client, &self.cache, &Entries::new(NAMESPACE, keys, ids), &timed_options())?;
        }
        let mut pending = keys.len().div_ceil(part_len);
        while pending > 0 {
            if let Some(Event::Completed(completion)) = self.lane.wait(None)? {
                completion.error().map_or(Ok(()), Err)?;
                pending -= 1;
            }
        }
        Ok(())
    }

    /// Writes a byte that depends on `mark` at the end of each block.
    pub(super) fn mark(&mut self, mark: u8) -> Result<()> {
        self.marks(mark).into_iter().try_for_each(|(offset, byte)| Ok(self.memory.write(offset, &[byte])?))
    }

    pub(super) fn check_mark(&self, mark: u8) -> Result<()> {
        self.marks(mark).into_iter().try_for_each(|(offset, byte)| {
            let mut found = [0];
            self.memory.read(offset, &mut found)?;
            ensure!(found == [byte], "a load delivered wrong bytes");
            Ok(())
        })
    }

    fn marks(&self, mark: u8) -> Vec<(usize, u8)> {
        let last_layer = self.memory.len() / LAYERS * (LAYERS - 1);
        let end_of = |id: u32| last_layer + (id as usize + 1) * (self.chunk_bytes / LAYERS) - 1;
        self.ids.iter().map(|&id| (end_of(id), mark.wrapping_add((id / 2) as u8))).collect()
    }

    pub(super) fn row(&self, case: &str, timing: Timing, floor: Timing) -> Row {
        Row::new(case, self.bytes(), timing)
            .floor(floor)
            .with("chunk_bytes", self.chunk_bytes)
            .with("gb_per_s", self.bytes() as f64 / timing.p50_ns)
            .with_in_json("of_floor_percent", 100.0 * floor.p50_ns / timing.p50_ns)
    }
}
