//! What a caller asks to have copied, and the checks that come before any byte moves.

use std::ops::Range;

use super::layout::KvRegion;
use super::{KvCache, MemoryKind};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::random::mix;

/// The most blocks, or pieces of the general form, in one call.
pub(super) const MAX_ENTRIES: usize = 1 << 26;

/// No one copy moves more, which keeps every count of bytes and items in range.
const MAX_COPY_BYTES: usize = 1 << 40;

/// The same rows of every piece: some heads of each token, for caches whose tensor-parallel
/// sizes differ.
///
/// For pieces ordered `[token, head, dim]`, a row is the wanted heads of one token and the pitch
/// is all its heads. For `[head, token, dim]`, they are one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Slice {
    pub(crate) source: Rows,
    pub(crate) destination: Rows,
}

/// One side of a slice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rows {
    pub(crate) count: usize,
    pub(crate) row_bytes: usize,
    pub(crate) offset: usize,
    pub(crate) pitch: usize,
}

impl Slice {
    /// `rows` rows of `row_bytes` each, which lie back to back at the start of a piece unless said
    /// otherwise.
    pub fn new(rows: usize, row_bytes: usize) -> Self {
        let packed = Rows { count: rows, row_bytes, offset: 0, pitch: row_bytes };
        Self { source: packed, destination: packed }
    }

    /// Where the first row starts in a source piece, and how far each row is from the last.
    pub fn source(self, offset: usize, pitch: usize) -> Self {
        Self { source: Rows { offset, pitch, ..self.source }, ..self }
    }

    /// The same for a destination piece.
    pub fn destination(self, offset: usize, pitch: usize) -> Self {
        Self { destination: Rows { offset, pitch, ..self.destination }, ..self }
    }
}

impl Rows {
    pub(super) fn check_within(&self, piece_bytes: usize) -> Result<()> {
        if self.count == 0 || self.row_bytes == 0 || (self.count > 1 && self.pitch < self.row_bytes) {
            return Err(Error::fixed(ErrorKind::InvalidArgument, "the slice is empty, or its rows overlap"));
        }
        let end =
            (self.count - 1).saturating_mul(self.pitch).saturating_add(self.offset).saturating_add(self.row_bytes);
        if end > piece_bytes {
            return Err(Error::limit(
                ErrorKind::Mismatch,
                "the length of a piece that the slice is cut from",
                end,
                piece_bytes,
            ));
        }
        Ok(())
    }
}

/// Which blocks to copy where, and what of them.
#[derive(Clone, Debug)]
#[must_use]
pub struct Blocks<'a> {
    pub(crate) source_ids: &'a [u32],
    pub(crate) destination_ids: &'a [u32],
    pub(crate) group: u32,
    pub(crate) layers: Range<u32>,
    pub(crate) slice: Option<Slice>,
}

impl<'a> Blocks<'a> {
    /// Each source block to the destination block beside it: whole, in every layer of group 0.
    /// For a [`pull`](crate::Lane::pull), a source id is a position in the offer's list of blocks.
    pub fn new(source_ids: &'a [u32], destination_ids: &'a [u32]) -> Self {
        Self { source_ids, destination_ids, group: 0, layers: 0..u32::MAX, slice: None }
    }

    /// The group whose ids these are.
    pub fn group(self, group: u32) -> Self {
        Self { group, ..self }
    }

    /// Only the group's layers in this range, of which there must be one at least.
    pub fn layers(self, layers: Range<u32>) -> Self {
        Self { layers, ..self }
    }

    /// Only this part of each piece.
    pub fn slice(self, slice: Slice) -> Self {
        Self { slice: Some(slice), ..self }
    }

    /// Checks the destination's side, and returns its regions.
    pub(super) fn check_destination<'c>(&self, cache: &'c KvCache, seen: &mut BlockSet) -> Result<&'c [KvRegion]> {
        check_same_count("the number of source blocks", self.destination_ids.len(), self.source_ids.len())?;
        let regions = select(cache, self.group, self.layers.clone(), self.slice.map(|slice| slice.destination))?;
        check_ids(cache, self.group, self.destination_ids)?;
        match seen.find_clash(self.destination_ids, &[], cache.block_count(self.group)) {
            Some(id) => Err(Error::invalid(format!("destination block {id} is given twice"))),
            None => Ok(regions),
        }
    }
}

