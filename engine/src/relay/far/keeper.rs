//! The thread that does a far endpoint's slow work: handshakes, heartbeats and forgetting peers.
//! It needs nothing of the lane, which may be away for long.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::FarLink;
use super::card::Card;
use super::fabric::{Fabric, Pulse, Wires, agent_name};
use super::rendezvous::{self, Rendezvous};
use super::wire::{HEADER_BYTES, Record, unnumbered};
use crate::error::{Error, ErrorKind, Result};
use crate::ops::Endpoint;
use crate::relay::address::Address;
use crate::relay::layout::{Board, LinkSegment, Rings};
use crate::relay::link::{Link, PerPool, Remote};
use crate::relay::mail::{Dial, Letter, Mail, Purpose, Request};
use crate::sys::poll::{Interest, Poller, Waker};
use crate::sys::socket::Socket;
use crate::sys::{NEVER, cpu, now_ns, random};
use crate::threads::Mailbox;

pub(super) const HEARTBEAT_NS: u64 = 200_000_000;
/// A new connection advances only while both agents are polled, so for a while this thread polls often.
const BRISK_NAP_NS: u64 = 1_000_000;
const BRISK_NS: u64 = 500_000_000;
const REDIAL_NS: u64 = 50_000_000;
/// Beyond this, notifications wait in the network for the lane.
const MAX_INBOX_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub(crate) enum Target {
    Listener(Address),
    Metadata(Arc<Card>),
}

pub(crate) enum Job {
    Dial {
        purpose: Purpose,
        target: Target,
        may_use_shm: bool,
    },
    StopDialing(Purpose),
    Fetched(Purpose, Arc<Card>),
    Failed(Purpose, Error),
    Hello {
        id: u64,
        card: Vec<u8>,
    },
    /// The listener turned a process away.
    Refused(ErrorKind),
    Stop,
}

struct Attempt {
    purpose: Purpose,
    target: Target,
    may_use_shm: bool,
    stage: Stage,
    due_ns: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Resting,
    Fetching,
    Calling,
}

pub(super) struct Settings {
    pub(super) endpoint: Endpoint,
    pub(super) fabric: Arc<Fabric>,
    pub(super) jobs: Arc<Mailbox<Job>>,
    pub(super) waker: Arc<Waker>,
    pub(super) lane: Arc<Mailbox<Letter>>,
    pub(super) requests: Arc<Mailbox<Request>>,
    pub(super) listener: Option<Rendezvous>,
    pub(super) token: Arc<[u8]>,
    pub(super) peer_timeout_ns: u64,
    pub(super) max_peers: usize,
}

pub(super) struct Keeper {
    settings: Settings,
    poller: Poller,
    attempts: Vec<Attempt>,
    heartbeat_at_ns: u64,
    brisk_until_ns: u64,
}

impl Keeper {
    pub(super) fn new(settings: Settings) -> Result<Self> {
        let poller = Poller::new()?;
        poller.add(&*settings.waker, 0, Interest::IN)?;
        if let Some(listener) = &settings.listener {
            // By edge, since a listener that cannot accept stays ready. Each round tries again.
            poller.add(listener, 1, Interest::IN | Interest::ET)?;
        }
        Ok(Self { settings, poller, attempts: Vec::new(), heartbeat_at_ns: 0, brisk_until_ns: 0 })
    }

    pub(super) fn run(mut self) {
        loop {
            self.settings.waker.clear();
            while let Some(job) = self.settings.jobs.take() {
                if matches!(job, Job::Stop) {
                    return;
                }
                self.on_job(job);
            }
            let Settings { listener, fabric, token, jobs, .. } = &self.settings;
            if listener.as_ref().is_some_and(|listener| listener.serve(fabric, token, jobs)) {
                self.brisk_until_ns = now_ns() + BRISK_NS;
            }
            let wake_at_ns = self.on_time();
            self.poller.ready(wake_at_ns);
        }
    }

    fn tell(&self, mail: Mail) {
        self.settings.lane.post(Letter::To(self.settings.endpoint, mail));
    }

    fn on_job(&mut self, job: Job) {
        match job {
            Job::Dial { purpose, target, may_use_shm } => {
                self.attempts.push(Attempt { purpose, target, may_use_shm, stage: Stage::Resting, due_ns: 0 });
            }
            Job::StopDialing(purpose) => drop(self.end_attempt(purpose)),
            Job::Fetched(purpose, card) => self.call(purpose, &card).unwrap_or_else(|error| self.fail(purpose, error)),
            Job::Failed(purpose, error) => self.fail(purpose, error),
            Job::Hello { id, card } => {
                self.brisk_until_ns = now_ns() + BRISK_NS;
                let max_peers = self.settings.max_peers;
                if let Err(error) = self.settings.fabric.with(|wires| answer_hello(wires, id, &card, max_peers)) {
                    self.tell(Mail::Refused(error.logged()));
                }
            }
            Job::Refused(reason) => self.tell(Mail::Refused(reason)),
            Job::Stop => {}
        }
    }

