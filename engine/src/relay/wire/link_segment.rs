//! Each side of a link has one segment, which only it can write:
//!
//! ```text
//! 0                 128                256        384        392        400     408   512              66048    71552
//! | frames consumed | returns consumed | doorbell | detached | in burst | needs | bit | 256 frames out | leases | returns out ... | lease ring |
//! ```
//!
//! The first release has no lease ring, and ignores ours.
//!
//! A link over NIXL has both segments in private memory, and notifications keep the peer's up to date.

#![expect(unsafe_code, reason = "the ends of the rings point into the segments that lie beside them")]

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;

use spinlane_ring::doorbell::{Doorbell, Flag};
use spinlane_ring::fork::Fd;
use spinlane_ring::returns::ReturnSlot;
use spinlane_ring::segment::Access;
use spinlane_ring::spsc::{Consumer, Producer};
use spinlane_ring::sync::{AtomicU64, Padded};

use super::features::Features;
use super::frame::Frame;
use super::lease_mailbox::LeaseMailbox;
use super::lease_stream::LeaseRing;
use crate::error::Result;
use crate::memory::{AtomicLayout, AtomicMemory, create_segment, join_segment};
use crate::relay::limits::{FRAMES, STRIDES};

/// The kinds of work that a link's doorbell tells apart.
pub(crate) mod work {
    /// Anything that is for this peer alone.
    pub(crate) const LINK: u8 = 1;
    /// Progress of a put, whose reader the owner does not know.
    pub(crate) const TICKETS: u8 = 2;
    /// Beside `LINK`: the link is not being polled, whether or not its lane sleeps. It needs the feature `DORMANT_LINKS`.
    pub(crate) const DORMANT: u8 = 4;
}

/// What a side's receives need of a message, so that its peer knows whether one may stream through
/// less than its quota. The first release leaves this word zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ReceiverNeeds {
    /// It has borrowed, or received with `then`.
    WholeMessages = 0,
    /// It has only copied.
    Nothing = 1,
    /// It has made no receive yet.
    #[default]
    Unknown = 2,
}

#[repr(C)]
struct SegmentHead {
    frames_consumed: Padded<AtomicU64>,
    returns_consumed: Padded<AtomicU64>,
    doorbell: Padded<Doorbell>,
    /// Raised once this side has stopped listening.
    detached: Flag,
    /// Raised while this side may publish frames without a barrier. It needs the feature `BURST_FLAG`.
    in_burst: Flag,
    receiver_needs: AtomicU64,
    /// The number of the link's activity bit at this side's endpoint.
    activity_bit: AtomicU64,
}

// SAFETY: the head is atomics alone.
unsafe impl AtomicLayout for SegmentHead {}

const FRAMES_OFFSET: usize = 512;
const LEASES_OFFSET: usize = FRAMES_OFFSET + FRAMES * size_of::<Frame>();
const RETURNS_OFFSET: usize = LEASES_OFFSET + size_of::<LeaseMailbox>();

/// One side's segment of a link.
#[derive(Clone)]
pub(crate) struct LinkSegment {
    memory: AtomicMemory,
    return_slots: usize,
}

impl LinkSegment {
    /// The ring has room for a return of each of the other side's parcels, and for the strides of
    /// those that stream, so an honest owner never lets it fill.
    fn size_for(other_sides_slots: usize) -> (usize, usize) {
        let return_slots = (other_sides_slots + 4 * STRIDES).next_power_of_two();
        (return_slots, RETURNS_OFFSET + return_slots * size_of::<ReturnSlot>())
    }

    pub(crate) fn create(peers_slots: usize) -> Result<(Self, Fd)> {
        let (return_slots, len) = Self::size_for(peers_slots);
        let (segment, fd) = create_segment("spinlane-link", len + size_of::<LeaseRing>(), Access::Read)?;
        let created = Self { memory: AtomicMemory::shared(segment), return_slots };
        created.head().receiver_needs.store(ReceiverNeeds::Unknown as u64, Relaxed);
        Ok((created, fd))
    }

    pub(crate) fn join(fd: BorrowedFd<'_>, own_slots: usize, features: Features) -> Result<Self> {
        let (return_slots, len) = Self::size_for(own_slots);
        let len = if features.has(Features::LEASE_STREAM) { len + size_of::<LeaseRing>() } else { len };
        Ok(Self { memory: AtomicMemory::shared(join_segment(fd, len, Access::Read)?), return_slots })
    }

    /// Returns do not go through the ring of such a segment, so it has the smallest.
    fn private() -> Result<Self> {
        let (return_slots, len) = Self::size_for(0);
        Ok(Self { memory: AtomicMemory::private(len)?, return_slots })
    }

    #[inline]
    fn head(&self) -> &SegmentHead {
        &self.memory.view(0, 1)[0]
    }

    fn frames(&self) -> &[Frame] {
        self.memory.view(FRAMES_OFFSET, FRAMES)
    }

    #[inline]
    fn leases(&self) -> &LeaseMailbox {
        &self.memory.view(LEASES_OFFSET, 1)[0]
    }