/// The general form: any pieces of memory.
#[derive(Clone, Copy, Debug)]
pub struct Pieces<'a> {
    /// Where each piece comes from.
    pub sources: &'a [*const u8],
    /// Where it goes.
    pub destinations: &'a [*mut u8],
    /// Its length in bytes.
    pub lengths: &'a [usize],
    /// What all the sources lie in.
    pub source_kind: MemoryKind,
    /// What all the destinations lie in.
    pub destination_kind: MemoryKind,
}

pub(super) fn check_size(bytes: usize) -> Result<usize> {
    if bytes > MAX_COPY_BYTES {
        return Err(Error::limit(ErrorKind::TooLarge, "the limit of one copy", bytes, MAX_COPY_BYTES));
    }
    Ok(bytes)
}

pub(super) fn check_same_count(name: &'static str, count: usize, other: usize) -> Result<()> {
    if count > MAX_ENTRIES {
        return Err(Error::limit(ErrorKind::TooLarge, "the limit of blocks or pieces in one call", count, MAX_ENTRIES));
    }
    if count == other { Ok(()) } else { Err(Error::limit(ErrorKind::Mismatch, name, count, other)) }
}

/// A cache's regions in a group and a range of layers, if it has some and the rows lie in each.
pub(super) fn select(cache: &KvCache, group: u32, layers: Range<u32>, rows: Option<Rows>) -> Result<&[KvRegion]> {
    let regions = cache.regions(group, layers.clone());
    if regions.is_empty() {
        return Err(Error::invalid(format!("the cache has no region of group {group} in the layers {layers:?}")));
    }
    if let Some(rows) = rows {
        regions.iter().try_for_each(|region| rows.check_within(region.piece_bytes))?;
    }
    Ok(regions)
}

pub(super) fn check_ids(cache: &KvCache, group: u32, ids: &[u32]) -> Result<()> {
    let count = cache.block_count(group);
    match ids.iter().copied().reduce(u32::max) {
        Some(id) if id as usize >= count => {
            Err(Error::invalid(format!("block {id} is out of range: group {group} of the cache has {count} blocks")))
        }
        _ => Ok(()),
    }
}

/// How many bytes of a region's piece are copied.
#[inline]
pub(super) fn copied_bytes(region: &KvRegion, rows: Option<Rows>) -> usize {
    rows.map_or(region.piece_bytes, |rows| rows.count * rows.row_bytes)
}

/// Stands for what two caches in different processes must have in common: the layer of each
/// region, and the bytes copied of it.
pub(super) fn shape_hash(regions: &[KvRegion], rows: Option<Rows>) -> u64 {
    regions
        .iter()
        .fold(1, |hash, region| mix(hash ^ (u64::from(region.layer) << 32 | copied_bytes(region, rows) as u64)))
}

/// A bit for each block id, all clear between uses.
#[derive(Default)]
pub(crate) struct BlockSet(Vec<u64>);

impl BlockSet {
    /// Makes room ahead of the first copy.
    pub(crate) fn reserve_for(&mut self, cache: &KvCache) {
        let groups = 0..super::layout::MAX_GROUPS as u32;
        self.grow(groups.map(|group| cache.block_count(group)).max().unwrap_or(0));
    }

    fn grow(&mut self, block_count: usize) {
        self.0.resize(self.0.len().max(block_count.div_ceil(64)), 0);
    }

    /// An id that is in `written` twice, or in both lists. The written ids are below `block_count`.
    pub(super) fn find_clash(&mut self, written: &[u32], read: &[u32], block_count: usize) -> Option<u32> {
        self.grow(block_count);
        let place = |id: u32| (id as usize / 64, 1 << (id % 64));
        let repeated = written.iter().copied().find(|&id| {
            let (word, bit) = place(id);
            let was_set = self.0[word] & bit != 0;
            self.0[word] |= bit;
            was_set
        });
        let is_written = |&id: &u32| self.0.get(place(id).0).is_some_and(|word| word & place(id).1 != 0);
        let clash = repeated.or_else(|| read.iter().copied().find(is_written));
        written.iter().for_each(|&id| self.0[place(id).0] = 0);
        clash
    }
}
