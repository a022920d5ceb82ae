//! An endpoint's links: which are live, which are in use, and which peers must be woken.

use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;

use spinlane_ring::doorbell;
use spinlane_ring::parcel::ParcelId;
use spinlane_ring::returns::Verdict;

use super::limits::MAX_PEERS;
use super::link::{Link, LinkState};
use super::polled::PolledLinks;
use super::scan::{DueLinks, ScanPolicy};
use super::transport::Transport;
use super::transport::shm::control::ToControl;
use super::wire::link_segment::work;
use super::wire::parcel_table::ParcelTable;
use crate::error::{ErrorKind, Result};
use crate::ops::{Endpoint, Peer};
use crate::resources::Resources;
use crate::sys::poll::Interest;
use crate::sys::{NEVER, now_ns};
use crate::threads::Mailbox;

/// Each message writes the first entries of the lists of links, so those have at least this much
/// room, which keeps them away from another lane's.
const MIN_LIST_ROOM: usize = 256;

struct LinkEntry {
    link: Option<Box<Link>>,
    /// The operations and the transport's tasks that need the link. It is polled and stays mapped for them.
    users: u32,
    is_in_busy_list: bool,
    /// Something was published that the peer may sleep through.
    owes_wake: bool,
}

pub(crate) struct Links {
    pub(crate) endpoint: Endpoint,
    pub(crate) control: Arc<Mailbox<ToControl>>,
    entries: Vec<LinkEntry>,
    /// The links that are not detached, with their peers' incarnations, sorted by those.
    live: Vec<(u64, u16)>,
    polled: PolledLinks,
    /// The endpoint's own, for its activity bits.
    table: ParcelTable,
    /// The links that have users, or had them in the last pass.
    busy: Vec<u16>,
    pub(crate) scans: ScanPolicy,
    due: DueLinks,
    /// Whether the last pass visited only the due links.
    is_pass_partial: bool,
    /// Where the scan of the other links goes on, and when it last did.
    scan_position: usize,
    scanned_ns: u64,
    /// The links whose doorbells are armed for the lane's sleep.
    armed: Vec<u16>,
    /// The links that owe their peer a wake-up.
    owing: Vec<u16>,
    /// A put has moved on. Its reader is unknown, so any peer may be sleeping through that.
    have_tickets_moved: bool,
    /// A link is faulty, or may be ready to be freed.
    needs_sweep: bool,
    /// When the lane must look at them again, even if no peer wakes it.
    wake_at_ns: u64,
    /// Something other than a short operation may have work. It is lowered only at the end of a full pass.
    pub(crate) needs_full_pass: bool,
    /// The endpoint has closed, and takes in no more links.
    pub(crate) is_closed: bool,
    /// Another thread has NIXL's agent during this pass.
    pub(crate) lacks_agent: bool,
}

impl Links {
    pub(crate) fn new(endpoint: Endpoint, control: Arc<Mailbox<ToControl>>, table: ParcelTable) -> Self {
        Self {
            endpoint,
            control,
            entries: Vec::new(),
            live: Vec::new(),
            polled: PolledLinks::default(),
            table,
            busy: Vec::new(),
            scans: ScanPolicy::default(),
            due: DueLinks::default(),
            is_pass_partial: false,
            scan_position: 0,
            scanned_ns: 0,
            armed: Vec::new(),
            owing: Vec::new(),
            have_tickets_moved: false,
            needs_sweep: false,
            wake_at_ns: NEVER,
            needs_full_pass: true,
            is_closed: false,
            lacks_agent: false,
        }
    }

    #[inline]
    fn get(&self, index: u16) -> Option<&Link> {
        self.entries.get(usize::from(index))?.link.as_deref()
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, index: u16) -> Option<&mut Link> {
        self.entries.get_mut(usize::from(index))?.link.as_deref_mut()
    }

