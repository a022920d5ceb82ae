//! Tickets: messages for whoever is handed their name.

use std::ffi::c_void;
use std::ptr::NonNull;

use spinlane::{Endpoint, Operation, Ticket};

use crate::argument::{Output, array, null_error, timeout};
use crate::endpoint::{spl_endpoint, to_endpoint};
use crate::event::{ResultOutput, complete_on, spl_event};
use crate::guard::{Failure, Opaque, Result, guard};
use crate::lane::{spl_lane, spl_operation, start_on};
use crate::memory::{foreign, spl_device};
use crate::options::{read_options, spl_options};
use crate::plain::{plain_call, start_plain};
use crate::status::spl_status;

/// No ticket is longer than this, in this release or a later one.
pub const SPL_MAX_TICKET_BYTES: usize = 512;

const _: () = assert!(SPL_MAX_TICKET_BYTES == Ticket::MAX_BYTES);

/// Lets one reader, in any process on this host, get the message of one put. Carry its first `len`
/// `bytes` by any means, and read them with `spl_ticket_from_bytes`.
#[repr(C)]
pub struct spl_ticket {
    /// How many of the bytes count.
    pub len: usize,
    /// The same bytes as in the other languages' APIs, then zeros.
    pub bytes: [u8; SPL_MAX_TICKET_BYTES],
}

impl spl_ticket {
    /// For one that is all zeros.
    fn fill(&mut self, ticket: &Ticket) {
        self.len = ticket.as_bytes().len();
        self.bytes[..self.len].copy_from_slice(ticket.as_bytes());
    }
}

impl From<Ticket> for spl_ticket {
    #[inline]
    fn from(ticket: Ticket) -> Self {
        let mut converted = Self { len: 0, bytes: [0; SPL_MAX_TICKET_BYTES] };
        converted.fill(&ticket);
        converted
    }
}

/// # Safety
/// The pointer keeps the header's conventions.
#[inline]
pub(crate) unsafe fn read_ticket(ticket: *const spl_ticket) -> Result<Ticket> {
    // SAFETY: the caller vouches for the pointer.
    Ok(Ticket::from_bytes(unsafe { ticket_bytes(ticket) }?)?)
}

/// # Safety
/// The pointer keeps the header's conventions during `'a`.
#[inline]
unsafe fn ticket_bytes<'a>(ticket: *const spl_ticket) -> Result<&'a [u8]> {
    if ticket.is_null() {
        return Err(null_error("ticket"));
    }
    // SAFETY: the caller vouches for the pointer. It may lie unaligned in a received packet, with
    // the bytes past `len` never set.
    unsafe {
        let len = (&raw const (*ticket).len).read_unaligned();
        if len > SPL_MAX_TICKET_BYTES {
            return Err(Failure::invalid(format_args!("the ticket's `len` is {len}, over SPL_MAX_TICKET_BYTES")));
        }
        Ok(std::slice::from_raw_parts((&raw const (*ticket).bytes).cast(), len))
    }
}

/// Starts a put by `submit`, and writes its ticket.
///
/// # Safety
/// The pointer keeps the header's conventions.
#[inline]
pub(crate) unsafe fn issue(
    ticket: *mut spl_ticket,
    submit: impl FnOnce() -> Result<(Operation, Ticket)>,
) -> Result<Operation> {
    // SAFETY: the caller vouches for the pointer.
    let output = unsafe { Output::required(ticket, "ticket") }?;
    let (operation, issued) = submit()?;
    output.finish(issued.into()).map(|()| operation)
}

/// Checks bytes that a control plane has carried, and makes a ticket of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_ticket_from_bytes(
    bytes: *const c_void,
    len: usize,
    ticket: *mut spl_ticket,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    guard(|| unsafe {
        Output::required(ticket, "ticket")?.finish(Ticket::from_bytes(array(bytes.cast(), len, "bytes")?)?.into())
    })
}

/// Gives the length of a ticket's message, which is how much room a get needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_ticket_message_len(ticket: *const spl_ticket, len: *mut usize) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    guard(|| unsafe { Output::required(len, "len")?.finish(read_ticket(ticket)?.message_len()) })
}

/// Copies a message into the pool, for one reader to get. The ticket may be handed over at once, since
/// its reader follows the copy as this lane makes it.
///
/// Puts wait for credit in the order of their arrival. One completes when it has been read, declined or
/// taken back; without a timeout, a lost ticket keeps its credit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_put(
    lane: *mut spl_lane,
    token: u64,
    endpoint: spl_endpoint,
    data: *const c_void,
    len: usize,
    device: spl_device,
    options: *const spl_options,
    ticket: *mut spl_ticket,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers and the memory.
    unsafe {
        let status = start_plain(
            lane,
            operation,
            #[inline(always)]
            |state| {
                let call = plain_call(token, (data.expose_provenance(), len, device), options)?;
                let (endpoint, output) =
                    (Endpoint::from_raw(endpoint)?, NonNull::new(ticket).filter(|it| it.is_aligned())?);
                let put = state.lane.put_plain(call, endpoint)?;
                output.write_bytes(0, 1);
                (*output.as_ptr()).fill(&state.lane.plain_ticket(put, endpoint, len));
                Some(put)
            },
        );
        status.unwrap_or_else(|| put_in_general(lane, token, endpoint, data, len, device, options, ticket, operation))
    }
}

