//! What a GPU and its driver can do, where that differs between machines.

use cudarc::driver::sys::{CUdevice, CUdevice_attribute};

use super::{Context, call};
use crate::error::Result;

/// Set to 0, it has every GPU behave as one that cannot pin read-only memory.
const READ_ONLY_PINNING_VARIABLE: &str = "SPINLANE_READ_ONLY_PINNING";

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Abilities {
    /// Whether it can pin a mapping that this process may only read, such as a peer's pool.
    pub(crate) pins_read_only: bool,
    /// Whether a NIC can be given its ordinary allocations.
    pub(crate) gpu_direct: bool,
    /// The same for shareable allocations, if they ask for it.
    pub(crate) gpu_direct_with_vmm: bool,
    /// Whether it exports its memory as a dma-buf, which lets a NIC do without `nvidia_peermem`.
    pub(crate) dma_buf: bool,
}

impl Abilities {
    pub(crate) fn of(ordinal: u32) -> Result<Self> {
        super::context::device_numbered(ordinal).map(Self::of_device)
    }

    pub(super) fn of_device(device: CUdevice) -> Self {
        use CUdevice_attribute::*;
        // A driver that does not know an attribute lacks the ability.
        let has = |attribute| attribute_of(device, attribute).is_ok_and(|value| value != 0);
        let may_pin_read_only = crate::sys::switch(READ_ONLY_PINNING_VARIABLE);
        Self {
            pins_read_only: may_pin_read_only && has(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED),
            gpu_direct: has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED),
            gpu_direct_with_vmm: has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
            dma_buf: has(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED),
        }
    }
}

fn attribute_of(device: CUdevice, attribute: CUdevice_attribute) -> Result<i32> {
    let mut value = 0;
    // SAFETY: whoever has a device has loaded the driver, which writes one integer.
    unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value)
}

impl Context {
    /// How many SMs the GPU has.
    pub(crate) fn multiprocessors(&self) -> Result<u32> {
        attribute_of(self.device, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
            .map(|count| count as u32)
    }
}
