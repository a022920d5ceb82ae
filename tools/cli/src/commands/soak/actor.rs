//! One process of the run. It streams numbered messages to each peer, and checks theirs.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use spinlane::rpc::{self, Client};
use spinlane::{
    Buffer, Completion, Device, Endpoint, EndpointConfig, Engine, ErrorKind, Event, Lane, LaneConfig, NixlConfig,
    Operation, Options, Peer,
};

use super::caches::{BLOCKS_PER_SLOT, Backing, SlotCache};
use super::deliveries::{Deliveries, id_of_put};
use super::jobs::{Entry, Job, Jobs, Message, SoakCounts, may_fail_by_haste};
use super::leases::Offers;
use super::{pattern, side_jobs};

/// Twice a peer's quota, so that long messages stream.
pub(super) const MAX_MESSAGE_BYTES: usize = 512 << 10;
const POOL_BYTES: usize = 1 << 20;
/// Longer than any stop of the run.
pub(super) const NIXL_PEER_TIMEOUT: Duration = Duration::from_secs(20);
/// Enough for the windows of all peers, and of those whose death is not known yet.
const MAX_OPERATIONS: usize = 8192;
const WINDOW: usize = 96;
/// One send or receive in this many has a timeout, and may be cancelled.
const HASTY_PERIOD: u32 = 32;
/// One message in this many is followed by a side job.
const SIDE_JOB_PERIOD: u32 = 400;
const MAX_SIDE_JOBS: usize = 16;
pub(super) const SOURCE_SLOTS: usize = 8;
const DESTINATION_SLOTS: usize = 32;
/// A tag has the kind of message, the sender's process id, and the message's number.
const KIND_SHIFT: u32 = 60;
const SENDER_SHIFT: u32 = 38;
/// The kinds of message, besides the notes of side jobs.
const PAYLOAD: u64 = 0;
const LONG: u64 = 1;
const MISSED: u64 = 2;

#[derive(Default)]
pub(super) struct Link {
    pub(super) endpoint: usize,
    sent: u64,
    received: u64,
    /// Known from its first message.
    sender: Option<u64>,
    sends: usize,
    /// How many long messages have yet to get through.
    pub(super) long_sends: usize,
    /// The receives in flight with their tokens, oldest first.
    recvs: VecDeque<(u64, Operation)>,
    pub(super) deliveries: Deliveries,
    pub(super) side_jobs: usize,
    pub(super) client: Option<Client>,
    is_broken: bool,
}

pub(super) struct Actor {
    /// First, so that it stops before the memory that it was lent goes.
    pub(super) lane: Lane,
    pub(super) endpoints: Vec<Endpoint>,
    pub(super) links: HashMap<Peer, Link>,
    pub(super) jobs: Jobs,
    /// A cache that never changes, and one whose slots pulls and copies fill.
    pub(super) source: SlotCache,
    pub(super) destination: SlotCache,
    pub(super) offers: Offers,
    process: u32,
    pub(super) server: rpc::Server,
    pub(super) name: String,
    pub(super) rng: fastrand::Rng,
    pub(super) device: Device,
    pub(super) counts: SoakCounts,
    /// This process or its peer is short of descriptors, so whatever needs one may fail.
    pub(super) expects_shortage: bool,
    /// By which endpoints messages have come.
    heard_on: [bool; 2],
    spare: Vec<Buffer>,
    spare_on_gpu: Vec<Buffer>,
}

pub(super) fn source_seed(slot: usize) -> u64 {
    (slot * BLOCKS_PER_SLOT) as u64
}

/// Mostly inline, and now and then of any size.
fn length_of(tag: u64) -> usize {
    let mut rng = fastrand::Rng::with_seed(tag);
    match rng.u32(..2000) {
        _ if tag >> KIND_SHIFT == LONG => MAX_MESSAGE_BYTES,
        0 => rng.usize(..=MAX_MESSAGE_BYTES),
        1..100 => rng.usize(..=8 << 10),
        _ => rng.usize(..=200),
    }
}

