//! The quick way through the calls of small messages. It takes host memory with nothing but a timeout, in structs of
//! this release's size. Anything else, and every refusal, is left to the call's general form.

use spinlane::Operation;
use spinlane::bindings::PlainCall;

use crate::argument::Output;
use crate::guard::Opaque;
use crate::lane::{LaneState, spl_lane, spl_operation};
use crate::memory::{SPL_DEVICE_CPU, spl_device};
use crate::options::{only_timeout_ns, spl_options};
use crate::status::spl_status;
use crate::tokens::Tokens;

/// None unless the call is plain.
///
/// # Safety
/// `options` keeps the header's conventions.
#[inline(always)]
pub(crate) unsafe fn plain_call(
    token: u64,
    (address, len, device): (usize, usize, spl_device),
    options: *const spl_options,
) -> Option<PlainCall> {
    // It is not null, and its end is far from wrapping round.
    let is_array = (address.wrapping_sub(1) | len) >> (usize::BITS - 2) == 0;
    // SAFETY: the caller vouches for the pointer.
    let timeout_ns = unsafe { only_timeout_ns(options) }?;
    (is_array && device == SPL_DEVICE_CPU && Tokens::is_passed_on(token)).then_some(PlainCall {
        token,
        address,
        len,
        timeout_ns,
    })
}

/// Runs the body of a function that starts a plain operation. None means that nothing has happened.
///
/// # Safety
/// The pointers keep the header's conventions.
#[inline(always)]
pub(crate) unsafe fn start_plain(
    lane: *mut spl_lane,
    operation: *mut spl_operation,
    submit: impl FnOnce(&mut LaneState) -> Option<Operation>,
) -> Option<spl_status> {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        spl_lane::try_mut(
            lane,
            #[inline(always)]
            |state| Output::optional(operation).finish(submit(state)?.to_raw()).ok(),
        )
    }
}
