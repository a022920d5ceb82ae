//! How SIGTERM and Ctrl-C end a command.

use std::ffi::c_int;

/// Makes these signals end a container's first process, for which the kernel drops every signal
/// that has no handler. A command that serves blocks them, and stops in its own way.
pub fn obey_as_first_process() {
    extern "C" fn exit(signal: c_int) {
        // The first process cannot die of its own signal, so it gives the status that a shell would show.
        // SAFETY: `_exit` may be called in a handler.
        unsafe { libc::_exit(128 + signal) }
    }

    if std::process::id() != 1 {
        return;
    }
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
        // SAFETY: the handler only exits.
        unsafe {
            // What the starter had ignored, as `nohup` does, stays so.
            if libc::signal(signal, exit as extern "C" fn(c_int) as libc::sighandler_t) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}
