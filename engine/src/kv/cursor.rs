//! One side of a scattered copy, as a sequence of bytes that a cursor walks.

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

    /// Writes where the next pieces of `len` bytes start, and returns how many it has found, which is one at least.
    /// `len` is at most what `peek` gave, and `addresses` is not empty.
    fn peek_pieces(&self, len: usize, addresses: &mut [usize]) -> usize;

    /// Moves on by as many of those pieces, which is one at least.
    fn consume_pieces(&mut self, len: usize, count: usize);

    /// About how much of a KV cache the cursor covers from its start. A window or a buffer is no cache.
    fn cache_bytes(&self) -> usize {
        0
    }

    /// How far a copy engine may go from here in one range.
    fn max_run_bytes(&self) -> usize {
        usize::MAX
    }
}

impl RangeCursor for Span {
    #[inline]
    fn peek(&self) -> Option<(usize, usize)> {
        (self.len > 0).then_some((self.address, self.len))
    }

    #[inline]
    fn consume(&mut self, len: usize) {
        (self.address, self.len) = (self.address + len, self.len - len);
    }

    #[inline]
    fn peek_pieces(&self, len: usize, addresses: &mut [usize]) -> usize {
        fill(addresses, (0..self.len / len).map(|piece| self.address + piece * len))
    }

    #[inline]
    fn consume_pieces(&mut self, len: usize, count: usize) {
        self.consume(len * count);
    }
}

/// Returns how many values there was room for.
#[inline]
fn fill(addresses: &mut [usize], values: impl Iterator<Item = usize>) -> usize {
    addresses.iter_mut().zip(values).fold(0, |count, (address, value)| {
        *address = value;
        count + 1
    })
}

/// The next range that is contiguous on both sides, as `[from, to, len]`.
#[inline]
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

/// The same bytes of every block: a region, a part of one, or several that are neighbours.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strip {
    pub(crate) base: usize,
    pub(crate) stride: usize,
    /// Of one row.
    pub(crate) len: usize,
    pub(crate) rows: u32,
    /// Zero with one row.
    pub(crate) pitch: u32,
    /// From one unit of a block to the next, if blocks are copied in units.
    pub(crate) unit_bytes: u32,
}

impl Strip {
    #[inline]
    pub(super) fn whole(base: usize, stride: usize, len: usize) -> Self {
        Self { base, stride, len, rows: 1, pitch: 0, unit_bytes: 0 }
    }

    /// The rows lie within the region's pieces.
    #[inline]
    pub(super) fn of(region: &KvRegion, rows: Option<Rows>) -> Self {
        let Some(rows) = rows else { return Self::whole(region.base, region.block_stride, region.piece_bytes) };
        let pitch = if rows.count > 1 { rows.pitch as u32 } else { 0 };
        Self {
            rows: rows.count as u32,
            pitch,
            ..Self::whole(region.base + rows.offset, region.block_stride, rows.row_bytes)
        }
    }

    /// Whether `next` carries on where this ends, in every block.
    #[inline]
    pub(super) fn runs_into(&self, next: &Self) -> bool {
        self.base + self.len == next.base && self.stride == next.stride && (self.rows, next.rows) == (1, 1)
    }

    /// It saturates, since a peer may have described the strip.
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.len.saturating_mul(self.rows as usize)
    }

    /// What strips must have in common for one launch of the kernel.
    #[inline]
    pub(crate) fn cut(&self) -> (usize, u32, u32) {
        (if self.rows > 1 { self.len } else { 0 }, self.pitch, self.unit_bytes)
    }
}

/// Every row of every block of every strip, in that order from the inside out. The general form
/// has a strip for each piece, and the one block 0.
#[derive(Default)]
pub(crate) struct BlockCursor {
    pub(crate) kind: MemoryKind,
    pub(crate) strips: Vec<Strip>,
    pub(crate) ids: Vec<u32>,
    /// With more than one, an id is that of a block times this, plus a unit of the block.
    pub(crate) units: u32,
    /// The first address and the length of the parts that its memory was pinned in. The driver refuses a
    /// range that spans two.
    pub(super) parts: Option<(usize, usize)>,
    cursor: Position,
}

