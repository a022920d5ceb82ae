//! `bench decode`: a decode step's small call and 4 KiB put, while the first process pulls KV
//! blocks from the second as fast as it can, on another lane of each engine or on the same one.
//!
//! The caches lie on `--device`, and the small messages in host memory.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use spinlane::rpc::{Call, Client, ClientConfig, OP_ECHO, Request, ServerConfig};
use spinlane::{Blocks, Buffer, Device, Event, Idle, KvCache, KvLayout, KvShape, LaneConfig, Offer, Options, Ticket};

use crate::harness::{Common, ControlSocket, DeviceOption, Partner, Report, Row, Samples, pin};
use crate::relay::link::Link;
use crate::relay::slot::Slot;
use crate::relay::{Pair, Payload};

const CALL_BYTES: usize = 64;
const PUT_BYTES: usize = 4096;
/// 128 MiB: 64 blocks of a model with 32 layers.
const SHAPE: KvShape = KvShape { block_count: 64, piece_bytes: 32 << 10 };
const LAYERS: u32 = 32;
const KEY: &[u8] = b"cache";
/// Loaded and unloaded rounds alternate this often.
const ROUNDS: u32 = 8;
/// Tokens.
const SMALL: u64 = 0;
const BULK: u64 = 1;

/// The options of `bench decode`.
#[derive(Debug, clap::Args)]
pub struct Decode {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    data: DeviceOption,
}

/// A link on which the second process offers its cache, and the first may keep pulling it.
struct Puller {
    link: Link,
    cache: KvCache,
    ids: Vec<u32>,
    is_loaded: bool,
    is_pulling: bool,
    pulled_bytes: u64,
    _memory: Buffer,
}

impl Puller {
    fn new(pair: &Pair<'_>, device: Device) -> Result<Self> {
        let mut link = Link::new(pair, &LaneConfig::new().device(device).idle(Idle::Spin))?;
        let memory = Buffer::zeroed(device, SHAPE.block_count * LAYERS as usize * 2 * SHAPE.piece_bytes)?;
        // SAFETY: the memory outlives the lane, and nothing else touches it.
        let cache = unsafe { link.lane.register(&KvLayout::contiguous(device, memory.as_ptr(), LAYERS, SHAPE)?) }?;
        let ids: Vec<u32> = (0..SHAPE.block_count as u32).rev().collect();
        if !pair.is_sender {
            link.lane.offer(BULK, link.endpoint, KEY, &Offer::new(&cache, &ids), &Options::new())?;
        }
        Ok(Self { link, cache, ids, is_loaded: false, is_pulling: false, pulled_bytes: 0, _memory: memory })
    }

    /// Says whether a small operation has completed.
    #[inline(always)]
    fn poll(&mut self) -> Result<bool> {
        if self.is_loaded && !std::mem::replace(&mut self.is_pulling, true) {
            let (link, blocks) = (&mut self.link, Blocks::new(&self.ids, &self.ids));
            link.lane.pull(BULK, link.peer, KEY, &self.cache, &blocks, &link.options)?;
        }
        match self.link.lane.poll()? {
            Some(Event::Completed(done)) => {
                done.error().map_or(Ok(()), Err)?;
                if done.token == BULK {
                    (self.is_pulling, self.pulled_bytes) = (false, self.pulled_bytes + done.len as u64);
                }
                Ok(done.token == SMALL)
            }
            Some(Event::PeerLeft { reason, .. }) => bail!(reason),
            _ => Ok(false),
        }
    }

    fn complete(&mut self) -> Result<()> {
        while !self.poll()? {}
        Ok(())
    }

    /// Lets the pull in flight end.
    fn unload(&mut self) -> Result<()> {
        self.is_loaded = false;
        while self.is_pulling {
            self.poll()?;
        }
        Ok(())
    }
}

/// Tickets cross in shared memory. The count that ends the second process's work has no ticket.
struct TicketMailbox {
    slot: Slot,
    count: u64,
}

const END: u64 = u64::MAX;

struct DecodeSteps {
    puller: Puller,
    client: Client,
    mailbox: TicketMailbox,
    request: Payload,
    tensor: Payload,
}

