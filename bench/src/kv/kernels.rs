//! The kernels that fill, check and copy a cache on a GPU, and CUDA IPC. They call the driver directly.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys;
use spinlane::{Buffer, Device};

use super::cache::{BLOCK_BYTES, PIECE_BYTES, Pairs, REGIONS};
use crate::blocks::cuda::enter;
use crate::relay::gpu::{Event, Stream, call};

const PTX: &str = concat!(include_str!("../../kernels/kv.ptx"), "\0");
const THREADS: usize = 256;
/// Each with the words that a thread copies.
const COPY_KERNELS: [(&CStr, usize); 6] =
    [(c"plain_2", 2), (c"plain_4", 4), (c"plain_8", 8), (c"streaming_2", 2), (c"streaming_4", 4), (c"streaming_8", 8)];
const COPY_THREADS: [usize; 3] = [128, 256, 512];
const COPY_WORD_BYTES: usize = 16;

/// One kernel that copies, and the size of its thread blocks.
#[derive(Clone, Copy)]
pub(super) struct CopyKernel {
    function: sys::CUfunction,
    name: &'static CStr,
    threads: usize,
    parts_per_piece: usize,
}

impl CopyKernel {
    pub(super) fn name(&self) -> String {
        format!("{}x{}", self.name.to_string_lossy(), self.threads)
    }
}

/// For caches of one size. The module lasts as long as the process.
pub(super) struct Kernels {
    /// First, so that it is idle when the buffers are freed.
    stream: Stream,
    event: Event,
    module: sys::CUmodule,
    block_count: u32,
    /// The pairs that were uploaded last, whose ids are all below `block_count`.
    pairs: Buffer,
    pair_count: Cell<usize>,
    is_wrong: Buffer,
}

