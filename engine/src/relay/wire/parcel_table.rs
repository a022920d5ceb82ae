//! An endpoint's public record of its parcels. For each operation of its lane there is a descriptor,
//! which only the endpoint can write, and a claim, which its peers can write too. The slots for
//! offers alone come last, and have only a descriptor. A peer learns their number from the segment's length.
//! The endpoint's activity bits lie behind the claims.

use std::ops::Range;
use std::os::fd::AsFd;

use spinlane_ring::fork::Fd;
use spinlane_ring::parcel::{Claim, Descriptor, ParcelId};
use spinlane_ring::segment::Access;

use super::activity::ActivityBits;
use crate::error::Result;
use crate::memory::{AtomicMemory, create_segment, join_segment};
use crate::ops::limits::{INTERNAL_OPERATIONS, MAX_OPERATIONS};
use crate::sys::random::mix;

/// The memory that a placement can name.
pub(crate) mod space {
    pub(crate) const HOST_POOL: u64 = 0;
    pub(crate) const DEVICE_POOL: u64 = 1;
    /// Over NIXL alone: other registered memory. One more than this is the same in GPU memory.
    pub(crate) const HOST_REGISTERED: u64 = 2;
    /// Over NIXL alone: the blocks that the answer to a pull has described.
    pub(crate) const HOST_PAGES: u64 = 4;
    pub(crate) const DEVICE_PAGES: u64 = 5;
    /// A region's space is this plus its id. Ids start at 1, so this itself is memory that no peer can map.
    pub(crate) const FIRST_REGION: u64 = 16;
}

/// The name of the parcel that an endpoint makes for an operation.
#[inline]
pub(crate) fn parcel_id(incarnation: u64, op: u16, generation: u64) -> ParcelId {
    ParcelId { slot: op, generation, nonce: mix(incarnation ^ generation) }
}

fn activity_bytes(slots: usize) -> Range<usize> {
    let start = (slots * size_of::<Claim>()).next_multiple_of(align_of::<ActivityBits>());
    start..start + size_of::<ActivityBits>()
}

/// Clones share the memory.
#[derive(Clone)]
pub(crate) struct ParcelTable {
    descriptors: AtomicMemory,
    claims: AtomicMemory,
    pub(crate) slots: usize,
    /// Those past `slots` are of offers.
    descriptor_count: usize,
}

impl ParcelTable {
    pub(crate) fn create(slots: usize, offer_slots: usize) -> Result<(Self, [Fd; 2])> {
        let descriptor_count = slots + offer_slots;
        let (descriptors, first) =
            create_segment("spinlane-descriptors", descriptor_count * size_of::<Descriptor>(), Access::Read)?;
        let (claims, second) = create_segment("spinlane-claims", activity_bytes(slots).end, Access::ReadWrite)?;
        let [descriptors, claims] = [descriptors, claims].map(AtomicMemory::shared);
        Ok((Self { descriptors, claims, slots, descriptor_count }, [first, second]))
    }

    pub(crate) fn join(descriptors: &Fd, claims: &Fd, slots: usize) -> Result<Self> {
        let len = rustix::fs::fstat(descriptors).map_or(0, |status| status.st_size as usize);
        let descriptor_count = (len / size_of::<Descriptor>()).min(MAX_OPERATIONS + INTERNAL_OPERATIONS).max(slots);
        let descriptors = join_segment(descriptors.as_fd(), descriptor_count * size_of::<Descriptor>(), Access::Read)?;
        // The first release has no activity bits.
        let join_claims = |len| join_segment(claims.as_fd(), len, Access::ReadWrite);
        let claims = join_claims(activity_bytes(slots).end).or_else(|_| join_claims(slots * size_of::<Claim>()))?;
        let [descriptors, claims] = [descriptors, claims].map(AtomicMemory::shared);
        Ok(Self { descriptors, claims, slots, descriptor_count })
    }

    /// For the copy of a table that lies on another host.
    pub(crate) fn private(slots: usize) -> Result<Self> {
        let descriptors = AtomicMemory::private(slots * size_of::<Descriptor>())?;
        Ok(Self {
            descriptors,
            claims: AtomicMemory::private(activity_bytes(slots).end)?,
            slots,
            descriptor_count: slots,
        })
    }

    /// None if the table's owner has none.
    #[inline]
    pub(crate) fn activity(&self) -> Option<&ActivityBits> {
        let bytes = activity_bytes(self.slots);
        (bytes.end <= self.claims.len()).then(|| &self.claims.view(bytes.start, 1)[0])
    }

    /// Whether a slot that a peer has named exists.
    #[inline]
    pub(crate) fn has_slot(&self, slot: u16) -> bool {
        usize::from(slot) < self.slots
    }

    /// The same for the slot of an offer, which may have no claim.
    pub(crate) fn has_descriptor(&self, slot: u16) -> bool {
        usize::from(slot) < self.descriptor_count
    }

    #[inline]
    pub(crate) fn descriptor(&self, slot: u16) -> &Descriptor {
        &self.descriptors.view(usize::from(slot) * size_of::<Descriptor>(), 1)[0]
    }

    #[inline]
    pub(crate) fn claim(&self, slot: u16) -> &Claim {
        &self.claims.view(usize::from(slot) * size_of::<Claim>(), 1)[0]
    }
}
