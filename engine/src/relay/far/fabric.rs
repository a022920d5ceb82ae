//! An endpoint's NIXL agent, and what goes with it. The lane has it in each pass; the keeper and
//! the lane's caller take it for slow work, and the lane goes without meanwhile.

use std::collections::{HashMap, HashSet};
use std::ffi::CString;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::card::Card;
use super::keeper::Job;
use super::ranges::MAX_RANGES;
use super::wire::{Field, Reader, Record};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Region, Span};
use crate::relay::link::Link;
use crate::relay::mail::Purpose;
use crate::sys::nixl::Agent;
use crate::threads::Mailbox;

pub(super) struct Fabric {
    /// None once the endpoint has closed.
    wires: Mutex<Option<Wires>>,
    /// The lock is not fair, and a spinning lane would always win it.
    waiters: AtomicUsize,
}

pub(super) struct Wires {
    /// First, so that it drops before the regions.
    pub(super) agent: Agent,
    pub(super) card: Card,
    encoded_card: Option<Arc<[u8]>>,
    pub(super) regions: Vec<Arc<Region>>,
    /// How many links and calls use each agent that is loaded, by its incarnation.
    pub(super) remotes: HashMap<u64, usize>,
    /// Those that NIXL has dropped on failing to load them again. Their reads fail, but may go on.
    pub(super) unloaded: HashSet<u64>,
    /// The links that get heartbeats, by id.
    pub(super) pulses: HashMap<u64, Pulse>,
    /// The links whose `Hello` has no answer yet.
    pub(super) calls: Vec<(Box<Link>, Purpose)>,
    /// The links that the lane has yet to take in. It does so before it reads the inbox.
    pub(super) arrivals: Vec<(Box<Link>, Option<Purpose>)>,
    pub(super) inbox: Vec<u8>,
    jobs: Arc<Mailbox<Job>>,
}

pub(super) struct Pulse {
    pub(super) agent: CString,
    pub(super) has_failed: bool,
}

/// NIXL copies a name of up to 15 bytes without allocating.
pub(super) fn agent_name(incarnation: u64) -> CString {
    CString::new(format!("{:015x}", incarnation >> 4)).unwrap_or_default()
}

impl Fabric {
    pub(super) fn new(wires: Wires) -> Self {
        Self { wires: Mutex::new(Some(wires)), waiters: AtomicUsize::new(0) }
    }

    #[inline]
    pub(super) fn try_lock(&self) -> Option<MutexGuard<'_, Option<Wires>>> {
        // Relaxed: the count is a courtesy, and the lock orders everything.
        if self.waiters.load(Ordering::Relaxed) > 0 { None } else { self.wires.try_lock().ok() }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Option<Wires>> {
        self.waiters.fetch_add(1, Ordering::Relaxed);
        let wires = self.wires.lock().unwrap_or_else(PoisonError::into_inner);
        self.waiters.fetch_sub(1, Ordering::Relaxed);
        wires
    }

    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Wires) -> Result<T>) -> Result<T> {
        work(self.lock().as_mut().ok_or(ErrorKind::Closed)?)
    }

    /// When this returns, NIXL touches no memory of ours any more.
    pub(super) fn shut(&self) {
        *self.lock() = None;
    }
}

impl Wires {
    pub(super) fn new(agent: Agent, card: Card, jobs: Arc<Mailbox<Job>>) -> Self {
        Self {
            agent,
            card,
            encoded_card: None,
            regions: Vec::new(),
            remotes: HashMap::new(),
            unloaded: HashSet::new(),
            pulses: HashMap::new(),
            calls: Vec::new(),
            arrivals: Vec::new(),
            inbox: Vec::with_capacity(64 << 10),
            jobs,
        }
    }

