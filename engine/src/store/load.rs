//! Filling a store with a model.
//!
//! Reading the page cache is slower than PCIe, so several threads read. For a GPU each fills one
//! pinned buffer while the copy engine empties its other one.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::mm::Advice;
use serde::Serialize;
use spinlane_ring::segment::Access;

use super::manifest::MANIFEST_KEY;
use super::{Client, Manifest, Mapping, Tensor, frame};
use crate::copy::{StagingBuffer, StagingPool};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Locality;
use crate::sys::cpu::CpuMask;
use crate::sys::cuda::{Context, OwnedStream};

const TAG: &str = "weights";
const CHUNK_BYTES: usize = 2 << 20;
const MAX_THREADS: usize = 12;

/// The value of a tensor's own key.
#[derive(Serialize)]
struct TensorKeyValue<'a> {
    dtype: &'a str,
    shape: &'a [u64],
    len: usize,
}

impl Client {
    /// Writer: allocates what `manifest` needs, fills it, and records a key for each tensor and
    /// one for the manifest. The layout must be empty. It is not committed yet.
    ///
    /// `read(index, offset, bytes)` fills `bytes` from `offset` on in the tensor at `index`. It is
    /// called from several threads, once for each part and in no order, and its first error ends
    /// the load.
    pub fn load<E: From<Error> + Send>(
        &mut self,
        manifest: &Manifest,
        read: impl Fn(usize, usize, &mut [u8]) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        let encoded = manifest.encode()?;
        if self.lock() == Some(super::Lock::Write) && !self.allocations(None)?.is_empty() {
            return Err(Error::invalid("a model must be loaded before anything else is allocated").into());
        }
        let (mut ids, mut mappings) = (Vec::new(), Vec::new());
        for &size in &manifest.sizes {
            let id = self.allocate(size.max(1), TAG)?.id;
            mappings.push(self.map(&id)?);
            ids.push(id);
        }
        ModelLoader::new(manifest, &mappings, &read)?.run()?;
        for Tensor { name, dtype, shape, len, allocation, offset } in manifest.tensors() {
            let mut value = Vec::new();
            frame::pack(&TensorKeyValue { dtype, shape, len: *len }, &mut value);
            self.put(name, &ids[*allocation], *offset, &value)?;
        }
        Ok(self.put(MANIFEST_KEY, &ids[0], 0, &encoded)?)
    }
}

/// A stretch of an allocation, which may hold many small tensors or part of a large one.
struct LoadChunk {
    allocation: usize,
    bytes: Range<usize>,
    /// Where it is mapped.
    address: usize,
}

type ReadTensor<'a, E> = dyn Fn(usize, usize, &mut [u8]) -> Result<(), E> + Sync + 'a;

struct ModelLoader<'a, E> {
    /// The tensors that have bytes, with their indexes. They are in the order of their places.
    tensors: Vec<(usize, &'a Tensor)>,
    chunks: Vec<LoadChunk>,
    next_chunk: AtomicUsize,
    gpu: Option<&'static Context>,
    read: &'a ReadTensor<'a, E>,
}

impl<'a, E: From<Error> + Send> ModelLoader<'a, E> {
    /// `mappings` are writable, and nothing else knows of them.
    fn new(manifest: &'a Manifest, mappings: &'a [Mapping], read: &'a ReadTensor<'a, E>) -> Result<Self> {
        let mut chunks = Vec::new();
        for (allocation, (&size, mapping)) in manifest.sizes.iter().zip(mappings).enumerate() {
            drop(mapping.0.hold(Access::ReadWrite)?);
            let start = crate::memory::checked_part(mapping.0.span, 0, size)?.address;
            let chunk_at =
                |at: usize| LoadChunk { allocation, bytes: at..size.min(at + CHUNK_BYTES), address: start + at };
            chunks.extend((0..size).step_by(CHUNK_BYTES).map(chunk_at));
        }
        let tensors = manifest.tensors().iter().enumerate().filter(|(_, tensor)| tensor.len > 0).collect();
        Ok(Self { tensors, chunks, next_chunk: AtomicUsize::new(0), gpu: mappings[0].device().context()?, read })
    }

