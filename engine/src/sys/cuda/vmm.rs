//! CUDA's virtual memory management: physical memory that processes share by descriptor, and the
//! addresses that it is mapped at.

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use cudarc::driver::sys::{self, CUdevice, CUmemAccess_flags, CUmemAllocationHandleType, CUmemGenericAllocationHandle};
use spinlane_ring::fork::{Fd, Lineage};
use spinlane_ring::segment::Access;

use super::context::device_numbered;
use super::memory::cannot_allocate;
use super::{Abilities, Context, call};
use crate::error::{Error, Result};

const BY_DESCRIPTOR: CUmemAllocationHandleType = CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

pub(super) fn location(device: CUdevice) -> sys::CUmemLocation {
    sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device }
}

/// Makes shareable memory on one GPU. It needs no context, which would itself take hundreds of
/// megabytes there.
#[derive(Clone, Copy)]
pub(crate) struct PhysicalAllocator {
    device: CUdevice,
    ordinal: u32,
    is_for_nics: bool,
}

impl PhysicalAllocator {
    pub(crate) fn new(ordinal: u32) -> Result<Self> {
        let device = device_numbered(ordinal)?;
        Ok(Self { device, ordinal, is_for_nics: Abilities::of_device(device).gpu_direct_with_vmm })
    }

    fn of(context: &Context) -> Self {
        Self { device: context.device, ordinal: context.ordinal, is_for_nics: context.abilities.gpu_direct_with_vmm }
    }

    fn properties(self) -> sys::CUmemAllocationProp {
        // SAFETY: zero is a valid value of every field.
        let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
        properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.requestedHandleTypes = BY_DESCRIPTOR;
        properties.location = location(self.device);
        // Without this, no NIC can register the memory.
        properties.allocFlags.gpuDirectRDMACapable = self.is_for_nics.into();
        properties
    }

    /// What every size is a multiple of.
    pub(crate) fn granularity(self) -> Result<usize> {
        let mut granularity = 0;
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: the driver reads the properties and writes one size.
        unsafe { call!(cuMemGetAllocationGranularity(&mut granularity, &self.properties(), minimum)) }?;
        Ok(granularity)
    }

    fn round_up(self, len: usize) -> Result<usize> {
        len.max(1).checked_next_multiple_of(self.granularity()?).ok_or_else(|| Error::invalid("the size is too large"))
    }

    /// Allocates a multiple of the granularity, with any contents.
    pub(crate) fn allocate(self, len: usize) -> Result<Physical> {
        let mut handle = 0;
        // SAFETY: the driver reads the properties and writes one handle.
        unsafe { call!(cuMemCreate(&mut handle, len, &self.properties(), 0)) }
            .map_err(|error| cannot_allocate(self.ordinal, len, &error))?;
        Ok(Physical { handle, lineage: Lineage::current() })
    }
}

/// A reference to physical GPU memory. Mappings and descriptors hold references of their own.
pub(crate) struct Physical {
    handle: CUmemGenericAllocationHandle,
    lineage: Lineage,
}

impl Physical {
    fn import(fd: BorrowedFd<'_>) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the driver checks the descriptor and writes one handle.
        unsafe { call!(cuMemImportFromShareableHandle(&mut handle, fd.as_raw_fd() as *mut c_void, BY_DESCRIPTOR)) }?;
        Ok(Self { handle, lineage: Lineage::current() })
    }

    /// The memory that is mapped at `address`, if it can be exported.
    pub(super) fn mapped_at(address: usize) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the driver looks the address up, and writes one handle.
        unsafe { call!(cuMemRetainAllocationHandle(&mut handle, address as *mut c_void)) }
            .map_err(|_| Error::invalid("its GPU memory is from neither cudaMalloc nor cuMemCreate"))?;
        let physical = Self { handle, lineage: Lineage::current() };
        // SAFETY: zero is a valid value of every field, and the driver writes one set of them.
        let properties = unsafe {
            let mut properties: sys::CUmemAllocationProp = std::mem::zeroed();
            call!(cuMemGetAllocationPropertiesFromHandle(&mut properties, handle)).map(|()| properties)
        }?;
        if properties.requestedHandleTypes.0 & BY_DESCRIPTOR.0 == 0 {
            return Err(Error::invalid(
                "its GPU memory was made by cuMemCreate without CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR",
            ));
        }
        Ok(physical)
    }

    pub(crate) fn export(&self) -> Result<OwnedFd> {
        let mut raw_fd = -1;
        // SAFETY: the driver writes one descriptor, which is then ours.
        let fd = unsafe {
            call!(cuMemExportToShareableHandle((&raw mut raw_fd).cast(), self.handle, BY_DESCRIPTOR, 0))?;
            OwnedFd::from_raw_fd(raw_fd)
        };
        rustix::io::fcntl_setfd(&fd, rustix::io::FdFlags::CLOEXEC)
            .map_err(|cause| Error::system("export GPU memory", cause))?;
        Ok(fd)
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        if !self.lineage.is_inherited() {
            // SAFETY: we own this reference.
            unsafe { sys::cuMemRelease(self.handle) };
        }
    }
}

/// A range of a GPU's addresses, and the memory that is mapped there, if any.
pub(crate) struct VirtualMemory {
    context: &'static Context,
    address: u64,
    len: usize,
    is_mapped: bool,
}

