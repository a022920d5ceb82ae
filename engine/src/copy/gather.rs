//! Has the GPU move scattered pieces: by the gather kernel, or by its copy engines.

use std::ops::Range;
use std::sync::OnceLock;

use spinlane_ring::segment::{Access, HUGE_PAGE_BYTES};

use super::method::Method;
use super::{StagingBuffer, StagingPool, copy_by_cpu};
use crate::error::{Error, Result};
use crate::kv::{Plan, RangeCursor, max_runs, next_run};
use crate::memory::{Locality, SharedMemory, Span, create_filled_segment};
use crate::sys::cuda::{Context, CopyList, Kernel, MAX_GPUS, Stream};

const PTX: &str = concat!(include_str!("../../kernels/copy.ptx"), "\0");
/// These two mirror copy.cu.
const THREADS: u32 = 1024;
const INLINE_WORDS: usize = 496;
const LIST_WORDS: usize = 3;
const STRIP_WORDS: usize = 5;

/// What a warp has in flight at once.
const CHUNK_BYTES: usize = 4096;
/// Fewer items than this are not worth another SM.
const MIN_ITEMS_PER_SM: usize = 8;

/// Copies that wait for a caller's stream cannot take these, so a slow stream stops no others.
const UNORDERED_ARRAYS: usize = 2;

/// Staging buffers between plain host memory and the GPU.
const STAGING_BUFFERS: usize = 8;
const STAGING_BYTES: usize = 512 << 10;

/// Mirrors `Header` in copy.cu.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct KernelHeader {
    items: u32,
    chunks_per_piece: u32,
    chunk_bytes: u32,
    strips: u32,
    row_bytes: u32,
    from_pitch: u32,
    to_pitch: u32,
    from_units: u32,
    to_units: u32,
    from_unit_bytes: u32,
    to_unit_bytes: u32,
}

/// Descriptors in an array of the pool, which must be launched.
#[must_use]
pub(crate) struct Batch {
    pub(super) lent: BatchBuffers,
    pub(crate) pieces: usize,
    pub(crate) bytes: usize,
    longest: usize,
    words: usize,
    header: KernelHeader,
}

/// What a batch has of the launcher's pools, until the GPU has run it.
pub(super) struct BatchBuffers {
    array: u32,
    staging: Option<StagingBuffer>,
}

/// How far the launches of a copy by block ids have come.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tile {
    strip: usize,
    block: usize,
}

struct Kernels {
    inline: Kernel,
    pinned: Kernel,
    sms: u32,
}

impl Kernels {
    /// Loading waits for every running kernel, so it is done once, with the first lane.
    fn of(context: &'static Context) -> Result<&'static Self> {
        static LOADED: [OnceLock<Kernels>; MAX_GPUS] = [const { OnceLock::new() }; MAX_GPUS];
        let loaded = &LOADED[context.ordinal as usize];
        if let Some(kernels) = loaded.get() {
            return Ok(kernels);
        }
        let [inline, pinned] =
            Kernel::load(context, PTX, [c"spinlane_copy_inline", c"spinlane_copy"]).map_err(|error| {
                Error::new(
                    error.kind(),
                    format!("{error}; spinlane needs a GPU of sm_70 or later and driver 525 or later"),
                )
            })?;
        let sms = context.multiprocessors()?;
        Ok(loaded.get_or_init(|| Self { inline, pinned, sms }))
    }
}

pub(crate) struct GatherLauncher {
    context: &'static Context,
    kernels: &'static Kernels,
    /// The descriptor arrays, one after another.
    memory: SharedMemory,
    array_words: usize,
    /// How many arrays the copies that a stream waits for may have.
    pub(crate) ordered_arrays: usize,
    /// An array comes back when the event behind its launch has fired.
    free_arrays: Vec<u32>,
    pub(crate) staging: StagingPool,
    pub(crate) batch_pieces: usize,
    list: CopyList,
}

impl GatherLauncher {
    pub(crate) fn new(context: &'static Context, ordered_arrays: usize, batch_pieces: usize) -> Result<Self> {
        let arrays = ordered_arrays + UNORDERED_ARRAYS;
        let array_words = (batch_pieces * LIST_WORDS).max(INLINE_WORDS).next_multiple_of(16);
        let len = (arrays * array_words * 8).next_multiple_of(HUGE_PAGE_BYTES);
        let segment = create_filled_segment("spinlane-descriptor-pool", len, None)?.segment;
        let memory = SharedMemory::host(segment, Access::ReadWrite, Some(context))?;
        Ok(Self {
            context,
            kernels: Kernels::of(context)?,
            staging: StagingPool::new(
                STAGING_BUFFERS,
                STAGING_BYTES,
                Locality { gpu: Some(context), numa_node: None },
            )?,
            memory,
            array_words,
            ordered_arrays,
            free_arrays: (0..arrays as u32).rev().collect(),
            batch_pieces,
            list: CopyList::with_capacity(batch_pieces),
        })
    }

