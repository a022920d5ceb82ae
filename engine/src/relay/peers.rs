//! Peers coming and going: connecting, taking links in, severing and freeing them.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::address::Address;
use super::far::{Card, Job, Target, lacks_nixl};
use super::link::{Link, RegionState};
use super::mail::{Dial, Mail, Purpose, Request};
use super::port::Port;
use super::transfer::{Cx, Queue, Role, Stake};
use crate::error::{Error, ErrorKind, Result};
use crate::ops::{Notice, Path, Peer};
use crate::sys::poll::Interest;

impl Port {
    /// Has the address or the metadata in an operation's annex connected to.
    pub(super) fn dial(&mut self, cx: &mut Cx<'_>, op: u16, purpose: Purpose) -> Result<(), ErrorKind> {
        let allows_shm = !matches!(cx.transfer(op).insisted, Some(Path::Nixl | Path::NixlStaged));
        let annex = cx.lane.ops.annex(op);
        let (target, may_use_shm) = if annex.address_len == 0 {
            let card = Card::decode(&std::mem::take(&mut annex.metadata)).map_err(Error::logged)?;
            (Target::Metadata(Arc::new(card)), allows_shm)
        } else {
            let address = Address::from_bytes(&annex.bytes[..annex.address_len]).map_err(Error::logged)?;
            if !address.is_on_network() {
                self.requests.post(Request::Dial(self.handle, Dial { address, purpose }));
                return Ok(());
            }
            (Target::Listener(address), allows_shm && address.allows_shm())
        };
        let Some(far) = &self.far else { return Err(cx.lane.ops.explain(op, lacks_nixl())) };
        far.jobs.post(Job::Dial { purpose, target, may_use_shm });
        Ok(())
    }

    pub(super) fn start_connect(&mut self, cx: &mut Cx<'_>, op: u16) {
        let generation = cx.transfer(op).parcel.generation;
        if let Err(reason) = self.dial(cx, op, Purpose::Connect { op, generation }) {
            self.end_connect(cx, op, Err(reason));
        }
    }

    pub(super) fn end_connect(&mut self, cx: &mut Cx<'_>, op: u16, status: Result<(), ErrorKind>) {
        if status.is_err() {
            let purpose = Purpose::Connect { op, generation: cx.transfer(op).parcel.generation };
            self.requests.post(Request::StopDialing(self.handle, purpose));
            self.far.iter().for_each(|far| far.jobs.post(Job::StopDialing(purpose)));
        }
        self.retire(cx, op);
        cx.lane.ops.finish(op, status);
    }

    /// Finds a get's link, connecting on first use.
    #[inline]
    pub(super) fn route(&mut self, cx: &mut Cx<'_>, op: u16) -> Result<Option<u16>, ErrorKind> {
        let owner = cx.lane.ops.annex(op).owner;
        if let Ok(position) = self.state.live.binary_search_by_key(&owner, |&(incarnation, _)| incarnation) {
            return Ok(Some(self.state.live[position].1));
        }
        if !self.state.dialing.contains(&owner) {
            self.dial(cx, op, Purpose::Get { owner })?;
            self.state.dialing.push(owner);
        }
        Ok(None)
    }

    pub(super) fn read_mail(&mut self, cx: &mut Cx<'_>, mail: Mail) {
        let by_connection = |port: &Self, connection| {
            port.state.live.iter().map(|&(_, index)| index).find(|&index| port.links[index].connection == connection)
        };
        match mail {
            Mail::Linked(link, purpose) => self.admit(cx, link, purpose),
            Mail::DialFailed(purpose, error) => self.end_dial(cx, purpose, Err(error)),
            Mail::StillDialing(purpose @ Purpose::Connect { op, .. }, error) if Self::is_wanted(cx, purpose) => {
                cx.lane.ops.explain(op, Error::new(ErrorKind::TimedOut, error.to_string()));
            }
            Mail::StillDialing(..) => {}
            Mail::Registered(ranges) => self.on_registered(ranges),
            Mail::Refused(reason) => cx.lane.ops.notices.push_back(Notice::PeerRefused(self.handle, reason)),
            Mail::NeverLinked { claimant } => self.reclaim(cx, claimant, None, ErrorKind::PeerGone),
            Mail::Lost { connection, reason } => {
                if let Some(index) = by_connection(self, connection) {
                    self.hear_last_words(cx, index);
                    self.sever(cx, index, reason);
                }
            }
            Mail::Region { connection, id, state } => {
                let unused = match (by_connection(self, connection), state) {
                    (Some(index), Some(state)) => self.links[index].regions.insert(id, state),
                    (Some(index), None) => self.links[index].regions.remove(&id),
                    (None, state) => state,
                };
                if let Some(RegionState::Mapped(region)) = unused {
                    self.drop_region(region);
                }
            }
            Mail::Disconnect(peer) => {
                if let Some(index) = self.link_of(peer) {
                    self.sever(cx, index, ErrorKind::Closed);
                }
            }
            Mail::Close => self.close(cx),
        }
    }

