//! Copies of scattered pieces, and fences.

use std::ffi::c_void;
use std::ops::Range;

use spinlane::{Blocks, Pieces, Slice, Stream};

use super::cache::{read_required, spl_kv_cache, spl_memory_kind, to_memory_kind};
use crate::argument::{Growable, array};
use crate::event::{ResultOutput, complete_on, spl_event};
use crate::guard::{Failure, Opaque, Result};
use crate::lane::{spl_lane, spl_operation, start_on};
use crate::options::{read_options, spl_options, spl_stream};
use crate::status::spl_status;

/// The same rows of every piece: some heads of each token, for caches whose tensor-parallel sizes
/// differ. All zeros means whole pieces.
///
/// For pieces ordered [token, head, dim], a row is the wanted heads of one token and the pitch is all
/// its heads. For [head, token, dim], they are one row.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct spl_slice {
    /// How many rows of a piece are copied.
    pub rows: usize,
    /// The length of each.
    pub row_bytes: usize,
    /// Where the first row starts in a source piece.
    pub source_offset: usize,
    /// How far each row is from the last there: `row_bytes` unless set.
    pub source_pitch: usize,
    /// The same two for a destination piece.
    pub destination_offset: usize,
    /// `row_bytes` unless set.
    pub destination_pitch: usize,
}

/// Which blocks to copy where, and what of them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_blocks {
    /// `sizeof(spl_blocks)`.
    pub size: usize,
    /// For a pull, these are positions in the offer's list of blocks.
    pub source_ids: *const u32,
    /// Where each source block goes. None may be given twice.
    pub destination_ids: *const u32,
    /// The length of both arrays, at most 2^26.
    pub count: usize,
    /// The group whose ids these are.
    pub group: u32,
    /// The first layer to copy.
    pub first_layer: u32,
    /// How many layers from there on: all unless set. The group must have one of them at least.
    pub layer_count: usize,
    /// The part of each piece to copy.
    pub slice: spl_slice,
}

// SAFETY: it starts with its size, and is integers and pointers with no padding.
unsafe impl Growable for spl_blocks {
    const NAME: &str = "spl_blocks";
}

/// A count of zero means all layers from the first on.
#[inline]
pub(crate) fn layer_range(first: u32, count: usize) -> Range<u32> {
    first..first.saturating_add(u32::try_from(count).ok().filter(|&count| count > 0).unwrap_or(u32::MAX))
}

/// # Safety
/// The pointer and its arrays keep the header's conventions during `'a`.
#[inline]
pub(crate) unsafe fn read_blocks<'a>(blocks: *const spl_blocks) -> Result<Blocks<'a>> {
    // SAFETY: the caller vouches for the pointers.
    let (given, blocks) = unsafe {
        let given = read_required(blocks, "blocks")?;
        let source_ids = array(given.source_ids, given.count, "source_ids")?;
        (given, Blocks::new(source_ids, array(given.destination_ids, given.count, "destination_ids")?))
    };
    let blocks = blocks.group(given.group).layers(layer_range(given.first_layer, given.layer_count));
    if given.slice == spl_slice::default() {
        return Ok(blocks);
    }
    let spl_slice { rows, row_bytes, source_offset, source_pitch, destination_offset, destination_pitch } = given.slice;
    let or_packed = |pitch| if pitch == 0 { row_bytes } else { pitch };
    let slice = Slice::new(rows, row_bytes).source(source_offset, or_packed(source_pitch));
    Ok(blocks.slice(slice.destination(destination_offset, or_packed(destination_pitch))))
}

/// The general form: any pieces of memory. No destination may overlap another piece.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_pieces {
    /// `sizeof(spl_pieces)`.
    pub size: usize,
    /// Where each piece comes from.
    pub sources: *const *const c_void,
    /// Where it goes.
    pub destinations: *const *mut c_void,
    /// Its length in bytes.
    pub lengths: *const usize,
    /// The length of the three arrays, at most 2^26.
    pub count: usize,
    /// What all the sources lie in. This is not checked.
    pub source_kind: spl_memory_kind,
    /// What all the destinations lie in. This is not checked.
    pub destination_kind: spl_memory_kind,
}

