//! A checked copy, or one side of a lease, in memory that is reused from one operation to the next.

use std::ops::Range;

use super::cursor::Strip;
use super::layout::{KvRegion, MAX_GROUPS, MAX_PIECE_BYTES};
use super::selection::{MAX_ENTRIES, check_ids, check_same_count, copied_bytes, select, shape_hash};
use super::{BlockCursor, BlockSet, Blocks, KvCache, MemoryKind, Pieces, Rows};
use crate::error::{Error, ErrorKind, Result};

/// No one copy moves more, which keeps every count of bytes and items in range.
const MAX_COPY_BYTES: usize = 1 << 40;

/// What a reader asks of an offer, apart from the blocks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PullTerms {
    pub(crate) fingerprint: u64,
    pub(crate) shape_hash: u64,
    pub(crate) group: u32,
    pub(crate) layers: Range<u32>,
    /// The rows of the owner's pieces.
    pub(crate) rows: Option<Rows>,
    /// One more than the last position in the offer that is read.
    pub(crate) blocks_needed: usize,
}

#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) source: BlockCursor,
    pub(crate) destination: BlockCursor,
    pub(crate) bytes: usize,
    /// How many ranges are left once neighbours are merged.
    pub(crate) runs: usize,
    /// Both sides are blocks, so a kernel can work out the addresses.
    pub(crate) has_ids: bool,
    /// The cache of an offer or a pull.
    pub(crate) cache: Option<KvCache>,
    pub(crate) terms: PullTerms,
    /// Of a pull: where in the offer its blocks are.
    pub(crate) positions: Vec<u32>,
    /// Of a pull: the rows of its own pieces.
    own_rows: Option<Rows>,
    /// Of an offer: where each group's ids end among the source's.
    group_ends: Vec<usize>,
}

/// The plans that a lane's caller has to spare, and what it needs to check a selection.
#[derive(Default)]
pub(crate) struct Plans {
    #[expect(clippy::vec_box, reason = "a plan travels to the core and back as a pointer")]
    spare: Vec<Box<Plan>>,
    pub(crate) seen: BlockSet,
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
        self.spare.resize_with(self.spare.len().max(Self::WARM_PLANS), Self::make);
    }

    fn make() -> Box<Plan> {
        let side = || BlockCursor::with_capacity(Self::WARM_ENTRIES);
        let positions = Vec::with_capacity(Self::WARM_ENTRIES);
        Box::new(Plan { source: side(), destination: side(), positions, ..Plan::default() })
    }

    #[inline]
    pub(crate) fn take(&mut self) -> Box<Plan> {
        self.spare.pop().unwrap_or_else(Self::make)
    }

    pub(crate) fn give_back(&mut self, plan: Option<Box<Plan>>) {
        let Some(mut plan) = plan else { return };
        plan.cache = None;
        plan.source.shrink_to(Self::KEPT_ENTRIES);
        plan.destination.shrink_to(Self::KEPT_ENTRIES);
        plan.positions.clear();
        plan.positions.shrink_to(Self::KEPT_ENTRIES);
        self.spare.push(plan);
    }
}

fn check_size(bytes: usize) -> Result<usize> {
    if bytes > MAX_COPY_BYTES {
        Err(Error::limit(ErrorKind::TooLarge, "the limit of one copy", bytes, MAX_COPY_BYTES))
    } else {
        Ok(bytes)
    }
}

fn check_pairs(from: &[KvRegion], to: &[KvRegion], is_sliced: bool) -> Result<()> {
    if from.len() != to.len() || from.iter().zip(to).any(|(from, to)| from.layer != to.layer) {
        let (from, to) = (from.len(), to.len());
        let text =
            format!("the layouts' layers differ: the source has {from} regions in them, and the destination {to}");
        return Err(Error::new(ErrorKind::Mismatch, text));
    }
    match from.iter().zip(to).find(|(from, to)| !is_sliced && from.piece_bytes != to.piece_bytes) {
        None => Ok(()),
        Some((from, to)) => {
            let (layer, from, to) = (from.layer, from.piece_bytes, to.piece_bytes);
            let text = format!(
                "layer {layer} has pieces of {from} bytes in the source and {to} in the destination; copy a slice"
            );
            Err(Error::new(ErrorKind::Mismatch, text))
        }
    }
}

