//! Status numbers and error text.

use std::ffi::{CString, c_char};
use std::sync::LazyLock;

use spinlane::ErrorKind;

use crate::guard;

/// `SPL_OK` or an `SPL_ERROR_` number. The numbers never change.
pub type spl_status = i32;

/// Success.
pub const SPL_OK: spl_status = 0;
/// An argument is not valid.
pub const SPL_ERROR_INVALID_ARGUMENT: spl_status = 1;
/// A table is full.
pub const SPL_ERROR_FULL: spl_status = 2;
/// The message is too large.
pub const SPL_ERROR_TOO_LARGE: spl_status = 3;
/// The destination is too small.
pub const SPL_ERROR_TOO_SMALL: spl_status = 4;
/// The timeout passed.
pub const SPL_ERROR_TIMED_OUT: spl_status = 5;
/// The operation was cancelled.
pub const SPL_ERROR_CANCELLED: spl_status = 6;
/// The peer has exited or disconnected.
pub const SPL_ERROR_PEER_GONE: spl_status = 7;
/// The ticket or offer has expired, was used already, or is from an earlier run of its owner.
pub const SPL_ERROR_STALE: spl_status = 8;
/// The reader declined the message.
pub const SPL_ERROR_DECLINED: spl_status = 9;
/// The other side gave up partway through the message.
pub const SPL_ERROR_ABORTED: spl_status = 10;
/// The endpoint or connection was closed on this side.
pub const SPL_ERROR_CLOSED: spl_status = 11;
/// The message cannot take the required path.
pub const SPL_ERROR_PATH_UNAVAILABLE: spl_status = 12;
/// The address is in use.
pub const SPL_ERROR_ADDRESS_IN_USE: spl_status = 13;
/// The peer does not answer.
pub const SPL_ERROR_UNREACHABLE: spl_status = 14;
/// The peer speaks another version of the protocol.
pub const SPL_ERROR_INCOMPATIBLE: spl_status = 15;
/// Permission denied.
pub const SPL_ERROR_PERMISSION_DENIED: spl_status = 16;
/// The peer broke the protocol.
pub const SPL_ERROR_PROTOCOL: spl_status = 17;
/// This machine lacks something that is needed.
pub const SPL_ERROR_UNAVAILABLE: spl_status = 18;
/// A CUDA call failed.
pub const SPL_ERROR_CUDA: spl_status = 19;
/// Out of memory.
pub const SPL_ERROR_OUT_OF_MEMORY: spl_status = 20;
/// A system call failed.
pub const SPL_ERROR_SYSTEM: spl_status = 21;
/// The handle was inherited through fork; make a new engine in the child.
pub const SPL_ERROR_FORKED: spl_status = 22;
/// The stream is being captured into a CUDA graph, which cannot replay this call.
pub const SPL_ERROR_CAPTURING: spl_status = 23;
/// The lane stopped after an internal fault.
pub const SPL_ERROR_POISONED: spl_status = 24;
/// The copy cannot be queued yet, so no stream can wait for it; try again or use the blocking call.
pub const SPL_ERROR_NOT_READY: spl_status = 25;
/// The two sides disagree in layout, fingerprint or length.
pub const SPL_ERROR_MISMATCH: spl_status = 26;
/// Another offer has this key.
pub const SPL_ERROR_KEY_IN_USE: spl_status = 27;
/// The server's handler answered with a negative status.
pub const SPL_ERROR_REMOTE: spl_status = 28;
/// The server refused the connection.
pub const SPL_ERROR_REJECTED: spl_status = 29;
/// A verbs call or an RDMA transfer failed.
pub const SPL_ERROR_RDMA: spl_status = 30;

/// Why this thread's last failed call failed, with the cure where there is one. It is never null,
/// and lasts until the thread's next failure. Calls that succeed leave it alone.
#[unsafe(no_mangle)]
pub extern "C" fn spl_last_error() -> *const c_char {
    guard::last_error()
}

/// What any status means, such as that of an event. The text is never null, and lasts for ever.
#[unsafe(no_mangle)]
pub extern "C" fn spl_status_text(status: spl_status) -> *const c_char {
    static TEXTS: LazyLock<Vec<CString>> = LazyLock::new(|| {
        (1..).map_while(ErrorKind::from_code).map(|kind| CString::new(kind.to_string()).unwrap_or_default()).collect()
    });
    match usize::try_from(status) {
        Ok(0) => c"success",
        Ok(code) if code <= TEXTS.len() => &TEXTS[code - 1],
        _ => c"unknown status",
    }
    .as_ptr()
}
