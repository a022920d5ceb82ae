//! What is measured, and beside what. Both processes run each case, and the first prints its rows.

use std::time::Duration;

use anyhow::{Result, ensure};
use spinlane::{Device, EndpointConfig, LaneConfig, Options};

use super::floor::{Floor, SleepingFloor};
use super::forms::{Channel, InPlace, InPlaceDuplex, Tickets};
use super::gpu::{self, PinnedFloor};
use super::link::{CLink, Link};
use super::pair::{Carrier, Pair};
use super::payload::Payload;
use super::ping_pong::{self, Duplex, Exchange};
use super::rival::{Acknowledged, Rival};
use super::stream::{self, BareRing, MESSAGE_BYTES, MESSAGES, Signal, Stream};
use super::usage;
use crate::c_api::CApi;
use crate::harness::{Choice, Contenders, Results, Row, Timing, name_of};

const SMALL_BYTES: usize = 64;
/// A peer's share of the default pool.
const MAX_IN_PLACE_BYTES: usize = 16 << 20;
/// A put cannot be larger than the default pool.
const MAX_TICKET_BYTES: usize = 64 << 20;
/// A peer's share of it stays in a core's cache.
const SMALL_POOL_BYTES: usize = 4 << 20;
const LANE_PAIRS: usize = 4;
/// Well past the time for which a lane spins before it parks.
const PAUSE: Duration = Duration::from_micros(600);
const PARKED_TIME: Duration = Duration::from_millis(500);

/// The names of contenders.
const FLOOR: &str = "floor";
const RUST: &str = "Rust";
const C: &str = "C";
const RUST_TICKETS: &str = "tickets from Rust";
const C_TICKETS: &str = "tickets from C";
const LARGE: &str = "large";

type Carriers = Contenders<Box<dyn Carrier>>;

/// In the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Case {
    // First, so that no other case's memory is counted.
    /// One message to a parked lane and its acknowledgement; also CPU use while parked, and memory beyond the pools
    Wake,
    /// One message and its acknowledgement, by the channel and by a ticket
    Copy,
    /// One message and its acknowledgement, on a GPU that also runs kernels of both processes
    Busy,
    /// One message that is not copied and its acknowledgement, with 64 B written and read
    InPlace,
    /// A message and an answer of the same size, each copied in and out
    PingPong,
    /// A message and an answer of over 4 MiB, each streamed through a pool of that size
    PingPongSmallPool,
    /// A message and an answer of up to 16 MiB that are not copied, with 64 B of each written and read
    PingPongInPlace,
    /// One message and its acknowledgement, through a pinned worker on each side
    Workers,
    /// The time for each message of a stream, with 256 in flight
    Stream,
    /// The time for each message of four streams at once, each between its own two lanes
    Lanes,
}

impl Choice for Case {
    fn suits(self, device: Device) -> bool {
        self == Self::Copy || (self == Self::Busy) == (device != Device::Cpu)
    }
}

impl Case {
    pub(super) fn cores_needed(self) -> usize {
        match self {
            Self::Wake | Self::Copy | Self::InPlace | Self::Stream => 2,
            Self::PingPong | Self::PingPongSmallPool | Self::PingPongInPlace => 2,
            Self::Busy | Self::Workers => 4,
            Self::Lanes => 2 * LANE_PAIRS,
        }
    }
}

/// What every case of a run has. The C API and a rival take part only on the host.
pub(super) struct Run<'a> {
    pub(super) pair: Pair<'a>,
    pub(super) device: Device,
    pub(super) c_api: Option<CApi>,
    pub(super) rival: Option<Rival>,
}

