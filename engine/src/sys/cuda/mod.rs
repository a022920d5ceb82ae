//! The CUDA driver API, loaded at run time.

mod abilities;
mod context;
mod copy;
mod export;
mod kernel;
mod memory;
mod mempool;
mod stream;
mod vmm;

pub use context::{GpuInfo, gpus};
pub use stream::Stream;

pub(crate) use abilities::Abilities;
pub(crate) use context::{Context, MAX_GPUS, Uuid, can_read};
#[cfg(feature = "nixl")]
pub(crate) use context::{Entered, driver_major_version};
pub(crate) use copy::{CopyList, Residence, has_batched_copy};
pub(crate) use export::{IpcHandle, IpcMapping, Shareable};
pub(crate) use kernel::Kernel;
pub(crate) use memory::{DeviceMemory, HostRegistration};
pub(crate) use mempool::MemoryPool;
pub(crate) use stream::{CudaEvent, OwnedStream};
pub(crate) use vmm::{PartedMapping, Physical, PhysicalAllocator, VirtualMemory};

use cudarc::driver::sys::CUresult;

use crate::error::{Error, ErrorKind, Result};

/// Calls the driver, turning a failure into an error that names the function.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::sys::cuda::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
use call;

#[inline]
fn check(function: &str, result: CUresult) -> Result<()> {
    let kind = match result {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        _ => ErrorKind::Cuda,
    };
    Err(Error::new(kind, format!("{function} failed with {}", name_of(result))))
}

/// The driver names it, since a newer one has codes that the bindings lack.
#[cold]
fn name_of(result: CUresult) -> String {
    let mut name = std::ptr::null();
    // SAFETY: the driver writes a static C string, or null.
    unsafe {
        cudarc::driver::sys::cuGetErrorName(result, &mut name);
        if name.is_null() {
            format!("the code {}", result as u32)
        } else {
            std::ffi::CStr::from_ptr(name).to_string_lossy().into()
        }
    }
}
