//! Describing a KV cache, and registering it.

use std::ffi::{c_char, c_void};

use spinlane::{Buffer, KvCache, KvLayout, KvRegion, KvShape, KvView, LayerOrder, MemoryKind};

use crate::argument::{Growable, Output, array, null_error, text, unknown_value};
use crate::guard::{Failure, Opaque, Result, guard};
use crate::label::{read_shape, spl_dtype, to_dtype};
use crate::lane::spl_lane;
use crate::memory::{spl_buffer, spl_device, to_device};
use crate::status::spl_status;

/// What kind of memory addresses lie in: an `SPL_MEMORY_` constant.
pub type spl_memory_kind = u32;

/// Plain host memory. A copy to or from a GPU is staged through pinned memory.
pub const SPL_MEMORY_HOST: spl_memory_kind = 0;
/// Host memory that CUDA has allocated or registered, which the GPU reaches directly.
pub const SPL_MEMORY_PINNED: spl_memory_kind = 1;
/// The memory of the lane's GPU.
pub const SPL_MEMORY_GPU: spl_memory_kind = 2;

/// In the order of their constants.
const MEMORY_KINDS: [MemoryKind; 3] = [MemoryKind::Host, MemoryKind::Pinned, MemoryKind::Gpu];

#[inline]
pub(crate) fn to_memory_kind(kind: spl_memory_kind, name: &str) -> Result<MemoryKind> {
    MEMORY_KINDS.get(kind as usize).copied().ok_or_else(|| unknown_value(name, kind))
}

/// Any layout, given by `regions`.
pub const SPL_KV_REGIONS: u32 = 0;
/// One allocation at `base`, ordered [block, layer, K/V, piece].
pub const SPL_KV_CONTIGUOUS: u32 = 1;
/// One allocation of MLA latents at `base`, ordered [block, layer, piece].
pub const SPL_KV_CONTIGUOUS_MLA: u32 = 2;
/// An allocation at each of `layer_bases`, ordered [block, K/V, piece].
pub const SPL_KV_BLOCK_THEN_KV: u32 = 3;
/// An allocation at each of `layer_bases`, ordered [K/V, block, piece].
pub const SPL_KV_KV_THEN_BLOCK: u32 = 4;
/// A tensor of MLA latents at each of `layer_bases`, ordered [block, piece].
pub const SPL_KV_MLA: u32 = 5;
/// Strided tensors, given by `views`. Since ABI 2.
// The first release's tests expect 6 to be refused.
pub const SPL_KV_VIEWS: u32 = 7;

/// Lets readers on this host copy offered blocks straight out of the cache, by `SPL_PATH_DIRECT`. Each
/// of them can then reach all of the allocations that the cache lies in. Since ABI 2.
///
/// The memory must be from `cudaMalloc`, from a `cuMemCreate` that allows descriptors, or a shareable
/// buffer. Otherwise registering it fails with `SPL_ERROR_PATH_UNAVAILABLE`. It must stay allocated
/// until the cache has been freed and its operations have ended.
pub const SPL_LAYOUT_DIRECT: u64 = 1;

/// One piece of every block, such as the keys of one layer: the piece of block `id` starts at
/// `base + id * block_stride`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_kv_region {
    /// The piece of block 0.
    pub base: *mut c_void,
    /// In bytes.
    pub block_stride: usize,
    /// At most 2 GiB.
    pub piece_bytes: usize,
    /// At most 2^28.
    pub block_count: usize,
    /// The model's layer that it belongs to.
    pub layer: u32,
    /// The group, from 0 to 255, whose block ids it shares. A hybrid model has one for each kind of
    /// layer.
    pub group: u32,
}

