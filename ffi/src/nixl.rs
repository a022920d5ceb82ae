//! Reaching other hosts over NIXL.

use std::ffi::{c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use spinlane::{ErrorKind, NixlConfig};

use crate::argument::{Growable, Output, array, check_array, text, unknown_value};
use crate::endpoint::{spl_endpoint, spl_peer, to_endpoint};
use crate::guard::{Failure, Opaque, Result, guard};
use crate::lane::{spl_lane, spl_operation, start_on};
use crate::memory::{spl_buffer, spl_device, to_device};
use crate::options::{read_options, spl_options};
use crate::status::spl_status;

/// NIXL reads and writes GPU memory itself, even if the host has no GPUDirect RDMA.
pub const SPL_NIXL_GPU_DIRECT: u64 = 1;
/// GPU memory goes through pinned buffers, even if the host has GPUDirect RDMA.
pub const SPL_NIXL_GPU_STAGED: u64 = 2;

/// A setting of NIXL's backend, such as `{"UCX_NET_DEVICES", "eth0"}`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_nixl_parameter {
    /// One of the backend's parameters or, for UCX, one of its variables.
    pub name: *const c_char,
    /// Its value.
    pub value: *const c_char,
}

/// How an endpoint reaches other hosts.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_nixl_config {
    /// `sizeof(spl_nixl_config)`.
    pub size: usize,
    /// The NIXL backend, which must support reads and notifications. Null means UCX.
    pub backend: *const c_char,
    /// Its settings.
    pub parameters: *const spl_nixl_parameter,
    /// How many of them there are.
    pub parameter_count: usize,
    /// A secret that this endpoint and a listener, its own or a peer's, must both know before metadata
    /// changes hands. It is never sent, and it encrypts nothing. Spaces and line ends around it are no
    /// part of it. Null means `SPINLANE_TOKEN` if that is set, and an empty one means none.
    pub token: *const c_void,
    /// Its length in bytes.
    pub token_len: usize,
    /// The `HOST` or `HOST:PORT` at which peers reach the listener, where that is not what it binds.
    pub advertise: *const c_char,
    /// How long a peer may be silent before it counts as gone: 5 s unless set, and at least 1 s.
    pub peer_timeout_ns: u64,
    /// At most one of the `SPL_NIXL_GPU_` bits.
    pub flags: u64,
    /// How many threads make the endpoint's large reads, beside the lane: none unless set, and at most 16.
    /// They pay where the CPU moves the bytes, as over TCP. Since ABI 2.
    pub threads: usize,
}

// SAFETY: it starts with its size, and is integers and pointers with no padding.
unsafe impl Growable for spl_nixl_config {
    const NAME: &str = "spl_nixl_config";
}

impl spl_nixl_config {
    /// # Safety
    /// Its pointers keep the header's conventions.
    pub(crate) unsafe fn to_rust(self) -> Result<NixlConfig> {
        let mut config = match self.flags {
            0 => NixlConfig::new(),
            SPL_NIXL_GPU_DIRECT => NixlConfig::new().gpu_direct(true),
            SPL_NIXL_GPU_STAGED => NixlConfig::new().gpu_direct(false),
            flags => return Err(unknown_value("flags", flags)),
        };
        config = config.threads(self.threads);
        if self.peer_timeout_ns != 0 {
            config = config.peer_timeout(Duration::from_nanos(self.peer_timeout_ns));
        }
        // SAFETY: the caller vouches for the pointers.
        unsafe {
            if !self.backend.is_null() {
                config = config.backend(text(self.backend, "backend")?);
            }
            if !self.advertise.is_null() {
                config = config.advertise(text(self.advertise, "advertise")?);
            }
            for parameter in array(self.parameters, self.parameter_count, "parameters")? {
                config = config.parameter(text(parameter.name, "name")?, text(parameter.value, "value")?);
            }
            let token = array(self.token.cast::<u8>(), self.token_len, "token")?;
            Ok(if self.token.is_null() { config } else { config.token(token) })
        }
    }
}

/// Loads NIXL, and writes the path of its `libnixl_capi.so` as a C string of at most `capacity` bytes.
/// Without NIXL it gives `SPL_ERROR_UNAVAILABLE`. With a `capacity` of 0 it only checks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_nixl_library(path: *mut c_char, capacity: usize) -> spl_status {
    guard(|| {
        let found = [spinlane::nixl_library()?.as_os_str().as_bytes(), b"\0"].concat();
        // SAFETY: the header's conventions cover the pointer.
        if capacity == 0 { Ok(()) } else { unsafe { write_bytes(&found, path.cast(), capacity, "path") } }
    })
}

