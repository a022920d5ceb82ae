//! Copies by the GPU's copy engines, and what the driver knows of an address.

use std::ops::Range;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUpointer_attribute, CUresult};

use super::{Context, Stream, call, check};
use crate::error::{Error, Result};

/// Below this, the batched call costs more than it saves.
const MIN_BATCHED_COPIES: usize = 4;

/// Where an address lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Residence {
    /// Plain host memory, or nothing.
    Unknown,
    /// Host memory that the GPU reaches at the same address.
    Pinned,
    Gpu(u32),
}

/// Room for the arguments of a batched copy.
pub(crate) struct CopyList {
    from: Vec<u64>,
    to: Vec<u64>,
    lengths: Vec<usize>,
}

impl CopyList {
    pub(crate) fn with_capacity(copies: usize) -> Self {
        Self { from: Vec::with_capacity(copies), to: Vec::with_capacity(copies), lengths: Vec::with_capacity(copies) }
    }
}

/// `cuMemcpyBatchAsync` came with CUDA 12.8.
pub(crate) fn has_batched_copy() -> bool {
    static PRESENT: OnceLock<bool> = OnceLock::new();
    // SAFETY: whoever has a context has loaded the driver. The symbol is not called.
    *PRESENT.get_or_init(|| unsafe { sys::culib().get::<fn()>(b"cuMemcpyBatchAsync") }.is_ok())
}

impl Context {
    /// Where `address` lies, and the allocation around it. An unknown one has only itself.
    pub(crate) fn locate(&self, address: usize) -> Result<(Residence, Range<usize>)> {
        let _entered = self.enter()?;
        let (mut memory_type, mut ordinal, mut device_address, mut start, mut len) =
            (0u32, 0u32, 0usize, 0usize, 0usize);
        let mut attributes = [
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
        ];
        let mut values = [
            (&raw mut memory_type).cast(),
            (&raw mut ordinal).cast(),
            (&raw mut device_address).cast(),
            (&raw mut start).cast(),
            (&raw mut len).cast(),
        ];
        // SAFETY: each value has its attribute's type. The address is only looked up.
        unsafe { call!(cuPointerGetAttributes(5, attributes.as_mut_ptr(), values.as_mut_ptr(), address as u64)) }?;
        let mapping = start..start + len;
        let residence = match memory_type {
            _ if device_address != address || !mapping.contains(&address) => {
                return Ok((Residence::Unknown, address..address + 1));
            }
            kind if kind == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32 => Residence::Pinned,
            _ => Residence::Gpu(ordinal),
        };
        // Small allocations share a mapping, and one reservation may hold many mappings.
        let reservation = self.reservation_around(address)?;
        Ok((residence, mapping.start.max(reservation.start)..mapping.end.min(reservation.end).max(address + 1)))
    }

    /// Whether `address`, in a mapping of a peer's host memory, is one that this GPU could not pin.
    #[inline]
    pub(crate) fn has_left_unpinned(&self, address: usize) -> bool {
        !self.abilities.pins_read_only && !matches!(self.locate(address), Ok((Residence::Pinned, _)))
    }