// SAFETY: it starts with its size, and is integers and pointers with no padding.
unsafe impl Growable for spl_pieces {
    const NAME: &str = "spl_pieces";
}

/// # Safety
/// As for `read_blocks`.
#[inline]
unsafe fn read_pieces<'a>(pieces: *const spl_pieces) -> Result<Pieces<'a>> {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        let given = read_required(pieces, "pieces")?;
        Ok(Pieces {
            sources: array(given.sources.cast(), given.count, "sources")?,
            destinations: array(given.destinations.cast(), given.count, "destinations")?,
            lengths: array(given.lengths, given.count, "lengths")?,
            source_kind: to_memory_kind(given.source_kind, "source_kind")?,
            destination_kind: to_memory_kind(given.destination_kind, "destination_kind")?,
        })
    }
}

/// Copies blocks from one cache to another, or within one. However many there are, it completes once,
/// with the bytes copied as its `len`. The arrays of ids may be reused once the call returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_copy_blocks(
    lane: *mut spl_lane,
    token: u64,
    from: *const spl_kv_cache,
    to: *const spl_kv_cache,
    blocks: *const spl_blocks,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            let (from, to) = (spl_kv_cache::get(from)?, spl_kv_cache::get(to)?);
            Ok(state.lane.copy_blocks(key, from, to, &read_blocks(blocks)?, &read_options(options)?)?)
        })
    }
}

/// `spl_copy_blocks`, waiting for its completion. `result` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_copy_blocks_blocking(
    lane: *mut spl_lane,
    from: *const spl_kv_cache,
    to: *const spl_kv_cache,
    blocks: *const spl_blocks,
    options: *const spl_options,
    result: *mut spl_event,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        complete_on(lane, ResultOutput::Maybe(result), |state| {
            let (from, to) = (spl_kv_cache::get(from)?, spl_kv_cache::get(to)?);
            Ok(state.lane.copy_blocks_blocking(from, to, &read_blocks(blocks)?, &read_options(options)?)?)
        })
    }
}

/// Copies any pieces of memory, in any order. The arrays may be reused once the call returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_copy_pieces(
    lane: *mut spl_lane,
    token: u64,
    pieces: *const spl_pieces,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers and the memory.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            Ok(state.lane.copy_pieces(key, &read_pieces(pieces)?, &read_options(options)?)?)
        })
    }
}

/// `spl_copy_pieces`, waiting for its completion. `result` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_copy_pieces_blocking(
    lane: *mut spl_lane,
    pieces: *const spl_pieces,
    options: *const spl_options,
    result: *mut spl_event,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers and the memory.
    unsafe {
        complete_on(lane, ResultOutput::Maybe(result), |state| {
            Ok(state.lane.copy_pieces_blocking(&read_pieces(pieces)?, &read_options(options)?)?)
        })
    }
}

/// Reads a stream that a call cannot do without.
///
/// # Safety
/// As for [`Stream::from_raw`].
#[inline]
pub(super) unsafe fn required_stream(stream: spl_stream) -> Result<Stream> {
    // SAFETY: the caller vouches for the stream.
    unsafe { stream.to_rust("stream") }?
        .ok_or_else(|| Failure::invalid("`stream` is not set; make it with spl_stream_of"))
}

/// Completes when the work that is on `stream` now has run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_fence(
    lane: *mut spl_lane,
    token: u64,
    stream: spl_stream,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers and the stream.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            Ok(state.lane.fence(key, required_stream(stream)?, &read_options(options)?)?)
        })
    }
}

/// `spl_fence`, waiting for its completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_fence_blocking(
    lane: *mut spl_lane,
    stream: spl_stream,
    options: *const spl_options,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers and the stream.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            Ok(state.lane.fence_blocking(required_stream(stream)?, &read_options(options)?)?)
        })
    }
}
