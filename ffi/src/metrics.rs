//! Counters, levels and times, as text.

use std::ffi::c_char;

use spinlane::cache;
use spinlane::metrics::{on_host, prometheus};

use crate::argument::Output;
use crate::guard::{Opaque, Result, guard};
use crate::lane::spl_lane;
use crate::status::spl_status;

/// # Safety
/// The pointers keep the header's conventions.
unsafe fn write_text(whole: &str, text: *mut c_char, capacity: usize, len: *mut usize) -> Result<()> {
    // SAFETY: the caller vouches for the pointer.
    let output = unsafe { Output::required(len, "len") }?;
    if capacity > 0 {
        let fitting = &whole.as_bytes()[..whole.len().min(capacity - 1)];
        // SAFETY: the caller vouches for the room.
        unsafe { crate::nixl::write_bytes(&[fitting, b"\0"].concat(), text.cast(), capacity, "text") }?;
    }
    output.finish(whole.len())
}

/// Writes the lane's metrics in Prometheus's text format, as `snprintf` would: `len` is the whole
/// text's length, so the text has been cut unless that is less than `capacity`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_lane_metrics(
    lane: *const spl_lane,
    text: *mut c_char,
    capacity: usize,
    len: *mut usize,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe { spl_lane::with(lane, |state| write_text(&prometheus(&[state.lane.metrics()?]), text, capacity, len)) }
}

/// The same for every lane and cache daemon on this host that the caller may inspect. Any thread may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_host_metrics(text: *mut c_char, capacity: usize, len: *mut usize) -> spl_status {
    guard(|| {
        let whole = prometheus(&on_host()?) + &cache::prometheus(&cache::on_host()?);
        // SAFETY: the header's conventions cover the pointers.
        unsafe { write_text(&whole, text, capacity, len) }
    })
}
