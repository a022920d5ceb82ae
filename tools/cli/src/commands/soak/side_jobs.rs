//! What happens beside the channel: tickets, leases, block copies and calls. Some are given too
//! little time, or are cancelled. A note on the channel tells the peer its part.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use spinlane::rpc::{Call, ClientConfig, Request, Server, ServerConfig};
use spinlane::{
    Blocks, Buffer, Completion, Device, Endpoint, Engine, ErrorKind, KvCache, KvLayout, KvShape, Lane, Offer,
    Operation, Options, Path, Peer, Ticket,
};

use super::actor::{Actor, MAX_MESSAGE_BYTES};
use super::deliveries::id_of_put;
use super::jobs::{BlockChoice, Job, Message};
use super::pattern;

/// The kinds of note, which follow the actor's own kinds of message.
pub(super) const SERVER: u64 = 3;
const TICKET: u64 = 4;
const LEASE: u64 = 5;

const MAX_CALL_BYTES: usize = 64 << 10;
const PIECE_BYTES: usize = 16 << 10;
/// Two layers of keys and values.
const BLOCK_BYTES: usize = 4 * PIECE_BYTES;
const BLOCKS: usize = 32;
const BLOCKS_PER_JOB: usize = 4;

/// A cache that never changes, and one with slots that pulls and copies fill.
pub(super) struct Caches {
    pub(super) owner: u32,
    source: KvCache,
    destination: KvCache,
    memory: [Buffer; 2],
    free_slots: Vec<usize>,
}

fn block_seed(owner: u32, block: u32) -> u64 {
    u64::from(owner) << 32 | u64::from(block)
}

fn blocks_of(seed: u64) -> [u32; BLOCKS_PER_JOB] {
    std::array::from_fn(|index| ((seed >> (8 * index)) % BLOCKS as u64) as u32)
}

fn ids_of(slot: usize) -> [u32; BLOCKS_PER_JOB] {
    std::array::from_fn(|index| (slot * BLOCKS_PER_JOB + index) as u32)
}

impl Caches {
    pub(super) fn new(lane: &mut Lane, device: Device, far: Option<Endpoint>) -> Result<Self> {
        let (owner, shape) = (std::process::id(), KvShape { block_count: BLOCKS, piece_bytes: PIECE_BYTES });
        let mut memory = [Buffer::zeroed(device, BLOCKS * BLOCK_BYTES)?, Buffer::zeroed(device, BLOCKS * BLOCK_BYTES)?];
        for block in 0..BLOCKS {
            pattern::fill_in(&mut memory[0], block * BLOCK_BYTES, BLOCK_BYTES, block_seed(owner, block as u32))?;
        }
        // SAFETY: the actor drops its lane before this memory, and reads a slot only while it is not in use.
        let mut register = |memory: &Buffer| unsafe {
            far.map(|far| lane.register_memory(far, memory.as_ptr(), memory.len(), device)).transpose()?;
            lane.register(&KvLayout::contiguous(device, memory.as_ptr(), 2, shape)?)
        };
        let (source, destination) = (register(&memory[0])?, register(&memory[1])?);
        Ok(Self { owner, source, destination, memory, free_slots: (0..BLOCKS / BLOCKS_PER_JOB).collect() })
    }

    pub(super) fn free_slot_of(&mut self, job: Job) {
        if let Job::Gather { slot, .. } = job {
            self.free_slots.push(slot);
        }
    }

    fn check(&self, choice: BlockChoice, slot: usize) -> Result<()> {
        ids_of(slot).into_iter().zip(blocks_of(choice.seed)).try_for_each(|(id, block)| {
            let (memory, offset) = (&self.memory[1], id as usize * BLOCK_BYTES);
            // SAFETY: the block lies in that memory, and unlike its neighbours it is not being written.
            let bytes = unsafe { Buffer::from_raw(memory.as_ptr().add(offset), BLOCK_BYTES, memory.device()) };
            pattern::check_in(&bytes, 0, BLOCK_BYTES, block_seed(choice.owner, block))
        })
    }
}

