//! The cases `waiting` and `peers`: what a request costs the CPU while much else is open.
//!
//! One thread polls the owner's lane and the reader's in turn. So neither spins while the other works,
//! and all CPU time is work. The pieces are tiny, so that copying them hides nothing.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use spinlane::{Blocks, Device, EndpointConfig, Engine, Lane, LaneConfig, Offer, Options, Peer};

use super::cache::{BlockChooser, Cache, Pairs, REGIONS};
use super::node::{Contact, Node, PATIENCE, success_in};
use super::{Case, Run};
use crate::harness::{Row, alternate, pin};
use crate::relay::usage::cpu_time_of;

const PIECE_BYTES: usize = 64;
/// The requests that make one sample, since reading the CPU time is a system call.
const BATCH: usize = 32;
const ENDPOINTS_PER_LANE: usize = 250;
const IDLE_POOL_BYTES: usize = 16 << 10;

/// An owner and a reader, and what surrounds their requests.
struct Surroundings {
    /// First, since they use the owner's and the reader's memory.
    idle_lanes: Vec<Lane>,
    owner: Node,
    reader: Node,
    peer: Peer,
    /// The keys of the pulls that wait for their offers, each with the block that it fills.
    waiting: Vec<(u64, u32)>,
    free_blocks: Vec<u32>,
    next_key: u64,
    /// For each of the reader's blocks, the owner's block that it got last.
    contents: Vec<u32>,
    rng: fastrand::Rng,
}

pub(super) fn measure(run: &Run<'_>) -> Result<()> {
    let (name, counts) = match run.job.case {
        Case::Waiting => ("waiting", [run.options.waiting, run.options.waiting.div_ceil(10)]),
        _ => ("peers", [run.options.peers, run.options.peers.div_ceil(100)]),
    };
    // Both ends of every link are in this process.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let mut contenders = Vec::new();
    for count in counts {
        contenders.push(match run.job.case {
            Case::Waiting => Surroundings::new(run, count)?,
            _ => Surroundings::new(run, 0)?.with_idle_peers(count).context("cannot add the idle peers")?,
        });
    }
    pin(run.cores[0])?;
    for (lanes, sleeps) in [("busy", false), ("sleeping", true)] {
        let timings = alternate(run.options.common.time, contenders.len(), |index, _, samples| {
            let (contender, mut pairs) = (&mut contenders[index], Pairs { from: Vec::new(), to: Vec::new() });
            // The first batch warms the caches that the other contender took over.
            for batch in 0..4 {
                let before = cpu_time_of(std::process::id())?;
                for _ in 0..BATCH {
                    pairs.to.push(contender.request(sleeps)?);
                }
                if batch > 0 {
                    samples.push((cpu_time_of(std::process::id())? - before) / BATCH as u32);
                }
            }
            pairs.from.extend(pairs.to.iter().map(|&to| contender.contents[to as usize]));
            contender.reader.cache.check(&pairs)
        })?;
        let row = Row::new(run.job.name(), REGIONS * PIECE_BYTES, timings[0]).floor(timings[1]).with("lanes", lanes);
        run.report(row.with(name, counts[0]).with(&format!("floor_{name}"), counts[1]))?;
    }
    Ok(())
}

impl Surroundings {
    fn new(run: &Run<'_>, waiting: usize) -> Result<Self> {
        // Few and many have caches of one size, so that they differ in nothing else.
        let block_count = run.options.waiting + 1;
        let node = |cache| Node::new(&Engine::new()?, LaneConfig::new(), run.job, cache);
        let mut owner = node(Cache::filled(Device::Cpu, block_count, PIECE_BYTES)?)?;
        let mut reader = node(Cache::zeroed(Device::Cpu, block_count, PIECE_BYTES)?)?;
        let peer = reader.connect(&owner.contact()?)?;
        let mut surroundings = Self {
            idle_lanes: Vec::new(),
            owner,
            reader,
            peer,
            waiting: Vec::new(),
            free_blocks: BlockChooser::new(block_count).choose(block_count).to,
            next_key: 0,
            contents: vec![0; block_count],
            rng: fastrand::Rng::with_seed(1),
        };
        (0..waiting).try_for_each(|_| surroundings.start_pull())?;
        Ok(surroundings)
    }

