//! Where the blocks of a KV cache lie.

use super::format::PieceFormat;
use crate::error::{Error, Result, check_range};
use crate::memory::Device;

pub(super) const MAX_REGIONS: usize = 1 << 16;
pub(super) const MAX_GROUPS: usize = 256;
const MAX_BLOCKS: usize = 1 << 28;
/// Offsets within a piece are 32 bits in the kernel.
pub(super) const MAX_PIECE_BYTES: usize = 1 << 31;

/// One piece of every block, such as the keys of one layer: the piece of block `id` starts at
/// `base + id * block_stride`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct KvRegion {
    pub(super) base: usize,
    pub(super) block_stride: usize,
    pub(super) piece_bytes: usize,
    pub(super) block_count: usize,
    pub(super) group: u32,
    pub(super) layer: u32,
    pub(super) format: PieceFormat,
    /// Of a view of 8-bit integers, which pairs with others as plain bytes: its dtype, shape and order all the same.
    pub(super) byte_format: Option<PieceFormat>,
}

impl KvRegion {
    /// A region of layer 0 in group 0. A piece has at most 2 GiB, and there are at most 2^28 blocks.
    pub fn new(base: *mut u8, block_stride: usize, piece_bytes: usize, block_count: usize) -> Self {
        let format = PieceFormat::default();
        Self {
            base: base as usize,
            block_stride,
            piece_bytes,
            block_count,
            group: 0,
            layer: 0,
            format,
            byte_format: None,
        }
    }

    /// The model's layer that it belongs to.
    pub fn layer(self, layer: u32) -> Self {
        Self { layer, ..self }
    }

    /// The group, from 0 to 255, whose block ids it shares. A hybrid model has one group for each
    /// kind of layer.
    pub fn group(self, group: u32) -> Self {
        Self { group, ..self }
    }

    /// From its first byte to its last, once it has been checked.
    pub(super) fn extent_bytes(&self) -> usize {
        (self.block_count - 1) * self.block_stride + self.piece_bytes
    }

    fn check(&self) -> Result<()> {
        check_range("piece_bytes", self.piece_bytes, 1..=MAX_PIECE_BYTES)?;
        check_range("block_count", self.block_count, 1..=MAX_BLOCKS)?;
        check_range("group", self.group as usize, 0..=MAX_GROUPS - 1)?;
        check_range("layer", self.layer as usize, 0..=u32::MAX as usize - 1)?;
        if self.block_count > 1 && self.block_stride < self.piece_bytes {
            let (stride, piece) = (self.block_stride, self.piece_bytes);
            return Err(Error::invalid(format!(
                "its blocks overlap: the stride is {stride} and a piece has {piece} bytes"
            )));
        }
        let last = (self.block_count - 1).checked_mul(self.block_stride);
        match last.and_then(|last| last.checked_add(self.base)?.checked_add(self.piece_bytes)) {
            Some(end) if self.base != 0 && isize::try_from(end).is_ok() => Ok(()),
            _ => Err(Error::invalid("its base is null, or it runs past the end of memory")),
        }
    }
}

/// The sizes that the usual layouts are made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvShape {
    /// How many blocks the cache has.
    pub block_count: usize,
    /// The keys, or the values, of one block in one layer: tokens × heads × head size × dtype size.
    pub piece_bytes: usize,
}

/// How one layer's allocation is ordered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LayerOrder {
    /// `[block, K/V, piece]`.
    BlockThenKv,
    /// `[K/V, block, piece]`.
    KvThenBlock,
}

/// The description of a KV cache, which [`register`](crate::Lane::register) makes usable.
///
/// Two layouts can exchange blocks if they have the same fingerprint and, in the group and layers
/// concerned, as many regions in each layer. Regions of one layer pair up in the order given.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct KvLayout {
    /// Sorted by group and layer.
    pub(super) regions: Vec<KvRegion>,
    pub(super) device: Device,
    pub(super) fingerprint: u64,
    pub(super) is_direct: bool,
}

