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

/// The same for a tensor with strides. It has no `shape`, so a reader that knows nothing of strides fails.
#[derive(Serialize)]
struct StridedKeyValue<'a> {
    dtype: &'a str,
    strided_shape: &'a [u64],
    strides: &'a [u64],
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
        let mut ids = Vec::new();
        let mappings = self.allocate_for_weights(&manifest.sizes, &mut ids)?;
        ModelLoader::new(&manifest.sizes, &parts_of(manifest.tensors(), 0), &mappings, &read)?.run()?;
        self.put_tensor_keys(manifest.tensors(), &ids)?;
        Ok(self.put(MANIFEST_KEY, &ids[0], 0, &encoded)?)
    }

    /// Makes and maps an allocation of each size. `ids` gets all that were made, after an error too.
    pub(super) fn allocate_for_weights(&mut self, sizes: &[usize], ids: &mut Vec<String>) -> Result<Vec<Mapping>> {
        let allocate = |&size: &usize| {
            let id = self.allocate(size.max(1), TAG)?.id;
            ids.push(id.clone());
            self.map(&id)
        };
        sizes.iter().map(allocate).collect()
    }

    pub(super) fn put_tensor_keys(&mut self, tensors: &[Tensor], ids: &[String]) -> Result<()> {
        tensors.iter().try_for_each(
            |&Tensor { ref name, ref dtype, ref shape, len, allocation, offset, ref strides }| {
                let mut value = Vec::new();
                match strides {
                    None => frame::pack(&TensorKeyValue { dtype, shape, len }, &mut value),
                    Some(strides) => {
                        frame::pack(&StridedKeyValue { dtype, strided_shape: shape, strides, len }, &mut value)
                    }
                }
                self.put(name, &ids[allocation], offset, &value)
            },
        )
    }
}

/// The bytes of a tensor that no tensor before it in the allocation has too.
pub(super) struct LoadPart {
    /// The tensor's index.
    pub(super) tensor: usize,
    /// How many of the tensor's bytes come before the part.
    pub(super) skipped: usize,
    /// Counted from the first allocation that is being filled.
    pub(super) allocation: usize,
    pub(super) bytes: Range<usize>,
}

/// What to copy into the allocations from `first` on, in the order of the places. No two parts overlap.
pub(super) fn parts_of(tensors: &[Tensor], first: usize) -> Vec<LoadPart> {
    let mut placed: Vec<_> = tensors.iter().enumerate().filter(|(_, tensor)| tensor.allocation >= first).collect();
    placed.sort_by_key(|(_, tensor)| (tensor.allocation, tensor.offset));
    let mut parts = Vec::<LoadPart>::new();
    for (index, tensor) in placed {
        let allocation = tensor.allocation - first;
        let covered = parts.last().filter(|last| last.allocation == allocation).map_or(0, |last| last.bytes.end);
        let bytes = tensor.offset.max(covered)..tensor.offset + tensor.len;
        if !bytes.is_empty() {
            parts.push(LoadPart { tensor: index, skipped: bytes.start - tensor.offset, allocation, bytes });
        }
    }
    parts
}

/// A stretch of an allocation, which may hold many small tensors or part of a large one.
struct LoadChunk {
    allocation: usize,
    bytes: Range<usize>,
    /// Where it is mapped.
    address: usize,
}

type ReadTensor<'a, E> = dyn Fn(usize, usize, &mut [u8]) -> Result<(), E> + Sync + 'a;

pub(super) struct ModelLoader<'a, E> {
    parts: &'a [LoadPart],
    chunks: Vec<LoadChunk>,
    next_chunk: AtomicUsize,
    gpu: Option<&'static Context>,
    read: &'a ReadTensor<'a, E>,
}

impl<'a, E: From<Error> + Send> ModelLoader<'a, E> {
    /// `mappings` are writable, and nothing else knows of them.
    pub(super) fn new(
        sizes: &[usize],
        parts: &'a [LoadPart],
        mappings: &'a [Mapping],
        read: &'a ReadTensor<'a, E>,
    ) -> Result<Self> {
        let mut chunks = Vec::new();
        for (allocation, (&size, mapping)) in sizes.iter().zip(mappings).enumerate() {
            drop(mapping.0.hold(Access::ReadWrite)?);
            let start = crate::memory::checked_part(mapping.0.span, 0, size)?.address;
            let chunk_at =
                |at: usize| LoadChunk { allocation, bytes: at..size.min(at + CHUNK_BYTES), address: start + at };
            chunks.extend((0..size).step_by(CHUNK_BYTES).map(chunk_at));
        }
        chunks.retain(|chunk| parts_in(parts, chunk).next().is_some());
        let gpu = mappings.first().map_or(Ok(None), |mapping| mapping.device().context())?;
        Ok(Self { parts, chunks, next_chunk: AtomicUsize::new(0), gpu, read })
    }

    pub(super) fn run(&self) -> Result<(), E> {
        if self.chunks.is_empty() {
            return Ok(());
        }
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
        let mut filled = 0;
        for part in parts_in(self.parts, chunk) {
            let (from, to) = (part.bytes.start.max(start), part.bytes.end.min(end));
            bytes[filled..from - start].fill(0);
            (self.read)(part.tensor, part.skipped + from - part.bytes.start, &mut bytes[from - start..to - start])?;
            filled = to - start;
        }
        bytes[filled..].fill(0);
        Ok(())
    }
}

fn parts_in<'a>(parts: &'a [LoadPart], chunk: &LoadChunk) -> impl Iterator<Item = &'a LoadPart> {
    let (start, end) = ((chunk.allocation, chunk.bytes.start), (chunk.allocation, chunk.bytes.end));
    let first = parts.partition_point(|part| (part.allocation, part.bytes.end) <= start);
    parts[first..].iter().take_while(move |part| (part.allocation, part.bytes.start) < end)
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
