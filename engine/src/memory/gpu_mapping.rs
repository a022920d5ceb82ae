//! A mapping of shareable GPU memory that any thread may drop at any time.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use crate::error::{ErrorKind, Result};
use crate::sys::cpu::CpuMask;
use crate::sys::cuda::VirtualMemory;
use crate::threads::Reaper;

/// Unmapping waits for queued kernels, which may still use the memory, so a drop leaves it to the reaper.
pub(crate) struct GpuMapping(ManuallyDrop<VirtualMemory>);

impl From<VirtualMemory> for GpuMapping {
    fn from(memory: VirtualMemory) -> Self {
        Self(ManuallyDrop::new(memory))
    }
}

impl Deref for GpuMapping {
    type Target = VirtualMemory;

    fn deref(&self) -> &VirtualMemory {
        &self.0
    }
}

impl DerefMut for GpuMapping {
    fn deref_mut(&mut self) -> &mut VirtualMemory {
        &mut self.0
    }
}

impl Drop for GpuMapping {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let memory = unsafe { ManuallyDrop::take(&mut self.0) };
        // Where no thread can be started, this one waits.
        if memory.may_wait()
            && !Reaper::is_current_thread()
            && let Ok(reaper) = Reaper::get(&CpuMask::current())
        {
            // The last handle waits for the reaper's thread, so one travels with the memory.
            reaper.free((memory, reaper.clone()));
        }
    }
}

/// Allocates GPU memory. If there is too little, it waits for what has been dropped, and tries again.
pub(super) fn allocate_on_gpu<T>(allocate: impl Fn() -> Result<T>) -> Result<T> {
    allocate().or_else(|error| match error.kind() {
        ErrorKind::OutOfMemory => {
            Reaper::get(&CpuMask::current()).map(|reaper| reaper.flush()).and_then(|()| allocate())
        }
        _ => Err(error),
    })
}