    /// Takes out the link of a peer on this host, if all its frames are free. Nothing here may be used until it has been
    /// taken back.
    pub(crate) fn lend(&mut self, peer: Peer) -> Option<Box<Link>> {
        // After a sleep, the doorbells must be disarmed first.
        let index = self.of_peer(peer).filter(|_| !self.scans.is_thorough)?;
        self.entries[usize::from(index)]
            .link
            .take_if(|link| link.transport.shm().is_some() && link.rings.frames_out.is_drained())
    }

    pub(crate) fn take_back(&mut self, link: Box<Link>) {
        let index = link.peer.map_or(0, Peer::link);
        self.entries[usize::from(index)].link = Some(link);
    }

    pub(crate) fn indices(&self) -> Range<u16> {
        0..self.entries.len() as u16
    }

    /// The link of a peer that is still connected.
    #[inline]
    pub(crate) fn of_peer(&self, peer: Peer) -> Option<u16> {
        self.get(peer.link()).filter(|link| link.peer == Some(peer) && !link.is_detached()).map(|_| peer.link())
    }

    /// A live link to the endpoint that has this incarnation.
    #[inline]
    pub(crate) fn to_incarnation(&self, incarnation: u64) -> Option<u16> {
        self.live.binary_search_by_key(&incarnation, |&(other, _)| other).ok().map(|position| self.live[position].1)
    }

    /// Where a link stands among the live ones, or would.
    pub(crate) fn live_position(&self, index: u16) -> usize {
        self.get(index).map_or(0, |link| self.live.partition_point(|other| *other < (link.remote.incarnation, index)))
    }

    /// The live link that the control thread knows by this number.
    pub(crate) fn of_connection(&self, connection: u64) -> Option<u16> {
        self.live().find(|&index| self[index].transport.shm().is_some_and(|shm| shm.connection == connection))
    }

    #[inline]
    pub(crate) fn live(&self) -> impl Iterator<Item = u16> {
        self.live.iter().map(|&(_, index)| index)
    }

    #[inline]
    pub(crate) fn live_count(&self) -> usize {
        self.live.len()
    }

    /// For walking the live links while they are being changed. None joins or leaves within a walk.
    #[inline]
    pub(crate) fn live_at(&self, position: usize) -> u16 {
        self.live[position].1
    }

    /// The first live link from `position` on that has a user. It forgets the others as it meets them.
    #[inline]
    pub(crate) fn next_busy(&mut self, position: usize) -> Option<u16> {
        loop {
            let index = *self.busy.get(position)?;
            if self.has_users(index) && !self[index].is_detached() {
                return Some(index);
            }
            self.entries[usize::from(index)].is_in_busy_list = false;
            self.busy.swap_remove(position);
        }
    }

    /// Begins a pass over all live links, or over those that have users. True means that they are
    /// too many, and that it visits only the [due](Self::due) ones.
    #[inline]
    pub(crate) fn begin_pass(&mut self, visits_unused: bool) -> bool {
        self.is_pass_partial = if visits_unused && self.is_crowded() {
            self.choose_among_polled();
            true
        } else {
            let part = self.scans.part_of(if visits_unused { 0 } else { self.busy.len() }, &mut self.scanned_ns);
            part.inspect(|&part| self.choose_due(false, part)).is_some()
        };
        self.is_pass_partial
    }

    #[inline]
    pub(crate) fn is_crowded(&self) -> bool {
        self.live.len() > self.scans.min_items || self.polled.has_dormant()
    }

    #[inline(never)]
    fn choose_among_polled(&mut self) {
        let (count, Self { table, polled, due, entries, .. }) = (self.polled.as_slice().len(), &mut *self);
        polled.now_ns = now_ns();
        let mut has_woken = false;
        if let Some(activity) = table.activity().filter(|_| polled.has_dormant()) {
            activity.take(entries.len(), |index| {
                if let Some(link) = entries
                    .get(usize::from(index))
                    .and_then(|entry| entry.link.as_ref())
                    .filter(|_| polled.is_dormant(index))
                {
                    link.rings.our_doorbell().disarm();
                    polled.add(index);
                    due.add_recent(index);
                    has_woken = true;
                }
            });
        }
        if has_woken {
            self.stay_awake();
        }
        let part = self.scans.part_of(count, &mut self.scanned_ns);
        self.choose_due(true, part.unwrap_or(self.polled.as_slice().len()));
    }

