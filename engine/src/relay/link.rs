//! One connection, as the lane sees it.

use std::collections::BTreeMap;
use std::sync::Arc;

use spinlane_ring::doorbell::Ringer;

use super::far::FarLink;
use super::layout::{Board, Rings, work};
use super::lease::LinkLeases;
use super::limits::{FRAMES, quota_bytes};
use super::packet::Profile;
use crate::error::ErrorKind;
use crate::memory::SharedMemory;
use crate::ops::{NO_OP, OpQueue, Peer};
use crate::sys::socket::WakeSocket;

/// A number for the host pool and one for the device pool.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PerPool([usize; 2]);

impl PerPool {
    pub(super) fn quotas(profile: &Profile) -> Self {
        Self([profile.pool_bytes, profile.device_pool_bytes].map(|bytes| quota_bytes(bytes, profile.quota_percent)))
    }

    #[inline(always)]
    pub(super) fn of(&mut self, on_gpu: bool) -> &mut usize {
        &mut self.0[usize::from(on_gpu)]
    }
}

/// A peer's memory, mapped here.
pub(super) struct Remote {
    pub(super) incarnation: u64,
    pub(super) board: Board,
    /// None if the peer is on another host.
    pub(super) pool: Option<SharedMemory>,
    /// None if the peer has none, or this lane cannot read it.
    pub(super) device_pool: Option<SharedMemory>,
    pub(super) quotas: PerPool,
    /// The number under which we claim its parcels.
    pub(super) claimant: u16,
}

/// A peer's region.
pub(crate) enum RegionState {
    Requested,
    /// An operation that reads it keeps a reference, since the owner may free it meanwhile.
    Mapped(Arc<SharedMemory>),
    Unreadable,
}

/// Aligned, so that lanes which were made on one thread share no cache line.
#[repr(align(128))]
pub(crate) struct Link {
    pub(super) rings: Rings,
    /// Set when the lane takes the link in.
    pub(super) peer: Option<Peer>,
    /// The operations that are bound to the link, which is polled and stays mapped for them.
    pub(super) users: usize,
    pub(super) in_busy_list: bool,
    /// Something was published that the peer may sleep through.
    pub(super) owes_ring: bool,
    pub(super) severed: bool,
    /// Why the link is to be severed at the end of this pass.
    pub(super) fault: Option<ErrorKind>,
    ringer: Ringer,

    /// Sends that have not queued all their bytes yet, in order.
    pub(super) sends: OpQueue,
    pub(super) recvs: OpQueue,
    /// The receive that has begun on a message. The next waits for it, to complete in order.
    pub(super) receiving: Option<u16>,
    pub(super) gets: OpQueue,
    /// How many frames are known to be consumed.
    pub(super) frames_acknowledged: u64,
    pub(super) inline_sends: usize,
    /// For each frame, the inline send that completes when it is consumed.
    pub(super) frame_owners: [u16; FRAMES],

    /// What our channel has in our pools for this peer.
    pub(super) sent_bytes: PerPool,
    /// What we have claimed by ticket in the peer's pools.
    pub(super) claimed_bytes: PerPool,
    pub(super) leases: LinkLeases,
    pub(super) remote: Remote,
    pub(super) regions: BTreeMap<u64, RegionState>,
    /// The control thread's name for the link.
    pub(super) connection: u64,
    /// The number under which the peer claims our parcels.
    pub(super) claimant: u16,
    pub(super) reads_device_pool: bool,
    /// A link has one of these two.
    pub(super) bell: Option<WakeSocket>,
    pub(super) far: Option<Box<FarLink>>,
}

impl Link {
    pub(super) fn new(connection: u64, claimant: u16, rings: Rings, remote: Remote, bell: Option<WakeSocket>) -> Self {
        Self {
            rings,
            peer: None,
            users: 0,
            in_busy_list: false,
            owes_ring: false,
            severed: false,
            fault: None,
            ringer: Ringer::default(),
            sends: OpQueue::default(),
            recvs: OpQueue::default(),
            receiving: None,
            gets: OpQueue::default(),
            frames_acknowledged: 0,
            inline_sends: 0,
            frame_owners: [NO_OP; FRAMES],
            sent_bytes: PerPool::default(),
            claimed_bytes: PerPool::default(),
            leases: LinkLeases::default(),
            remote,
            regions: BTreeMap::new(),
            connection,
            claimant,
            reads_device_pool: false,
            bell,
            far: None,
        }
    }

    /// Wakes the peer if it is seen to sleep. Only a doorbell barrier before it makes that sure.
    #[inline(always)]
    pub(super) fn ring_if_asleep(&mut self, offered: u8) {
        if self.ringer.should_ring(self.rings.their_doorbell(), offered)
            && let Some(bell) = &self.bell
        {
            bell.ring();
        }
    }

    pub(super) fn arm(&self) {
        self.rings.our_doorbell().arm(if self.gets.is_empty() { work::LINK } else { work::LINK | work::TICKETS });
    }
}

/// A port's links, by index.
#[derive(Default)]
pub(super) struct Links(Vec<Option<Box<Link>>>);

impl Links {
    /// The index that the next link gets.
    pub(super) fn vacancy(&self) -> u16 {
        self.0.iter().position(Option::is_none).unwrap_or(self.0.len()) as u16
    }

    pub(super) fn insert(&mut self, link: Box<Link>) -> u16 {
        let index = self.vacancy();
        self.0.resize_with(self.0.len().max(usize::from(index) + 1), || None);
        self.0[usize::from(index)] = Some(link);
        index
    }

    pub(super) fn remove(&mut self, index: u16) -> Option<Box<Link>> {
        self.0[usize::from(index)].take()
    }

    #[inline(always)]
    pub(super) fn get(&self, index: u16) -> Option<&Link> {
        self.0.get(usize::from(index))?.as_deref()
    }

    pub(super) fn indices(&self) -> std::ops::Range<u16> {
        0..self.0.len() as u16
    }
}

impl std::ops::Index<u16> for Links {
    type Output = Link;

    #[inline(always)]
    fn index(&self, index: u16) -> &Link {
        self.get(index).expect("a link outlives its operations")
    }
}

impl std::ops::IndexMut<u16> for Links {
    #[inline(always)]
    fn index_mut(&mut self, index: u16) -> &mut Link {
        self.0[usize::from(index)].as_deref_mut().expect("a link outlives its operations")
    }
}
