//! What an offer or a pull covers, and the part of it that one round moves.

use std::ops::Range;

use super::cursor::Strip;
use super::layout::{KvRegion, MAX_GROUPS};
use super::pairing::{Units, pair};
use super::selection::{MAX_ENTRIES, check_ids, check_size, copied_bytes, select, shape_hash};
use super::{BlockCursor, BlockSet, Blocks, KvCache, MemoryKind, Rows, Slice};
use crate::error::{Error, ErrorKind, Result};

/// A round has more units than this only if one block does.
const MAX_ROUND_UNITS: usize = 1 << 16;

/// What a reader asks of an offer, apart from the blocks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PullTerms {
    pub(crate) fingerprint: u64,
    pub(crate) group: u32,
    pub(crate) layers: Range<u32>,
    /// The rows of the owner's pieces.
    pub(crate) rows: Option<Rows>,
    /// One more than the last position in the offer that is read.
    pub(crate) blocks_needed: usize,
}

/// One side of a lease.
#[derive(Default)]
pub(crate) struct LeaseSide {
    pub(crate) cache: Option<KvCache>,
    /// The blocks that are offered, or that are pulled into.
    ids: Vec<u32>,
    /// Of an offer: where each group's ids end.
    group_ends: Vec<usize>,
    /// Of a pull: the position in the offer for each of its blocks.
    pub(crate) positions: Vec<u32>,
    pub(crate) terms: PullTerms,
    own_rows: Option<Rows>,
}

impl LeaseSide {
    pub(super) fn with_capacity(entries: usize) -> Self {
        Self { ids: Vec::with_capacity(entries), positions: Vec::with_capacity(entries), ..Self::default() }
    }

    pub(super) fn shrink_to(&mut self, entries: usize) {
        self.cache = None;
        for list in [&mut self.ids, &mut self.positions] {
            list.clear();
            list.shrink_to(entries);
        }
    }

    /// # Panics
    /// Unless this has been made an offer or a pull.
    pub(crate) fn cache(&self) -> &KvCache {
        self.cache.as_ref().expect("a lease has a cache")
    }
}

/// The owner's side.
impl LeaseSide {
    /// `groups` has the ids of each group.
    pub(crate) fn offer(&mut self, cache: &KvCache, groups: &[&[u32]]) -> Result<()> {
        if groups.len() > MAX_GROUPS {
            return Err(Error::limit(ErrorKind::InvalidArgument, "the limit of groups", groups.len(), MAX_GROUPS));
        }
        self.ids.clear();
        self.group_ends.clear();
        for (ids, group) in groups.iter().zip(0..) {
            let end = self.ids.len() + ids.len();
            if end > MAX_ENTRIES {
                return Err(Error::limit(ErrorKind::TooLarge, "the limit of blocks in one offer", end, MAX_ENTRIES));
            }
            check_ids(cache, group, ids)?;
            self.ids.extend_from_slice(ids);
            self.group_ends.push(end);
        }
        self.cache = Some(cache.clone());
        Ok(())
    }

    /// The ids that a group's positions refer to.
    pub(crate) fn offered(&self, group: u32) -> &[u32] {
        let end_of = |groups: usize| self.group_ends.iter().take(groups).next_back().copied().unwrap_or(0);
        &self.ids[end_of(group as usize)..end_of(group as usize + 1)]
    }

    /// Checks a reader's terms and its regions in all their layers, and gives `source` the strips of `layers`.
    pub(crate) fn accept(
        &self,
        terms: &PullTerms,
        readers_regions: &[KvRegion],
        layers: Range<u32>,
        source: &mut BlockCursor,
    ) -> Result<Units> {
        let cache = self.cache();
        cache.check_fingerprint_is(terms.fingerprint)?;
        let slice = terms.rows.map(|rows| Slice { source: rows, ..Slice::new(rows.count, rows.row_bytes) });
        source.strips.clear();
        let units =
            pair(cache.regions(terms.group, terms.layers.clone()), readers_regions, slice, |layer, strip, _| {
                source.strips.extend(layers.contains(&layer).then_some(strip));
            })?;
        check_unit_ids(cache.block_count(terms.group), units.source)?;
        let positions = (self.offered(terms.group).len() * units.source as usize).div_ceil(units.destination as usize);
        if terms.blocks_needed > positions {
            let text = format!(
                "position {} is past the last block of the offer, which has {positions}",
                terms.blocks_needed - 1
            );
            return Err(Error::invalid(text));
        }
        Ok(units)
    }

    /// Starts `source`, whose strips have been accepted, on the first of `positions`: one at least, and no more than
    /// have `max_bytes`. Returns how many those are, and their size.
    pub(crate) fn select_offered(
        &self,
        (group, units): (u32, Units),
        positions: impl Iterator<Item = usize>,
        max_bytes: usize,
        source: &mut BlockCursor,
    ) -> Result<(usize, usize), ErrorKind> {
        let (offered, per_block) = (self.offered(group), units.source as usize);
        let max_units = (max_bytes / source.bytes_per_id().max(1)).min(MAX_ROUND_UNITS);
        let mut taken = 0;
        source.ids.clear();
        for position in positions.take((max_units / units.destination as usize).max(1)) {
            let covered = Some(units_at(position, units, offered.len())).filter(|covered| !covered.is_empty());
            let id_of = |unit: usize| offered[unit / per_block] * units.source + (unit % per_block) as u32;
            source.ids.extend(covered.ok_or(ErrorKind::Protocol)?.map(id_of));
            taken += 1;
        }
        let bytes = check_size(source.start(self.cache().memory_kind(), units.source)).map_err(|error| error.kind())?;
        Ok((taken, bytes))
    }

