//! A client's calls.

use std::ffi::c_void;

use spinlane::Buffer;
use spinlane::rpc::Call;

use super::client::{spl_rpc_client, to_client};
use crate::argument::{Growable, Output, array, unknown_value};
use crate::event::{ResultOutput, complete_on, spl_event};
use crate::guard::{Failure, Result};
use crate::lane::{spl_lane, spl_operation, start_on};
use crate::memory::{foreign, spl_device};
use crate::options::{read_options, spl_options};
use crate::status::spl_status;

/// The op that every server answers itself, with the request cut to the reply's capacity.
pub const SPL_RPC_OP_ECHO: u32 = 0;

/// A part's `len` bytes are already where they belong in `spl_rpc_payload`, and its `data` is ignored.
pub const SPL_RPC_SPAN_IN_PLACE: u32 = 1;

/// If the timeout passes, the connection stays. The call completes as `held`, and is released when its
/// reply has come and been dropped. Over RDMA that reply may still land in registered ranges, unless the
/// call was a blocking one.
pub const SPL_RPC_ABANDON_WHEN_LATE: u32 = 1;

/// A part of a request, or a range of a reply.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_rpc_span {
    /// The first byte. A part is only read.
    pub data: *mut c_void,
    /// The length in bytes.
    pub len: usize,
    /// Where the bytes lie.
    pub device: spl_device,
    /// Zero, or for a part `SPL_RPC_SPAN_IN_PLACE`.
    pub flags: u32,
}

/// What a call sends, and where its reply goes. The arrays may be reused once the function returns.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_rpc_message {
    /// `sizeof(spl_rpc_message)`.
    pub size: usize,
    /// The application's number for what is asked, up to 65,535.
    pub op: u32,
    /// Zero or `SPL_RPC_ABANDON_WHEN_LATE`.
    pub flags: u32,
    /// A number that the server echoes. Any other echo breaks the connection.
    pub generation: u64,
    /// The request is these, end to end.
    pub parts: *const spl_rpc_span,
    /// At most 16.
    pub part_count: usize,
    /// The reply fills these in order.
    pub ranges: *const spl_rpc_span,
    /// At most 16.
    pub range_count: usize,
}

// SAFETY: it starts with its size, and is integers and pointers with no padding.
unsafe impl Growable for spl_rpc_message {
    const NAME: &str = "spl_rpc_message";
}

/// Lends `run` the call that a message describes.
///
/// # Safety
/// The pointer and the memory that it describes keep the header's conventions.
#[inline]
unsafe fn with_call<T>(message: *const spl_rpc_message, run: impl FnOnce(&Call<'_>) -> Result<T>) -> Result<T> {
    // SAFETY: the caller vouches for the pointers and the memory.
    unsafe {
        let given = Growable::read(message)?;
        let op = given.op.try_into().map_err(|_| Failure::invalid(format_args!("`op` is {}, over 65535", given.op)))?;
        let mut call = Call::new(op);
        match given.flags {
            0 => call.generation(given.generation),
            SPL_RPC_ABANDON_WHEN_LATE => call.generation(given.generation).abandon_when_late(),
            other => return Err(unknown_value("flags", other)),
        };
        for part in array(given.parts, given.part_count, "parts")? {
            match part.flags {
                0 => call.part_lent(&foreign(part.data, part.len, part.device)?),
                SPL_RPC_SPAN_IN_PLACE => call.part_in_place(part.len),
                other => return Err(unknown_value("flags", other)),
            };
        }
        for range in array(given.ranges, given.range_count, "ranges")? {
            match range.flags {
                0 => call.reply_lent(&foreign(range.data, range.len, range.device)?),
                other => return Err(unknown_value("flags", other)),
            };
        }
        run(&call)
    }
}

/// Sends a request, and completes when its reply is in place. The completion has the reply's `len`, the
/// generation as its `tag`, and the handler's `reply_status`; a negative one fails it with
/// `SPL_ERROR_REMOTE`. A client's requests leave, and are answered, in order.
///
/// A timeout covers sending too. It breaks the connection before the completion, unless the call is to
/// be abandoned, as a cancelled call always is. `then` takes only calls whose reply goes to host memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_rpc_call(
    lane: *mut spl_lane,
    token: u64,
    client: spl_rpc_client,
    message: *const spl_rpc_message,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers and the memory.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            let (client, options) = (to_client(client)?, read_options(options)?);
            with_call(message, |call| Ok(state.lane.rpc_call(key, client, call, Buffer::from(Vec::new()), &options)?))
        })
    }
}

/// `spl_rpc_call`, waiting for a place among the calls in flight and then for the reply. With
/// `SPL_ERROR_REMOTE`, the handler's status goes to `remote_status`. That and `result` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_rpc_call_blocking(
    lane: *mut spl_lane,
    client: spl_rpc_client,
    message: *const spl_rpc_message,
    options: *const spl_options,
    result: *mut spl_event,
    remote_status: *mut i32,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers and the memory.
    unsafe {
        complete_on(lane, ResultOutput::Maybe(result), |state| {
            let (client, options) = (to_client(client)?, read_options(options)?);
            with_call(message, |call| {
                let called = state.lane.rpc_call_blocking(client, call, &mut [], &options);
                if let Some(status) = called.as_ref().err().and_then(spinlane::Error::remote_status) {
                    Output::optional(remote_status).finish(status)?;
                }
                Ok(called?)
            })
        })
    }
}
