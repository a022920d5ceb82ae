//! Plain GPU memory, and host memory that the GPU can reach.

use std::ffi::c_void;

use cudarc::driver::sys;
use spinlane_ring::mapping::HostMapping;
use spinlane_ring::segment::Access;

use super::{Context, call};
use crate::error::{Error, Result};

/// An ordinary allocation.
pub(crate) struct DeviceMemory {
    context: &'static Context,
    address: u64,
}

impl DeviceMemory {
    pub(crate) fn new(context: &'static Context, len: usize) -> Result<Self> {
        let _entered = context.enter()?;
        let mut address = 0;
        // SAFETY: the driver writes one address.
        unsafe { call!(cuMemAlloc_v2(&mut address, len.max(1))) }
            .map_err(|error| cannot_allocate(context.ordinal, len, &error))?;
        Ok(Self { context, address })
    }

    pub(crate) fn address(&self) -> usize {
        self.address as usize
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: we own the allocation.
        self.context.clean_up(|| unsafe { call!(cuMemFree_v2(self.address)) });
    }
}

/// Keeps a range of host memory pinned for every GPU.
pub(crate) struct HostRegistration {
    context: &'static Context,
    address: usize,
}

impl HostRegistration {
    /// # Safety
    /// The range stays mapped until the registration drops.
    pub(crate) unsafe fn new(context: &'static Context, address: *mut u8, len: usize, access: Access) -> Result<Self> {
        let _entered = context.enter()?;
        let mut flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        if access == Access::Read {
            flags |= sys::CU_MEMHOSTREGISTER_READ_ONLY;
        }
        // SAFETY: the caller vouches for the range.
        unsafe { call!(cuMemHostRegister_v2(address.cast(), len, flags)) }
            .map_err(|error| Error::new(error.kind(), format!("cannot pin {len} bytes for the GPU: {error}")))?;
        Ok(Self { context, address: address as usize })
    }
}

impl Drop for HostRegistration {
    fn drop(&mut self) {
        // SAFETY: we registered this address.
        self.context.clean_up(|| unsafe { call!(cuMemHostUnregister(self.address as *mut c_void)) });
    }
}

impl Context {
    /// Waits for the work that is queued now, on every stream of this process.
    ///
    /// `cuCtxSynchronize` would invalidate any graph that is being captured, and the driver cannot be
    /// asked whether one is. Unpinning waits for the same work and leaves captures alone, so this pins
    /// a page and unpins it.
    pub(super) fn wait_for_queued_work(&'static self) -> Result<()> {
        let page = HostMapping::private(rustix::param::page_size())
            .map_err(|cause| Error::system("map a page to wait for the GPU with", cause))?;
        // SAFETY: the registration drops before the page.
        unsafe { HostRegistration::new(self, page.as_ptr(), page.len(), Access::ReadWrite) }.map(drop)
    }
}

pub(super) fn cannot_allocate(ordinal: u32, len: usize, cause: &Error) -> Error {
    Error::new(cause.kind(), format!("cannot allocate {len} bytes on cuda:{ordinal}: {cause}"))
}
