//! Regions as one side of a lease tells the other of them. Integers are little-endian.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::format::PieceFormat;
use super::layout::{KvRegion, MAX_PIECE_BYTES, MAX_REGIONS};

/// What a region's pieces hold.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RegionShape {
    layer: u32,
    piece_bytes: u32,
    format: PieceFormat,
}

/// Where an owner's region lies, for a reader that fetches the pieces itself.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RegionPlace {
    /// The id of the shareable memory that it lies in. With zero, the offset is an address of the owner's.
    pub(crate) memory: u64,
    pub(crate) offset: u64,
    block_stride: u64,
}

impl RegionPlace {
    pub(super) fn of(region: &KvRegion, memory: u64, memory_address: usize) -> Self {
        Self { memory, offset: (region.base - memory_address) as u64, block_stride: region.block_stride as u64 }
    }

    pub(crate) fn all_in(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.chunks_exact(size_of::<Self>()).filter_map(|bytes| Self::read_from_bytes(bytes).ok())
    }
}

pub(crate) fn put_shapes(regions: &[KvRegion], out: &mut Vec<u8>) {
    for &KvRegion { layer, piece_bytes, format, .. } in regions {
        out.extend_from_slice(RegionShape { layer, piece_bytes: piece_bytes as u32, format }.as_bytes());
    }
}

/// A peer's regions, in memory that is reused.
#[derive(Default)]
pub(crate) struct PeerRegions(Vec<KvRegion>);

impl PeerRegions {
    pub(crate) fn as_slice(&self) -> &[KvRegion] {
        &self.0
    }

    /// Takes regions that lie nowhere yet. None if they make no sense.
    pub(crate) fn read_shapes(&mut self, bytes: &[u8]) -> Option<()> {
        let shapes = bytes.chunks_exact(size_of::<RegionShape>());
        (shapes.remainder().is_empty() && shapes.len() <= MAX_REGIONS).then_some(())?;
        self.0.clear();
        for shape in shapes {
            let RegionShape { layer, piece_bytes, format } = RegionShape::read_from_bytes(shape).ok()?;
            let piece_bytes = Some(piece_bytes as usize).filter(|bytes| (1..=MAX_PIECE_BYTES).contains(bytes))?;
            self.0.push(KvRegion { format, ..KvRegion::new(std::ptr::null_mut(), 0, piece_bytes, 1).layer(layer) });
        }
        Some(())
    }

    /// Puts each region in its place. `locate` is given the length from there to the end of `block_count` blocks,
    /// and returns the address if all of that exists. None if it does not, or if the places make no sense.
    pub(crate) fn read_places(
        &mut self,
        bytes: &[u8],
        block_count: usize,
        mut locate: impl FnMut(RegionPlace, usize) -> Option<usize>,
    ) -> Option<()> {
        (bytes.len() == self.0.len() * size_of::<RegionPlace>()).then_some(())?;
        for (region, place) in self.0.iter_mut().zip(RegionPlace::all_in(bytes)) {
            let block_stride = place.block_stride as usize;
            let len = block_count.checked_sub(1)?.checked_mul(block_stride)?.checked_add(region.piece_bytes)?;
            let base = locate(place, len).filter(|base| base.checked_add(len).is_some())?;
            *region = KvRegion { base, block_stride, block_count, ..*region };
        }
        Some(())
    }
}
