//! The functions of `ofl_client`.

use std::cell::UnsafeCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity};
use spinlane_ring::fork::Lineage;

use crate::caller::{Caller, Submission, ofl_result, ofl_seg};
use crate::config::ofl_client_config;
use crate::failure::{EBROKEN, EINVAL, Failure, OK, Result, create, destroy, give, guard};
use crate::pump::Pump;

const ERROR_TEXT_BYTES: usize = 512;

pub struct ofl_client {
    /// It stops before the caller drops.
    pump: OnceLock<Pump>,
    /// Only the pump ever contends for the lock.
    caller: Arc<Mutex<Caller>>,
    /// For the pump, which may be started by a thread that has been pinned since.
    cores: CpuSet,
    description: CString,
    error: UnsafeCell<[c_char; ERROR_TEXT_BYTES]>,
    lineage: Lineage,
}

impl ofl_client {
    /// A panic poisons the lock, so that the client stays broken.
    #[inline(always)]
    fn run<T>(&self, body: impl FnOnce(&mut Caller) -> Result<T>) -> Result<T> {
        if self.lineage.is_inherited() {
            return Err(Failure::Fixed(EBROKEN, "the client was inherited through fork; connect anew in the child"));
        }
        let poisoned = |_| Failure::Fixed(EBROKEN, "the client had an internal fault, and can only be closed");
        guard(|| body(&mut *self.caller.lock().map_err(poisoned)?))
    }

    /// Has the pump finish what is unsent when a function returns.
    #[inline(always)]
    fn leave_nothing_unsent(&self, caller: &Caller) {
        if caller.has_unsent_requests() {
            // With no thread to be had, the rest goes out at the next wait.
            if self.pump.get().is_none() {
                let _ = Pump::start(self.caller.clone(), self.cores).map(|pump| self.pump.set(pump));
            }
            self.pump.get().into_iter().for_each(Pump::wake);
        }
    }
}

/// Runs the body of a function, and keeps the text of its failure.
///
/// # Safety
/// `client` is null, or a client that no other thread is using.
#[inline(always)]
unsafe fn enter<T>(
    client: *const ofl_client,
    body: impl FnOnce(&ofl_client, &mut Caller) -> Result<T>,
) -> std::result::Result<T, c_int> {
    // SAFETY: the caller vouches for the client, and so has its error text to itself.
    unsafe {
        let client = client.as_ref().ok_or(EINVAL)?;
        client
            .run(|caller| body(client, caller))
            .map_err(|failure| failure.report(client.error.get().cast(), ERROR_TEXT_BYTES))
    }
}

/// # Safety
/// `output` is null or can be written.
#[inline(always)]
unsafe fn conclude(result: ofl_result, output: *mut ofl_result) -> Result<()> {
    // SAFETY: the caller vouches for the pointer.
    unsafe { give(output, result) };
    if result.status < 0 { Err(Failure::Remote(result.status)) } else { Ok(()) }
}

