//! The best bare programs that move the same pieces.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use spinlane::Device;

use super::Run;
use super::cache::{Cache, PIECE_BYTES, Pairs, REGIONS};
use super::kernels::{CopyKernel, IpcMapping, Kernels};
use super::owner::Order;
use super::reader::Reader;
use crate::harness::{Row, Samples, pin};

/// How often each kernel is tried for each size.
const TRIALS: usize = 7;

pub(super) enum Floor {
    /// One kernel that reads the owner's cache through CUDA IPC.
    Kernel { mapping: IpcMapping, kernel: CopyKernel },
    /// `memcpy` from a cache like the owner's, by a thread on each of these cores.
    Memcpy { source: Cache, cores: Vec<usize> },
    #[cfg(feature = "nixl")]
    Nixl(super::bare_nixl::BareReader),
}

fn kernels_of(reader: &Reader) -> Result<&Kernels> {
    reader.node.cache.kernels.as_ref().context("the cache is not on a GPU")
}

impl Floor {
    /// It copies every block once, as the reader has.
    pub(super) fn new(run: &Run<'_>, reader: &mut Reader) -> Result<Self> {
        let block_count = reader.node.cache.block_count;
        let floor = match run.job.path {
            #[cfg(feature = "nixl")]
            super::PathKind::Nixl => Self::Nixl(super::bare_nixl::BareReader::new(reader, run.job.threads)?),
            _ if run.options.data.device == Device::Cpu => Self::Memcpy {
                source: Cache::filled(Device::Cpu, block_count, PIECE_BYTES)?,
                cores: run.cores[..run.job.threads].to_vec(),
            },
            _ => Self::Kernel {
                mapping: IpcMapping::open(&reader.tell::<Vec<u8>>(&Order::Export)?)?,
                kernel: kernels_of(reader)?.copy_kernels()?[0],
            },
        };
        floor.time_checked_copy(reader, block_count)?;
        Ok(floor)
    }

    /// Takes the kernel that is quickest for this many blocks.
    pub(super) fn tune(&mut self, reader: &mut Reader, blocks: usize) -> Result<()> {
        if !matches!(self, Self::Kernel { .. }) {
            return Ok(());
        }
        let mut trials: Vec<_> =
            kernels_of(reader)?.copy_kernels()?.into_iter().map(|kernel| (kernel, Samples::default())).collect();
        for _ in 0..TRIALS {
            for (kernel, samples) in &mut trials {
                self.use_kernel(*kernel);
                samples.push(self.time_checked_copy(reader, blocks)?);
            }
        }
        let mut best_ns = f64::INFINITY;
        for (kernel, samples) in trials {
            let median_ns = samples.timing()?.p50_ns;
            if median_ns < best_ns {
                best_ns = median_ns;
                self.use_kernel(kernel);
            }
        }
        Ok(())
    }

    fn use_kernel(&mut self, chosen: CopyKernel) {
        if let Self::Kernel { kernel, .. } = self {
            *kernel = chosen;
        }
    }

    fn time_checked_copy(&self, reader: &mut Reader, blocks: usize) -> Result<Duration> {
        let pairs = reader.chooser.choose(blocks);
        let time = self.time_copy(reader, &pairs, || {})?;
        reader.node.cache.check(&pairs).context("by the floor")?;
        Ok(time)
    }

    /// Copies into the reader's cache. `prepare` runs just before the clock starts.
    pub(super) fn time_copy(&self, reader: &Reader, pairs: &Pairs, prepare: impl FnOnce()) -> Result<Duration> {
        match self {
            Self::Kernel { mapping, kernel } => {
                let kernels = kernels_of(reader)?;
                kernels.upload(pairs)?;
                prepare();
                let start = Instant::now();
                // SAFETY: both caches have the size that the kernels were loaded for.
                unsafe { kernels.copy(*kernel, reader.node.cache.address(), mapping.address) }?;
                Ok(start.elapsed())
            }
            Self::Memcpy { source, cores } => {
                prepare();
                Ok(time_memcpy(&reader.node.cache, source, pairs, cores))
            }
            #[cfg(feature = "nixl")]
            Self::Nixl(bare) => {
                reader.tell::<()>(&Order::ServeBareNixl)?;
                prepare();
                bare.time_read(pairs)
            }
        }
    }

    /// Adds what the floor was to a row.
    pub(super) fn describe(&self, row: Row) -> Row {
        match self {
            Self::Kernel { kernel, .. } => row.with("floor_kernel", kernel.name()),
            _ => row,
        }
    }
}

/// The calling thread has the first core. The others are running when the clock starts, and all take
/// the regions one by one.
fn time_memcpy(destination: &Cache, source: &Cache, pairs: &Pairs, cores: &[usize]) -> Duration {
    let [to, from] = [destination, source].map(|cache| cache.address() as usize);
    let offsets: Vec<Vec<_>> = (0..REGIONS)
        .map(|region| {
            let offsets = |(&to, &from)| (destination.offset_of(region, to), source.offset_of(region, from));
            pairs.to.iter().zip(&pairs.from).map(offsets).collect()
        })
        .collect();
    let ([ready, taken, copied], has_started) = ([1, 0, 0].map(AtomicUsize::new), AtomicBool::new(false));
    let copy_regions = || {
        while let Some(region) = offsets.get(taken.fetch_add(1, Ordering::Relaxed)) {
            for &(to_offset, from_offset) in region {
                let (to, from) = ((to + to_offset) as *mut u8, (from + from_offset) as *const u8);
                // SAFETY: the pieces lie in two caches, and no other thread has this region.
                unsafe { std::ptr::copy_nonoverlapping(from, to, PIECE_BYTES) };
            }
            copied.fetch_add(1, Ordering::Release);
        }
    };
    std::thread::scope(|scope| {
        for &core in &cores[1..] {
            let (ready, has_started) = (&ready, &has_started);
            scope.spawn(move || {
                // The core is one that this process may use.
                let _ = pin(core);
                ready.fetch_add(1, Ordering::Relaxed);
                while !has_started.load(Ordering::Relaxed) {
                    std::hint::spin_loop();
                }
                copy_regions();
            });
        }
        // A new thread starts on this core.
        while ready.load(Ordering::Relaxed) < cores.len() {
            std::thread::yield_now();
        }
        let start = Instant::now();
        has_started.store(true, Ordering::Relaxed);
        copy_regions();
        while copied.load(Ordering::Acquire) < REGIONS {
            std::hint::spin_loop();
        }
        start.elapsed()
    })
}