impl Actor {
    /// With a token, it has an endpoint for NIXL too.
    pub(super) fn new(device: Device, seed: u64, name: &str, token: Option<&str>) -> Result<Self> {
        let (engine, mut rng) = (Engine::new()?, fastrand::Rng::with_seed(seed));
        let config = LaneConfig::new().device(device).max_operations(MAX_OPERATIONS);
        let mut lane = engine.lane(&if rng.u8(..4) == 0 { config.worker_unpinned() } else { config })?;
        let near = EndpointConfig::new().pool_bytes(POOL_BYTES).device_pool_bytes(if device == Device::Cpu {
            0
        } else {
            4 * POOL_BYTES
        });
        let far = token.map(|token| {
            let nixl =
                NixlConfig::new().token(token).peer_timeout(NIXL_PEER_TIMEOUT).parameter("UCX_NET_DEVICES", "lo");
            near.clone().address("nixl://127.0.0.1:0").nixl(nixl)
        });
        let endpoints =
            [near].iter().chain(&far).map(|config| lane.open(config)).collect::<spinlane::Result<Vec<_>>>()?;
        let mut source = SlotCache::new(&mut lane, Backing::Plain(device), SOURCE_SLOTS)?;
        (0..SOURCE_SLOTS).try_for_each(|slot| source.fill(slot, source_seed(slot)))?;
        let destination = SlotCache::new(&mut lane, Backing::Plain(device), DESTINATION_SLOTS)?;
        endpoints.get(1).map(|&far| destination.register_with_nixl(&mut lane, far)).transpose()?;
        let offers = Offers::new(&mut lane, device, endpoints.get(1).copied())?;
        Ok(Self {
            lane,
            endpoints,
            links: HashMap::new(),
            jobs: Jobs::new(),
            source,
            destination,
            offers,
            process: std::process::id(),
            server: side_jobs::serve(&engine, name)?,
            name: name.into(),
            rng,
            device,
            counts: SoakCounts::default(),
            expects_shortage: false,
            heard_on: [false; 2],
            spare: Vec::new(),
            spare_on_gpu: Vec::new(),
        })
    }

    pub(super) fn addresses(&self) -> Result<Vec<String>> {
        self.endpoints.iter().map(|&endpoint| Ok(self.lane.endpoint_info(endpoint)?.address)).collect()
    }

    pub(super) fn connect(&mut self, endpoint: usize, address: &str, timeout: Duration) -> Result<()> {
        let peer = self.lane.connect_blocking(self.endpoints[endpoint], address, &Options::new().timeout(timeout))?;
        self.welcome(endpoint, peer)
    }

    fn welcome(&mut self, endpoint: usize, peer: Peer) -> Result<()> {
        self.links.insert(peer, Link { endpoint, ..Link::default() });
        let url = self.server.urls()[self.rng.usize(..2)].clone();
        self.tell(peer, Message::Note { kind: side_jobs::SERVER }, url.as_bytes())?;
        self.fill_windows(peer)
    }

    /// The connection to this process, once a message has come from it.
    pub(super) fn peer_of(&self, process: u32) -> Option<Peer> {
        let is_its = |link: &Link| link.sender == Some(process.into()) && !link.is_broken;
        self.links.iter().find_map(|(&peer, link)| is_its(link).then_some(peer))
    }

    pub(super) fn send_long(&mut self, process: u32) -> Result<Peer> {
        let peer = self.peer_of(process).context("a peer that is alive lost its connection")?;
        self.links.entry(peer).and_modify(|link| link.long_sends += 1);
        self.tell(peer, Message::Long, &[])?;
        Ok(peer)
    }

    pub(super) fn has_done_everything(&self) -> bool {
        let SoakCounts { gets, pulls, direct_pulls, copies, calls, replaced_caches, .. } = self.counts;
        [gets, pulls - direct_pulls, direct_pulls, copies, calls].iter().all(|&count| count > 8)
            && replaced_caches > 0
            && self.heard_on[..self.endpoints.len()].iter().all(|&heard| heard)
    }

    /// What is left of the peers, if anything.
    pub(super) fn remains(&self) -> Result<Option<String>> {
        for &endpoint in &self.endpoints {
            let info = self.lane.endpoint_info(endpoint)?;
            if info.credit_bytes + info.quarantined_bytes + info.peers > 0 {
                return Ok(Some(format!("an endpoint has {info:?}")));
            }
        }
        let connections = (self.server.stats().open_connections > 0).then(|| "the rpc server has connections".into());
        Ok(self.jobs.any().map(|entry| format!("an operation is in flight: {entry:?}")).or(connections))
    }

    pub(super) fn drop_spare_buffers(&mut self) {
        (self.spare, self.spare_on_gpu) = Default::default();
    }

    pub(super) fn buffer(&mut self, len: usize, may_be_on_gpu: bool) -> Result<Buffer> {
        let mut buffer = match may_be_on_gpu && self.device != Device::Cpu && self.rng.bool() {
            true => self.spare_on_gpu.pop().map_or_else(|| Buffer::zeroed(self.device, MAX_MESSAGE_BYTES), Ok)?,
            false => self.spare.pop().unwrap_or_else(|| vec![0; MAX_MESSAGE_BYTES].into()),
        };
        buffer.set_len(len)?;
        Ok(buffer)
    }

    fn recycle(&mut self, buffer: Option<Buffer>) {
        if let Some(buffer) = buffer {
            if buffer.device() == Device::Cpu { &mut self.spare } else { &mut self.spare_on_gpu }.push(buffer);
        }
    }