impl VirtualMemory {
    /// Reserves `len` addresses, rounded up to the granularity.
    pub(crate) fn reserve(context: &'static Context, len: usize) -> Result<Self> {
        let _entered = context.enter()?;
        let len = PhysicalAllocator::of(context).round_up(len)?;
        let mut address = 0;
        // SAFETY: the driver writes one address.
        unsafe { call!(cuMemAddressReserve(&mut address, len, 0, 0, 0)) }?;
        Ok(Self { context, address, len, is_mapped: false })
    }

    /// Allocates and maps at least `len` bytes, with any contents.
    pub(crate) fn create(context: &'static Context, len: usize) -> Result<(Self, Fd)> {
        let _entered = context.enter()?;
        let allocator = PhysicalAllocator::of(context);
        let physical = allocator.allocate(allocator.round_up(len)?)?;
        let mut memory = Self::reserve(context, len)?;
        memory.map_physical(&physical, Access::ReadWrite)?;
        Ok((memory, physical.export()?.into()))
    }

    /// Maps an allocation whose size is `len` rounded up to the granularity.
    pub(crate) fn import(context: &'static Context, fd: BorrowedFd<'_>, len: usize, access: Access) -> Result<Self> {
        let mut memory = Self::reserve(context, len)?;
        memory.map(fd, access)?;
        Ok(memory)
    }

    /// Maps an allocation of the range's size into the vacant range.
    pub(crate) fn map(&mut self, fd: BorrowedFd<'_>, access: Access) -> Result<()> {
        let _entered = self.context.enter()?;
        self.map_physical(&Physical::import(fd)?, access)
    }

    fn map_physical(&mut self, physical: &Physical, access: Access) -> Result<()> {
        let flags = match access {
            Access::Read => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ,
            Access::ReadWrite => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let rights = sys::CUmemAccessDesc { location: location(self.context.device), flags };
        // SAFETY: the range is ours, and the driver refuses one that is mapped already.
        unsafe { call!(cuMemMap(self.address, self.len, 0, physical.handle, 0)) }?;
        self.is_mapped = true;
        // SAFETY: the driver reads one description.
        unsafe { call!(cuMemSetAccess(self.address, self.len, &rights, 1)) }.inspect_err(|_| drop(self.unmap()))
    }

    /// Lets go of the memory, and keeps the addresses. It first waits for the work that this process
    /// has queued: `cuMemUnmap` does not, and a kernel that touches a vacant address breaks the context.
    pub(crate) fn unmap(&mut self) -> Result<()> {
        if self.is_mapped {
            self.context.wait_for_queued_work()?;
            let _entered = self.context.enter()?;
            // SAFETY: we own the mapping.
            unsafe { call!(cuMemUnmap(self.address, self.len)) }?;
            self.is_mapped = false;
        }
        Ok(())
    }

    /// Whether unmapping or dropping it may wait for kernels.
    pub(crate) fn may_wait(&self) -> bool {
        self.is_mapped && !self.context.is_inherited()
    }

    pub(crate) fn address(&self) -> usize {
        self.address as usize
    }

    /// The size after rounding.
    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

impl Drop for VirtualMemory {
    fn drop(&mut self) {
        self.context.clean_up(|| {
            self.unmap()?;
            // SAFETY: we own the addresses.
            unsafe { call!(cuMemAddressFree(self.address, self.len)) }
        });
    }
}

/// A range of addresses that another process's allocations are mapped into, end to end and for reading.
pub(crate) struct PartedMapping {
    /// Vacant as far as it knows itself, so it only frees the addresses.
    reserved: VirtualMemory,
    /// The end of each part, from the start of the range.
    ends: Vec<usize>,
}

impl PartedMapping {
    pub(crate) fn reserve(context: &'static Context, len: usize) -> Result<Self> {
        VirtualMemory::reserve(context, len).map(|reserved| Self { reserved, ends: Vec::new() })
    }

    pub(crate) fn mapped(&self) -> Range<usize> {
        self.reserved.address()..self.reserved.address() + self.ends.last().unwrap_or(&0)
    }

    pub(crate) fn map_next(&mut self, fd: BorrowedFd<'_>, len: usize) -> Result<()> {
        let (context, mapped) = (self.reserved.context, self.mapped());
        if len > self.reserved.len - mapped.len() {
            return Err(Error::invalid("the parts of the memory are longer than its whole"));
        }
        let (_entered, physical) = (context.enter()?, Physical::import(fd)?);
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ;
        // SAFETY: the addresses are ours and vacant, and the driver reads one description.
        unsafe {
            call!(cuMemMap(mapped.end as u64, len, 0, physical.handle, 0))?;
            self.ends.push(mapped.len() + len);
            call!(cuMemSetAccess(
                mapped.end as u64,
                len,
                &sys::CUmemAccessDesc { location: location(context.device), flags },
                1
            ))
        }
    }
}

/// Its user has waited for the kernels that read it.
impl Drop for PartedMapping {
    fn drop(&mut self) {
        let starts = std::iter::once(&0).chain(&self.ends);
        for (start, end) in starts.zip(&self.ends) {
            // SAFETY: we own the mapping.
            let unmap = || unsafe { call!(cuMemUnmap(self.reserved.address + *start as u64, end - start)) };
            self.reserved.context.clean_up(unmap);
        }
    }
}