    fn new_key(&mut self) -> u64 {
        self.next_key += 1;
        self.next_key
    }

    /// Gives the owner this many readers that have pulled once, and the reader as many owners that it has pulled from.
    fn with_idle_peers(mut self, count: usize) -> Result<Self> {
        let (engine, options) = (Engine::new()?, Options::new().timeout(PATIENCE));
        let Contact::Address(owner_address) = self.owner.contact()? else { anyhow::bail!("they cannot use NIXL") };
        for number in 0..count {
            if number % ENDPOINTS_PER_LANE == 0 {
                self.idle_lanes.push(engine.lane(&LaneConfig::new())?);
            }
            let (key, block) = (self.new_key(), [self.free_blocks[0]]);
            let (name, lane) = (key.to_le_bytes(), &mut self.idle_lanes[number / ENDPOINTS_PER_LANE]);
            let endpoint = lane.open(&EndpointConfig::new().pool_bytes(IDLE_POOL_BYTES).max_peers(2))?;

            let owner = lane.connect_blocking(endpoint, &owner_address, &options)?;
            self.owner.offer(key, &[0])?;
            lane.pull(key, owner, &name, &self.reader.registered, &Blocks::new(&[0], &block), &options)?;
            lane.release_lease(key, owner, &name, &options)?;
            complete([&mut self.owner.lane, lane], 3)?;

            let idle = self.reader.connect(&Contact::Address(lane.endpoint_info(endpoint)?.address))?;
            lane.offer(key, endpoint, &name, &Offer::new(&self.owner.registered, &[0]), &options)?;
            self.reader.pull(idle, key, &block)?;
            self.reader.release(idle, key)?;
            complete([lane, &mut self.reader.lane], 3)?;
        }
        Ok(self)
    }

    fn start_pull(&mut self) -> Result<()> {
        let (key, block) = (self.new_key(), self.free_blocks.swap_remove(self.rng.usize(..self.free_blocks.len())));
        self.waiting.push((key, block));
        self.reader.pull(self.peer, key, &[block])
    }

    /// Starts a pull, and then offers, completes and releases any one of those that wait. Returns its block.
    fn request(&mut self, sleeps: bool) -> Result<u32> {
        self.start_pull()?;
        if sleeps {
            self.fall_asleep()?;
        }
        let (key, block) = self.waiting.swap_remove(self.rng.usize(..self.waiting.len()));
        let source = (self.contents[block as usize] + 1) % self.contents.len() as u32;
        self.contents[block as usize] = source;
        self.owner.offer(key, &[source])?;
        complete([&mut self.owner.lane, &mut self.reader.lane], 1)?;
        self.reader.release(self.peer, key)?;
        complete([&mut self.owner.lane, &mut self.reader.lane], 2)?;
        self.free_blocks.push(block);
        if sleeps {
            self.fall_asleep()?;
        }
        Ok(block)
    }

    /// Polls until both lanes have armed their doorbells, and have nothing to do.
    fn fall_asleep(&mut self) -> Result<()> {
        let start = Instant::now();
        loop {
            for lane in [&mut self.owner.lane, &mut self.reader.lane] {
                ensure!(success_in(lane.poll()?)?.is_none(), "a pull completed before its offer");
            }
            if self.owner.lane.prepare_to_sleep()? && self.reader.lane.prepare_to_sleep()? {
                return Ok(());
            }
            ensure!(start.elapsed() < PATIENCE, "a lane with nothing to do does not sleep");
        }
    }
}

/// Polls two lanes in turn until this many operations have succeeded.
fn complete(lanes: [&mut Lane; 2], mut count: usize) -> Result<()> {
    const POLLS_PER_CLOCK_READ: usize = 1024;
    let mut since = None;
    loop {
        for turn in 0..POLLS_PER_CLOCK_READ {
            count -= usize::from(success_in(lanes[turn % 2].poll()?)?.is_some());
            if count == 0 {
                return Ok(());
            }
        }
        ensure!(since.get_or_insert_with(Instant::now).elapsed() < PATIENCE, "an operation does not complete");
    }
}
