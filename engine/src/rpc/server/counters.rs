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
pub(super) struct Tally {
    pub(super) requests: Counter,
    pub(super) reply_bytes: Counter,
    pub(super) errors: Counter,
}

impl Tally {
    fn add_to(&self, stats: &mut ServerStats) {
        stats.requests += self.requests.get();
        stats.reply_bytes += self.reply_bytes.get();
        stats.errors += self.errors.get();
    }
}

#[derive(Default)]
struct Books {
    /// With the tallies of the connections that have gone.
    closed: ServerStats,
    open: HashMap<u64, Arc<Tally>>,
}

#[derive(Default)]
pub(crate) struct Census(Mutex<Books>);

impl Census {
    fn books(&self) -> MutexGuard<'_, Books> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn stats(&self) -> ServerStats {
        let books = self.books();
        let mut stats = ServerStats { open_connections: books.open.len() as u64, ..books.closed };
        books.open.values().for_each(|tally| tally.add_to(&mut stats));
        stats
    }

    pub(super) fn open_connections(&self) -> usize {
        self.books().open.len()
    }

    pub(super) fn count_refusal(&self) {
        let closed = &mut self.books().closed;
        closed.errors += 1;
        closed.refused_handshakes += 1;
    }

    pub(super) fn seat(self: &Arc<Self>) -> Seat {
        let (mut books, tally) = (self.books(), Arc::<Tally>::default());
        books.closed.connections += 1;
        let connection = books.closed.connections;
        books.open.insert(connection, tally.clone());
        Seat { connection, tally, lineage: Lineage::current(), census: self.clone() }
    }
}

/// One connection's place under the limit.
pub(super) struct Seat {
    /// From 1.
    pub(super) connection: u64,
    pub(super) tally: Arc<Tally>,
    pub(super) lineage: Lineage,
    census: Arc<Census>,
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut books = self.census.books();
        books.open.remove(&self.connection);
        self.tally.add_to(&mut books.closed);
    }
}
