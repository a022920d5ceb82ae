//! Endpoints and peers.

use std::ffi::c_char;

use spinlane::{Endpoint, EndpointConfig, Peer, Sender};

use crate::argument::{Growable, Output, StructOutput, array, set_if_given, text, timeout, unknown_value};
use crate::guard::{Failure, Opaque, Result, c_text};
use crate::lane::{LaneState, spl_lane, spl_operation, start_on};
use crate::nixl::spl_nixl_config;
use crate::options::{read_options, spl_options};
use crate::status::spl_status;

/// A lane's listening address, with its pool and its peers. It is never zero, and never used again.
pub type spl_endpoint = u64;

/// One connection of an endpoint. It is never zero, and a peer that connects again gets a new one.
pub type spl_peer = u64;

/// Whom a receive listens to. Given a `spl_peer`, it fails if that peer leaves. Given a
/// `spl_endpoint`, it takes whichever of its peers has a message, in turns, and outlasts them.
pub type spl_sender = u64;

/// Opening fails if the pool cannot be locked in memory. Otherwise locking is best effort.
pub const SPL_ENDPOINT_MUST_LOCK: u64 = 1;
/// The endpoint has no pool in GPU memory, even on a lane with a GPU.
pub const SPL_ENDPOINT_NO_DEVICE_POOL: u64 = 2;

/// How to open an endpoint.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_endpoint_config {
    /// `sizeof(spl_endpoint_config)`.
    pub size: usize,
    /// `shm://NAME`, which processes in this network namespace reach, or `shm:///PATH`, a socket file
    /// for containers that share a volume. At `nixl://HOST:PORT` peers use NIXL, and at
    /// `auto://HOST:PORT` those on other hosts do. Null makes one up: enough to connect, put and get.
    pub address: *const c_char,
    /// The size of the host pool, which holds what this endpoint sends: 64 MiB unless set, from 4 KiB
    /// to 512 GiB, rounded up to 4 KiB. A put must fit in it; a send need not.
    pub pool_bytes: usize,
    /// The size of the pool in GPU memory: 256 MiB on a lane with a GPU unless set.
    pub device_pool_bytes: usize,
    /// How much of each pool one peer may hold, so that a stuck peer leaves room for the others: 25
    /// unless set. A peer that holds nothing may take one larger message.
    pub peer_quota_percent: usize,
    /// How many peers may be connected at once: 1,024 unless set, and at most 16,384.
    pub max_peers: usize,
    /// Any of the `SPL_ENDPOINT_` bits.
    pub flags: u64,
    /// Other users whose processes it talks to, in either direction. They can read the whole pool.
    pub allowed_users: *const u32,
    /// How many of them there are.
    pub allowed_user_count: usize,
    /// Lets it reach other hosts, as one endpoint of a lane may. A network `address` implies the defaults.
    pub nixl: *const spl_nixl_config,
}

// SAFETY: it starts with its size, and is integers and pointers with no padding.
unsafe impl Growable for spl_endpoint_config {
    const NAME: &str = "spl_endpoint_config";
}

