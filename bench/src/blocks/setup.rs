//! The memory that every contender copies, and the ways to copy it.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use spinlane::{
    Blocks, Buffer, Device, Engine, Event, Idle, KvCache, KvLayout, KvShape, Lane, LaneConfig, Options, Path,
};

use super::c::CCache;
use super::cuda::{self, Queue};
use super::name_of;
use crate::c_api::{CApi, CLane, header};
use crate::harness::{Choice, Row, Timing, alternate, timed_options};

/// The most that one copy moves.
pub(super) const MAX_BYTES: usize = 256 << 20;
const MAX_LAYERS: usize = 32;
/// A round repeats a copy for about this long, however slow the other contenders are.
const ROUND_TIME: Duration = Duration::from_millis(2);
/// Each read or write of GPU memory takes a call of the driver.
const CHECKED_GPU_PIECES: usize = 64;
const CHECKED_END_BYTES: usize = 16;

/// The host memory beside a GPU is pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Direction {
    ToHost,
    ToGpu,
    WithinGpu,
    WithinHost,
}

impl Choice for Direction {
    fn suits(self, device: Device) -> bool {
        (self == Self::WithinHost) == (device == Device::Cpu)
    }
}

impl Direction {
    /// Which of the setup's buffers are the source and the destination.
    fn ends(self) -> [usize; 2] {
        match self {
            Self::ToHost => [1, 0],
            Self::ToGpu | Self::WithinHost => [0, 1],
            Self::WithinGpu => [1, 2],
        }
    }
}

/// What one copy moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Load {
    pub(super) direction: Direction,
    pub(super) piece_bytes: usize,
    pub(super) pieces: usize,
}

impl Load {
    pub(super) fn bytes(&self) -> usize {
        self.pieces * self.piece_bytes
    }

    pub(super) fn row(self, case: &str, timing: Timing) -> Row {
        Row::new(case, self.bytes(), timing)
            .with("direction", name_of(self.direction))
            .with("pieces", self.pieces)
            .with("piece_bytes", self.piece_bytes)
    }
}

/// A way to copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// spinlane, with the path and the cap on SMs that it is held to.
    Lane(Option<Path>, Option<u32>),
    /// spinlane through the C API, within host memory.
    C,
    /// As many bytes in one piece.
    Contiguous,
    /// A call for each piece.
    Each,
    /// `cuMemcpyBatchAsync`.
    Batch,
}

/// One side of a load: every other block of a cache, in a random order, so that no pieces merge.
struct Side {
    cache: KvCache,
    c_cache: Option<CCache>,
    ids: Vec<u32>,
    addresses: Vec<u64>,
    base: u64,
}

/// A load, laid out in memory. The driver's contenders get their arrays ready-made.
pub(super) struct Scatter {
    load: Load,
    from: Side,
    to: Side,
    lengths: Vec<usize>,
}

pub(super) struct CopySetup {
    /// These three come first, so that their copies have ended when the buffers are freed.
    lane: Lane,
    c_lane: Option<CLane>,
    queue: Option<Queue>,
    /// One in host memory, then those on the device.
    buffers: Vec<Buffer>,
    options: Options,
    pub(super) time: Duration,
    /// The path of the lane's last copy.
    pub(super) path: Option<Path>,
    random: u64,
}

impl CopySetup {
    pub(super) fn new(device: Device, c_api: Option<CApi>, max_bytes: usize, time: Duration) -> Result<Self> {
        let lane = Engine::new()?.lane(&LaneConfig::new().device(device).idle(Idle::Spin))?;
        let c_config = header::LaneConfig { idle: header::IDLE_SPIN, ..Default::default() };
        let c_lane = c_api.map(|api| CLane::new(api, &c_config)).transpose()?;
        let len = 2 * max_bytes;
        let (queue, buffers) = if let Device::Cuda(ordinal) = device {
            cuda::enter(ordinal)?;
            let buffers =
                vec![Buffer::pinned(device, len)?, Buffer::zeroed(device, len)?, Buffer::zeroed(device, len)?];
            (Some(Queue::new(false)?), buffers)
        } else {
            // Pages of zeros that were never written would all be one page.
            (None, vec![vec![1; len].into(), vec![2; len].into()])
        };
        Ok(Self { lane, c_lane, queue, buffers, options: timed_options(), time, path: None, random: 1 })
    }

    pub(super) fn has_c_api(&self) -> bool {
        self.c_lane.is_some()
    }

    /// The contenders that do without spinlane, with their names.
    pub(super) fn peers(&self) -> Vec<(&'static str, Method)> {
        let batch = (self.queue.is_some() && cuda::has_batched_copy()).then_some(("batch", Method::Batch));
        [("each", Method::Each)].into_iter().chain(batch).collect()
    }

