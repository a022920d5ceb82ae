//! A connection's private memory: one slot for each call in flight.

use std::ops::Range;

use spinlane_ring::segment::Access;
use spinlane_ring::sync::LINE_BYTES;

use crate::error::{Error, Result};
use crate::memory::HostMapping;
use crate::sys::cuda::{Context, HostRegistration};
use crate::sys::verbs::{Domain, RegisteredBytes, Registration, Writer};

/// Each slot is a prefix, for what precedes a message on the wire, and then a body. Offsets count from
/// the start of a slot's prefix, and one that lies outside the slot panics.
pub(super) struct SlotMemory {
    /// Fields drop in their order, so the NIC and the GPU let go before the memory is unmapped.
    registration: Option<Registration>,
    _pinned: Option<HostRegistration>,
    mapping: HostMapping,
    prefix_bytes: usize,
    stride: usize,
}

impl SlotMemory {
    pub(super) fn new(slots: u32, prefix_bytes: usize, body_bytes: u32) -> Result<Self> {
        debug_assert!(prefix_bytes.is_multiple_of(LINE_BYTES));
        let stride = (prefix_bytes + body_bytes as usize).next_multiple_of(LINE_BYTES);
        let len = slots as usize * stride;
        let mapping = HostMapping::private(len)
            .map_err(|cause| Error::system(format_args!("map {len} bytes for a connection's calls"), cause))?;
        Ok(Self { registration: None, _pinned: None, mapping, prefix_bytes, stride })
    }

    /// Lets a NIC reach it, if there is one.
    pub(super) fn registered(mut self, domain: Option<&Domain>, writer: Writer) -> Result<Self> {
        let (address, len) = (self.mapping.as_ptr() as usize, self.mapping.len());
        // SAFETY: the mapping drops after the registration.
        self.registration = domain.map(|domain| unsafe { domain.register(address, len, writer) }).transpose()?;
        Ok(self)
    }

    /// Lets a GPU's copy engines reach it, if there is one.
    pub(super) fn pinned(mut self, gpu: Option<&'static Context>) -> Result<Self> {
        let (start, len) = (self.mapping.as_ptr(), self.mapping.len());
        // SAFETY: the mapping drops after the registration.
        let pin = |context| unsafe { HostRegistration::new(context, start, len, Access::ReadWrite) };
        self._pinned = gpu.map(pin).transpose()?;
        Ok(self)
    }

    /// The offsets of the first `len` bytes of a body.
    #[inline]
    pub(super) fn body(&self, len: usize) -> Range<usize> {
        self.prefix_bytes..self.prefix_bytes + len
    }

    #[inline]
    pub(super) fn address(&self, slot: usize, offsets: Range<usize>) -> usize {
        let is_in_slot = offsets.start <= offsets.end && offsets.end <= self.stride;
        assert!(is_in_slot && (slot + 1) * self.stride <= self.mapping.len());
        self.mapping.as_ptr() as usize + slot * self.stride + offsets.start
    }

    /// # Safety
    /// No thread or device writes these bytes while the slice is used, and the process has not forked.
    #[inline]
    pub(super) unsafe fn bytes(&self, slot: usize, offsets: Range<usize>) -> &[u8] {
        // SAFETY: `address` has checked the bounds, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts(self.address(slot, offsets.clone()) as *const u8, offsets.len()) }
    }

    /// # Safety
    /// As for [`bytes`](Self::bytes), and no other slice of them is in use.
    #[inline]
    #[expect(clippy::mut_from_ref, reason = "a slot's owner follows its call, not a borrow")]
    pub(super) unsafe fn bytes_mut(&self, slot: usize, offsets: Range<usize>) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.address(slot, offsets.clone()) as *mut u8, offsets.len()) }
    }

    /// Bytes of a slot as our NIC names them.
    #[inline]
    pub(super) fn for_nic(&self, slot: usize, offsets: Range<usize>) -> RegisteredBytes {
        let key = self.registration.as_ref().map_or(0, Registration::local_key);
        RegisteredBytes { len: offsets.len() as u32, address: self.address(slot, offsets), key }
    }

    #[inline]
    pub(super) fn remote_key(&self) -> u32 {
        self.registration.as_ref().map_or(0, Registration::remote_key)
    }
}
