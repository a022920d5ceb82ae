//! In place, for the sender: reservations, and ranges of shareable buffers.

use spinlane::{Buffer, Lane, Refused};

use crate::argument::{Growable, StructOutput};
use crate::endpoint::{spl_endpoint, spl_peer, to_endpoint, to_peer};
use crate::event::{SPL_EVENT_COMPLETED, keep, spl_event};
use crate::guard::{Failure, Opaque, Result};
use crate::label::{read_label, spl_label};
use crate::lane::{LaneState, spl_lane, spl_operation, start_for, start_on};
use crate::memory::{spl_buffer, spl_device, to_device};
use crate::options::{read_options, spl_options};
use crate::status::spl_status;
use crate::ticket::{issue, spl_ticket};
use crate::tokens::Purpose;

/// A piece of an endpoint's pool, to fill and publish. It belongs to its lane and is never zero.
pub type spl_reservation = u64;

impl LaneState {
    /// Hands the first `len` bytes of a reservation to `publish`, and keeps it if that refuses.
    #[inline]
    fn lend<T>(
        &mut self,
        reservation: spl_reservation,
        len: usize,
        publish: impl FnOnce(&mut Lane, Buffer) -> std::result::Result<T, Refused>,
    ) -> Result<T> {
        let mut buffer = self.holdings.take_reservation(reservation)?;
        let (error, returned) = match buffer.set_len(len) {
            Err(error) => (error, buffer),
            Ok(()) => match publish(&mut self.lane, buffer) {
                Ok(accepted) => return Ok(accepted),
                Err(Refused { error, returned, .. }) => (error, returned),
            },
        };
        self.holdings.restore_reservation(reservation, returned);
        Err(error.into())
    }
}

/// A range of a shareable buffer, which keeps the memory if the buffer is freed.
///
/// # Safety
/// The pointer keeps the header's conventions, and nothing writes the range while it is in flight.
#[inline]
unsafe fn range(buffer: *const spl_buffer, offset: usize, len: usize) -> Result<Buffer> {
    // SAFETY: the caller vouches for the pointer.
    let whole = unsafe { spl_buffer::get(buffer) }?;
    let Some(end) = offset.checked_add(len).filter(|&end| end <= whole.len()) else {
        let limit = whole.len();
        return Err(Failure::invalid(format_args!("{len} bytes at {offset} do not fit in a buffer of {limit}")));
    };
    // SAFETY: the caller vouches for the range.
    unsafe { whole.alias(offset..end) }.map_err(|error| {
        Failure::new(error.kind(), "only a buffer from spl_buffer_new_shareable or spl_buffer_from_fd can be published")
    })
}

/// Takes `len` bytes of the endpoint's pool on `device`, waiting for credit in turn with puts. The
/// completion has the `reservation` and its `data`, with any contents.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_reserve(
    lane: *mut spl_lane,
    token: u64,
    endpoint: spl_endpoint,
    len: usize,
    device: spl_device,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_for(Purpose::Reserve, lane, token, operation, |state, key| {
            Ok(state.lane.reserve(key, to_endpoint(endpoint)?, to_device(device)?, len, &read_options(options)?)?)
        })
    }
}

/// `spl_reserve`, waiting for the credit. `result` has the `reservation` and its `data`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_reserve_blocking(
    lane: *mut spl_lane,
    endpoint: spl_endpoint,
    len: usize,
    device: spl_device,
    options: *const spl_options,
    result: *mut spl_event,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            let (output, options) = (StructOutput::required(result, "result")?, read_options(options)?);
            let buffer = state.lane.reserve_blocking(to_endpoint(endpoint)?, to_device(device)?, len, &options)?;
            let mut event = spl_event { kind: SPL_EVENT_COMPLETED, len, ..spl_event::ZERO };
            keep(&mut state.holdings, buffer, Purpose::Reserve, &mut event);
            output.finish(event)
        })
    }
}

/// Gives a reservation's credit back. If it is in flight, the operation carries on with the same bytes,
/// and the credit returns when its end has been polled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_reservation_free(lane: *mut spl_lane, reservation: spl_reservation) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    unsafe { spl_lane::with_mut(lane, |state| state.holdings.free_reservation(reservation)) }
}

/// `spl_send` with no copy, for the first `len` bytes of a reservation on the peer's endpoint. Once it
/// has completed, the reservation can be filled and published again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_publish(
    lane: *mut spl_lane,
    token: u64,
    peer: spl_peer,
    reservation: spl_reservation,
    len: usize,
    label: *const spl_label,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_for(Purpose::Publish(reservation), lane, token, operation, |state, key| {
            let (peer, label, options) = (to_peer(peer)?, read_label(label)?, read_options(options)?);
            state.lend(reservation, len, |lane, source| lane.publish(key, peer, source, label, &options))
        })
    }
}

/// `spl_put` with no copy, for the first `len` bytes of a reservation on this endpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_publish_ticket(
    lane: *mut spl_lane,
    token: u64,
    endpoint: spl_endpoint,
    reservation: spl_reservation,
    len: usize,
    options: *const spl_options,
    ticket: *mut spl_ticket,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_for(Purpose::Publish(reservation), lane, token, operation, |state, key| {
            let (endpoint, options) = (to_endpoint(endpoint)?, read_options(options)?);
            issue(ticket, || {
                state.lend(reservation, len, |lane, source| lane.publish_ticket(key, endpoint, source, &options))
            })
        })
    }
}

/// `spl_send` with no copy, for `len` bytes of a shareable buffer from `offset` on. Any ranges, even
/// the same one, may be in flight at once and on any lanes. Do not write a range that is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_publish_range(
    lane: *mut spl_lane,
    token: u64,
    peer: spl_peer,
    buffer: *const spl_buffer,
    offset: usize,
    len: usize,
    label: *const spl_label,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            let source = range(buffer, offset, len)?;
            Ok(state.lane.publish(key, to_peer(peer)?, source, read_label(label)?, &read_options(options)?)?)
        })
    }
}

/// `spl_put` with no copy, for a range as in `spl_publish_range`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_publish_range_ticket(
    lane: *mut spl_lane,
    token: u64,
    endpoint: spl_endpoint,
    buffer: *const spl_buffer,
    offset: usize,
    len: usize,
    options: *const spl_options,
    ticket: *mut spl_ticket,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            let (source, options) = (range(buffer, offset, len)?, read_options(options)?);
            issue(ticket, || Ok(state.lane.publish_ticket(key, to_endpoint(endpoint)?, source, &options)?))
        })
    }
}
