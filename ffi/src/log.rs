//! The engine's warnings.

use std::ffi::{CString, c_char, c_void};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use spinlane::bindings::{NoFork, flush_warnings, forward_warnings};

use crate::guard::guard;
use crate::status::spl_status;

/// Takes one warning: a line of UTF-8 with no control characters, which lasts until the call returns.
pub type spl_log_callback = Option<unsafe extern "C" fn(user: *mut c_void, line: *const c_char)>;

#[derive(Clone, Copy)]
struct Log {
    callback: spl_log_callback,
    user: *mut c_void,
}

// SAFETY: the header says that the callback is given `user` on another thread.
unsafe impl Send for Log {}

fn with_log<T>(body: impl FnOnce(&mut Log) -> T) -> T {
    static LOG: Mutex<Log> = Mutex::new(Log { callback: None, user: std::ptr::null_mut() });
    // No fork may happen while the lock is held, or the child could never take it.
    let _no_fork = NoFork::enter();
    body(&mut LOG.lock().unwrap_or_else(PoisonError::into_inner))
}

fn deliver(line: &str) {
    if let Log { callback: Some(callback), user } = with_log(|log| *log) {
        let line = CString::new(line).expect("a warning has no control characters");
        // SAFETY: whoever set the callback vouches for it, and for `user`.
        unsafe { callback(user, line.as_ptr()) };
    }
}

/// Sets the process's one receiver of warnings, such as why a client was turned away. Null, which is the
/// default, discards them. Since ABI 2.
///
/// The calls come in order from a thread of their own, in a forked child too, so a slow callback holds
/// nothing else up. While 256 warnings wait, further ones are only counted, in a last line.
///
/// It returns when the previous callback has had every earlier warning, and will not run again. So set
/// null before you free `user`, and before you exit. Called from the callback, it does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_set_log_callback(callback: spl_log_callback, user: *mut c_void) -> spl_status {
    guard(|| {
        forward_warnings(deliver);
        flush_warnings(Duration::MAX);
        with_log(|log| *log = Log { callback, user });
        // A warning that came just now may still have reached the previous one.
        flush_warnings(Duration::MAX);
        Ok(())
    })
}