    #[inline(never)]
    fn choose_due(&mut self, visits_unused: bool, part: usize) {
        self.due.begin_pass();
        let mut part_left = part;
        while part_left > 0 {
            let position = self.scan_position;
            let link =
                if visits_unused { self.polled.as_slice().get(position).copied() } else { self.next_busy(position) };
            self.scan_position = link.map_or(0, |_| position + 1);
            link.inspect(|&link| self.due.add_for_this_pass(link));
            // Going back to the start takes nothing from the part, unless there is no link at all.
            part_left -= usize::from(link.is_some() || position == 0);
        }
    }

    /// Arms the doorbell of a link that has been idle among many, and says whether it has. The link must then be
    /// polled once more, and [`end_last_look`](Self::end_last_look) be called.
    pub(crate) fn begin_last_look(&mut self, index: u16) -> bool {
        let is_idle =
            self.live.len() > self.scans.min_items && self.polled.has_been_idle(index) && !self.has_users(index);
        if !is_idle || usize::from(index) >= MAX_PEERS || !self[index].can_be_dormant() {
            return false;
        }
        self[index].rings.announce_activity_bit(index);
        doorbell::barrier();
        self[index].rings.our_doorbell().arm(work::LINK | work::DORMANT);
        doorbell::barrier();
        self.polled.make_dormant(index);
        true
    }

    pub(crate) fn end_last_look(&mut self, index: u16, has_worked: bool) {
        if has_worked || !self[index].can_be_dormant() {
            self.keep_due(index);
        }
    }

    /// A link is polled again, and its doorbell is not armed for a sleep that is about to begin.
    fn stay_awake(&mut self) {
        if self.scans.is_thorough {
            self.wake_by(0);
        }
    }

    /// Asks the peers of all links, or of those that have users, to wake the lane for the work that `wanted` gives.
    pub(crate) fn arm(&mut self, visits_unused: bool, mut wanted: impl FnMut(u16, &Link) -> u8) {
        self.disarm();
        self.armed.extend_from_slice(if visits_unused { self.polled.as_slice() } else { &self.busy });
        self.armed.retain(|&index| visits_unused || self.entries[usize::from(index)].users > 0);
        for &index in &self.armed {
            self[index].rings.our_doorbell().arm(wanted(index, &self[index]));
        }
        // Any link may become dormant in the last pass before a sleep.
        if let Some(activity) = self.table.activity().filter(|_| visits_unused && self.is_crowded()) {
            activity.doorbell.arm(work::LINK);
        }
        self.scans.is_thorough = true;
    }

    pub(crate) fn disarm(&mut self) {
        self.scans.is_thorough = false;
        while let Some(index) = self.armed.pop() {
            self.get(index)
                .filter(|_| !self.polled.is_dormant(index))
                .inspect(|link| link.rings.our_doorbell().disarm());
        }
        self.table
            .activity()
            .filter(|activity| activity.doorbell.wants(work::LINK))
            .inspect(|activity| activity.doorbell.disarm());
    }

    /// The links to visit, detached ones too, or None if all must be.
    #[inline]
    pub(crate) fn due(&self) -> Option<&[u16]> {
        (self.is_pass_partial && !self.is_closed).then(|| self.due.as_slice())
    }

    /// Has the next passes visit a link, however many others there are.
    #[inline]
    pub(crate) fn keep_due(&mut self, index: u16) {
        if self.is_crowded() {
            self.note_work(index);
        }
    }

    #[inline(never)]
    fn note_work(&mut self, index: u16) {
        if self.polled.is_dormant(index) {
            self[index].rings.our_doorbell().disarm();
            self.polled.add(index);
            self.stay_awake();
        }
        self.polled.note_work(index);
        self.due.add_recent(index);
    }

