//! The part of the host program: its own streams and kernels, through the driver API.

use std::cell::Cell;
use std::ffi::CStr;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering};

use cudarc::driver::sys::{self, CUfunction, CUresult, CUstream, CUstream_flags, CUstreamCaptureMode};
use spinlane::{Buffer, Device, Stream};

use crate::{assert_payload, payload};

pub const GPU: Device = Device::Cuda(0);

/// A stall that is still shut after this long has held up something that it should not have.
const STALL_LIMIT_NS: u64 = 15_000_000_000;
const MAX_STALLS: usize = 1024;
const LOCATION: sys::CUmemLocation =
    sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: 0 };
const BY_DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// Calls the driver, and fails the test if that fails.
#[macro_export]
macro_rules! call_cuda {
    ($function:ident($($argument:expr),*)) => {
        assert_eq!(
            cudarc::driver::sys::$function($($argument),*),
            cudarc::driver::sys::CUresult::CUDA_SUCCESS,
            stringify!($function)
        )
    };
}
pub use call_cuda as cuda;

/// The primary context of [`GPU`], current on this thread, with the kernels loaded.
pub struct Gpu {
    stall: CUfunction,
    copy: CUfunction,
    /// Pinned words for the stalls still to come.
    flags: Cell<&'static [AtomicU32]>,
}

impl Gpu {
    pub fn start() -> Self {
        spinlane::gpus().expect("find a GPU");
        let (mut context, mut module, mut flags) = (null_mut(), null_mut(), null_mut());
        let ptx = concat!(include_str!("kernels.ptx"), "\0");
        // SAFETY: each call writes one handle, and the flags are zeroed and never freed.
        unsafe {
            cuda!(cuDevicePrimaryCtxRetain(&mut context, 0));
            cuda!(cuCtxSetCurrent(context));
            cuda!(cuModuleLoadData(&mut module, ptx.as_ptr().cast()));
            cuda!(cuMemHostAlloc(&mut flags, 4 * MAX_STALLS, sys::CU_MEMHOSTALLOC_DEVICEMAP));
            flags.cast::<u32>().write_bytes(0, MAX_STALLS);
            let kernel = |name: &CStr| {
                let mut function = null_mut();
                cuda!(cuModuleGetFunction(&mut function, module, name.as_ptr()));
                function
            };
            let flags = Cell::new(std::slice::from_raw_parts(flags.cast(), MAX_STALLS));
            Self { stall: kernel(c"stall"), copy: kernel(c"copy"), flags }
        }
    }

    /// A stream that ignores the null stream, as torch's do.
    pub fn stream(&self) -> HostStream<'_> {
        self.stream_with(CUstream_flags::CU_STREAM_NON_BLOCKING)
    }

    pub fn stream_with(&self, flags: CUstream_flags) -> HostStream<'_> {
        let mut raw = null_mut();
        // SAFETY: the driver writes one handle.
        unsafe { cuda!(cuStreamCreate(&mut raw, flags as u32)) };
        HostStream { gpu: self, raw }
    }

    pub fn null_stream(&self) -> HostStream<'_> {
        HostStream { gpu: self, raw: null_mut() }
    }

    /// Captures a copy kernel on a stream that any use of the null stream would disturb, calls `meanwhile`, and
    /// checks that the graph then works.
    pub fn capture(&self, meanwhile: impl FnOnce(Stream)) {
        const LEN: usize = 1000;
        let stream = self.stream_with(CUstream_flags::CU_STREAM_DEFAULT);
        let (from, to) = (filled(GPU, 7, LEN), Buffer::zeroed(GPU, LEN).unwrap());
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: the stream is live.
        unsafe { cuda!(cuStreamBeginCapture_v2(stream.raw, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)) };
        stream.copy(to.as_ptr(), from.as_ptr(), LEN);
        meanwhile(stream.handle());
        // SAFETY: each call takes the handle that the one before wrote, and the buffers outlive the launch.
        unsafe {
            cuda!(cuStreamEndCapture(stream.raw, &mut graph));
            cuda!(cuGraphInstantiateWithFlags(&mut executable, graph, 0));
            cuda!(cuGraphLaunch(executable, stream.raw));
        }
        stream.synchronize();
        assert_holds(&to, 7, LEN);
    }

    /// The descriptor of a new VMM allocation, as another library would hand it over.
    pub fn export_allocation(&self, len: usize) -> OwnedFd {
        let (handle, mut fd) = (create_allocation(len), -1);
        // SAFETY: the handle is live, and the descriptor that the driver writes is ours.
        unsafe {
            cuda!(cuMemExportToShareableHandle((&raw mut fd).cast(), handle, BY_DESCRIPTOR, 0));
            cuda!(cuMemRelease(handle));
            OwnedFd::from_raw_fd(fd)
        }
    }

    /// Maps `count` allocations of `len` bytes end to end, as torch's expandable segments do. They
    /// last as long as the process.
    pub fn map_allocations(&self, count: usize, len: usize) -> *mut u8 {
        let (mut start, flags) = (0, sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
        // SAFETY: each call works within the range that the first reserves.
        unsafe {
            cuda!(cuMemAddressReserve(&mut start, count * len, 0, 0, 0));
            for index in 0..count {
                cuda!(cuMemMap(start + (index * len) as u64, len, 0, create_allocation(len), 0));
            }
            cuda!(cuMemSetAccess(start, count * len, &sys::CUmemAccessDesc { location: LOCATION, flags }, 1));
        }
        start as *mut u8
    }
}

