//! A process's use of the cache: chains of several sizes, whose bytes follow from their keys.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use spinlane::cache::{Client, ClientConfig, Entries};
use spinlane::{Buffer, Device, Engine, ErrorKind, Event, KvCache, KvLayout, KvShape, Lane, LaneConfig, Options};

use super::super::jobs::PATIENCE;
use super::super::pattern;
use super::{LOADED, PUBLISHED, SOCKET};

const LAYERS: u32 = 2;
const CHAIN_LEN: usize = 6;
/// How many operations a process has in flight. Each has its own blocks.
const PLACES: usize = 4;
const PAGE_BYTES: usize = 4096;
const PAD_BYTES: usize = 64 << 10;

pub(super) struct Namespace {
    pub(super) name: &'static str,
    pub(super) chunk_bytes: usize,
    chain_len: usize,
    /// Random traffic uses this many. Together they take twice the disk.
    chain_count: u64,
}

/// Two have one size and the same keys, two sizes need padding, and the disk moves the largest in two pieces.
pub(super) const NAMESPACES: [Namespace; 5] = [
    Namespace { name: "64 KiB", chunk_bytes: 64 << 10, chain_len: CHAIN_LEN, chain_count: 50 },
    Namespace { name: "4 KiB", chunk_bytes: 4 << 10, chain_len: CHAIN_LEN, chain_count: 200 },
    Namespace { name: "odd", chunk_bytes: 10_048, chain_len: CHAIN_LEN, chain_count: 100 },
    Namespace { name: "odd twin", chunk_bytes: 10_048, chain_len: CHAIN_LEN, chain_count: 100 },
    Namespace { name: "large", chunk_bytes: (1 << 20) + 64, chain_len: 2, chain_count: 6 },
];

/// Some neighbouring entries of one chain.
#[derive(Clone, Debug)]
pub(super) struct ChainPart {
    pub(super) namespace: usize,
    pub(super) chain: u64,
    pub(super) positions: Range<usize>,
}

impl ChainPart {
    pub(super) fn whole(namespace: usize, chain: u64) -> Self {
        Self { namespace, chain, positions: 0..NAMESPACES[namespace].chain_len }
    }

    /// Every chain that random traffic uses.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        (0..NAMESPACES.len()).flat_map(|at| (0..NAMESPACES[at].chain_count).map(move |chain| Self::whole(at, chain)))
    }

    /// What a publisher stores, in order. It fits in each tier, with an extent for each size.
    pub(super) fn published() -> impl Iterator<Item = Self> {
        (0..40).map(|number| Self::whole(if number == 5 { 4 } else { number % 4 }, number as u64))
    }

    fn key(&self, position: usize) -> [u8; 32] {
        let mut key = [0; 32];
        pattern::fill(&mut key, self.chain << 8 | position as u64);
        key
    }

    fn keys(&self) -> Vec<[u8; 32]> {
        self.positions.clone().map(|position| self.key(position)).collect()
    }
}

struct Job {
    part: ChainPart,
    /// None for a store.
    loaded_layers: Option<Range<u32>>,
    since: Instant,
    is_completed: bool,
}

pub(super) struct CacheUser {
    // The lane goes first, since the memory must outlive its operations.
    lane: Lane,
    pub(super) client: Client,
    /// For each namespace.
    caches: Vec<(KvCache, Buffer)>,
    /// An operation's token is its place.
    jobs: [Option<Job>; PLACES],
    /// Each page of a chunk is a part of this, which is quick to make and to compare.
    pad: Vec<u8>,
    _engine: Engine,
}

impl CacheUser {
    pub(super) fn new(folder: &Path, device: Device) -> Result<Self> {
        let engine = Engine::new()?;
        let mut lane = engine.lane(&LaneConfig::new().device(device))?;
        let client = Client::new(folder.join(SOCKET), &ClientConfig::new().device(device))?;
        let register = |namespace: &Namespace| {
            let (block_count, piece_bytes) =
                (PLACES * namespace.chain_len, namespace.chunk_bytes / 2 / LAYERS as usize);
            let memory = Buffer::zeroed(device, block_count * namespace.chunk_bytes)?;
            let layout = KvLayout::contiguous(device, memory.as_ptr(), LAYERS, KvShape { block_count, piece_bytes })?;
            // SAFETY: the memory outlives the lane, and a place's blocks are touched only while no operation has them.
            anyhow::Ok((unsafe { lane.register(&layout) }?, memory))
        };
        let (caches, mut pad) = (NAMESPACES.iter().map(register).collect::<Result<_>>()?, vec![0; PAD_BYTES]);
        pattern::fill(&mut pad, 1);
        Ok(Self { lane, client, caches, jobs: Default::default(), pad, _engine: engine })
    }

