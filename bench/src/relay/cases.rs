//! What is measured, and beside what. Both processes run each case, and the first prints its rows.

use std::time::Duration;

use anyhow::{Result, ensure};
use spinlane::{Device, LaneConfig};

use super::floor::{Floor, SleepingFloor};
use super::forms::{InPlace, Link, PLAIN, Tickets};
use super::gpu::{self, PinnedFloor};
use super::pair::{Carrier, Pair, Rival};
use super::payload::Payload;
use super::stream::{self, BareRing, MESSAGE_BYTES, MESSAGES, Stream};
use super::usage;
use crate::harness::{Row, Timing};

const SMALL_BYTES: usize = 64;
const LARGE_BYTES: usize = 16 << 20;
/// A put cannot be larger than the default pool.
const MAX_TICKET_BYTES: usize = 64 << 20;
const LANE_PAIRS: usize = 4;
/// Well past the time for which a lane spins before it parks.
const PAUSE: Duration = Duration::from_micros(600);
const PARKED_TIME: Duration = Duration::from_millis(500);

type Carriers = Vec<Box<dyn Carrier>>;

/// In the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Case {
    // First, so that no other case's memory is counted.
    /// A message to a parked lane; also CPU use while parked, and memory beyond the pools
    Wake,
    /// The channel and the ticket form, driven by their callers
    Copy,
    /// The same on a GPU that also runs kernels of both processes
    Busy,
    /// Messages of 64 B and 16 MiB that are not copied, with 64 B of each touched
    InPlace,
    /// The channel through a pinned worker on each side
    Workers,
    /// 64 B messages with 256 in flight; the times are for each message
    Stream,
    /// The same on four pairs of lanes at once
    Lanes,
}

impl Case {
    pub(super) fn runs_on(self, device: Device) -> bool {
        self == Self::Copy || (self == Self::Busy) == (device != Device::Cpu)
    }

    pub(super) fn cores_needed(self) -> usize {
        match self {
            Self::Wake | Self::Copy | Self::InPlace | Self::Stream => 2,
            Self::Busy | Self::Workers => 4,
            Self::Lanes => 2 * LANE_PAIRS,
        }
    }

    pub(super) fn run(
        self,
        pair: &Pair<'_>,
        device: Device,
        sizes: &[usize],
        rival: Option<Rival>,
        print: &mut dyn FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::Wake => print(wake(pair)?),
            Self::Copy | Self::Busy => sizes
                .iter()
                .try_for_each(|&len| copy(pair, device, len, self, rival)?.into_iter().try_for_each(&mut *print)),
            Self::InPlace => in_place(pair)?.into_iter().try_for_each(print),
            Self::Workers => print(workers(pair)?),
            Self::Stream => print(stream(pair, rival)?),
            Self::Lanes => print(lanes(pair)?),
        }
    }
}

fn wake(pair: &Pair<'_>) -> Result<Row> {
    let mut payload = Payload::new(Device::Cpu, SMALL_BYTES)?;
    let mut link = Link::new(pair, &LaneConfig::new())?;
    // A worker, its caller and the control thread are parked, with a receive that nothing answers.
    let mut idle = Link::new(pair, &LaneConfig::new().worker_on(pair.core(0)))?;
    idle.lane.recv(0, idle.peer, vec![0; SMALL_BYTES].into(), &PLAIN)?;
    let cpu_percent = usage::cpu_percent_during(|| {
        ensure!(idle.lane.wait(Some(PARKED_TIME))?.is_none(), "an idle lane had an event");
        Ok(())
    })?;
    // A full lap of the rings makes them resident.
    for _ in 0..MESSAGES {
        if pair.is_sender { link.send(&mut payload) } else { link.recv(&mut payload) }?;
    }
    let memory_bytes = usage::resident_bytes_beyond_pools()?;
    let theirs: (f64, u64) = pair.control_socket.swap(&(cpu_percent, memory_bytes))?;
    let mut carriers: [Box<dyn Carrier>; 2] = [Box::new(SleepingFloor::new(pair, SMALL_BYTES)?), Box::new(link)];
    let timings = pair.compare(&mut carriers, &mut payload, Some(PAUSE))?;
    Ok(Row::new("wake", SMALL_BYTES, timings[1])
        .floor(timings[0])
        .with("parked_cpu_percent", cpu_percent.max(theirs.0))
        .with("memory_beyond_pools_mib", memory_bytes.max(theirs.1) as f64 / f64::from(1 << 20)))
}