    #[inline]
    pub(crate) fn has_users(&self, index: u16) -> bool {
        self.entries[usize::from(index)].users > 0
    }

    #[inline]
    pub(crate) fn add_user(&mut self, index: u16) {
        let entry = &mut self.entries[usize::from(index)];
        entry.users += 1;
        if !std::mem::replace(&mut entry.is_in_busy_list, true) {
            self.busy.push(index);
        }
        self.keep_due(index);
    }

    #[inline]
    pub(crate) fn remove_user(&mut self, index: u16) {
        self.entries[usize::from(index)].users -= 1;
        self.needs_sweep |= self[index].is_detached();
    }

    /// Gives a link its index and its peer's handle. It must then be made live, or be detached.
    pub(crate) fn insert(&mut self, mut link: Box<Link>) -> u16 {
        let index = self.entries.iter().position(|entry| entry.link.is_none()).unwrap_or(self.entries.len());
        link.peer = Some(Peer::new(self.endpoint.endpoint_index(), index as u16));
        let entry = LinkEntry { link: Some(link), users: 0, is_in_busy_list: false, owes_wake: false };
        match self.entries.get_mut(index) {
            Some(vacant) => *vacant = entry,
            None => self.entries.push(entry),
        }
        let room = self.entries.len().max(MIN_LIST_ROOM);
        self.entries.reserve(MIN_LIST_ROOM);
        self.busy.reserve(room);
        self.owing.reserve(room);
        self.armed.reserve(room);
        self.due.make_room(self.entries.len());
        self.polled.make_room(self.entries.len());
        index as u16
    }

    /// Starts to listen to a link that has been inserted.
    pub(crate) fn make_live(&mut self, lane: &Resources, index: u16) -> Result<()> {
        let link = &self[index];
        if let (Transport::Shm(shm), Some(peer)) = (&link.transport, link.peer) {
            lane.poller.add(&shm.wake_socket, peer.to_raw(), Interest::IN)?;
        }
        let entry = (link.remote.incarnation, index);
        self.live.insert(self.live.partition_point(|other| *other < entry), entry);
        self.polled.add(index);
        // The peer had its link first, and may sleep through a put that has moved since.
        self.owe_wake(index);
        Ok(())
    }

    /// Silences the wake socket of a peer that woke the lane. Its key in the poller is its handle.
    pub(crate) fn clear_wake_socket(&self, lane: &Resources, peer: Peer) {
        let shm = self.of_peer(peer).and_then(|index| self[index].transport.shm());
        // A broken socket would be readable for ever. The control thread reports the end of the connection.
        if let Some(shm) = shm.filter(|shm| !shm.wake_socket.clear()) {
            lane.poller.remove(&shm.wake_socket);
        }
    }

    /// Has a link disconnected at the end of the pass.
    #[cold]
    pub(crate) fn mark_faulty(&mut self, index: u16, reason: ErrorKind) {
        if !self[index].is_detached() {
            self[index].state = LinkState::Faulty(reason);
            (self.needs_sweep, self.needs_full_pass) = (true, true);
        }
    }

    /// Why a link is to be disconnected, if it is.
    pub(crate) fn fault(&self, index: u16) -> Option<ErrorKind> {
        if let LinkState::Faulty(reason) = self.get(index)?.state { Some(reason) } else { None }
    }

    /// Stops listening to a link, and tells its peer.
    pub(crate) fn detach(&mut self, lane: &Resources, index: u16) {
        let link = &mut self[index];
        link.state = LinkState::Detached;
        link.rings.announce_detached();
        match &mut link.transport {
            Transport::Shm(shm) => {
                lane.poller.remove(&shm.wake_socket);
                let connection = shm.connection;
                self.control.post(ToControl::Disconnect { connection });
            }
            Transport::Nixl(nixl) => nixl.hang_up(),
        }
        self.live.retain(|&(_, other)| other != index);
        self.polled.remove(index);
        self.due.add_recent(index);
        self.needs_sweep = true;
    }

    #[inline]
    pub(crate) fn needs_sweep(&self) -> bool {
        self.needs_sweep
    }