fn create_allocation(len: usize) -> sys::CUmemGenericAllocationHandle {
    let mut handle = 0;
    // SAFETY: zero is valid in every field, and the driver writes one handle.
    unsafe {
        let mut properties: sys::CUmemAllocationProp = std::mem::zeroed();
        properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        (properties.location, properties.requestedHandleTypes) = (LOCATION, BY_DESCRIPTOR);
        cuda!(cuMemCreate(&mut handle, len, &properties, 0));
    }
    handle
}

/// A stream of the host program. It lasts until it is destroyed, or else as long as the process.
#[derive(Clone, Copy)]
pub struct HostStream<'a> {
    gpu: &'a Gpu,
    pub raw: CUstream,
}

impl HostStream<'_> {
    pub fn handle(self) -> Stream {
        // SAFETY: the stream is in the primary context, and outlives its use.
        unsafe { Stream::from_raw(self.raw.cast()) }
    }

    /// Queues a kernel that runs until the stall is opened. Freeing GPU memory waits for it.
    pub fn stall(self) -> Stall {
        let (flag, rest) = self.gpu.flags.get().split_first().expect("a process has MAX_STALLS stalls");
        self.gpu.flags.set(rest);
        self.launch(self.gpu.stall, 1, [flag.as_ptr() as u64, STALL_LIMIT_NS]);
        Stall(flag)
    }

    /// Queues a kernel that copies. A bad address fails the next call, and harms no host memory.
    pub fn copy(self, to: *mut u8, from: *const u8, len: usize) {
        self.launch(self.gpu.copy, 1024, [to as u64, from as u64, len as u64]);
    }

    pub fn is_idle(self) -> bool {
        // SAFETY: the stream is live.
        let result = unsafe { sys::cuStreamQuery(self.raw) };
        assert!(matches!(result, CUresult::CUDA_SUCCESS | CUresult::CUDA_ERROR_NOT_READY), "{result:?}");
        result == CUresult::CUDA_SUCCESS
    }

    /// Gives its place among the driver's queues back. No copy of it may be used afterwards.
    pub fn destroy(self) {
        // SAFETY: the stream is live, and its queued work still runs.
        unsafe { cuda!(cuStreamDestroy_v2(self.raw)) };
    }

    pub fn synchronize(self) {
        // SAFETY: the stream is live.
        unsafe { cuda!(cuStreamSynchronize(self.raw)) };
    }

    fn launch<const N: usize>(self, kernel: CUfunction, threads: u32, mut arguments: [u64; N]) {
        let mut pointers = arguments.each_mut().map(|argument| std::ptr::from_mut(argument).cast());
        // SAFETY: every parameter of these kernels is 64 bits, and the driver copies them at once.
        unsafe {
            cuda!(cuLaunchKernel(kernel, 1, 1, 1, threads, 1, 1, 0, self.raw, pointers.as_mut_ptr(), null_mut()))
        };
    }
}

/// Holds up a stream, so that a test of ordering depends on no timing.
#[must_use]
pub struct Stall(&'static AtomicU32);

impl Stall {
    #[track_caller]
    pub fn open(self) {
        assert_eq!(self.0.swap(1, Ordering::SeqCst), 0, "something waited for the stalled stream");
    }
}

/// A buffer that holds `payload(seed, len)`.
pub fn filled(device: Device, seed: u64, len: usize) -> Buffer {
    refill(Buffer::zeroed(device, len).unwrap(), seed, len)
}

/// Makes `buffer` hold `payload(seed, len)`.
pub fn refill(mut buffer: Buffer, seed: u64, len: usize) -> Buffer {
    buffer.set_len(len).unwrap();
    buffer.write(0, &payload(seed, len)).unwrap();
    buffer
}

/// Checks that `buffer` starts with `payload(seed, len)`, waiting for no stream.
#[track_caller]
pub fn assert_holds(buffer: &Buffer, seed: u64, len: usize) {
    let mut bytes = vec![0; len];
    buffer.read(0, &mut bytes).unwrap();
    assert_payload(&bytes, seed, len);
}