/// Answers a right request with the opposite seed's payload, over shared memory and TCP.
pub(super) fn serve(engine: &Engine, name: &str) -> Result<Server> {
    let config = ServerConfig::new(format!("o1shm://{}", crate::unique_name()), name).also_at("o1tcp://127.0.0.1:0");
    let server = engine.rpc_server(&config.thread_per_connection())?;
    server.start(|mut request: Request| {
        let (seed, len) = (request.generation(), request.payload().len());
        let is_right = pattern::check(request.payload(), seed).is_ok();
        pattern::fill(&mut request.reply()[..len], !seed);
        request.answer(if is_right { 0 } else { -2 }, len);
    })?;
    Ok(server)
}

impl Actor {
    fn begin(&mut self, peer: Peer, job: Job) -> u64 {
        self.links.entry(peer).and_modify(|link| link.side_jobs += 1);
        self.jobs.begin(peer, job)
    }

    /// Often so short that it races the peer.
    pub(super) fn hasty(&mut self) -> Options {
        let most_us = if self.rng.u8(..4) == 0 { 2000 } else { 1_000_000 };
        Options::new().timeout(Duration::from_micros(self.rng.u64(..most_us)))
    }

    pub(super) fn maybe_cancel(&mut self, operation: Operation) -> Result<()> {
        if self.rng.u8(..16) == 0 {
            self.lane.cancel(operation)?;
        }
        Ok(())
    }

    fn endpoint_of(&self, peer: Peer) -> Endpoint {
        self.endpoints[self.links[&peer].endpoint]
    }

    pub(super) fn start_side_job(&mut self, peer: Peer) -> Result<()> {
        let (seed, endpoint, options) = (self.rng.u64(..), self.endpoint_of(peer), self.hasty());
        match self.rng.u8(..8) {
            0..3 => {
                let len = self.rng.usize(..=MAX_MESSAGE_BYTES) >> self.rng.u8(..12);
                let mut source = self.buffer(len, true)?;
                pattern::fill_in(&mut source, 0, len, seed)?;
                let by_device = source.device() != Device::Cpu && endpoint == self.endpoints[0] && self.rng.bool();
                let options = if by_device { options.path(Path::DeviceSlot) } else { options };
                let token = self.begin(peer, Job::Put { seed });
                self.links.entry(peer).and_modify(|link| link.deliveries.begin(id_of_put(seed)));
                let (put, ticket) = self.lane.put(token, endpoint, source, &options)?;
                self.tell(peer, Message::Note { kind: TICKET }, &[&seed.to_le_bytes(), ticket.as_bytes()].concat())?;
                self.maybe_cancel(put)
            }
            3 => {
                let (token, ids) = (self.begin(peer, Job::Unchecked), blocks_of(seed));
                let offer = self.lane.offer(
                    token,
                    endpoint,
                    &seed.to_le_bytes(),
                    &Offer::new(&self.caches.source, &ids),
                    &options,
                )?;
                self.tell(peer, Message::Note { kind: LEASE }, &seed.to_le_bytes())?;
                self.maybe_cancel(offer)
            }
            4 => {
                let Some(slot) = self.caches.free_slots.pop() else { return Ok(()) };
                let token = self.begin(
                    peer,
                    Job::Gather { choice: BlockChoice { owner: self.caches.owner, seed }, slot, is_pull: false },
                );
                let (from, to, caches) = (blocks_of(seed), ids_of(slot), &self.caches);
                let copy = self.lane.copy_blocks(
                    token,
                    &caches.source,
                    &caches.destination,
                    &Blocks::new(&from, &to),
                    &options,
                )?;
                self.maybe_cancel(copy)
            }
            _ => self.call(peer, seed, &options),
        }
    }

    pub(super) fn connect_client(&mut self, peer: Peer) -> Result<()> {
        let Some(client) = self.links.get(&peer).and_then(|link| link.client) else { return Ok(()) };
        let token = self.begin(peer, Job::Connect);
        self.lane.rpc_connect(token, client, &Options::new().timeout(Duration::from_secs(5)))?;
        Ok(())
    }

