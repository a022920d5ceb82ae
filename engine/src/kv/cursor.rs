//! One side of a scattered copy, as a sequence of bytes that a cursor walks.

use std::ops::Range;

use super::layout::KvRegion;
use super::{MemoryKind, Rows};
use crate::memory::Span;

/// How many pieces one run merges at most, which bounds the time of a step.
const MAX_MERGES: usize = 1 << 14;

/// A cursor over ranges of memory.
pub(crate) trait RangeCursor {
    /// The address and length of what is left of the current range.
    fn peek(&self) -> Option<(usize, usize)>;

    /// Moves on by at most the length that `peek` gave.
    fn consume(&mut self, len: usize);

    /// About how much of a KV cache the cursor covers from its start. A window or a buffer is no cache.
    fn cache_bytes(&self) -> usize {
        0
    }
}

impl RangeCursor for Span {
    #[inline(always)]
    fn peek(&self) -> Option<(usize, usize)> {
        (self.len > 0).then_some((self.address, self.len))
    }

    #[inline(always)]
    fn consume(&mut self, len: usize) {
        (self.address, self.len) = (self.address + len, self.len - len);
    }
}

/// The next range that is contiguous on both sides, as `[from, to, len]`.
#[inline(always)]
pub(crate) fn next_run(
    from: &mut (impl RangeCursor + ?Sized),
    to: &mut (impl RangeCursor + ?Sized),
    max_len: usize,
) -> Option<[usize; 3]> {
    let (start_from, start_to, mut len) = (from.peek()?.0, to.peek()?.0, 0);
    for _ in 0..MAX_MERGES {
        let Some(((from_address, from_len), (to_address, to_len))) = from.peek().zip(to.peek()) else { break };
        let more = from_len.min(to_len).min(max_len - len);
        if more == 0 || from_address != start_from + len || to_address != start_to + len {
            break;
        }
        from.consume(more);
        to.consume(more);
        len += more;
    }
    (len > 0).then_some([start_from, start_to, len])
}

/// The same bytes of every block: a region, or several that are neighbours.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strip {
    pub(crate) base: usize,
    pub(crate) stride: usize,
    /// Of one row.
    pub(crate) len: usize,
}

impl Strip {
    #[inline]
    pub(super) fn of(region: &KvRegion, rows: Option<Rows>) -> Self {
        let (offset, len) = rows.map_or((0, region.piece_bytes), |rows| (rows.offset, rows.row_bytes));
        Self { base: region.base + offset, stride: region.block_stride, len }
    }

    /// Whether `next` carries on where this ends, in every block.
    #[inline]
    pub(super) fn runs_into(&self, next: &Self) -> bool {
        self.base + self.len == next.base && self.stride == next.stride
    }
}

/// Every row of every block of every strip, in that order from the inside out. The general form
/// has a strip for each piece, and the one block 0.
#[derive(Default)]
pub(crate) struct BlockCursor {
    pub(crate) kind: MemoryKind,
    pub(crate) strips: Vec<Strip>,
    pub(crate) ids: Vec<u32>,
    /// The ids that take part.
    pub(super) blocks: Range<usize>,
    pub(crate) rows: usize,
    pub(crate) pitch: usize,
    cursor: Position,
}

#[derive(Clone, Copy, Default)]
struct Position {
    strip: usize,
    block: usize,
    row: usize,
    address: usize,
    /// Zero at the end.
    left: usize,
}

impl BlockCursor {
    pub(super) fn with_capacity(entries: usize) -> Self {
        Self { strips: Vec::with_capacity(entries), ids: Vec::with_capacity(entries), ..Self::default() }
    }

    pub(super) fn shrink_to(&mut self, entries: usize) {
        self.strips.clear();
        self.ids.clear();
        self.strips.shrink_to(entries);
        self.ids.shrink_to(entries);
    }

    pub(super) fn set_ids(&mut self, ids: &[u32]) {
        self.ids.clear();
        self.ids.extend_from_slice(ids);
    }

    /// Puts the cursor at the start of the strips, and returns how many bytes they have.
    pub(super) fn start(&mut self, kind: MemoryKind, blocks: Range<usize>, rows: Option<Rows>) -> usize {
        (self.rows, self.pitch) = rows.filter(|rows| rows.count > 1).map_or((1, 0), |rows| (rows.count, rows.pitch));
        self.kind = kind;
        self.rewind(blocks)
    }