    /// Unmapping is slow, so the last reference goes to the control thread.
    pub(super) fn drop_region(&self, region: Arc<crate::memory::SharedMemory>) {
        if let Some(region) = Arc::into_inner(region) {
            self.requests.post(Request::Free(Box::new(region)));
        }
    }

    fn is_wanted(cx: &mut Cx<'_>, purpose: Purpose) -> bool {
        match purpose {
            Purpose::Connect { op, generation } => {
                cx.transfer(op).role == Role::Connect && cx.transfer(op).parcel.generation == generation
            }
            Purpose::Get { .. } => true,
        }
    }

    pub(super) fn admit(&mut self, cx: &mut Cx<'_>, link: Box<Link>, purpose: Option<Purpose>) {
        let index = self.links.insert(link);
        let peer = Peer::new(self.handle.port(), index);
        let link = &mut self.links[index];
        let watched = match purpose {
            Some(purpose) if !Self::is_wanted(cx, purpose) => Err(ErrorKind::Cancelled.into()),
            _ => link.bell.as_ref().map_or(Ok(()), |bell| cx.lane.poller.add(bell, bell_key(peer), Interest::IN)),
        };
        link.peer = Some(peer);
        if watched.is_ok() {
            let entry = (link.remote.incarnation, index);
            self.state.live.insert(self.state.live.partition_point(|other| *other < entry), entry);
            // Each message writes their first entries, so those keep away from another lane's.
            let room = self.state.live.len().max(256);
            self.state.busy.reserve(room);
            self.state.owing.reserve(room);
            self.gauges.peers.add(1);
            // The peer had its link first, and may sleep through a put that has moved since.
            self.owe_ring(index);
            if !matches!(purpose, Some(Purpose::Connect { .. })) {
                cx.lane.ops.notices.push_back(Notice::PeerJoined(self.handle, peer));
            }
        } else {
            self.unplug(cx, index);
            self.reclaim(cx, self.links[index].claimant, None, ErrorKind::PeerGone);
        }
        if let Some(purpose) = purpose {
            self.end_dial(cx, purpose, watched.map(|()| index));
        }
    }

    fn end_dial(&mut self, cx: &mut Cx<'_>, purpose: Purpose, result: Result<u16>) {
        match purpose {
            Purpose::Connect { .. } if !Self::is_wanted(cx, purpose) => {}
            Purpose::Connect { op, .. } => {
                cx.lane.ops.outcome(op).peer = result.as_ref().ok().and_then(|&index| self.links[index].peer);
                let status = result.as_ref().map(drop).map_err(Error::kind);
                result.err().map(|error| cx.lane.ops.explain(op, error));
                self.end_connect(cx, op, status);
            }
            Purpose::Get { owner } => {
                self.state.dialing.retain(|&other| other != owner);
                let mut next = self.state.unrouted.front();
                while let Some(op) = next {
                    next = cx.lane.ops.queues.after(op);
                    match &result {
                        _ if cx.lane.ops.annex(op).owner != owner => {}
                        Ok(index) => {
                            self.bind(cx, op, *index);
                            self.follow_ticket(cx, *index, op);
                            self.requeue(cx, op, Queue::Gets);
                        }
                        Err(error) => {
                            cx.lane.ops.explain(op, error.clone());
                            self.abort(cx, op, error.kind());
                        }
                    }
                }
            }
        }
    }

    /// A peer may read a message and exit at once. What it said before it went still counts.
    pub(super) fn hear_last_words(&mut self, cx: &mut Cx<'_>, index: u16) {
        // Bounded, since a peer that only closed its socket could write for ever.
        for _ in 0..2 * self.board.slots + 64 {
            if self.links[index].rings.returns_in.peek().is_none() {
                break;
            }
            self.collect_returns(cx, index);
        }
        self.collect_acknowledgements(cx, index);
        if self.leases.are_used {
            self.poll_leases(cx, index);
        }
    }