impl DecodeSteps {
    fn step(&mut self, samples: &mut [Samples; 2]) -> Result<()> {
        let (link, count) = (&mut self.puller.link, self.mailbox.count + 1);
        self.request.stamp(count);
        self.tensor.stamp(count);
        let start = Instant::now();
        // SAFETY: each operation is waited for, and after an error the lane is dropped first.
        let (request, tensor) = unsafe { (self.request.lend(0, CALL_BYTES), self.tensor.lend(0, PUT_BYTES)) };
        link.lane.rpc_call(SMALL, self.client, Call::new(OP_ECHO).part_in(0..CALL_BYTES), request, &link.options)?;
        self.puller.complete()?;
        let (called, link) = (Instant::now(), &mut self.puller.link);
        let ticket = link.lane.put(SMALL, link.endpoint, tensor, &link.options)?.1;
        let bytes = ticket.as_bytes();
        // SAFETY: any ticket fits, and the last one has been read since its put has completed.
        unsafe { self.mailbox.slot.data(Ticket::MAX_BYTES).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        self.mailbox.count = count;
        self.mailbox.slot.written().set(count << 16 | bytes.len() as u64);
        self.puller.complete()?;
        samples[1].push(called.elapsed());
        samples[0].push(called - start);
        Ok(())
    }

    /// Prints the call's row and the put's. `load` turns the bulk traffic on or off, and returns
    /// the bytes that it has moved.
    fn measure(
        &mut self,
        report: &mut Report,
        name: &str,
        time: Duration,
        mut load: impl FnMut(&mut Puller, bool) -> Result<u64>,
    ) -> Result<()> {
        let (mut samples, mut loaded_time, mut bytes) = (<[[Samples; 2]; 2]>::default(), Duration::ZERO, 0);
        // The first two rounds only warm up.
        for round in 0..2 * (ROUNDS + 1) {
            let (is_loaded, start) = (round % 2 == 1, Instant::now());
            let bytes_before = load(&mut self.puller, is_loaded)?;
            while start.elapsed() < time.max(Duration::from_millis(8)) / 2 {
                self.step(&mut samples[usize::from(is_loaded)])?;
            }
            let bytes_after = load(&mut self.puller, false)?;
            match round {
                1 => samples = Default::default(),
                _ if is_loaded => {
                    (loaded_time, bytes) = (loaded_time + start.elapsed(), bytes + bytes_after - bytes_before)
                }
                _ => {}
            }
        }
        let [unloaded, loaded] = samples;
        for ((what, len), (mut loaded, mut unloaded)) in
            [("call", CALL_BYTES), ("put", PUT_BYTES)].into_iter().zip(loaded.into_iter().zip(unloaded))
        {
            let (tail_ns, unloaded_tail_ns) = (loaded.per_mille_ns(999)?, unloaded.per_mille_ns(999)?);
            let unloaded = unloaded.timing()?;
            let row = Row::new(format!("{what}-{name}"), len, loaded.timing()?).beside("unloaded", unloaded);
            let row = row.with("p999_ns", tail_ns as u64).with("unloaded_p999_ns", unloaded_tail_ns as u64);
            let row = row.with("p999_ratio", tail_ns / unloaded_tail_ns);
            let row = row.with_in_json("p999_over_unloaded_p99", tail_ns / unloaded.p99_ns);
            report.row(&row.with("bulk_gb_per_s", bytes as f64 / loaded_time.as_nanos() as f64))?;
        }
        Ok(())
    }
}

/// What the two threads of a process share.
#[derive(Default)]
struct ThreadFlags {
    is_wanted: AtomicBool,
    is_pulling: AtomicBool,
    is_over: AtomicBool,
    pulled_bytes: AtomicU64,
}

/// Ends the other thread, or its wait, however this one ends.
struct StopOnDrop<'a>(&'a ThreadFlags);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, Ordering::SeqCst);
    }
}

impl ThreadFlags {
    fn drive(&self, puller: &mut Puller, core: usize) -> Result<()> {
        let _stop = StopOnDrop(self);
        pin(core)?;
        while !self.is_over.load(Ordering::SeqCst) {
            puller.is_loaded = self.is_wanted.load(Ordering::SeqCst);
            puller.poll()?;
            self.pulled_bytes.store(puller.pulled_bytes, Ordering::SeqCst);
            self.is_pulling.store(puller.is_loaded || puller.is_pulling, Ordering::SeqCst);
        }
        Ok(())
    }

    fn set(&self, is_wanted: bool) -> Result<u64> {
        self.is_wanted.store(is_wanted, Ordering::SeqCst);
        while self.is_pulling.load(Ordering::SeqCst) != is_wanted {
            ensure!(!self.is_over.load(Ordering::SeqCst), "the bulk traffic has failed");
        }
        Ok(self.pulled_bytes.load(Ordering::SeqCst))
    }
}