    /// Loads and stores at random, and returns only with a failure. It adds a byte to a file for each load that hit.
    pub(super) fn use_for_ever(&mut self, folder: &Path, seed: u64) -> Result<()> {
        let (mut rng, mut loaded) =
            (fastrand::Rng::with_seed(seed), File::options().append(true).open(folder.join(LOADED))?);
        loop {
            // Some operations start without a daemon too.
            let may_start = self.client.is_ready() || rng.u8(..8) == 0;
            if let Some(place) = self.jobs.iter().position(Option::is_none).filter(|_| may_start) {
                self.start_any(place, &mut rng)?;
            } else if let Some((was_load, status)) = self.step()? {
                use ErrorKind::{Cancelled, Full, PeerGone, Stale, TimedOut, Unreachable};
                match status {
                    Ok(()) if was_load => loaded.write_all(b".")?,
                    Ok(()) | Err(Stale | Full | Unreachable | PeerGone | TimedOut | Cancelled) => {}
                    Err(kind) => bail!("an operation failed as no fault allows: {kind}"),
                }
            }
        }
    }

    /// Stores one chain after another. It adds a byte to a file for each that is published, and then waits to be killed.
    pub(super) fn publish(&mut self, folder: &Path) -> Result<()> {
        let mut published = File::options().append(true).open(folder.join(PUBLISHED))?;
        self.client.wait_ready(Some(PATIENCE))?;
        for part in ChainPart::published() {
            self.store(part)?;
            published.write_all(b".")?;
        }
        loop {
            std::thread::park();
        }
    }

    pub(super) fn lookup(&self, part: &ChainPart) -> Result<usize> {
        Ok(self.client.lookup(NAMESPACES[part.namespace].name, &part.keys())?)
    }

    /// It must succeed.
    pub(super) fn store(&mut self, part: ChainPart) -> Result<()> {
        self.run(part, None)?.context("a store failed")
    }

    /// Says why the load failed, if it did. Wrong bytes are an error of the outer kind.
    pub(super) fn load(&mut self, part: ChainPart) -> Result<Result<(), ErrorKind>> {
        self.run(part, Some(0..LAYERS))
    }

    fn run(&mut self, part: ChainPart, loaded_layers: Option<Range<u32>>) -> Result<Result<(), ErrorKind>> {
        self.start(0, part, loaded_layers, PATIENCE / 2)?;
        let mut status = Ok(());
        while self.jobs[0].is_some() {
            status = self.step()?.map_or(status, |(_, status)| status);
        }
        Ok(status)
    }

    fn start_any(&mut self, place: usize, rng: &mut fastrand::Rng) -> Result<()> {
        let namespace = rng.usize(..4 * NAMESPACES.len() - 3) / 4;
        let chain_count = NAMESPACES[namespace].chain_count;
        let mut part = ChainPart::whole(namespace, rng.u64(..chain_count) >> [0, 0, 3][rng.usize(..3)]);
        part.positions.end = 1 + rng.usize(part.positions.clone());
        // Some go by no look-up, so that loads miss, and stores meet entries and leave gaps.
        let hits = if rng.u8(..8) == 0 { rng.usize(..=part.positions.end) } else { self.lookup(&part)? };
        let is_load = hits == part.positions.end || (hits > 0 && rng.bool());
        part.positions = if is_load { 0..hits } else { hits..part.positions.end };
        let layers = [0..LAYERS, 0..LAYERS, 0..1, 1..LAYERS][rng.usize(..4)].clone();
        let timeout = Duration::from_micros(if rng.u8(..64) == 0 { rng.u64(..1000) } else { 2_000_000 });
        let operation = self.start(place, part, is_load.then_some(layers), timeout)?;
        if rng.u8(..32) == 0 {
            self.lane.cancel(operation)?;
        }
        Ok(())
    }

