//! Links to other hosts, over NIXL.
//!
//! A far link has the rings and the board of a same-host link, in private memory. Notifications
//! keep the peer's side of them up to date, so queues, quotas and leases work as they do on one
//! host. Two things differ. Bytes come by one-sided reads. And a reader holds no claim that could
//! stop the owner from reusing them, so it succeeds only once the owner has confirmed, after the
//! read, that the parcel was still open.

mod card;
mod config;
mod desk;
mod fabric;
#[cfg(any(test, fuzzing))]
pub(super) mod fuzzing;
mod keeper;
mod presence;
mod ranges;
mod reader;
mod reads;
mod receive;
mod rendezvous;
mod transmit;
mod wire;

pub use config::NixlConfig;

pub(crate) use card::Card;
pub(crate) use desk::FarDesk;
pub(super) use desk::Premises;
pub(super) use keeper::{Job, Target};
pub(super) use rendezvous::Rendezvous;
pub(super) use wire::Record;

use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::sync::Arc;

use spinlane_ring::spsc::Producer;

use super::layout::Frame;
use super::link::Link;
use super::port::Port;
use super::transfer::Cx;
use crate::error::{Error, ErrorKind};
use crate::kv::BlockCursor;
use crate::threads::Mailbox;
use fabric::{Fabric, Wires};
pub(crate) use ranges::Ranges;

pub(super) fn lacks_nixl() -> Error {
    Error::fixed(ErrorKind::Unavailable, "the endpoint has no NIXL; open it with a NIXL configuration")
}

/// An endpoint's far side, as its lane sees it.
pub(super) struct Far {
    fabric: Arc<Fabric>,
    pub(super) jobs: Arc<Mailbox<Job>>,
    /// What is registered, and how often that has changed.
    ranges: Ranges,
    ranges_edition: u64,
    pub(super) gpu_direct: bool,
    /// The index of each live link, by its id.
    links: HashMap<u64, u16>,
    /// The links that are live, and those that have ended and still have to be told so.
    indices: Vec<u16>,
    reads: reads::Reads,
    presence: presence::Presence,
    /// Swapped with the fabric's.
    inbox: Vec<u8>,
    /// Dropped once the agent is gone.
    shut_signal: Option<crossbeam::channel::Sender<()>>,
}

/// What a link to another host has beyond the others.
pub(super) struct FarLink {
    /// Random, and known to the two ends alone.
    id: u64,
    agent: CString,
    card: Card,
    /// Writes frames as the peer would.
    frames_in: Producer<Frame>,
    /// Where the pages of the current round of a pull lie, and their size.
    pages: BlockCursor,
    pages_bytes: usize,
    /// A header, and the records that are still to be sent.
    outbox: Vec<u8>,
    sent: transmit::Sent,
    last_received: u64,
    /// Notifications that overtook another.
    early: BTreeMap<u64, Vec<u8>>,
    silent_ns: u64,
    /// It ends once what has arrived has been read.
    is_lost: bool,
}

impl FarLink {
    pub(super) fn send(&mut self, record: &Record<'_>) {
        record.encode(&mut self.outbox);
    }
}

impl Link {
    fn far(&mut self) -> &mut FarLink {
        self.far.as_mut().expect("the link is far")
    }
}

impl Drop for Far {
    /// The agent goes before the memory that it has registered.
    fn drop(&mut self) {
        self.fabric.shut();
    }
}

impl Port {
    fn far(&mut self) -> &mut Far {
        self.far.as_mut().expect("the endpoint has NIXL")
    }

    /// RangeCursor `work`, unless another thread has the agent or waits for it.
    fn with_wires(&mut self, work: impl FnOnce(&mut Self, &mut Wires)) {
        let fabric = self.far().fabric.clone();
        if let Some(wires) = fabric.try_lock().as_deref_mut().and_then(Option::as_mut) {
            work(self, wires);
        }
    }

    /// The pass of an endpoint that has NIXL.
    #[inline(never)]
    pub(super) fn pass_far(&mut self, cx: &mut Cx<'_>) {
        let worked_before = std::mem::take(&mut cx.worked);
        self.with_wires(|port, wires| port.receive(cx, wires));
        self.pass(cx);
        self.with_wires(|port, wires| {
            port.push_out(cx, wires);
            port.mind_presence(cx, wires);
        });
        cx.worked |= worked_before;
    }

    /// Sends at once what a command has led to.
    #[inline(never)]
    pub(super) fn flush_far(&mut self, cx: &mut Cx<'_>) {
        self.far().presence.note_activity();
        self.with_wires(|port, wires| port.push_out(cx, wires));
    }

    fn push_out(&mut self, cx: &mut Cx<'_>, wires: &mut Wires) {
        self.transmit(cx, wires);
        if !self.far().reads.is_idle() {
            self.advance_reads(cx, wires);
            self.transmit(cx, wires);
        }
    }

    pub(super) fn on_registered(&mut self, ranges: Ranges) {
        let far = self.far();
        (far.ranges, far.ranges_edition) = (ranges, far.ranges_edition + 1);
    }
}