impl spl_endpoint_config {
    /// # Safety
    /// Its pointers keep the header's conventions.
    unsafe fn to_rust(self) -> Result<EndpointConfig> {
        if self.flags & !(SPL_ENDPOINT_MUST_LOCK | SPL_ENDPOINT_NO_DEVICE_POOL) != 0 {
            return Err(unknown_value("flags", self.flags));
        }
        let mut config = EndpointConfig::new().must_lock(self.flags & SPL_ENDPOINT_MUST_LOCK != 0);
        config = set_if_given(config, self.pool_bytes, EndpointConfig::pool_bytes);
        config = set_if_given(config, self.peer_quota_percent, EndpointConfig::peer_quota_percent);
        config = set_if_given(config, self.max_peers, EndpointConfig::max_peers);
        config = match (self.flags & SPL_ENDPOINT_NO_DEVICE_POOL, self.device_pool_bytes) {
            (0, bytes) => set_if_given(config, bytes, EndpointConfig::device_pool_bytes),
            (_, 0) => config.device_pool_bytes(0),
            _ => return Err(Failure::invalid("`device_pool_bytes` is set, and so is SPL_ENDPOINT_NO_DEVICE_POOL")),
        };
        if !self.address.is_null() {
            // SAFETY: the caller vouches for the pointer.
            config = config.address(unsafe { text(self.address, "address") }?);
        }
        if !self.nixl.is_null() {
            // SAFETY: as above.
            config = config.nixl(unsafe { Growable::read(self.nixl)?.to_rust() }?);
        }
        // SAFETY: as above.
        let users = unsafe { array(self.allowed_users, self.allowed_user_count, "allowed_users") }?;
        Ok(users.iter().copied().fold(config, EndpointConfig::allow_user))
    }
}

/// An endpoint's settings and levels.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_endpoint_info {
    /// `sizeof(spl_endpoint_info)`.
    pub size: usize,
    /// The size of the host pool.
    pub pool_bytes: usize,
    /// The size of the pool in GPU memory, or 0.
    pub device_pool_bytes: usize,
    /// The bytes of both pools that are taken, each message rounded up to 256.
    pub credit_bytes: usize,
    /// Those of them that belong to failed operations, and wait for a reader to let go.
    pub quarantined_bytes: usize,
    /// How many peers are connected.
    pub peers: usize,
    /// Not zero if the host pool is locked or pinned in memory.
    pub locked: u32,
    /// Not zero if the host pool is in huge pages.
    pub huge_pages: u32,
    /// Where it listens.
    pub address: [c_char; 512],
    /// Not zero if NIXL reads and writes GPU memory itself, rather than pinned staging buffers.
    pub gpu_direct: u32,
    /// Zero.
    pub reserved: u32,
}

// SAFETY: it starts with its size, and is integers with no padding.
unsafe impl Growable for spl_endpoint_info {
    const NAME: &str = "spl_endpoint_info";
}

#[cold]
fn zero_error(name: &str) -> Failure {
    Failure::invalid(format_args!("`{name}` is 0, which names nothing"))
}

#[inline]
pub(crate) fn to_endpoint(endpoint: spl_endpoint) -> Result<Endpoint> {
    Endpoint::from_raw(endpoint).ok_or_else(|| zero_error("endpoint"))
}

#[inline]
pub(crate) fn to_peer(peer: spl_peer) -> Result<Peer> {
    Peer::from_raw(peer).ok_or_else(|| zero_error("peer"))
}

impl LaneState {
    pub(crate) fn sender(&self, from: spl_sender) -> Result<Sender> {
        to_sender(&self.endpoints, from).ok_or_else(|| zero_error("from"))
    }
}

/// None for zero. Endpoints and peers draw their numbers from one sequence, so none is both.
#[inline]
pub(crate) fn to_sender(open_endpoints: &[Endpoint], from: spl_sender) -> Option<Sender> {
    match open_endpoints.binary_search_by_key(&from, |endpoint| endpoint.to_raw()) {
        Ok(position) => Some(open_endpoints[position].into()),
        Err(_) => Peer::from_raw(from).map(Sender::from),
    }
}

/// Allocates an endpoint's pools and starts to listen. This is set-up, and takes milliseconds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_open(
    lane: *mut spl_lane,
    config: *const spl_endpoint_config,
    endpoint: *mut spl_endpoint,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            let output = Output::required(endpoint, "endpoint")?;
            let opened = state.lane.open(&Growable::read(config)?.to_rust()?)?;
            state.endpoints.insert(state.endpoints.partition_point(|&other| other < opened), opened);
            output.finish(opened.to_raw())
        })
    }
}