    pub(crate) fn pins_peers_memory(&self) -> bool {
        self.context.abilities.pins_read_only
    }

    pub(crate) fn free_ordered_arrays(&self) -> usize {
        self.free_arrays.len().saturating_sub(UNORDERED_ARRAYS)
    }

    fn array_address(&self, array: u32) -> usize {
        self.memory.span().address + array as usize * self.array_words * 8
    }

    /// The array is not in flight.
    fn words(&mut self, array: u32) -> &mut [usize] {
        // SAFETY: the array lies in our memory, and the GPU reads it only between launch and return.
        unsafe { std::slice::from_raw_parts_mut(self.array_address(array) as *mut usize, self.array_words) }
    }

    /// Describes the next ranges of two cursors, which have some left. None if the pool is empty.
    #[inline]
    pub(crate) fn list(
        &mut self,
        from: &mut impl RangeCursor,
        to: &mut impl RangeCursor,
        max_pieces: usize,
        max_bytes: usize,
    ) -> Option<Batch> {
        let array = self.free_arrays.pop()?;
        let max_pieces = max_pieces.min(self.batch_pieces);
        let (mut pieces, mut bytes, mut longest) = (0, 0, 0);
        for entry in self.words(array).as_chunks_mut::<LIST_WORDS>().0.iter_mut().take(max_pieces) {
            let max_len = (max_bytes - bytes).min(from.max_run_bytes()).min(to.max_run_bytes());
            let Some(run @ [.., len]) = next_run(from, to, max_len) else { break };
            *entry = run;
            (pieces, bytes, longest) = (pieces + 1, bytes + len, longest.max(len));
        }
        Some(Batch {
            lent: BatchBuffers { array, staging: None },
            pieces,
            bytes,
            longest,
            words: pieces * LIST_WORDS,
            header: KernelHeader::default(),
        })
    }

    /// As `list`, out of a peer's memory. If that is host memory which could not be pinned, the CPU
    /// first copies as much as one staging buffer holds. None if either pool is empty.
    ///
    /// # Safety
    /// `from` is mapped.
    #[inline]
    pub(crate) unsafe fn list_from_peer(&mut self, mut from: Span, to: &mut impl RangeCursor) -> Option<Batch> {
        if from.on_gpu || !self.context.has_left_unpinned(from.address) {
            return self.list(&mut from, to, usize::MAX, usize::MAX);
        }
        let buffer = self.staging.take()?;
        let Some(mut batch) = self.list(&mut buffer.span(), to, usize::MAX, from.len) else {
            self.staging.give_back(buffer);
            return None;
        };
        // SAFETY: the caller vouches for the source, and the buffer is free.
        unsafe { copy_by_cpu(&mut from, &mut Span { len: batch.bytes, ..buffer.span() }, usize::MAX) };
        batch.lent.staging = Some(buffer);
        Some(batch)
    }

    /// The batch has run, or will never be launched.
    pub(super) fn take_back(&mut self, lent: BatchBuffers) {
        self.free_arrays.push(lent.array);
        lent.staging.into_iter().for_each(|buffer| self.staging.give_back(buffer));
    }

    /// The strips from `first` on that one launch by block ids takes. They are cut alike, and leave room for its blocks.
    fn strips_of_launch(&self, plan: &Plan, first: usize) -> Range<usize> {
        let cut = |strip: usize| (plan.source.strips[strip].cut(), plan.destination.strips[strip].cut());
        let end = plan.source.strips.len().min(first + (self.array_words - self.batch_pieces) / STRIP_WORDS);
        first..(first..end).find(|&strip| cut(strip) != cut(first)).unwrap_or(end)
    }

    /// How many arrays a copy needs at most, when nothing limits the bytes of a launch.
    pub(crate) fn arrays_needed(&self, plan: &Plan, method: Method) -> usize {
        match method {
            Method::Kernel(_) if plan.has_ids => {
                let launches = std::iter::successors(Some(0), |&first| Some(self.strips_of_launch(plan, first).end));
                launches.take_while(|&first| first < plan.source.strips.len()).count()
                    * plan.source.ids.len().div_ceil(self.batch_pieces)
            }
            _ => max_runs(plan.runs, plan.source.strips.len() * plan.source.ids.len()).div_ceil(self.batch_pieces),
        }
    }

