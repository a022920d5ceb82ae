//! Caches that know what they should hold, and the reference copy that tells them.

use std::ops::Range;

use spinlane::{Blocks, Buffer, Device, KvCache, KvLayout, KvRegion, Lane, MemoryKind, Slice};
use spinlane_tests::payload;

use crate::cuda::GPU;

#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub offset: usize,
    pub stride: usize,
    pub piece_bytes: usize,
    pub layer: u32,
    pub group: u32,
}

/// A layout that has no memory yet.
#[derive(Clone, Debug)]
pub struct Geometry {
    pub regions: Vec<Region>,
    pub block_count: usize,
    pub fingerprint: u64,
}

impl Geometry {
    /// `[layer, block, piece]`, in group 0.
    pub fn plain(layers: u32, block_count: usize, piece_bytes: usize) -> Self {
        let offset = |layer| layer as usize * block_count * piece_bytes;
        let region = |layer| Region { offset: offset(layer), stride: piece_bytes, piece_bytes, layer, group: 0 };
        Self { regions: (0..layers).map(region).collect(), block_count, fingerprint: 7 }
    }

    /// It ends with its last piece, so that compute-sanitizer sees any access beyond.
    pub fn len(&self) -> usize {
        let end = |region: &Region| region.offset + (self.block_count - 1) * region.stride + region.piece_bytes;
        self.regions.iter().map(end).max().unwrap()
    }

    pub fn layout(&self, device: Device, base: *mut u8) -> KvLayout {
        let place = |&Region { offset, stride, piece_bytes, layer, group }: &Region| {
            KvRegion::new(base.wrapping_add(offset), stride, piece_bytes, self.block_count).layer(layer).group(group)
        };
        KvLayout::new(device, self.regions.iter().map(place)).unwrap().fingerprint(self.fingerprint)
    }
}

/// A slice. Each array has the source's figure, then the destination's.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub rows: usize,
    pub row_bytes: usize,
    pub offsets: [usize; 2],
    pub pitches: [usize; 2],
}

#[derive(Clone, Debug)]
pub struct Selection {
    pub from_ids: Vec<u32>,
    pub to_ids: Vec<u32>,
    pub group: u32,
    pub layers: Range<u32>,
    pub cut: Option<Cut>,
}

impl Selection {
    pub fn new(from_ids: impl IntoIterator<Item = u32>, to_ids: impl IntoIterator<Item = u32>) -> Self {
        let (from_ids, to_ids) = (from_ids.into_iter().collect(), to_ids.into_iter().collect());
        Self { from_ids, to_ids, group: 0, layers: 0..u32::MAX, cut: None }
    }

    /// These blocks to the same ones in the opposite order, so that none merge.
    pub fn reversed(ids: Range<u32>) -> Self {
        Self::new(ids.clone(), ids.rev())
    }

    pub fn blocks(&self) -> Blocks<'_> {
        self.blocks_at(&self.from_ids)
    }

    /// For a pull, which names its sources by their positions in the offer.
    pub fn blocks_at<'a>(&'a self, positions: &'a [u32]) -> Blocks<'a> {
        let blocks = Blocks::new(positions, &self.to_ids).group(self.group).layers(self.layers.clone());
        let Some(Cut { rows, row_bytes, offsets, pitches }) = self.cut else { return blocks };
        blocks.slice(Slice::new(rows, row_bytes).source(offsets[0], pitches[0]).destination(offsets[1], pitches[1]))
    }
}

/// What a cache should hold. Its gaps must stay as they are too.
#[derive(Clone)]
pub struct Image {
    pub geometry: Geometry,
    pub bytes: Vec<u8>,
}

impl Image {
    pub fn new(geometry: &Geometry, seed: u64) -> Self {
        Self { geometry: geometry.clone(), bytes: payload(seed, geometry.len()) }
    }