    /// Sends the next message. Only a note has its bytes given.
    pub(super) fn tell(&mut self, peer: Peer, message: Message, note: &[u8]) -> Result<()> {
        let Some(link) = self.links.get_mut(&peer).filter(|link| !link.is_broken) else { return Ok(()) };
        (link.sent, link.sends) = (link.sent + 1, link.sends + 1);
        let number = link.sent;
        link.deliveries.begin(number);
        let (kind, bytes) = match message {
            Message::Payload => (PAYLOAD, None),
            Message::Long => (LONG, None),
            Message::Missed { id } => (MISSED, Some(&id.to_le_bytes()[..])),
            Message::Note { kind } => (kind, Some(note)),
        };
        let tag = kind << KIND_SHIFT | u64::from(self.process) << SENDER_SHIFT | number;
        let len = bytes.map_or_else(|| length_of(tag), <[u8]>::len);
        let mut buffer = self.buffer(len, len > 8 << 10)?;
        match bytes {
            Some(bytes) => buffer.write(0, bytes)?,
            None => pattern::fill_in(&mut buffer, 0, len, tag)?,
        }
        let is_hasty = message == Message::Payload && self.rng.u32(..HASTY_PERIOD) == 0;
        let options = if is_hasty { self.hasty() } else { Options::new() };
        let token = self.jobs.begin(peer, Job::Send { message, number });
        let send = self.lane.send(token, peer, buffer, tag, &options)?;
        if is_hasty { self.maybe_cancel(send) } else { Ok(()) }
    }

    fn receive(&mut self, peer: Peer) -> Result<()> {
        let options = if self.rng.u32(..HASTY_PERIOD) == 0 { self.hasty() } else { Options::new() };
        let (buffer, token) = (self.buffer(MAX_MESSAGE_BYTES, false)?, self.jobs.begin(peer, Job::Recv));
        let recv = self.lane.recv(token, peer, buffer, &options)?;
        self.links.entry(peer).and_modify(|link| link.recvs.push_back((token, recv)));
        Ok(())
    }

    fn fill_windows(&mut self, peer: Peer) -> Result<()> {
        while let Some(link) = self.links.get(&peer).filter(|link| !link.is_broken) {
            if link.recvs.len() < WINDOW {
                self.receive(peer)?;
            } else if link.sends >= WINDOW {
                break;
            } else if link.side_jobs < MAX_SIDE_JOBS && self.rng.u32(..SIDE_JOB_PERIOD) == 0 {
                self.start_side_job(peer)?;
            } else {
                self.tell(peer, Message::Payload, &[])?;
            }
        }
        Ok(())
    }

    /// Works for a millisecond or so.
    pub(super) fn step(&mut self) -> Result<()> {
        for _ in 0..2000 {
            match self.lane.wait(Some(Duration::from_millis(1)))? {
                None => break,
                Some(Event::Completed(completion)) => self.on_completion(completion)?,
                Some(Event::Released { token, buffer, .. }) => {
                    let entry = self.jobs.release(token)?;
                    self.free_slot_of(entry.job)?;
                    self.recycle(buffer);
                }
                Some(Event::PeerJoined { endpoint, peer, .. }) => {
                    self.welcome(usize::from(endpoint != self.endpoints[0]), peer)?
                }
                Some(Event::PeerLeft { peer, reason, .. }) => {
                    ensure!(self.may_end_a_connection(reason), "a connection ended: {reason}");
                    self.cancel_offers_to(peer)?;
                    if let Some(client) = self.links.remove(&peer).and_then(|link| link.client) {
                        self.lane.rpc_close(client)?;
                    }
                }
                Some(_) => {}
            }
        }
        // The oldest receive is the one that may be in the middle of a message.
        for &(_, oldest) in self.links.values().filter_map(|link| link.recvs.front()) {
            if self.rng.u32(..HASTY_PERIOD) == 0 {
                self.lane.cancel(oldest)?;
            }
        }
        self.jobs.check_for_hangs()
    }

    fn free_slot_of(&mut self, job: Job) -> Result<()> {
        match job {
            Job::Copy { to, .. } => self.destination.free_slots.push_back(to),
            Job::Lease(call, _) => self.free_lease_slot(call)?,
            _ => {}
        }
        Ok(())
    }

    pub(super) fn may_end_a_connection(&self, reason: ErrorKind) -> bool {
        reason == ErrorKind::PeerGone || (self.expects_shortage && reason == ErrorKind::System)
    }