/// # Safety
/// As for `spl_put`.
#[inline(never)]
#[expect(clippy::too_many_arguments)]
unsafe fn put_in_general(
    lane: *mut spl_lane,
    token: u64,
    endpoint: spl_endpoint,
    data: *const c_void,
    len: usize,
    device: spl_device,
    options: *const spl_options,
    ticket: *mut spl_ticket,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers and the memory.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            let (source, options) = (foreign(data, len, device)?, read_options(options)?);
            issue(ticket, || Ok(state.lane.put(key, to_endpoint(endpoint)?, source, &options)?))
        })
    }
}

/// `spl_put`, returning once `data` has been copied into the pool. The ticket then works whether or not
/// this lane is polled, until the timeout passes. The put has no completion; `spl_flush` waits for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_put_blocking(
    lane: *mut spl_lane,
    endpoint: spl_endpoint,
    data: *const c_void,
    len: usize,
    device: spl_device,
    options: *const spl_options,
    ticket: *mut spl_ticket,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers and the memory.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            let (output, source) = (Output::required(ticket, "ticket")?, foreign(data, len, device)?);
            output.finish(state.lane.put_blocking(to_endpoint(endpoint)?, &source, &read_options(options)?)?.into())
        })
    }
}

/// Waits until every `spl_put_blocking` so far has ended, for `timeout_ns`, which may be 0 or
/// `SPL_FOREVER`. It fails as the first of them that has failed since the last flush, or with
/// `SPL_ERROR_TIMED_OUT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_flush(lane: *mut spl_lane, timeout_ns: u64) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    unsafe { spl_lane::with_mut(lane, |state| Ok(state.lane.flush(timeout(timeout_ns))?)) }
}

/// Copies a ticket's message into the `len` bytes at `data`, connecting `endpoint` to its owner on
/// first use.
///
/// A ticket works once. A get that is refused, or that fails before any bytes are there to read, leaves
/// it usable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_get(
    lane: *mut spl_lane,
    token: u64,
    endpoint: spl_endpoint,
    ticket: *const spl_ticket,
    data: *mut c_void,
    len: usize,
    device: spl_device,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers and the memory.
    unsafe {
        let status = start_plain(
            lane,
            operation,
            #[inline(always)]
            |state| {
                let call = plain_call(token, (data.expose_provenance(), len, device), options)?;
                let ticket = Ticket::from_bytes(ticket_bytes(ticket).ok()?);
                state.lane.get_plain(call, Endpoint::from_raw(endpoint)?, ticket.as_ref().ok()?)
            },
        );
        status.unwrap_or_else(|| get_in_general(lane, token, endpoint, ticket, data, len, device, options, operation))
    }
}

/// # Safety
/// As for `spl_get`.
#[inline(never)]
#[expect(clippy::too_many_arguments)]
unsafe fn get_in_general(
    lane: *mut spl_lane,
    token: u64,
    endpoint: spl_endpoint,
    ticket: *const spl_ticket,
    data: *mut c_void,
    len: usize,
    device: spl_device,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers and the memory.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            let (ticket, destination) = (read_ticket(ticket)?, foreign(data, len, device)?);
            Ok(state.lane.get(key, to_endpoint(endpoint)?, &ticket, destination, &read_options(options)?)?)
        })
    }
}

/// `spl_get`, waiting for the message. `result` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_get_blocking(
    lane: *mut spl_lane,
    endpoint: spl_endpoint,
    ticket: *const spl_ticket,
    data: *mut c_void,
    len: usize,
    device: spl_device,
    options: *const spl_options,
    result: *mut spl_event,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers and the memory.
    unsafe {
        complete_on(lane, ResultOutput::Maybe(result), |state| {
            let (ticket, mut destination) = (read_ticket(ticket)?, foreign(data, len, device)?);
            Ok(state.lane.get_blocking(to_endpoint(endpoint)?, &ticket, &mut destination, &read_options(options)?)?)
        })
    }
}

/// Gives a ticket's credit back unread. Its put fails with `SPL_ERROR_DECLINED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_decline(
    lane: *mut spl_lane,
    token: u64,
    endpoint: spl_endpoint,
    ticket: *const spl_ticket,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            Ok(state.lane.decline(key, to_endpoint(endpoint)?, &read_ticket(ticket)?, &read_options(options)?)?)
        })
    }
}

/// `spl_decline`, waiting until it is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_decline_blocking(
    lane: *mut spl_lane,
    endpoint: spl_endpoint,
    ticket: *const spl_ticket,
    options: *const spl_options,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            Ok(state.lane.decline_blocking(to_endpoint(endpoint)?, &read_ticket(ticket)?, &read_options(options)?)?)
        })
    }
}
