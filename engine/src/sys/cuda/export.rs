//! Sharing GPU memory that the caller has allocated: by CUDA IPC if it is from `cudaMalloc`, and by
//! descriptor if it is mapped from `cuMemCreate`.

use std::ops::Range;

use cudarc::driver::sys::{self, CUipcMem_flags, CUpointer_attribute};

use super::{Context, Physical, call};
use crate::error::{Error, ErrorKind, Result};

/// Names an allocation of `cudaMalloc` to other processes, for as long as it is allocated.
pub(crate) type IpcHandle = [u8; 64];

pub(crate) enum Shareable {
    Ipc(IpcHandle),
    Physical(Physical),
}

impl Context {
    /// The allocation or the mapping that `address` lies in, and what shares it.
    pub(crate) fn shareable_at(&self, address: usize) -> Result<(Range<usize>, Shareable)> {
        let _entered = self.enter()?;
        let (mut attribute, mut has_ipc) = (CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, 0u32);
        // SAFETY: the attribute has at most 32 bits. The address is only looked up.
        unsafe { call!(cuPointerGetAttributes(1, &mut attribute, &mut (&raw mut has_ipc).cast(), address as u64)) }?;
        if has_ipc == 0 {
            return Ok((self.locate(address)?.1, Shareable::Physical(Physical::mapped_at(address)?)));
        }
        let (allocation, mut handle) = (self.reservation_around(address)?, sys::CUipcMemHandle { reserved: [0; 64] });
        // SAFETY: the driver writes one handle.
        unsafe { call!(cuIpcGetMemHandle(&mut handle, allocation.start as u64)) }?;
        Ok((allocation, Shareable::Ipc(handle.reserved.map(|byte| byte as _))))
    }
}

/// A mapping of another process's allocation. It keeps the memory, also once that process has died.
pub(crate) struct IpcMapping {
    context: &'static Context,
    address: u64,
}

impl IpcMapping {
    /// It fails in the process that made the handle.
    pub(crate) fn open(context: &'static Context, handle: IpcHandle, len: usize) -> Result<Self> {
        let _entered = context.enter()?;
        let (mut address, handle) = (0, sys::CUipcMemHandle { reserved: handle.map(|byte| byte as _) });
        let across_gpus = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the driver checks the handle and writes one address.
        unsafe { call!(cuIpcOpenMemHandle_v2(&mut address, handle, across_gpus)) }?;
        let mapping = Self { context, address };
        if context.reservation_around(mapping.address())?.end.saturating_sub(mapping.address()) < len {
            return Err(Error::fixed(ErrorKind::Protocol, "the peer's GPU memory is smaller than it has said"));
        }
        Ok(mapping)
    }

    pub(crate) fn address(&self) -> usize {
        self.address as usize
    }
}

impl Drop for IpcMapping {
    fn drop(&mut self) {
        // SAFETY: we opened this mapping.
        self.context.clean_up(|| unsafe { call!(cuIpcCloseMemHandle(self.address)) });
    }
}