    #[inline]
    fn rewind(&mut self, blocks: Range<usize>) -> usize {
        self.cursor = Position { block: blocks.start, ..Position::default() };
        self.blocks = blocks;
        if !self.blocks.is_empty() {
            self.load();
        }
        self.row_bytes().saturating_mul(self.rows).saturating_mul(self.blocks.len())
    }

    /// It saturates, since a peer may have described the strips.
    #[inline]
    fn row_bytes(&self) -> usize {
        self.strips.iter().fold(0, |sum, strip| sum.saturating_add(strip.len))
    }

    #[inline(always)]
    fn load(&mut self) {
        if let Some(strip) = self.strips.get(self.cursor.strip) {
            self.cursor.address =
                strip.base + self.ids[self.cursor.block] as usize * strip.stride + self.cursor.row * self.pitch;
            self.cursor.left = strip.len;
        }
    }
}

/// As another process hears of it.
impl BlockCursor {
    /// The base, stride and length of each.
    pub(crate) fn strips(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        self.strips.iter().map(|strip| (strip.base, strip.stride, strip.len))
    }

    /// Their count and pitch.
    pub(crate) fn rows(&self) -> (usize, usize) {
        (self.rows, self.pitch)
    }

    /// Starts on what another process has described, and returns its size. None if an address would overflow.
    pub(crate) fn describe(
        &mut self,
        strips: impl Iterator<Item = (usize, usize, usize)>,
        ids: impl Iterator<Item = u32>,
        (rows, pitch): (usize, usize),
    ) -> Option<usize> {
        (self.rows, self.pitch, self.cursor) = (rows, pitch, Position::default());
        self.strips.clear();
        self.strips.extend(strips.map(|(base, stride, len)| Strip { base, stride, len }));
        self.ids.clear();
        self.ids.extend(ids);
        let (last_id, last_row) = (*self.ids.iter().max()? as usize, rows.checked_sub(1)?.checked_mul(pitch)?);
        for strip in &self.strips {
            [strip.base, last_row, strip.len]
                .into_iter()
                .try_fold(last_id.checked_mul(strip.stride)?, usize::checked_add)?;
        }
        Some(self.rewind(0..self.ids.len()))
    }

    /// For each strip, the memory from its first byte to its last.
    pub(crate) fn extents(&self) -> impl Iterator<Item = Span> {
        let ids = || self.ids[self.blocks.clone()].iter().map(|&id| id as usize);
        let (first_id, last_id) = (ids().min().unwrap_or(0), ids().max().unwrap_or(0));
        self.strips.iter().map(move |strip| Span {
            address: strip.base + first_id * strip.stride,
            len: (last_id - first_id) * strip.stride + (self.rows - 1) * self.pitch + strip.len,
            on_gpu: self.kind == MemoryKind::Gpu,
        })
    }

    pub(crate) fn mean_piece_bytes(&self) -> usize {
        self.row_bytes() / self.strips.len().max(1)
    }
}

impl RangeCursor for BlockCursor {
    #[inline]
    fn cache_bytes(&self) -> usize {
        self.strips.first().map_or(0, |strip| strip.len.saturating_mul(self.strips.len() * self.ids.len()))
    }

    #[inline(always)]
    fn peek(&self) -> Option<(usize, usize)> {
        (self.cursor.left > 0).then_some((self.cursor.address, self.cursor.left))
    }

    #[inline(always)]
    fn consume(&mut self, len: usize) {
        let cursor = &mut self.cursor;
        (cursor.address, cursor.left) = (cursor.address + len, cursor.left - len);
        if cursor.left > 0 {
            return;
        }
        cursor.row += 1;
        if cursor.row == self.rows {
            (cursor.row, cursor.block) = (0, cursor.block + 1);
            if cursor.block == self.blocks.end {
                (cursor.block, cursor.strip) = (self.blocks.start, cursor.strip + 1);
            }
        }
        self.load();
    }
}

/// How many runs `next_run` gives at most, for `pieces` that would merge into `merged` with no limit.
pub(crate) fn max_runs(merged: usize, pieces: usize) -> usize {
    merged + pieces / MAX_MERGES
}
