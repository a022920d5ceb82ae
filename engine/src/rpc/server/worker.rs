//! A server's worker, which polls many connections for the price of the active ones.
//!
//! A connection that has just had work is *hot*, and gets a turn in every pass. Of the others, those
//! that can be looked at for free take turns, one in each pass, and epoll reports on the rest.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use spinlane_ring::doorbell::{self, ANY_WORK};

use crate::error::{Error, ErrorKind, Result};
use crate::rpc::{Beacon, Request, Session};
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
const WAKER: u64 = u64::MAX;

pub(super) type Handler = Box<dyn FnMut(Request) + Send>;

/// How the server's own thread reaches a worker.
pub(super) struct Post {
    beacon: Arc<Beacon>,
    pub(super) arrivals: Mailbox<Box<Session>>,
    /// Its connections, with those on their way.
    pub(super) load: AtomicUsize,
    must_stop: AtomicBool,
}

impl Post {
    pub(super) fn new() -> Result<Self> {
        let beacon = Arc::new(Beacon::new()?);
        Ok(Self { arrivals: Mailbox::new(beacon.waker.clone()), beacon, load: 0.into(), must_stop: false.into() })
    }

    pub(super) fn stop(&self) {
        // Relaxed: the flag publishes nothing, and the waker's system calls order it for a sleeper.
        self.must_stop.store(true, Ordering::Relaxed);
        self.beacon.waker.wake();
    }
}

struct Entry {
    session: Box<Session>,
    is_hot: bool,
    spent_in_vain: u32,
}

pub(super) struct Worker {
    post: Arc<Post>,
    /// Takes the sessions that have ended, since freeing one takes long.
    departures: Arc<Mailbox<Box<Session>>>,
    poller: Poller,
    handler: Handler,
    /// By their keys in the poller.
    entries: Vec<Option<Entry>>,
    hot: Vec<usize>,
    /// Those that can be looked at for free, and whose turn it is.
    free_to_poll: Vec<usize>,
    next_free: usize,
    /// How many are not, and how many of those are hot.
    costly: usize,
    costly_and_hot: usize,
    spent: u32,
}

fn news_bit(index: usize) -> u64 {
    1 << (index % 64)
}

impl Worker {
    pub(super) fn new(post: Arc<Post>, departures: Arc<Mailbox<Box<Session>>>, handler: Handler) -> Result<Self> {
        let poller = Poller::new()?;
        poller.add(&*post.beacon.waker, WAKER, Interest::IN)?;
        let (entries, hot, free_to_poll) = Default::default();
        let (next_free, costly, costly_and_hot, spent) = Default::default();
        Ok(Self {
            post,
            departures,
            poller,
            handler,
            entries,
            hot,
            free_to_poll,
            next_free,
            costly,
            costly_and_hot,
            spent,
        })
    }

