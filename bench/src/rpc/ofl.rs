//! Echoes through `libofl.so` on both sides, by its C ABI.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use anyhow::{Result, ensure};

use super::SMALL_BYTES;
use crate::harness::Library;
use crate::relay::ping_pong::Exchange;
use crate::relay::{Pair, Payload};

const TCP: c_int = 1;
const LOOPBACK: *const c_char = c"127.0.0.1".as_ptr();
const SERVICE: *const c_char = c"bench".as_ptr();
const TIMEOUT_NS: i64 = 10_000_000_000;
/// As the native server's, so that its thread leaves the core to the next contender.
const SPIN_US: i64 = 200;

/// `ofl_client_config`.
#[repr(C)]
struct ClientConfig(c_int, *const c_char, u16, *const c_char, *const c_char, [c_int; 2], *const c_char, [u32; 3], i64);

/// `ofl_server_config`.
#[repr(C)]
struct ServerConfig(*const c_char, u16, c_int, *const c_char, [c_int; 2], *const c_char, [u32; 4], i64);

/// `ofl_seg`.
#[repr(C)]
struct Range([u32; 2], u64, u64);

type Handle = *mut c_void;
type CallFn = unsafe extern "C" fn(Handle, u16, u64, *const u8, u32, *const Range, u32, *mut [u64; 5], i64) -> c_int;

/// The client in the first process, and its server in the second.
pub(super) struct Connection {
    handle: Handle,
    close: unsafe extern "C" fn(Handle),
    call: CallFn,
    register: unsafe extern "C" fn(Handle, *mut u8, usize, *mut u32) -> c_int,
    range: Option<Range>,
}

impl Connection {
    pub(super) fn new(pair: &Pair<'_>, library: Library) -> Result<Self> {
        let (mut reason, len) = ([0u8; 256], SMALL_BYTES as u32);
        // SAFETY: the types and structs are those of `ofl.h`, and each pointer outlasts its call.
        unsafe {
            let (call, register) = (library.function("ofl_client_call")?, library.function("ofl_client_reg")?);
            let close = library.function(if pair.is_sender { "ofl_client_close" } else { "ofl_server_destroy" })?;
            let handle = if pair.is_sender {
                let config = ClientConfig(
                    TCP,
                    LOOPBACK,
                    pair.control_socket.recv()?,
                    LOOPBACK,
                    null(),
                    [0, -1],
                    SERVICE,
                    [len, len, 1],
                    0,
                );
                let connect: unsafe extern "C" fn(&ClientConfig, *mut u8, usize) -> Handle =
                    library.function("ofl_client_connect")?;
                connect(&config, reason.as_mut_ptr(), reason.len())
            } else {
                // The ABI cannot choose a port.
                let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
                let config =
                    ServerConfig(LOOPBACK, port, 1 << TCP, null(), [0, -1], SERVICE, [len, len, 0, 0], SPIN_US);
                let create: unsafe extern "C" fn(&ServerConfig, Handle, Handle, *mut u8, usize) -> Handle =
                    library.function("ofl_server_create")?;
                let start: unsafe extern "C" fn(Handle) -> c_int = library.function("ofl_server_start")?;
                let server = create(&config, null_mut(), null_mut(), reason.as_mut_ptr(), reason.len());
                ensure!(server.is_null() || start(server) == 0, "libofl's server did not start");
                pair.control_socket.send(&port)?;
                server
            };
            ensure!(!handle.is_null(), "libofl failed: {:?}", CStr::from_bytes_until_nul(&reason)?);
            Ok(Self { handle, close, call, register, range: None })
        }
    }
}

impl Exchange for Connection {
    /// Every call must have the same `reply`.
    fn call(&mut self, request: &mut Payload, reply: &mut Payload) -> Result<()> {
        // SAFETY: the handle is a client's, and a reply lands only during its call.
        unsafe {
            let range = self.range.get_or_insert_with(|| {
                let mut region = u32::MAX;
                (self.register)(self.handle, reply.host_ptr(), reply.len(), &mut region);
                Range([region, 0], 0, reply.len() as u64)
            });
            let status = (self.call)(
                self.handle,
                0,
                0,
                request.host_ptr(),
                request.len() as u32,
                range,
                1,
                &mut [0; 5],
                TIMEOUT_NS,
            );
            ensure!(status == 0, "a call through libofl failed with {status}");
        }
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: the handle is of the kind that this closes, and is not used again.
        unsafe { (self.close)(self.handle) }
    }
}
