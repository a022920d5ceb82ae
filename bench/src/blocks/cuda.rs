//! The driver's own ways to copy, called directly.

use std::ptr::null_mut;

use anyhow::Result;
use cudarc::driver::sys::{self, CUevent_flags, CUresult};

use crate::harness::spin_until;
use crate::relay::gpu::{call, check};

/// Makes a GPU's primary context current. The engine must have loaded the driver.
pub(crate) fn enter(ordinal: u32) -> Result<()> {
    let (mut device, mut context) = (0, null_mut());
    // SAFETY: the driver writes one handle in each of the first two calls.
    unsafe {
        call!(cuDeviceGet(&mut device, ordinal as i32))?;
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        call!(cuCtxSetCurrent(context))
    }
}

/// `cuMemcpyBatchAsync` came with CUDA 12.8.
pub(crate) fn has_batched_copy() -> bool {
    // SAFETY: the engine has loaded the driver. The symbol is not called.
    unsafe { sys::culib().get::<fn()>(b"cuMemcpyBatchAsync") }.is_ok()
}

/// A stream, with events to mark the start and the end of its work.
pub(crate) struct Queue {
    pub(crate) stream: sys::CUstream,
    start: sys::CUevent,
    end: sys::CUevent,
}

impl Queue {
    /// Events that keep time are slower to poll.
    pub(crate) fn new(keeps_time: bool) -> Result<Self> {
        let flags = if keeps_time { CUevent_flags::CU_EVENT_DEFAULT } else { CUevent_flags::CU_EVENT_DISABLE_TIMING };
        let (mut stream, mut start, mut end) = (null_mut(), null_mut(), null_mut());
        // SAFETY: the driver writes one handle in each call.
        unsafe {
            call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
            call!(cuEventCreate(&mut start, flags as u32))?;
            call!(cuEventCreate(&mut end, flags as u32))?;
        }
        Ok(Self { stream, start, end })
    }

    /// # Safety
    /// Both ranges stay valid until the queue is idle.
    pub(crate) unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        unsafe { call!(cuMemcpyAsync(to, from, len, self.stream)) }
    }

    /// # Safety
    /// The arrays are equally long, and their ranges stay valid until the queue is idle.
    pub(crate) unsafe fn copy_batch(&self, to: &[u64], from: &[u64], lengths: &[usize]) -> Result<()> {
        // SAFETY: zero is a valid value of every field.
        let mut attributes: sys::CUmemcpyAttributes = unsafe { std::mem::zeroed() };
        attributes.srcAccessOrder = sys::CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
        let (to, from, sizes) = (to.as_ptr().cast_mut(), from.as_ptr().cast_mut(), lengths.as_ptr().cast_mut());
        // SAFETY: the driver only reads the arrays, and the caller vouches for them.
        unsafe {
            call!(cuMemcpyBatchAsync(to, from, sizes, lengths.len(), &mut attributes, &mut 0, 1, &mut 0, self.stream))
        }
    }

    pub(crate) fn mark_start(&self) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(cuEventRecord(self.start, self.stream)) }
    }

    pub(crate) fn mark_end(&self) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(cuEventRecord(self.end, self.stream)) }
    }

    pub(crate) fn has_ended(&self) -> Result<bool> {
        // SAFETY: the event is live.
        match unsafe { sys::cuEventQuery(self.end) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuEventQuery", result).map(|()| true),
        }
    }

    pub(crate) fn await_end(&self) -> Result<()> {
        spin_until(|| self.has_ended().map(|has_ended| has_ended.then_some(())).transpose())?
    }

    /// From the start to the end, by the GPU's clock.
    pub(crate) fn elapsed(&self) -> Result<std::time::Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: the events are live, and the driver writes one number.
        unsafe { call!(cuEventElapsedTime(&mut milliseconds, self.start, self.end)) }?;
        Ok(std::time::Duration::from_secs_f32(milliseconds / 1e3))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: we own the handles.
        unsafe {
            sys::cuStreamSynchronize(self.stream);
            sys::cuEventDestroy_v2(self.start);
            sys::cuEventDestroy_v2(self.end);
            sys::cuStreamDestroy_v2(self.stream);
        }
    }
}