    /// Ends a connection, and takes back whatever the peer holds.
    pub(super) fn sever(&mut self, cx: &mut Cx<'_>, index: u16, reason: ErrorKind) {
        self.unplug(cx, index);
        self.reclaim(cx, self.links[index].claimant, Some(index), reason);
        if let Some(peer) = self.links[index].peer {
            self.lose_reader(cx, peer);
        }
        self.gauges.peers.sub(1);
        cx.lane.ops.notices.extend(self.links[index].peer.map(|peer| Notice::PeerLeft(self.handle, peer, reason)));
    }

    /// Fails the operations whose parcels a peer has claimed, and those that are bound to its link.
    fn reclaim(&mut self, cx: &mut Cx<'_>, claimant: u16, link: Option<u16>, reason: ErrorKind) {
        self.roster.strike(claimant);
        for op in 0..cx.transfers.len() as u16 {
            let transfer = cx.transfer(op);
            if transfer.role == Role::Idle || transfer.port != self.handle.port() {
                continue;
            }
            let is_held = match transfer.stake {
                Stake::Open => self.board.claim(op).claimant(transfer.parcel) == Some(claimant),
                Stake::Quarantined { reader } => reader == claimant,
                _ => false,
            };
            if is_held || (link.is_some() && transfer.link == link) {
                self.abort(cx, op, reason);
            }
        }
    }

    fn unplug(&mut self, cx: &mut Cx<'_>, index: u16) {
        let link = &mut self.links[index];
        link.severed = true;
        link.rings.announce_severed();
        self.roster.strike(link.claimant);
        match &link.bell {
            Some(bell) => {
                cx.lane.poller.remove(bell.as_fd());
                self.requests.post(Request::Disconnect { connection: link.connection });
            }
            None => self.hang_up(index),
        }
        self.state.live.retain(|&(_, other)| other != index);
        self.stop_awaiting_answer(index);
        self.state.needs_sweep = true;
    }

    /// Marks a link to be severed at the end of the pass.
    #[cold]
    pub(super) fn condemn(&mut self, index: u16, reason: ErrorKind) {
        self.links[index].fault = Some(reason);
        self.state.needs_sweep = true;
    }

    pub(super) fn close(&mut self, cx: &mut Cx<'_>) {
        self.state.closed = true;
        self.state.needs_sweep = true;
        if self.far.is_some() {
            self.settle_with_far_peers(cx);
        }
        for (_, index) in std::mem::take(&mut self.state.live) {
            self.unplug(cx, index);
        }
        for op in 0..cx.transfers.len() as u16 {
            if cx.transfer(op).port == self.handle.port() {
                self.abort(cx, op, ErrorKind::Closed);
            }
        }
        if self.far.is_some() {
            self.close_far(cx);
        }
    }

    /// Severs the condemned links, and frees the severed ones that no operation needs.
    #[cold]
    pub(super) fn sweep(&mut self, cx: &mut Cx<'_>) {
        for index in self.links.indices() {
            if let Some(reason) = self.links.get(index).filter(|link| !link.severed).and_then(|link| link.fault) {
                self.sever(cx, index, reason);
            }
        }
        // No list may name a link that is freed.
        self.ring_sleepers();
        for index in self.links.indices() {
            if self.links.get(index).is_some_and(|link| link.severed && link.users == 0) {
                self.state.busy.retain(|&other| other != index);
                self.requests.post(Request::Free(Box::new(self.links.remove(index))));
            }
        }
        self.state.needs_sweep = false;
        cx.worked = true;
    }

    /// Silences the bell of a peer that woke the lane.
    pub(super) fn clear_bell(&self, cx: &mut Cx<'_>, peer: Peer) {
        // The control thread reports the end of the connection.
        if let Some(bell) =
            self.link_of(peer).and_then(|index| self.links[index].bell.as_ref()).filter(|bell| !bell.clear())
        {
            cx.lane.poller.remove(bell.as_fd());
        }
    }
}

/// A bell's key in the lane's poller. The lane's own descriptors have the key 0.
fn bell_key(peer: Peer) -> u64 {
    peer.to_raw()
}
