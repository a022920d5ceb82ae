//! A server's worker, which polls many connections for the price of the active ones.
//!
//! A connection that has just had work is *hot*, and gets a turn in every pass. Of the others, those
//! that can be looked at for free take turns, one in each pass, and epoll reports on the rest.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use spinlane_ring::doorbell::{self, ANY_WORK};

use super::Request;
use super::connection::ServerConnection;
use super::waker::WorkerWaker;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::NEVER;
use crate::sys::poll::{Interest, Poller};
use crate::threads::{Idle, IdleStep, Idler, Mailbox};

/// What a turn costs that takes a system call, against one that does not.
const COSTLY_TURN: u32 = 16;
/// How much is spent on turns between two looks at epoll.
const SPENT_PER_EPOLL: u32 = 8 * COSTLY_TURN;
/// How much is spent on a hot connection in vain before it cools, unless it is the only one.
const SPENT_PER_COOLING: u32 = 16 * COSTLY_TURN;
/// How much a thread that shares its core spends in vain before it offers the core to others.
const SPENT_PER_YIELD: u32 = 128 * COSTLY_TURN;
const WAKER_KEY: u64 = u64::MAX;

pub(super) type Handler = Box<dyn FnMut(Request) + Send>;

/// How the accepting thread reaches a worker.
pub(super) struct WorkerInbox {
    waker: Arc<WorkerWaker>,
    arrivals: Mailbox<Box<ServerConnection>>,
    /// It includes the connections that are reserved, or still in `arrivals`.
    connection_count: AtomicUsize,
    must_stop: AtomicBool,
}

impl WorkerInbox {
    pub(super) fn new() -> Result<Self> {
        let waker = Arc::new(WorkerWaker::new()?);
        let arrivals = Mailbox::new(waker.descriptor.clone());
        Ok(Self { waker, arrivals, connection_count: 0.into(), must_stop: false.into() })
    }

    pub(super) fn reserve(self: &Arc<Self>) -> WorkerReservation {
        self.connection_count.fetch_add(1, Ordering::Relaxed);
        WorkerReservation(Some(self.clone()))
    }

    #[inline]
    pub(super) fn connection_count(&self) -> usize {
        // Relaxed: the count only balances the workers, and tells a connection's own thread when to end.
        self.connection_count.load(Ordering::Relaxed)
    }

    pub(super) fn stop(&self) {
        // Relaxed: the flag publishes nothing, and the waker's system calls order it for a sleeper.
        self.must_stop.store(true, Ordering::Relaxed);
        self.waker.descriptor.wake();
    }
}

/// A worker's promise to serve one more connection. It is made before the client is told yes, since a
/// connection's own thread may fail to start.
pub(super) struct WorkerReservation(Option<Arc<WorkerInbox>>);

impl WorkerReservation {
    pub(super) fn give(mut self, connection: Box<ServerConnection>) {
        if let Some(inbox) = self.0.take() {
            inbox.arrivals.post(connection);
        }
    }
}

impl Drop for WorkerReservation {
    fn drop(&mut self) {
        if let Some(inbox) = self.0.take() {
            inbox.connection_count.fetch_sub(1, Ordering::Relaxed);
            // A thread that was started for this connection ends.
            inbox.waker.descriptor.wake();
        }
    }
}

struct PolledConnection {
    connection: Box<ServerConnection>,
    is_hot: bool,
    spent_in_vain: u32,
}

pub(super) struct ServerWorker {
    inbox: Arc<WorkerInbox>,
    /// It takes the connections that have ended, since freeing one takes long.
    ended: Arc<Mailbox<Box<ServerConnection>>>,
    poller: Poller,
    handler: Handler,
    /// A connection's index here is its key in the poller.
    entries: Vec<Option<PolledConnection>>,
    hot: Vec<usize>,
    /// The connections that can be looked at without a system call, and which of them is next.
    free_to_poll: Vec<usize>,
    next_free: usize,
    /// How many connections take a system call, and how many of those are hot.
    costly: usize,
    costly_and_hot: usize,
    /// The cost of the turns since the last look at epoll.
    spent: u32,
}

impl ServerWorker {
    pub(super) fn new(
        inbox: Arc<WorkerInbox>,
        ended: Arc<Mailbox<Box<ServerConnection>>>,
        handler: Handler,
    ) -> Result<Self> {
        let poller = Poller::new()?;
        poller.add(&*inbox.waker.descriptor, WAKER_KEY, Interest::IN)?;
        let (entries, hot, free_to_poll) = Default::default();
        let (next_free, costly, costly_and_hot, spent) = Default::default();
        Ok(Self { inbox, ended, poller, handler, entries, hot, free_to_poll, next_free, costly, costly_and_hot, spent })
    }

    /// Runs until it is stopped. One that `serves_one_connection` is not pinned, and also ends with that connection.
    pub(super) fn run(mut self, idle: Idle, serves_one_connection: bool) {
        let (mut idler, mut spent_in_vain) = (Idler::new(idle, NEVER), 0);
        while !(self.inbox.must_stop.load(Ordering::Relaxed)
            || (serves_one_connection && self.inbox.connection_count() == 0))
        {
            let worked = self.pass();
            if serves_one_connection {
                let cost = if self.costly > 0 { COSTLY_TURN } else { 1 };
                spent_in_vain = if worked { 0 } else { spent_in_vain + cost };
                if spent_in_vain >= SPENT_PER_YIELD {
                    spent_in_vain = SPENT_PER_YIELD - COSTLY_TURN;
                    std::thread::yield_now();
                }
            }
            if let IdleStep::Park = idler.next(worked) {
                self.park();
            }
        }
        self.take_arrivals();
        (0..self.entries.len()).for_each(|index| self.close(index, &ErrorKind::Closed.into()));
    }

