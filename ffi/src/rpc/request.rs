//! Requests, as a server's handler has them.

use std::ffi::c_void;
use std::mem::ManuallyDrop;

use spinlane::rpc::Request;

use crate::argument::{Growable, StructOutput, null_error};
use crate::guard::{Result, guard};
use crate::status::spl_status;

/// A request that awaits its answer. One thread at a time uses it.
pub struct spl_rpc_request;

/// What was asked, and where the reply goes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_rpc_request_info {
    /// `sizeof(spl_rpc_request_info)`.
    pub size: usize,
    /// The application's number for what is asked. It is never `SPL_RPC_OP_ECHO`.
    pub op: u32,
    /// An `SPL_RPC_BACKEND_` constant.
    pub backend: u32,
    /// The client's count of its requests.
    pub id: u64,
    /// The caller's number, which the answer echoes.
    pub generation: u64,
    /// Its connection's number in this server, from 1.
    pub connection: u64,
    /// Its bytes, which the client cannot change any more.
    pub payload: *const c_void,
    /// Their length.
    pub payload_len: usize,
    /// The room for the reply. It may hold earlier replies of the same connection.
    pub reply: *mut c_void,
    /// Its length.
    pub reply_capacity: usize,
}

// SAFETY: it starts with its size, and is integers and pointers with no padding.
unsafe impl Growable for spl_rpc_request_info {
    const NAME: &str = "spl_rpc_request_info";
}

/// # Safety
/// The pointer is null, or a request that has not been answered and that no other thread is using.
#[inline]
unsafe fn borrow(request: *mut spl_rpc_request) -> Result<ManuallyDrop<Request>> {
    if request.is_null() {
        return Err(null_error("request"));
    }
    // SAFETY: the caller vouches for the pointer.
    Ok(ManuallyDrop::new(unsafe { Request::from_raw(request.cast()) }))
}

/// Describes a request. Its pointers last until the answer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_rpc_request_get_info(
    request: *mut spl_rpc_request,
    info: *mut spl_rpc_request_info,
) -> spl_status {
    guard(|| {
        // SAFETY: the header's conventions cover the pointers.
        let (mut request, output) = unsafe { (borrow(request)?, StructOutput::required(info, "info")?) };
        let reply = std::ptr::from_mut(request.reply());
        output.finish(spl_rpc_request_info {
            size: 0,
            op: request.op().into(),
            backend: request.backend().code(),
            id: request.id(),
            generation: request.generation(),
            connection: request.connection(),
            payload: request.payload().as_ptr().cast(),
            payload_len: request.payload().len(),
            reply: reply.cast(),
            reply_capacity: reply.len(),
        })
    })
}

/// Says that these bytes of the reply are final. Over RDMA they leave now, in any order. Over the other
/// backends they wait for the answer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_rpc_ready(request: *mut spl_rpc_request, offset: usize, len: usize) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    guard(|| Ok(unsafe { borrow(request) }?.ready(offset..offset.saturating_add(len))?))
}

/// Answers with the first `len` bytes of the reply, and frees the request. A negative `reply_status` is
/// a failure and has no reply. If `len` is over the capacity, the status becomes -6. A connection's
/// answers leave in the order of its requests.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_rpc_answer(request: *mut spl_rpc_request, reply_status: i32, len: usize) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    guard(|| unsafe { borrow(request) }.map(|request| ManuallyDrop::into_inner(request).answer(reply_status, len)))
}
