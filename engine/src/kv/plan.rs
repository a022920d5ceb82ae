//! A checked copy, or one side of a lease, in memory that is reused from one operation to the next.

use super::cursor::Strip;
use super::last_pairing::{LastPairing, PairingKey};
use super::layout::MAX_PIECE_BYTES;
use super::lease::LeaseSide;
use super::pairing::{Units, pair};
use super::selection::{check_ids, check_same_count, check_size, select};
use super::{BlockCursor, BlockSet, Blocks, KvCache, MemoryKind, Pieces};
use crate::error::{Error, ErrorKind, Result};

#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) source: BlockCursor,
    pub(crate) destination: BlockCursor,
    pub(crate) bytes: usize,
    /// How many ranges are left once neighbours are merged.
    pub(crate) runs: usize,
    /// Both sides are blocks, so a kernel can work out the addresses.
    pub(crate) has_ids: bool,
    /// Of an offer or a pull. The cursors then have one round at a time.
    pub(crate) lease: LeaseSide,
    /// Of a lease's rounds through a pool: the last of the lane's steps in host memory that was theirs.
    pub(crate) last_host_step: u64,
    /// How a lease's kernels run.
    pub(crate) max_sms: Option<u32>,
    pub(crate) is_background: bool,
}

/// The plans that a lane's caller has to spare, and what it needs to check a selection.
#[derive(Default)]
pub(crate) struct Plans {
    #[expect(clippy::vec_box, reason = "a plan travels to the core and back as a pointer")]
    spare: Vec<Box<Plan>>,
    pub(crate) seen: BlockSet,
    pub(crate) last_pairing: LastPairing,
}

impl Plans {
    /// What a new plan has room for.
    const WARM_ENTRIES: usize = 1024;
    const WARM_PLANS: usize = 32;
    /// A plan keeps no more of the room that an unusually large copy needed.
    const KEPT_ENTRIES: usize = 1 << 16;

    /// Makes room ahead of the first copy.
    pub(crate) fn warm(&mut self, cache: &KvCache) {
        self.seen.reserve_for(cache);
        self.last_pairing.warm();
        self.spare.resize_with(self.spare.len().max(Self::WARM_PLANS), Self::make);
    }

    fn make() -> Box<Plan> {
        let side = || BlockCursor::with_capacity(Self::WARM_ENTRIES);
        let lease = LeaseSide::with_capacity(Self::WARM_ENTRIES);
        Box::new(Plan { source: side(), destination: side(), lease, ..Plan::default() })
    }

    #[inline]
    pub(crate) fn take(&mut self) -> Box<Plan> {
        self.spare.pop().unwrap_or_else(Self::make)
    }

    pub(crate) fn give_back(&mut self, plan: Option<Box<Plan>>) {
        let Some(mut plan) = plan else { return };
        plan.lease.shrink_to(Self::KEPT_ENTRIES);
        plan.source.shrink_to(Self::KEPT_ENTRIES);
        plan.destination.shrink_to(Self::KEPT_ENTRIES);
        self.spare.push(plan);
    }
}

impl Plan {
    pub(crate) fn copy_blocks(
        &mut self,
        from: &KvCache,
        to: &KvCache,
        blocks: &Blocks<'_>,
        seen: &mut BlockSet,
        last_pairing: &mut LastPairing,
    ) -> Result<()> {
        from.check_fingerprint_is(to.fingerprint())?;
        let to_regions = blocks.check_destination(to, seen)?;
        let from_regions = select(from, blocks.group, blocks.layers.clone(), blocks.slice.map(|slice| slice.source))?;
        check_ids(from, blocks.group, blocks.source_ids)?;
        self.clear_strips();
        let key = PairingKey::of(from, to, blocks);
        if !last_pairing.recall(&key, self) {
            if pair(from_regions, to_regions, blocks.slice, |_, from, to| self.push_strips(from, to))? != Units::WHOLE {
                let text = "the caches' blocks differ in their tokens, which only a pull converts";
                return Err(Error::fixed(ErrorKind::Mismatch, text));
            }
            last_pairing.keep(key, self);
        }
        if from_regions[0].base == to_regions[0].base
            && let Some(id) = seen.find_clash(blocks.destination_ids, blocks.source_ids, to.block_count(blocks.group))
        {
            return Err(Error::invalid(format!("block {id} of the cache is both read and written")));
        }
        self.source.set_ids(blocks.source_ids);
        self.destination.set_ids(blocks.destination_ids);
        self.source.start(from.memory_kind(), 1);
        self.bytes = check_size(self.destination.start(to.memory_kind(), 1))?;
        (self.runs, self.has_ids) = (self.count_runs(), true);
        Ok(())
    }

