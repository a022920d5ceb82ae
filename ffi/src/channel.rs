//! The channel: messages to one peer, in order.

use std::ffi::c_void;

use spinlane::Peer;

use crate::endpoint::{spl_peer, spl_sender, to_peer, to_sender};
use crate::event::{ResultOutput, complete_on, spl_event};
use crate::label::{only_tag, read_label, spl_label};
use crate::lane::{spl_lane, spl_operation, start_on};
use crate::memory::{foreign, spl_device};
use crate::options::{read_options, spl_options};
use crate::plain::{plain_call, start_plain};
use crate::status::spl_status;

/// Sends the `len` bytes at `data`, which lie on `device`. The message may have any size, and the send
/// completes when the receiver has all of it.
///
/// A send that times out or is cancelled is taken back, unless the receiver has begun on it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_send(
    lane: *mut spl_lane,
    token: u64,
    peer: spl_peer,
    data: *const c_void,
    len: usize,
    device: spl_device,
    label: *const spl_label,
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
                state.lane.send_plain(call, Peer::from_raw(peer)?, only_tag(label)?)
            },
        );
        status.unwrap_or_else(|| send_in_general(lane, token, peer, data, len, device, label, options, operation))
    }
}

/// # Safety
/// As for `spl_send`.
#[inline(never)]
#[expect(clippy::too_many_arguments)]
unsafe fn send_in_general(
    lane: *mut spl_lane,
    token: u64,
    peer: spl_peer,
    data: *const c_void,
    len: usize,
    device: spl_device,
    label: *const spl_label,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers and the memory.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            let source = foreign(data, len, device)?;
            Ok(state.lane.send(key, to_peer(peer)?, source, read_label(label)?, &read_options(options)?)?)
        })
    }
}

/// `spl_send`, returning when the receiver has the message. Two peers that both send before they
/// receive must use the other form. `result` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_send_blocking(
    lane: *mut spl_lane,
    peer: spl_peer,
    data: *const c_void,
    len: usize,
    device: spl_device,
    label: *const spl_label,
    options: *const spl_options,
    result: *mut spl_event,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers and the memory.
    unsafe {
        complete_on(lane, ResultOutput::Maybe(result), |state| {
            let source = foreign(data, len, device)?;
            Ok(state.lane.send_blocking(to_peer(peer)?, &source, read_label(label)?, &read_options(options)?)?)
        })
    }
}

/// Receives the next message into the `len` bytes at `data`. Receives from one peer complete in the
/// order of its messages.
///
/// If the message is longer, the receive fails with `SPL_ERROR_TOO_SMALL`, its completion describes the
/// message, and the message stays first in line.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_recv(
    lane: *mut spl_lane,
    token: u64,
    from: spl_sender,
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
                state.lane.recv_plain(call, || to_sender(&state.endpoints, from))
            },
        );
        status.unwrap_or_else(|| recv_in_general(lane, token, from, data, len, device, options, operation))
    }
}

/// # Safety
/// As for `spl_recv`.
#[inline(never)]
#[expect(clippy::too_many_arguments)]
unsafe fn recv_in_general(
    lane: *mut spl_lane,
    token: u64,
    from: spl_sender,
    data: *mut c_void,
    len: usize,
    device: spl_device,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers and the memory.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            Ok(state.lane.recv(key, state.sender(from)?, foreign(data, len, device)?, &read_options(options)?)?)
        })
    }
}

/// `spl_recv`, waiting for the message. `result` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_recv_blocking(
    lane: *mut spl_lane,
    from: spl_sender,
    data: *mut c_void,
    len: usize,
    device: spl_device,
    options: *const spl_options,
    result: *mut spl_event,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers and the memory.
    unsafe {
        complete_on(lane, ResultOutput::Maybe(result), |state| {
            let mut destination = foreign(data, len, device)?;
            Ok(state.lane.recv_blocking(state.sender(from)?, &mut destination, &read_options(options)?)?)
        })
    }
}

/// Drops the next message unread. Its send fails with `SPL_ERROR_DECLINED`, unless it came inline.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_skip(
    lane: *mut spl_lane,
    token: u64,
    from: spl_sender,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            Ok(state.lane.skip(key, state.sender(from)?, &read_options(options)?)?)
        })
    }
}
