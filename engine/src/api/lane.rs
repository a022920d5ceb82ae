//! A lane, and the calls that belong to no one service.

use std::collections::VecDeque;
use std::fmt;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use spinlane_ring::fork::Lineage;

use super::calls::EndpointEntry;
use super::options::DrivenBy;
use super::plain::Found;
use super::slots::{CallerSlot, Slots};
use super::{Engine, Event, LaneConfig, Operation};
use crate::error::{ErrorKind, Result};
use crate::metrics::LaneMetrics;
use crate::ops::{Action, Command, Flags, LaneStats, Notice, reserved};
use crate::relay::SolePoll;
use crate::runtime::{Core, CoreHandles, CoreSettings, Driver, Worker};
use crate::sys::poll::wait_readable;
use crate::sys::{NEVER, duration_ns};
use crate::threads::{Idle, IdleStep, Idler};

/// A caller that never polls keeps the news of this many peers at most.
const MAX_UNREAD_PEER_EVENTS: usize = 1 << 16;

/// One thread's share of the engine: endpoints, a fixed table of operations, and one queue of
/// [`Event`]s.
///
/// A call that takes a `token` never blocks: it is refused at once, or ends as exactly one
/// [`Completion`](crate::Completion) with that token. A call named `…_blocking` waits for its own
/// result and leaves other events in the queue.
///
/// A lane may move between threads. Dropping it fails what is in flight, closes its endpoints,
/// and waits for its own GPU copies.
pub struct Lane(pub(super) ManuallyDrop<LaneState>);

/// Aligned, so that lanes which were made on one thread share no cache line.
#[repr(align(128))]
pub(super) struct LaneState {
    pub(super) driver: Driver,
    pub(super) slots: Slots,
    pub(super) core: CoreHandles,
    /// Events that came while a call waited for something else.
    pub(super) backlog: VecDeque<Event>,
    /// By the number in an endpoint's handle.
    pub(super) endpoints: Vec<EndpointEntry>,
    pub(super) clients: crate::rpc::ClientFronts,
    /// A panic has left an operation pointing at memory that it had only borrowed.
    pub(super) is_poisoned: bool,
    pub(super) idle: Idle,
    lineage: Lineage,
    _engine: Engine,
}

impl Lane {
    pub(super) fn new(engine: &Engine, config: &LaneConfig) -> Result<Self> {
        config.check()?;
        let LaneConfig { driven_by, idle, device, copy_concurrency, copy_batch_pieces, .. } = *config;
        let slot_counts = config.slot_counts();
        let settings = CoreSettings {
            max_operations: slot_counts.operations,
            offer_slots: slot_counts.offers,
            device,
            copy_concurrency,
            copy_batch_pieces,
            copy_threads: config.copy_threads,
            pinned_to: match driven_by {
                DrivenBy::Caller => None,
                DrivenBy::WorkerOnNextCore => Some(engine.next_core()),
                DrivenBy::Worker { core } => core,
            },
            cores: engine.0.cores,
            control: engine.0.control.relay.clone(),
        };
        let (slots, backlog) = (Slots::new(slot_counts, device)?, reserved(slot_counts.total())?.into());
        let (driver, core) = match driven_by {
            DrivenBy::Caller => {
                let (core, mut handles) = Core::new(settings)?;
                // The lane may move, so a pool goes where the thread that opens it runs.
                handles.context.locality.numa_node = None;
                (Driver::Caller { core, polls_without_pass: 0 }, handles)
            }
            _ => Worker::start(settings, idle).map(|(worker, handles)| (Driver::Worker(worker), handles))?,
        };
        Ok(Self(ManuallyDrop::new(LaneState {
            driver,
            slots,
            core,
            backlog,
            endpoints: Vec::new(),
            clients: Default::default(),
            is_poisoned: false,
            idle,
            lineage: Lineage::current(),
            _engine: engine.clone(),
        })))
    }