/// One tensor of a KV cache, as a framework describes it. Since ABI 2.
///
/// Without `dims`, the first dimension is the block, and a block is dense in some order of the others.
/// Only the second of four dimensions may lie outside it. Such a view exchanges whole blocks with one of
/// the same dtype and order in memory, and one of 8-bit integers with any of its length.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_kv_view {
    /// Its first element.
    pub base: *mut c_void,
    /// The element type. Give `SPL_DTYPE_U8` for plain bytes.
    pub dtype: spl_dtype,
    /// How many dimensions it has.
    pub rank: u32,
    /// The extent of each.
    pub shape: *const u64,
    /// The stride of each, in elements: row-major unless set.
    pub strides: *const i64,
    /// Null, or a letter for each: B block, H head, N token, C content, and K for any other, such as K/V.
    /// Two caches that both have them may differ in their heads, their order in memory and, for a pull,
    /// their tokens in a block.
    pub dims: *const c_char,
    /// The number of its first head among those of all tensor-parallel ranks. It needs `dims`.
    pub first_head: usize,
    /// The model's layer that it belongs to.
    pub layer: u32,
    /// The group, from 0 to 255, whose block ids it shares.
    pub group: u32,
}

impl spl_kv_view {
    /// # Safety
    /// Its pointers keep the header's conventions while it is borrowed.
    unsafe fn as_rust(&self) -> Result<KvView<'_>> {
        // SAFETY: the caller vouches for the pointers.
        let view = unsafe {
            let shape = read_shape(self.rank, self.shape)?;
            let strides = array(self.strides, if self.strides.is_null() { 0 } else { shape.len() }, "strides")?;
            let view = KvView::new(self.base.cast(), to_dtype(self.dtype)?, shape, strides);
            if self.dims.is_null() { view } else { view.dims(text(self.dims, "dims")?) }
        };
        // Too great either way.
        let first_head = u32::try_from(self.first_head).unwrap_or(u32::MAX);
        Ok(view.first_head(first_head).layer(self.layer).group(self.group))
    }
}

/// Where the blocks of a KV cache lie.
///
/// Two layouts can exchange blocks if they have the same fingerprint and, in the group and layers
/// concerned, as many regions in each layer. Regions of one layer pair up in the order given. Views that
/// have `dims` pair up by their heads instead.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_kv_layout {
    /// `sizeof(spl_kv_layout)`.
    pub size: usize,
    /// An `SPL_KV_` constant, which says what other fields are read.
    pub order: u32,
    /// Where all of it lies.
    pub device: spl_device,
    /// Hash into it whatever gives the bytes their meaning, such as the model, dtype and block size.
    pub fingerprint: u64,
    /// For `SPL_KV_REGIONS`.
    pub regions: *const spl_kv_region,
    /// At most 65,536.
    pub region_count: usize,
    /// For the contiguous orders.
    pub base: *mut c_void,
    /// For the other orders: one for each layer.
    pub layer_bases: *const *mut c_void,
    /// For every order but `SPL_KV_REGIONS` and `SPL_KV_VIEWS`, as the next two are.
    pub layer_count: usize,
    /// How many blocks the cache has.
    pub block_count: usize,
    /// The keys, or the values, of one block in one layer: tokens * heads * head size * dtype size.
    pub piece_bytes: usize,
    /// For `SPL_KV_VIEWS`. Since ABI 2, as the next two are.
    pub views: *const spl_kv_view,
    /// Together they make at most 65,536 regions.
    pub view_count: usize,
    /// `SPL_LAYOUT_` constants.
    pub flags: u64,
}

// SAFETY: it starts with its size, and is integers and pointers with no padding.
unsafe impl Growable for spl_kv_layout {
    const NAME: &str = "spl_kv_layout";
}

