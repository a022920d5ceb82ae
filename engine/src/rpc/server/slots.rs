//! What a connection's worker shares with the requests that handlers hold.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use arrayvec::ArrayVec;
use spinlane_ring::doorbell::{self, ANY_WORK, Doorbell, Ringer};
use spinlane_ring::sync::Padded;
use zerocopy::FromZeros;

use super::census::Seat;
use super::outlet::Outlet;
use crate::error::Result;
use crate::rpc::area::Area;
use crate::rpc::runs::{Pieces, Run};
use crate::rpc::wire::{Header, RemoteRange};
use crate::rpc::{Backend, MAX_RANGES};
use crate::sys::poll::Waker;

/// The part of a worker that other threads reach.
pub(crate) struct Beacon {
    /// Armed while the worker sleeps.
    pub(crate) doorbell: Padded<Doorbell>,
    pub(crate) waker: Arc<Waker>,
    /// Which connections to look at. Each has a bit, which others may share.
    news: Padded<AtomicU64>,
}

impl Beacon {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self { doorbell: Padded::default(), waker: Arc::new(Waker::new()?), news: Padded::default() })
    }

    #[inline(always)]
    pub(crate) fn take_news(&self) -> u64 {
        // Acquire: pairs with `notify`. The first load spares a locked instruction.
        if self.news.load(Ordering::Relaxed) == 0 { 0 } else { self.news.swap(0, Ordering::Acquire) }
    }
}

/// One request and its answer.
pub(super) struct Exchange {
    pub(super) request: Header,
    /// Over RDMA, where the reply goes.
    pub(super) ranges: ArrayVec<RemoteRange, MAX_RANGES>,
    pub(super) payload: Run,
    /// The room for the reply, after room for a header.
    pub(super) reply: Run,
    pub(super) arrived_ns: u64,
    pub(super) sent_early: Pieces,
    pub(super) status: i32,
    pub(super) reply_len: u32,
    /// Keeps the memory while a handler has the request.
    pub(super) table: Option<Arc<Table>>,
}

/// The handler has the exchange, and the worker will look at it when the handler returns.
pub(super) const HANDLING: u8 = 0;
/// The handler has kept it, so its answer must wake the worker.
pub(super) const KEPT: u8 = 1;
/// It is the worker's.
pub(super) const ANSWERED: u8 = 2;

#[repr(C, align(128))]
pub(super) struct Berth {
    pub(super) state: AtomicU8,
    pub(super) exchange: UnsafeCell<Exchange>,
}

// SAFETY: `state` gives the exchange to one thread at a time.
unsafe impl Sync for Berth {}

/// The NIC stops first, as fields drop in their order.
pub(super) struct Table {
    pub(super) outlet: Option<Outlet>,
    pub(super) requests: Area,
    pub(super) replies: Area,
    pub(super) berths: Box<[Berth]>,
    pub(super) backend: Backend,
    /// The worker, and the connection's bit in its news.
    pub(super) beacon: OnceLock<(Arc<Beacon>, u64)>,
    is_gone: AtomicBool,
    pub(super) seat: Seat,
}

impl Table {
    pub(super) fn new(backend: Backend, slots: u32, areas: (Area, Area), outlet: Option<Outlet>, seat: Seat) -> Self {
        let berth = |_| Berth {
            state: AtomicU8::new(ANSWERED),
            exchange: UnsafeCell::new(Exchange {
                request: Header::new_zeroed(),
                ranges: ArrayVec::new(),
                payload: Run::default(),
                reply: Run::default(),
                arrived_ns: 0,
                sent_early: Pieces::default(),
                status: 0,
                reply_len: 0,
                table: None,
            }),
        };
        let ((requests, replies), berths) = (areas, (0..slots).map(berth).collect());
        Self { outlet, requests, replies, berths, backend, beacon: OnceLock::new(), is_gone: false.into(), seat }
    }

    /// Has the worker look at this connection, and wakes it if need be.
    pub(super) fn notify(&self) {
        if let Some((beacon, bit)) = self.beacon.get() {
            // Release: the worker that takes the bit sees the news itself.
            beacon.news.fetch_or(*bit, Ordering::Release);
            doorbell::barrier();
            if Ringer::default().should_ring(&beacon.doorbell, ANY_WORK) {
                beacon.waker.wake();
            }
        }
    }

    /// The client has gone. A worker that has not set its beacon yet looks at the flag before it sleeps.
    pub(super) fn mark_gone(&self) {
        self.is_gone.store(true, Ordering::Relaxed);
        doorbell::barrier();
        self.notify();
    }

    #[inline(always)]
    pub(super) fn is_gone(&self) -> bool {
        // Relaxed: the flag publishes nothing.
        self.is_gone.load(Ordering::Relaxed)
    }
}
