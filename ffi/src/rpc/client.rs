//! Clients and their connections.

use std::ffi::{c_char, c_void};

use spinlane::rpc::{Backend, Client, ClientConfig};

use crate::argument::{Growable, Output, StructOutput, array, set_if_given, text, unknown_value};
use crate::guard::{Failure, Opaque, Result, c_text};
use crate::lane::{spl_lane, spl_operation, start_on};
use crate::memory::{SPL_DEVICE_CPU, foreign};
use crate::options::{read_options, spl_options};
use crate::status::{SPL_OK, spl_status};

/// A lane's connection to one rpc server. It is never zero, and never used again.
pub type spl_rpc_client = u64;

/// `o1tcp://HOST:PORT`
pub const SPL_RPC_BACKEND_TCP: u32 = 1;
/// `o1rdma://HOST:PORT`
pub const SPL_RPC_BACKEND_RDMA: u32 = 2;
/// `o1shm://NAME` or `o1shm:///PATH`
pub const SPL_RPC_BACKEND_SHARED_MEMORY: u32 = 3;

const _: () = assert!(
    SPL_RPC_BACKEND_TCP == Backend::Tcp as u32
        && SPL_RPC_BACKEND_RDMA == Backend::Rdma as u32
        && SPL_RPC_BACKEND_SHARED_MEMORY == Backend::SharedMemory as u32
);

/// The client has no room to stage replies, and so pins less memory. It refuses calls with GPU ranges,
/// and over RDMA those with ranges that are not registered.
pub const SPL_RPC_CLIENT_NO_STAGING: u64 = 1;

/// How to make a client. The URL's `max_req` and `max_resp` override the limits that are set here.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_rpc_client_config {
    /// `sizeof(spl_rpc_client_config)`.
    pub size: usize,
    /// The server. It is required.
    pub url: *const c_char,
    /// The server's name for its service, of up to 63 bytes. It is required.
    pub service: *const c_char,
    /// The longest request: 16 MiB unless set, and at most 1 GiB.
    pub max_request_bytes: usize,
    /// The greatest total of a call's reply ranges: 64 KiB unless set, and at most 1 GiB.
    pub max_reply_bytes: usize,
    /// How many calls there may be at once: 4 unless set, and at most 64.
    pub max_inflight: usize,
    /// Any of the `SPL_RPC_CLIENT_` bits.
    pub flags: u64,
    /// Other users that a shared-memory server may run as.
    pub allowed_users: *const u32,
    /// How many of them there are.
    pub allowed_user_count: usize,
}

// SAFETY: it starts with its size, and is integers and pointers with no padding.
unsafe impl Growable for spl_rpc_client_config {
    const NAME: &str = "spl_rpc_client_config";
}

impl spl_rpc_client_config {
    /// # Safety
    /// Its pointers keep the header's conventions.
    unsafe fn to_rust(self) -> Result<ClientConfig> {
        if self.flags & !SPL_RPC_CLIENT_NO_STAGING != 0 {
            return Err(unknown_value("flags", self.flags));
        }
        // SAFETY: the caller vouches for the pointers.
        let (mut config, users) = unsafe {
            let config = ClientConfig::new(text(self.url, "url")?, text(self.service, "service")?);
            (config, array(self.allowed_users, self.allowed_user_count, "allowed_users")?)
        };
        config = set_if_given(config, self.max_request_bytes, ClientConfig::max_request_bytes);
        config = set_if_given(config, self.max_reply_bytes, ClientConfig::max_reply_bytes);
        config = set_if_given(config, self.max_inflight, ClientConfig::max_inflight);
        Ok(users.iter().copied().fold(config.stage_replies(self.flags == 0), ClientConfig::allow_user))
    }
}

/// A client's settings and state. A worker's may be a moment old.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_rpc_client_info {
    /// `sizeof(spl_rpc_client_info)`.
    pub size: usize,
    /// The longest request.
    pub max_request_bytes: usize,
    /// The greatest total of a call's reply ranges.
    pub max_reply_bytes: usize,
    /// How many calls there may be at once.
    pub max_inflight: usize,
    /// How many of them the server takes at once. It is zero while there is no connection.
    pub granted_inflight: usize,
    /// An `SPL_RPC_BACKEND_` constant.
    pub backend: u32,
    /// Why the last connect failed or the connection ended. It is `SPL_OK` while there is one.
    pub last_status: spl_status,
    /// The same at more length.
    pub last_error: [c_char; 512],
}

