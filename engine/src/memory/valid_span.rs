//! Memory that safe code may copy to and from.

use std::ops::Deref;
use std::sync::atomic::AtomicU64;

use super::Span;
use super::atomic::{load_raw, store_bytes};

/// A [`Span`] that its maker has vouched for. A plain span may lie in another process, or nowhere.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ValidSpan(Span);

impl ValidSpan {
    /// # Safety
    /// The memory stays mapped for as long as this value, or a part of it, is used in a copy, and
    /// until the GPU has finished such a copy. No reference in this process conflicts with them.
    #[inline(always)]
    pub(crate) unsafe fn new(span: Span) -> Self {
        Self(span)
    }

    /// The part from `offset` on that is `len` long, if the span has it.
    #[inline(always)]
    pub(crate) fn part(self, offset: usize, len: usize) -> Option<Self> {
        self.0.part(offset, len).map(Self)
    }

    /// Copies all of this host memory into shared words.
    #[inline(always)]
    pub(crate) fn store_into(self, words: &[AtomicU64]) {
        if self.len > 0 {
            assert!(!self.on_gpu);
            // SAFETY: the span is valid, and is host memory.
            store_bytes(words, unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) });
        }
    }

    /// Fills all of this host memory from shared words.
    #[inline(always)]
    pub(crate) fn load_from(self, words: &[AtomicU64]) {
        assert!(!self.on_gpu || self.len == 0);
        // SAFETY: the span is valid, and is host memory unless it is empty.
        unsafe { load_raw(words, self.address as *mut u8, self.len) };
    }
}

impl Deref for ValidSpan {
    type Target = Span;

    #[inline(always)]
    fn deref(&self) -> &Span {
        &self.0
    }
}