#[derive(Clone, Copy, Default)]
struct Position {
    strip: usize,
    block: usize,
    row: usize,
    rows: usize,
    address: usize,
    /// Zero at the end.
    left: usize,
}

/// What changes from one piece to the next.
enum Axis {
    Offset,
    Row,
    /// And after the last block the strip, for as long as the strips are alike.
    Block,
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
    #[inline]
    pub(crate) fn start(&mut self, kind: MemoryKind, units: u32) -> usize {
        (self.kind, self.units, self.parts, self.cursor) = (kind, units, None, Position::default());
        if !self.ids.is_empty() {
            self.load();
        }
        self.bytes_per_id().saturating_mul(self.ids.len())
    }

    #[inline]
    pub(crate) fn bytes_per_id(&self) -> usize {
        self.strips.iter().fold(0, |sum, strip| sum.saturating_add(strip.bytes()))
    }

    /// Where the first row of an id lies in a strip.
    #[inline]
    fn address_of(&self, strip: &Strip, id: u32) -> usize {
        let (block, unit) = if self.units > 1 { (id / self.units, id % self.units) } else { (id, 0) };
        strip.base + block as usize * strip.stride + unit as usize * strip.unit_bytes as usize
    }

    /// What differs between the pieces of `len` bytes that come next.
    #[inline]
    fn axis_of(&self, len: usize) -> Axis {
        match self.cursor {
            Position { left, strip, .. } if left != len || self.strips[strip].len != len => Axis::Offset,
            Position { rows: 2.., .. } => Axis::Row,
            _ => Axis::Block,
        }
    }

    #[inline]
    fn load(&mut self) {
        if let Some(strip) = self.strips.get(self.cursor.strip) {
            let first_row = self.address_of(strip, self.ids[self.cursor.block]);
            self.cursor.address = first_row + self.cursor.row * strip.pitch as usize;
            (self.cursor.left, self.cursor.rows) = (strip.len, strip.rows as usize);
        }
    }

    /// For each strip, the memory from its first block to the end of its last.
    pub(crate) fn extents(&self) -> impl Iterator<Item = Span> {
        let blocks = || self.ids.iter().map(|&id| (id / self.units) as usize);
        let (first, last) = (blocks().min().unwrap_or(0), blocks().max().unwrap_or(0));
        self.strips.iter().map(move |strip| {
            let last_unit = (self.units as usize - 1) * strip.unit_bytes as usize;
            let last_row = (strip.rows as usize - 1) * strip.pitch as usize;
            Span {
                address: strip.base + first * strip.stride,
                len: (last - first) * strip.stride + last_unit + last_row + strip.len,
                on_gpu: self.kind == MemoryKind::Gpu,
            }
        })
    }

    pub(crate) fn mean_piece_bytes(&self) -> usize {
        self.strips.iter().fold(0, |sum: usize, strip| sum.saturating_add(strip.len)) / self.strips.len().max(1)
    }
}

/// As a peer of the first release hears of it, for which all strips have the same rows.
impl BlockCursor {
    /// The base, stride and length of each.
    pub(crate) fn strips(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        self.strips.iter().map(|strip| (strip.base, strip.stride, strip.len))
    }

    /// Their count and pitch.
    pub(crate) fn rows(&self) -> (usize, usize) {
        self.strips.first().map_or((1, 0), |strip| (strip.rows as usize, strip.pitch as usize))
    }

    /// Starts on what another process has described, and returns its size. None if an address would overflow.
    pub(crate) fn describe(
        &mut self,
        strips: impl Iterator<Item = (usize, usize, usize)>,
        ids: impl Iterator<Item = u32>,
        (rows, pitch): (usize, usize),
    ) -> Option<usize> {
        self.cursor = Position::default();
        let last_row = rows.checked_sub(1)?.checked_mul(pitch)?;
        let (rows, pitch) = (rows.try_into().ok()?, pitch.try_into().ok()?);
        self.strips.clear();
        self.strips.extend(strips.map(|(base, stride, len)| Strip { rows, pitch, ..Strip::whole(base, stride, len) }));
        self.ids.clear();
        self.ids.extend(ids);
        let last_id = *self.ids.iter().max()? as usize;
        for strip in &self.strips {
            [strip.base, last_row, strip.len]
                .into_iter()
                .try_fold(last_id.checked_mul(strip.stride)?, usize::checked_add)?;
        }
        Some(self.start(self.kind, 1))
    }
}

