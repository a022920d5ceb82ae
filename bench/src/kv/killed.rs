//! The case `killed`: how long after `kill -9` of an owner the GPU's memory is free again.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use spinlane::{Engine, LaneConfig};

use super::cache::{BLOCK_BYTES, Cache, PIECE_BYTES};
use super::kernels::free_bytes;
use super::node::{Contact, Node, PATIENCE};
use super::reader::Reader;
use super::{Role, Run};
use crate::harness::{Partner, Row, Samples};

const BLOCKS: usize = 1024;
/// What the reader itself may have taken since the owner started. It is far less than the owner's cache.
const SLACK_BYTES: usize = 128 << 20;
/// Memory that is not free by then counts as kept.
const LIMIT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// Starting an owner takes long, so the case runs for this many times `--seconds`.
const TIME_FACTOR: u32 = 12;

#[derive(Clone, Copy, PartialEq)]
enum Contender {
    /// No reader has connected.
    Floor,
    /// The reader's lane has a worker.
    Worker,
    /// Its caller drives the reader's lane, and makes no call after the pull.
    Unpolled,
}

pub(super) fn measure(run: &Run<'_>) -> Result<()> {
    const CONTENDERS: [Contender; 3] = [Contender::Floor, Contender::Worker, Contender::Unpolled];
    let (engine, end) = (Engine::new()?, Instant::now() + TIME_FACTOR * run.options.common.time);
    let (mut times, mut kept) = (CONTENDERS.map(|_| Samples::default()), [0; 3]);
    loop {
        for (index, contender) in CONTENDERS.into_iter().enumerate() {
            let time = sample(run, &engine, contender)?;
            times[index].push(time);
            kept[index] += usize::from(time >= LIMIT);
        }
        if Instant::now() >= end {
            break;
        }
    }
    let [floor, worker, unpolled] = times.map(Samples::timing);
    let floor = floor?;
    for (lane, timing, kept) in [("worker", worker?, kept[1]), ("unpolled", unpolled?, kept[2])] {
        let row = Row::new(run.job.name(), BLOCKS * BLOCK_BYTES, timing).floor(floor);
        run.report(row.with("lane", lane).with("times_kept", kept))?;
    }
    Ok(())
}

fn sample(run: &Run<'_>, engine: &Engine, contender: Contender) -> Result<Duration> {
    let config = if contender == Contender::Worker { LaneConfig::new().worker_unpinned() } else { LaneConfig::new() };
    let node = Node::new(engine, config, run.job, Cache::zeroed(run.options.data.device, BLOCKS, PIECE_BYTES)?)?;
    let free_before = settled_free_bytes()?;
    let owner = Role::Owner { job: run.job, block_count: BLOCKS }.spawn()?;
    if contender == Contender::Floor {
        owner.control_socket.set_timeout(PATIENCE)?;
        owner.control_socket.recv::<Contact>()?;
        return time_kill(&owner, free_before);
    }
    let reader = Reader::connect(node, owner)?;
    time_kill(&reader.owner, free_before)
}

/// Waits until nothing of the last sample is being freed any more.
fn settled_free_bytes() -> Result<usize> {
    let mut last = free_bytes()?;
    loop {
        std::thread::sleep(50 * POLL_INTERVAL);
        let free = free_bytes()?;
        if free <= std::mem::replace(&mut last, free) {
            return Ok(free);
        }
    }
}

fn time_kill(owner: &Partner, free_before: usize) -> Result<Duration> {
    let is_free = || free_bytes().map(|free| free + SLACK_BYTES >= free_before);
    ensure!(!is_free()?, "the owner's memory does not show as taken; another program may be using the GPU");
    let start = Instant::now();
    kill_process(Pid::from_raw(owner.id() as i32).expect("a child has an id"), Signal::KILL)?;
    while !is_free()? && start.elapsed() < LIMIT {
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(start.elapsed())
}