    /// Does what is due, and says when to come back.
    fn on_time(&mut self) -> u64 {
        let now_ns = now_ns();
        while let Some(attempt) = self.attempts.iter_mut().find(|attempt| attempt.due_ns <= now_ns) {
            let (purpose, stage) = (attempt.purpose, attempt.stage);
            (attempt.stage, attempt.due_ns) = (Stage::Fetching, NEVER);
            let step = match (stage, attempt.target.clone()) {
                (Stage::Calling, _) => Err(Error::fixed(
                    ErrorKind::Unreachable,
                    "the peer does not answer over NIXL; check UCX_NET_DEVICES and firewalls on both hosts",
                )),
                (_, Target::Metadata(card)) => self.call(purpose, &card),
                (_, Target::Listener(address)) => self.fetch(purpose, address),
            };
            step.unwrap_or_else(|error| self.fail(purpose, error));
        }
        let is_heartbeat_due = self.heartbeat_at_ns <= now_ns;
        if let Some(wires) = self.settings.fabric.lock().as_mut() {
            if wires.inbox.len() < MAX_INBOX_BYTES {
                wires.drain();
            }
            if is_heartbeat_due {
                beat(wires);
            }
        }
        if is_heartbeat_due {
            self.heartbeat_at_ns = now_ns + HEARTBEAT_NS;
        }
        let nap_ends_ns = if now_ns < self.brisk_until_ns { now_ns + BRISK_NAP_NS } else { self.heartbeat_at_ns };
        self.attempts.iter().map(|attempt| attempt.due_ns).fold(nap_ends_ns, u64::min)
    }

    fn attempt(&mut self, purpose: Purpose) -> Option<&mut Attempt> {
        self.attempts.iter_mut().find(|attempt| attempt.purpose == purpose)
    }

    fn end_attempt(&mut self, purpose: Purpose) -> Option<Attempt> {
        if let Some(wires) = self.settings.fabric.lock().as_mut()
            && let Some(call) = wires.calls.iter().position(|(_, other)| *other == purpose)
        {
            let (mut link, _) = wires.calls.swap_remove(call);
            // It may have been welcomed just now.
            say_goodbye(wires, link.far());
            wires.let_go(link.remote.incarnation);
        }
        let position = self.attempts.iter().position(|attempt| attempt.purpose == purpose)?;
        Some(self.attempts.swap_remove(position))
    }

    fn fail(&mut self, purpose: Purpose, error: Error) {
        let Some(attempt) = self.end_attempt(purpose) else { return };
        match (purpose, error.kind(), &attempt.target) {
            (Purpose::Connect { .. }, ErrorKind::PeerGone | ErrorKind::Unreachable, Target::Listener(_)) => {
                self.attempts.push(Attempt { stage: Stage::Resting, due_ns: now_ns() + REDIAL_NS, ..attempt });
                self.tell(Mail::StillDialing(purpose, error));
            }
            (_, kind, Target::Listener(address)) => {
                self.tell(Mail::DialFailed(purpose, Error::new(kind, format!("{address}: {error}"))))
            }
            _ => self.tell(Mail::DialFailed(purpose, error)),
        }
    }

    /// Hands the attempt to the control thread, if it may use shared memory and the peer is on this host.
    fn tries_shm(&mut self, purpose: Purpose, incarnation: u64) -> Result<bool> {
        let address = Address::anonymous(incarnation)?;
        let is_ours = |socket: Socket| socket.peer_user() == Ok(rustix::process::geteuid().as_raw());
        let is_near = self.attempt(purpose).is_some_and(|attempt| attempt.may_use_shm)
            && Socket::connect(&address.location()).is_ok_and(is_ours);
        if is_near {
            self.end_attempt(purpose);
            self.settings.requests.post(Request::Dial(self.settings.endpoint, Dial { address, purpose }));
        }
        Ok(is_near)
    }

    /// Resolving and connecting may block, so each has a thread.
    fn fetch(&mut self, purpose: Purpose, address: Address) -> Result<()> {
        if let Purpose::Get { owner } = purpose
            && self.tries_shm(purpose, owner)?
        {
            return Ok(());
        }
        let (jobs, token) = (self.settings.jobs.clone(), self.settings.token.clone());
        let fetch = move || match rendezvous::fetch(&address, &token) {
            Ok(card) => jobs.post(Job::Fetched(purpose, Arc::new(card))),
            Err(error) => jobs.post(Job::Failed(purpose, error)),
        };
        cpu::CpuMask::current().spawn("spinlane-dial", fetch).map(drop)
    }