    #[inline]
    fn pass(&mut self) -> bool {
        let mut worked = self.read_inbox();
        let mut position = 0;
        while let Some(&index) = self.hot.get(position) {
            worked |= self.turn(index);
            // The turn may have cooled or closed it.
            position += usize::from(self.hot.get(position) == Some(&index));
        }
        if !self.free_to_poll.is_empty() {
            self.next_free = if self.next_free + 1 < self.free_to_poll.len() { self.next_free + 1 } else { 0 };
            worked |= self.turn_if_cold(self.free_to_poll[self.next_free]);
        }
        if self.costly > self.costly_and_hot && (self.spent >= SPENT_PER_EPOLL || self.hot.is_empty()) {
            self.spent = 0;
            worked |= self.read_epoll(0);
        }
        worked
    }

    #[inline]
    fn read_inbox(&mut self) -> bool {
        let (flags, has_arrivals) = (self.inbox.waker.take_flags(), !self.inbox.arrivals.is_empty());
        if has_arrivals {
            self.take_arrivals();
        }
        let mut bits = flags;
        while bits != 0 {
            (bits.trailing_zeros() as usize..self.entries.len()).step_by(64).for_each(|index| self.mark_hot(index));
            bits &= bits - 1;
        }
        has_arrivals || flags != 0
    }

    fn read_epoll(&mut self, deadline_ns: u64) -> bool {
        let keys = self.poller.ready(deadline_ns);
        for &key in &keys {
            match self.entries.get(key as usize) {
                Some(entry) => entry.iter().for_each(|entry| entry.connection.clear_wake_ups()),
                None => self.inbox.waker.descriptor.clear(),
            }
            self.mark_hot(key as usize);
        }
        !keys.is_empty()
    }

    #[inline]
    fn turn_if_cold(&mut self, index: usize) -> bool {
        self.entries[index].as_ref().is_some_and(|entry| !entry.is_hot) && self.turn(index)
    }

    fn turn(&mut self, index: usize) -> bool {
        let Some(entry) = &mut self.entries[index] else { return false };
        let handler = &mut self.handler;
        // The request is dropped as the handler unwinds, which answers it with a failure.
        let turned = entry.connection.turn(&mut |request| drop(catch_unwind(AssertUnwindSafe(|| handler(request)))));
        let cost = if entry.connection.is_costly() { COSTLY_TURN } else { 1 };
        self.spent = self.spent.saturating_add(cost);
        match turned {
            Ok(false) => {
                entry.spent_in_vain = entry.spent_in_vain.saturating_add(cost);
                if entry.is_hot && entry.spent_in_vain >= SPENT_PER_COOLING && self.hot.len() > 1 {
                    self.mark_cold(index);
                }
                return false;
            }
            Ok(true) => self.mark_hot(index),
            Err(cause) => self.close(index, &cause),
        }
        true
    }

    #[inline]
    fn mark_hot(&mut self, index: usize) {
        let Some(Some(entry)) = self.entries.get_mut(index) else { return };
        entry.spent_in_vain = 0;
        if !std::mem::replace(&mut entry.is_hot, true) {
            self.costly_and_hot += usize::from(entry.connection.is_costly());
            self.hot.push(index);
        }
    }

    fn mark_cold(&mut self, index: usize) {
        if let Some(entry) = self.entries[index].as_mut().filter(|entry| entry.is_hot) {
            entry.is_hot = false;
            self.costly_and_hot -= usize::from(entry.connection.is_costly());
            self.hot.retain(|&hot| hot != index);
        }
    }

    fn connections_to_arm(&self) -> impl Iterator<Item = &ServerConnection> {
        self.free_to_poll.iter().flat_map(|&index| &self.entries[index]).map(|entry| &*entry.connection)
    }

    fn park(&mut self) {
        self.inbox.waker.doorbell.arm(ANY_WORK);
        self.connections_to_arm().for_each(ServerConnection::arm);
        doorbell::barrier();
        let mut worked = self.pass();
        for position in 0..self.free_to_poll.len() {
            worked = worked || self.turn_if_cold(self.free_to_poll[position]);
        }
        // A pass that cleared the waker counts as work, so a stop is never slept through.
        if !worked {
            self.read_epoll(NEVER);
        }
        self.inbox.waker.doorbell.disarm();
        self.connections_to_arm().for_each(ServerConnection::disarm);
    }

    #[cold]
    fn take_arrivals(&mut self) {
        while let Some(connection) = self.inbox.arrivals.take() {
            let index = self.entries.iter().position(Option::is_none).unwrap_or_else(|| {
                self.entries.push(None);
                self.entries.len() - 1
            });
            connection.shared().set_worker(self.inbox.waker.clone(), index);
            let (fd, interest) = connection.descriptor();
            let watched = self.poller.add(fd, index as u64, interest);
            if connection.is_costly() {
                self.costly += 1
            } else {
                self.free_to_poll.push(index)
            }
            self.entries[index] = Some(PolledConnection { connection, is_hot: false, spent_in_vain: 0 });
            self.hot.reserve(self.entries.len());
            match watched {
                Ok(()) => self.mark_hot(index),
                Err(cause) => self.close(index, &cause),
            }
        }
    }

    #[cold]
    fn close(&mut self, index: usize, cause: &Error) {
        self.mark_cold(index);
        let Some(PolledConnection { connection, .. }) = self.entries[index].take() else { return };
        self.poller.remove(connection.descriptor().0);
        connection.end(cause);
        self.costly -= usize::from(connection.is_costly());
        self.free_to_poll.retain(|&free| free != index);
        self.inbox.connection_count.fetch_sub(1, Ordering::Relaxed);
        self.ended.post(connection);
    }
}