impl spl_kv_layout {
    /// # Safety
    /// Its arrays keep the header's conventions.
    unsafe fn to_rust(self) -> Result<KvLayout> {
        let (device, base) = (to_device(self.device)?, self.base.cast());
        let shape = KvShape { block_count: self.block_count, piece_bytes: self.piece_bytes };
        // Too many either way.
        let layers = u32::try_from(self.layer_count).unwrap_or(u32::MAX);
        // SAFETY: the caller vouches for the array.
        let bases = || unsafe { array(self.layer_bases.cast::<*mut u8>(), self.layer_count, "layer_bases") };
        let region = |&spl_kv_region { base, block_stride, piece_bytes, block_count, layer, group }: &_| {
            KvRegion::new(base.cast(), block_stride, piece_bytes, block_count).layer(layer).group(group)
        };
        let layout = match self.order {
            SPL_KV_REGIONS => {
                // SAFETY: as above.
                let regions = unsafe { array(self.regions, self.region_count, "regions") }?;
                KvLayout::new(device, regions.iter().map(region))
            }
            SPL_KV_VIEWS => {
                // SAFETY: as above, and for the pointers in each.
                let views = unsafe { array(self.views, self.view_count, "views")?.iter().map(|view| view.as_rust()) };
                KvLayout::of_views(device, &views.collect::<Result<Vec<_>>>()?)
            }
            SPL_KV_CONTIGUOUS => KvLayout::contiguous(device, base, layers, shape),
            SPL_KV_CONTIGUOUS_MLA => KvLayout::contiguous_mla(device, base, layers, shape),
            SPL_KV_BLOCK_THEN_KV => KvLayout::per_layer(device, bases()?, LayerOrder::BlockThenKv, shape),
            SPL_KV_KV_THEN_BLOCK => KvLayout::per_layer(device, bases()?, LayerOrder::KvThenBlock, shape),
            SPL_KV_MLA => KvLayout::mla(device, bases()?, shape),
            other => return Err(unknown_value("order", other)),
        };
        if self.flags & !SPL_LAYOUT_DIRECT != 0 {
            return Err(unknown_value("flags", self.flags));
        }
        Ok(layout?.fingerprint(self.fingerprint).direct(self.flags & SPL_LAYOUT_DIRECT != 0))
    }
}

/// A registered KV cache. Any number of threads may use it, on any lane that has the same device.
pub struct spl_kv_cache;

impl Opaque for spl_kv_cache {
    type Value = KvCache;
    const NAME: &str = "cache";
}

/// Reads a struct that has no defaults.
///
/// # Safety
/// As for [`Growable::read`].
#[inline]
pub(crate) unsafe fn read_required<T: Growable>(pointer: *const T, name: &str) -> Result<T> {
    // SAFETY: the caller vouches for the pointer.
    if pointer.is_null() { Err(null_error(name)) } else { unsafe { T::read(pointer) } }
}

/// Checks where a layout's memory lies, and makes it usable. Doing so again is harmless.
///
/// No other cache may overlap it, unless the two have the same layout. While an operation on the cache
/// is in flight or `held`, the memory stays as it is allocated and pinned now, and nothing else writes
/// the blocks that the operation reads or touches those that it writes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_kv_register(
    lane: *mut spl_lane,
    layout: *const spl_kv_layout,
    cache: *mut *mut spl_kv_cache,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers, and the comment above the memory.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            let (output, layout) = (Output::required(cache, "cache")?, read_required(layout, "layout")?.to_rust()?);
            output.finish(spl_kv_cache::create(state.lane.register(&layout)?))
        })
    }
}

/// Says what kind of memory a cache lies in. One on the host is pinned only if all of it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_kv_cache_get_memory_kind(
    cache: *const spl_kv_cache,
    kind: *mut spl_memory_kind,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_kv_cache::with(cache, |cache| {
            let known = MEMORY_KINDS.iter().position(|&kind| kind == cache.memory_kind());
            let known = known.ok_or_else(|| Failure::invalid("the cache's kind of memory has no constant"))?;
            Output::required(kind, "kind")?.finish(known as spl_memory_kind)
        })
    }
}

/// Frees a cache's handle, or ignores null. Its operations carry on, and its memory stays the caller's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_kv_cache_free(cache: *mut spl_kv_cache) {
    // SAFETY: the header's conventions cover the pointer.
    unsafe { spl_kv_cache::free(cache) }
}

/// Allocates `len` zero bytes of shareable host memory that GPUs reach directly. `gpu` is any GPU that
/// will use it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_buffer_new_pinned(
    len: usize,
    gpu: spl_device,
    buffer: *mut *mut spl_buffer,
) -> spl_status {
    guard(|| {
        // SAFETY: the header's conventions cover the pointer.
        let output = unsafe { Output::required(buffer, "buffer") }?;
        output.finish(spl_buffer::create(Buffer::pinned(to_device(gpu)?, len)?))
    })
}
