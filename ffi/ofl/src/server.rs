//! The functions of `ofl_server`.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use spinlane::Engine;
use spinlane::rpc::{Request, Server, ServerConfig};

use crate::config::ofl_server_config;
use crate::failure::{EINVAL, Failure, OK, Result, create, destroy, guard, write_output};
use crate::request::{CHandler, ofl_handler_fn, serve};

/// The four numbers of `ofl_server_stats`, in their order.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Counts {
    connections: u64,
    requests: u64,
    reply_bytes: u64,
    errors: u64,
}

/// An engine's server runs once, so each start after a stop makes a new one.
pub struct ofl_server {
    /// It keeps the CPU mask of the thread that made the server, which may be pinned by a later start.
    engine: Engine,
    config: ServerConfig,
    /// Never locked while handlers are waited for, since they may ask for the counts.
    current: Mutex<CurrentRun>,
    handler: Option<CHandler>,
    description: CString,
}

struct CurrentRun {
    server: Arc<Server>,
    is_stopped: bool,
    earlier_counts: Counts,
}

impl CurrentRun {
    fn new(engine: &Engine, config: &ServerConfig, earlier_counts: Counts) -> Result<Self> {
        Ok(Self { server: Arc::new(engine.rpc_server(config)?), is_stopped: false, earlier_counts })
    }

    fn counts(&self) -> Counts {
        let (earlier, own) = (self.earlier_counts, self.server.stats());
        Counts {
            connections: earlier.connections + own.connections,
            requests: earlier.requests + own.requests,
            reply_bytes: earlier.reply_bytes + own.reply_bytes,
            // ofl does not count a refused handshake as an error.
            errors: earlier.errors + own.errors - own.refused_handshakes,
        }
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
            let next = CurrentRun::new(&self.engine, &self.config, counts)?;
            let _dropped_without_the_lock = std::mem::replace(&mut *self.current(), next);
        }
        let (server, earlier_connections) = {
            let current = self.current();
            (current.server.clone(), current.earlier_counts.connections)
        };
        let handler = self.handler;
        Ok(server.start(move |request: Request| {
            // Without a handler the request is dropped, which answers it with OFL_EINVAL.
            if let Some(handler) = handler {
                serve(request, handler, earlier_connections);
            }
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
    // SAFETY: the header covers the pointers, and lets each connection's thread call the handler.
    unsafe {
        create(err, errlen, || {
            let (config, settings) = config.as_ref().ok_or(Failure::invalid("the config is null"))?.read()?;
            let engine = Engine::new()?;
            let current = CurrentRun::new(&engine, &config, Counts::default())?;
            let description =
                CString::new(format!("{} {settings}", current.server.urls().join(" "))).unwrap_or_default();
            let handler = handler.map(|function| CHandler::new(function, user));
            Ok(ofl_server { engine, config, current: Mutex::new(current), handler, description })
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
    unsafe { write_output(out, server.as_ref().map(|server| server.current().counts()).unwrap_or_default()) };
}
