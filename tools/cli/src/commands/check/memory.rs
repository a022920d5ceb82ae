//! The memory that cases move, and the bytes that they must find in it.

use anyhow::{Result, ensure};
use spinlane::{Buffer, Device, KvCache, KvLayout, KvShape, Lane, LayerOrder};

use crate::pattern;
use crate::terminal::size;
use crate::transfer::Staging;

const LAYERS: usize = 16;
const SHAPE: KvShape = KvShape { block_count: 16, piece_bytes: 32 << 10 };
/// Each is all of a cache. No two blocks that follow each other are neighbours, so a pull moves 512 scattered pieces.
pub(super) const OFFERED_IDS: [u32; SHAPE.block_count] = [0, 5, 10, 15, 4, 9, 14, 3, 8, 13, 2, 7, 12, 1, 6, 11];
pub(super) const READERS_IDS: [u32; SHAPE.block_count] = [1, 4, 7, 10, 13, 0, 3, 6, 9, 12, 15, 2, 5, 8, 11, 14];
pub(super) const LARGE_BYTES: usize = LAYERS * 2 * SHAPE.block_count * SHAPE.piece_bytes;
/// How far each round's bytes are shifted from the last one's, and after how many rounds they repeat.
const SHIFT_BYTES: usize = 8;
const SHIFTS: usize = 1 << 16;

/// Bytes that both sides can compute. Each round has another window on them, so that no earlier one passes for it.
pub(super) struct Payloads {
    pub(super) noise: Vec<u8>,
    staging: Staging,
}

impl Payloads {
    pub(super) fn new() -> Self {
        let mut noise = vec![0; LARGE_BYTES + SHIFTS * SHIFT_BYTES];
        pattern::fill(&mut noise, 1);
        Self { noise, staging: Staging::default() }
    }

    pub(super) fn fill(&self, buffer: &mut Buffer, round: usize) -> Result<()> {
        Ok(buffer.write(0, &self.noise[round % SHIFTS * SHIFT_BYTES..][..buffer.len()])?)
    }

    /// A buffer that `is_pulled` is a cache, whose blocks are in the reader's order.
    pub(super) fn check(&mut self, buffer: &Buffer, round: usize, is_pulled: bool) -> Result<()> {
        let sent = &self.noise[round % SHIFTS * SHIFT_BYTES..];
        self.staging.drain(buffer, buffer.len(), |offset, bytes| {
            for (piece, bytes) in (offset / SHAPE.piece_bytes..).zip(bytes.chunks(SHAPE.piece_bytes)) {
                let source = if is_pulled { offered_piece(piece) } else { piece };
                let is_right = sent[source * SHAPE.piece_bytes..].starts_with(bytes);
                ensure!(
                    is_right,
                    "WRONG BYTES in the {} from offset {}",
                    size(bytes.len() as u64),
                    piece * SHAPE.piece_bytes
                );
            }
            Ok(())
        })
    }
}

/// Which piece of the owner's cache a pull puts at this one of the reader's.
fn offered_piece(piece: usize) -> usize {
    let block = piece % SHAPE.block_count;
    let position = READERS_IDS.iter().position(|&id| id as usize == block).expect("the reader takes every block");
    piece - block + OFFERED_IDS[position] as usize
}

/// A device's two allocations. They must outlive the lane, since NIXL and a failed operation may keep using them.
pub(super) struct Memory {
    plain: Buffer,
    shareable: Buffer,
}

impl Memory {
    pub(super) fn new(device: Device) -> Result<Self> {
        Ok(Self { plain: Buffer::zeroed(device, LARGE_BYTES)?, shareable: Buffer::shareable(device, LARGE_BYTES)? })
    }

    /// `len` bytes of one allocation, from `offset` on.
    ///
    /// # Safety
    /// The view is dropped before this, or with the lane. No other view of those bytes is used meanwhile.
    pub(super) unsafe fn view(&self, is_shareable: bool, offset: usize, len: usize) -> Result<Buffer> {
        assert!(offset + len <= LARGE_BYTES);
        // SAFETY: the range lies in the allocation, and the caller vouches for the rest.
        unsafe {
            Ok(match is_shareable {
                true => self.shareable.alias(offset..offset + len)?,
                false => Buffer::from_raw(self.plain.as_ptr().add(offset), len, self.plain.device()),
            })
        }
    }
}

/// Registers a whole allocation as a KV cache.
///
/// # Safety
/// The memory outlives the cache and the lane, and is not touched while an operation on the cache is in flight.
pub(super) unsafe fn as_cache(lane: &mut Lane, whole: &Buffer, is_direct: bool) -> Result<KvCache> {
    assert_eq!(whole.len(), LARGE_BYTES);
    let layers: Vec<_> = (0..LAYERS).map(|layer| whole.as_ptr().wrapping_add(layer * LARGE_BYTES / LAYERS)).collect();
    let layout = KvLayout::per_layer(whole.device(), &layers, LayerOrder::KvThenBlock, SHAPE)?;
    // SAFETY: the layers fill the allocation, and the caller vouches for the rest.
    Ok(unsafe { lane.register(&layout.direct(is_direct)) }?)
}