    /// The next event, after at most one bounded pass over the lane's sources.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<Event>> {
        match self.0.find(None, true) {
            Found::Nothing => Ok(None),
            Found::Done(done, reply) => Ok(Some(Event::Completed(self.0.slots.end_plainly(done, reply)))),
            Found::Other => self.0.next_event(None),
        }
    }

    /// Appends every event that is ready to `events`, after one bounded pass over the lane's sources, and
    /// returns how many those are. It allocates only if `events` lacks room.
    pub fn poll_all(&mut self, events: &mut Vec<Event>) -> Result<usize> {
        let (state, len_before) = (&mut *self.0, events.len());
        state.check_alive()?;
        if let Driver::Caller { core, .. } = &mut state.driver {
            core.pass();
        }
        events.extend(state.backlog.drain(..));
        // A worker could tell of peers that come and go for ever. An operation makes three notices at most.
        for _ in 0..3 * state.slots.count() + MAX_UNREAD_PEER_EVENTS {
            let Some(notice) = state.take_ready_notice() else { break };
            events.extend(state.on_notice(&notice));
        }
        Ok(events.len() - len_before)
    }

    /// The next event, waiting as the lane's [`Idle`] policy says. With no timeout it waits for
    /// ever; at the timeout it returns nothing.
    #[inline]
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Option<Event>> {
        let mut idler = Idler::new(self.0.idle, duration_ns(timeout));
        match self.0.find(Some(&mut idler), true) {
            Found::Nothing => Ok(None),
            Found::Done(done, reply) => Ok(Some(Event::Completed(self.0.slots.end_plainly(done, reply)))),
            Found::Other => self.0.next_event(Some(&mut idler)),
        }
    }

    /// Readies the lane's descriptor for another event loop, and says whether to sleep on it.
    ///
    /// If so, the descriptor becomes readable when [`poll`](Self::poll) has work to do. If not,
    /// poll again. Call this last before every sleep. A caller-driven lane answers no for as long
    /// as it waits for the GPU or a NIXL read.
    pub fn prepare_to_sleep(&mut self) -> Result<bool> {
        self.0.check_alive()?;
        Ok(self.0.backlog.is_empty() && self.0.driver.prepare_to_sleep())
    }

    /// Ends an operation of this lane with `Cancelled`, unless it ends otherwise first. Either
    /// way it completes once.
    pub fn cancel(&mut self, operation: Operation) -> Result<()> {
        self.interrupt(operation, Action::Cancel, |slot| &mut slot.is_cancelled)
    }

    /// For the bindings: cancels a read, unless it has begun on a message.
    #[doc(hidden)]
    pub fn recall(&mut self, operation: Operation) -> Result<()> {
        self.interrupt(operation, Action::Recall, |slot| &mut slot.is_recalled)
    }

    /// Gives the core a command about an operation in flight, once.
    fn interrupt(
        &mut self,
        operation: Operation,
        action: Action,
        was_sent: fn(&mut CallerSlot) -> &mut bool,
    ) -> Result<()> {
        let state = &mut *self.0;
        state.check_alive()?;
        if state.slots.in_flight(operation).is_some_and(|slot| !std::mem::replace(was_sent(slot), true)) {
            let (op, flags) = (operation.op(), Flags::default());
            let command =
                Command { action, op, flags, path: None, generation: 0, timeout_ns: NEVER, address: 0, len: 0 };
            // SAFETY: the slot holds the operation, and the command has no buffer.
            unsafe { state.driver.submit(&command) };
        }
        Ok(())
    }

    /// The lane's totals. A worker's may be a moment old, and a forked child gets zeros.
    pub fn stats(&self) -> LaneStats {
        if self.0.lineage.is_inherited() { LaneStats::default() } else { self.0.core.context.counters.stats() }
    }

    /// All of the lane's counters, levels and times. Unlike [`stats`](Self::stats), it allocates.
    pub fn metrics(&self) -> Result<LaneMetrics> {
        self.0.check_alive()?;
        Ok(LaneMetrics::read(&self.0.core.context.counters, std::process::id()))
    }
}

impl LaneState {
    #[inline]
    pub(super) fn check_alive(&self) -> Result<(), ErrorKind> {
        if self.lineage.is_inherited() {
            return Err(ErrorKind::Forked);
        }
        if self.is_poisoned || self.driver.has_died() { Err(ErrorKind::Poisoned) } else { Ok(()) }
    }

    /// The next event of any kind. With no idler, it does not wait.
    fn next_event(&mut self, mut idler: Option<&mut Idler>) -> Result<Option<Event>> {
        self.check_alive()?;
        if !self.backlog.is_empty() {
            return Ok(self.backlog.pop_front());
        }
        loop {
            let notice = match &mut idler {
                Some(idler) => self.next_notice(idler)?,
                None => self.driver.advance().0.pop_front(),
            };
            let Some(notice) = notice else { return Ok(None) };
            if let Some(event) = self.on_notice(&notice) {
                return Ok(Some(event));
            }
        }
    }

    /// A notice that needs no pass.
    fn take_ready_notice(&mut self) -> Option<Notice> {
        if let Driver::Caller { core, .. } = &mut self.driver {
            return core.notices().pop_front();
        }
        self.driver.advance().0.pop_front()
    }