    fn run(&self) -> Result<(), E> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // A thread pays for its pinned buffers only over many chunks.
        let threads = cores.min(MAX_THREADS).min(self.chunks.len().div_ceil(8));
        std::thread::scope(|scope| {
            let start = |_| CpuMask::current().spawn_scoped(scope, "spinlane-load", || self.work());
            // A thread that cannot start leaves more for the others.
            let helpers: Vec<_> = (1..threads).flat_map(start).collect();
            let own = self.work();
            let join = |helper: std::thread::ScopedJoinHandle<'_, _>| {
                helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            helpers.into_iter().map(join).fold(own, Result::and)
        })
    }

    fn work(&self) -> Result<(), E> {
        // Relaxed: the count only deals out the chunks, and joining publishes their bytes.
        let chunks = std::iter::from_fn(|| self.chunks.get(self.next_chunk.fetch_add(1, Ordering::Relaxed)));
        let result = match self.gpu {
            Some(context) => self.fill_gpu(context, chunks),
            None => self.fill_host(chunks),
        };
        result.inspect_err(|_| self.next_chunk.store(self.chunks.len(), Ordering::Relaxed))
    }

    fn fill_host<'c>(&self, mut chunks: impl Iterator<Item = &'c LoadChunk>) -> Result<(), E> {
        chunks.try_for_each(|chunk| {
            let (start, len) = (chunk.address as *mut u8, chunk.bytes.len());
            // SAFETY: the chunk is mapped and writable, and this thread alone has it.
            let bytes = unsafe {
                // One call in place of a fault for each page. Older kernels take the faults.
                let _ = rustix::mm::madvise(start.cast(), len, Advice::LinuxPopulateWrite);
                std::slice::from_raw_parts_mut(start, len)
            };
            self.gather(chunk, bytes)
        })
    }

    fn fill_gpu<'c>(&self, context: &'static Context, chunks: impl Iterator<Item = &'c LoadChunk>) -> Result<(), E> {
        // The pool drops last, once the uploads have waited for their copies.
        let mut pool = StagingPool::new(2, CHUNK_BYTES, Locality { gpu: Some(context), numa_node: None })?;
        let mut uploads = [GpuUpload::new(context, &mut pool)?, GpuUpload::new(context, &mut pool)?];
        for (turn, chunk) in chunks.enumerate() {
            let upload = &mut uploads[turn % 2];
            self.gather(chunk, &mut upload.wait()?[..chunk.bytes.len()])?;
            // SAFETY: the chunk stays mapped, and the upload waits for its copy before it is
            // used again or dropped.
            unsafe {
                context.copy(upload.stream.get(), chunk.address, upload.buffer.span().address, chunk.bytes.len())
            }?;
        }
        Ok(uploads.iter_mut().try_for_each(|upload| upload.wait().map(drop))?)
    }

    /// Reads the parts of tensors that lie in the chunk, and zeroes the gaps between them.
    fn gather(&self, chunk: &LoadChunk, bytes: &mut [u8]) -> Result<(), E> {
        let Range { start, end } = chunk.bytes;
        let ends_before =
            |(_, tensor): &(_, &Tensor)| (tensor.allocation, tensor.offset + tensor.len) <= (chunk.allocation, start);
        let mut filled = 0;
        for &(index, tensor) in &self.tensors[self.tensors.partition_point(ends_before)..] {
            if (tensor.allocation, tensor.offset) >= (chunk.allocation, end) {
                break;
            }
            let (from, to) = (tensor.offset.max(start), (tensor.offset + tensor.len).min(end));
            bytes[filled..from - start].fill(0);
            (self.read)(index, from - tensor.offset, &mut bytes[from - start..to - start])?;
            filled = to - start;
        }
        bytes[filled..].fill(0);
        Ok(())
    }
}

/// A pinned buffer, and the stream that copies out of it.
struct GpuUpload {
    context: &'static Context,
    stream: OwnedStream,
    buffer: StagingBuffer,
}

impl GpuUpload {
    fn new(context: &'static Context, pool: &mut StagingPool) -> Result<Self> {
        Ok(Self { context, stream: OwnedStream::new(context, false)?, buffer: pool.take().ok_or(ErrorKind::Full)? })
    }

    /// The buffer, once its last copy has finished.
    fn wait(&mut self) -> Result<&mut [u8]> {
        self.context.synchronize(self.stream.get())?;
        // SAFETY: the buffer is ours alone, and no copy reads it now.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.buffer.span().address as *mut u8, CHUNK_BYTES) })
    }
}

impl Drop for GpuUpload {
    fn drop(&mut self) {
        // If waiting fails, the context is broken and runs nothing more.
        let _ = self.wait();
    }
}