impl Plan {
    pub(crate) fn copy_blocks(
        &mut self,
        from: &KvCache,
        to: &KvCache,
        blocks: &Blocks<'_>,
        seen: &mut BlockSet,
    ) -> Result<()> {
        if from.fingerprint() != to.fingerprint() {
            let (from, to) = (from.fingerprint(), to.fingerprint());
            let text = format!("the source's fingerprint is {from:#x}, and the destination's {to:#x}");
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        let (from_rows, to_rows) = blocks.slice.map(|slice| (slice.source, slice.destination)).unzip();
        let to_regions = blocks.check_destination(to, seen)?;
        let from_regions = select(from, blocks.group, blocks.layers.clone(), from_rows)?;
        check_ids(from, blocks.group, blocks.source_ids)?;
        check_pairs(from_regions, to_regions, blocks.slice.is_some())?;
        if from_regions[0].base == to_regions[0].base
            && let Some(id) = seen.find_clash(blocks.destination_ids, blocks.source_ids, to.block_count(blocks.group))
        {
            return Err(Error::invalid(format!("block {id} of the cache is both read and written")));
        }
        let is_whole = from_rows.is_none_or(|rows| rows.count == 1);
        self.clear_strips();
        for (from, to) in from_regions.iter().zip(to_regions) {
            self.push_strips(Strip::of(from, from_rows), Strip::of(to, to_rows), is_whole);
        }
        let count = blocks.source_ids.len();
        self.source.set_ids(blocks.source_ids);
        self.destination.set_ids(blocks.destination_ids);
        self.source.start(from.memory_kind(), 0..count, from_rows);
        self.bytes = check_size(self.destination.start(to.memory_kind(), 0..count, to_rows))?;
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
            self.push_strips(Strip { base: from, stride: 0, len }, Strip { base: to, stride: 0, len }, true);
        }
        self.source.set_ids(&[0]);
        self.destination.set_ids(&[0]);
        self.source.start(pieces.source_kind, 0..1, None);
        self.bytes = check_size(self.destination.start(pieces.destination_kind, 0..1, None))?;
        (self.runs, self.has_ids) = (self.source.strips.len(), false);
        Ok(())
    }

    fn clear_strips(&mut self) {
        self.source.strips.clear();
        self.destination.strips.clear();
    }