impl RangeCursor for BlockCursor {
    #[inline]
    fn cache_bytes(&self) -> usize {
        self.strips.first().map_or(0, |strip| strip.len.saturating_mul(self.strips.len() * self.ids.len()))
    }

    #[inline]
    fn max_run_bytes(&self) -> usize {
        self.parts.map_or(usize::MAX, |(base, len)| len - self.cursor.address.wrapping_sub(base) % len)
    }

    #[inline]
    fn peek(&self) -> Option<(usize, usize)> {
        (self.cursor.left > 0).then_some((self.cursor.address, self.cursor.left))
    }

    #[inline]
    fn consume(&mut self, len: usize) {
        let cursor = &mut self.cursor;
        (cursor.address, cursor.left) = (cursor.address + len, cursor.left - len);
        if cursor.left > 0 {
            return;
        }
        cursor.row += 1;
        if cursor.row == cursor.rows {
            (cursor.row, cursor.block) = (0, cursor.block + 1);
            if cursor.block == self.ids.len() {
                (cursor.block, cursor.strip) = (0, cursor.strip + 1);
            }
        }
        self.load();
    }

    #[inline]
    fn peek_pieces(&self, len: usize, addresses: &mut [usize]) -> usize {
        let Position { strip, block, row, rows, address, left } = self.cursor;
        let (later_strips, strip) = (&self.strips[strip..], &self.strips[strip]);
        match self.axis_of(len) {
            Axis::Offset => Span { address, len: left, on_gpu: false }.peek_pieces(len, addresses),
            Axis::Row => fill(addresses, (0..rows - row).map(|row| address + row * strip.pitch as usize)),
            Axis::Block => {
                let (mut count, mut ids) = (0, &self.ids[block..]);
                for strip in later_strips.iter().take_while(|strip| (strip.len, strip.rows) == (len, 1)) {
                    count += fill(&mut addresses[count..], ids.iter().map(|&id| self.address_of(strip, id)));
                    if count == addresses.len() {
                        break;
                    }
                    ids = &self.ids;
                }
                count
            }
        }
    }

    #[inline]
    fn consume_pieces(&mut self, len: usize, count: usize) {
        match self.axis_of(len) {
            Axis::Offset => return self.consume(len * count),
            Axis::Row => self.cursor.row += count - 1,
            Axis::Block => {
                let (last, blocks) = (self.cursor.block + count - 1, self.ids.len());
                (self.cursor.strip, self.cursor.block) = (self.cursor.strip + last / blocks, last % blocks);
            }
        }
        self.consume(len);
    }
}

/// Walks a cursor's pieces with the strips inside the blocks. A cursor keeps to one order from its start.
pub(crate) struct BlockMajor<'a>(pub(crate) &'a mut BlockCursor);

impl RangeCursor for BlockMajor<'_> {
    fn max_run_bytes(&self) -> usize {
        self.0.max_run_bytes()
    }

    fn peek(&self) -> Option<(usize, usize)> {
        self.0.peek()
    }

    fn consume(&mut self, len: usize) {
        let BlockCursor { strips, ids, cursor, .. } = &mut *self.0;
        if len < cursor.left || cursor.row + 1 < cursor.rows {
            return self.0.consume(len);
        }
        (cursor.left, cursor.row, cursor.strip) = (0, 0, cursor.strip + 1);
        if cursor.strip == strips.len() && cursor.block + 1 < ids.len() {
            (cursor.strip, cursor.block) = (0, cursor.block + 1);
        }
        self.0.load();
    }

    fn peek_pieces(&self, _len: usize, addresses: &mut [usize]) -> usize {
        addresses[0] = self.0.cursor.address;
        1
    }

    fn consume_pieces(&mut self, len: usize, _count: usize) {
        self.consume(len);
    }
}

/// How many runs `next_run` gives at most, for `pieces` that would merge into `merged` with no limit.
pub(crate) fn max_runs(merged: usize, pieces: usize) -> usize {
    merged + pieces / MAX_MERGES
}