    /// The addresses that were allocated or reserved in one call with `address`.
    pub(super) fn reservation_around(&self, address: usize) -> Result<Range<usize>> {
        let _entered = self.enter()?;
        let (mut start, mut len) = (0usize, 0usize);
        let mut attributes = [
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let mut values = [(&raw mut start).cast(), (&raw mut len).cast()];
        // SAFETY: each value has its attribute's type. The address is only looked up.
        unsafe { call!(cuPointerGetAttributes(2, attributes.as_mut_ptr(), values.as_mut_ptr(), address as u64)) }?;
        Ok(start..start + len)
    }

    fn has_fabric_handle(&self, address: usize) -> Result<bool> {
        let _entered = self.enter()?;
        let (mut attribute, mut kinds) = (CUpointer_attribute::CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, 0u64);
        // SAFETY: the attribute has 64 bits. The address is only looked up.
        unsafe { call!(cuPointerGetAttributes(1, &mut attribute, &mut (&raw mut kinds).cast(), address as u64)) }?;
        Ok(kinds & u64::from(sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_FABRIC.0) != 0)
    }

    /// How many of `len` bytes at `address` one registration with a NIC can take: those that are GPU
    /// memory without a hole, as far as their reservation goes. That may be many mappings.
    pub(crate) fn registrable_len(&self, address: usize, len: usize) -> Result<usize> {
        let limit = self.reservation_around(address)?.end.min(address + len);
        let mut end = address;
        while end < limit
            && let (Residence::Gpu(_), allocation) = self.locate(end)?
        {
            // UCX shares such memory over NVLink by the handle of a registration's first mapping alone.
            if end > address && (self.has_fabric_handle(address)? || self.has_fabric_handle(end)?) {
                break;
            }
            end = allocation.end.min(limit);
        }
        if end == address {
            return Err(Error::invalid(format!("the address {address:#x} is not GPU memory")));
        }
        Ok(end - address)
    }

    /// Queues a copy between any two of host and GPU memory.
    ///
    /// # Safety
    /// Both ranges stay valid until the copy has run.
    pub(crate) unsafe fn copy(&self, stream: Stream, to: usize, from: usize, len: usize) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller vouches for the ranges.
        match unsafe { sys::cuMemcpyAsync(to as u64, from as u64, len, stream.handle()) } {
            // SAFETY: as above.
            CUresult::CUDA_ERROR_INVALID_VALUE => unsafe { self.copy_by_allocation(stream, to, from, len) },
            result => check("cuMemcpyAsync", result),
        }
    }

    /// The driver refuses a range that runs from one allocation into the next, as merged
    /// neighbours may.
    #[cold]
    unsafe fn copy_by_allocation(&self, stream: Stream, to: usize, from: usize, len: usize) -> Result<()> {
        let room = |address| -> Result<usize> {
            let (residence, allocation) = self.locate(address)?;
            Ok(if residence == Residence::Unknown { usize::MAX } else { allocation.end - address })
        };
        let mut done = 0;
        while done < len {
            let part = (len - done).min(room(to + done)?).min(room(from + done)?);
            // SAFETY: the caller vouches for the ranges.
            unsafe { call!(cuMemcpyAsync((to + done) as u64, (from + done) as u64, part, stream.handle())) }?;
            done += part;
        }
        Ok(())
    }

    /// Queues copies, each `[from, to, len]`, that may run in any order.
    ///
    /// # Safety
    /// Every range stays valid until the copies have run.
    pub(crate) unsafe fn copy_all(&self, stream: Stream, copies: &[[usize; 3]], list: &mut CopyList) -> Result<()> {
        let is_batched = copies.len() >= MIN_BATCHED_COPIES && has_batched_copy();
        // SAFETY: the caller vouches for the ranges.
        if is_batched && unsafe { self.copy_batch(stream, copies, list) }.is_ok() {
            return Ok(());
        }
        // The batched call also refuses the null stream. Copying twice what it did queue is harmless.
        // SAFETY: as above.
        copies.iter().try_for_each(|&[from, to, len]| unsafe { self.copy(stream, to, from, len) })
    }

    unsafe fn copy_batch(&self, stream: Stream, copies: &[[usize; 3]], list: &mut CopyList) -> Result<(), ()> {
        let _entered = self.enter().map_err(drop)?;
        list.from.splice(.., copies.iter().map(|&[from, ..]| from as u64));
        list.to.splice(.., copies.iter().map(|&[_, to, _]| to as u64));
        list.lengths.splice(.., copies.iter().map(|&[.., len]| len));
        // SAFETY: zero is a valid value of every field.
        let mut attributes: sys::CUmemcpyAttributes = unsafe { std::mem::zeroed() };
        attributes.srcAccessOrder = sys::CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
        // Within one GPU the driver would otherwise use SMs.
        attributes.flags = sys::CUmemcpyFlags::CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE as u32;
        let (to, from, lengths) = (list.to.as_mut_ptr(), list.from.as_mut_ptr(), list.lengths.as_mut_ptr());
        // SAFETY: the three arrays have this length, and the caller vouches for the ranges.
        let result = unsafe {
            sys::cuMemcpyBatchAsync(
                to,
                from,
                lengths,
                copies.len(),
                &mut attributes,
                &mut 0,
                1,
                &mut 0,
                stream.handle(),
            )
        };
        if result == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(()) }
    }
}