    /// Registers what of `span` is not registered yet.
    ///
    /// # Safety
    /// It stays mapped until the fabric is shut.
    pub(super) unsafe fn register(&mut self, span: Span) -> Result<()> {
        while let Some(gap) = self.card.ranges.first_gap(span) {
            if self.card.ranges.spans().len() == MAX_RANGES {
                return Err(Error::limit(
                    ErrorKind::Full,
                    "an endpoint's limit of registrations",
                    MAX_RANGES + 1,
                    MAX_RANGES,
                ));
            }
            // SAFETY: the caller vouches for it.
            unsafe { self.agent.register(gap.address, gap.len, gap.on_gpu.then_some(self.card.gpu)) }?;
            self.card.ranges.insert(gap);
            self.encoded_card = None;
        }
        Ok(())
    }

    pub(super) fn encoded_card(&mut self) -> Result<Arc<[u8]>> {
        if self.encoded_card.is_none() {
            self.card.nixl = self.agent.metadata()?;
        }
        Ok(self.encoded_card.get_or_insert_with(|| self.card.encode().into()).clone())
    }

    /// Gives a peer's metadata to NIXL, or a later version of it.
    pub(super) fn load(&mut self, card: &Card) -> Result<()> {
        let (loaded, incarnation) = (self.agent.load(&card.nixl), card.profile.incarnation);
        if loaded.is_ok() {
            self.unloaded.remove(&incarnation);
        } else if self.remotes.get(&incarnation).is_some_and(|&links| links > 0) {
            self.unloaded.insert(incarnation);
        }
        if loaded? != agent_name(incarnation) {
            return Err(Error::fixed(ErrorKind::Protocol, "the peer's metadata names another agent"));
        }
        Ok(())
    }

    /// Loads a peer for one more link. One that no link uses gets a new connection.
    pub(super) fn take_up(&mut self, card: &Card) -> Result<()> {
        let incarnation = card.profile.incarnation;
        if self.remotes.get(&incarnation) == Some(&0) {
            self.agent.forget(&agent_name(incarnation));
        }
        self.load(card)?;
        *self.remotes.entry(incarnation).or_default() += 1;
        Ok(())
    }

    /// Undoes `take_up`, once the link has no read in flight. The keeper forgets the peer later.
    pub(super) fn let_go(&mut self, incarnation: u64) {
        self.remotes.entry(incarnation).and_modify(|links| *links -= 1);
    }

    pub(super) fn add_arrival(&mut self, mut link: Box<Link>, purpose: Option<Purpose>) {
        let far = link.far();
        self.pulses.insert(far.id, Pulse { agent: far.agent.clone(), has_failed: false });
        self.arrivals.push((link, purpose));
    }

    /// Makes progress, and puts what has come in the inbox or, for a handshake, where it belongs.
    #[inline]
    pub(super) fn drain(&mut self) {
        let (inbox, mut handshakes) = (&mut self.inbox, Vec::new());
        self.agent.take_notifications(|bytes| {
            let mut reader = Reader(bytes);
            match reader.take::<(u64, u64)>() {
                Some((link, 0)) if !reader.0.is_empty() => handshakes.push((link, reader.0.to_vec())),
                _ => bytes.put(inbox),
            }
        });
        for (link, bytes) in handshakes {
            self.on_handshake(link, bytes);
        }
    }

    #[cold]
    fn on_handshake(&mut self, id: u64, bytes: Vec<u8>) {
        let call = self.calls.iter_mut().position(|(link, _)| link.far().id == id);
        match (Record::decode(&mut Reader(&bytes)), call) {
            (Some(Record::Hello { secret, card }), None) if secret == self.card.secret => {
                self.jobs.post(Job::Hello { id, card: card.to_vec() });
            }
            (Some(Record::Welcome {}), Some(call)) => {
                let (link, purpose) = self.calls.swap_remove(call);
                self.add_arrival(link, Some(purpose));
                self.jobs.post(Job::StopDialing(purpose));
            }
            (Some(Record::Refusal { reason }), Some(call)) => {
                let reason = ErrorKind::from_code(reason.into()).unwrap_or(ErrorKind::Protocol);
                let error = Error::new(reason, format!("the peer refused the connection: {reason}"));
                self.jobs.post(Job::Failed(self.calls[call].1, error));
            }
            _ => {}
        }
    }
}