    fn on_completion(&mut self, completion: Completion) -> Result<()> {
        let Entry { job, peer, .. } = self.jobs.complete(completion.token, completion.held)?;
        let ends_connection = completion.status.is_err_and(|reason| self.may_end_a_connection(reason));
        if let Some(link) = self.links.get_mut(&peer) {
            link.is_broken |= ends_connection && matches!(job, Job::Send { .. } | Job::Recv);
            link.on_completion(job, &completion).with_context(|| format!("{job:?} by {:?}", completion.path))?;
        }
        match (completion.error(), job) {
            (_, Job::Lease(call, expected)) => self
                .on_lease_completion(peer, call, expected, &completion)
                .with_context(|| format!("{job:?} by {:?}", completion.path))?,
            (None, Job::Send { message: Message::Payload | Message::Long, .. }) => self.count(completion.len),
            (None, Job::Recv) => self.on_message(peer, &completion).context("a message")?,
            (None, job) => {
                self.check_side_job(job, &completion).with_context(|| format!("{job:?} by {:?}", completion.path))?
            }
            // A server that is short of descriptors refuses a new client, and so the calls that wait for it.
            (Some(error), Job::Connect | Job::Call { .. })
                if self.expects_shortage && error.kind() == ErrorKind::Rejected =>
            {
                self.on_failure(peer, job)?;
                if matches!(job, Job::Connect) {
                    self.connect_client(peer)?;
                }
            }
            (Some(error), job) => {
                ensure!(ends_connection || may_fail(job, error.kind()), "{job:?} failed: {error}");
                self.on_failure(peer, job)?;
            }
        }
        if !completion.held {
            self.free_slot_of(job)?;
        }
        self.recycle(completion.buffer);
        self.fill_windows(peer)
    }

    fn on_failure(&mut self, peer: Peer, job: Job) -> Result<()> {
        self.counts.failures += 1;
        match job {
            Job::Send { message: message @ (Message::Long | Message::Missed { .. }), .. } => {
                self.tell(peer, message, &[])
            }
            Job::Get { seed, .. } => self.tell(peer, Message::Missed { id: id_of_put(seed) }, &[]),
            _ => Ok(()),
        }
    }

    fn count(&mut self, len: usize) {
        (self.counts.messages, self.counts.bytes) = (self.counts.messages + 1, self.counts.bytes + len as u64);
    }

    fn on_message(&mut self, peer: Peer, completion: &Completion) -> Result<()> {
        let (tag, len) = (completion.tag, completion.len);
        let bytes = &completion.buffer.as_ref().and_then(Buffer::as_slice).context("it came with no buffer")?[..len];
        let (kind, sender, number) =
            (tag >> KIND_SHIFT, tag << 4 >> (SENDER_SHIFT + 4), tag & ((1 << SENDER_SHIFT) - 1));
        if let PAYLOAD | LONG = kind {
            ensure!(len == length_of(tag), "it has the WRONG LENGTH");
            pattern::check(bytes, tag)?;
            self.count(len);
        }
        let Some(link) = self.links.get_mut(&peer).filter(|link| !link.is_broken) else { return Ok(()) };
        let last = std::mem::replace(&mut link.received, number);
        ensure!(number > last, "number {number} came OUT OF ORDER OR TWICE, after {last}");
        ensure!(*link.sender.get_or_insert(sender) == sender, "it came from ANOTHER PEER");
        self.heard_on[link.endpoint] = true;
        match kind {
            PAYLOAD | LONG => {}
            MISSED => {
                self.counts.missed += 1;
                link.deliveries.on_missed(u64::from_le_bytes(bytes.try_into()?))?;
            }
            _ => self.on_note(peer, kind, bytes)?,
        }
        (last + 1..number).try_for_each(|id| self.tell(peer, Message::Missed { id }, &[]))
    }
}

impl Link {
    fn on_completion(&mut self, job: Job, completion: &Completion) -> Result<()> {
        let has_succeeded = completion.status.is_ok();
        match job {
            Job::Send { message, number } => {
                self.sends -= 1;
                self.long_sends -= usize::from(message == Message::Long && has_succeeded);
                self.deliveries.complete(number, has_succeeded)?;
            }
            Job::Recv => {
                let place = self.recvs.iter().position(|&(token, _)| token == completion.token);
                self.recvs.remove(place.context("it is not among its peer's receives")?);
            }
            Job::Put { seed } => {
                self.side_jobs -= 1;
                self.deliveries.complete(id_of_put(seed), has_succeeded)?;
            }
            _ => self.side_jobs -= 1,
        }
        Ok(())
    }
}

/// Whether a timeout or a cancel, on either side, explains the failure.
fn may_fail(job: Job, reason: ErrorKind) -> bool {
    match job {
        Job::Send { .. } | Job::Recv => {
            matches!(reason, ErrorKind::Aborted | ErrorKind::Cancelled | ErrorKind::TimedOut)
        }
        _ => may_fail_by_haste(reason),
    }
}
