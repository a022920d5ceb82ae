//! The functions of `ofl_server`.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use spinlane::Engine;
use spinlane::rpc::{Request, Server, ServerConfig};

use crate::config::ofl_server_config;
use crate::failure::{EINVAL, Failure, OK, Result, create, destroy, give, guard};
use crate::request::{ofl_handler_fn, serve};

/// Connections, requests, bytes of replies and errors, as `ofl_server_stats` gives them.
type Counts = [u64; 4];

/// An engine's server runs once, so each start after a stop makes a new one.
pub struct ofl_server {
    config: ServerConfig,
    /// Never locked while handlers are waited for, since they may ask for the counts.
    current: Mutex<CurrentRun>,
    handler: Option<ofl_handler_fn>,
    user: usize,
    description: CString,
}

struct CurrentRun {
    server: Arc<Server>,
    is_stopped: bool,
    earlier_counts: Counts,
}

impl CurrentRun {
    fn new(config: &ServerConfig, earlier_counts: Counts) -> Result<Self> {
        Ok(Self { server: Arc::new(Engine::new()?.rpc_server(config)?), is_stopped: false, earlier_counts })
    }

    fn counts(&self) -> Counts {
        let stats = self.server.stats();
        let own = [stats.connections, stats.requests, stats.reply_bytes, stats.errors - stats.refused_handshakes];
        std::array::from_fn(|index| self.earlier_counts[index] + own[index])
    }
}

impl ofl_server {
    fn current(&self) -> MutexGuard<'_, CurrentRun> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn start(&self) -> Result<()> {
        if self.current().is_stopped {
            // A stop from a handler has only begun.
            self.stop();
            let counts = self.current().counts();
            let next = CurrentRun::new(&self.config, counts)?;
            let _dropped_without_the_lock = std::mem::replace(&mut *self.current(), next);
        }
        let (server, earlier_connections) = {
            let current = self.current();
            (current.server.clone(), current.earlier_counts[0])
        };
        let (handler, user) = (self.handler, self.user);
        Ok(server.start(move |request: Request| {
            // Dropping the request answers it with OFL_EINVAL.
            let Some(handler) = handler else { return };
            // SAFETY: the header lets each connection's thread call the handler.
            unsafe { serve(request, handler, user as _, earlier_connections) };
        })?)
    }

    fn stop(&self) {
        let server = {
            let mut current = self.current();
            current.is_stopped = true;
            current.server.clone()
        };
        server.stop();
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_server_create(
    config: *const ofl_server_config,
    handler: Option<ofl_handler_fn>,
    user: *mut c_void,
    err: *mut c_char,
    errlen: usize,
) -> *mut ofl_server {
    // SAFETY: the header covers the pointers.
    unsafe {
        create(err, errlen, || {
            let (config, settings) = config.as_ref().ok_or(Failure::invalid("the config is null"))?.read()?;
            let current = CurrentRun::new(&config, Counts::default())?;
            let description =
                CString::new(format!("{} {settings}", current.server.urls().join(" "))).unwrap_or_default();
            Ok(ofl_server { config, current: Mutex::new(current), handler, user: user as usize, description })
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_server_start(server: *mut ofl_server) -> c_int {
    // SAFETY: the header covers the pointer.
    let Some(server) = (unsafe { server.as_ref() }) else { return EINVAL };
    guard(|| server.start()).map_or_else(|failure| failure.code(), |()| OK)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_server_stop(server: *mut ofl_server) {
    // SAFETY: the header covers the pointer.
    if let Some(handle) = unsafe { server.as_ref() } {
        // A panic has been reported already.
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| handle.stop()));
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_server_destroy(server: *mut ofl_server) {
    // SAFETY: the header covers the pointer. Handlers may use the server until they have stopped.
    unsafe {
        ofl_server_stop(server);
        destroy(server);
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_server_describe(server: *const ofl_server) -> *const c_char {
    // SAFETY: the header covers the pointer.
    unsafe { server.as_ref() }.map_or(c"", |server| &server.description).as_ptr()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_server_stats(server: *const ofl_server, out: *mut Counts) {
    // SAFETY: the header covers the pointers.
    unsafe { give(out, server.as_ref().map(|server| server.current().counts()).unwrap_or_default()) };
}
