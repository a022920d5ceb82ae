//! Devices, and memory that the library allocates.

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::{FromRawFd, OwnedFd};

use spinlane::{Buffer, Device};

use crate::argument::{Growable, Output, StructOutput, array, check_array, text};
use crate::guard::{Failure, Opaque, Result, c_text, guard};
use crate::status::spl_status;

/// Where memory lies: `SPL_DEVICE_CPU`, or `SPL_DEVICE_CUDA + N`.
pub type spl_device = u32;

/// Host memory.
pub const SPL_DEVICE_CPU: spl_device = 0;
/// The memory of `cuda:0`. Add N for `cuda:N`.
pub const SPL_DEVICE_CUDA: spl_device = 0x10000;

const MAX_ORDINAL: u32 = 0xffff;

#[inline]
pub(crate) fn to_device(device: spl_device) -> Result<Device> {
    match device.wrapping_sub(SPL_DEVICE_CUDA) {
        _ if device == SPL_DEVICE_CPU => Ok(Device::Cpu),
        ordinal @ 0..=MAX_ORDINAL => Ok(Device::Cuda(ordinal)),
        _ => Err(Failure::invalid(format_args!("`device` is {device}; use SPL_DEVICE_CPU or SPL_DEVICE_CUDA + N"))),
    }
}

#[inline]
pub(crate) fn from_device(device: Device) -> spl_device {
    if let Device::Cuda(ordinal) = device { SPL_DEVICE_CUDA + ordinal } else { SPL_DEVICE_CPU }
}

/// Wraps the caller's memory.
///
/// # Safety
/// As for [`Buffer::from_raw`].
#[inline]
pub(crate) unsafe fn foreign(data: *const c_void, len: usize, device: spl_device) -> Result<Buffer> {
    // SAFETY: the caller vouches for the memory.
    Ok(unsafe { Buffer::from_raw(check_array(data.cast::<u8>(), len, "data")?, len, to_device(device)?) })
}

/// An allocation in host or GPU memory. It belongs to no lane.
pub struct spl_buffer;

impl Opaque for spl_buffer {
    type Value = Buffer;
    const NAME: &str = "buffer";
}

/// Where a buffer's bytes are.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_buffer_info {
    /// `sizeof(spl_buffer_info)`.
    pub size: usize,
    /// The first byte: a device pointer for GPU memory.
    pub data: *mut c_void,
    /// The length in bytes.
    pub len: usize,
    /// Where the bytes lie.
    pub device: spl_device,
    /// Zero.
    pub reserved: u32,
}

// SAFETY: it starts with its size, and is integers and pointers with no padding.
unsafe impl Growable for spl_buffer_info {
    const NAME: &str = "spl_buffer_info";
}

/// A GPU that this process can see.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_gpu_info {
    /// `sizeof(spl_gpu_info)`.
    pub size: usize,
    /// Its memory.
    pub memory_bytes: u64,
    /// The same in every process.
    pub uuid: [u8; 16],
    /// The product name.
    pub name: [c_char; 256],
}

// SAFETY: it starts with its size, and is integers with no padding.
unsafe impl Growable for spl_gpu_info {
    const NAME: &str = "spl_gpu_info";
}

/// Reads `cpu`, `cuda` or `cuda:N`, in either case. It does not look whether the device exists.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_device_parse(name: *const c_char, device: *mut spl_device) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    guard(|| unsafe {
        match text(name, "name")?.parse()? {
            Device::Cuda(ordinal) if ordinal > MAX_ORDINAL => {
                Err(Failure::invalid(format_args!("there is no cuda:{ordinal}: the limit is {MAX_ORDINAL}")))
            }
            parsed => Output::required(device, "device")?.finish(from_device(parsed)),
        }
    })
}

/// Counts the GPUs. Without a working NVIDIA driver it gives `SPL_ERROR_UNAVAILABLE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_gpu_count(count: *mut u32) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    guard(|| unsafe { Output::required(count, "count") }?.finish(spinlane::gpus()?.len() as u32))
}

