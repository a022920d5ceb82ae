//! Kernels, loaded from PTX.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys;

use super::{Context, Stream, call};
use crate::error::Result;

/// A kernel whose module stays loaded for the life of the process.
pub(crate) struct Kernel {
    context: &'static Context,
    function: sys::CUfunction,
}

// SAFETY: a kernel may be launched from any thread, and from several at once.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Kernel {
    /// Compiles `ptx`, which ends with a NUL, and finds its kernels.
    pub(crate) fn load<const N: usize>(context: &'static Context, ptx: &str, names: [&CStr; N]) -> Result<[Self; N]> {
        assert!(ptx.ends_with('\0'));
        let _entered = context.enter()?;
        let (mut module, mut functions) = (null_mut(), [null_mut(); N]);
        // SAFETY: the texts end with NULs, and the driver writes one handle in each call.
        unsafe {
            call!(cuModuleLoadData(&mut module, ptx.as_ptr().cast()))?;
            for (function, name) in functions.iter_mut().zip(names) {
                call!(cuModuleGetFunction(function, module, name.as_ptr()))?;
            }
        }
        Ok(functions.map(|function| Self { context, function }))
    }

    /// # Safety
    /// `parameters` point to the kernel's parameters, with which it is safe to run.
    pub(crate) unsafe fn launch(
        &self,
        stream: Stream,
        blocks: u32,
        threads: u32,
        parameters: &mut [*const c_void],
    ) -> Result<()> {
        let _entered = self.context.enter()?;
        let parameters = parameters.as_mut_ptr().cast();
        // SAFETY: the caller vouches for the parameters.
        unsafe {
            call!(cuLaunchKernel(
                self.function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream.handle(),
                parameters,
                null_mut()
            ))
        }
    }
}