fn duration(timeout_ns: i64) -> Duration {
    Duration::from_nanos(timeout_ns.max(0) as u64)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_connect(
    config: *const ofl_client_config,
    err: *mut c_char,
    errlen: usize,
) -> *mut ofl_client {
    // SAFETY: the header covers the pointers.
    unsafe {
        create(err, errlen, || {
            let given = config.as_ref().ok_or(Failure::invalid("the config is null"))?;
            let (config, description) = given.read()?;
            let caller = Caller::connect(&config, given.connect_timeout())?;
            let granted = caller.lane.rpc_info(caller.client)?.granted_inflight;
            Ok(ofl_client {
                pump: OnceLock::new(),
                caller: Arc::new(Mutex::new(caller)),
                cores: sched_getaffinity(None).unwrap_or_default(),
                description: CString::new(format!("{description} inflight={granted}")).unwrap_or_default(),
                error: UnsafeCell::new([0; ERROR_TEXT_BYTES]),
                lineage: Lineage::current(),
            })
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_reg(
    client: *mut ofl_client,
    addr: *mut c_void,
    len: usize,
    region: *mut u32,
) -> c_int {
    // SAFETY: the header covers the pointers and the memory.
    let registered = unsafe {
        enter(client, |_, caller| match region.is_null() {
            true => Err(Failure::invalid("`region` is null")),
            false => caller.register(addr as usize, len).map(|id| give(region, id)),
        })
    };
    registered.err().unwrap_or(OK)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_payload_buf(client: *mut ofl_client, capacity: *mut u32) -> *mut c_void {
    // SAFETY: the header covers the pointers.
    unsafe {
        let (address, len) = client.as_ref().and_then(|client| client.run(Caller::payload_area).ok()).unwrap_or((0, 0));
        give(capacity, len as u32);
        address as *mut c_void
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_call(
    client: *mut ofl_client,
    op: u16,
    generation: u64,
    payload: *const c_void,
    len: u32,
    segs: *const ofl_seg,
    nseg: u32,
    result: *mut ofl_result,
    timeout_ns: i64,
) -> c_int {
    let (given, start) = (Submission { op, generation, payload: payload.cast(), len, segs, nseg }, Instant::now());
    // SAFETY: the header covers the pointers, and the ticket ends or the connection breaks before we return.
    let called = unsafe {
        enter(client, |_, caller| {
            let ticket = caller.submit(&given, true, start)?;
            if timeout_ns <= 0 {
                return Err(caller.expire(ticket));
            }
            conclude(caller.wait(ticket, start, duration(timeout_ns))?, result)
        })
    };
    called.err().unwrap_or(OK)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_submit(
    client: *mut ofl_client,
    op: u16,
    generation: u64,
    payload: *const c_void,
    len: u32,
    segs: *const ofl_seg,
    nseg: u32,
) -> i64 {
    let given = Submission { op, generation, payload: payload.cast(), len, segs, nseg };
    // SAFETY: the header covers the pointers.
    let ticket = unsafe {
        enter(client, |client, caller| {
            caller.submit(&given, false, Instant::now()).inspect(|_| client.leave_nothing_unsent(caller))
        })
    };
    ticket.map_or_else(i64::from, |ticket| ticket as i64)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_wait(
    client: *mut ofl_client,
    ticket: i64,
    result: *mut ofl_result,
    timeout_ns: i64,
) -> c_int {
    // SAFETY: the header covers the pointers.
    let waited = unsafe {
        enter(client, |_, caller| conclude(caller.wait(ticket as u64, Instant::now(), duration(timeout_ns))?, result))
    };
    waited.err().unwrap_or(OK)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_broken(client: *const ofl_client) -> c_int {
    // SAFETY: the header covers the pointer.
    let client = unsafe { client.as_ref() };
    client.and_then(|client| client.run(|caller| Ok(caller.is_broken())).ok()).unwrap_or(true).into()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_reconnect(client: *mut ofl_client, err: *mut c_char, errlen: usize) -> c_int {
    // SAFETY: the header covers the pointers.
    let connected = unsafe {
        enter(client, |client, caller| {
            caller.reconnect().inspect_err(|failure| _ = failure.report(err, errlen))?;
            (*client.error.get())[0] = 0;
            Ok(())
        })
    };
    connected.err().unwrap_or(OK)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_error(client: *const ofl_client) -> *const c_char {
    // SAFETY: the header covers the pointer.
    unsafe { client.as_ref() }.map_or(c"the client is null".as_ptr(), |client| client.error.get().cast())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_describe(client: *const ofl_client) -> *const c_char {
    // SAFETY: the header covers the pointer.
    unsafe { client.as_ref() }.map_or(c"", |client| &client.description).as_ptr()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_close(client: *mut ofl_client) {
    // SAFETY: the header covers the pointer. In a forked child it is the parent's.
    unsafe {
        if client.as_ref().is_some_and(|client| !client.lineage.is_inherited()) {
            destroy(client);
        }
    }
}