fn copy(pair: &Pair<'_>, device: Device, len: usize, case: Case, rival: Option<Rival>) -> Result<Vec<Row>> {
    let mut payload = Payload::new(device, len)?;
    let config = LaneConfig::new().device(device);
    let mut carriers: Carriers = Vec::new();
    let chunk_counts = if device == Device::Cpu { vec![1] } else { PinnedFloor::chunk_counts(len) };
    for &chunks in &chunk_counts {
        carriers.push(match device {
            Device::Cpu => Box::new(Floor::new(pair, len)?),
            _ => Box::new(PinnedFloor::new(pair, len, chunks)?),
        });
    }
    let channel = enter(&mut carriers, Box::new(Link::new(pair, &config)?));
    let tickets = (len <= MAX_TICKET_BYTES).then(|| Tickets::new(pair, &config)).transpose()?;
    let tickets = tickets.map(|tickets| enter(&mut carriers, Box::new(tickets)));
    let rival = enter_rival(&mut carriers, rival.filter(|_| device == Device::Cpu), pair, len, 1)?;

    let mut measure = || pair.compare(&mut carriers, &mut payload, None);
    let (timings, kernels) = match device {
        Device::Cuda(ordinal) if case == Case::Busy => gpu::while_busy(ordinal, pair.core(1), measure)?,
        _ => (measure()?, 0),
    };
    let best = (0..channel).min_by(|&a, &b| timings[a].p50_ns.total_cmp(&timings[b].p50_ns)).unwrap_or(0);
    let row = |name: &str, timing| {
        let name = if case == Case::Busy { format!("{name}-busy") } else { name.into() };
        let row = Row::new(name, len, timing).floor(timings[best]);
        let row = if device == Device::Cpu { row } else { row.with("floor_chunks", chunk_counts[best]) };
        if case == Case::Busy { row.with("kernels", kernels) } else { row }
    };
    let copy = row("copy", timings[channel]);
    let mut rows = vec![rival.into_iter().fold(copy, |row, (name, place)| row.beside(name, timings[place]))];
    rows.extend(tickets.map(|tickets| row("ticket", timings[tickets]).beside("channel", timings[channel])));
    Ok(rows)
}

/// Adds a contender, and returns the place of its timing.
fn enter(carriers: &mut Carriers, carrier: Box<dyn Carrier>) -> usize {
    carriers.push(carrier);
    carriers.len() - 1
}

/// The same for a rival, with its name.
fn enter_rival(
    carriers: &mut Carriers,
    rival: Option<Rival>,
    pair: &Pair<'_>,
    message_bytes: usize,
    depth: usize,
) -> Result<Option<(&'static str, usize)>> {
    rival.map(|rival| Ok((rival.name, enter(carriers, (rival.connect)(pair, message_bytes, depth)?)))).transpose()
}

fn in_place(pair: &Pair<'_>) -> Result<[Row; 2]> {
    let mut payload = Payload::new(Device::Cpu, SMALL_BYTES)?;
    let mut carriers: [Box<dyn Carrier>; 3] = [
        Box::new(Floor::new(pair, SMALL_BYTES)?),
        Box::new(InPlace::new(pair, SMALL_BYTES)?),
        Box::new(InPlace::new(pair, LARGE_BYTES)?),
    ];
    let timings = pair.compare(&mut carriers, &mut payload, None)?;
    Ok([
        Row::new("in-place", SMALL_BYTES, timings[1]).floor(timings[0]),
        Row::new("in-place", LARGE_BYTES, timings[2]).floor(timings[0]).beside("small", timings[1]),
    ])
}

fn workers(pair: &Pair<'_>) -> Result<Row> {
    let mut payload = Payload::new(Device::Cpu, SMALL_BYTES)?;
    let mut carriers: [Box<dyn Carrier>; 2] = [
        Box::new(Floor::new(pair, SMALL_BYTES)?),
        Box::new(Link::new(pair, &LaneConfig::new().worker_on(pair.core(1)))?),
    ];
    let timings = pair.compare(&mut carriers, &mut payload, None)?;
    Ok(Row::new("workers", SMALL_BYTES, timings[1]).floor(timings[0]))
}

fn stream(pair: &Pair<'_>, rival: Option<Rival>) -> Result<Row> {
    let mut payload = stream::payload()?;
    let mut carriers: Carriers = vec![Box::new(BareRing::new(pair)?), Box::new(Stream::new(pair)?)];
    let rival = enter_rival(&mut carriers, rival, pair, MESSAGE_BYTES, stream::DEPTH)?;
    let timings = pair.compare(&mut carriers, &mut payload, None)?;
    let row = rate_row("stream", timings[1].per(MESSAGES)).floor(timings[0].per(MESSAGES));
    Ok(rival.into_iter().fold(row, |row, (name, place)| row.beside(name, timings[place].per(MESSAGES))))
}

fn lanes(pair: &Pair<'_>) -> Result<Row> {
    let timings = stream::scale(pair, LANE_PAIRS)?;
    Ok(rate_row("lanes", timings[3])
        .floor(timings[2])
        .with("speedup", timings[1].p50_ns / timings[3].p50_ns)
        .with("floor_speedup", timings[0].p50_ns / timings[2].p50_ns))
}

fn rate_row(case: &str, timing: Timing) -> Row {
    Row::new(case, MESSAGE_BYTES, timing).with("messages_per_second", (1e9 / timing.p50_ns) as u64)
}
