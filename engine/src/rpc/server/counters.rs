//! A server's counters, and the count of connections that its limit applies to.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use spinlane_ring::counter::Counter;
use spinlane_ring::fork::Lineage;

/// What a server has done since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerStats {
    /// Connections accepted.
    pub connections: u64,
    /// Those that are open, or still have a request that a handler keeps.
    pub open_connections: u64,
    /// Requests answered, echoes too.
    pub requests: u64,
    /// The bytes of their replies.
    pub reply_bytes: u64,
    /// Negative statuses, refused handshakes, and connections closed for a fault.
    pub errors: u64,
    /// How many of those errors were refused handshakes.
    pub refused_handshakes: u64,
}

/// One connection's counters, written by its worker alone.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct ConnectionCounters {
    pub(super) requests: Counter,
    pub(super) reply_bytes: Counter,
    pub(super) errors: Counter,
}

impl ConnectionCounters {
    fn add_to(&self, stats: &mut ServerStats) {
        stats.requests += self.requests.get();
        stats.reply_bytes += self.reply_bytes.get();
        stats.errors += self.errors.get();
    }
}

#[derive(Default)]
struct CounterState {
    /// A connection's own counters are added to these when it closes.
    totals: ServerStats,
    /// The counters of the open connections, by their numbers.
    open: HashMap<u64, Arc<ConnectionCounters>>,
}

/// It is locked when connections come and go and when it is read, never for a request.
#[derive(Default)]
pub(super) struct ServerCounters(Mutex<CounterState>);

impl ServerCounters {
    fn lock(&self) -> MutexGuard<'_, CounterState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn stats(&self) -> ServerStats {
        let state = self.lock();
        let mut stats = ServerStats { open_connections: state.open.len() as u64, ..state.totals };
        state.open.values().for_each(|counters| counters.add_to(&mut stats));
        stats
    }

    pub(super) fn open_connections(&self) -> usize {
        self.lock().open.len()
    }

    pub(super) fn count_refusal(&self) {
        let totals = &mut self.lock().totals;
        totals.errors += 1;
        totals.refused_handshakes += 1;
    }

    /// Counts a new connection, which is open until its permit drops.
    pub(super) fn admit(self: &Arc<Self>) -> ConnectionPermit {
        let (mut state, counters) = (self.lock(), Arc::<ConnectionCounters>::default());
        state.totals.connections += 1;
        let number = state.totals.connections;
        state.open.insert(number, counters.clone());
        ConnectionPermit { number, counters, lineage: Lineage::current(), server: self.clone() }
    }
}

/// One connection's place under the server's `max_connections`.
pub(super) struct ConnectionPermit {
    /// Connections are numbered from 1.
    pub(super) number: u64,
    pub(super) counters: Arc<ConnectionCounters>,
    pub(super) lineage: Lineage,
    server: Arc<ServerCounters>,
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let mut state = self.server.lock();
        state.open.remove(&self.number);
        self.counters.add_to(&mut state.totals);
    }
}