    /// Describes the next tile of a copy by its strips and block ids, which takes a fraction of
    /// the words and of the time that a list would. None if the pool is empty.
    pub(crate) fn tile(&mut self, plan: &Plan, tile: &mut Tile, max_bytes: usize) -> Option<Batch> {
        let array = self.free_arrays.pop()?;
        let (from, to) = (&plan.source, &plan.destination);
        let strips = self.strips_of_launch(plan, tile.strip);
        let max_blocks = self.batch_pieces;
        let (strip_words, id_words) = self.words(array).split_at_mut(strips.len() * STRIP_WORDS);
        let (mut block_bytes, mut longest) = (0, 0);
        for (entry, strip) in strip_words.as_chunks_mut::<STRIP_WORDS>().0.iter_mut().zip(strips.clone()) {
            let (source, destination) = (from.strips[strip], to.strips[strip]);
            let len = source.bytes();
            *entry = [source.base, destination.base, source.stride, destination.stride, len];
            (block_bytes, longest) = (block_bytes + len, longest.max(len));
        }
        let blocks = tile.block..from.ids.len().min(tile.block + (max_bytes / block_bytes).clamp(1, max_blocks));
        for (word, (&source, &destination)) in
            id_words.iter_mut().zip(from.ids[blocks.clone()].iter().zip(&to.ids[blocks.clone()]))
        {
            *word = (destination as usize) << 32 | source as usize;
        }
        *tile = if blocks.end < from.ids.len() {
            Tile { block: blocks.end, ..*tile }
        } else {
            Tile { strip: strips.end, block: 0 }
        };
        let (source, destination) = (from.strips[strips.start], to.strips[strips.start]);
        let header = KernelHeader {
            strips: strips.len() as u32,
            row_bytes: if source.rows > 1 { source.len as u32 } else { 0 },
            from_pitch: source.pitch,
            to_pitch: destination.pitch,
            from_units: from.units,
            to_units: to.units,
            from_unit_bytes: source.unit_bytes,
            to_unit_bytes: destination.unit_bytes,
            ..KernelHeader::default()
        };
        let (pieces, words) = (strips.len() * blocks.len(), strips.len() * STRIP_WORDS + blocks.len());
        Some(Batch {
            lent: BatchBuffers { array, staging: None },
            pieces,
            bytes: block_bytes * blocks.len(),
            longest,
            words,
            header,
        })
    }

    /// # Safety
    /// The GPU can reach all that the batch describes until the stream has run it. Only a kernel
    /// is given a tile.
    pub(super) unsafe fn launch(&mut self, stream: Stream, batch: &Batch, method: Method) -> Result<()> {
        let address = self.array_address(batch.lent.array);
        let Method::Kernel(max_sms) = method else {
            // SAFETY: `list` wrote these entries, and the caller vouches for the ranges.
            return unsafe {
                let runs = std::slice::from_raw_parts(address as *const [usize; LIST_WORDS], batch.pieces);
                self.context.copy_all(stream, runs, &mut self.list)
            };
        };
        // Every piece has as many items as the longest. Where lengths differ a lot, larger chunks
        // keep the empty items from outnumbering the real ones.
        let items = |chunk_bytes: usize| batch.pieces * batch.longest.div_ceil(chunk_bytes);
        let mut chunk_bytes = CHUNK_BYTES;
        while chunk_bytes < 1 << 30
            && items(chunk_bytes) > (4 * (batch.bytes / chunk_bytes + batch.pieces) + (1 << 16)).min(1 << 31)
        {
            chunk_bytes *= 2;
        }
        let header = KernelHeader {
            items: items(chunk_bytes) as u32,
            chunks_per_piece: batch.longest.div_ceil(chunk_bytes) as u32,
            chunk_bytes: chunk_bytes as u32,
            ..batch.header
        };
        let blocks = header.items.div_ceil(MIN_ITEMS_PER_SM as u32).min(max_sms).min(self.kernels.sms);
        let threads = (header.items.div_ceil(blocks).min(THREADS) * 32).min(THREADS);
        let (kernel, descriptors) = match batch.words <= INLINE_WORDS {
            true => (&self.kernels.inline, address as *const _),
            false => (&self.kernels.pinned, (&raw const address).cast()),
        };
        // SAFETY: these are the kernel's two parameters, and an array has room for the inline one.
        // The caller vouches for the ranges.
        unsafe { kernel.launch(stream, blocks, threads, &mut [(&raw const header).cast(), descriptors]) }
    }
}
