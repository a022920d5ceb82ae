//! One connection, as the lane's core sees it: what every form needs of it, whatever its transport.

use spinlane_ring::doorbell::{self, Ringer};
use spinlane_ring::parcel::ParcelId;
use spinlane_ring::sync::{prefetch, prefetch_for_write};

use super::limits::{PREFETCH_FRAMES, quota_bytes};
use super::transport::Transport;
use super::wire::features::Features;
use super::wire::lease_mailbox::MailboxState;
use super::wire::lease_stream::LeaseStream;
use super::wire::link_segment::{Rings, work};
use super::wire::packet::EndpointProfile;
use super::wire::parcel_table::ParcelTable;
use crate::error::ErrorKind;
use crate::memory::{TensorInfo, ValidSpan};
use crate::ops::Peer;

/// A count of bytes for the host pool, and one for the device pool.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PerPool([usize; 2]);

impl PerPool {
    /// How much of each of an endpoint's pools one peer may hold.
    pub(crate) fn quotas(profile: &EndpointProfile) -> Self {
        Self([profile.pool_bytes, profile.device_pool_bytes].map(|bytes| quota_bytes(bytes, profile.quota_percent)))
    }

    #[inline]
    pub(crate) fn of(&mut self, on_gpu: bool) -> &mut usize {
        &mut self.0[usize::from(on_gpu)]
    }
}

/// What we know of the endpoint at a link's other end.
pub(crate) struct RemoteEndpoint {
    pub(crate) incarnation: u64,
    pub(crate) parcels: ParcelTable,
    pub(crate) quotas: PerPool,
    /// The number under which we claim its parcels.
    pub(crate) our_claimant: u16,
    /// Those that both sides have.
    pub(crate) features: Features,
}

impl RemoteEndpoint {
    pub(crate) fn new(profile: &EndpointProfile, parcels: ParcelTable, our_claimant: u16, theirs: Features) -> Self {
        let features = Features::OURS.shared_with(theirs);
        Self { incarnation: profile.incarnation, parcels, quotas: PerPool::quotas(profile), our_claimant, features }
    }

    /// Races its expiry and other readers for one of its parcels, and says whether we won.
    #[inline]
    pub(crate) fn claim(&self, id: ParcelId) -> bool {
        self.parcels.claim(id.slot).take(self.parcels.descriptor(id.slot), id, self.our_claimant)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkState {
    Live,
    /// It is disconnected at the end of this pass, for this reason.
    Faulty(ErrorKind),
    /// The peer has been told that we no longer listen. The link is freed when its last user has gone.
    Detached,
}

/// Aligned, so that lanes which were made on one thread share no cache line.
#[repr(align(128))]
pub(crate) struct Link {
    pub(crate) rings: Rings,
    /// Set when the lane takes the link in.
    pub(crate) peer: Option<Peer>,
    pub(crate) state: LinkState,
    pub(crate) remote: RemoteEndpoint,
    /// The number under which the peer claims our parcels.
    pub(crate) claimant: u16,
    /// Whether the peer can read our device pool.
    pub(crate) reads_device_pool: bool,
    /// The length from which a GPU tensor is quicker through that pool than through the host's, if there is one.
    pub(crate) min_device_slot_bytes: Option<usize>,
    pub(crate) transport: Transport,
    /// Leases use the first of these if the link has the feature `LEASE_STREAM`, and else the second.
    pub(crate) lease_stream: LeaseStream,
    pub(crate) lease_mailbox: MailboxState,
    /// How many short operations name its peer, and whether it is among the links that the short pass visits.
    pub(crate) short_ops: u32,
    pub(crate) is_in_short_pass: bool,
    /// Whether the last message that a short receive has met was inline and had no tensor.
    pub(crate) was_last_message_plain: bool,
    ringer: Ringer,
}

impl Link {
    pub(crate) fn new(rings: Rings, remote: RemoteEndpoint, claimant: u16, transport: Transport) -> Box<Self> {
        let (state, ringer) = (LinkState::Live, Ringer::default());
        Box::new(Self {
            rings,
            peer: None,
            state,
            remote,
            claimant,
            reads_device_pool: false,
            min_device_slot_bytes: None,
            transport,
            lease_stream: LeaseStream::default(),
            lease_mailbox: MailboxState::default(),
            short_ops: 0,
            is_in_short_pass: false,
            was_last_message_plain: true,
            ringer,
        })
    }

    #[inline]
    pub(crate) fn is_detached(&self) -> bool {
        self.state == LinkState::Detached
    }

    #[inline]
    pub(crate) fn has_lease_stream(&self) -> bool {
        self.remote.features.has(Features::LEASE_STREAM)
    }

    /// Publishes a message in the next frame, which is free.
    #[inline(always)]
    pub(crate) fn publish_inline(&mut self, payload: ValidSpan, tag: u64, tensor: Option<&TensorInfo>) {
        let frames = &mut self.rings.frames_out;
        frames.slot_at(frames.position()).write_inline(payload, tag, tensor);
        frames.commit();
        if let Some(ahead) = frames.free_slot_ahead(PREFETCH_FRAMES - 1) {
            let ahead = std::ptr::from_ref(ahead).cast::<u8>();
            prefetch_for_write(ahead);
            prefetch_for_write(ahead.wrapping_add(64));
        }
    }

    /// Speeds up the reader's second miss on the inline message that has just been published. A burst would lose by it.
    #[inline(always)]
    pub(crate) fn demote_last_message(&self, len: usize) {
        let frames = &self.rings.frames_out;
        frames.slot_at(frames.position() - 1).demote_second_line(len);
    }

    /// Raises the burst flag if the peer knows it, and says whether inline sends may now go without a barrier. That
    /// would make each message of a burst wait for its cache misses.
    pub(crate) fn begin_burst(&self) -> bool {
        let is_known = self.remote.features.has(Features::BURST_FLAG);
        if is_known {
            self.rings.our_burst_flag().raise();
        }
        is_known
    }

    /// Wakes the peer if it sleeps through something that has been published for it.
    #[inline]
    pub(crate) fn wake_after_barrier(&mut self) {
        doorbell::barrier();
        self.wake_if_asleep(work::LINK);
    }

    /// For a reader that may have fallen behind.
    #[inline]
    pub(crate) fn prefetch_frames(&self) {
        let ahead = self.rings.frames_in.ahead(PREFETCH_FRAMES).cast::<u8>();
        prefetch(ahead);
        prefetch(ahead.wrapping_add(64));
    }

    /// Wakes the peer if it is seen to sleep. Only a doorbell barrier before this makes that sure.
    #[inline(always)]
    pub(crate) fn wake_if_asleep(&mut self, offered_work: u8) {
        if self.ringer.should_ring(self.rings.their_doorbell(), offered_work) {
            self.wake();
        }
    }

    #[cold]
    fn wake(&self) {
        // It orders the look at the bit's number after that at the doorbell.
        doorbell::barrier();
        let activity = self.remote.parcels.activity().filter(|_| self.rings.their_doorbell().wants(work::DORMANT));
        if activity.is_none_or(|activity| activity.report(self.rings.their_activity_bit())) {
            self.transport.wake();
        }
    }

    /// Whether its peer would report news, and has none that waits here.
    pub(crate) fn can_be_dormant(&mut self) -> bool {
        let reports_news = self.remote.features.has(Features::DORMANT_LINKS) && self.transport.shm().is_some();
        reports_news && self.rings.frames_in.peek().is_none() && !self.rings.is_peer_in_burst()
    }
}