    /// Runs until it is stopped. A `lone` worker is not pinned, and also ends with its one connection.
    pub(super) fn run(mut self, idle: Idle, is_lone: bool) {
        let (mut idler, mut spent_in_vain) = (Idler::new(idle, NEVER), 0);
        while !(self.post.must_stop.load(Ordering::Relaxed) || (is_lone && self.post.load.load(Ordering::Relaxed) == 0))
        {
            let worked = self.pass();
            if is_lone {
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

    #[inline(always)]
    fn pass(&mut self) -> bool {
        let mut worked = self.read_news();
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

    #[inline(always)]
    fn read_news(&mut self) -> bool {
        let (news, has_arrivals) = (self.post.beacon.take_news(), !self.post.arrivals.is_empty());
        if has_arrivals {
            self.take_arrivals();
        }
        let mut bits = news;
        while bits != 0 {
            (bits.trailing_zeros() as usize..self.entries.len()).step_by(64).for_each(|index| self.heat(index));
            bits &= bits - 1;
        }
        has_arrivals || news != 0
    }

    fn read_epoll(&mut self, deadline_ns: u64) -> bool {
        let keys = self.poller.ready(deadline_ns);
        for &key in &keys {
            match self.entries.get(key as usize) {
                Some(entry) => entry.iter().for_each(|entry| entry.session.clear()),
                None => self.post.beacon.waker.clear(),
            }
            self.heat(key as usize);
        }
        !keys.is_empty()
    }

    #[inline(always)]
    fn turn_if_cold(&mut self, index: usize) -> bool {
        self.entries[index].as_ref().is_some_and(|entry| !entry.is_hot) && self.turn(index)
    }

    fn turn(&mut self, index: usize) -> bool {
        let Some(entry) = &mut self.entries[index] else { return false };
        let handler = &mut self.handler;
        // The request is dropped as the handler unwinds, which answers it with a failure.
        let turned = entry.session.turn(&mut |request| drop(catch_unwind(AssertUnwindSafe(|| handler(request)))));
        let cost = if entry.session.is_costly() { COSTLY_TURN } else { 1 };
        self.spent = self.spent.saturating_add(cost);
        match turned {
            Ok(false) => {
                entry.spent_in_vain = entry.spent_in_vain.saturating_add(cost);
                if entry.is_hot && entry.spent_in_vain >= SPENT_PER_COOLING && self.hot.len() > 1 {
                    self.cool(index);
                }
                return false;
            }
            Ok(true) => self.heat(index),
            Err(cause) => self.close(index, &cause),
        }
        true
    }

    #[inline(always)]
    fn heat(&mut self, index: usize) {
        let Some(Some(entry)) = self.entries.get_mut(index) else { return };
        entry.spent_in_vain = 0;
        if !std::mem::replace(&mut entry.is_hot, true) {
            self.costly_and_hot += usize::from(entry.session.is_costly());
            self.hot.push(index);
        }
    }

    fn cool(&mut self, index: usize) {
        if let Some(entry) = self.entries[index].as_mut().filter(|entry| entry.is_hot) {
            entry.is_hot = false;
            self.costly_and_hot -= usize::from(entry.session.is_costly());
            self.hot.retain(|&hot| hot != index);
        }
    }

    fn sessions_to_arm(&self) -> impl Iterator<Item = &Session> {
        self.free_to_poll.iter().flat_map(|&index| &self.entries[index]).map(|entry| &*entry.session)
    }

    fn park(&mut self) {
        self.post.beacon.doorbell.arm(ANY_WORK);
        self.sessions_to_arm().for_each(Session::arm);
        doorbell::barrier();
        let mut worked = self.pass();
        for position in 0..self.free_to_poll.len() {
            worked = worked || self.turn_if_cold(self.free_to_poll[position]);
        }
        // A pass that silenced the waker counts as work, so a stop is never slept through.
        if !worked {
            self.read_epoll(NEVER);
        }
        self.post.beacon.doorbell.disarm();
        self.sessions_to_arm().for_each(Session::disarm);
    }

    #[cold]
    fn take_arrivals(&mut self) {
        while let Some(session) = self.post.arrivals.take() {
            let index = self.entries.iter().position(Option::is_none).unwrap_or_else(|| {
                self.entries.push(None);
                self.entries.len() - 1
            });
            session.report_to(self.post.beacon.clone(), news_bit(index));
            let (fd, interest) = session.descriptor();
            let watched = self.poller.add(fd, index as u64, interest);
            if session.is_costly() {
                self.costly += 1
            } else {
                self.free_to_poll.push(index)
            }
            self.entries[index] = Some(Entry { session, is_hot: false, spent_in_vain: 0 });
            self.hot.reserve(self.entries.len());
            match watched {
                Ok(()) => self.heat(index),
                Err(cause) => self.close(index, &cause),
            }
        }
    }

    #[cold]
    fn close(&mut self, index: usize, cause: &Error) {
        self.cool(index);
        let Some(Entry { session, .. }) = self.entries[index].take() else { return };
        self.poller.remove(session.descriptor().0);
        session.end(cause);
        self.costly -= usize::from(session.is_costly());
        self.free_to_poll.retain(|&free| free != index);
        self.post.load.fetch_sub(1, Ordering::Relaxed);
        self.departures.post(session);
    }
}