    /// Frees the detached links that have no user. The faulty ones must have been detached.
    pub(crate) fn free_unused(&mut self, lane: &Resources) {
        // No list may name a link that is freed.
        self.wake_sleepers();
        for index in self.indices() {
            if self.get(index).is_some_and(Link::is_detached) && !self.has_users(index) {
                self.busy.retain(|&other| other != index);
                self.due.remove(index);
                lane.reaper.free(self.entries[usize::from(index)].link.take());
            }
        }
        self.needs_sweep = false;
    }

    /// Tells a parcel's owner what became of it, and says whether that was possible.
    #[inline]
    pub(crate) fn give_back(&mut self, index: u16, id: ParcelId, verdict: Verdict) -> bool {
        let link = &mut self[index];
        let is_sent = link.transport.give_back(&mut link.rings, id, verdict);
        // The ring has room for every return that an honest owner can cause.
        if is_sent {
            self.owe_wake(index)
        } else {
            self.mark_faulty(index, ErrorKind::Protocol)
        }
        is_sent
    }

    /// Keeps the lane from sleeping past a time. Each pass says so again for as long as that holds.
    pub(crate) fn wake_by(&mut self, time_ns: u64) {
        self.wake_at_ns = self.wake_at_ns.min(time_ns);
    }

    pub(crate) fn take_wake_at_ns(&mut self) -> u64 {
        std::mem::replace(&mut self.wake_at_ns, NEVER)
    }

    /// Notes that a link's peer has something new to look at.
    #[inline]
    pub(crate) fn owe_wake(&mut self, index: u16) {
        if !std::mem::replace(&mut self.entries[usize::from(index)].owes_wake, true) {
            self.owing.push(index);
        }
    }

    /// The same for the reader of a parcel: the link's peer, or with no link, whoever has the ticket.
    #[inline]
    pub(crate) fn owe_reader_wake(&mut self, link: Option<u16>) {
        match link {
            Some(index) => self.owe_wake(index),
            None => self.have_tickets_moved = true,
        }
    }

    /// Wakes the peers that sleep through something new, with one barrier for all of them.
    #[inline]
    pub(crate) fn wake_sleepers(&mut self) {
        if self.owing.is_empty() && !self.have_tickets_moved {
            return;
        }
        doorbell::barrier();
        while let Some(index) = self.owing.pop() {
            self.entries[usize::from(index)].owes_wake = false;
            self[index].wake_if_asleep(work::LINK);
        }
        if std::mem::take(&mut self.have_tickets_moved) {
            for position in 0..self.live.len() {
                let index = self.live_at(position);
                self[index].wake_if_asleep(work::TICKETS);
            }
        }
    }
}

impl Index<u16> for Links {
    type Output = Link;

    #[inline]
    fn index(&self, index: u16) -> &Link {
        self.get(index).expect("a link outlives its users")
    }
}

impl IndexMut<u16> for Links {
    #[inline]
    fn index_mut(&mut self, index: u16) -> &mut Link {
        self.entries[usize::from(index)].link.as_deref_mut().expect("a link outlives its users")
    }
}

/// What one part of an endpoint keeps for each link.
#[derive(Default)]
pub(crate) struct PerLink<T>(Vec<CacheAligned<T>>);

/// Lanes which were made on one thread must share no cache line.
#[derive(Default)]
#[repr(align(128))]
struct CacheAligned<T>(T);

impl<T: Default> PerLink<T> {
    /// Starts afresh for a link that has just been inserted.
    pub(crate) fn reset(&mut self, index: u16) {
        self.0.resize_with(self.0.len().max(usize::from(index) + 1), CacheAligned::default);
        self[index] = T::default();
    }
}

impl<T> Index<u16> for PerLink<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: u16) -> &T {
        &self.0[usize::from(index)].0
    }
}

impl<T> IndexMut<u16> for PerLink<T> {
    #[inline]
    fn index_mut(&mut self, index: u16) -> &mut T {
        &mut self.0[usize::from(index)].0
    }
}