    /// Waits for a notice until the idler gives up.
    #[inline]
    fn next_notice(&mut self, idler: &mut Idler) -> Result<Option<Notice>, ErrorKind> {
        loop {
            let worked = match self.driver.poll_sole_link() {
                SolePoll::Done(done) => return Ok(Some(Notice::Done(done))),
                SolePoll::Nothing => false,
                SolePoll::Unknown => match self.driver.advance() {
                    (notices, worked) if notices.is_empty() => worked,
                    (notices, _) => return Ok(notices.pop_front()),
                },
            };
            self.check_alive()?;
            if !self.idle_once(idler, worked) {
                return Ok(None);
            }
        }
    }

    /// Spins or sleeps after a look that brought no notice, and says whether to look again.
    #[inline]
    pub(super) fn idle_once(&mut self, idler: &mut Idler, worked: bool) -> bool {
        match idler.next(worked) {
            IdleStep::GiveUp => return false,
            IdleStep::Park => self.park(idler.deadline_ns()),
            IdleStep::Spin => {}
        }
        true
    }

    #[cold]
    fn park(&mut self, deadline_ns: u64) {
        if self.driver.prepare_to_sleep() {
            wait_readable(self.driver.as_fd(), deadline_ns);
        }
    }

    /// Waits until `is_done`, keeping other events for later. False means that time ran out.
    #[inline]
    pub(super) fn wait_until(&mut self, timeout_ns: u64, is_done: impl Fn(&Self) -> bool) -> Result<bool, ErrorKind> {
        let mut idler = Idler::new(self.idle, timeout_ns);
        while !is_done(self) {
            let Some(notice) = self.next_notice(&mut idler)? else { return Ok(false) };
            match self.on_notice(&notice) {
                Some(Event::PeerJoined { .. } | Event::PeerLeft { .. } | Event::PeerRefused { .. })
                    if self.backlog.len() >= MAX_UNREAD_PEER_EVENTS =>
                {
                    self.forget_old_peers(&notice);
                }
                event => self.backlog.extend(event),
            }
            if let IdleStep::GiveUp = idler.next(true) {
                return Ok(is_done(self));
            }
        }
        Ok(true)
    }

    /// Makes room for `notice` by dropping the older half of the news of peers.
    #[cold]
    fn forget_old_peers(&mut self, notice: &Notice) {
        let mut position = 0;
        self.backlog.retain(|event| {
            position += 1;
            position > MAX_UNREAD_PEER_EVENTS / 2 || matches!(event, Event::Completed(_) | Event::Released { .. })
        });
        let event = self.on_notice(notice);
        self.backlog.extend(event);
    }

    fn on_notice(&mut self, notice: &Notice) -> Option<Event> {
        match *notice {
            Notice::Done(done) => self.slots.on_outcome(&done.into(), &self.core),
            Notice::Replied(replied) => self.slots.on_outcome(&replied.into(), &self.core),
            Notice::Op(ref outcome) => self.slots.on_outcome(outcome, &self.core),
            Notice::PeerJoined(endpoint, peer) => Some(Event::PeerJoined { endpoint, peer }),
            Notice::PeerLeft(endpoint, peer, reason) => Some(Event::PeerLeft { endpoint, peer, reason }),
            Notice::PeerRefused(endpoint, reason) => Some(Event::PeerRefused { endpoint, reason }),
            Notice::AddressInUse(peer, is_in_use) => {
                self.slots.addresses.set_in_use(peer, is_in_use);
                None
            }
            Notice::EndpointRetired(endpoint) => {
                self.endpoints[usize::from(endpoint.endpoint_index())] = EndpointEntry::Vacant;
                None
            }
        }
    }
}

/// The descriptor for [`prepare_to_sleep`](Lane::prepare_to_sleep). Wait for it to be readable,
/// and never read it.
impl AsFd for Lane {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.driver.as_fd()
    }
}

impl fmt::Debug for Lane {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Lane").field("stats", &self.stats()).finish_non_exhaustive()
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        // In a child all of it is the parent's, and another thread may have been using it.
        if self.0.lineage.is_inherited() {
            return;
        }
        // SAFETY: the state is not used again.
        let LaneState { driver, slots, core, backlog, endpoints, is_poisoned, _engine, .. } =
            unsafe { ManuallyDrop::take(&mut self.0) };
        // The loans in it count as read.
        drop(backlog);
        // The GPU may be copying until the core has shut down, and for ever if that fails.
        let slots = ManuallyDrop::new(slots);
        if is_poisoned {
            std::mem::forget(driver);
        } else if driver.shut_down() {
            drop(ManuallyDrop::into_inner(slots));
        }
        for entry in endpoints {
            if let EndpointEntry::Open(front) = entry {
                front.close(&core.context, || {});
            }
        }
    }
}