// SAFETY: it starts with its size, and is integers with no padding.
unsafe impl Growable for spl_rpc_client_info {
    const NAME: &str = "spl_rpc_client_info";
}

#[inline]
pub(super) fn to_client(client: spl_rpc_client) -> Result<Client> {
    Client::from_raw(client).ok_or_else(|| Failure::invalid("`client` is 0, which names nothing"))
}

/// Makes a client that is not connected yet. This is set-up: over RDMA, or on a lane with a GPU, it
/// pins the memory of every call that may be in flight.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_rpc_open(
    lane: *mut spl_lane,
    config: *const spl_rpc_client_config,
    client: *mut spl_rpc_client,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            let output = Output::required(client, "client")?;
            output.finish(state.lane.rpc_open(&Growable::read(config)?.to_rust()?)?.to_raw())
        })
    }
}

/// Connects, or connects again: it ends any connection that the client has, and keeps the client's
/// registrations, payload areas and count of requests. Calls that are made meanwhile wait for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_rpc_connect(
    lane: *mut spl_lane,
    token: u64,
    client: spl_rpc_client,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            Ok(state.lane.rpc_connect(key, to_client(client)?, &read_options(options)?)?)
        })
    }
}

/// `spl_rpc_connect`, waiting for its completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_rpc_connect_blocking(
    lane: *mut spl_lane,
    client: spl_rpc_client,
    options: *const spl_options,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            Ok(state.lane.rpc_connect_blocking(to_client(client)?, &read_options(options)?)?)
        })
    }
}

/// Ends the client's connection, and fails its operations with `SPL_ERROR_CLOSED`. Once they have
/// completed, no reply can land.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_rpc_disconnect(lane: *mut spl_lane, client: spl_rpc_client) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    unsafe { spl_lane::with_mut(lane, |state| Ok(state.lane.rpc_disconnect(to_client(client)?)?)) }
}

/// Disconnects, ends the client's registrations, and frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_rpc_close(lane: *mut spl_lane, client: spl_rpc_client) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    unsafe { spl_lane::with_mut(lane, |state| Ok(state.lane.rpc_close(to_client(client)?)?)) }
}

/// Describes a client.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_rpc_get_info(
    lane: *const spl_lane,
    client: spl_rpc_client,
    info: *mut spl_rpc_client_info,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with(lane, |state| {
            let (output, client) = (StructOutput::required(info, "info")?, to_client(client)?);
            let (known, error) = (state.lane.rpc_info(client)?, state.lane.rpc_last_error(client)?);
            output.finish(spl_rpc_client_info {
                size: 0,
                max_request_bytes: known.max_request_bytes,
                max_reply_bytes: known.max_reply_bytes,
                max_inflight: known.max_inflight,
                granted_inflight: known.granted_inflight,
                backend: known.backend.code(),
                last_status: error.as_ref().map_or(SPL_OK, |error| error.kind().code()),
                last_error: error.map_or([0; 512], c_text).map(|byte| byte as c_char),
            })
        })
    }
}

/// Lets an RDMA server write replies straight into this host memory; other ranges are staged, and
/// other backends need no registration. The server can write any of it until it is unregistered, the
/// client is closed or the lane is freed, and it must stay allocated until then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_rpc_register(
    lane: *mut spl_lane,
    client: spl_rpc_client,
    data: *mut c_void,
    len: usize,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers, and the caller vouches for the memory.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            Ok(state.lane.rpc_register(to_client(client)?, &foreign(data, len, SPL_DEVICE_CPU)?)?)
        })
    }
}

/// Undoes `spl_rpc_register` of the same bytes. It gives `SPL_ERROR_NOT_READY` while a call that is in
/// flight or `held` has a range there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_rpc_unregister(
    lane: *mut spl_lane,
    client: spl_rpc_client,
    data: *mut c_void,
    len: usize,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            Ok(state.lane.rpc_unregister(to_client(client)?, &foreign(data, len, SPL_DEVICE_CPU)?)?)
        })
    }
}

/// Gives the place to build the next call's request in, which has room for `max_request_bytes`. With a
/// `max_inflight` of 1 it never moves. It gives `SPL_ERROR_FULL` while that many calls are in flight.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_rpc_payload(
    lane: *mut spl_lane,
    client: spl_rpc_client,
    data: *mut *mut c_void,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            Output::required(data, "data")?.finish(state.lane.rpc_payload(to_client(client)?)?.as_mut_ptr().cast())
        })
    }
}