impl Kernels {
    /// Also makes the GPU's context current on this thread.
    pub(super) fn load(ordinal: u32, block_count: usize) -> Result<Self> {
        let pairs = Buffer::zeroed(Device::Cuda(ordinal), block_count * size_of::<[u32; 2]>())?;
        let is_wrong = Buffer::zeroed(Device::Cuda(ordinal), size_of::<u32>())?;
        enter(ordinal)?;
        let mut module = null_mut();
        // SAFETY: the text ends with a zero, and the driver writes one handle.
        unsafe { call!(cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }?;
        let (stream, event, pair_count) = (Stream::new()?, Event::new()?, Cell::new(0));
        Ok(Self { stream, event, module, block_count: block_count as u32, pairs, pair_count, is_wrong })
    }

    fn function(&self, name: &CStr) -> Result<sys::CUfunction> {
        let mut function = null_mut();
        // SAFETY: the module is loaded, and the driver writes one handle.
        unsafe { call!(cuModuleGetFunction(&mut function, self.module, name.as_ptr())) }?;
        Ok(function)
    }

    /// Those that are worth trying. The floor is the quickest.
    pub(super) fn copy_kernels(&self) -> Result<Vec<CopyKernel>> {
        let mut kernels = Vec::new();
        for (name, words) in COPY_KERNELS {
            let function = self.function(name)?;
            kernels.extend(COPY_THREADS.map(|threads| CopyKernel {
                function,
                name,
                threads,
                parts_per_piece: PIECE_BYTES / (threads * words * COPY_WORD_BYTES),
            }));
        }
        kernels.retain(|kernel| kernel.parts_per_piece > 0);
        Ok(kernels)
    }

    /// Gives the GPU the pairs that the next kernels work on.
    pub(super) fn upload(&self, pairs: &Pairs) -> Result<()> {
        let ids: Vec<[u32; 2]> = pairs.from.iter().zip(&pairs.to).map(|(&from, &to)| [from, to]).collect();
        let len = size_of_val(&ids[..]);
        ensure!(len <= self.pairs.len() && ids.as_flattened().iter().all(|&id| id < self.block_count));
        self.pair_count.set(ids.len());
        // SAFETY: the ids fit, and outlive the copy.
        unsafe {
            call!(cuMemcpyHtoDAsync_v2(self.pairs.as_ptr() as u64, ids.as_ptr().cast(), len, self.stream.0))?;
            call!(cuStreamSynchronize(self.stream.0))
        }
    }

    /// # Safety
    /// A cache of the right size lies at this address.
    pub(super) unsafe fn fill(&self, mut cache: u64) -> Result<()> {
        let grid = [self.block_count as usize * BLOCK_BYTES / size_of::<u64>() / THREADS, 1, 1];
        // SAFETY: the kernel has this parameter, and the grid covers the cache.
        unsafe { self.run(self.function(c"fill")?, grid, THREADS, &mut [(&raw mut cache).cast()]) }
    }

    /// Whether the uploaded pairs' blocks hold the right bytes. Once they have not, the answer stays no.
    ///
    /// # Safety
    /// As for `fill`.
    pub(super) unsafe fn is_right(&self, cache: u64) -> Result<bool> {
        let (flag, mut is_wrong) = (self.is_wrong.as_ptr() as u64, 1_u32);
        // SAFETY: the kernel takes a cache and the flag, and `is_wrong` outlives the copy.
        unsafe {
            self.run_on_pairs(self.function(c"check")?, 1, THREADS, [cache, flag])?;
            call!(cuMemcpyDtoHAsync_v2((&raw mut is_wrong).cast(), flag, size_of::<u32>(), self.stream.0))?;
            call!(cuStreamSynchronize(self.stream.0))?;
        }
        Ok(is_wrong == 0)
    }

    /// Copies the uploaded pairs' blocks.
    ///
    /// # Safety
    /// Caches of the right size lie at both addresses.
    #[inline]
    pub(super) unsafe fn copy(&self, kernel: CopyKernel, to: u64, from: u64) -> Result<()> {
        // SAFETY: the kernel takes two caches, and its parts cover a piece exactly.
        unsafe { self.run_on_pairs(kernel.function, kernel.parts_per_piece, kernel.threads, [to, from]) }
    }

    /// # Safety
    /// The kernel takes these two addresses, the pairs and the count of blocks.
    #[inline]
    unsafe fn run_on_pairs(
        &self,
        function: sys::CUfunction,
        parts_per_piece: usize,
        threads: usize,
        [mut first, mut second]: [u64; 2],
    ) -> Result<()> {
        let (mut pairs, mut block_count) = (self.pairs.as_ptr() as u64, self.block_count);
        let mut parameters =
            [(&raw mut first).cast(), (&raw mut second).cast(), (&raw mut pairs).cast(), (&raw mut block_count).cast()];
        // SAFETY: the caller vouches for the kernel.
        unsafe { self.run(function, [parts_per_piece, self.pair_count.get(), REGIONS], threads, &mut parameters) }
    }

    /// Launches a kernel, and polls an event until it has ended.
    ///
    /// # Safety
    /// The kernel has these parameters, and with this grid touches only memory that it may.
    #[inline]
    unsafe fn run(
        &self,
        function: sys::CUfunction,
        grid: [usize; 3],
        threads: usize,
        parameters: &mut [*mut c_void],
    ) -> Result<()> {
        let ([x, y, z], parameters) = (grid.map(|size| size as u32), parameters.as_mut_ptr());
        // SAFETY: the caller vouches for it.
        unsafe {
            call!(cuLaunchKernel(function, x, y, z, threads as u32, 1, 1, 0, self.stream.0, parameters, null_mut()))
        }?;
        self.event.record(&self.stream)?;
        self.event.spin()
    }
}

/// The CUDA IPC handle of an allocation of `cudaMalloc`.
pub(super) fn export(address: u64) -> Result<Vec<u8>> {
    let mut handle = sys::CUipcMemHandle { reserved: [0; _] };
    // SAFETY: the driver writes one handle.
    unsafe { call!(cuIpcGetMemHandle(&mut handle, address)) }?;
    Ok(handle.reserved.map(|byte| byte.to_ne_bytes()[0]).into())
}

/// Another process's allocation.
pub(super) struct IpcMapping {
    pub(super) address: u64,
}

impl IpcMapping {
    pub(super) fn open(handle: &[u8]) -> Result<Self> {
        let bytes: [u8; 64] = handle.try_into().context("that is no CUDA IPC handle")?;
        let handle = sys::CUipcMemHandle { reserved: bytes.map(|byte| std::ffi::c_char::from_ne_bytes([byte])) };
        let (mut address, flags) = (0, sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32);
        // SAFETY: the driver writes one address.
        unsafe { call!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
        Ok(Self { address })
    }
}

impl Drop for IpcMapping {
    fn drop(&mut self) {
        // SAFETY: we opened it, and every kernel that read it was waited for.
        unsafe { sys::cuIpcCloseMemHandle(self.address) };
    }
}

/// How much of the current GPU's memory no process has.
pub(super) fn free_bytes() -> Result<usize> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: the driver writes two numbers.
    unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }?;
    Ok(free)
}
