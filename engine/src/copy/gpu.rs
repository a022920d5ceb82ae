//! Copies that the GPU makes, and the polled events that say when they have finished.

use std::collections::VecDeque;
use std::sync::Arc;

use super::gather::{Batch, BatchBuffers, GatherLauncher};
use super::method::{Direction, Method};
use crate::error::{Error, Result};
use crate::memory::Span;
use crate::sys::cuda::{Context, CudaEvent, MemoryPool, OwnedStream, Stream};

const WARM_EVENTS: usize = 128;
const WARM_STREAMS: usize = 8;
const SIDE_STREAMS: usize = 8;
/// How much unused memory the pool of uploads keeps.
const KEPT_UPLOAD_BYTES: u64 = 64 << 20;

/// What a fired event means to the operation that waits for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GpuSignal {
    /// The caller's stream has reached the point where the operation may start.
    Gate { op: u16 },
    /// A copy has finished, and the operation has come this far.
    Copied { op: u16, progress: usize },
}

impl GpuSignal {
    pub(crate) fn op(self) -> u16 {
        let (Self::Gate { op } | Self::Copied { op, .. }) = self;
        op
    }
}

/// Each class has streams of its own, so that it never queues behind another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StreamClass {
    Messages,
    Urgent,
    Background,
}

struct PendingEvent {
    event: Arc<CudaEvent>,
    signal: GpuSignal,
    /// What the GPU reads until then.
    source: Option<CopySource>,
}

enum CopySource {
    Batch(BatchBuffers),
    /// An allocation from the pool of uploads.
    Upload(usize),
}

/// The unfired events of one stream. They fire in order, so only the first is polled, and a slow
/// stream holds up no other.
struct StreamEvents {
    stream: Stream,
    pending: VecDeque<PendingEvent>,
}

impl StreamEvents {
    fn new() -> Self {
        Self { stream: Stream::NULL, pending: VecDeque::with_capacity(WARM_EVENTS) }
    }
}

pub(crate) struct GpuQueue {
    context: &'static Context,
    pub(crate) launcher: GatherLauncher,
    /// By class, then direction.
    streams: Vec<OwnedStream>,
    /// For copies that are queued behind a caller's stream, which may be slow.
    side_streams: Vec<(Option<Stream>, OwnedStream)>,
    next_side_stream: usize,
    spare_events: Vec<Arc<CudaEvent>>,
    watched: Vec<StreamEvents>,
    pending: usize,
    /// Made on first use, since only a GPU that cannot pin read-only memory needs it.
    uploads: Option<MemoryPool>,
}