    #[inline]
    fn lease_ring(&self) -> &LeaseRing {
        &self.memory.view(RETURNS_OFFSET + self.return_slots * size_of::<ReturnSlot>(), 1)[0]
    }

    fn returns(&self) -> &[ReturnSlot] {
        self.memory.view(RETURNS_OFFSET, self.return_slots)
    }
}

/// Our ends of a link's four rings, and the two segments under them.
pub(crate) struct Rings {
    pub(crate) frames_out: Producer<Frame>,
    pub(crate) frames_in: Consumer<Frame>,
    pub(crate) returns_out: Producer<ReturnSlot>,
    pub(crate) returns_in: Consumer<ReturnSlot>,
    ours: LinkSegment,
    theirs: LinkSegment,
}

impl Rings {
    pub(crate) fn new(ours: LinkSegment, theirs: LinkSegment) -> Self {
        // SAFETY: the mappings do not move, and live as long as the ends.
        unsafe {
            Self {
                frames_out: Producer::new(ours.frames(), &theirs.head().frames_consumed),
                frames_in: Consumer::new(theirs.frames(), &ours.head().frames_consumed),
                returns_out: Producer::new(ours.returns(), &theirs.head().returns_consumed),
                returns_in: Consumer::new(theirs.returns(), &ours.head().returns_consumed),
                ours,
                theirs,
            }
        }
    }

    /// Rings for a peer that shares no memory with us, and the means to write its side of them.
    pub(crate) fn mirrored() -> Result<(Self, PeerMirror)> {
        let rings = Self::new(LinkSegment::private()?, LinkSegment::private()?);
        let (ours, theirs) = (rings.ours.clone(), rings.theirs.clone());
        // Nothing can be borrowed from another host.
        theirs.head().receiver_needs.store(ReceiverNeeds::Nothing as u64, Relaxed);
        // SAFETY: the mirror keeps both mappings.
        let frames = unsafe { Producer::new(theirs.frames(), &ours.head().frames_consumed) };
        Ok((rings, PeerMirror { frames, theirs, _ours: ours }))
    }

    pub(crate) fn frames_consumed(&self) -> u64 {
        self.ours.head().frames_consumed.load(Relaxed)
    }

    /// Comes before the search for the peer's claims. With `has_peer_detached`, it makes sure that
    /// either we find a claim or the peer withdraws it.
    pub(crate) fn announce_detached(&self) {
        self.ours.head().detached.raise();
    }

    /// Comes after a claim.
    #[inline]
    pub(crate) fn has_peer_detached(&self) -> bool {
        self.theirs.head().detached.is_raised()
    }

    #[inline]
    pub(crate) fn our_burst_flag(&self) -> &Flag {
        &self.ours.head().in_burst
    }

    pub(crate) fn is_peer_in_burst(&self) -> bool {
        self.theirs.head().in_burst.is_raised()
    }

    pub(crate) fn announce_activity_bit(&self, link: u16) {
        self.ours.head().activity_bit.store(link.into(), Relaxed);
    }

    pub(crate) fn their_activity_bit(&self) -> usize {
        self.theirs.head().activity_bit.load(Relaxed) as usize
    }

    pub(crate) fn announce_needs(&self, needs: ReceiverNeeds) {
        self.ours.head().receiver_needs.store(needs as u64, Relaxed);
    }

    pub(crate) fn their_needs(&self) -> ReceiverNeeds {
        match self.theirs.head().receiver_needs.load(Relaxed) {
            1 => ReceiverNeeds::Nothing,
            2 => ReceiverNeeds::Unknown,
            _ => ReceiverNeeds::WholeMessages,
        }
    }

    #[inline]
    pub(crate) fn our_leases(&self) -> &LeaseMailbox {
        self.ours.leases()
    }

    #[inline]
    pub(crate) fn their_leases(&self) -> &LeaseMailbox {
        self.theirs.leases()
    }

    /// Ours and the peer's, on a link on one host that has the feature `LEASE_STREAM`.
    #[inline]
    pub(crate) fn lease_rings(&self) -> (&LeaseRing, &LeaseRing) {
        (self.ours.lease_ring(), self.theirs.lease_ring())
    }

    pub(crate) fn our_doorbell(&self) -> &Doorbell {
        &self.ours.head().doorbell
    }

    #[inline]
    pub(crate) fn their_doorbell(&self) -> &Doorbell {
        &self.theirs.head().doorbell
    }
}

/// Writes a link's other segment as the peer would, if it could reach it.
pub(crate) struct PeerMirror {
    pub(crate) frames: Producer<Frame>,
    theirs: LinkSegment,
    _ours: LinkSegment,
}

impl PeerMirror {
    pub(crate) fn set_frames_consumed(&self, frames: u64) {
        self.theirs.head().frames_consumed.store(frames, Relaxed);
    }

    pub(crate) fn leases(&self) -> &LeaseMailbox {
        self.theirs.leases()
    }
}