/// Fails the endpoint's operations with `SPL_ERROR_CLOSED` and drops its peers. Its address is free
/// when this returns, and its memory once its reservations and loans have ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_close(lane: *mut spl_lane, endpoint: spl_endpoint) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            state.lane.close(to_endpoint(endpoint)?)?;
            state.endpoints.retain(|open| open.to_raw() != endpoint);
            Ok(())
        })
    }
}

/// Reads an endpoint's address, settings and levels. A worker's levels may be a moment old.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_endpoint_get_info(
    lane: *const spl_lane,
    endpoint: spl_endpoint,
    info: *mut spl_endpoint_info,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with(lane, |state| {
            let known = state.lane.endpoint_info(to_endpoint(endpoint)?)?;
            StructOutput::required(info, "info")?.finish(spl_endpoint_info {
                size: 0,
                pool_bytes: known.pool_bytes,
                device_pool_bytes: known.device_pool_bytes,
                credit_bytes: known.credit_bytes,
                quarantined_bytes: known.quarantined_bytes,
                peers: known.peers,
                locked: known.locked.into(),
                huge_pages: known.huge_pages.into(),
                address: c_text(&known.address).map(|byte| byte as c_char),
                gpu_direct: known.gpu_direct.into(),
                reserved: 0,
            })
        })
    }
}

/// Connects to the endpoint at `address`, waiting until something listens there or the timeout
/// passes, unless the options have `SPL_OPTION_CONNECT_ONCE`. The completion has the `peer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_connect(
    lane: *mut spl_lane,
    token: u64,
    endpoint: spl_endpoint,
    address: *const c_char,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            Ok(state.lane.connect(key, to_endpoint(endpoint)?, text(address, "address")?, &read_options(options)?)?)
        })
    }
}

/// `spl_connect`, waiting for the peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_connect_blocking(
    lane: *mut spl_lane,
    endpoint: spl_endpoint,
    address: *const c_char,
    options: *const spl_options,
    peer: *mut spl_peer,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            let (output, address) = (Output::required(peer, "peer")?, text(address, "address")?);
            output
                .finish(state.lane.connect_blocking(to_endpoint(endpoint)?, address, &read_options(options)?)?.to_raw())
        })
    }
}

/// Gives a number for whoever listens at `address`, for `spl_pull`, `spl_renew` and `spl_release_lease`.
/// It returns at once, and the same address gives the same number. Since ABI 2.
///
/// The first operation connects, later ones share that connection, and the next one after its end connects
/// again. If nothing listens, they fail at once with `SPL_ERROR_UNREACHABLE`. Events name the connection, by
/// a number of its own. An endpoint keeps 4,096 addresses and forgets unused ones to make room, so call
/// this for each request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_peer_at(
    lane: *mut spl_lane,
    endpoint: spl_endpoint,
    address: *const c_char,
    peer: *mut spl_peer,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            let (output, address) = (Output::required(peer, "peer")?, text(address, "address")?);
            output.finish(state.lane.peer_at(to_endpoint(endpoint)?, address)?.to_raw())
        })
    }
}

/// Takes the endpoint's next `SPL_EVENT_PEER_JOINED` out of the queue, and gives its peer. It waits
/// for `timeout_ns`, which may be 0 or `SPL_FOREVER`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_accept_blocking(
    lane: *mut spl_lane,
    endpoint: spl_endpoint,
    timeout_ns: u64,
    peer: *mut spl_peer,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            let output = Output::required(peer, "peer")?;
            output.finish(state.lane.accept_blocking(to_endpoint(endpoint)?, timeout(timeout_ns))?.to_raw())
        })
    }
}

/// Ends a connection and takes back all that the peer holds, which frees the credit of a peer that is
/// stuck. Its reads in progress fail. A peer that has left already is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_disconnect(lane: *mut spl_lane, peer: spl_peer) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    unsafe { spl_lane::with_mut(lane, |state| Ok(state.lane.disconnect(to_peer(peer)?)?)) }
}
