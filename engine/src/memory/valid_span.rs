//! Memory that safe code may copy to and from.

use std::ops::Deref;
use std::sync::atomic::AtomicU64;

use super::Span;

/// A [`Span`] that its maker has vouched for. A plain span may lie in another process, or nowhere.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ValidSpan(Span);

impl ValidSpan {
    /// # Safety
    /// The memory stays mapped for as long as this value, or a part of it, is used in a copy, and
    /// until the GPU has finished such a copy. No reference in this process conflicts with them.
    #[inline]
    pub(crate) unsafe fn new(span: Span) -> Self {
        Self(span)
    }

    /// The part from `offset` on that is `len` long, if the span has it.
    #[inline]
    pub(crate) fn part(self, offset: usize, len: usize) -> Option<Self> {
        self.0.part(offset, len).map(Self)
    }

    /// Copies all of this host memory into shared words that only this side can write.
    #[inline]
    pub(crate) fn store_into(self, words: &[AtomicU64]) {
        assert!(!self.on_gpu && self.len <= size_of_val(words));
        // SAFETY: the span is valid host memory, and atomics may be written through a shared reference.
        unsafe { std::ptr::copy(self.address as *const u8, words.as_ptr().cast_mut().cast(), self.len) };
    }

    /// Fills the first `len` bytes from shared words, unless either is too short or this is not host memory.
    #[inline]
    pub(crate) fn load_start_from(self, words: &[AtomicU64], len: usize) -> bool {
        if len > size_of_val(words) || len > self.len || self.on_gpu {
            return false;
        }
        Self(Span { len, ..self.0 }).load_from(words);
        true
    }

    /// Fills all of this host memory from shared words. As with a pool, a faulty peer can only tear its own message.
    #[inline]
    pub(crate) fn load_from(self, words: &[AtomicU64]) {
        assert!((!self.on_gpu || self.len == 0) && self.len <= size_of_val(words));
        // SAFETY: the span is valid, and is host memory unless it is empty.
        unsafe { std::ptr::copy(words.as_ptr().cast(), self.address as *mut u8, self.len) };
    }
}

impl Deref for ValidSpan {
    type Target = Span;

    #[inline]
    fn deref(&self) -> &Span {
        &self.0
    }
}
