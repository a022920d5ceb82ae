//! The GPU's floor, and kernels to keep it busy. Both call the driver directly.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use cudarc::driver::sys::{self, CUresult};

use super::pair::{Carrier, Pair};
use super::payload::Payload;
use super::slot::Slot;
use crate::blocks::cuda::enter;
use crate::harness::{pin, spin_until};

macro_rules! call_driver {
    ($function:ident($($argument:expr),*)) => {
        $crate::relay::gpu::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(crate) use call_driver as call;

#[inline(always)]
pub(crate) fn check(function: &str, result: CUresult) -> Result<()> {
    ensure!(result == CUresult::CUDA_SUCCESS, "{function} failed with {result:?}");
    Ok(())
}

pub(crate) struct Stream(pub(crate) sys::CUstream);

impl Stream {
    pub(crate) fn new() -> Result<Self> {
        let mut stream = null_mut();
        // SAFETY: the driver writes one handle.
        unsafe { call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(Self(stream))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: we own the stream.
        unsafe {
            sys::cuStreamSynchronize(self.0);
            sys::cuStreamDestroy_v2(self.0);
        }
    }
}

pub(crate) struct Event(sys::CUevent);

impl Event {
    pub(crate) fn new() -> Result<Self> {
        let mut event = null_mut();
        // SAFETY: the driver writes one handle.
        unsafe { call!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }?;
        Ok(Self(event))
    }

    pub(crate) fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(cuEventRecord(self.0, stream.0)) }
    }

    pub(crate) fn has_fired(&self) -> Result<bool> {
        // SAFETY: the event is live.
        match unsafe { sys::cuEventQuery(self.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuEventQuery", result).map(|()| true),
        }
    }

    pub(crate) fn spin(&self) -> Result<()> {
        spin_until(|| self.has_fired().map(|fired| fired.then_some(())).transpose())?
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: we own the event.
        unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}

/// A bare loop through pinned shared memory. The receiver copies each chunk to the GPU while the
/// sender copies the next from it.
pub(crate) struct PinnedFloor {
    stream: Stream,
    /// One for each chunk.
    events: Vec<Event>,
    slot: Slot,
    /// The chunks of earlier messages.
    count: u64,
}

impl PinnedFloor {
    /// The numbers of chunks that are worth trying for `len` bytes. The floor is the quickest.
    pub(crate) fn chunk_counts(len: usize) -> Vec<usize> {
        let is_sensible = |chunks: &usize| (*chunks == 1 || len / chunks >= 64 << 10) && len / chunks <= 4 << 20;
        let mut counts: Vec<_> = (0..16).map(|power| 1 << power).filter(is_sensible).collect();
        counts.truncate(4);
        counts
    }

    pub(crate) fn new(pair: &Pair<'_>, len: usize, chunks: usize) -> Result<Self> {
        let (stream, slot) = (Stream::new()?, Slot::new(pair, len)?);
        let events = (0..chunks).map(|_| Event::new()).collect::<Result<_>>()?;
        // SAFETY: the range is mapped until it is unregistered.
        unsafe { call!(cuMemHostRegister_v2(slot.segment.as_ptr().cast(), slot.segment.len(), 0)) }?;
        Ok(Self { stream, events, slot, count: 0 })
    }

    /// The offset and length of a chunk.
    fn chunk(&self, index: usize, len: usize) -> (usize, usize) {
        let start_of = |index: usize| (len * index / self.events.len()).next_multiple_of(256).min(len);
        (start_of(index), start_of(index + 1) - start_of(index))
    }
}

impl Carrier for PinnedFloor {
    fn send(&mut self, source: &mut Payload) -> Result<()> {
        let (to, from, chunks) = (self.slot.data(source.len()), source.as_ptr() as u64, self.events.len());
        let mut done = 0;
        for queued in 0..chunks {
            let (offset, len) = self.chunk(queued, source.len());
            // SAFETY: the chunk is within both, and the slot is ours until we publish it.
            unsafe { call!(cuMemcpyDtoHAsync_v2(to.add(offset).cast(), from + offset as u64, len, self.stream.0)) }?;
            self.events[queued].record(&self.stream)?;
            while done < queued && self.events[done].has_fired()? {
                done += 1;
                self.slot.written().set(self.count + done as u64);
            }
        }
        for index in done..chunks {
            self.events[index].spin()?;
            self.slot.written().set(self.count + index as u64 + 1);
        }
        self.count += chunks as u64;
        self.slot.read().reach(self.count).map(drop)
    }

    fn recv(&mut self, destination: &mut Payload) -> Result<()> {
        let (to, from) = (destination.as_ptr() as u64, self.slot.data(destination.len()));
        for index in 0..self.events.len() {
            let (offset, len) = self.chunk(index, destination.len());
            self.count += 1;
            self.slot.written().reach(self.count)?;
            // SAFETY: the chunk is within both, and the sender waits for our flag.
            unsafe { call!(cuMemcpyHtoDAsync_v2(to + offset as u64, from.add(offset).cast(), len, self.stream.0)) }?;
        }
        self.events[0].record(&self.stream)?;
        self.events[0].spin()?;
        self.slot.read().set(self.count);
        Ok(())
    }
}

impl Drop for PinnedFloor {
    fn drop(&mut self) {
        // SAFETY: we registered the range, and no copy uses it once the stream is idle.
        unsafe {
            sys::cuStreamSynchronize(self.stream.0);
            sys::cuMemHostUnregister(self.slot.segment.as_ptr().cast());
        }
    }
}

/// Every thread spins for 2 ms of the GPU's clock.
const SPIN_KERNEL: &std::ffi::CStr = c"
.version 6.0
.target sm_60
.address_size 64
.visible .entry spin() {
    .reg .u64 now, end;
    .reg .pred early;
    mov.u64 end, %globaltimer;
    add.u64 end, end, 2000000;
again:
    mov.u64 now, %globaltimer;
    setp.lt.u64 early, now, end;
    @early bra again;
    ret;
}";
const QUEUED_KERNELS: usize = 4;
const BLOCKS: u32 = 256;
const THREADS_PER_BLOCK: u32 = 256;

/// Runs `measure` while a thread on `core` keeps kernels queued on a stream of its own. Returns
/// also how many of them ran.
pub(crate) fn while_busy<T>(ordinal: u32, core: usize, measure: impl FnOnce() -> Result<T>) -> Result<(T, usize)> {
    let stop = AtomicBool::new(false);
    let (started, start) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        let launcher = scope.spawn(|| pin(core).and_then(|()| launch_until(ordinal, started, &stop)));
        let measured = start.recv().map_err(anyhow::Error::from).and_then(|()| measure());
        stop.store(true, Ordering::Relaxed);
        let kernels = launcher.join().map_err(|_| anyhow!("the thread that launches kernels panicked"))??;
        Ok((measured?, kernels))
    })
}

fn launch_until(ordinal: u32, started: std::sync::mpsc::Sender<()>, stop: &AtomicBool) -> Result<usize> {
    enter(ordinal)?;
    let (mut module, mut kernel) = (null_mut(), null_mut());
    // SAFETY: both strings end with a zero, and the driver writes one handle in each call.
    unsafe {
        call!(cuModuleLoadData(&mut module, SPIN_KERNEL.as_ptr().cast()))?;
        call!(cuModuleGetFunction(&mut kernel, module, c"spin".as_ptr()))?;
    }
    let stream = Stream::new()?;
    let events = (0..QUEUED_KERNELS).map(|_| Event::new()).collect::<Result<Vec<_>>>()?;
    let mut launched = 0;
    while !stop.load(Ordering::Relaxed) {
        // An event that was never recorded counts as fired.
        let event = &events[launched % QUEUED_KERNELS];
        if !event.has_fired()? {
            std::thread::sleep(Duration::from_millis(1));
            continue;
        }
        let none = null_mut();
        // SAFETY: the kernel has no parameters and touches no memory.
        unsafe { call!(cuLaunchKernel(kernel, BLOCKS, 1, 1, THREADS_PER_BLOCK, 1, 1, 0, stream.0, none, none)) }?;
        event.record(&stream)?;
        launched += 1;
        if launched == 1 {
            started.send(())?;
        }
    }
    // SAFETY: the stream is live, and once it is idle nothing uses the module.
    unsafe { call!(cuStreamSynchronize(stream.0)).and_then(|()| call!(cuModuleUnload(module))) }?;
    Ok(launched)
}