    pub(crate) fn copy_pieces(&mut self, pieces: &Pieces<'_>) -> Result<()> {
        check_same_count("the number of sources", pieces.lengths.len(), pieces.sources.len())?;
        check_same_count("the number of destinations", pieces.lengths.len(), pieces.destinations.len())?;
        self.clear_strips();
        for ((&from, &to), &len) in pieces.sources.iter().zip(pieces.destinations).zip(pieces.lengths) {
            let (from, to) = (from as usize, to as usize);
            if len == 0 {
                continue;
            }
            if from.min(to) == 0 || from.max(to).saturating_add(len) > isize::MAX as usize {
                return Err(Error::fixed(
                    ErrorKind::InvalidArgument,
                    "a piece is null, or runs past the end of memory",
                ));
            }
            self.push_strips(Strip::whole(from, 0, len), Strip::whole(to, 0, len));
        }
        self.source.set_ids(&[0]);
        self.destination.set_ids(&[0]);
        self.source.start(pieces.source_kind, 1);
        self.bytes = check_size(self.destination.start(pieces.destination_kind, 1))?;
        (self.runs, self.has_ids) = (self.source.strips.len(), false);
        Ok(())
    }

    pub(super) fn clear_strips(&mut self) {
        self.source.strips.clear();
        self.destination.strips.clear();
    }

    /// Out of line, its strips would go through memory, and stall as they are read back.
    #[inline(always)]
    pub(super) fn push_strips(&mut self, from: Strip, to: Strip) {
        match self.source.strips.last_mut().zip(self.destination.strips.last_mut()) {
            Some((last_from, last_to))
                if last_from.runs_into(&from)
                    && last_to.runs_into(&to)
                    && last_from.len + from.len <= MAX_PIECE_BYTES =>
            {
                last_from.len += from.len;
                last_to.len += to.len;
            }
            _ => {
                self.source.strips.push(from);
                self.destination.strips.push(to);
            }
        }
    }

    /// Blocks merge where their ids follow each other and a strip has no gaps, on both sides.
    pub(super) fn count_runs(&self) -> usize {
        let (from, to) = (&self.source, &self.destination);
        let is_dense = |strip: &Strip| strip.rows == 1 && strip.len == strip.stride;
        let dense = from.strips.iter().zip(&to.strips).filter(|(from, to)| is_dense(from) && is_dense(to)).count();
        let follows = |(from, to): &(&[u32], &[u32])| from[0] + 1 == from[1] && to[0] + 1 == to[1];
        let merges = if dense == 0 { 0 } else { from.ids.windows(2).zip(to.ids.windows(2)).filter(follows).count() };
        from.strips.iter().map(|strip| strip.rows as usize).sum::<usize>() * from.ids.len() - dense * merges
    }

    /// Whether each block's pieces lie side by side in pinned memory. The copy engines are then quicker block by block,
    /// since they stay on one host page. No strip is dense, so that order gives no more runs than were counted.
    pub(crate) fn is_block_major_on_host(&self) -> bool {
        let is_block_major = |side: &BlockCursor| {
            let is_followed = |pair: &[Strip]| pair[0].runs_into(&pair[1]) && pair[0].len < pair[0].stride;
            side.kind == MemoryKind::Pinned && side.strips.len() > 1 && side.strips.windows(2).all(is_followed)
        };
        self.has_ids && (is_block_major(&self.source) || is_block_major(&self.destination))
    }

    /// The kinds of memory that a copy goes from and to.
    pub(crate) fn kinds(&self) -> (MemoryKind, MemoryKind) {
        (self.source.kind, self.destination.kind)
    }
}
