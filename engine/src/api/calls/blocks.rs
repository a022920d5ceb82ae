//! The calls of the blocks service.

use crate::api::lane::LaneState;
use crate::api::submit::Draft;
use crate::api::{Completion, Lane, Operation, Options};
use crate::copy::Route;
use crate::error::{Error, ErrorKind, Result};
use crate::kv::{BlockSet, Blocks, KvCache, KvLayout, MemoryKind, Pieces, Plan};
use crate::memory::Span;
use crate::ops::{Action, Flags};
use crate::sys::cuda::Stream;

/// Copies of scattered pieces within this process.
impl Lane {
    /// Checks where a layout's memory lies, and makes it usable. Doing so again is harmless.
    ///
    /// # Safety
    /// The layout's regions are memory that may be read and written, and that no other layout's
    /// regions overlap unless the two are the same. While an operation on the cache is in flight
    /// or `held`, the memory stays as it is allocated and pinned now, and nothing else writes the
    /// blocks that the operation reads or touches those that it writes. GPU work that the
    /// operation's streams order counts as before or after it.
    pub unsafe fn register(&mut self, layout: &KvLayout) -> Result<KvCache> {
        self.0.check_alive()?;
        let cache = KvCache::register(layout, self.0.core.context.locality.gpu)?;
        self.0.slots.plans.warm(&cache);
        Ok(cache)
    }

    /// Copies blocks from one cache to another, or within one. However many there are, it
    /// completes once, with the bytes copied as its `len`.
    #[inline]
    pub fn copy_blocks(
        &mut self,
        token: u64,
        from: &KvCache,
        to: &KvCache,
        blocks: &Blocks<'_>,
        options: &Options,
    ) -> Result<Operation> {
        let draft = self.0.draft_copy_blocks(from, to, blocks, options)?;
        // SAFETY: whoever registered the caches vouches for their memory.
        unsafe { self.0.submit_unowned(token, draft) }.map_err(explain_refusal)
    }

    /// [`copy_blocks`](Self::copy_blocks), waiting for its completion.
    pub fn copy_blocks_blocking(
        &mut self,
        from: &KvCache,
        to: &KvCache,
        blocks: &Blocks<'_>,
        options: &Options,
    ) -> Result<Completion> {
        self.0.run(options, |state, options| state.draft_copy_blocks(from, to, blocks, options))
    }

    /// Copies any pieces of memory, in any order. The arrays may be reused once the call returns.
    ///
    /// # Safety
    /// Each piece lies in memory of the kind given, and no destination overlaps another piece.
    /// They are treated as [`register`](Self::register) asks of blocks.
    #[inline]
    pub unsafe fn copy_pieces(&mut self, token: u64, pieces: &Pieces<'_>, options: &Options) -> Result<Operation> {
        let draft = self.0.draft_copy(options, |plan, _| plan.copy_pieces(pieces))?;
        // SAFETY: the caller vouches for the pieces.
        unsafe { self.0.submit_unowned(token, draft) }.map_err(explain_refusal)
    }

    /// [`copy_pieces`](Self::copy_pieces), waiting for its completion.
    ///
    /// # Safety
    /// The same, for the length of the call.
    pub unsafe fn copy_pieces_blocking(&mut self, pieces: &Pieces<'_>, options: &Options) -> Result<Completion> {
        self.0.run(options, |state, options| state.draft_copy(options, |plan, _| plan.copy_pieces(pieces)))
    }

    /// Completes when the work that is on `stream` now has run.
    pub fn fence(&mut self, token: u64, stream: Stream, options: &Options) -> Result<Operation> {
        let draft = self.0.draft(Action::Fence, Span::default(), &options.after(stream))?;
        Ok(self.0.submit(token, draft))
    }

    /// [`fence`](Self::fence), waiting for its completion.
    pub fn fence_blocking(&mut self, stream: Stream, options: &Options) -> Result<()> {
        self.0
            .run(options, |state, options| state.draft(Action::Fence, Span::default(), &options.after(stream)))
            .map(drop)
    }
}

/// Why a copy that a stream was to wait for could not be queued whole.
#[cold]
fn explain_refusal(reason: ErrorKind) -> Error {
    match reason {
        ErrorKind::Full => Error::fixed(reason, "the pool of descriptors is in use; poll, and try again"),
        ErrorKind::TooLarge => Error::fixed(
            reason,
            "no stream can wait for a copy that needs more than the pool of descriptors; raise the lane's block_copies",
        ),
        _ => reason.into(),
    }
}

impl LaneState {
    #[inline]
    fn draft_copy_blocks(
        &mut self,
        from: &KvCache,
        to: &KvCache,
        blocks: &Blocks<'_>,
        options: &Options,
    ) -> Result<Draft> {
        from.check_usable_on(self.slots.device)?;
        to.check_usable_on(self.slots.device)?;
        let mut last_pairing = std::mem::take(&mut self.slots.plans.last_pairing);
        let draft = self.draft_copy(options, |plan, seen| plan.copy_blocks(from, to, blocks, seen, &mut last_pairing));
        self.slots.plans.last_pairing = last_pairing;
        draft
    }

    #[inline]
    fn draft_copy(
        &mut self,
        options: &Options,
        fill: impl FnOnce(&mut Plan, &mut BlockSet) -> Result<()>,
    ) -> Result<Draft> {
        options.check_max_sms()?;
        let mut draft = self.draft_planned(options, |plan, seen| {
            fill(plan, seen)?;
            let (from, to) = plan.kinds();
            let on_gpu = from == MemoryKind::Gpu || to == MemoryKind::Gpu;
            let route =
                Route::choose(plan, options.path, options.max_sms, options.then.is_some(), options.is_background)?;
            Ok((Action::Copy(route), Span { address: 0, len: plan.bytes, on_gpu }))
        })?;
        if options.is_background {
            draft.flag(Flags::BACKGROUND);
        }
        Ok(draft)
    }
}