    /// The reference copy. It returns how many bytes it moved.
    pub fn take(&mut self, source: &Self, selection: &Selection) -> usize {
        let is_selected =
            |region: &&Region| region.group == selection.group && selection.layers.contains(&region.layer);
        let [from_regions, to_regions] =
            [&source.geometry, &self.geometry].map(|all| all.regions.iter().filter(is_selected));
        let mut moved = 0;
        for (from, to) in from_regions.zip(to_regions) {
            let whole = Cut { rows: 1, row_bytes: from.piece_bytes, offsets: [0; 2], pitches: [0; 2] };
            let Cut { rows, row_bytes, offsets, pitches } = selection.cut.unwrap_or(whole);
            for (&from_id, &to_id) in selection.from_ids.iter().zip(&selection.to_ids) {
                for row in 0..rows {
                    let from = from.offset + from_id as usize * from.stride + offsets[0] + row * pitches[0];
                    let to = to.offset + to_id as usize * to.stride + offsets[1] + row * pitches[1];
                    self.bytes[to..to + row_bytes].copy_from_slice(&source.bytes[from..from + row_bytes]);
                    moved += row_bytes;
                }
            }
        }
        moved
    }
}

pub fn allocate(kind: MemoryKind, len: usize) -> Buffer {
    match kind {
        MemoryKind::Gpu => Buffer::zeroed(GPU, len),
        MemoryKind::Pinned => Buffer::pinned(GPU, len),
        _ => Buffer::zeroed(Device::Cpu, len),
    }
    .unwrap()
}

/// Memory of this kind that peers can map.
pub fn allocate_for_direct(kind: MemoryKind, len: usize) -> Buffer {
    if kind == MemoryKind::Host { Buffer::shareable(Device::Cpu, len).unwrap() } else { allocate(kind, len) }
}

#[track_caller]
pub fn assert_bytes(buffer: &Buffer, expected: &[u8], context: impl std::fmt::Debug) {
    let mut bytes = vec![0; expected.len()];
    buffer.read(0, &mut bytes).unwrap();
    if bytes != expected {
        let offset = bytes.iter().zip(expected).take_while(|(got, expected)| got == expected).count();
        panic!("byte {offset} of {} differs from the reference, in {context:?}", bytes.len());
    }
}

/// A test lets its operations end before it drops their caches.
pub struct Cache {
    pub handle: KvCache,
    pub image: Image,
    pub buffer: Buffer,
}

impl Cache {
    /// A cache that is full of the seed's payload.
    #[track_caller]
    pub fn new(lane: &mut Lane, kind: MemoryKind, geometry: &Geometry, seed: u64) -> Self {
        let cache = Self::within(lane, allocate(kind, geometry.len()), geometry, seed);
        assert_eq!(cache.handle.memory_kind(), kind);
        cache
    }

    /// One that allows direct pulls.
    #[track_caller]
    pub fn direct(lane: &mut Lane, kind: MemoryKind, geometry: &Geometry, seed: u64) -> Self {
        Self::exported(lane, allocate_for_direct(kind, geometry.len()), geometry, seed)
    }

    #[track_caller]
    pub fn exported(lane: &mut Lane, buffer: Buffer, geometry: &Geometry, seed: u64) -> Self {
        Self::register(lane, buffer, geometry, seed, true)
    }

    #[track_caller]
    pub fn within(lane: &mut Lane, buffer: Buffer, geometry: &Geometry, seed: u64) -> Self {
        Self::register(lane, buffer, geometry, seed, false)
    }

    #[track_caller]
    fn register(lane: &mut Lane, mut buffer: Buffer, geometry: &Geometry, seed: u64, is_direct: bool) -> Self {
        let image = Image::new(geometry, seed);
        buffer.write(0, &image.bytes).unwrap();
        // SAFETY: the geometry lies in the buffer, which lives as long as the handle is used.
        let handle =
            unsafe { lane.register(&geometry.layout(buffer.device(), buffer.as_ptr()).direct(is_direct)) }.unwrap();
        Self { handle, image, buffer }
    }

    pub fn refill(&mut self, seed: u64) {
        self.image = Image::new(&self.image.geometry, seed);
        self.buffer.write(0, &self.image.bytes).unwrap();
    }

    /// Checks every byte against the image, waiting for no stream.
    #[track_caller]
    pub fn verify(&self, context: impl std::fmt::Debug) {
        assert_bytes(&self.buffer, &self.image.bytes, context);
    }

    /// Checks that exactly this copy has been made since the last check, and returns its size.
    #[track_caller]
    pub fn expect(&mut self, source: &Image, selection: &Selection) -> usize {
        let moved = self.image.take(source, selection);
        self.verify((selection.group, &selection.layers, selection.cut, selection.to_ids.len()));
        moved
    }
}