    #[inline(always)]
    fn push_strips(&mut self, from: Strip, to: Strip, may_merge: bool) {
        match self.source.strips.last_mut().zip(self.destination.strips.last_mut()) {
            Some((last_from, last_to))
                if may_merge
                    && last_from.runs_into(&from)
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
    fn count_runs(&self) -> usize {
        let (from, to) = (&self.source, &self.destination);
        let is_dense = |strip: &Strip| from.rows == 1 && strip.len == strip.stride;
        let dense = from.strips.iter().zip(&to.strips).filter(|(from, to)| is_dense(from) && is_dense(to)).count();
        let follows = |(from, to): &(&[u32], &[u32])| from[0] + 1 == from[1] && to[0] + 1 == to[1];
        let merges = if dense == 0 { 0 } else { from.ids.windows(2).zip(to.ids.windows(2)).filter(follows).count() };
        from.strips.len() * from.ids.len() * from.rows - dense * merges
    }

    /// The owner's side of a lease, with the ids of each group.
    pub(crate) fn offer(&mut self, cache: &KvCache, groups: &[&[u32]]) -> Result<()> {
        if groups.len() > MAX_GROUPS {
            return Err(Error::limit(ErrorKind::InvalidArgument, "the limit of groups", groups.len(), MAX_GROUPS));
        }
        self.source.ids.clear();
        self.group_ends.clear();
        for (ids, group) in groups.iter().zip(0..) {
            let end = self.source.ids.len() + ids.len();
            if end > MAX_ENTRIES {
                return Err(Error::limit(ErrorKind::TooLarge, "the limit of blocks in one offer", end, MAX_ENTRIES));
            }
            check_ids(cache, group, ids)?;
            self.source.ids.extend_from_slice(ids);
            self.group_ends.push(end);
        }
        self.cache = Some(cache.clone());
        Ok(())
    }

    /// The reader's side of a lease.
    pub(crate) fn pull(&mut self, cache: &KvCache, blocks: &Blocks<'_>, seen: &mut BlockSet) -> Result<()> {
        let regions = blocks.check_destination(cache, seen)?;
        let (owners_rows, own_rows) = blocks.slice.map(|slice| (slice.source, slice.destination)).unzip();
        let block_bytes: usize = regions.iter().map(|region| copied_bytes(region, own_rows)).sum();
        self.bytes = check_size(block_bytes.saturating_mul(blocks.source_ids.len()))?;
        self.terms = PullTerms {
            fingerprint: cache.fingerprint(),
            shape_hash: shape_hash(regions, own_rows),
            group: blocks.group,
            layers: blocks.layers.clone(),
            rows: owners_rows,
            blocks_needed: blocks.source_ids.iter().max().map_or(0, |&last| last as usize + 1),
        };
        self.positions.extend_from_slice(blocks.source_ids);
        self.destination.set_ids(blocks.destination_ids);
        (self.cache, self.own_rows) = (Some(cache.clone()), own_rows);
        Ok(())
    }

    /// Of a pull: makes the destination these layers of these blocks, and returns their size.
    pub(crate) fn select_round(&mut self, layers: Range<u32>, blocks: Range<usize>) -> usize {
        let Some(cache) = &self.cache else { return 0 };
        Self::select_side(&mut self.destination, cache, cache.regions(self.terms.group, layers), blocks, self.own_rows)
    }

    /// Of an offer: checks a reader's terms, and returns the ids that its positions refer to.
    pub(crate) fn accept(&self, terms: &PullTerms) -> Result<(&KvCache, &[u32]), ErrorKind> {
        let cache = self.cache.as_ref().ok_or(ErrorKind::Stale)?;
        let regions = select(cache, terms.group, terms.layers.clone(), terms.rows).map_err(|_| ErrorKind::Mismatch)?;
        if terms.fingerprint != cache.fingerprint() || terms.shape_hash != shape_hash(regions, terms.rows) {
            return Err(ErrorKind::Mismatch);
        }
        let end_of = |groups: usize| self.group_ends.iter().take(groups).next_back().copied().unwrap_or(0);
        let ids = &self.source.ids[end_of(terms.group as usize)..end_of(terms.group as usize + 1)];
        if terms.blocks_needed > ids.len() { Err(ErrorKind::InvalidArgument) } else { Ok((cache, ids)) }
    }

    /// Makes the source these layers of the blocks whose ids it has been given, on terms that were
    /// accepted, and returns their size.
    pub(crate) fn select_offered(
        &mut self,
        cache: &KvCache,
        terms: &PullTerms,
        layers: Range<u32>,
    ) -> Result<usize, ErrorKind> {
        let regions =
            cache.regions(terms.group, layers.start.max(terms.layers.start)..layers.end.min(terms.layers.end));
        let blocks = 0..self.source.ids.len();
        check_size(Self::select_side(&mut self.source, cache, regions, blocks, terms.rows))
            .map_err(|error| error.kind())
    }

    /// No strips are merged, since the other process must see the same order of bytes.
    fn select_side(
        side: &mut BlockCursor,
        cache: &KvCache,
        regions: &[KvRegion],
        blocks: Range<usize>,
        rows: Option<Rows>,
    ) -> usize {
        side.strips.clear();
        side.strips.extend(regions.iter().map(|region| Strip::of(region, rows)));
        side.start(cache.memory_kind(), blocks, rows)
    }

    /// The kinds of memory that a copy goes from and to.
    pub(crate) fn kinds(&self) -> (MemoryKind, MemoryKind) {
        (self.source.kind, self.destination.kind)
    }
}
