//! The functions of `ofl_req`.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};

use spinlane::rpc::{Backend, Request};

use crate::failure::{EINVAL, OK, guard, write_output};

pub type ofl_handler_fn = unsafe extern "C" fn(user: *mut c_void, req: *mut ofl_req) -> i32;

/// It lives on the stack of its connection's thread, and any thread may use it meanwhile.
pub struct ofl_req {
    op: u16,
    id: u64,
    generation: u64,
    connection: u64,
    backend: c_int,
    payload: *const [u8],
    reply: *mut [u8],
    reply_len: AtomicU32,
    /// Locked only to send a piece early.
    request: Mutex<Request>,
}

/// A C handler, and the pointer that it is called with.
#[derive(Clone, Copy)]
pub(crate) struct CHandler {
    function: ofl_handler_fn,
    user: *mut c_void,
}

// SAFETY: the caller of `new` vouches for that.
unsafe impl Send for CHandler {}

impl CHandler {
    /// # Safety
    /// Any number of threads may call `function` with `user`, for as long as a copy of this is used.
    pub(crate) unsafe fn new(function: ofl_handler_fn, user: *mut c_void) -> Self {
        Self { function, user }
    }
}

/// Has a C handler answer a request. `earlier_connections` came before its server's last start.
#[inline]
pub(crate) fn serve(mut request: Request, handler: CHandler, earlier_connections: u64) {
    let req = ofl_req {
        op: request.op(),
        id: request.id(),
        generation: request.generation(),
        connection: earlier_connections + request.connection(),
        backend: request.backend().code() as c_int,
        payload: request.payload(),
        reply: request.reply(),
        reply_len: AtomicU32::new(0),
        request: Mutex::new(request),
    };
    // SAFETY: `CHandler::new` vouched for the handler, and every function takes the request as shared.
    let status = unsafe { (handler.function)(handler.user, std::ptr::from_ref(&req).cast_mut()) };
    let request = req.request.into_inner().unwrap_or_else(PoisonError::into_inner);
    // ofl's backends differ: over TCP a length that is too large hides a negative status, and over RDMA it does not.
    let keeps_status = status < 0 && request.backend() == Backend::Rdma;
    request.answer(status, if keeps_status { 0 } else { req.reply_len.into_inner() as usize });
}

/// Defines the functions that read one field. For null they give 0.
macro_rules! getters {
    ($($name:ident: $field:ident -> $type:ty;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(req: *const ofl_req) -> $type {
            // SAFETY: the header covers the pointer.
            unsafe { req.as_ref() }.map_or(0, |req| req.$field)
        }
    )*};
}

getters! {
    ofl_req_op: op -> u16;
    ofl_req_id: id -> u64;
    ofl_req_generation: generation -> u64;
    ofl_req_conn_id: connection -> u64;
    ofl_req_backend: backend -> c_int;
}

/// Gives C the start and the length of `bytes`.
///
/// # Safety
/// `len` is null or can be written.
#[inline]
unsafe fn expose_bytes(bytes: Option<*const [u8]>, len: *mut u32) -> *mut c_void {
    // SAFETY: the caller vouches for the pointer.
    unsafe { write_output(len, bytes.map_or(0, |bytes| bytes.len() as u32)) };
    bytes.map_or(std::ptr::null_mut(), |bytes| bytes.cast_mut().cast())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_req_payload(req: *const ofl_req, len: *mut u32) -> *const c_void {
    // SAFETY: the header covers the pointers.
    unsafe { expose_bytes(req.as_ref().map(|req| req.payload), len) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_req_resp_buf(req: *mut ofl_req, capacity: *mut u32) -> *mut c_void {
    // SAFETY: the header covers the pointers.
    unsafe { expose_bytes(req.as_ref().map(|req| req.reply.cast_const()), capacity) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_req_ready(req: *mut ofl_req, offset: u32, len: u32) -> c_int {
    // SAFETY: the header covers the pointer.
    let Some(req) = (unsafe { req.as_ref() }) else { return EINVAL };
    let bytes = offset as usize..offset as usize + len as usize;
    let sent = guard(|| Ok(req.request.lock().unwrap_or_else(PoisonError::into_inner).ready(bytes)?));
    sent.map_or_else(|failure| failure.code(), |()| OK)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_req_set_len(req: *mut ofl_req, len: u32) {
    // SAFETY: the header covers the pointer.
    if let Some(req) = unsafe { req.as_ref() } {
        // Relaxed: a handler waits for its other threads before it returns.
        req.reply_len.store(len, Ordering::Relaxed);
    }
}