    /// As `accept`, for a reader of the first release, which sends only a hash of its regions' sizes.
    pub(crate) fn accept_by_hash(
        &self,
        (terms, hash): (&PullTerms, u64),
        layers: Range<u32>,
        source: &mut BlockCursor,
    ) -> Result<Units, ErrorKind> {
        let cache = self.cache();
        let regions = select(cache, terms.group, terms.layers.clone(), terms.rows).map_err(|_| ErrorKind::Mismatch)?;
        if terms.fingerprint != cache.fingerprint() || hash != shape_hash(regions, terms.rows) {
            return Err(ErrorKind::Mismatch);
        }
        set_whole_strips(source, regions.iter().filter(|region| layers.contains(&region.layer)), terms.rows);
        if terms.blocks_needed > self.offered(terms.group).len() {
            Err(ErrorKind::InvalidArgument)
        } else {
            Ok(Units::WHOLE)
        }
    }
}

/// The reader's side.
impl LeaseSide {
    /// The source ids of `blocks` are positions in the offer. Returns the size of the blocks that are pulled into.
    pub(crate) fn pull(&mut self, cache: &KvCache, blocks: &Blocks<'_>, seen: &mut BlockSet) -> Result<usize> {
        let regions = blocks.check_destination(cache, seen)?;
        let (owners_rows, own_rows) = blocks.slice.map(|slice| (slice.source, slice.destination)).unzip();
        let block_bytes: usize = regions.iter().map(|region| copied_bytes(region, own_rows)).sum();
        self.terms = PullTerms {
            fingerprint: cache.fingerprint(),
            group: blocks.group,
            layers: blocks.layers.clone(),
            rows: owners_rows,
            blocks_needed: blocks.source_ids.iter().max().map_or(0, |&last| last as usize + 1),
        };
        blocks.source_ids.clone_into(&mut self.positions);
        blocks.destination_ids.clone_into(&mut self.ids);
        (self.cache, self.own_rows) = (Some(cache.clone()), own_rows);
        check_size(block_bytes.saturating_mul(self.ids.len()))
    }

    /// The regions that the pull writes.
    pub(crate) fn regions(&self) -> &[KvRegion] {
        self.cache().regions(self.terms.group, self.terms.layers.clone())
    }

    /// The first layer from `start` on that the pull wants.
    pub(crate) fn next_layer(&self, start: u32) -> Option<u32> {
        let layers = start.max(self.terms.layers.start)..self.terms.layers.end;
        self.cache().regions(self.terms.group, layers).first().map(|region| region.layer)
    }

    /// Gives both cursors their strips, from the owner's regions in these layers. Starts `destination` on these of the
    /// pull's blocks, as far as an offer of `offered_blocks` covers them, and returns their size.
    pub(crate) fn select_round(
        &self,
        (layers, blocks): (Range<u32>, Range<usize>),
        (owners_regions, offered_blocks): (&[KvRegion], usize),
        [source, destination]: [&mut BlockCursor; 2],
    ) -> Result<(Units, usize)> {
        let (cache, group) = (self.cache(), self.terms.group);
        let slice = self.terms.rows.zip(self.own_rows).map(|(source, destination)| Slice { source, destination });
        source.strips.clear();
        destination.strips.clear();
        let units = pair(owners_regions, cache.regions(group, layers), slice, |_, from, to| {
            source.strips.push(from);
            destination.strips.push(to);
        })?;
        check_unit_ids(cache.block_count(group), units.destination)?;
        destination.ids.clear();
        for (&position, &id) in self.positions[blocks.clone()].iter().zip(&self.ids[blocks]) {
            let covered = units_at(position as usize, units, offered_blocks).len() as u32;
            if covered == 0 {
                return Err(ErrorKind::Protocol.into());
            }
            destination.ids.extend((0..covered).map(|unit| id * units.destination + unit));
        }
        Ok((units, destination.start(cache.memory_kind(), units.destination)))
    }

    /// What an owner of the first release compares with its own regions.
    pub(crate) fn shape_hash(&self) -> u64 {
        shape_hash(self.regions(), self.own_rows)
    }

    /// As `select_round`, with such an owner, whose regions have the sizes of ours.
    pub(crate) fn select_round_alike(
        &self,
        layers: Range<u32>,
        blocks: Range<usize>,
        destination: &mut BlockCursor,
    ) -> usize {
        set_whole_strips(destination, self.cache().regions(self.terms.group, layers).iter(), self.own_rows);
        self.ids[blocks].clone_into(&mut destination.ids);
        destination.start(self.cache().memory_kind(), 1)
    }

    pub(crate) fn memory_kind(&self) -> MemoryKind {
        self.cache().memory_kind()
    }
}

/// No strips are merged, since the other process must see the same order of bytes.
fn set_whole_strips<'a>(cursor: &mut BlockCursor, regions: impl Iterator<Item = &'a KvRegion>, rows: Option<Rows>) {
    cursor.strips.clear();
    cursor.strips.extend(regions.map(|region| Strip::of(region, rows)));
}

/// The units of an offer that make up the reader's block at this position. The last block may lack some.
fn units_at(position: usize, units: Units, offered_blocks: usize) -> Range<usize> {
    let first = position * units.destination as usize;
    first..(first + units.destination as usize).min(offered_blocks * units.source as usize)
}

/// Units are numbered through a cache, in 32 bits.
fn check_unit_ids(block_count: usize, units: u32) -> Result<()> {
    let (count, limit) = (block_count * units as usize, u32::MAX as usize);
    if count > limit {
        Err(Error::limit(ErrorKind::TooLarge, "the limit of parts of blocks in a cache", count, limit))
    } else {
        Ok(())
    }
}
