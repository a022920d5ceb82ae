//! Copies between a cache's blocks and chunks. A chunk has all of a group's pieces of one block, region after region.

use std::ops::Range;

use sha2::{Digest, Sha256};
use zerocopy::IntoBytes;

use super::cursor::Strip;
use super::selection::{check_ids, check_size, select};
use super::{BlockCursor, BlockSet, KvCache, MemoryKind, Plan};
use crate::error::{Error, Result};

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ChunkMove {
    /// From chunks to blocks.
    Load,
    /// From blocks to chunks.
    Store,
}

/// Host memory in which the chunk of slot `n` starts at `base + n * stride`.
#[derive(Clone, Copy)]
pub(crate) struct ChunkMemory {
    pub(crate) base: usize,
    pub(crate) stride: usize,
    /// If it is pinned, that was done in parts of this length from its base on.
    pub(crate) pinned_part_bytes: Option<usize>,
}

impl KvCache {
    /// The length of a group's chunks, and a digest of all that the layout says of their bytes. A region that is from
    /// no view says only its layer and length. The digest is kept on disk, so it must never change.
    pub(crate) fn describe_chunks(&self, group: u32) -> (usize, [u8; 32]) {
        let (mut bytes, mut hasher) = (0, Sha256::new_with_prefix(self.fingerprint().to_le_bytes()));
        for region in self.regions(group, 0..u32::MAX) {
            bytes += region.piece_bytes;
            hasher.update(region.layer.to_le_bytes());
            hasher.update((region.piece_bytes as u64).to_le_bytes());
            hasher.update(region.byte_format.unwrap_or(region.format).as_bytes());
        }
        (bytes, hasher.finalize().into())
    }
}

impl Plan {
    /// Checks and records the cache's side of a copy. `place_chunks` must follow before it runs.
    pub(crate) fn select_for_chunks(
        &mut self,
        way: ChunkMove,
        cache: &KvCache,
        (group, layers): (u32, Range<u32>),
        ids: &[u32],
        seen: &mut BlockSet,
    ) -> Result<()> {
        let regions = select(cache, group, layers.clone(), None)?;
        check_ids(cache, group, ids)?;
        if way == ChunkMove::Load
            && let Some(id) = seen.find_clash(ids, &[], cache.block_count(group))
        {
            return Err(Error::invalid(format!("destination block {id} is given twice")));
        }
        let mut offset = cache.regions(group, 0..layers.start).iter().map(|region| region.piece_bytes).sum();
        self.clear_strips();
        for region in regions {
            let (in_cache, in_chunk) = (Strip::of(region, None), Strip::whole(offset, 0, region.piece_bytes));
            match way {
                ChunkMove::Load => self.push_strips(in_chunk, in_cache),
                ChunkMove::Store => self.push_strips(in_cache, in_chunk),
            }
            offset += region.piece_bytes;
        }
        let (blocks, _) = self.blocks_and_chunks(way);
        blocks.set_ids(ids);
        self.bytes = check_size(blocks.start(cache.memory_kind(), 1))?;
        Ok(())
    }

    /// Gives each selected block its slot, and leaves out those that have none.
    pub(crate) fn place_chunks(
        &mut self,
        way: ChunkMove,
        memory: ChunkMemory,
        mut slots: impl Iterator<Item = Option<u32>>,
    ) {
        let (blocks, chunks) = self.blocks_and_chunks(way);
        chunks.ids.clear();
        blocks.ids.retain(|_| slots.next().flatten().map(|slot| chunks.ids.push(slot)).is_some());
        for strip in &mut chunks.strips {
            (strip.base, strip.stride) = (memory.base + strip.base, memory.stride);
        }
        chunks.start(if memory.pinned_part_bytes.is_some() { MemoryKind::Pinned } else { MemoryKind::Host }, 1);
        chunks.parts = memory.pinned_part_bytes.map(|part_bytes| (memory.base, part_bytes));
        self.bytes = blocks.start(blocks.kind, 1);
        (self.runs, self.has_ids) = (self.count_runs(), true);
    }

