//! How to run one operation.

use std::ffi::c_void;
use std::time::Duration;

use spinlane::{Options, Path, Stream};

use crate::argument::{Growable, unknown_value};
use crate::guard::{Failure, Result};

/// How a message travels: an `SPL_PATH_` constant.
pub type spl_path = u32;

/// In options, whichever path suits the message. In an event, none was decided.
pub const SPL_PATH_ANY: spl_path = 0;
/// Inside the channel's ring.
pub const SPL_PATH_INLINE: spl_path = 1;
/// Through the sender's pool of host memory, which is pinned when a GPU takes part.
pub const SPL_PATH_HOST_SLOT: spl_path = 2;
/// Through the sender's pool of GPU memory.
pub const SPL_PATH_DEVICE_SLOT: spl_path = 3;
/// Read where the sender's memory lies.
pub const SPL_PATH_IN_PLACE: spl_path = 4;
/// By the GPU's copy engines, which take no SM.
pub const SPL_PATH_COPY_ENGINE: spl_path = 5;
/// By the gather kernel.
pub const SPL_PATH_KERNEL: spl_path = 6;
/// By the CPU, within host memory.
pub const SPL_PATH_CPU: spl_path = 7;
/// Between plain host memory and the GPU, through pinned buffers.
pub const SPL_PATH_STAGED: spl_path = 8;
/// By NIXL, straight from or into this side's registered memory.
pub const SPL_PATH_NIXL: spl_path = 9;
/// By NIXL, with a copy on this side: through a pool or a staging buffer.
pub const SPL_PATH_NIXL_STAGED: spl_path = 10;
/// A call over TCP. One over shared memory takes `SPL_PATH_HOST_SLOT`.
pub const SPL_PATH_RPC_TCP: spl_path = 11;
/// A call over RDMA whose reply is written straight into its ranges.
pub const SPL_PATH_RPC_RDMA: spl_path = 12;
/// A call over RDMA whose reply is copied to ranges that are not registered, or on a GPU.
pub const SPL_PATH_RPC_RDMA_STAGED: spl_path = 13;
/// A pull that copies straight out of the owner's cache. Since ABI 2.
pub const SPL_PATH_DIRECT: spl_path = 14;

/// Lets every other block copy or pull overtake this one, as an offload should.
pub const SPL_OPTION_BACKGROUND: u32 = 1;
/// Has a connect try once, and fail with `SPL_ERROR_UNREACHABLE` if nothing listens. Since ABI 2.
pub const SPL_OPTION_CONNECT_ONCE: u32 = 2;

/// A CUDA stream, made by `spl_stream_of`. All zeros means no stream, which is not the null stream.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_stream {
    /// A `CUstream` or `cudaStream_t`.
    pub handle: *mut c_void,
    /// 1 if there is a stream, even the null one.
    pub is_set: u64,
}

impl spl_stream {
    /// # Safety
    /// As for [`Stream::from_raw`].
    #[inline]
    pub(crate) unsafe fn to_rust(self, name: &str) -> Result<Option<Stream>> {
        match self.is_set {
            0 if self.handle.is_null() => Ok(None),
            // SAFETY: the caller vouches for the stream.
            1 => Ok(Some(unsafe { Stream::from_raw(self.handle) })),
            _ => Err(Failure::invalid(format_args!("`{name}` is only partly set; make it with spl_stream_of"))),
        }
    }
}

/// How to run one operation.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_options {
    /// `sizeof(spl_options)`.
    pub size: usize,
    /// Fails the operation with `SPL_ERROR_TIMED_OUT` if it has not completed in this time. Zero and
    /// `SPL_FOREVER` mean never. With 1 it gets one chance.
    pub timeout_ns: u64,
    /// Touches the memory only after the work that is on this stream now.
    pub after: spl_stream,
    /// Makes later work on this stream wait until the operation is done with its GPU memory.
    ///
    /// The whole copy is queued before the call returns. If it cannot be, because a send lacks credit
    /// or a message has not wholly arrived, the call is refused with `SPL_ERROR_NOT_READY`. A blocking
    /// call needs no such option: it returns when the copy has finished.
    pub then: spl_stream,
    /// Takes this path or fails with `SPL_ERROR_PATH_UNAVAILABLE`. A reader that fails so leaves the
    /// message.
    pub path: spl_path,
    /// `SPL_OPTION_` constants.
    pub flags: u32,
    /// The most SMs that the kernels of a block copy, an offer or a pull may use. Unless set, that is what
    /// fills the link.
    pub max_sms: usize,
    /// Fails a pull, a renewal or a release with `SPL_ERROR_TIMED_OUT` if its key has no offer within this
    /// time. With 1, the offer must be there already. `timeout_ns` then counts from when it is found.
    /// Since ABI 2, as the next is.
    pub offer_timeout_ns: u64,
    /// Has `spl_release_lease` say how many releases the offer gets in all, from all its readers. One
    /// peer may make several of them.
    pub readers: usize,
}

