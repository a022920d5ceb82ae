//! How a link reaches its peer: through shared memory on one host, or over NIXL.
//!
//! Both give the forms the same rings and the same table of the peer's parcels. They differ in where
//! a parcel's bytes are found, in how those are read, and in how the reader knows afterwards that
//! they were the right ones. [`Transport`] has a call for each of those steps.

pub(crate) mod location;
pub(crate) mod nixl;
pub(crate) mod shm;

use spinlane_ring::parcel::{ParcelId, Placement};
use spinlane_ring::returns::{Return, Verdict};

use self::location::{Obstacle, ReadRequest, Window};
use self::nixl::link::NixlLink;
use self::shm::link::ShmLink;
use super::wire::link_segment::Rings;
use super::wire::parcel_table::ParcelTable;
use super::wire::record::Record;
use crate::error::ErrorKind;
use crate::kv::BlockCursor;
use crate::memory::Span;
use crate::ops::{NO_OP, Path};

pub(crate) enum Transport {
    Shm(Box<ShmLink>),
    Nixl(Box<NixlLink>),
}

/// What the transports do for the reader of a parcel.
impl Transport {
    /// Makes our view of the owner's table show a ticket's parcel, now or later.
    #[inline]
    pub(crate) fn follow_ticket(&mut self, parcels: &ParcelTable, id: ParcelId, whole_at: Option<Span>) {
        if let Self::Nixl(nixl) = self {
            nixl.follow_ticket(parcels, id, whole_at);
        }
    }

    /// Checks where the owner says that a parcel of `len` bytes lies, and chooses how to read it.
    #[inline]
    pub(crate) fn locate(
        &mut self,
        placement: Placement,
        len: usize,
        request: ReadRequest<'_>,
    ) -> Result<(Window, Path), Obstacle> {
        let owners_path = u32::try_from(placement.route).ok().and_then(Path::from_code).ok_or(Obstacle::Malformed)?;
        match self {
            Self::Shm(shm) => Ok((Window::Mapped(shm.locate(placement)?), owners_path)),
            Self::Nixl(nixl) => {
                nixl.locate(placement, len, request).map(|(window, path)| (Window::Remote(window), path))
            }
        }
    }

    /// Has a [remote](Window::Remote) window read, when the lane next has the agent.
    pub(crate) fn start_read(&mut self, op: u16, id: ParcelId, is_long: bool) {
        if let Self::Nixl(nixl) = self {
            nixl.start_read(op, id, is_long);
        }
    }

    /// Asks for no more of that window. What has been asked for may still land.
    #[inline]
    pub(crate) fn stop_read(&mut self, op: u16, has_bytes_left: bool) {
        if let Self::Nixl(nixl) = self {
            nixl.stop_read(op, has_bytes_left);
        }
    }

    /// Asks the owner whether a parcel was still open after it had been read, and returns it in the
    /// same step if a verdict is given. False means that there is no need to ask, since the owner's
    /// own table shows it.
    #[inline]
    pub(crate) fn confirm(&mut self, op: u16, id: ParcelId, verdict: Option<Verdict>) -> bool {
        let record = verdict.map_or(Record::Verify { id, op }, |verdict| Record::Return { id, verdict, op });
        self.nixl_mut().map(|nixl| nixl.send(&record)).is_some()
    }

    /// Tells the owner what became of a parcel. False means that it has left no room for that.
    #[inline]
    pub(crate) fn give_back(&mut self, rings: &mut Rings, id: ParcelId, verdict: Verdict) -> bool {
        match self {
            Self::Shm(_) => rings.returns_out.push(Return::new(id, verdict)).is_ok(),
            Self::Nixl(nixl) => {
                nixl.send(&Record::Return { id, verdict, op: NO_OP });
                true
            }
        }
    }
}

/// What they do for the owner.
impl Transport {
    /// Whether the peer can read a buffer where it lies, though the caller did not ask for that.
    #[inline]
    pub(crate) fn exposes(&self, buffer: Span) -> bool {
        self.nixl().is_some_and(|nixl| nixl.reaches(buffer, None))
    }

    /// Where to put the blocks that a reader has asked for: in a pool, or nowhere. The reader may
    /// insist on a path, and `fits_device_pool` says that both caches and the link allow that pool.
    pub(crate) fn path_of_blocks(
        &self,
        blocks: &BlockCursor,
        insisted: Option<Path>,
        fits_device_pool: bool,
    ) -> Result<Path, ErrorKind> {
        match (self, insisted) {
            // Gathering takes a kernel either way, so between GPUs a host slot would gain nothing.
            (Self::Shm(_), None | Some(Path::DeviceSlot)) if fits_device_pool => Ok(Path::DeviceSlot),
            (Self::Shm(_), None | Some(Path::HostSlot)) => Ok(Path::HostSlot),
            (Self::Nixl(nixl), _) if nixl.moves_in_place(blocks, insisted) => Ok(Path::InPlace),
            (Self::Nixl(_), None | Some(Path::NixlStaged)) => Ok(Path::HostSlot),
            _ => Err(ErrorKind::PathUnavailable),
        }
    }

    /// The path that the owner reports, for a parcel that it placed by `path` and this link read.
    #[inline]
    pub(crate) fn reported_path(&self, path: Path) -> Path {
        match self {
            Self::Shm(_) => path,
            Self::Nixl(_) if path == Path::InPlace => Path::Nixl,
            Self::Nixl(_) => Path::NixlStaged,
        }
    }

    /// Tells the reader to skip a frame, unless it has read it already.
    pub(crate) fn withdraw_frame(&mut self, rings: &Rings, frame: u8) {
        rings.frames_out.slot_at(frame.into()).withdraw();
        if let Self::Nixl(nixl) = self {
            nixl.send(&Record::Withdrawal { frame });
        }
    }
}

impl Transport {
    /// Wakes a peer whose doorbell is armed. A peer over NIXL has no doorbell, and never sleeps for long.
    #[cold]
    pub(crate) fn wake(&self) {
        if let Self::Shm(shm) = self {
            shm.wake_socket.ring();
        }
    }

    #[inline]
    pub(crate) fn shm(&self) -> Option<&ShmLink> {
        if let Self::Shm(shm) = self { Some(shm) } else { None }
    }

    pub(crate) fn shm_mut(&mut self) -> Option<&mut ShmLink> {
        if let Self::Shm(shm) = self { Some(shm) } else { None }
    }

    #[inline]
    pub(crate) fn nixl(&self) -> Option<&NixlLink> {
        if let Self::Nixl(nixl) = self { Some(nixl) } else { None }
    }

    #[inline]
    pub(crate) fn nixl_mut(&mut self) -> Option<&mut NixlLink> {
        if let Self::Nixl(nixl) = self { Some(nixl) } else { None }
    }

    /// # Panics
    /// Unless the link is over NIXL.
    pub(crate) fn expect_nixl(&mut self) -> &mut NixlLink {
        self.nixl_mut().expect("the link is over NIXL")
    }
}
