//! What a link on one host has of its peer's memory.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use spinlane_ring::parcel::Placement;

use crate::error::{Error, ErrorKind};
use crate::memory::{SharedMemory, Span, ValidSpan};
use crate::relay::limits::MAX_REGIONS;
use crate::relay::transport::location::Obstacle;
use crate::relay::wire::parcel_table::space;
use crate::sys::socket::WakeSocket;

/// A peer's region.
pub(crate) enum RegionState {
    Requested,
    /// An operation that reads it keeps a reference, since the owner may free it meanwhile.
    Mapped(Arc<SharedMemory>),
    /// The control thread keeps it, for as long as its owner is there and has it.
    Imported(Weak<SharedMemory>),
    Unreadable,
    /// There was no descriptor or memory to map it with. One read fails with this, and the next asks again.
    Shortage(Box<Error>),
}

pub(crate) struct ShmLink {
    /// The control thread's name for the link.
    pub(crate) connection: u64,
    pub(crate) wake_socket: WakeSocket,
    pub(crate) pool: SharedMemory,
    /// None if the peer has none, or this lane cannot read it. The control thread keeps it, as it does an import.
    pub(crate) device_pool: Option<(Span, Weak<SharedMemory>)>,
    pub(crate) regions: BTreeMap<u64, RegionState>,
}

impl ShmLink {
    /// Where a parcel's window lies in this process. A reader that uses it must be bound to the
    /// link, and must keep what [`region`](Self::region) gives for its space.
    #[inline]
    pub(crate) fn locate(&mut self, placement: Placement) -> Result<ValidSpan, Obstacle> {
        let memory = match placement.space {
            space::HOST_POOL => self.pool.span(),
            space::DEVICE_POOL => self.device_pool.as_ref().ok_or(Obstacle::Unreachable)?.0,
            space::FIRST_REGION => return Err(Obstacle::Unreachable),
            space => {
                let id = space.checked_sub(space::FIRST_REGION).ok_or(Obstacle::Malformed)?;
                match self.regions.get(&id) {
                    Some(RegionState::Mapped(region)) => region.span(),
                    _ => return Err(self.obstacle_to(id)),
                }
            }
        };
        let window = memory.part(placement.offset as usize, placement.window as usize).ok_or(Obstacle::Malformed)?;
        // SAFETY: a link outlives the operations that are bound to it, and those keep their regions.
        #[expect(unsafe_code)]
        Ok(unsafe { ValidSpan::new(window) })
    }

    /// One of the peer's exports, which stays mapped for as long as it is kept.
    pub(crate) fn export(&mut self, id: u64) -> Result<Arc<SharedMemory>, Obstacle> {
        match self.regions.get(&id) {
            Some(RegionState::Mapped(region)) => Ok(region.clone()),
            // The lane is about to hear that the owner, or the export, has gone.
            Some(RegionState::Imported(import)) => import.upgrade().ok_or(Obstacle::AwaitingRegion),
            _ => Err(self.obstacle_to(id)),
        }
    }

    /// Whether the control thread has yet to say what has become of an export.
    pub(crate) fn awaits(&self, id: u64) -> bool {
        match self.regions.get(&id) {
            Some(RegionState::Requested) => true,
            Some(RegionState::Imported(import)) => import.strong_count() == 0,
            state => state.is_none() && self.regions.len() >= 2 * MAX_REGIONS,
        }
    }

    /// Why a region cannot be read. One that is unknown counts as requested from here on.
    #[cold]
    fn obstacle_to(&mut self, id: u64) -> Obstacle {
        match self.regions.get(&id) {
            Some(RegionState::Requested) => Obstacle::AwaitingRegion,
            Some(RegionState::Shortage(cause)) => {
                let obstacle = Obstacle::Shortage(cause.clone());
                self.regions.remove(&id);
                obstacle
            }
            Some(_) => Obstacle::Unreachable,
            // Twice the owner's limit leaves room for regions that it has yet to report freed.
            None if self.regions.len() >= 2 * MAX_REGIONS => Obstacle::AwaitingRegion,
            None => {
                self.regions.insert(id, RegionState::Requested);
                Obstacle::UnmappedRegion { connection: self.connection, id }
            }
        }
    }

    /// What keeps a space mapped, if the link does not. It fails if that has gone with its owner.
    #[inline]
    pub(crate) fn region(&self, space: u64) -> Result<Option<Arc<SharedMemory>>, ErrorKind> {
        match (space, &self.device_pool) {
            (space::HOST_POOL, _) => Ok(None),
            (space::DEVICE_POOL, Some((_, pool))) => pool.upgrade().map(Some).ok_or(ErrorKind::PeerGone),
            _ => match self.regions.get(&space.wrapping_sub(space::FIRST_REGION)) {
                Some(RegionState::Mapped(region)) => Ok(Some(region.clone())),
                _ => Err(ErrorKind::PeerGone),
            },
        }
    }
}