    pub(super) fn random(&mut self) -> usize {
        self.random = self.random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.random >> 33) as usize
    }

    pub(super) fn scatter(&mut self, load: Load) -> Result<Scatter> {
        let [from, to] = load.direction.ends().map(|buffer| self.side(buffer, load));
        Ok(Scatter { load, from: from?, to: to?, lengths: vec![load.piece_bytes; load.pieces] })
    }

    fn side(&mut self, buffer: usize, Load { piece_bytes, pieces, .. }: Load) -> Result<Side> {
        let layers = MAX_LAYERS.min(1 << pieces.trailing_zeros());
        let shape = KvShape { block_count: 2 * pieces / layers, piece_bytes };
        let mut ids: Vec<u32> = (0..shape.block_count as u32).step_by(2).collect();
        for last in 1..ids.len() {
            ids.swap(last, self.random() % (last + 1));
        }
        let (base, device) = (self.buffers[buffer].as_ptr(), self.buffers[buffer].device());
        let bases: Vec<_> =
            (0..layers).map(|layer| base.wrapping_add(layer * shape.block_count * piece_bytes)).collect();
        let pieces_of = |&base: &*mut u8| ids.iter().map(move |&id| base as u64 + u64::from(id) * piece_bytes as u64);
        let addresses = bases.iter().flat_map(pieces_of).collect();
        // SAFETY: the layout lies in a buffer that outlives the lane, and one copy runs at a time.
        let cache = unsafe { self.lane.register(&KvLayout::mla(device, &bases, shape)?) }?;
        // SAFETY: the same.
        let c_cache = self.c_lane.as_ref().map(|lane| unsafe { CCache::register(lane, &bases, shape) }).transpose()?;
        Ok(Side { cache, c_cache, ids, addresses, base: base as u64 })
    }

    /// Starts a copy, which must be finished before the next.
    #[inline]
    pub(super) fn start(&mut self, scatter: &Scatter, method: Method) -> Result<()> {
        let Scatter { load, from, to, lengths } = scatter;
        let copy = |to: u64, from: u64, len: usize| match &self.queue {
            // SAFETY: the ranges lie in the buffers, which outlive the queue.
            Some(queue) => unsafe { queue.copy(to, from, len) },
            None => {
                // SAFETY: the ranges lie in two buffers of host memory.
                unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len) };
                Ok(())
            }
        };
        match (method, &self.queue) {
            (Method::Lane(path, max_sms), _) => {
                let options = path.map_or(self.options, |path| self.options.path(path));
                let options = max_sms.map_or(options, |max_sms| options.max_sms(max_sms));
                self.lane.copy_blocks(0, &from.cache, &to.cache, &Blocks::new(&from.ids, &to.ids), &options)?;
                return Ok(());
            }
            (Method::C, _) => {
                let (Some(lane), Some(source), Some(destination)) = (&self.c_lane, &from.c_cache, &to.c_cache) else {
                    bail!("there is no C API")
                };
                return source.copy(lane, &from.ids, destination, &to.ids);
            }
            (Method::Contiguous, _) => copy(to.base, from.base, load.bytes())?,
            (Method::Each, _) => to
                .addresses
                .iter()
                .zip(&from.addresses)
                .try_for_each(|(&to, &from)| copy(to, from, load.piece_bytes))?,
            // SAFETY: there is an entry for each piece, and they lie in the buffers.
            (Method::Batch, Some(queue)) => unsafe { queue.copy_batch(&to.addresses, &from.addresses, lengths) }?,
            (Method::Batch, None) => bail!("cuMemcpyBatchAsync needs a GPU"),
        }
        self.queue.as_ref().map_or(Ok(()), Queue::mark_end)
    }

    #[inline]
    pub(super) fn finish(&mut self, method: Method) -> Result<()> {
        if let (Method::C, Some(lane)) = (method, &mut self.c_lane) {
            return lane.complete();
        }
        if !matches!(method, Method::Lane(..)) {
            return self.queue.as_ref().map_or(Ok(()), Queue::await_end);
        }
        loop {
            if let Some(Event::Completed(completion)) = self.lane.poll()? {
                self.path = completion.path;
                return Ok(completion.error().map_or(Ok(()), Err)?);
            }
        }
    }

    #[inline]
    pub(super) fn copy(&mut self, scatter: &Scatter, method: Method) -> Result<()> {
        self.start(scatter, method)?;
        self.finish(method)
    }

    /// Copies once, and checks that new bytes, which differ from piece to piece, arrive at both ends of each. On a GPU it
    /// checks some of the pieces.
    pub(super) fn check(&mut self, scatter: &Scatter, method: Method) -> Result<()> {
        let Scatter { load, from, to, .. } = scatter;
        let [source, destination] = load.direction.ends();
        let step = if self.queue.is_some() { load.pieces.div_ceil(CHECKED_GPU_PIECES) } else { 1 };
        let len = CHECKED_END_BYTES.min(load.piece_bytes.div_ceil(2));
        let offsets = |side: &Side| -> Vec<usize> {
            let starts = side.addresses.iter().rev().step_by(step).map(|address| (address - side.base) as usize);
            starts.flat_map(|start| [start, start + load.piece_bytes - len]).collect()
        };
        let mut bytes = vec![0; len];
        let mut random = fastrand::Rng::with_seed(self.random() as u64);
        for offset in offsets(from) {
            random.fill(&mut bytes);
            self.buffers[source].write(offset, &bytes)?;
        }
        self.copy(scatter, method)?;
        let mut arrived = vec![0; len];
        for (from_offset, to_offset) in offsets(from).into_iter().zip(offsets(to)) {
            self.buffers[source].read(from_offset, &mut bytes)?;
            self.buffers[destination].read(to_offset, &mut arrived)?;
            ensure!(arrived == bytes, "{method:?} delivered wrong bytes for {load:?}");
        }
        Ok(())
    }

    /// Times each method from its first call to the end of its copy.
    pub(super) fn race(&mut self, scatter: &Scatter, methods: &[Method]) -> Result<Vec<Timing>> {
        alternate(self.time, methods.len(), |contender, _, samples| {
            let round = Instant::now();
            loop {
                let start = Instant::now();
                self.copy(scatter, methods[contender])?;
                let end = Instant::now();
                samples.push(end - start);
                if end - round > ROUND_TIME {
                    return Ok(());
                }
            }
        })
    }
}