/// # Safety
/// `start` is null, or `capacity` bytes there can be written.
pub(crate) unsafe fn write_bytes(bytes: &[u8], start: *mut u8, capacity: usize, name: &str) -> Result {
    let start = check_array(start, capacity, name)?;
    if bytes.len() > capacity {
        let text = format_args!("`{name}` needs {} bytes, and has {capacity}", bytes.len());
        return Err(Failure::new(ErrorKind::TooSmall, text));
    }
    // SAFETY: the caller vouches for the room, and the bytes are ours.
    unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    Ok(())
}

/// Writes all that a peer needs to connect to an endpoint with NIXL, for any control plane to carry.
/// Whoever has it can read and write the registered memory. With a `capacity` of 0 it gives only `len`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_metadata(
    lane: *mut spl_lane,
    endpoint: spl_endpoint,
    metadata: *mut c_void,
    capacity: usize,
    len: *mut usize,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            let (output, bytes) = (Output::required(len, "len")?, state.lane.metadata(to_endpoint(endpoint)?)?);
            if capacity > 0 {
                write_bytes(&bytes, metadata.cast(), capacity, "metadata")?;
            }
            output.finish(bytes.len())
        })
    }
}

/// Connects to the endpoint that `spl_metadata` described: by shared memory if it is on this host,
/// unless the options insist on `SPL_PATH_NIXL`. The completion has the `peer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_connect_by_metadata(
    lane: *mut spl_lane,
    token: u64,
    endpoint: spl_endpoint,
    metadata: *const c_void,
    len: usize,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            let metadata = array(metadata.cast::<u8>(), len, "metadata")?;
            Ok(state.lane.connect_by_metadata(key, to_endpoint(endpoint)?, metadata, &read_options(options)?)?)
        })
    }
}

/// `spl_connect_by_metadata`, waiting for the peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_connect_by_metadata_blocking(
    lane: *mut spl_lane,
    endpoint: spl_endpoint,
    metadata: *const c_void,
    len: usize,
    options: *const spl_options,
    peer: *mut spl_peer,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            let (output, metadata) = (Output::required(peer, "peer")?, array(metadata.cast::<u8>(), len, "metadata")?);
            let (endpoint, options) = (to_endpoint(endpoint)?, read_options(options)?);
            output.finish(state.lane.connect_by_metadata_blocking(endpoint, metadata, &options)?.to_raw())
        })
    }
}

/// Registers memory with the endpoint's NIXL agent, so that messages move to and from it with no
/// staging copy. It must stay allocated until `spl_unregister_memory` has succeeded or the endpoint has
/// closed, and every peer can reach it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_register_memory(
    lane: *mut spl_lane,
    endpoint: spl_endpoint,
    data: *mut c_void,
    len: usize,
    device: spl_device,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers, and the caller keeps the memory.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            let data = check_array(data.cast::<u8>(), len, "data")?;
            Ok(state.lane.register_memory(to_endpoint(endpoint)?, data, len, to_device(device)?)?)
        })
    }
}

/// `spl_register_memory` for a shareable buffer, whose memory the endpoint keeps even if it is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_register_buffer(
    lane: *mut spl_lane,
    endpoint: spl_endpoint,
    buffer: *const spl_buffer,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            Ok(state.lane.register_buffer(to_endpoint(endpoint)?, spl_buffer::get(buffer)?)?)
        })
    }
}

/// Undoes every registration within `len` bytes at `data`. After a success neither NIXL nor an honest peer
/// touches that memory. It waits until no peer over NIXL has a read in flight. Since ABI 2.
///
/// It fails with `SPL_ERROR_INVALID_ARGUMENT` if a registration lies only partly within the memory, with
/// `SPL_ERROR_NOT_READY` while an operation uses it, with `SPL_ERROR_INCOMPATIBLE` while a peer of the first
/// release is connected, and with `SPL_ERROR_TIMED_OUT` if a peer has not answered within `peer_timeout_ns`.
/// After any of those the memory must stay allocated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_unregister_memory(
    lane: *mut spl_lane,
    endpoint: spl_endpoint,
    data: *mut c_void,
    len: usize,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            let data = check_array(data.cast::<u8>(), len, "data")?;
            Ok(state.lane.unregister_memory(to_endpoint(endpoint)?, data, len)?)
        })
    }
}

/// `spl_unregister_memory` for a shareable buffer, whose memory the endpoint then no longer keeps. Since ABI 2.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_unregister_buffer(
    lane: *mut spl_lane,
    endpoint: spl_endpoint,
    buffer: *const spl_buffer,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            Ok(state.lane.unregister_buffer(to_endpoint(endpoint)?, spl_buffer::get(buffer)?)?)
        })
    }
}