    fn blocks_and_chunks(&mut self, way: ChunkMove) -> (&mut BlockCursor, &mut BlockCursor) {
        match way {
            ChunkMove::Load => (&mut self.destination, &mut self.source),
            ChunkMove::Store => (&mut self.source, &mut self.destination),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kv::{BlockMajor, KvLayout, KvView, RangeCursor, next_run};
    use crate::memory::{DType, Device};

    const BASE: usize = 1 << 30;

    /// Nothing is copied, so the memory need not exist.
    fn cache(dtype: DType, dims: &str, first_head: u32) -> KvCache {
        let view = KvView::new(BASE as *mut u8, dtype, &[8, 4, 4, 128], &[2048, 512, 128, 1]);
        let layout = KvLayout::of_views(Device::Cpu, &[view.dims(dims).first_head(first_head).layer(3)]).unwrap();
        KvCache::register(&layout.fingerprint(7), None).unwrap()
    }

    #[test]
    fn the_digest_is_that_of_the_first_format_and_covers_dtype_order_and_heads() {
        let (bytes, digest) = cache(DType::BF16, "BHNC", 0).describe_chunks(0);
        assert_eq!((bytes, &digest[..8]), (4096, &[237, 35, 241, 148, 197, 41, 86, 65][..]));
        for other in [cache(DType::F16, "BHNC", 0), cache(DType::BF16, "BNHC", 0), cache(DType::BF16, "BHNC", 4)] {
            let (other_bytes, other_digest) = other.describe_chunks(0);
            assert!(other_bytes == bytes && other_digest != digest);
        }
    }

    #[test]
    fn the_digest_covers_the_order_of_a_view_of_bytes() {
        let digest = |strides: &[i64]| {
            let view = KvView::new(BASE as *mut u8, DType::U8, &[8, 4, 4, 128], strides);
            KvCache::register(&KvLayout::of_views(Device::Cpu, &[view]).unwrap(), None).unwrap().describe_chunks(0)
        };
        assert_ne!(digest(&[2048, 512, 128, 1]), digest(&[2048, 128, 512, 1]));
        assert_eq!(digest(&[2048, 512, 128, 1]), digest(&[4096, 512, 128, 1]));
    }

    #[test]
    fn neighbours_merge_only_within_a_pinned_part() {
        let (mut plan, cache) = (Plan::default(), cache(DType::BF16, "BHNC", 0));
        plan.select_for_chunks(ChunkMove::Store, &cache, (0, 0..9), &[7, 0, 1, 2], &mut BlockSet::default()).unwrap();
        let memory = ChunkMemory { base: 1000, stride: 4096, pinned_part_bytes: Some(10_000) };
        plan.place_chunks(ChunkMove::Store, memory, [None, Some(1), Some(2), Some(3)].into_iter());
        let Plan { source, destination, .. } = &mut plan;
        let next = || {
            let max_len = destination.max_run_bytes();
            next_run(source, destination, max_len)
        };
        assert_eq!(Vec::from_iter(std::iter::from_fn(next)), [[BASE, 5096, 5904], [BASE + 5904, 11_000, 6384]]);
    }

    #[test]
    fn pinned_chunks_are_filled_one_after_another() {
        let view = |layer| KvView::new((BASE << layer) as *mut u8, DType::U8, &[8, 100], &[100, 1]).layer(layer);
        let cache = KvCache::register(&KvLayout::of_views(Device::Cpu, &[view(0), view(1)]).unwrap(), None).unwrap();
        let placed = |pinned_part_bytes| {
            let mut plan = Plan::default();
            plan.select_for_chunks(ChunkMove::Store, &cache, (0, 0..2), &[7, 2], &mut BlockSet::default()).unwrap();
            let memory = ChunkMemory { base: 1000, stride: 256, pinned_part_bytes };
            plan.place_chunks(ChunkMove::Store, memory, [Some(3), Some(0)].into_iter());
            plan
        };
        let mut plan = placed(Some(800));
        assert!(plan.is_block_major_on_host() && !placed(None).is_block_major_on_host());
        let (from, to) = (&mut BlockMajor(&mut plan.source), &mut BlockMajor(&mut plan.destination));
        let next = || {
            let max_len = to.max_run_bytes();
            next_run(from, to, max_len)
        };
        let first_block = [[BASE + 700, 1768, 32], [BASE + 732, 1800, 68], [2 * BASE + 700, 1868, 100]];
        let second_block = [[BASE + 200, 1000, 100], [2 * BASE + 200, 1100, 100]];
        assert_eq!(Vec::from_iter(std::iter::from_fn(next)), [&first_block[..], &second_block].concat());
    }
}
