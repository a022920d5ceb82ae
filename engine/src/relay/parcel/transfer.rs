//! The copy between a caller's memory and a parcel's window, piece by piece.

#![expect(unsafe_code, reason = "this is where the relay's bytes are copied")]

use spinlane_ring::stores::Stores;

use crate::copy::{Direction, StreamClass, choose_method, copy_between_cores};
use crate::error::ErrorKind;
use crate::memory::{Span, ValidSpan};
use crate::relay::context::LinkContext;
use crate::relay::limits::{GPU_STEP_COST_BYTES, MAX_CACHED_WINDOW_BYTES, PASS_BYTES, STRIDES};

/// The caller's side of a copy.
#[derive(Clone, Copy)]
pub(crate) enum CallerMemory {
    Buffer(ValidSpan),
    /// The blocks that the operation's plan selects, in a cache that was registered.
    Blocks {
        on_gpu: bool,
    },
}

impl CallerMemory {
    #[inline]
    pub(crate) fn on_gpu(self) -> bool {
        match self {
            Self::Buffer(buffer) => buffer.on_gpu,
            Self::Blocks { on_gpu } => on_gpu,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    IntoWindow,
    OutOfWindow,
}

pub(crate) struct Transfer {
    pub(crate) memory: CallerMemory,
    /// The parcel's length.
    pub(crate) len: usize,
    /// Bytes whose copy has been started.
    pub(crate) queued: usize,
    /// Bytes whose copy has finished.
    pub(crate) copied: usize,
    /// Strides of a streaming parcel's window that the reader has emptied.
    pub(crate) strides: usize,
    /// How the CPU writes its destination, which for an owner is the window.
    stores: Stores,
}

impl Transfer {
    #[inline]
    pub(crate) fn new(memory: CallerMemory, len: usize) -> Self {
        Self { memory, len, queued: 0, copied: 0, strides: 0, stores: Stores::for_bytes(len) }
    }

    /// For an owner whose whole message is in its window already.
    #[inline]
    pub(crate) fn finished(source: ValidSpan) -> Self {
        Self { queued: source.len, copied: source.len, ..Self::new(CallerMemory::Buffer(source), source.len) }
    }

    /// For an owner, once it has a window.
    #[inline]
    pub(crate) fn set_window_bytes(&mut self, bytes: usize) {
        self.stores = if bytes > MAX_CACHED_WINDOW_BYTES { Stores::Streaming } else { Stores::Cached };
    }

    #[inline]
    pub(crate) fn is_copied(&self) -> bool {
        self.copied == self.len
    }

    /// How far the owner may write without overtaking the reader.
    #[inline]
    pub(crate) fn writable_bytes(&self, window_len: usize) -> usize {
        self.len.min(window_len + self.strides * (window_len / STRIDES))
    }

    /// The next piece of the window. It ends by `end`, which is past what has been queued.
    #[inline]
    pub(crate) fn next_piece(&self, window: ValidSpan, end: usize, max_len: usize) -> ValidSpan {
        let offset = if self.queued < window.len { self.queued } else { self.queued % window.len };
        let len = (end - self.queued).min(window.len - offset).min(max_len);
        window.part(offset, len).expect("the piece has been cut to the window")
    }

    /// Starts to copy the next bytes of the parcel, which lie at `piece`. The CPU's copy is over when
    /// this returns. It may take only a part of the piece, and with blocks none.
    #[inline]
    pub(crate) fn copy(
        &mut self,
        cx: &mut LinkContext<'_>,
        op: u16,
        piece: ValidSpan,
        flow: Flow,
    ) -> Result<(), ErrorKind> {
        let callers = match self.memory {
            CallerMemory::Buffer(buffer) => buffer.part(self.queued, piece.len).ok_or(ErrorKind::TooSmall)?,
            CallerMemory::Blocks { on_gpu } => return self.copy_blocks(cx, op, piece, flow, on_gpu),
        };
        let (to, from) = if flow == Flow::IntoWindow { (piece, callers) } else { (callers, piece) };
        let progress = self.queued + piece.len;
        if to.on_gpu || from.on_gpu {
            if flow == Flow::OutOfWindow && cx.lane.is_unpinned(*piece) {
                return self.copy_unpinned(cx, op, to, from);
            }
            // SAFETY: both spans are valid, and an operation that is copying keeps them so.
            unsafe { cx.lane.copy(op, *to, *from, progress) }?;
            self.queued = progress;
            cx.spend(GPU_STEP_COST_BYTES);
        } else {
            // If the owner changes the window meanwhile, the reader finds the parcel ended and fails.
            copy_between_cores(to, from, self.stores);
            (self.queued, self.copied) = (progress, progress);
            cx.spend(piece.len);
        }
        Ok(())
    }

    /// The CPU stages these bytes, so they count as its own copy does.
    #[cold]
    fn copy_unpinned(
        &mut self,
        cx: &mut LinkContext<'_>,
        op: u16,
        to: ValidSpan,
        from: ValidSpan,
    ) -> Result<(), ErrorKind> {
        let len = if cx.is_ordered(op) { from.len } else { from.len.min(PASS_BYTES) };
        // SAFETY: both spans are valid, and an operation that is copying keeps them so.
        unsafe { cx.lane.copy_unpinned(op, Span { len, ..*to }, Span { len, ..*from }, self.queued + len) }?;
        self.queued += len;
        cx.spend(len);
        Ok(())
    }

    /// Gathers or scatters as many blocks as one batch holds.
    fn copy_blocks(
        &mut self,
        cx: &mut LinkContext<'_>,
        op: u16,
        piece: ValidSpan,
        flow: Flow,
        on_gpu: bool,
    ) -> Result<(), ErrorKind> {
        let (mut piece, queued) = (*piece, self.queued);
        let direction = match flow {
            Flow::IntoWindow => Direction::between(on_gpu, piece.on_gpu),
            Flow::OutOfWindow => Direction::between(piece.on_gpu, on_gpu),
        };
        let mut cost_bytes = GPU_STEP_COST_BYTES;
        let bytes = cx.lane.with_plan(op, |lane, plan| {
            let (source, destination) = (&mut plan.source, &mut plan.destination);
            let batch = match (on_gpu, flow) {
                (false, _) if piece.on_gpu => return Err(ErrorKind::PathUnavailable),
                (false, _) => {
                    // SAFETY: whoever registered the cache vouches for the blocks, and the piece is valid.
                    let step = unsafe {
                        match flow {
                            Flow::IntoWindow => lane.copy_on_host(source, &mut piece, &mut plan.last_host_step),
                            Flow::OutOfWindow => lane.copy_on_host(&mut piece, destination, &mut plan.last_host_step),
                        }
                    };
                    cost_bytes = step.cost_bytes;
                    return Ok(step.bytes);
                }
                (true, Flow::IntoWindow) => lane.launcher()?.list(source, &mut piece, usize::MAX, usize::MAX),
                // SAFETY: the piece is valid.
                (true, Flow::OutOfWindow) => unsafe { lane.launcher()?.list_from_peer(piece, destination) },
            };
            let Some(batch) = batch else { return Ok(0) };
            let (bytes, method) = (
                batch.bytes,
                choose_method(batch.pieces, batch.bytes, direction == Direction::WithinGpu, plan.max_sms),
            );
            let class = if plan.is_background { StreamClass::Background } else { StreamClass::Urgent };
            // SAFETY: an operation that is copying keeps its blocks, and the batch names only pinned host memory.
            unsafe { lane.launch(op, (class, direction), batch, method, queued + bytes) }.map(|()| bytes)
        })?;
        self.queued += bytes;
        match (bytes, on_gpu) {
            // The descriptor arrays or the staging buffers are in use, so the rest waits for a later pass.
            (0, _) => cx.budget_bytes = 0,
            (_, true) => cx.spend(cost_bytes),
            (_, false) => {
                self.copied = self.queued;
                cx.spend(cost_bytes);
            }
        }
        Ok(())
    }
}