// SAFETY: it starts with its size, and is integers and pointers with no padding.
unsafe impl Growable for spl_options {
    const NAME: &str = "spl_options";
}

/// A timeout that is a field, where zero is the default and 1 stands for no time at all.
#[inline]
fn to_limit(limit_ns: u64) -> Option<Duration> {
    (limit_ns != 0).then(|| Duration::from_nanos(if limit_ns == 1 { 0 } else { limit_ns }))
}

/// # Safety
/// The pointer keeps the header's conventions, and its streams are as `spl_stream_of` asks.
#[inline]
pub(crate) unsafe fn read_options(options: *const spl_options) -> Result<Options> {
    // SAFETY: the caller vouches for the pointer, and for the streams.
    unsafe {
        only_timeout_ns(options).map_or_else(|| read_any_options(options), |ns| Ok(Options::new().timeout_ns(ns)))
    }
}

/// The timeout of options that set nothing else, as nearly all do. None also for a struct of another release.
///
/// # Safety
/// The pointer keeps the header's conventions.
#[inline]
pub(crate) unsafe fn only_timeout_ns(options: *const spl_options) -> Option<u64> {
    // SAFETY: the caller vouches for the pointer.
    let given = unsafe { Growable::read_current(options) }?;
    let spl_options { size: _, timeout_ns, after, then, path, flags, max_sms, offer_timeout_ns, readers } = given;
    let streams = after.is_set | then.is_set | (after.handle.addr() | then.handle.addr()) as u64;
    let others = streams | u64::from(path | flags) | (max_sms | readers) as u64 | offer_timeout_ns;
    // This turns 0 into never and 1 into no time. Any other loses a nanosecond, which passes before the clock is read.
    (others == 0).then_some(timeout_ns.wrapping_sub(1))
}

/// # Safety
/// As for `read_options`.
#[inline(never)]
unsafe fn read_any_options(options: *const spl_options) -> Result<Options> {
    // SAFETY: the caller vouches for the pointer.
    let given = unsafe { Growable::read(options) }?;
    if given.flags & !(SPL_OPTION_BACKGROUND | SPL_OPTION_CONNECT_ONCE) != 0 {
        return Err(unknown_value("flags", given.flags));
    }
    let mut options = to_limit(given.timeout_ns).map_or(Options::new(), |limit| Options::new().timeout(limit));
    if let Some(limit) = to_limit(given.offer_timeout_ns) {
        options = options.offer_timeout(limit);
    }
    if given.readers != 0 {
        options = options.readers(u32::try_from(given.readers).unwrap_or(u32::MAX));
    }
    if given.flags & SPL_OPTION_BACKGROUND != 0 {
        options = options.background();
    }
    options = options.wait_for_listener(given.flags & SPL_OPTION_CONNECT_ONCE == 0);
    if given.max_sms != 0 {
        options = options.max_sms(u32::try_from(given.max_sms).unwrap_or(u32::MAX));
    }
    if given.path != SPL_PATH_ANY {
        options = options.path(Path::from_code(given.path).ok_or_else(|| unknown_value("path", given.path))?);
    }
    // SAFETY: the caller vouches for the streams.
    let (after, then) = unsafe { (given.after.to_rust("after")?, given.then.to_rust("then")?) };
    let options = after.map_or(options, |stream| options.after(stream));
    Ok(then.map_or(options, |stream| options.then(stream)))
}

/// Wraps a `CUstream` or `cudaStream_t`; null is CUDA's legacy default stream. During each call that
/// is given it, it must be a live stream in the primary context of that lane's GPU.
#[unsafe(no_mangle)]
pub extern "C" fn spl_stream_of(handle: *mut c_void) -> spl_stream {
    spl_stream { handle, is_set: 1 }
}

const _: () = assert!(
    SPL_PATH_INLINE == Path::Inline as u32
        && SPL_PATH_HOST_SLOT == Path::HostSlot as u32
        && SPL_PATH_DEVICE_SLOT == Path::DeviceSlot as u32
        && SPL_PATH_IN_PLACE == Path::InPlace as u32
        && SPL_PATH_COPY_ENGINE == Path::CopyEngine as u32
        && SPL_PATH_KERNEL == Path::Kernel as u32
        && SPL_PATH_CPU == Path::Cpu as u32
        && SPL_PATH_STAGED == Path::Staged as u32
        && SPL_PATH_NIXL == Path::Nixl as u32
        && SPL_PATH_NIXL_STAGED == Path::NixlStaged as u32
        && SPL_PATH_RPC_TCP == Path::RpcTcp as u32
        && SPL_PATH_RPC_RDMA == Path::RpcRdma as u32
        && SPL_PATH_RPC_RDMA_STAGED == Path::RpcRdmaStaged as u32
        && SPL_PATH_DIRECT == Path::Direct as u32
);