impl GpuQueue {
    pub(crate) fn new(context: &'static Context, launcher: GatherLauncher) -> Result<Self> {
        let classes = [StreamClass::Messages, StreamClass::Urgent, StreamClass::Background];
        let is_urgent = classes.into_iter().flat_map(|class| [class != StreamClass::Background; 3]);
        let stream = || OwnedStream::new(context, true);
        Ok(Self {
            context,
            launcher,
            streams: is_urgent.map(|is_urgent| OwnedStream::new(context, is_urgent)).collect::<Result<_>>()?,
            side_streams: (0..SIDE_STREAMS).map(|_| Ok((None, stream()?))).collect::<Result<_>>()?,
            next_side_stream: 0,
            spare_events: (0..WARM_EVENTS).map(|_| CudaEvent::new(context).map(Arc::new)).collect::<Result<_>>()?,
            watched: (0..WARM_STREAMS).map(|_| StreamEvents::new()).collect(),
            pending: 0,
            uploads: None,
        })
    }

    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        self.pending > 0
    }

    /// The stream for copies that wait for nothing.
    pub(crate) fn stream_for(&self, class: StreamClass, direction: Direction) -> Stream {
        self.streams[3 * class as usize + direction as usize].get()
    }

    /// A stream of ours whose next work waits for `event`, which was recorded on `after`.
    pub(crate) fn stream_behind(&mut self, after: Stream, event: &CudaEvent) -> Result<Stream> {
        let index = self.side_streams.iter().position(|(follows, _)| *follows == Some(after)).unwrap_or_else(|| {
            // A stream that still waits for another of the caller's is the last resort.
            let is_idle = |index: &usize| self.watched_index(self.side_streams[*index].1.get()).is_none();
            let oldest = self.next_side_stream;
            (oldest..SIDE_STREAMS).chain(0..oldest).find(is_idle).unwrap_or(oldest)
        });
        self.next_side_stream = (index + 1) % SIDE_STREAMS;
        let (follows, stream) = &mut self.side_streams[index];
        *follows = Some(after);
        event.hold(stream.get())?;
        Ok(stream.get())
    }

    /// Queues a copy of `from.len` bytes. On an error, nothing of it is in flight.
    ///
    /// # Safety
    /// Both spans stay valid until `signal` comes back.
    pub(crate) unsafe fn copy(&mut self, stream: Stream, to: Span, from: Span, signal: GpuSignal) -> Result<()> {
        // SAFETY: the caller vouches for the spans.
        let event = self
            .queue(stream, |gpu_queue| unsafe { gpu_queue.context.copy(stream, to.address, from.address, from.len) })?;
        self.enqueue_event(stream, PendingEvent { event, signal, source: None });
        Ok(())
    }

    /// Whether a window of a peer's is host memory that could not be pinned.
    #[inline]
    pub(crate) fn is_unpinned(&self, window: Span) -> bool {
        !window.on_gpu && self.context.has_left_unpinned(window.address)
    }

    /// As `copy`, from unpinned memory, on a stream that may be stalled. The driver would make the call
    /// wait for that stream, so the bytes go to the GPU at once, and the stream copies them from there.
    ///
    /// # Safety
    /// As for `copy`.
    pub(crate) unsafe fn upload_and_copy(
        &mut self,
        stream: Stream,
        to: Span,
        from: Span,
        signal: GpuSignal,
    ) -> Result<()> {
        let (context, own_stream) = (self.context, self.stream_for(StreamClass::Messages, Direction::ToGpu));
        if self.uploads.is_none() {
            self.uploads = MemoryPool::new(context, KEPT_UPLOAD_BYTES).ok();
        }
        let Some(upload) = self.uploads.as_ref().and_then(|pool| pool.allocate(from.len, own_stream).ok()) else {
            // SAFETY: the caller vouches for the spans. On a full GPU, waiting is better than failing.
            return unsafe { self.copy(stream, to, from, signal) };
        };
        // SAFETY: the caller vouches for the spans, and the upload is freed only after its copy.
        let queued = self.queue(stream, |_| unsafe {
            context.copy(own_stream, upload, from.address, from.len)?;
            context.synchronize(own_stream)?;
            context.copy(stream, to.address, upload, from.len)
        });
        let event = queued.inspect_err(|_| self.take_back(CopySource::Upload(upload)))?;
        self.enqueue_event(stream, PendingEvent { event, signal, source: Some(CopySource::Upload(upload)) });
        Ok(())
    }

    /// No copy reads it any more.
    fn take_back(&mut self, source: CopySource) {
        match (source, &self.uploads) {
            (CopySource::Batch(lent), _) => self.launcher.take_back(lent),
            (CopySource::Upload(address), pool) => {
                let own_stream = self.stream_for(StreamClass::Messages, Direction::ToGpu);
                // SAFETY: the address is that pool's, and whatever wrote it is on this stream.
                pool.iter().for_each(|pool| _ = unsafe { pool.free(address, own_stream) }.map_err(Error::logged));
            }
        }
    }

    /// As `copy`, for scattered pieces.
    ///
    /// # Safety
    /// The GPU can reach all that the batch describes until `signal` comes back.
    pub(crate) unsafe fn launch(
        &mut self,
        stream: Stream,
        batch: Batch,
        method: Method,
        signal: GpuSignal,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the pieces.
        match self.queue(stream, |gpu_queue| unsafe { gpu_queue.launcher.launch(stream, &batch, method) }) {
            Ok(event) => {
                self.enqueue_event(stream, PendingEvent { event, signal, source: Some(CopySource::Batch(batch.lent)) });
                Ok(())
            }
            Err(error) => {
                self.discard(batch);
                Err(error)
            }
        }
    }

    /// Takes back a batch that is not in flight.
    pub(crate) fn discard(&mut self, batch: Batch) {
        self.launcher.take_back(batch.lent);
    }

    /// Queues `work`, and returns an event that fires behind it.
    #[inline]
    fn queue(&mut self, stream: Stream, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<Arc<CudaEvent>> {
        let event = match self.spare_events.pop() {
            Some(event) => event,
            None => Arc::new(CudaEvent::new(self.context)?),
        };
        if let Err(error) = work(self).and_then(|()| event.record(stream)) {
            // With no event, waiting is the only way to know that what was queued is over.
            drop(self.context.synchronize(stream));
            self.spare_events.push(event);
            return Err(error);
        }
        Ok(event)
    }

    /// Makes `waiter` wait for the copies queued on `stream` so far.
    pub(crate) fn hold(&self, waiter: Stream, stream: Stream) -> Result<()> {
        match self.watched_index(stream).and_then(|events| self.watched[events].pending.back()) {
            Some(last) if waiter != stream => last.event.hold(waiter),
            _ => Ok(()),
        }
    }

    /// Brings `signal` back once `event`, which was recorded on `stream`, has fired.
    pub(crate) fn watch(&mut self, stream: Stream, event: Arc<CudaEvent>, signal: GpuSignal) {
        self.enqueue_event(stream, PendingEvent { event, signal, source: None });
    }

    fn enqueue_event(&mut self, stream: Stream, pending: PendingEvent) {
        let vacant = || self.watched.iter().position(|events| events.pending.is_empty());
        let index = self.watched_index(stream).or_else(vacant).unwrap_or_else(|| {
            self.watched.push(StreamEvents::new());
            self.watched.len() - 1
        });
        self.watched[index].stream = stream;
        self.watched[index].pending.push_back(pending);
        self.pending += 1;
    }

    fn watched_index(&self, stream: Stream) -> Option<usize> {
        self.watched.iter().position(|events| events.stream == stream && !events.pending.is_empty())
    }

    /// The next signal whose event has fired or failed. `cursor` starts at 0 for each round.
    pub(crate) fn next_fired(&mut self, cursor: &mut usize) -> Option<(GpuSignal, Result<()>)> {
        while let Some(events) = self.watched.get_mut(*cursor) {
            let fired = events.pending.front().map_or(Ok(false), |first| first.event.has_fired());
            if fired == Ok(false) {
                *cursor += 1;
                continue;
            }
            let PendingEvent { event, signal, source } = events.pending.pop_front()?;
            source.into_iter().for_each(|source| self.take_back(source));
            self.pending -= 1;
            if matches!(signal, GpuSignal::Copied { .. }) {
                self.spare_events.push(event);
            }
            return Some((signal, fired.map(drop)));
        }
        None
    }

    /// Whether a copy, rather than only a gate, is still in flight.
    pub(crate) fn is_copying(&self) -> bool {
        self.watched
            .iter()
            .flat_map(|events| &events.pending)
            .any(|pending| matches!(pending.signal, GpuSignal::Copied { .. }))
    }
}
