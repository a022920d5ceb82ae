//! In place, for the reader: loans.

use crate::endpoint::{spl_endpoint, spl_sender, to_endpoint};
use crate::event::{ResultOutput, complete_on, spl_event};
use crate::guard::Opaque;
use crate::lane::{spl_lane, spl_operation, start_on};
use crate::options::{read_options, spl_options};
use crate::status::spl_status;
use crate::ticket::{read_ticket, spl_ticket};

/// A peer's message, mapped read-only where it lies. It belongs to its lane and is never zero.
///
/// The sender's operation completes when the loan ends. The bytes stay as they are until then, unless
/// either side closes the connection; a release that succeeds proves that they did.
pub type spl_loan = u64;

/// `spl_recv` with no copy: the completion has the `loan`, with its `data`, `len` and `device`.
///
/// A message that was sent by copy and is over the peer quota never lies whole anywhere. It fails the
/// borrow with `SPL_ERROR_TOO_LARGE`, and stays first in line.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_borrow(
    lane: *mut spl_lane,
    token: u64,
    from: spl_sender,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            Ok(state.lane.borrow(key, state.sender(from)?, &read_options(options)?)?)
        })
    }
}

/// `spl_borrow`, waiting for the message. `result` has the `loan`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_borrow_blocking(
    lane: *mut spl_lane,
    from: spl_sender,
    options: *const spl_options,
    result: *mut spl_event,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        complete_on(lane, ResultOutput::Always(result), |state| {
            Ok(state.lane.borrow_blocking(state.sender(from)?, &read_options(options)?)?)
        })
    }
}

/// `spl_get` with no copy: the completion has the `loan`, with its `data`, `len` and `device`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_borrow_ticket(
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
            Ok(state.lane.borrow_ticket(key, to_endpoint(endpoint)?, &read_ticket(ticket)?, &read_options(options)?)?)
        })
    }
}

/// `spl_borrow_ticket`, waiting for the message. `result` has the `loan`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_borrow_ticket_blocking(
    lane: *mut spl_lane,
    endpoint: spl_endpoint,
    ticket: *const spl_ticket,
    options: *const spl_options,
    result: *mut spl_event,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        complete_on(lane, ResultOutput::Always(result), |state| {
            let (endpoint, ticket) = (to_endpoint(endpoint)?, read_ticket(ticket)?);
            Ok(state.lane.borrow_ticket_blocking(endpoint, &ticket, &read_options(options)?)?)
        })
    }
}

/// Ends a loan, `after` the kernels that read it. A completion with `SPL_OK` proves that the message
/// was the sender's for the whole loan. If the call is refused, the loan goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_release(
    lane: *mut spl_lane,
    token: u64,
    loan: spl_loan,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            let options = read_options(options)?;
            state.holdings.end_loan(loan, |loan| {
                state.lane.release(key, loan, &options).map_err(|refused| (refused.error.into(), refused.returned))
            })
        })
    }
}

/// `spl_release`, at once. The loan has ended even if this fails. To release after a stream, use the
/// other form.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_release_blocking(lane: *mut spl_lane, loan: spl_loan) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            Ok(state.holdings.end_loan(loan, |loan| Ok(state.lane.release_blocking(loan)))??)
        })
    }
}

/// Ends a loan when the lane next advances, with no completion and so with no proof.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_loan_free(lane: *mut spl_lane, loan: spl_loan) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    unsafe { spl_lane::with_mut(lane, |state| state.holdings.end_loan(loan, Ok).map(drop)) }
}
