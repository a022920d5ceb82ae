//! What happens beside the channel: tickets, block copies, calls, and the start of leases. Some are given too
//! little time, or are cancelled. A note on the channel tells the peer its part.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use spinlane::rpc::{Call, ClientConfig, Request, Server, ServerConfig};
use spinlane::{Blocks, Completion, Device, Endpoint, Engine, ErrorKind, Operation, Options, Path, Peer, Ticket};

use super::actor::{Actor, MAX_MESSAGE_BYTES, SOURCE_SLOTS, source_seed};
use super::caches::SLOT_BYTES;
use super::deliveries::id_of_put;
use super::jobs::{Job, Message};
use super::pattern;

/// The kinds of note, which follow the actor's own kinds of message.
pub(super) const SERVER: u64 = 3;
const TICKET: u64 = 4;
pub(super) const LEASE: u64 = 5;
pub(super) const PULLING: u64 = 6;

const MAX_CALL_BYTES: usize = 64 << 10;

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
    pub(super) fn begin(&mut self, peer: Peer, job: Job) -> u64 {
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

    pub(super) fn endpoint_of(&self, peer: Peer) -> Endpoint {
        self.endpoints[self.links[&peer].endpoint]
    }

    pub(super) fn start_side_job(&mut self, peer: Peer) -> Result<()> {
        let (seed, endpoint, options) = (self.rng.u64(..), self.endpoint_of(peer), self.hasty());
        match self.rng.u8(..10) {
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
            3..5 => self.offer_some(peer),
            5..7 => {
                let Some(to) = self.destination.free_slots.pop_front() else { return Ok(()) };
                let from = self.rng.usize(..SOURCE_SLOTS);
                let (token, source, destination) =
                    (self.begin(peer, Job::Copy { from, to }), &self.source, &self.destination);
                let (from, to) = (source.ids_of(from), destination.ids_of(to));
                let blocks = Blocks::new(&from, &to);
                let copy =
                    self.lane.copy_blocks(token, &source.registered, &destination.registered, &blocks, &options)?;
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

    pub(super) fn on_note(&mut self, peer: Peer, kind: u64, note: &[u8]) -> Result<()> {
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
            PULLING => self.cancel_offer(seed)?,
            LEASE => self.read_lease(peer, seed, rest)?,
            _ => bail!("a note is of no known kind"),
        }
        Ok(())
    }

    /// Checks what a side job that has succeeded brought.
    pub(super) fn check_side_job(&mut self, job: Job, completion: &Completion) -> Result<()> {
        let (seed, len, count) = match job {
            Job::Get { seed, len } => (seed, len, &mut self.counts.gets),
            Job::Call { seed, len } => (!seed, len, &mut self.counts.calls),
            Job::Copy { from, to } => {
                self.counts.copies += 1;
                self.counts.bytes += SLOT_BYTES as u64;
                return self.destination.check(to, source_seed(from));
            }
            _ => return Ok(()),
        };
        *count += 1;
        self.counts.bytes += len as u64;
        ensure!(completion.len == len, "it has the WRONG LENGTH");
        pattern::check_in(completion.buffer.as_ref().context("it came with no buffer")?, 0, len, seed)
    }
}