impl Decode {
    /// Runs the benchmark and prints its results.
    pub fn run(self) -> Result<()> {
        let cores = self.common.cores()?;
        if let Some((_, control_socket)) = ControlSocket::to_parent()? {
            return self.play(&control_socket, &cores, None);
        }
        let mut report = self.common.report()?;
        if !report.has_cores("decode", 5, &cores)? {
            return Ok(());
        }
        self.data.open()?;
        self.data.describe(&mut report)?;
        let partner = Partner::spawn("owner")?;
        self.play(&partner.control_socket, &cores, Some(&mut report))?;
        partner.finish()
    }

    fn play(&self, control_socket: &ControlSocket, cores: &[usize], report: Option<&mut Report>) -> Result<()> {
        let pair = Pair::new(control_socket, report.is_some(), cores, self.common.time)?;
        let (puller, mut bulk) = (Puller::new(&pair, self.data.device)?, Puller::new(&pair, self.data.device)?);
        let (mailbox, flags) =
            (TicketMailbox { slot: Slot::new(&pair, Ticket::MAX_BYTES)?, count: 0 }, ThreadFlags::default());
        let bulk_core = pair.core(1);
        let puller = std::thread::scope(|scope| {
            let (driver, over) = (scope.spawn(|| flags.drive(&mut bulk, bulk_core)), StopOnDrop(&flags));
            pin(pair.core(0))?;
            let played = match report {
                Some(report) => lead(&pair, puller, mailbox, &flags, report),
                None => follow(&pair, puller, &mailbox),
            };
            drop(over);
            driver.join().expect("the thread does not panic").and(played)
        })?;
        // Neither side may hang up while the other still polls.
        control_socket.swap::<_, ()>(&())?;
        drop(puller);
        Ok(())
    }
}

fn lead(
    pair: &Pair<'_>,
    mut puller: Puller,
    mailbox: TicketMailbox,
    flags: &ThreadFlags,
    report: &mut Report,
) -> Result<Puller> {
    let client = puller
        .link
        .lane
        .rpc_open(&ClientConfig::new(pair.control_socket.recv::<String>()?, "decode").max_request_bytes(CALL_BYTES))?;
    puller.link.lane.rpc_connect_blocking(client, &puller.link.options)?;
    let (request, tensor) = (Payload::new(Device::Cpu, CALL_BYTES)?, Payload::new(Device::Cpu, PUT_BYTES)?);
    let mut steps = DecodeSteps { puller, client, mailbox, request, tensor };
    steps.measure(report, "other-lane", pair.time, |_, is_loaded| flags.set(is_loaded))?;
    steps.measure(report, "same-lane", pair.time, |puller, is_loaded| {
        puller.unload()?;
        puller.is_loaded = is_loaded;
        Ok(puller.pulled_bytes)
    })?;
    steps.mailbox.slot.written().set(END);
    Ok(steps.puller)
}

fn follow(pair: &Pair<'_>, puller: Puller, mailbox: &TicketMailbox) -> Result<Puller> {
    let config = ServerConfig::new(format!("o1shm://bench-{}", std::process::id()), "decode");
    let server = pair.engine.rpc_server(&config.workers_on([pair.cores[4]]).idle(Idle::Spin))?;
    server.start(|request: Request| drop(request))?;
    pair.control_socket.send(&server.urls()[0])?;
    let mut tensor = Payload::new(Device::Cpu, PUT_BYTES)?;
    // After the tensor, so that an error drops the lane first.
    let mut puller = puller;
    for count in 1..END >> 16 {
        let heading = loop {
            match mailbox.slot.written().0.load(Ordering::Acquire) {
                END => return Ok(puller),
                heading if heading >> 16 == count => break heading,
                _ => drop(puller.poll()?),
            }
        };
        let len = usize::from(heading as u16).min(Ticket::MAX_BYTES);
        // SAFETY: the first process leaves the mailbox alone until the get has ended, and that is waited for.
        let (ticket, room) =
            unsafe { (std::slice::from_raw_parts(mailbox.slot.data(len), len), tensor.lend(0, PUT_BYTES)) };
        puller.link.lane.get(SMALL, puller.link.endpoint, &Ticket::from_bytes(ticket)?, room, &puller.link.options)?;
        puller.complete()?;
        ensure!(tensor.has_stamp(count), "a put arrived with wrong bytes");
    }
    Ok(puller)
}
