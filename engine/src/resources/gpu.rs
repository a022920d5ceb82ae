//! The GPU's work for operations: which stream each one's copies go on, and when they have ended.

use super::Resources;
use crate::copy::{Batch, Direction, GatherLauncher, GpuQueue, GpuSignal, Method, StreamClass};
use crate::error::{Error, ErrorKind};
use crate::memory::Span;
use crate::ops::{Flags, Steps};
use crate::sys::cuda::Stream;

impl Resources {
    pub(super) fn begin_on_gpu(&mut self, op: u16) {
        self.streams[usize::from(op)] = None;
        if self.ops.is_gated(op) {
            let arguments = self.ops.arguments(op);
            if let (Some(event), Some(gpu)) = (arguments.after_event.clone(), &mut self.gpu) {
                gpu.watch(arguments.after, event, GpuSignal::Gate { op });
            }
        }
    }

    /// Whether a copy or a gate has yet to signal.
    #[inline]
    pub(crate) fn awaits_gpu(&self) -> bool {
        self.gpu.as_ref().is_some_and(GpuQueue::is_busy)
    }

    /// Whether a copy, rather than only a gate, is in flight.
    pub(crate) fn is_gpu_copying(&self) -> bool {
        self.gpu.as_ref().is_some_and(GpuQueue::is_copying)
    }

    /// Waits for every copy in flight, and tells no service of them.
    pub(crate) fn wait_for_gpu_copies(&mut self) {
        while let Some(gpu) = self.gpu.as_mut().filter(|gpu| gpu.is_copying()) {
            if gpu.next_fired(&mut 0).is_none() {
                std::thread::yield_now();
            }
        }
    }

    /// Queues a copy that the GPU makes. The service hears of its end with `progress`.
    ///
    /// # Safety
    /// Both spans stay valid while the operation is copying.
    pub(crate) unsafe fn copy(&mut self, op: u16, to: Span, from: Span, progress: usize) -> Result<(), ErrorKind> {
        let stream = self.stream_of(op, StreamClass::Messages, Direction::between(from.on_gpu, to.on_gpu))?;
        // SAFETY: the caller vouches for the spans.
        let queued = unsafe { self.gpu()?.copy(stream, to, from, GpuSignal::Copied { op, progress }) };
        self.count_copy(op, queued)
    }

    /// Whether a window of a peer's is host memory that this lane's GPU could not pin.
    #[inline]
    pub(crate) fn is_unpinned(&self, window: Span) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| gpu.is_unpinned(window))
    }

    /// Whether this lane has a GPU, which can read the host memory of peers.
    pub(crate) fn pins_peers_memory(&self) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| gpu.launcher.pins_peers_memory())
    }

    /// As `copy`, from such a window to the GPU. The call lasts as long as the bytes take to get there,
    /// and waits for no stream of the caller's.
    ///
    /// # Safety
    /// As for `copy`.
    pub(crate) unsafe fn copy_unpinned(
        &mut self,
        op: u16,
        to: Span,
        from: Span,
        progress: usize,
    ) -> Result<(), ErrorKind> {
        let flags = self.ops.flags(op);
        if !(flags.has(Flags::ORDERED) && flags.has(Flags::GATED)) {
            // SAFETY: the caller vouches for the spans.
            return unsafe { self.copy(op, to, from, progress) };
        }
        let stream = self.stream_of(op, StreamClass::Messages, Direction::ToGpu)?;
        // SAFETY: as above.
        let queued = unsafe { self.gpu()?.upload_and_copy(stream, to, from, GpuSignal::Copied { op, progress }) };
        self.count_copy(op, queued)
    }

    /// As `copy`, for a batch of scattered pieces.
    ///
    /// # Safety
    /// The GPU can reach the pieces while the operation is copying.
    pub(crate) unsafe fn launch(
        &mut self,
        op: u16,
        (class, direction): (StreamClass, Direction),
        batch: Batch,
        method: Method,
        progress: usize,
    ) -> Result<(), ErrorKind> {
        let stream = match self.stream_of(op, class, direction) {
            Ok(stream) => stream,
            Err(reason) => {
                self.gpu()?.discard(batch);
                return Err(reason);
            }
        };
        // SAFETY: the caller vouches for the pieces.
        let queued = unsafe { self.gpu()?.launch(stream, batch, method, GpuSignal::Copied { op, progress }) };
        self.count_copy(op, queued)
    }

    fn count_copy(&mut self, op: u16, queued: Result<(), Error>) -> Result<(), ErrorKind> {
        queued.map(|()| self.ops.begin_copy(op)).map_err(|error| self.report(op, error))
    }

    /// A CUDA error may concern more than one operation, so it is logged too.
    #[cold]
    fn report(&mut self, op: u16, error: Error) -> ErrorKind {
        self.ops.explain(op, error.clone());
        error.logged()
    }

    #[inline]
    fn gpu(&mut self) -> Result<&mut GpuQueue, ErrorKind> {
        self.gpu.as_mut().ok_or(ErrorKind::PathUnavailable)
    }

    #[inline]
    pub(crate) fn launcher(&mut self) -> Result<&mut GatherLauncher, ErrorKind> {
        self.gpu().map(|gpu| &mut gpu.launcher)
    }

    /// The copies of an operation go on one stream, so that they finish in order.
    fn stream_of(&mut self, op: u16, class: StreamClass, direction: Direction) -> Result<Stream, ErrorKind> {
        let usual = self.gpu()?.stream_for(class, direction);
        if self.ops.flags(op).has(Flags::ORDERED) && self.streams[usize::from(op)].is_none() {
            self.streams[usize::from(op)] = self.stream_in_order(op).map_err(|error| self.report(op, error))?;
        }
        Ok(*self.streams[usize::from(op)].get_or_insert(usual))
    }

    /// The stream on which an ordered operation follows the caller's work, if it must.
    fn stream_in_order(&mut self, op: u16) -> Result<Option<Stream>, Error> {
        let is_gated = self.ops.flags(op).has(Flags::GATED);
        let arguments = self.ops.arguments(op);
        match (arguments.after, arguments.then, &arguments.after_event, &mut self.gpu) {
            (after, then, ..) if is_gated && after == then => Ok(Some(then)),
            (after, _, Some(event), Some(gpu)) if is_gated => gpu.stream_behind(after, event).map(Some),
            _ => Ok(None),
        }
    }

    /// An ordered operation has queued all its copies: makes the caller's stream wait for them.
    pub(crate) fn order_callers_stream(&mut self, op: u16) -> Result<(), ErrorKind> {
        let then = self.ops.arguments(op).then;
        if let (Some(&Some(stream)), Some(gpu)) = (self.streams.get(usize::from(op)), &self.gpu) {
            gpu.hold(then, stream).map_err(|error| self.report(op, error))?;
        }
        self.ops.advance(op, Steps::QUEUED);
        Ok(())
    }

    /// The next signal that a service must hear of. `cursor` starts at 0 for each round.
    pub(crate) fn next_signal(&mut self, cursor: &mut usize) -> Option<(GpuSignal, Result<(), ErrorKind>)> {
        let (signal, status) = self.gpu.as_mut()?.next_fired(cursor)?;
        let status = status.map_err(|error| self.report(signal.op(), error));
        match signal {
            GpuSignal::Copied { op, .. } => self.ops.end_copy(op),
            GpuSignal::Gate { op } => self.ops.open_gate(op),
        }
        Some((signal, status))
    }
}
