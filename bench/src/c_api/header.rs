//! The part of `spinlane.h` that the benchmarks use. Fields that they leave zero are `rest`.

use std::ffi::{c_char, c_void};

use anyhow::Result;

use crate::harness::Library;

pub(crate) type Handle = *mut c_void;
pub(crate) type Status = i32;
pub(crate) type Handler = unsafe extern "C" fn(Handle, Handle);

pub(crate) const FOREVER: u64 = u64::MAX;
pub(crate) const DEVICE_CPU: u32 = 0;
pub(crate) const DRIVEN_BY_WORKER_ON_CORE: u32 = 2;
pub(crate) const IDLE_SPIN: u32 = 1;
pub(crate) const EVENT_COMPLETED: u32 = 1;
pub(crate) const KV_MLA: u32 = 5;

macro_rules! structs {
    ($($name:ident = $c_name:ident { $($field:ident: $type:ty),* })*) => {
        $(
            #[repr(C)]
            pub(crate) struct $name {
                pub(crate) size: usize,
                $(pub(crate) $field: $type),*
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: zero is valid for numbers and raw pointers.
                    Self { size: size_of::<Self>(), ..unsafe { std::mem::zeroed() } }
                }
            }
        )*

        /// What the header must say of them, as conditions in C.
        #[cfg(test)]
        fn layouts() -> Vec<String> {
            let mut conditions = Vec::new();
            $(
                conditions.push(format!("sizeof({}) == {}", stringify!($c_name), size_of::<$name>()));
                $(if !stringify!($field).starts_with("rest") {
                    let offset = std::mem::offset_of!($name, $field);
                    conditions.push(format!("offsetof({}, {}) == {offset}", stringify!($c_name), stringify!($field)));
                })*
            )*
            conditions
        }
    };
}

structs! {
    LaneConfig = spl_lane_config { driven_by: u32, core: u32, device: u32, idle: u32, rest: [u64; 6] }
    Options = spl_options { timeout_ns: u64, rest: [u64; 8] }
    Event = spl_event { kind: u32, status: Status, rest: [u64; 45] }
    EndpointInfo = spl_endpoint_info { rest: [u64; 6], address: [c_char; 512], rest_after: u64 }
    ClientConfig = spl_rpc_client_config {
        url: *const c_char, service: *const c_char, max_request_bytes: usize, max_reply_bytes: usize,
        max_inflight: usize, rest: [u64; 3]
    }
    ServerConfig = spl_rpc_server_config {
        urls: *const *const c_char, url_count: usize, service: *const c_char, rest: [u64; 4], workers: usize,
        cores: *const u32, rest_after: [u64; 4]
    }
    Message = spl_rpc_message {
        op: u32, flags: u32, generation: u64, parts: *const Span, part_count: usize, ranges: *const Span,
        range_count: usize
    }
    RequestInfo = spl_rpc_request_info {
        rest: [u64; 4], payload: *const u8, payload_len: usize, reply: *mut u8, reply_capacity: usize
    }
    KvLayout = spl_kv_layout {
        order: u32, device: u32, rest: [u64; 4], layer_bases: *const *mut u8, layer_count: usize, block_count: usize,
        piece_bytes: usize, rest_after: [u64; 3]
    }
    Blocks = spl_blocks { source_ids: *const u32, destination_ids: *const u32, count: usize, rest: [u64; 8] }
}

/// `spl_rpc_span`, in host memory.
#[repr(C)]
pub(crate) struct Span(pub(crate) *mut u8, pub(crate) usize, pub(crate) u64);

/// `spl_ticket`.
#[repr(C)]
pub(crate) struct Ticket {
    pub(crate) len: usize,
    pub(crate) bytes: [u8; spinlane::Ticket::MAX_BYTES],
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// A call through one of these is what a C program's call through its offset table is.
        pub(crate) struct Functions {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?),*
        }

        impl Functions {
            pub(super) fn of(library: Library) -> Result<Self> {
                // SAFETY: the types are those of the header.
                Ok(Self { $($name: unsafe { library.function(stringify!($name)) }?),* })
            }
        }
    };
}

type Operation<'a> = Option<&'a mut u64>;

functions! {
    spl_last_error() -> *const c_char;
    spl_engine_new(&mut Handle) -> Status;
    spl_lane_new(Handle, &LaneConfig, &mut Handle) -> Status;
    spl_lane_free(Handle);
    spl_lane_last_failure(Handle) -> Status;
    spl_wait(Handle, u64, &mut Event) -> Status;
    spl_open(Handle, *const c_void, &mut u64) -> Status;
    spl_endpoint_get_info(Handle, u64, &mut EndpointInfo) -> Status;
    spl_connect_blocking(Handle, u64, *const c_char, &Options, &mut u64) -> Status;
    spl_accept_blocking(Handle, u64, u64, &mut u64) -> Status;
    spl_send(Handle, u64, u64, *const u8, usize, u32, *const c_void, &Options, Operation<'_>) -> Status;
    spl_recv(Handle, u64, u64, *mut u8, usize, u32, &Options, Operation<'_>) -> Status;
    spl_ticket_from_bytes(*const u8, usize, &mut Ticket) -> Status;
    spl_put(Handle, u64, u64, *const u8, usize, u32, &Options, &mut Ticket, Operation<'_>) -> Status;
    spl_get(Handle, u64, u64, &Ticket, *mut u8, usize, u32, &Options, Operation<'_>) -> Status;
    spl_kv_register(Handle, &KvLayout, &mut Handle) -> Status;
    spl_kv_cache_free(Handle);
    spl_copy_blocks(Handle, u64, Handle, Handle, &Blocks, &Options, Operation<'_>) -> Status;
    spl_rpc_open(Handle, &ClientConfig, &mut u64) -> Status;
    spl_rpc_connect_blocking(Handle, u64, &Options) -> Status;
    spl_rpc_call_blocking(Handle, u64, &Message, &Options, Option<&mut Event>, Option<&mut i32>) -> Status;
    spl_rpc_server_new(Handle, &ServerConfig, &mut Handle) -> Status;
    spl_rpc_server_start(Handle, Handler, Handle) -> Status;
    spl_rpc_server_free(Handle);
    spl_rpc_request_get_info(Handle, &mut RequestInfo) -> Status;
    spl_rpc_answer(Handle, i32, usize) -> Status;
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    /// A shorter struct would work too, but the library might take longer over it than over a C program's.
    #[test]
    fn the_structs_are_those_of_the_header() {
        let others = [("spl_rpc_span", size_of::<Span>()), ("spl_ticket", size_of::<Ticket>())];
        let conditions = layouts().into_iter().chain(others.map(|(name, size)| format!("sizeof({name}) == {size}")));
        let source: String = conditions.map(|condition| format!("_Static_assert({condition}, \"\");\n")).collect();
        let header = concat!(env!("CARGO_MANIFEST_DIR"), "/../ffi/include/spinlane.h");
        let mut compiler = Command::new("cc");
        let compiler = compiler.args(["-fsyntax-only", "-include", header, "-xc", "-"]).stdin(Stdio::piped());
        let mut compiler = compiler.spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success(), "{source}");
    }
}
