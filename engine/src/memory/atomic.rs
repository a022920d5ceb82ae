//! Memory that is only ever touched through atomics, so that whatever a peer writes there gives wrong
//! values at worst, and never undefined behaviour.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use spinlane_ring::mapping::HostMapping;
use spinlane_ring::parcel::{Claim, Descriptor};
use spinlane_ring::returns::ReturnSlot;
use spinlane_ring::segment::Segment;

use crate::error::{Error, Result};

/// # Safety
/// The type consists of atomics and padding alone.
pub(crate) unsafe trait AtomicLayout: Sync {}

// SAFETY: each is made of atomics.
unsafe impl AtomicLayout for Claim {}
// SAFETY: as above.
unsafe impl AtomicLayout for Descriptor {}
// SAFETY: as above.
unsafe impl AtomicLayout for ReturnSlot {}
// SAFETY: as above.
unsafe impl AtomicLayout for AtomicU64 {}

/// A mapping that starts out as zeros. Clones share it.
#[derive(Clone)]
pub(crate) struct AtomicMemory {
    start: NonNull<u8>,
    len: usize,
    _mapping: Arc<dyn Send + Sync>,
}

// SAFETY: the pointer is to the mapping, and gives access to atomics alone.
unsafe impl Send for AtomicMemory {}
// SAFETY: as above.
unsafe impl Sync for AtomicMemory {}

impl AtomicMemory {
    /// Memory that other processes map too. Storing to a segment that is mapped read-only faults.
    pub(crate) fn shared(segment: Segment) -> Self {
        Self::over(segment.as_ptr(), segment.len(), Arc::new(segment))
    }

    /// Memory of this process alone, which takes no descriptor.
    pub(crate) fn private(len: usize) -> Result<Self> {
        let mapping =
            HostMapping::private(len).map_err(|cause| Error::system(format_args!("map {len} bytes"), cause))?;
        Ok(Self::over(mapping.as_ptr(), len, Arc::new(mapping)))
    }

    fn over(start: *mut u8, len: usize, mapping: Arc<dyn Send + Sync>) -> Self {
        Self { start: NonNull::new(start).expect("a mapping is not null"), len, _mapping: mapping }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// # Panics
    /// If the values are misaligned or lie outside the memory.
    #[inline]
    pub(crate) fn view<T: AtomicLayout>(&self, offset: usize, count: usize) -> &[T] {
        let end = offset.saturating_add(count.saturating_mul(size_of::<T>()));
        assert!(offset.is_multiple_of(align_of::<T>()) && end <= self.len);
        // SAFETY: the values are in range, a mapping starts at a page, and atomics are valid for any bits.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().add(offset).cast(), count) }
    }
}

#[inline]
pub(crate) fn store_bytes(words: &[AtomicU64], bytes: &[u8]) {
    let (whole, rest) = bytes.as_chunks();
    for (word, chunk) in words.iter().zip(whole) {
        word.store(u64::from_le_bytes(*chunk), Relaxed);
    }
    if !rest.is_empty() {
        words[whole.len()].store(rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)), Relaxed);
    }
}

pub(crate) fn load_bytes(words: &[AtomicU64], bytes: &mut [u8]) {
    let (whole, rest) = bytes.as_chunks_mut();
    for (chunk, word) in whole.iter_mut().zip(words) {
        *chunk = word.load(Relaxed).to_le_bytes();
    }
    if !rest.is_empty() {
        rest.copy_from_slice(&words[whole.len()].load(Relaxed).to_le_bytes()[..rest.len()]);
    }
}
