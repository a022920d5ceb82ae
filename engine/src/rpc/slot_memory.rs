//! A connection's private memory: one slot for each call in flight.

use std::ptr::null_mut;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use spinlane_ring::fork::{Lineage, NoFork};

use crate::error::{Error, Result};
use crate::sys::cuda::{Context, HostRegistration};
use crate::sys::verbs::{Domain, Local, Registration, Writer};

const CACHE_LINE_BYTES: usize = 64;

/// Zeroed pages that take memory only once they are touched or pinned. A forked child does not get them.
struct Mapping {
    address: usize,
    len: usize,
    lineage: Lineage,
}

impl Mapping {
    fn new(len: usize) -> Result<Self> {
        let (lineage, _until_advised) = (Lineage::current(), NoFork::enter());
        let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        let failed = |cause| Error::system(format_args!("map {len} bytes for a connection's calls"), cause);
        // SAFETY: the kernel picks a free range, and the advice changes none of its contents.
        unsafe {
            let start = mm::mmap_anonymous(null_mut(), len, protection, flags).map_err(failed)?;
            let mapping = Self { address: start as usize, len, lineage };
            mm::madvise(start, len, Advice::LinuxDontFork).map_err(failed)?;
            Ok(mapping)
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.lineage.is_inherited() {
            // SAFETY: the range is ours, so this cannot fail, and its users have dropped before it.
            let _ = unsafe { mm::munmap(self.address as *mut _, self.len) };
        }
    }
}

/// Each slot is a prefix, for what precedes a message on the wire, and then a body.
pub(super) struct Area {
    registration: Option<Registration>,
    _pinned: Option<HostRegistration>,
    mapping: Mapping,
    prefix_bytes: usize,
    stride: usize,
}

impl Area {
    pub(super) fn new(slots: u32, prefix_bytes: usize, body_bytes: u32) -> Result<Self> {
        debug_assert!(prefix_bytes.is_multiple_of(CACHE_LINE_BYTES));
        let stride = (prefix_bytes + body_bytes as usize).next_multiple_of(CACHE_LINE_BYTES);
        let mapping = Mapping::new(slots as usize * stride)?;
        Ok(Self { registration: None, _pinned: None, mapping, prefix_bytes, stride })
    }

    /// Lets a NIC reach it, if there is one.
    pub(super) fn registered(mut self, domain: Option<&Domain>, writer: Writer) -> Result<Self> {
        // SAFETY: the mapping drops after the registration.
        let register = |domain: &Domain| unsafe { domain.register(self.mapping.address, self.mapping.len, writer) };
        self.registration = domain.map(register).transpose()?;
        Ok(self)
    }

    /// Lets a GPU's copy engines reach it, if there is one.
    pub(super) fn pinned(mut self, gpu: Option<&'static Context>) -> Result<Self> {
        let (start, access) = (self.mapping.address as *mut u8, spinlane_ring::segment::Access::ReadWrite);
        // SAFETY: the mapping drops after the registration.
        let pin = |context| unsafe { HostRegistration::new(context, start, self.mapping.len, access) };
        self._pinned = gpu.map(pin).transpose()?;
        Ok(self)
    }

    #[inline(always)]
    pub(super) fn prefix(&self, slot: usize) -> usize {
        assert!((slot + 1) * self.stride <= self.mapping.len);
        self.mapping.address + slot * self.stride
    }

    #[inline(always)]
    pub(super) fn body(&self, slot: usize) -> usize {
        self.prefix(slot) + self.prefix_bytes
    }

    /// Bytes of the area as our NIC names them.
    #[inline(always)]
    pub(super) fn local(&self, address: usize, len: usize) -> Local {
        Local { address, len: len as u32, key: self.registration.as_ref().map_or(0, Registration::local_key) }
    }

    #[inline(always)]
    pub(super) fn remote_key(&self) -> u32 {
        self.registration.as_ref().map_or(0, Registration::remote_key)
    }
}