    fn call(&mut self, peer: Peer, seed: u64, options: &Options) -> Result<()> {
        let Some(client) = self.links[&peer].client else { return Ok(()) };
        let len = self.rng.usize(..=MAX_CALL_BYTES) >> self.rng.u8(..10);
        let mut buffer = self.buffer(len, true)?;
        pattern::fill_in(&mut buffer, 0, len, seed)?;
        let mut call = Call::new(1);
        call.generation(seed).part_in(0..len).abandon_when_late();
        let token = self.begin(peer, Job::Call { seed, len });
        match self.lane.rpc_call(token, client, &call, buffer, options) {
            Ok(call) => self.maybe_cancel(call),
            // Abandoned calls keep their places while the peer is stopped.
            Err(refused) if refused.error.kind() == ErrorKind::Full => {
                self.links.entry(peer).and_modify(|link| link.side_jobs -= 1);
                self.jobs.complete(token, false).map(drop)
            }
            Err(refused) => Err(refused.into()),
        }
    }

    pub(super) fn on_note(&mut self, peer: Peer, sender: u32, kind: u64, note: &[u8]) -> Result<()> {
        let (endpoint, options) = (self.endpoint_of(peer), self.hasty());
        if kind == SERVER {
            let config = ClientConfig::new(std::str::from_utf8(note)?, &self.name)
                .max_request_bytes(MAX_CALL_BYTES)
                .max_inflight(16);
            let client = match self.lane.rpc_open(&config) {
                Err(error) if self.expects_shortage && error.kind() == ErrorKind::System => return Ok(()),
                client => client?,
            };
            self.links.entry(peer).and_modify(|link| link.client = Some(client));
            return self.connect_client(peer);
        }
        let (key, rest) = note.split_first_chunk().context("a note is too short")?;
        let seed = u64::from_le_bytes(*key);
        match kind {
            TICKET if self.rng.u8(..16) == 0 => {
                let token = self.begin(peer, Job::Unchecked);
                self.lane.decline(token, endpoint, &Ticket::from_bytes(rest)?, &options)?;
            }
            TICKET => {
                let ticket = Ticket::from_bytes(rest)?;
                let len = ticket.message_len();
                let (destination, token) = (self.buffer(len, true)?, self.begin(peer, Job::Get { seed, len }));
                let get = self.lane.get(token, endpoint, &ticket, destination, &options)?;
                self.maybe_cancel(get)?;
            }
            LEASE => {
                if let Some(slot) = self.caches.free_slots.pop() {
                    let token = self
                        .begin(peer, Job::Gather { choice: BlockChoice { owner: sender, seed }, slot, is_pull: true });
                    let (positions, ids) = (ids_of(0), ids_of(slot));
                    let pull = self.lane.pull(
                        token,
                        peer,
                        key,
                        &self.caches.destination,
                        &Blocks::new(&positions, &ids),
                        &options,
                    )?;
                    self.maybe_cancel(pull)?;
                }
                let token = self.begin(peer, Job::Unchecked);
                self.lane.release_lease(token, peer, key, &Options::new().timeout(Duration::from_secs(1)))?;
            }
            _ => bail!("a note is of no known kind"),
        }
        Ok(())
    }

    /// Checks what a side job that has succeeded brought.
    pub(super) fn check_side_job(&mut self, job: Job, completion: &Completion) -> Result<()> {
        let (seed, len, count) = match job {
            Job::Get { seed, len } => (seed, len, &mut self.counts.gets),
            Job::Call { seed, len } => (!seed, len, &mut self.counts.calls),
            Job::Gather { choice, slot, is_pull } => {
                *if is_pull { &mut self.counts.pulls } else { &mut self.counts.copies } += 1;
                self.counts.bytes += (BLOCKS_PER_JOB * BLOCK_BYTES) as u64;
                return self.caches.check(choice, slot);
            }
            _ => return Ok(()),
        };
        *count += 1;
        self.counts.bytes += len as u64;
        ensure!(completion.len == len, "it has the WRONG LENGTH");
        pattern::check_in(completion.buffer.as_ref().context("it came with no buffer")?, 0, len, seed)
    }
}