    fn start(
        &mut self,
        place: usize,
        part: ChainPart,
        loaded_layers: Option<Range<u32>>,
        timeout: Duration,
    ) -> Result<spinlane::Operation> {
        let namespace = &NAMESPACES[part.namespace];
        let stored_layers = if loaded_layers.is_some() { 0..0 } else { 0..LAYERS };
        for position in part.positions.clone() {
            self.block(place, &part, position).write(0, &self.contents(&part, position, &stored_layers))?;
        }
        let ids = Vec::from_iter(part.positions.clone().map(|position| (position * PLACES + place) as u32));
        let (keys, parent) = (part.keys(), part.positions.start.checked_sub(1).map(|position| part.key(position)));
        let (entries, options) = (Entries::new(namespace.name, &keys, &ids), Options::new().timeout(timeout));
        let (token, cache) = (place as u64, &self.caches[part.namespace].0);
        let operation = match (&loaded_layers, &parent) {
            (Some(layers), _) => {
                self.lane.load_blocks(token, &self.client, cache, &entries.layers(layers.clone()), &options)
            }
            (None, Some(parent)) => {
                self.lane.store_blocks(token, &self.client, cache, &entries.parent(parent), &options)
            }
            (None, None) => self.lane.store_blocks(token, &self.client, cache, &entries, &options),
        };
        self.jobs[place] = Some(Job { part, loaded_layers, since: Instant::now(), is_completed: false });
        Ok(operation?)
    }

    /// Waits briefly for a completion. It checks the bytes, and gives whether it was a load and how it ended.
    fn step(&mut self) -> Result<Option<(bool, Result<(), ErrorKind>)>> {
        ensure!(self.jobs.iter().flatten().all(|job| job.since.elapsed() < PATIENCE), "an operation HANGS");
        let completion = match self.lane.wait(Some(Duration::from_millis(5)))? {
            Some(Event::Completed(completion)) => completion,
            Some(Event::Released { token, .. }) => {
                self.jobs[token as usize].take_if(|job| job.is_completed).context("blocks came back unasked")?;
                return Ok(None);
            }
            _ => return Ok(None),
        };
        let place = completion.token as usize;
        let job = self.jobs[place].take_if(|job| !job.is_completed).context("an operation completed TWICE")?;
        if let Some(layers) = job.loaded_layers.as_ref().filter(|_| completion.status.is_ok()) {
            let (part, mut bytes) = (&job.part, vec![0; NAMESPACES[job.part.namespace].chunk_bytes]);
            for position in part.positions.clone() {
                self.block(place, part, position).read(0, &mut bytes)?;
                ensure!(
                    bytes == self.contents(part, position, layers),
                    "WRONG BYTES at position {position} of {part:?}"
                );
            }
        }
        let was_load = job.loaded_layers.is_some();
        self.jobs[place] = completion.held.then_some(Job { is_completed: true, ..job });
        Ok(Some((was_load, completion.status)))
    }

    /// No operation may have the place.
    fn block(&self, place: usize, part: &ChainPart, position: usize) -> Buffer {
        let (memory, len) = (&self.caches[part.namespace].1, NAMESPACES[part.namespace].chunk_bytes);
        // SAFETY: the block lies in that memory, and unlike its neighbours no operation has it.
        unsafe { Buffer::from_raw(memory.as_ptr().add((position * PLACES + place) * len), len, memory.device()) }
    }

    /// An entry's bytes in these layers, and zeros in the others.
    fn contents(&self, part: &ChainPart, position: usize, layers: &Range<u32>) -> Vec<u8> {
        let mut bytes = vec![0; NAMESPACES[part.namespace].chunk_bytes];
        let layer_bytes = bytes.len() / LAYERS as usize;
        for layer in layers.clone() {
            let seed = part.chain << 32 | (position << 16 | part.namespace << 8) as u64 | u64::from(layer);
            let mut rng = fastrand::Rng::with_seed(seed);
            for page in bytes[layer as usize * layer_bytes..][..layer_bytes].chunks_mut(PAGE_BYTES) {
                page.copy_from_slice(&self.pad[rng.usize(..PAD_BYTES - PAGE_BYTES)..][..page.len()]);
            }
        }
        bytes
    }
}