impl Run<'_> {
    pub(super) fn measure(&self, case: Case, sizes: &[usize], mut print: impl FnMut(Row) -> Result<()>) -> Result<()> {
        let mut print_all = |rows: Result<Vec<Row>>| rows?.into_iter().try_for_each(&mut print);
        match case {
            Case::Wake => print_all(self.wake()),
            Case::Copy | Case::Busy => sizes.iter().try_for_each(|&len| print_all(self.copy(case, len))),
            Case::InPlace => print_all(self.in_place()),
            Case::PingPong | Case::PingPongSmallPool | Case::PingPongInPlace => {
                let mut sizes = sizes.iter().filter(|&&len| match case {
                    Case::PingPongSmallPool => len > SMALL_POOL_BYTES,
                    Case::PingPongInPlace => len <= MAX_IN_PLACE_BYTES,
                    _ => true,
                });
                sizes.try_for_each(|&len| print_all(self.ping_pong(case, len)))
            }
            Case::Workers => print_all(self.workers()),
            Case::Stream => print_all(self.stream()),
            Case::Lanes => print_all(self.lanes()),
        }
    }

    fn link(&self) -> Result<Link> {
        Link::new(&self.pair, &LaneConfig::new().device(self.device))
    }

    fn c_link(&self, worker_core: Option<usize>) -> Result<Option<CLink>> {
        self.c_api.map(|api| CLink::new(&self.pair, api, worker_core)).transpose()
    }

    fn floors(&self, len: usize) -> Result<Carriers> {
        let mut carriers = Carriers::new();
        if self.device == Device::Cpu {
            Floor::candidates(&self.pair, len)?.into_iter().for_each(|floor| carriers.add(FLOOR, Box::new(floor)));
        } else {
            for chunks in PinnedFloor::chunk_counts(len) {
                carriers.add(FLOOR, Box::new(PinnedFloor::new(&self.pair, len, chunks)?));
            }
        }
        Ok(carriers)
    }

    fn add_rival(&self, carriers: &mut Carriers, message_bytes: usize, payload: &Payload) -> Result<()> {
        let Some(rival) = self.rival else { return Ok(()) };
        for connection in (rival.connect)(&self.pair, message_bytes, payload.len())? {
            carriers.add(rival.name, Box::new(Acknowledged::new(&self.pair, connection)?));
        }
        Ok(())
    }

    fn race(&self, carriers: Carriers, payload: &mut Payload) -> Result<Results> {
        carriers.race(|carriers| self.pair.compare(carriers, payload, None))
    }

    /// A row for each API that took part, beside the floor and the rival.
    fn rows(&self, results: &Results, row: impl Fn(Timing) -> Row) -> Vec<Row> {
        let row_of = |api| {
            let row = row(results.best(api)?).floor(results.best(FLOOR)?);
            let rival = self.rival.and_then(|rival| Some((rival.name, results.best(rival.name)?)));
            Some(rival.into_iter().fold(row, |row, (name, timing)| row.beside(name, timing)))
        };
        row_of(RUST).into_iter().chain(row_of(C).map(Row::through_c)).collect()
    }

    fn wake(&self) -> Result<Vec<Row>> {
        let (pair, mut payload) = (&self.pair, Payload::new(Device::Cpu, SMALL_BYTES)?);
        let mut channel = Channel::new(self.link()?);
        // A worker, its caller and the control thread are parked, with a receive that nothing answers.
        let mut idle = Link::new(pair, &LaneConfig::new().worker_on(pair.core(0)))?;
        idle.lane.recv(0, idle.peer, vec![0; SMALL_BYTES].into(), &Options::new())?;
        let cpu_percent = usage::cpu_percent_during(|| {
            ensure!(idle.lane.wait(Some(PARKED_TIME))?.is_none(), "an idle lane had an event");
            Ok(())
        })?;
        // A full lap of the rings makes them resident.
        for _ in 0..MESSAGES {
            if pair.is_sender { channel.send(&mut payload) } else { channel.recv(&mut payload) }?;
        }
        let memory_bytes = usage::resident_bytes_beyond_pools()?;
        let theirs: (f64, u64) = pair.control_socket.swap(&(cpu_percent, memory_bytes))?;
        let mut carriers: [Box<dyn Carrier>; 2] = [Box::new(SleepingFloor::new(pair, SMALL_BYTES)?), Box::new(channel)];
        let timings = pair.compare(&mut carriers, &mut payload, Some(PAUSE))?;
        let row = Row::new("wake", SMALL_BYTES, timings[1]).floor(timings[0]);
        let row = row.with("parked_cpu_percent", cpu_percent.max(theirs.0));
        Ok(vec![row.with("memory_beyond_pools_mib", memory_bytes.max(theirs.1) as f64 / f64::from(1 << 20))])
    }

    fn copy(&self, case: Case, len: usize) -> Result<Vec<Row>> {
        let (pair, mut payload) = (&self.pair, Payload::new(self.device, len)?);
        let mut carriers = self.floors(len)?;
        carriers.add(RUST, Box::new(Channel::new(self.link()?)));
        self.c_link(None)?.into_iter().for_each(|link| carriers.add(C, Box::new(Channel::new(link))));
        if len <= MAX_TICKET_BYTES {
            carriers.add(RUST_TICKETS, Box::new(Tickets::new(pair, self.link()?)?));
            if let Some(link) = self.c_link(None)? {
                carriers.add(C_TICKETS, Box::new(Tickets::new(pair, link)?));
            }
        }
        self.add_rival(&mut carriers, len, &payload)?;

        let race = || self.race(carriers, &mut payload);
        let (results, kernels) = match self.device {
            Device::Cuda(ordinal) if case == Case::Busy => gpu::while_busy(ordinal, pair.core(1), race)?,
            _ => (race()?, 0),
        };
        let row = |name: &str, timing| {
            let row = Row::new(if case == Case::Busy { format!("{name}-busy") } else { name.into() }, len, timing);
            let row = match results.best_setting(FLOOR).filter(|_| self.device != Device::Cpu) {
                Some((setting, _)) => row.with("floor_chunks", PinnedFloor::chunk_counts(len)[setting]),
                None => row,
            };
            if case == Case::Busy { row.with("kernels", kernels) } else { row }
        };
        let ticket_row = |tickets, channel| {
            let row = row("ticket", results.best(tickets)?).floor(results.best(FLOOR)?);
            Some(row.beside("channel", results.best(channel)?))
        };
        let mut rows = self.rows(&results, |timing| row("copy", timing));
        rows.extend(ticket_row(RUST_TICKETS, RUST).into_iter().chain(ticket_row(C_TICKETS, C).map(Row::through_c)));
        Ok(rows)
    }

    fn in_place(&self) -> Result<Vec<Row>> {
        let mut payload = Payload::new(Device::Cpu, SMALL_BYTES)?;
        let mut carriers = self.floors(SMALL_BYTES)?;
        carriers.add(RUST, Box::new(InPlace::new(&self.pair, SMALL_BYTES)?));
        carriers.add(LARGE, Box::new(InPlace::new(&self.pair, MAX_IN_PLACE_BYTES)?));
        let results = self.race(carriers, &mut payload)?;
        let row = |name, len| Some(Row::new("in-place", len, results.best(name)?).floor(results.best(FLOOR)?));
        let large = row(LARGE, MAX_IN_PLACE_BYTES).zip(results.best(RUST));
        Ok(row(RUST, SMALL_BYTES).into_iter().chain(large.map(|(row, small)| row.beside("small", small))).collect())
    }

    fn ping_pong(&self, case: Case, len: usize) -> Result<Vec<Row>> {
        let (pair, touched_bytes) =
            (&self.pair, if case == Case::PingPongInPlace { len.min(SMALL_BYTES) } else { len });
        let mut payloads = [Payload::new(Device::Cpu, touched_bytes)?, Payload::new(Device::Cpu, touched_bytes)?];
        let mut contenders = Contenders::<Box<dyn Duplex>>::new();
        Floor::duplex_candidates(pair, touched_bytes)?.into_iter().for_each(|floor| contenders.add(FLOOR, floor));
        if case == Case::PingPong {
            contenders.add(RUST, Box::new(Channel::new(self.link()?)));
            self.c_link(None)?.into_iter().for_each(|link| contenders.add(C, Box::new(Channel::new(link))));
        } else if case == Case::PingPongSmallPool {
            let endpoint = EndpointConfig::new().pool_bytes(SMALL_POOL_BYTES);
            contenders.add(RUST, Box::new(Channel::new(Link::with_endpoint(pair, &LaneConfig::new(), &endpoint)?)));
        } else {
            contenders.add(RUST, Box::new(InPlaceDuplex::new(pair, len)?));
        }
        if let Some(rival) = self.rival {
            (rival.connect)(pair, len, touched_bytes)?.into_iter().for_each(|way| contenders.add(rival.name, way));
        }
        let results = contenders.race(|contenders| {
            let mut exchanges: Vec<_> = contenders.iter_mut().map(|duplex| duplex as &mut dyn Exchange).collect();
            ping_pong::compare(pair, payloads.each_mut(), &mut exchanges)
        })?;
        Ok(self.rows(&results, |timing| Row::new(name_of(case), len, timing)))
    }

    /// Both APIs' workers have the same core, which each leaves to the other when it parks.
    fn workers(&self) -> Result<Vec<Row>> {
        let (core, mut payload) = (self.pair.core(1), Payload::new(Device::Cpu, SMALL_BYTES)?);
        let mut carriers = self.floors(SMALL_BYTES)?;
        carriers.add(RUST, Box::new(Channel::new(Link::new(&self.pair, &LaneConfig::new().worker_on(core))?)));
        self.c_link(Some(core))?.into_iter().for_each(|link| carriers.add(C, Box::new(Channel::new(link))));
        Ok(self.rows(&self.race(carriers, &mut payload)?, |timing| Row::new("workers", SMALL_BYTES, timing)))
    }

    fn stream(&self) -> Result<Vec<Row>> {
        let (mut payload, mut carriers) = (stream::payload()?, Carriers::new());
        for signal in [Signal::Cursor, Signal::Flag, Signal::FlagWithPrefetch] {
            carriers.add(FLOOR, Box::new(BareRing::new(&self.pair, signal)?));
        }
        carriers.add(RUST, Box::new(Stream(self.link()?)));
        self.c_link(None)?.into_iter().for_each(|link| carriers.add(C, Box::new(Stream(link))));
        self.add_rival(&mut carriers, MESSAGE_BYTES, &payload)?;
        let results = carriers.race(|carriers| {
            Ok(self.pair.compare(carriers, &mut payload, None)?.iter().map(|timing| timing.per(MESSAGES)).collect())
        })?;
        Ok(self.rows(&results, |timing| rate_row("stream", timing)))
    }

    fn lanes(&self) -> Result<Vec<Row>> {
        let timings = stream::scale(&self.pair, LANE_PAIRS)?;
        let row =
            rate_row("lanes", timings[3]).floor(timings[2]).with("speedup", timings[1].p50_ns / timings[3].p50_ns);
        Ok(vec![row.with("floor_speedup", timings[0].p50_ns / timings[2].p50_ns)])
    }
}

fn rate_row(case: &str, timing: Timing) -> Row {
    Row::new(case, MESSAGE_BYTES, timing).with("messages_per_second", (1e9 / timing.p50_ns) as u64)
}
