//! Copies within host memory through the C API.

use std::ptr::null_mut;

use anyhow::Result;
use spinlane::KvShape;

use crate::c_api::header::{self, Handle};
use crate::c_api::{CApi, CLane, call_c};

/// A registered cache.
pub(super) struct CCache {
    api: CApi,
    handle: Handle,
}

impl CCache {
    /// # Safety
    /// As for `Lane::register`, of a layout with one region at each of `bases`.
    pub(super) unsafe fn register(lane: &CLane, bases: &[*mut u8], shape: KvShape) -> Result<Self> {
        let layout = header::KvLayout {
            order: header::KV_MLA,
            layer_bases: bases.as_ptr(),
            layer_count: bases.len(),
            block_count: shape.block_count,
            piece_bytes: shape.piece_bytes,
            ..Default::default()
        };
        let mut handle = null_mut();
        // SAFETY: the lane is live, and the caller vouches for the memory.
        unsafe { call_c!(lane.api, spl_kv_register(lane.handle, &layout, &mut handle)) }?;
        Ok(Self { api: lane.api, handle })
    }

    /// Starts a copy of these blocks to those of `to`.
    #[inline]
    pub(super) fn copy(&self, lane: &CLane, ids: &[u32], to: &Self, to_ids: &[u32]) -> Result<()> {
        let blocks = header::Blocks {
            source_ids: ids.as_ptr(),
            destination_ids: to_ids.as_ptr(),
            count: ids.len().min(to_ids.len()),
            ..Default::default()
        };
        // SAFETY: all handles are live, and both lists have that many ids.
        unsafe {
            call_c!(self.api, spl_copy_blocks(lane.handle, 0, self.handle, to.handle, &blocks, &lane.options, None))
        }
    }
}

impl Drop for CCache {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is not used again.
        unsafe { (self.api.functions.spl_kv_cache_free)(self.handle) }
    }
}