/// Describes the GPU `cuda:ordinal`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_gpu_get_info(ordinal: u32, info: *mut spl_gpu_info) -> spl_status {
    guard(|| {
        // SAFETY: the header's conventions cover the pointer.
        let output = unsafe { StructOutput::required(info, "info") }?;
        let gpus = spinlane::gpus()?;
        let gpu = gpus.get(ordinal as usize).ok_or_else(|| {
            Failure::invalid(format_args!("there is no cuda:{ordinal}: this process sees {} GPU(s)", gpus.len()))
        })?;
        let name = c_text(&gpu.name).map(|byte| byte as c_char);
        output.finish(spl_gpu_info { size: 0, memory_bytes: gpu.memory_bytes, uuid: gpu.uuid, name })
    })
}

/// # Safety
/// The pointer keeps the header's conventions.
unsafe fn new_buffer(
    device: spl_device,
    buffer: *mut *mut spl_buffer,
    make: impl FnOnce(Device) -> Result<Buffer>,
) -> spl_status {
    // SAFETY: the caller vouches for the pointer.
    guard(|| unsafe { Output::required(buffer, "buffer") }?.finish(spl_buffer::create(make(to_device(device)?)?)))
}

/// Allocates `len` zero bytes, for a program that has no allocator for the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_buffer_new(len: usize, device: spl_device, buffer: *mut *mut spl_buffer) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    unsafe { new_buffer(device, buffer, |device| Ok(Buffer::zeroed(device, len)?)) }
}

/// Allocates `len` zero bytes that peers can map, so that `spl_publish_range` lends them with no copy.
/// A peer that is lent any part can read all of it until it is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_buffer_new_shareable(
    len: usize,
    device: spl_device,
    buffer: *mut *mut spl_buffer,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    unsafe { new_buffer(device, buffer, |device| Ok(Buffer::shareable(device, len)?)) }
}

/// Maps shareable memory that was made elsewhere: for the CPU a memfd that allows sealing, and for a
/// GPU the descriptor of a CUDA VMM allocation. `len` is its whole size. `fd` stays the caller's, and
/// may be closed at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_buffer_from_fd(
    fd: c_int,
    len: usize,
    device: spl_device,
    buffer: *mut *mut spl_buffer,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointer and the memory, and the copy is ours alone.
    unsafe {
        new_buffer(device, buffer, |device| match libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) {
            -1 => {
                let cause = std::io::Error::last_os_error();
                let is_closed = cause.raw_os_error() == Some(libc::EBADF);
                let kind = if is_closed { spinlane::ErrorKind::InvalidArgument } else { spinlane::ErrorKind::System };
                Err(Failure::new(kind, format_args!("cannot duplicate descriptor {fd}: {cause}")))
            }
            copy => Ok(Buffer::from_fd(OwnedFd::from_raw_fd(copy), len, device)?),
        })
    }
}

/// Says where a buffer's bytes are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_buffer_get_info(buffer: *const spl_buffer, info: *mut spl_buffer_info) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_buffer::with(buffer, |buffer| {
            let (data, len, device) = (buffer.as_ptr().cast(), buffer.len(), from_device(buffer.device()));
            StructOutput::required(info, "info")?.finish(spl_buffer_info { size: 0, data, len, device, reserved: 0 })
        })
    }
}

/// Frees a buffer, or ignores null. Ranges that are published keep its memory until they end; an
/// operation that was given a bare pointer into it does not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_buffer_free(buffer: *mut spl_buffer) {
    // SAFETY: the header's conventions cover the pointer.
    unsafe { spl_buffer::free(buffer) }
}

/// Copies `len` bytes from `host` to `data` on `device`, and waits. They must not overlap. This is a
/// convenience for programs that do not link CUDA, not a fast path.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_memory_write(
    data: *mut c_void,
    len: usize,
    device: spl_device,
    host: *const c_void,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    guard(|| unsafe { Ok(foreign(data, len, device)?.write(0, array(host.cast(), len, "host")?)?) })
}

/// `spl_memory_write` in the other direction.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_memory_read(
    data: *const c_void,
    len: usize,
    device: spl_device,
    host: *mut c_void,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers, and the slice is only written.
    guard(|| unsafe {
        let host = std::slice::from_raw_parts_mut(check_array(host.cast::<u8>(), len, "host")?, len);
        Ok(foreign(data, len, device)?.read(0, host)?)
    })
}
