//! Streams, events, and the work that is queued on them.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureStatus};

use super::{Context, call, check};
use crate::error::{ErrorKind, Result};

/// A caller's CUDA stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(usize);

impl Stream {
    /// CUDA's legacy default stream. To name no stream, leave the option out instead.
    pub const NULL: Self = Self(0);

    /// Wraps a `CUstream` or `cudaStream_t`.
    ///
    /// # Safety
    /// During each call that is given the stream, it is a live stream in the primary context of
    /// that lane's GPU. It may be destroyed while operations are in flight.
    pub unsafe fn from_raw(stream: *mut c_void) -> Self {
        Self(stream as usize)
    }

    /// The `CUstream`.
    pub fn as_raw(self) -> *mut c_void {
        self.0 as *mut c_void
    }

    /// Whether this is `CU_STREAM_PER_THREAD`, which means another stream on each thread.
    pub(crate) fn is_per_thread(self) -> bool {
        self.0 == 2
    }

    pub(super) fn handle(self) -> sys::CUstream {
        self.as_raw().cast()
    }
}

impl Context {
    /// Refuses a stream whose work would go into a graph.
    pub(crate) fn check_not_capturing(&self, stream: Stream) -> Result<()> {
        let _entered = self.enter()?;
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is live, and the driver writes one status.
        let result = unsafe { sys::cuStreamIsCapturing(stream.handle(), &mut status) };
        // "Implicit": the null stream would join the capture of a blocking stream.
        if result == CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
            || status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
        {
            return Err(ErrorKind::Capturing.into());
        }
        check("cuStreamIsCapturing", result)
    }

    /// Waits for one stream.
    pub(crate) fn synchronize(&self, stream: Stream) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the stream is live.
        unsafe { call!(cuStreamSynchronize(stream.handle())) }
    }

    /// Queues the zeroing of GPU memory.
    ///
    /// # Safety
    /// The range stays valid until that has run.
    pub(crate) unsafe fn zero(&self, stream: Stream, address: usize, len: usize) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller vouches for the range.
        unsafe { call!(cuMemsetD8Async(address as u64, 0, len, stream.handle())) }
    }
}

/// A stream of our own, which does not synchronise with the null stream.
pub(crate) struct OwnedStream {
    context: &'static Context,
    stream: Stream,
}

impl OwnedStream {
    /// An urgent stream's kernels get free SMs before those of ordinary streams.
    pub(crate) fn new(context: &'static Context, urgent: bool) -> Result<Self> {
        let _entered = context.enter()?;
        let (mut raw, mut lowest, mut highest) = (null_mut(), 0, 0);
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the driver writes two integers and one handle.
        unsafe {
            call!(cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
            call!(cuStreamCreateWithPriority(&mut raw, flags, if urgent { highest } else { lowest }))?;
        }
        Ok(Self { context, stream: Stream(raw as usize) })
    }

    pub(crate) fn get(&self) -> Stream {
        self.stream
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: we own the stream. Its queued work still runs.
        self.context.clean_up(|| unsafe { call!(cuStreamDestroy_v2(self.stream.handle())) });
    }
}

/// A reusable event that is polled, never slept on.
pub(crate) struct CudaEvent {
    context: &'static Context,
    raw: sys::CUevent,
}

// SAFETY: an event may be used from any thread, and from several at once.
unsafe impl Send for CudaEvent {}
// SAFETY: as above.
unsafe impl Sync for CudaEvent {}

impl CudaEvent {
    pub(crate) fn new(context: &'static Context) -> Result<Self> {
        let _entered = context.enter()?;
        let mut raw = null_mut();
        // SAFETY: the driver writes one handle.
        unsafe { call!(cuEventCreate(&mut raw, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }?;
        Ok(Self { context, raw })
    }

    pub(crate) fn record(&self, stream: Stream) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: both handles are live.
        unsafe { call!(cuEventRecord(self.raw, stream.handle())) }
    }

    pub(crate) fn has_fired(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the event is live.
        match unsafe { sys::cuEventQuery(self.raw) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuEventQuery", result).map(|()| true),
        }
    }

    /// Makes later work on `stream` wait for the event as it is recorded now.
    pub(crate) fn hold(&self, stream: Stream) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: both handles are live.
        unsafe { call!(cuStreamWaitEvent(stream.handle(), self.raw, 0)) }
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // SAFETY: we own the event.
        self.context.clean_up(|| unsafe { call!(cuEventDestroy_v2(self.raw)) });
    }
}
