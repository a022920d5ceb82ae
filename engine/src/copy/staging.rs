//! Host buffers that bytes pass through where a GPU or a NIC cannot reach the caller's memory.

use spinlane_ring::segment::Access;

use crate::error::Result;
use crate::memory::{Locality, SharedMemory, Span, create_filled_segment};

/// Buffers of one size, resident from the start, and pinned if there is a GPU.
/// Whoever starts a copy with one keeps the pool alive until that copy has ended.
pub(crate) struct StagingPool {
    memory: SharedMemory,
    /// That of the pools which have been added to this one.
    added_memory: Vec<SharedMemory>,
    free: Vec<StagingBuffer>,
}

/// The right to use one buffer of a pool. It cannot be copied, so no buffer is given back twice.
#[derive(Debug)]
#[must_use = "the pool runs dry unless its buffers are given back"]
pub(crate) struct StagingBuffer(Span);

impl StagingPool {
    pub(crate) fn new(buffers: usize, buffer_bytes: usize, locality: Locality) -> Result<Self> {
        let segment = create_filled_segment("spinlane-staging", buffers * buffer_bytes, locality.numa_node)?.segment;
        if locality.gpu.is_none() {
            // A buffer that has been swapped out is only slower.
            let _ = segment.lock();
        }
        let memory = SharedMemory::host(segment, Access::ReadWrite, locality.gpu)?;
        let buffer_at = |index| memory.span().part(index * buffer_bytes, buffer_bytes).map(StagingBuffer);
        Ok(Self { free: (0..buffers).filter_map(buffer_at).collect(), memory, added_memory: Vec::new() })
    }

    /// All of the buffers that it was made with, for registering them.
    pub(crate) fn span(&self) -> Span {
        self.memory.span()
    }

    /// Takes over the buffers of another pool, which are of the same size.
    pub(crate) fn add(&mut self, other: Self) {
        self.free.extend(other.free);
        self.added_memory.extend(other.added_memory.into_iter().chain([other.memory]));
    }

    #[inline]
    pub(crate) fn free_buffers(&self) -> usize {
        self.free.len()
    }

    /// The buffer that was given back last, which is the likeliest to be in the CPU's cache.
    #[inline]
    pub(crate) fn take(&mut self) -> Option<StagingBuffer> {
        self.free.pop()
    }

    /// The buffer came from this pool, and no copy uses it any more.
    #[inline]
    pub(crate) fn give_back(&mut self, buffer: StagingBuffer) {
        self.free.push(buffer);
    }
}

impl StagingBuffer {
    #[inline]
    pub(crate) fn span(&self) -> Span {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_disjoint_and_come_back() {
        let mut pool = StagingPool::new(3, 4096, Locality { gpu: None, numa_node: None }).unwrap();
        let mut buffers: Vec<_> = std::iter::from_fn(|| pool.take()).collect();
        buffers.sort_by_key(|buffer| buffer.span().address);
        let start = buffers[0].span().address;
        let spans: Vec<_> = buffers.iter().map(|buffer| (buffer.span().address - start, buffer.span().len)).collect();
        assert_eq!(spans, [(0, 4096), (4096, 4096), (8192, 4096)]);
        pool.give_back(buffers.swap_remove(1));
        assert_eq!(pool.take().map(|buffer| buffer.span().address), Some(start + 4096));
        assert!(pool.take().is_none());
    }
}
