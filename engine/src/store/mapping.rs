//! One allocation in this process, at addresses that never change.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};

use spinlane_ring::fork::{Fd, Lineage};
use spinlane_ring::segment::Access;

use super::address_range::AddressRange;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Device, Region, SharedMemory, Span, checked_part, copy_now, reopen_read_only};
use crate::sys::cuda::Uuid;

/// A mapped allocation: writable for the writer, and read-only for a reader.
///
/// Its addresses are kept until it is dropped, through [`unmap`](super::Client::unmap) and
/// [`remap`](super::Client::remap). Its memory outlives the client, and the daemon too.
pub struct Mapping(pub(super) Arc<SharedMapping>);

/// What a [`Mapping`] and the buffers over it share. The client holds a weak reference, to remap it.
pub(super) struct SharedMapping {
    pub(super) span: Span,
    pub(super) device: Device,
    lineage: Lineage,
    state: RwLock<MappingState>,
}

pub(super) struct MappingState {
    addresses: AddressRange,
    /// None while nothing is mapped.
    access: Option<Access>,
    /// What the buffers over it share.
    region: Weak<Region>,
}

impl SharedMapping {
    pub(super) fn reserve(device: Device, len: usize, is_copy_on_write: bool) -> Result<Self> {
        let addresses = AddressRange::reserve(device, len, is_copy_on_write)?;
        let span = checked_part(addresses.span(), 0, len)?;
        let state = RwLock::new(MappingState { addresses, access: None, region: Weak::new() });
        Ok(Self { span, device, lineage: Lineage::current(), state })
    }

    /// Locks the state for a change. A forked child is refused, since there the lock may be held by a
    /// thread that does not exist.
    fn change(&self) -> Result<RwLockWriteGuard<'_, MappingState>> {
        super::check_process(self.lineage)?;
        Ok(self.state.write().unwrap_or_else(PoisonError::into_inner))
    }

    /// Keeps the memory mapped, if it is and allows `wanted`.
    pub(super) fn hold(&self, wanted: Access) -> Result<RwLockReadGuard<'_, MappingState>> {
        super::check_process(self.lineage)?;
        let state = self.state.read().unwrap_or_else(PoisonError::into_inner);
        match state.access {
            None => Err(Error::fixed(ErrorKind::Closed, "the allocation is unmapped; remap brings it back")),
            Some(Access::Read) if wanted == Access::ReadWrite => {
                Err(Error::fixed(ErrorKind::PermissionDenied, "a reader's mapping cannot be written"))
            }
            Some(_) => Ok(state),
        }
    }

    pub(super) fn is_mapped(&self) -> bool {
        self.hold(Access::Read).is_ok()
    }

    pub(super) fn map(&self, fd: BorrowedFd<'_>, access: Access) -> Result<()> {
        let mut state = self.change()?;
        state.addresses.map(fd, access)?;
        state.access = Some(access);
        Ok(())
    }

    /// Only the client makes a first buffer, so the answer holds until the client's next call.
    pub(super) fn check_no_buffers(&self) -> Result<()> {
        if self.change()?.region.strong_count() == 0 {
            return Ok(());
        }
        Err(Error::invalid("a buffer over the store's memory is alive or in flight; free it first"))
    }

    pub(super) fn unmap(&self) -> Result<()> {
        self.check_no_buffers()?;
        let mut state = self.change()?;
        if state.access.is_some() {
            state.addresses.unmap()?;
            state.access = None;
        }
        Ok(())
    }

    /// The region through which the relay lends this memory. It holds a descriptor, so it is made only
    /// when a buffer needs it.
    pub(super) fn region(
        self: &Arc<Self>,
        gpu: Option<Uuid>,
        export: impl FnOnce() -> Result<Fd>,
    ) -> Result<Arc<Region>> {
        let state = self.hold(Access::Read)?;
        if let Some(region) = state.region.upgrade() {
            return Ok(region);
        }
        let is_unsealed = gpu.is_none() && state.access == Some(Access::ReadWrite);
        drop(state);
        let fd = if is_unsealed { reopen_read_only(&export()?)? } else { export()? };
        let region = Arc::new(Region::new(SharedMemory::Kept { span: self.span, _keeper: self.clone() }, fd, gpu));
        self.change()?.region = Arc::downgrade(&region);
        Ok(region)
    }
}

#[expect(clippy::len_without_is_empty, reason = "no allocation is empty")]
impl Mapping {
    /// The first byte: a device pointer for GPU memory.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.span.address as *mut u8
    }

    /// The allocation's aligned size.
    pub fn len(&self) -> usize {
        self.0.span.len
    }

    /// Where the bytes lie.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// Whether there is memory at its addresses now.
    pub fn is_mapped(&self) -> bool {
        self.0.is_mapped()
    }

    /// Copies `bytes` in at `offset`, and waits. For a GPU this is a convenience, not a fast path.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (_held, to) = (self.0.hold(Access::ReadWrite)?, checked_part(self.0.span, offset, bytes.len())?);
        // SAFETY: the range is mapped and writable while it is held, and `bytes` is borrowed.
        unsafe { copy_now(self.device(), to.address, bytes.as_ptr() as usize, bytes.len()) }
    }

    /// Fills `bytes` from `offset` on, and waits. For a GPU this is a convenience, not a fast path.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (_held, from) = (self.0.hold(Access::Read)?, checked_part(self.0.span, offset, bytes.len())?);
        // SAFETY: the range is mapped while it is held, and `bytes` is borrowed.
        unsafe { copy_now(self.device(), bytes.as_mut_ptr() as usize, from.address, bytes.len()) }
    }
}

impl fmt::Debug for Mapping {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Mapping").field(&self.as_ptr()).field(&self.len()).field(&self.device()).finish()
    }
}