    fn call(&mut self, purpose: Purpose, card: &Card) -> Result<()> {
        let incarnation = card.profile.incarnation;
        if matches!(purpose, Purpose::Get { owner } if owner != incarnation) {
            return Err(ErrorKind::Stale.into());
        }
        if self.attempt(purpose).is_none_or(|attempt| attempt.stage != Stage::Fetching)
            || self.tries_shm(purpose, incarnation)?
        {
            return Ok(());
        }
        let (id, max_peers) = (random::seed()?, self.settings.max_peers);
        self.settings.fabric.with(|wires| {
            if incarnation == wires.card.profile.incarnation {
                return Err(Error::invalid("an endpoint cannot reach itself over NIXL"));
            }
            check_room(wires, max_peers)?;
            let (link, own) = (make_link(id, card)?, wires.encoded_card()?);
            greet(wires, card, &unnumbered(id, Some(Record::Hello { secret: card.secret, card: &own })))?;
            wires.calls.push((link, purpose));
            Ok(())
        })?;
        self.brisk_until_ns = now_ns() + BRISK_NS;
        let due_ns = now_ns().saturating_add(self.settings.peer_timeout_ns);
        self.attempt(purpose)
            .into_iter()
            .for_each(|attempt| (attempt.stage, attempt.due_ns) = (Stage::Calling, due_ns));
        Ok(())
    }
}

fn check_room(wires: &Wires, max_peers: usize) -> Result<()> {
    match wires.pulses.len() + wires.calls.len() + 1 {
        peers if peers > max_peers => {
            Err(Error::limit(ErrorKind::Full, "the endpoint's limit of peers", peers, max_peers))
        }
        _ => Ok(()),
    }
}

/// Takes a peer up and sends it a first notification.
fn greet(wires: &mut Wires, card: &Card, greeting: &[u8]) -> Result<()> {
    let (incarnation, agent) = (card.profile.incarnation, agent_name(card.profile.incarnation));
    wires.take_up(card)?;
    // An older link's connection may have broken. NIXL drops it on finding that out.
    let sent = wires.agent.notify(&agent, greeting).or_else(|_| {
        wires.load(card)?;
        wires.agent.notify(&agent, greeting).map_err(Error::from)
    });
    sent.inspect_err(|_| wires.let_go(incarnation))
}

fn answer_hello(wires: &mut Wires, id: u64, card: &[u8], max_peers: usize) -> Result<()> {
    let card = Card::decode(card)?;
    if wires.pulses.contains_key(&id) || card.profile.incarnation == wires.card.profile.incarnation {
        return Err(ErrorKind::Protocol.into());
    }
    match check_room(wires, max_peers).and_then(|()| make_link(id, &card)) {
        Ok(link) => {
            greet(wires, &card, &unnumbered(id, Some(Record::Welcome {})))?;
            wires.add_arrival(link, None);
            Ok(())
        }
        Err(error) => {
            greet(wires, &card, &unnumbered(id, Some(Record::Refusal { reason: error.kind().code() as u8 })))?;
            wires.let_go(card.profile.incarnation);
            Err(error)
        }
    }
}

/// Ends a link that the lane has never had.
fn say_goodbye(wires: &mut Wires, far: &mut FarLink) {
    far.send(&Record::Goodbye {});
    far.flush(wires);
}

fn beat(wires: &mut Wires) {
    let Wires { agent, pulses, remotes, unloaded, .. } = wires;
    for (id, Pulse { agent: remote, has_failed }) in pulses.iter_mut().filter(|(_, pulse)| !pulse.has_failed) {
        let mut heartbeat = [0; HEADER_BYTES];
        heartbeat[..8].copy_from_slice(&id.to_le_bytes());
        *has_failed = agent.notify(remote, &heartbeat).is_err();
    }
    for (incarnation, _) in remotes.extract_if(|_, links| *links == 0) {
        unloaded.remove(&incarnation);
        agent.forget(&agent_name(incarnation));
    }
}

fn make_link(id: u64, card: &Card) -> Result<Box<Link>> {
    let rings = Rings::new(LinkSegment::create(0)?.0, LinkSegment::create(0)?.0);
    let far = FarLink {
        id,
        agent: agent_name(card.profile.incarnation),
        card: card.clone(),
        // SAFETY: both segments are writable, and stay in the link for as long as the producer.
        frames_in: unsafe { rings.stand_in_for_peer() },
        pages: Default::default(),
        pages_bytes: 0,
        outbox: Vec::with_capacity(16 << 10),
        sent: Default::default(),
        last_received: 0,
        early: BTreeMap::new(),
        silent_ns: 0,
        is_lost: false,
    };
    let remote = Remote {
        incarnation: card.profile.incarnation,
        board: Board::create(card.profile.slots)?.0,
        pool: None,
        device_pool: None,
        quotas: PerPool::quotas(&card.profile),
        claimant: 1,
    };
    let mut link = Link::new(0, 0, rings, remote, None);
    link.far = Some(Box::new(far));
    link.far().outbox.resize(HEADER_BYTES, 0);
    Ok(Box::new(link))
}
