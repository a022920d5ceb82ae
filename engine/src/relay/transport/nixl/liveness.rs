//! Whether peers over NIXL are still there, and how long a lane that has them may sleep.

use super::agent::AgentState;
use super::link::NixlLink;
use crate::relay::wire::codec::Decoder;
use crate::relay::wire::record::Record;
use crate::sys::{now_ns, yield_now};

pub(crate) const HEARTBEAT_NS: u64 = 200_000_000;
/// How often the peers' silence is added up.
const CHECK_NS: u64 = 20_000_000;
/// Nothing signals a notification, so an idle lane looks this often: at first after the least
/// time, and then after an eighth of the time for which it has been idle.
const MIN_NAP_NS: u64 = 100_000;
const MAX_NAP_NS: u64 = 5_000_000;
/// How long closing waits for peers to show that they have heard everything.
const GOODBYE_TIMEOUT_NS: u64 = 50_000_000;

pub(crate) struct Liveness {
    peer_timeout_ns: u64,
    last_check_ns: u64,
    /// None if something has happened since the lane last looked at the clock.
    idle_since_ns: Option<u64>,
}

impl Liveness {
    pub(super) fn new(peer_timeout_ns: u64) -> Self {
        Self { peer_timeout_ns, last_check_ns: now_ns(), idle_since_ns: None }
    }

    pub(crate) fn note_activity(&mut self) {
        self.idle_since_ns = None;
    }

    /// The time since the last check, if another is due. Time in which this lane was not polled
    /// does not count against its peers.
    pub(super) fn take_elapsed_ns(&mut self) -> Option<u64> {
        let now_ns = now_ns();
        let elapsed_ns =
            Some((now_ns - self.last_check_ns).min(HEARTBEAT_NS)).filter(|&elapsed_ns| elapsed_ns >= CHECK_NS)?;
        self.last_check_ns = now_ns;
        Some(elapsed_ns)
    }

    /// Marks a link as lost once its peer has been silent for too long, or a heartbeat could not be sent.
    pub(super) fn count_silence(&self, link: &mut NixlLink, state: &AgentState, elapsed_ns: u64) {
        link.silent_ns += elapsed_ns;
        let is_unreachable = state.heartbeats.get(&link.id).is_none_or(|heartbeat| heartbeat.has_failed);
        link.is_lost = link.silent_ns > self.peer_timeout_ns || is_unreachable;
    }

    pub(super) fn end_of_nap_ns(&mut self) -> u64 {
        let now_ns = now_ns();
        now_ns + ((now_ns - *self.idle_since_ns.get_or_insert(now_ns)) / 8).clamp(MIN_NAP_NS, MAX_NAP_NS)
    }
}

/// Destroying an agent drops what it has not sent, so this waits for each peer's own goodbye.
pub(super) fn await_goodbyes(state: &mut AgentState, mut awaited: Vec<u64>) {
    let deadline_ns = now_ns() + GOODBYE_TIMEOUT_NS;
    while !awaited.is_empty() && now_ns() < deadline_ns {
        state.poll();
        let mut notifications = Decoder(&state.inbox);
        while let Some(notification) = notifications.take() {
            let mut records = Decoder(notification);
            if let Some((id, _)) = records.take::<(u64, u64)>()
                && std::iter::from_fn(|| Record::decode(&mut records)).any(|record| record == Record::Goodbye {})
            {
                awaited.retain(|&other| other != id);
            }
        }
        state.inbox.clear();
        yield_now();
    }
}