impl KvLayout {
    /// Any layout, of at most 65,536 regions on one device.
    pub fn new(device: Device, regions: impl IntoIterator<Item = KvRegion>) -> Result<Self> {
        let mut regions: Vec<_> = regions.into_iter().take(MAX_REGIONS + 1).collect();
        if !(1..=MAX_REGIONS).contains(&regions.len()) {
            return Err(Error::invalid(format!("a layout has from 1 to {MAX_REGIONS} regions")));
        }
        for (index, region) in regions.iter().enumerate() {
            region.check().map_err(|error| Error::invalid(format!("region {index}: {error}")))?;
        }
        regions.sort_by_key(|region| (region.group, region.layer));
        Ok(Self { regions, device, fingerprint: 0, is_direct: false })
    }

    /// One allocation, ordered `[block, layer, K/V, piece]`.
    pub fn contiguous(device: Device, base: *mut u8, layers: u32, shape: KvShape) -> Result<Self> {
        Self::interleaved(device, base, layers, 2, shape)
    }

    /// One allocation of MLA latents, ordered `[block, layer, piece]`.
    pub fn contiguous_mla(device: Device, base: *mut u8, layers: u32, shape: KvShape) -> Result<Self> {
        Self::interleaved(device, base, layers, 1, shape)
    }

    /// One allocation for each layer, with keys and values.
    pub fn per_layer(device: Device, bases: &[*mut u8], order: LayerOrder, shape: KvShape) -> Result<Self> {
        let (stride, values) = match order {
            LayerOrder::BlockThenKv => (shape.piece_bytes.saturating_mul(2), shape.piece_bytes),
            LayerOrder::KvThenBlock => (shape.piece_bytes, shape.piece_bytes.saturating_mul(shape.block_count)),
        };
        let pair = |(&base, layer)| [0, values].map(|offset| shape.region(base, offset, stride).layer(layer));
        Self::new(device, bases.iter().zip(0..).flat_map(pair))
    }

    /// One tensor of MLA latents for each layer, ordered `[block, piece]`.
    pub fn mla(device: Device, bases: &[*mut u8], shape: KvShape) -> Result<Self> {
        Self::new(
            device,
            bases.iter().zip(0..).map(|(&base, layer)| shape.region(base, 0, shape.piece_bytes).layer(layer)),
        )
    }

    /// Sets the number that two layouts must agree on to exchange blocks: 0 unless set. Hash into
    /// it whatever gives the bytes their meaning, such as the model, dtype and block size.
    pub fn fingerprint(self, fingerprint: u64) -> Self {
        Self { fingerprint, ..self }
    }

    /// Lets readers on this host copy offered blocks straight out of the cache, by
    /// [`Path::Direct`](crate::Path::Direct). Each of them can then reach all of the allocations that
    /// the cache lies in, and not only the blocks that are offered.
    ///
    /// The memory must be from `cudaMalloc`, from a `cuMemCreate` that allows descriptors, or
    /// [shareable](crate::Buffer::shareable). Otherwise registering it fails with `PathUnavailable`. It must stay
    /// allocated, at these addresses, until the last clone of the cache has been dropped.
    pub fn direct(self, is_direct: bool) -> Self {
        Self { is_direct, ..self }
    }

    fn interleaved(device: Device, base: *mut u8, layers: u32, parts: usize, shape: KvShape) -> Result<Self> {
        let pieces = layers as usize * parts;
        let region = |index: usize| {
            let (offset, stride) = (shape.piece_bytes.saturating_mul(index), shape.piece_bytes.saturating_mul(pieces));
            shape.region(base, offset, stride).layer((index / parts) as u32)
        };
        Self::new(device, (0..pieces).map(region))
    }
}

impl KvShape {
    /// What overflows here saturates, and fails the region's check.
    fn region(self, base: *mut u8, offset: usize, block_stride: usize) -> KvRegion {
        KvRegion::new(
            (base as usize).saturating_add(offset) as *mut u8,
            block_stride,
            self.piece_bytes,
            self.block_count,
        )
    }
}
